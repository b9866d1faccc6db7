"""Turns a mask into what the kernels read: its bits, and for each tile of rows a list of the tiles that it must visit.

This is plain jnp, so XLA fuses it with whatever computes the mask, and all layers share one result.
"""

import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._engines.attention.plan import FILLED, FULL, KINDS, MIXED, TILE, WORD
from jaxkern._ops.attention import reference
from jaxkern._ops.attention.reference import Hiding, Mask

# A fill below this is taken to be far below every score, so its tiles can be skipped. Keras uses -3e4 in float16.
HIDES = -2.9e4


class Tiles(NamedTuple):
    """Each array starts with the axes (batch, heads, group), any of which may be 1. Lengths are in whole tiles."""

    by_query: Any  # The lists, as the engine's `Inputs` describes them.
    by_key: Any
    words: Any
    first: Any  # For each query, as `Hiding.bounds` has them.
    stop: Any
    segments: Any
    fill: Any  # For each query, the value of its hidden scores. None means minus infinity for all.

    def visible(self, queries: int, keys: int) -> jax.Array | None:
        first, stop, segments = jax.tree.map(lambda x: x[..., :queries], (self.first, self.stop, self.segments))
        array = None if self.words is None else unpacked(self.words, queries, keys)
        return reference.all_of(array, reference.within(first, stop, keys), reference.same_segment(segments, segments))


class _Summary(NamedTuple):
    """Whether each tile may have a visible score, and whether it surely has no other."""

    some: Any
    every: Any


@functools.partial(jax.jit, static_argnames=("hiding", "queries", "keys", "biased"))
def prepare(mask: Mask, bias: jax.Array | None, hiding: Hiding, queries: int, keys: int, biased: bool) -> Tiles:
    """`biased` says whether the scores have a bias. Pass it as `bias` if `depends_on_bias`."""
    words = None if mask.array is None else packed(mask.array, keys)
    bounds = hiding.bounds(mask, queries, keys)
    first, stop = (padded(x[:, None, None], "edge") for x in bounds) if bounds else (None, None)
    segments = None if mask.segments is None else padded(_numbered(mask.segments)[:, None, None], "edge")
    grid = 1, 1, 1, padded_length(queries) // TILE, padded_length(keys) // TILE
    key_tile = lax.broadcasted_iota(np.int32, grid, 4)
    summaries = [_Summary(key_tile >= 0, key_tile < keys // TILE)]
    if words is not None:
        in_tiles = words.reshape(*words.shape[:3], -1, TILE // WORD, grid[4], TILE)
        summaries.append(_Summary((in_tiles != 0).any((4, 6)), (in_tiles == -1).all((4, 6))))
    if first is not None and stop is not None:
        (earliest, latest), (soonest, last), start = _extremes(first), _extremes(stop), key_tile * TILE
        summaries.append(
            _Summary((earliest < start + TILE) & (start < last), (latest <= start) & (start + TILE <= soonest))
        )
    if segments is not None:
        least, most = _extremes(segments)
        overlap = (least <= most.swapaxes(3, 4)) & (least.swapaxes(3, 4) <= most)
        summaries.append(_Summary(overlap, overlap & (least == most) & (least == most).swapaxes(3, 4)))
    some, every = (functools.reduce(jnp.logical_and, each) for each in zip(*summaries, strict=True))
    kinds = jnp.where(every, np.int32(FULL), np.int32(MIXED))
    fill = _fill(mask, words, bias, hiding, queries, keys, biased)
    if fill is not None:
        filled = (fill != -np.inf).reshape(*fill.shape[:3], -1, TILE, 1).any(4)
        some, kinds = some | filled, jnp.where(filled & ~every, np.int32(FILLED), kinds)
    some, kinds = jnp.broadcast_arrays(some, kinds)
    return Tiles(
        _listed(some, kinds), _listed(some.swapaxes(3, 4), kinds.swapaxes(3, 4)), words, first, stop, segments, fill
    )


def may_be_blind(mask: Mask, hiding: Hiding, queries: int, keys: int) -> bool:
    """Whether a query within its length might see no key. Segments hide no query's own position."""
    before, after = (math.inf if side is None else side for side in (hiding.before, hiding.after))
    is_in_window = min(before, after) >= 0 and queries - 1 - before < keys
    return mask.array is not None or mask.key_lengths is not None or not is_in_window


def depends_on_bias(mask: Mask, hiding: Hiding) -> bool:
    """A bias can hide a row's visible keys as well as the fill hides the others, and then those count again."""
    masked = bool(jax.tree.leaves(mask)) or hiding.before is not None or hiding.after is not None
    return masked and -math.inf < hiding.fill and not hiding.zero_if_blind


@functools.partial(jax.jit, static_argnames="keys")
def packed(array: jax.Array, keys: int) -> jax.Array:
    """Bit `query % 32` of `words[query // 32, key]`. An array with one row for all queries gives one tile of words."""
    *leading, queries, _ = array.shape
    if queries == 1:
        return padded(jnp.broadcast_to(-array.astype(np.int32), (*leading, TILE // WORD, keys)))
    padding = [(0, 0)] * 3 + [(0, -queries % TILE), (0, -keys % TILE)]
    array = jnp.pad(jnp.broadcast_to(array, (*leading, queries, keys)), padding)
    # XLA would transpose a copy of the array for one sum over 32 rows. It fuses two short sums into a plain loop.
    array = array.reshape(*leading, -1, WORD // 8, 8, array.shape[-1]).astype(np.uint8)
    octets = jnp.sum(array << lax.broadcasted_iota(np.uint8, (1,) * 5 + (8, 1), 5), axis=5, dtype=np.uint8)
    shifts = 8 * lax.broadcasted_iota(np.int32, (1,) * 4 + (WORD // 8, 1), 4)
    return jnp.sum(octets.astype(np.int32) << shifts, axis=4, dtype=np.int32)


def unpacked(words: jax.Array, queries: int, keys: int) -> jax.Array:
    bits = words[..., None, :keys] >> lax.broadcasted_iota(np.int32, (1, 1, 1, 1, WORD, 1), 4) & 1
    rows = (bits != 0).reshape(*words.shape[:3], -1, bits.shape[-1])
    return rows[..., : queries if rows.shape[3] >= queries else 1, :]


def _fill(
    mask: Mask, words: jax.Array | None, bias: jax.Array | None, hiding: Hiding, queries: int, keys: int, biased: bool
) -> jax.Array | None:
    """Minus infinity for the queries in whose softmax no hidden score has any weight."""
    visible = hiding.visible(mask, queries, keys)
    if visible is None or hiding.zero_if_blind:
        return None
    if hiding.fill > HIDES and not hiding.added:
        return padded(jnp.full((1, 1, 1, queries), hiding.fill, np.float32), constant=-np.inf)
    others = mask.query_lengths, mask.key_lengths, mask.segments, hiding.before, hiding.after
    if bias is not None:
        sees = (visible & (bias.astype(np.float32) > hiding.fill / 2)).any(-1)
    elif words is not None and all(each is None for each in others):
        sees = unpacked(lax.reduce_or(words, (4,))[..., None], queries, 1)[..., 0]
    elif not may_be_blind(mask, hiding, queries, keys):
        return None
    else:
        sees = visible.any(-1)
    if mask.query_lengths is not None:  # The other queries give zeros.
        sees |= lax.broadcasted_iota(np.int32, (1, 1, 1, queries), 3) >= mask.query_lengths[:, None, None, None]
    # Without a bias, all of such a row's scores are equal, and any value will do. The kernel is most exact at zero.
    value = np.nan if hiding.fill == -math.inf else hiding.fill if biased else 0.0
    fill = jnp.where(sees, np.float32(-np.inf), np.float32(value))
    return padded(jnp.broadcast_to(fill, (*fill.shape[:3], queries)), constant=-np.inf)


def _listed(some: jax.Array, kinds: jax.Array) -> jax.Array:
    """A row with no tile to visit gets its first, so that the kernels always take a step."""
    count = some.shape[-1]
    entries = lax.broadcasted_iota(np.int32, (1, 1, 1, 1, count), 4) * KINDS + kinds
    visited_first = lax.sort(jnp.where(some, entries, entries + KINDS * count), dimension=4, is_stable=False)
    lengths = jnp.maximum(jnp.sum(some, axis=-1, keepdims=True, dtype=np.int32), 1)
    return jnp.concatenate([lengths, lax.rem(visited_first, np.int32(KINDS * count))], axis=-1)


def _numbered(segments: jax.Array) -> jax.Array:
    """As int32. Wider ones become their ranks."""
    if segments.itemsize > 4:
        segments = jax.vmap(jnp.searchsorted)(jnp.sort(segments), segments)
    return segments.astype(np.int32)


def _extremes(vector: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The least and the greatest number of each tile, as columns."""
    in_tiles = vector.reshape(*vector.shape[:3], -1, TILE)
    return in_tiles.min(-1, keepdims=True), in_tiles.max(-1, keepdims=True)


def padded_length(length: int) -> int:
    return length + -length % TILE


def padded(x: jax.Array, mode: str = "constant", constant: float = 0) -> jax.Array:
    """To whole tiles along its last axis."""
    widths = [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % TILE)]
    return jnp.pad(x, widths, mode) if mode == "edge" else jnp.pad(x, widths, constant_values=constant)
