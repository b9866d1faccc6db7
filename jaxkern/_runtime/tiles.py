"""A tile of rows in one warpgroup's registers: loads, stores and sums that hide ragged edges.

Mosaic's loads have no mask. So where a width is not a whole number of chunks, the last chunk is
moved back to end at the row's end, and likewise the last tile of rows. The overlap is computed and
stored twice with the same bits, and masked out of sums.
"""

import dataclasses
import functools
import operator
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._runtime import inline, mosaic
from jaxkern._runtime.mosaic import Ref

type Index = int | jax.Array
type Reduction = Literal["add", "max"]

PAIRWISE = {"add": lax.add, "max": lax.max}


@dataclasses.dataclass(frozen=True)
class Window:
    """Columns `start` to `stop` of a row, covered by `chunks` chunks. The last may overlap if `ragged`."""

    start: Index
    stop: Index
    chunks: int
    ragged: bool

    @classmethod
    def over(cls, start: int, stop: int, chunk: int) -> "Window":
        return cls(start, stop, pl.cdiv(stop - start, chunk), (stop - start) % chunk != 0)

    def halved(self) -> "Window":
        """This window over pairs of columns, with chunks of half the length."""
        return dataclasses.replace(self, start=self.start // 2, stop=self.stop // 2)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The shape and layout of a warpgroup's values: `rows` rows of its windows, side by side.

    Attributes:
        rows: Rows in the tile.
        spread: How many of them lie in different threads; each thread holds `rows // spread`.
        lanes: Threads along a row.
        vec: Adjacent elements in a thread, which one instruction loads.
        windows: The columns that this warpgroup covers.
    """

    rows: int
    spread: int
    lanes: int
    vec: int
    windows: tuple[Window, ...]

    @property
    def chunk(self) -> int:
        return self.lanes * self.vec

    @property
    def columns(self) -> int:
        return self.chunk * sum(window.chunks for window in self.windows)

    @property
    def layout(self) -> mosaic.Layout:
        return mosaic.row_layout(self.spread, self.lanes, self.vec)

    def load(self, ref: Ref, row: Index) -> jax.Array:
        """The tile of a 2-D array that starts at `row`."""
        return self._load([ref.at[pl.ds(row, self.rows), run] for run in self._runs()], self.layout)

    def store(self, ref: Ref, row: Index, value: jax.Array) -> None:
        """Stores a tile in a 2-D array, or one number a row in a vector, from `row` on."""
        rows, value = pl.ds(row, len(value)), value.astype(ref.dtype)
        for index, part in [((), value)] if value.ndim == 1 else [((run,), part) for run, part in self._parts(value)]:
            mosaic.store(ref.at[rows, *index], part)

    def load_columns(self, ref: Ref) -> jax.Array:
        """A vector with one entry a column, repeated down the tile."""
        vector = self._load([ref.at[run] for run in self._runs()], self.layout.reduce(0))
        return self.along(1, vector, (self.rows, self.columns))

    def column_index(self) -> jax.Array:
        """Each element's column in its row."""
        index = jnp.concatenate([run.start + self.iota(1, run.size) for run in self._runs()])
        return self.along(1, index, (self.rows, self.columns))

    def lengths(self) -> jax.Array:
        """How many columns each row has in this tile, as floats."""
        length = sum(window.stop - window.start for window in self.windows)
        return (self.iota(0, self.rows) * 0 + length).astype(jnp.float32)

    def wide(self, per_row: jax.Array) -> jax.Array:
        """Repeats one number a row across the tile."""
        return self.along(0, per_row, (self.rows, self.columns))

    def store_column_sums(self, target: mosaic.Target, ref: Ref, value: jax.Array) -> None:
        """Sums a result of `fold_rows` down its columns, into a vector."""
        # Mosaic sums across warps only in registers of up to four floats.
        short = mosaic.row_layout(self.spread, self.lanes, min(self.vec, 4))
        sums = jnp.sum(inline.regroup(target, value, self.layout, short), axis=0)
        for run, part in self._parts(inline.regroup(target, sums, short.reduce(0), self.layout.reduce(0))):
            mosaic.store(ref.at[run], part)

    def along(self, axis: int, vector: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """Lays a vector along `axis` of `shape`, and repeats it over the other axis."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), self.layout)

    def iota(self, axis: int, size: int) -> jax.Array:
        """A vector that counts along `axis`."""
        return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=self.layout.reduce(1 - axis))

    def split(self, value: jax.Array) -> list[jax.Array]:
        """The part of `value` that lies in each window."""
        return cut(value, [window.chunks * self.chunk for window in self.windows], axis=1)

    def fold_columns(self, op: Reduction, value: jax.Array) -> jax.Array:
        """Reduces a value's chunks within each thread, counting every column once."""
        chunks = []
        for window, part in zip(self.windows, self.split(value), strict=True):
            chunks += cut(part, [self.chunk] * window.chunks, axis=1)
            if window.ragged and op == "add":
                overlap = window.chunks * self.chunk - (window.stop - window.start)
                fresh = self.along(1, self.iota(1, self.chunk) >= overlap, (self.rows, self.chunk))
                chunks[-1] = jnp.where(fresh, chunks[-1], 0.0)
        return functools.reduce(PAIRWISE[op], chunks)

    def fold_rows(self, value: jax.Array, overlap: Index | None) -> jax.Array:
        """Adds up a value's rows within each thread, less the first `overlap`."""
        if overlap is not None:
            value = jnp.where(self.wide(self.iota(0, self.rows) >= overlap), value, 0.0)
        return functools.reduce(operator.add, cut(value, [self.spread] * (self.rows // self.spread), axis=0))

    def _runs(self) -> list[Any]:
        runs = []
        for window in self.windows:
            if whole := window.chunks - window.ragged:
                runs.append(pl.Slice(window.start, whole * self.chunk))
            if window.ragged:
                runs.append(pl.Slice(window.stop - self.chunk, self.chunk))
        return runs

    def _load(self, refs: list[Ref], layout: mosaic.Layout) -> jax.Array:
        return jnp.concatenate([plgpu.load(ref, layout=layout, optimized=False) for ref in refs], axis=-1)

    def _parts(self, value: jax.Array) -> list[tuple[Any, jax.Array]]:
        runs = self._runs()
        return list(zip(runs, cut(value, [run.size for run in runs], axis=value.ndim - 1), strict=True))


def cut(value: jax.Array, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    """`lax.split`, which Mosaic does not lower."""
    if len(sizes) == 1:
        return [value]
    start, stop, parts = [0] * value.ndim, list(value.shape), []
    for size in sizes:
        stop[axis] = start[axis] + size
        parts.append(lax.slice(value, start, stop))
        start[axis] = stop[axis]
    return parts
