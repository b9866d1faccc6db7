"""The skip connection around a norm that has no residual add before it, as at the top of a scan's body.

XLA adds the two cotangents of x inside its own norm. Beside a kernel, that sum would be a pass of its own.
"""

from typing import Any

from jaxkern._ops.norm.kernels import Norm, NormWithSkip
from jaxkern._rewrite import streams
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Node


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(Norm)) or node.operands.residual is not None:
        return
    x = node.operands.x
    adds = [user for user in x.users if user.name == "add" or (user.op(Norm) and user.operands.residual is not None)]
    if not adds:
        return

    def replacement(operands: Any) -> Any:
        y, x = kernel(NormWithSkip(op.options), op.options.name, operands, node.call.backend)
        return y, streams.depending_only_on(x, operands.x)

    graph.replace([node.results.y, graph.copy_for(adds, x)], replacement, node.operands, at=node)
