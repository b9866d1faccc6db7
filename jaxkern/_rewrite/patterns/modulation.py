"""A scale and shift for each example after a call of one of our norms, as in adaLN."""

from typing import Any

import jax

from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import Operands
from jaxkern._rewrite.affine import Affine, AffineAlgebra
from jaxkern._rewrite.algebra import X
from jaxkern._rewrite.graph import Graph
from jaxkern._rewrite.nodes import Node
from jaxkern._rewrite.patterns.gate import called_with
from jaxkern._rewrite.polynomial import ONE, ZERO


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(Norm)) or node.results.y.shape[-1] < 2:
        return
    y, total = node.results
    algebra, given = AffineAlgebra(y), node.operands
    forms = {value: form for value, form in algebra.affine_forms(X, X).items() if algebra.is_modulated(form)}
    if not forms:
        return
    results, outer = algebra.last_of(forms)
    if algebra.leaks(results, with_x=True):
        return
    scale = ONE if given.scale is None else algebra.operand(given.scale, per_row=False) + op.options.scale_offset
    bias = ZERO if given.bias is None else algebra.operand(given.bias, per_row=False)
    affine = Affine(scale=scale * outer.scale, bias=bias * outer.scale + outer.bias)
    operands = algebra.operands_of(affine)
    shape = algebra.shape_for([*operands.values(), *filter(None, [given.gate])])

    def replacement(others: Operands, arrays: list[jax.Array]) -> Any:
        arguments = affine.arguments(dict(zip(operands, arrays, strict=True)), shape)
        offset, dtype = arguments.pop("scale_offset"), results[0].dtype
        new = called_with(node, others._replace(**arguments), shape, scale_offset=offset, dtype=dtype)
        return [new.y] * len(results), new.total

    old = [*results, *filter(None, [total])]
    graph.replace(old, replacement, given._replace(scale=None, bias=None), list(operands.values()), at=node)
