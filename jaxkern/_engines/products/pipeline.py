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
from jaxkern._engines.products.schedule import Index, Schedule, Tile
from jaxkern._gpu import boxes
from jaxkern._gpu.boxes import BOX, LAYOUT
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
    """With `contracts_rows` it works out `x.T @ matrix`, of one term, over the rows of each tile's group."""

    target: Target
    plan: Plan
    stages: int
    steps_by_term: tuple[int, ...]  # Boxes along each one's contracted axis.
    transposed: bool
    contracts_rows: bool

    def scratch(self, dtype: DTypeLike) -> Stages:
        plan, count = self.plan, self.plan.columns // BOX
        readers: dict[str, Any] = {"num_arrivals": plan.parts, "num_barriers": self.stages}
        x_copies = plan.block_rows // (BOX if self.contracts_rows else plan.rows)
        return Stages(
            x=boxes.allocate([self.stages, plan.parts], dtype, rows=plan.rows),
            matrix=boxes.allocate([self.stages, count], dtype),
            full=plgpu.Barrier(num_arrivals=x_copies + count, num_barriers=self.stages * CONSUMERS // plan.parts),
            empty=plgpu.ClusterBarrier(collective_axes=("block",), **readers)
            if plan.cluster_size > 1
            else plgpu.Barrier(**readers),
        )

    def produce(self, stages: Stages, schedule: Schedule, terms: Sequence[Term]) -> None:
        """Loads the operands of all this block's tiles. TMA fills in zeros past the end of an array."""

        def take(tile: Tile) -> None:
            for i, (term, steps) in enumerate(zip(terms, self.steps_by_term, strict=True)):
                load = functools.partial(self._load, stages, tile, schedule, term, sum(self.steps_by_term[:i]))
                count = tile.steps if self.contracts_rows else jnp.minimum(tile.steps, steps) if tile.group else steps
                pl.loop(jnp.int32(0), jnp.int32(count))(load)

        # A block must not exit while another of its cluster may still arrive on its barriers.
        pl.loop(jnp.int32(0), jnp.minimum(schedule.for_each(take), self.stages))(
            lambda stage: plgpu.barrier_wait(stages.empty.at[stage])
        )

    def multiply(self, stages: Stages, tile: Tile) -> jax.Array:
        """This warpgroup's accumulator."""
        part = lax.axis_index("warpgroup") if self.plan.cooperative else 0

        def wait(step: Index) -> None:
            plgpu.barrier_wait(self._full(stages, tile, self._stage(tile, step)))

        def release(step: Index) -> None:
            plgpu.barrier_arrive(stages.empty.at[self._stage(tile, step)])

        def add_step(step: jax.Array, accumulator: jax.Array) -> jax.Array:
            stage = self._stage(tile, step)
            pl.when(step > 0)(lambda: wait(step)) if self.contracts_rows else wait(step)
            x, matrix = stages.x.at[stage, part], stages.matrix.at[stage]
            layouts = {"x_transposed": self.contracts_rows, "transposed": self.transposed}
            accumulator = registers.wgmma(self.target, accumulator, x, matrix, **layouts)
            plgpu.wgmma_wait(1)
            pl.when(step > 0)(lambda: release(step - 1))
            return accumulator

        if self.contracts_rows:

            @pl.when(tile.steps > 0)
            def _() -> None:
                wait(0)
                self._zero_other_groups(stages, tile, part)

        zeros = registers.zeros(self.target, (self.plan.rows, self.plan.columns))
        result = registers.finish(lax.fori_loop(jnp.int32(0), jnp.int32(tile.steps), add_step, zeros))
        pl.when(tile.steps > 0)(lambda: release(tile.steps - 1))
        return result

    def _load(
        self, stages: Stages, tile: Tile, schedule: Schedule, term: Term, first_step: int, own_step: jax.Array
    ) -> None:
        plan, step = self.plan, first_step + own_step
        stage = self._stage(tile, step)
        full, multicast = self._full(stages, tile, stage), "block" if plan.cluster_size > 1 else None
        k_window = pl.ds(_first_row(tile, step) if self.contracts_rows else own_step * BOX, BOX)
        pl.when(tile.first_step + step >= self.stages)(lambda: plgpu.barrier_wait(stages.empty.at[stage]))

        height = BOX if self.contracts_rows else plan.rows
        for offset in range(0, plan.block_rows, height):
            m_window, box = pl.ds(tile.row + offset, height), stages.x.at[stage, offset // plan.rows]
            if self.contracts_rows:
                source, box = term.x.at[k_window, m_window], box.at[pl.ds(offset % plan.rows, BOX)]
            else:
                source = term.x.at[m_window, k_window]
            plgpu.copy_gmem_to_smem(source, box, full)

        group = (tile.group.number,) if tile.group and not self.contracts_rows else ()
        for i, (matrix, offset) in enumerate(itertools.product(term.matrices, range(0, schedule.tile_columns, BOX))):
            n_window = pl.ds(tile.column + offset, BOX)
            source = matrix.at[*group, *((n_window, k_window) if self.transposed else (k_window, n_window))]
            plgpu.copy_gmem_to_smem(source, stages.matrix.at[stage, i], full, collective_axes=multicast)

    def _zero_other_groups(self, stages: Stages, tile: Tile, part: Index) -> None:
        """In both operands of the first step, since another group's rows may hold NaN."""
        assert tile.group
        stage, own_rows = self._stage(tile, 0), tile.group.end - _first_row(tile, 0)
        of_x = [stages.x.at[stage, part, pl.ds(row, BOX)] for row in range(0, self.plan.rows, BOX)]

        @pl.when(own_rows < BOX)
        def _() -> None:
            is_own = plgpu.broadcasted_iota(jnp.int32, (BOX, BOX), 0, layout=LAYOUT) < own_rows
            for box in [*of_x, *(stages.matrix.at[stage, i] for i in range(self.plan.columns // BOX))]:
                boxes.store(self.target, box, jnp.where(is_own, boxes.load(self.target, box), 0))
            plgpu.commit_smem()

    def _stage(self, tile: Tile, step: Index) -> jax.Array:
        return lax.rem(tile.first_step + step, jnp.int32(self.stages))

    def _full(self, stages: Stages, tile: Tile, stage: jax.Array) -> Ref:
        consumer = 0 if self.plan.cooperative else lax.rem(tile.tile_index, jnp.int32(CONSUMERS))
        return stages.full.at[stage + self.stages * consumer]


def _first_row(tile: Tile, step: Index) -> jax.Array:
    """Of a step over contracted rows. The box at the group's end comes first, when there is time to mask it."""
    assert tile.group
    return tile.group.start + BOX * jnp.where(step == 0, tile.steps - 1, step - 1)
