"""Rounds a 16-bit matmul before a residual stream is added to it, as the program says.

Left alone, XLA has cuBLAS add the stream before it rounds, but only where the matmul has no adapter. A model would then
differ from itself with adapters at zero, by a rounding in each layer of a scan.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value, is_part_of, is_rearrangement
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.adapters import Adapted
from jaxkern._rewrite.rules import float8, mlp
from jaxkern._rewrite.rules.rule import Phase, Rule, changes
from jaxkern._rewrite.rules.separate_matmuls import aliases


class Match(NamedTuple):
    add: Node
    branches: list[Value]


def match(graph: Graph, add: Node) -> Match | None:
    """Only beside a kernel, which pays for the pass that this costs."""
    if (
        not graph.ops
        or add.output.dtype not in (jnp.bfloat16, jnp.float16)
        or len(add.output.shape) < 2
        or Adapted.summed_by(add)
    ):
        return None
    if any(walks.unbroadcast(x)[0].size != add.output.size for x in add.inputs):
        return None
    branches = [x for x in dict.fromkeys(add.inputs) if len(x.users) == 1 and _may_be_matmul(x)]
    return Match(add, branches) if branches else None


def build(found: Match) -> Replacement:
    add, branches = found
    notes = changes(RULE.name, "matmul rounded before the residual add, as it is with an adapter")

    def rounded_sum(*arrays: jax.Array) -> jax.Array:
        pairs = zip(add.inputs, arrays, strict=True)
        return lax.add(*(aliases(array, 1)[0] if x in branches else array for x, array in pairs))

    return Replacement([add.output], rounded_sum, tuple(add.inputs), notes=notes)


def _may_be_matmul(value: Value) -> bool:
    """XLA looks into a checkpoint's forward pass."""
    node = walks.behind(value, lambda node: is_rearrangement(node) or _adds_vector(node)).node
    ops = (*mlp.RULE.ops, *float8.DENSE.ops)
    return bool(node and (node.name in ("dot_general", "remat2") or any(is_part_of(node, op) for op in ops)))


def _adds_vector(node: Node) -> bool:
    return node.name == "add" and walks.unbroadcast(node.inputs[1])[0].size < node.output.size


RULE: Rule[Match] = Rule("rounded_branch", Phase.TUNE, ("add",), match, build)
