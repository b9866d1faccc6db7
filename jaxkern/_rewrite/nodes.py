"""The values and nodes of a `Graph`, and the questions that several patterns ask of them."""

import dataclasses
import enum
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax.extend.core import JaxprEqn
from jax.extend.source_info_util import SourceInfo

from jaxkern._core.notes import Note

# A trip through a narrower dtype is more than rounding, and float64 asks for more precision than a kernel has.
FLOATS = (jnp.float32, jnp.bfloat16, jnp.float16)
# These keep the elements and their order, if they keep the size.
RESHAPES = frozenset({"reshape", "squeeze", "broadcast_in_dim", "copy", "pvary"})
ELEMENTWISE = frozenset(
    {"add", "sub", "mul", "div", "neg", "abs", "max", "min", "square", "integer_pow", "pow", "sqrt", "rsqrt", "exp"}
    | {"log", "log1p", "tanh", "logistic", "erf", "erfc", "sin", "cos", "select_n", "convert_element_type"}
    | {"eq", "ne", "lt", "le", "gt", "ge", "copy", "pvary", "stop_gradient"}
)
CURVES = frozenset({"tanh", "logistic", "erf", "erfc"})  # What smooth activations are made of.
# These need each operand in a buffer of its own: our ops, cuDNN's attention and checkpoints.
OPAQUE = frozenset({"op", "custom_vjp_call", "remat2"})


class Mismatch(Exception):
    """The program is not the pattern, or must stay as it is. The message tells the user why."""


class NearMiss(Exception):
    """A `Mismatch` that `explain` should report. Its arguments are the name of the op, and the reason."""


class Recomputed(enum.IntEnum):
    """What the checkpoints around a jaxpr have the backward pass work out again."""

    NOTHING = 0
    ALL = 1
    BY_POLICY = 2


class Facts(NamedTuple):
    """What is known about an input of a jaxpr, from the program around it."""

    number: Any = None  # What every element equals.
    interleaved: bool | None = None  # Whether the last axis repeats each entry (True), or its first half (False).
    split: bool = False  # Whether the last axis is split over devices.
    donated: bool | None = None  # Only for an argument of the outermost jit.


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    node: "Node | None" = None
    constant: Any = None  # The array, if it is known. A scalar stands for an array that is the same everywhere.
    closed_over: Any = None  # What the jaxpr closes over, if that is a Ref or anything else that patterns may not read.
    facts: Facts = dataclasses.field(default=Facts())
    users: "dict[Node, None]" = dataclasses.field(default_factory=dict)  # An ordered set.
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

    def made_by(self, *names: str) -> "Node | None":
        return self.node if self.node and self.node.name in names else None


@dataclasses.dataclass(eq=False)
class Node:
    """An equation. Its own variables mean nothing here: `inputs` and `outputs` take their place."""

    eqn: JaxprEqn
    name: str  # The primitive's. Or "op" for a call of our ops, "settled" for their other equations, "remat2" for
    # either of JAX's checkpoints, or "end".
    source: SourceInfo
    inputs: list[Value]
    position: int  # No lower than that of any node that it depends on.
    outputs: list[Value] = dataclasses.field(default_factory=list)
    call: Any = None  # For an op, its `primitive.Call`.
    live: bool = True
    # The nodes with effects form a chain, in the program's order.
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
        return self.eqn.params if self.eqn else {}

    @property
    def output(self) -> Value:
        return self.outputs[0]

    @property
    def has_effects(self) -> bool:
        return bool(self.eqn.effects) and not self.call  # An op's only effects are the interpreter's.

    def op(self, kind: type) -> Any:
        """The op that it calls, if that is of this class."""
        return self.call.kernel if self.call and isinstance(self.call.kernel, kind) else None

    @property
    def operands(self) -> Any:
        return self.call.operand_tree.unflatten(self.inputs)

    @property
    def results(self) -> Any:
        return self.call.result_tree.unflatten(self.outputs)


def is_cast(node: Node | None) -> bool:
    return node is not None and node.name == "convert_element_type" and {*dtypes_of(node)} <= {*map(jnp.dtype, FLOATS)}


def is_narrowing(node: Node | None) -> bool:
    """Whether it is a cast that rounds."""
    return node is not None and is_cast(node) and jnp.promote_types(*dtypes_of(node)) != node.output.dtype


def dtypes_of(node: Node) -> list[Any]:
    return [value.dtype for value in (*node.inputs, *node.outputs)]


def is_reshape(node: Node | None) -> bool:
    if node is None or node.name not in RESHAPES or (node.params.get("dimensions") and node.name == "reshape"):
        return False
    order = tuple(node.params.get("broadcast_dimensions", ()))
    return node.inputs[0].size == node.output.size and order == tuple(sorted(order))


def is_row_reshape(node: Node | None) -> bool:
    """Whether it regroups the rows, and keeps each of them."""
    return node is not None and is_reshape(node) and node.inputs[0].shape[-1:] == node.output.shape[-1:]


def unwidened(value: Value) -> Value:
    """The value before any casts that lose nothing."""
    while (node := value.node) and is_cast(node) and not is_narrowing(node):
        value = node.inputs[0]
    return value


def long_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(axis for axis, size in enumerate(shape) if size != 1)


def unbroadcast(value: Value) -> tuple[Value, tuple[int, ...]]:
    """The array that `value` repeats, and the axes of `value` that its long axes become."""
    axes = long_axes(value.shape)
    source = value
    while node := source.node:
        (inner, *_), position = node.inputs or [source], dict(zip(long_axes(source.shape), axes, strict=True))
        if node.name == "broadcast_in_dim":
            inner_axes = tuple(position[node.params["broadcast_dimensions"][axis]] for axis in long_axes(inner.shape))
            if inner_axes != tuple(sorted(inner_axes)):
                break
            axes = inner_axes
        elif not is_reshape(node) or [n for n in inner.shape if n != 1] != [n for n in source.shape if n != 1]:
            break
        source = inner
    return source, axes


def same(a: Value, b: Value, *, depth: int = 8) -> bool:
    """Whether two values are computed alike from the same arrays."""
    if a is b:
        return True
    if a.aval != b.aval or not depth:
        return False
    if not a.node or not b.node:
        known = a.constant is not None and b.constant is not None and isinstance(a.dtype, np.dtype)
        return known and np.array_equal(a.constant, b.constant)
    return (
        (a.node.eqn.primitive, a.node.outputs.index(a)) == (b.node.eqn.primitive, b.node.outputs.index(b))
        and (a.node is b.node or (a.node.params == b.node.params and not a.node.eqn.effects))
        and len(a.node.inputs) == len(b.node.inputs)
        and all(same(x, y, depth=depth - 1) for x, y in zip(a.node.inputs, b.node.inputs, strict=True))
    )


def readers(value: Value) -> Iterator[Node]:
    """The nodes that use a value, as it is or reshaped or cast."""
    for user in value.users:
        yield from readers(user.output) if is_reshape(user) or is_cast(user) else (user,)


def is_stored(value: Value) -> bool:
    """Whether the array is in memory whatever reads it, because XLA cannot fuse what makes it into the reader."""
    node = value.node
    if node and (is_reshape(node) or node.name == "stop_gradient" or (node.name == "add" and is_bias_add(node))):
        return is_stored(node.inputs[0])
    return not node or node.name not in {*ELEMENTWISE, *RESHAPES, "slice", "split", "transpose", "concatenate"}


def is_bias_add(node: Node) -> bool:
    """Whether it adds a vector to the rows of a product, which cuBLAS does itself."""
    if node.name != "add" or not node.inputs[0].made_by("dot_general"):
        return False
    return unbroadcast(node.inputs[1])[1] == (len(node.output.shape) - 1,)


def feeds(value: Value, names: frozenset[str]) -> bool:
    """Whether a node of one of these names reads it, maybe after a bias."""
    return any(feeds(user.output, names) if is_bias_add(user) else user.name in names for user in readers(value))
