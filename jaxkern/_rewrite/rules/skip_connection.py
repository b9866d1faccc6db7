"""The skip connection around a norm that has no residual add before it, as at the top of a scan's body.

XLA adds the two cotangents of x inside its own norm. Beside a kernel, that sum would be a pass of its own.
"""

from typing import NamedTuple

import jax

from jaxkern._ops.norm.kernels import Norm, NormWithSkip
from jaxkern._ops.norm.reference import Operands
from jaxkern._rewrite import streams
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules.rule import Phase, Rule, kernel


class Match(NamedTuple):
    norm: Node
    adds: list[Node]


def match(graph: Graph, node: Node) -> Match | None:
    if not node.op(Norm) or node.operands.residual is not None or node.skipped:
        return None
    users = node.operands.x.users
    adds = [user for user in users if user.name == "add" or (user.op(Norm) and user.operands.residual is not None)]
    return Match(node, adds) if adds else None


def build(found: Match) -> Replacement:
    norm, options = found.norm, found.norm.call.kernel.options

    def norm_and_skip(operands: Operands) -> tuple[jax.Array, jax.Array | None, jax.Array]:
        y, x, amax = kernel(NormWithSkip(options), options.name, operands, norm.call.backend)
        return y, amax, streams.depending_only_on(x, operands.x)

    return Replacement(norm.outputs, norm_and_skip, (norm.operands,), hands_on=(norm.operands.x, found.adds))


RULE = Rule("skip_connection", Phase.FUSE, ("op",), match, build)
