"""How the rows of an array fall into tiles, and the tiles to blocks."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from jaxkern._runtime.mosaic import WARPGROUP, Ref, Target
from jaxkern._runtime.plan import Plan
from jaxkern._runtime.staging import Ring
from jaxkern._runtime.team import Team
from jaxkern._runtime.tiles import Tile, Window


@dataclasses.dataclass(frozen=True)
class Grid:
    """How `count` rows of `width` fall into tiles, which `teams` teams take in turn."""

    plan: Plan
    target: Target
    count: int
    width: int
    spread: int
    height: int

    @classmethod
    def of(cls, plan: Plan, target: Target, count: int, width: int, *, overlap: bool) -> "Grid":
        if target.interpret:
            # There each member of a team is a computation, and the CPU runs fewer than 32 of them at once. On a
            # mesh the interpreter takes another device's barriers for leaked ones.
            plan = plan.with_team_of(16 if jax.sharding.get_abstract_mesh().size <= 1 else 1)
        # A few rows get a smaller tile, with the same threads along each row and so the same bits.
        spread = min(WARPGROUP // plan.lanes, 1 << (count.bit_length() - 1))
        depth = max(1, min(plan.depth, count // (spread * target.sms)))
        if not overlap:  # Tiles that divide the rows.
            spread = math.gcd(spread, count)
            depth = math.gcd(depth, count // spread)
        return cls(plan, target, count, width, spread, spread * depth)

    @property
    def tiles(self) -> int:
        return pl.cdiv(self.count, self.height)

    @property
    def rest(self) -> int:
        """How many rows the last tile adds, if it overlaps the one before; else 0."""
        return self.count % self.height

    @property
    def teams(self) -> int:
        if self.plan.resident is None:
            return self.tiles
        blocks = int(self.plan.resident * self.target.sms)
        return min(self.tiles, max(blocks // (self.plan.cluster * self.plan.splits), 1))

    def first_row(self, index: jax.Array) -> jax.Array:
        return jnp.minimum(index * self.height, self.count - self.height) if self.rest else index * self.height

    def store(self, tile: Tile, ref: Ref, index: jax.Array, value: jax.Array) -> None:
        if not (self.target.interpret and self.rest):
            tile.store(ref, self.first_row(index), value)
            return
        # Two blocks may write the same bits to one place, but the race detector cannot tell that
        # they are the same. So the interpreter skips the last tile's overlap.
        pl.when(index < self.tiles - 1)(lambda: tile.store(ref, index * self.height, value))
        pl.when(index == self.tiles - 1)(lambda: tile.store(ref, self.count - self.rest, value[-self.rest :]))

    def windows(self, edges: Sequence[int], share: jax.Array) -> tuple[Window, ...]:
        """The columns that a warpgroup covers, if it has share number `share` of each row."""
        chunk, shares = self.plan.lanes * self.plan.vec, self.plan.shares
        if shares == 1:
            return tuple(Window.over(a, b, chunk) for a, b in itertools.pairwise([0, *edges, self.width]))
        assert not edges
        each, extra = divmod(pl.cdiv(self.width, self._granule), shares)
        start, stop = ((n * each + lax.div(n * extra, jnp.int32(shares))) * self._granule for n in (share, share + 1))
        ragged = self.width != self._chunks * chunk * shares
        return (Window(start, jnp.minimum(stop, self.width), self._chunks, ragged),)

    def ring(self, team: Team, dtypes: list[Any], sums: bool) -> Ring | None:
        plan = self.plan
        if plan.resident is None or self.teams == self.tiles:
            return None
        runs, length = (
            (1, self.height * self.width) if plan.shares == 1 else (self.height, self._chunks * plan.lanes * plan.vec)
        )
        ring = Ring(self.target, tuple(dtypes), plan.warpgroups, runs, length)
        return ring.fitted(plan.stages, min(math.ceil(plan.resident), 4), team.shared_bytes, spare_cache=sums)

    @property
    def _granule(self) -> int:
        """Shares start at multiples of this and differ by at most one of it, so all need the same chunks."""
        return 16 * self.plan.vec

    @property
    def _chunks(self) -> int:
        return pl.cdiv(
            pl.cdiv(self.width, self._granule * self.plan.shares) * self._granule, self.plan.lanes * self.plan.vec
        )
