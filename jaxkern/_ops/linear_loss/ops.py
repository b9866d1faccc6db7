"""The two ways to each row's statistics. Either leaves one array of the logits' size for two plain products."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import dot, notes, partition
from jaxkern._core.backend import Backend, why_not
from jaxkern._core.op import Composite
from jaxkern._core.signature import Signature
from jaxkern._engines.products import plan
from jaxkern._ops.linear_loss import gradients, kernels, plans
from jaxkern._ops.linear_loss.chunks import Operands
from jaxkern._ops.linear_loss.reference import Options, Results
from jaxkern._ops.softmax import reference as softmax
from jaxkern._ops.softmax.loss_kernels import LOGITS, CrossEntropy
from jaxkern._ops.softmax.reference import GAP_SCALE, IGNORED, Statistics

NAME = "linear_cross_entropy"
# bfloat16 and float32 reach e ** 88. This leaves room for sums over the classes, and for cotangents far from 1.
_MAX_DISTANCE = 40.0
_NOTHING = float(jnp.finfo(jnp.float32).max)  # The shift under which every exponential of a row is zero.


def prepared(options: Options, operands: Operands) -> tuple[Options, Operands]:
    """Sharded alike, with whole rows of x, and with classes of zeros added where TMA and cuBLAS need them."""
    operands = operands._replace(x=partition.with_whole_rows(operands.x))
    operands = partition.shard_alike(Composed(options).signature_for(operands), operands)
    count, axis = operands.classes.size, int(not options.transposed)
    is_split = jax.typeof(operands.matrix).sharding.spec.partitions[axis]
    if not isinstance(count, int) or not dot.padding(count) or is_split:
        return options, operands
    return dataclasses.replace(options, loss=dataclasses.replace(options.loss, padding_from=count)), operands._replace(
        matrix=dot.padded(operands.matrix, axis),
        bias=None if operands.bias is None else dot.padded(operands.bias, 0),
        classes=jnp.arange(count + dot.padding(count), dtype=jnp.int32),
    )


def results(options: Options, operands: Operands, backend: Backend | None) -> Results:
    """From the fused matmul where that can run and is faster, else from cuBLAS and the plain loss's kernels."""
    fused, composed = Fused(options), Composed(options)
    reason = why_not(backend, **fused.objections(operands))
    if not reason or why_not(backend, **composed.objections(operands)):
        return (composed if reason else fused).apply(NAME, operands, backend)
    note = notes.Note(NAME, f"{reason}; cuBLAS and the cross_entropy kernel run instead")
    return notes.mark(composed.apply("cross_entropy", operands, backend), note)


@dataclasses.dataclass(frozen=True)
class LinearLoss(Composite):
    """Returns `Results`. A float32 matrix gets its gradient straight from the product's float32 sums."""

    options: Options

    def signature_for(self, operands: Operands) -> Signature:
        return Signature(kernels.axes(self.options), Results("*rows", "*rows", LOGITS))

    def reference(self, operands: Operands) -> Results:
        return self.options.results(operands)


class Composed(LinearLoss):
    @property
    def loss(self) -> CrossEntropy:
        return CrossEntropy(dataclasses.replace(self.options.loss, reuse_logits=True))

    def obstacle(self, operands: Operands) -> str | None:
        logits = jax.ShapeDtypeStruct((*operands.labels.shape, operands.classes.size), operands.x.dtype)
        return self.loss.obstacle(softmax.Operands(logits, operands.labels, operands.classes))

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[Results, Any]:
        x, matrix = operands.x, operands.matrix.astype(operands.x.dtype)
        given = self.options.loss_operands(operands)
        argmax = self.options.argmax_of(given.biased_logits(), operands.classes) if self.options.argmax else None
        if argmax is not None:  # XLA would copy the logits, unless it sees that this read comes before their reuse.
            logits, argmax = lax.optimization_barrier((given.logits, argmax))
            given = given._replace(logits=logits)
        statistics, saved = self.loss.forward(backend, given, differentiated)
        return Results(statistics, argmax, given.logits if self.options.returns_logits else None), (x, matrix, saved)

    def backward(self, backend: Backend, saved: Any, cotangents: Results, dtypes: Operands) -> Operands:
        (x, matrix, of_loss), transposed = saved, self.options.transposed
        dlogits, _, _, dbias = self.loss.backward(backend, of_loss, cotangents.statistics, None)
        dlogits = dlogits if cotangents.logits is None else dlogits + cotangents.logits
        return Operands(
            matrix=dot.matrix_cotangent(x, dlogits, transposed=transposed, dtype=gradients.sum_dtype(dtypes)),
            x=dot.project(dlogits, matrix, transposed=not transposed),
            bias=dbias,
            labels=None,
            classes=None,
        )


class Fused(LinearLoss):
    """Stores `exp(logit - shift)`, which is each row's gradient but for a factor and the label's entry.

    The shift is the label's logit, which is cheap to know beforehand. A second launch redoes the rows for which that
    is too far from the largest logit; it usually has none.
    """

    def obstacle(self, operands: Operands) -> str | None:
        loss = self.options.loss
        if operands.x.dtype == jnp.float16:
            return "the fused matmul stores exponentials, which float16 has too little range for"
        if "weighted" in loss.asked:
            return "the entropy takes a pass over the logits"
        if "gaps" in loss.asked and loss.preprocesses:
            return "with label smoothing and a soft cap, scale or clip, the gradient takes a pass over the logits"
        if loss.softcap and loss.clip:
            return "a soft cap and a clip together are too much for the fused matmul's epilogue"
        return plan.obstacle(operands.x.dtype)

    def drawback(self, operands: Operands) -> str | None:
        *rows, width = operands.x.shape
        return plan.drawback(math.prod(rows), width, operands.classes.size, max_width=plans.MAX_WIDTH)

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[Results, Any]:
        operands, loss = operands._replace(matrix=operands.matrix.astype(operands.x.dtype)), self.options.loss
        labels, ignored = operands.labels, operands.labels == IGNORED
        estimate = lax.stop_gradient(loss.preprocessed(kernels.LabelLogits(self.options)(backend, operands))[0])
        shift = jnp.where(jnp.isfinite(estimate), estimate, 0)
        shifted = kernels.Shifted(operands, jnp.where(ignored, _NOTHING, shift))
        first = kernels.Exponentials(self.options)(backend, shifted)

        picked, slope = loss.preprocessed(first.label_logit)
        largest = lax.stop_gradient(jnp.maximum(loss.preprocessed(first.largest)[0], picked))
        far = (jnp.abs(largest - shift) > _MAX_DISTANCE) & jnp.isfinite(largest) & ~ignored
        shift = jnp.where(far, largest, shift)
        shifted = kernels.Shifted(operands, jnp.where(ignored, _NOTHING, shift), lax.stop_gradient(first.values), far)
        again = dataclasses.replace(self.options, returns_logits=False)
        second = kernels.Exponentials(again, counted_by_explain=False)(backend, shifted)

        own, argmax = jnp.exp(picked - shift), first.argmax
        statistics = Statistics(shift, own + jnp.where(far, second.others, first.others), picked)
        if first.gaps is not None:
            gaps = jnp.where(ignored, 0, jnp.where(far, second.gaps, first.gaps))
            statistics = statistics._replace(gaps=gaps)
        if argmax is not None:
            argmax = jnp.where(_label_wins(first.label_logit, labels, first), labels, argmax)
        # Only the matrix's gradient reads x.
        kept = operands._replace(x=operands.x if differentiated and differentiated.matrix else None, bias=None)
        return Results(statistics, argmax, first.logits), (kept, second.values, own, statistics.total, slope)

    def backward(self, backend: Backend, saved: Any, cotangents: Results, dtypes: Operands) -> Operands:
        (operands, values, own, total, slope), given = saved, cotangents.statistics
        dtotal, dpicked, dgaps = (
            jnp.where(operands.labels == IGNORED, 0, jnp.zeros_like(total) if each is None else each)
            for each in (given.total, given.picked, given.gaps)
        )
        dlogits = gradients.LogitsCotangent(
            values=values,
            total=total,
            factor=dtotal,
            at_label=(dtotal * own + dpicked) * slope,
            offset=None if given.gaps is None else dgaps * GAP_SCALE,
        )
        if cotangents.logits is not None:
            return gradients.plainly(self.options.transposed, dtypes, operands, dlogits, cotangents.logits)
        return gradients.of_operands(backend, self.options.transposed, dtypes, operands, dlogits)


def _label_wins(logits: jax.Array, labels: jax.Array, others: kernels.Exponentiated) -> jax.Array:
    """Whether the label is the argmax: the first of equal maxima, or the first NaN."""
    is_nan, other_is_nan = jnp.isnan(logits), jnp.isnan(others.largest)
    ties = (logits == others.largest) | (is_nan & other_is_nan)
    return (labels >= 0) & jnp.where(ties, labels < others.argmax, is_nan | (logits > others.largest))
