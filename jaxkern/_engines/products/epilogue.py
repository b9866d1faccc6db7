"""Runs the formula on a finished tile, a piece of 64 by 64 at a time, and moves its inputs and results."""

import dataclasses
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike

from jaxkern._engines.products import registers
from jaxkern._engines.products.plan import Plan
from jaxkern._gpu import boxes
from jaxkern._gpu.boxes import BOX, LAYOUT
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref, store
from jaxkern._gpu.warpgroups import CONSUMERS

_SUM_FLOATS = 1024  # Scratch for a warpgroup's column sums: half a piece's between barriers.


class Inputs(NamedTuple):
    """A formula's keyword arguments: trees of arrays. It gets each as a piece, in float32 unless it holds integers."""

    elements: Any = None  # Shaped like the matmul's result, and of x's dtype.
    per_row: Any = None
    per_column: Any = None


class Outputs(NamedTuple):
    """What a formula returns: trees of float32 pieces."""

    elements: Any = None  # Stored in x's dtype, or in float32.
    row_sums: Any = None  # Summed along the rows of each tile.
    column_sums: Any = None
    largest: Any = None  # Its maximum is taken along the rows of each tile.
    first_largest: Any = None  # The same piece again, if the column of that maximum is wanted too.


class Staging(NamedTuple):
    boxes: Ref
    loaded: Ref
    sums: Ref


@dataclasses.dataclass(frozen=True)
class Epilogue:
    """`arrays` is how many boxes a piece takes. Its results are written over its inputs."""

    target: Target
    plan: Plan
    formula: Callable[..., Outputs]
    matrices: int
    loads: int
    arrays: int
    sums_columns: bool

    @property
    def tile_columns(self) -> int:
        return self.plan.columns // self.matrices

    @property
    def bytes(self) -> int:
        return CONSUMERS * (self.plan.buffers * self.arrays * BOX * BOX * 2 + self.sums_columns * _SUM_FLOATS * 4)

    def scratch(self, dtype: DTypeLike) -> Staging:
        buffers = CONSUMERS * self.plan.buffers
        return Staging(
            boxes=boxes.allocate([buffers, self.arrays], dtype) if self.arrays else None,
            loaded=plgpu.Barrier(num_arrivals=self.loads, num_barriers=buffers) if self.loads else None,
            sums=plgpu.SMEM((CONSUMERS, _SUM_FLOATS), jnp.float32) if self.sums_columns else None,
        )

    def run(
        self,
        multiply: Callable[[], jax.Array],
        row: jax.Array,
        column: jax.Array,
        staging: Staging,
        inputs: Inputs,
        out: Outputs,
        end: jax.Array | None,
    ) -> None:
        """Takes the tile with this corner through `multiply` and the formula. `inputs` and `out` hold refs.

        The rows from `end` on are another group's, and are not stored.
        """
        tile = _Tile(self, row, column, end, staging, jax.tree.leaves(inputs.elements))
        slabs = range(0, self.plan.rows, BOX)
        # What does not depend on the matmul is fetched while that runs.
        tile.prefetch()
        per_row = {r: jax.tree.map(lambda ref, r=r: _vector(ref, row + r, axis=0), inputs.per_row) for r in slabs}
        accumulator = multiply()

        along_rows: dict[int, list[Outputs]] = {r: [] for r in slabs}
        for c in range(0, self.tile_columns, BOX):
            per_column = jax.tree.map(lambda ref, c=c: _vector(ref, column + c, axis=1), inputs.per_column)
            summands = []
            for r in slabs:
                given = Inputs(
                    elements=jax.tree.unflatten(jax.tree.structure(inputs.elements), tile.load(r, c)),
                    per_row=jax.tree.map(lambda each: boxes.spread(each, axis=0), per_row[r]),
                    per_column=jax.tree.map(lambda each: boxes.spread(each, axis=1), per_column),
                )
                starts = range(c, self.plan.columns, self.tile_columns)
                columns = column + c + plgpu.broadcasted_iota(jnp.int32, (BOX, BOX), 1, layout=LAYOUT)
                results = self.formula([accumulator[r : r + BOX, s : s + BOX] for s in starts], columns, given)
                tile.store(r, c, jax.tree.leaves(out.elements), jax.tree.leaves(results.elements))
                along_rows[r].append(_along_rows(self.target, results, columns))
                summands.append(results.column_sums)
            for ref, *pieces in zip(*map(jax.tree.leaves, [out.column_sums, *summands]), strict=True):
                sums = registers.column_sums(self.target, sum(pieces[1:], pieces[0]), staging.sums.at[tile.warpgroup])
                store(ref.at[lax.div(row, jnp.int32(self.plan.rows)), pl.ds(column + c, BOX)], sums)

        refs = jax.tree.leaves((out.row_sums, out.largest, out.first_largest))
        for r, pieces in along_rows.items():
            for ref, value in zip(refs, jax.tree.leaves(_merged(pieces)), strict=True):
                store(ref.at[lax.div(column, jnp.int32(self.tile_columns)), pl.ds(row + r, BOX)], value)


@dataclasses.dataclass(frozen=True)
class _Tile:
    """Moves the pieces of one tile through a warpgroup's buffers. TMA skips what lies past the end of an array."""

    epilogue: Epilogue
    row: jax.Array
    column: jax.Array
    end: jax.Array | None
    staging: Staging
    sources: list[Ref]

    @property
    def warpgroup(self) -> jax.Array:
        return lax.axis_index("warpgroup")

    @property
    def pieces(self) -> list[tuple[int, int]]:
        """Their corners, in the order in which they are taken."""
        columns, rows = range(0, self.epilogue.tile_columns, BOX), range(0, self.epilogue.plan.rows, BOX)
        return [(r, c) for c, r in itertools.product(columns, rows)]

    def prefetch(self) -> None:
        """Brings the first pieces' inputs into the buffers, and the others' into the L2 cache."""
        buffers = self.epilogue.plan.buffers
        self._fetch(self.pieces[:buffers])
        for piece, source in itertools.product(self.pieces[buffers:], self.sources):
            plgpu.async_prefetch(self._window(source, *piece))

    def load(self, r: int, c: int) -> list[jax.Array]:
        buffer = self._buffer(r, c)
        if self.sources:
            plgpu.barrier_wait(self.staging.loaded.at[buffer])
        loaded = (self.staging.boxes.at[buffer, i] for i in range(len(self.sources)))
        return [boxes.load(self.epilogue.target, box).astype(jnp.float32) for box in loaded]

    def store(self, r: int, c: int, refs: list[Ref], values: list[jax.Array]) -> None:
        if not self.epilogue.arrays:  # A box has no room for float32.
            return self._store_rows(r, c, refs, values)
        buffers = min(self.epilogue.plan.buffers, len(self.pieces))
        staged = [self.staging.boxes.at[self._buffer(r, c), i] for i in range(len(refs))]
        values = [value.astype(box.dtype) for box, value in zip(staged, values, strict=True)]
        if not self.sources:  # Otherwise the fetch has already waited for the buffer.
            plgpu.wait_smem_to_gmem(buffers - 1, wait_read_only=True)
        for box, value in zip(staged, values, strict=True):
            boxes.store(self.epilogue.target, box, value)
        plgpu.commit_smem()

        def copy() -> None:
            for box, ref in zip(staged, refs, strict=True):
                plgpu.copy_smem_to_gmem(box, self._window(ref, r, c), commit_group=False)

        if self.end is None:
            copy()
        else:  # TMA cannot stop at a group's end.
            own_rows = self.end - self.row - r
            pl.when(own_rows >= BOX)(copy)

            @pl.when(own_rows < BOX)
            def _() -> None:
                pl.when(own_rows > 0)(lambda: self._store_rows(r, c, refs, values))
                if buffers > 1:  # The next wait counts groups of copies, and this piece has none.
                    plgpu.wait_smem_to_gmem(0, wait_read_only=True)

        plgpu.commit_smem_to_gmem_group()
        return self._fetch(self.pieces[self.pieces.index((r, c)) + buffers :][:1])

    def _store_rows(self, r: int, c: int, refs: list[Ref], values: list[jax.Array]) -> None:
        for ref, value in zip(refs, values, strict=True):
            end = ref.shape[0] if self.end is None else self.end
            registers.store_rows(self.epilogue.target, ref, self.row + r, self.column + c, value, end)

    def _fetch(self, pieces: list[tuple[int, int]]) -> None:
        if pieces and self.sources:
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
        for piece, (i, source) in itertools.product(pieces, enumerate(self.sources)):
            buffer = self._buffer(*piece)
            box, loaded = self.staging.boxes.at[buffer, i], self.staging.loaded.at[buffer]
            plgpu.copy_gmem_to_smem(self._window(source, *piece), box, loaded)

    def _buffer(self, r: int, c: int) -> jax.Array:
        buffers = self.epilogue.plan.buffers
        return self.warpgroup * buffers + self.pieces.index((r, c)) % buffers

    def _window(self, ref: Ref, r: int, c: int) -> Ref:
        return ref.at[pl.ds(self.row + r, BOX), pl.ds(self.column + c, BOX)]


def _vector(ref: Ref, start: jax.Array, *, axis: int) -> jax.Array:
    return plgpu.load(ref.at[pl.ds(start, BOX)], layout=LAYOUT.reduce(1 - axis), optimized=False)


def _along_rows(target: Target, results: Outputs, columns: jax.Array) -> Outputs:
    """One piece's numbers for each row."""
    largest, first = jax.tree.map(lambda each: registers.row_max(target, each), results.largest), None
    if (piece := results.first_largest) is not None:  # Where there is a NaN, nothing equals the maximum.
        wins = (piece == boxes.spread(largest, axis=0)) | (piece != piece)
        first = jnp.min(jnp.where(wins, columns, jnp.int32(2**31 - 1)), axis=1)
    return Outputs(
        row_sums=jax.tree.map(lambda each: jnp.sum(each, axis=1), results.row_sums),
        largest=largest,
        first_largest=first,
    )


def _merged(pieces: list[Outputs]) -> tuple[Any, Any, Any]:
    """The `row_sums`, `largest` and `first_largest` of pieces that lie side by side."""
    _, sums, _, largest, first = pieces[0]
    for each in pieces[1:]:
        if first is not None:
            keeps = (largest >= each.largest) | (largest != largest)
            first = jnp.where(keeps, first, each.first_largest)
        sums, largest = jax.tree.map(lax.add, sums, each.row_sums), jax.tree.map(lax.max, largest, each.largest)
    return sums, largest, first
