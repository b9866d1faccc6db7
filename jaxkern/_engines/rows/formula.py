"""What a formula on a tile of rows can use, and what merges the results of blocks that split a row."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._engines.rows.cluster import ClusterReduction
from jaxkern._engines.rows.tiles import Tile, split_sizes
from jaxkern._gpu import inline
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref


@dataclasses.dataclass(frozen=True)
class Rows:
    """The rows that a formula was given. Under `Plan.row_splits`, a row means this block's part of it."""

    target: Target
    tile: Tile
    width: int
    first_row: jax.Array
    reduction: ClusterReduction

    @property
    def in_one_warpgroup(self) -> bool:
        """If not, each sum along the rows costs an exchange between warpgroups."""
        return self.reduction.cluster.size == 1

    def index(self) -> jax.Array:
        """Each row's number in the whole array."""
        return self.first_row + self.tile.iota(0, self.tile.rows)

    def lookup(self, ref: Ref, index: jax.Array | None = None) -> jax.Array:
        """Each row's entry in a flat table: the one at `index`, or at the row's own number."""
        return inline.gather(self.target, ref, self.index() if index is None else index, self.tile.layout.reduce(1))

    def sum(self, tiles: Any) -> Any:
        """The sum of each row of a tile, or of each in a tree of tiles, which then need only one exchange."""
        leaves, tree = jax.tree.flatten(tiles)
        folded = jnp.concatenate([self.tile.fold_columns("add", each) for each in leaves])
        sums = self.reduction.reduce("add", folded, self.tile.layout)
        return jax.tree.unflatten(tree, split_sizes(sums, [self.tile.rows] * len(leaves), axis=0))

    def mean(self, tiles: Any) -> Any:
        return jax.tree.map(lambda total: total * (1 / self.width), self.sum(tiles))

    def max(self, tile: jax.Array) -> jax.Array:
        """The largest number in each row, or NaN if it has one."""
        return self.reduction.reduce("max", self.tile.fold_columns("max", tile), self.tile.layout)

    def redo_where[T](self, wanted: jax.Array, redo: Callable[[], T], otherwise: T) -> T:
        """`redo()` if `wanted` is true for any row, else `otherwise`. `redo` makes the tile's second and last sum."""

        def taken() -> T:
            results = redo()
            inline.pin_rounding(self.target)
            return results

        def not_taken() -> T:
            self.reduction.omit_last_exchange()
            return otherwise

        return lax.cond(jnp.sum(wanted.astype(jnp.float32)) > 0, taken, not_taken)


def ordered_sum(parts: jax.Array) -> jax.Array:
    """Sums the parts of split rows, along the first axis. Unlike XLA's own order, this one ignores the row count."""
    while (half := len(parts) // 2) > 32:
        parts = jnp.concatenate([parts[:half] + parts[half : 2 * half], parts[2 * half :]])
    return functools.reduce(lax.add, parts)


def without_fma(product: jax.Array) -> jax.Array:
    """Clears a float32 product's last bit, so that no compiler can fuse the product into a sum.

    XLA would fuse it for some row counts and round it first for others.
    """
    return lax.bitcast_convert_type(lax.bitcast_convert_type(product, jnp.int32) & -2, jnp.float32)
