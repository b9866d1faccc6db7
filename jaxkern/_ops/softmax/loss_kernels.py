"""The kernels of cross-entropy. Blocks, and devices, each take some of a row's classes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows, ordered_sum, without_fma
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import MAX_SPLIT, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref
from jaxkern._ops.softmax import plans
from jaxkern._ops.softmax.reference import IGNORED, Loss, Operands, Statistics

LOGITS = "*rows classes"


class PerRow(NamedTuple):
    """What the backward pass reads for each row: its label, its largest logit and the cotangents of `Statistics`."""

    label: Any
    largest: Any
    dtotal: Any = None
    dpicked: Any = None
    dlogit_sum: Any = None


class BackwardOperands(NamedTuple):
    logits: Any
    classes: Any
    per_row: Any


@dataclasses.dataclass(frozen=True)
class CrossEntropy(OpWithBackward):
    """Returns the rows' `Statistics`, from which XLA works out the losses."""

    loss: Loss
    signature = Signature(Operands(logits=LOGITS, labels="*rows", classes="classes"), results="*rows")

    def obstacle(self, operands: Operands) -> str | None:
        return shape_obstacle(operands.logits.shape, MAX_SPLIT)

    def reference(self, operands: Operands) -> Statistics:
        return self.loss.statistics(operands)

    def launch(self, target: Target, operands: Operands) -> Statistics:
        logits, smooths = operands.logits, bool(self.loss.label_smoothing)

        def formula(rows: Rows, x: jax.Array) -> dict[str, Any]:
            # Finite, or a part of a row that is all -inf would give NaN.
            largest = jnp.maximum(rows.max(x), jnp.finfo(jnp.float32).min)
            total, logit_sum = rows.sum((jnp.exp(x - rows.tile.broadcast_columns(largest)), x if smooths else None))
            return {"largest": largest, "total": total, "logit_sum": logit_sum}

        dtypes = {"largest": jnp.float32, "total": jnp.float32, "logit_sum": jnp.float32 if smooths else None}
        inputs, outputs, name = Inputs({"x": logits}), Outputs(per_row=dtypes), "cross_entropy_forward"
        plan = self.plan or plans.loss(target.card, logits.shape[-1], logits.dtype, backward=False)
        parts = map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)
        largest = jnp.max(parts["largest"], axis=0)
        totals = parts["total"] * jnp.exp(parts["largest"] - largest[None])
        column = (operands.labels - operands.classes[0])[..., None]
        picked = jnp.take_along_axis(logits, column, -1, mode="fill", fill_value=0, wrap_negative_indices=False)
        results = Statistics(
            largest=largest,
            total=ordered_sum(without_fma(totals) if len(totals) > 1 else totals),
            picked=picked[..., 0].astype(jnp.float32),
            logit_sum=jax.tree.map(ordered_sum, parts["logit_sum"]),
        )
        # XLA copies logits that are to be overwritten, unless it sees that every read of them comes first.
        return lax.optimization_barrier(results) if self.loss.reuse_logits else results

    def merge(self, results: Statistics, over: Statistics) -> Statistics:
        if not over.largest:
            return results
        largest = lax.pmax(results.largest, over.largest)
        sums = results._replace(largest=None, total=results.total * jnp.exp(results.largest - largest))
        return lax.psum(sums, over.total)._replace(largest=largest)

    def save(self, operands: Operands, results: Statistics, differentiated: Operands) -> BackwardOperands:
        return BackwardOperands(operands.logits, operands.classes, PerRow(operands.labels, results.largest))

    def backward(self, backend: Backend, saved: BackwardOperands, cotangents: Statistics, dtypes: Operands) -> Operands:
        # The largest logit is only a shift. A label_smoothing of 1 leaves the picked one unused.
        dpicked = jnp.zeros_like(cotangents.total) if cotangents.picked is None else cotangents.picked
        per_row = saved.per_row._replace(dtotal=cotangents.total, dpicked=dpicked, dlogit_sum=cotangents.logit_sum)
        dlogits = CrossEntropyBackward(in_place=self.loss.reuse_logits)(backend, saved._replace(per_row=per_row))
        return Operands(logits=dlogits, labels=None, classes=None)


@dataclasses.dataclass(frozen=True)
class CrossEntropyBackward(Kernel):
    """Returns the logits' cotangent."""

    in_place: bool = False
    signature = Signature(BackwardOperands(logits=LOGITS, classes="classes", per_row="*rows"), results=LOGITS)

    def reference(self, operands: BackwardOperands) -> jax.Array:
        x, per_row = operands.logits.astype(jnp.float32), jax.tree.map(lambda each: each[..., None], operands.per_row)
        return _cotangent(x, lax.broadcast_to_rank(operands.classes, x.ndim), per_row).astype(operands.logits.dtype)

    def launch(self, target: Target, operands: BackwardOperands) -> jax.Array:
        def formula(rows: Rows, x: jax.Array, first_class: Ref, per_row: PerRow) -> dict[str, Any]:
            per_row = jax.tree.map(lambda ref: rows.tile.broadcast_columns(rows.lookup(ref)), per_row)
            return {"dx": _cotangent(x, first_class[0] + rows.tile.column_index(), per_row)}

        logits = operands.logits
        tables = {"first_class": operands.classes[:1], "per_row": jax.tree.map(jnp.ravel, operands.per_row)}
        inputs, name = Inputs({"x": logits}, tables=tables), "cross_entropy_backward"
        outputs = Outputs({"dx": logits.dtype}, in_place_columns=logits.shape[-1] if self.in_place else None)
        plan = self.plan or plans.loss(target.card, logits.shape[-1], logits.dtype, backward=True)
        return map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)["dx"]


def _cotangent(x: jax.Array, classes: jax.Array, row: PerRow) -> jax.Array:
    result = jnp.exp(x - row.largest) * row.dtotal + jnp.where(classes == row.label, row.dpicked, 0.0)
    # An ignored row gets zeros even if its logits are not finite.
    return jnp.where(row.label == IGNORED, 0.0, result if row.dlogit_sum is None else result + row.dlogit_sum)
