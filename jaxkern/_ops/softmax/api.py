"""The public softmax and loss."""

import jax
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.backend import Backend
from jaxkern._ops.softmax import reference
from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._ops.softmax.loss_kernels import CrossEntropy


def softmax(x: ArrayLike, *, backend: Backend | None = None) -> jax.Array:
    """`exp(x) / sum(exp(x))` over the last axis, in x's dtype. A row that is all -inf gives NaN, as in `jax.nn`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.softmax(jnp.array([1e30, -jnp.inf, 1e30])).tolist()
    [0.5, 0.0, 0.5]
    """
    return Softmax(log=False).apply("softmax", checks.floats("x", x, min_rank=1), backend)


def log_softmax(x: ArrayLike, *, backend: Backend | None = None) -> jax.Array:
    """`x - log(sum(exp(x)))` over the last axis, in x's dtype.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.log_softmax(jnp.array([0.0, -1000.0])).tolist()
    [0.0, -1000.0]
    """
    return Softmax(log=True).apply("log_softmax", checks.floats("x", x, min_rank=1), backend)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    reuse_logits: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """Each row's `-log_softmax(logits)[label]`, in float32. Pass 16-bit logits as they are, with no cast.

    Args:
        logits: `(..., classes)`.
        labels: `(...)`, integers. A label that is neither a class nor `ignore_index` gives NaN for its row.
        ignore_index: Rows with this label have zero loss and zero gradient.
        label_smoothing: The share of the target that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2`.
        softcap: The logits first become `softcap * tanh(logits / softcap)`, in float32.
        reuse_logits: The kernel writes the gradient where the logits were, which saves their size in
            memory. Results are the same. If anything else reads the logits, XLA first copies them.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> losses = jk.cross_entropy(jnp.zeros((3, 2), jnp.bfloat16), jnp.array([1, -100, 2]))
    >>> [round(loss, 4) for loss in losses.tolist()]
    [0.6931, 0.0, nan]
    """
    loss = reference.Loss(label_smoothing=label_smoothing, z_loss=z_loss, softcap=softcap, reuse_logits=reuse_logits)
    operands = reference.checked(logits, labels, ignore_index=ignore_index)
    return loss.from_statistics(operands, CrossEntropy(loss).apply("cross_entropy", operands, backend))
