"""An entropy that the program works out apart from its loss, from the same logits, joins the loss's pass."""

import dataclasses
from typing import NamedTuple

import jax
from jax import lax

from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.reference import Operands
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.logits import LogitsPreprocessing
from jaxkern._rewrite.rules.rule import PLACED, Phase, Rule, kernel


class Match(NamedTuple):
    entropy: Node
    loss: Node
    is_frozen: bool


def match(graph: Graph, node: Node) -> Match | None:
    if not _is_placed(node) or node.results.picked.users or node.call.kernel.loss.asked != {"weighted"}:
        return None
    own = LogitsPreprocessing.to(node.operands.logits)
    for other in (end for end in own.ends() if end is not node and _is_placed(end)):
        before = LogitsPreprocessing.to(other.operands.logits)
        is_same = before[:3] == own[:3] and before.keeps_same_rows(own) and other.output.shape == node.output.shape
        if is_same and (own.is_frozen or not before.is_frozen):
            return Match(node, other, own.is_frozen)
    return None


def build(found: Match) -> Replacement:
    entropy, loss, is_frozen = found
    settings = loss.call.kernel.loss
    op = CrossEntropy(dataclasses.replace(settings, asked=settings.asked | {"weighted"}))

    def both(operands: Operands) -> list[list[jax.Array]]:
        statistics = kernel(op, "cross_entropy", operands, loss.call.backend)
        copies = statistics, lax.stop_gradient(statistics) if is_frozen else statistics
        pairs = zip(copies, (loss.results, entropy.results), strict=True)
        return [[new for new, old in zip(*pair, strict=True) if old] for pair in pairs]

    return Replacement([*loss.outputs, *entropy.outputs], both, (loss.operands,))


def _is_placed(node: Node) -> bool:
    """Such a loss ignores no row, and has no preprocessing of its own yet."""
    return bool(node.op(CrossEntropy)) and PLACED in str(node.eqn.source_info.name_stack)


RULE = Rule("shared_entropy", Phase.FUSE, ("op",), match, build)
