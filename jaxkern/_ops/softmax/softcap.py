"""`cap * tanh(x / cap)` inside a kernel, in few enough instructions to hide behind the memory traffic.

The GPU's own tanh has only 11 good bits, so this is `cap - 2 * cap / (1 + exp(2 * x / cap))`. That is off by up to
3e-7 times the cap, however small x is.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._ops.softmax.reference import Loss

_LOG2_E = math.log2(math.e)
_SMALL_CAP = 64  # Up to here, that error is under 2e-5, far below what rounding a logit to 16 bits has cost.
_MAX_EXPONENT = 120.0  # tanh is long since 1 there, and the reciprocal of 2 ** 120 is still a normal number.
_RECIPROCAL_BITS = 0x7EF311C7  # Less a float's bits, these are its reciprocal's to within 5%.


def preprocessed(x: jax.Array, loss: Loss, stored_as: np.dtype) -> tuple[jax.Array, Any]:
    """`Loss.preprocessed`, or x and None if that does nothing. x is float32, and was loaded from dtype `stored_as`."""
    if not loss.preprocesses:
        return x, None
    x = x if loss.scale == 1 else x * loss.scale
    x, slope = (x, 1.0) if loss.softcap is None else _with_slope(x, loss.softcap, stored_as)
    return loss.clipped(x, slope if loss.scale == 1 else slope * loss.scale)


def _with_slope(x: jax.Array, cap: float, stored_as: np.dtype) -> tuple[jax.Array, jax.Array]:
    e = jnp.exp2(jnp.minimum(x * (2 * _LOG2_E / cap), _MAX_EXPONENT))
    reciprocal = _reciprocal(1 + e)
    capped = cap - (2 * cap) * reciprocal
    if cap > _SMALL_CAP or stored_as.itemsize > 2:  # Near zero, four terms of the Taylor series are exact.
        square = jnp.square(x * (1 / cap))
        series = x * (1 + square * (-1 / 3 + square * (2 / 15 - square * (17 / 315))))
        capped = jnp.where(square < 1 / 25, series, capped)
    return capped, (e * reciprocal) * (4 * reciprocal)


def exponential(
    x: jax.Array, loss: Loss, shift: jax.Array, reciprocal: Callable[[jax.Array], jax.Array]
) -> tuple[jax.Array, Any]:
    """`exp(preprocessed x - shift)` and the preprocessing's derivative, for the epilogue of a bfloat16 matmul.

    That has no memory traffic to hide behind, so every constant is folded into one multiply-add.
    """
    cap, scale = loss.softcap, loss.scale
    if cap is None or cap > _SMALL_CAP:
        x, slope = preprocessed(x, loss, x.dtype)
        return jnp.exp(x - shift), slope
    r = reciprocal(1 + jnp.exp2(x * (2 * _LOG2_E * scale / cap)))
    return jnp.exp2((cap - shift) * _LOG2_E - r * (2 * cap * _LOG2_E)), (4 * scale) * (r - r * r)


def _reciprocal(x: jax.Array) -> jax.Array:
    """By Newton's method. The special function units have an eighth of the FMA rate, and two exps keep them busy."""
    y = lax.bitcast_convert_type(_RECIPROCAL_BITS - lax.bitcast_convert_type(x, jnp.int32), jnp.float32)
    error = 1 - x * y
    y += y * (error + error * error)
    return y + y * (1 - x * y)
