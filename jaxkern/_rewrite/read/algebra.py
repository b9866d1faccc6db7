"""Works out, as polynomials, what a program computes from the rows of one array.

Rules compare these with their formula, so no spelling needs a rule of its own. A known value has the size of
the array, or one number for each of its rows. It keeps the rows in their order.
"""

import abc
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import (
    Mismatch,
    Node,
    Value,
    is_cast,
    is_narrowing,
    is_reshape,
    is_row_product,
    long_axes,
)
from jaxkern._rewrite.graph.walks import unbroadcast
from jaxkern._rewrite.read.polynomial import ZERO, Polynomial, polynomial

_MAX_TERMS = 32


class Quantity(NamedTuple):
    name: str
    per_row: bool  # Whether it is the same all along a row.
    argument: Any = None


X = Polynomial.of(Quantity("x", per_row=False))


class RowAlgebra(abc.ABC):
    """Follows `x` through every node that a rule covers. `form` is the polynomial of `x` itself.

    `others` are more arrays of its size to follow, with theirs.

    Attributes:
        known: The polynomial of each value that was reached, in the order of the program.
        roundings: For each of those, the casts to 16 bits that whole rows have been through on the way to it.
        failures: For each node that stopped it, why.
    """

    def __init__(self, x: Value, form: Polynomial = X, others: Mapping[Value, Polynomial] | None = None) -> None:
        self.x, self.width, self.rows = x, x.shape[-1], math.prod(x.shape[:-1])
        self.known: dict[Value, Polynomial] = {x: form, **(others or {})}
        self.roundings: dict[Value, frozenset[Node]] = dict.fromkeys(self.known, frozenset())
        self.failures: dict[Node, str] = {}
        self.operands: dict[Quantity, Value] = {}  # Arrays from elsewhere in the program.
        walks.downstream(list(self.known), self._learn)

    def _learn(self, node: Node) -> bool:
        if node.output in self.known:
            return False
        try:
            result = self.rule(node)
            if len(result.terms) > _MAX_TERMS or not all(math.isfinite(c) for _, c in result.terms):
                raise Mismatch("the arithmetic is too involved to follow")
        except Mismatch as mismatch:
            self.failures[node] = str(mismatch)
            return False
        own = [node] if is_narrowing(node) and self.is_full(node.output) else []
        inherited = (self.roundings.get(each, ()) for each in node.inputs if self.is_full(each))
        self.known[node.output], self.roundings[node.output] = result, frozenset(own).union(*inherited)
        return True

    @abc.abstractmethod
    def row_sum(self, product: Polynomial) -> Polynomial:
        """The sum along each row of a product of quantities that vary along it."""

    @abc.abstractmethod
    def external_operand(self, source: Value, per_row: bool) -> Polynomial:
        """An operand that is neither known nor a number. `source` has one entry, one a row, or `allows_axes`."""

    def allows_axes(self, axes: tuple[int, ...], result: Value) -> bool:
        """Whether an operand may vary along these axes of `result`, the last among them. One entry a column will do."""
        return axes == long_axes(result.shape)[-1:]

    def power(self, base: Polynomial, exponent: float) -> Polynomial:
        if base.number and (base.number > 0 or exponent == int(exponent)) and abs(exponent) <= 4:
            return polynomial(base.number**exponent)
        if exponent not in (1, 2):
            raise Mismatch(f"an intermediate is raised to the power {exponent:g}")
        return base * base if exponent == 2 else base

    def rule(self, node: Node) -> Polynomial:
        """The polynomial of the node's result. Subclasses add rules."""
        name = node.name
        if is_cast(node) or (is_reshape(node) and self.fits(node.output)):
            return self.known[node.inputs[0]]
        if name == "broadcast_in_dim" and self.is_full(node.output):
            if unbroadcast(node.output)[1] == long_axes(node.output.shape[:-1]) and not self.is_full(node.inputs[0]):
                return self.known[node.inputs[0]]
            raise Mismatch("a row's statistic is spread along another axis")
        if name == "reduce_sum" or is_row_product(node):
            return self.summed(node)
        if name in ("add", "sub", "mul", "div", "pow"):
            a, b = self.arguments(node)
            if name == "pow" and b.number is None:
                raise Mismatch("an exponent is not a constant")
            if name in ("add", "sub") and self._measures_rounding(node, a, b):
                raise Mismatch("an intermediate is combined with a rounded copy of itself")
            if name == "pow":
                return self.power(a, b.constant_term)
            return (
                a + b if name == "add" else a - b if name == "sub" else a * (b if name == "mul" else self.power(b, -1))
            )
        if name == "neg":
            return self.arguments(node)[0] * -1
        exponent = node.params.get("y") or {"square": 2, "sqrt": 0.5, "rsqrt": -0.5}.get(name)
        if exponent and name in ("integer_pow", "square", "sqrt", "rsqrt"):
            return self.power(self.arguments(node)[0], exponent)
        if name == "convert_element_type":
            raise Mismatch(f"an intermediate is cast to {node.output.dtype}")
        raise Mismatch(f"{name} is applied to an intermediate")

    def _measures_rounding(self, node: Node, a: Polynomial, b: Polynomial) -> bool:
        """As `y - y.astype(bfloat16)` does. Polynomials know no rounding, so theirs would cancel."""
        shared = dict(a.terms).keys() & dict(b.terms).keys()
        first, second = map(self.roundings.get, node.inputs)
        return first != second and any(_is_element(each) for monomial in shared for each, _ in monomial)

    def summed(self, node: Node) -> Polynomial:
        """For a node that sums along the rows."""
        first = node.inputs[0]
        if not self.is_full(first) or (node.name == "reduce_sum" and node.params["axes"] != (len(first.shape) - 1,)):
            raise Mismatch("a sum is over other axes than the last one alone")
        return self.sum_of(math.prod((self.argument(each, first) for each in node.inputs), start=polynomial(1.0)))

    def sum_of(self, summand: Polynomial) -> Polynomial:
        groups = summand.grouped(lambda quantity: not quantity.per_row).items()
        return sum((rest * (self.row_sum(each) if each.quantities else self.width) for each, rest in groups), ZERO)

    def arguments(self, node: Node) -> list[Polynomial]:
        """Of an elementwise node."""
        if not self.fits(node.output):
            raise Mismatch("a row's statistic is spread along another axis")
        return [self.argument(value, node.output) for value in node.inputs]

    def argument(self, value: Value, result: Value) -> Polynomial:
        """`value`, broadcast to the shape of `result`."""
        full, every = self.is_full(result), long_axes(result.shape)
        row_axes = every[:-1] if full else every
        if value in self.known:
            if long_axes(value.shape) not in (every, row_axes):
                raise Mismatch("a row's statistic is spread along another axis")
            return self.known[value]
        if (number := self.number(value)) is not None:
            return polynomial(number)
        source, axes = unbroadcast(value)
        if axes in ((), row_axes) or (full and self.allows_axes(axes, result)):
            return self.external_operand(source, per_row=axes in ((), row_axes))
        raise Mismatch(f"an intermediate is combined with an array of shape {source.shape}")

    def number(self, value: Value) -> float | None:
        """A finite constant. One that is the width, its root or their inverse, rounded to its dtype, is made exact."""
        if (number := facts.number(value)) is None or not math.isfinite(number):
            return None
        exact = (self.width**exponent for exponent in (1, -1, 0.5, -0.5))
        with np.errstate(over="ignore"):
            return next((each for each in exact if float(np.asarray(each).astype(value.dtype)) == number), number)

    def operand(self, source: Value, per_row: bool) -> Polynomial:
        quantity = Quantity("operand", per_row, source)
        self.operands[quantity] = source
        return Polynomial.of(quantity)

    def operands_of(self, polynomials: Iterable[Polynomial]) -> dict[Quantity, Value]:
        used = set().union(*(each.quantities for each in polynomials))
        return {quantity: value for quantity, value in self.operands.items() if quantity in used}

    def is_full(self, value: Value) -> bool:
        return value.size == self.x.size and value.shape[-1:] == (self.width,)

    def fits(self, value: Value) -> bool:
        return self.is_full(value) or value.size == self.rows

    def leak(self, results: Sequence[Value]) -> str | None:
        """`walks.leak`, for the nodes between x and the results."""
        return walks.leak(
            walks.upstream(results, lambda x: x in self.known and not _is_element(self.known[x].quantity)), results
        )


def _is_element(quantity: Any) -> bool:
    return bool(quantity) and quantity.name == X.quantity.name
