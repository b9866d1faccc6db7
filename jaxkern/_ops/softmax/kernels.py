"""The kernels of softmax, which keeps a row on the chip, and of cross-entropy, which need not."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax import plans, reference
from jaxkern._ops.softmax.reference import IGNORED, Loss
from jaxkern._runtime.axes import Maybe, present
from jaxkern._runtime.kernel import Kernel
from jaxkern._runtime.mosaic import Ref, Target
from jaxkern._runtime.plan import Plan
from jaxkern._runtime.rows import Rows, Tiles, map_rows, ordered_sum


@dataclasses.dataclass(frozen=True)
class Softmax(Kernel):
    """The softmax of x, or its logarithm; or, given `dy`, x's cotangent.

    The backward pass starts again from x. The 16-bit result is too coarse to start from: a
    log-probability near -10 is off by 3% once it is exponentiated.
    """

    log: bool
    plan: Plan | None = None

    def signature(self, x: jax.Array, dy: Maybe) -> str:
        return "*rows D, *rows D -> *rows D"

    def reference(self, x: jax.Array, dy: Maybe) -> list[jax.Array]:
        if dy is None:
            return [reference.normalise(self.log, x)]
        return list(jax.vjp(lambda x: reference.normalise(self.log, x), x)[1](dy))

    def run(self, target: Target, x: jax.Array, dy: Maybe) -> list[jax.Array]:
        def formula(rows: Rows, x: jax.Array, dy: Maybe) -> Tiles:
            wide = rows.tile.wide
            x -= wide(rows.maximum(x))
            e = jnp.exp(x)
            if dy is None:
                (total,) = rows.sums(e)
                return [x - wide(jnp.log(total)) if self.log else e * wide(1 / total)], []
            total, inner = rows.sums(e, dy if self.log else e * dy)
            return [dy - e * wide(inner / total) if self.log else e * wide(1 / total) * (dy - wide(inner / total))], []

        return map_rows(
            formula,
            self.plan or plans.softmax(x.shape[-1], x.dtype, backward=dy is not None),
            target,
            name=f"{'log_' * self.log}softmax_{'forward' if dy is None else 'backward'}",
            arrays=(x, dy),
            out_dtypes=[x.dtype],
            approx_math=True,
        )


@dataclasses.dataclass(frozen=True)
class Statistics(Kernel):
    """`Loss.statistics`. Blocks, and devices, each take some of a row's classes, and their results are merged."""

    loss: Loss
    plan: Plan | None = None

    def signature(self, logits: jax.Array, labels: jax.Array, classes: jax.Array) -> str:
        return "*rows classes, *rows, classes -> " + ", ".join(["*rows"] * (3 + bool(self.loss.label_smoothing)))

    def reference(self, logits: jax.Array, labels: jax.Array, classes: jax.Array) -> list[jax.Array]:
        return self.loss.statistics(logits, labels, classes)

    def run(self, target: Target, logits: jax.Array, labels: jax.Array, classes: jax.Array) -> list[jax.Array]:
        smooths = bool(self.loss.label_smoothing)

        def formula(rows: Rows, x: jax.Array) -> Tiles:
            # Finite, or a part of a row that is all -inf would give NaN.
            largest = jnp.maximum(rows.maximum(x), jnp.finfo(jnp.float32).min)
            return [largest, *rows.sums(jnp.exp(x - rows.tile.wide(largest)), *[x] * smooths)], []

        parts, totals, *logit_sums = map_rows(
            formula,
            self.plan or plans.loss(logits.shape[-1], logits.dtype, backward=False),
            target,
            name="cross_entropy_forward",
            arrays=[logits],
            row_dtypes=[jnp.float32] * (2 + smooths),
            approx_math=True,
        )
        largest = jnp.max(parts, axis=0)
        totals *= jnp.exp(parts - largest[None])
        # Without the barrier, XLA could pick by the row count which products to fuse into the sum.
        total = ordered_sum(lax.optimization_barrier(totals) if len(totals) > 1 else totals)
        column = (labels - classes[0])[..., None]
        picked = jnp.take_along_axis(logits, column, -1, mode="fill", fill_value=0, wrap_negative_indices=False)
        return [largest, total, picked[..., 0].astype(jnp.float32), *map(ordered_sum, logit_sums)]

    def merge(self, results: list[jax.Array], over: tuple[str, ...]) -> list[jax.Array]:
        own, total, *sums = results
        largest = lax.pmax(own, over)
        return [largest, *lax.psum([total * jnp.exp(own - largest), *sums], over)]


@dataclasses.dataclass(frozen=True)
class LogitCotangent(Kernel):
    """The logits' cotangent, from the largest logits and the cotangents of the other `Statistics`."""

    in_place: bool = False
    plan: Plan | None = None

    def signature(self, *operands: Any) -> str:
        return "*rows classes, *rows, classes, *rows, *rows, *rows, *rows -> *rows classes"

    def reference(self, logits: jax.Array, labels: jax.Array, classes: jax.Array, *per_row: Any) -> list[jax.Array]:
        columns = jax.tree.map(lambda each: each[..., None], (labels, *per_row))
        cotangent = _cotangent(logits.astype(jnp.float32), lax.broadcast_to_rank(classes, logits.ndim), *columns)
        return [cotangent.astype(logits.dtype)]

    def run(
        self, target: Target, logits: jax.Array, labels: jax.Array, classes: jax.Array, *per_row: Any
    ) -> list[jax.Array]:
        def formula(rows: Rows, x: jax.Array, first_class: Ref, *refs: Ref) -> Tiles:
            values = [rows.tile.wide(rows.lookup(ref)) for ref in present(refs)]
            return [_cotangent(x, first_class[0] + rows.tile.column_index(), *values)], []

        return map_rows(
            formula,
            self.plan or plans.loss(logits.shape[-1], logits.dtype, backward=True),
            target,
            name="cross_entropy_backward",
            arrays=[logits],
            tables=[classes[:1], *(each.ravel() for each in present((labels, *per_row)))],
            out_dtypes=[logits.dtype],
            approx_math=True,
            in_place=self.in_place,
        )


def _cotangent(
    x: Any, classes: Any, label: Any, largest: Any, dtotal: Any, dpicked: Any, dsum: Any = None
) -> jax.Array:
    result = jnp.exp(x - largest) * dtotal + jnp.where(classes == label, dpicked, 0.0)
    # An ignored row gets zeros even if its logits are not finite.
    return jnp.where(label == IGNORED, 0.0, result if dsum is None else result + dsum)
