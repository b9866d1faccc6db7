"""The public softmax and losses."""

import functools
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.backend import Backend
from jaxkern._ops.softmax import losses
from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.pair_kernels import PairedSums
from jaxkern._ops.softmax.pairs import Pair, Side, Sums
from jaxkern._ops.softmax.reference import Loss, Operands, Statistics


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
    temperature: float = 1.0,
    return_entropy: bool = False,
    reuse_logits: bool = False,
    backend: Backend | None = None,
) -> Any:
    """Each row's `-log_softmax(logits)[label]`, in float32. Pass 16-bit logits as they are, with no cast.

    Args:
        logits: `(..., classes)`.
        labels: `(...)`, integers. A label that is neither a class nor `ignore_index` gives NaN for its row.
            Or probabilities, as floats of the logits' shape. A class whose probability is zero counts for nothing.
        ignore_index: Rows with this label have zero loss and zero gradient.
        label_smoothing: The share of the target that is spread evenly over all classes.
        z_loss: Adds `z_loss * logsumexp(logits) ** 2`.
        softcap: The logits first become `softcap * tanh(logits / softcap)`, in float32.
        temperature: A positive constant. It divides the logits, after any soft cap.
        return_entropy: Returns `(losses, the entropy of each row's softmax)`. An ignored row's is zero.
        reuse_logits: The kernel writes the gradient where the logits were, which saves their size in
            memory. Results are the same. If anything else reads the logits, XLA first copies them.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> losses = jk.cross_entropy(jnp.zeros((3, 2), jnp.bfloat16), jnp.array([1, -100, 2]))
    >>> [round(loss, 4) for loss in losses.tolist()]
    [0.6931, 0.0, nan]
    """

    def statistics_of(loss: Loss, operands: Operands) -> Statistics:
        return CrossEntropy(loss).apply("cross_entropy", operands, backend)

    loss = Loss.tempered(temperature, label_smoothing, z_loss, softcap, return_entropy, reuse_logits)
    sums_of = functools.partial(_sums, "cross_entropy", backend)
    return losses.cross_entropy_by(statistics_of, sums_of, loss, logits, labels, ignore_index)


def kl_divergence(
    logits: ArrayLike, target_logits: ArrayLike, *, temperature: float = 1.0, backend: Backend | None = None
) -> jax.Array:
    """Each row's `KL(softmax(target_logits / temperature) || softmax(logits / temperature))`, in float32.

    Both arrays are `(..., classes)`, and both get a gradient. A class whose target is -inf counts for nothing, so a
    row of only such classes gives zero.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> round(float(jk.kl_divergence(jnp.zeros(2), jnp.array([0.0, -jnp.inf]))), 4)
    0.6931
    """
    sums_of = functools.partial(_sums, "kl_divergence", backend)
    return losses.kl_divergence_by(sums_of, logits, target_logits, temperature)


def _sums(name: str, backend: Backend | None, pair: Pair, sides: tuple[Side, Side]) -> Sums:
    return PairedSums(pair).apply(name, sides, backend)
