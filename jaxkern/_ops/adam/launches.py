"""Sorts a tree's leaves into kernel launches, and picks each leaf's backend."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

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
    if not options.apply:  # Read no parameter that the updates do not depend on.
        leaves = [
            leaf if flag or options.rounds(leaf) else leaf._replace(param=None)
            for leaf, flag in zip(leaves, decay, strict=True)
        ]
    keys = [
        (Leaf(*(None if x is None else x.dtype for x in leaf)), flag, not options.apply and leaf.mu.size >= _SMALL)
        for leaf, flag in zip(leaves, decay, strict=True)
    ]
    new: dict[int, Leaf] = {}
    for (dtypes, flag, fusable), members in _batches(keys, [leaf.mu.size for leaf in leaves]):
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
    """The norm of `scale` times all of `gradients`, in `scale`'s dtype."""
    total = jnp.zeros_like(scale)
    for dtype, members in _batches([g.dtype for g in gradients], [g.size for g in gradients]):
        operands = [*(gradients[i] for i in members), scale.astype(jnp.finfo(precision.working(dtype)).dtype)[None]]
        total += _run("gradient norm", SumOfSquares(), backend, operands, [dtype])[0].astype(scale.dtype)
    return jnp.sqrt(total)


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
