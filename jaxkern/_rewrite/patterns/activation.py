"""Recomputes the activation between two products in the backward pass, where JAX would save its parts."""

from typing import Any

import jax

from jaxkern._core.notes import Note
from jaxkern._rewrite import graph as graphs
from jaxkern._rewrite.nodes import CURVES, ELEMENTWISE, Node, Value, is_bias_add, is_reshape

_MAX_NODES = 32
_FUSED = {*ELEMENTWISE, "slice", "split", "broadcast_in_dim"}


def rewrite(graph: graphs.Graph, dot: Node) -> None:
    if dot.name != "dot_general" or graph.recomputed:  # A second checkpoint would only cost another pass.
        return
    for result in dot.inputs:
        while result.node and (is_reshape(result.node) or result.node.name == "transpose"):
            result = result.node.inputs[0]
        nodes = _region(result)
        made = {value for node in nodes for value in node.outputs}
        inputs = list(
            dict.fromkeys(x for node in nodes for x in node.inputs if x not in made and (x.node or x.constant is None))
        )
        large = [x for x in inputs if x.size >= result.size and x.dtype != bool]
        curves = [node for node in nodes if node.name in CURVES and node.output.size == result.size]
        if curves and 0 < len(large) <= 2 and all(map(_is_product, large)):
            _recompute(graph, nodes, inputs, result, curves[0])


def _recompute(graph: graphs.Graph, nodes: list[Node], inputs: list[Value], result: Value, curve: Node) -> None:
    def activation(*arrays: Any) -> jax.Array:
        return graphs.run(nodes, dict(zip(inputs, arrays, strict=True)))(result)

    (new,) = graph.replace([result], jax.checkpoint(activation), *inputs, at=curve)
    new.notes.append(Note(None, "activation recomputed in the backward pass"))


def _is_product(value: Value) -> bool:
    if (node := value.node) and (is_reshape(node) or is_bias_add(node) or node.name == "transpose"):
        return _is_product(node.inputs[0])
    return bool(value.made_by("dot_general", "conv_general_dilated"))


def _region(result: Value) -> list[Node]:
    """The elementwise nodes that lead to `result` and nowhere else, in order."""
    nodes: list[Node] = []
    pending = [result]
    while pending and len(nodes) < _MAX_NODES:
        node = pending.pop(0).node
        if not node or node in nodes or is_bias_add(node) or node.name not in _FUSED:
            continue
        private = not nodes or all(user in nodes for value in node.outputs for user in value.users)
        # A mask, such as dropout's, is smaller than what it is made from.
        if private and node.output.size >= result.size and node.output.dtype != bool:
            nodes.append(node)
            pending += node.inputs
    return nodes[::-1]
