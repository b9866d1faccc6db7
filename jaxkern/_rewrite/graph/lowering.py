"""The casts that `precision=` puts before a float32 matmul.

An op takes a matrix from before such a cast, and casts it itself. Its gradient is then never rounded to 16 bits.
"""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.evaluate import rebind
from jaxkern._rewrite.graph.nodes import Node, Value, is_cast, is_reshape

_SCOPE = "lowered_precision"


class Uncast(NamedTuple):
    """A value as `steps` of `source`, the last first. They only move elements, so they can do so in float32."""

    source: Value
    steps: list[Node]

    @classmethod
    def of(cls, value: Value) -> "Uncast":
        def moves(node: Node) -> bool:
            return (is_reshape(node) or node.name in ("transpose", "slice")) and not node.output.marks

        steps = walks.chain(value, moves)
        start = steps[-1].inputs[0] if steps else value
        return cls(value, []) if uncast(start) is start else cls(uncast(start), steps)

    def evaluate(self, x: jax.Array) -> jax.Array:
        return through(reversed(self.steps), x)


def through(steps: Iterable[Node], x: jax.Array) -> jax.Array:
    """Applies nodes of one operand in turn, to an array of any dtype."""
    return functools.reduce(lambda x, node: rebind(node, [x])[0], steps, x)


def cast(x: jax.Array) -> jax.Array:
    with jax.named_scope(_SCOPE):
        return x.astype(jnp.bfloat16)


def uncast(value: Value) -> Value:
    """What it is such a cast of, or else the value itself."""
    node = value.node
    is_ours = node and is_cast(node) and _SCOPE in str(node.eqn.source_info.name_stack)
    return node.inputs[0] if node and is_ours and node.inputs[0].dtype == jnp.float32 and not value.marks else value
