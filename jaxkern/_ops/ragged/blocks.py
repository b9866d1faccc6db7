"""The ragged matmuls as batched ones for cuBLAS, on blocks of rows that each belong to one group.

Each group's first block meets its matrix where that lies. A group's further blocks take copies of it. Shapes are
static, so there are a few layouts, and the program picks the cheapest that the groups fit in.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.dot import Term
from jaxkern._ops.ragged import plans
from jaxkern._ops.ragged.reference import Options


class Blocks(NamedTuple):
    """Block i has `length` slots, for the rows from `starts[i]` on that come before `ends[i]`."""

    starts: jax.Array
    ends: jax.Array
    length: int

    def of(self, x: jax.Array) -> jax.Array:
        """x's rows in their slots, with zeros in the empty ones."""
        rows = self.starts[:, None] + jnp.arange(self.length, dtype=jnp.int32)
        return _take(x, jnp.where(rows < self.ends[:, None], rows, len(x)))


@dataclasses.dataclass(frozen=True)
class Layout:
    """Group i has the rows from `offsets[i]` to `offsets[i + 1]`."""

    offsets: jax.Array
    length: int
    spare: int  # How many further blocks there are.

    @property
    def first(self) -> Blocks:
        return Blocks(self.offsets[:-1], self.offsets[1:], self.length)

    @functools.cached_property
    def needed(self) -> jax.Array:
        """How many further blocks the groups before each one need, and then all of them."""
        counts = jnp.maximum(jnp.diff(self.offsets) - 1, 0) // self.length
        return jnp.pad(jnp.cumsum(counts, dtype=jnp.int32), (1, 0))

    @functools.cached_property
    def owners(self) -> jax.Array:
        """The group of each further block. One that is not needed gets the last group, and lies past its end."""
        return _segment(self.needed, self.spare)

    @property
    def further(self) -> Blocks:
        place = 1 + jnp.arange(self.spare, dtype=jnp.int32) - self.needed[self.owners]
        return Blocks(self.offsets[self.owners] + place * self.length, self.offsets[self.owners + 1], self.length)

    def matmul(self, options: Options, terms: Sequence[Term]) -> jax.Array:
        def multiplied(blocks: Blocks, matrix_of: Callable[[jax.Array], jax.Array]) -> jax.Array:
            results = (options.batched(blocks.of(x), matrix_of(matrix)) for x, (matrix,) in terms)
            return lax.collapse(functools.reduce(lax.add, results), 0, 2)

        rows = jnp.arange(len(terms[0].x), dtype=jnp.int32)
        group = _segment(self.offsets, len(rows))
        place, has_group = rows - self.offsets[group], (self.offsets[0] <= rows) & (rows < self.offsets[-1])
        y, is_first = multiplied(self.first, lambda matrix: matrix), place < self.length
        y = _take(y, jnp.where(has_group & is_first, group * self.length + place, len(y)))
        if not self.spare:
            return y
        further = multiplied(self.further, lambda matrix: matrix[self.owners])
        slots = (self.needed[group] - 1) * self.length + place
        return y + _take(further, jnp.where(has_group & ~is_first, slots, len(further)))

    def matrix_cotangent(self, options: Options, x: jax.Array, dy: jax.Array) -> jax.Array:
        total = options.batched_cotangent(self.first.of(x), self.first.of(dy))
        if not self.spare:
            return total
        further = options.batched_cotangent(self.further.of(x), self.further.of(dy))
        # Each group's sum is added once, for atomics would add the parts in an order that does not repeat.
        index = jnp.arange(self.spare, dtype=jnp.int32)
        groups = jnp.where(index == self.needed[self.owners], self.owners, len(total) + index)
        return total.at[groups].add(_sums(further, self.owners), mode="drop", unique_indices=True)


def switch(offsets: jax.Array, rows: int, work: Callable[[Layout], jax.Array]) -> jax.Array:
    """Does the work in the first layout that has enough blocks. The last one always has."""
    shapes = plans.layouts(rows, len(offsets) - 1)
    too_small = [Layout(offsets, length, spare).needed[-1] > spare for length, spare in shapes[:-1]]
    index = functools.reduce(lambda index, skips: jnp.where(skips, index + 1, 0), reversed(too_small), jnp.int32(0))
    return lax.switch(index, [lambda shape=shape: work(Layout(offsets, *shape)) for shape in shapes])


def _sums(parts: jax.Array, owners: jax.Array) -> jax.Array:
    """For each part, the sum of all that have its owner. A NaN spoils no other owner's."""
    is_same, finite = owners[:, None] == owners, jnp.isfinite(parts)
    sums = jnp.tensordot(is_same.astype(parts.dtype), jnp.where(finite, parts, 0), 1, precision=lax.Precision.HIGHEST)
    is_spoilt = jnp.any(is_same & ~jnp.all(finite, axis=(1, 2)), axis=1)
    return jnp.where(is_spoilt[:, None, None], jnp.nan, sums)


def _segment(offsets: jax.Array, count: int) -> jax.Array:
    """For each index below `count`, the last segment that starts at it or before it, or else the first."""
    starts = jnp.zeros(count, jnp.int32).at[offsets[1:-1]].add(1, mode="drop", indices_are_sorted=True)
    return jnp.cumsum(starts, dtype=jnp.int32)


def _take(x: jax.Array, rows: jax.Array) -> jax.Array:
    """Zeros for a row past the end."""
    return x.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)
