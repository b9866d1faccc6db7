"""The gate on the branch that a norm's residual add takes: adaLN's for each example, or LayerScale's vector."""

from typing import Any, NamedTuple

import jax

from jaxkern._core import precision
from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import Operands, Results, checked
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value, is_row_view
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.affine import as_parameter, is_parameter, shape_for
from jaxkern._rewrite.rules.rule import Phase, Rule, kernel


class Match(NamedTuple):
    norm: Node
    operands: Operands
    shapes: list[tuple[int, ...]]  # The ways in which the program groups the rows.


def match(graph: Graph, node: Node) -> Match | None:
    if not node.op(Norm) or (given := node.operands).residual is None or given.gate is not None:
        return None
    for term, residual in ((given.x, given.residual), (given.residual, given.x)):
        gated = _gated(term) if term is not residual else None
        # The gate does not widen the kernel's sum, as it may the program's.
        if gated and precision.promote(gated.x.dtype, residual.dtype) == given.total_dtype:
            operands = given._replace(x=gated.x, residual=residual, gate=gated.gate)
            return Match(node, operands, [given.x.shape, gated.x.shape])
    return None


def build(found: Match) -> Replacement:
    options = found.norm.call.kernel.options

    def gated_norm(operands: Operands) -> Results:
        shape = shape_for(found.shapes, jax.tree.leaves(found.operands.parameters))
        return called_with(found.norm, operands, shape, scale_offset=options.scale_offset, dtype=options.dtype)

    return Replacement(found.norm.outputs, gated_norm, (found.operands,))


def called_with(norm: Node, operands: Operands, shape: tuple[int, ...], **settings: Any) -> Results:
    """Calls the node's norm on other operands, with the rows regrouped to `shape`. `settings` go to `checked`."""
    options = norm.call.kernel.options
    parameters = jax.tree.map(lambda each: as_parameter(each, shape), operands.parameters)
    options, given = checked(
        operands.x.reshape(shape), **parameters, centre=options.centre, epsilon=options.epsilon, **settings
    )
    if operands.residual is None:
        return kernel(Norm(options), options.name, given, norm.call.backend)
    given = given.with_residual(operands.residual.reshape(shape))
    return kernel(Norm(options), f"add_{options.name}", given, norm.call.backend)


def _gated(term: Value) -> Operands | None:
    """The x and gate whose product is `term`, if the kernel would save a pass by multiplying them itself."""
    product = walks.behind(term, lambda node: is_row_view(node) and len(node.output.users) == 1)
    if not (node := product.made_by("mul")) or len(product.users) > 1:
        return None
    x, (gate, axes) = walks.unwidened(node.inputs[0]), walks.unbroadcast(node.inputs[1])
    is_gate = x.shape == product.shape and walks.is_stored(x) and is_parameter(axes, product.shape)
    return Operands(x=x, gate=walks.unwidened(gate)) if is_gate else None


RULE = Rule("gate", Phase.FUSE, ("op",), match, build)
