"""The norms' arithmetic on a tile of rows, in float32.

The backward pass recomputes each row's statistics: that is cheaper than storing and loading them.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.norm.reference import Options
from jaxkern._runtime.axes import Maybe
from jaxkern._runtime.rows import Rows


def forward(options: Options, rows: Rows, x: jax.Array, scale: Maybe, bias: Maybe) -> jax.Array:
    y, *_ = _normalise(options, rows, x)
    y = _scaled(options, y, scale)
    return y if bias is None else y + bias


def backward(
    options: Options, rows: Rows, x: jax.Array, dy: jax.Array, scale: Maybe
) -> tuple[jax.Array, list[jax.Array]]:
    """Returns x's cotangent and, if there is a scale, the tile whose column sums are the scale's."""
    wide = rows.tile.wide
    g = _scaled(options, dy, scale)
    unit, rstd, along_unit, *mean = _normalise(options, rows, x, g)
    if options.centre:
        g -= wide(*mean)
    return (g - unit * wide(along_unit)) * wide(rstd), [] if scale is None else [dy * unit]


def _scaled(options: Options, x: jax.Array, scale: Maybe) -> jax.Array:
    if scale is None:
        return x
    return x * (scale + options.scale_offset if options.scale_offset else scale)


def _normalise(options: Options, rows: Rows, x: jax.Array, g: Maybe = None) -> list[jax.Array]:
    """Returns the normalised tile and 1 / std; given `g`, also mean(g * tile) and, if centred, mean(g)."""
    wide = rows.tile.wide
    if not options.centre:
        square, *product = rows.means(x * x, *([] if g is None else [g * x]))
        rstd = lax.rsqrt(square + options.epsilon)
        return [x * wide(rstd), rstd, *(each * rstd for each in product)]

    # The first mean is rounded, which matters if it dwarfs the spread. `drift` is what it missed.
    x -= wide(*rows.means(x))
    drift, square, *of_g = rows.means(x, x * x, *([] if g is None else [g * x, g]))
    rstd = lax.rsqrt(jnp.maximum(square - drift * drift, 0.0) + options.epsilon)
    unit = (x - wide(drift)) * wide(rstd)
    if g is None:
        return [unit, rstd]
    along_x, mean = of_g
    return [unit, rstd, (along_x - drift * mean) * rstd, mean]
