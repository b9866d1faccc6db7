"""Keeps XLA from merging products that share an operand, which costs slices of the result and joins of its gradient."""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.notes import Note
from jaxkern._rewrite.graph import Graph, rebind
from jaxkern._rewrite.nodes import CURVES, OPAQUE, Node, feeds

_MAX_SIBLINGS = 8  # An array that more products read, such as a conditioning vector, is read by every layer.


def rewrite(graph: Graph, node: Node) -> None:
    if node.name != "dot_general" or len((shared := node.inputs[0]).users) > _MAX_SIBLINGS:
        return
    if not jnp.issubdtype(shared.dtype, jnp.floating):
        return
    dots = [user for user in shared.users if user.name == "dot_general" and user.inputs[0] is shared]
    if len(dots) < 2 or node is not dots[0] or not any(feeds(dot.output, OPAQUE | CURVES) for dot in dots):
        return

    def apart(x: jax.Array, matrices: list[jax.Array]) -> list[Any]:
        triples = zip(dots, _aliases(x, len(dots)), matrices, strict=True)
        return [rebind(dot, [alias, matrix], dot.params) for dot, alias, matrix in triples]

    # Under a checkpoint, the backward pass makes its own aliases, so that a scan saves the array only once.
    # Inside the user's own, a second would hide the products from its policy.
    replacement = apart if graph.recomputed else jax.checkpoint(apart, prevent_cse=False)
    first, *_ = graph.replace(
        [dot.output for dot in dots], replacement, shared, [dot.inputs[1] for dot in dots], at=node
    )
    first.notes.append(Note(None, f"{len(dots)} products of one array kept apart"))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _aliases(x: jax.Array, count: int) -> tuple[jax.Array, ...]:
    """The array several times, as values that XLA cannot tell are the same."""
    return lax.optimization_barrier((x,) * count)


@_aliases.defjvp
def _aliases_jvp(count: int, primals: Any, tangents: Any) -> Any:
    # Each tangent is made from the last. The cotangents are then added one at a time, which cuBLAS does itself.
    chain = itertools.accumulate(tangents * count, lambda last, _: jnp.copy(last))
    return _aliases(primals[0], count), tuple(chain)
