"""Fetches a persistent kernel's next tiles into a ring buffer in shared memory, so that loads never wait.

Asynchronous copies keep several tiles in flight at no cost in registers. (Loading ahead into registers
does not work: ptxas moves the loads down to their first use.)
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from jaxkern._engines.rows.copies import UNIT, BulkCopies, Fetch, Segment, ThreadCopies
from jaxkern._engines.rows.grid import Grid
from jaxkern._engines.rows.tiles import Tile
from jaxkern._gpu import inline
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import READ_REF, REDUCTION_BYTES, Ref

type Refs = Sequence[Ref]


@dataclasses.dataclass(frozen=True)
class Ring:
    """Slots for `stages` tiles of each array, for each warpgroup of a block.

    A segment is what one copy moves. A tile of whole rows is one segment, since it is contiguous in
    memory. A warpgroup that has only a part of each row needs a segment for each row.

    A slot is refilled as soon as it has been read or, with `late`, only when its tile has been stored.
    That keeps about half a stage less in flight.
    """

    target: Target
    dtypes: tuple[Any, ...]
    warpgroups: int
    segments: int
    segment_length: int  # At most, in elements.
    stages: int = 1
    late: bool = False
    evict_first: bool = False

    @classmethod
    def of(cls, grid: Grid, dtypes: Sequence[Any], other_bytes: int, *, spare_cache: bool) -> "Ring | None":
        """The ring for blocks that use `other_bytes` of shared memory. None if they do not loop, or no stage fits.

        Fetching too far ahead pushes a kernel's partial sums out of the L2 cache. With `spare_cache`,
        such a ring marks what it fetches as the first to be evicted. On an H200 that mark only costs time.
        """
        plan, card = grid.plan, grid.target.card
        if plan.blocks_per_sm is None or grid.clusters == grid.tiles:
            return None
        segments, length = 1, grid.tile_rows * grid.width
        if plan.warpgroups_per_row > 1:
            segments, length = grid.tile_rows, grid.chunks_per_warpgroup * plan.chunk
        ring = cls(grid.target, tuple(dtypes), plan.warpgroups, segments, length)
        blocks = min(math.ceil(plan.blocks_per_sm), 4)
        # The bytes that one stage of a block fetches, and those that it takes up.
        fetched = plan.warpgroups * segments * length * sum(dtype.itemsize for dtype in dtypes)
        taken = plan.warpgroups * segments * sum(ring._capacity(dtype) * dtype.itemsize for dtype in dtypes)
        if card.fast_memory:  # Half a stage too few or too many costs it up to a tenth of the speed.
            enough = math.ceil(2 * card.bytes_in_flight / (min(plan.blocks_per_sm, blocks) * fetched)) / 2
        else:
            enough = round(card.bytes_in_flight / (blocks * fetched))
        wanted = min(max(enough, 1), 4) if plan.stages is None else plan.stages
        reserved = other_bytes + REDUCTION_BYTES + 8192  # Mosaic pads each buffer to 1 KB.
        stages = min(math.ceil(wanted), (card.shared_memory_bytes // blocks - reserved) // taken)
        if stages <= 0:
            return None
        evict_first = spare_cache and not card.fast_memory and stages * blocks * fetched > 1.1 * card.bytes_in_flight
        return dataclasses.replace(ring, stages=stages, late=stages > wanted, evict_first=evict_first)

    @property
    def copies(self) -> BulkCopies | ThreadCopies:
        card = self.target.card
        return BulkCopies(card, self.stages, self.evict_first) if card.major >= 9 else ThreadCopies(self.stages)

    def buffers(self) -> list[Any]:
        """The scratch memory for the barriers, as a list, and then for each array."""
        slots = (self.warpgroups, self.stages)
        tiles = [plgpu.SMEM((*slots, self.segments, self._capacity(dtype)), dtype) for dtype in self.dtypes]
        return [self.copies.barrier_types(slots), *tiles]

    def start(self, buffers: Refs) -> None:
        self.copies.start(self._slots(buffers[0], 0))

    def fetch(self, buffers: Refs, refs: Refs, tile: Tile, row: jax.Array, step: Any, wanted: jax.Array) -> None:
        """If `wanted`, starts copying the tile at `row` for `step` of the loop. Call it once for every step."""
        barriers, *rings = self._slots(buffers, step)
        length = jnp.int32((tile.ranges[-1].stop - tile.ranges[0].start) * (tile.rows // self.segments))
        segments = [
            Segment(self._source(ref, tile, row + i), ring.at[i])
            for ref, ring in zip(refs, rings, strict=True)
            for i in range(self.segments)
        ]
        near_end = None
        if any(ref.size * ref.dtype.itemsize % UNIT for ref in refs):
            rows, width = refs[0].shape
            near_end = row > rows - tile.rows - pl.cdiv(UNIT, width)  # The last unit can span several short rows.
        self.copies.issue(barriers, Fetch(segments, length, wanted, near_end))

    def take(self, buffers: Refs, refs: Refs, tile: Tile, row: jax.Array, step: Any) -> list[jax.Array]:
        """Waits for the tile that was fetched for `step`, and loads it. Its slot is free afterwards."""
        barriers, *rings = self._slots(buffers, step)
        parity = lax.div(step, jnp.int32(self.stages)) & 1
        self.copies.wait(barriers, parity)

        height, origin = tile.rows // self.segments, tile.ranges[0].start
        ranges = tuple(dataclasses.replace(r, start=r.start - origin, stop=r.stop - origin) for r in tile.ranges)
        staged = dataclasses.replace(tile, rows=height, ranges=ranges)

        def load(ref: Ref, ring: Ref, segment: int) -> jax.Array:
            stride = self.segment_length // height
            if tile.vector_length * ref.dtype.itemsize % 16 == 0:
                return staged.load(ring.at[segment, : self.segment_length].reshape(height, stride), 0)
            # Mosaic's own load could pick `ldmatrix`, which faults unless it is aligned to 16 bytes.
            starts = _misalignment(self._source(ref, tile, row + segment)) + staged.iota(0, height) * stride
            return inline.gather(
                self.target, ring.at[segment], staged.broadcast_columns(starts) + staged.column_index(), tile.layout
            )

        pairs = zip(refs, rings, strict=True)
        values = [jnp.concatenate([load(ref, ring, i) for i in range(self.segments)]) for ref, ring in pairs]
        self.copies.release(barriers, parity)
        return values

    def _capacity(self, dtype: np.dtype) -> int:
        """Elements in a segment's buffer: the segment, what widening adds, and padding to 128 bytes."""
        return pl.cdiv(self.segment_length * dtype.itemsize + 32, 128) * 128 // dtype.itemsize

    def _slots(self, buffers: Refs, step: Any) -> list[Any]:
        """This warpgroup's slot for `step` in each of a tree of buffers."""

        def slot(buffer: Ref) -> Ref:
            warpgroup = lax.axis_index("warpgroup") if self.warpgroups > 1 else 0
            stage = step % self.stages if isinstance(step, int) else lax.rem(step, jnp.int32(self.stages))
            return buffer.at[warpgroup, stage]

        return jax.tree.map(slot, buffers)

    @staticmethod
    def _source(ref: Ref, tile: Tile, row: jax.Array) -> Ref:
        return ref.at[row, pl.ds(tile.ranges[0].start, 1)]


def _misalignment(ref: Ref) -> jax.Array:
    """How many elements `ref` starts past a multiple of 16 bytes."""
    code = f"cvt.u32.u64 $0, $1; and.b32 $0, $0, 15; shr.u32 $0, $0, {ref.dtype.itemsize.bit_length() - 1};"

    def emit(pointer: ir.Value) -> list[list[ir.Value]]:
        return [inline.ptx(code, "=r,l", [pointer], [ir.IntegerType.get_signless(32)])]

    return inline.call(emit, [(ref, READ_REF)], [((), jnp.int32, inline.SCALAR)])[0]
