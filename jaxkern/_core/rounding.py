"""Stochastic rounding to 16 bits, and its noise. All is plain jnp that a kernel can run too."""

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

DTYPES = (jnp.bfloat16, jnp.float16)


def noise(counter: jax.Array, salt: jax.Array) -> jax.Array:
    """32 random bits for each uint32 of `counter`. `salt` must be random itself, as those from `salts` are."""
    return _mix(counter * jnp.uint32(0x9E3779B9) + salt)


def salts(seed: ArrayLike, step: jax.Array, leaves: jax.Array) -> jax.Array:
    """A random uint32 for each of the uint32s `leaves`. The count of steps is the only state that they need."""
    return _mix(noise(leaves, _mix(noise(step.astype(jnp.uint32), _mix(jnp.uint32(seed))))))


def _mix(h: jax.Array) -> jax.Array:
    """MurmurHash3's finaliser."""
    h = (h ^ (h >> 16)) * jnp.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * jnp.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


def element_numbers(x: jax.Array) -> jax.Array:
    """Each element's place in the flattened array, modulo 2**32."""
    index = jnp.zeros_like(x, jnp.uint32)
    for axis, size in enumerate(index.shape):
        index = index * jnp.asarray(size % 2**32 if isinstance(size, int) else size, jnp.uint32)
        index += lax.broadcasted_iota(jnp.uint32, index.shape, axis)
    return index


def round_stochastically(dtype: DTypeLike, x: jax.Array, bits: jax.Array) -> jax.Array:
    """float32 to one of its two neighbours in `dtype`, with the odds that make the mean exact.

    It uses the highest of the random `bits`. Its derivative is that of a cast.
    """
    limits = jnp.finfo(dtype)
    dropped = jnp.finfo(jnp.float32).nmant - limits.nmant

    def truncated(x: jax.Array) -> jax.Array:
        raw = lax.bitcast_convert_type(x, jnp.uint32) + (bits >> (32 - dropped))
        return lax.bitcast_convert_type(raw & jnp.uint32(2**32 - 2**dropped), jnp.float32)

    if dtype == jnp.float16:  # Its subnormals are spaced as its smallest normal numbers, so they are rounded there.
        tiny = jnp.float32(float(limits.tiny))
        offset = jnp.where(jnp.abs(x) < tiny, jnp.where(x < 0, -tiny, tiny), 0)
        rounded = truncated(x + offset) - offset
    else:
        rounded = truncated(x)
    # This adds 0 and x's derivative. Mosaic can lower neither `custom_jvp` nor `stop_gradient`.
    rounded += x - lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint32), jnp.float32)
    # Noise could carry the largest numbers into infinity, or a NaN out of being one.
    return jnp.where(jnp.abs(x) < float(limits.max), rounded, x).astype(dtype)
