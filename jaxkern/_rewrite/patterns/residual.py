"""The residual add before a norm."""

from typing import Any

from jaxkern._core import precision
from jaxkern._ops.norm.kernels import Norm
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Node, is_cast, unbroadcast, unwidened


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(Norm)) or node.operands.residual is not None:
        return
    total = node.operands.x
    while total.node and is_cast(total.node) and (len(total.users) == 1 or unwidened(total) is not total):
        total = total.node.inputs[0]
    if not (add := total.made_by("add")) or any(unbroadcast(term)[0].size != total.size for term in add.inputs):
        return
    # The kernel's sum has the dtype of its wider term, so only one term can go without its cast.
    terms = list(map(unwidened, add.inputs))
    if precision.promote(*(term.dtype for term in terms)) != total.dtype:
        terms[1] = add.inputs[1]

    def replacement(operands: Any) -> Any:
        return kernel(op, f"add_{op.options.name}", operands, node.call.backend)

    graph.replace([node.results.y, total], replacement, node.operands._replace(x=terms[0], residual=terms[1]), at=node)
