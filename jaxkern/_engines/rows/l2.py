"""Prefetches a later block's tile into the L2 cache, for kernels with a block for each tile.

Such a block has loads in flight only at its start, and too few blocks fit in the registers to keep an H200's
memory busy. A prefetch takes no registers, and the later block then waits only for the cache.
"""

from collections.abc import Callable, Sequence

import jax
from jax.experimental import pallas as pl

from jaxkern._engines.rows.copies import LEADER
from jaxkern._engines.rows.grid import Grid
from jaxkern._gpu import inline
from jaxkern._gpu.launch import READ_REF, Ref


def prefetch_to_l2(grid: Grid, refs: Sequence[Ref], row: jax.Array, warpgroup_rank: Callable[[], jax.Array]) -> None:
    """For the block whose tile starts at `row`. It does nothing where a prefetch would not pay."""
    plan, card = grid.plan, grid.target.card
    whole_rows = plan.row_splits == 1 and grid.width == refs[0].shape[1]
    if not card.fast_memory or grid.target.interpret or plan.blocks_per_sm or not whole_rows:
        return
    tile_bytes = [grid.tile_rows * grid.width * ref.dtype.itemsize for ref in refs]
    # From twice as far ahead, data is evicted again before its block starts.
    tiles_ahead = pl.cdiv(card.bytes_in_flight * card.multiprocessors, sum(tile_bytes))
    if tiles_ahead >= grid.tiles or min(tile_bytes) < 16 * plan.warpgroups_per_row:
        return
    rows_ahead = tiles_ahead * grid.tile_rows
    args = [(warpgroup_rank(), inline.SCALAR), (row <= grid.rows - grid.tile_rows - rows_ahead, inline.SCALAR)]
    code = [LEADER, "and.pred p, p, $1; .reg .b64 from;"]
    for ref, size in zip(refs, tile_bytes, strict=True):
        share = size // plan.warpgroups_per_row // 16 * 16  # A tile is contiguous, and its warpgroups divide it.
        code += [
            f"mad.wide.u32 from, $0, {share}, ${len(args)}; and.b64 from, from, -16;",
            f"@p cp.async.bulk.prefetch.L2.global [from], {share};",
        ]
        args += [(ref.at[row + rows_ahead, pl.ds(0, 1)], READ_REF)]
    inline.run("\n".join(code), "r,b" + ",l" * len(refs), args)
