"""The ragged matmuls as batched ones for cuBLAS, on blocks of rows that each belong to one group.

Each group's first block meets its matrix where that lies. A group's further blocks take copies of it. Shapes are
static, so there are a few layouts, and the program picks the cheapest that the groups fit in.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import precision
from jaxkern._core.dot import Term
from jaxkern._ops.ragged import plans
from jaxkern._ops.ragged.reference import Options

_UNIQUE: dict[str, Any] = {"mode": "drop", "unique_indices": True, "wrap_negative_indices": False}


class Blocks(NamedTuple):
    """Block i has `length` slots, for the rows from `starts[i]` on that come before `ends[i]`."""

    starts: jax.Array
    ends: jax.Array
    length: int

    def rows(self, count: int) -> jax.Array:
        """The one in each slot. The empty slots get numbers of their own from `count` on."""
        slots = jnp.arange(len(self.starts) * self.length, dtype=jnp.int32).reshape(-1, self.length)
        rows = self.starts[:, None] + slots[0]
        return jnp.where(rows < self.ends[:, None], rows, count + slots)

    def of(self, x: jax.Array) -> jax.Array:
        """x's rows in their slots, with zeros in the empty ones."""
        return _take(x, self.rows(len(x)))


@dataclasses.dataclass(frozen=True)
class Placement:
    """Group i has the rows from `offsets[i]` to `offsets[i + 1]`."""

    offsets: jax.Array
    layout: plans.Layout

    @property
    def first(self) -> Blocks:
        return Blocks(self.offsets[:-1], self.offsets[1:], self.layout.length)

    @property
    def counts(self) -> jax.Array:
        """How many further blocks each group needs."""
        return jnp.maximum(jnp.diff(self.offsets) - 1, 0) // self.layout.length

    @property
    def fits(self) -> jax.Array:
        """For a layout without sums."""
        return jnp.sum(jnp.where(self.counts > 1, self.layout.spare + 1, self.counts)) <= self.layout.spare

    @functools.cached_property
    def further(self) -> tuple[jax.Array, Blocks]:
        """Each one's group, and the blocks. Those that are not needed lie past the end of the last group."""
        firsts, index = jnp.cumsum(self.counts) - self.counts, jnp.arange(self.layout.spare, dtype=jnp.int32)
        owners = _last_start(firsts, index)
        starts = self.offsets[owners] + (1 + index - firsts[owners]) * self.layout.length
        return owners, Blocks(starts, self.offsets[owners + 1], self.layout.length)

    def matmul(self, options: Options, terms: Sequence[Term]) -> jax.Array:
        def multiplied(blocks: Blocks, matrix_of: Callable[[jax.Array], jax.Array]) -> jax.Array:
            own = blocks.starts[:, None] + jnp.arange(blocks.length, dtype=jnp.int32)  # An empty slot may hold any row.
            results = (options.batched(jnp.take(x, own, 0, mode="clip"), matrix_of(matrix)) for x, (matrix,) in terms)
            return lax.collapse(functools.reduce(lax.add, results), 0, 2)

        rows, y = len(terms[0].x), multiplied(self.first, lambda matrix: matrix)
        slots = jnp.full(rows, len(y), jnp.int32).at[self.first.rows(rows).ravel()]
        y = _take(y, slots.set(jnp.arange(len(y), dtype=jnp.int32), **_UNIQUE))
        if not self.layout.spare:
            return y
        owners, blocks = self.further
        return y.at[blocks.rows(rows).ravel()].set(multiplied(blocks, lambda matrix: matrix[owners]), **_UNIQUE)

    def matrix_cotangent(self, options: Options, x: jax.Array, dy: jax.Array) -> jax.Array:
        if not self.layout.spare:
            return options.batched_cotangent(self.first.of(x), self.first.of(dy))
        (owners, blocks), dtype = self.further, options.dtype or x.dtype
        wide = precision.working(dtype)  # A group's blocks are added up before they are rounded.
        total, parts = (options.batched_cotangent(each.of(x), each.of(dy), wide) for each in (self.first, blocks))
        # Each group's sum is added once, for atomics would add its parts in an order that does not repeat.
        is_second = (blocks.starts == self.offsets[owners] + blocks.length) & (blocks.starts < blocks.ends)
        groups = jnp.where(is_second, owners, len(total) + jnp.arange(len(owners), dtype=jnp.int32))
        return total.at[groups].add(_sums(parts, owners) if self.layout.has_sums else parts, **_UNIQUE).astype(dtype)


def switch(offsets: jax.Array, rows: int, work: Callable[[Placement], jax.Array]) -> jax.Array:
    """Does the work in the first layout that has enough blocks."""
    layouts = plans.layouts(rows, len(offsets) - 1)
    index = jnp.argmax(jnp.stack([*(Placement(offsets, each).fits for each in layouts[:-1]), True]))
    return lax.switch(index, [lambda layout=layout: work(Placement(offsets, layout)) for layout in layouts])


def _sums(parts: jax.Array, owners: jax.Array) -> jax.Array:
    """For each part, the sum of all that have its owner. A NaN spoils no other owner's."""
    is_same, finite = owners[:, None] == owners, jnp.isfinite(parts)
    sums = jnp.tensordot(is_same.astype(parts.dtype), jnp.where(finite, parts, 0), 1, precision=lax.Precision.HIGHEST)
    is_spoilt = jnp.any(is_same & ~jnp.all(finite, axis=(1, 2)), axis=1)
    return jnp.where(is_spoilt[:, None, None], jnp.nan, sums)


def _last_start(starts: jax.Array, index: jax.Array) -> jax.Array:
    """For each index, the last of the rising `starts` that it has reached."""
    return jnp.sum(starts[1:] <= index[:, None], axis=1, dtype=jnp.int32)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Zeros for a row past the end."""
    return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
