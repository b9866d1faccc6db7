"""What a block has in shared memory, and the warpgroup that fills it."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.attention.plan import KINDS, TILE, WORD, Plan
from jaxkern._engines.attention.schedule import Place, Schedule, split
from jaxkern._gpu import boxes, inline
from jaxkern._gpu.boxes import BOX
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref
from jaxkern._gpu.warpgroups import CONSUMERS


class Side(NamedTuple):
    """The arrays that run along one of the two sequences."""

    matrices: tuple[Any, ...]  # (batch, length, heads, width)
    vectors: dict[str, Any]  # (batch, heads, length in whole tiles)


class Inputs(NamedTuple):
    """A kernel's arrays. One with fewer examples or heads than the scores serves equal runs of them."""

    rows: Side
    columns: Side
    lists: Any  # (batch, heads, tiles of rows, 1 + tiles of columns): how many tiles to visit, and their entries.
    words: dict[str, Any]  # (batch, heads, queries / 32, keys) in whole tiles. One tile of queries may serve all.
    bias: Any  # (batch, heads, queries or 1, keys), or None.


class Ring(NamedTuple):
    """Buffers that the producer fills and the consumers read, in turn."""

    buffers: Any
    full: Ref
    empty: Ref


class Scratch(NamedTuple):
    places: Ring  # Each holds a `Place` and its number of steps. With no steps, it ends the block's work.
    rows: Ring
    columns: tuple[Ring, ...]  # One for each matrix. The first also has the vectors and the words.
    results: Ref
    claimed: Ref


class Position(NamedTuple):
    """Where one step's columns are."""

    head: jax.Array
    start: jax.Array
    kind: jax.Array


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """`group` is how many heads of the columns each head of the rows meets."""

    target: Target
    plan: Plan
    schedule: Schedule
    by_query: bool
    group: int

    def scratch(self, inputs: Inputs) -> Scratch:
        plan, dtype = self.plan, inputs.rows.matrices[0].dtype

        def ring(buffers: Any, count: int, copies: int) -> Ring:
            barriers = (plgpu.Barrier(num_arrivals=each, num_barriers=count) for each in (copies, CONSUMERS))
            return Ring(buffers, *barriers)

        words = (TILE // WORD, plan.step) if self.by_query else (plan.step // WORD, TILE)
        extras = {name: plgpu.SMEM((plan.stages, plan.step), x.dtype) for name, x in inputs.columns.vectors.items()}
        extras |= {name: plgpu.SMEM((plan.stages, *words), jnp.int32) for name in inputs.words}
        columns = []
        for x, more in zip(inputs.columns.matrices, (extras, {}), strict=True):
            stages = boxes.allocate([plan.stages, box_count(x)], dtype, rows=plan.step)
            columns.append(ring((stages, more), plan.stages, box_count(x) + len(more)))
        rows = [boxes.allocate([plan.row_buffers, CONSUMERS, box_count(x)], dtype) for x in inputs.rows.matrices]
        return Scratch(
            places=ring(plgpu.SMEM((plan.row_buffers, 8), jnp.int32), plan.row_buffers, 1),
            rows=ring(rows, plan.row_buffers, CONSUMERS * sum(map(box_count, inputs.rows.matrices))),
            columns=tuple(columns),
            results=boxes.allocate([CONSUMERS, plan.result_boxes], dtype),
            claimed=plgpu.SMEM((1,), jnp.int32),
        )

    def index(self, shape: tuple[int, ...], batch: jax.Array, head: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Which of an array's `shape[0]` examples and `shape[1]` heads serve these of the scores."""
        examples, heads, _ = self.schedule.shape
        return split(batch, examples // shape[0])[0], split(head, heads * self.group // shape[1])[0]

    def entries(self, lists: Ref, place: Place) -> Ref:
        return lists.at[*self.index(lists.shape, place.batch, place.head * self.group), place.tile]

    def position(self, entries: Ref, place: Place, step: jax.Array) -> Position:
        rest, part = split(step, TILE // self.plan.step)
        entry, member = split(rest, self.group)
        tile, kind = split(entries[1 + entry], KINDS)
        return Position(place.head * self.group + member, tile * TILE + part * self.plan.step, kind)

    def produce(self, scratch: Scratch, inputs: Inputs, counter: Ref) -> None:
        """Claims tasks until there are none, and loads their operands. TMA fills in zeros past the end of an array."""
        schedule = self.schedule

        def run_task(state: tuple[jax.Array, jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array, jax.Array]:
            task, *counts = state
            first = schedule.first(task)

            def run_tile(i: jax.Array, counts: list[jax.Array]) -> list[jax.Array]:
                return self._load_tile(scratch, inputs, schedule.link(first, i), *counts)

            chained = math.prod(schedule.shared) > 1
            counts = (
                lax.fori_loop(jnp.int32(0), schedule.length(first), run_tile, counts)
                if chained
                else self._load_tile(scratch, inputs, first, *counts)
            )
            return schedule.claim(self.target, task, counter, scratch.claimed), counts[0], counts[1]

        start = lax.axis_index("cluster"), jnp.int32(0), jnp.int32(0)
        _, tiles, steps = lax.while_loop(lambda state: state[0] < schedule.tasks, run_task, start)
        _announce(scratch.places, tiles, [jnp.int32(0)] * (len(Place._fields) + 1))
        if self.target.interpret:  # It insists that every arrival is waited for.
            for ring, count in [(scratch.rows, tiles), *((each, steps) for each in scratch.columns)]:
                _drain(ring, count, count)
            _drain(scratch.places, tiles + 1, tiles)

    def _load_tile(
        self, scratch: Scratch, inputs: Inputs, place: Place, tiles: jax.Array, steps: jax.Array
    ) -> list[jax.Array]:
        """`tiles` and `steps` count what this block has loaded. Returns the new counts."""
        entries = self.entries(inputs.lists, place)
        count = entries[0] * (self.group * TILE // self.plan.step)
        buffer = _acquire(scratch.rows, tiles)
        for x, halves in zip(inputs.rows.matrices, scratch.rows.buffers, strict=True):
            for half in range(CONSUMERS):
                corner = place.batch, place.head * self.group, place.tile * TILE + half * BOX
                self._load_boxes(x, *corner, halves.at[buffer, half], scratch.rows.full.at[buffer])
        _announce(scratch.places, tiles, [*place, count])

        @pl.loop(jnp.int32(0), count)
        def _(step: jax.Array) -> None:
            at = self.position(entries, place, step)
            for x, ring in zip(inputs.columns.matrices, scratch.columns, strict=True):
                stage, (matrix, extras) = _acquire(ring, steps + step), ring.buffers
                self._load_boxes(x, place.batch, at.head, at.start, matrix.at[stage], ring.full.at[stage])
                if extras and not self.target.interpret:  # The consumers read these by plain loads.
                    inline.run("fence.proxy.async.shared::cta;", "", [])
                for name, buffers in extras.items():
                    source = self._window(inputs, name, place, at)
                    plgpu.copy_gmem_to_smem(source, buffers.at[stage], ring.full.at[stage])

        return [tiles + 1, steps + count]

    def _load_boxes(self, x: Ref, batch: jax.Array, head: jax.Array, start: jax.Array, to: Ref, full: Ref) -> None:
        batch, head = self.index(x.shape[::2], batch, head)
        for i in range(to.shape[0]):
            plgpu.copy_gmem_to_smem(box_of(x, batch, head, pl.ds(start, to.shape[1]), i), to.at[i], full)

    def _window(self, inputs: Inputs, name: str, place: Place, at: Position) -> Ref:
        """One step's part of a vector or of words."""
        x = (inputs.columns.vectors | inputs.words)[name]
        index, rows, columns = (
            self.index(x.shape, place.batch, at.head),
            (place.tile * TILE, TILE),
            (at.start, self.plan.step),
        )
        if name not in inputs.words:
            return x.at[*index, pl.ds(*columns)]
        (query, queries), keys = (rows, columns) if self.by_query else (columns, rows)
        word = split(query, WORD)[0]
        word = split(word, TILE // WORD)[1] if x.shape[2] == TILE // WORD else word
        return x.at[*index, pl.ds(word, queries // WORD), pl.ds(*keys)]


def box_count(matrix: Any) -> int:
    return pl.cdiv(matrix.shape[-1], BOX)


def box_of(matrix: Ref, batch: jax.Array, head: jax.Array, rows: pl.Slice, number: int) -> Ref:
    # Pallas refuses a window that it can see to reach past the end, so this one starts at a traced index.
    return matrix.at[batch, rows, head, pl.ds(0 * head + number * BOX, BOX)]


def slot(ring: Ring, count: jax.Array) -> jax.Array:
    """The buffer that is filled after `count` others."""
    return split(count, ring.full.shape[0])[1]


def _acquire(ring: Ring, count: jax.Array) -> jax.Array:
    """As `slot`, once the consumers are done with it."""
    buffer = slot(ring, count)
    pl.when(count >= ring.full.shape[0])(lambda: plgpu.barrier_wait(ring.empty.at[buffer]))
    return buffer


def _announce(ring: Ring, count: jax.Array, numbers: list[jax.Array]) -> None:
    buffer = _acquire(ring, count)
    for i, number in enumerate(numbers):
        ring.buffers[buffer, i] = number
    plgpu.barrier_arrive(ring.full.at[buffer])


def _drain(ring: Ring, filled: jax.Array, released: jax.Array) -> None:
    pl.loop(jnp.maximum(filled - ring.full.shape[0], 0), released)(
        lambda count: plgpu.barrier_wait(ring.empty.at[slot(ring, count)])
    )
