"""Cross-entropy, entropy and KL divergence in plain jnp. The search starts at the exponential of the logits.

Only the passes over the logits are replaced, by the kernels' numbers for each row. What the program makes of those,
such as a mask, a mean or a z-loss, stays as it is.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax.pairs import Pair, Side
from jaxkern._ops.softmax.reference import Statistics, checked
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import labels, losses
from jaxkern._rewrite.read import statistics as st
from jaxkern._rewrite.read.logits import LogitsPreprocessing
from jaxkern._rewrite.read.losses import LossAlgebra
from jaxkern._rewrite.read.polynomial import ZERO
from jaxkern._rewrite.read.statistics import Source, named
from jaxkern._rewrite.rules.loss_statistics import Launches, is_known
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel

NAME, DIVERGENCE = "cross_entropy", "kl_divergence"
_OF_LOSS = ("gather", "mul", "reduce_sum")


class Match(NamedTuple):
    start: Node
    sources: list[Value]  # The logits, and any array that they are compared with.
    cut: Node | None  # A slice of the log-probabilities' rows, from which `algebra` goes on.
    algebra: LossAlgebra
    results: list[Value]
    launches: Launches


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    logits = losses.logits_of(node)
    is_reported = logits and not losses.is_log_softmax(node)  # Ours is on a kernel as it is.
    if not (logits := logits or losses.logits_of_softmax(node)):
        return None
    algebra, leak = LossAlgebra(logits), None
    if cut := _slice_of_rows(algebra):
        leak = algebra.leak(cut.outputs)
        algebra = LossAlgebra(cut.output, losses.log_softmax(losses.LOGITS))
    reasons = []
    for other in (*(each for stranger in algebra.strangers[:1] for each in losses.origins(stranger)), None):
        own = LossAlgebra(algebra.x, algebra.known[algebra.x], other) if other else algebra
        try:
            results, launches = _read(own, leak)
        except Mismatch as mismatch:
            reasons.append(str(mismatch))
            continue
        if launches.pairs or not other:
            return Match(node, [logits, *filter(None, [other])], cut, own, results, launches)
    return Refusal(NAME, reasons[0], logits.size) if is_reported else None


def _read(algebra: LossAlgebra, leak: str | None) -> tuple[list[Value], Launches]:
    """The values to replace, and the ops that give them. Raises `Mismatch` if they are no loss."""
    known = algebra.known
    ends = [value for value in known if any(not set(user.outputs[:1]) & known.keys() for user in value.users)]
    # A label's logit may also be read for an accuracy, say. All that is a number for each row is replaced.
    results = [v for v in ends if not algebra.is_full(v) and any(map(is_known, known[v].quantities))]
    given = {st.HAS_CLASS, *algebra.operands}
    results = [v for v in results if all(map(is_known, known[v].quantities - given)) and known[v].is_polynomial]
    used = set().union(*(known[value].quantities for value in results))
    names = {each.name for each in used}
    # The logsumexps cancel in a divergence that is taken both ways.
    is_normalised = st.LOGSUMEXP in names or sum(each.name == st.EXPECTED for each in used) == 4
    if not is_normalised or names.isdisjoint({st.PICKED, st.EXPECTED, st.DOT}):
        stopped = {each: why for each, why in algebra.failures.items() if why != losses.COMPLETE}
        reasons = (why for each, why in stopped.items() if each.name in _OF_LOSS or _reads_logsumexp(algebra, each))
        leak = leak or next(reasons, "no logit is picked by a label or weighted by a probability")
    if reason := leak or algebra.leak(results):
        raise Mismatch(reason)
    return results, Launches.giving(used)


def build(found: Match) -> Replacement:
    start, sources, cut, algebra, results, launches = found
    known, kept = algebra.known, LogitsPreprocessing(sources[0], steps=(cut,) if cut else ())
    operands = algebra.operands_of(known[value] for value in results)
    backend, rows, width = start.call.backend if start.call else None, algebra.x.shape[:-1], algebra.width

    def replacement(arrays: list[jax.Array], given: jax.Array | None, others: list[jax.Array]) -> list[jax.Array]:
        def read(source: Source) -> jax.Array:
            return lax.stop_gradient(arrays[source.array]) if source.frozen else arrays[source.array]

        def side(source: Source) -> Side:
            return Side((read(source) if source.array else kept.for_kept_rows(read(source))).reshape(*rows, width))

        def single(source: Source) -> Statistics:
            # The kernel takes dropped rows too, since a NaN in one of them reaches the program's gradient.
            steps = LogitsPreprocessing(sources[1]) if source.array else kept
            every = steps.for_all_rows(nearest, fill=0)
            arguments = checked(read(source).reshape(*every.shape, width), every, ignore_index=None)
            statistics = kernel(launches.singles[source], NAME, arguments, backend)
            return statistics if source.array else kept.for_kept_rows(statistics)

        if given is None:  # No logit is picked. The sum only lends its sharding.
            given = jnp.zeros_like(side(losses.LOGITS).values.sum(-1), jnp.int32)
        given = given.reshape(rows)
        nearest = labels.nearest_class(given, width, by_gather=algebra.gathers)
        sums = {
            pair: kernel(op, name_of(op.pair), tuple(map(side, pair)), backend) for pair, op in launches.pairs.items()
        }
        quantities, undefined = launches.arrays({source: single(source) for source in launches.singles}, sums)
        for quantity, array in zip(operands, others, strict=True):
            quantities[quantity] = array.astype(jnp.float32).reshape(rows if array.size > 1 else ())

        def value_of(result: Value) -> jax.Array:
            form, cases, has_class = launches.from_results(known[result], width), [], nearest == given
            for case in (1.0, 0.0) if st.HAS_CLASS in form.quantities else (1.0,):
                cases.append(jnp.broadcast_to(form.substitute({st.HAS_CLASS: case}).evaluate(quantities), rows))
            y = jnp.where(has_class, cases[0], cases[1]) if len(cases) > 1 else cases[0]
            for quantity in (each for each in undefined if each in form.quantities):
                y = jnp.where(undefined[quantity], jnp.nan, y)
            return algebra.finishes[result](y, has_class) if result in algebra.finishes else y

        return list(map(value_of, results))

    inputs = sources, algebra.labels, list(operands.values())
    return Replacement(results, replacement, inputs, op=name_of(*(op.pair for op in launches.pairs.values())))


def name_of(*pairs: Pair) -> str:
    """What `explain` and `skip` call a loss that is made of these."""
    return DIVERGENCE if any(pair.losses[1] for pair in pairs) else NAME


def _slice_of_rows(algebra: LossAlgebra) -> Node | None:
    """The node by which a loss goes on with some rows of the log-probabilities, as in `log_softmax(x)[:, :-1]`."""
    slices = (node for node in algebra.failures if node.name == "slice" and node.output.shape[-1] == algebra.width)
    form = losses.log_softmax(losses.LOGITS)
    return next((node for node in slices if algebra.known[node.inputs[0]].equals(form)), None)


def _reads_logsumexp(algebra: LossAlgebra, node: Node) -> bool:
    return any(named(algebra.known.get(value, ZERO), st.LOGSUMEXP) for value in node.inputs)


RULE = Rule("loss", Phase.FIND, ("exp", "custom_jvp_call", "op"), match, build, ops=(NAME, DIVERGENCE))
