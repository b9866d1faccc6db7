"""Launch shapes of the row kernels. Each op's `plans.py` picks its own from these parts."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental import pallas as pl

from jaxkern._runtime.mosaic import WARPGROUP

MAX_ON_CHIP = 262_144  # The widest row that one cluster's registers hold.
MAX_SPLIT = 1 << 24  # The widest row that is split: its columns still count exactly in float32.

# A cluster must fit in one group of multiprocessors, and the groups' sizes vary from card to card. A
# launch that counted on all of them would run its last clusters alone, and take twice as long.
_USABLE = {1: 1, 2: 1, 4: 0.9, 8: 0.85, 16: 0.85}


@dataclasses.dataclass(frozen=True)
class Plan:
    """A launch shape. It must not depend on the row count, or a row's bits would depend on its batch.

    Attributes:
        vec: Adjacent elements in a thread. Divides the width.
        lanes: Threads of a warpgroup along a row: a power of two, up to 128. The next three need 128.
        depth: Rows that a thread holds at once.
        warpgroups: Warpgroups of a block that share a row.
        cluster: Blocks of a cluster that share a row.
        splits: Blocks that each take part of a row and do not talk to each other.
        resident: Blocks a multiprocessor, each looping over tiles; None for one block a tile.
        stages: Tiles that a looping block fetches ahead; None for as many as keep the memory busy.
    """

    vec: int
    lanes: int
    depth: int = 1
    warpgroups: int = 1
    cluster: int = 1
    splits: int = 1
    resident: float | None = None
    stages: int | None = None

    @classmethod
    def fit(
        cls, width: int, dtypes: Sequence[Any], *, columns: int, elements: int, warpgroups: int = 1, split: bool = False
    ) -> "Plan":
        """The fewest threads along a row that leave each at most `columns` columns, and rows to make up `elements`."""
        widest = math.gcd(width, 16 // max(jnp.dtype(dtype).itemsize for dtype in dtypes))
        options = []
        for vec in [widest] + [4] * (widest == 8):  # Shorter loads can fit a ragged width with less overlap.
            vectors = width // vec
            needed = pl.cdiv(vectors, max(columns // vec, 1))
            # At least 128 adjacent bytes of a row to an instruction, where the row is that long.
            threads = min(max(pl.next_power_of_2(needed), min(64 // widest, 32)), 1 << (vectors.bit_length() - 1))
            team = pl.cdiv(needed, WARPGROUP) if split else min(pl.cdiv(threads, WARPGROUP), 64)
            lanes = min(threads, WARPGROUP)
            held = pl.cdiv(vectors, lanes * team) * vec
            depth = min(max(elements // held, 1), 4 if team > 1 and not split else 8)
            per_block = max(min(team, warpgroups), team // 16)
            plan = (
                cls(vec, lanes, depth, splits=team) if split else cls(vec, lanes, depth, per_block, team // per_block)
            )
            options.append((held * lanes * team * (1 if vec == widest else 1.1), plan))
        return min(options, key=lambda option: option[0])[1]

    @property
    def shares(self) -> int:
        """How many warpgroups divide a row between them."""
        return self.warpgroups * self.cluster * self.splits

    def with_team_of(self, most: int) -> "Plan":
        """This plan with at most `most` warpgroups, a power of two, that exchange a row's sums."""
        warpgroups = min(self.warpgroups, most)
        return dataclasses.replace(self, warpgroups=warpgroups, cluster=min(self.cluster, most // warpgroups))

    def looping(self, warpgroups: int) -> "Plan":
        """This plan with about `warpgroups` looping warpgroups a multiprocessor. Two always fit at once."""
        return dataclasses.replace(self, resident=max(warpgroups // self.warpgroups, 1) * _USABLE[self.cluster])


def obstacle(shape: tuple[int, ...], max_width: int) -> str | None:
    """Why the row kernels cannot take an array of this shape, if they cannot."""
    if not all(isinstance(size, int) for size in shape):
        return None
    if shape[-1] > max_width:
        return f"a row of {shape[-1]} does not fit the kernel, whose limit is {max_width}"
    if math.prod(shape[:-1]) >= 2**31 - 2**20:
        return f"the kernels count rows in 32 bits, and the shape is {shape}"
    return None
