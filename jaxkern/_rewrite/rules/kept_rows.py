"""A head multiplies only the rows that its losses keep, so that no slice copies the logits."""

from typing import NamedTuple

import jax

from jaxkern._core import dot
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.pair_kernels import PairedSums
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, is_view, slice_index
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.contraction import Contraction, Operands
from jaxkern._rewrite.read.logits import DROPPED_ROWS, slices_rows
from jaxkern._rewrite.rules.rule import Phase, Rule, changes


class Match(NamedTuple):
    head: Contraction
    cuts: list[Node]  # All that read the logits. They keep the same rows.


def match(graph: Graph, node: Node) -> Match | None:
    if not slices_rows(node):
        return None
    logits = walks.behind(node.inputs[0], lambda step: step.name == "stop_gradient")
    cuts = walks.downstream(logits, lambda user: user.name == "stop_gradient")
    if any(each.name != "slice" or each.params != node.params for each in cuts):
        return None
    ends = walks.downstream(node.output, lambda user: is_view(user) or user.name == "stop_gradient")
    if not any(end.op(CrossEntropy) or end.op(PairedSums) for end in ends) or not (head := Contraction.of(logits)):
        return None
    is_plain = not head.obstacle() and not head.saved(graph.context) and logits.dtype == head.x.dtype
    return Match(head, cuts) if is_plain and head.x.shape[-1] < head.columns == logits.shape[-1] else None


def build(found: Match) -> Replacement:
    head, cuts = found

    def logits(given: Operands[jax.Array]) -> list[jax.Array]:
        x, matrix, bias = head.flattened(given)
        x = x.reshape(*head.result.shape[:-1], x.shape[-1])[slice_index(cuts[0])[:-1]]
        y = dot.add_bias(
            dot.project(x, matrix, transposed=head.transposed, precision=head.dot.params["precision"]), bias
        )
        return [y if cut.inputs[0] is head.result else jax.lax.stop_gradient(y) for cut in cuts]

    return Replacement([cut.output for cut in cuts], logits, (head.operands,), notes=changes(RULE.name, DROPPED_ROWS))


RULE: Rule[Match] = Rule("kept_rows", Phase.FUSE, ("slice",), match, build)
