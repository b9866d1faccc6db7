"""A `ragged_dot_general`, which XLA would expand into a masked matmul of all rows for every group."""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._core import precision
from jaxkern._ops.ragged import kernels
from jaxkern._ops.ragged.reference import NAME, Groups, Operands, Options
from jaxkern._rewrite.graph import facts
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.lowering import uncast
from jaxkern._rewrite.graph.nodes import FLOATS, OWN_ALGORITHM, Node, names_algorithm
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import axes
from jaxkern._rewrite.read.axes import Order
from jaxkern._rewrite.read.experts import RAGGED, Matmul
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel


class Match(NamedTuple):
    matmul: Matmul
    examples: list[Order]  # The dimensions before the ragged one, each of whose indices may have its own groups.


def match(graph: Graph, node: Node) -> Match | Refusal:
    matmul = Matmul.of(node)
    if not (reason := _obstacle(matmul)):
        return Match(matmul, matmul.batch + (matmul.free[0][:-1] if matmul.has_groups_of_rows else []))
    groups = node.inputs[2].shape[-1]
    return Refusal(NAME, f"{reason}, so XLA masks all rows for each of {groups} groups", groups * node.output.size)


def build(found: Match) -> Replacement:
    matmul, examples = found
    (dot, width), (left, right) = (matmul.dot, matmul.width), map(matmul.operand, (0, 1))
    dtype = precision.promote(*(x.dtype for x in dot.inputs[:2]))
    transposed = matmul.has_groups_of_rows and matmul.is_transposed(1)
    options, columns = Options(transposed, dot.output.dtype, dot.params["precision"]), axes.joined(matmul.free[1])
    if matmul.has_groups_of_rows:
        of_left = [matmul.free[0][-1], width]
        of_right = [matmul.groups, *[width, columns][:: -1 if transposed else 1]]
    else:
        of_left, of_right = [width, axes.joined(matmul.free[0])], [width, columns]

    matrix = uncast(right.value) if matmul.has_groups_of_rows else right.value
    is_uncast = matrix is not right.value

    def one_example(a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
        groups, op = Groups.of(sizes, len(a)), kernels.best(options, dtype, None)
        if matmul.has_groups_of_rows:
            return kernel(dataclasses.replace(op, scanned=facts.scanned(right.value)), NAME, Operands(a, b, groups))
        cotangent = kernels.MatrixCotangent(options, op.in_blocks, counted_by_explain=True)
        return kernel(cotangent, NAME, kernels.CotangentOperands(a, b, groups))

    def ragged_dot(a: jax.Array, b: jax.Array, sizes: jax.Array) -> jax.Array:
        a, b = (
            axes.arranged(x, operand.order, [*examples, *own], full=True)
            for x, operand, own in [
                (a.astype(dtype), left, of_left),
                (b if is_uncast else b.astype(dtype), right, of_right),
            ]
        )
        sizes = jnp.broadcast_to(sizes, (*a.shape[:-2], sizes.shape[-1]))
        y = functools.reduce(lambda f, _: jax.vmap(f), examples, one_example)(a, b, sizes)
        return y if matmul.has_groups_of_rows else jnp.moveaxis(y, -3, 0)

    return Replacement([dot.output], ragged_dot, (left.value, matrix, dot.inputs[2]))


def _obstacle(matmul: Matmul) -> str | None:
    dot, numbers = matmul.dot, matmul.dot.params["ragged_dot_dimension_numbers"]
    if names_algorithm(dot):
        return OWN_ALGORITHM
    if other := next((x.dtype for x in (*dot.inputs[:2], dot.output) if x.dtype not in FLOATS), None):
        return f"the kernels take float32, bfloat16 and float16, not {other}"
    sums_groups = list(numbers.dot_dimension_numbers[0][0]) == list(numbers.lhs_ragged_dimensions)
    if not (matmul.has_groups_of_rows or sums_groups) or dot.params["group_offset"] is not None:
        return "its ragged axis is neither the last of its rows nor the only one that it sums over, or has an offset"
    return None if all(x.size for x in dot.inputs) else "an operand is empty"


RULE: Rule[Match] = Rule(NAME, Phase.FIND, (RAGGED,), match, build, ops=(NAME,))
