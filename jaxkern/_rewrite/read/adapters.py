"""A low-rank adapter beside a matmul: `x @ w + scale * (dropout(x) @ a) @ b`, in any layout."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.lora import reference as lora
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import (
    FLOATS,
    OWN_ALGORITHM,
    Mismatch,
    Node,
    Value,
    arithmetic_obstacle,
    is_cast,
    is_rearrangement,
    is_view,
    names_algorithm,
)
from jaxkern._rewrite.read import axes
from jaxkern._rewrite.read.axes import Order

_MAX_SUMS = 3  # Before the adapter's: a bias, a residual stream, and one to spare.


class Parameters[T](NamedTuple):
    """An adapter's own arrays."""

    a: T
    b: T
    keep: T | None
    factors: list[T]  # Numbers, from the sum back to x.
    biases: list[T]


class _Bias(NamedTuple):
    order: Order
    factors: int  # How many of the factors apply to it.
    is_before_b: bool


@dataclasses.dataclass
class Adapted:
    """`add` sums the matmul `dot` and its adapter. `main` is its operand that comes from `dot`.

    Attributes:
        side: Which operand of `dot` is the matrix.
        steps: The nodes from `dot` to `main`. They may add the matmul's `bias`, and `terms` such as a residual stream.
        tail: The nodes after `add`, if that bias comes there.
        branch: The adapter's nodes, from its first matmul on.
        input_steps: Those before that matmul, such as dropout.
        orders: Of x, the matrix, the adapter's arrays and the sum, by name.
    """

    add: Node
    main: Value
    dot: Node
    side: int
    steps: list[Node]
    rows: list[Order] = dataclasses.field(default_factory=list)
    width: Order = ()
    columns: Order = ()
    rank: Order = ()
    orders: dict[str, Order] = dataclasses.field(default_factory=dict)
    bias: Value | None = None
    tail: list[Node] = dataclasses.field(default_factory=list)
    terms: list[axes.Operand] = dataclasses.field(default_factory=list)
    branch: list[Node] = dataclasses.field(default_factory=list)
    input_steps: list[Node] = dataclasses.field(default_factory=list)
    values: dict[str, Value] = dataclasses.field(default_factory=dict)
    factors: list[tuple[Value, int]] = dataclasses.field(default_factory=list)  # Each with its exponent.
    biases: list[tuple[Value, _Bias]] = dataclasses.field(default_factory=list)

    @classmethod
    def summed_by(cls, add: Node) -> "Adapted | None":
        if add.name != "add" or add.output.dtype not in FLOATS or not add.output.size:
            return None
        for main, other in (add.inputs, add.inputs[::-1]):
            if main.shape != other.shape or not _leads_to_matmul(other):
                continue
            for (dot, *steps), side in itertools.product(_paths(main, _MAX_SUMS), (1, 0)):
                try:
                    found = cls(add, main, dot, side, steps)
                    found._read_matmul()
                    found._read_branch(other)
                    found._read_tail()
                except Mismatch:
                    continue
                return found
        return None

    @classmethod
    def around(cls, dot: Node) -> "Adapted | None":
        """The one that this matmul is any part of."""
        node = dot
        for _ in range(walks.MAX_CHAIN):
            if len(node.outputs) != 1 or len(node.output.users) != 1:
                return None
            (node,) = node.output.users
            if (found := cls.summed_by(node)) and dot in found.nodes:
                return found
            if not (is_rearrangement(node) or node.name in ("add", "mul", "div", "dot_general")):
                return None
        return None

    @property
    def x(self) -> Value:
        return self.dot.inputs[1 - self.side]

    @property
    def matrix(self) -> Value:
        return self.dot.inputs[self.side]

    @property
    def result(self) -> Value:
        return [self.add, *self.tail][-1].output

    @property
    def nodes(self) -> list[Node]:
        return [self.dot, *self.steps, *self.branch, self.add]

    @property
    def parameters(self) -> Parameters[Value]:
        factors, biases = ([value for value, _ in each] for each in (self.factors, self.biases))
        return Parameters(self.values["a"], self.values["b"], self.values.get("keep"), factors, biases)

    @property
    def transposed(self) -> bool:
        """Whether the matrix has its columns first."""
        stored = walks.chain(self.matrix, lambda node: node.name == "transpose")
        order = functools.reduce(lambda order, node: axes.before(node, order) or (), stored, self.orders["matrix"])
        return axes.finest(order) == axes.joined([self.columns, self.width]) != axes.joined([self.width, self.columns])

    @property
    def is_wide(self) -> bool:
        """Whether the program goes on with more bits of the sum than the matmul's result has."""
        casts = [user for user in self.add.output.users if is_cast(user) and user.output.dtype == self.x.dtype]
        return self.add.output.dtype != self.x.dtype and len(casts) < len(self.add.output.users)

    def obstacle(self) -> str | None:
        """Why the sum cannot be one contraction in x's dtype, if it cannot."""
        dtype, dots = self.x.dtype, [node for node in self.nodes if node.name == "dot_general"]
        if reason := arithmetic_obstacle(self.dot, self.side):
            return reason
        if any(map(names_algorithm, dots)):
            return OWN_ALGORITHM
        for dot in dots:
            is_precise = set(dot.params["precision"] or ()) - {lax.Precision.DEFAULT}
            if is_precise and any(x.dtype != dtype for x in dot.inputs):
                return f"the adapter asks for a high precision, and the fused matmul would cast it to {dtype}"
        return walks.leak(self.nodes, [self.add.output])

    def as_rows(self, x: jax.Array, name: str = "x") -> jax.Array:
        return axes.arranged(x, self.orders[name], [*self.rows, self.width], full=True)

    def as_matrix(self, matrix: jax.Array) -> jax.Array:
        return axes.arranged(matrix, self.orders["matrix"], [self.width, self.columns][:: -1 if self.transposed else 1])

    def adapter(self, arrays: Parameters[jax.Array]) -> tuple[lora.Adapter, jax.Array | None]:
        """The adapter, and what its biases add to each column."""
        factors = [
            lax.integer_pow(x.astype(jnp.float32).reshape(()), exponent)
            for x, (_, exponent) in zip(arrays.factors, self.factors, strict=True)
        ]
        a = axes.arranged(arrays.a, self.orders["a"], [self.width, self.rank]).astype(jnp.float32)
        b = axes.arranged(arrays.b, self.orders["b"], [self.rank, self.columns]).astype(jnp.float32)
        biases = []
        for x, (_, bias) in zip(arrays.biases, self.biases, strict=True):
            x = axes.arranged(x, bias.order, [self.rank if bias.is_before_b else self.columns], full=True)
            x = functools.reduce(jnp.multiply, factors[: bias.factors], x.astype(jnp.float32))
            biases.append(jnp.sum(x[:, None] * b, axis=0) if bias.is_before_b else x)
        keep = None if arrays.keep is None else self.as_rows(arrays.keep, "keep")
        adapter = lora.Adapter(functools.reduce(jnp.multiply, factors, a), b, keep)
        return adapter, functools.reduce(lax.add, biases) if biases else None

    def finished(self, y: jax.Array, bias: jax.Array | None, terms: list[jax.Array]) -> jax.Array:
        """The sum, from the adapted matmul's result in rows and columns. `bias` is the adapter's."""
        dimensions = axes.by_dimension(self.orders["sum"], self.add.output.shape)
        y = y.astype(self.add.output.dtype)
        y = axes.arranged(y if bias is None else y + bias.astype(y.dtype), self._result_order, dimensions)
        for x, term in zip(terms, self.terms, strict=True):
            y += axes.arranged(x, term.order, dimensions).astype(y.dtype)
        return y

    @property
    def _result_order(self) -> Order:
        return axes.joined([*self.rows, self.columns])

    def _read_matmul(self) -> None:
        contracted, batch = self.dot.params["dimension_numbers"]
        if batch[0]:
            raise Mismatch
        of_x, of_matrix = (list(map(axes.new, each.shape)) for each in (self.x, self.matrix))
        for i, j in zip(contracted[1 - self.side], contracted[self.side], strict=True):
            of_matrix[j] = of_x[i]
        self.rows = [each for i, each in enumerate(of_x) if i not in contracted[1 - self.side]]
        self.width = axes.joined(of_x[i] for i in sorted(contracted[1 - self.side]))
        self.columns = axes.joined(each for j, each in enumerate(of_matrix) if j not in contracted[self.side])
        order = self._result_order if self.side else axes.joined([self.columns, *self.rows])
        value = self.dot.output
        for node in self.steps:
            if node.name == "add":
                term = axes.spread(node.inputs[node.inputs[0] is value], order, value)
                if self._is_bias(term):
                    self.bias = term.value
                else:
                    self.terms.append(term)
            order, value = axes.following(node, order), node.output
        self.orders |= {"x": axes.joined(of_x), "matrix": axes.joined(of_matrix), "sum": order}

    def _read_tail(self) -> None:
        value, tail = self.add.output, list[Node]()
        while len(value.users) == 1 and not value.pinned and is_view(user := next(iter(value.users))):
            value, tail = user.output, [*tail, user]
        add, *others = value.users
        if add.name == "add" and add.inputs[0] is value and add.output.shape == value.shape:
            with contextlib.suppress(Mismatch):
                term = axes.spread(add.inputs[1], self.orders["sum"], value)
                if self._is_bias(term) and not others and not value.pinned and term.value is not value:
                    self.bias, self.tail = term.value, [*tail, add]

    def _is_bias(self, term: axes.Operand) -> bool:
        """Whether cuBLAS could add it to the matmul."""
        is_first = not self.bias and not self.terms
        return is_first and term.value.dtype == self.x.dtype and axes.finest(term.order) == axes.finest(self.columns)

    def _read_branch(self, value: Value) -> None:
        """From the sum back to x."""
        dot, order = self._back_to_matmul(value, self.orders["sum"], self.columns)
        side, of_b, of_reduced = _free_axes(dot, order, self.columns)
        summed = dot.params["dimension_numbers"][0]
        for i, j in zip(summed[1 - side], summed[side], strict=True):
            of_reduced[i] = of_b[j] = axes.new(dot.inputs[side].shape[j])
            self.rank += of_b[j]
        self.values["b"], self.orders["b"] = dot.inputs[side], axes.joined(of_b)

        dot, order = self._back_to_matmul(dot.inputs[1 - side], axes.joined(of_reduced), self.rank)
        side, of_a, expected = _free_axes(dot, order, self.rank)
        of_x = axes.by_dimension(self._read_input(dot.inputs[1 - side]), dot.inputs[1 - side].shape)
        summed = dot.params["dimension_numbers"][0]
        for i, j in zip(summed[1 - side], summed[side], strict=True):
            expected[i] = of_a[j] = of_x[i]
        if axes.joined(expected) != axes.joined(of_x):
            raise Mismatch
        self.values["a"], self.orders["a"] = dot.inputs[side], axes.joined(of_a)

    def _back_to_matmul(self, value: Value, order: Order, columns: Order) -> tuple[Node, Order]:
        for node in walks.chain(value, _is_step):
            self.branch.append(node)
            if node.name == "add":
                bias = axes.spread(node.inputs[1], order, node.output)
                if not set(axes.finest(bias.order)) <= set(axes.finest(columns)):
                    raise Mismatch
                self.biases.append((bias.value, _Bias(bias.order, len(self.factors), "b" in self.values)))
            elif node.name in ("mul", "div"):
                self._take_factor(node)
            value, order = node.inputs[0], axes.preceding(node, order)
        if not (dot := value.made_by("dot_general")) or dot.params["dimension_numbers"][1][0]:
            raise Mismatch
        self.branch.append(dot)
        return dot, order

    def _read_input(self, value: Value) -> Order:
        """The order of the array that `a` multiplies, which has to be x."""
        sources = {self.x: self.orders["x"]}
        for node in walks.chain(self.x, is_rearrangement):
            sources[node.inputs[0]] = axes.preceding(node, sources[node.output])
        steps: list[tuple[Node, Value | None]] = []
        while not (source := next((each for each in sources if walks.same(each, value)), None)):
            if not value.node or len(steps) == walks.MAX_CHAIN:
                raise Mismatch
            node = value.node
            value, keep = _dropout(node) or (node.inputs[0] if is_rearrangement(node) or _scales(node) else None, None)  # type: ignore[assignment]
            if not value:
                raise Mismatch
            steps.append((node, keep))
        order = sources[source]
        for node, keep in reversed(steps):
            if keep and "keep" in self.values:
                raise Mismatch
            if keep:
                self.values["keep"], self.orders["keep"] = axes.spread(keep, order, node.output)
            elif _scales(node):
                self._take_factor(node)
            order = axes.following(node, order)
        self.input_steps = [node for node, _ in steps]
        return order

    def _take_factor(self, node: Node) -> None:
        self.factors.append((walks.unbroadcast(node.inputs[1])[0], 1 if node.name == "mul" else -1))


def _scales(node: Node) -> bool:
    is_product = node.name in ("mul", "div") and node.inputs[0].shape == node.output.shape
    return is_product and walks.unbroadcast(node.inputs[1])[0].size == 1


def _is_step(node: Node) -> bool:
    return is_rearrangement(node) or _scales(node) or (node.name == "add" and node.inputs[0].shape == node.output.shape)


def _leads_to_matmul(value: Value) -> bool:
    """Whether it is a matmul of a matmul's result. That rules out most sums at once."""
    dot = walks.behind(value, _is_step).made_by("dot_general")
    return bool(dot) and any(walks.behind(x, _is_step).made_by("dot_general") for x in dot.inputs)  # type: ignore[union-attr]


def _paths(value: Value, sums: int) -> Iterator[list[Node]]:
    """Each chain from a matmul to the value that only moves and adds, and that nothing else reads."""
    steps = walks.chain(value, is_rearrangement)[::-1]
    start = steps[0].inputs[0] if steps else value
    if dot := start.made_by("dot_general"):
        yield [dot, *steps]
    elif sums and (add := start.made_by("add")) and len(start.users) == 1:
        for x in (x for x in add.inputs if x.shape == start.shape and add.inputs[0] is not add.inputs[1]):
            yield from ([*path, add, *steps] for path in _paths(x, sums - 1))


def _free_axes(dot: Node, order: Order, columns: Order) -> tuple[int, list[Order], list[Order]]:
    """Which operand gives the result its `columns`, the axes in each of its dimensions, and those of the other."""
    contracted, dimensions = dot.params["dimension_numbers"][0], iter(axes.by_dimension(order, dot.output.shape))
    operands = [
        [() if i in summed else next(dimensions) for i in range(len(x.shape))]
        for x, summed in zip(dot.inputs, contracted, strict=True)
    ]
    for side in (1, 0):
        if set(axes.joined(operands[side])) == set(axes.finest(columns)):
            return side, operands[side], operands[1 - side]
    raise Mismatch


def _dropout(node: Node) -> tuple[Value, Value] | None:
    """`(x, keep)` if the node zeroes x where a boolean array is false."""
    if node.name == "select_n" and len(node.inputs) == 3 and facts.number(node.inputs[1]) == 0:
        return (node.inputs[2], node.inputs[0]) if node.inputs[0].dtype == bool else None
    for x, mask in (node.inputs, node.inputs[::-1]) if node.name == "mul" else ():
        cast = mask.made_by("convert_element_type")
        if cast and cast.inputs[0].dtype == bool and x.shape == node.output.shape:
            return x, cast.inputs[0]
    return None
