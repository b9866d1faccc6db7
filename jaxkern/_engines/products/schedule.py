"""Which tiles of the result a block takes, and in which order."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.products.plan import Plan
from jaxkern._gpu.boxes import BOX
from jaxkern._gpu.launch import Ref
from jaxkern._gpu.warpgroups import CONSUMERS

type Index = jax.Array | int


class Group(NamedTuple):
    """Rows `start` to `end` of x."""

    number: jax.Array
    start: jax.Array
    end: jax.Array


class Tile(NamedTuple):
    tile_index: jax.Array  # How many tiles the block takes before it.
    first_step: jax.Array  # How many steps those have together.
    steps: Index  # Boxes along its contracted axis.
    row: jax.Array
    column: jax.Array
    group: Group | None = None


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The clusters deal out the tiles of `m_tiles` by `n_tiles`, a band of `band` rows of them after another.

    `first` is the topmost row of tiles to take. It and `m_tiles` may be known only when the kernel runs.
    """

    plan: Plan
    clusters: int
    first: Index
    m_tiles: Index
    n_tiles: int
    band: int
    tile_columns: int
    steps: int

    def for_each(self, take: Callable[[Tile], None], consumer: jax.Array | None = None) -> jax.Array:
        """Takes this block's tiles, or every other one for a `consumer`. Returns the steps of all of them."""
        cluster = lax.axis_index("cluster")
        count = _cdiv(self.m_tiles * self.n_tiles - cluster, self.clusters)
        start, stride = (0, 1) if consumer is None else (consumer, CONSUMERS)

        @pl.loop(jnp.int32(start), count, step=jnp.int32(stride))
        def _(index: jax.Array) -> None:
            row, column = self._corner(cluster + index * self.clusters, self.m_tiles)
            take(Tile(index, index * self.steps, self.steps, self.first * self.plan.cluster_rows + row, column))

        return count * self.steps

    def _corner(self, number: jax.Array, m_tiles: Index) -> tuple[jax.Array, jax.Array]:
        """The first row and column of this block's part of a cluster's tile."""
        plan = self.plan
        row, column = plgpu.planar_snake(number, (m_tiles, self.n_tiles), 0, self.band)
        block = lax.axis_index("block") if plan.cluster_size > 1 else 0
        return row * plan.cluster_rows + block * plan.block_rows, column * self.tile_columns


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedSchedule(Schedule):
    """Deals out the tiles of one group after another. Group i has the rows from `offsets[i]` to `offsets[i + 1]`.

    If the rows are `contracted`, each group has `m_tiles` rows of tiles, and as many steps as its rows need.
    Otherwise its tiles start at its own first row. The first and the last offset then enclose the rows that are in no
    group, whose tiles have no steps.
    """

    offsets: Ref
    contracted: bool

    def for_each(self, take: Callable[[Tile], None], consumer: jax.Array | None = None) -> jax.Array:
        count = self.offsets.shape[0] - 1

        def take_group(i: jax.Array, carry: Any) -> Any:
            start, end = self.offsets[i], self.offsets[i + 1]
            group, top = (Group(i, start, end), 0) if self.contracted else (Group(i - 1, start, end), start)
            m_tiles = self.m_tiles if self.contracted else _cdiv(end - start, self.plan.cluster_rows)
            has_matrix = (i > 0) & (i < count - 1)
            steps = _cdiv(end - start, BOX) if self.contracted else jnp.where(has_matrix, self.steps, 0)

            def take_tile(carry: Any) -> Any:
                number, index, first_step = carry

                def run() -> None:
                    row, column = self._corner(number, m_tiles)
                    take(Tile(index, first_step, steps, top + row, column, group))

                run() if consumer is None else pl.when(lax.rem(index, jnp.int32(CONSUMERS)) == consumer)(run)
                return number + self.clusters, index + 1, first_step + steps

            number, *rest = lax.while_loop(lambda carry: carry[0] < m_tiles * self.n_tiles, take_tile, carry)
            return number - m_tiles * self.n_tiles, *rest

        zero = jnp.int32(0)
        return lax.fori_loop(zero, jnp.int32(count), take_group, (lax.axis_index("cluster"), zero, zero))[-1]


def _cdiv(size: jax.Array, part: int) -> jax.Array:
    return lax.div(size + (part - 1), jnp.int32(part))
