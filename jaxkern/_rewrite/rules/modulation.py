"""A scale and shift for each example after a call of one of our norms, as in adaLN."""

from typing import NamedTuple

import jax

from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import Operands
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.affine import Affine, AffineAlgebra
from jaxkern._rewrite.read.algebra import X
from jaxkern._rewrite.read.polynomial import ONE, ZERO
from jaxkern._rewrite.rules.gate import called_with
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule


class Match(NamedTuple):
    norm: Node
    algebra: AffineAlgebra
    results: list[Value]
    affine: Affine  # The norm's own scale and bias, and then the modulation.


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    if not (op := node.op(Norm)) or node.results.y.shape[-1] < 2:
        return None
    algebra, given = AffineAlgebra(node.results.y), node.operands
    forms = {value: form for value, form in algebra.affine_forms(X, X).items() if algebra.is_modulated(form)}
    if not forms:
        return None
    try:
        results, outer, _ = algebra.last_of(forms)
    except Mismatch as mismatch:
        return Refusal(RULE.name, str(mismatch))
    if leak := walks.leak(walks.upstream(results, algebra.known.__contains__), [*results, node.results.total]):
        return Refusal(RULE.name, leak)
    scale = ONE if given.scale is None else algebra.operand(given.scale, per_row=False) + op.options.scale_offset
    bias = ZERO if given.bias is None else algebra.operand(given.bias, per_row=False)
    return Match(node, algebra, results, Affine(scale=scale * outer.scale, bias=bias * outer.scale + outer.bias))


def build(found: Match) -> Replacement:
    (norm, algebra, results, affine), given = found, found.norm.operands
    operands = algebra.operands_of(affine)

    def modulated(others: Operands, arrays: list[jax.Array]) -> list[jax.Array]:
        shape = algebra.shape_for([*operands.values(), *filter(None, [given.gate])])
        arguments = affine.arguments(dict(zip(operands, arrays, strict=True)), shape)
        offset, dtype = arguments.pop("scale_offset"), results[0].dtype
        new = called_with(norm, others._replace(**arguments), shape, scale_offset=offset, dtype=dtype)
        return [*[new.y] * len(results), new.total]

    old = [*results, *filter(None, [norm.results.total])]
    return Replacement(old, modulated, (given._replace(scale=None, bias=None), list(operands.values())))


RULE: Rule[Match] = Rule("modulation", Phase.FUSE, ("op",), match, build)
