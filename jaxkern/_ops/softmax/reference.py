"""Softmax and a loss's statistics in plain jnp, and the argument checks that every backend shares."""

import dataclasses
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxkern._core import checks, precision

# What a label becomes once it is checked, if it is not a class.
IGNORED, INVALID = -1, -2
# Scales the terms of `Statistics.gaps`, so that their sum is finite even if each is the most negative float.
GAP_SCALE = 2.0**-32
_NO_WEIGHT = -1e4  # The exponential of this is zero in any dtype.


def normalise(x: jax.Array, *, log: bool) -> jax.Array:
    shifted = x.astype(precision.working(x.dtype))
    shifted -= lax.stop_gradient(jnp.max(shifted, axis=-1, keepdims=True, initial=-jnp.inf))
    total = jnp.sum(jnp.exp(shifted), axis=-1, keepdims=True)
    return (shifted - jnp.log(total) if log else jnp.exp(shifted) / total).astype(x.dtype)


def softmax(x: ArrayLike) -> jax.Array:
    """`jaxkern.softmax` in plain jnp."""
    return normalise(checks.floats("x", x, min_rank=1), log=False)


def log_softmax(x: ArrayLike) -> jax.Array:
    """`jaxkern.log_softmax` in plain jnp."""
    return normalise(checks.floats("x", x, min_rank=1), log=True)


class Operands(NamedTuple):
    logits: Any
    labels: Any  # int32: a class, `IGNORED` or `INVALID`.
    classes: Any  # The number of each class. Split like the logits, it tells a device which classes it has.
    bias: Any = None  # One number a class, added to the logits in float32.

    def biased_logits(self) -> jax.Array:
        x = precision.rounded(self.logits, self.logits.dtype)
        return x if self.bias is None else x + lax.broadcast_to_rank(self.bias.astype(x.dtype), x.ndim)


class Statistics(NamedTuple):
    """What the loss needs to know of each row. Those after `picked` are there if `Loss.asked` names them."""

    largest: Any
    total: Any  # The sum of exp(logit - largest).
    picked: Any  # The label's logit.
    # For label smoothing. A plain sum of the logits would lose the gaps between them where all are huge.
    gaps: Any = None  # The sum of (logit - largest) * GAP_SCALE.
    terms: Any = None  # How many classes that sum is over, for merging the parts of a row.
    weighted: Any = None  # The sum of exp(logit - largest) * (logit - largest), for the entropy.

    def entropy(self, labels: jax.Array | None = None) -> jax.Array | None:
        """If `weighted` is there. A row whose label is ignored has zero."""
        if self.weighted is None:
            return None
        entropy = jnp.log(self.total) - self.weighted / self.total
        return entropy if labels is None else jnp.where(labels == IGNORED, 0, entropy)


def finite_gaps(gaps: jax.Array) -> jax.Array:
    """For multiplying by their own exponentials, which gives NaN at minus infinity."""
    return jnp.maximum(gaps, _NO_WEIGHT)


@dataclasses.dataclass(frozen=True)
class Loss:
    """Cross-entropy's static settings. The logits get their bias, then `scale`, then `softcap`, then `clip`."""

    label_smoothing: float = 0.0
    z_loss: float = 0.0
    reuse_logits: bool = False
    softcap: float | None = None
    padding_from: int | None = None  # Columns from this one on hold zeros, and are no classes.
    asked: frozenset[str] = frozenset()  # Which of "gaps" and "weighted" the `Statistics` have.
    scale: float = 1.0  # Positive.
    # Only `accelerate` sets these two.
    clip: float | None = None  # The largest magnitude. It does not go with a bias.
    clips_nan: bool = False  # Whether NaN becomes `-clip`.

    def __post_init__(self) -> None:
        for name in ("label_smoothing", "z_loss"):
            object.__setattr__(self, name, checks.number(name, getattr(self, name), at_least=0))
        object.__setattr__(self, "reuse_logits", checks.flag("reuse_logits", self.reuse_logits))
        if self.softcap is not None:
            object.__setattr__(self, "softcap", checks.number("softcap", self.softcap, above=0))
        if self.label_smoothing > 1:
            raise ValueError(f"label_smoothing must be at most 1; got {self.label_smoothing:g}")
        if self.label_smoothing:
            object.__setattr__(self, "asked", self.asked | {"gaps"})

    @classmethod
    def tempered(
        cls,
        temperature: float = 1.0,
        label_smoothing: float = 0.0,
        z_loss: float = 0.0,
        softcap: float | None = None,
        return_entropy: bool = False,
        reuse_logits: bool = False,
    ) -> "Loss":
        """From a public function's arguments. There the temperature divides what the soft cap gives."""
        asked = frozenset({"weighted"} if checks.flag("return_entropy", return_entropy) else ())
        loss = cls(label_smoothing, z_loss, reuse_logits, softcap, asked=asked)
        scale = 1 / checks.number("temperature", temperature, above=0)
        return dataclasses.replace(loss, scale=scale, softcap=loss.softcap and loss.softcap * scale)

    def statistics(self, operands: Operands) -> Statistics:
        labels, classes = operands.labels[..., None], lax.broadcast_to_rank(operands.classes, operands.logits.ndim)
        x, _ = self.preprocessed(jnp.where(labels == IGNORED, 0, operands.biased_logits()))
        real = self.without_padding(x, classes, -jnp.inf)
        largest = lax.stop_gradient(jnp.max(real, axis=-1, initial=jnp.finfo(x.dtype).min))
        weights = jnp.exp(below := real - largest[..., None])
        statistics = Statistics(
            largest, jnp.sum(weights, axis=-1), jnp.sum(jnp.where(labels == classes, x, 0), axis=-1)
        )
        if "weighted" in self.asked:
            statistics = statistics._replace(weighted=jnp.sum(weights * finite_gaps(below), axis=-1))
        if "gaps" not in self.asked:
            return statistics
        gaps, terms = (
            jnp.sum(self.without_padding(each, classes, 0.0), axis=-1)
            for each in ((x - largest[..., None]) * GAP_SCALE, jnp.ones_like(x))
        )
        return statistics._replace(gaps=gaps, terms=terms)

    @property
    def preprocesses(self) -> bool:
        return self.scale != 1 or self.softcap is not None or self.clip is not None

    def preprocessed(self, x: jax.Array) -> tuple[jax.Array, Any]:
        """The biased logits after the scale, the soft cap and the clip, and the derivative of that."""
        x = x if self.scale == 1 else x * self.scale
        x = x if self.softcap is None else self.softcap * jnp.tanh(x / self.softcap)
        return self.clipped(x, self.slope(x))

    def slope(self, capped: jax.Array) -> Any:
        """The derivative of the scale and the soft cap, given their result."""
        return self.scale if self.softcap is None else (1 - jnp.square(capped / self.softcap)) * self.scale

    def clipped(self, x: jax.Array, slope: Any) -> tuple[jax.Array, Any]:
        """x after the clip, and `slope` times its derivative. That is a half at the bounds, as `jnp.clip`'s is."""
        if self.clip is None:
            return x, slope
        at_bound = jnp.where(jnp.abs(x) == self.clip, jnp.float32(0.5), jnp.float32(0))
        slope = jnp.where(jnp.abs(x) < self.clip, jnp.float32(1), at_bound) * slope
        return jnp.minimum(jnp.maximum(self.without_nan(x), -self.clip), self.clip), slope

    def without_nan(self, x: jax.Array) -> jax.Array:
        return jnp.where(x != x, -jnp.inf, x) if self.clips_nan else x

    def without_padding(self, x: jax.Array, classes: Any, fill: float) -> jax.Array:
        return x if self.padding_from is None else jnp.where(classes < self.padding_from, x, fill)

    def from_statistics(self, operands: Operands, statistics: Statistics) -> jax.Array:
        labels, largest, log_total = operands.labels, lax.stop_gradient(statistics.largest), jnp.log(statistics.total)
        loss = log_total
        if self.label_smoothing < 1:
            loss += (1 - self.label_smoothing) * (largest - statistics.picked)
        if self.label_smoothing:
            loss -= statistics.gaps * (self.label_smoothing / GAP_SCALE / (self.padding_from or operands.classes.size))
        if self.z_loss:
            loss += self.z_loss * jnp.square(largest + log_total)
        # A product, so that the gradient of a row with a bad label is NaN too.
        return jnp.where(labels == IGNORED, 0, loss * jnp.where(labels == INVALID, jnp.nan, 1.0))


def checked_logits(name: str, logits: Any) -> jax.Array:
    logits = checks.floats(name, logits, min_rank=1)
    if not logits.shape[-1]:
        raise ValueError(f"{name} must have at least one class; got shape {logits.shape}")
    return logits


def checked(logits: jax.Array, labels: Any, *, ignore_index: Any) -> Operands:
    width = logits.shape[-1]
    labels = checked_labels(labels, width, ignore_index, beside=("logits", logits.shape))
    return Operands(logits, labels, classes=jnp.arange(width, dtype=jnp.int32))


def checked_labels(labels: Any, width: Any, ignore_index: Any, *, beside: tuple[str, tuple[int, ...]]) -> jax.Array:
    """As `Operands` has them. `beside` is the name and the shape of the argument whose rows they label."""
    labels, (name, shape) = checks.indices("labels", labels, saturate=True), beside
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"labels must be integers, one class a row; got {labels.dtype}")
    if labels.shape != shape[:-1]:
        raise ValueError(f"labels must have shape {shape[:-1]} for {name} of shape {shape}; got shape {labels.shape}")
    if ignore_index is not None and not isinstance(ignore_index, numbers.Integral):
        raise TypeError(f"ignore_index must be an integer or None; got {ignore_index!r}")

    limits = jnp.iinfo(labels.dtype)  # Compared in their own dtype, so that nothing wraps around.
    result = jnp.where((labels >= 0) & (labels <= _last_class(width, limits.max)), labels.astype(jnp.int32), INVALID)
    if ignore_index is not None and limits.min <= int(ignore_index) <= limits.max:
        result = jnp.where(labels == labels.dtype.type(ignore_index), IGNORED, result)
    return result


def _last_class(width: Any, most: int) -> Any:
    return min(width - 1, most) if isinstance(width, int) else jnp.asarray(jax.core.min_dim(width - 1, most))
