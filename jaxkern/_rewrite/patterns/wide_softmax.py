"""Gives a log-softmax that stays off the kernels their arithmetic: 16-bit logits in, then float32, then one rounding.

DPO and GRPO subtract the log-probabilities of two copies of a model. If one copy's also feed an entropy, only the other
gets a kernel. Were this copy still rounded at every step, equal weights would not give equal log-probabilities.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core.notes import Note
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.reference import Loss, Operands
from jaxkern._rewrite import graph as graphs
from jaxkern._rewrite.nodes import Node, Value, is_cast, unwidened
from jaxkern._rewrite.patterns import loss
from jaxkern._rewrite.route import Route


def rewrite(graph: graphs.Graph, node: Node) -> None:
    if not graph.changed or node.call or not (logits := loss.logits_of(node)):
        return
    route = Route.to(logits)
    if route.start.dtype.itemsize != 2:
        return
    known = loss.LossAlgebra(logits).known
    normalised = [value for value, form in known.items() if loss.LOGSUMEXP in form.quantities]
    results = [v for v in normalised if any(not set(user.outputs[:1]) & set(normalised) for user in v.users)]
    nodes = _between(logits, results, known)
    in_16_bits = any(value.dtype.itemsize == 2 for value in normalised) or _is_changed_in_16_bits(logits, route)
    # On a CPU, XLA skips the rounding of a matmul that is cast up at once. That matters only beside a kernel's loss.
    if not results or not (in_16_bits or any(_is_loss(each) for each in graph.nodes())):
        return
    made = {logits, *(each.output for each in nodes)}
    others = list(dict.fromkeys(x for each in nodes for x in each.inputs if x not in made and x.constant is None))

    def replacement(start: jax.Array, bias: jax.Array | None, arrays: list[jax.Array]) -> list[jax.Array]:
        x = Operands(start, None, None, jax.tree.map(jnp.ravel, bias)).biased_logits()
        x = Loss(label_smoothing=0, z_loss=0, softcap=route.softcap).capped(x)
        for step in reversed(route.steps):
            (x,) = graphs.rebind(step, [x], step.params)
        given = {logits: x} | dict(zip(others, arrays, strict=True))
        read = graphs.run(nodes, given, {each: functools.partial(_in_float32, each) for each in nodes})
        return list(map(read, results))

    notes = [note for each in nodes for note in each.output.notes]
    new = graph.replace(results, replacement, route.start, route.bias, others, at=node)
    for value in (*made - {logits}, *new):
        value.notes = []
    new[0].notes += [*notes, Note(None, "log-softmax worked out in float32, as the loss kernel does")]


def _between(logits: Value, results: list[Value], known: dict[Value, Any]) -> list[Node]:
    """The nodes that lead from the logits to the results, in order."""
    needed = set(results)
    for value in reversed(known):
        if value in needed and value is not logits and value.node:
            needed.update(value.node.inputs)
    return [value.node for value in known if value in needed and value is not logits and value.node]


def _is_changed_in_16_bits(logits: Value, route: Route) -> bool:
    return bool(route.softcap or route.bias) and unwidened(logits).dtype.itemsize == 2


def _is_loss(node: Node) -> bool:
    return bool(node.op(CrossEntropy)) or "cross_entropy" in str(node.source.name_stack)


def _in_float32(node: Node, *arrays: Any) -> list[jax.Array]:
    wide = [jnp.float32(x) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x for x in arrays]
    if is_cast(node):
        return wide
    if loss.is_logsumexp(node):
        return [jax.nn.logsumexp(wide[0], axis=-1).reshape(node.output.shape)]
    result_type = {key: jnp.float32 for key in ("preferred_element_type", "out_dtype") if node.params.get(key)}
    return graphs.rebind(node, wide, node.params | result_type)
