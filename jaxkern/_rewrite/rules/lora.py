"""A matmul with a low-rank adapter, together with any others that read the same array."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import dot, notes
from jaxkern._ops.lora import kernels
from jaxkern._ops.lora.reference import Operands, Options
from jaxkern._rewrite.graph import checkpoints, facts, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.lowering import uncast
from jaxkern._rewrite.graph.nodes import Node, is_cast, is_view, slice_index
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import axes
from jaxkern._rewrite.read.adapters import Adapted
from jaxkern._rewrite.read.contraction import SAVED
from jaxkern._rewrite.read.logits import DROPPED_ROWS, MOST_ROWS, slices_rows
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, changes, kernel

_MAX_SIBLINGS = 4  # An array that more matmuls read, such as an encoder's result, is read by every layer.


class Match(NamedTuple):
    siblings: list[Adapted]
    cut: Node | None  # A slice of the rows, which is all that reads the result.


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    if not (found := Adapted.summed_by(node)):
        return None
    if reason := _obstacle(graph, found):
        return Refusal(kernels.NAME, reason)
    readers = walks.readers(walks.behind(found.x, is_view))
    around = (Adapted.around(each) for each in readers[: 4 * _MAX_SIBLINGS] if each.name == "dot_general")
    siblings = {each.add: each for each in around if each and _goes_with(each, found) and not _obstacle(graph, each)}
    if 1 < len(siblings) <= _MAX_SIBLINGS and node in siblings:
        return Match(list(siblings.values()), None)
    return Match([found], _cut(found))


def build(found: Match) -> Replacement:
    siblings, cut = found
    first = siblings[0]
    options = Options(first.transposed, first.is_wide, facts.scanned(*(each.matrix for each in siblings)))
    said = [note for each in siblings for note in each.dot.output.notes]  # Such as why its MLP is not fused.
    said += changes(kernels.NAME, *[DROPPED_ROWS] * bool(cut))

    def matmuls(operands: Operands) -> tuple[jax.Array, ...]:
        results = kernel(kernels.Lora(options), kernels.NAME, operands)
        with notes.scope(kernels.NAME):  # Later rules may pass over what comes after the op, and over its notes.
            return functools.reduce(notes.mark, said, results)

    def adapted(x: jax.Array, matrices: Any, own_biases: Any, parameters: Any, terms: Any) -> list[jax.Array]:
        adapters, biases = zip(*map(Adapted.adapter, siblings, parameters), strict=True)
        matrices = tuple(map(Adapted.as_matrix, siblings, matrices))
        operands = Operands(first.as_rows(x), matrices, adapters, jax.tree.map(jnp.ravel, own_biases))
        if not cut:
            return list(map(Adapted.finished, siblings, matmuls(operands), biases, terms))
        x, keep = jax.tree.map(lambda each: each[slice_index(cut)[:-1]], (operands.x, adapters[0].keep))
        (y,) = matmuls(operands._replace(x=x, adapters=(adapters[0]._replace(keep=keep),)))
        return [functools.reduce(dot.add_bias, [*biases, *map(jnp.ravel, terms[0])], y.astype(first.add.output.dtype))]

    matrices, parameters = [uncast(each.matrix) for each in siblings], [each.parameters for each in siblings]
    terms = [[term.value for term in each.terms] for each in siblings]
    old = [cut.output] if cut else [each.result for each in siblings]
    return Replacement(old, adapted, (first.x, matrices, tuple(each.bias for each in siblings), parameters, terms))


def _obstacle(graph: Graph, found: Adapted) -> str | None:
    return found.obstacle() or (SAVED if checkpoints.saves(graph.context.policies, found.dot.eqn) else None)


def _goes_with(other: Adapted, found: Adapted) -> bool:
    """A term as large as the result might be made from another sibling's."""
    first, second = (
        (sorted(each.dot.params["dimension_numbers"][0][1 - each.side]), each.transposed, each.is_wide)
        for each in (other, found)
    )
    only_biases = all(term.value.size <= axes.size(other.columns) for term in other.terms)
    return first == second and only_biases and walks.same(other.x, found.x)


def _cut(found: Adapted) -> Node | None:
    """As in `logits[:, prompt_length:]`."""
    value = found.result
    while len(value.users) == 1 and is_cast(user := next(iter(value.users))) and not value.pinned:
        value = user.output
    cut, *others = value.users
    if others or not slices_rows(cut) or cut.output.size > MOST_ROWS * value.size:
        return None
    *rows, columns = axes.by_dimension(found.orders["sum"], value.shape)
    is_plain = rows == list(map(axes.finest, found.rows)) and all(axes.finest(x.order) == columns for x in found.terms)
    return cut if is_plain else None


RULE = Rule(kernels.NAME, Phase.FIND, ("add",), match, build, ops=(kernels.NAME,), needs_16_bits=True)
