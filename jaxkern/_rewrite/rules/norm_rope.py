"""An RMSNorm of each head, followed by RoPE."""

import dataclasses
from typing import NamedTuple

import jax

from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.rope.kernels import Rotate
from jaxkern._ops.rope.rotation import Operands
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value, is_cast, is_row_view
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules.rule import Phase, Rule, kernel

NAME = "rms_norm_rope"


class Match(NamedTuple):
    norm: Node
    rope: Node
    result: Value


def match(graph: Graph, node: Node) -> Match | None:
    if not (op := node.op(Rotate)) or op.options.norm or len(node.operands.x.users) > 1:
        return None
    if not (norm := head_norm(node.operands.x)):
        return None
    dtype, (user, *others) = norm.operands.x.dtype, node.output.users or [node]
    result = user.output if is_cast(user) and not others and node.output.dtype != dtype else node.output
    return Match(norm, node, result) if result.dtype == dtype else None  # The kernel writes the dtype that it reads.


def build(found: Match) -> Replacement:
    norm, rope, result = found
    options = dataclasses.replace(norm.call.kernel.options, dtype=result.dtype)
    fused = Rotate(dataclasses.replace(rope.call.kernel.options, norm=options, reuse_input=False))

    def norm_and_rope(operands: Operands) -> jax.Array:
        return kernel(fused, NAME, operands._replace(x=operands.x.reshape(rope.output.shape)), rope.call.backend)

    inputs = (rope.operands._replace(x=norm.operands.x, scale=norm.operands.scale),)
    return Replacement([result], norm_and_rope, inputs, op=NAME)


def head_norm(value: Value) -> Node | None:
    """The plain RMSNorm that gives `value`, if nothing else reads it on the way."""
    norm = walks.behind(value, lambda node: is_row_view(node) and len(node.inputs[0].users) == 1).node
    if not norm or not (op := norm.op(Norm)):
        return None
    extras = norm.operands.residual or norm.operands.bias or op.options.token_axes is not None
    return None if op.options.centre or extras else norm


RULE = Rule("norm_rope", Phase.FUSE, ("op",), match, build, ops=(NAME,))
