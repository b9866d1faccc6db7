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
from jaxkern._ops.linear_loss import kernels, plans
from jaxkern._ops.linear_loss.chunks import Operands
from jaxkern._ops.linear_loss.reference import Options, Results
from jaxkern._ops.softmax import reference as softmax
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.reference import IGNORED, Statistics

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
    """From the fused product where that can run and is faster, else from cuBLAS and the plain loss's kernels."""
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
        return Signature(kernels.axes(self.options), results="*rows")

    def reference(self, operands: Operands) -> Results:
        return self.options.results(operands)


class Composed(LinearLoss):
    @property
    def loss(self) -> CrossEntropy:
        return CrossEntropy(dataclasses.replace(self.options.loss, reuse_logits=True))

    def obstacle(self, operands: Operands) -> str | None:
        logits = jax.ShapeDtypeStruct((*operands.labels.shape, operands.classes.size), operands.x.dtype)
        return self.loss.obstacle(softmax.Operands(logits, operands.labels, operands.classes))

    def forward(self, backend: Backend, operands: Operands, differentiated: Any) -> tuple[Results, Any]:
        x, matrix = operands.x, operands.matrix.astype(operands.x.dtype)
        logits = self.options.logits(operands)
        argmax = self.options.argmax_of(logits, operands.classes)
        if argmax is not None:  # XLA would copy the logits, unless it sees that this read comes before their reuse.
            logits, argmax = lax.optimization_barrier((logits, argmax))
        statistics, saved = self.loss.forward(backend, softmax.Operands(logits, *operands[3:]), differentiated)
        return Results(statistics, argmax), (x, matrix, saved)

    def backward(self, backend: Backend, saved: Any, cotangents: Results, dtypes: Operands) -> Operands:
        (x, matrix, of_loss), transposed = saved, self.options.transposed
        dlogits = self.loss.backward(backend, of_loss, cotangents.statistics, None).logits
        return Operands(
            matrix=dot.matrix_cotangent(x, dlogits, transposed=transposed, dtype=_sum_dtype(x, dtypes)),
            x=dot.project(dlogits, matrix, transposed=not transposed),
            bias=None if dtypes.bias is None else jnp.sum(dlogits, tuple(range(x.ndim - 1)), jnp.float32),
            labels=None,
            classes=None,
        )


class Fused(LinearLoss):
    """Stores `exp(logit - shift)`, which is each row's gradient but for a factor and the label's entry.

    The factor goes onto x and onto its gradient, so nothing but the products reads the stored array.
    The shift is the label's logit, which is cheap to know beforehand. A second launch redoes the rows for which that
    is too far from the largest logit; it usually has none.
    """

    def obstacle(self, operands: Operands) -> str | None:
        loss = self.options.loss
        if operands.x.dtype == jnp.float16:
            return "the fused product stores exponentials, which float16 has too little range for"
        if loss.label_smoothing and loss.softcap:
            return "with both label smoothing and a soft cap, the gradient takes a pass over the logits"
        return plan.obstacle(operands.x.dtype)

    def drawback(self, operands: Operands) -> str | None:
        *rows, width = operands.x.shape
        return plan.drawback(math.prod(rows), width, operands.classes.size, max_width=plans.MAX_WIDTH)

    def forward(self, backend: Backend, operands: Operands, differentiated: Any) -> tuple[Results, Any]:
        operands, loss = operands._replace(matrix=operands.matrix.astype(operands.x.dtype)), self.options.loss
        labels, ignored = operands.labels, operands.labels == IGNORED
        label_logits = kernels.LabelLogits(self.options)(backend, operands)
        picked = loss.capped(label_logits)
        shift = lax.stop_gradient(jnp.where(jnp.isfinite(picked), picked, 0))
        shifted = kernels.Shifted(operands, jnp.where(ignored, _NOTHING, shift))
        first = kernels.Exponentials(self.options)(backend, shifted)

        largest = lax.stop_gradient(loss.capped(first.largest))
        far = ((largest - shift > _MAX_DISTANCE) | ~jnp.isfinite(picked)) & jnp.isfinite(largest) & ~ignored
        shift = jnp.where(far, largest, shift)
        shifted = kernels.Shifted(operands, jnp.where(ignored, _NOTHING, shift), lax.stop_gradient(first.values), far)
        second = kernels.Exponentials(self.options, listed=False)(backend, shifted)

        own, argmax = jnp.exp(picked - shift), first.argmax
        total = own + jnp.where(far, second.others, first.others)
        logit_sum = None if first.logit_sum is None else jnp.where(ignored, 0, first.logit_sum)
        if argmax is not None:
            argmax = jnp.where(_label_wins(label_logits, labels, first), labels, argmax)
        saved = operands._replace(bias=None), second.values, own, total, loss.slope(picked)
        return Results(Statistics(shift, total, picked, logit_sum), argmax), saved

    def backward(self, backend: Backend, saved: Any, cotangents: Results, dtypes: Operands) -> Operands:
        (x, matrix, _, labels, classes), values, own, total, slope = saved
        transposed, rows, given = self.options.transposed, tuple(range(x.ndim - 1)), cotangents.statistics
        dtotal, dpicked, dlogit_sum = (
            jnp.where(labels == IGNORED, 0, jnp.zeros_like(total) if each is None else each) for each in given[1:]
        )
        entries, factor = _factored((dtotal * own + dpicked) * slope, dtotal, (own - total) * slope, total, x.dtype)
        values = kernels.SetLabels()(backend, kernels.Entries(values, labels, entries, classes))
        dx = dot.project(values, matrix, transposed=not transposed, dtype=jnp.float32) * factor[..., None]

        if given.logit_sum is not None:  # Smoothing adds one number to a whole row of the logits' gradient.
            dx += dlogit_sum[..., None] * lax.broadcast_to_rank(
                jnp.sum(matrix, int(not transposed), jnp.float32), x.ndim
            )

        def summed(left: jax.Array, dtype: Any = jnp.float32) -> jax.Array:
            """The cotangent of a matrix that `left` meets."""
            scaled = (left * factor[..., None]).astype(x.dtype)
            if given.logit_sum is None:
                return dot.matrix_cotangent(scaled, values, transposed=transposed, dtype=dtype)
            smoothing = jnp.expand_dims(jnp.sum(left * dlogit_sum[..., None], rows), int(not transposed))
            return dot.matrix_cotangent(scaled, values, transposed=transposed, dtype=jnp.float32) + smoothing

        wide, axis = x.astype(jnp.float32), int(transposed)
        if dtypes.bias is None:
            return Operands(dx, summed(wide, _sum_dtype(x, dtypes)), None, None, None)
        # The bias is a row of the matrix that meets ones in x, so the same product can give its gradient.
        # That would move the boundaries between devices, if they split the rows of the matrix.
        ones = jnp.stack([jnp.ones_like(factor)] * plan.ALIGNMENT, axis=-1)
        if partition.device_count(x) > 1:
            dmatrix, dbias = summed(wide, _sum_dtype(x, dtypes)), summed(ones)
        else:
            dmatrix, dbias = jnp.split(summed(jnp.concatenate([wide, ones], axis=-1)), [x.shape[-1]], axis)
        return Operands(dx, dmatrix, lax.index_in_dim(dbias, 0, axis, keepdims=False), None, None)


def _label_wins(logits: jax.Array, labels: jax.Array, others: kernels.Exponentiated) -> jax.Array:
    """Whether the label is the argmax: the first of equal maxima, or the first NaN."""
    is_nan, other_is_nan = jnp.isnan(logits), jnp.isnan(others.largest)
    ties = (logits == others.largest) | (is_nan & other_is_nan)
    return (labels >= 0) & jnp.where(ties, labels < others.argmax, is_nan | (logits > others.largest))


def _factored(dlabel: Any, dtotal: Any, usual: Any, total: Any, dtype: Any) -> tuple[jax.Array, jax.Array]:
    """The label's entry in `dtype`, and the factor that turns it into `dlabel` and the other entries into theirs.

    `usual` is the entry under a plain loss. It stands for 0 / 0, which keeps a second derivative right there.
    """
    # If the total has no cotangent, the factor must carry the label's, and be too small to show in the other entries.
    least = lax.stop_gradient(jnp.abs(dlabel) * 2.0**-24 / total)
    factor = jnp.where(jnp.abs(dtotal) < least, least, dtotal)
    entries = jnp.where(factor == 0, usual, dlabel / jnp.where(factor == 0, 1, factor))
    # The label's entry is the largest, so its rounding error goes into the factor, which spreads it over the others.
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(entries, info.nexp, info.nmant)
    correction = jnp.where(rounded == 0, 1, entries / jnp.where(rounded == 0, 1, rounded))
    return entries.astype(dtype), factor * lax.stop_gradient(correction)


def _sum_dtype(x: jax.Array, dtypes: Operands) -> Any:
    return jnp.float32 if dtypes.matrix == jnp.float32 else x.dtype
