"""Cross-entropy in plain jnp. The search starts at the exponential of the logits.

Only the passes over the logits are replaced, by the kernel's numbers for each row. What the program makes of those,
such as a mask, a mean or a z-loss, stays as it is.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._ops.softmax.reference import GAP_SCALE, Loss, checked
from jaxkern._rewrite import labels, sources
from jaxkern._rewrite.algebra import Quantity, RowAlgebra, X, also_used
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import (
    Mismatch,
    NearMiss,
    Node,
    Value,
    is_cast,
    is_narrowing,
    readers,
    unbroadcast,
    unwidened,
)
from jaxkern._rewrite.polynomial import ZERO, Polynomial
from jaxkern._rewrite.route import Route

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

    def foreign(self, source: Value, per_row: bool) -> Polynomial:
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
        if one_for_each_class and (product := value.made_by("mul")) and any(map(labels.target, product.inputs)):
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


def rewrite(graph: Graph, node: Node) -> None:
    if not (logits := logits_of(node)):
        return
    try:
        _replace(graph, LossAlgebra(logits), node)
    except Mismatch as mismatch:
        if not _is_log_softmax(node):  # That one is on a kernel as it is.
            raise NearMiss("cross_entropy", str(mismatch)) from None


def logits_of(node: Node) -> Value | None:
    """The logits, if the node takes their exponentials for a logarithm of each row's sum."""
    starts = _is_log_softmax(node) or is_logsumexp(node) or (node.name == "exp" and _reaches_log(node.output))
    return _logits(node.inputs[0]) if starts and node.inputs[0].shape[-1:] not in ((), (1,)) else None


def _replace(graph: Graph, algebra: LossAlgebra, start: Node) -> None:
    x = algebra.x
    if cut := _slice_of_rows(algebra):
        algebra = LossAlgebra(cut.output, LOG_PROBABILITY)
    known, route = algebra.known, Route(x, (cut,) if cut else ())
    statistics = {LOGSUMEXP, PICKED, LOGIT_SUM}
    ends = [value for value in known if any(not set(user.outputs[:1]) & known.keys() for user in value.users)]
    # A label's logit may also be read for an accuracy, say. All that is a number for each row is replaced.
    results = [v for v in ends if not algebra.is_full(v) and known[v].quantities & statistics]
    results = [v for v in results if known[v].quantities <= {*statistics, HAS_CLASS, *algebra.operands}]
    used = set().union(*(known[value].quantities for value in results))
    if LOGSUMEXP not in used or PICKED not in used or algebra.labels is None:
        stopped = {node: why for node, why in algebra.failures.items() if why != _COMPLETE and node.name != "end"}
        reasons = (why for node, why in stopped.items() if node.name in _OF_LOSS or _reads_logsumexp(algebra, node))
        raise Mismatch(next(reasons, "no logit is picked by an integer label or a one-hot of it"))
    if leak := algebra.leaks(results):
        raise Mismatch(also_used(leak))
    operands = algebra.operands_of(known[value] for value in results)
    # Only whether the loss is smoothed matters to the kernel: it then sums the logits too.
    op = CrossEntropy(Loss(label_smoothing=float(LOGIT_SUM in used), z_loss=0.0))

    def replacement(logits: jax.Array, given: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
        given = given.reshape(rows := algebra.x.shape[:-1])
        nearest = labels.nearest_class(given, x.shape[-1], by_gather=algebra.gathers)
        # The kernel takes dropped rows too, since a NaN in one of them reaches the program's gradient.
        every = route.for_all_rows(nearest, fill=0)
        arguments = checked(logits.reshape(*every.shape, x.shape[-1]), every, ignore_index=None)
        each = route.for_kept_rows(kernel(op, "cross_entropy", arguments, start.call and start.call.backend))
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

    graph.replace(results, replacement, x, algebra.labels, list(operands.values()), at=start)


def _slice_of_rows(algebra: LossAlgebra) -> Node | None:
    """The node by which a loss goes on with some rows of the log-probabilities, as in `log_softmax(x)[:, :-1]`."""
    for node in (each for each in algebra.failures if each.name == "slice"):
        (whole,) = node.inputs
        if algebra.known[whole].equals(LOG_PROBABILITY) and node.output.shape[-1] == algebra.width:
            if leak := algebra.leaks([whole]) or next((user for user in whole.users if user is not node), None):
                raise Mismatch(also_used(leak))
            return node
    return None


def _is_log_softmax(node: Node) -> bool:
    return node.op(Softmax) == Softmax(log=True)


def is_logsumexp(node: Node) -> bool:
    """Whether it is JAX's own, over the last axis. Since JAX 0.12 that has a derivative rule, and so is one node."""
    if node.name != "custom_jvp_call" or len(node.inputs) != 1 or len(node.outputs) != 1:
        return False
    body, last = node.params["call_jaxpr"], len(node.inputs[0].shape) - 1
    is_jaxs = body.debug_info.func_name == "_logsumexp_impl" and not sources.is_users_function(body)
    return is_jaxs and [eqn.params["axes"] for eqn in body.eqns if eqn.primitive.name == "reduce_sum"] == [(last,)]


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
    while node := shifted.node:
        if is_cast(node) and unwidened(shifted) is not shifted:
            shifted = unwidened(shifted)
        elif (
            node.name in ("sub", "add") and node.inputs[0].shape == shifted.shape and labels.is_per_row(node.inputs[1])
        ):
            shifted = node.inputs[0]
        else:
            break
    return shifted


def _reaches_log(value: Value) -> bool:
    """Whether the logarithm of its sum is taken, which a softmax alone does not do."""
    terms = [value, *(node.output for node in readers(value) if node.name in ("mul", "select_n"))]
    sums = [node for term in terms for node in readers(term) if node.name == "reduce_sum"]
    after = [user for node in sums for user in readers(node.output)]
    after += [user for node in after if node.name in ("abs", "add") for user in readers(node.output)]
    return any(node.name == "log" for node in after)
