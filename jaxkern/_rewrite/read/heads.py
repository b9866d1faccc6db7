"""Follows each element of a head through slices, joins, updates and products with tables, to see if it is rotated."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_view, slice_index
from jaxkern._rewrite.graph.walks import same, unbroadcast

_MAX_NODES = 48


class Term(NamedTuple):
    """`sign * x[column]`, times `part(table)[entry]` if there is a table. Entries count through the trailing axes."""

    sign: int
    column: int
    table: int | None = None  # An index into `Heads.tables`.
    entry: int = 0
    part: str = "real"


class Element(NamedTuple):
    real: frozenset[Term]
    imag: frozenset[Term] = frozenset()


_EXTERNAL = Element(frozenset({Term(1, -1)}))  # Of another array. No rotation has that column.


class Heads:
    """The leading axes are all of x's but the last. Known values keep those, and may arrange the rest in any way.

    Attributes:
        known: For each value that was reached, an array of `Element`s in the shape of its trailing axes.
    """

    def __init__(self, x: Value) -> None:
        self.lead, self.tables = x.shape[:-1], list[Value]()
        self.known = {x: _array([Element(frozenset({Term(1, i)})) for i in range(x.shape[-1])], x.shape[-1:])}
        walks.downstream(x, self._learn)

    def _learn(self, node: Node) -> bool:
        if len(self.known) > _MAX_NODES or any(value.shape[: len(self.lead)] != self.lead for value in node.outputs):
            return False
        try:
            self.known |= zip(node.outputs, self._rule(node), strict=True)
        except Mismatch:
            return False
        return True

    def _rule(self, node: Node) -> list[np.ndarray]:
        name, params, rank = node.name, node.params, len(self.lead)
        given = [self.known.get(value) for value in node.inputs]
        shape = node.output.shape[rank:]
        if name == "mul" and sum(each is None for each in given) == 1:
            x, table = node.inputs if given[1] is None else node.inputs[::-1]
            return [self._times(np.broadcast_to(self.known[x], shape), table)]
        if name == "select_n" and (which := facts.trailing(node.inputs[0], rank)) is not None:
            if any(each is None or each.shape != shape for each in given[1:]):
                raise Mismatch
            return [np.choose(np.broadcast_to(which, shape).astype(int), given[1:], mode="clip")]  # type: ignore[arg-type]
        if name in ("scatter", "dynamic_update_slice"):
            index, update = (_scattered if name == "scatter" else _updated_slice)(node, rank)
            updated = _array([_EXTERNAL] * math.prod(shape), shape) if given[0] is None else given[0].copy()
            if update not in self.known or updated[index].shape != self.known[update].shape:
                raise Mismatch
            updated[index] = self.known[update]
            return [updated]
        if any(each is None for each in given):
            raise Mismatch
        arrays: Any = given
        first = arrays[0]

        def axis(key: str) -> int:
            if params[key] < rank:
                raise Mismatch
            return params[key] - rank

        to_complex = name == "convert_element_type" and node.output.dtype == jnp.promote_types(
            node.inputs[0].dtype, "F"
        )
        if is_view(node) or to_complex:
            return [first.reshape(shape)]
        if name == "slice":
            return [first[(*slice_index(node)[rank:], ...)]]
        if name in ("split", "unstack"):
            sizes = params["sizes"] if name == "split" else [1] * len(node.outputs)
            parts = np.split(first, np.cumsum(sizes)[:-1], axis("axis"))
            return [part.reshape(value.shape[rank:]) for part, value in zip(parts, node.outputs, strict=True)]
        if name in ("concatenate", "stack"):
            return [np.stack(arrays, axis("axis")) if name == "stack" else np.concatenate(arrays, axis("dimension"))]
        if name == "rev" and min(params["dimensions"]) >= rank:
            return [np.flip(first, tuple(each - rank for each in params["dimensions"]))]
        if name in _ELEMENT_RULES and all(each.shape == shape for each in arrays):
            return [_array(list(map(_ELEMENT_RULES[name], *(each.flat for each in arrays))), shape)]
        raise Mismatch

    def _times(self, elements: np.ndarray, table: Value) -> np.ndarray:
        shape, is_number = elements.shape, table.constant is not None and np.size(table.constant) == 1
        constant = np.ravel(table.constant)[0] if is_number else facts.trailing(table, len(self.lead))
        if constant is not None and np.isin(constant, [*_CONSTANT_FACTORS] if is_number else [1, -1]).all():
            pairs = zip(np.broadcast_to(constant, shape).flat, elements.flat, strict=True)
            return _array([_CONSTANT_FACTORS[complex(factor)](each) for factor, each in pairs], shape)
        sign, table = _without_signs(table)
        has_factor = any(term.table is not None for each in elements.flat for term in each.real | each.imag)
        if not table.shape or has_factor:
            raise Mismatch
        if (index := next((i for i, other in enumerate(self.tables) if same(table, other)), None)) is None:
            index = len(self.tables)
            self.tables.append(table)
        trailing = table.shape[len(self.lead) :]
        entries = np.arange(math.prod(trailing)).reshape(trailing)
        signs = np.full(trailing, sign)
        if len(trailing) == 1 and _has_opposite_halves(table):
            signs, entries = np.where(entries < len(entries) // 2, sign, -sign), entries % (len(entries) // 2)
        elif len(trailing) == 1 and (interleaved := facts.interleaved(table)) is not None:
            entries = entries // 2 * 2 if interleaved else entries % (len(entries) // 2)

        def product(element: Element, entry: np.integer, sign: np.integer) -> Element:
            def times(terms: frozenset[Term], part: str, factor: int = 1) -> frozenset[Term]:
                return frozenset(Term(t.sign * int(sign) * factor, t.column, index, int(entry), part) for t in terms)

            if not jnp.issubdtype(table.dtype, jnp.complexfloating):
                return Element(times(element.real, "real"))
            real = times(element.real, "real") | times(element.imag, "imag", -1)
            return Element(real, times(element.real, "imag") | times(element.imag, "real"))

        factors = (np.broadcast_to(each, shape).flat for each in (entries, signs))
        return _array(list(map(product, elements.flat, *factors)), shape)


def _scattered(node: Node, rank: int) -> tuple[tuple[Any, ...], Value]:
    """The NumPy index into the axes from `rank` on, and the update, of an `.at[].set` along one of those axes."""
    (operand, indices, update), numbers = node.inputs, node.params["dimension_numbers"]
    axes, inserted = tuple(numbers.scatter_dims_to_operand_dims), tuple(numbers.inserted_window_dims)
    if len(axes) != 1 or axes[0] < rank or inserted not in ((), axes) or numbers.operand_batching_dims:
        raise Mismatch
    (axis,), is_list = axes, len(indices.shape) > 1
    windows = [each for each in range(len(update.shape)) if each != axis or not is_list]
    if list(numbers.update_window_dims) != windows or (is_list and not inserted):
        raise Mismatch
    length = 1 if inserted else update.shape[axis]
    starts = _starts(indices, operand.shape[axis] - length)
    place = starts if is_list else starts[0] if inserted else slice(starts[0], starts[0] + length)
    return (*[slice(None)] * (axis - rank), place, ...), update


def _updated_slice(node: Node, rank: int) -> tuple[tuple[Any, ...], Value]:
    """As `_scattered`, for a `dynamic_update_slice`."""
    operand, update, *indices = node.inputs
    axes = zip(indices[rank:], operand.shape[rank:], update.shape[rank:], strict=True)
    return (*(slice(start := _starts(index, size - n)[0], start + n) for index, size, n in axes), ...), update


def _starts(indices: Value, last: int) -> list[int]:
    """Indices that are constant, distinct and at most `last`."""
    starts = [] if indices.constant is None else facts.array(indices).ravel().tolist()
    if not starts or len(set(starts)) < len(starts) or not 0 <= min(starts) <= max(starts) <= last:
        raise Mismatch
    return starts


def _without_signs(table: Value) -> tuple[int, Value]:
    negations = walks.chain(table, lambda node: node.name == "neg")
    return (-1) ** len(negations), negations[-1].inputs[0] if negations else table


def _has_opposite_halves(table: Value) -> bool:
    """As `concatenate([-sin, sin], axis=-1)` has."""
    source, axes = unbroadcast(table)
    node = source.made_by("concatenate")
    if not node or len(node.inputs) != 2 or node.params["dimension"] != len(source.shape) - 1:
        return False
    (first_sign, first), (second_sign, second) = map(_without_signs, node.inputs)
    return axes[-1:] == (len(table.shape) - 1,) and first_sign != second_sign and same(first, second)


def _negated(element: Element) -> Element:
    return Element(*(frozenset(term._replace(sign=-term.sign) for term in terms) for terms in element))


def _sum(a: Element, b: Element) -> Element:
    if a.real & b.real or a.imag & b.imag or len(a.real | b.real) > 2:
        raise Mismatch
    return Element(a.real | b.real, a.imag | b.imag)


def _array(elements: list[Element], shape: tuple[int, ...]) -> np.ndarray:
    return np.fromiter(elements, object, len(elements)).reshape(shape)


_ELEMENT_RULES: dict[str, Callable[..., Element]] = {
    "add": _sum,
    "sub": lambda a, b: _sum(a, _negated(b)),
    "neg": _negated,
    "complex": lambda a, b: Element(a.real, b.real),
    "real": lambda a: Element(a.real),
    "imag": lambda a: Element(a.imag),
}
_CONSTANT_FACTORS: dict[complex, Callable[[Element], Element]] = {  # 0 and 1j are in `a + 1j * b`.
    0: lambda _: Element(frozenset()),
    1: lambda a: a,
    -1: _negated,
    1j: lambda a: Element(_negated(a).imag, a.real),
}
