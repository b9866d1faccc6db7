"""Reads what a program does to the result of a matmul, up to a softmax and the matmul that its weights go into."""

import dataclasses
import enum
import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxkern._ops.attention.masks import HIDES
from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._rewrite.graph import facts, sources, walks
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_cast
from jaxkern._rewrite.read import axes, masks
from jaxkern._rewrite.read.axes import Order
from jaxkern._rewrite.read.masks import Condition, Term

_ABSORBING_SPACING = 32  # A sum with a fill whose neighbours are so far apart keeps nothing of a score.


class Stage(enum.Enum):
    SCORES = "scores"
    LOG_PROBABILITIES = "log-probabilities"
    EXPONENTIALS = "exponentials"
    PROBABILITIES = "probabilities"


class Operand(NamedTuple):
    value: Value
    order: Order


@dataclasses.dataclass(frozen=True)
class Scores:
    """`cap * tanh(scale * factors * matmul / cap) + biases`, masked, at some stage of its softmax and its dropout.

    Attributes:
        fill: What stands where one of the `masks` does not hold, or is `added` there.
        absorbed: Whether an added fill leaves nothing of the score.
        shifted: The axes along which a maximum has been subtracted.
        keys: The axes of the softmax, once they are known.
        values: The other operand of the second matmul, once that has run.
    """

    order: Order
    scale: float = 1.0
    factors: tuple[Term, ...] = ()
    cap: float | None = None
    biases: tuple[tuple[Term, float], ...] = ()
    masks: tuple[Condition, ...] = ()
    fill: float = -math.inf
    added: bool = False
    absorbed: bool = False
    shifted: Order | None = None
    stage: Stage = Stage.SCORES
    exponential: Node | None = None
    keys: Order = ()
    keeps: tuple[Condition, ...] = ()
    keep_scale: float = 1.0
    values: Operand | None = None
    second: Node | None = None

    def times(self, number: float) -> "Scores":
        if self.stage in (Stage.EXPONENTIALS, Stage.PROBABILITIES):
            return dataclasses.replace(self, keep_scale=self.keep_scale * number)
        if self.stage != Stage.SCORES or not 0 < number < math.inf:
            raise Mismatch(f"its {self.stage.value} are multiplied by {number:g}")
        biases = tuple((term, factor * number) for term, factor in self.biases)
        cap = self.cap and self.cap * number
        return dataclasses.replace(self, scale=self.scale * number, cap=cap, biases=biases, fill=self.fill * number)

    def hidden(self, where: Condition, fill: float, *, added: bool = False, absorbed: bool = False) -> "Scores":
        if self.stage != Stage.SCORES or math.isnan(fill) or fill == math.inf:
            raise Mismatch(f"some of its {self.stage.value} are set to {fill:g}")
        if self.masks and (fill, added) != (self.fill, self.added):
            raise Mismatch("two masks hide its scores in different ways; combine them, and apply the result once")
        conditions = (*self.masks, *masks.conjuncts(where))
        return dataclasses.replace(self, masks=conditions, fill=fill, added=added, absorbed=absorbed)

    def plus(self, term: Term, sign: float, dtype: np.dtype) -> "Scores":
        if self.stage != Stage.SCORES:
            raise Mismatch(f"something is added to its {self.stage.value}")
        found = masks.choice(term)
        if found and found.term and 0 in found[1:] and (fill := sign * float(found.if_false + found.if_true)) < 0:
            visible = Condition(found.term, bool(found.if_true == 0))
            if fill == -math.inf and (not self.masks or self.fill == fill):
                return self.hidden(visible, fill)
            absorbed = -fill * float(jnp.finfo(dtype).eps) >= _ABSORBING_SPACING - 1
            if not self.masks and (absorbed or fill <= HIDES):
                return self.hidden(visible, fill, added=True, absorbed=absorbed)
        if self.masks and not self.added and self.fill > -math.inf:
            raise Mismatch("a bias is added to its scores after their mask; add it before")
        return dataclasses.replace(self, biases=(*self.biases, (term, sign)))

    def held_in(self, dtype: np.dtype) -> "Scores":
        """Until the maximum is subtracted, a fill can overflow."""
        if self.stage != Stage.SCORES or self.shifted is not None:
            return self
        with np.errstate(over="ignore"):
            return dataclasses.replace(self, fill=float(np.float32(self.fill).astype(dtype)))

    def capped(self) -> "Scores":
        if self.stage != Stage.SCORES or self.cap or self.biases or self.added or self.shifted is not None:
            raise Mismatch("its soft cap does not come first; apply the cap before any bias or added mask")
        return dataclasses.replace(self, cap=1.0, fill=math.tanh(self.fill) if self.masks else self.fill)

    def normalised(self, keys: Order, stage: Stage) -> "Scores":
        if self.shifted is not None and not set(axes.finest(keys)) <= set(axes.finest(self.shifted)):
            raise Mismatch("its maximum and its sum are taken along different axes")
        return dataclasses.replace(self, keys=keys, stage=stage)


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
        self.result: Value | None = None
        self.why_not: str | None = None
        walks.downstream(first.output, self._visit)

    def _visit(self, node: Node) -> bool:
        given = [x for x in node.inputs if x in self.known]
        if self.result or node.name in ("reduce_max", "reduce_sum") or _library_function(node) == "_logsumexp_impl":
            return False
        try:
            if len(given) != 1 or len(node.outputs) != 1:
                raise Mismatch(f"its scores meet themselves in {node.eqn.primitive.name}")
            scores = self.known[node.output] = self._through(node, given[0])
        except Mismatch as mismatch:
            self.why_not = self.why_not or str(mismatch)
            return False
        if scores.values and scores.stage == Stage.PROBABILITIES:
            self.result = node.output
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
        if name in ("sub", "div") and place == 0 and (new := self._with_statistic(name, scores, others[0])):
            return new
        if (
            name == "mul"
            and (inverse := _reciprocal(others[0]))
            and (new := self._with_statistic("div", scores, inverse))
        ):
            return new
        if name in ("mul", "div") and (name, place) != ("div", 1) and (number := facts.number(others[0].value)):
            return scores.times(number if name == "mul" else 1 / number).held_in(x.dtype)
        if scores.values:
            return None
        if name == "tanh":
            return scores.capped()
        if name == "exp" and scores.stage in (Stage.SCORES, Stage.LOG_PROBABILITIES):
            stage = Stage.EXPONENTIALS if scores.stage == Stage.SCORES else Stage.PROBABILITIES
            return dataclasses.replace(scores, stage=stage, exponential=node)
        terms = [Term.of(*each) for each in others]
        if scores.stage == Stage.SCORES and place == 0 and (along := _softmax_axes(node)) is not None:
            return _softmax(scores, x, along, terms)
        if name == "add" or (name, place) == ("sub", 0):
            return scores.plus(terms[0], 1.0 if name == "add" else -1.0, x.dtype).held_in(x.dtype)
        if name == "mul":
            return _multiplied(scores, terms[0])
        if name == "select_n" and place and len(terms) == 2 and terms[0].value.dtype == bool:
            return _selected(scores, Condition(terms[0], place == 2), terms[1])
        return None

    def _with_statistic(self, name: str, scores: Scores, other: Operand) -> Scores | None:
        """After subtracting a maximum or a logsumexp, or dividing by a sum."""
        if name == "div":
            total = self._reduction(other, "reduce_sum")
            return (
                _normalised(scores, *total, Stage.PROBABILITIES)
                if total and scores.stage == Stage.EXPONENTIALS
                else None
            )
        if scores.stage != Stage.SCORES:
            return None
        if largest := self._reduction(other, "reduce_max"):
            return dataclasses.replace(scores, shifted=largest[1]) if largest[0].stage == Stage.SCORES else None
        if (total := self._reduction(other, "_logsumexp_impl")) and _same_scores(total[0], scores):
            return scores.normalised(total[1], Stage.LOG_PROBABILITIES)
        other, shift = _source(other), None
        if add := other.value.made_by("add"):
            parts = [Operand(y, axes.of_operand(other.order, other.value.shape, y.shape)) for y in add.inputs]
            other, shift = parts if _source(parts[0]).value.made_by("log") else parts[::-1]
            other = _source(other)
        if not (log := other.value.made_by("log")) or not (
            total := self._reduction(other._replace(value=log.inputs[0]), "reduce_sum")
        ):
            return None
        inner = total[0].exponential and walks.behind(total[0].exponential.inputs[0], is_cast)
        if shift is None:
            is_right = inner and _same_scores(self.known[inner], scores)
        else:
            sub = inner and inner.made_by("sub")
            is_right = (
                sub and _same_scores(self.known[sub.inputs[0]], scores) and _root(sub.inputs[1]) is _root(shift.value)
            )
        is_right = is_right and total[0].stage == Stage.EXPONENTIALS and not total[0].keeps and total[0].keep_scale == 1
        return scores.normalised(total[1], Stage.LOG_PROBABILITIES) if is_right else None

    def _reduction(self, operand: Operand, name: str) -> tuple[Scores, Order] | None:
        """What is reduced and along which axes, if the operand is such a reduction and its other axes line up."""
        value, order = _source(operand, of_maximum=name == "reduce_max")
        if (
            not (node := value.node)
            or name not in (node.name, _library_function(node))
            or node.inputs[0] not in self.known
        ):
            return None
        scores, along = self.known[node.inputs[0]], node.params.get("axes") or _summed_axes(node)
        dimensions = axes.by_dimension(scores.order, node.inputs[0].shape)
        kept = axes.joined(each for i, each in enumerate(dimensions) if i not in along)
        is_aligned = kept == axes.finest(order) and len(node.inputs) == 1
        return (scores, axes.joined(dimensions[i] for i in along)) if is_aligned else None


def _softmax(scores: Scores, x: Value, along: tuple[int, ...], where: list[Term]) -> Scores | None:
    """After a softmax that is one node. JAX's takes its `where` as a second operand."""
    if len(where) > 1 or any(each.value.dtype != bool for each in where):
        return None
    dimensions = axes.by_dimension(scores.order, x.shape)
    for condition in map(Condition, where):
        scores = scores.hidden(condition, -math.inf)
        scores = dataclasses.replace(scores, keeps=tuple(masks.conjuncts(condition)))
    return scores.normalised(axes.joined(dimensions[i] for i in along), Stage.PROBABILITIES)


def _normalised(scores: Scores, summed: Scores, keys: Order, stage: Stage) -> Scores | None:
    """The sum may leave out what a mask of minus infinity has already made zero."""
    is_hidden = all(summed.fill == -math.inf and any(map(keep.is_same, summed.masks)) for keep in summed.keeps)
    is_whole = summed.stage == Stage.EXPONENTIALS and not summed.values and summed.keep_scale == 1 and is_hidden
    return scores.normalised(keys, stage) if is_whole and summed.exponential is scores.exponential else None


def _multiplied(scores: Scores, term: Term) -> Scores | None:
    if scores.stage == Stage.SCORES:
        is_first = not (scores.cap or scores.biases or scores.masks) and scores.shifted is None
        return dataclasses.replace(scores, factors=(*scores.factors, term)) if is_first else None
    found = masks.choice(term)
    if scores.stage == Stage.LOG_PROBABILITIES or not found or not found.term or 0 not in found[1:]:
        return None
    kept = masks.conjuncts(Condition(found.term, bool(found.if_false == 0)))
    return dataclasses.replace(scores, keeps=(*scores.keeps, *kept)).times(float(found.if_false + found.if_true))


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


def _same_scores(a: Scores, b: Scores) -> bool:
    return dataclasses.replace(a, order=()) == dataclasses.replace(b, order=())


def _source(operand: Operand, *, of_maximum: bool = False) -> Operand:
    """A statistic before it was cast and spread. Any number near the maximum serves as well as that."""
    value, order = operand
    for _ in range(walks.MAX_CHAIN):
        if not (node := value.node):
            break
        if (inner := axes.before(node, order)) is not None:
            value, order = node.inputs[0], inner
        elif is_cast(node) or (node.name == "abs" and not of_maximum):
            value = node.inputs[0]
        elif of_maximum and (guarded := _guarded(node)):
            value = guarded
        else:
            break
    return Operand(value, order)


def _guarded(node: Node) -> Value | None:
    """The maximum that a node passes on, with no gradient or with a stand-in for one that is not finite."""
    if node.name == "stop_gradient" or (node.name == "max" and facts.number(node.inputs[1]) == -math.inf):
        return node.inputs[0]
    is_checked = node.name == "select_n" and node.inputs[0].made_by("is_finite") and facts.number(node.inputs[1]) == 0
    return node.inputs[2] if is_checked else None


def _root(maximum: Value) -> Value:
    return walks.behind(maximum, lambda node: is_cast(node) or node.name in ("broadcast_in_dim", "reshape", "squeeze"))


def _reciprocal(operand: Operand) -> Operand | None:
    value, order = _source(operand)
    if (node := value.made_by("integer_pow")) and node.params["y"] == -1:
        return Operand(node.inputs[0], order)
    is_inverse = (
        (node := value.made_by("div")) and facts.number(node.inputs[0]) == 1 and node.inputs[1].shape == value.shape
    )
    return Operand(node.inputs[1], order) if node and is_inverse else None


def _library_function(node: Node) -> str | None:
    """Since JAX 0.12, its softmax and its logsumexp have derivative rules, and so are one node each."""
    if node.name != "custom_jvp_call" or sources.is_users_function(body := node.params["call_jaxpr"]):
        return None
    return body.debug_info.func_name


def _summed_axes(call: Node) -> tuple[int, ...]:
    return next(eqn.params["axes"] for eqn in call.params["call_jaxpr"].eqns if eqn.primitive.name == "reduce_sum")


def _softmax_axes(node: Node) -> tuple[int, ...] | None:
    if (op := node.op(Softmax)) and not op.log:
        return (len(node.output.shape) - 1,)
    return _summed_axes(node) if _library_function(node) == "_softmax" else None
