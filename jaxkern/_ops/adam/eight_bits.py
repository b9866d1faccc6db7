"""Adam's step on moments in 8 bits, in plain jnp. The kernel runs the same code on a chunk of an array.

A code is a small float: the exponent and the first three mantissa bits of the moment over its block's largest.
Saved state has this format, so a change needs a migration. docs/8-bit-adam.md lays it out.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._core import precision, rounding
from jaxkern._ops.adam import reference
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options
from jaxkern._ops.adam.state import Quantized

_DROPPED = 20  # Of float32's 23 mantissa bits.
_ONE = 0x3F800000 >> _DROPPED  # What is left of 1.0, for which the highest code stands.
_LEAST_SCALE, _GREATEST_SCALE = 2.0**-126, 2.0**126  # Between these, a float32's inverse is a normal one too.


def step(
    options: Options,
    c: Coefficients,
    leaf: Leaf,
    counter: Callable[[], jax.Array],
    salt: jax.Array,
    block_max: Callable[[jax.Array], jax.Array],
    sqrt: Callable[[jax.Array], jax.Array] = precision.sqrt,
) -> Leaf:
    """As `reference.step`. The scales, and what `block_max` gives, broadcast against the elements."""
    new = reference.step(options, c, leaf._replace(mu=_decode(leaf.mu), nu=_decode(leaf.nu)), counter, salt, sqrt)
    bits = rounding.noise(counter(), salt + 1)  # A 16-bit parameter takes `salt` itself.
    mu = _encode(new.mu, leaf.mu.codes.dtype, bits >> (32 - _DROPPED), block_max)
    nu = _encode(new.nu, leaf.nu.codes.dtype, bits & ((1 << _DROPPED) - 1), block_max)

    def store(new: jax.Array, old: jax.Array) -> jax.Array:  # Mosaic cannot select among 8-bit values.
        return (jnp.where(c.skip_step > 0, old.astype(new.dtype), new) if options.may_skip else new).astype(old.dtype)

    return new._replace(mu=jax.tree.map(store, mu, leaf.mu), nu=jax.tree.map(store, nu, leaf.nu))


def step_array(options: Options, c: Coefficients, leaf: Leaf, salt: jax.Array) -> Leaf:
    """`step` on whole arrays, whose last axis is one block."""
    counter = functools.partial(rounding.element_numbers, leaf.gradient)
    return step(options, c, leaf, counter, salt, lambda x: precision.max_or_nan(x, -1)[..., None])


def _decode(moment: Quantized) -> jax.Array:
    codes, highest = moment.codes.astype(jnp.int32), jnp.iinfo(moment.codes.dtype).max
    ratio = lax.bitcast_convert_type((jnp.abs(codes) + (_ONE - highest)) << _DROPPED, jnp.float32)
    return jnp.where(codes == 0, 0, jnp.where(codes < 0, -ratio, ratio)) * moment.scales


def _encode(x: jax.Array, dtype: DTypeLike, noise: jax.Array, block_max: Callable[[jax.Array], jax.Array]) -> Quantized:
    """Codes in the range of `dtype`, but still as int32s.

    They are rounded at random, without bias. A step changes nu by far less than a code, so it would stall otherwise.
    """
    magnitude, highest = jnp.minimum(jnp.abs(x), _GREATEST_SCALE), jnp.iinfo(dtype).max
    scales = jnp.maximum(block_max(magnitude), _LEAST_SCALE)
    rounded = (lax.bitcast_convert_type(magnitude * (1 / scales), jnp.uint32) + noise) >> _DROPPED
    level = jnp.clip(lax.bitcast_convert_type(rounded, jnp.int32) - (_ONE - highest), 0, highest)
    if jnp.issubdtype(dtype, jnp.signedinteger):
        return Quantized(jnp.where(x < 0, -level, level), scales)
    # A nu that became zero would leave its mu divided by eps alone.
    return Quantized(jnp.where(x > 0, jnp.maximum(level, 1), 0), scales)
