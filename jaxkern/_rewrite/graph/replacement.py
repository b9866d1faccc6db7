"""A new way to compute some of a graph's values, and the checks that it keeps what the program asks for."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental.xla_metadata import set_xla_metadata
from jax.extend.core import Jaxpr

from jaxkern._core.notes import Note
from jaxkern._core.partition import explicit_sharding, varying_axes
from jaxkern._rewrite.graph import evaluate, marks
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value

_TPU_HINTS = frozenset({"ragged_dot_tiling", "mosaic_fusion_group"})  # XLA metadata that means nothing on a GPU.


@dataclasses.dataclass(frozen=True)
class Replacement:
    """Computes `old` as `function(*inputs)` instead. The results are cast and reshaped to fit, and keep their marks.

    Attributes:
        inputs: Trees of values. The function gets arrays in their place.
        op: Its name in `explain` and `skip`, if that is not the rule's.
        notes: What `explain` should say once it is made.
        keeps_names: The results hold the very elements of the intermediates, so they can take over their names.
        hands_on: An input, and some of its users. The function gives it as its last result, and they read that.
        then: Replacements to make once this one is.
    """

    old: Sequence[Value]
    function: Callable[..., Any]
    inputs: tuple[Any, ...]
    op: str | None = None
    notes: Sequence[Note] = ()
    keeps_names: bool = False
    hands_on: tuple[Value, Sequence[Node]] | None = None
    then: "Sequence[Replacement]" = ()

    def removed(self) -> list[Node]:
        """The nodes that nothing would need any more."""
        removed: dict[Node, None] = {}
        pending, replaced, kept = [x.node for x in self.old if x.node], set(self.old), set(jax.tree.leaves(self.inputs))
        while pending:
            node = pending.pop()
            others = (x for x in node.outputs if x not in replaced)
            needed = any(x in kept or any(user not in removed for user in x.users) for x in others)
            if node not in removed and not node.has_effects and not needed:
                removed[node] = None
                pending += [x.node for x in node.inputs if x.node and x.constant is None]
        return list(removed)

    def traced(self, at: Node) -> Jaxpr:
        """From the leaves of `inputs` to `old`, with the settings of `at`. Raises `Mismatch` if it may not be used."""
        (leaves, tree), removed = jax.tree.flatten(self.inputs), self.removed()
        _check_order(leaves, self.old)
        _check_annotations(removed, at)
        lost = [(x, mark) for x in marks.passed_over(self.old, set(leaves), set(removed)) for mark in x.marks]
        pinned = [mark for _, mark in lost if mark.pinned]
        if pinned and not (self.keeps_names and all(mark.eqn.primitive.name == "name" for mark in pinned)):
            raise Mismatch(pinned[0].pinned)
        constraints = [marks.moved(x, mark.sharding, set(leaves)) for x, mark in lost if mark.sharding]

        def constrained(leaf: Value, array: jax.Array) -> jax.Array:
            for sharding in dict.fromkeys(each[leaf] for each in constraints if leaf in each):
                array = lax.with_sharding_constraint(array, sharding)
            return array

        def typed(*arrays: jax.Array) -> list[jax.Array]:
            results = jax.tree.leaves(self.function(*jax.tree.unflatten(tree, map(constrained, leaves, arrays))))
            pairs = zip(results, self.old, strict=True)
            return [evaluate.marked(_fitted(y, value.aval), [*pinned, *value.marks]) for y, value in pairs]

        try:
            hints = dict.fromkeys(_TPU_HINTS.intersection(at.eqn.ctx.xla_metadata or ()))  # None removes them.
            with at.eqn.ctx.manager, set_xla_metadata(**hints):
                jaxpr = jax.make_jaxpr(typed)(*(x.aval for x in leaves))
        except Exception as error:
            if type(error).__name__ != "ShardingTypeError":  # JAX does not export it.
                raise
            raise Mismatch("its shardings on the Explicit mesh do not carry over to the kernel") from error
        if list(map(_type, jaxpr.out_avals)) != [_type(value.aval) for value in self.old]:
            raise Mismatch("the kernel's result would have another type")
        return jaxpr


def _check_order(inputs: Sequence[Value], old: Sequence[Value]) -> None:
    """The new nodes must run before the users of `old`, and so must all that they need."""
    start, replaced = min(x.node.position for x in old if x.node), {x for x in old if x.node}
    cycle = "the kernel would read an array that depends on its own result, or on a later effect"
    if replaced.intersection(inputs):
        raise Mismatch(cycle)
    pending, seen = [x.node for x in inputs if x.node], set()
    while pending:
        node = pending.pop()
        if node.position >= start and node not in seen:
            if replaced.intersection(node.inputs) or (node.has_effects and node.position > start):
                raise Mismatch(cycle)
            seen.add(node)
            pending += node.predecessors


def _check_annotations(removed: Iterable[Node], at: Node) -> None:
    """The program may ask something of an equation that new ones, annotated as `at`, would lack."""
    for node in removed:
        if node.skipped:
            raise Mismatch("it would change an op that skip names")
        if node.params.get("accuracy") is not None:
            raise Mismatch(f"{node.name} is asked for an accuracy of its own")
        if _metadata(node) not in ({}, _metadata(at)):
            raise Mismatch(f"{node.eqn.primitive.name} has XLA metadata of its own, which would be lost")


def _metadata(node: Node) -> dict[str, Any]:
    return {key: value for key, value in (node.eqn.ctx.xla_metadata or {}).items() if key not in _TPU_HINTS}


def _fitted(y: jax.Array, aval: Any) -> jax.Array:
    if jax.typeof(y) == aval:
        return y
    y = y.astype(aval.dtype)
    explicit = explicit_sharding(aval)
    y = y if y.shape == aval.shape else lax.reshape(y, aval.shape, out_sharding=explicit)
    y = jax.reshard(y, explicit) if explicit and jax.typeof(y).sharding.spec != explicit.spec else y
    missing = aval.manual_axis_type.varying - varying_axes(y)
    return lax.pcast(y, tuple(sorted(missing)), to="varying") if missing else y


def _type(aval: Any) -> tuple[object, ...]:
    return aval.weak_type, aval.manual_axis_type, aval.memory_space
