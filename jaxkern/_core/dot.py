"""The plain products around a kernel, for cuBLAS. Unlike `@`, they take any sharding on an Explicit mesh."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._core import partition


class Term(NamedTuple):
    """`x @ matrix` for each of the matrices, as one term of a sum."""

    x: Any
    matrices: Any


def padding(columns: int) -> int:
    """How many columns of zeros to add to a matrix, so that XLA does not pad its product and copy the result out.

    TMA and cuBLAS need a multiple of 8. With one of 64, rows of the result start at a multiple of 128 bytes.
    """
    return -columns % 64 if columns % 8 else 0


def padded(matrix: jax.Array, axis: int) -> jax.Array:
    """With `padding` along that axis."""
    return jnp.pad(matrix, [(0, padding(size) * (i == axis)) for i, size in enumerate(matrix.shape)])


def project(
    x: jax.Array, matrix: jax.Array, *, transposed: bool, dtype: Any = None, precision: Any = None
) -> jax.Array:
    """`x @ matrix`, or `x @ matrix.T`. The result has `dtype`, x's by default."""
    return contract(x, matrix, [x.ndim - 1], [int(transposed)], dtype, precision)


def sums(terms: Sequence[Term], *, transposed: bool) -> list[jax.Array]:
    """The terms' first matmuls added up in float32, then their second, and so on."""
    results = (
        [project(x, each, transposed=transposed, dtype=jnp.float32) for each in matrices] for x, matrices in terms
    )
    return [functools.reduce(lax.add, each) for each in zip(*results, strict=True)]


def matrix_cotangent(x: jax.Array, dy: jax.Array, *, transposed: bool, dtype: DTypeLike) -> jax.Array:
    """The cotangent of `project`'s matrix, for a result with the cotangent `dy`."""
    rows = range(x.ndim - 1)
    return contract(*((dy, x) if transposed else (x, dy)), rows, rows, dtype)


def bias_cotangent(dy: jax.Array) -> jax.Array:
    return jnp.sum(dy, tuple(range(dy.ndim - 1)), jnp.float32)


def aliases[T](x: T, count: int) -> tuple[T, ...]:
    """One for each matmul of x. XLA would merge those, and copy their other operands side by side to do so.

    On several devices they are x itself, since each alias might be gathered anew.
    """
    return (x,) * count if count == 1 or partition.device_count(x) > 1 else lax.optimization_barrier((x,) * count)


def add_bias(y: jax.Array, bias: jax.Array | None) -> jax.Array:
    """In y's dtype, so that cuBLAS can add it to the product that makes y."""
    if bias is None:
        return y
    if (sharding := jax.typeof(y).sharding).mesh.explicit_axes:
        bias = jax.reshard(bias, sharding.update(spec=jax.P(sharding.spec.partitions[-1])))
    return y + lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)


def contract(
    a: jax.Array,
    b: jax.Array,
    of_a: Sequence[int],
    of_b: Sequence[int],
    dtype: DTypeLike,
    precision: Any = None,
    *,
    batch_axes: int = 0,
) -> jax.Array:
    """Sums over these axes of the two, whose first `batch_axes` go together.

    Each axis of the result is split as it was in its operand, except over a mesh axis that an earlier one took.
    """
    shardings, out_sharding, batch = [jax.typeof(each).sharding for each in (a, b)], None, tuple(range(batch_axes))
    if mesh := next((each.mesh for each in shardings if each.mesh.explicit_axes and not each.mesh.empty), None):
        splits: list[tuple[str, ...]] = []
        for sharding, gone in zip(shardings, (of_a, (*of_b, *batch)), strict=True):
            for entry in (entry for axis, entry in enumerate(sharding.spec.partitions) if axis not in gone):
                splits.append(tuple(name for name in jax.tree.leaves(entry) if name not in jax.tree.leaves(splits)))
        out_sharding = jax.NamedSharding(mesh, jax.P(*(each or None for each in splits)))
    dimensions = (tuple(of_a), tuple(of_b)), (batch, batch)
    return lax.dot_general(
        a, b, dimensions, precision, preferred_element_type=dtype or a.dtype, out_sharding=out_sharding
    )
