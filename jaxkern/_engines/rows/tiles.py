"""A tile of rows in one warpgroup's registers: loads, stores and sums that hide ragged edges.

A chunk is the columns that one load of the warpgroup covers. Mosaic's loads have no mask, so where a width
is not a whole number of chunks, the last chunk is moved back to end at the row's end. So is the last tile
of rows. The overlap is computed and stored twice with the same bits, and masked out of sums.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern import _compat
from jaxkern._gpu import inline
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref, store
from jaxkern._gpu.layouts import Layout, row_layout

type Index = int | jax.Array
type Reduction = Literal["add", "max"]

PAIRWISE = {"add": lax.add, "max": lax.max}


@dataclasses.dataclass(frozen=True)
class ColumnRange:
    """Columns `start` to `stop` of a row, covered by `chunks` chunks. The last may overlap if `ragged`."""

    start: Index
    stop: Index
    chunks: int
    ragged: bool

    @classmethod
    def over(cls, start: int, stop: int, chunk: int) -> "ColumnRange":
        return cls(start, stop, pl.cdiv(stop - start, chunk), (stop - start) % chunk != 0)

    def halved(self) -> "ColumnRange":
        """This range over pairs of columns, with chunks of half the length."""
        return dataclasses.replace(self, start=self.start // 2, stop=self.stop // 2)


@dataclasses.dataclass(frozen=True)
class Tile:
    """The shape and layout of a warpgroup's values: `rows` rows of its column ranges, side by side."""

    rows: int
    thread_rows: int  # The threads form this many rows of `threads_per_row`. Each holds `rows // thread_rows` rows.
    threads_per_row: int
    vector_length: int
    ranges: tuple[ColumnRange, ...]

    @property
    def chunk(self) -> int:
        return self.threads_per_row * self.vector_length

    @property
    def columns(self) -> int:
        return self.chunk * sum(span.chunks for span in self.ranges)

    @property
    def layout(self) -> Layout:
        return row_layout(self.thread_rows, self.threads_per_row, self.vector_length)

    def load(self, ref: Ref, row: Index) -> jax.Array:
        """The tile of a 2-D array that starts at `row`."""
        rows = pl.ds(row, self.rows)
        return self._load([_compat.window(ref, rows, columns) for columns in self._slices()], self.layout)

    def store(self, ref: Ref, row: Index, value: jax.Array) -> None:
        """Stores a tile in a 2-D array, or one number a row in a vector, from `row` on."""
        rows, value = pl.ds(row, len(value)), value.astype(ref.dtype)
        if value.ndim == 1:
            return store(ref.at[rows], value)
        for columns, part in self._parts(value):
            store(_compat.window(ref, rows, columns), part)

    def load_columns(self, ref: Ref) -> jax.Array:
        """A vector with one entry a column, repeated down the tile."""
        vector = self._load([ref.at[columns] for columns in self._slices()], self.layout.reduce(0))
        return self.broadcast_along(1, vector, (self.rows, self.columns))

    def column_index(self) -> jax.Array:
        """Each element's column in its row."""
        index = jnp.concatenate([columns.start + self.iota(1, columns.size) for columns in self._slices()])
        return self.broadcast_along(1, index, (self.rows, self.columns))

    def row_lengths(self) -> jax.Array:
        """How many columns each row has in this tile, as floats."""
        length = sum(span.stop - span.start for span in self.ranges)
        return (self.iota(0, self.rows) * 0 + length).astype(jnp.float32)

    def broadcast_columns(self, per_row: jax.Array) -> jax.Array:
        """Repeats one number a row across the tile."""
        return self.broadcast_along(0, per_row, (self.rows, self.columns))

    def store_column_sums(self, target: Target, ref: Ref, value: jax.Array) -> None:
        """Sums a result of `fold_rows` down its columns, into a vector."""
        # Mosaic sums across warps only in registers of up to four floats.
        short = row_layout(self.thread_rows, self.threads_per_row, min(self.vector_length, 4))
        sums = jnp.sum(inline.regroup(target, value, self.layout, short), axis=0)
        for columns, part in self._parts(inline.regroup(target, sums, short.reduce(0), self.layout.reduce(0))):
            store(ref.at[columns], part)

    def broadcast_along(self, axis: int, vector: jax.Array, shape: tuple[int, int]) -> jax.Array:
        """Lays a vector along `axis` of `shape`, and repeats it over the other axis."""
        return plgpu.layout_cast(lax.broadcast_in_dim(vector, shape, (axis,)), self.layout)

    def iota(self, axis: int, size: int) -> jax.Array:
        """A vector that counts along `axis`."""
        return plgpu.broadcasted_iota(jnp.int32, (size,), 0, layout=self.layout.reduce(1 - axis))

    def split(self, value: jax.Array) -> list[jax.Array]:
        """The part of `value` that lies in each column range."""
        return split_sizes(value, [span.chunks * self.chunk for span in self.ranges], axis=1)

    def fold_columns(self, op: Reduction, value: jax.Array) -> jax.Array:
        """Reduces a value's chunks within each thread, counting every column once."""
        chunks = []
        for span, part in zip(self.ranges, self.split(value), strict=True):
            chunks += split_sizes(part, [self.chunk] * span.chunks, axis=1)
            if span.ragged and op == "add":
                overlap = span.chunks * self.chunk - (span.stop - span.start)
                fresh = self.broadcast_along(1, self.iota(1, self.chunk) >= overlap, (self.rows, self.chunk))
                chunks[-1] = jnp.where(fresh, chunks[-1], 0.0)
        return functools.reduce(PAIRWISE[op], chunks)

    def fold_rows(self, value: jax.Array, overlap: Index | None) -> jax.Array:
        """Adds up a value's rows within each thread, without the first `overlap` of them."""
        if overlap is not None:
            value = jnp.where(self.broadcast_columns(self.iota(0, self.rows) >= overlap), value, 0.0)
        return functools.reduce(lax.add, split_sizes(value, [self.thread_rows] * (self.rows // self.thread_rows), 0))

    def _slices(self) -> list[Any]:
        """The columns of each load or store: a range's whole chunks, and then its overlapping one."""
        slices = []
        for span in self.ranges:
            if whole := span.chunks - span.ragged:
                slices.append(pl.Slice(span.start, whole * self.chunk))
            if span.ragged:
                slices.append(pl.Slice(span.stop - self.chunk, self.chunk))
        return slices

    def _load(self, refs: list[Ref], layout: Layout) -> jax.Array:
        return jnp.concatenate([plgpu.load(ref, layout=layout, optimized=False) for ref in refs], axis=-1)

    def _parts(self, value: jax.Array) -> list[tuple[Any, jax.Array]]:
        slices = self._slices()
        return list(zip(slices, split_sizes(value, [each.size for each in slices], axis=value.ndim - 1), strict=True))


def split_sizes(value: jax.Array, sizes: Sequence[int], axis: int) -> list[jax.Array]:
    """`lax.split`, which Mosaic does not lower."""
    if len(sizes) == 1:
        return [value]
    start, stop, parts = [0] * value.ndim, list(value.shape), []
    for size in sizes:
        stop[axis] = start[axis] + size
        parts.append(lax.slice(value, start, stop))
        start[axis] = stop[axis]
    return parts
