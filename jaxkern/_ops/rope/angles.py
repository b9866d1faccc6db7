"""Rotation angles that stay exact at long context, in 32-bit arithmetic.

In float32, `position * frequency` is off by 0.025 radians at a million tokens. Here a frequency is
held in units of 2**-32 turns, as an integer plus a fraction. The integer product wraps around, which
drops whole turns exactly, and what the fraction adds is too small for its rounding to matter.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

_UNIT = 2 * math.pi / 2**32


class Angles(NamedTuple):
    """Where a rotation's cosines and sines come from: frequencies or tables."""

    # int32, of shape (seq,) or one for every token. M-RoPE adds a last axis. None if the tables have a row a token.
    position: Any
    remainder: Any = None  # What the caller's positions hold beyond `position`, such as a fraction.
    units: Any = None  # int32 (pairs,): each frequency in whole units of 2**-32 turns.
    radians: Any = None  # (2, pairs): the part of each frequency that `units` leaves out, and the whole frequency.
    cos: Any = None  # The caller's tables, each (table_len, pairs), or with the axes of `position` for the first.
    sin: Any = None
    # For any 2 x 2 matrix in the place of a rotation: tables like those, for the second result of each pair.
    second_cos: Any = None
    second_sin: Any = None

    @property
    def tables(self) -> tuple[Any, ...]:
        return tuple(each for each in (self.cos, self.sin, self.second_cos, self.second_sin) if each is not None)

    @property
    def pairs(self) -> int:
        return (self.units if self.cos is None else self.cos).shape[-1]

    def signature(self, x: jax.Array, *, sections: bool) -> "Angles":
        token_axes = self.cos.ndim - 1 if self.position is None else self.position.ndim - sections
        tokens = "*batch seq" if token_axes == x.ndim - 2 else "seq"
        position, table = tokens + " Sections" * sections, f"{tokens if self.position is None else 'Table'} Pairs"
        return Angles(position, position, "Pairs", "Two Pairs", *[table] * 4)


def split_positions(positions: jax.Array) -> tuple[jax.Array, jax.Array | None]:
    """Positions as the nearest int32 and a remainder, which is None if their dtype cannot have one."""
    if positions.dtype != jnp.uint32 and jnp.issubdtype(positions.dtype, jnp.integer) and positions.dtype.itemsize <= 4:
        return positions.astype(jnp.int32), None
    if jnp.issubdtype(positions.dtype, jnp.floating):
        positions = positions.astype(jnp.float32) if positions.dtype.itemsize < 4 else positions
        whole = lax.stop_gradient(jnp.clip(jnp.round(positions), -(2**30), 2**30))
    else:
        whole = jnp.clip(positions, 0 if positions.dtype.kind == "u" else -(2**31), 2**31 - 1)
    return whole.astype(jnp.int32), (positions - whole).astype(float if positions.dtype == jnp.float64 else jnp.float32)


def split_frequencies(frequencies: Any, dtype: DTypeLike) -> tuple[Any, Any]:
    """float64 frequencies in radians, as `Angles.units` and `Angles.radians` in `dtype`."""
    xp = np if isinstance(frequencies, np.ndarray) else jnp
    exact = frequencies / _UNIT
    units = xp.round(exact)
    wrapped = ((units + 2.0**31) % 2.0**32 - 2.0**31).astype(np.int32)
    return wrapped, xp.stack([(exact - units) * _UNIT, frequencies]).astype(dtype)


def angle(position: jax.Array, units: jax.Array, fraction: jax.Array) -> jax.Array:
    """The angle at an integer position, within a little of [-pi, pi]. The arguments broadcast together."""
    return (position * units).astype(fraction.dtype) * _UNIT + position.astype(fraction.dtype) * fraction
