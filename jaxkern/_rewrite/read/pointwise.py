"""Rough readings of a run of elementwise work: where it starts and ends, and whether it holds a softmax."""

from jaxkern._ops.softmax.kernels import Softmax
from jaxkern._rewrite.graph import sources, walks
from jaxkern._rewrite.graph.nodes import ELEMENTWISE, LAYOUTS, Node, Value, is_view

CALLS = ("custom_jvp_call", "custom_vjp_call", "remat2")


def is_pointwise(node: Node) -> bool:
    if node.name in CALLS:
        return len(node.outputs) == 1 and [x.shape for x in node.inputs if x.shape] == [node.output.shape]
    return node.name in ELEMENTWISE | LAYOUTS | {"pad", "rev"}


def library_function(node: Node) -> str | None:
    """Its name, if the node calls a function of JAX or the like that has a derivative rule, and so is one node."""
    if node.name != "custom_jvp_call" or sources.is_users_function(body := node.params["call_jaxpr"]):
        return None
    return body.debug_info.func_name


def is_softmax(node: Node) -> bool:
    """Whether it takes exponentials that are summed, or that have had their row's maximum or logsumexp subtracted."""
    if node.name == "custom_jvp_call":
        return "softmax" in node.params["call_jaxpr"].debug_info.func_name
    if node.name not in ("exp", "exp2"):
        return bool(node.op(Softmax))
    shift = walks.behind(node.inputs[0], is_view).made_by("sub")
    is_shifted = shift and 1 < walks.unbroadcast(shift.inputs[1])[0].size < node.output.size
    readers = walks.downstream(node.output, lambda user: is_view(user) or _may_mask(user))
    return bool(is_shifted) or any(user.name == "reduce_sum" for user in readers)


def _may_mask(node: Node) -> bool:
    """Whether it selects, or multiplies by booleans."""
    factors = (walks.behind(x, lambda each: each.name in LAYOUTS | {"convert_element_type"}) for x in node.inputs)
    return node.name in ("select_n", "mul") and any(x.dtype == bool for x in factors)


def origins(value: Value) -> tuple[list[Node], list[Value]]:
    """The pointwise nodes that make a value, and the arrays of its size or more that they start from."""

    def goes_on(x: Value) -> bool:
        return bool(x.size >= value.size and x.node and is_pointwise(x.node))

    nodes = walks.upstream([value], goes_on) if goes_on(value) else []
    operands = [value, *(x for node in nodes for x in node.inputs)]
    return nodes, [x for x in dict.fromkeys(operands) if x.size >= value.size and not goes_on(x)]


def ends(value: Value) -> list[Node]:
    return walks.downstream(value, lambda node: is_pointwise(node) and node.output.size >= value.size)
