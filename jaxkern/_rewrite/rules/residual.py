"""The residual add before a norm."""

from typing import NamedTuple

from jaxkern._core import precision
from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import Operands, Results
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, is_cast, is_narrowing, is_row_reshape
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules.rule import Phase, Rule, kernel


class Match(NamedTuple):
    norm: Node
    add: Node


def match(graph: Graph, node: Node) -> Match | None:
    if not node.op(Norm) or node.operands.residual is not None:
        return None

    def keeps_sum(step: Node) -> bool:
        """The kernel's sum is the one before any cast, so a rounded one may have no other reader."""
        return is_row_reshape(step) or (is_cast(step) and (not is_narrowing(step) or len(step.output.users) == 1))

    add = walks.behind(node.operands.x, keeps_sum).made_by("add")
    return (
        Match(node, add) if add and all(walks.unbroadcast(x)[0].size == add.output.size for x in add.inputs) else None
    )


def build(found: Match) -> Replacement:
    (norm, add), op = found, found.norm.call.kernel
    name, shape = f"add_{op.options.name}", norm.operands.x.shape
    # The kernel's sum has the dtype of its wider term, so only one term can go without its cast.
    x, residual = map(walks.unwidened, add.inputs)
    if precision.promote(x.dtype, residual.dtype) != add.output.dtype:
        residual = add.inputs[1]

    def add_and_norm(given: Operands) -> Results:
        operands = given._replace(x=given.x.reshape(shape), residual=given.residual.reshape(shape))
        return kernel(op, name, operands, norm.call.backend)

    inputs = (norm.operands._replace(x=x, residual=residual),)
    return Replacement([norm.results.y, add.output], add_and_norm, inputs, op=name)


RULE = Rule("residual", Phase.FUSE, ("op",), match, build, ops=("add_rms_norm", "add_layer_norm"))
