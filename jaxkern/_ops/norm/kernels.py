"""The forward and backward kernels of LayerNorm and RMSNorm, with or without a residual."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import precision
from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward, dtype_obstacle
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import MAX_ON_CHIP, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._ops.norm import formulas, plans, reference
from jaxkern._ops.norm.reference import Operands, Options, Results

ROWS = "*rows D"
AXES = Operands(x=ROWS, residual=ROWS, scale="D", bias="D")


class BackwardOperands(NamedTuple):
    """With a residual, `x` is the sum that the forward pass returned, and `dtotal` its cotangent."""

    x: Any
    dy: Any = None
    dtotal: Any = None
    scale: Any = None


@dataclasses.dataclass(frozen=True)
class Norm(OpWithBackward):
    options: Options
    signature = Signature(AXES, results=ROWS)

    def obstacle(self, operands: Operands) -> str | None:
        return dtype_obstacle(self.options.dtype) or shape_obstacle(operands.x.shape, MAX_ON_CHIP)

    def reference(self, operands: Operands) -> Results:
        return reference.norm(self.options, operands)

    def launch(self, target: Target, operands: Operands) -> Results:
        options, matrices = self.options, {"x": operands.x, "residual": operands.residual}
        read = [a.dtype for a in jax.tree.leaves(matrices)]
        written = Results(y=options.dtype, total=None if operands.residual is None else precision.promote(*read))

        def formula(rows: Rows, x: jax.Array, residual: Any, scale: Any, bias: Any) -> dict[str, Any]:
            if residual is not None:
                x = (x + residual).astype(written.total).astype(jnp.float32)
            return {"y": formulas.forward(options, rows, x, scale, bias), "total": x}

        plan = self.plan or plans.forward(target.card, operands.x.shape[-1], read, written, centre=options.centre)
        inputs = Inputs(matrices, vectors={"scale": operands.scale, "bias": operands.bias})
        outputs = Outputs(matrices=written._asdict())
        return Results(**map_rows(formula, inputs, outputs, plan=plan, target=target, name=f"{options.name}_forward"))

    def save(self, operands: Operands, results: Results, differentiated: Operands) -> BackwardOperands:
        return BackwardOperands(x=operands.x if results.total is None else results.total, scale=operands.scale)

    def backward(self, backend: Backend, saved: BackwardOperands, cotangents: Results, dtypes: Operands) -> Operands:
        if cotangents.y is None:  # Zeros in its place could meet a NaN in y, and spread it.
            return Operands(x=cotangents.total, residual=cotangents.total)
        # x and the residual get the same cotangent. It is written twice only if their dtypes differ.
        twice = dtypes.residual is not None and dtypes.residual != dtypes.x
        kernel = NormBackward(self.options, dtypes._replace(residual=dtypes.residual if twice else None))
        gradients = kernel(backend, saved._replace(dy=cotangents.y, dtotal=cotangents.total))
        return gradients if twice else gradients._replace(residual=gradients.x)


@dataclasses.dataclass(frozen=True)
class NormWithSkip(Norm):
    """A norm without a residual that hands x on as its `total`. The backward kernel then adds x's other cotangent."""

    def __call__(self, backend: Backend, operands: Operands) -> Results:
        return Norm(self.options)(backend, operands)._replace(total=operands.x)

    def save(self, operands: Operands, results: Results, differentiated: Operands) -> BackwardOperands:
        return BackwardOperands(x=operands.x, scale=operands.scale)


@dataclasses.dataclass(frozen=True)
class NormBackward(Kernel):
    """Returns the cotangent of each operand that `dtypes` has a dtype for. The scale's and the bias's are float32."""

    options: Options
    dtypes: Operands
    signature = Signature(BackwardOperands(x=ROWS, dy=ROWS, dtotal=ROWS, scale="D"), results=AXES)

    def reference(self, operands: BackwardOperands) -> Operands:
        dy = operands.dy.astype(jnp.float32)
        gradients = reference.backward(self.options, operands.x, dy, operands.scale)
        dx = gradients.x if operands.dtotal is None else gradients.x + operands.dtotal.astype(jnp.float32)
        return gradients._replace(
            x=dx.astype(self.dtypes.x),
            residual=jax.tree.map(dx.astype, self.dtypes.residual),
            bias=None if self.dtypes.bias is None else jnp.sum(dy, axis=tuple(range(dy.ndim - 1))),
        )

    def launch(self, target: Target, operands: BackwardOperands) -> Operands:
        options, dtypes = self.options, self.dtypes

        def formula(rows: Rows, x: jax.Array, dy: jax.Array, dtotal: Any, scale: Any, merged: Any) -> dict[str, Any]:
            dx, dscale = formulas.backward(options, rows, x, dy, scale, jax.tree.map(rows.lookup, merged))
            dx = dx if dtotal is None else dx + dtotal
            return {"x": dx, "residual": dx, "scale": dscale, "bias": dy}

        matrices = {"x": operands.x, "dy": operands.dy, "dtotal": operands.dtotal}
        written = {"x": dtypes.x, "residual": dtypes.residual}
        moved = [a.dtype for a in jax.tree.leaves(matrices)] + jax.tree.leaves(written)
        plan = self.plan or plans.backward(target.card, operands.x.shape[-1], moved, centre=options.centre)
        merged = self._merged_moments(target, operands) if plan.row_splits > 1 else None
        inputs = Inputs(matrices, vectors={"scale": operands.scale}, tables={"merged": merged})
        outputs = Outputs(matrices=written, column_sums={"scale": dtypes.scale, "bias": dtypes.bias})
        return Operands(**map_rows(formula, inputs, outputs, plan=plan, target=target, name=f"{options.name}_backward"))

    def _merged_moments(self, target: Target, operands: BackwardOperands) -> formulas.Moments:
        """A first pass, for rows that the blocks of the second pass split and so cannot sum."""
        options, width = self.options, operands.x.shape[-1]
        wanted = dict.fromkeys(("length", *formulas.Moments._fields) if options.centre else ("xx", "gx"), jnp.float32)
        inputs = Inputs({"x": operands.x, "dy": operands.dy}, vectors={"scale": operands.scale})
        formula, outputs = functools.partial(formulas.part_sums, options), Outputs(per_row=wanted)
        plan = plans.moments(target.card, width, [operands.x.dtype, operands.dy.dtype])
        parts = map_rows(formula, inputs, outputs, plan=plan, target=target, name=f"{options.name}_moments")
        return jax.tree.map(jnp.ravel, formulas.merge(options, width, **parts))
