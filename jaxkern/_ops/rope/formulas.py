"""The rotation of a tile of heads.

Cosines and sines are computed here. That hides behind the memory traffic, where a table would add to it.
"""

import dataclasses

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._engines.rows.formula import Rows
from jaxkern._engines.rows.tiles import Tile
from jaxkern._gpu import inline
from jaxkern._gpu.launch import Ref
from jaxkern._ops.rope import rotation
from jaxkern._ops.rope.angles import Angles, angle
from jaxkern._ops.rope.rotation import Options


@dataclasses.dataclass(frozen=True)
class Rotator:
    """Rotates a tile of heads, by the angles whose refs are in `refs`."""

    options: Options
    rows: Rows
    heads: int
    pairs: int
    refs: Angles

    def split_heads(self, x: jax.Array) -> jax.Array:
        """For a tile that is split at `plans.edges`."""
        target, tile = self.rows.target, self.rows.tile
        parts = tile.split(x)
        half = dataclasses.replace(tile, ranges=tile.ranges[:1])  # One element of each pair.
        if self.options.interleaved:
            half = dataclasses.replace(half, vector_length=tile.vector_length // 2, ranges=(half.ranges[0].halved(),))
            parts[:1] = inline.unzip(target, parts[0], tile.layout, half.layout)
        a, b, *unrotated = parts
        a, b = rotation.turn(self.options, a, b, *self._cos_sin(half, half.column_index()))
        rotated = [inline.zip_(target, a, b, half.layout, tile.layout)] if self.options.interleaved else [a, b]
        return jnp.concatenate(rotated + unrotated, axis=1)

    def whole_heads(self, source: Ref, x: jax.Array) -> jax.Array:
        """For a tile that is not split. Each element's partner is read again from `source`, which is all of x, flat."""
        rows, pairs = self.rows, self.pairs
        column = rows.tile.column_index()
        pair = lax.rem(column, jnp.int32(pairs))
        index = rows.tile.broadcast_columns(rows.index() * rows.width) + jnp.where(column < pairs, pair + pairs, pair)
        partner = inline.gather(rows.target, source, index, rows.tile.layout).astype(jnp.float32)
        partner = jnp.where(column < pairs, partner, -partner)
        y, _ = rotation.turn(self.options, x, partner, *self._cos_sin(rows.tile, pair))
        return jnp.where(column < 2 * pairs, y, x)

    def _cos_sin(self, tile: Tile, pair: jax.Array) -> tuple[jax.Array, ...]:
        """For each element of `tile`, which belongs to pair number `pair` of its head."""
        refs, rows, sections = self.refs, self.rows, self.options.sections
        count = len(sections.sizes) if sections else 1
        tokens = refs.cos.shape[0] // self.pairs if refs.position is None else refs.position.shape[0] // count
        token = lax.rem(lax.div(rows.index(), jnp.int32(self.heads)), jnp.int32(tokens))

        def gather(ref: Ref, index: jax.Array) -> jax.Array:
            return inline.gather(rows.target, ref, index, tile.layout)

        def of_token(ref: Ref) -> jax.Array:
            if not sections:
                return tile.broadcast_columns(rows.lookup(ref, token))
            entries = [tile.broadcast_columns(rows.lookup(ref, token * count + i)) for i in range(count)]
            return sections.select(pair, entries)

        if refs.position is None:
            index = tile.broadcast_columns(token * self.pairs) + pair
            return tuple(gather(ref, index).astype(jnp.float32) for ref in refs.tables)
        position = of_token(refs.position)
        if refs.cos is not None:
            inside = (position >= 0) & (position < refs.cos.shape[0] // self.pairs)
            index = jnp.where(inside, position, 0) * self.pairs + pair
            cos, *others = (gather(ref, index).astype(jnp.float32) for ref in refs.tables)
            return jnp.where(inside, cos, jnp.nan), *others
        theta = angle(position, gather(refs.units, pair), gather(refs.radians.at[0], pair))
        if refs.remainder is not None:
            theta += of_token(refs.remainder) * gather(refs.radians.at[1], pair)
            theta -= jnp.round(theta * (0.5 / jnp.pi)) * (2 * jnp.pi)
        return jnp.cos(theta), jnp.sin(theta)
