"""What a formula sees: a warpgroup's 64 rows, and each step of columns that they meet."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.attention import loads, wgmma
from jaxkern._engines.attention.pipeline import Inputs, Pipeline, Position, Ring, Scratch, box_count, box_of, slot
from jaxkern._engines.attention.plan import TILE
from jaxkern._engines.attention.schedule import Place, split
from jaxkern._gpu import boxes
from jaxkern._gpu.boxes import BOX, LAYOUT
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref, store

ROW_LAYOUT = LAYOUT.reduce(1)


@dataclasses.dataclass(frozen=True)
class Rows:
    """`tiles_before` and `steps_before` count what the block has already taken. It has at least one step."""

    pipeline: Pipeline
    scratch: Scratch
    inputs: Inputs
    place: Place
    steps: jax.Array
    tiles_before: jax.Array
    steps_before: jax.Array

    @property
    def target(self) -> Target:
        return self.pipeline.target

    @property
    def offset(self) -> jax.Array:
        """The first row's place in its tile."""
        return lax.axis_index("warpgroup") * BOX

    @property
    def start(self) -> jax.Array:
        return self.place.tile * TILE + self.offset

    def vectors(self) -> dict[str, jax.Array]:
        """Loads the rows' numbers. Those are the same for every head of a group."""

        def load(x: Ref) -> jax.Array:
            index = self.pipeline.index(x.shape, self.place.batch, self.place.head * self.pipeline.group)
            return plgpu.load(x.at[*index, pl.ds(self.start, BOX)], layout=ROW_LAYOUT, optimized=False)

        return jax.tree.map(load, self.inputs.rows.vectors)

    def step(self, index: jax.Array | int) -> "Step":
        return Step(self, jnp.int32(index))

    def zeros(self, which: int) -> jax.Array:
        """An accumulator for sums of the columns' matrix `which`."""
        shape = BOX, BOX * box_count(self.inputs.columns.matrices[which])
        return plgpu.layout_cast(jnp.zeros(shape, jnp.float32), LAYOUT)

    def release(self) -> None:
        """Lets the producer overwrite the rows' matrices."""
        _release(self.target, self.scratch.rows, slot(self.scratch.rows, self.tiles_before))

    def store_vector(self, ref: Ref, value: jax.Array) -> None:
        store(ref.at[self.place.batch, self.place.head, pl.ds(self.start, BOX)], value)

    def store_matrices(self, refs: Sequence[Ref], values: Sequence[jax.Array]) -> None:
        """TMA skips what lies past the end of an array."""
        pieces = [
            (ref, value, c) for ref, value in zip(refs, values, strict=True) for c in range(0, ref.shape[-1], BOX)
        ]
        count = self.pipeline.plan.result_boxes
        for batch in (pieces[i : i + count] for i in range(0, len(pieces), count)):
            staging = [self.scratch.results.at[lax.axis_index("warpgroup"), i] for i in range(len(batch))]
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            for box, (ref, value, c) in zip(staging, batch, strict=True):
                boxes.store(self.target, box, value[:, c : c + BOX].astype(ref.dtype))
            plgpu.commit_smem()
            for box, (ref, _, c) in zip(staging, batch, strict=True):
                window = box_of(ref, self.place.batch, self.place.head, pl.ds(self.start, BOX), c // BOX)
                plgpu.copy_smem_to_gmem(box, window, commit_group=False)
            plgpu.commit_smem_to_gmem_group()


@dataclasses.dataclass(frozen=True)
class Step:
    """`which` counts the columns' two matrices. The vectors and the bits come and go with the first."""

    rows: Rows
    index: jax.Array

    @functools.cached_property
    def position(self) -> Position:
        rows = self.rows
        return rows.pipeline.position(rows.pipeline.entries(rows.inputs.lists, rows.place), rows.place, self.index)

    @property
    def shape(self) -> tuple[int, int]:
        return BOX, self.rows.pipeline.plan.step

    def wait(self, which: int) -> None:
        plgpu.barrier_wait(self.rows.scratch.columns[which].full.at[self._stage()])

    def release(self, which: int) -> None:
        _release(self.rows.target, self.rows.scratch.columns[which], self._stage())

    def scores(self, which: int) -> jax.Array:
        """Starts the matmul of the rows' matrix `which` with the columns'."""
        rows = self.rows
        mine = rows.scratch.rows.buffers[which].at[
            slot(rows.scratch.rows, rows.tiles_before), lax.axis_index("warpgroup")
        ]
        return wgmma.scores(rows.target, mine, *self._matrix(which))

    def accumulate(self, total: jax.Array, weights: jax.Array, which: int) -> jax.Array:
        """Starts `total + weights @ the columns' matrix`."""
        return wgmma.accumulate(self.rows.target, total, weights, *self._matrix(which))

    def spread(self, per_row: jax.Array) -> jax.Array:
        return boxes.spread(per_row, self.shape, axis=0)

    def vector(self, name: str) -> jax.Array:
        """The columns' numbers, repeated for each row."""
        vector = plgpu.load(self._extra(name), layout=LAYOUT.reduce(0), optimized=False)
        return boxes.spread(vector, self.shape, axis=1)

    def queries_and_keys(self) -> tuple[jax.Array, jax.Array]:
        """Each score's place in the two sequences."""
        rows, columns = self.rows.start + self._iota(0), self.position.start + self._iota(1)
        return (rows, columns) if self.rows.pipeline.by_query else (columns, rows)

    def bits(self, name: str) -> jax.Array:
        places = self.rows.offset + self._iota(0), self._iota(1)
        return loads.bits(self.rows.target, self._extra(name), *places, by_query=self.rows.pipeline.by_query)

    def bias(self) -> jax.Array:
        rows, bias = self.rows, self.rows.inputs.bias
        matrix = bias.at[rows.pipeline.index(bias.shape, rows.place.batch, self.position.head)]
        return loads.bias(rows.target, matrix, *self.queries_and_keys(), by_query=rows.pipeline.by_query)

    def add_to(self, sums: Ref, value: jax.Array) -> None:
        """Adds to the part of `(copies, batch, heads, rows, columns)` that only this chain of tiles writes."""
        rows, schedule = self.rows, self.rows.pipeline.schedule
        batch, head, tile = (split(i, shared)[0] for i, shared in zip(rows.place, schedule.shared, strict=False))
        corner = pl.ds(tile * TILE + rows.offset, BOX), pl.ds(self.position.start, self.shape[1])
        window = sums.at[rows.place.copy, batch, head, *corner]
        store(window, plgpu.load(window, layout=LAYOUT, optimized=False) + value)

    def _stage(self) -> jax.Array:
        return slot(self.rows.scratch.columns[0], self.rows.steps_before + self.index)

    def _matrix(self, which: int) -> tuple[Ref, int]:
        stages, _ = self.rows.scratch.columns[which].buffers
        return stages.at[self._stage()], self.rows.inputs.columns.matrices[which].shape[-1]

    def _extra(self, name: str) -> Ref:
        return self.rows.scratch.columns[0].buffers[1][name].at[self._stage()]

    def _iota(self, axis: int) -> jax.Array:
        return plgpu.broadcasted_iota(jnp.int32, self.shape, axis, layout=LAYOUT)


def _release(target: Target, ring: Ring, buffer: jax.Array) -> None:
    if target.interpret:  # It wants the fence here that a GPU has in the producer.
        plgpu.commit_smem()
    plgpu.barrier_arrive(ring.empty.at[buffer])
