"""What becomes of sharding constraints and checkpoint names when the array that they mark is fused away.

A constraint moves to the operands that the array was made from. A name goes, unless a policy saves it: then the
array is pinned, and the code around it stays.
"""

import math
from collections.abc import Collection, Sequence

import jax
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from jaxkern._rewrite.graph import checkpoints, walks
from jaxkern._rewrite.graph.nodes import ELEMENTWISE, LAYOUTS, Mark, Mismatch, Node, Value, is_reshape, long_axes

type Entry = object  # Of a `PartitionSpec`.

_FREE = jax.P.UNCONSTRAINED


def of(eqn: JaxprEqn, source: SourceInfo, policies: Sequence[checkpoints.Policy]) -> Mark | None:
    """The mark that an equation stands for, inside checkpoints with these policies."""
    if (name := checkpoints.name(eqn)) is not None:
        if checkpoints.unknown_policy in policies:
            why = f"a jax.checkpoint around accelerate may save {name!r}; put it inside, where its policy shows"
        else:
            why = f"a checkpoint's policy saves {name!r}, which the kernel would not make; take it out of the policy"
        return Mark(eqn, source, None, why if checkpoints.saves(policies, eqn) else None)
    if eqn.primitive.name != "sharding_constraint":
        return None
    sharding = eqn.params["sharding"]
    movable = isinstance(sharding, jax.NamedSharding) and sharding.memory_kind in (None, "device")
    if movable and not eqn.params.get("layout") and not sharding.mesh.explicit_axes:
        return Mark(eqn, source, sharding, None)
    return Mark(eqn, source, None, "a with_sharding_constraint places an intermediate in a way that a kernel cannot")


def passed_over(old: Sequence[Value], inputs: Collection[Value], removed: Collection[Node]) -> list[Value]:
    """The marked values that lie between a replacement's inputs and one of its results."""

    def between(x: Value) -> bool:
        is_bypassed = x.made_by(*LAYOUTS, "convert_element_type") and x.constant is None
        return x not in inputs and bool(x.node in removed or is_bypassed)

    operands = (x for node in walks.upstream(old, between) for x in node.inputs)
    return list(dict.fromkeys(x for x in operands if x.marks and between(x)))


def moved(value: Value, sharding: jax.NamedSharding, inputs: Collection[Value]) -> dict[Value, jax.NamedSharding]:
    """Constraints on some of `inputs` that split the work on `value` as its own does."""
    entries = {value: (*sharding.spec, *[None] * len(value.shape))[: len(value.shape)]}
    for node in reversed(walks.upstream([value], lambda x: x not in inputs and x.constant is None)):
        for result in (result for result in node.outputs if result in entries and result not in inputs):
            for i, x in enumerate(node.inputs):
                axes = _result_axes(node, i, result)
                own = tuple(_FREE if axis is None else entries[result][axis] for axis in axes)
                fits = not is_reshape(node) or not any(
                    n % parts(sharding, e) for n, e in zip(x.shape, own, strict=True)
                )
                if fits and any(entry is not _FREE for entry in own):
                    entries.setdefault(x, own)
    reached = [x for x in entries if x in inputs]
    reached = [x for x in reached if len(long_axes(x.shape)) > 1] or reached  # XLA sees to a scale or a bias.
    kept = {entry for x in reached for entry in entries[x]}
    lost = any(parts(sharding, entry) > 1 and entry not in kept for entry in entries[value])
    if sharding.mesh.size > 1 and (lost or not reached):
        raise Mismatch("a with_sharding_constraint on an intermediate fits none of the kernel's operands")
    return {x: sharding.update(spec=jax.P(*entries[x])) for x in reached}


def parts(sharding: jax.NamedSharding, entry: Entry) -> int:
    return 1 if entry is _FREE else math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(entry))


def _result_axes(node: Node, operand: int, result: Value) -> list[int | None]:
    """For each axis of an operand, the axis of the result that it becomes, or whose major part it is."""
    shape, params = node.inputs[operand].shape, node.params
    axes: dict[int, int] = {}
    if node.name == "transpose":
        axes = {axis: i for i, axis in enumerate(params["permutation"])}
    elif node.name == "broadcast_in_dim":
        axes = dict(enumerate(params["broadcast_dimensions"]))
    elif is_reshape(node):
        starts = {math.prod(result.shape[:axis]): axis for axis in long_axes(result.shape)}
        axes = {axis: starts[start] for axis in range(len(shape)) if (start := math.prod(shape[:axis])) in starts}
    elif node.name in ("reduce_sum", "reduce_max"):
        axes = {axis: i for i, axis in enumerate(a for a in range(len(shape)) if a not in params["axes"])}
    elif node.name == "dot_general":
        contracted, batch = params["dimension_numbers"]
        every = ((i, axis) for i, x in enumerate(node.inputs) for axis in range(len(x.shape)))
        free = [(i, axis) for i, axis in every if axis not in (*contracted[i], *batch[i])]
        order = [*((operand, axis) for axis in batch[operand]), *free]
        axes = {axis: place for place, (i, axis) in enumerate(order) if i == operand}
    elif shape == result.shape or (node.name in ELEMENTWISE | LAYOUTS and len(shape) == len(result.shape)):
        axes = {axis: axis for axis in range(len(shape))}
    return [axes.get(axis) if size != 1 else None for axis, size in enumerate(shape)]
