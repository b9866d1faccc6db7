"""The norms' arithmetic on a tile of rows, in float32.

The backward pass recomputes each row's statistics: that is cheaper than storing and loading them.
They come from the row's moments, which are the means of `_terms`. LayerNorm takes them about a
point near the row's mean, since `E[x²] - E[x]²` cancels otherwise.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.norm.reference import Options
from jaxkern._runtime.axes import Maybe
from jaxkern._runtime.rows import Rows, ordered_sum


def forward(options: Options, rows: Rows, x: jax.Array, scale: Maybe, bias: Maybe) -> jax.Array:
    y, *_ = _normalise(options, rows, *_moments(options, rows, x, None))
    y = _scaled(options, y, scale)
    return y if bias is None else y + bias


def backward(
    options: Options, rows: Rows, x: jax.Array, dy: jax.Array, scale: Maybe, *merged: jax.Array
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns x's cotangent and, if there is a scale, the tile whose column sums are the scale's.

    A block that has only part of each row needs `merged`, the rows' results of `merge`.
    """
    wide = rows.tile.wide
    g = _scaled(options, dy, scale)
    if not merged:
        x, *moments = _moments(options, rows, x, g)
    elif options.centre:
        x, moments = x - wide(merged[0]), list(merged[1:])
    else:
        moments = list(merged)
    unit, rstd, along_unit, *mean = _normalise(options, rows, x, *moments)
    if options.centre:
        g -= wide(*mean)
    return (g - unit * wide(along_unit)) * wide(rstd), [] if scale is None else [dy * unit]


def part_sums(options: Options, rows: Rows, x: jax.Array, dy: jax.Array, scale: Maybe) -> list[jax.Array]:
    """The sums of `_terms` over a part of each row. LayerNorm's follow the part's length and mean, and are about it."""
    g = _scaled(options, dy, scale)
    if not options.centre:
        return rows.sums(*_terms(options, x, g))
    (total,) = rows.sums(x)
    length = rows.tile.lengths()
    mean = _settled(total * (1 / length))
    return [length, mean, *rows.sums(*_terms(options, x - rows.tile.wide(mean), g))]


def merge(options: Options, width: int, sums: list[jax.Array]) -> list[jax.Array]:
    """Whole rows' moments, from `part_sums` stacked by part. LayerNorm's follow the point that they are about."""

    def means(*sums: jax.Array) -> list[jax.Array]:
        return list(jnp.unstack(ordered_sum(jnp.stack(sums, axis=1)) / width))

    if not options.centre:
        return means(*sums)
    length, mean, first, second, along_g, g = sums
    point = _settled(ordered_sum(mean) / len(mean))
    step = mean - point[None]
    moved = first + _settled(length * step)
    return [point, *means(moved, second + _settled(step * (first + moved)), along_g + _settled(step * g), g)]


def _settled(product: jax.Array) -> jax.Array:
    """Drops a product's last bit. No compiler can then fuse it into some sums and round it for others."""
    return lax.bitcast_convert_type(lax.bitcast_convert_type(product, jnp.int32) & -2, jnp.float32)


def _scaled(options: Options, x: jax.Array, scale: Maybe) -> jax.Array:
    if scale is None:
        return x
    return x * (scale + options.scale_offset if options.scale_offset else scale)


def _terms(options: Options, x: jax.Array, g: Maybe) -> list[jax.Array]:
    if options.centre:
        return [x, x * x] + ([] if g is None else [g * x, g])
    return [x * x] + ([] if g is None else [g * x])


def _moments(options: Options, rows: Rows, x: jax.Array, g: Maybe) -> list[jax.Array]:
    """Returns x less the point that its moments are about, and the moments."""

    def about(point: Maybe) -> list[jax.Array]:
        moved = x if point is None else x - rows.tile.wide(point)
        return [moved, *rows.means(*_terms(options, moved, g))]

    if not options.centre:
        return about(None)
    if not rows.skip:
        return about(*rows.means(x))
    # A team's exchanges are slow. Zero serves as the point, at the cost of one bit, if it is within a
    # standard deviation of the mean; only other rows need a second exchange.
    _, mean, square, *_ = about_zero = about(None)
    near = (2 * mean * mean <= square) & (square < jnp.inf)
    return rows.again(~near, lambda: about(jnp.where(near, 0.0, mean)), about_zero)


def _normalise(options: Options, rows: Rows, x: jax.Array, *moments: jax.Array) -> list[jax.Array]:
    """Returns the normalised tile and 1 / std; given g's moments, also mean(g * tile) and, if centred, mean(g)."""
    wide = rows.tile.wide
    if not options.centre:
        square, *product = moments
        rstd = lax.rsqrt(square + options.epsilon)
        return [x * wide(rstd), rstd, *(each * rstd for each in product)]

    drift, square, *of_g = moments  # `drift` is how far the mean lies from the point.
    rstd = lax.rsqrt(jnp.maximum(square - drift * drift, 0.0) + options.epsilon)
    unit = (x - wide(drift)) * wide(rstd)
    if not of_g:
        return [unit, rstd]
    along_x, mean = of_g
    return [unit, rstd, (along_x - drift * mean) * rstd, mean]
