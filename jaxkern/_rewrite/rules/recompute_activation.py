"""Recomputes the activation between two matmuls in the backward pass, where JAX would save its parts."""

from typing import NamedTuple

import jax

from jaxkern._ops.bfloat16 import ops as bfloat16
from jaxkern._ops.float8 import reference as float8
from jaxkern._ops.lora import kernels as lora
from jaxkern._ops.ragged import reference as ragged
from jaxkern._rewrite.graph import evaluate, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import CURVES, ELEMENTWISE, Node, Value, is_part_of, is_reshape
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules.rule import Phase, Rule, changes

_FUSED = ELEMENTWISE | {"slice", "split", "broadcast_in_dim", "squeeze"}


class Match(NamedTuple):
    nodes: list[Node]
    inputs: list[Value]
    result: Value


def match(graph: Graph, dot: Node) -> Match | None:
    if graph.context.policies or not _is_matmul(dot):  # A second checkpoint would only cost another pass.
        return None
    for result in (walks.behind(x, _moves) for x in dot.inputs):
        nodes = _region(result)
        made = {value for node in nodes for value in node.outputs}
        operands = (x for node in nodes for x in node.inputs if x not in made and (x.node or x.constant is None))
        inputs = list(dict.fromkeys(operands))
        large = [x for x in inputs if x.size >= result.size and x.dtype != bool]
        has_curve = any(node.name in CURVES and node.output.size == result.size for node in nodes)
        if has_curve and 0 < len(large) <= 2 and all(map(_is_matmuls, large)):
            return Match(nodes, inputs, result)
    return None


def build(found: Match) -> Replacement:
    def activation(*arrays: jax.Array) -> jax.Array:
        return evaluate.run(found.nodes, dict(zip(found.inputs, arrays, strict=True)))(found.result)

    notes = changes(RULE.name, "activation recomputed in the backward pass")
    return Replacement([found.result], jax.checkpoint(activation), tuple(found.inputs), notes=notes)


def _moves(node: Node) -> bool:
    return is_reshape(node) or node.name == "transpose"


def _is_matmuls(value: Value) -> bool:
    source = walks.behind(value, lambda node: _moves(node) or walks.is_bias_add(node))
    return bool(source.node and _is_matmul(source.node))


def _is_matmul(node: Node) -> bool:
    return node.name in ("dot_general", "conv_general_dilated") or any(
        is_part_of(node, op.NAME) for op in (lora, ragged, bfloat16, float8)
    )


def _region(result: Value) -> list[Node]:
    """The elementwise nodes that lead to `result` and nowhere else, in order."""

    def is_fused(x: Value) -> bool:
        """A mask, such as dropout's, is smaller than what it is made from."""
        node = x.made_by(*_FUSED)
        return bool(node and not walks.is_bias_add(node) and x.size >= result.size and x.dtype != bool)

    private: dict[Node, None] = {}
    for node in reversed(walks.upstream([result], is_fused) if is_fused(result) else []):
        if not private or all(user in private for value in node.outputs for user in value.users):
            private[node] = None
    return list(reversed(private))


RULE: Rule[Match] = Rule("recompute_activation", Phase.TUNE, ("dot_general", "inside_op"), match, build)
