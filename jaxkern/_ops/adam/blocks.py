"""How a parameter's elements fall into the blocks that share a scale: in row-major order, `BLOCK` at a time.

Only the parameter's shape decides this, never the mesh or the card. Saved state has this layout, so a change
needs a migration.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core.checks import state_mismatch as mismatch
from jaxkern._core.signature import shard_count
from jaxkern._ops.adam.reference import Leaf
from jaxkern._ops.adam.state import Quantized

BLOCK = 64
_SMALLEST = 4096  # Elements. Smaller leaves, such as most biases and scales, take too little memory to matter.


def suits(x: Any) -> bool:
    """Whether a parameter, or a moment, of this size and dtype is stored in 8 bits."""
    return jnp.size(x) >= _SMALLEST and jnp.result_type(x) in (jnp.float32, jnp.bfloat16, jnp.float16)


def zeros_like(param: Any, dtype: DTypeLike) -> Quantized:
    codes = jnp.zeros_like(param, dtype)
    # From the codes, so that they are sharded alike. XLA would take seconds to fold a reduction of them.
    scales = jax.lax.index_in_dim(_cut(codes), 0, axis=-1, keepdims=False).astype(jnp.float32)
    return Quantized(codes, jnp.expand_dims(scales, range(scales.ndim, codes.ndim)))


def check(path: str, moment: Any, dtype: DTypeLike, moment_bits: int | None) -> None:
    """Refuses a moment that `moment_bits` would not have made. `dtype` is that of its codes."""
    advice = "docs/8-bit-adam.md shows how to convert it"
    if not isinstance(moment, Quantized):
        if moment_bits and suits(moment):
            raise mismatch(f"it holds the moments of {path} in {moment.dtype}, not in 8 bits; {advice}")
    elif not moment_bits:
        raise mismatch(f"it holds the moments of {path} in 8 bits, which needs moment_bits=8; {advice}")
    else:
        blocks = _cut_shape(moment.shape)[:-1]
        shape = (*blocks, *[1] * (len(moment.shape) - len(blocks)))
        if (moment.codes.dtype, moment.scales.dtype, moment.scales.shape) != (dtype, jnp.float32, shape):
            got = " and ".join(f"{x.dtype}{list(x.shape)}" for x in moment)
            raise mismatch(f"{path} needs codes in {jnp.dtype(dtype)} and scales in float32{list(shape)}; got {got}")


def cut(leaf: Leaf) -> Leaf:
    """A leaf with 8-bit moments, reshaped so that each array's last axis is one block, or its one scale."""

    def field(x: Any) -> Any:
        if isinstance(x, Quantized):
            return Quantized(_cut(x.codes), x.scales.reshape(*_cut_shape(x.shape)[:-1], 1))
        return None if x is None else _cut(x)

    return Leaf(*map(field, leaf))


def join(new: Leaf, old: Leaf) -> Leaf:
    """Undoes `cut`, with the shapes and the shardings of `old`."""

    def restore(x: jax.Array, like: jax.Array) -> jax.Array:
        x = x if x.size == like.size else x.ravel()[: like.size]
        return jnp.reshape(x, like.shape, out_sharding=_explicit_sharding(like))

    return Leaf(*(None if x is None else jax.tree.map(restore, x, like) for x, like in zip(new, old, strict=True)))


def _cut_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    """It keeps as many leading axes as it can, so that a mesh can split the scales as it does the parameter."""
    kept = max((n for n in range(len(shape)) if math.prod(shape[n:]) % BLOCK == 0), default=0)
    return (*shape[:kept], -(-math.prod(shape[kept:]) // BLOCK), BLOCK)


def _cut(x: jax.Array) -> jax.Array:
    shape, sharding = _cut_shape(x.shape), _explicit_sharding(x)
    if x.size % BLOCK:
        whole = sharding and sharding.update(spec=jax.P())
        return jnp.pad(jnp.reshape(x, x.size, out_sharding=whole), (0, -x.size % BLOCK)).reshape(shape)
    if sharding:  # The axis of the blocks stays split only if no block then lies on two devices.
        *kept, blocks = sharding.spec.partitions[: len(shape) - 1]
        fits = shape[-2] % shard_count(jax.P(blocks), sharding.mesh.shape) == 0
        sharding = sharding.update(spec=sharding.spec.update(partitions=(*kept, blocks if fits else None, None)))
    return jnp.reshape(x, shape, out_sharding=sharding)


def _explicit_sharding(x: jax.Array) -> Any:
    sharding = jax.typeof(x).sharding
    return sharding if sharding.mesh.explicit_axes else None
