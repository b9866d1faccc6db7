"""Gets a tree's leaves into kernel launches: shards each leaf's arrays alike, and groups the leaves."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core import precision
from jaxkern._core.backend import Backend
from jaxkern._core.rounding import Salts
from jaxkern._core.signature import shard_count
from jaxkern._engines.leaves.kernel import batches, max_leaves
from jaxkern._ops.adam import blocks
from jaxkern._ops.adam.kernels import Step, StepOperands
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options
from jaxkern._ops.adam.state import Quantized


class _Launch(NamedTuple):
    """What the leaves of one launch have in common."""

    dtypes: Leaf
    decays: bool
    only_leaf: int | None  # Hyperparameters that are arrays take the shape of one leaf.


def step(
    options: Options,
    backend: Backend | None,
    c: Coefficients,
    leaves: Sequence[Leaf],
    decay: Sequence[bool],
    salts: Salts | None,
) -> list[Leaf]:
    """Steps every leaf. `decay` has a flag for each, and `salts` are for stochastic rounding."""
    has_arrays = any(x.ndim for x in c)
    given: list[Leaf] = []
    keys: list[_Launch] = []
    for leaf, decays in zip(leaves, decay, strict=True):
        leaf = _shard_alike(blocks.cut(leaf) if isinstance(leaf.mu, Quantized) else leaf)
        # Read no parameter that the updates do not depend on.
        given.append(leaf if options.apply or decays or options.rounds(leaf) else leaf._replace(param=None))
        keys.append(_Launch(jax.tree.map(jnp.result_type, given[-1]), decays, len(keys) if has_arrays else None))
    new: dict[int, Leaf] = {}
    limit = max_leaves(arrays=max((len(jax.tree.leaves(leaf)) for leaf in leaves), default=1) + (not options.apply))
    for key, members in batches(keys, [leaf.mu.size for leaf in leaves], limit, in_place=True):
        shape = given[members[0]].gradient.shape if has_arrays else ()
        work = jnp.finfo(precision.working(*jax.tree.leaves(key.dtypes))).dtype
        # Only float16 needs these two, so otherwise XLA need not compute them.
        used = c if options.meets_float16(given[members[0]]) else c._replace(least_nu_ratio=0.0, steady_nu_ratio=0.0)
        operands = StepOperands(
            leaves=tuple(given[i] for i in members),
            coefficients=jnp.stack([jnp.broadcast_to(x, shape) for x in used]).astype(work),
            salts=salts and Salts(salts.step, jnp.asarray(salts.leaves[np.array(members)])),
        )
        op = Step(dataclasses.replace(options, decay=key.decays))
        new |= zip(members, op.apply("adam", operands, backend), strict=True)
    return [_as_before(new[i], old) for i, old in enumerate(leaves)]


def _shard_alike(leaf: Leaf) -> Leaf:
    """On an Explicit mesh, splits a leaf's arrays as the parameter is split, or as the moments are if that is finer."""
    arrays = jax.tree.leaves((leaf.param, leaf.mu, leaf.nu, leaf.master, leaf.gradient))
    shardings = [jax.typeof(x).sharding for x in arrays]
    if not any(each.mesh.explicit_axes for each in shardings) or any(each.spec.reduced for each in shardings):
        return leaf
    # The gradient's sharding counts only if nothing else is on the mesh.
    state = shardings[:-1] if any(each.mesh.explicit_axes for each in shardings[:-1]) else shardings
    finest = max(state, key=lambda each: (shard_count(each.spec, each.mesh.shape), each.mesh.size))
    return jax.tree.map(lambda x: jax.reshard(x, finest), leaf)


def _as_before(new: Leaf, old: Leaf) -> Leaf:
    """Gives each result the shape and the sharding that it came with. An update gets its parameter's."""

    def reshard(x: Any, like: Any) -> Any:
        if x is None or not (sharding := jax.typeof(like).sharding).mesh.explicit_axes or sharding.spec.unreduced:
            return x
        return x if jax.typeof(x).sharding == sharding else jax.reshard(x, sharding)

    old = old if old.param is None else old._replace(gradient=old.param)
    return blocks.join(new, old) if isinstance(old.mu, Quantized) else Leaf(*map(reshard, new, old))
