"""Reads a softmax between two matmuls as attention: its three operands, and which of their axes are which."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax import lax

from jaxkern._ops.attention.ops import SPLIT_SEQUENCE
from jaxkern._rewrite.graph import facts, marks, walks
from jaxkern._rewrite.graph.nodes import LAYOUTS, Mismatch, Node, Value, is_cast, is_narrowing, names_algorithm
from jaxkern._rewrite.read import axes
from jaxkern._rewrite.read.axes import Operand, Order
from jaxkern._rewrite.read.scores import Scores
from jaxkern._rewrite.read.softmax import Reader

_PLAIN_ALGORITHMS = {getattr(lax.DotAlgorithmPreset, name) for name in ("DEFAULT", "BF16_BF16_F32", "F16_F16_F32")}


class Roles(NamedTuple):
    """The program's axes that make up each of the op's. The first five are those of the scores."""

    batch: Order
    heads: Order
    group: Order
    queries: Order
    keys: Order
    width: Order
    out: Order


class Attention(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    scores: Scores  # Its scales include any constant factor of the three.
    roles: Roles
    result: Value


def starting_at(first: Node) -> Attention:
    """Raises `Mismatch` unless this matmul makes the scores of attention that the op can compute."""
    if first.name != "dot_general" or not first.output.size:
        raise Mismatch("its scores come from no plain matmul")
    reader = Reader(first)
    if not (result := reader.result):
        raise Mismatch(reader.why_not or "its weights are not a softmax of its scores")
    scores = reader.known[result]
    assert scores.second and scores.values
    _check_precision(reader, scores.second, result)
    _check_private(first, result, [scores.values.value, *(x for term in scores.terms() for x in term.inputs())])
    side = next((i for i in (1, 0) if set(axes.finest(scores.keys)) <= set(axes.joined(reader.free[i]))), None)
    if side is None:
        raise Mismatch("its softmax is not along the keys")
    operands = reader.operands[1 - side], reader.operands[side], scores.values
    (query, a), (key, b), (value, c) = map(_source, operands)
    queries = max(reader.free[1 - side], key=axes.size, default=())
    arrays = [each for operand in operands for each, _ in _earlier(operand)]
    _check_whole([*arrays, *(Operand(x, each.order) for x, each in reader.known.items())], [queries, scores.keys])
    keys, of_scores = set(axes.finest(scores.keys)), axes.finest(reader.known[first.output].order)
    if not keys or keys != set(of_scores) - set(axes.finest(scores.order)):
        raise Mismatch("its softmax is not along the keys")
    if keys & set().union(*(each.term.varying for each in (*scores.factors, *scores.gains))):
        raise Mismatch("it has a factor for each key; multiply the keys or the values")
    if set(axes.finest(queries)) & set(axes.finest(value.order)):
        raise Mismatch("each query has values of its own")
    out = tuple(axis for axis in axes.finest(scores.order) if axis not in of_scores)
    roles = _roles(query, key, value, of_scores, queries, scores.keys, reader.width, out)
    scores = dataclasses.replace(scores, scale=scores.scale * a * b, keep_scale=scores.keep_scale * c)
    return Attention(query, key, value, scores, roles, result)


def _earlier(operand: Operand) -> Iterator[tuple[Operand, float]]:
    """The operand and the arrays that it rearranges, repeats, casts or scales, each with its scale."""
    (value, order), factor = operand, 1.0
    for _ in range(walks.MAX_CHAIN):
        yield Operand(value, order), factor
        if not (node := value.node) or value.pinned:
            return
        number = facts.number(node.inputs[1]) if node.name in ("mul", "div") else None
        try:
            inner = axes.before(node, order)
        except Mismatch:
            return
        if number is not None and 0 < number < math.inf and node.inputs[0].shape == value.shape:
            factor *= number if node.name == "mul" else 1 / number
        elif inner is not None:
            order = inner
        elif not is_cast(node):
            return
        value = node.inputs[0]


def _source(operand: Operand) -> tuple[Operand, float]:
    """The earliest of those in 16 bits. It lies behind a constraint only if that spares a pass or a repetition."""
    best, is_constrained = (operand, 1.0), False
    for each, factor in _earlier(operand):
        is_narrow, was_narrow = (x.value.dtype.itemsize == 2 for x in (each, best[0]))
        if is_narrow and was_narrow and each.value.dtype != best[0].value.dtype:
            break
        spares = not was_narrow or factor != best[1] or each.value.size < best[0].value.size
        best = (each, factor) if is_narrow and (spares or not is_constrained) else best
        is_constrained |= bool(each.value.sharding)
    return best


def _roles(query: Operand, key: Operand, value: Operand, of_scores: Order, queries: Order, *rest: Order) -> Roles:
    """Axes keep the places that they have in the query's buffer where they can, so that nothing is transposed."""
    queries, stored, taken = axes.finest(queries), axes.finest(query.order), axes.joined([queries, *rest])
    others = [axis for axis in dict.fromkeys((*stored, *of_scores)) if axis not in taken]
    shared = [axis for axis in others if axis in axes.joined([key.order, value.order])]
    start = min((stored.index(axis) for axis in queries if axis in stored), default=len(stored))
    batch = [axis for axis in shared if axis in stored[:start]]
    if len(batch) == len(shared) > 1:  # The heads come before the queries.
        batch.pop()
    heads, group = (axis for axis in shared if axis not in batch), (axis for axis in others if axis not in shared)
    return Roles(tuple(batch), tuple(heads), tuple(group), queries, *rest)


def _check_precision(reader: Reader, second: Node, result: Value) -> None:
    if any(names_algorithm(dot) and dot.params["precision"] not in _PLAIN_ALGORITHMS for dot in (reader.first, second)):
        raise Mismatch("a matmul names an algorithm of its own")
    for source, _ in map(_source, reader.operands):
        if (dtype := source.value.dtype).itemsize != 2:
            raise Mismatch(f"it is in {dtype}, and the kernels take bfloat16 and float16; cast its three operands")
    if any(x.dtype.itemsize != 2 for x in second.inputs):
        raise Mismatch("its second matmul is in float32; cast the probabilities and the values to 16 bits")
    readers = walks.downstream(result, lambda node: node.name in LAYOUTS)
    if result.dtype.itemsize != 2 and not all(map(is_narrowing, readers)):
        raise Mismatch("its result stays in float32, and the kernel rounds it; cast it to the values' dtype")


def _check_private(first: Node, result: Value, inputs: Sequence[Value]) -> None:
    """Nothing but the result may depend on the scores."""
    last, passed = result.node, {first}
    assert last

    def is_before_result(node: Node) -> bool:
        passed.add(node)
        return node is not last and node.position <= last.position and not node.has_effects

    for stop in walks.downstream(first.output, is_before_result):
        if stop is not last:
            use = f"used by {stop.eqn.primitive.name}" if stop.eqn else "returned"
            raise Mismatch(f"its scores or probabilities must be stored anyway, for something made of them is {use}")
    if any(x.node in passed for x in inputs):
        raise Mismatch("its mask or its bias depends on the scores")


def _check_whole(arrays: Sequence[Operand], sequences: Sequence[Order]) -> None:
    """No constraint may divide a sequence between devices."""
    for value, order in arrays:
        if sharding := value.sharding:
            pairs = zip(axes.by_dimension(order, value.shape), sharding.spec, strict=False)
            if any(
                each and each[0] in axes.joined(sequences) and marks.parts(sharding, entry) > 1 for each, entry in pairs
            ):
                raise Mismatch(SPLIT_SEQUENCE)
