"""A softmax between two matmuls."""

import dataclasses
import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.attention import ops
from jaxkern._ops.attention.reference import NAME, Hiding, Mask, Operands, Options, all_of
from jaxkern._rewrite.graph import facts, marks, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import (
    LAYOUTS,
    Mismatch,
    Node,
    Value,
    is_cast,
    is_matmul,
    is_narrowing,
    names_algorithm,
)
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import axes, masks, pointwise
from jaxkern._rewrite.read.axes import Order
from jaxkern._rewrite.read.masks import Condition
from jaxkern._rewrite.read.scores import Operand, Reader, Scores
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel

_PLAIN_ALGORITHMS = (
    lax.DotAlgorithmPreset.BF16_BF16_F32,
    lax.DotAlgorithmPreset.F16_F16_F32,
    lax.DotAlgorithmPreset.DEFAULT,
)


class Roles(NamedTuple):
    """The program's axes that make up each of the op's."""

    batch: Order
    heads: Order
    group: Order
    queries: Order
    keys: Order
    width: Order
    out: Order


class Match(NamedTuple):
    query: Operand
    key: Operand
    value: Operand
    scores: Scores  # Its scale includes any constant factor of the query and the key.
    roles: Roles
    result: Value


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    if not pointwise.is_softmax(node) or not any(map(is_matmul, pointwise.ends(node.output))):
        return None
    reasons = []
    for first in (x.node for x in pointwise.origins(node.inputs[0])[1] if x.node and is_matmul(x.node)):
        try:
            return _read(first)
        except Mismatch as mismatch:
            reasons.append(str(mismatch))
    return Refusal(NAME, reasons[0]) if reasons else None


def _read(first: Node) -> Match:
    if first.name != "dot_general" or not first.output.size:
        raise Mismatch("its scores come from no plain matmul")
    reader = Reader(first)
    if not (result := reader.result):
        raise Mismatch(reader.why_not or "its weights are not a softmax of its scores")
    scores = reader.known[result]
    assert scores.second and scores.values
    _check_precision(first, scores.second, result)
    terms = *scores.factors, *(each[0] for each in (*scores.biases, *scores.masks, *scores.keeps))
    _check_private(first, result, [scores.values.value, *(x for term in terms for x in term.inputs())])
    keys = set(axes.finest(scores.keys))
    side = next((i for i in (1, 0) if keys <= set(axes.joined(reader.free[i]))), None)
    if side is None or not keys or keys & set(axes.finest(scores.order)):
        raise Mismatch("its softmax is not along the keys")
    (query, a), (key, b) = (source(reader.operands[i]) for i in (1 - side, side))
    (value, c), everything = source(scores.values), axes.finest(reader.known[first.output].order)
    if not set(everything) - keys <= set(axes.finest(scores.order)):
        raise Mismatch("its second matmul sums over more than the keys")
    out = tuple(axis for axis in axes.finest(scores.order) if axis not in everything)
    queries = max(reader.free[1 - side], key=axes.size, default=())
    found = Match(
        query,
        key,
        value,
        scores,
        _roles(query, key, value, everything, queries, scores.keys, reader.width, out),
        result,
    )
    ordered = [query, key, value, *(Operand(x, each.order) for x, each in reader.known.items())]
    if any(_is_split(each, axes.joined([queries, scores.keys])) for each in ordered):
        raise Mismatch(ops.SPLIT_SEQUENCE)
    if keys & set().union(*(each.varying for each in scores.factors)):
        raise Mismatch("its scores are multiplied by a factor for each key; multiply the keys")
    if set(axes.finest(queries)) & set(axes.finest(value.order)):
        raise Mismatch("each query has values of its own")
    return found._replace(
        scores=dataclasses.replace(scores, scale=scores.scale * a * b, keep_scale=scores.keep_scale * c)
    )


def source(operand: Operand) -> tuple[Operand, float]:
    """The earliest 16-bit array that an operand rearranges, repeats or scales, and that scale."""
    (value, order), factor, found = operand, 1.0, (operand, 1.0)
    for _ in range(walks.MAX_CHAIN):
        if value.dtype.itemsize == 2:
            if found[0].value.dtype.itemsize == 2 and value.dtype != found[0].value.dtype:
                break
            found = Operand(value, order), factor
        if not (node := value.node) or value.marks:
            break
        number = facts.number(node.inputs[1]) if node.name in ("mul", "div") else None
        try:
            inner = axes.before(node, order)
        except Mismatch:
            break
        if number is not None and 0 < number < math.inf and node.inputs[0].shape == value.shape:
            factor *= number if node.name == "mul" else 1 / number
        elif inner is not None:
            order = inner
        elif not is_cast(node):
            break
        value = node.inputs[0]
    return found


def _roles(query: Operand, key: Operand, value: Operand, everything: Order, queries: Order, *rest: Order) -> Roles:
    """Axes keep the places that they have in the query's buffer where they can, so that nothing is transposed."""
    queries, stored = axes.finest(queries), axes.finest(query.order)
    others = [
        axis for axis in dict.fromkeys((*stored, *axes.finest(everything))) if axis not in axes.joined([queries, *rest])
    ]
    shared = [axis for axis in others if axis in axes.joined([key.order, value.order])]
    start = min((stored.index(axis) for axis in queries if axis in stored), default=len(stored))
    batch = [axis for axis in shared if axis in stored[:start]]
    if len(batch) == len(shared) > 1:  # The heads come before the queries.
        batch.pop()
    heads, group = (axis for axis in shared if axis not in batch), (axis for axis in others if axis not in shared)
    return Roles(tuple(batch), tuple(heads), tuple(group), queries, *rest)


def _is_split(operand: Operand, along: Order) -> bool:
    """Whether a constraint divides one of these axes between devices."""
    if not (sharding := operand.value.sharding):
        return False
    pairs = zip(axes.by_dimension(operand.order, operand.value.shape), sharding.spec, strict=False)
    return any(each and each[0] in axes.finest(along) and marks.parts(sharding, entry) > 1 for each, entry in pairs)


def _check_precision(first: Node, second: Node, result: Value) -> None:
    if any(names_algorithm(dot) and dot.params["precision"] not in _PLAIN_ALGORITHMS for dot in (first, second)):
        raise Mismatch("a matmul names an algorithm of its own")
    if any(source(Operand(x, axes.new(x.size)))[0].value.dtype.itemsize != 2 for x in first.inputs):
        raise Mismatch(
            f"it is in {first.inputs[0].dtype}, and the kernels take bfloat16 and float16; cast its three operands"
        )
    if any(x.dtype.itemsize != 2 for x in second.inputs):
        raise Mismatch("its second matmul is in float32; cast the probabilities and the values to 16 bits")
    if result.dtype.itemsize != 2 and not all(
        map(is_narrowing, walks.downstream(result, lambda node: node.name in LAYOUTS))
    ):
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


def build(found: Match) -> Replacement:
    scores, roles = found.scores, found.roles
    dimensions = roles[:5]
    hiding, conditions, keeps = _hiding(scores, roles)
    terms = [*scores.factors, *(term for term, _ in scores.biases), *(each.term for each in (*conditions, *keeps))]
    others = list(dict.fromkeys(x for term in terms for x in term.inputs()))

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, given: list[jax.Array]) -> jax.Array:
        arrays, by_query = dict(zip(others, given, strict=True)), (roles.batch, roles.queries, roles.heads, roles.group)
        if not query.dtype == key.dtype == value.dtype:
            raise Mismatch("its query, key and value have different dtypes; cast them to one")
        query = axes.arranged(query, found.query.order, [*by_query, roles.width], full=True)
        key = axes.arranged(key, found.key.order, [roles.batch, roles.keys, roles.heads, roles.width], full=True)
        value = axes.arranged(value, found.value.order, [roles.batch, roles.keys, roles.heads, roles.out], full=True)
        if factors := [term.evaluate(arrays, [*by_query, ()]) for term in scores.factors]:
            query = math.prod(factors, start=query.astype(jnp.float32)).astype(query.dtype)
        biases = [(term.evaluate(arrays, dimensions), factor) for term, factor in scores.biases]
        bias = (
            biases[0][0]
            if [factor for _, factor in biases] == [1]
            else sum(x.astype(jnp.float32) * factor for x, factor in biases)
            if biases
            else None
        )
        mask, keep = (all_of(*(each.evaluate(arrays, dimensions) for each in both)) for both in (conditions, keeps))
        options = Options(scores.scale, scores.cap, scores.keep_scale, hiding)
        operands = Operands(
            query, key, value, *(_whole_groups(x, query) for x in (bias, keep)), Mask(_whole_groups(mask, query))
        )
        result = placed(options, operands, absorbed=scores.absorbed)
        return axes.arranged(
            result, axes.joined([*by_query, roles.out]), [(axis,) for axis in axes.finest(scores.order)]
        )

    return Replacement([found.result], attend, (found.query.value, found.key.value, found.value.value, others), op=NAME)


def placed(options: Options, operands: Operands, *, absorbed: bool) -> jax.Array:
    """The op. An added mask that leaves the scores as they are does nothing to a row that it hides whole."""
    hiding = options.hiding
    if hiding.added and not absorbed and operands.bias is None:
        visible = hiding.visible(operands.mask, operands.query.shape[1], operands.key.shape[1])
        if visible is not None:
            operands = operands._replace(mask=Mask(visible | ~visible.any(-1, keepdims=True)))
        options = dataclasses.replace(options, hiding=Hiding(fill=-math.inf))
    return kernel(ops.best(options, operands, None), NAME, operands)


def _hiding(scores: Scores, roles: Roles) -> tuple[Hiding, list[Condition], list[Condition]]:
    """What positions alone decide, the conditions that are left, and dropout's."""
    conditions, keeps = _distinct(scores.masks), _distinct(scores.keeps)
    # Zeroing every hidden weight once more matters only in the rows that see nothing.
    is_repeated = bool(conditions) and all(any(map(each.is_same, keeps)) for each in conditions)
    if zero_if_blind := is_repeated and scores.fill == -math.inf:
        keeps = [each for each in keeps if not any(map(each.is_same, conditions))]
    hiding = Hiding(fill=scores.fill, added=scores.added, zero_if_blind=zero_if_blind)
    windows = [masks.window(each, roles.queries, roles.keys) for each in conditions]
    rest = [each for each, window in zip(conditions, windows, strict=True) if not window]
    varying = set().union(*(each.term.varying for each in rest))
    if varying & set(axes.finest(roles.queries)):  # The bits are as many with the window in them.
        return hiding, conditions, keeps
    before, after = (min((each[i] for each in windows if each and each[i] is not None), default=None) for i in range(2))  # type: ignore[type-var]
    before = None if before is None or before >= axes.size(roles.queries) - 1 else before
    after = None if after is None or after >= axes.size(roles.keys) - 1 else after
    return dataclasses.replace(hiding, before=before, after=after), rest, keeps


def _distinct(conditions: Sequence[Condition]) -> list[Condition]:
    return [each for i, each in enumerate(conditions) if not any(map(each.is_same, conditions[:i]))]


def _whole_groups(x: jax.Array | None, query: jax.Array) -> jax.Array | None:
    """An array that differs within a group of heads must have every head."""
    return x if x is None or x.shape[2] == 1 else jnp.broadcast_to(x, (len(x), query.shape[2], *x.shape[2:]))


RULE: Rule[Match] = Rule("attention", Phase.FIND, ("exp", "exp2", "op", "custom_jvp_call"), match, build, ops=(NAME,))
