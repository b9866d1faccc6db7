"""The main loop: one warpgroup fills a ring of stages in shared memory, and the others multiply what is in them."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxkern._core.dot import Term
from jaxkern._engines.products import registers
from jaxkern._engines.products.plan import Plan
from jaxkern._engines.products.schedule import Schedule
from jaxkern._gpu import boxes
from jaxkern._gpu.boxes import BOX
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref
from jaxkern._gpu.warpgroups import CONSUMERS


class Stages(NamedTuple):
    x: Ref
    matrix: Ref
    full: Ref  # A warpgroup must see every phase of a barrier that it waits on, so each has its own.
    empty: Ref


@dataclasses.dataclass(frozen=True)
class Pipeline:
    target: Target
    plan: Plan
    stages: int
    steps_by_term: tuple[int, ...]  # Boxes along each one's contracted axis.
    transposed: bool

    @property
    def steps(self) -> int:
        return sum(self.steps_by_term)

    def scratch(self, dtype: DTypeLike) -> Stages:
        plan, count = self.plan, self.plan.columns // BOX
        readers: dict[str, Any] = {"num_arrivals": 1, "num_barriers": self.stages}
        return Stages(
            x=boxes.allocate([self.stages], dtype, rows=plan.rows),
            matrix=boxes.allocate([self.stages, count], dtype),
            full=plgpu.Barrier(num_arrivals=1 + count, num_barriers=self.stages * CONSUMERS),
            empty=plgpu.ClusterBarrier(collective_axes=("block",), **readers)
            if plan.cluster_size > 1
            else plgpu.Barrier(**readers),
        )

    def produce(self, stages: Stages, schedule: Schedule, terms: Sequence[Term]) -> None:
        """Loads the operands of all this block's tiles. TMA fills in zeros past the end of an array."""
        multicast, count = "block" if self.plan.cluster_size > 1 else None, schedule.count()

        @pl.loop(jnp.int32(0), count)
        def _(tile_index: jax.Array) -> None:
            row, column = schedule.corner(tile_index)

            def load(term: Term, first_step: int, own_step: jax.Array) -> None:
                step, k_window = first_step + own_step, pl.ds(own_step * BOX, BOX)
                stage = self._stage(tile_index, step)
                full = self._full(stages, tile_index, stage)
                pl.when(tile_index * self.steps + step >= self.stages)(
                    lambda: plgpu.barrier_wait(stages.empty.at[stage])
                )
                plgpu.copy_gmem_to_smem(term.x.at[pl.ds(row, self.plan.rows), k_window], stages.x.at[stage], full)
                sources = itertools.product(term.matrices, range(0, schedule.tile_columns, BOX))
                for i, (matrix, offset) in enumerate(sources):
                    n_window = pl.ds(column + offset, BOX)
                    box = matrix.at[n_window, k_window] if self.transposed else matrix.at[k_window, n_window]
                    plgpu.copy_gmem_to_smem(box, stages.matrix.at[stage, i], full, collective_axes=multicast)

            for i, (term, steps) in enumerate(zip(terms, self.steps_by_term, strict=True)):
                pl.loop(jnp.int32(0), jnp.int32(steps))(functools.partial(load, term, sum(self.steps_by_term[:i])))

        # A block must not exit while another of its cluster may still arrive on its barriers.
        pl.loop(jnp.int32(0), jnp.minimum(count * self.steps, self.stages))(
            lambda stage: plgpu.barrier_wait(stages.empty.at[stage])
        )

    def multiply(self, stages: Stages, tile_index: jax.Array) -> jax.Array:
        """The accumulator of this block's `tile_index`-th tile."""

        def add_step(step: jax.Array, accumulator: jax.Array) -> jax.Array:
            stage = self._stage(tile_index, step)
            plgpu.barrier_wait(self._full(stages, tile_index, stage))
            x, matrix = stages.x.at[stage], stages.matrix.at[stage]
            accumulator = registers.wgmma(self.target, accumulator, x, matrix, transposed=self.transposed)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: plgpu.barrier_arrive(stages.empty.at[self._stage(tile_index, step - 1)]))
            return accumulator

        zeros = registers.zeros(self.target, (self.plan.rows, self.plan.columns))
        result = registers.finish(lax.fori_loop(jnp.int32(0), jnp.int32(self.steps), add_step, zeros))
        plgpu.barrier_arrive(stages.empty.at[self._stage(tile_index, self.steps - 1)])
        return result

    def _stage(self, tile_index: jax.Array, step: jax.Array | int) -> jax.Array:
        return lax.rem(tile_index * self.steps + step, jnp.int32(self.stages))

    def _full(self, stages: Stages, tile_index: jax.Array, stage: jax.Array) -> Ref:
        return stages.full.at[stage + self.stages * lax.rem(tile_index, jnp.int32(CONSUMERS))]
