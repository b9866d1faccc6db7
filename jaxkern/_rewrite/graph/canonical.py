"""Brings a graph into the one form that rules expect. Every value keeps its bits.

- Of two operands that commute, the larger comes first, and a constant last.
- A cast or a transpose that is undone at once is gone, and so is a factor of one.
- No transpose follows another, or a broadcast. A tile of one element is a broadcast.
- An einsum that sums over nothing is a multiplication.
"""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._rewrite.graph import facts
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import EINSUM, FLOATS, Node, Value, is_cast, is_narrowing, names_algorithm
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.graph.walks import unbroadcast, unwidened


def canonicalize(graph: Graph) -> None:
    for node in graph.named("dot_general", "transpose", "tile", "convert_element_type", "add", "mul", "max", "min"):
        if node.name in ("add", "mul", "max", "min"):
            node.inputs.sort(key=_precedence)
        if not node.live or node.eqn.ctx.xla_metadata or not node.output.size:
            continue
        if (source := _equal_operand(node)) and source.aval == node.output.aval:
            graph.bypass(node, source)
        elif replacement := _simplified(node):
            graph.replace(replacement, at=node)  # If it is refused, rules meet the program's own spelling.


def _precedence(value: Value) -> tuple[bool, int, bool]:
    """A matmul of one row is no larger than its bias, and still comes first."""
    source, _ = unbroadcast(value)
    is_one_row = source.size == math.prod(value.shape[-1:]) and unwidened(source).made_by("dot_general")
    return facts.number(value) is not None, -source.size, not is_one_row


def _equal_operand(node: Node) -> Value | None:
    """An earlier value that has the elements of the node's result."""
    first = node.inputs[0]
    if node.name == "mul" and facts.number(node.inputs[1]) == 1:
        return first
    inner = None if first.marks else first.node
    if is_cast(node) and inner and is_cast(inner) and not is_narrowing(inner) and len(first.users) == 1:
        return inner.inputs[0]
    if node.name == "transpose" and inner and inner.name == "transpose":
        order = [inner.params["permutation"][axis] for axis in node.params["permutation"]]
        return inner.inputs[0] if order == sorted(order) else None
    return first if node.name == "convert_element_type" else None


def _simplified(node: Node) -> Replacement | None:
    first, result = node.inputs[0], node.output
    if node.name == "dot_general":
        return _multiplication(node)
    if node.name == "tile" and all(1 in pair for pair in zip(first.shape, node.params["reps"], strict=True)):
        return _spread(first, range(len(first.shape)), result)
    if node.name != "transpose" or first.marks or not (inner := first.made_by("transpose", "broadcast_in_dim")):
        return None
    places = inner.params.get("broadcast_dimensions", np.argsort(inner.params.get("permutation", ())))
    return _spread(inner.inputs[0], [node.params["permutation"].index(axis) for axis in places], result)


def _spread(source: Value, places: Sequence[int], result: Value) -> Replacement:
    """`result` as a broadcast of `source`, whose axes go to these places."""
    return Replacement(
        [result], lambda x: jnp.broadcast_to(_placed(x, places, len(result.shape)), result.shape), (source,)
    )


def _multiplication(dot: Node) -> Replacement | None:
    """It takes in a transpose of the result, which is how einsum restores the order of the axes."""
    (contracted, batch), result = dot.params["dimension_numbers"], dot.output
    if contracted[0] or names_algorithm(dot) or any(x.dtype not in FLOATS for x in (*dot.inputs, result)):
        return None
    order, (user, *others) = list(range(len(result.shape))), result.users
    if user.name == "transpose" and not others and not result.marks:
        result, order = user.output, list(user.params["permutation"])
    free = iter(range(len(batch[0]), len(order)))
    places = [
        [order.index(list(shared).index(axis) if axis in shared else next(free)) for axis in range(len(x.shape))]
        for x, shared in zip(dot.inputs, batch, strict=True)
    ]

    def multiply(arrays: list[jax.Array]) -> jax.Array:
        dtype = jnp.result_type(*arrays, result.dtype)
        a, b = (_placed(x.astype(dtype), at, len(order)) for x, at in zip(arrays, places, strict=True))
        with jax.named_scope(EINSUM):
            return lax.mul(*sorted((a, b), key=lambda x: -x.size))

    return Replacement([result], multiply, (list(dot.inputs),))


def _placed(x: jax.Array, places: Sequence[int], rank: int) -> jax.Array:
    """With its axes in these places, and axes of one element in the others."""
    return lax.expand_dims(lax.transpose(x, np.argsort(places)), sorted(set(range(rank)) - set(places)))
