"""Sums of exponentials over a row that blocks split. Each part subtracts its own largest number."""

import jax
import jax.numpy as jnp

from jaxkern._engines.rows.formula import Rows, ordered_sum, without_fma


def largest(rows: Rows, x: jax.Array) -> jax.Array:
    """In this block's part of each row. It is finite, or a part that is all -inf would give NaN."""
    return jnp.maximum(rows.max(x), jnp.finfo(jnp.float32).min)


def rebased(largest_by_part: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Each whole row's largest number, and the factor that makes a part's sums relative to it."""
    of_row = jnp.max(largest_by_part, axis=0)
    return of_row, jnp.exp(largest_by_part - of_row[None])


def add(rebased_sums: jax.Array) -> jax.Array:
    """Sums the parts, once they are multiplied by that factor."""
    return ordered_sum(without_fma(rebased_sums) if len(rebased_sums) > 1 else rebased_sums)
