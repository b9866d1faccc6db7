"""Adapted matmuls in plain jnp."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import dot, precision


class Adapter(NamedTuple):
    """Adds `where(keep, x, 0) @ a @ b` to a matmul of x. Both matrices are cast to x's dtype."""

    a: Any  # (width, rank), with any scale in it.
    b: Any  # (rank, columns)
    keep: Any = None  # Dropout's mask, shaped like x.

    def input(self, x: jax.Array) -> jax.Array:
        return x if self.keep is None else jnp.where(self.keep, x, 0)

    def reference(self, x: jax.Array) -> jax.Array:
        """What it adds, in float32."""
        reduced = dot.project(self.input(x), self.a.astype(x.dtype), transposed=False)
        return dot.project(reduced, self.b.astype(x.dtype), transposed=False, dtype=jnp.float32)

    def axes(self, width: str, columns: str) -> "Adapter":
        """For a `Signature`."""
        return Adapter(f"{width} Rank", f"Rank {columns}", None if self.keep is None else f"*rows {width}")


class Operands(NamedTuple):
    x: Any
    matrices: Any  # Several may read the same x.
    adapters: Any  # One for each matrix.
    biases: Any  # One for each matrix, or None.


@dataclasses.dataclass(frozen=True)
class Options:
    """A transposed matrix is (columns, width). A `scanned` one is a scan's slice of a stack.

    A `wide` result is float32: the matmul's own result, rounded as ever, plus the adapter's. A matmul with a bias is
    rounded before its adapter is added too, as it would be without one. Any other sum is rounded once.
    """

    transposed: bool = False
    wide: bool = False
    scanned: bool = False

    def reference(self, x: jax.Array, matrix: jax.Array, adapter: Adapter | None, bias: jax.Array | None) -> jax.Array:
        return self.sum(x, matrix, bias, adapter and adapter.reference(x))

    def sum(self, x: jax.Array, matrix: jax.Array, bias: jax.Array | None, added: jax.Array | None) -> jax.Array:
        """`x @ matrix + bias + added`, where that last term is float32."""
        if added is not None and bias is None and not self.wide:
            return (dot.project(x, matrix, transposed=self.transposed, dtype=jnp.float32) + added).astype(x.dtype)
        y = dot.add_bias(dot.project(x, matrix, transposed=self.transposed), bias)
        if added is None:
            return y
        return precision.rounded(y, x.dtype) + added if self.wide else y + added.astype(x.dtype)
