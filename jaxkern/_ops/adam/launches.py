"""Sorts a tree's leaves into kernel launches, and picks each leaf's backend."""

import collections
import dataclasses
import functools
import math
import warnings
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.adam import reference
from jaxkern._ops.adam.kernels import Step, SumOfSquares
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options
from jaxkern._runtime import backend as backends
from jaxkern._runtime import mosaic, partition, precision, primitive
from jaxkern._runtime.axes import present, restore
from jaxkern._runtime.backend import Backend
from jaxkern._runtime.leaves import MAX_LEAVES

# XLA fuses the updates of a leaf into `optax.apply_updates`, which a kernel that returns them
# prevents. Below this many elements, saving a launch is worth more than the extra traffic.
_SMALL = 1 << 16


def step(
    options: Options,
    backend: Backend | None,
    c: Coefficients,
    leaves: Sequence[Leaf],
    decay: Sequence[bool],
    salts: jax.Array | None,
) -> list[Leaf]:
    """Steps every leaf. `decay` has a flag for each, and `salts`, for stochastic rounding, a uint32."""
    alike = [_shard_alike(leaf) for leaf in leaves]
    if any(x.ndim for x in c):
        backends.choose("adam", backend, obstacle="the kernel takes scalar hyperparameters, and one is an array")
        stepped = [
            reference.step_array(
                dataclasses.replace(options, decay=flag),
                c.broadcast_to(leaf.gradient.shape),
                leaf,
                None if salts is None else salts[i],
            )
            for i, (leaf, flag) in enumerate(zip(alike, decay, strict=True))
        ]
    else:
        stepped = _step_in_launches(options, backend, c, alike, decay, salts)
    return [_shard_as_before(new, old) for new, old in zip(stepped, leaves, strict=True)]


def _shard_alike(leaf: Leaf) -> Leaf:
    """On an Explicit mesh, splits a leaf's arrays as the parameter is split, or as the moments are if that is finer."""
    shardings = [jax.typeof(x).sharding for x in present((leaf.param, leaf.mu, leaf.nu, leaf.master, leaf.gradient))]
    if not any(each.mesh.explicit_axes for each in shardings) or any(each.spec.reduced for each in shardings):
        return leaf
    state = shardings[:-1] if any(each.mesh.explicit_axes for each in shardings[:-1]) else shardings
    finest = max(state, key=lambda each: (_shards(each), each.mesh.size))
    return jax.tree.map(lambda x: jax.reshard(x, finest), leaf)


def _shards(sharding: Any) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(tuple(sharding.spec.partitions)))


def _shard_as_before(new: Leaf, old: Leaf) -> Leaf:
    """Gives each result the sharding that it came with. An update gets its parameter's."""

    def reshard(x: Any, like: Any) -> Any:
        if x is None or not (sharding := jax.typeof(like).sharding).mesh.explicit_axes or sharding.spec.unreduced:
            return x
        return x if jax.typeof(x).sharding == sharding else jax.reshard(x, sharding)

    return Leaf(*map(reshard, new, old if old.param is None else old._replace(gradient=old.param)))


def _step_in_launches(
    options: Options,
    backend: Backend | None,
    c: Coefficients,
    leaves: Sequence[Leaf],
    decay: Sequence[bool],
    salts: jax.Array | None,
) -> list[Leaf]:
    if not options.apply:  # Read no parameter that the updates do not depend on.
        leaves = [
            leaf if flag or options.rounds(leaf) else leaf._replace(param=None)
            for leaf, flag in zip(leaves, decay, strict=True)
        ]
    keys = [
        (Leaf(*(None if x is None else x.dtype for x in leaf)), flag, not options.apply and _size(leaf.mu) >= _SMALL)
        for leaf, flag in zip(leaves, decay, strict=True)
    ]
    new: dict[int, Leaf] = {}
    for (dtypes, flag, fusable), members in _batches(keys, [_size(leaf.mu) for leaf in leaves]):
        kernel = Step(dataclasses.replace(options, decay=flag))
        work = precision.working(*present(dtypes))
        operands = [
            *(x for i in members for x in leaves[i]),
            jnp.stack(c).astype(jnp.finfo(work).dtype),
            None if salts is None else salts[jnp.array(members)],
        ]
        fuses = not options.apply and (fusable or len(members) == 1)
        drawback = "XLA fuses large or lone updates with optax.apply_updates" if fuses else None
        results = iter(_run("adam", kernel, backend, operands, present(dtypes), drawback))
        types = kernel.result_types(leaves[members[0]])
        new |= {i: Leaf(*restore(results, types)) for i in members}
    return [new[i] for i in range(len(leaves))]


def norm(backend: Backend | None, gradients: Sequence[jax.Array], scale: jax.Array) -> jax.Array:
    """The norm of `scale` times all of `gradients`, in `scale`'s dtype. Inside a `shard_map`, of all their shards."""
    _warn_if_shards_are_unknown()
    norms = []
    keys = [(g.dtype, partition.varying_axes(g)) for g in gradients]
    totals: dict[Any, jax.Array] = {}
    for (dtype, varying), members in _batches(keys, list(map(_size, gradients))):
        work = jnp.finfo(precision.working(dtype)).dtype
        operands = [*(gradients[i] for i in members), scale.astype(work)[None]]
        (sums,) = _run("gradient norm", SumOfSquares(), backend, operands, [dtype])
        sums = lax.psum(sums, tuple(sorted(varying))) if varying else sums
        totals[work] = totals[work] + sums if work in totals else sums
    for work, (plain, shrunk) in totals.items():
        overflows = (plain == jnp.inf) & (shrunk < jnp.inf)
        root = reference.sqrt(jnp.where(overflows, shrunk, plain))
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


def _size(x: jax.Array) -> int:
    """The size to sort by. A symbolic one counts as large."""
    return x.size if isinstance(x.size, int) else _SMALL


def _run(
    name: str, kernel: Any, backend: Backend | None, operands: Any, dtypes: Any, drawback: str | None = None
) -> list[jax.Array]:
    signature = kernel.signature(*operands)
    mode = backends.choose(
        name,
        backend,
        obstacle=primitive.symbolic_obstacle(present(operands)) or mosaic.dtype_obstacle(*dtypes),
        drawback=drawback or partition.drawback(signature, operands),
    )
    return kernel(mode, *partition.shard_alike(signature, operands))


def _batches(keys: Sequence[Hashable], sizes: Sequence[int]) -> Iterator[tuple[Any, list[int]]]:
    """Groups the indices that share a key into launches. Empty leaves stay apart, for they need none."""
    groups = collections.defaultdict(list)
    for i in sorted(range(len(keys)), key=sizes.__getitem__):
        groups[keys[i], sizes[i] == 0].append(i)
    for (key, _), members in groups.items():
        # Dealt out in order of size, equal layers make equal launches, which share one compiled kernel.
        launches = -(-len(members) // MAX_LEAVES)
        for first in range(launches):
            yield key, members[first::launches]
