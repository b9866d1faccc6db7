"""Gives a log-softmax that stays off the kernels their arithmetic: 16-bit logits in, then float32, then one rounding.

DPO and GRPO subtract the log-probabilities of two copies of a model. If one copy's are also returned, only the other
gets a kernel. Were this copy still rounded at every step, equal weights would not give equal log-probabilities.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._ops.softmax.reference import Operands
from jaxkern._rewrite.graph import evaluate, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value, is_cast
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import losses, statistics
from jaxkern._rewrite.read.logits import LogitsPreprocessing
from jaxkern._rewrite.rules.rule import Phase, Rule, changes


class Match(NamedTuple):
    logits: Value
    before: LogitsPreprocessing
    nodes: list[Node]  # From the logits to the results.
    results: list[Value]


def match(graph: Graph, node: Node) -> Match | None:
    if not graph.changed or "cross_entropy" in graph.context.skip or not (logits := losses.logits_of(node)):
        return None
    if (before := LogitsPreprocessing.to(logits)).start.dtype.itemsize != 2:
        return None
    algebra = losses.LossAlgebra(logits)
    known = algebra.known
    normalised = [value for value, form in known.items() if statistics.named(form, statistics.LOGSUMEXP)]
    # An operand that comes later may be made of them, as a mean that is subtracted is.
    first = min((value.node.position for value in normalised if value.node), default=0)
    later = {each for each, value in algebra.operands.items() if value.node and value.node.position > first}
    normalised = [value for value in normalised if later.isdisjoint(known[value].quantities)]
    results = [v for v in normalised if any(not set(user.outputs[:1]) & set(normalised) for user in v.users)]
    is_changed = (before.loss.preprocesses or before.bias) and walks.unwidened(logits).dtype.itemsize == 2
    in_16_bits = is_changed or any(value.dtype.itemsize == 2 for value in normalised)
    # On a CPU, XLA skips the rounding of a matmul that is cast up at once. That matters only beside a kernel's loss.
    if not results or not (in_16_bits or "cross_entropy" in graph.ops or "linear_cross_entropy" in graph.ops):
        return None
    return Match(logits, before, walks.upstream(results, lambda x: x in known and x is not logits), results)


def build(found: Match) -> Replacement:
    logits, before, nodes, results = found
    made = {logits, *(each.output for each in nodes)}
    others = list(dict.fromkeys(x for each in nodes for x in each.inputs if x not in made and x.constant is None))

    def in_float32(start: jax.Array, bias: jax.Array | None, arrays: list[jax.Array]) -> list[jax.Array]:
        x, _ = before.loss.preprocessed(Operands(start, None, None, jax.tree.map(jnp.ravel, bias)).biased_logits())
        given = {logits: before.for_kept_rows(before.entering(x))} | dict(zip(others, arrays, strict=True))
        read = evaluate.run(nodes, given, {each: functools.partial(_in_float32, each) for each in nodes})
        return list(map(read, results))

    notes = [note for each in nodes if each.output not in results for note in each.output.notes]
    notes += changes(RULE.name, "log-softmax worked out in float32, as the loss kernel does")
    return Replacement(results, in_float32, (before.start, before.bias, others), notes=notes)


def _in_float32(node: Node, *arrays: jax.Array) -> list[jax.Array]:
    wide = [jnp.float32(x) if jnp.issubdtype(jnp.result_type(x), jnp.floating) else x for x in arrays]
    if is_cast(node):
        return wide
    if losses.is_logsumexp(node):
        return [jax.nn.logsumexp(wide[0], axis=-1).reshape(node.output.shape)]
    result_type = {key: jnp.float32 for key in ("preferred_element_type", "out_dtype") if node.params.get(key)}
    return evaluate.rebind(node, wide, node.params | result_type)


RULE: Rule[Match] = Rule("wide_softmax", Phase.TUNE, ("exp", "custom_jvp_call"), match, build)
