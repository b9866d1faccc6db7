"""A softmax between two matmuls."""

import dataclasses
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxkern._ops.attention import ops
from jaxkern._ops.attention.reference import NAME, Hiding, Mask, Operands, Options, all_of
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Mismatch, Node, is_matmul
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import attention, axes, masks, pointwise
from jaxkern._rewrite.read.attention import Attention, Roles
from jaxkern._rewrite.read.masks import Condition
from jaxkern._rewrite.read.scores import Factor, Scores
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel


def match(graph: Graph, node: Node) -> Attention | Refusal | None:
    if not pointwise.is_softmax(node) or not any(map(is_matmul, pointwise.ends(node.output))):
        return None
    reasons = []
    for first in (x.node for x in pointwise.origins(node.inputs[0])[1] if x.node and is_matmul(x.node)):
        try:
            return attention.starting_at(first)
        except Mismatch as mismatch:
            reasons.append(str(mismatch))
    return Refusal(NAME, reasons[0]) if reasons else None


def build(found: Attention) -> Replacement:
    scores, roles = found.scores, found.roles
    dimensions = roles[:5]
    hiding, conditions, keeps = _hiding(scores, roles)
    terms = [each[0] for each in (*scores.factors, *scores.biases, *conditions, *keeps, *scores.gains)]
    others = list(dict.fromkeys(x for term in terms for x in term.inputs()))

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, given: list[jax.Array]) -> jax.Array:
        arrays, by_query = dict(zip(others, given, strict=True)), (roles.batch, roles.queries, roles.heads, roles.group)

        def scaled(x: jax.Array, factors: Sequence[Factor]) -> jax.Array:
            wide = x.astype(jnp.float32)
            for term, divides in factors:
                wide = (jnp.divide if divides else jnp.multiply)(wide, term.evaluate(arrays, [*by_query, ()]))
            return wide.astype(x.dtype) if factors else x

        if not query.dtype == key.dtype == value.dtype:
            raise Mismatch("its query, key and value have different dtypes; cast them to one")
        query = axes.arranged(query, found.query.order, [*by_query, roles.width], full=True)
        key = axes.arranged(key, found.key.order, [roles.batch, roles.keys, roles.heads, roles.width], full=True)
        value = axes.arranged(value, found.value.order, [roles.batch, roles.keys, roles.heads, roles.out], full=True)
        bias = _sum([(term.evaluate(arrays, dimensions), factor) for term, factor in scores.biases])
        mask, keep = (all_of(*(each.evaluate(arrays, dimensions) for each in both)) for both in (conditions, keeps))
        options = Options(scores.scale, scores.cap, scores.keep_scale, hiding)
        bias, keep, mask = (_whole_groups(x, query) for x in (bias, keep, mask))
        operands = Operands(scaled(query, scores.factors), key, value, bias, keep, Mask(mask))
        result = scaled(placed(options, operands, absorbed=scores.absorbed), scores.gains)
        return axes.arranged(
            result, axes.joined([*by_query, roles.out]), [(axis,) for axis in axes.finest(scores.order)]
        )

    return Replacement([found.result], attend, (found.query.value, found.key.value, found.value.value, others), op=NAME)


def placed(options: Options, operands: Operands, *, absorbed: bool = False) -> jax.Array:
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


def _sum(biases: list[tuple[jax.Array, float]]) -> jax.Array | None:
    """A bias alone keeps its dtype, so that the kernel reads the program's own array."""
    if [factor for _, factor in biases] == [1]:
        return biases[0][0]
    return functools.reduce(jnp.add, (x.astype(jnp.float32) * factor for x, factor in biases)) if biases else None


def _distinct(conditions: Sequence[Condition]) -> list[Condition]:
    return [each for i, each in enumerate(conditions) if not any(map(each.is_same, conditions[:i]))]


def _whole_groups(x: jax.Array | None, query: jax.Array) -> jax.Array | None:
    """An array that differs within a group of heads must have every head."""
    return x if x is None or x.shape[2] == 1 else jnp.broadcast_to(x, (len(x), query.shape[2], *x.shape[2:]))


RULE: Rule[Attention] = Rule(
    "attention", Phase.FIND, ("exp", "exp2", "op", "custom_jvp_call"), match, build, ops=(NAME,), needs_16_bits=True
)
