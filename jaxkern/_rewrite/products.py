"""A matrix product whose columns a pattern wants to pad or to divide."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax

from jaxkern._rewrite.graph import rebind
from jaxkern._rewrite.nodes import Node, Value, is_cast, is_row_reshape, unbroadcast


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
