"""Moves the loss kernel up to the product that makes its logits, so that nothing copies them in between.

It takes in casts, reshapes, a slice of the rows and a soft cap. It pads an odd vocabulary, and reuses the logits.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.notes import Note
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.reference import IGNORED, Operands
from jaxkern._rewrite import facts, products
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import Node, Value, is_cast, is_row_reshape, unwidened

_ALIGNED = 8  # XLA pads a product whose width this does not divide, and copies the result out again.
_PADDED = 64  # Rows then start at a multiple of 128 bytes.


def rewrite(graph: Graph, node: Node) -> None:
    if not (op := node.op(CrossEntropy)) or op.loss.padding_from:
        return
    loss, logits = op.loss, node.operands.logits
    steps: list[Node] = []  # The reshapes and slices between the logits and the loss, the last first.
    while step := logits.node:
        if unwidened(logits) is not logits:
            logits = unwidened(logits)
        elif is_row_reshape(step) or _keeps_most_rows(step):
            logits, steps = step.inputs[0], [*steps, step]
        elif loss.softcap is None and (capped := _soft_cap(logits)):
            logits, loss = capped[0], dataclasses.replace(loss, softcap=capped[1])
        else:
            break
    width, only_reader = logits.shape[-1], _only_leads_to(logits, node)
    product = products.Product.of(logits) if width % _ALIGNED and only_reader else None
    padding = -width % _PADDED if product else 0
    reuse = loss.reuse_logits or (only_reader and logits.node is not None)
    loss = dataclasses.replace(loss, reuse_logits=reuse, padding_from=width if padding else None)
    if loss == op.loss and logits is node.operands.logits:
        return

    def replacement(source: Any, labels: jax.Array) -> Any:
        if product:
            source = product.with_columns(
                source, lambda w, axis: jnp.pad(w, [(0, padding * (i == axis)) for i in range(w.ndim)])
            )
        for step in steps:
            labels = _for_all_rows(step, labels)
        operands = Operands(source, labels, classes=jnp.arange(width + padding, dtype=jnp.int32))
        statistics = kernel(CrossEntropy(loss), "cross_entropy", operands, node.call.backend)
        for step in reversed(steps):
            statistics = jax.tree.map(lambda each, step=step: _for_kept_rows(step, each), statistics)
        return statistics

    first, *_ = graph.replace(
        node.outputs, replacement, product.inputs if product else logits, node.operands.labels, at=node
    )
    changes = {
        f"vocabulary of {width} padded to {width + padding}": padding,
        "logits overwritten by their gradient": reuse,
    }
    changes[f"soft cap of {loss.softcap or 0:g} moved into the loss"] = loss.softcap != op.loss.softcap
    first.notes += [Note(None, change) for change, made in changes.items() if made]


def _soft_cap(value: Value) -> tuple[Value, float] | None:
    """`(x, cap)` if the value is `cap * tanh(x / cap)`."""
    tanh, cap = _scaled(value)
    if not (node := tanh.made_by("tanh")) or not 0 < cap < math.inf:
        return None
    x, inverse = _scaled(node.inputs[0])
    rounded = float(node.output.dtype.type(1 / cap))
    return (x, cap) if x.shape == value.shape and (math.isclose(inverse * cap, 1) or inverse == rounded) else None


def _scaled(value: Value) -> tuple[Value, float]:
    """The value as another times a constant."""
    while is_cast(value.node) and value.node:
        value = value.node.inputs[0]
    if node := value.made_by("mul", "div"):
        a, b = map(facts.number, node.inputs)
        if b or (a and node.name == "mul"):
            inner = unwidened(node.inputs[0 if b else 1])
            return inner, (b or a or 1) ** (1 if node.name == "mul" else -1)
    return value, 1.0


def _keeps_most_rows(node: Node) -> bool:
    """As `logits[:, :-1]` does. The other rows cost the kernel less than a copy would."""
    if node.name != "slice" or set(node.params["strides"] or [1]) != {1}:
        return False
    return node.inputs[0].shape[-1] == node.output.shape[-1] and 2 * node.output.size > node.inputs[0].size


def _for_all_rows(step: Node, labels: jax.Array) -> jax.Array:
    rows = step.inputs[0].shape[:-1]
    if step.name != "slice":
        return labels.reshape(rows)
    spans = zip(step.params["start_indices"], step.params["limit_indices"], rows, strict=False)
    return jnp.pad(labels, [(start, size - limit) for start, limit, size in spans], constant_values=IGNORED)


def _for_kept_rows(step: Node, statistic: jax.Array) -> jax.Array:
    if step.name != "slice":
        return statistic.reshape(step.output.shape[:-1])
    return lax.slice(statistic, step.params["start_indices"][:-1], step.params["limit_indices"][:-1])


def _only_leads_to(value: Value, node: Node) -> bool:
    users = list(value.users)
    return users == [node] or (len(users) == 1 and len(users[0].outputs) == 1 and _only_leads_to(users[0].output, node))
