"""Saves passes before fp8 matmuls: an array is quantised once for all of them, and a norm gives its own maximum."""

import dataclasses
from typing import NamedTuple

import jax

from jaxkern._core import notes
from jaxkern._ops.float8 import ops
from jaxkern._ops.float8.reference import NAME
from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import Operands, Results
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value, is_part_of, is_rearrangement
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules.rule import Phase, Rule, changes, kernel


class Repeat(NamedTuple):
    node: Node
    first: Node


class OfNorm(NamedTuple):
    norm: Node
    maxima: list[Value]


def match_repeat(graph: Graph, node: Node) -> Repeat | None:
    if not _calls(node, ops.amax, ops.quantize):
        return None
    for other in walks.downstream(walks.behind(node.inputs[0], _keeps_maximum), _keeps_maximum):
        if other is node:
            return None
        is_alike = other.params.get("jaxpr") is node.params["jaxpr"]
        if is_alike and all(map(walks.same, other.inputs, node.inputs)):
            return Repeat(node, other)
    return None


def build_repeat(found: Repeat) -> Replacement:
    said = changes(
        REPEAT.name, *["an array that several matmuls read is quantised once"] * _calls(found.node, ops.quantize)
    )
    return Replacement(found.node.outputs, lambda arrays: arrays, (found.first.outputs,), notes=said)


def match_norm(graph: Graph, node: Node) -> OfNorm | None:
    if not node.op(Norm) or node.skipped:
        return None
    readers = walks.downstream(node.results.y, _keeps_maximum)
    maxima = [each.output for each in readers if _calls(each, ops.amax)]
    return OfNorm(node, maxima) if maxima else None


def build_norm(found: OfNorm) -> Replacement:
    (norm, maxima), op = found, found.norm.call.kernel
    name = notes.innermost(str(norm.eqn.source_info.name_stack)) or op.options.name
    op = dataclasses.replace(op, options=dataclasses.replace(op.options, amax=True))

    def with_maximum(operands: Operands) -> Results:
        results = kernel(op, name, operands, norm.call.backend)
        return results._replace(amax=[results.amax] * len(maxima))

    said = changes(NORM.name, "the norm's kernel gives the maximum for fp8's scale")
    return Replacement(jax.tree.leaves(norm.results._replace(amax=maxima)), with_maximum, (norm.operands,), notes=said)


def _calls(node: Node, *functions: jax.stages.Wrapped) -> bool:
    return is_part_of(node, NAME) and node.params.get("name") in [each.__name__ for each in functions]  # type: ignore[attr-defined]


def _keeps_maximum(node: Node) -> bool:
    return is_rearrangement(node) or node.name == "stop_gradient"


REPEAT: Rule[Repeat] = Rule("quantize_once", Phase.FUSE, ("inside_op",), match_repeat, build_repeat)
NORM: Rule[OfNorm] = Rule("norm_amax", Phase.FUSE, ("op",), match_norm, build_norm)
