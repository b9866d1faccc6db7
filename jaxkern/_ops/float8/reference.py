"""fp8 with one scale for each array, in plain jnp, and the elementwise formulas whose results are quantised."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._ops.mlp.formulas import hidden_and_slopes

NAME = "float8_matmul"
FORWARD, GRADIENT = jnp.dtype(jnp.float8_e4m3fn), jnp.dtype(jnp.float8_e5m2)
ALIGNMENT = 16  # cuBLASLt takes only multiples of it.

type Formula = Callable[..., Sequence[jax.Array]]  # Elementwise, from float32 arrays to float32 arrays.


class Quantized(NamedTuple):
    """The array `values * scale`. cuBLASLt sums only along last axes, so `transposed` has the rows' axes last.

    A layout that nothing reads may be None.
    """

    values: jax.Array | None
    transposed: jax.Array | None
    scale: jax.Array


# These three are `Formula`s. Unlike a function's, their reprs have no address, so their kernels can be cached.
@dataclasses.dataclass(frozen=True)
class Identity:
    def __call__(self, x: jax.Array) -> tuple[jax.Array]:
        return (x,)


@dataclasses.dataclass(frozen=True)
class Activation:
    """The hidden layer, and with `slopes` its derivative by each input."""

    name: str
    slopes: bool

    def __call__(self, *inputs: jax.Array) -> tuple[jax.Array, ...]:
        results = hidden_and_slopes(self.name, *inputs)
        return results if self.slopes else results[:1]


@dataclasses.dataclass(frozen=True)
class TimesSlopes:
    def __call__(self, dhidden: jax.Array, *slopes: jax.Array) -> tuple[jax.Array, ...]:
        return tuple(dhidden * each for each in slopes)


def scale_for(amax: jax.Array, dtype: DTypeLike) -> jax.Array:
    """A power of two, so that scaling rounds nothing. It takes `amax` to at most `largest(dtype)`."""
    bits = lax.bitcast_convert_type(jnp.maximum(amax * (1.5 / largest(dtype)), 2.0**-126), jnp.int32)
    return lax.bitcast_convert_type((bits + (1 << 22)) & (0xFF << 23), jnp.float32)  # The nearest one.


def largest(dtype: DTypeLike) -> float:
    """The top of the range that `scale_for` uses: 384 of e4m3's 448, which leaves room for roundings."""
    return 1.5 * 2.0 ** math.floor(math.log2(jnp.finfo(dtype).max))


def scaled(x: jax.Array, scale: jax.Array) -> jax.Array:
    """x over its scale, with NaN for an infinity, which a GPU's cast would turn into the largest finite number."""
    return jnp.where(jnp.abs(x) < jnp.inf, x * (1 / scale), jnp.float32(jnp.nan))


def transposed(x: jax.Array, row_axes: int) -> jax.Array:
    return x.transpose(*range(row_axes, x.ndim), *range(row_axes))
