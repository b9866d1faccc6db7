"""`precision=`: chooses each matmul's precision before any rule runs.

A float32 matmul is written as a mixed-precision model would have it, so the rules find their ops around it. Those
that no op takes get their float32 gradients back in `rules/bfloat16.py`. `rules/float8.py` takes those chosen for fp8.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive

from jaxkern._core import backend
from jaxkern._core.notes import Note, explaining
from jaxkern._core.primitive import kernel_p
from jaxkern._ops.float8 import plans
from jaxkern._ops.float8.kernels import Matmul
from jaxkern._ops.float8.reference import NAME
from jaxkern._rewrite.graph import lowering, walks
from jaxkern._rewrite.graph.canonical import canonicalize
from jaxkern._rewrite.graph.evaluate import rebind
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import FLOATS, MATMULS, Node, Value, is_matmul, is_reshape, is_view
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import roles
from jaxkern._rewrite.read.adapters import Adapted
from jaxkern._rewrite.read.roles import Sizes
from jaxkern._rewrite.rules.rule import precision_note

Precision = Literal["bfloat16", "float8"]

WAY_OUT = 'accelerate(..., precision="bfloat16") would give it bfloat16 operands'
_MIN_FREE, _MIN_WIDTH, _MIN_WORK = 128, 64, 1 << 24  # Below these, casting the operands costs more than it saves.
_MIN_SCORES = 1 << 16
_SMALL_ADAPTER = "it is an adapter's and too small to gain; in lora or a fused MLP, it has that op's 16 bits"


def checked_precision(precision: object) -> Precision | None:
    if precision is not None and not (isinstance(precision, str) and precision in get_args(Precision)):
        raise ValueError(f'precision must be None, "bfloat16" or "float8"; got {precision!r}')
    return precision  # type: ignore[return-value]


def apply(graph: Graph) -> list[Note]:
    """Returns what `explain` says of each matmul, but for those that fp8's rules will speak for."""
    if not (asked := graph.context.precision) and not explaining.value:
        return []
    dots = [node for node in graph.named(*sorted(MATMULS)) if is_matmul(node) and _is_float(node)]
    if reason := backend.why_not(None) if asked else WAY_OUT:
        return [precision_note(dot, "float32", reason) for dot in dots if _is_float32(dot) and not _why_as_written(dot)]
    # All are chosen first, since casts would hide which matmuls read one array.
    choices = [(dot, _why_as_written(dot), asked == "float8" and _why_not_float8(graph, dot)) for dot in dots]
    said = []
    for dot, as_written, not_float8 in choices:
        dot.lowered = _is_float32(dot) and not as_written
        dot.float8 = asked == "float8" and not (as_written or not_float8)
        if dot.lowered and (as_written := graph.replace(_in_bfloat16(graph, dot), at=dot)):
            dot.lowered = dot.float8 = False
        graph.changed |= dot.lowered
        if dot.float8:
            continue
        if dot.lowered:
            said.append(
                precision_note(dot, "bfloat16", "lowered from float32" + f", since {not_float8}" * bool(not_float8))
            )
        else:
            reason = as_written or not_float8 or "it has 16 bits already"
            said.append(precision_note(dot, _operands_dtype(dot), f"as written, since {reason}"))
    canonicalize(graph)
    return said


@functools.cache
def seeing_float8(policy: Callable[..., object]) -> Callable[..., object]:
    """A checkpoint's policy that treats an fp8 matmul as the `dot_general` that it stands for."""

    def saves(primitive: Primitive, *avals: Any, **params: Any) -> object:
        if primitive is kernel_p and isinstance(params["call"].kernel, Matmul):
            return policy(lax.dot_general_p, *avals[:2], dimension_numbers=(((1,), (1,)), ((), ())), precision=None)
        return policy(primitive, *avals, **params)

    return saves


def _is_float(dot: Node) -> bool:
    return all(jnp.issubdtype(x.dtype, jnp.floating) for x in dot.inputs[:2])


def _is_float32(dot: Node) -> bool:
    return any(x.dtype == jnp.float32 for x in dot.inputs[:2])


def _operands_dtype(dot: Node) -> str:
    return max((x.dtype for x in dot.inputs[:2]), key=lambda dtype: dtype.itemsize).name


def _why_as_written(dot: Node) -> str | None:
    if any(x.dtype not in FLOATS for x in (*dot.inputs[:2], dot.output)):
        return "only float32 and 16 bits are lowered"
    scores, asked = roles.scores(dot), dot.params["precision"]
    if any(each not in (None, lax.Precision.DEFAULT) for each in (asked if type(asked) is tuple else [asked])):
        is_librarys = scores and not _is_float32(dot)  # `jax.nn` names an algorithm for 16-bit attention.
        return None if is_librarys else "it names its own precision, or jax.default_matmul_precision does"
    if scores:
        return "it is too small to gain" if scores.size < _MIN_SCORES else None
    if roles.is_router(dot):
        return "it is a router's, whose choices rounding would change"
    sizes = Sizes.of(dot)
    if min(sizes.rows, sizes.columns) >= _MIN_FREE and sizes.width >= _MIN_WIDTH and math.prod(sizes) >= _MIN_WORK:
        return None
    return _SMALL_ADAPTER if _is_adapter(dot) else "it is too small to gain"


def _is_adapter(dot: Node) -> bool:
    adapted = Adapted.around(dot) if dot.name == "dot_general" else None
    return adapted is not None and adapted.dot is not dot


def _why_not_float8(graph: Graph, dot: Node) -> str | None:
    side, sizes = roles.matrix_side(dot), Sizes.of(dot)
    if roles.scores(dot):
        return "attention stays in 16 bits"
    if dot.name != "dot_general" or dot.params["dimension_numbers"][1][0]:
        return "it has a matrix for each expert or example, and fp8 takes one for all rows"
    if roles.is_head(dot, returns_logits=graph.context.returns_logits):
        return "the head stays in 16 bits"
    if roles.is_selection(dot.inputs[1 - side]) or roles.is_selection(dot.inputs[side]):
        return "it only selects rows, as an embedding does"
    if not roles.is_parameter(dot.inputs[side]):
        return "neither operand is a layer's matrix"
    if NAME in graph.context.skip:
        return f"skip names {NAME}"
    drawback = plans.drawback(sizes.rows, sizes.width, sizes.columns, _all_columns(dot.inputs[1 - side], sizes))
    return backend.why_not(None, obstacle=plans.obstacle(), drawback=drawback)


def _all_columns(x: Value, own: Sizes) -> int:
    """Of all large matmuls that read x, such as q, k and v. An adapter must not change the choice."""
    readers = walks.readers(walks.behind(x, is_view))[: walks.MAX_CHAIN]
    others = (Sizes.of(each) for each in readers if each.name == "dot_general" and not _is_adapter(each))
    return max(own.columns, sum(each.columns for each in others if each[:3] == own[:3] and each.columns >= _MIN_FREE))


def _in_bfloat16(graph: Graph, dot: Node) -> Replacement:
    """Within a model a result is always rounded, as a kernel would need it. Two copies of the model then agree."""
    scores = roles.scores(dot)
    is_unrounded = scores is dot.output or (graph.context.is_outermost and roles.is_last(dot))
    dtype = jnp.float32 if is_unrounded else jnp.bfloat16
    chains = [_before_cast(x, is_attention=bool(scores)) for x in dot.inputs[:2]]
    after = _reshapes_after(dot.output)  # The cast back goes after them, where RoPE's rule looks for it.

    def matmul(given: list[jax.Array], others: list[jax.Array]) -> jax.Array:
        pairs = zip(given, chains, strict=True)
        operands = [lowering.through(reversed(chain), lowering.cast(x)) for x, (chain, _) in pairs]
        (y,) = rebind(dot, [*operands, *others], dot.params | {"preferred_element_type": jnp.dtype(dtype)})
        return lowering.through(after, y)

    return Replacement([(dot, *after)[-1].output], matmul, ([source for _, source in chains], dot.inputs[2:]))


def _reshapes_after(value: Value) -> list[Node]:
    """For as long as nothing else reads or marks it."""
    steps: list[Node] = []
    while len(steps) < walks.MAX_CHAIN and len(value.users) == 1 and not value.marks:
        if not is_reshape(user := next(iter(value.users))):
            break
        steps.append(user)
        value = user.output
    return steps


def _before_cast(operand: Value, *, is_attention: bool) -> tuple[list[Node], Value]:
    """The array to cast, and the nodes that rearrange it afterwards, the last first.

    The cast goes before a transpose, where XLA and our ops look for it, and before attention's repeats of its heads.
    """

    def moves(node: Node) -> bool:
        is_layout = is_reshape(node) or node.name in ("transpose", "broadcast_in_dim", "tile")
        return is_layout and not node.output.marks

    chain = walks.chain(operand, moves)
    source = walks.unwidened(start := chain[-1].inputs[0] if chain else operand)
    if is_attention or source is not start:
        return chain, source
    chain = walks.chain(operand, lambda node: node.name == "transpose" and moves(node))
    return chain, chain[-1].inputs[0] if chain else operand
