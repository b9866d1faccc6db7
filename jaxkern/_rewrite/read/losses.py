"""What a program computes from the rows of its logits, and of any array that it compares them with."""

from collections.abc import Callable, Iterator

import jax

from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import FLOATS, Mismatch, Node, Value, is_cast, is_narrowing, is_row_view
from jaxkern._rewrite.graph.walks import readers, unbroadcast
from jaxkern._rewrite.read import labels, pointwise
from jaxkern._rewrite.read import statistics as st
from jaxkern._rewrite.read.algebra import Quantity, RowAlgebra
from jaxkern._rewrite.read.polynomial import ONE, ZERO, Polynomial
from jaxkern._rewrite.read.statistics import Source, named, per_class, per_row

LOGITS = Source(0)
COMPLETE = "it is complete"  # What the program does from there on is left to it.


def log_softmax(source: Source) -> Polynomial:
    return per_class(st.ELEMENT, source) - per_row(st.LOGSUMEXP, source)


class LossAlgebra(RowAlgebra):
    """`other` is the second source, if there is one."""

    def __init__(self, x: Value, form: Polynomial | None = None, other: Value | None = None) -> None:
        self.labels: Value | None = None
        self.finishes: dict[Value, Callable[..., jax.Array]] = {}  # What turns a polynomial into a final value.
        self.gathers = False  # Whether the labels index the logits, rather than make a one-hot.
        self.strangers: list[Value] = []  # Arrays of the logits' shape that it met and does not know.
        others = {other: per_class(st.ELEMENT, Source(1))} if other else {}
        super().__init__(x, form or per_class(st.ELEMENT, LOGITS), others)

    def row_sum(self, product: Polynomial) -> Polynomial:
        ((monomial, _),) = product.terms
        quantities = product.quantities
        guards = {each for each in named(product, st.NONZERO) if each.argument in quantities}
        powers = {power for each, power in monomial if each not in guards}
        factors = sorted(quantities - guards, key=lambda each: (each.name, str(each.argument)))
        names, sources = tuple(each.name for each in factors), tuple(each.argument for each in factors)
        match names if powers == {1} else None:
            case (st.SOFTMAX,):
                return ONE
            case (st.ELEMENT,):
                return per_row(st.SUM, sources[0])
            case ("one-hot",):
                return Polynomial.of(st.HAS_CLASS)
            case ("one-hot", st.ELEMENT):
                return per_row(st.PICKED, sources[1]) * Polynomial.of(st.HAS_CLASS)
            case (st.SOFTMAX, st.ELEMENT):
                return per_row(st.EXPECTED, sources)
            case (st.ELEMENT, st.ELEMENT) if (sources[0].array, sources[1].array) == (0, 1):
                return per_row(st.DOT, sources[::-1])
            case (st.LOG, st.ELEMENT) if sources[0] == sources[1]:
                return per_row(st.SUM_X_LOG_X, sources[0])
        raise Mismatch("a sum over the classes is none of a cross-entropy, an entropy and a KL divergence")

    def external_operand(self, source: Value, per_row: bool) -> Polynomial:
        if not per_row:
            raise Mismatch("the classes have weights, or a bias is added after the exponential's input")
        return self.operand(source, per_row)

    def argument(self, value: Value, result: Value) -> Polynomial:
        if value in self.finishes:
            raise Mismatch(COMPLETE)
        one_for_each_class = value not in self.known and self.is_full(result) and value.shape == result.shape
        if one_for_each_class and (target := labels.target(value)):
            self._use(target.labels)
            return st.ONE_HOT * (target.on - target.off) + target.off
        if one_for_each_class and (product := value.made_by("mul")) and labels.target(product.inputs[0]):
            return self.argument(product.inputs[0], result) * self.argument(product.inputs[1], result)
        if one_for_each_class and facts.number(value) is None and unbroadcast(value)[0].size == value.size:
            self.strangers += [value] * (value.dtype in FLOATS)
            raise Mismatch("the logits meet a mask over the classes, or more than one other array of their shape")
        is_new = value not in self.known and unbroadcast(value)[0] not in self.operands.values()
        if is_new and not self.is_full(result):
            raise Mismatch(COMPLETE)
        return super().argument(value, result)

    def power(self, base: Polynomial, exponent: float) -> Polynomial:
        if exponent == -1 and base.quantity and base.quantity.name == st.SUM_OF_EXP:
            return Polynomial.of(base.quantity, -1)
        return super().power(base, exponent)

    def rule(self, node: Node) -> Polynomial:
        name, first = node.name, node.inputs[0]
        form = self.known.get(first, ZERO)
        scales_a_row = name in ("mul", "div", "square", "integer_pow") and not self.is_full(node.output)
        # A loss that is rounded and then cast up again keeps that rounding.
        keeps_rounding = is_cast(node) and is_narrowing(first.node) and named(form, st.PICKED, st.EXPECTED, st.DOT)
        if first in self.finishes or scales_a_row or keeps_rounding:
            raise Mismatch(COMPLETE)
        if name in ("gather", "dynamic_slice") and first in self.known and self.is_full(first):
            return self._picked(node, form)
        if name == "reduce_sum" and self.is_full(first) and len(first.shape) - 1 in (axes := node.params["axes"]):
            if len(axes) > 1:
                others = tuple(axis for axis in axes if axis != len(first.shape) - 1)
                self.finishes[node.output] = lambda y, _: y.reshape(first.shape[:-1]).sum(others)
            return self.sum_of(form)
        if name == "select_n" and len(node.inputs) == 3 and self.is_full(node.output):
            which, *cases = self.arguments(node)
            if which != st.ONE_HOT and not named(which, st.NONZERO):
                raise Mismatch("a mask is applied to each class's term")
            return cases[0] + which * (cases[1] - cases[0])
        for reader in (self._of_shifted_logits, self._of_probabilities):
            if (result := reader(node, form)) is not None:
                return result
        return super().rule(node)

    def _picked(self, node: Node, form: Polynomial) -> Polynomial:
        pick, groups = labels.pick(node), form.grouped(lambda quantity: not quantity.per_row)
        if any(each.quantities and not (each.quantity and named(each, st.ELEMENT)) for each in groups):
            raise Mismatch("a probability is picked before its logarithm is taken")
        self._use(pick.labels)
        self.finishes[node.output], self.gathers = pick.finish, True
        return form.substitute({each: per_row(st.PICKED, each.argument) for each in named(form, st.ELEMENT)})

    def _of_shifted_logits(self, node: Node, form: Polynomial) -> Polynomial | None:
        """For a function of one source's elements plus a number for each row."""
        if len(elements := named(form, st.ELEMENT)) != 1:
            return None
        source, shift = elements[0].argument, form - Polynomial.of(elements[0])
        if not all(each.per_row for each in shift.quantities):
            return None
        if is_logsumexp(node):
            return per_row(st.LOGSUMEXP, source) + shift
        if node.op(Softmax) or _is_softmax(node):
            return log_softmax(source) if is_log_softmax(node) else per_class(st.SOFTMAX, source)
        if _is_weighted_log_softmax(node):
            return log_softmax(source) * self.argument(node.inputs[1], node.output)
        if node.name == "exp":
            is_normalised = form.equals(log_softmax(source))
            return per_class(st.SOFTMAX, source) * (1 if is_normalised else per_row(st.SUM_OF_EXP, (source, shift)))
        return None

    def _of_probabilities(self, node: Node, form: Polynomial) -> Polynomial | None:
        """For logarithms, the tests that keep zeros out of them, and a frozen distribution."""
        name, quantity = node.name, form.quantity
        kind = quantity.name if quantity else None
        is_given = kind == st.ELEMENT and quantity.argument.array == 1
        if kind == st.SUM_OF_EXP and name in ("abs", "log"):
            return form if name == "abs" else per_row(st.LOGSUMEXP, quantity.argument[0]) + quantity.argument[1]
        if name == "log" and (kind == st.SOFTMAX or is_given):
            return per_class(st.LOG, quantity.argument) if is_given else log_softmax(quantity.argument)
        tests = ("eq", "ne") if is_given else ("eq", "ne", "gt") if kind == st.SOFTMAX else ()
        if name in tests and facts.number(node.inputs[1]) == 0:
            return ONE - per_class(st.NONZERO, quantity) if name == "eq" else per_class(st.NONZERO, quantity)
        own = named(form, st.ELEMENT, st.SOFTMAX, st.LOGSUMEXP)
        is_distribution = len(own) == len(form.quantities) and named(form, st.SOFTMAX, st.LOGSUMEXP)
        if name == "stop_gradient" and self.is_full(node.output) and is_distribution:
            return form.substitute({each: Polynomial.of(_frozen(each)) for each in own})
        return None

    def _use(self, found: Value) -> None:
        self.labels = self.labels or found
        if not labels.equal(self.labels, found):
            raise Mismatch("the logits are read at two sets of labels")


def _frozen(quantity: Quantity) -> Quantity:
    return quantity._replace(argument=quantity.argument._replace(frozen=True))


def logits_of(node: Node) -> Value | None:
    """The logits, if the node takes their exponentials for a logarithm of each row's sum."""
    is_call = is_log_softmax(node) or is_logsumexp(node) or _is_weighted_log_softmax(node)
    return _unshifted(node) if is_call or (node.name == "exp" and _reaches_log(node.output)) else None


def logits_of_softmax(node: Node) -> Value | None:
    """The logits, if the node is a softmax or its exponential, and the probabilities' logarithm is taken."""
    if not (node.name == "exp" or _is_softmax(node) or node.op(Softmax) == Softmax(log=False)):
        return None
    ends = walks.downstream(node.output, lambda user: is_row_view(user) or user.name in ("div", "stop_gradient"))
    return _unshifted(node) if any(end.name == "log" for end in ends) else None


def origins(stranger: Value) -> Iterator[Value]:
    """What an array of the logits' shape may be a function of: first other logits, then given numbers."""
    value, logits, given = stranger, None, None
    for _ in range(walks.MAX_CHAIN):
        if not (node := value.node):
            break
        normalises = (
            node.name in ("sub", "div") and _is_statistic(node.inputs[1]) and node.inputs[0].shape == value.shape
        )
        if normalises or node.op(Softmax) is not None or _is_softmax(node):
            given, logits = given or value, _unshifted(node)
        elif node.name == "stop_gradient":
            given = given or value
        elif not (is_row_view(node) or node.name in ("log", "exp", "select_n")):
            break
        cases = [x for x in node.inputs[1:] if facts.number(x) is None] if node.name == "select_n" else node.inputs[:1]
        if len(cases) != 1:
            break
        (value,) = cases
    yield from filter(None, dict.fromkeys([logits, given or value, stranger]))


def is_log_softmax(node: Node) -> bool:
    return node.op(Softmax) == Softmax(log=True)


def is_logsumexp(node: Node) -> bool:
    return _is_librarys(node, "_logsumexp_impl")


def _is_softmax(node: Node) -> bool:
    return _is_librarys(node, "_softmax")


def _is_weighted_log_softmax(node: Node) -> bool:
    """It is what `optax.losses.safe_softmax_cross_entropy` sums."""
    return _is_librarys(node, "weighted_logsoftmax", inputs=2) and node.inputs[0].shape == node.inputs[1].shape


def _is_librarys(node: Node, name: str, inputs: int = 1) -> bool:
    """Whether it is this function of JAX or optax, over the last axis. With a derivative rule, each is one node."""
    if pointwise.library_function(node) != name or len(node.inputs) != inputs or len(node.outputs) != 1:
        return False
    body, last = node.params["call_jaxpr"], len(node.inputs[0].shape) - 1
    eqns = [each for eqn in body.eqns for each in (eqn.params["jaxpr"].eqns if eqn.primitive.name == "jit" else [eqn])]
    moves_axes = any(eqn.primitive.name == "transpose" for eqn in eqns)  # vmap can make it do so.
    sums = [eqn.params for eqn in eqns if eqn.primitive.name == "reduce_sum"]
    masks = name == "_softmax" and any(eqn.primitive.name == "select_n" for eqn in eqns)
    return not moves_axes and not masks and [each["axes"] for each in sums] == [(last,)]


def _is_statistic(value: Value) -> bool:
    return facts.number(value) is None and labels.is_per_row(value) and unbroadcast(value)[0].node is not None


def _unshifted(node: Node) -> Value | None:
    """What is left of its operand once a number for each row is no longer subtracted."""

    def goes(step: Node) -> bool:
        if step.name in ("sub", "add"):
            return step.inputs[0].shape == step.output.shape and labels.is_per_row(step.inputs[1])
        return is_cast(step) and not is_narrowing(step) and not step.output.pinned

    shifted = node.inputs[0]
    if node.name == "div" and (exponential := walks.behind(shifted, is_cast).made_by("exp")):
        shifted = exponential.inputs[0]
    return walks.behind(shifted, goes) if shifted.shape[-1:] not in ((), (1,)) else None


def _reaches_log(value: Value) -> bool:
    """Whether the logarithm of its sum is taken, which a softmax alone does not do."""
    terms = [value, *(node.output for node in readers(value) if node.name in ("mul", "select_n"))]
    sums = [node for term in terms for node in readers(term) if node.name == "reduce_sum"]
    after = [user for node in sums for user in readers(node.output)]
    after += [user for node in after if node.name in ("abs", "add") for user in readers(node.output)]
    return any(node.name == "log" for node in after)
