"""A loss with the 16-bit product that makes its logits, and any argmax of those.

A float32 table that also makes the embeddings goes in uncast. JAX would scatter the embeddings' gradient into zeros,
and add the product's to that in a pass over the table. If both are float32, XLA scatters straight into the product's.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import notes
from jaxkern._core.backend import why_not
from jaxkern._core.notes import Note
from jaxkern._ops.linear_loss import ops
from jaxkern._ops.linear_loss.chunks import Operands
from jaxkern._ops.linear_loss.reference import Options
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._rewrite.graph import PLACED, Graph, rebind
from jaxkern._rewrite.nodes import ELEMENTWISE, Mismatch, NearMiss, Node, Value, is_cast, is_reshape
from jaxkern._rewrite.products import Linear, Product
from jaxkern._rewrite.route import Route

_MAX_NODES = 64


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(CrossEntropy)) or op.loss.padding_from:
        return
    route = Route.to(node.operands.logits, op.loss.softcap, node.operands.bias)
    if (product := Product.of(route.start)) and (linear := Linear.of(product)) and linear.x.dtype.itemsize == 2:
        try:
            linear.check(graph)
            if linear.bias or route.start.dtype != linear.x.dtype:
                raise Mismatch("the logits are rounded again, or get a second bias, or a float32 bias on float16")
            _replace(graph, node, route, linear, _argmaxes(route, but=node))
        except Mismatch as mismatch:
            raise NearMiss(ops.NAME, str(mismatch)) from None


def _replace(graph: Graph, node: Node, route: Route, linear: Linear, argmaxes: dict[Value, Route]) -> None:
    given, backend, count = node.call.kernel.loss, node.call.backend, route.start.shape[-1]
    options = Options(dataclasses.replace(given, softcap=route.softcap), linear.transposed, argmax=bool(argmaxes))
    table, lookups = _tied(linear)
    changes = {f"soft cap of {route.softcap or 0:g} moved into the loss": route.softcap != given.softcap}
    changes["tied table's two gradients added without a pass of their own"] = bool(lookups)

    def replacement(x: jax.Array, matrix: jax.Array, bias: jax.Array | None, labels: jax.Array) -> Any:
        x, matrix, bias = route.entering((x, matrix, bias))
        labels, classes = route.for_all_rows(labels), jnp.arange(count, dtype=jnp.int32)
        operands = Operands(x, matrix, None if bias is None else bias.ravel(), labels.reshape(x.shape[:-1]), classes)
        padded, operands = ops.prepared(options, operands)
        if reason := why_not(backend, **ops.Composed(padded).objections(operands)):
            raise Mismatch(reason)
        changes[f"vocabulary of {count} padded to {operands.classes.size}"] = padded != options
        with notes.scope(PLACED):
            statistics, argmax = jax.tree.map(lambda y: y.reshape(labels.shape), ops.results(padded, operands, backend))
        return route.for_kept_rows(statistics._replace(terms=None)), [
            each.for_kept_rows(argmax) for each in argmaxes.values()
        ]

    inputs = linear.x, table, route.bias, node.operands.labels
    read = jax.tree.leaves(node.results._replace(terms=None))  # Only the plain loss's own merge needs that.
    first, *_ = graph.replace([*read, *argmaxes], replacement, *inputs, at=node)
    first.notes += [Note(None, change) for change, made in changes.items() if made]
    for lookup in (each for each in lookups if each.inputs[0] is not table):  # Its result is cast instead.
        gather = functools.partial(rebind, lookup, params=lookup.params)
        graph.replace([lookup.output], gather, [table, lookup.inputs[1]], at=lookup)


def _argmaxes(to_loss: Route, *, but: Node) -> dict[Value, Route]:
    """The results of each argmax over the classes. Raises `Mismatch` if anything else but the loss reads the logits."""
    found, pending = dict[Value, Route](), list(to_loss.start.users)
    for _ in range(_MAX_NODES):
        if not pending:
            return found
        if (user := pending.pop()) is but:
            continue
        if user.name == "argmax" and user.params["axes"] == (len(user.inputs[0].shape) - 1,):
            route = Route.to(user.inputs[0])
            if route.start is not to_loss.start or route.bias is not to_loss.bias:
                break
            found[user.output] = route
        elif user.name in (*ELEMENTWISE, "slice") or is_reshape(user):
            pending += user.output.users
        else:
            break
    raise Mismatch("the logits are also returned, or read by something other than an argmax")


def _tied(linear: Linear) -> tuple[Value, list[Node]]:
    """The float32 table and the gathers that read it, if the matrix is a cast of one that nothing else reads."""
    cast, untied = linear.matrix.node, (linear.matrix, list[Node]())
    if not (cast and is_cast(cast) and linear.transposed and len(linear.matrix.users) == 1):
        return untied
    table = cast.inputs[0]
    others = [user for user in table.users if user is not cast]
    readers = [reader for user in others for reader in (user.output.users if is_cast(user) else [user])]
    if table.dtype != jnp.float32 or not readers or any(reader.name != "gather" for reader in readers):
        return untied
    # Devices that add up their gradients would have twice the bytes to exchange.
    meshes = (each.aval.sharding.mesh for each in (linear.x, table))
    return (
        untied if any(mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes for mesh in meshes) else (table, readers)
    )
