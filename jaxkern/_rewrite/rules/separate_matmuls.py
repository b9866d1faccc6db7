"""Keeps XLA from merging matmuls that share an operand, which costs slices of the result and joins of its gradient."""

import functools
import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.partition import device_count
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.evaluate import rebind
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import CURVES, OPAQUE, Node, Value
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules.rule import Phase, Rule, changes

type Arrays = tuple[jax.Array, ...]

_MAX_SIBLINGS = 8  # An array that more matmuls read, such as a conditioning vector, is read by every layer.


class Match(NamedTuple):
    shared: Value
    dots: list[Node]
    is_recomputed: bool


def match(graph: Graph, node: Node) -> Match | None:
    if len((shared := node.inputs[0]).users) > _MAX_SIBLINGS or not jnp.issubdtype(shared.dtype, jnp.floating):
        return None
    dots = [user for user in shared.users if user.name == "dot_general" and user.inputs[0] is shared]
    if len(dots) < 2 or node is not dots[0] or not any(walks.feeds(dot.output, OPAQUE | CURVES) for dot in dots):
        return None
    return Match(shared, dots, bool(graph.context.policies))


def drawback(found: Match) -> str | None:
    operands = [x.aval for dot in found.dots for x in dot.inputs]
    return "on several devices, each matmul might gather the array anew" if device_count(operands) > 1 else None


def build(found: Match) -> Replacement:
    shared, dots, is_recomputed = found

    def apart(x: jax.Array, matrices: list[jax.Array]) -> list[list[jax.Array]]:
        return [rebind(dot, pair) for dot, *pair in zip(dots, aliases(x, len(dots)), matrices, strict=True)]

    # Under a checkpoint, the backward pass makes its own aliases, so that a scan saves the array only once.
    # Inside the user's own, a second would hide the matmuls from its policy.
    function = apart if is_recomputed else jax.checkpoint(apart, prevent_cse=False)
    notes = changes(RULE.name, f"{len(dots)} matmuls of one array kept apart")
    return Replacement([dot.output for dot in dots], function, (shared, [dot.inputs[1] for dot in dots]), notes=notes)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def aliases(x: jax.Array, count: int) -> Arrays:
    """The array several times, as values that XLA cannot tell are the same."""
    return lax.optimization_barrier((x,) * count)


@aliases.defjvp
def _aliases_jvp(count: int, primals: Arrays, tangents: Arrays) -> tuple[Arrays, Arrays]:
    # Each tangent is made from the last. The cotangents are then added one at a time, which cuBLAS does itself.
    chain = itertools.accumulate(tangents * count, lambda last, _: jnp.copy(last))
    return aliases(primals[0], count), tuple(chain)


RULE: Rule[Match] = Rule("separate_matmuls", Phase.TUNE, ("dot_general",), match, build, drawback)
