"""Turns a formula on a tile of rows into a kernel over a 2-D array."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._runtime import inline, mosaic
from jaxkern._runtime.axes import present, restore
from jaxkern._runtime.grid import Grid
from jaxkern._runtime.mosaic import Ref, Target
from jaxkern._runtime.plan import Plan
from jaxkern._runtime.staging import Ring
from jaxkern._runtime.team import Team, reduce_rows
from jaxkern._runtime.tiles import Reduction, Tile, cut

type Tiles = tuple[list[jax.Array], list[jax.Array]]


@dataclasses.dataclass(frozen=True)
class Rows:
    """What a formula can ask about the rows it was given. Under `Plan.splits`, a row means this block's part of it."""

    target: Target
    tile: Tile
    width: int
    first: jax.Array
    reduce: Callable[[Reduction, jax.Array], jax.Array]
    skip: Callable[[], None] | None  # `Team.skip`, where a team shares the rows.

    def index(self) -> jax.Array:
        """Each row's number in the whole array."""
        return self.first + self.tile.iota(0, self.tile.rows)

    def lookup(self, ref: Ref, index: jax.Array | None = None) -> jax.Array:
        """Each row's entry in a flat table: the one at `index`, or at the row's own number."""
        return inline.gather(self.target, ref, self.index() if index is None else index, self.tile.layout.reduce(1))

    def sums(self, *values: jax.Array) -> list[jax.Array]:
        """The sum of each value along its rows. Sums taken in one call share one exchange between threads."""
        sums = self.reduce("add", jnp.concatenate([self.tile.fold_columns("add", value) for value in values]))
        return cut(sums, [self.tile.rows] * len(values), axis=0)

    def means(self, *values: jax.Array) -> list[jax.Array]:
        return [each * (1 / self.width) for each in self.sums(*values)]

    def again(
        self, wanted: jax.Array, compute: Callable[[], list[jax.Array]], kept: list[jax.Array]
    ) -> list[jax.Array]:
        """`compute()`, which holds a team's second exchange, if any row is `wanted`; else `kept`."""

        def taken() -> list[jax.Array]:
            results = compute()
            inline.pin_rounding(self.target)
            return results

        def skipped() -> list[jax.Array]:
            assert self.skip
            self.skip()
            return kept

        return lax.cond(jnp.sum(wanted.astype(jnp.float32)) > 0, taken, skipped)

    def maximum(self, value: jax.Array) -> jax.Array:
        """The largest number in each row, or NaN if it has one."""
        return self.reduce("max", self.tile.fold_columns("max", value))


def map_rows(
    formula: Callable[..., Tiles],
    plan: Plan,
    target: Target,
    *,
    name: str,
    arrays: Sequence[jax.Array | None],
    vectors: Sequence[jax.Array | None] = (),
    tables: Sequence[jax.Array | None] = (),
    out_dtypes: Sequence[Any] = (),
    row_dtypes: Sequence[Any] = (),
    sums: int = 0,
    edges: Sequence[int] = (),
    approx_math: bool = False,
    in_place: bool = False,
    stop: int | None = None,
) -> list[jax.Array]:
    """Runs `formula` on every row, reading and writing each array once.

    Args:
        formula: Called as `formula(rows, *arrays, *vectors, *tables)`, with a `Rows`, a float32
            tile of each array and vector, and a ref to each table; None stays None. Returns a list of
            tiles and then per-row vectors to store, and a list of tiles to sum over all rows.
        plan: The launch shape.
        target: Where to run.
        name: The kernel's name in profiles.
        arrays: Of one shape, `(..., width)`, not empty.
        vectors: Of shape `(width,)`.
        tables: Of any shape, for the formula to read as it likes.
        out_dtypes: The dtype of each tile to store.
        row_dtypes: The dtype of each per-row vector to store.
        sums: How many tiles the formula returns for summing.
        edges: Columns at which `Tile.split` is to split a row.
        approx_math: Allows the hardware's approximate sine, cosine, exponential and logarithm.
        in_place: Stores the only result over the only array; see `mosaic.overwrite`.
        stop: With `in_place`, the columns from this one on are neither read nor written.

    Returns:
        The stored arrays, shaped as the inputs; the per-row results, each `(plan.splits, ...)`; and
        the float32 sums, each `(width,)`.
    """
    *leading, width = present(arrays)[0].shape
    grid = Grid.of(plan, target, math.prod(leading), stop or width, overlap=not in_place)
    plan = grid.plan
    team = Team(target, plan.warpgroups, plan.cluster, grid.height)
    team_results, team_scratch = team.buffers(grid.teams)
    # The ring fetches whole rows.
    ring = None if stop else grid.ring(team, [array.dtype for array in present(arrays)], sums > 0)

    def body(ins: Any, outs: list[Ref], partials: list[Ref], *buffers: Any) -> None:
        array_refs, vector_refs, table_refs = ins
        *mailbox, slots = buffers
        block, split = (f(lax.axis_index("block"), jnp.int32(plan.splits)) for f in (lax.div, lax.rem))
        tile = Tile(grid.height, grid.spread, plan.lanes, plan.vec, grid.windows(edges, split + team.member()))
        refs, outs = present(array_refs), [ref if i < len(out_dtypes) else ref.at[split] for i, ref in enumerate(outs)]

        def fetch(ring: Ring, step: Any) -> None:
            index = block + step * grid.teams
            ring.fetch(slots, refs, tile, grid.first_row(index), step, wanted=index < grid.tiles)

        def run(step: jax.Array, totals: list[Any]) -> list[jax.Array]:
            index, turns = block + step * grid.teams, itertools.count()
            first = grid.first_row(index)

            def reduce(op: Reduction, value: jax.Array) -> jax.Array:
                if team.size == 1:
                    return reduce_rows(target, op, value)
                return team.reduce(mailbox, step, next(turns), op, value, tile.layout)

            if ring:
                values = ring.take(slots, refs, tile, first, step)
                fetch(ring, step + ring.stages)
            else:
                values = [tile.load(ref, first) for ref in refs]
            tiles = restore([value.astype(jnp.float32) for value in values], array_refs)
            skip = functools.partial(team.skip, mailbox, step) if team.size > 1 else None
            results, terms = formula(Rows(target, tile, width, first, reduce, skip), *tiles, *columns, *table_refs)
            if in_place and not target.interpret:  # In a ragged row, two threads load some of the same columns.
                inline.call(mgpu.warpgroup_barrier, [])
            for ref, result in zip(outs, results, strict=True):
                grid.store(tile, ref, index, result)
            terms = [tile.fold_rows(term, index * grid.height - first if grid.rest else None) for term in terms]
            totals = [term if total is None else total + term for total, term in zip(totals, terms, strict=True)]
            inline.pin_rounding(target)
            return totals

        if ring:
            ring.start(slots)
            for step in range(ring.stages):
                fetch(ring, step)
        columns = jax.tree.map(lambda ref: tile.load_columns(ref).astype(jnp.float32), vector_refs)
        team.start(mailbox)
        if grid.teams == grid.tiles:
            totals = run(jnp.int32(0), [None] * sums)
        else:
            zeros = plgpu.layout_cast(jnp.zeros((grid.spread, tile.columns), jnp.float32), tile.layout)
            steps = lax.div(grid.tiles - block + (grid.teams - 1), jnp.int32(grid.teams))
            totals = lax.fori_loop(jnp.int32(0), steps, run, [zeros] * sums)
        for ref, total in zip(partials, totals, strict=True):
            tile.store_column_sums(target, ref.at[block], total)

    out_types = [jax.ShapeDtypeStruct((grid.count, width), dtype) for dtype in out_dtypes]
    out_types += [jax.ShapeDtypeStruct((plan.splits, grid.count), dtype) for dtype in row_dtypes]
    launch = functools.partial(
        mosaic.launch,
        target=target,
        name=name,
        blocks=grid.teams * plan.splits,
        scratch_types=[*team_scratch, ring.buffers() if ring else []],
        warpgroups=plan.warpgroups,
        cluster=plan.cluster,
        approx_math=approx_math,
    )
    matrices, others = jax.tree.map(lambda x: x.reshape(-1, width), list(arrays)), (list(vectors), list(tables))
    if in_place:

        def write(refs: list[Ref]) -> None:
            launch(lambda others, *buffers: body((refs, *others), refs, [], *buffers))(others)

        outs, partials = mosaic.overwrite(matrices, write), []
    else:
        partial_types = [jax.ShapeDtypeStruct((grid.teams, width), jnp.float32)] * sums
        outs, partials, *_ = launch(body, out_type=(out_types, partial_types, *team_results))((matrices, *others))
    shapes = [(*leading, width)] * len(out_dtypes) + [(plan.splits, *leading)] * len(row_dtypes)
    # One reduction of all the partial sums, so that XLA makes one kernel of it.
    totals = lax.reduce(partials, [jnp.float32(0)] * sums, lambda a, b: list(map(lax.add, a, b)), (0,)) if sums else []
    return [out.reshape(shape) for out, shape in zip(outs, shapes, strict=True)] + totals


def ordered_sum(parts: jax.Array) -> jax.Array:
    """Sums the first axis in an order that, unlike XLA's own, does not depend on the other axes."""
    while (half := len(parts) // 2) > 32:
        parts = jnp.concatenate([parts[:half] + parts[half : 2 * half], parts[2 * half :]])
    return functools.reduce(lax.add, parts)
