"""The reductions in plain jnp, and the argument checks that every backend shares."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core import checks, precision


def checked_for_sum(x: Any, dtype: DTypeLike | None) -> tuple[jax.Array, np.dtype]:
    x = checks.floats("x", x, min_rank=1)
    return x, x.dtype if dtype is None else checks.float_dtype("dtype", dtype)


def checked_for_argmax(x: Any) -> jax.Array:
    x = checks.floats("x", x, min_rank=1)
    if not x.shape[-1]:
        raise ValueError(f"x must have at least one column to take the argmax of; got shape {x.shape}")
    return x


def argmax(x: ArrayLike) -> jax.Array:
    """`jaxkern.argmax` in plain jnp."""
    return precision.argmax(checked_for_argmax(x), jax.dtypes.canonicalize_dtype(int))


def row_sum(x: ArrayLike, *, dtype: DTypeLike | None = None) -> jax.Array:
    """`jaxkern.row_sum` in plain jnp."""
    x, dtype = checked_for_sum(x, dtype)
    return jnp.sum(x, axis=-1, dtype=precision.working(x.dtype, dtype)).astype(dtype)


def col_sum(x: ArrayLike, *, dtype: DTypeLike | None = None) -> jax.Array:
    """`jaxkern.col_sum` in plain jnp."""
    x, dtype = checked_for_sum(x, dtype)
    return jnp.sum(x, axis=tuple(range(x.ndim - 1)), dtype=precision.working(x.dtype, dtype)).astype(dtype)
