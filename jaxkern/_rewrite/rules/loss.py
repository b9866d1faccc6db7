"""Cross-entropy in plain jnp. The search starts at the exponential of the logits.

Only the passes over the logits are replaced, by the kernel's numbers for each row. What the program makes of those,
such as a mask, a mean or a z-loss, stays as it is.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.reference import GAP_SCALE, Loss, checked
from jaxkern._rewrite.graph import sources, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_cast, is_narrowing
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.graph.walks import readers, unbroadcast
from jaxkern._rewrite.read import labels
from jaxkern._rewrite.read.algebra import Quantity, RowAlgebra, X
from jaxkern._rewrite.read.logits import LogitsPreprocessing
from jaxkern._rewrite.read.polynomial import ZERO, Polynomial
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule, kernel

NAME = "cross_entropy"
_NAMES = ("logsumexp", "picked", "logit sum", "has class", "largest", "log total", "below largest", "gaps")
LOGSUMEXP, PICKED, LOGIT_SUM, HAS_CLASS, LARGEST, LOG_TOTAL, BELOW_LARGEST, GAPS = (Quantity(n, True) for n in _NAMES)
ONE_HOT = Polynomial.of(Quantity("one-hot", per_row=False))
LOG_PROBABILITY = X - Polynomial.of(LOGSUMEXP)
_COMPLETE = "it is complete"  # What the program does from there on is left to it.
_OF_LOSS = ("gather", "mul", "reduce_sum")


class LossAlgebra(RowAlgebra):
    def __init__(self, x: Value, form: Polynomial = X) -> None:
        self.labels: Value | None = None
        self.finishes: dict[Value, Callable[..., jax.Array]] = {}  # What turns a polynomial into a final value.
        self.gathers = False  # Whether the labels index the logits, rather than make a one-hot.
        super().__init__(x, form)

    def row_sum(self, product: Polynomial) -> Polynomial:
        if (quantity := product.quantity) and quantity.name == "exp":
            return Polynomial.of(Quantity("sum of exp", True, quantity.argument))
        sums = {X: LOGIT_SUM, ONE_HOT: HAS_CLASS}
        if product == X * ONE_HOT:
            return Polynomial.of(PICKED) * Polynomial.of(HAS_CLASS)
        if product not in sums:
            raise Mismatch("a sum over the classes is of more than the logits and a one-hot of integer labels")
        return Polynomial.of(sums[product])

    def external_operand(self, source: Value, per_row: bool) -> Polynomial:
        if not per_row:
            raise Mismatch("the classes have weights, or a bias is added after the exponential's input")
        return self.operand(source, per_row)

    def argument(self, value: Value, result: Value) -> Polynomial:
        if value in self.finishes:
            raise Mismatch(_COMPLETE)
        one_for_each_class = value not in self.known and self.is_full(result) and value.shape == result.shape
        if one_for_each_class and (target := labels.target(value)):
            self._use(target.labels)
            return ONE_HOT * (target.on - target.off) + target.off
        if one_for_each_class and (product := value.made_by("mul")) and labels.target(product.inputs[0]):
            return self.argument(product.inputs[0], result) * self.argument(product.inputs[1], result)
        if one_for_each_class and unbroadcast(value)[0].size == value.size:
            raise Mismatch("the targets are a dense array; pass integer labels, and make any one-hot inside the loss")
        is_new = value not in self.known and unbroadcast(value)[0] not in self.operands.values()
        if is_new and not self.is_full(result):
            raise Mismatch(_COMPLETE)
        return super().argument(value, result)

    def rule(self, node: Node) -> Polynomial:
        name, first = node.name, node.inputs[0]
        scales_a_row = name in ("mul", "div", "square", "integer_pow") and not self.is_full(node.output)
        # A loss that is rounded and then cast up again keeps that rounding.
        keeps_rounding = is_cast(node) and is_narrowing(first.node) and PICKED in self.known[first].quantities
        if first in self.finishes or scales_a_row or keeps_rounding:
            raise Mismatch(_COMPLETE)
        if name in ("gather", "dynamic_slice") and first in self.known and self.is_full(first):
            pick = labels.pick(node)
            groups = self.known[first].grouped(lambda quantity: not quantity.per_row)
            if any(each.quantities and each != X for each in groups):
                raise Mismatch("a probability is picked before its logarithm is taken")
            self._use(pick.labels)
            self.finishes[node.output], self.gathers = pick.finish, True
            return self.known[first] + (Polynomial.of(PICKED) - X) * groups.get(X, ZERO)
        if name == "reduce_sum" and self.is_full(first) and len(first.shape) - 1 in (axes := node.params["axes"]):
            if len(axes) > 1:
                others = tuple(axis for axis in axes if axis != len(first.shape) - 1)
                self.finishes[node.output] = lambda y, _: y.reshape(first.shape[:-1]).sum(others)
            return self.sum_of(self.known[first])
        if name == "select_n" and len(node.inputs) == 3 and self.is_full(node.output):
            which, *cases = self.arguments(node)
            if which != ONE_HOT:
                raise Mismatch("a mask is applied to each class's term")
            return cases[0] + which * (cases[1] - cases[0])
        shift: Any = self.known.get(first, ZERO) - X
        shift = shift if all(each.per_row for each in shift.quantities) else None
        if is_logsumexp(node) and shift is not None:
            return Polynomial.of(LOGSUMEXP) + shift
        if _is_log_softmax(node) and shift is not None:
            return LOG_PROBABILITY
        if name == "exp" and shift is not None:
            return Polynomial.of(Quantity("exp", False, shift))
        if name in ("abs", "log") and (total := self.known[first].quantity) and total.name == "sum of exp":
            return self.known[first] if name == "abs" else Polynomial.of(LOGSUMEXP) + total.argument
        return super().rule(node)

    def _use(self, found: Value) -> None:
        self.labels = self.labels or found
        if not labels.equal(self.labels, found):
            raise Mismatch("the logits are read at two sets of labels")


def logits_of(node: Node) -> Value | None:
    """The logits, if the node takes their exponentials for a logarithm of each row's sum."""
    starts = _is_log_softmax(node) or is_logsumexp(node) or (node.name == "exp" and _reaches_log(node.output))
    return _logits(node.inputs[0]) if starts and node.inputs[0].shape[-1:] not in ((), (1,)) else None


class Match(NamedTuple):
    start: Node
    logits: Value
    cut: Node | None  # A slice of the log-probabilities' rows, from which `algebra` goes on.
    algebra: LossAlgebra
    results: list[Value]


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    if not (logits := logits_of(node)):
        return None
    algebra, leak = LossAlgebra(logits), None
    if cut := _slice_of_rows(algebra):
        leak = algebra.leak(cut.outputs)
        algebra = LossAlgebra(cut.output, LOG_PROBABILITY)
    known, statistics = algebra.known, {LOGSUMEXP, PICKED, LOGIT_SUM}
    ends = [value for value in known if any(not set(user.outputs[:1]) & known.keys() for user in value.users)]
    # A label's logit may also be read for an accuracy, say. All that is a number for each row is replaced.
    results = [v for v in ends if not algebra.is_full(v) and known[v].quantities & statistics]
    results = [v for v in results if known[v].quantities <= {*statistics, HAS_CLASS, *algebra.operands}]
    used = set().union(*(known[value].quantities for value in results))
    if LOGSUMEXP not in used or PICKED not in used or algebra.labels is None:
        stopped = {each: why for each, why in algebra.failures.items() if why != _COMPLETE}
        reasons = (why for each, why in stopped.items() if each.name in _OF_LOSS or _reads_logsumexp(algebra, each))
        leak = leak or next(reasons, "no logit is picked by an integer label or a one-hot of it")
    if reason := leak or algebra.leak(results):
        return (
            None if _is_log_softmax(node) else Refusal(NAME, reason, logits.size)
        )  # That one is on a kernel as it is.
    return Match(node, logits, cut, algebra, results)


def build(found: Match) -> Replacement:
    start, x, cut, algebra, results = found
    known, kept = algebra.known, LogitsPreprocessing(x, steps=(cut,) if cut else ())
    used = set().union(*(known[value].quantities for value in results))
    operands = algebra.operands_of(known[value] for value in results)
    # Only whether the loss is smoothed matters to the kernel: it then sums the logits too.
    op = CrossEntropy(Loss(label_smoothing=float(LOGIT_SUM in used), z_loss=0.0))

    def replacement(logits: jax.Array, given: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        given = given.reshape(rows := algebra.x.shape[:-1])
        nearest = labels.nearest_class(given, x.shape[-1], by_gather=algebra.gathers)
        # The kernel takes dropped rows too, since a NaN in one of them reaches the program's gradient.
        every = kept.for_all_rows(nearest, fill=0)
        arguments = checked(logits.reshape(*every.shape, x.shape[-1]), every, ignore_index=None)
        each = kept.for_kept_rows(kernel(op, NAME, arguments, start.call.backend if start.call else None))
        largest, has_class = lax.stop_gradient(each.largest), nearest == given
        quantities = {LOG_TOTAL: jnp.log(each.total), BELOW_LARGEST: each.picked - largest, LARGEST: largest}
        quantities |= {GAPS: each.gaps}
        for quantity, array in zip(operands, arrays, strict=True):
            quantities[quantity] = array.astype(jnp.float32).reshape(rows if array.size > 1 else ())

        def value_of(result: Value) -> jax.Array:
            form, cases = _around_largest(known[result], algebra.width), []
            for case in (1.0, 0.0) if HAS_CLASS in form.quantities else (1.0,):
                cases.append(jnp.broadcast_to(form.substitute({HAS_CLASS: case}).evaluate(quantities), rows))
            y = jnp.where(has_class, cases[0], cases[1]) if len(cases) > 1 else cases[0]
            return algebra.finishes[result](y, has_class) if result in algebra.finishes else y

        return list(map(value_of, results))

    return Replacement(results, replacement, (x, algebra.labels, list(operands.values())), op=NAME)


def _slice_of_rows(algebra: LossAlgebra) -> Node | None:
    """The node by which a loss goes on with some rows of the log-probabilities, as in `log_softmax(x)[:, :-1]`."""
    slices = (node for node in algebra.failures if node.name == "slice" and node.output.shape[-1] == algebra.width)
    return next((node for node in slices if algebra.known[node.inputs[0]].equals(LOG_PROBABILITY)), None)


def _is_log_softmax(node: Node) -> bool:
    return node.op(Softmax) == Softmax(log=True)


def is_logsumexp(node: Node) -> bool:
    """Whether it is JAX's own, over the last axis. Since JAX 0.12 that has a derivative rule, and so is one node."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    body, last = node.params["call_jaxpr"], len(node.inputs[0].shape) - 1
    is_jaxs = body.debug_info.func_name == "_logsumexp_impl" and not sources.is_users_function(body)
    moves_axes = any(eqn.primitive.name == "transpose" for eqn in body.eqns)  # vmap can make it do so.
    return (
        is_jaxs
        and not moves_axes
        and [eqn.params["axes"] for eqn in body.eqns if eqn.primitive.name == "reduce_sum"] == [(last,)]
    )


def _reads_logsumexp(algebra: LossAlgebra, node: Node) -> bool:
    return any(LOGSUMEXP in algebra.known.get(value, ZERO).quantities for value in node.inputs)


def _around_largest(form: Polynomial, width: int) -> Polynomial:
    """In terms of distances from the largest logit, which then cancels before anything is rounded."""
    largest = Polynomial.of(LARGEST)
    return form.substitute(
        {
            LOGSUMEXP: largest + Polynomial.of(LOG_TOTAL),
            PICKED: largest + Polynomial.of(BELOW_LARGEST),
            LOGIT_SUM: largest * width + Polynomial.of(GAPS) * (1 / GAP_SCALE),
        }
    )


def _logits(shifted: Value) -> Value:
    """What is left once a number for each row is no longer subtracted."""

    def goes(node: Node) -> bool:
        if node.name in ("sub", "add"):
            return node.inputs[0].shape == node.output.shape and labels.is_per_row(node.inputs[1])
        return is_cast(node) and not is_narrowing(node) and not node.output.pinned

    return walks.behind(shifted, goes)


def _reaches_log(value: Value) -> bool:
    """Whether the logarithm of its sum is taken, which a softmax alone does not do."""
    terms = [value, *(node.output for node in readers(value) if node.name in ("mul", "select_n"))]
    sums = [node for term in terms for node in readers(term) if node.name == "reduce_sum"]
    after = [user for node in sums for user in readers(node.output)]
    after += [user for node in after if node.name in ("abs", "add") for user in readers(node.output)]
    return any(node.name == "log" for node in after)


RULE = Rule("loss", Phase.FIND, ("exp", "custom_jvp_call", "op"), match, build, ops=(NAME,))
