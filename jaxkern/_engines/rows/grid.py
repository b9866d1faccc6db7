"""How the rows of an array fall into tiles, and the tiles to clusters of blocks."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._engines.rows.plan import Plan
from jaxkern._engines.rows.tiles import ColumnRange, Tile
from jaxkern._gpu.card import WARPGROUP, Target
from jaxkern._gpu.launch import Ref

_WAVES = range(1, 5)
_START_AND_END = 2  # A persistent block's first loads and its partial sums take about as long as so many tiles.


@dataclasses.dataclass(frozen=True)
class Grid:
    """How `rows` rows of `width` fall into tiles of `tile_rows`, which `clusters` clusters take in turn."""

    plan: Plan
    target: Target
    rows: int
    width: int
    thread_rows: int  # As in `Tile`.
    tile_rows: int

    @classmethod
    def of(cls, plan: Plan, target: Target, rows: int, width: int, *, may_overlap: bool) -> "Grid":
        if target.interpret:
            # The interpreter runs each warpgroup of a cluster as a computation, and the CPU runs fewer than 32 of
            # those at once. On a mesh it takes another device's barriers for leaked ones, so there it gets none.
            most = 16 if jax.sharding.get_abstract_mesh().size <= 1 else 1
            warpgroups = min(plan.warpgroups, most)
            cluster_size = min(plan.cluster_size, most // warpgroups)
            plan = dataclasses.replace(plan, warpgroups=warpgroups, cluster_size=cluster_size)
        # A few rows get a smaller tile, with the same threads along each row and so the same bits.
        thread_rows = min(WARPGROUP // plan.threads_per_row, 1 << (rows.bit_length() - 1))
        rows_per_thread = max(1, min(plan.rows_per_thread, rows // (thread_rows * target.multiprocessors)))
        if not may_overlap:  # Tiles that divide the rows.
            thread_rows = math.gcd(thread_rows, rows)
            rows_per_thread = math.gcd(rows_per_thread, rows // thread_rows)
        return cls(plan, target, rows, width, thread_rows, thread_rows * rows_per_thread)

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.rows, self.tile_rows)

    @property
    def leftover_rows(self) -> int:
        """The rows that whole tiles leave. If there are any, the last tile overlaps the one before it."""
        return self.rows % self.tile_rows

    @property
    def clusters(self) -> int:
        """For each of the plan's `row_splits`. A block that is launched alone counts as a cluster of one."""
        if self.plan.blocks_per_sm is None:
            return self.tiles
        blocks, launches = int(self.plan.blocks_per_sm * self.target.card.multiprocessors), self.target.side_by_side
        resident = max(blocks // (self.plan.cluster_size * self.plan.row_splits), 1)

        def steps(clusters: int) -> int:
            return pl.cdiv(clusters * launches, resident) * (pl.cdiv(self.tiles, clusters) + _START_AND_END)

        # Launches that do not divide the card evenly can fill it better in several waves of shorter loops.
        return min((min(self.tiles, max(waves * resident // launches, 1)) for waves in _WAVES), key=steps)

    @property
    def chunks_per_warpgroup(self) -> int:
        """Where several warpgroups divide a row."""
        granules = pl.cdiv(self.width, self._granule * self.plan.warpgroups_per_row)
        return pl.cdiv(granules * self._granule, self.plan.chunk)

    def first_row(self, index: jax.Array) -> jax.Array:
        """Of tile number `index`."""
        row = index * self.tile_rows
        return jnp.minimum(row, self.rows - self.tile_rows) if self.leftover_rows else row

    def tile(self, edges: Sequence[int], part: jax.Array) -> Tile:
        """The tile of the warpgroup that has part number `part` of each row, with a column range between `edges`."""
        plan, parts = self.plan, self.plan.warpgroups_per_row
        if parts == 1:
            ranges = [ColumnRange.over(a, b, plan.chunk) for a, b in itertools.pairwise([0, *edges, self.width])]
        else:
            assert not edges
            each, extra = divmod(pl.cdiv(self.width, self._granule), parts)
            assert each * self._granule >= plan.chunk, "a part's last load would start before the part"
            start, stop = ((n * each + lax.div(n * extra, jnp.int32(parts))) * self._granule for n in (part, part + 1))
            ragged = self.width != self.chunks_per_warpgroup * plan.chunk * parts
            ranges = [ColumnRange(start, jnp.minimum(stop, self.width), self.chunks_per_warpgroup, ragged)]
        return Tile(self.tile_rows, self.thread_rows, plan.threads_per_row, plan.vector_length, tuple(ranges))

    def store(self, tile: Tile, ref: Ref, index: jax.Array, value: jax.Array) -> None:
        leftover = self.leftover_rows
        if not (self.target.interpret and leftover):
            tile.store(ref, self.first_row(index), value)
            return
        # Two blocks may write the same bits to one place, but the race detector cannot tell that
        # they are the same. So the interpreter leaves out the last tile's overlap.
        pl.when(index < self.tiles - 1)(lambda: tile.store(ref, index * self.tile_rows, value))
        pl.when(index == self.tiles - 1)(lambda: tile.store(ref, self.rows - leftover, value[-leftover:]))

    @property
    def _granule(self) -> int:
        """Parts of a row start at multiples of this and differ by at most one of it, so all have as many chunks."""
        return 16 * self.plan.vector_length
