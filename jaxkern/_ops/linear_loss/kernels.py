"""The fused matmul, which stores exponentials in the place of the logits, and two small steps around it.

Each is a `Kernel` so that a device works on its own classes, and exchanges only numbers for each row.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import lowering, precision
from jaxkern._core.op import Kernel
from jaxkern._core.signature import Signature
from jaxkern._engines.products import masks, registers
from jaxkern._engines.products.kernel import Inputs, Outputs, Update, map_product
from jaxkern._engines.products.plan import Plan
from jaxkern._gpu.card import Target
from jaxkern._ops.linear_loss import plans
from jaxkern._ops.linear_loss.chunks import Operands
from jaxkern._ops.linear_loss.reference import Options
from jaxkern._ops.softmax import softcap
from jaxkern._ops.softmax.loss_kernels import LOGITS
from jaxkern._ops.softmax.reference import GAP_SCALE


class Shifted(NamedTuple):
    operands: Any
    shift: Any
    stale: Any = None  # The `values` of an earlier launch, to write over,
    redo: Any = None  # and the rows to do that for. Only their other results are valid.


class Exponentiated(NamedTuple):
    """`values`, `others`, `largest` and `argmax` leave the label out."""

    values: Any  # exp(logit - shift), times the derivative of the logits' preprocessing.
    others: Any  # The sum of exp(logit - shift).
    largest: Any  # Before the preprocessing.
    label_logit: Any  # Before the preprocessing, or zero for a label that is no class.
    gaps: Any = None  # The sum of (logit - shift) * GAP_SCALE.
    argmax: Any = None
    logits: Any = None  # The matmul's result, if the options ask for it.


class Entries(NamedTuple):
    values: Any
    labels: Any
    entries: Any
    classes: Any


def axes(options: Options) -> Operands:
    return Operands(
        "*rows Width", "classes Width" if options.transposed else "Width classes", "classes", "*rows", "classes"
    )


@dataclasses.dataclass(frozen=True)
class LabelLogits(Kernel):
    """Estimates `Exponentiated.label_logit`. It sums in another order than a matmul, so it may round otherwise."""

    options: Options
    counted_by_explain = False

    def signature_for(self, operands: Operands) -> Signature:
        return Signature(axes(self.options), results="*rows")

    def reference(self, operands: Operands) -> jax.Array:
        # XLA shares this product with that of `Exponentials`. A gather from split classes would exchange whole rows.
        return _at_labels(self.options.logits(operands), operands)

    def launch(self, target: Target, operands: Operands) -> jax.Array:
        x, matrix, bias, labels, classes = operands
        column = labels - classes[0]
        take = functools.partial(jnp.take, indices=column, mode="clip")
        columns = take(matrix, axis=0) if self.options.transposed else jnp.moveaxis(take(matrix, axis=1), 0, -1)
        logits = jnp.sum(x.astype(jnp.float32) * columns.astype(jnp.float32), axis=-1)
        logits = logits if bias is None else logits + take(bias).astype(jnp.float32)
        return jnp.where((column >= 0) & (column < len(classes)), logits, 0)


@dataclasses.dataclass(frozen=True)
class Exponentials(Kernel):
    """Takes `Shifted` and returns `Exponentiated`."""

    options: Options
    counted_by_explain: bool = True  # type: ignore[misc]
    in_place = True

    def signature_for(self, operands: Shifted) -> Signature:
        results = Exponentiated(LOGITS, *["*rows"] * 5)._replace(logits=LOGITS)
        return Signature(Shifted(axes(self.options), "*rows", LOGITS, "*rows"), results)

    def without_unused(self, used: Exponentiated) -> Kernel | None:
        if used.logits or not self.options.returns_logits:
            return None
        return dataclasses.replace(self, options=dataclasses.replace(self.options, returns_logits=False))

    def reference(self, shifted: Shifted) -> Exponentiated:
        operands, loss = shifted.operands, self.options.loss
        given = self.options.loss_operands(operands)
        logits = loss.without_nan(given.biased_logits())
        classes, (preprocessed, slope) = lax.broadcast_to_rank(operands.classes, logits.ndim), loss.preprocessed(logits)

        def others(each: jax.Array) -> jax.Array:
            kept = jnp.where(_is_label(operands.labels, operands.classes), -jnp.inf, each)
            return loss.without_padding(kept, classes, -jnp.inf)

        values = jnp.exp(others(preprocessed) - shifted.shift[..., None])
        gaps = loss.without_padding((logits - shifted.shift[..., None]) * GAP_SCALE, classes, 0.0)
        argmax = self.options.argmax_of(others(logits), operands.classes)
        return Exponentiated(
            values=(values * slope).astype(operands.x.dtype),
            others=jnp.sum(values, axis=-1),
            largest=lax.stop_gradient(precision.max_or_nan(others(logits), -1)),
            label_logit=_at_labels(logits, operands),
            gaps=jnp.sum(gaps, axis=-1) if "gaps" in loss.asked else None,
            argmax=None if argmax is None else argmax + jnp.min(operands.classes),
            logits=given.logits if self.options.returns_logits else None,
        )

    def launch(self, target: Target, shifted: Shifted) -> Exponentiated:
        operands, shift, stale, redo = shifted
        empty = functools.partial(lax.empty, (*shift.shape, len(operands.classes)), operands.x.dtype)
        if stale is None:  # Both launches are then the same kernel, which is lowered and compiled once.
            stale, redo = empty(), jnp.ones(shift.shape, bool)
        shifted = Shifted(operands, shift, (stale, empty() if self.options.returns_logits else None), redo)
        plan = self.plan or plans.exponentials(self.options, operands.x.shape[-1], biased=operands.bias is not None)
        return lowering.shared(_exponentials, (self.options, plan), Target(target.card, target.interpret), shifted)

    def merge(self, results: Exponentiated, over: Exponentiated) -> Exponentiated:
        if not over.largest:
            return results
        # pmax need not pass a NaN on, and the argmax is the first NaN.
        own = jnp.where(jnp.isnan(results.largest), jnp.inf, results.largest)
        largest, argmax = lax.pmax(own, over.largest), results.argmax
        if argmax is not None:
            argmax = lax.pmin(jnp.where(own == largest, argmax, jnp.iinfo(jnp.int32).max), over.argmax)
        others, label_logit, gaps = lax.psum((results.others, results.label_logit, results.gaps), over.others)
        return Exponentiated(results.values, others, largest, label_logit, gaps, argmax, results.logits)


class SetLabels(Kernel):
    """Returns the values with each row's entry at its label."""

    signature = Signature(Entries(LOGITS, "*rows", "*rows", "classes"), results=LOGITS)

    def reference(self, operands: Entries) -> jax.Array:
        return jnp.where(_is_label(operands.labels, operands.classes), operands.entries[..., None], operands.values)

    def launch(self, target: Target, operands: Entries) -> jax.Array:
        values, labels, entries, classes = operands
        at = values.reshape(-1, len(classes)).at[jnp.arange(labels.size, dtype=jnp.int32), labels.ravel() - classes[0]]
        return at.set(entries.ravel(), mode="drop", unique_indices=True, wrap_negative_indices=False).reshape(
            values.shape
        )


@functools.partial(jax.jit, static_argnames=("options", "plan", "target"))
def _exponentials(options: Options, plan: Plan, target: Target, shifted: Shifted) -> Exponentiated:
    (x, matrix, bias, labels, classes), loss = shifted.operands, options.loss
    is_padded = loss.padding_from is not None or len(classes) % plan.columns
    real_columns = jnp.clip((loss.padding_from or jnp.iinfo(jnp.int32).max) - classes[0], 0, len(classes))
    reciprocal = functools.partial(registers.reciprocal, target)

    def formula(products: list[jax.Array], columns: jax.Array, given: Inputs) -> Outputs:
        # Rounded as cuBLAS would store them, so that a model has the same loss whether or not its logits exist.
        rounded = registers.rounded_to_bfloat16(target, products[0])
        logits = loss.without_nan(rounded if bias is None else rounded + given.per_column)
        shift, label, limit = given.per_row
        take_out = functools.partial(masks.take_out, target, columns=columns, chosen=label, limit=limit)
        others, at_label = take_out(logits, -jnp.inf)
        values, slope = softcap.exponential(others, dataclasses.replace(loss, clips_nan=False), shift, reciprocal)
        if loss.softcap or loss.clip:  # They make -inf finite.
            values, _ = take_out(values, 0.0)
        gaps = logits * GAP_SCALE - shift * GAP_SCALE  # One fused multiply-add an element.
        gaps = jnp.where(columns < limit, gaps, 0.0) if is_padded else gaps
        return Outputs(
            elements=(values if slope is None else values * slope, rounded if options.returns_logits else None),
            row_sums=(values, at_label, gaps if "gaps" in loss.asked else None),
            largest=others,
            first_largest=others if options.argmax else None,
        )

    limits = jnp.full(labels.shape, real_columns)
    outputs = map_product(
        formula,
        x,
        [matrix],
        Inputs(per_row=(shifted.shift, labels - classes[0], limits), per_column=bias),
        transposed=options.transposed,
        plan=plan,
        target=target,
        name="linear_cross_entropy",
        update=Update(shifted.stale, shifted.redo),
    )
    (others, label_logit, gaps), first = outputs.row_sums, outputs.first_largest
    (values, logits), argmax = outputs.elements, None if first is None else first + classes[0]
    return Exponentiated(values, others, outputs.largest, label_logit, gaps, argmax, logits)


def _at_labels(logits: jax.Array, operands: Operands) -> jax.Array:
    return jnp.sum(jnp.where(_is_label(operands.labels, operands.classes), logits, 0), axis=-1)


def _is_label(labels: jax.Array, classes: jax.Array) -> jax.Array:
    return labels[..., None] == lax.broadcast_to_rank(classes, labels.ndim + 1)
