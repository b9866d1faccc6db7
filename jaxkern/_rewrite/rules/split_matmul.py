"""Divides a packed matmul, such as q, k and v in one, where its parts would have to be copied out of it."""

import math
from typing import NamedTuple

import jax

from jaxkern._core.partition import device_count
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import OPAQUE, Node, Value
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.contraction import Contraction, Operands, Part
from jaxkern._rewrite.rules.rule import Phase, Rule, changes

_MIN_COLUMNS, _MAX_PARTS = 128, 4  # Narrower or more matmuls would cost more than the copies.
_SMALL_MATRIX = 1 << 18  # Elements. Copying so few costs no more than a launch.


class Match(NamedTuple):
    whole: Contraction
    parts: dict[Value, Part]


def match(graph: Graph, node: Node) -> Match | None:
    whole = node.inputs[0]
    if node is not next(iter(whole.users)) or len(whole.users) > _MAX_PARTS:
        return None
    values = [value for user in whole.users for value in user.outputs or [whole]]
    parts = {value: part for value in values if value is not whole and (part := Part.giving(value))}
    if len(parts) != len(values) or not 1 < len(parts) <= _MAX_PARTS or sum(x.size for x in parts) > whole.size:
        return None
    contraction, widths = parts[values[0]].of, [math.prod(part.shape) for part in parts.values()]
    is_wide = all(width % 8 == 0 and width >= _MIN_COLUMNS for width in widths)
    pays = is_wide and any(walks.feeds(x, OPAQUE) for x in parts)
    return Match(contraction, parts) if pays and contraction.can_evaluate else None


def drawback(found: Match) -> str | None:
    matrix, result = found.whole.matrix, found.whole.result
    if device_count([result.aval, matrix.aval]) > 1:
        return "the matrix may be split over devices, so that slicing it would move it"
    if matrix.size > max(result.size, _SMALL_MATRIX):
        return "the matrix is larger than the result, so it would cost more to copy"
    return None


def build(found: Match) -> Replacement:
    def divided(operands: Operands[jax.Array]) -> list[jax.Array]:
        return [part.evaluate(operands) for part in found.parts.values()]

    notes = changes(RULE.name, f"packed matmul divided into {len(found.parts)}")
    return Replacement(list(found.parts), divided, (found.whole.operands,), notes=notes, keeps_names=True)


RULE: Rule[Match] = Rule("split_matmul", Phase.FIND, ("split", "slice", "unstack"), match, build, drawback)
