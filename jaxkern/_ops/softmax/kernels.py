"""The kernels of softmax and log-softmax, which keep a whole row on the chip where it fits."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows, ordered_sum
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import MAX_ON_CHIP, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._ops.softmax import parts, plans, reference


class BackwardOperands(NamedTuple):
    x: Any
    dy: Any


class Merged(NamedTuple):
    """For each row: its largest number, and the sums of `exp(x - largest)` and of `Softmax.dy_term`."""

    largest: Any
    total: Any
    dy_sum: Any


@dataclasses.dataclass(frozen=True)
class Softmax(OpWithBackward):
    log: bool
    signature = Signature("*rows D", "*rows D")

    @property
    def name(self) -> str:
        return "log_softmax" if self.log else "softmax"

    def obstacle(self, x: jax.Array) -> str | None:
        return shape_obstacle(x.shape, MAX_ON_CHIP)

    def reference(self, x: jax.Array) -> jax.Array:
        return reference.normalise(x, log=self.log)

    def launch(self, target: Target, x: jax.Array) -> jax.Array:
        def formula(rows: Rows, x: jax.Array, merged: Merged | None) -> dict[str, Any]:
            broadcast = rows.tile.broadcast_columns
            x = _shifted(rows, x, merged)
            e = jnp.exp(x)
            total = rows.lookup(merged.total) if merged else rows.sum(e)
            return {"y": x - broadcast(jnp.log(total)) if self.log else e * broadcast(1 / total)}

        plan = self.plan or plans.softmax(target.card, x.shape[-1], x.dtype, backward=False)
        tables = {"merged": self.first_pass(target, x) if plan.row_splits > 1 else None}
        inputs, outputs, name = Inputs({"x": x}, tables=tables), Outputs({"y": x.dtype}), f"{self.name}_forward"
        return map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)["y"]

    def first_pass(self, target: Target, x: jax.Array, dy: jax.Array | None = None) -> Merged:
        """For rows that blocks split."""

        def formula(rows: Rows, x: jax.Array, dy: Any) -> dict[str, Any]:
            largest = parts.largest(rows, x)
            e = jnp.exp(x - rows.tile.broadcast_columns(largest))
            return Merged(largest, *rows.sum((e, None if dy is None else self.dy_term(e, dy))))._asdict()

        plan = plans.loss(target.card, x.shape[-1], x.dtype, backward=dy is not None)
        dtypes = Merged(jnp.float32, jnp.float32, None if dy is None else jnp.float32)
        inputs, outputs, name = Inputs({"x": x, "dy": dy}), Outputs(per_row=dtypes._asdict()), f"{self.name}_sums"
        own = Merged(**map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True))
        largest, weights = parts.rebased(own.largest)
        dy_sum = None if dy is None else ordered_sum(own.dy_sum) if self.log else parts.add(own.dy_sum * weights)
        return jax.tree.map(jnp.ravel, Merged(largest, parts.add(own.total * weights), dy_sum))

    def dy_term(self, e: jax.Array, dy: jax.Array) -> jax.Array:
        """What the backward pass sums along a row, besides the exponentials."""
        return dy if self.log else e * dy

    def backward(self, backend: Backend, x: jax.Array, dy: jax.Array, dtype: DTypeLike) -> jax.Array:
        return SoftmaxBackward(self)(backend, BackwardOperands(x, dy))


@dataclasses.dataclass(frozen=True)
class SoftmaxBackward(Kernel):
    """Starts again from x. A 16-bit result is too coarse: exponentiated, a log-probability near -10 is off by 3%."""

    forward: Softmax
    signature = Signature("*rows D", "*rows D")

    def reference(self, operands: BackwardOperands) -> jax.Array:
        return jax.vjp(self.forward.reference, operands.x)[1](operands.dy)[0]

    def launch(self, target: Target, operands: BackwardOperands) -> jax.Array:
        forward, x = self.forward, operands.x

        def formula(rows: Rows, x: jax.Array, dy: jax.Array, merged: Merged | None) -> dict[str, Any]:
            broadcast = rows.tile.broadcast_columns
            e = jnp.exp(_shifted(rows, x, merged))
            total, dy_sum = map(rows.lookup, merged[1:]) if merged else rows.sum((e, forward.dy_term(e, dy)))
            if forward.log:
                return {"dx": dy - e * broadcast(dy_sum / total)}
            return {"dx": e * broadcast(1 / total) * (dy - broadcast(dy_sum / total))}

        plan = self.plan or plans.softmax(target.card, x.shape[-1], x.dtype, backward=True)
        tables = {"merged": forward.first_pass(target, *operands) if plan.row_splits > 1 else None}
        inputs, outputs = Inputs(operands._asdict(), tables=tables), Outputs({"dx": x.dtype})
        name = f"{forward.name}_backward"
        return map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)["dx"]


def _shifted(rows: Rows, x: jax.Array, merged: Merged | None) -> jax.Array:
    return x - rows.tile.broadcast_columns(rows.lookup(merged.largest) if merged else rows.max(x))
