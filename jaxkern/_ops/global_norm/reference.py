"""A norm that does not overflow, in plain jnp."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._core import precision


class Squares(NamedTuple):
    """A squared norm; and, in case that overflows, the squared norm of `shrink` times the same numbers."""

    plain: jax.Array
    shrunk: jax.Array

    def root(self) -> jax.Array:
        """The norm. Beyond the dtype's range it saturates, so that finite numbers never give an infinite one."""
        overflows, limits = (self.plain == jnp.inf) & (self.shrunk < jnp.inf), jnp.finfo(self.plain.dtype)
        root = precision.sqrt(jnp.where(overflows, self.shrunk, self.plain))
        return jnp.where(overflows, jnp.minimum(root * (1 / shrink(limits.dtype)), limits.max), root).astype(float)


def shrink(dtype: DTypeLike) -> float:
    """A power of two that makes the largest numbers of `dtype` small enough to square and add up."""
    return 2.0 ** -(jnp.finfo(dtype).maxexp * 5 // 8)


def sums_of_squares(arrays: Sequence[jax.Array]) -> Squares:
    work = precision.working(*(x.real.dtype for x in arrays))
    parts = [part.astype(work) for x in arrays for part in ((x.real, x.imag) if jnp.iscomplexobj(x) else (x,))]
    factor = lax.optimization_barrier(jnp.asarray(shrink(work), work))  # Or XLA squares a scalar before it shrinks it.
    terms = [Squares(jnp.sum(jnp.square(x)), jnp.sum(jnp.square(x * factor))) for x in parts]
    return Squares(*(functools.reduce(jnp.add, each) for each in zip(*terms, strict=True)))
