"""The kernels of cross-entropy. Blocks, and devices, each take some of a row's classes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows, without_fma
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import MAX_SPLIT, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref
from jaxkern._ops.softmax import parts, plans, softcap
from jaxkern._ops.softmax.reference import GAP_SCALE, IGNORED, Loss, Operands, Statistics, finite_gaps

LOGITS = "*rows classes"


class PerRow(NamedTuple):
    """What the backward pass reads for each row: its label, its largest logit and the cotangents of `Statistics`."""

    label: Any
    largest: Any
    dtotal: Any = None
    dpicked: Any = None
    deach: Any = None  # What label smoothing adds to every logit's cotangent.
    dweighted: Any = None


class BackwardOperands(NamedTuple):
    logits: Any
    classes: Any
    bias: Any
    per_row: Any


@dataclasses.dataclass(frozen=True)
class CrossEntropy(OpWithBackward):
    """Returns the rows' `Statistics`, from which XLA works out the losses."""

    loss: Loss
    signature = Signature(Operands(logits=LOGITS, labels="*rows", classes="classes", bias="classes"), results="*rows")

    def obstacle(self, operands: Operands) -> str | None:
        return shape_obstacle(operands.logits.shape, MAX_SPLIT)

    def reference(self, operands: Operands) -> Statistics:
        return self.loss.statistics(operands)

    def launch(self, target: Target, operands: Operands) -> Statistics:
        loss, logits, smooths = self.loss, operands.logits, "gaps" in self.loss.asked

        def formula(rows: Rows, x: jax.Array, bias: Any, first_class: Ref) -> dict[str, Any]:
            x, _ = softcap.preprocessed(x if bias is None else x + bias, loss, logits.dtype)
            classes = None if first_class is None else first_class[0] + rows.tile.column_index()
            largest = parts.largest(rows, loss.without_padding(x, classes, -jnp.inf))
            gaps = x - rows.tile.broadcast_columns(largest)
            summands = {"total": jnp.exp(loss.without_padding(gaps, classes, -jnp.inf))}
            if "weighted" in loss.asked:
                summands["weighted"] = summands["total"] * finite_gaps(gaps)
            if smooths:
                summands["gaps"] = loss.without_padding(gaps * GAP_SCALE, classes, 0.0)
            if smooths and classes is not None:
                summands["terms"] = jnp.where(classes < loss.padding_from, jnp.float32(1), jnp.float32(0))
            return {"largest": largest, "terms": rows.tile.row_lengths() if smooths else None} | rows.sum(summands)

        tables = {"first_class": None if loss.padding_from is None else operands.classes[:1]}
        dtypes = dict.fromkeys(["largest", "total", *sorted(loss.asked), *["terms"] * smooths], jnp.float32)
        inputs, outputs = Inputs({"x": logits}, {"bias": operands.bias}, tables), Outputs(per_row=dtypes)
        plan = self.plan or plans.loss(target.card, logits.shape[-1], logits.dtype, backward=False)
        name = "cross_entropy_forward"
        by_part = map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)
        largest, weights = parts.rebased(by_part["largest"])
        results = Statistics(largest, parts.add(by_part["total"] * weights), self._picked(operands))
        own = Statistics(**by_part, picked=None)
        if own.weighted is not None:
            results = results._replace(weighted=parts.add(_rebased_weighted(own, largest[None])))
        if smooths:
            gaps = _rebased_gaps(own, largest[None])
            results = results._replace(gaps=parts.add(gaps), terms=jnp.sum(by_part["terms"], axis=0))
        # XLA copies logits that are to be overwritten, unless it sees that every read of them comes first.
        return lax.optimization_barrier(results) if self.loss.reuse_logits else results

    def _picked(self, operands: Operands) -> jax.Array:
        """Each label's logit, or zero where the label is none of this device's classes."""
        column = operands.labels - operands.classes[0]
        fill: dict[str, Any] = {"mode": "fill", "fill_value": 0, "wrap_negative_indices": False}
        picked = jnp.take_along_axis(operands.logits, column[..., None], -1, **fill)[..., 0].astype(jnp.float32)
        if operands.bias is not None:
            picked += operands.bias.at[column].get(**fill).astype(jnp.float32)
        return softcap.preprocessed(picked, self.loss, operands.logits.dtype)[0]

    def merge(self, results: Statistics, over: Statistics) -> Statistics:
        if not over.largest:
            return results
        largest = lax.pmax(results.largest, over.largest)
        sums = results._replace(
            largest=None,
            total=results.total * jnp.exp(results.largest - largest),
            gaps=None if results.gaps is None else _rebased_gaps(results, largest),
            weighted=None if results.weighted is None else _rebased_weighted(results, largest),
        )
        return lax.psum(sums, over.total)._replace(largest=largest)

    def save(self, operands: Operands, results: Statistics, differentiated: Operands) -> Any:
        per_row = PerRow(operands.labels, results.largest)
        picked = None if operands.bias is None else results.picked
        return BackwardOperands(operands.logits, operands.classes, operands.bias, per_row), picked

    def backward(self, backend: Backend, saved: Any, cotangents: Statistics, dtypes: Any) -> Operands:
        saved, picked = saved
        # The largest logit is only a shift. The caller may leave any of the others unused.
        used = cotangents.total, cotangents.picked
        dtotal, dpicked = (jnp.zeros_like(saved.per_row.largest) if each is None else each for each in used)
        deach = None if cotangents.gaps is None else cotangents.gaps * GAP_SCALE
        per_row = saved.per_row._replace(dtotal=dtotal, dpicked=dpicked, deach=deach, dweighted=cotangents.weighted)
        dlogits = CrossEntropyBackward(self.loss)(backend, saved._replace(per_row=per_row))
        if saved.bias is None:
            return Operands(logits=dlogits, labels=None, classes=None)
        # The label's entry is a row's largest by far, so the bias gets that one unrounded.
        at_label = _cotangent(self.loss, picked, self.loss.slope(picked), per_row.label, per_row)
        is_label = per_row.label[..., None] == lax.broadcast_to_rank(saved.classes, dlogits.ndim)
        dbias = jnp.where(is_label, at_label[..., None], dlogits.astype(jnp.float32)).sum(tuple(range(picked.ndim)))
        return Operands(logits=dlogits, labels=None, classes=None, bias=dbias)


@dataclasses.dataclass(frozen=True)
class CrossEntropyBackward(Kernel):
    """Returns the logits' cotangent."""

    loss: Loss
    signature = Signature(BackwardOperands(LOGITS, classes="classes", bias="classes", per_row="*rows"), results=LOGITS)

    @property
    def in_place(self) -> bool:  # type: ignore[override]
        return self.loss.reuse_logits

    def reference(self, operands: BackwardOperands) -> jax.Array:
        x, slope = self.loss.preprocessed(Operands(operands.logits, None, None, operands.bias).biased_logits())
        classes = lax.broadcast_to_rank(operands.classes, x.ndim)
        per_row = jax.tree.map(lambda each: each[..., None], operands.per_row)
        return _cotangent(self.loss, x, slope, classes, per_row).astype(operands.logits.dtype)

    def launch(self, target: Target, operands: BackwardOperands) -> jax.Array:
        def formula(rows: Rows, x: jax.Array, bias: Any, first_class: Ref, per_row: PerRow) -> dict[str, Any]:
            per_row = jax.tree.map(lambda ref: rows.tile.broadcast_columns(rows.lookup(ref)), per_row)
            x, slope = softcap.preprocessed(x if bias is None else x + bias, self.loss, logits.dtype)
            return {"x": _cotangent(self.loss, x, slope, first_class[0] + rows.tile.column_index(), per_row)}

        logits = operands.logits
        tables = {"first_class": operands.classes[:1], "per_row": jax.tree.map(jnp.ravel, operands.per_row)}
        inputs, name = Inputs({"x": logits}, {"bias": operands.bias}, tables), "cross_entropy_backward"
        outputs = Outputs({"x": logits.dtype}, in_place_columns=logits.shape[-1] if self.in_place else None)
        capped = self.loss.softcap is not None or self.loss.clip is not None
        plan = self.plan or plans.loss(target.card, logits.shape[-1], logits.dtype, backward=True, capped=capped)
        return map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)["x"]


def _cotangent(loss: Loss, x: jax.Array, slope: Any, classes: jax.Array, row: PerRow) -> jax.Array:
    """x is the preprocessed logits, and `slope` the derivative of the preprocessing."""
    gaps = x - row.largest
    dweights = row.dtotal if row.dweighted is None else row.dtotal + row.dweighted * (1 + finite_gaps(gaps))
    result = jnp.exp(gaps) * dweights + jnp.where(classes == row.label, row.dpicked, 0.0)
    ignored = row.label == IGNORED  # Such a row gets zeros even if its logits are not finite.
    result = result if row.deach is None else result + row.deach
    result = loss.without_padding(result if slope is None else result * slope, classes, 0.0)
    return jnp.where(ignored, 0.0, result)


def _rebased_weighted(part: Statistics, largest: jax.Array) -> jax.Array:
    """A part's `weighted`, measured from the whole row's largest logit instead of its own."""
    shift = part.largest - largest
    return (part.weighted + without_fma(part.total * finite_gaps(shift))) * jnp.exp(shift)


def _rebased_gaps(part: Statistics, largest: jax.Array) -> jax.Array:
    """A part's `gaps`, measured from the whole row's largest logit instead of its own."""
    return part.gaps + without_fma((part.largest - largest) * (part.terms * GAP_SCALE))
