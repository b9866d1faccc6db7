"""Keeps a residual stream that depends on nothing trainable out of JAX's differentiation.

A norm that also gives the stream is one `custom_vjp`, and JAX differentiates all of its results if any operand is
trainable. So a trainable scale alone would have it differentiate all that reads the stream, such as a frozen model's
later layers or a `while_loop`.
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxkern._ops.norm.kernels import Norm
from jaxkern._rewrite.graph.evaluate import Evaluator, rebind
from jaxkern._rewrite.graph.nodes import Node


def calls(nodes: Iterable[Node]) -> dict[Node, Evaluator]:
    """For `evaluate.run`: how to evaluate each norm that gives a stream."""
    return {node: functools.partial(_norm, node) for node in nodes if node.op(Norm) and node.results.total}


def _norm(node: Node, *arrays: jax.Array) -> list[jax.Array]:
    operands, (y, total, *amax) = node.call.operand_tree.unflatten(arrays), rebind(node, arrays)
    if operands.scale is None and operands.bias is None:
        return [y, total, *amax]
    return [y, depending_only_on(total, operands._replace(scale=None, bias=None)), *amax]


@jax.custom_jvp
def depending_only_on(total: jax.Array, sources: Any) -> jax.Array:
    """`total`, with no tangent unless one of `sources` has one."""
    return total


@functools.partial(depending_only_on.defjvp, symbolic_zeros=True)
def _depending_only_on_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    total, (tangent, of_sources) = depending_only_on(*primals), tangents
    if all(isinstance(each, SymbolicZero) for each in jax.tree.leaves(of_sources)):
        return total, SymbolicZero(jax.typeof(total).to_tangent_aval())
    return total, tangent
