"""What a rule is."""

import dataclasses
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

from jaxkern._core import backend as backends
from jaxkern._core import notes
from jaxkern._core.op import Op
from jaxkern._rewrite.graph import sources
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Mismatch, Node
from jaxkern._rewrite.graph.replacement import Replacement

PLACED = "placed"  # The scope of a kernel that a rule has put in.


class Phase(enum.IntEnum):
    FIND = 1  # An op in plain jnp becomes a call of its kernel.
    FUSE = 2  # A kernel takes in the work around it.
    REPORT = 3  # Only for `explain`: large work that is left, and that no rule has spoken for.
    TUNE = 4  # What is left to XLA is written so that it runs faster.


class Refusal(NamedTuple):
    """Code that is an op, or close to one, stays as it is. The reason says why, and what the user can do."""

    op: str
    reason: str
    size: int = 0  # How many elements the op works on, if its root does not show that.


@dataclasses.dataclass(frozen=True)
class Rule[Match]:
    """The driver calls `match` on each node that one of `roots` names. None of the three functions changes the graph.

    Attributes:
        name: How `explain` and `skip` call the change, unless it gives one of `ops`.
        match: What the code at a node computes. None if it is nothing like the op.
        drawback: Why the replacement would not pay, if it would not.
        build: None for a rule that only refuses.
        needs_16_bits: Whether `precision=` is a way out where it refuses float32.
    """

    name: str
    phase: Phase
    roots: tuple[str, ...]
    match: Callable[[Graph, Node], Match | Refusal | None]
    build: Callable[[Match], Replacement] | None = None
    drawback: Callable[[Match], str | None] = lambda _: None
    ops: tuple[str, ...] = ()
    needs_16_bits: bool = False


def kernel(op: Op, name: str, operands: Any, backend: backends.Backend | None = None) -> Any:
    """`op.apply`, for a replacement. Raises `Mismatch` where the op would not take its kernel."""
    if reason := backends.why_not(backend, **op.objections(operands)):
        raise Mismatch(reason)
    with notes.scope(PLACED):
        return op.apply(name, operands, backend)


def precision_note(dot: Node, dtype: str, reason: str) -> notes.Note:
    """A matmul's row in `explain`. It keeps its line, whichever array it ends up on."""
    return notes.Note(dtype, reason, "matmul", dot.output.size, sources.line(dot.source))


def changes(rule: str, *reasons: str) -> list[notes.Note]:
    """What `explain` lists beside the kernels."""
    return [notes.Note(rule, reason, "change") for reason in reasons]
