"""An MLP for each expert, around `ragged_dot` or batched by einsum. The search starts at its last matmul."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from jaxkern._core import backend
from jaxkern._ops.lora import reference as lora
from jaxkern._ops.mlp.experts import Experts
from jaxkern._ops.mlp.reference import Operands, Options
from jaxkern._ops.ragged import reference as ragged
from jaxkern._rewrite.graph import checkpoints, facts, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.lowering import uncast
from jaxkern._rewrite.graph.nodes import MATMULS, Mismatch, Node, arithmetic_obstacle, is_matmul
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import activations, axes
from jaxkern._rewrite.read.axes import Operand, Order
from jaxkern._rewrite.read.contraction import SAVED
from jaxkern._rewrite.read.experts import Matmul, Projection
from jaxkern._rewrite.rules import mlp
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel

_OTHER_AXES = "its first and last matmuls do not have the same experts and rows"


@dataclasses.dataclass(frozen=True)
class First:
    """Gate or up. The last matmul tells which of its axes are the `experts`, the `rows` and the `hidden` ones."""

    projection: Projection
    side: int  # Its matrix.
    experts: Order
    rows: Order
    hidden: Order

    @classmethod
    def of(cls, projection: Projection, down: Matmul, side: int) -> "First":
        """The hidden layer is the operand of `down` that is not on this side."""
        matmul, hidden = projection.matmul, down.dot.inputs[1 - side]
        own = dict(zip(down.dimensions[1 - side], axes.by_dimension(projection.order, hidden.shape), strict=True))
        summed = [(axis,) for axis in down.width]
        roles = down.batch, down.free[1 - side], summed
        experts, rows, columns = (axes.joined(map(own.__getitem__, each)) for each in roles)
        for matrix in (1,) if down.group_sizes else (1, 0):
            found = cls(projection, matrix, experts + matmul.groups, rows, columns)
            of_x, of_matrix = (set(projection.after_cuts(each.order)) for each in (found.x, found.matrix))
            wanted = set(axes.joined([found.rows, matmul.width]))
            x_fits = of_x == set(found.x_order) and of_x in (wanted, wanted | set(axes.finest(experts)))
            if x_fits and of_matrix == set(axes.joined([found.experts, matmul.width, columns])):
                return found
        raise Mismatch(_OTHER_AXES)

    @property
    def x(self) -> Operand:
        matmul = self.projection.matmul
        return Operand(matmul.dot.inputs[1 - self.side], axes.joined(matmul.dimensions[1 - self.side]))

    @property
    def x_order(self) -> Order:
        return axes.finest(self.x.order)

    @property
    def matrix(self) -> Operand:
        return self.projection.matmul.operand(self.side)

    @property
    def leading(self) -> Order:
        """The axes of all experts' rows, one expert after another."""
        return self.rows if self.projection.matmul.group_sizes else self.experts + self.rows

    @property
    def x_layout(self) -> list[tuple[int, int]]:
        """Equal for two that arrange x alike."""
        wanted = axes.joined([self.leading, self.projection.matmul.width])
        return [(self.x_order.index(axis), axis.size) for axis in wanted if axis in self.x_order]

    def arrays(self, matrix: jax.Array, terms: list[jax.Array], *, transposed: bool) -> tuple[Any, Any, Any]:
        """The matrix, the bias and the addend."""
        projection, of_bias = self.projection, [self.experts, self.hidden]
        sums: dict[bool, jax.Array] = {}
        for x, (_, order) in zip(terms, projection.terms, strict=True):
            is_bias = set(projection.after_cuts(order)) <= set(axes.joined(of_bias))
            x = projection.arranged(x, order, of_bias if is_bias else [self.leading, self.hidden])
            sums[is_bias] = sums[is_bias] + x if is_bias in sums else x
        inner = [projection.matmul.width, self.hidden][:: -1 if transposed else 1]
        matrix = projection.arranged(matrix, self.matrix.order, [self.experts, *inner])
        return matrix, sums.get(True), jax.tree.map(lambda each: each.astype(self.x.value.dtype), sums.get(False))


class Match(NamedTuple):
    activation: str
    firsts: list[First]  # The activated one, and any other factor.
    down: Matmul
    side: int  # Its matrix.


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    if not is_matmul(node) or not mlp.has_experts(node):
        return None
    refusal, projection_of, down = None, functools.cache(Projection.of), Matmul.of(node)
    for side in (1,) if down.group_sizes else (1, 0):
        hidden = node.inputs[1 - side]
        try:
            found = activations.activated(hidden, projection_of)
        except Mismatch as mismatch:
            refusal = refusal or mlp.unread(hidden, str(mismatch), projection_of)
            continue
        projections: list[Projection] = list(filter(None, map(projection_of, found.inputs)))
        nodes = [*found.nodes, *(each for projection in projections for each in projection.nodes), node]
        try:
            result = Match(found.activation, [First.of(each, down, side) for each in projections], down, side)
            if reason := _obstacle(graph, result) or walks.leak(nodes, [node.output]):
                raise Mismatch(reason)
        except Mismatch as mismatch:
            return Refusal(mlp.name(len(projections)), str(mismatch), hidden.size)
        return result
    return refusal


def drawback(found: Match) -> str | None:
    first = found.firsts[0]
    is_shared = first.x.value.size < axes.size(axes.joined([first.leading, first.projection.matmul.width]))
    if is_shared and axes.size(first.hidden) < 2 * axes.size(first.projection.matmul.width):
        return "every expert takes all rows, and copying them would cost more than a pass over so narrow a hidden layer"
    return None


def build(found: Match) -> Replacement:
    activation, firsts, down, side = found
    first, name, last = firsts[0], mlp.name(len(firsts)), down.operand(side)
    transposed = first.projection.matmul.is_transposed(first.side)
    is_scanned = all(not each.projection.cuts and facts.scanned(each.matrix.value) for each in firsts)
    of_down = lora.Options(down.is_transposed(side), scanned=facts.scanned(last.value))
    options = Options(activation, lora.Options(transposed, scanned=is_scanned), of_down)

    def experts(x: jax.Array, parameters: list[Any], matrix: jax.Array, sizes: jax.Array | None) -> jax.Array:
        x = axes.arranged(x, first.x.order, [first.leading, first.projection.matmul.width], full=True)
        arrays = (each.arrays(*own, transposed=transposed) for each, own in zip(firsts, parameters, strict=True))
        matrices, biases, addends = zip(*arrays, strict=True)
        inner = [down.width, axes.joined(down.free[side])][:: -1 if options.down.transposed else 1]
        matrix = axes.arranged(matrix, last.order, [axes.joined([*down.batch, down.groups]), *inner])
        groups = (
            ragged.Groups.even(len(matrix), len(x) // len(matrix)) if sizes is None else ragged.Groups.of(sizes, len(x))
        )
        operands = Operands(x, matrices, biases, matrix, addends=addends, groups=groups)
        y = kernel(Experts(options, backend=backend.requested(None)), name, operands)
        return axes.arranged(y, axes.joined([*down.batch, *down.free[1 - side], *down.free[side]]), down.result)

    parameters = [(uncast(each.matrix.value), [term.value for term in each.projection.terms]) for each in firsts]
    return Replacement(
        [down.dot.output], experts, (first.x.value, parameters, uncast(last.value), down.group_sizes), op=name
    )


def _obstacle(graph: Graph, found: Match) -> str | None:
    (first, *_, last), down = found.firsts * 2, found.down
    for matmul, side in [*((each.projection.matmul, each.side) for each in found.firsts), (down, found.side)]:
        if reason := arithmetic_obstacle(matmul.dot, side):
            return reason
        sizes = [each.group_sizes for each in (matmul, down)]
        if any(sizes) and not (all(sizes) and _is_plain(matmul) and walks.same(*sizes)):  # type: ignore[arg-type]
            return "its matmuls do not all take one matrix of rows in the same groups"
        if matmul.group_sizes and ragged.NAME in graph.context.skip:
            return "it would change an op that skip names"
        if matmul is not down and checkpoints.saves(graph.context.policies, matmul.dot.eqn):
            return SAVED
    if not walks.same(first.x.value, last.x.value) or first.x_layout != last.x_layout:
        return mlp.OTHER_INPUTS
    return mlp.dtype_obstacle(first.x.value, down.dot.inputs[1 - found.side])


def _is_plain(matmul: Matmul) -> bool:
    has_one_axis_of_rows = len(matmul.free[0]) == 1 and not matmul.batch
    return has_one_axis_of_rows and matmul.has_groups_of_rows and matmul.dot.params["group_offset"] is None


RULE = Rule("experts", Phase.FIND, tuple(sorted(MATMULS)), match, build, drawback, ops=mlp.RULE.ops, needs_16_bits=True)
