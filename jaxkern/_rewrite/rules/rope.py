"""RoPE in plain jnp, with the program's own cosines and sines. The search starts where a head is taken apart."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.rope import arguments, plans
from jaxkern._ops.rope.kernels import Rotate
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import ELEMENTWISE, LAYOUTS, Node, Value, is_reshape, is_view, moves_rows
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.heads import Element, Heads, Term
from jaxkern._rewrite.rules.norm_rope import head_norm
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel

NAME = "apply_rope"


class Table(NamedTuple):
    number: int  # In `Heads.tables`.
    part: str
    entries: slice
    sign: int


class Rotation(NamedTuple):
    interleaved: bool
    tables: tuple[Table, ...]  # As `Angles.tables`: four, unless a pair's elements are seen to share two.


class Match(NamedTuple):
    heads: Heads
    rotation: Rotation
    x: Value  # Before `move`.
    move: Node | None  # A transpose of the heads, which the kernel goes before.
    result: Value
    norm: Node | None

    @property
    def order(self) -> tuple[int, ...]:
        return tuple(self.move.params["permutation"] if self.move else range(len(self.x.shape)))

    @property
    def varying(self) -> set[int]:
        """The leading axes of x along which the tables differ."""
        axes = (walks.unbroadcast(self.heads.tables[each.number])[1] for each in self.rotation.tables)
        return {self.order[axis] for each in axes for axis in each if axis < len(self.heads.lead)}


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    given = node.inputs[0]
    if not _takes_heads_apart(node) or (given.shape[-1] == 2 and given.node and is_reshape(given.node)):
        return None
    if node is not next(user for user in given.users if user.name == node.name and _takes_heads_apart(user)):
        return None
    heads = Heads(x := walks.unwidened(given))
    whole = {value: elements for value, elements in heads.known.items() if value.shape == x.shape}
    rotations = {value: each for value, elements in whole.items() if (each := _rotation(elements))}
    if not rotations:
        return _near_miss(heads, list(whole.values()))
    result = next(value for value in reversed(rotations) if walks.unwidened(value) is value)
    nodes = walks.upstream([result], lambda value: value in heads.known and value is not x)
    if leak := walks.leak(nodes, [result]):
        return Refusal(NAME, leak)
    is_private = set(nodes).issuperset(x.users)
    move = x.node if is_private and x.node and moves_rows(x.node) and not x.pinned else None
    if move and _goes_before(move, result):
        x, is_private = move.inputs[0], len(move.inputs[0].users) == 1
    else:
        move = None
    return Match(heads, rotations[result], x, move, result, head_norm(x) if is_private else None)


def drawback(found: Match) -> str | None:
    heads, rotation, x, _, result, norm = found
    if result.dtype != (norm.operands.x if norm else x).dtype:
        return "its result has another dtype than its input, which XLA converts in the same pass"
    if not norm and not walks.is_stored(x):
        maker = walks.behind(x, is_reshape).node
        return f"XLA fuses it with the {maker.name if maker else 'operation'} before it, and a kernel cannot"
    if not norm and _updates_a_part(heads, x, result):
        return "XLA updates the columns that turn in place, and a kernel would move whole heads"
    if len(rotation.tables) == 4 and math.prod(x.shape[axis] for axis in found.varying) == math.prod(heads.lead):
        return "each head has factors of its own, which a kernel would need copied"
    return "the heads' last axis is split over devices" if facts.split(x) else None


def build(found: Match) -> Replacement:
    (heads, rotation, x, _, result, _), order, varying = found, found.order, found.varying
    rank, tables = len(heads.lead), [heads.tables[each.number] for each in rotation.tables]
    # Tables that positions index are gathered onto every device. Those with a row for each token stay split.
    per_token = len(varying) > 1 and max(each.aval.sharding.mesh.size for each in (x, *tables)) > 1
    tokens = x.shape[: max(varying, default=max(rank - 2, 0)) + 1]
    rows = [size if axis in varying else 1 for axis, size in enumerate(tokens)]

    def table(array: jax.Array, which: Table) -> jax.Array:
        array = jnp.moveaxis(array, range(rank), order[:-1])
        first = array[tuple(slice(None) if axis in varying else slice(1) for axis in range(rank))]
        first = getattr(jnp, which.part)(jnp.broadcast_to(first, (*rows, *first.shape[len(rows) :])))
        entries = first.reshape(*(rows if per_token else [math.prod(rows)]), -1)[..., which.entries]
        return entries if which.sign == 1 else -entries

    def rope(x: jax.Array, arrays: list[jax.Array]) -> jax.Array:
        cos, sin, *second = map(table, arrays, rotation.tables)
        by_seq = varying == {len(tokens) - 1}
        positions = None if by_seq or per_token else jnp.broadcast_to(jnp.arange(len(cos)).reshape(rows), tokens)
        rotated = x.reshape(*(tokens or (1,)), math.prod(x.shape[len(tokens) : -1]), x.shape[-1])
        checked = functools.partial(
            arguments.with_tables, positions=positions, interleaved=rotation.interleaved, reuse_input=False
        )
        options, operands = checked(rotated, cos, sin)
        if second:
            other = checked(rotated, *second)[1].angles
            operands = operands._replace(angles=operands.angles._replace(second_cos=other.cos, second_sin=other.sin))
        return kernel(Rotate(options), NAME, operands).reshape(x.shape).transpose(order)

    return Replacement([result], rope, (x, tables), op=NAME)


def _near_miss(heads: Heads, whole: list[np.ndarray]) -> Refusal | None:
    """`whole` are the elements of the values that have x's shape."""
    if any(len(each[0].real) == 2 and any(term.table is not None for term in each[0].real) for each in whole):
        return Refusal(NAME, "its pairs are neither neighbours nor halves, each with a factor from a table")
    makers = walks.upstream(heads.tables, lambda x: x.made_by(*ELEMENTWISE, *LAYOUTS))
    is_complete = any(len(element.real) == 2 for each in heads.known.values() for element in each.flat)
    if not is_complete and any(node.name in ("sin", "cos") for node in makers):
        return Refusal(
            NAME, "its heads meet sines or cosines in a way that cannot be followed; call jaxkern.apply_rope"
        )
    return None


def _goes_before(move: Node, result: Value) -> bool:
    """Whether to turn the heads before they are transposed: if a kernel makes them, or they are transposed back."""
    back = tuple(np.argsort(move.params["permutation"]))
    moves_back = all(user.name == "transpose" and tuple(user.params["permutation"]) == back for user in result.users)
    return moves_back or bool(walks.behind(move.inputs[0], is_view).made_by("op"))


def _updates_a_part(heads: Heads, x: Value, result: Value) -> bool:
    """As `x.at[..., :32].set(rotated)` does."""
    node = result.made_by("scatter", "dynamic_update_slice")
    return node is not None and node.inputs[0] is x and _turned(heads.known[result]) < x.shape[-1]


def _turned(elements: np.ndarray) -> int:
    return sum(element != Element(frozenset({Term(1, i)})) for i, element in enumerate(elements))


def _takes_heads_apart(node: Node) -> bool:
    x, part = node.inputs[0], node.output
    if (
        len(x.shape) < 2
        or x.shape[-1] % 2
        or x.shape[-1] > plans.MAX_WIDTH
        or not jnp.issubdtype(x.dtype, jnp.floating)
    ):
        return False
    keeps_rows = part.shape[: len(x.shape) - 1] == x.shape[:-1]
    return keeps_rows and (
        2 in part.shape[-2:] and len(part.shape) > len(x.shape) if is_reshape(node) else part.size < x.size
    )


def _rotation(elements: np.ndarray) -> Rotation | None:
    """What turns the pairs in the first columns and leaves the others alone, if the elements show just that."""
    turned = _turned(elements)
    if turned < 2 or turned % 2 or any(len(element.real) != 2 or element.imag for element in elements[:turned]):
        return None
    half = turned // 2
    for interleaved in (False, True):
        pairs = [(2 * i, 2 * i + 1) if interleaved else (i, half + i) for i in range(half)]
        terms = [[{term.column: term for term in elements[i].real} for i in pair] for pair in pairs]
        if any(set(each) != set(pair) for both, pair in zip(terms, pairs, strict=True) for each in both):
            continue
        # The kernel gives a * cos - b * sin, and b * second_cos + a * second_sin.
        places = ((0, 0, 1), (0, 1, -1), (1, 1, 1), (1, 0, 1))
        found = [
            _table([both[i][pair[j]] for both, pair in zip(terms, pairs, strict=True)], sign) for i, j, sign in places
        ]
        if len(tables := tuple(filter(None, found))) == 4:
            return Rotation(interleaved, tables[:2] if tables[:2] == tables[2:] else tables)
    return None


def _table(terms: list[Term], sign: int) -> Table | None:
    """For terms that step evenly through one table, and that the kernel multiplies by `sign`."""
    first = terms[0]
    step = terms[1].entry - first.entry if len(terms) > 1 else 1
    regular = all(
        term == first._replace(column=term.column, entry=first.entry + i * step) for i, term in enumerate(terms)
    )
    if first.table is None or step < 1 or not regular:
        return None
    return Table(first.table, first.part, slice(first.entry, terms[-1].entry + 1, step), first.sign * sign)


RULE = Rule("rope", Phase.FIND, ("slice", "split", "reshape"), match, build, drawback, ops=(NAME, "rope"))
