"""A matmul, with what is done to its columns before anything else reads them."""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._rewrite.graph import checkpoints, facts, walks
from jaxkern._rewrite.graph.evaluate import rebind
from jaxkern._rewrite.graph.graph import Context
from jaxkern._rewrite.graph.nodes import (
    Node,
    Value,
    arithmetic_obstacle,
    is_cast,
    is_matmul,
    is_rearrangement,
    is_reshape,
    long_axes,
    slice_indices,
)
from jaxkern._rewrite.read.adapters import Adapted

type Axes = tuple[int, ...]
type Change = Callable[[jax.Array, int], jax.Array]  # Of an array's columns, which lie along this axis.


SAVED = "it is under a jax.checkpoint with a policy that saves matmuls, which the kernel would not store"


class Operands[T](NamedTuple):
    x: T
    matrix: T
    bias: T | None


@dataclasses.dataclass(frozen=True)
class Contraction:
    """`scale * (x @ matrix) + bias + addends`. The matrix's free axes are the columns, and all others the rows.

    Attributes:
        side: Which of `dot`'s operands is the matrix.
        steps: The casts, reshapes, transposes, factors and sums after it, each with the columns' axes in its result.
        adapted: A low-rank adapter that can join the matmul's sum.
        addends: Any other terms.
    """

    dot: Node
    side: int
    steps: tuple[tuple[Node, Axes], ...] = ()
    scale: float = 1.0
    bias: Value | None = None
    addends: tuple[Value, ...] = ()
    adapted: Adapted | None = None

    @classmethod
    def of(cls, value: Value) -> "Contraction | None":
        """The one that gives `value`, with the last axis among its columns, if nothing else reads it on the way."""
        steps: list[tuple[Node, Value]] = []
        last = len(value.shape) - 1
        while (node := value.node) and not is_matmul(node) and len(steps) < walks.MAX_CHAIN:
            if not (value := _main_operand(node)) or len(value.users) > 1:  # type: ignore[assignment]
                return None
            last = node.params["permutation"][last] if node.name == "transpose" else last
            last = len(value.shape) - 1 if is_reshape(node) else last
            steps.insert(0, (node, value))
        if not node or not is_matmul(node) or node.name != "dot_general":
            return None
        found = next((each for side in (1, 0) if last in (each := cls(node, side)).column_axes), None)
        for step in steps:
            found = found and found._then(*step)
        return found

    def _then(self, node: Node, operand: Value) -> "Contraction | None":
        axes, shape, found = self.column_axes, node.output.shape, self
        other = next((x for x in node.inputs if x is not operand), operand)
        if node.name == "transpose":
            places = tuple(node.params["permutation"].index(axis) for axis in axes)
            axes = places if places == tuple(sorted(places)) else ()
        elif is_reshape(node):
            first = next((i for i in reversed(range(len(shape))) if math.prod(shape[i:]) == self.columns), len(shape))
            axes = tuple(range(first, len(shape))) if axes[0] + len(axes) == len(operand.shape) else ()
        elif node.name in ("mul", "div") and not (self.bias or self.addends or self.adapted):
            factor = (facts.number(other) or 1) ** (1 if node.name == "mul" else -1)
            found = dataclasses.replace(self, scale=self.scale * factor)
        elif node.name == "add":
            term, along = walks.unbroadcast(other)
            adapted = None if self.adapted else Adapted.summed_by(node)
            if adapted and (adapted.dot, adapted.side) == (self.dot, self.side) and not adapted.obstacle():
                found = dataclasses.replace(self, adapted=adapted)
            elif along == tuple(axis for axis in axes if shape[axis] != 1) and not self.bias:
                found = dataclasses.replace(self, bias=term)
            else:
                found = dataclasses.replace(self, addends=(*self.addends, other))
        elif not is_cast(node):
            return None
        return dataclasses.replace(found, steps=(*self.steps, (node, axes))) if axes else None

    @property
    def nodes(self) -> list[Node]:
        return [self.dot, *(node for node, _ in self.steps)]

    @property
    def result(self) -> Value:
        return self.nodes[-1].output

    @property
    def x(self) -> Value:
        return self.dot.inputs[1 - self.side]

    @property
    def matrix(self) -> Value:
        """Before any `.T`."""
        given = self.dot.inputs[self.side]
        return move.inputs[0] if (move := given.made_by("transpose")) and len(given.shape) == 2 else given

    @property
    def operands(self) -> Operands[Value]:
        return Operands(self.x, self.matrix, self.bias and walks.unwidened(self.bias))

    @property
    def can_evaluate(self) -> bool:
        return not (self.adapted or self.addends)

    @property
    def batch_axes(self) -> Axes:
        """Of the matrix."""
        return self._matrix_axes[1]

    @property
    def summed_axes(self) -> tuple[Axes, Axes]:
        """x's, and the matrix's that they meet."""
        return tuple(self._dimension_numbers[0][1 - self.side]), self._matrix_axes[0]

    @property
    def columns(self) -> int:
        return math.prod(self.matrix.shape[axis] for axis in self._matrix_axes[2])

    @property
    def column_axes(self) -> Axes:
        """Of the result."""
        if self.steps:
            return self.steps[-1][1]
        count = len(self._matrix_axes[2])
        first = len(self.dot.output.shape) - count if self.side else len(self.batch_axes)
        return tuple(range(first, first + count))

    @property
    def transposed(self) -> bool:
        """Whether the matrix's columns are its leading axes."""
        free = self._matrix_axes[2]
        return free == tuple(range(len(free)))

    @property
    def _dimension_numbers(self) -> lax.DotDimensionNumbers:
        return self.dot.params["dimension_numbers"]

    @property
    def _matrix_axes(self) -> tuple[Axes, Axes, Axes]:
        """The contracted, the batch and the free ones."""
        flip = self.matrix is not self.dot.inputs[self.side]
        contracted, batch = (tuple(1 - a if flip else a for a in each[self.side]) for each in self._dimension_numbers)
        free = (axis for axis in range(len(self.matrix.shape)) if axis not in (*contracted, *batch))
        return contracted, batch, tuple(free)

    def obstacle(self, *, takes_terms: bool = False) -> str | None:
        """Why an op that computes `x @ matrix + bias` cannot take it over, if it cannot.

        One that `takes_terms` also adds an adapter, and arrays that lie in memory as the matmul's result does.
        """
        if self.batch_axes:
            return "its matrices have a batch axis, such as experts, and the fused matmul takes one for all rows"
        if self.adapted and not takes_terms:
            return "its matmul has an adapter"
        is_full = all(walks.unbroadcast(each)[0].size == self.result.size for each in self.addends)
        is_in_order = self.side and all(node.name != "transpose" for node in self.nodes)
        if self.addends and not (takes_terms and is_full and is_in_order):
            return "a matmul has an added term that is no `x @ a @ b` of its own input; add it outside the op"
        if self.scale != 1:
            return f"a matmul's result is scaled by {self.scale:g}; scale its matrix instead"
        if self.summed_axes[0] != (len(self.x.shape) - 1,) or self._moves_rows:
            return "a matmul sums over other axes than its input's last, or reorders the rows; transpose outside the op"
        return arithmetic_obstacle(self.dot, self.side)

    def drawback(self) -> str | None:
        """Why an op that takes it over would cost more, if it would."""
        if facts.split(self.x):
            return "its input's last axis is split over devices, and the kernel would have it gathered"
        return None

    def saved(self, context: Context) -> str | None:
        """Why the matmul's result has to exist, if a checkpoint wants it."""
        return SAVED if checkpoints.saves(context.policies, self.dot.eqn) else None

    @property
    def _moves_rows(self) -> bool:
        orders = (_row_order(node, axes) for node, axes in self.steps if node.name == "transpose")
        return any(order != sorted(order) for order in orders)

    def flattened(self, arrays: Operands[jax.Array], change: Change = lambda x, _: x) -> Operands[jax.Array]:
        """With the columns as one axis, after `change`: the matrix's first if `transposed`, and else its last."""
        (x, matrix, bias), free = arrays, self._matrix_axes[2]
        if self.transposed:
            matrix = change(lax.collapse(matrix, 0, len(free)), 0)
        else:
            first = matrix.ndim - len(free)
            matrix = change(lax.collapse(jnp.moveaxis(matrix, free, range(first, matrix.ndim)), first), first)
        return Operands(x, matrix, None if bias is None else change(bias.ravel(), 0))

    def evaluate(self, arrays: Operands[jax.Array], change: Change) -> jax.Array:
        """The result after `change` of its columns, which are its last axis here."""
        (x, matrix, bias), (contracted, batch, free) = self.flattened(arrays, change), self._matrix_axes
        others = [axis for axis in range(len(self.matrix.shape)) if axis not in free]
        numbers = tuple(
            (tuple(given[1 - self.side]), tuple(others.index(axis) + self.transposed for axis in own))
            for given, own in zip(self._dimension_numbers, (contracted, batch), strict=True)
        )
        keeps_sharding = self.side == 1 and len(free) == 1
        changed = {"dimension_numbers": numbers} | ({} if keeps_sharding else {"out_sharding": None})
        if not self.side and isinstance(precision := self.dot.params["precision"], tuple):
            changed["precision"] = precision[::-1]
        (y,) = rebind(self.dot, [x, matrix], self.dot.params | changed)
        for node, axes in self.steps:
            if node.name == "transpose":
                order = _row_order(node, axes)
                y = y.transpose(*map(sorted(order).index, order), y.ndim - 1)
            elif is_reshape(node):
                y = y.reshape(*node.output.shape[: axes[0]], y.shape[-1])
            elif node.name == "add" and bias is not None:
                y += lax.broadcast_to_rank(bias.astype(y.dtype), y.ndim)
            else:
                (y,) = rebind(node, [y, *(jnp.asarray(facts.number(x), y.dtype) for x in node.inputs[1:])])
        return y


class Part(NamedTuple):
    """Some of a contraction's columns: a slice of each of their axes."""

    of: Contraction
    slices: tuple[slice, ...]

    @classmethod
    def giving(cls, value: Value) -> "Part | None":
        """For a result of a split, a slice or an unstack that keeps every row."""
        if not (node := value.made_by("split", "slice", "unstack")) or not (whole := Contraction.of(node.inputs[0])):
            return None
        shape, index = node.inputs[0].shape, slice_indices(value)
        rows = (axis for axis in range(len(shape)) if axis not in whole.column_axes)
        keeps_rows = all(len(range(shape[axis])[index[axis]]) == shape[axis] for axis in rows)
        return cls(whole, tuple(index[axis] for axis in whole.column_axes)) if keeps_rows else None

    @classmethod
    def whole(cls, of: Contraction) -> "Part":
        return cls(of, (slice(None),) * len(of.column_axes))

    @property
    def shape(self) -> tuple[int, ...]:
        """Of its columns."""
        return tuple(len(range(size)[each]) for size, each in zip(self._sizes, self.slices, strict=True))

    @property
    def is_row_major(self) -> bool:
        """Whether each row's columns lie side by side."""
        axes = [axis for axis, size in zip(self.of.column_axes, self.shape, strict=True) if size != 1]
        rows = set(long_axes(self.of.result.shape)) - set(self.of.column_axes)
        return max(rows, default=-1) < min(axes, default=math.inf)

    @property
    def _sizes(self) -> tuple[int, ...]:
        return tuple(self.of.result.shape[axis] for axis in self.of.column_axes)

    def cut(self, array: jax.Array, axis: int) -> jax.Array:
        """A `Change` that takes these columns."""
        if self.shape == self._sizes:
            return array
        before, after = array.shape[:axis], array.shape[axis + 1 :]
        return array.reshape(*before, *self._sizes, *after)[(*[slice(None)] * axis, *self.slices)].reshape(
            *before, -1, *after
        )

    def evaluate(self, arrays: Operands[jax.Array]) -> jax.Array:
        """With its axes as in the whole."""
        y = self.of.evaluate(arrays, self.cut)
        return jnp.moveaxis(y.reshape(*y.shape[:-1], *self.shape), range(-len(self.shape), 0), self.of.column_axes)


def _main_operand(node: Node) -> Value | None:
    """The operand of a step that comes from the matmul. Of two matmuls in a sum, it is the adapted or larger one."""
    if is_rearrangement(node):
        return node.inputs[0]
    if node.name in ("mul", "div") and facts.number(node.inputs[1]) and node.inputs[0].shape == node.output.shape:
        return node.inputs[0]
    if node.name != "add" or facts.number(node.inputs[1]) is not None:
        return None
    if adapted := Adapted.summed_by(node):
        return adapted.main

    def work(x: Value) -> int:
        dot = walks.behind(x, lambda step: is_rearrangement(step) or walks.is_bias_add(step)).node
        return dot.inputs[0].size * dot.inputs[1].size if dot and is_matmul(dot) else 0

    return max((x for x in node.inputs if x.shape == node.output.shape), key=work, default=None)


def _row_order(transpose: Node, column_axes: Axes) -> list[int]:
    return [axis for place, axis in enumerate(transpose.params["permutation"]) if place not in column_axes]
