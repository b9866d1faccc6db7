"""What a matmul is for in a model: attention, a router, the head, or a layer with a matrix of parameters."""

from typing import NamedTuple

import jax.numpy as jnp

from jaxkern._rewrite.graph import walks
from jaxkern._rewrite.graph.graph import holds
from jaxkern._rewrite.graph.nodes import MATMULS, Node, Value, is_matmul, is_part_of, is_reshape
from jaxkern._rewrite.read import axes, pointwise
from jaxkern._rewrite.read.experts import Matmul

_OVER_CLASSES = ("softmax", "log_softmax", "cross_entropy", "kl_divergence", "argmax")
_PICKS = ("top_k", "approx_top_k", "sort", "argmax")
_MAX_EXPERTS, _MIN_VOCABULARY = 1024, 30_000


class Sizes(NamedTuple):
    """Of each of `batch` matmuls. The columns are the matrix's."""

    batch: int
    rows: int
    width: int
    columns: int

    @classmethod
    def of(cls, dot: Node) -> "Sizes":
        matmul, side = Matmul.of(dot), matrix_side(dot)
        dimensions = matmul.batch, matmul.free[1 - side], [matmul.width], matmul.free[side]
        return cls(*(axes.size(axes.joined(each)) for each in dimensions))


def matrix_side(dot: Node) -> int:
    """The operand that is a parameter. Of two, or of none, the one with fewer axes, or else the right one."""
    if dot.name != "dot_general":
        return 1
    return max((1, 0), key=lambda side: (is_parameter(dot.inputs[side]), -len(dot.inputs[side].shape)))


def is_parameter(value: Value) -> bool:
    """Whether it is made elementwise from arguments or constants, or from slices of them."""
    sources = (walks.behind(x, lambda node: node.name == "dynamic_slice") for x in pointwise.origins(value)[1])
    return not any(x.node and x.constant is None for x in sources)


def is_selection(value: Value) -> bool:
    """Whether it is made from booleans, as a one-hot is."""
    return walks.behind(value, lambda node: is_reshape(node) or node.name == "convert_element_type").dtype == jnp.bool_


def scores(dot: Node) -> Value | None:
    """The scores or their weights, if it is one of attention's two matmuls."""
    if dot.name != "dot_general":
        return None
    is_batched = bool(dot.params["dimension_numbers"][1][0])
    if not is_batched and any(map(is_parameter, dot.inputs)):
        return None
    passed, ends = _after(dot.output)
    if any(map(pointwise.is_softmax, passed)) and any(map(is_matmul, ends)):
        return dot.output
    return next((x for x in dot.inputs if any(map(pointwise.is_softmax, pointwise.origins(x)[0]))), None)


def is_router(dot: Node) -> bool:
    sizes = Sizes.of(dot)
    is_narrow = sizes.columns <= min(sizes.width, _MAX_EXPERTS)
    return is_narrow and any(end.name in _PICKS for end in _after(dot.output)[1])


def is_last(dot: Node) -> bool:
    """Whether its result is only returned, maybe after pointwise work, and it is not the end of an MLP."""
    passed, ends = _after(dot.output)
    is_returned = all(end.name == "end" for end in ends) and not any(map(pointwise.is_softmax, passed))
    sources = pointwise.origins(dot.inputs[1 - matrix_side(dot)])[1]
    return is_returned and not any(x.node and is_matmul(x.node) for x in sources)


def is_head(dot: Node, *, returns_logits: bool) -> bool:
    sizes, (_, ends) = Sizes.of(dot), _after(dot.output)
    has_vocabulary = sizes.columns >= max(_MIN_VOCABULARY, sizes.width) and not any(map(is_matmul, ends))
    return has_vocabulary or are_logits(dot.output, returns_logits=returns_logits)


def are_logits(value: Value, *, returns_logits: bool) -> bool:
    """`returns_logits` says that a loss reads the results of the jaxpr that the value is in."""
    passed, ends = _after(value)

    def reads_classes(node: Node) -> bool:
        if node.name == "end":
            return returns_logits
        is_ours = any(is_part_of(node, op) for op in _OVER_CLASSES)
        is_call = all(holds(node.eqn, [name]) for name in ("exp", "reduce_sum")) and not holds(node.eqn, MATMULS)
        return is_ours or is_call or node.name in _PICKS or pointwise.is_softmax(node)

    return any(map(reads_classes, (*passed, *ends)))


def _after(value: Value) -> tuple[list[Node], list[Node]]:
    """The pointwise nodes that follow a value, and those at which they end. A softmax counts as pointwise."""
    passed: list[Node] = []

    def goes_on(node: Node) -> bool:
        is_step = pointwise.is_pointwise(node) or pointwise.is_softmax(node)
        passed.extend([node] * is_step)
        return is_step

    return passed, walks.downstream(value, goes_on)
