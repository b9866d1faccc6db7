"""Moves the loss kernel up to the product that makes its logits, so that nothing copies them in between.

It takes in casts, reshapes, a slice of the rows, a bias and a soft cap. It pads an odd vocabulary, and reuses the
logits.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import dot
from jaxkern._core.notes import Note
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.reference import Operands
from jaxkern._rewrite import products
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Node, Value
from jaxkern._rewrite.route import Route


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(CrossEntropy)) or op.loss.padding_from:
        return
    route = Route.to(node.operands.logits, op.loss.softcap, node.operands.bias)
    loss, logits = dataclasses.replace(op.loss, softcap=route.softcap), route.start
    width, only_reader = logits.shape[-1], _only_leads_to(logits, node)
    product = products.Product.of(logits) if dot.padding(width) and only_reader else None
    padding = dot.padding(width) if product else 0
    reuse = loss.reuse_logits or (only_reader and logits.node is not None)
    loss = dataclasses.replace(loss, reuse_logits=reuse, padding_from=width if padding else None)
    if loss == op.loss and logits is node.operands.logits:
        return

    def replacement(source: Any, bias: jax.Array | None, labels: jax.Array) -> Any:
        source, bias = route.entering((source, jax.tree.map(jnp.ravel, bias)))
        if product:
            source, bias = product.with_columns(source, dot.padded), jax.tree.map(lambda b: dot.padded(b, 0), bias)
        operands = Operands(source, route.for_all_rows(labels), jnp.arange(width + padding, dtype=jnp.int32), bias)
        return route.for_kept_rows(kernel(CrossEntropy(loss), "cross_entropy", operands, node.call.backend))

    inputs = product.inputs if product else logits, route.bias, node.operands.labels
    first, *_ = graph.replace(node.outputs, replacement, *inputs, at=node)
    changes = {
        f"vocabulary of {width} padded to {width + padding}": padding,
        "logits overwritten by their gradient": reuse,
    }
    changes[f"soft cap of {loss.softcap or 0:g} moved into the loss"] = loss.softcap != op.loss.softcap
    first.notes += [Note(None, change) for change, made in changes.items() if made]


def _only_leads_to(value: Value, node: Node) -> bool:
    users = list(value.users)
    return users == [node] or (len(users) == 1 and len(users[0].outputs) == 1 and _only_leads_to(users[0].output, node))
