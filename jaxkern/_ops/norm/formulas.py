"""The norms' arithmetic on a tile of rows, in float32.

The backward pass recomputes each row's statistics, which is cheaper than storing and loading them.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._engines.rows.formula import Rows, ordered_sum, without_fma
from jaxkern._ops.norm.reference import Options


class Moments(NamedTuple):
    """A row's means of x, x * x, g * x and g, where g is the normalised row's cotangent. One not needed is None.

    For LayerNorm, x here is the row minus `origin`, a number near its mean. `E[x²] - E[x]²` would cancel otherwise.
    """

    origin: Any = None
    x: Any = None
    xx: Any = None
    gx: Any = None
    g: Any = None


def total(x: jax.Array, residual: jax.Array | None, gate: jax.Array | None, dtype: DTypeLike | None) -> jax.Array:
    """`gate * x + residual`, rounded as it is stored. Without a residual, x."""
    if residual is None:
        return x
    return ((x if gate is None else gate * x) + residual).astype(dtype).astype(jnp.float32)


def forward(
    options: Options, rows: Rows, x: jax.Array, scale: Any, bias: Any, merged: Moments | None = None
) -> jax.Array:
    """A block that has only a part of each row needs `merged`, the whole rows' moments from `merge`."""
    y, _ = _normalise(options, rows, *_moments(options, rows, x, g=None, merged=merged))
    y = _scaled(options, y, scale)
    return y if bias is None else y + bias


def backward(
    options: Options, rows: Rows, x: jax.Array, dy: jax.Array, scale: Any, merged: Moments | None = None
) -> tuple[jax.Array, Any]:
    """Returns x's cotangent and, if there is a scale, the tile whose column sums are the scale's."""
    broadcast = rows.tile.broadcast_columns
    g = _scaled(options, dy, scale)
    x, moments = _moments(options, rows, x, g, merged)
    normalised, rstd = _normalise(options, rows, x, moments)
    along = projection(options, moments, rstd)
    if options.centre:
        g -= broadcast(moments.g)
    return (g - normalised * broadcast(along)) * broadcast(rstd), None if scale is None else dy * normalised


def reciprocal_deviation(options: Options, moments: Moments) -> jax.Array:
    variance = jnp.maximum(moments.xx - moments.x * moments.x, 0.0) if options.centre else moments.xx
    return lax.rsqrt(variance + options.epsilon)


def projection(options: Options, moments: Moments, rstd: jax.Array) -> jax.Array:
    """The mean of g times the normalised row."""
    return (moments.gx - moments.x * moments.g if options.centre else moments.gx) * rstd


def part_sums(options: Options, rows: Rows, x: jax.Array, dy: Any, scale: Any) -> dict[str, Any]:
    """The fields of `Moments` as sums over a part of each row. LayerNorm's origin is the part's mean."""
    g, length, mean = None if dy is None else _scaled(options, dy, scale), None, None
    if options.centre:
        row_sums, length = rows.sum(x), rows.tile.row_lengths()
        mean = without_fma(row_sums * (1 / length))
    return rows.sum(terms(options, _minus(rows, x, mean), g))._asdict() | {"length": length, "origin": mean}


def merge(options: Options, width: int, length: Any = None, **fields: jax.Array) -> Moments:
    """Whole rows' moments, from the results of `part_sums` stacked by part."""
    sums, origin = Moments(**fields), None
    if options.centre:  # Each part's sums move from its own origin to a common one.
        origin = without_fma(ordered_sum(sums.origin) / len(sums.origin))
        sums = moved(sums, sums.origin - origin[None], length)
    leaves, tree = jax.tree.flatten(sums)
    return jax.tree.unflatten(tree, jnp.unstack(ordered_sum(jnp.stack(leaves, axis=1)) / width))._replace(origin=origin)


def moved(sums: Moments, shift: jax.Array, length: Any) -> Moments:
    """LayerNorm's sums over `length` columns, about an origin that is lower by `shift`. Means have a length of 1."""
    x = sums.x + without_fma(length * shift)
    xx = sums.xx + without_fma(shift * (sums.x + x))
    return Moments(x=x, xx=xx, gx=None if sums.g is None else sums.gx + without_fma(shift * sums.g), g=sums.g)


def _scaled(options: Options, x: jax.Array, scale: Any) -> jax.Array:
    if scale is None:
        return x
    return x * (scale + options.scale_offset if options.scale_offset else scale)


def _minus(rows: Rows, x: jax.Array, per_row: Any) -> jax.Array:
    return x if per_row is None else x - rows.tile.broadcast_columns(per_row)


def terms(options: Options, x: jax.Array, g: Any) -> Moments:
    """The tiles whose means are the moments."""
    products = Moments(xx=x * x, gx=None if g is None else g * x)
    return products._replace(x=x, g=g) if options.centre else products


def _moments(options: Options, rows: Rows, x: jax.Array, g: Any, merged: Moments | None) -> tuple[jax.Array, Moments]:
    """Returns x minus the origin of its moments, and the moments."""

    def about(origin: Any) -> tuple[jax.Array, Moments]:
        shifted = _minus(rows, x, origin)
        return shifted, rows.mean(terms(options, shifted, g))

    if merged is not None:
        return _minus(rows, x, merged.origin), merged
    if not options.centre:
        return about(None)
    if rows.in_one_warpgroup:
        return about(rows.mean(x))
    # Exchanges between warpgroups are slow. If a row's mean is within a standard deviation of zero, then
    # zero serves as the origin, at the cost of one bit. Only other rows need a second exchange.
    _, moments = about_zero = about(None)
    near = (2 * moments.x * moments.x <= moments.xx) & (moments.xx < jnp.inf)
    return rows.redo_where(~near, lambda: about(jnp.where(near, 0.0, moments.x)), otherwise=about_zero)


def _normalise(options: Options, rows: Rows, x: jax.Array, moments: Moments) -> tuple[jax.Array, jax.Array]:
    """Returns the normalised tile, and each row's reciprocal standard deviation."""
    rstd = reciprocal_deviation(options, moments)
    return _minus(rows, x, moments.x) * rows.tile.broadcast_columns(rstd), rstd
