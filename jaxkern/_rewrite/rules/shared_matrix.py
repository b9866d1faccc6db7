"""Keeps XLA from merging the matmuls of two copies of a model, which would join their inputs and slice the result."""

from typing import NamedTuple

from jaxkern._core.partition import device_count
from jaxkern._ops.lora import kernels as lora
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value, is_cast, is_matmul, is_part_of
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules import mlp
from jaxkern._rewrite.rules.rule import Phase, Rule, changes
from jaxkern._rewrite.rules.separate_matmuls import aliases

_MAX_COPIES = 4  # A matrix with more readers is a recurrent layer's, whose matmuls depend on each other.


class Match(NamedTuple):
    reader: Node
    matrix: Value


def match(graph: Graph, node: Node) -> Match | None:
    if not _multiplies(node) or device_count([x.aval for x in node.inputs]) > 1:
        return None
    # With few rows, reading the matrix once is worth the copies.
    largest = max(x.size for x in node.inputs)
    for matrix in (x for x in reversed(node.inputs) if len(x.shape) > 1 and x.size < largest):
        parameter = walks.behind(matrix, _keeps_elements)
        if parameter.node or parameter.constant is not None or len(parameter.users) > _MAX_COPIES:
            continue
        if next(filter(_multiplies, walks.downstream(parameter, _keeps_elements)), node) is not node:
            return Match(node, matrix)
    return None


def build(found: Match) -> Replacement:
    notes = changes(RULE.name, "matmuls of one matrix kept apart")
    return Replacement(
        [], lambda x: aliases(x, 1), (found.matrix,), notes=notes, hands_on=(found.matrix, [found.reader])
    )


def _multiplies(node: Node) -> bool:
    return is_matmul(node) or any(is_part_of(node, op) for op in (lora.NAME, *mlp.RULE.ops))


def _keeps_elements(node: Node) -> bool:
    return is_cast(node) or node.name == "stop_gradient"


RULE: Rule[Match] = Rule("shared_matrix", Phase.TUNE, ("dot_general", "inside_op"), match, build)
