"""Each activation with its derivative, as an epilogue works them out.

The GPU's own tanh has only 11 good bits, and a division is a subroutine. So a sigmoid takes an exponential and a root.
"""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

TANH_LINEAR, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715  # GELU takes tanh(linear * (x + cubic * x ** 3)).
_GELU_LINEAR = 2 * TANH_LINEAR  # That makes it x * sigmoid(linear * x + cubic * x ** 3), with these two.
_GELU_CUBIC = TANH_CUBIC * _GELU_LINEAR
_TO_BASE_2 = -math.log2(math.e)

type WithSlope = tuple[jax.Array, jax.Array]


def _sigmoid(exponent: jax.Array) -> jax.Array:
    """`sigmoid(x)`, given `x * _TO_BASE_2`."""
    return jnp.square(lax.rsqrt(1 + jnp.exp2(exponent)))


def _silu(x: jax.Array) -> WithSlope:
    sigmoid = _sigmoid(x * _TO_BASE_2)
    y = x * sigmoid
    return y, sigmoid + y * (1 - sigmoid)


def _gelu(x: jax.Array) -> WithSlope:
    square = x * x
    sigmoid = _sigmoid(x * (_GELU_LINEAR * _TO_BASE_2 + square * (_GELU_CUBIC * _TO_BASE_2)))
    y = x * sigmoid
    return y, sigmoid + (y - y * sigmoid) * (_GELU_LINEAR + square * (3 * _GELU_CUBIC))


def _gelu_exact(x: jax.Array) -> WithSlope:
    below = 0.5 + 0.5 * lax.erf(x * math.sqrt(0.5))
    return x * below, below + x * jnp.exp2(x * x * (_TO_BASE_2 / 2)) * (1 / math.sqrt(2 * math.pi))


def _relu(x: jax.Array) -> WithSlope:
    return jnp.maximum(x, 0.0), jnp.where(x > 0, jnp.float32(1), jnp.float32(0))


def _relu2(x: jax.Array) -> WithSlope:
    y = jnp.maximum(x, 0.0)
    return y * y, 2 * y


WITH_SLOPE: dict[str, Callable[[jax.Array], WithSlope]] = {
    "silu": _silu,
    "gelu": _gelu,
    "gelu_exact": _gelu_exact,
    "relu": _relu,
    "relu2": _relu2,
}


def hidden_and_slopes(activation: str, first: jax.Array, *factor: jax.Array) -> tuple[jax.Array, ...]:
    """The hidden layer, and then its derivative by each input. A second input is a gated MLP's other factor."""
    y, slope = WITH_SLOPE[activation](first)
    return (y * factor[0], slope * factor[0], y) if factor else (y, slope)
