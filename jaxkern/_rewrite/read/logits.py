"""What a program does to its logits before it reads them, as far as a loss can take that in."""

import dataclasses
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax.reference import IGNORED, Loss
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import (
    ELEMENTWISE,
    FLOATS,
    Node,
    Value,
    is_cast,
    is_reshape,
    is_row_reshape,
    slice_index,
)

DROPPED_ROWS = "rows that the loss drops are not multiplied"
MOST_ROWS = 7 / 8  # If a slice keeps more, copying them out of a matmul's input costs about what the others do.
_PLAIN = Loss()


class LogitsPreprocessing(NamedTuple):
    """From `start` to a value: a bias, factors, a soft cap, a clip, casts, and steps that keep each row.

    It does not depend on what else reads the logits, so that all copies of a model get the same arithmetic.
    """

    start: Value
    loss: Loss = _PLAIN  # With the scale, the soft cap and the clip.
    bias: Value | None = None  # Added to a 16-bit start, before all else.
    steps: tuple[Node, ...] = ()  # The reshapes, slices of the rows and calls of `stop_gradient`, the last first.

    @classmethod
    def to(cls, value: Value, loss: Loss = _PLAIN, bias: Value | None = None) -> "LogitsPreprocessing":
        """The longest that goes before a reader with these settings and this bias of its own."""
        found, unbiased = cls(value, loss, bias), None
        for _ in range(walks.MAX_CHAIN):
            if not (longer := found._longer()):
                break
            unbiased, found = found if longer.bias is not found.bias else unbiased, longer
        if unbiased and found.bias:
            # In float32, cuBLAS adds a bias at no cost. In float16, a wider one's gradient would underflow.
            dtype = found.start.dtype
            return unbiased if dtype.itemsize != 2 or dtype == jnp.float16 != found.bias.dtype else found
        return found

    def _longer(self) -> "LogitsPreprocessing | None":
        """With one more step at its start."""
        value, loss, step = self.start, self.loss, self.start.node
        if not step or value.dtype not in FLOATS:
            return None
        if walks.unwidened(value) is not value:
            return self._replace(start=walks.unwidened(value))
        if is_row_reshape(step) or slices_rows(step) or (step.name == "stop_gradient" and not self.bias):
            return self._replace(start=step.inputs[0], steps=(*self.steps, step))
        if self.bias:
            return None
        if not loss.preprocesses and (clip := _clipped(value)):
            return self._replace(start=clip[0], loss=dataclasses.replace(loss, clip=clip[1], clips_nan=clip[2]))
        if not loss.clip and (biased := _biased(step)):
            return self._replace(start=biased[0], bias=biased[1])
        # The loss works these out in float32, so a rounding after one of them can go.
        if (
            not (step := walks.behind(value, is_cast).made_by("mul", "div", "tanh"))
            or step.inputs[0].shape != value.shape
        ):
            return None
        if step.name == "tanh":
            is_cap = loss.softcap is None and step.params.get("accuracy") is None
            return (
                self._replace(start=step.inputs[0], loss=dataclasses.replace(loss, softcap=loss.scale))
                if is_cap
                else None
            )
        if not 0 < (factor := facts.number(step.inputs[1]) or 0) < math.inf:
            return None
        scale = loss.scale * factor if step.name == "mul" else loss.scale / factor
        undoes = math.isclose(scale, 1) or (
            step.name == "mul" and factor == float(step.output.dtype.type(1 / loss.scale))
        )
        return self._replace(start=step.inputs[0], loss=dataclasses.replace(loss, scale=1.0 if undoes else scale))

    @property
    def kept_share(self) -> float:
        """Of the rows."""
        return math.prod(step.output.size / step.inputs[0].size for step in self.steps if step.name == "slice")

    @property
    def is_frozen(self) -> bool:
        return any(step.name == "stop_gradient" for step in self.steps)

    def ends(self) -> list[Node]:
        """All the nodes that read the logits at the start, or anything made of them element by element."""
        return walks.downstream(
            self.start, lambda node: node.name in ELEMENTWISE or is_reshape(node) or slices_rows(node)
        )

    def keeps_same_rows(self, other: "LogitsPreprocessing") -> bool:
        first, second = (
            [(x.inputs[0].shape, x.params) for x in each.steps if x.name == "slice"] for each in (self, other)
        )
        return first == second

    def changes(self, own: Loss) -> list[str]:
        """For `explain`: what it adds to a loss with these settings."""
        new = self.loss
        made = {
            f"soft cap of {new.softcap or 0:g}": new.softcap != own.softcap,
            f"factor of {new.scale:g}": new.scale != own.scale,
            f"clip at {new.clip or 0:g}": new.clip != own.clip,
        }
        return [f"{change} moved into the loss" for change, is_made in made.items() if is_made]

    def entering[T](self, arrays: T) -> T:
        """The arrays that make the logits, behind a `stop_gradient` if there is one on the way."""
        return lax.stop_gradient(arrays) if self.is_frozen else arrays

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

    def for_kept_rows[T](self, arrays: T) -> T:
        """Takes a tree of arrays whose leading axes are the rows at the start to those for the rows at the end."""

        def kept(each: jax.Array) -> jax.Array:
            rest = each.shape[len(self.start.shape) - 1 :]
            for step in reversed(self.steps):
                if step.name == "slice":
                    each = each[slice_index(step)[:-1]]
                each = each.reshape((*step.output.shape[:-1], *rest))
            return each

        return jax.tree.map(kept, arrays)


def _biased(node: Node) -> tuple[Value, Value] | None:
    """`(x, bias)` if the node adds one number a class to x."""
    if node.name != "add" or facts.number(node.inputs[1]) is not None:
        return None
    x, (bias, axes) = node.inputs[0], walks.unbroadcast(node.inputs[1])
    is_bias = x.shape == node.output.shape and axes == (len(x.shape) - 1,)
    is_logits = x.size > bias.size or walks.unwidened(x).made_by("dot_general")  # One row looks like a bias too.
    return (x, walks.unwidened(bias)) if is_bias and is_logits else None


def _clipped(value: Value) -> tuple[Value, float, bool] | None:
    """`(x, bound, False)` for `clip(x, -bound, bound)`. True is for `where(isnan(x), -bound, ...)` around that."""
    test = fill = None
    if (select := value.made_by("select_n")) and len(select.inputs) == 3:
        test, value, fill = select.inputs[0].made_by("ne"), select.inputs[1], facts.number(select.inputs[2])
    outer = value.made_by("min", "max")
    if not outer or not (inner := outer.inputs[0].made_by("max" if outer.name == "min" else "min")):
        return None
    bounds = {node.name: facts.number(node.inputs[1]) for node in (outer, inner)}
    x, bound = inner.inputs[0], bounds["min"] or 0
    if not 0 < bound < math.inf or bounds["max"] != -bound or x.shape != value.shape:
        return None
    if select and not (test and fill == -bound and {*map(walks.unwidened, test.inputs)} == {walks.unwidened(x)}):
        return None
    return x, bound, bool(select)


def slices_rows(node: Node) -> bool:
    """As `logits[:, :-1]` does."""
    is_slice = node.name == "slice" and set(node.params["strides"] or [1]) == {1}
    return is_slice and node.output.size > 0 and node.inputs[0].shape[-1] == node.output.shape[-1]
