"""The public losses in plain jnp, with the argument checks and the arithmetic on rows that every backend shares."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._ops.softmax import reference
from jaxkern._ops.softmax.pairs import Pair, Side, Sums
from jaxkern._ops.softmax.reference import Loss, Operands, Statistics

type StatisticsOf = Callable[[Loss, Operands], Statistics]
type SumsOf = Callable[[Pair, tuple[Side, Side]], Sums]


def cross_entropy_by(
    statistics_of: StatisticsOf, sums_of: SumsOf, loss: Loss, logits: Any, labels: Any, ignore_index: Any
) -> Any:
    logits, labels = reference.checked_logits("logits", logits), checks.indices("labels", labels, saturate=True)
    if jnp.issubdtype(labels.dtype, jnp.floating):
        losses, entropy = _against_probabilities(sums_of, loss, logits, labels)
    else:
        operands = reference.checked(logits, labels, ignore_index=ignore_index)
        statistics = statistics_of(loss, operands)
        losses, entropy = loss.from_statistics(operands, statistics), statistics.entropy(operands.labels)
    return losses if entropy is None else (losses, entropy)


def _against_probabilities(
    sums_of: SumsOf, loss: Loss, logits: jax.Array, labels: jax.Array
) -> tuple[jax.Array, jax.Array | None]:
    if labels.shape != logits.shape:
        raise (TypeError if labels.shape == logits.shape[:-1] else ValueError)(
            f"labels must be integers of shape {logits.shape[:-1]}, one class a row, or probabilities of the logits' "
            f"shape {logits.shape}; got {labels.dtype} of shape {labels.shape}"
        )
    asked, smoothing = frozenset({(1, 0), *[(0, 0)] * ("weighted" in loss.asked)}), loss.label_smoothing
    pair = Pair((loss, None), asked, 1 - smoothing, smoothing and smoothing / logits.shape[-1])
    (largest, _), (total, mass), weighted = sums_of(pair, (Side(logits), Side(labels)))
    losses = mass * jnp.log(total) - weighted[1, 0]
    if loss.z_loss:
        losses += loss.z_loss * jnp.square(jax.lax.stop_gradient(largest) + jnp.log(total))
    return losses, Statistics(largest, total, None, weighted=weighted.get((0, 0))).entropy()


def kl_divergence_by(sums_of: SumsOf, logits: Any, target_logits: Any, temperature: Any) -> jax.Array:
    logits, target = (
        reference.checked_logits("logits", logits),
        reference.checked_logits("target_logits", target_logits),
    )
    if target.shape != logits.shape:
        raise ValueError(f"target_logits must have the logits' shape {logits.shape}; got shape {target.shape}")
    loss = Loss.tempered(temperature)
    _, (total, target_total), weighted = sums_of(
        Pair((loss, loss), frozenset({(1, 0), (1, 1)})), (Side(logits), Side(target))
    )
    is_empty = target_total == 0
    total, target_total = (jnp.where(is_empty, 1, each) for each in (total, target_total))
    return (weighted[1, 1] - weighted[1, 0]) / target_total + (jnp.log(total) - jnp.log(target_total))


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
) -> Any:
    """`jaxkern.cross_entropy` in plain jnp. Here XLA places the gradient, so `reuse_logits` changes nothing."""
    loss = Loss.tempered(temperature, label_smoothing, z_loss, softcap, return_entropy, reuse_logits)
    return cross_entropy_by(Loss.statistics, Pair.sums, loss, logits, labels, ignore_index)


def kl_divergence(logits: ArrayLike, target_logits: ArrayLike, *, temperature: float = 1.0) -> jax.Array:
    """`jaxkern.kl_divergence` in plain jnp."""
    return kl_divergence_by(Pair.sums, logits, target_logits, temperature)
