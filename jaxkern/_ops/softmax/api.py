"""The public softmax and loss: the choice of backend, and the `custom_vjp` around their kernels."""

import functools
from typing import Any

import jax
from jax.typing import ArrayLike

from jaxkern._ops.softmax import reference
from jaxkern._ops.softmax.kernels import LogitCotangent, Softmax, Statistics
from jaxkern._ops.softmax.reference import Loss
from jaxkern._runtime import checks, mosaic, plan
from jaxkern._runtime.backend import Backend


def softmax(x: ArrayLike, *, backend: Backend | None = None) -> jax.Array:
    """`exp(x) / sum(exp(x))` over the last axis, in x's dtype. A row that is all -inf gives NaN, as in `jax.nn`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.softmax(jnp.array([1e30, -jnp.inf, 1e30])).tolist()
    [0.5, 0.0, 0.5]
    """
    return _apply(False, x, backend)


def log_softmax(x: ArrayLike, *, backend: Backend | None = None) -> jax.Array:
    """`x - log(sum(exp(x)))` over the last axis, in x's dtype.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.log_softmax(jnp.array([0.0, -1000.0])).tolist()
    [0.0, -1000.0]
    """
    return _apply(True, x, backend)


def cross_entropy(
    logits: ArrayLike,
    labels: ArrayLike,
    *,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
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
        reuse_logits: The kernel writes the gradient where the logits were, which saves their size in
            memory. Results are the same. If anything else reads the logits, XLA first copies them.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> losses = jk.cross_entropy(jnp.zeros((3, 2), jnp.bfloat16), jnp.array([1, -100, 2]))
    >>> [round(loss, 4) for loss in losses.tolist()]
    [0.6931, 0.0, nan]
    """
    loss, operands = reference.checked(logits, labels, ignore_index, label_smoothing, z_loss, reuse_logits)
    obstacle = mosaic.dtype_obstacle(operands[0].dtype) or plan.obstacle(operands[0].shape, plan.MAX_SPLIT)
    mode, (x, checked_labels, classes) = Statistics(loss).prepare("cross_entropy", backend, operands, obstacle)
    statistics = loss.statistics if mode == "xla" else functools.partial(_statistics, loss, mode)
    return loss.from_statistics(checked_labels, classes.size, statistics(x, checked_labels, classes))


def _apply(log: bool, x: Any, backend: Backend | None) -> jax.Array:
    x = checks.floats("x", x, min_rank=1)
    obstacle = mosaic.dtype_obstacle(x.dtype) or plan.obstacle(x.shape, plan.MAX_ON_CHIP)
    mode, _ = Softmax(log).prepare("log_" * log + "softmax", backend, (x, None), obstacle)
    return reference.normalise(log, x) if mode == "xla" else _softmax(log, mode, x)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _softmax(log: bool, mode: Backend, x: jax.Array) -> jax.Array:
    return Softmax(log)(mode, x, None)[0]


_softmax.defvjp(
    lambda log, mode, x: (Softmax(log)(mode, x, None)[0], x),
    lambda log, mode, x, dy: tuple(Softmax(log)(mode, x, dy)),
)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _statistics(loss: Loss, mode: Backend, *operands: jax.Array) -> list[jax.Array]:
    return Statistics(loss)(mode, *operands)


def _statistics_forward(loss: Loss, mode: Backend, *operands: jax.Array) -> Any:
    results = Statistics(loss)(mode, *operands)
    if loss.reuse_logits:  # XLA copies the logits unless every read of them must precede the backward pass.
        results = jax.lax.optimization_barrier(results)
    return results, (*operands, results[0])


def _statistics_backward(loss: Loss, mode: Backend, saved: Any, cotangents: Any) -> Any:
    _, dtotal, dpicked, dsum = [*cotangents, None][:4]  # The largest logit is a constant shift.
    return LogitCotangent(loss.reuse_logits)(mode, *saved, dtotal, dpicked, dsum)[0], None, None


_statistics.defvjp(_statistics_forward, _statistics_backward)
