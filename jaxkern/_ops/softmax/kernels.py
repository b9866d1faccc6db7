"""The kernels of softmax and log-softmax, which keep a whole row on the chip."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import MAX_ON_CHIP, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._ops.softmax import plans, reference


class BackwardOperands(NamedTuple):
    x: Any
    dy: Any


@dataclasses.dataclass(frozen=True)
class Softmax(OpWithBackward):
    log: bool
    signature = Signature("*rows D", "*rows D")

    def obstacle(self, x: jax.Array) -> str | None:
        return shape_obstacle(x.shape, MAX_ON_CHIP)

    def reference(self, x: jax.Array) -> jax.Array:
        return reference.normalise(x, log=self.log)

    def launch(self, target: Target, x: jax.Array) -> jax.Array:
        def formula(rows: Rows, x: jax.Array) -> dict[str, Any]:
            broadcast = rows.tile.broadcast_columns
            x -= broadcast(rows.max(x))
            e = jnp.exp(x)
            total = rows.sum(e)
            return {"y": x - broadcast(jnp.log(total)) if self.log else e * broadcast(1 / total)}

        plan = self.plan or plans.softmax(target.card, x.shape[-1], x.dtype, backward=False)
        name = "log_softmax_forward" if self.log else "softmax_forward"
        inputs, outputs = Inputs({"x": x}), Outputs({"y": x.dtype})
        return map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)["y"]

    def backward(self, backend: Backend, x: jax.Array, dy: jax.Array, dtype: Any) -> jax.Array:
        return SoftmaxBackward(self)(backend, BackwardOperands(x, dy))


@dataclasses.dataclass(frozen=True)
class SoftmaxBackward(Kernel):
    """Starts again from x. A 16-bit result is too coarse: exponentiated, a log-probability near -10 is off by 3%."""

    forward: Softmax
    signature = Signature("*rows D", "*rows D")

    def reference(self, operands: BackwardOperands) -> jax.Array:
        return jax.vjp(self.forward.reference, operands.x)[1](operands.dy)[0]

    def launch(self, target: Target, operands: BackwardOperands) -> jax.Array:
        def formula(rows: Rows, x: jax.Array, dy: jax.Array) -> dict[str, Any]:
            broadcast = rows.tile.broadcast_columns
            e = jnp.exp(x - broadcast(rows.max(x)))
            if self.forward.log:
                total, dy_sum = rows.sum((e, dy))
                return {"dx": dy - e * broadcast(dy_sum / total)}
            total, weighted = rows.sum((e, e * dy))
            return {"dx": e * broadcast(1 / total) * (dy - broadcast(weighted / total))}

        x, name = operands.x, "log_softmax_backward" if self.forward.log else "softmax_backward"
        plan = self.plan or plans.softmax(target.card, x.shape[-1], x.dtype, backward=True)
        inputs, outputs = Inputs(operands._asdict()), Outputs({"dx": x.dtype})
        return map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)["dx"]
