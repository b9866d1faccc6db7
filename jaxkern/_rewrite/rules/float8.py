"""The matmuls that `precision="float8"` has chosen: those of an MLP with their activation, and then any other."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import backend, notes, partition
from jaxkern._ops.float8 import ops
from jaxkern._ops.float8.reference import ALIGNMENT, NAME, Quantized
from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.lowering import Uncast
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_cast, is_narrowing
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import activations, roles
from jaxkern._rewrite.read.contraction import Contraction, Operands, Part
from jaxkern._rewrite.rules import mlp
from jaxkern._rewrite.rules.rule import Phase, Rule, kernel, precision_note


class Twice[T](NamedTuple):
    """An operand as the program has it, which gets the gradient, and the earliest array with its numbers."""

    given: T
    source: T


@dataclasses.dataclass(frozen=True)
class Dense:
    """A matmul in any layout. `x_order` puts x's summed axes last, and `matrix_order` the matrix's first or last."""

    of: Contraction
    x_order: tuple[int, ...]
    matrix_order: tuple[int, ...]
    summed: int
    transposed: bool

    @classmethod
    def at(cls, dot: Node) -> "Dense":
        of = Contraction(dot, roles.matrix_side(dot))
        of_x, of_matrix = zip(*sorted(zip(*of.summed_axes, strict=True)), strict=True)
        rows, columns = (
            [axis for axis in range(len(x.shape)) if axis not in own]
            for x, own in [(of.x, of_x), (of.matrix, of_matrix)]
        )
        transposed = [*columns, *of_matrix] == list(range(len(of.matrix.shape)))
        order = (*columns, *of_matrix) if transposed else (*of_matrix, *columns)
        return cls(of, (*rows, *of_x), order, len(of_x), transposed)

    def evaluate(self, x: jax.Array, x8: Quantized, matrix: Twice[jax.Array], rows: Sequence[int]) -> jax.Array:
        """x is in `x_order`, and padded from these rows."""
        matrix = jax.tree.map(lambda each: each.transpose(self.matrix_order), _like(self.of.matrix, matrix))
        matrix8 = _quantized_matrix(matrix.source, self.summed, transposed=self.transposed)
        op = ops.Dense(self.summed, self.transposed, self.of.result.dtype, len(rows))
        y = _unpadded(kernel(op, NAME, ops.Operands(x, (matrix.given,), x8, (matrix8,))), rows)
        return y if self.of.side else jnp.moveaxis(y, range(len(rows)), range(-len(rows), 0))


class Mlp(NamedTuple):
    activation: str
    parts: list[Part]  # The activated one, and any other factor.
    hidden: Value
    down: Dense


def match_dense(graph: Graph, dot: Node) -> Dense | None:
    return Dense.at(dot) if dot.float8 else None


def build_dense(found: Dense) -> Replacement:
    row_axes = len(found.x_order) - found.summed

    def matmul(x: Twice[jax.Array], matrix: Twice[jax.Array]) -> jax.Array:
        x = jax.tree.map(lambda each: each.transpose(found.x_order), _like(found.of.x, x))
        rows = x.given.shape[:row_axes]
        x = jax.tree.map(lambda each: _padded(each, row_axes), x)
        return found.evaluate(x.given, _quantized(x.source, row_axes), matrix, rows)

    inputs = _twice(found.of.x), _twice(found.of.matrix)
    return Replacement([found.of.result], matmul, inputs, op=NAME, notes=[_note(found.of.dot)])


def match_mlp(graph: Graph, dot: Node) -> Mlp | None:
    """What it does not match is left to `match_dense`, one matmul at a time."""
    if not dot.float8 or (down := Dense.at(dot)).x_order != tuple(range(len(down.x_order))) or down.summed != 1:
        return None
    hidden = walks.behind(down.of.x, lambda node: is_cast(node) and not node.output.marks)
    part_of = functools.cache(_part)
    try:
        found = activations.activated(hidden, part_of)
    except Mismatch:
        return None
    parts: list[Part] = list(filter(None, map(part_of, found.inputs)))
    first, last = parts[0].of, parts[-1].of
    fits = all(each.dot.float8 and not each.obstacle(takes_terms=True) for each in (first, last))
    fits &= walks.same(first.x, last.x) and first.transposed == last.transposed and first.x.dtype == down.of.x.dtype
    if not fits or mlp.splits_columns(parts[0]) or walks.leak(mlp.first_nodes(found, parts), [hidden]):
        return None
    return Mlp(found.activation, parts, hidden, down)


def build_mlp(found: Mlp) -> Replacement:
    (activation, parts, hidden, down), first = found, found.parts[0].of
    row_axes, has_same_rows = len(first.x.shape) - 1, hidden.shape[:-1] == first.x.shape[:-1]
    op = ops.Hidden(1, first.transposed, first.x.dtype, activation, hidden.sharding if has_same_rows else None)

    def arranged(part: Part, matrix: Twice[jax.Array], bias: Any, addends: Any) -> tuple[Any, ...]:
        own = Operands(None, _like(part.of.matrix, matrix).given, bias)
        given, bias, _, addend = mlp.flat(part, own, None, addends)  # type: ignore[arg-type]
        source, *_ = mlp.flat(part, Operands(None, matrix.source, None), None, ())  # type: ignore[arg-type]
        matrix8 = _quantized_matrix(source, 1, transposed=first.transposed)
        return given, matrix8, bias, None if addend is None else _padded(addend, row_axes)

    def layers(x: Twice[jax.Array], firsts: list[Any], last: Twice[jax.Array]) -> list[jax.Array]:
        rows, x = first.x.shape[:-1], jax.tree.map(lambda each: _padded(each, row_axes), _like(first.x, x))
        by_part = (arranged(part, *each) for part, each in zip(parts, firsts, strict=True))
        matrices, matrices8, *added = zip(*by_part, strict=True)
        y, y8 = kernel(op, NAME, ops.Operands(x.given, matrices, _quantized(x.source, row_axes), matrices8, *added))
        return [down.evaluate(y, lax.stop_gradient(y8), last, rows), _unpadded(y, rows)]

    firsts = [(_twice(each.matrix), each.operands.bias, each.addends) for each in (part.of for part in parts)]
    inputs = _twice(first.x), firsts, _twice(down.of.matrix)
    said = list(map(_note, dict.fromkeys([*(part.of.dot for part in parts), down.of.dot])))
    return Replacement([down.of.result, hidden], layers, inputs, op=NAME, notes=said)


def _part(value: Value) -> Part | None:
    """An adapter stays in 16 bits, as a term that is added."""
    if not (part := mlp.part_of(value)) or not (adapted := part.of.adapted):
        return part
    terms = (x for x in adapted.add.inputs if x is not adapted.main)
    return part._replace(of=dataclasses.replace(part.of, adapted=None, addends=(*part.of.addends, *terms)))


def _note(dot: Node) -> notes.Note:
    return precision_note(dot, "float8", "e4m3 operands and e5m2 gradients, in all three passes")


def _twice(value: Value) -> Twice[Value]:
    return Twice(Uncast.of(value).source, _source(value))


def _like(value: Value, arrays: Twice[jax.Array]) -> Twice[jax.Array]:
    """The arrays for `_twice(value)`, both in the value's shape."""
    return arrays._replace(given=Uncast.of(value).evaluate(arrays.given))


def _source(value: Value) -> Value:
    """Behind `stop_gradient`, and behind any cast that would be a pass of its own."""

    def is_skipped(node: Node) -> bool:
        saves_pass = is_cast(node) and (not is_narrowing(node) or walks.is_stored(node.inputs[0]))
        return (saves_pass or node.name == "stop_gradient") and not node.output.marks

    return walks.behind(value, is_skipped)


def _quantized(x: jax.Array, row_axes: int, *, transposes: bool = True) -> Quantized:
    with notes.scope(NAME):
        return ops.quantize(x, ops.amax(x), backend=backend.requested(None), row_axes=row_axes, transposes=transposes)


def _quantized_matrix(matrix: jax.Array, summed: int, *, transposed: bool) -> Quantized:
    """Devices that share a matrix gather one layout of it, and transpose that."""
    row_axes = matrix.ndim - summed if transposed else summed
    return _quantized(matrix, row_axes, transposes=partition.device_count(matrix) == 1)


def _padded(x: jax.Array, row_axes: int) -> jax.Array:
    """With as many rows as cuBLASLt takes. Otherwise each kernel would pad its own operands."""
    *others, last = x.shape[:row_axes]
    missing = -last % (ALIGNMENT // math.gcd(ALIGNMENT, math.prod(others)))
    if not missing or partition.device_count(x) > 1:
        return x
    return lax.pad(x, x.dtype.type(0), [(0, missing * (axis == row_axes - 1), 0) for axis in range(x.ndim)])


def _unpadded(y: jax.Array, rows: Sequence[int]) -> jax.Array:
    return y[tuple(map(slice, rows))]


MLP: Rule[Mlp] = Rule("float8_mlp", Phase.FIND, ("dot_general",), match_mlp, build_mlp, ops=(NAME,))
DENSE: Rule[Dense] = Rule("float8", Phase.FIND, ("dot_general",), match_dense, build_dense, ops=(NAME,))
