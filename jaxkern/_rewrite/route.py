"""What a program does to its logits before it reads them, as far as a loss can take that in."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax.reference import IGNORED
from jaxkern._rewrite import facts
from jaxkern._rewrite.nodes import Node, Value, is_cast, is_row_reshape, unbroadcast, unwidened


class Route(NamedTuple):
    """From `start` to a value, by a bias, a soft cap, casts that lose nothing, and steps that keep each row.

    It does not depend on what else reads the logits, so that all copies of a model get the same arithmetic.
    """

    start: Value
    steps: tuple[Node, ...] = ()  # The reshapes, slices of the rows and calls of `stop_gradient`, the last first.
    softcap: float | None = None
    bias: Value | None = None  # Added to a 16-bit start, before the soft cap.

    @classmethod
    def to(cls, value: Value, softcap: float | None = None, bias: Value | None = None) -> "Route":
        """The longest. If the reader has a soft cap or a bias of its own, the route can have no second one."""
        steps: list[Node] = []
        while step := value.node:
            if unwidened(value) is not value:
                value = unwidened(value)
            elif is_row_reshape(step) or _keeps_most_rows(step) or (step.name == "stop_gradient" and not bias):
                value, steps = step.inputs[0], [*steps, step]
            elif softcap is None and not bias and (capped := _soft_cap(value)):
                value, softcap = capped
            elif not bias and (biased := _biased(step)):
                rest = cls.to(biased[0], softcap, biased[1])
                if rest.start.dtype.itemsize != 2:  # cuBLAS adds a bias at no cost, and float32 rounds alike anywhere.
                    break
                if rest.start.dtype == jnp.float16 != biased[1].dtype:  # Its gradient would underflow with the logits'.
                    break
                return rest._replace(steps=(*steps, *rest.steps))
            else:
                break
        return cls(value, tuple(steps), softcap, bias)

    def entering(self, arrays: Any) -> Any:
        """The arrays that make the logits, behind a `stop_gradient` if the route has one."""
        return lax.stop_gradient(arrays) if any(step.name == "stop_gradient" for step in self.steps) else arrays

    def for_all_rows(self, labels: jax.Array, fill: int = IGNORED) -> jax.Array:
        """The labels of the rows at the start. Those that a slice drops get `fill`."""
        for step in self.steps:
            rows = step.inputs[0].shape[:-1]
            if step.name == "slice":
                starts, strides = step.params["start_indices"], step.params["strides"] or [1] * len(rows)
                padding = [
                    (start, size - start - kept - max(kept - 1, 0) * (stride - 1), stride - 1)
                    for size, kept, start, stride in zip(rows, labels.shape, starts, strides, strict=False)
                ]
                labels = lax.pad(labels, jnp.asarray(fill, labels.dtype), padding)
            labels = labels.reshape(rows)
        return labels

    def for_kept_rows(self, per_row: Any) -> Any:
        """Takes a tree of numbers for each row at the start to those for the rows at the end."""

        def kept(each: jax.Array) -> jax.Array:
            for step in reversed(self.steps):
                if step.name == "slice":
                    starts, limits, strides = (
                        step.params[key] for key in ("start_indices", "limit_indices", "strides")
                    )
                    each = lax.slice(each, starts[:-1], limits[:-1], strides and strides[:-1])
                each = each.reshape(step.output.shape[:-1])
            return each

        return jax.tree.map(kept, per_row)


def _biased(node: Node) -> tuple[Value, Value] | None:
    """`(x, bias)` if the node adds one number a class to x."""
    for x, other in (node.inputs, node.inputs[::-1]) if node.name == "add" else ():
        bias, axes = unbroadcast(other)
        is_bias = x.shape == node.output.shape and axes == (len(x.shape) - 1,) and facts.number(other) is None
        if is_bias and (x.size > bias.size or unwidened(x).made_by("dot_general")):  # One row looks like a bias too.
            return x, unwidened(bias)
    return None


def _soft_cap(value: Value) -> tuple[Value, float] | None:
    """`(x, cap)` if the value is `cap * tanh(x / cap)`."""
    tanh, cap = _scaled(value)
    if not (node := tanh.made_by("tanh")) or not 0 < cap < math.inf or node.params.get("accuracy") is not None:
        return None
    x, inverse = _scaled(node.inputs[0])
    rounded = float(node.output.dtype.type(1 / cap))
    return (x, cap) if x.shape == value.shape and (math.isclose(inverse * cap, 1) or inverse == rounded) else None


def _scaled(value: Value) -> tuple[Value, float]:
    """The value as another times a constant."""
    while is_cast(value.node) and value.node:
        value = value.node.inputs[0]
    if node := value.made_by("mul", "div"):
        a, b = map(facts.number, node.inputs)
        if b or (a and node.name == "mul"):
            inner = unwidened(node.inputs[0 if b else 1])
            return inner, (b or a or 1) ** (1 if node.name == "mul" else -1)
    return value, 1.0


def _keeps_most_rows(node: Node) -> bool:
    """As `logits[:, :-1]` does. The other rows cost the kernel less than a copy would."""
    if node.name != "slice" or set(node.params["strides"] or [1]) != {1}:
        return False
    return node.inputs[0].shape[-1] == node.output.shape[-1] and 2 * node.output.size > node.inputs[0].size
