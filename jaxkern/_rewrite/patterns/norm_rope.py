"""An RMSNorm of each head, followed by RoPE."""

import dataclasses
from typing import Any

import jax

from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.rope.kernels import Rotate
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Node, Value, is_cast, is_row_reshape


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(Rotate)) or op.options.norm or not (norm := head_norm(node.operands.x)):
        return
    x, result = norm.operands.x, node.output
    casts = [user.output for user in result.users if is_cast(user)]
    result = casts[0] if len(casts) == len(result.users) == 1 and result.dtype != x.dtype else result
    if result.dtype != x.dtype:  # The kernel writes the dtype that it reads.
        return
    options = dataclasses.replace(norm.op(Norm).options, dtype=x.dtype)
    fused = Rotate(dataclasses.replace(op.options, norm=options, reuse_input=False))

    def replacement(operands: Any) -> jax.Array:
        heads = operands.x.reshape(node.output.shape)
        return kernel(fused, "rms_norm_rope", operands._replace(x=heads), node.call.backend)

    graph.replace([result], replacement, node.operands._replace(x=x, scale=norm.operands.scale), at=node)


def head_norm(value: Value, readers: int | None = 1) -> Node | None:
    """The plain RMSNorm that gives `value`. It may have so many readers, and nothing else may read the norm."""
    while (node := value.node) and readers in (None, len(value.users)):
        if op := node.op(Norm):
            extras = node.operands.residual or node.operands.bias or op.options.token_axes is not None
            return None if op.options.centre or extras else node
        if not is_cast(node) and not is_row_reshape(node):
            break
        value, readers = node.inputs[0], 1
    return None
