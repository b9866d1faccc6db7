"""Which tiles of the result a block takes, and in which order."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.products.plan import Plan


@dataclasses.dataclass(frozen=True)
class Schedule:
    """The clusters deal out the tiles of `m_tiles` by `n_tiles`, a band of `band` rows of them after another.

    `first` is the topmost row of tiles to take. It and `m_tiles` may be known only when the kernel runs.
    """

    plan: Plan
    clusters: int
    first: jax.Array | int
    m_tiles: jax.Array | int
    n_tiles: int
    band: int
    tile_columns: int

    def count(self) -> jax.Array:
        """How many tiles this block takes."""
        left = self.m_tiles * self.n_tiles - lax.axis_index("cluster")
        return lax.div(left + (self.clusters - 1), jnp.int32(self.clusters))

    def corner(self, tile_index: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first row and column of the tile that this block takes as its `tile_index`-th."""
        number = lax.axis_index("cluster") + tile_index * self.clusters
        row, column = plgpu.planar_snake(number, (self.m_tiles, self.n_tiles), 0, self.band)
        block = lax.axis_index("block") if self.plan.cluster_size > 1 else 0
        return (self.first + row) * self.plan.cluster_rows + block * self.plan.rows, column * self.tile_columns
