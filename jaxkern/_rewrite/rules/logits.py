"""Moves the loss kernel up to the matmul that makes its logits, so that nothing copies them in between.

It takes in their preprocessing, pads an odd vocabulary, and reuses the logits for their gradient.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import dot
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.pair_kernels import PairedSums
from jaxkern._ops.softmax.reference import Loss, Operands, Statistics
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import contraction
from jaxkern._rewrite.read.logits import MOST_ROWS, LogitsPreprocessing
from jaxkern._rewrite.rules.rule import Phase, Rule, changes, kernel


class Match(NamedTuple):
    node: Node
    before: LogitsPreprocessing
    loss: Loss
    padded: contraction.Contraction | None


def match(graph: Graph, node: Node) -> Match | None:
    if not (op := node.op(CrossEntropy)) or op.loss.padding_from:
        return None
    before = LogitsPreprocessing.to(node.operands.logits, op.loss, node.operands.bias)
    logits, width = before.start, before.start.shape[-1]
    is_private = before.ends() == [node]
    head = contraction.Contraction.of(logits) if dot.padding(width) and is_private else None
    head = head if head and head.columns == width and head.can_evaluate else None
    reuse = op.loss.reuse_logits or (is_private and logits.node is not None)
    loss = dataclasses.replace(before.loss, reuse_logits=reuse, padding_from=width if head else None)
    return None if loss == op.loss and logits is node.operands.logits else Match(node, before, loss, head)


def build(found: Match) -> Replacement:
    node, before, loss, head = found
    width = before.start.shape[-1]
    columns = width + (dot.padding(width) if head else 0)

    # Otherwise the dropped rows cost the kernel less than a copy would. `kept_rows` moves a slice before a matmul.
    is_paired = any(end.op(PairedSums) for end in before.ends())
    is_moved = not head and before.kept_share <= MOST_ROWS and before.start.made_by("dot_general")
    copies = before.kept_share <= 0.5 or is_paired or (is_moved and loss.reuse_logits)

    def statistics(source: jax.Array, bias: jax.Array | None, labels: jax.Array) -> Statistics:
        source, bias = before.entering((source, jax.tree.map(jnp.ravel, bias)))
        if head:
            source, bias = head.evaluate(source, dot.padded), jax.tree.map(lambda b: dot.padded(b, 0), bias)  # type: ignore[arg-type]
        source, labels = (before.for_kept_rows(source), labels) if copies else (source, before.for_all_rows(labels))
        operands = Operands(source, labels, jnp.arange(columns, dtype=jnp.int32), bias)
        results = kernel(CrossEntropy(loss), "cross_entropy", operands, node.call.backend)
        return results if copies else before.for_kept_rows(results)

    made = [f"vocabulary of {width} padded to {columns}"] * bool(head)
    made += ["logits overwritten by their gradient"] * loss.reuse_logits
    notes = changes(RULE.name, *made, *before.changes(node.call.kernel.loss))
    inputs = head.operands if head else before.start, before.bias, node.operands.labels
    return Replacement(node.outputs, statistics, inputs, notes=notes)


RULE: Rule[Match] = Rule("logits", Phase.FUSE, ("op",), match, build)
