"""The reductions' kernels. Blocks each take part of a wide row, and XLA merges their few results.

They need no backward kernel: a sum's transpose is a broadcast, which XLA fuses into whatever reads it.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core import precision
from jaxkern._core.op import Op, dtype_obstacle
from jaxkern._core.signature import Signature
from jaxkern._engines.rows.formula import Rows, ordered_sum
from jaxkern._engines.rows.kernel import Inputs, Outputs, map_rows
from jaxkern._engines.rows.plan import MAX_SPLIT, shape_obstacle
from jaxkern._gpu.card import Target
from jaxkern._ops.reduce import plans, reference


class Argmax(Op):
    signature = Signature("*rows D", "*rows")

    def obstacle(self, x: jax.Array) -> str | None:
        return shape_obstacle(x.shape, MAX_SPLIT)

    def reference(self, x: jax.Array) -> jax.Array:
        return reference.argmax(x).astype(jnp.int32)

    def launch(self, target: Target, x: jax.Array) -> jax.Array:
        def formula(rows: Rows, x: jax.Array) -> dict[str, Any]:
            largest = rows.max(x)
            # Where there is a NaN, nothing equals the maximum.
            wins = (x == rows.tile.broadcast_columns(largest)) | (x != x)
            first = -rows.max(jnp.where(wins, -rows.tile.column_index().astype(jnp.float32), -jnp.inf))
            return {"largest": largest, "first": first}

        plan = self.plan or plans.along_rows(target.card, x.shape[-1], x.dtype)
        outputs = Outputs(per_row={"largest": jnp.float32, "first": jnp.int32})
        parts = map_rows(formula, Inputs({"x": x}), outputs, plan=plan, target=target, name="argmax")
        largest, first = parts["largest"], parts["first"]
        if plan.row_splits == 1:
            return first[0]
        return precision.first_largest(jnp.max(largest, axis=0), largest, first, x.shape[-1])


@dataclasses.dataclass(frozen=True)
class _Sum(Op):
    """Returns the sum unrounded, so that devices add up their parts before the caller rounds it to `dtype`."""

    dtype: DTypeLike

    def obstacle(self, x: jax.Array) -> str | None:
        return dtype_obstacle(self.dtype) or shape_obstacle(x.shape, MAX_SPLIT)

    def drawback(self, x: jax.Array) -> str:
        return "XLA sums at the speed of memory, and can fuse the sum into whatever computes x"


class RowSum(_Sum):
    signature = Signature("*rows columns", "*rows")

    def reference(self, x: jax.Array) -> jax.Array:
        return reference.row_sum(x, dtype=precision.working(x.dtype, self.dtype))

    def launch(self, target: Target, x: jax.Array) -> jax.Array:
        plan = self.plan or plans.along_rows(target.card, x.shape[-1], x.dtype)
        inputs, outputs = Inputs({"x": x}), Outputs(per_row={"y": jnp.float32})
        parts = map_rows(lambda rows, x: {"y": rows.sum(x)}, inputs, outputs, plan=plan, target=target, name="row_sum")
        return ordered_sum(parts["y"])


class ColumnSum(_Sum):
    signature = Signature("*rows D", "D")

    def reference(self, x: jax.Array) -> jax.Array:
        return reference.col_sum(x, dtype=precision.working(x.dtype, self.dtype))

    def launch(self, target: Target, x: jax.Array) -> jax.Array:
        plan = self.plan or plans.down_columns(target.card, x.shape[-1], x.dtype)
        inputs, outputs = Inputs({"x": x}), Outputs(column_sums={"y": jnp.float32})
        return map_rows(lambda rows, x: {"y": x}, inputs, outputs, plan=plan, target=target, name="col_sum")["y"]
