"""The public reductions."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.backend import Backend
from jaxkern._ops.reduce import reference
from jaxkern._ops.reduce.kernels import Argmax, ColumnSum, RowSum


def argmax(x: ArrayLike, *, backend: Backend | None = None) -> jax.Array:
    """`jnp.argmax(x, axis=-1)`: the first of equal maxima, or the first NaN.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.argmax(jnp.array([[2.0, 7.0, 7.0], [1.0, jnp.nan, 9.0]])).tolist()
    [1, 1]
    """
    return Argmax().apply("argmax", jax.lax.stop_gradient(reference.checked_for_argmax(x)), backend).astype(int)


def row_sum(x: ArrayLike, *, dtype: DTypeLike | None = None, backend: Backend | None = None) -> jax.Array:
    """The sum over the last axis, added up in float32. The result has `dtype`, x's by default.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.row_sum(jnp.ones((2, 1001), jnp.bfloat16), dtype=jnp.float32).tolist()
    [1001.0, 1001.0]
    """
    x, dtype = reference.checked_for_sum(x, dtype)
    return RowSum(dtype).apply("row_sum", x, backend).astype(dtype)


def col_sum(x: ArrayLike, *, dtype: DTypeLike | None = None, backend: Backend | None = None) -> jax.Array:
    """The sum over all axes but the last, added up in float32. The result has `dtype`, x's by default.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.col_sum(jnp.ones((64, 64, 2), jnp.bfloat16)).tolist()
    [4096.0, 4096.0]
    """
    x, dtype = reference.checked_for_sum(x, dtype)
    return ColumnSum(dtype).apply("col_sum", x, backend).astype(dtype)
