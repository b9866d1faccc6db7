"""Follows the axes of an array through reshapes, transposes and broadcasts.

An order lists an array's axes from major to minor, without those of size 1. It says nothing of how they are grouped
into dimensions, so a reshape keeps it.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_reshape


@dataclasses.dataclass(eq=False)
class Axis:
    """Once any reshape has cut through it, it stands for its `parts`."""

    size: int
    parts: "Order" = ()


type Order = tuple[Axis, ...]


class Operand(NamedTuple):
    value: Value
    order: Order


def new(size: int) -> Order:
    return (Axis(size),) if size != 1 else ()


def joined(orders: Iterable[Sequence[Axis]]) -> Order:
    """One after another, in their finest parts."""
    axes = tuple(itertools.chain(*orders))
    while any(axis.parts for axis in axes):
        axes = tuple(part for axis in axes for part in axis.parts or (axis,))
    return axes


def finest(order: Sequence[Axis]) -> Order:
    return joined([order])


def size(order: Sequence[Axis]) -> int:
    return math.prod(axis.size for axis in order)


def by_dimension(order: Order, shape: Sequence[int]) -> list[Order]:
    """The axes in each dimension of an array of this shape."""
    pending, dimensions = list(reversed(finest(order))), []
    for length in shape:
        taken: list[Axis] = []
        while (missing := length // size(taken)) > 1:
            axis = pending.pop()
            if missing % axis.size and axis.size % missing:
                raise Mismatch("a reshape mixes its axes")
            if axis.size > missing:
                axis.parts = Axis(missing), Axis(axis.size // missing)
                pending += reversed(axis.parts)
            else:
                taken.append(axis)
        dimensions.append(tuple(taken))
    return dimensions


def after(node: Node, order: Order) -> Order | None:
    """The order of a node's result, if it only rearranges an operand of this order."""
    if node.name == "transpose":
        dimensions = by_dimension(order, node.inputs[0].shape)
        return joined(dimensions[i] for i in node.params["permutation"])
    return order if is_reshape(node) else None


def before(node: Node, order: Order) -> Order | None:
    """The order of a node's operand, if the node only rearranges or repeats it."""
    if is_reshape(node):
        return order
    if node.name not in ("transpose", "broadcast_in_dim", "tile"):
        return None
    dimensions, shape = by_dimension(order, node.output.shape), node.inputs[0].shape
    if node.name == "transpose":
        return joined(dimensions[node.params["permutation"].index(i)] for i in range(len(shape)))
    if node.name == "tile":
        pairs = zip(dimensions, zip(node.params["reps"], shape, strict=True), strict=True)
        return joined(by_dimension(*pair)[1] for pair in pairs)
    return joined(
        dimensions[i] for i, length in zip(node.params["broadcast_dimensions"], shape, strict=True) if length != 1
    )


def following(node: Node, order: Order) -> Order:
    """As `after`, for a node that may be elementwise instead."""
    return order if (moved := after(node, order)) is None else moved


def preceding(node: Node, order: Order) -> Order:
    """As `before`, for a node that may be elementwise instead."""
    return order if (moved := before(node, order)) is None else moved


def spread(value: Value, order: Order, result: Value) -> Operand:
    """An operand of an elementwise node whose result has this order, before it was broadcast."""
    source, along = walks.unbroadcast(value)
    dimensions = by_dimension(order, result.shape)
    return Operand(source, joined(dimensions[i] for i in along))


def of_operand(order: Order, result: Sequence[int], operand: Sequence[int]) -> Order:
    """The order of an operand that NumPy's rules broadcast to a result of this order."""
    dimensions = by_dimension(order, result)[len(result) - len(operand) :]
    return joined(axes for axes, length in zip(dimensions, operand, strict=True) if length != 1)


def arranged(x: jax.Array, order: Order, dimensions: Sequence[Order], *, full: bool = False) -> jax.Array:
    """An array of this order, with those dimensions. One that has none of its axes has size 1, unless `full`."""
    x, order = _with_whole_dimensions_moved(x, order, dimensions)
    dimensions = [each if full or set(each) & set(order) else () for each in map(finest, dimensions)]
    wanted = joined(dimensions)
    x = x.reshape([axis.size for axis in order]).transpose([order.index(axis) for axis in wanted if axis in order])
    x = lax.expand_dims(x, [i for i, axis in enumerate(wanted) if axis not in order])
    return jnp.broadcast_to(x, [axis.size for axis in wanted]).reshape(list(map(size, dimensions)))


def _with_whole_dimensions_moved(x: jax.Array, order: Order, wanted: Sequence[Order]) -> tuple[jax.Array, Order]:
    """Transposes before any reshape, if that is enough. Later rules then see a transpose that is undone."""
    try:
        dimensions = by_dimension(order, x.shape)
    except Mismatch:
        return x, finest(order)
    order = finest(order)
    goal = tuple(axis for axis in joined(wanted) if axis in order)
    permutation = sorted(range(x.ndim), key=lambda i: goal.index(dimensions[i][0]) if dimensions[i] else -1)
    is_enough = order != goal and joined(dimensions[i] for i in permutation) == goal
    return (x.transpose(permutation), goal) if is_enough else (x, order)
