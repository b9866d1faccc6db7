"""The public reductions."""

from typing import Any

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.reduce import reference
from jaxkern._ops.reduce.kernels import Argmax, ColumnSum, RowSum
from jaxkern._runtime import mosaic, plan
from jaxkern._runtime.backend import Backend
from jaxkern._runtime.kernel import Kernel

_AT_THE_CEILING = "XLA sums at the speed of memory, and can fuse the sum into whatever computes x"


def argmax(x: ArrayLike, *, backend: Backend | None = None) -> jax.Array:
    """`jnp.argmax(x, axis=-1)`: the first of equal maxima, or the first NaN.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.argmax(jnp.array([[2.0, 7.0, 7.0], [1.0, jnp.nan, 9.0]])).tolist()
    [1, 1]
    """
    x = reference.checked_for_argmax(x)
    mode = _choose("argmax", Argmax(), backend, x, x.dtype, None)
    return Argmax()(mode, jax.lax.stop_gradient(x))[0].astype(int)


def row_sum(x: ArrayLike, *, dtype: DTypeLike | None = None, backend: Backend | None = None) -> jax.Array:
    """The sum over the last axis, added up in float32. The result has `dtype`, x's by default.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.row_sum(jnp.ones((2, 1001), jnp.bfloat16), dtype=jnp.float32).tolist()
    [1001.0, 1001.0]
    """
    x, dtype = reference.checked_for_sum(x, dtype)
    mode = _choose("row_sum", RowSum(), backend, x, dtype, _AT_THE_CEILING)
    return reference.row_sum(x, dtype=dtype) if mode == "xla" else RowSum()(mode, x)[0].astype(dtype)


def col_sum(x: ArrayLike, *, dtype: DTypeLike | None = None, backend: Backend | None = None) -> jax.Array:
    """The sum over all axes but the last, added up in float32. The result has `dtype`, x's by default.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.col_sum(jnp.ones((64, 64, 2), jnp.bfloat16)).tolist()
    [4096.0, 4096.0]
    """
    x, dtype = reference.checked_for_sum(x, dtype)
    mode = _choose("col_sum", ColumnSum(), backend, x, dtype, _AT_THE_CEILING)
    return reference.col_sum(x, dtype=dtype) if mode == "xla" else ColumnSum()(mode, x)[0].astype(dtype)


def _choose(
    name: str, kernel: Kernel, backend: Backend | None, x: jax.Array, dtype: Any, drawback: str | None
) -> Backend:
    obstacle = mosaic.dtype_obstacle(x.dtype, dtype) or plan.obstacle(x.shape, plan.MAX_SPLIT)
    return kernel.prepare(name, backend, [x], obstacle, drawback)[0]
