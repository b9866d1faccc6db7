"""Matmuls with a matrix for each expert, by `ragged_dot` or by einsum, in any layout."""

import dataclasses
from typing import NamedTuple

import jax

from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import (
    Mismatch,
    Node,
    Value,
    is_matmul,
    is_rearrangement,
    is_reshape,
    slice_indices,
)
from jaxkern._rewrite.read import axes
from jaxkern._rewrite.read.axes import Operand, Order

RAGGED = "ragged_dot_general"
_CUTS = ("slice", "split", "unstack")


@dataclasses.dataclass(frozen=True)
class Matmul:
    """The axes of a `dot_general` or a `ragged_dot_general`. Each pair has the left operand's first.

    Attributes:
        dimensions: Each operand's, in order.
        free: Those that are neither summed over nor shared.
        groups: The axis of the right operand that a group of rows picks from.
    """

    dot: Node
    dimensions: tuple[list[Order], list[Order]]
    free: tuple[list[Order], list[Order]]
    batch: list[Order]
    width: Order
    groups: Order

    @classmethod
    def of(cls, dot: Node) -> "Matmul":
        ragged = dot.params.get("ragged_dot_dimension_numbers")
        summed, shared = ragged.dot_dimension_numbers if ragged else dot.params["dimension_numbers"]
        left, right = (list(map(axes.new, x.shape)) for x in dot.inputs[:2])
        for i, j in zip((*summed[0], *shared[0]), (*summed[1], *shared[1]), strict=True):
            right[j] = left[i]
        grouped = ragged.rhs_group_dimensions if ragged else ()
        free = (
            [each for i, each in enumerate(left) if i not in (*summed[0], *shared[0])],
            [each for j, each in enumerate(right) if j not in (*summed[1], *shared[1], *grouped)],
        )
        width, groups = axes.joined(left[i] for i in summed[0]), axes.joined(right[j] for j in grouped)
        return cls(dot, (left, right), free, [left[i] for i in shared[0]], width, groups)

    @property
    def result(self) -> list[Order]:
        return [*self.batch, *self.free[0], *self.free[1]]

    @property
    def group_sizes(self) -> Value | None:
        return self.dot.inputs[2] if self.dot.name == RAGGED else None

    @property
    def has_groups_of_rows(self) -> bool:
        """Whether the last of the left operand's free dimensions is ragged."""
        numbers = self.dot.params["ragged_dot_dimension_numbers"]
        (summed, _), (shared, _) = numbers.dot_dimension_numbers
        free = [i for i in range(len(self.dimensions[0])) if i not in (*summed, *shared)]
        return free[-1:] == list(numbers.lhs_ragged_dimensions)

    def operand(self, side: int) -> Operand:
        """As it lies in memory, before any transposes."""
        value, order = self.dot.inputs[side], axes.joined(self.dimensions[side])
        found = Operand(value, order)
        for node in walks.chain(value, lambda node: node.name == "transpose" or is_reshape(node)):
            try:
                order = axes.preceding(node, order)
            except Mismatch:
                break
            found = Operand(node.inputs[0], order) if node.name == "transpose" else found
        return found

    def is_transposed(self, side: int) -> bool:
        """Whether this operand has the summed axis last."""
        return set(axes.finest(self.operand(side).order)[-1:]) <= set(axes.finest(self.width))


class Cut(NamedTuple):
    """A slice along `old`, whose result is the axis `new`."""

    old: Order
    kept: slice
    new: Order

    def of_order(self, order: Order) -> Order:
        old, order = axes.finest(self.old), axes.finest(order)
        first = next((i for i, axis in enumerate(order) if axis in old), None)
        return order if first is None else (*order[:first], *self.new, *(a for a in order[first:] if a not in old))

    def of(self, x: jax.Array, order: Order) -> jax.Array:
        old, order = axes.finest(self.old), axes.finest(order)
        if (first := next((i for i, axis in enumerate(order) if axis in old), None)) is None:
            return x
        dimensions: list[Order] = [(axis,) for axis in order if axis not in old]
        dimensions.insert(first, old)
        return axes.arranged(x, order, dimensions, full=True)[(*[slice(None)] * first, self.kept)]


@dataclasses.dataclass
class Projection:
    """Some of a matmul's result, with `terms` added. `nodes` lead from the matmul to that, which has this `order`."""

    matmul: Matmul
    nodes: list[Node]
    order: Order
    terms: list[Operand] = dataclasses.field(default_factory=list)
    cuts: list[Cut] = dataclasses.field(default_factory=list)

    @classmethod
    def of(cls, value: Value) -> "Projection | None":
        steps: list[tuple[Value, Value]] = []  # Each one's operand and result.
        while value.node and not is_matmul(value.node) and len(steps) < walks.MAX_CHAIN:
            if not (operand := _main_operand(value.node)):
                return None
            steps.insert(0, (operand, value))
            value = operand
        if not value.node or not is_matmul(value.node) or not value.size:
            return None
        matmul = Matmul.of(value.node)
        found = cls(matmul, [matmul.dot], axes.joined(matmul.result))
        try:
            for step in steps:
                found._take(*step)
        except Mismatch:
            return None
        return found

    def after_cuts(self, order: Order) -> Order:
        for cut in self.cuts:
            order = cut.of_order(order)
        return axes.finest(order)

    def arranged(self, x: jax.Array, order: Order, dimensions: list[Order]) -> jax.Array:
        """An operand or a term of this order, cut as the result is, with those dimensions."""
        for cut in self.cuts:
            x, order = cut.of(x, order), cut.of_order(order)
        return axes.arranged(x, order, dimensions, full=True)

    def _take(self, operand: Value, result: Value) -> None:
        node = result.node
        assert node
        self.nodes.append(node)
        if node.name == "add":
            self.terms.append(axes.spread(node.inputs[node.inputs[0] is operand], self.order, operand))
        elif node.name in _CUTS:
            for old, index in zip(axes.by_dimension(self.order, operand.shape), slice_indices(result), strict=True):
                if (length := len(range(axes.size(old))[index])) != axes.size(old):
                    self.cuts.append(Cut(old, index, axes.new(length)))
                    self.order = self.cuts[-1].of_order(self.order)
        else:
            self.order = axes.following(node, self.order)


def _main_operand(node: Node) -> Value | None:
    """The operand of a step that comes from the matmul. Only the slices of an array may share it."""
    if node.name in _CUTS:
        return node.inputs[0] if all(each.size for each in node.outputs) else None
    if not is_rearrangement(node) and (node.name != "add" or facts.number(node.inputs[1]) is not None):
        return None

    def comes_from_matmul(x: Value) -> bool:
        source = walks.behind(x, lambda step: is_rearrangement(step) or step.name in (*_CUTS, "add")).node
        return len(x.users) == 1 and x.size == node.output.size and bool(source and is_matmul(source))

    return next(filter(comes_from_matmul, node.inputs), None)
