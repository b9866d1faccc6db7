"""The gradients' global norm, and clipping by it as a factor that Adam's own pass applies."""

import functools
import inspect
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jaxkern._core import partition, precision
from jaxkern._core.backend import Backend
from jaxkern._engines.leaves.kernel import max_leaves
from jaxkern._ops.adam import coefficients, launches, reference
from jaxkern._ops.adam.kernels import NormOperands, SumOfSquares, size


def norm(backend: Backend | None, gradients: Sequence[jax.Array], scale: jax.Array) -> jax.Array:
    """The norm of `scale` times all of `gradients`, in `scale`'s dtype. Inside a `shard_map`, of all their shards."""
    _warn_if_shards_are_unknown()
    keys = [(g.dtype, partition.varying_axes(g)) for g in gradients]
    squares: dict[Any, list[reference.Squares]] = {}
    for (dtype, varying), members in launches.batches(keys, list(map(size, gradients)), max_leaves(arrays=1)):
        work = jnp.finfo(precision.working(dtype)).dtype
        operands = NormOperands(tuple(gradients[i] for i in members), scale=scale.astype(work)[None])
        sums = SumOfSquares().apply("gradient norm", operands, backend)
        squares.setdefault(work, []).append(lax.psum(sums, tuple(sorted(varying))) if varying else sums)
    norms = []
    for work, each in squares.items():
        total = jax.tree.map(lambda *terms: functools.reduce(jnp.add, terms), *each)
        overflows = (total.plain == jnp.inf) & (total.shrunk < jnp.inf)
        root = reference.sqrt(jnp.where(overflows, total.shrunk, total.plain))
        # A norm beyond the dtype's range saturates, so that finite gradients never give an infinite one.
        root = jnp.where(overflows, jnp.minimum(root * (1 / reference.shrink(work)), jnp.finfo(work).max), root)
        norms.append(root.astype(scale.dtype))
    return functools.reduce(jnp.hypot, norms) if norms else jnp.zeros_like(scale)


def _warn_if_shards_are_unknown() -> None:
    mesh = jax.sharding.get_abstract_mesh()
    axes = [axis for axis in mesh.manual_axes if mesh.shape[axis] > 1]
    if axes and not partition.varying_axes(lax.axis_index(axes[0])):
        warnings.warn(
            "under pmap, or shard_map with check_vma=False, each device takes the norm of its own gradients. "
            "That is right if they are replicated. If they are shards, use shard_map with check_vma=True.",
            stacklevel=2,
        )


def factor(norm: jax.Array, name: str, limit: Any) -> jax.Array:
    """What clips gradients of this norm to `limit`, the argument called `name`."""
    limit = coefficients.scalar(name, limit)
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
