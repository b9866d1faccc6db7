"""An MLP, gated or not. The search starts at its last product. Gate and up may be the halves of one product."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.mlp.kernels import Mlp
from jaxkern._ops.mlp.reference import Operands, Options
from jaxkern._rewrite import activations
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Mismatch, NearMiss, Node, Value, same
from jaxkern._rewrite.products import Linear, Product, column_spans


class _Part(NamedTuple):
    """Some of the columns of a product, or all."""

    value: Value
    whole: Value
    linear: Linear
    span: tuple[int, int] | None


def rewrite(graph: Graph, node: Node) -> None:
    if node.name != "dot_general":
        return
    for side in (1, 0):
        down = Linear.of_dot(node, side)
        # An array that several products read, such as a conditioning vector, is no hidden layer.
        if down and sum(user.name == "dot_general" for user in down.x.users) == 1:
            try:
                found = activations.activated(down.x, _part)
            except Mismatch:
                _report_dropout(down.x)
                continue
            try:
                return _replace(graph, _name(found), found, down, side)
            except Mismatch as mismatch:
                raise NearMiss(_name(found), str(mismatch)) from None


def _name(found: activations.Activated) -> str:
    return "gated_mlp" if len(found.inputs) == 2 else "mlp"


def _report_dropout(hidden: Value) -> None:
    """Raises `NearMiss` if it is `where(keep, activation / rate, 0)`."""
    for case in select.inputs[1:] if (select := hidden.made_by("select_n")) else ():
        if scaled := case.made_by("div", "mul"):
            try:
                found = activations.activated(scaled.inputs[0], _part)
            except Mismatch:
                continue
            raise NearMiss(_name(found), "the hidden layer has dropout, which the fused product does not apply")


def _part(value: Value) -> _Part | None:
    cut = value.made_by("split", "slice")
    whole, span = (cut.inputs[0], column_spans(cut).get(value)) if cut else (value, None)
    product = Product.of(whole)
    linear = product and Linear.of(product)
    return _Part(value, whole, linear, span) if linear and (span or not cut) else None


def _replace(graph: Graph, name: str, found: activations.Activated, down: Linear, side: int) -> None:
    parts: tuple[_Part, ...] = found.inputs
    first = parts[0].linear
    if any(not same(part.linear.x, first.x) or part.linear.transposed != first.transposed for part in parts):
        raise Mismatch("gate and up are not products of the same array, with matrices of the same layout")
    if down.x.dtype != first.x.dtype:
        raise Mismatch(f"the first product is of {first.x.dtype} and the last of {down.x.dtype}")
    inside = {*found.nodes, down.dot, *(part.value.node for part in parts)}
    made = [*(value for node in found.nodes for value in node.outputs), *(part.whole for part in parts)]
    made += [value for part in parts if part.span and part.value.node for value in part.value.node.outputs]
    if any(user not in inside for value in made for user in value.users) or down.matrix in made:
        raise Mismatch("the hidden layer, or a product before it, is also used elsewhere")
    if any(part.span for part in parts) and parts[0].whole.aval.sharding.mesh.size > 1:
        raise Mismatch("gate and up share a matrix that may be split over devices, so that slicing it would move it")
    for linear in (first, parts[-1].linear):
        linear.check(graph)
    down._replace(x=first.x).check(graph)  # The hidden axis may be split.

    def replacement(x: jax.Array, matrices: Any, biases: Any, last: jax.Array) -> jax.Array:
        def cut(array: jax.Array | None, part: _Part, axis: int) -> jax.Array | None:
            return lax.slice_in_dim(array, *part.span, axis=axis) if part.span and array is not None else array

        matrices = tuple(cut(each, part, int(not first.transposed)) for each, part in zip(matrices, parts, strict=True))
        biases = tuple(cut(each, part, 0) for each, part in zip(jax.tree.map(jnp.ravel, biases), parts, strict=True))
        op = Mlp(Options(found.activation, first.transposed, down.transposed))
        y = kernel(op, name, Operands(x, matrices, biases, last))
        return y if side else jnp.moveaxis(y, -1, 0)

    linears = [part.linear for part in parts]
    inputs = first.x, [each.matrix for each in linears], [each.bias for each in linears], down.matrix
    graph.replace([down.dot.output], replacement, *inputs, at=down.dot)
