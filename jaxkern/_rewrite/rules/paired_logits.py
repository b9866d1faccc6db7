"""What `logits` does for a loss of two arrays: it reads each as its matmul stored it, and may overwrite it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._ops.softmax.pair_kernels import PairedSums
from jaxkern._ops.softmax.pairs import Pair, Side, Sums
from jaxkern._ops.softmax.reference import Loss
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.logits import LogitsPreprocessing
from jaxkern._rewrite.rules import loss
from jaxkern._rewrite.rules.rule import Phase, Rule, changes, kernel


class Match(NamedTuple):
    node: Node
    before: list[LogitsPreprocessing]
    pair: Pair


def match(graph: Graph, node: Node) -> Match | None:
    if not (op := node.op(PairedSums)):
        return None
    before = [
        LogitsPreprocessing.to(side.values, own, side.bias)
        if own
        else LogitsPreprocessing(walks.unwidened(side.values))
        for side, own in zip(node.operands, op.pair.losses, strict=True)
    ]

    def settings(each: LogitsPreprocessing) -> Loss:
        is_private = each.ends() == [node] and each.start.node is not None and before[0].start is not before[1].start
        return dataclasses.replace(each.loss, reuse_logits=each.loss.reuse_logits or is_private)

    pair = dataclasses.replace(op.pair, losses=(settings(before[0]), op.pair.losses[1] and settings(before[1])))
    is_same = pair == op.pair and all(
        each.start is side.values for each, side in zip(before, node.operands, strict=True)
    )
    return None if is_same else Match(node, before, pair)


def build(found: Match) -> Replacement:
    node, before, pair = found

    def sums(*given: Side) -> Sums:
        entering = map(LogitsPreprocessing.entering, before, given)
        sides = tuple(
            Side(each.for_kept_rows(values), jax.tree.map(jnp.ravel, bias))
            for each, (values, bias) in zip(before, entering, strict=True)
        )
        return kernel(PairedSums(pair), loss.name_of(pair), sides, node.call.backend)

    made = [
        change
        for each, own in zip(before, node.call.kernel.pair.losses, strict=True)
        if own
        for change in each.changes(own)
    ]
    made += ["logits overwritten by their gradient"] * pair.losses[0].reuse_logits
    inputs = tuple(Side(each.start, each.bias) for each in before)
    return Replacement(node.outputs, sums, inputs, notes=changes(RULE.name, *dict.fromkeys(made)))


RULE: Rule[Match] = Rule("paired_logits", Phase.FUSE, ("op",), match, build)
