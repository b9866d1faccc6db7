"""The residual add before a norm."""

from typing import Any

from jaxkern._core import precision
from jaxkern._ops.norm.kernels import Norm
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Node, is_cast, is_row_reshape, unbroadcast, unwidened


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(Norm)) or node.operands.residual is not None:
        return
    total = node.operands.x
    # The kernel's sum is the one before any cast, so a rounded one may have no other reader.
    while (step := total.node) and (
        is_row_reshape(step) or unwidened(total) is not total or (is_cast(step) and len(total.users) == 1)
    ):
        total = step.inputs[0]
    if not (add := total.made_by("add")) or any(unbroadcast(term)[0].size != total.size for term in add.inputs):
        return
    # The kernel's sum has the dtype of its wider term, so only one term can go without its cast.
    terms = list(map(unwidened, add.inputs))
    if precision.promote(*(term.dtype for term in terms)) != total.dtype:
        terms[1] = add.inputs[1]

    def replacement(operands: Any) -> Any:
        x, residual = (term.reshape(node.operands.x.shape) for term in (operands.x, operands.residual))
        return kernel(op, f"add_{op.options.name}", operands._replace(x=x, residual=residual), node.call.backend)

    graph.replace([node.results.y, total], replacement, node.operands._replace(x=terms[0], residual=terms[1]), at=node)
