"""The reductions' kernels. Blocks each take part of a wide row, and XLA merges their few results.

They need no backward kernel: a sum's transpose is a broadcast, which XLA fuses into whatever reads it.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxkern._ops.reduce import plans, reference
from jaxkern._runtime.kernel import Kernel
from jaxkern._runtime.mosaic import Target
from jaxkern._runtime.plan import Plan
from jaxkern._runtime.rows import Rows, Tiles, map_rows, ordered_sum


@dataclasses.dataclass(frozen=True)
class Argmax(Kernel):
    plan: Plan | None = None

    def signature(self, x: jax.Array) -> str:
        return "*rows D -> *rows"

    def reference(self, x: jax.Array) -> list[jax.Array]:
        return [reference.argmax(x).astype(jnp.int32)]

    def run(self, target: Target, x: jax.Array) -> list[jax.Array]:
        def formula(rows: Rows, x: jax.Array) -> Tiles:
            largest = rows.maximum(x)
            wins = (x == rows.tile.wide(largest)) | (x != x)  # Where there is a NaN, nothing equals the maximum.
            first = -rows.maximum(jnp.where(wins, -rows.tile.column_index().astype(jnp.float32), -jnp.inf))
            return [largest, first], []

        plan = self.plan or plans.along_rows(x.shape[-1], x.dtype)
        largest, first = map_rows(formula, plan, target, name="argmax", arrays=[x], row_dtypes=[jnp.float32, jnp.int32])
        wins = (largest == jnp.max(largest, axis=0, keepdims=True)) | (largest != largest)
        return [first[0] if plan.splits == 1 else jnp.min(jnp.where(wins, first, x.shape[-1]), axis=0)]


@dataclasses.dataclass(frozen=True)
class RowSum(Kernel):
    """Sums in float32."""

    plan: Plan | None = None

    def signature(self, x: jax.Array) -> str:
        return "*rows columns -> *rows"

    def reference(self, x: jax.Array) -> list[jax.Array]:
        return [reference.row_sum(x, dtype=jnp.float32)]

    def run(self, target: Target, x: jax.Array) -> list[jax.Array]:
        plan = self.plan or plans.along_rows(x.shape[-1], x.dtype)
        (parts,) = map_rows(
            lambda rows, x: (rows.sums(x), []), plan, target, name="row_sum", arrays=[x], row_dtypes=[jnp.float32]
        )
        return [ordered_sum(parts)]


@dataclasses.dataclass(frozen=True)
class ColumnSum(Kernel):
    """Sums in float32."""

    plan: Plan | None = None

    def signature(self, x: jax.Array) -> str:
        return "*rows D -> D"

    def reference(self, x: jax.Array) -> list[jax.Array]:
        return [reference.col_sum(x, dtype=jnp.float32)]

    def run(self, target: Target, x: jax.Array) -> list[jax.Array]:
        plan = self.plan or plans.down_columns(x.shape[-1], x.dtype)
        return map_rows(lambda rows, x: ([], [x]), plan, target, name="col_sum", arrays=[x], sums=1)
