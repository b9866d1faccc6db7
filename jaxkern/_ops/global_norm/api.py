"""The norm of a list of gradients: one device's, or that of all shards."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import partition, rounding
from jaxkern._core.backend import Backend
from jaxkern._engines.leaves.kernel import batches, max_leaves
from jaxkern._ops.global_norm.kernels import Operands, SumOfSquares
from jaxkern._ops.global_norm.reference import sums_of_squares

# Copies that were computed apart, in 16 bits or with atomics, differ by less than this share of their norm.
_COPIES_DIFFER_BY = 1e-2


def global_norm(
    backend: Backend | None, gradients: Sequence[jax.Array], *, in_update: bool, all_shards: bool
) -> jax.Array:
    """Inside `shard_map` or `pmap`, it is the device's own unless `all_shards` is set."""
    axes = manual_axes() if all_shards and gradients else ()
    if axes and not partition.varying_axes(lax.axis_index(axes)):
        return _of_shards_and_copies(gradients, axes)
    keys, norms = [(g.dtype, partition.varying_axes(g)) for g in gradients], []
    for (_, varying), members in batches(keys, [g.size for g in gradients], max_leaves(arrays=1)):
        sums = SumOfSquares(in_update).apply("gradient norm", Operands(tuple(gradients[i] for i in members)), backend)
        norms.append((lax.psum(sums, tuple(sorted(varying))) if all_shards and varying else sums).root())
    return sums_of_squares(norms).root() if norms[1:] else norms[0] if norms else jnp.zeros((), float)


def manual_axes() -> tuple[str, ...]:
    """The mesh axes of an enclosing `shard_map` or `pmap`."""
    return tuple(jax.sharding.get_abstract_mesh().manual_axes)


def _of_shards_and_copies(gradients: Sequence[jax.Array], axes: tuple[str, ...]) -> jax.Array:
    """Under `pmap` or `check_vma=False`, no type says along which axes a gradient is split, so its values must.

    Devices compare its norm and four random projections of it. Along an axis where these agree, it counts once.
    """

    def summary(gradient: jax.Array) -> jax.Array:
        bits = rounding.noise(rounding.element_numbers(gradient), jnp.uint32(1))
        weights = ((bits >> shift & 255).astype(jnp.float32) / 128 - 1 for shift in range(0, 32, 8))
        projections = (jnp.sum(gradient.real.astype(jnp.float32) * each).astype(float) for each in weights)
        return jnp.stack([sums_of_squares([gradient]).root(), *projections])

    # The gradients come first, then the five numbers, and then an axis for each of the mesh.
    gather = functools.partial(lax.all_gather, axis=2)
    summaries = functools.reduce(gather, axes, jnp.stack(list(map(summary, gradients))))
    norms, devices = summaries[:, :1], tuple(range(2, summaries.ndim))
    tolerance = _COPIES_DIFFER_BY * norms.max(devices, keepdims=True)
    for axis in devices:
        agree = (jnp.ptp(summaries, axis, keepdims=True) <= tolerance).all((1, *devices), keepdims=True)
        norms = jnp.where(agree, norms * summaries.shape[axis] ** -0.5, norms)
    return sums_of_squares([norms]).root()
