"""The public `ragged_dot`."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.backend import Backend
from jaxkern._ops.ragged import kernels, reference


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    *,
    preferred_element_type: DTypeLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """As `jax.lax.ragged_dot`: multiplies each group of rows by its own matrix, at about the cost of one matmul.

    Args:
        lhs: `(rows, in)`, with one group's rows after another's. If it has 16 bits, `rhs` is cast to its dtype.
        rhs: `(groups, in, out)`.
        group_sizes: `(groups,)` integers, which may be traced. Rows past the last group give zeros. A negative size
            counts as 0, and the groups stop at the last row.
        preferred_element_type: The result's dtype, if not that of the operands.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.ragged_dot(jnp.ones((4, 1)), jnp.array([[[10.0]], [[20.0]]]), jnp.array([1, 2])).tolist()
    [[10.0], [20.0], [20.0], [0.0]]
    """
    options, operands = reference.checked(lhs, rhs, group_sizes, preferred_element_type)
    return kernels.best(options, operands.x.dtype, backend).apply(reference.NAME, operands, backend)
