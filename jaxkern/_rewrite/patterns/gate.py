"""The gate on the branch that a norm's residual add takes: adaLN's for each example, or LayerScale's vector."""

from typing import Any

import jax

from jaxkern._core import precision
from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import Operands, Results, checked
from jaxkern._rewrite.affine import as_parameter, is_parameter, shape_for
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Node, Value, is_cast, is_row_reshape, is_stored, unbroadcast, unwidened


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(Norm)) or (given := node.operands).residual is None or given.gate is not None:
        return
    for term, residual in ((given.x, given.residual), (given.residual, given.x)):
        gated = _gated(term) if term is not residual else None
        # The gate does not widen the kernel's sum, as it may the program's.
        if gated and precision.promote(gated.x.dtype, residual.dtype) == given.total_dtype:
            break
    else:
        return
    operands = given._replace(x=gated.x, residual=residual, gate=gated.gate)
    shape = shape_for([given.x.shape, gated.x.shape], jax.tree.leaves(operands.parameters))

    def replacement(operands: Operands) -> Results:
        return called_with(node, operands, shape, scale_offset=op.options.scale_offset, dtype=op.options.dtype)

    graph.replace(node.outputs, replacement, operands, at=node)


def called_with(norm: Node, operands: Operands, shape: tuple[int, ...], **settings: Any) -> Results:
    """Calls the node's norm on other operands, with the rows regrouped to `shape`. `settings` go to `checked`."""
    options = norm.op(Norm).options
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
    while (node := term.node) and len(term.users) == 1:
        if is_cast(node) or is_row_reshape(node):
            term = node.inputs[0]
            continue
        for x, factor in (node.inputs, node.inputs[::-1]) if node.name == "mul" else ():
            gate, axes = unbroadcast(factor)
            if x.shape == term.shape and is_stored(unwidened(x)) and is_parameter(axes, term.shape):
                return Operands(x=unwidened(x), gate=unwidened(gate))
        break
    return None
