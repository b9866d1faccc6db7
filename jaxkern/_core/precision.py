"""Dtype arithmetic that also works under strict dtype promotion, and functions that are careful at 0 and NaN."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike


def promote(*dtypes: Any) -> np.dtype:
    with jax.numpy_dtype_promotion("standard"):
        return functools.reduce(jnp.promote_types, dtypes)


def working(*dtypes: Any) -> np.dtype:
    """The dtype to compute in: float32, unless one of `dtypes` is wider."""
    return promote(jnp.float32, *(dtype for dtype in dtypes if jnp.dtype(dtype).itemsize > 2))


def of_product(x: Any, *matrices: Any) -> np.dtype:
    """The dtype of a product's operands. A 16-bit x decides it, so that float32 parameters are cast down."""
    return jnp.dtype(x) if jnp.dtype(x).itemsize == 2 else working(x, *matrices)


def rounded(x: jax.Array, dtype: DTypeLike) -> jax.Array:
    """x in the working dtype, with no more mantissa bits than `dtype` has.

    XLA may skip the rounding of a 16-bit result that is cast up at once. It cannot skip this one.
    """
    x = x.astype(working(x.dtype))
    return lax.reduce_precision(x, 8, jnp.finfo(dtype).nmant) if jnp.dtype(dtype).itemsize == 2 else x


def is_narrow(x: Any) -> bool:
    """Whether x is floating-point, with fewer than 32 bits."""
    return x is not None and jnp.issubdtype(jnp.result_type(x), jnp.floating) and jnp.result_type(x).itemsize < 4


def is_gradient(x: Any) -> bool:
    """False for None, and for what `jax.grad` gives an integer."""
    return x is not None and getattr(x, "dtype", None) != jax.dtypes.float0


def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0. A gradient of zeros then has no NaN in its step's derivative."""
    return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))


def max_or_nan(x: jax.Array, axis: int) -> jax.Array:
    """`jnp.max`. On a CPU, that one can miss a NaN in a large array."""
    return jnp.max(x, axis) + jnp.sum(jnp.where(jnp.isnan(x), x, 0), axis)


def amax(x: jax.Array) -> jax.Array:
    """The largest finite magnitude in the array, in float32. So a NaN or an infinity spoils only its own place."""
    magnitudes = jnp.abs(x.astype(jnp.float32))
    return jnp.max(jnp.where(magnitudes < jnp.inf, magnitudes, 0))


def argmax(x: jax.Array, dtype: DTypeLike = jnp.int32) -> jax.Array:
    """The first maximum or the first NaN along the last axis. On a GPU, `jnp.argmax` takes any NaN of several."""

    def better(one: Any, other: Any) -> Any:
        (a, i), (b, j) = one, other
        at_least, larger = (a >= b) | (a != a), (a > b) | ((a != a) & (b == b))
        wins = at_least & (larger | (i < j))
        return lax.select(wins, a, b), lax.select(wins, i, j)

    x, axis = lax.stop_gradient(x).astype(working(x.dtype)), x.ndim - 1
    columns = jnp.zeros_like(x, dtype) + lax.broadcasted_iota(dtype, x.shape, axis)  # Sharded as x is.
    return lax.reduce((x, columns), (np.array(-np.inf, x.dtype), np.zeros((), dtype)), better, [axis])[1]


def first_largest(largest: jax.Array, largest_by_part: jax.Array, first_by_part: jax.Array, columns: int) -> jax.Array:
    """Each row's argmax, from its maximum and those of its parts, stacked. The first NaN wins."""
    wins = (largest_by_part == largest[None]) | jnp.isnan(largest_by_part)
    return jnp.min(jnp.where(wins, first_by_part, columns), axis=0)
