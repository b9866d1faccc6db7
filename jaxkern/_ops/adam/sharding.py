"""Steps a leaf whose arrays are sharded in different ways on an Explicit mesh, as in ZeRO-1."""

import math
from typing import Any

import jax

from jaxkern._ops.adam.reference import Leaf


def alike(leaf: Leaf) -> Leaf:
    """On an Explicit mesh, splits a leaf's arrays as the parameter is split, or as the moments are if that is finer."""
    arrays = jax.tree.leaves((leaf.param, leaf.mu, leaf.nu, leaf.master, leaf.gradient))
    shardings = [jax.typeof(x).sharding for x in arrays]
    if not any(each.mesh.explicit_axes for each in shardings) or any(each.spec.reduced for each in shardings):
        return leaf
    # The gradient's sharding counts only if nothing else is on the mesh.
    state = shardings[:-1] if any(each.mesh.explicit_axes for each in shardings[:-1]) else shardings
    finest = max(state, key=lambda each: (_shards(each), each.mesh.size))
    return jax.tree.map(lambda x: jax.reshard(x, finest), leaf)


def _shards(sharding: Any) -> int:
    return math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(tuple(sharding.spec.partitions)))


def as_before(new: Leaf, old: Leaf) -> Leaf:
    """Gives each result the sharding that it came with. An update gets its parameter's."""

    def reshard(x: Any, like: Any) -> Any:
        if x is None or not (sharding := jax.typeof(like).sharding).mesh.explicit_axes or sharding.spec.unreduced:
            return x
        return x if jax.typeof(x).sharding == sharding else jax.reshard(x, sharding)

    return Leaf(*map(reshard, new, old if old.param is None else old._replace(gradient=old.param)))
