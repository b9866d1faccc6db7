"""Reads what a program does to the result of a matmul, up to a softmax and the matmul that its weights go into."""

import dataclasses
import math

from jaxkern._ops.attention.masks import HIDES
from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.canonical import canonicalize
from jaxkern._rewrite.graph.graph import Context, Graph
from jaxkern._rewrite.graph.nodes import Facts, Mismatch, Node, Value, is_cast, is_view
from jaxkern._rewrite.read import axes, masks, pointwise
from jaxkern._rewrite.read.axes import Operand, Order
from jaxkern._rewrite.read.masks import Condition, Term
from jaxkern._rewrite.read.scores import Factor, Scores, Stage


class Reader:
    """`result` is the weighted sum of the values, if there is one. `why_not` is the first obstacle on the way."""

    def __init__(self, first: Node) -> None:
        contracted, batch = first.params["dimension_numbers"]
        dimensions = [list(map(axes.new, x.shape)) for x in first.inputs]
        for left, right in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
            dimensions[1][right] = dimensions[0][left]
        self.first = first
        self.operands = [Operand(x, axes.joined(each)) for x, each in zip(first.inputs, dimensions, strict=True)]
        self.width = axes.joined(dimensions[0][i] for i in contracted[0])
        self.free = [_free(first, i, dimensions[i]) for i in range(2)]
        order = axes.joined([*(dimensions[0][i] for i in batch[0]), *self.free[0], *self.free[1]])
        self.known = {first.output: Scores(order)}
        self._inside: dict[Value, Value] = {}  # For the result of one of JAX's own functions, the same in its body.
        self.result: Value | None = None
        self.why_not: str | None = None
        walks.downstream(first.output, self._visit)

    def _visit(self, node: Node) -> bool:
        given = [x for x in node.inputs if x in self.known]
        if self.result or node.name in ("reduce_max", "reduce_sum"):
            return False
        try:
            if len(given) != 1 or len(node.outputs) != 1:
                raise Mismatch(f"its scores meet themselves in {node.eqn.primitive.name}")
            if _is_jaxs_own(node):
                return self._enter(node, given[0])
            scores = self.known[node.output] = self._through(node, given[0])
        except Mismatch as mismatch:
            self.why_not = self.why_not or str(mismatch)
            return False
        if scores.values and scores.stage == Stage.PROBABILITIES:
            self.result = node.output
        return True

    def _enter(self, call: Node, x: Value) -> bool:
        """Reads the body of a call. Under vmap, that also moves axes."""
        body = Graph(call.params["call_jaxpr"], [Facts()] * len(call.inputs), Context())
        canonicalize(body)
        nodes = body.nodes()
        for inner, outer in zip(body.inputs, call.inputs, strict=True):
            inner.node = Node(call.eqn, "identity", call.source, [outer], call.position, [inner])
        start, (result,) = body.inputs[call.inputs.index(x)], body.end.inputs
        self.known[start], self._inside[call.output] = self.known[x], result
        walks.downstream(start, self._visit)
        if not (scores := self.known.get(result)):
            return False
        if {y.node for term in scores.terms() for y in term.inputs()}.intersection(nodes):
            raise Mismatch("its softmax does more than the kernel's")
        self.known[call.output] = scores
        return True

    def _through(self, node: Node, x: Value) -> Scores:
        scores, name = self.known[x], node.name
        if (order := axes.after(node, scores.order)) is not None:
            return dataclasses.replace(scores, order=order)
        if is_cast(node):
            return scores.held_in(node.output.dtype)
        if name == "dot_general" and not scores.values and scores.stage in (Stage.EXPONENTIALS, Stage.PROBABILITIES):
            return _weighted(node, node.inputs.index(x), scores)
        if x.shape == node.output.shape and (new := self._elementwise(node, x, scores)):
            return new
        raise Mismatch(
            f"its {scores.stage.value} go through {node.eqn.primitive.name}, which the kernel does not compute"
        )

    def _elementwise(self, node: Node, x: Value, scores: Scores) -> Scores | None:
        name, place = node.name, node.inputs.index(x)
        others = [Operand(y, axes.of_operand(scores.order, x.shape, y.shape)) for y in node.inputs if y is not x]
        if (name, place) == ("sub", 0) and (new := self._shifted(scores, others[0])):
            return new
        divisor = others[0] if (name, place) == ("div", 0) else _reciprocal(others[0]) if name == "mul" else None
        if divisor and (new := self._divided(scores, divisor)):
            return new
        if name in ("mul", "div") and (name, place) != ("div", 1) and (number := facts.number(others[0].value)):
            return scores.times(number if name == "mul" else 1 / number).held_in(x.dtype)
        if scores.values:
            return None
        if name == "tanh":
            return scores.capped()
        if name == "exp2" and scores.stage == Stage.SCORES:
            return dataclasses.replace(scores.times(math.log(2)), stage=Stage.EXPONENTIALS, exponential=node)
        if name == "exp" and scores.stage in (Stage.SCORES, Stage.LOG_PROBABILITIES):
            stage = Stage.EXPONENTIALS if scores.stage == Stage.SCORES else Stage.PROBABILITIES
            return dataclasses.replace(scores, stage=stage, exponential=node)
        terms = [Term.of(*each) for each in others]
        if scores.stage == Stage.SCORES and (softmax := node.op(Softmax)) and not softmax.log:
            return scores.normalised(axes.by_dimension(scores.order, x.shape)[-1], Stage.PROBABILITIES)
        if name == "add" or (name, place) == ("sub", 0):
            return scores.plus(terms[0], 1.0 if name == "add" else -1.0, x.dtype).held_in(x.dtype)
        if name == "mul" or (name, place) == ("div", 0):
            return _multiplied(scores, Factor(terms[0], name == "div"))
        if name == "select_n" and place and len(terms) == 2 and terms[0].value.dtype == bool:
            return _selected(scores, Condition(terms[0], place == 2), terms[1])
        return None

    def _divided(self, scores: Scores, divisor: Operand) -> Scores | None:
        """By the sum of its exponentials. What is zeroed before that sum is masked, as by minus infinity."""
        if scores.stage != Stage.EXPONENTIALS or not (found := self._reduction(divisor, "reduce_sum")):
            return None
        summed, keys = found
        if not _is_plain_sum(summed) or summed.exponential is not scores.exponential:
            return None
        if summed.keeps:
            is_zero = all(any(map(each.is_same, (*scores.masks, *scores.keeps))) for each in summed.keeps)
            if not is_zero or (scores.masks and scores.fill > -math.inf):
                return None
            keeps = tuple(each for each in scores.keeps if not any(map(each.is_same, summed.keeps)))
            scores = dataclasses.replace(
                scores, masks=(*scores.masks, *summed.keeps), keeps=keeps, fill=-math.inf, added=False
            )
        return scores.normalised(keys, Stage.PROBABILITIES)

    def _shifted(self, scores: Scores, shift: Operand) -> Scores | None:
        """By a maximum of any scores, or by the logsumexp of these."""
        if scores.stage != Stage.SCORES:
            return None
        if largest := self._reduction(shift, "reduce_max"):
            return dataclasses.replace(scores, shifted=largest[1]) if largest[0].stage == Stage.SCORES else None
        value, order = _source(shift)
        found = self._logsumexp(_source(Operand(self._inside.get(value, value), order)))
        is_same = found and dataclasses.replace(found[0], order=scores.order) == scores
        return scores.normalised(found[1], Stage.LOG_PROBABILITIES) if found and is_same else None

    def _logsumexp(self, operand: Operand) -> tuple[Scores, Order] | None:
        """As `_reduction`, for `log(sum(exp(x)))` and for `log(sum(exp(x - maximum))) + maximum`."""
        maximum = None
        if add := operand.value.made_by("add"):
            parts = [_source(Operand(y, axes.of_operand(operand.order, add.output.shape, y.shape))) for y in add.inputs]
            operand, maximum = parts if parts[0].value.made_by("log") else parts[::-1]
        log = operand.value.made_by("log")
        found = log and self._reduction(Operand(log.inputs[0], operand.order), "reduce_sum")
        if (
            not found
            or not _is_plain_sum(found[0])
            or found[0].keeps
            or not found[0].exponential
            or found[0].exponential.name != "exp"
        ):
            return None
        x = found[0].exponential.inputs[0]
        if maximum is None:
            return self.known[x], found[1]
        if not (sub := x.made_by("sub")) or sub.inputs[0] not in self.known:
            return None
        subtracted = _source(Operand(sub.inputs[1], axes.of_operand(self.known[x].order, x.shape, sub.inputs[1].shape)))
        is_undone = subtracted.value is maximum.value and axes.finest(subtracted.order) == axes.finest(maximum.order)
        return (self.known[sub.inputs[0]], found[1]) if is_undone else None

    def _reduction(self, operand: Operand, name: str) -> tuple[Scores, Order] | None:
        """What is reduced and along which axes, if the operand is such a reduction and its other axes line up."""
        value, order = _source(operand, of_maximum=name == "reduce_max")
        if not (node := value.made_by(name)) or node.inputs[0] not in self.known:
            return None
        scores, along = self.known[node.inputs[0]], node.params["axes"]
        dimensions = axes.by_dimension(scores.order, node.inputs[0].shape)
        kept = axes.joined(each for i, each in enumerate(dimensions) if i not in along)
        return (scores, axes.joined(dimensions[i] for i in along)) if kept == axes.finest(order) else None


def _is_plain_sum(summed: Scores) -> bool:
    return summed.stage == Stage.EXPONENTIALS and not summed.values and summed.keep_scale == 1


def _multiplied(scores: Scores, factor: Factor) -> Scores | None:
    if scores.stage == Stage.SCORES:
        is_first = not (scores.cap or scores.biases or scores.masks) and scores.shifted is None
        return dataclasses.replace(scores, factors=(*scores.factors, factor)) if is_first else None
    found = None if factor.divides else masks.zero_or_number(factor.term)
    if found and scores.stage != Stage.LOG_PROBABILITIES:
        dropped, number = found
        kept = masks.conjuncts(dropped._replace(holds=not dropped.holds))
        return dataclasses.replace(scores, keeps=(*scores.keeps, *kept)).times(number)
    return dataclasses.replace(scores, gains=(*scores.gains, factor)) if scores.stage == Stage.PROBABILITIES else None


def _selected(scores: Scores, where: Condition, other: Term) -> Scores | None:
    if (fill := facts.number(other.value)) is None:
        raise Mismatch("its mask's fill is not one constant")
    if scores.stage in (Stage.EXPONENTIALS, Stage.PROBABILITIES) and fill == 0:
        return dataclasses.replace(scores, keeps=(*scores.keeps, *masks.conjuncts(where)))
    if scores.shifted is not None and fill > HIDES:
        raise Mismatch(f"a fill of {fill:g} comes after the maximum is subtracted; mask the scores first")
    return scores.hidden(where, fill)


def _weighted(second: Node, place: int, scores: Scores) -> Scores:
    (contracted, batch), values = second.params["dimension_numbers"], second.inputs[1 - place]
    dimensions = {
        place: axes.by_dimension(scores.order, second.inputs[place].shape),
        1 - place: list(map(axes.new, values.shape)),
    }
    for pair in zip((*contracted[0], *batch[0]), (*contracted[1], *batch[1]), strict=True):
        dimensions[1 - place][pair[1 - place]] = dimensions[place][pair[place]]
    order = axes.joined(
        [*(dimensions[0][i] for i in batch[0]), *(each for i in range(2) for each in _free(second, i, dimensions[i]))]
    )
    return dataclasses.replace(
        scores, order=order, values=Operand(values, axes.joined(dimensions[1 - place])), second=second
    )


def _free(dot: Node, operand: int, dimensions: list[Order]) -> list[Order]:
    contracted, batch = dot.params["dimension_numbers"]
    return [each for i, each in enumerate(dimensions) if i not in (*contracted[operand], *batch[operand])]


def _source(operand: Operand, *, of_maximum: bool = False) -> Operand:
    """A statistic before it was cast and spread. Any number near the maximum serves as well as that."""
    value, order = operand
    for _ in range(walks.MAX_CHAIN):
        if not (node := value.node):
            break
        if (inner := axes.before(node, order)) is not None:
            value, order = node.inputs[0], inner
        elif is_cast(node) or (node.name == "abs" and _is_sum(node.inputs[0])):
            value = node.inputs[0]
        elif of_maximum and (guarded := _guarded(node)):
            value = guarded
        else:
            break
    return Operand(value, order)


def _is_sum(value: Value) -> bool:
    """JAX's logsumexp takes the absolute value of its sum, which for exponentials is that sum."""
    return bool(walks.behind(value, is_view).made_by("reduce_sum"))


def _guarded(node: Node) -> Value | None:
    """The maximum that a node passes on, with no gradient or with a stand-in for one that is not finite."""
    if node.name == "stop_gradient" or (node.name == "max" and facts.number(node.inputs[1]) == -math.inf):
        return node.inputs[0]
    is_checked = node.name == "select_n" and node.inputs[0].made_by("is_finite") and facts.number(node.inputs[1]) == 0
    return node.inputs[2] if is_checked else None


def _reciprocal(operand: Operand) -> Operand | None:
    value, order = _source(operand)
    if (node := value.made_by("integer_pow")) and node.params["y"] == -1:
        return Operand(node.inputs[0], order)
    is_inverse = (
        (node := value.made_by("div")) and facts.number(node.inputs[0]) == 1 and node.inputs[1].shape == value.shape
    )
    return Operand(node.inputs[1], order) if node and is_inverse else None


def _is_jaxs_own(node: Node) -> bool:
    """Since JAX 0.12, its softmax and its logsumexp have derivative rules, and so are one node each."""
    return pointwise.library_function(node) in ("_softmax", "_logsumexp_impl")
