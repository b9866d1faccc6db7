"""RoPE's kernels. A row is one head of one token.

A rotation's transpose is the rotation back, so `Rotate` serves both directions, unless a norm comes first.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core.backend import Backend
from jaxkern._core.op import Kernel, OpWithBackward
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref
from jaxkern._ops.norm import formulas as norm_formulas
from jaxkern._ops.norm import reference as norm_reference
from jaxkern._ops.rope import plans, rotation
from jaxkern._ops.rope.angles import Angles
from jaxkern._ops.rope.formulas import Rotator
from jaxkern._ops.rope.rotation import Operands, Options

HEADS = "*batch seq heads D"


class Saved(NamedTuple):
    operands: Operands  # Without x, unless the backward kernel needs it.
    x_for_angles: Any  # x, if the angles are differentiated.


class BackwardOperands(NamedTuple):
    x: Any
    dy: Any
    scale: Any
    angles: Any


@dataclasses.dataclass(frozen=True)
class Rotate(OpWithBackward):
    """Returns x rotated, after the norm if there is one."""

    options: Options

    @property
    def in_place(self) -> bool:  # type: ignore[override]
        return self.options.reuse_input

    def signature_for(self, operands: Operands) -> Signature:
        axes = Operands(x=HEADS, scale="D", angles=rotation.angle_axes(self.options, operands))
        return Signature(axes, results=HEADS)

    def obstacle(self, operands: Operands) -> str | None:
        if operands.angles.cos is not None and operands.angles.cos.size >= 2**31:
            return "the kernel counts a table's entries in 32 bits"
        if self.options.sections and operands.angles.position.size >= 2**31:
            return "the kernel counts the positions in 32 bits"
        return shape_obstacle(operands.x.shape, plans.MAX_WIDTH)

    def reference(self, operands: Operands) -> jax.Array:
        return rotation.rotate(self.options, operands)

    def launch(self, target: Target, operands: Operands) -> jax.Array:
        options, x, pairs = self.options, operands.x, operands.angles.pairs
        heads, width = x.shape[-2:]
        in_place = options.reuse_input and x.size // width % plans.MIN_ROWS_IN_PLACE == 0
        moved = 2 * pairs if in_place else width
        # Halves that are too short to load apart stay in one tile, and each element's partner is read again.
        plain = not (options.interleaved or options.norm or in_place) and operands.angles.second_cos is None
        rereads = plain and plans.too_short_to_split(pairs, x.dtype) and x.size < 2**31
        edges = [] if rereads else plans.edges(moved, pairs, interleaved=options.interleaved)

        def formula(rows: Rows, x: jax.Array, scale: Any, flat_x: Ref, angles: Angles) -> dict[str, Any]:
            rotator = Rotator(options, rows, heads, pairs, angles)
            x = norm_formulas.forward(options.norm, rows, x, scale, bias=None) if options.norm else x
            return {"x": rotator.whole_heads(flat_x, x) if rereads else rotator.split_heads(x)}

        tables = {"flat_x": x.ravel() if rereads else None, "angles": _flat(operands.angles)}
        inputs = Inputs({"x": x}, vectors={"scale": operands.scale}, tables=tables, edges=edges)
        outputs = Outputs({"x": x.dtype}, in_place_columns=moved if in_place else None)
        plan = self.plan or plans.fit(target.card, moved, edges, x.dtype, divisor=pairs if rereads else width)
        name = "rms_norm_rope_forward" if options.norm else "rope"
        # The approximate sine and cosine are within 4e-7 on [-pi, pi], which is where the angles lie.
        return map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)["x"]

    def save(self, operands: Operands, y: jax.Array, differentiated: Operands) -> Saved:
        x_for_angles = operands.x if any(differentiated.angles) else None
        return Saved(operands if self.options.norm else operands._replace(x=None), x_for_angles)

    def backward(self, backend: Backend, saved: Saved, dy: jax.Array, dtypes: Operands) -> Operands:
        operands = saved.operands
        if self.options.norm:
            gradients = NormRotateBackward(self.options)(backend, BackwardOperands(dy=dy, **operands._asdict()))
        else:
            dx = Rotate(self.options.transposed())(backend, operands._replace(x=dy))
            gradients = Operands(x=dx, scale=None, angles=None)
        if saved.x_for_angles is None:
            return gradients
        dangles = rotation.angle_cotangents(self.options, operands._replace(x=saved.x_for_angles), dy)
        return gradients._replace(angles=dangles)


@dataclasses.dataclass(frozen=True)
class NormRotateBackward(Kernel):
    """Returns the cotangents of x and, in float32, of the scale, for a `Rotate` with a norm."""

    options: Options

    def signature_for(self, operands: BackwardOperands) -> Signature:
        axes = BackwardOperands(x=HEADS, dy=HEADS, scale="D", angles=rotation.angle_axes(self.options, operands))
        return Signature(axes, results=Operands(x=HEADS, scale="D", angles=None))

    def reference(self, operands: BackwardOperands) -> Operands:
        assert self.options.norm
        dy = Operands(operands.dy.astype(jnp.float32), scale=None, angles=operands.angles)
        unrotated = rotation.rotate(self.options.transposed(), dy)
        gradients = norm_reference.backward(self.options.norm, operands.x, unrotated, operands.scale)
        return Operands(x=gradients.x.astype(operands.x.dtype), scale=gradients.scale, angles=None)

    def launch(self, target: Target, operands: BackwardOperands) -> Operands:
        options, x, pairs, has_scale = self.options, operands.x, operands.angles.pairs, operands.scale is not None
        heads, width = x.shape[-2:]

        def formula(rows: Rows, x: jax.Array, dy: jax.Array, scale: Any, angles: Angles) -> dict[str, Any]:
            assert options.norm
            dy = Rotator(options.transposed(), rows, heads, pairs, angles).split_heads(dy)
            dx, dscale = norm_formulas.backward(options.norm, rows, x, dy, scale)
            return {"x": dx, "scale": dscale}

        edges = plans.edges(width, pairs, interleaved=options.interleaved)
        plan, tables = plans.fit(target.card, width, edges, x.dtype, divisor=width), {"angles": _flat(operands.angles)}
        inputs = Inputs({"x": x, "dy": operands.dy}, vectors={"scale": operands.scale}, tables=tables, edges=edges)
        outputs = Outputs({"x": x.dtype}, column_sums={"scale": jnp.float32 if has_scale else None})
        if has_scale:
            plan = plans.persistent(target.card, plan, width, x.dtype, tables=operands.angles.cos is not None)
        plan, name = self.plan or plan, "rms_norm_rope_backward"
        gradients = map_rows(formula, inputs, outputs, plan=plan, target=target, name=name, approx_math=True)
        return Operands(angles=None, **gradients)


def _flat(angles: Angles) -> Angles:
    """As `Rotator` indexes them."""
    return jax.tree.map(jnp.ravel, angles._replace(radians=None))._replace(radians=angles.radians)
