"""RoPE in plain jnp, with the program's own cosines and sines. The search starts where a head is taken apart."""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._ops.rope import arguments, plans
from jaxkern._ops.rope.kernels import Rotate
from jaxkern._rewrite import facts
from jaxkern._rewrite.algebra import also_used
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.heads import Element, Heads, Term
from jaxkern._rewrite.nodes import Mismatch, NearMiss, Node, Value, is_reshape, is_stored, unbroadcast, unwidened
from jaxkern._rewrite.patterns.norm_rope import head_norm


class Table(NamedTuple):
    number: int  # In `Heads.tables`.
    part: str
    entries: slice


class Rotation(NamedTuple):
    interleaved: bool
    inverse: bool
    cos: Table
    sin: Table


def rewrite(graph: Graph, node: Node) -> None:
    if node.name not in ("slice", "split", "reshape") or not _takes_heads_apart(node):
        return
    x = unwidened(node.inputs[0])
    if node is not next(user for user in node.inputs[0].users if user.name == node.name and _takes_heads_apart(user)):
        return
    heads = Heads(x)
    whole = {value: elements for value, elements in heads.known.items() if value.shape == x.shape}
    rotations = {value: each for value, elements in whole.items() if (each := _rotation(elements))}
    if not rotations:
        sums = (elements[0].real for elements in whole.values() if len(elements[0].real) == 2)
        if any(term.table is not None for terms in sums for term in terms):
            raise NearMiss("rope", "the two elements of a pair are not seen to share a cosine and a sine")
        return
    result = next(value for value in reversed(rotations) if unwidened(value) is value)
    try:
        _replace(graph, heads, x, result, rotations[result])
    except Mismatch as mismatch:
        raise NearMiss("rope", str(mismatch)) from None


def _replace(graph: Graph, heads: Heads, x: Value, result: Value, rotation: Rotation) -> None:
    tables = [heads.tables[each.number] for each in (rotation.cos, rotation.sin)]
    rank, inside = len(heads.lead), _ancestors(heads, result, x)
    leaks = (user for node in inside for value in node.outputs if value is not result for user in value.users)
    if leak := next((user for user in leaks if user not in inside), None):
        raise Mismatch(also_used(leak))
    order, is_private = tuple(range(rank + 1)), all(user in inside for user in x.users)
    move = x.made_by("transpose")
    if is_private and move and move.params["permutation"][-1] == rank and head_norm(move.inputs[0]):
        x, order = move.inputs[0], tuple(move.params["permutation"])  # The heads turn first, and then move.
    norm = head_norm(x, readers=None) if is_private else None
    varying = {order[axis] for table in tables for axis in unbroadcast(table)[1] if axis < rank}
    if result.dtype != (norm.operands.x if norm else x).dtype:
        raise Mismatch("its result has another dtype than its input, which XLA converts in the same pass")
    if not norm and not is_stored(x):
        raise Mismatch("XLA fuses it with the operation before it, and a kernel cannot")
    if not norm and _updates_a_part(heads, x, result):
        raise Mismatch("XLA updates the columns that turn in place, and a kernel would move whole heads")
    if facts.split(x):
        raise Mismatch("the heads' last axis is split over devices")
    # Tables that positions index are gathered onto every device. Those with a row for each token stay split.
    per_token = len(varying) > 1 and max(each.aval.sharding.mesh.size for each in (x, *tables)) > 1
    tokens = x.shape[: max(varying, default=max(rank - 2, 0)) + 1]
    rows = [size if axis in varying else 1 for axis, size in enumerate(tokens)]

    def table(array: jax.Array, which: Table) -> jax.Array:
        array = jnp.moveaxis(array, range(rank), order[:-1])
        first = array[tuple(slice(None) if axis in varying else slice(1) for axis in range(rank))]
        first = jnp.broadcast_to(first, (*rows, *first.shape[len(rows) :]))
        return getattr(jnp, which.part)(first).reshape(*(rows if per_token else [math.prod(rows)]), -1)[
            ..., which.entries
        ]

    def replacement(x: jax.Array, cos: jax.Array, sin: jax.Array) -> jax.Array:
        cos, sin = table(cos, rotation.cos), table(sin, rotation.sin)
        by_seq = varying == {len(tokens) - 1}
        positions = None if by_seq or per_token else jnp.broadcast_to(jnp.arange(len(cos)).reshape(rows), tokens)
        shape = (*(tokens or (1,)), math.prod(x.shape[len(tokens) : -1]), x.shape[-1])
        options, operands = arguments.with_tables(
            x.reshape(shape), cos, sin, positions, interleaved=rotation.interleaved, reuse_input=False
        )
        y = kernel(Rotate(dataclasses.replace(options, inverse=rotation.inverse)), "apply_rope", operands)
        return y.reshape(x.shape).transpose(order)

    graph.replace([result], replacement, x, *tables, at=result.node or graph.end)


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
        terms = [{term.column: term for term in elements[a].real} for a, _ in pairs]
        if any(set(each) != set(pair) for each, pair in zip(terms, pairs, strict=True)):
            continue
        cosines, sines = ([each[pair[i]] for each, pair in zip(terms, pairs, strict=True)] for i in (0, 1))
        seconds = [
            {cos._replace(column=b), sin._replace(column=a, sign=-sin.sign)}
            for (a, b), cos, sin in zip(pairs, cosines, sines, strict=True)
        ]
        cos, sin = _table(cosines), _table(sines)
        if cos and sin and cosines[0].sign == 1 and seconds == [elements[b].real for _, b in pairs]:
            return Rotation(interleaved, sines[0].sign == 1, cos, sin)
    return None


def _table(terms: list[Term]) -> Table | None:
    """For terms that step evenly through one table."""
    first = terms[0]
    step = terms[1].entry - first.entry if len(terms) > 1 else 1
    regular = all(
        term == first._replace(column=term.column, entry=first.entry + i * step) for i, term in enumerate(terms)
    )
    if first.table is None or step < 1 or not regular:
        return None
    return Table(first.table, first.part, slice(first.entry, terms[-1].entry + 1, step))


def _ancestors(heads: Heads, result: Value, x: Value) -> set[Node]:
    found: set[Any] = set()
    pending = [result]
    while pending:
        if (value := pending.pop()) is not x and value in heads.known and value.node and value.node not in found:
            found.add(value.node)
            pending += value.node.inputs
    return found
