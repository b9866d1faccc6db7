"""Rows that are gathered or scattered by a permutation, as a mixture of experts sorts its tokens and puts them back."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core.partition import device_count
from jaxkern._ops.ragged.sorting import Operands, Sort
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import FLOATS, Node
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import permutations
from jaxkern._rewrite.rules.rule import Phase, Rule, changes


class Match(NamedTuple):
    node: Node
    rows: permutations.Shuffled


def match(graph: Graph, node: Node) -> Match | None:
    x = node.inputs[0]
    if x.dtype not in FLOATS or len(x.shape) < 2 or not x.size or not permutations.indexes_rows(node):
        return None
    index = permutations.shuffled(node.inputs[1])
    repeats = index and index.repeats(x.shape[0])
    # Where several rows are set in one place, XLA picks the one that stays.
    return Match(node, index) if index and repeats and (repeats == 1 or node.name != "scatter") else None


def drawback(found: Match) -> str | None:
    if device_count([x.aval for x in found.node.inputs]) > 1:
        return "on several devices a gather might move more between them than a scatter; call it inside shard_map"
    return None


def build(found: Match) -> Replacement:
    node, (table, order) = found
    count, by_row = node.inputs[0].shape[0], np.argsort(table, kind="stable").astype(np.int32)

    def moved(order: jax.Array, x: jax.Array, rows: jax.Array, updates: jax.Array | None = None) -> jax.Array:
        every = jnp.arange(order.size, dtype=jnp.int32)
        places = jnp.zeros_like(every).at[order.ravel()].set(every, mode="promise_in_bounds", unique_indices=True)
        places = (places if np.all(np.diff(table) >= 0) else places[by_row]).reshape(count, -1)
        if updates is None:
            return Sort(puts_back=False).differentiable("auto", Operands(x, rows.ravel(), places))
        y = Sort(puts_back=True).differentiable(
            "auto", Operands(updates.reshape(-1, *x.shape[1:]), rows.ravel(), places)
        )
        return y if node.name == "scatter" else x + y

    notes = changes(RULE.name, "sorted rows are gathered in both passes, and never scattered")
    return Replacement([node.output], moved, (order, *node.inputs), notes=notes)


RULE: Rule[Match] = Rule("sorted_rows", Phase.TUNE, ("gather", "scatter", "scatter-add"), match, build, drawback)
