"""The norms' launches on one device: the forward pass, the backward pass, and a first pass that takes the moments."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._engines.rows.formula import Rows
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import Plan
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import side_by_side
from jaxkern._ops.norm import formulas, plans
from jaxkern._ops.norm.formulas import Moments
from jaxkern._ops.norm.reference import BackwardOperands, Operands, Options, Results


class Measured(NamedTuple):
    """What the first pass gives."""

    moments: Any
    total: Any = None  # Only before the forward pass of a norm with a residual.


def _for_each_example(launch: Callable[..., Any]) -> Callable[..., Any]:
    """Where each example has its own parameters, the grid gets an axis of examples. A block then sees only one set."""

    @functools.wraps(launch)
    def launch_all(options: Options, target: Target, *operands: Any, **settings: Any) -> Any:
        if not options.token_axes:
            return launch(options, target, *operands, **settings)
        one, axes = dataclasses.replace(options, token_axes=None), operands[0].x.ndim - 1 - options.token_axes
        results = side_by_side(lambda target, each: launch(one, target, *each, **settings), target, axes, operands)
        return (
            results._replace(amax=jnp.max(results.amax)) if options.amax and isinstance(results, Results) else results
        )

    return launch_all


@_for_each_example
def forward(
    options: Options, target: Target, operands: Operands, merged: Moments | None = None, *, plan: Plan | None = None
) -> Results:
    """With `merged`, the whole rows' moments, x may hold only a part of each row."""
    matrices, width = {"x": operands.x, "residual": operands.residual}, operands.x.shape[-1]
    read, written = [a.dtype for a in jax.tree.leaves(matrices)], Results(options.dtype, operands.total_dtype)

    def formula(
        rows: Rows, x: jax.Array, residual: Any, scale: Any, bias: Any, gate: Any, merged: Any
    ) -> dict[str, Any]:
        x = formulas.total(x, residual, gate, written.total)
        return {"y": formulas.forward(options, rows, x, scale, bias, jax.tree.map(rows.lookup, merged)), "total": x}

    if merged:
        plan = plans.forward_after_moments(target.card, width, [*read, options.dtype])
    plan = plan or plans.forward(
        target.card, width, read, written, centre=options.centre, gated=operands.gate is not None
    )
    if plan.row_splits > 1 and not merged:  # Blocks that split a row cannot sum it.
        return forward_after_moments(options, target, operands, moments(options, target, operands))
    inputs = _inputs(options, matrices, operands.parameters, merged=merged)
    outputs = Outputs(matrices={"y": written.y, "total": written.total}, amax="y" if options.amax else None)
    return Results(**map_rows(formula, inputs, outputs, plan=plan, target=target, name=f"{options.name}_forward"))


def forward_after_moments(options: Options, target: Target, operands: Operands, measured: Measured) -> Results:
    """The first pass has already added the residual."""
    if measured.total is not None:
        operands = operands._replace(x=measured.total, residual=None, gate=None)
    return forward(options, target, operands, measured.moments)._replace(total=measured.total)


@_for_each_example
def backward(
    options: Options,
    target: Target,
    operands: BackwardOperands,
    merged: Moments | None = None,
    *,
    dtypes: Operands,
    plan: Plan | None = None,
) -> Operands:
    """The cotangent of each operand that `dtypes` has a dtype for. `merged` is as in `forward`."""

    def formula(
        rows: Rows, x: jax.Array, dy: jax.Array, dtotal: Any, gated: Any, scale: Any, gate: Any, merged: Any
    ) -> dict[str, Any]:
        dsum, dscale = formulas.backward(options, rows, x, dy, scale, jax.tree.map(rows.lookup, merged))
        dsum = dsum if dtotal is None else dsum + dtotal
        dx, dgate = dsum if gate is None else dsum * gate, None if gated is None else dsum * gated
        return {"x": dx, "residual": dsum, "scale": dscale, "bias": dy, "gate": dgate}

    matrices = {"x": operands.x, "dy": operands.dy, "dtotal": operands.dtotal, "gated": operands.gated}
    written, width = {"x": dtypes.x, "residual": dtypes.residual}, operands.x.shape[-1]
    moved = [a.dtype for a in jax.tree.leaves(matrices)] + jax.tree.leaves(written)
    if merged:
        plan = plans.backward_after_moments(target.card, width, moved)
    plan = plan or plans.backward(target.card, width, moved, centre=options.centre, gated=operands.gate is not None)
    if plan.row_splits > 1 and not merged:
        merged = moments(options, target, operands).moments
    inputs = _inputs(options, matrices, {"scale": operands.scale, "gate": operands.gate}, merged=merged)
    if options.for_each_row:
        outputs = Outputs(matrices=written | dtypes.parameters)
    else:
        outputs = Outputs(matrices=written, column_sums=dtypes.parameters)
    return Operands(**map_rows(formula, inputs, outputs, plan=plan, target=target, name=f"{options.name}_backward"))


@_for_each_example
def moments(options: Options, target: Target, operands: Operands | BackwardOperands) -> Measured:
    """Those that the pass with these operands needs. Before the forward pass, it adds the residual too."""
    if isinstance(operands, Operands):
        matrices, parameters = {"x": operands.x, "residual": operands.residual}, {"gate": operands.gate}
        total_dtype = operands.total_dtype
    else:
        matrices, parameters, total_dtype = {"x": operands.x, "dy": operands.dy}, {"scale": operands.scale}, None

    def formula(rows: Rows, x: jax.Array, **others: Any) -> dict[str, Any]:
        x = formulas.total(x, others.get("residual"), others.get("gate"), total_dtype)
        return formulas.part_sums(options, rows, x, others.get("dy"), others.get("scale")) | {"total": x}

    fields = ("length", *Moments._fields) if options.centre else ("xx", "gx")
    wanted = {name: jnp.float32 for name in fields if "dy" in matrices or name not in ("gx", "g")}
    width, outputs = operands.x.shape[-1], Outputs(matrices={"total": total_dtype}, per_row=wanted)
    plan = plans.moments(target.card, width, [a.dtype for a in jax.tree.leaves(matrices)])
    inputs, name = _inputs(options, matrices, parameters), f"{options.name}_moments"
    parts = map_rows(formula, inputs, outputs, plan=plan, target=target, name=name)
    total = parts.pop("total")
    return Measured(formulas.merge(options, width, **parts), total)


def _inputs(options: Options, matrices: dict[str, Any], parameters: Mapping[str, Any], **per_row: Any) -> Inputs:
    tables = jax.tree.map(jnp.ravel, per_row)
    if options.for_each_row:
        return Inputs({**matrices, **parameters}, tables=tables)
    return Inputs(matrices, vectors=parameters, tables=tables)
