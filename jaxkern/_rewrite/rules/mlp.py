"""An MLP, gated or not. The search starts at its last matmul. Gate and up may be parts of one matmul."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core.partition import device_count
from jaxkern._ops.mlp.kernels import Mlp
from jaxkern._ops.mlp.reference import Operands as MlpOperands
from jaxkern._ops.mlp.reference import Options
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import MATMULS, Mismatch, Node, Value, is_matmul, is_reshape
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import activations
from jaxkern._rewrite.read.contraction import Contraction, Operands, Part
from jaxkern._rewrite.rules import misses
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel

_WAY_OUT = "the kernels take silu, gelu, relu or its square, directly between the matmuls"


class Match(NamedTuple):
    activation: str
    parts: list[Part]  # The activated one, and any other factor.
    down: Contraction


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    refusal, part_of = None, functools.cache(_part)
    for down in (Contraction(node, side) for side in (1, 0) if is_matmul(node)):
        hidden = down.x
        if node is not next(filter(is_matmul, hidden.users)):
            continue
        try:
            found = activations.activated(hidden, part_of)
        except Mismatch as mismatch:
            refusal = refusal or _unread(down, str(mismatch))
            continue
        parts: list[Part] = list(filter(None, map(part_of, found.inputs)))
        if reason := _obstacle(graph, parts, down) or _leak(found, parts, down):
            return Refusal(_name(len(parts)), reason, hidden.size)
        return Match(found.activation, parts, down)
    return refusal


def drawback(found: Match) -> str | None:
    first = found.parts[0]
    if first.shape[-1] != first.of.result.shape[-1] and device_count([first.of.result.aval]) > 1:
        return "gate and up share an axis that may be split over devices, so that slicing their matrix would move it"
    return first.of.drawback()


def build(found: Match) -> Replacement:
    (activation, parts, down), name = found, _name(len(found.parts))
    options = Options(activation, parts[0].of.transposed, down.transposed)
    op = Mlp(options, down.x.sharding if down.x.shape[:-1] == parts[0].of.x.shape[:-1] else None)

    def mlp(x: jax.Array, firsts: list[Operands[jax.Array]], last: Operands[jax.Array]) -> jax.Array:
        flat = (part.of.flattened(each, part.cut) for part, each in zip(parts, firsts, strict=True))
        _, matrices, biases = zip(*flat, strict=True)
        y = kernel(op, name, MlpOperands(x, matrices, biases, down.flattened(last).matrix))
        return y if down.side else jnp.moveaxis(y, -1, 0)

    *firsts, last = (each.operands._replace(x=None) for each in (*(part.of for part in parts), down))  # type: ignore[arg-type]
    return Replacement([down.result], mlp, (parts[0].of.x, firsts, last), op=name)


def _name(inputs: int) -> str:
    return "gated_mlp" if inputs > 1 else "mlp"


def _part(value: Value) -> Part | None:
    """The columns of a matmul that are this value's last axis."""
    whole = Contraction.of(value)
    part = Part.whole(whole) if whole else Part.giving(walks.behind(value, is_reshape))
    return part if part and part.is_row_major and math.prod(part.shape) == value.shape[-1] else None


def _unread(down: Contraction, why: str) -> Refusal | None:
    """For a matmul whose input is none of our activations, if it is some activation of a matmul's result."""
    if not (nodes := misses.activation_before(down.x)):
        return None
    parts = {(part.of.dot, str(part.slices)) for node in nodes for x in node.inputs if (part := _part(x))}
    select = down.x.made_by("select_n")
    if select and 0 in map(facts.number, select.inputs[1:]) and not misses.activation_before(select.inputs[0]):
        why = "the hidden layer has dropout"
    return Refusal(_name(len(parts)), down.obstacle() or f"{why}; {_WAY_OUT}", down.x.size)


def _obstacle(graph: Graph, parts: list[Part], down: Contraction) -> str | None:
    first, last = parts[0].of, parts[-1].of
    obstacle = first.obstacle() or last.obstacle() or down.obstacle()
    if reason := obstacle or first.saved(graph.context) or last.saved(graph.context):
        return reason
    if not walks.same(first.x, last.x) or first.transposed != last.transposed:
        return "gate and up are not matmuls of the same array, with matrices of the same layout"
    if down.x.dtype != first.x.dtype:
        return f"the first matmul is of {first.x.dtype} and the last of {down.x.dtype}"
    return None


def _leak(found: activations.Activated, parts: list[Part], down: Contraction) -> str | None:
    nodes = [*found.nodes, *(node for part in parts for node in part.of.nodes)]
    results = {part.of.result for part in parts}
    nodes += (node for x in found.inputs for node in walks.chain(x, lambda node: results.isdisjoint(node.outputs)))
    if down.dot.inputs[down.side].node in nodes:
        return "the hidden layer is also used as the last matrix"
    return walks.leak([*nodes, down.dot], [down.result])


RULE = Rule("mlp", Phase.FIND, tuple(sorted(MATMULS)), match, build, drawback, ops=("mlp", "gated_mlp"))
