"""An MLP, gated or not. The search starts at its last matmul. Gate and up may be parts of one matmul."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core.partition import device_count
from jaxkern._ops.lora import reference as lora
from jaxkern._ops.mlp.kernels import Mlp
from jaxkern._ops.mlp.reference import Operands as MlpOperands
from jaxkern._ops.mlp.reference import Options
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.lowering import uncast
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_matmul, is_reshape
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import activations
from jaxkern._rewrite.read.adapters import Adapted, Parameters
from jaxkern._rewrite.read.contraction import Contraction, Operands, Part
from jaxkern._rewrite.rules import misses
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel

_WAY_OUT = "the kernels take silu, gelu, relu or its square, directly between the matmuls"
OTHER_INPUTS = "gate and up are not matmuls of the same array, with matrices of the same layout"


class Match(NamedTuple):
    activation: str
    parts: list[Part]  # The activated one, and any other factor.
    down: Contraction
    adapted: Adapted | None  # The last matmul with its adapter.
    returns_hidden: bool  # Whether anything else reads the hidden layer.


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    refusal, read_part = None, functools.cache(part_of)
    adapted = Adapted.around(node)
    if has_experts(node) or (adapted and adapted.dot is not node):
        return None
    sides = [adapted.side] if adapted else (1, 0)
    adapted = None if adapted and adapted.obstacle() else adapted
    for down in (Contraction(node, side) for side in sides if is_matmul(node)):
        hidden = down.x
        if not adapted and node is not max(filter(is_matmul, hidden.users), key=lambda dot: dot.output.size):
            continue
        try:
            found = activations.activated(hidden, read_part)
        except Mismatch as mismatch:
            refusal = refusal or unread(hidden, str(mismatch), read_part, down.obstacle())
            continue
        parts: list[Part] = list(filter(None, map(read_part, found.inputs)))
        last = [*adapted.input_steps, *adapted.nodes] if adapted else [node]
        if reason := _obstacle(graph, parts, down) or _leak(found, parts, down, last):
            return Refusal(name(len(parts)), reason, hidden.size)
        return Match(found.activation, parts, down, adapted, not set(hidden.users) <= set(last))
    return refusal


def drawback(found: Match) -> str | None:
    first = found.parts[0]
    if splits_columns(first):
        return "gate and up share an axis that may be split over devices, so that slicing their matrix would move it"
    return first.of.drawback()


def splits_columns(part: Part) -> bool:
    """Whether it is cut from an axis that devices may share."""
    return part.shape[-1] != part.of.result.shape[-1] and device_count([part.of.result.aval]) > 1


def build(found: Match) -> Replacement:
    (activation, parts, down, adapted, returns_hidden), op_name = found, name(len(found.parts))
    of_down = lora.Options(down.transposed, bool(adapted and adapted.is_wide), facts.scanned(down.matrix))
    is_scanned = all(part == Part.whole(part.of) and facts.scanned(part.of.matrix) for part in parts)
    options = Options(activation, lora.Options(parts[0].of.transposed, scanned=is_scanned), of_down, returns_hidden)
    op = Mlp(options, down.x.sharding if down.x.shape[:-1] == parts[0].of.x.shape[:-1] else None)

    def mlp(x: jax.Array, firsts: list[Any], last: Operands[jax.Array], own: Any, terms: list[jax.Array]) -> Any:
        rows = x.shape[:-1]
        matrices, biases, adapters, addends = zip(
            *(flat(part, *each) for part, each in zip(parts, firsts, strict=True)), strict=True
        )
        adapter, bias = adapted.adapter(own) if adapted else (None, None)
        if adapter and adapter.keep is not None:
            adapter = adapter._replace(keep=adapter.keep.reshape(*rows, -1))
        _, matrix, own_bias = down.flattened(last)
        results = kernel(op, op_name, MlpOperands(x, matrices, biases, matrix, own_bias, adapters, adapter, addends))
        y, *hidden = results if returns_hidden else [results]
        return adapted.finished(y, bias, terms) if adapted else y if down.side else jnp.moveaxis(y, -1, 0), hidden

    firsts = [
        (
            Operands(None, uncast(each.matrix), each.operands.bias),
            each.adapted and each.adapted.parameters,
            each.addends,
        )
        for each in (part.of for part in parts)
    ]
    last = Operands(None, uncast(down.matrix), adapted and adapted.bias)
    own, terms = (adapted.parameters, [term.value for term in adapted.terms]) if adapted else (None, [])
    old = [adapted.result if adapted else down.result, *[down.x] * returns_hidden]
    return Replacement(old, mlp, (parts[0].of.x, firsts, last, own, terms), op=op_name)


def flat(
    part: Part, arrays: Operands[jax.Array], own: Parameters[jax.Array], addends: tuple[jax.Array, ...]
) -> tuple[jax.Array, jax.Array | None, lora.Adapter | None, jax.Array | None]:
    """The matrix, the bias, the adapter and the addend of these columns."""
    (_, matrix, bias), x, addend = part.of.flattened(arrays, part.cut), part.of.x, None
    if addends:
        total = functools.reduce(jnp.add, (each.reshape(*x.shape[:-1], -1) for each in addends))
        addend = part.cut(total, total.ndim - 1).astype(x.dtype)
    if not part.of.adapted:
        return matrix, bias, None, addend
    adapter, added = part.of.adapted.adapter(own)
    if added is not None:
        bias = part.cut(added, 0) + (0 if bias is None else bias)
    return matrix, bias, adapter._replace(b=part.cut(adapter.b, 1)), addend


def has_experts(dot: Node) -> bool:
    """Whether a matmul has more than one matrix."""
    return dot.name != "dot_general" or bool(dot.params["dimension_numbers"][1][0])


def name(inputs: int) -> str:
    return "gated_mlp" if inputs > 1 else "mlp"


def part_of(value: Value) -> Part | None:
    """The columns of a matmul that are this value's last axis."""
    whole = Contraction.of(value)
    part = Part.whole(whole) if whole else Part.giving(walks.behind(value, is_reshape))
    return part if part and part.is_row_major and math.prod(part.shape) == value.shape[-1] else None


def unread(hidden: Value, why: str, is_input: Callable[[Value], object], obstacle: str | None = None) -> Refusal | None:
    """For a matmul's input that is none of our activations, if it is some activation of a matmul's result."""
    if not (nodes := misses.activation_before(hidden)):
        return None
    given = {x for node in nodes for x in node.inputs if is_input(x)}
    inputs = [x for x in given if not any(given.intersection(user.outputs) for user in x.users)]
    select = hidden.made_by("select_n")
    if select and 0 in map(facts.number, select.inputs[1:]) and not misses.activation_before(select.inputs[0]):
        why = "the hidden layer has dropout"
    return Refusal(name(len(inputs)), obstacle or f"{why}; {_WAY_OUT}", hidden.size)


def _obstacle(graph: Graph, parts: list[Part], down: Contraction) -> str | None:
    first, last = parts[0].of, parts[-1].of
    obstacle = first.obstacle(takes_terms=True) or last.obstacle(takes_terms=True) or down.obstacle()
    if reason := obstacle or first.saved(graph.context) or last.saved(graph.context):
        return reason
    if not walks.same(first.x, last.x) or first.transposed != last.transposed:
        return OTHER_INPUTS
    return dtype_obstacle(first.x, down.x)


def dtype_obstacle(x: Value, hidden: Value) -> str | None:
    return None if x.dtype == hidden.dtype else f"the first matmul is of {x.dtype} and the last of {hidden.dtype}"


def first_nodes(found: activations.Activated, parts: list[Part]) -> list[Node]:
    """From the first matmuls to the hidden layer."""
    nodes = [*found.nodes, *(node for part in parts for node in part.of.nodes)]
    results = {part.of.result for part in parts}
    nodes += (node for x in found.inputs for node in walks.chain(x, lambda node: results.isdisjoint(node.outputs)))
    return nodes


def _leak(found: activations.Activated, parts: list[Part], down: Contraction, last: list[Node]) -> str | None:
    """`last` are the nodes from the hidden layer to the result."""
    nodes = first_nodes(found, parts)
    if down.dot.inputs[down.side].node in nodes:
        return "the hidden layer is also used as the last matrix"
    return down.x.pinned or walks.leak([*nodes, *last], [down.x, last[-1].output])


RULE = Rule("mlp", Phase.FIND, ("dot_general",), match, build, drawback, ops=("mlp", "gated_mlp"), needs_16_bits=True)
