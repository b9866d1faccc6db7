"""Clipping by the global norm, as a factor that Adam's own pass applies."""

import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax


def factor(norm: jax.Array, limit: jax.Array) -> jax.Array:
    clips = ~(norm < limit)  # A NaN norm clips, and so spreads, as in optax.
    return jnp.where(clips, limit, 1) / jnp.where(clips, norm, 1)


def limit_of(link: optax.GradientTransformation) -> Any:
    """The limit that `link` clips to, if it is `optax.clip_by_global_norm`; else None.

    XLA cannot fuse that link into a kernel, so left alone it writes a clipped copy of every gradient.
    A transformation is only a pair of closures; if optax reshapes this one, it runs as any other link.
    """
    model: Any = optax.clip_by_global_norm(1.0).update
    if not inspect.isfunction(link.update) or link.update.__code__ is not model.__code__:
        return None
    return inspect.getclosurevars(link.update).nonlocals.get("max_norm")
