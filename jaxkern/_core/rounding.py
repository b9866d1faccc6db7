"""Stochastic rounding to 16 bits, and its noise. All is plain jnp that a kernel can run too."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

DTYPES = (jnp.bfloat16, jnp.float16)


def noise(counter: jax.Array, salt: ArrayLike) -> jax.Array:
    """32 random bits for each uint32 of `counter`. The mixing steps are MurmurHash3's finaliser."""
    h = counter * jnp.uint32(0x9E3779B9) + salt
    h = (h ^ (h >> 16)) * jnp.uint32(0x85EBCA6B)
    h = (h ^ (h >> 13)) * jnp.uint32(0xC2B2AE35)
    return h ^ (h >> 16)


class Salts(NamedTuple):
    """A leaf's salt is `step` plus its entry of `leaves`. Were it a hash, XLA would launch a kernel for each."""

    step: jax.Array  # Of shape (1,).
    leaves: jax.Array | np.ndarray

    def of(self, i: int) -> jax.Array:
        """For XLA. The barrier keeps the constant out of the leaf's loop, so that equal leaves compile only once."""
        return self.step[0] + lax.optimization_barrier(self.leaves[i])


def step_salt(seed: ArrayLike | None, count: jax.Array) -> jax.Array:
    """The count of steps is the only state that the noise needs."""
    seed = seed % 2**32 if isinstance(seed, int) else 0 if seed is None else seed
    return noise(count.astype(jnp.uint32), noise(jnp.uint32(seed), jnp.uint32(1)))[None]


def leaf_salts(numbers: Sequence[int]) -> np.ndarray:
    return np.array([number * 0x6C8E9CF5 % 2**32 for number in numbers], np.uint32)


def element_numbers(x: jax.Array) -> jax.Array:
    """Each element's place in the flattened array, modulo 2**32, sharded as x."""
    return jnp.zeros_like(x, jnp.uint32) + lax.iota(jnp.uint32, x.size).reshape(x.shape)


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
