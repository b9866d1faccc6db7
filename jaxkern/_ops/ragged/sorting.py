"""Sorts rows by expert, and puts them back. Each is the other's transpose, and both are gathers.

JAX would transpose a gather into a scatter, which zeroes its result and then adds to it by atomics.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import precision
from jaxkern._core.backend import Backend
from jaxkern._core.op import Composite

_MAX_UNROLLED = 16  # XLA makes one loop of so many gathers and their sum.


class Operands(NamedTuple):
    x: Any
    rows: Any  # For each place in the sorted order, the row that it holds.
    places: Any  # For each row, the places of all its copies.


@dataclasses.dataclass(frozen=True)
class Sort(Composite):
    """With `puts_back`, x is in the sorted order, and each row of the result is the sum of its copies."""

    puts_back: bool

    def reference(self, operands: Operands) -> jax.Array:
        x, rows, places = operands
        if not self.puts_back:
            return _take(x, rows)
        dtype = precision.working(x.dtype)
        if places.shape[1] > _MAX_UNROLLED:
            return jnp.sum(_take(x, places), 1, dtype).astype(x.dtype)
        return functools.reduce(jnp.add, (_take(x, each).astype(dtype) for each in places.T)).astype(x.dtype)

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[jax.Array, Any]:
        return self.reference(operands), operands._replace(x=None)

    def backward(self, backend: Backend, saved: Operands, dy: jax.Array, dtypes: Operands) -> Operands:
        return Operands(Sort(not self.puts_back).reference(saved._replace(x=dy)), None, None)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    return x.at[rows].get(mode="promise_in_bounds", wrap_negative_indices=False)
