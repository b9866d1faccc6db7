"""`ragged_dot` in plain jnp, and the argument checks that every backend shares."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core import checks, dot, partition, precision
from jaxkern._core.dot import Term

NAME = "ragged_dot"
MAX_ROWS = 2**29  # Rows are counted in 32 bits, with room for the empty slots of blocks.


class Groups(NamedTuple):
    """Group i has the rows from `starts[i]` to `ends[i]`.

    `rows` counts from 0. On a mesh it is split as the rows are, and so tells a device which of them it has.
    It is None for groups of one size that take all rows, on one device.
    """

    starts: Any
    ends: Any
    rows: Any

    @classmethod
    def of(cls, sizes: jax.Array, rows: int) -> "Groups":
        """A negative size counts as 0, and the groups stop at the last row."""
        sizes = partition.with_whole_rows(sizes)
        limit = min(rows, jnp.iinfo(sizes.dtype).max) if isinstance(rows, int) else rows
        ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes, 0, limit).astype(jnp.uint32), dtype=jnp.uint32), rows)
        if not isinstance(most := rows * sizes.shape[0], int) or most >= 2**32:  # The sum may have wrapped around.
            ends = lax.cummax(ends)
        ends = ends.astype(jnp.int32)
        return cls(jnp.pad(ends, (1, 0))[:-1], ends, jnp.arange(rows, dtype=jnp.int32))

    @classmethod
    def even(cls, count: int, size: int) -> "Groups":
        starts = jnp.arange(count, dtype=jnp.int32) * size
        return cls(starts, starts + size, None)

    @property
    def are_even(self) -> bool:
        return self.rows is None

    def local_offsets(self) -> jax.Array:
        """Where each of a device's groups starts among its own rows, and where the last one ends."""
        offsets = jnp.concatenate([self.starts[:1], self.ends])
        return offsets if self.are_even else jnp.clip(offsets - self.rows[0], 0, len(self.rows))

    def apart(self, x: jax.Array) -> jax.Array:
        """Each group's rows, along a new first axis. Unless the groups are even, all other rows are there as zeros."""
        return x.reshape(len(self.ends), -1, x.shape[1]) if self.are_even else self._masked(x[None])

    def joined(self, parts: jax.Array) -> jax.Array:
        """Undoes `apart`, whatever has become of those zeros."""
        return lax.collapse(parts, 0, 2) if self.are_even else jnp.sum(self._masked(parts), 0, parts.dtype)

    def _masked(self, x: jax.Array) -> jax.Array:
        rows, starts, ends = self.rows[None, :, None], self.starts[:, None, None], self.ends[:, None, None]
        return jnp.where((starts <= rows) & (rows < ends), x, 0)


class Operands(NamedTuple):
    x: Any
    matrix: Any  # Of x's dtype, unless `accelerate` wants its gradient in float32.
    groups: Groups


@dataclasses.dataclass(frozen=True)
class Options:
    """A transposed matrix is (groups, out, in). `dtype` is the result's, if that is not x's."""

    transposed: bool = False
    dtype: Any = None
    precision: Any = None

    def batched(self, x: jax.Array, matrix: jax.Array, dtype: Any = None) -> jax.Array:
        """Each of the blocks of rows along x's first axis by its own matrix."""
        summed = 2 if self.transposed else 1
        return dot.contract(x, matrix, [2], [summed], dtype or self.dtype, self.precision, batch_axes=1)

    def batched_cotangent(self, x: jax.Array, dy: jax.Array, dtype: Any = None) -> jax.Array:
        """The cotangent of `batched`'s matrix."""
        operands = (dy, x) if self.transposed else (x, dy)
        return dot.contract(*operands, [1], [1], dtype or self.dtype, self.precision, batch_axes=1)

    def reference(self, operands: Operands) -> jax.Array:
        """Both the rows and their results are masked, so that a NaN stays in its own group."""
        x, matrix, groups = operands
        parts = self.batched(groups.apart(x), matrix, precision.promote(x.dtype, self.dtype or x.dtype))
        return groups.joined(parts).astype(self.dtype or x.dtype)

    def sums(self, terms: Sequence[Term], groups: Groups) -> list[jax.Array]:
        """As `dot.sums`."""
        wide = dataclasses.replace(self, dtype=jnp.float32)
        results = ([wide.reference(Operands(x, each, groups)) for each in matrices] for x, matrices in terms)
        return [functools.reduce(lax.add, each) for each in zip(*results, strict=True)]

    def matrix_cotangent(self, x: jax.Array, dy: jax.Array, groups: Groups) -> jax.Array:
        return self.batched_cotangent(groups.apart(x), groups.apart(dy))


def checked(lhs: Any, rhs: Any, group_sizes: Any, preferred_element_type: Any) -> tuple[Options, Operands]:
    x, matrix = checks.floats("lhs", lhs), checks.floats("rhs", rhs)
    groups = checked_groups("lhs", x, group_sizes)
    if matrix.shape[:2] != (*groups.ends.shape, x.shape[1]) or matrix.ndim != 3:
        raise ValueError(
            f"rhs must have shape ({groups.ends.shape[0]}, {x.shape[1]}, out) for group_sizes of shape "
            f"{groups.ends.shape} and lhs of shape {x.shape}; got shape {matrix.shape}"
        )
    dtype, asked = precision.of_product(x.dtype, matrix.dtype), preferred_element_type
    result = None if asked is None else checks.float_dtype("preferred_element_type", asked)
    # A kernel is traced when the program is lowered, where the caller's `default_matmul_precision` no longer holds.
    options = Options(dtype=result, precision=jax.default_matmul_precision.value)
    return options, Operands(x.astype(dtype), matrix.astype(dtype), groups)


def checked_groups(name: str, x: jax.Array, group_sizes: Any) -> Groups:
    """`name` is x's, for errors."""
    sizes = checks.indices("group_sizes", group_sizes, saturate=True)
    if x.ndim != 2:
        raise ValueError(f"{name} must have shape (rows, width), with the rows sorted by group; got shape {x.shape}")
    if isinstance(x.shape[0], int) and x.shape[0] > MAX_ROWS:
        raise ValueError(f"{name} must have at most {MAX_ROWS} rows; got shape {x.shape}")
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes must have an integer dtype; got {sizes.dtype}")
    if sizes.ndim != 1:
        raise ValueError(f"group_sizes must have shape (groups,); got shape {sizes.shape}")
    return Groups.of(sizes, x.shape[0])


def ragged_dot(
    lhs: ArrayLike, rhs: ArrayLike, group_sizes: ArrayLike, *, preferred_element_type: DTypeLike | None = None
) -> jax.Array:
    """`jaxkern.ragged_dot` in plain jnp. Its time and memory grow with groups times rows."""
    options, operands = checked(lhs, rhs, group_sizes, preferred_element_type)
    return options.reference(operands)
