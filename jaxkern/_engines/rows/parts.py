"""Merges the results of blocks that split a row, with bits that do not depend on the other rows."""

import functools

import jax
import jax.numpy as jnp
from jax import lax


def ordered_sum(parts: jax.Array) -> jax.Array:
    """Sums the first axis in an order that, unlike XLA's own, does not depend on the other axes."""
    while (half := len(parts) // 2) > 32:
        parts = jnp.concatenate([parts[:half] + parts[half : 2 * half], parts[2 * half :]])
    return functools.reduce(lax.add, parts)


def without_fma(product: jax.Array) -> jax.Array:
    """Clears a float32 product's last bit, so that no compiler can fuse the product into a sum.

    XLA would fuse it for some row counts and round it first for others.
    """
    return lax.bitcast_convert_type(lax.bitcast_convert_type(product, jnp.int32) & -2, jnp.float32)
