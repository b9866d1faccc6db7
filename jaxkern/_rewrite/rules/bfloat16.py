"""A matmul that `precision=` has lowered and no op has taken. Its gradients are float32 again."""

import jax

from jaxkern._core import notes, partition
from jaxkern._ops.bfloat16.ops import NAME, Matmul
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.lowering import Uncast
from jaxkern._rewrite.graph.nodes import Node
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.rules.rule import Phase, Rule


def match(graph: Graph, dot: Node) -> Node | None:
    return dot if dot.lowered else None


def build(dot: Node) -> Replacement:
    result, operands = dot.output, list(map(Uncast.of, dot.inputs))
    op = Matmul(_axes(dot), result.dtype, partition.explicit_sharding(result.aval))

    def matmul(arrays: list[jax.Array]) -> jax.Array:
        with notes.scope(NAME):
            return op.differentiable("auto", tuple(map(Uncast.evaluate, operands, arrays)))

    return Replacement([result], matmul, ([each.source for each in operands],))


def _axes(dot: Node) -> tuple[tuple[int, ...], ...]:
    (summed, shared), (left, right) = dot.params["dimension_numbers"], (len(x.shape) for x in dot.inputs)
    partners = dict(zip((*summed[1], *shared[1]), (*summed[0], *shared[0]), strict=True))
    of_left, of_right = tuple(range(left)), tuple(partners.get(axis, left + axis) for axis in range(right))
    return of_left, of_right, (*shared[0], *(axis for axis in (*of_left, *of_right) if axis not in partners.values()))


RULE: Rule[Node] = Rule(NAME, Phase.TUNE, ("dot_general",), match, build)
