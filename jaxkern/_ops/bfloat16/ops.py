"""Any `dot_general` whose three passes take bfloat16 operands, and round their sums only to the results' dtypes.

JAX's own derivative would multiply a float32 cotangent, and round each gradient to bfloat16.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._core import partition
from jaxkern._core.backend import Backend
from jaxkern._core.op import Composite, Static

NAME = "bfloat16_matmul"

type Pair = tuple[jax.Array, jax.Array]


@dataclasses.dataclass(frozen=True)
class Matmul(Composite):
    """`axes` number those of the two operands and of the result, as for `jnp.einsum`."""

    axes: tuple[tuple[int, ...], ...]
    dtype: np.dtype
    sharding: jax.NamedSharding | None  # The result's, on an Explicit mesh.

    def reference(self, operands: Pair) -> jax.Array:
        return self.forward("xla", operands, None)[0]

    def forward(self, backend: Backend, operands: Pair, differentiated: Any) -> tuple[jax.Array, Any]:
        a, b = (x.astype(jnp.bfloat16) for x in operands)
        y = _einsum(a, b, self.axes, self.dtype, self.sharding)
        y = lax.optimization_barrier(y) if self.dtype == jnp.bfloat16 else y  # Or XLA might skip the rounding.
        if not differentiated:
            return y, None
        shardings = Static(tuple(partition.explicit_sharding(jax.typeof(x)) for x in operands))
        return y, (a if differentiated[1] else None, b if differentiated[0] else None, shardings)

    def backward(self, backend: Backend, saved: Any, dy: jax.Array, dtypes: Any) -> Any:
        (a, b, shardings), (of_a, of_b, of_y), dy = saved, self.axes, dy.astype(jnp.bfloat16)
        return (
            None if b is None else _einsum(dy, b, (of_y, of_b, of_a), dtypes[0], shardings.value[0]),
            None if a is None else _einsum(a, dy, (of_a, of_y, of_b), dtypes[1], shardings.value[1]),
        )


def _einsum(
    a: jax.Array, b: jax.Array, axes: tuple[tuple[int, ...], ...], dtype: np.dtype, sharding: jax.NamedSharding | None
) -> jax.Array:
    of_a, of_b, of_result = map(list, axes)
    # XLA would merge matmuls of one array. On several devices, each alias might be gathered anew.
    a, b = lax.optimization_barrier((a, b)) if partition.device_count((a, b)) == 1 else (a, b)
    y = jnp.einsum(
        a, of_a, b, of_b, of_result, precision="default", preferred_element_type=dtype, out_sharding=sharding
    )
    # On a CPU, JAX 0.11 fails on a matmul of this kind once XLA has folded a transpose of its result into it.
    return lax.platform_dependent(y, cpu=lax.optimization_barrier, default=lambda y: y)
