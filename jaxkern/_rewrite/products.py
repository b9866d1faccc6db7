"""A matrix product that a pattern wants to pad, to divide, or to hand to an op."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._rewrite import facts
from jaxkern._rewrite.graph import Graph, rebind
from jaxkern._rewrite.nodes import Mismatch, Node, Recomputed, Value, is_cast, is_row_reshape, unbroadcast, unwidened


class Product(NamedTuple):
    """A `dot_general`, and what is then done to it column by column: casts, a bias, reshapes and moves of the rows."""

    dot: Node
    side: int  # Which operand has the columns,
    axis: int  # and along which axis.
    steps: tuple[Node, ...]
    bias: Value | None

    @classmethod
    def of(cls, value: Value) -> "Product | None":
        """The product that gives `value`, if nothing else reads it on the way."""
        steps: list[Node] = []
        bias, column = None, len(value.shape) - 1
        while (node := value.node) and node.name != "dot_general":
            inner, is_last = node.inputs[0] if node.inputs else value, column == len(value.shape) - 1
            if node.name == "add" and bias is None and is_last and inner.shape == value.shape:
                bias, axes = unbroadcast(node.inputs[1])
                if axes != (column,):
                    return None
            elif node.name == "transpose":
                column = node.params["permutation"][column]
            elif is_row_reshape(node) and is_last:
                column = len(inner.shape) - 1
            elif not is_cast(node):
                return None
            if len(inner.users) > 1:
                return None
            value, steps = inner, [node, *steps]
        if not node:
            return None
        contracted, batch = node.params["dimension_numbers"]
        free = [
            (i, a)
            for i, x in enumerate(node.inputs)
            for a in range(len(x.shape))
            if a not in (*contracted[i], *batch[i])
        ]
        return None if column < len(batch[0]) else cls(node, *free[column - len(batch[0])], tuple(steps), bias)

    @property
    def inputs(self) -> Any:
        return self.dot.inputs, self.bias

    def with_columns(self, inputs: Any, change: Callable[[jax.Array, int], jax.Array]) -> jax.Array:
        """The product of arrays like `inputs`, after `change(array, axis)` of the matrix's and bias's columns."""
        operands, bias = inputs
        operands = [change(x, self.axis) if i == self.side else x for i, x in enumerate(operands)]
        (y,) = rebind(self.dot, operands, self.dot.params)
        for step in self.steps:
            if step.name == "add":
                y += lax.broadcast_to_rank(change(bias.ravel(), 0), y.ndim)
            elif is_row_reshape(step):
                y = y.reshape(*step.output.shape[:-1], y.shape[-1])
            else:
                (y,) = rebind(step, [y], step.params)
        return y


class Linear(NamedTuple):
    """A product that is `x @ matrix + bias`, or has `matrix.T` there, with x's rows in their order."""

    x: Value
    matrix: Value
    transposed: bool
    bias: Value | None
    dot: Node

    @classmethod
    def of(cls, product: Product) -> "Linear | None":
        """Where a step on the way has moved the rows, the product is not of this form."""
        dot, last = product.dot, len(product.dot.output.shape) - 1
        column = last if product.side else 0
        for step in (step for step in product.steps if step.name == "transpose"):
            order = list(step.params["permutation"])
            if (rows := [axis for axis in order if axis != column]) != sorted(rows):
                return None
            column = order.index(column)
        linear = cls.of_dot(dot, product.side)
        return linear and linear._replace(bias=product.bias and unwidened(product.bias))

    @classmethod
    def of_dot(cls, dot: Node, side: int) -> "Linear | None":
        """`side` says which operand is the matrix."""
        (contracted, batch), x, matrix = dot.params["dimension_numbers"], dot.inputs[1 - side], dot.inputs[side]
        if any(batch) or len(matrix.shape) != 2 or tuple(contracted[1 - side]) != (len(x.shape) - 1,):
            return None
        if x.dtype != matrix.dtype or not jnp.issubdtype(x.dtype, jnp.floating):
            return None
        transposed = contracted[side][0] == 1
        while (move := matrix.made_by("transpose")) and tuple(move.params["permutation"]) == (1, 0):
            matrix, transposed = move.inputs[0], not transposed
        return cls(x, matrix, transposed, None, dot)

    def check(self, graph: Graph) -> None:
        """Raises `Mismatch` if an op may not take the product over."""
        if graph.recomputed == Recomputed.BY_POLICY:
            raise Mismatch("it is under a jax.checkpoint with a policy, which could not save a product inside a kernel")
        if self.dot.output.dtype != self.x.dtype:
            raise Mismatch(f"a product of {self.x.dtype} arrays is asked for in {self.dot.output.dtype}")
        if isinstance(self.dot.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset):
            raise Mismatch("a product names its own algorithm")
        if facts.split(self.x):
            raise Mismatch("the feature axis is sharded")


def column_spans(node: Node) -> dict[Value, tuple[int, int]]:
    """The columns that each result of a split or a slice holds. Empty for any other node."""
    whole = node.inputs[0].shape
    if node.name not in ("split", "slice") or any(value.shape[:-1] != whole[:-1] for value in node.outputs):
        return {}
    if node.name == "slice":
        (*_, start), (*_, stop) = node.params["start_indices"], node.params["limit_indices"]
        return {node.output: (start, stop)} if stop - start == node.output.shape[-1] else {}
    stops = [sum(value.shape[-1] for value in node.outputs[: i + 1]) for i in range(len(node.outputs))]
    return {value: (stop - value.shape[-1], stop) for value, stop in zip(node.outputs, stops, strict=True)}
