"""Drops the rows that a program pads a `ragged_dot` with and slices off again, as MaxText does for a TPU's tiles."""

from typing import NamedTuple

import jax

from jaxkern._ops.ragged.reference import NAME
from jaxkern._rewrite.graph.evaluate import rebind
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value, slice_index
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.experts import RAGGED, Matmul
from jaxkern._rewrite.rules.rule import Phase, Rule, changes


class Match(NamedTuple):
    dot: Node
    x: Value
    result: Value


def match(graph: Graph, dot: Node) -> Match | None:
    pad, (cut, *others) = dot.inputs[0].made_by("pad"), dot.output.users
    if not pad or others or cut.name != "slice" or NAME in graph.context.skip:
        return None
    x, matmul = pad.inputs[0], Matmul.of(dot)
    if len(x.shape) != 2 or not matmul.has_groups_of_rows or matmul.free[0] != matmul.dimensions[0][:1]:
        return None
    (_, added, _), _ = padding = [tuple(each) for each in pad.params["padding_config"]]
    kept = [slice(0, size, 1) for size in (x.shape[0], *dot.output.shape[1:])]
    is_undone = added >= 0 and padding == [(0, added, 0), (0, 0, 0)] and list(slice_index(cut)) == kept
    return Match(dot, x, cut.output) if is_undone else None


def build(found: Match) -> Replacement:
    def ragged_dot(*arrays: jax.Array) -> list[jax.Array]:
        return rebind(found.dot, arrays)

    notes = changes(RULE.name, "ragged_dot's rows are not padded")
    return Replacement([found.result], ragged_dot, (found.x, *found.dot.inputs[1:]), notes=notes)


RULE: Rule[Match] = Rule("unpadded_rows", Phase.FIND, (RAGGED,), match, build)
