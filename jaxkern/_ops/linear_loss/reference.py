"""The linear loss in plain jnp, and the argument checks and reductions that every backend shares."""

import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import export, lax
from jax.typing import ArrayLike

from jaxkern._core import checks, dot, precision
from jaxkern._ops.linear_loss import chunks
from jaxkern._ops.linear_loss.chunks import Operands, Rows
from jaxkern._ops.softmax import reference as softmax
from jaxkern._ops.softmax.reference import IGNORED, INVALID, Loss

_REDUCTIONS = ("none", "sum", "mean")


class Results(NamedTuple):
    statistics: Any
    argmax: Any
    logits: Any = None  # The matmul's result, without the bias.


@dataclasses.dataclass(frozen=True)
class Options:
    """What decides a row's results. The matrix is cast to x's dtype."""

    loss: Loss
    transposed: bool
    argmax: bool
    returns_logits: bool = False  # Only `accelerate` asks for them. They cost nothing if they are never read.

    def loss_operands(self, operands: Operands) -> softmax.Operands:
        """Those of the plain loss. The matmul's result has x's dtype, and the loss adds the bias to it in float32."""
        logits = dot.project(operands.x, operands.matrix.astype(operands.x.dtype), transposed=self.transposed)
        return softmax.Operands(logits, operands.labels, operands.classes, operands.bias)

    def logits(self, operands: Operands) -> jax.Array:
        return self.loss_operands(operands).biased_logits()

    def argmax_of(self, logits: jax.Array, classes: jax.Array) -> jax.Array | None:
        """Before any soft cap, which keeps the order but can round unequal logits to equal ones."""
        if not self.argmax:
            return None
        real = self.loss.without_padding(logits, lax.broadcast_to_rank(classes, logits.ndim), -jnp.inf)
        return precision.argmax(real)

    def results(self, operands: Operands) -> Results:
        given = self.loss_operands(operands)
        argmax = self.argmax_of(given.biased_logits(), operands.classes)
        return Results(self.loss.statistics(given), argmax, given.logits if self.returns_logits else None)

    def rows(self, operands: Operands, results: Results | None = None) -> Rows:
        statistics, argmax, _ = results or self.results(operands)
        labelled = softmax.Operands(None, operands.labels, operands.classes)
        return Rows(self.loss.from_statistics(labelled, statistics), argmax, statistics.entropy(operands.labels))


@dataclasses.dataclass(frozen=True)
class Reduction:
    """What is made of the rows' losses, and how many rows are worked out at a time."""

    kind: str
    weights: jax.Array | None
    chunk_size: int | None  # None if all rows fit in one chunk.
    has_entropy: bool

    def apply(self, rows_of: chunks.RowsOf, operands: Operands, in_chunks: Callable[..., Rows]) -> Any:
        """The op's result. `in_chunks` is `chunks.checkpointed`, or takes its place."""
        dtype, counted = precision.working(operands.x.dtype), operands.labels != IGNORED
        weights = counted.astype(dtype) if self.weights is None else jnp.where(counted, self.weights.astype(dtype), 0)
        operands = self._masked(operands, weights == 0)
        if self.kind == "mean":
            total = jnp.sum(weights)
            weights = jnp.where(total == 0, 0, weights / jnp.where(total == 0, 1, total))
        # `weighted_sum` takes the gradient before any loss scale is known, and without one float16 would underflow.
        if self.chunk_size and self.kind != "none" and operands.x.dtype != jnp.float16 and not self.has_entropy:
            (loss, argmax), entropy = chunks.weighted_sum(rows_of, self.chunk_size, operands, weights), None
        else:
            losses, argmax, entropy = (
                in_chunks(rows_of, self.chunk_size, operands) if self.chunk_size else rows_of(operands)
            )
            losses = chunks.masked(losses, weights) * weights
            loss = losses if self.kind == "none" else jnp.sum(losses)
        others = jax.tree.leaves([None if argmax is None else argmax.astype(int), entropy])
        return (loss, *others) if others else loss

    def _masked(self, operands: Operands, unused: jax.Array) -> Operands:
        """With nothing in the unused rows that would give NaN when it is multiplied by zero.

        A row whose weight is the float zero keeps its loss where it has one, as that is the derivative by the weight.
        Any row keeps its entropy.
        """
        x, labels = operands.x, operands.labels
        is_float = self.weights is not None and jnp.issubdtype(self.weights.dtype, jnp.floating)
        is_lost = (labels == INVALID) if is_float or self.has_entropy else True
        return operands._replace(
            x=jnp.where(unused[..., None] & ~jnp.isfinite(x), 0, x),
            labels=jnp.where(unused & is_lost, IGNORED, labels),
        )


def checked(
    x: Any,
    kernel: Any,
    labels: Any,
    *,
    bias: Any,
    transposed: Any,
    ignore_index: Any,
    reduction: Any,
    weights: Any,
    chunk_size: Any,
    return_argmax: Any,
    **loss: Any,
) -> tuple[Options, Operands, Reduction]:
    options = Options(
        Loss.tempered(**loss), checks.flag("transposed", transposed), checks.flag("return_argmax", return_argmax)
    )
    x, kernel = checks.floats("x", x, min_rank=1), checks.matrix("kernel", kernel)
    (*rows, width), (contracted, count) = x.shape, kernel.shape[:: -1 if transposed else 1]
    if contracted != width:
        needed = f"(classes, {width})" if transposed else f"({width}, classes)"
        hint = f". For that shape, pass transposed={not transposed}" if count == width else ""
        raise ValueError(f"kernel must have shape {needed} for x of shape {x.shape}; got shape {kernel.shape}{hint}")
    if not count:
        raise ValueError(f"kernel must have at least one class; got shape {kernel.shape}")
    if not isinstance(reduction, str) or reduction not in _REDUCTIONS:
        raise ValueError(f"reduction must be one of {', '.join(map(repr, _REDUCTIONS))}; got {reduction!r}")
    operands = Operands(
        x=x.astype(precision.of_product(x.dtype, kernel.dtype)),
        matrix=kernel,
        bias=None if bias is None else checks.floats("bias", bias, shape=(count,)),
        labels=softmax.checked_labels(labels, count, ignore_index, beside=("x", x.shape)),
        classes=jnp.arange(count, dtype=jnp.int32),
    )
    if weights is not None:
        weights = checks.array("weights", weights)
        if jnp.issubdtype(weights.dtype, jnp.complexfloating):
            raise TypeError(f"weights must be real numbers or booleans; got {weights.dtype}")
        if weights.shape != tuple(rows):
            raise ValueError(f"weights must have the labels' shape {tuple(rows)}; got shape {weights.shape}")
    chunk_size = _checked_chunk_size(chunk_size, math.prod(rows))
    return options, operands, Reduction(reduction, weights, chunk_size, "weighted" in options.loss.asked)


def _checked_chunk_size(chunk_size: Any, rows: Any) -> int | None:
    if chunk_size is None:
        return None
    if isinstance(chunk_size, bool) or not isinstance(chunk_size, numbers.Integral):
        raise TypeError(f"chunk_size must be a constant integer or None; got {chunk_size!r}")
    if int(chunk_size) < 1:
        raise ValueError(f"chunk_size must be at least 1; got {chunk_size}")
    if export.is_symbolic_dim(rows):
        raise ValueError(f"chunk_size needs a known number of rows, and {rows} is symbolic; pass chunk_size=None")
    return int(chunk_size) if int(chunk_size) < rows else None


def linear_cross_entropy(
    x: ArrayLike,
    kernel: ArrayLike,
    labels: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    transposed: bool = False,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    reduction: str = "none",
    weights: ArrayLike | None = None,
    chunk_size: int | None = None,
    return_argmax: bool = False,
    return_entropy: bool = False,
) -> Any:
    """`jaxkern.linear_cross_entropy` in plain jnp."""
    options, operands, reducer = checked(
        x,
        kernel,
        labels,
        bias=bias,
        transposed=transposed,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        temperature=temperature,
        reduction=reduction,
        weights=weights,
        chunk_size=chunk_size,
        return_argmax=return_argmax,
        return_entropy=return_entropy,
    )
    return reducer.apply(options.rows, operands, chunks.checkpointed)
