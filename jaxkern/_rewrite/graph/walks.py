"""Every way in which rules move through a graph.

Each walk is a loop with a bound. So the rewrite's work is linear in the program, and no program is too deep for it.
"""

import collections
import graphlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jaxkern._rewrite.graph.nodes import (
    ELEMENTWISE,
    LAYOUTS,
    Node,
    Value,
    is_attention,
    is_cast,
    is_narrowing,
    is_reshape,
    is_view,
    long_axes,
)

MAX_CHAIN, MAX_NODES = 32, 128  # No op is spelled in more.


def chain(value: Value, through: Callable[[Node], object]) -> list[Node]:
    """The nodes that lead to a value by their first operand, for as long as `through` allows. The nearest is first."""
    nodes: list[Node] = []
    while value.node and len(nodes) < MAX_CHAIN and through(value.node):
        nodes.append(value.node)
        value = value.node.inputs[0]
    return nodes


def behind(value: Value, through: Callable[[Node], object]) -> Value:
    """Where that chain begins."""
    nodes = chain(value, through)
    return nodes[-1].inputs[0] if nodes else value


def upstream(results: Iterable[Value], within: Callable[[Value], object]) -> list[Node]:
    """The nodes that make the results, and those that make any of their operands that are `within`, in order."""
    operands: dict[Node, list[Node]] = {}
    pending = collections.deque(x.node for x in results if x.node)
    while pending and len(operands) < MAX_NODES:
        if (node := pending.popleft()) not in operands:
            operands[node] = [x.node for x in node.inputs if x.node and within(x)]
            pending += operands[node]
    return [node for node in graphlib.TopologicalSorter(operands).static_order() if node in operands]


def downstream(value: Value | list[Value], through: Callable[[Node], object]) -> list[Node]:
    """Calls `through` on each user, in the program's order, and goes on to the users of those that it accepts.

    Returns the nodes at which it stopped.
    """
    users = dict.fromkeys(user for each in (value if isinstance(value, list) else [value]) for user in each.users)
    count, seen, stops, passed = itertools.count(), set(users), [], 0
    pending = sorted((user.position, next(count), user) for user in users)
    while pending:
        *_, node = heapq.heappop(pending)
        if passed == MAX_NODES or not node.outputs or not through(node):
            stops.append(node)
            continue
        passed += 1
        for user in (user for x in node.outputs for user in x.users if user not in seen):
            seen.add(user)
            heapq.heappush(pending, (user.position, next(count), user))
    return stops


def readers(value: Value) -> list[Node]:
    """The nodes that use a value, as it is or reshaped or cast."""
    return downstream(value, is_view)


def leak(nodes: Sequence[Node], results: Iterable[Value]) -> str | None:
    """Why these nodes could not go if their results were computed in another way: what else needs an intermediate."""
    inside, ends = set(nodes), set(results)
    for value in (value for node in nodes for value in node.outputs if value not in ends):
        if user := next((user for user in value.users if user not in inside), None):
            return "an intermediate is also " + (f"used by {user.eqn.primitive.name}" if user.eqn else "returned")
        if value.pinned:
            return value.pinned
    return None


def unwidened(value: Value) -> Value:
    """The value before any casts that lose nothing."""
    return behind(value, lambda node: is_cast(node) and not is_narrowing(node) and not node.output.pinned)


def unbroadcast(value: Value) -> tuple[Value, tuple[int, ...]]:
    """The array that `value` repeats, and the axes of `value` that its long axes become."""
    source, axes = value, long_axes(value.shape)
    for node in chain(value, lambda node: node.name == "broadcast_in_dim" or is_reshape(node)):
        (inner,), position = node.inputs, dict(zip(long_axes(source.shape), axes, strict=True))
        if node.name == "broadcast_in_dim":
            inner_axes = tuple(position[node.params["broadcast_dimensions"][axis]] for axis in long_axes(inner.shape))
            if inner_axes != tuple(sorted(inner_axes)):
                break
            axes = inner_axes
        elif [n for n in inner.shape if n != 1] != [n for n in source.shape if n != 1]:
            break
        source = inner
    return source, axes


def same(a: Value, b: Value) -> bool:
    """Whether two values are computed alike from the same arrays."""
    pending = [(a, b)]
    for _ in range(MAX_NODES):
        if not (pending := [(a, b) for a, b in pending if a is not b]):
            return True
        a, b = pending.pop()
        if a.aval != b.aval or [mark.eqn.params for mark in a.marks] != [mark.eqn.params for mark in b.marks]:
            return False
        if not a.node or not b.node:
            known = a.constant is not None and b.constant is not None and isinstance(a.dtype, np.dtype)
            if not known or not np.array_equal(a.constant, b.constant):
                return False
            continue
        first, second = ((x.name, x.eqn.primitive, len(x.inputs), x.params) for x in (a.node, b.node))
        if a.node.eqn.effects or a.node.outputs.index(a) != b.node.outputs.index(b) or first != second:
            return False
        pending += zip(a.node.inputs, b.node.inputs, strict=True)
    return False


def is_bias_add(node: Node) -> bool:
    """Whether it adds a vector to the rows of a matmul, which cuBLAS does itself."""
    if node.name != "add" or not node.inputs[0].made_by("dot_general"):
        return False
    return unbroadcast(node.inputs[1])[1] == (len(node.output.shape) - 1,)


def is_stored(value: Value) -> bool:
    """Whether the array is in memory whatever reads it, because XLA cannot fuse what makes it into the reader."""
    node = behind(value, lambda node: is_reshape(node) or node.name == "stop_gradient" or is_bias_add(node)).node
    return not node or node.name not in ELEMENTWISE | LAYOUTS


def feeds(value: Value, names: frozenset[str]) -> bool:
    """Whether a node of one of these names reads it, maybe after a bias. Attention counts as an "op"."""

    def adds_bias(node: Node) -> bool:
        return (
            node.name == "add"
            and 0 not in unbroadcast(node.inputs[1])[1]
            and bool(node.inputs[0].made_by("dot_general"))
        )

    users = downstream(value, lambda node: is_view(node) or is_bias_add(node) or adds_bias(node))
    return any(("op" if is_attention(user) else user.name) in names for user in users)
