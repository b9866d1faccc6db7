"""The values and nodes of a `Graph`, and the kinds of node."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from jaxkern._core.notes import Note, innermost
from jaxkern._core.primitive import Call
from jaxkern._ops.attention import reference as attention

# A trip through a narrower dtype is more than rounding, and float64 asks for more precision than a kernel has.
FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# These keep the elements and their order, if they keep the size.
RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim", "copy", "pvary", "identity"})
LAYOUTS = RESHAPES | {"transpose", "slice", "split", "unstack", "concatenate"}  # These only move elements.
ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow", "pow", "sqrt", "rsqrt", "exp"}
    | {"log", "log1p", "expm1", "exp2", "tanh", "logistic", "erf", "erfc", "sin", "cos", "select_n", "clamp"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "convert_element_type", "copy", "pvary", "identity", "stop_gradient"}
)
CURVES = frozenset({"tanh", "logistic", "erf", "erfc"})  # What smooth activations are made of.
MATMULS = frozenset({"dot_general", "ragged_dot_general"})
# These need each operand in a buffer of its own: our ops, cuDNN's attention and checkpoints.
OPAQUE = frozenset({"op", "custom_vjp_call", "remat2"})
OWN_ALGORITHM = "a matmul names its own algorithm"
EINSUM = "einsum_as_mul"  # The scope of a `mul` that the program wrote as an einsum.


class Mismatch(Exception):
    """Ends the reading of a piece of the program, or the tracing of its replacement. The message tells the user why."""


class Facts(NamedTuple):
    """What is known about an input of a jaxpr, from the program around it."""

    constant: float | tuple[float, ...] | None = None  # What every element equals, or a short vector of whole numbers.
    interleaved: bool | None = None  # Whether the last axis repeats each entry (True), or its first half (False).
    split: bool = False  # Whether the last axis is split over devices.
    scanned: bool = False  # Whether it is a loop's slice of a stack, which XLA can hand to a kernel without a copy.
    donated: bool | None = None  # Only for an argument of the outermost jit.


class Mark(NamedTuple):
    """A `with_sharding_constraint` or a `checkpoint_name` of a value."""

    eqn: JaxprEqn
    source: SourceInfo
    sharding: jax.NamedSharding | None  # Of a constraint that may move to another array.
    pinned: str | None  # Why the program needs this very array, if it does.


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = None
    constant: Any = None  # The array, if it is known. A scalar stands for an array that is the same everywhere.
    closed_over: object = None  # What the jaxpr closes over, if that is a Ref or anything else that rules may not read.
    facts: Facts = dataclasses.field(default=Facts())
    users: "dict[Node, None]" = dataclasses.field(default_factory=dict)  # An ordered set.
    marks: list[Mark] = dataclasses.field(default_factory=list)
    notes: list[Note] = dataclasses.field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.aval, "shape", ())  # A token has none.

    @property
    def size(self) -> int:
        return getattr(self.aval, "size", 0)

    @property
    def dtype(self) -> Any:
        return getattr(self.aval, "dtype", None)

    @property
    def pinned(self) -> str | None:
        return next((mark.pinned for mark in self.marks if mark.pinned), None)

    @property
    def sharding(self) -> jax.NamedSharding | None:
        """That of its last constraint."""
        return next((mark.sharding for mark in reversed(self.marks) if mark.sharding), None)

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node and self.node.name in names else None


@dataclasses.dataclass(eq=False)
class Node:
    """An equation. Its own variables mean nothing here: `inputs` and `outputs` take their place.

    Attributes:
        name: The primitive's. Or "op" for a call of one of our ops, "inside_op" for their other equations, "remat2" for
            either of JAX's checkpoints, "identity" for a node that gives its operand, or "end".
        position: No lower than that of any node that it depends on.
        skipped: Whether `skip` names the op that it is part of.
        placed: Whether a rule has put it there.
        lowered, float8: Whether it is a matmul that `precision=` has taken from float32, or has chosen for fp8.
        previous_effect, next_effect: The nodes with effects form a chain, in the program's order.
    """

    eqn: JaxprEqn
    name: str
    source: SourceInfo
    inputs: list[Value]
    position: float
    outputs: list[Value] = dataclasses.field(default_factory=list)
    call: Call | Any = None  # For an op.
    live: bool = True
    skipped: bool = False
    placed: bool = False
    lowered: bool = False
    float8: bool = False
    previous_effect: "Node | None" = None
    next_effect: "Node | None" = None

    @property
    def predecessors(self) -> "list[Node]":
        """The nodes that must run directly before it."""
        return [node for node in (*(x.node for x in self.inputs), self.previous_effect) if node]

    @property
    def successors(self) -> "list[Node]":
        return [node for node in (*(user for x in self.outputs for user in x.users), self.next_effect) if node]

    @property
    def params(self) -> dict[str, Any]:
        return self.eqn.params if self.eqn and self.name != "identity" else {}

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects) and not self.call  # An op's only effects are the interpreter's.

    def op[T](self, kind: type[T]) -> T | None:
        """The op that it calls, if that is of this class."""
        return self.call.kernel if self.call and isinstance(self.call.kernel, kind) else None

    @property
    def operands(self) -> Any:
        """Of an op: its named tuple, with values in the place of arrays."""
        return self.call.operand_tree.unflatten(self.inputs)

    @property
    def results(self) -> Any:
        return self.call.result_tree.unflatten(self.outputs)


def is_cast(node: Node) -> bool:
    return node.name == "convert_element_type" and all(x.dtype in FLOATS for x in (node.inputs[0], node.output))


def is_narrowing(node: Node | None) -> bool:
    """Whether it is a cast that rounds."""
    if node is None or not is_cast(node):
        return False
    return jnp.promote_types(node.inputs[0].dtype, node.output.dtype) != node.output.dtype


def is_reshape(node: Node) -> bool:
    if node.name not in RESHAPES or (node.params.get("dimensions") and node.name == "reshape"):
        return False
    order = tuple(node.params.get("broadcast_dimensions", ()))
    return node.inputs[0].size == node.output.size and order == tuple(sorted(order))


def is_row_reshape(node: Node) -> bool:
    """Whether it regroups the rows, and keeps each of them."""
    return is_reshape(node) and node.inputs[0].shape[-1:] == node.output.shape[-1:]


def is_view(node: Node) -> bool:
    """Whether it gives the same elements in the same order, up to rounding."""
    return is_cast(node) or is_reshape(node)


def is_rearrangement(node: Node) -> bool:
    """Whether it gives the same elements in any order, up to rounding."""
    return is_view(node) or node.name == "transpose"


def is_row_view(node: Node) -> bool:
    return is_cast(node) or is_row_reshape(node)


def moves_rows(node: Node) -> bool:
    """Whether it is a transpose that keeps the last axis."""
    return node.name == "transpose" and node.params["permutation"][-1] == len(node.output.shape) - 1


def is_row_product(node: Node) -> bool:
    """Whether it is a `dot_general` that multiplies two arrays of one shape, and sums along the last axis."""
    if node.name != "dot_general":
        return False
    (a, b), last = node.inputs, len(node.inputs[0].shape) - 1
    contracted, batch = node.params["dimension_numbers"]
    return a.shape == b.shape and [*map(tuple, (*contracted, *batch))] == [(last,)] * 2 + [tuple(range(last))] * 2


def is_matmul(node: Node) -> bool:
    return node.name in MATMULS and not is_row_product(node)


def is_part_of(node: Node, op: str) -> bool:
    """Whether it is a call of this op of ours, or one of the nodes that such a call is made of."""
    return node.name in ("op", "inside_op") and innermost(str(node.eqn.source_info.name_stack)) == op


def is_attention(node: Node) -> bool:
    return is_part_of(node, attention.NAME)


def names_algorithm(dot: Node) -> bool:
    """Whether a matmul asks for more than a precision."""
    return isinstance(dot.params["precision"], lax.DotAlgorithm | lax.DotAlgorithmPreset)


def arithmetic_obstacle(dot: Node, side: int) -> str | None:
    """Why a kernel would not multiply as this matmul asks, if it would not. `side` is its matrix."""
    dtype, matrix = dot.inputs[1 - side].dtype, dot.inputs[side]
    if matrix.dtype != dtype or dot.output.dtype != dtype:
        return f"a matmul of {dtype} and {matrix.dtype} arrays is asked for in {dot.output.dtype}"
    return OWN_ALGORITHM if names_algorithm(dot) else None


def slice_index(node: Node) -> tuple[slice, ...]:
    """The NumPy index that a `slice` stands for."""
    params = node.params
    strides = params["strides"] or [1] * len(node.output.shape)
    return tuple(map(slice, params["start_indices"], params["limit_indices"], strides))


def slice_indices(value: Value) -> tuple[slice, ...]:
    """As `slice_index`, for a result of a `slice`, a `split` or an `unstack`."""
    node = value.node
    assert node
    if node.name == "slice":
        return slice_index(node)
    index = [slice(0, size, 1) for size in node.inputs[0].shape]
    sizes, place = node.params.get("sizes", [1] * len(node.outputs)), node.outputs.index(value)
    index[node.params["axis"]] = slice(int(sum(sizes[:place])), int(sum(sizes[: place + 1])), 1)
    return tuple(index)


def long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)
