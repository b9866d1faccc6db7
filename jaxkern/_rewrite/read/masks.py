"""Reads what meets the scores of attention elementwise: a mask, a bias, or dropout's factor.

A program often broadcasts these to the scores' shape. Here they get back their own, and their structure.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._core.partition import vary_alike
from jaxkern._rewrite.graph import evaluate, facts, walks
from jaxkern._rewrite.graph.nodes import EINSUM, ELEMENTWISE, Mismatch, Node, Value
from jaxkern._rewrite.read import axes
from jaxkern._rewrite.read.axes import Order

_LOGICAL = frozenset({"and", "or", "not", "xor"})
_MAX_DEPTH = 16
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **facts.FOLDS,
    **{"ge": np.greater_equal, "le": np.less_equal, "min": np.minimum, "div": np.divide, "log": np.log},
    **{"not": np.invert, "or": np.bitwise_or, "xor": np.bitwise_xor},
}
_NEGATIONS = {"ge": "lt", "gt": "le", "le": "gt", "lt": "ge"}


class Term(NamedTuple):
    """A value whose axes are in this order. It has `operands` if an elementwise node makes it."""

    value: Value
    order: Order
    operands: "tuple[Term, ...]" = ()

    @classmethod
    def of(cls, value: Value, order: Order) -> "Term":
        return _read(value, order, itertools.count(), _MAX_DEPTH)

    @property
    def node(self) -> Node:
        assert self.value.node
        return self.value.node

    @property
    def varying(self) -> set[axes.Axis]:
        """The axes along which it may differ."""
        if self.operands:
            return set().union(*(each.varying for each in self.operands))
        return set() if facts.number(self.value) is not None else set(axes.finest(self._own_order))

    def inputs(self) -> Iterator[Value]:
        """What `evaluate` reads."""
        if self._is_recomputed:
            yield from (value for each in self.operands for value in each.inputs())
        elif facts.number(self.value) is None and not self.value.made_by("iota"):
            yield self.value

    def evaluate(self, arrays: Mapping[Value, jax.Array], dimensions: Sequence[Order]) -> jax.Array:
        """In these dimensions, each of size 1 if it does not vary along it."""
        value = self.value
        if self._is_recomputed:
            operands = jnp.broadcast_arrays(*(each.evaluate(arrays, dimensions) for each in self.operands))
            if self.node.name == "convert_element_type":
                return operands[0].astype(value.dtype)
            return evaluate.rebind(self.node, vary_alike(operands))[0]
        if facts.number(value) is not None:
            return jnp.full([1] * len(dimensions), np.reshape(value.constant, ()), value.dtype)
        array = lax.iota(value.dtype, axes.size(self._own_order)) if value.made_by("iota") else arrays[value]
        return axes.arranged(array, self._own_order, dimensions)

    def is_same(self, other: "Term") -> bool:
        return axes.finest(self.order) == axes.finest(other.order) and walks.same(self.value, other.value)

    @property
    def _own_order(self) -> Order:
        iota = self.value.made_by("iota")
        return axes.by_dimension(self.order, self.value.shape)[iota.params["dimension"]] if iota else self.order

    @property
    def _is_recomputed(self) -> bool:
        return bool(self.operands) and self.varying != set(axes.finest(self.order))


class Condition(NamedTuple):
    """A boolean term has this value."""

    term: Term
    holds: bool = True

    def evaluate(self, arrays: Mapping[Value, jax.Array], dimensions: Sequence[Order]) -> jax.Array:
        array = self.term.evaluate(arrays, dimensions)
        return array if self.holds else ~array

    def is_same(self, other: "Condition") -> bool:
        return self.holds == other.holds and self.term.is_same(other.term)


class Choice(NamedTuple):
    """One of two numbers, as a boolean term says. A constant has no term."""

    term: Term | None
    if_false: Any
    if_true: Any


def choice(term: Term) -> Choice | None:
    """The term as a function of one boolean array, if it is one."""
    if facts.number(term.value) is not None:
        number = np.reshape(term.value.constant, ())
        return Choice(None, number, number)
    if term.operands and (function := _FUNCTIONS.get(term.node.name)):
        found = list(filter(None, map(choice, term.operands)))
        terms = [each.term for each in found if each.term]
        is_integer_division = term.node.name == "div" and not jnp.issubdtype(term.value.dtype, jnp.floating)
        if len(found) == len(term.operands) and not is_integer_division and all(terms[0].is_same(x) for x in terms[1:]):
            with np.errstate(all="ignore"):
                numbers = [np.asarray(function(*(each[i] for each in found))).astype(term.value.dtype) for i in (1, 2)]
            return Choice(terms[0] if terms else None, *numbers)
    return Choice(term, np.False_, np.True_) if term.value.dtype == bool else None


def zero_or_number(term: Term) -> tuple[Condition, float] | None:
    """Where the term is zero and what it is elsewhere, if one boolean array decides between the two."""
    found = choice(term)
    if not found or not found.term or 0 not in (found.if_false, found.if_true):
        return None
    return Condition(found.term, bool(found.if_true == 0)), float(found.if_false + found.if_true)


def conjuncts(condition: Condition) -> list[Condition]:
    """Conditions that all hold exactly where this one does."""
    found = choice(condition.term)
    assert found
    if found.if_false == found.if_true or not (term := found.term):
        return [] if found.if_true == condition.holds else [condition]
    holds = bool(found.if_true == condition.holds)
    if term.operands and term.node.name == ("and" if holds else "or"):
        return [each for operand in term.operands for each in conjuncts(Condition(operand, holds))]
    return [Condition(term, holds)]


def window(condition: Condition, queries: Order, keys: Order) -> tuple[int | None, int | None] | None:
    """How many keys before and after a query's position it lets the query see, if that is all that it says."""
    term = condition.term
    if not term.operands or term.node.name not in _NEGATIONS:
        return None
    left, right = (_in_positions(each, queries, keys) for each in term.operands)
    if left is None or right is None:
        return None
    name = term.node.name if condition.holds else _NEGATIONS[term.node.name]
    per_query, per_key, offset = left - right if name in ("ge", "gt") else right - left
    offset -= name in ("gt", "lt")  # Now it says that per_query * query + per_key * key + offset >= 0.
    return {(1, -1): (None, int(offset)), (-1, 1): (int(offset), None)}.get((per_query, per_key))


def _in_positions(term: Term, queries: Order, keys: Order) -> np.ndarray | None:
    """Whole numbers a, b and c, if the term is `a * query + b * key + c` in a dtype that holds that exactly."""
    value, varying = term.value, term.varying
    if value.dtype not in (np.int32, np.int64, np.float32):
        return None
    if term.operands:
        parts = [_in_positions(each, queries, keys) for each in term.operands]
        is_linear = term.node.name in ("add", "sub", "neg", "convert_element_type")
        return _FUNCTIONS[term.node.name](*parts) if is_linear and all(each is not None for each in parts) else None
    if not varying:
        number = facts.number(value)
        return (
            np.array([0, 0, int(number)])
            if number is not None and number.is_integer() and abs(number) < 2**23
            else None
        )
    for i, sequence in enumerate(map(axes.finest, (queries, keys))):
        if tuple(axis for axis in axes.finest(term.order) if axis in varying) != sequence:
            continue
        if value.made_by("iota"):
            return np.eye(3, dtype=int)[i]
        if value.constant is not None and len(set(np.diff(numbers := facts.array(value).ravel())) - {1}) == 0:
            return np.eye(3, dtype=int)[i] + [0, 0, int(numbers[0])] if numbers[0] % 1 == 0 else None
    return None


def _read(value: Value, order: Order, count: Iterator[int], depth: int) -> Term:
    """`count` bounds the work, and `depth` the recursion."""
    try:
        while (node := value.node) and not value.marks and next(count) < walks.MAX_NODES:
            if facts.number(value) is not None:
                break
            if (inner := axes.before(node, order)) is not None:
                value, order = node.inputs[0], inner
            elif depth and node.name in ELEMENTWISE | _LOGICAL and EINSUM not in str(node.eqn.source_info.name_stack):
                orders = [axes.of_operand(order, value.shape, x.shape) for x in node.inputs]
                return Term(
                    value,
                    order,
                    tuple(_read(*pair, count, depth - 1) for pair in zip(node.inputs, orders, strict=True)),
                )
            else:
                break
    except Mismatch:  # It is still right as it stands, if not as small as it could be.
        pass
    return Term(value, order)
