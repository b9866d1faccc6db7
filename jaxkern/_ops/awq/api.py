"""The public AWQ op."""

import jax
from jax.typing import ArrayLike

from jaxkern._core.backend import Backend
from jaxkern._ops.awq import reference
from jaxkern._ops.awq.kernels import Dequantize


def dequantize_awq(
    qweight: ArrayLike, scales: ArrayLike, qzeros: ArrayLike, *, backend: Backend | None = None
) -> jax.Array:
    """The `(K, N)` weights `(q - zero) * scale` of an AWQ checkpoint, in the scales' dtype. Differentiable in them.

    Args:
        qweight: int32 `(K, N / 8)`. From its lowest bits up, a word holds the unsigned 4-bit values
            of columns 0, 2, 4, 6, 1, 3, 5, 7.
        scales: `(K / G, N)`. Each row serves G rows of the weights; G follows from the shapes.
        qzeros: int32 `(K / G, N / 8)`, packed as `qweight`.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.dequantize_awq(jnp.array([[0x75316420]]), jnp.full((1, 8), 0.5), jnp.array([[0x11111111]])).tolist()
    [[-0.5, 0.0, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0]]
    """
    operands = reference.checked(qweight, scales, qzeros)
    return reference.as_matrix(Dequantize().apply("dequantize_awq", operands, backend))
