"""Large work for which there is no kernel, or none that a rule has seen. These rules only tell `explain` of it."""

from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._rewrite.graph import sources, walks
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import CURVES, ELEMENTWISE, LAYOUTS, Node, Value, is_matmul, is_row_product, is_view
from jaxkern._rewrite.read import pointwise
from jaxkern._rewrite.read.losses import is_logsumexp
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule

_NONLINEAR = CURVES | {"max", "min", "abs", "clamp", "exp", "expm1", "log1p", "sin", "square", "integer_pow", "pow"}
_NONLINEAR |= {"gt", "ge", "lt", "le"}
_REDUCTIONS = ("reduce_sum", "reduce_max", "reduce_min", "argmax", "argmin", "top_k", "sort", "cumsum")
_MIN_CLASSES, _MIN_WIDE = 32, 256  # The first is for a softmax's classes, and the second for any others.


def activation_before(hidden: Value) -> list[Node]:
    """The elementwise nodes that lead to a value, if they take a matmul's result through a nonlinear function."""

    def goes_on(value: Value) -> bool:
        return bool(
            value.node
            and value.constant is None
            and pointwise.is_pointwise(value.node)
            and not pointwise.is_softmax(value.node)
        )

    nodes = walks.upstream([hidden], goes_on) if goes_on(hidden) else []
    linear, activated = set[Node | None](), set[Node | None]()
    for node in nodes:
        makers = [x.node for x in node.inputs if x.node]
        if any(each in linear or is_matmul(each) for each in makers):
            linear.add(node)
        if activated.intersection(makers) or (
            node in linear and (node.name in _NONLINEAR or node.name in pointwise.CALLS)
        ):
            activated.add(node)
    return nodes if hidden.node in activated else []


def _vocabulary(graph: Graph, node: Node) -> Refusal | None:
    """A reduction along the last axis of a softmax, of a loss's logits, or of a matmul that widens its rows."""
    if not _reduces_rows(node) or (x := node.inputs[0]).shape[-1] < _MIN_CLASSES or _is_statistic(node):
        return None
    nodes, origins = pointwise.origins(x)
    softmaxes = list(filter(pointwise.is_softmax, nodes))
    is_reported = any(note.kind == "miss" for each in (node, *nodes) for note in each.output.notes)
    if is_reported or any(is_matmul(end) for each in softmaxes for end in pointwise.ends(each.output)):
        return None
    dots = [each.node for each in origins if each.node and is_matmul(each.node)]
    widens = x.shape[-1] >= _MIN_WIDE and any(2 * min(each.size for each in dot.inputs) <= x.size for dot in dots)
    is_beside_loss = any(end.op(CrossEntropy) for each in origins for end in pointwise.ends(each))
    is_denominator = node.name == "custom_jvp_call" or walks.behind(x, is_view).node in softmaxes
    is_of_softmax = x.shape[-1] >= _MIN_WIDE or dots if is_denominator else softmaxes
    if not (widens or is_beside_loss or is_of_softmax):
        return None
    name = "softmax" if is_denominator else "argmax" if node.name == "argmax" else "row_sum"
    way_out = "if it is only logged, compute it less often" if name == "row_sum" else f"jaxkern.{name} has a kernel"
    return Refusal(
        name, f"{'it' if is_denominator else node.name} makes a pass over {x.shape[-1]} classes; {way_out}", x.size
    )


def _reduces_rows(node: Node) -> bool:
    last = len(node.inputs[0].shape) - 1 if node.inputs else -1
    if node.name == "custom_jvp_call":  # Since JAX 0.12, its softmax and logsumexp have derivative rules.
        axes = (eqn.params["axes"] for eqn in node.params["call_jaxpr"].eqns if eqn.primitive.name == "reduce_sum")
        return is_logsumexp(node) or (pointwise.is_softmax(node) and (last,) in axes)
    if node.name == "dot_general":
        return is_row_product(node)
    return last >= 0 and last in node.params.get("axes", [node.params.get("axis", node.params.get("dimension", last))])


def _is_statistic(node: Node) -> bool:
    """Whether it is a softmax's shift or part of a norm, which have rows of their own."""
    ends = {"rsqrt", "sqrt", *["exp"] * (node.name == "reduce_max")}
    users = walks.downstream(node.output, lambda user: user.name in (ELEMENTWISE | LAYOUTS) - ends)
    return any(user.name in ends for user in users)


def _adam(graph: Graph, node: Node) -> Refusal | None:
    if not sources.is_within(node.eqn.source_info, "optax", "scale_by_adam."):
        return None
    return Refusal("adam", PLAIN_ADAM)


PLAIN_ADAM = "it is optax's own; take adam or adamw from jaxkern.optim, and TrainState or Optimizer from jaxkern"
VOCABULARY: Rule[None] = Rule(
    "vocabulary",
    Phase.REPORT,
    (*_REDUCTIONS, "dot_general", "custom_jvp_call"),
    _vocabulary,
    ops=("softmax", "argmax", "row_sum"),
)
ADAM: Rule[None] = Rule("adam", Phase.REPORT, ("sqrt",), _adam, ops=("adam",))
