"""Launch shapes of the row kernels. Each op's `plans.py` builds its own with these methods.

What sweeps on an H100 show:

- A persistent kernel is fastest with about 40 KB of loads in flight on each multiprocessor, and reaches 90 to 96% of
  copy speed. One block for each tile reaches 97 to 100%.
- Two warpgroups always fit on a multiprocessor. A persistent launch that counts on more can run in two waves.
- A persistent cluster waits on its exchanges rather than on memory. So LayerNorm makes one exchange for a tile where
  it can, and a tile has two rows where they fit.
- A block works on one example. If the examples do not divide the card evenly, a persistent grid takes up to four waves.
- Storing less than 32 adjacent bytes of each row halves the speed.
- XLA adds up a norm's partial sums in about 3 microseconds. The `col_sum` kernel would need two launches.

An H200 wants about 48 KB in flight, and both 32 and 64 cost it speed. A prefetch to L2 helps it from about 6 MB ahead,
and hurts from 10 MB on. Marking the ring's loads `evict_first`, which helps an H100, costs it up to 9% of copy speed.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._gpu.card import WARPGROUP, Card

MAX_ON_CHIP = 262_144  # The widest row that the registers of the largest cluster hold, which has 16 blocks.
MAX_SPLIT = 1 << 24  # The widest row that is split: its columns still count exactly in float32.

# The fraction of the multiprocessors that clusters of each size can count on. A cluster must fit in one GPC,
# and GPCs differ in size. A launch that counted on all would run its last clusters alone, and take twice as long.
_USABLE = {1: 1, 2: 1, 4: 0.9, 8: 0.85, 16: 0.85}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A launch shape. It must not depend on the row count, or a row's bits would depend on its batch.

    `warpgroups`, `cluster_size` and `row_splits` can exceed 1 only if `threads_per_row` is a whole warpgroup.
    """

    vector_length: int  # Adjacent elements that a thread loads at once. It divides the width.
    threads_per_row: int  # Of one warpgroup: a power of two, up to 128.
    rows_per_thread: int = 1
    warpgroups: int = 1  # In a block. They divide a row between them.
    cluster_size: int = 1  # Blocks that divide a row between them, and exchange their sums.
    row_splits: int = 1  # Blocks that divide a row between them, and exchange nothing.
    blocks_per_sm: float | None = None  # Of a persistent kernel, whose blocks loop over tiles. None: a block a tile.
    # Tiles that a persistent block fetches ahead; `Ring` explains halves. None: enough to keep the memory busy.
    stages: float | None = None

    @classmethod
    def fit(
        cls,
        card: Card,
        width: int,
        dtypes: Sequence[Any],
        *,
        columns: int,
        elements: int,
        warpgroups: int = 1,
        split: bool = False,
    ) -> "Plan":
        """The plan with the fewest threads along a row that gives each thread at most `columns` of its columns.

        A thread takes as many rows as make up about `elements` elements. A row too wide for one warpgroup
        goes to a cluster of blocks with up to `warpgroups` each or, with `split`, to independent blocks.
        """
        longest = math.gcd(width, card.max_load_bytes // max(jnp.dtype(dtype).itemsize for dtype in dtypes))
        costs = {}
        # Shorter loads can fit a ragged width with less overlap.
        for length in [longest, *(shorter for shorter in (8, 4) if shorter < longest)]:
            vectors = width // length
            needed = pl.cdiv(vectors, max(columns // length, 1))
            # A warp's load should cover at least 128 adjacent bytes of a row, if the row is that long.
            threads = min(max(pl.next_power_of_2(needed), min(64 // longest, 32)), 1 << (vectors.bit_length() - 1))
            parts = pl.cdiv(needed, WARPGROUP) if split else min(pl.cdiv(threads, WARPGROUP), 4 * card.max_cluster_size)
            threads_per_row = min(threads, WARPGROUP)
            if vectors < threads_per_row * parts:  # A part would be narrower than its one load.
                continue
            columns_per_thread = pl.cdiv(vectors, threads_per_row * parts) * length
            rows_per_thread = min(max(elements // columns_per_thread, 1), 4 if parts > 1 and not split else 8)
            per_block = max(min(parts, warpgroups), parts // card.max_cluster_size)
            division = {"row_splits": parts} if split else {"warpgroups": per_block, "cluster_size": parts // per_block}
            plan = cls(length, threads_per_row, rows_per_thread, **division)
            costs[plan] = columns_per_thread * threads_per_row * parts * (1 if length == longest else 1.1)
        return min(costs, key=costs.__getitem__)

    @property
    def chunk(self) -> int:
        """The columns that one load of a warpgroup covers."""
        return self.threads_per_row * self.vector_length

    @property
    def warpgroups_per_row(self) -> int:
        return self.warpgroups * self.cluster_size * self.row_splits

    def persistent(self, warpgroups_per_sm: int) -> "Plan":
        """This plan with about so many warpgroups on each multiprocessor, which loop over tiles. Two always fit."""
        blocks = max(warpgroups_per_sm // self.warpgroups, 1)
        return dataclasses.replace(self, blocks_per_sm=blocks * _USABLE[self.cluster_size])


def on_this_card(card: Card, width: int) -> int:
    """Scales a width that a cluster of 16 blocks holds to the largest cluster of `card`."""
    return width // 16 * card.max_cluster_size


def shape_obstacle(shape: tuple[int, ...], max_width: int) -> str | None:
    """Why the row kernels cannot take an array of this shape, if they cannot."""
    if shape[-1] > max_width:
        return f"a row of {shape[-1]} does not fit the kernel, whose limit is {max_width}"
    if math.prod(shape[:-1]) >= 2**31 - 2**20:
        return f"the kernels count rows in 32 bits, and the shape is {shape}"
    return None
