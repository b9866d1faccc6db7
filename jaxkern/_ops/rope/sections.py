"""M-RoPE: a token has several positions, such as time, height and width, and each turns a section of the pairs."""

import dataclasses
import numbers
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


@dataclasses.dataclass(frozen=True)
class Sections:
    """How many pairs follow each position, and whether the sections alternate or lie one after the other."""

    sizes: tuple[int, ...]
    interleaved: bool

    def select(self, pair: jax.Array, positions: Sequence[jax.Array]) -> jax.Array:
        """For each pair's number, the one of `positions` that it follows. They broadcast together."""
        count, chosen = len(self.sizes), positions[0]
        for i in range(1, count):
            if self.interleaved:  # The first section gets whatever the others leave.
                follows = (lax.rem(pair, jnp.int32(count)) == i) & (pair < count * self.sizes[i])
            else:
                follows = pair >= sum(self.sizes[:i])
            chosen = jnp.where(follows, positions[i], chosen)
        return chosen


def checked_sizes(name: str, sizes: Any) -> tuple[int, ...]:
    if not isinstance(sizes, list | tuple | np.ndarray) or not all(isinstance(n, numbers.Integral) for n in sizes):
        raise TypeError(f"{name} must be a sequence of integers, such as (16, 24, 24); got {sizes!r}")
    if len(sizes) < 2 or min(sizes) < 0:
        raise ValueError(f"{name} must have two or more numbers of pairs, none of them negative; got {sizes!r}")
    return tuple(map(int, sizes))


def check_total(sizes: tuple[int, ...], rotary_dim: int) -> None:
    if 2 * sum(sizes) != rotary_dim:
        raise ValueError(
            f"sections must add up to {rotary_dim // 2}, the number of pairs in a rotary_dim of {rotary_dim}; "
            f"got {sizes}, which add up to {sum(sizes)}"
        )
