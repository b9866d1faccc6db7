"""Which block takes which tile of rows, and when.

A tile's cost depends on the mask, so blocks claim tasks from a counter. No result depends on who claims which.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import llvm

from jaxkern._gpu import inline
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import WRITE_REF, Ref

_TASKS_PER_BLOCK = 2  # So many even out the blocks' work, if the long ones come first.


class Place(NamedTuple):
    """A tile of rows, and which copy of a shared sum it adds to."""

    batch: Any
    head: Any
    tile: Any
    copy: Any


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A task is one tile, or a chain of tiles that add to the same sum and so must run one after another.

    Attributes:
        shape: The numbers of examples, heads and tiles.
        shared: How many neighbours along each of those axes add to the same sum.
        last_first: Whether a causal mask makes the last tile the longest. Otherwise it makes the first.
    """

    shape: tuple[int, int, int]
    multiprocessors: int
    last_first: bool
    shared: tuple[int, int, int] = (1, 1, 1)

    @property
    def sums(self) -> tuple[int, ...]:
        return tuple(size // shared for size, shared in zip(self.shape, self.shared, strict=True))

    @property
    def chain(self) -> int:
        return min(max(math.prod(self.shape) // (_TASKS_PER_BLOCK * self.multiprocessors), 1), math.prod(self.shared))

    @property
    def copies(self) -> int:
        """Into how many parts each sum is split, to have enough tasks."""
        return -(-math.prod(self.shared) // self.chain)

    @property
    def tasks(self) -> int:
        return self.copies * math.prod(self.sums)

    @property
    def blocks(self) -> int:
        return min(self.tasks, self.multiprocessors)

    def first(self, task: jax.Array) -> Place:
        """The start of a task's chain.

        Heads go in sections, whose operands stay in the L2 cache. A section starts with its longest tiles.
        """
        examples, heads, tiles = self.sums
        all_heads = self.copies * examples * heads
        section_heads = min(-(-_TASKS_PER_BLOCK * self.multiprocessors // tiles), all_heads)
        # Counting down puts the one short section first, where it cannot leave blocks idle.
        section, rest = split(self.tasks - 1 - task, section_heads * tiles)
        tile, head = split(rest, jnp.minimum(section_heads, all_heads - section * section_heads))
        copy, example, head = _unravel(section * section_heads + head, examples, heads)
        corner = example, head, tile if self.last_first else tiles - 1 - tile
        return Place(*(index * shared for index, shared in zip(corner, self.shared, strict=True)), copy)  # type: ignore[call-arg]

    def length(self, first: Place) -> jax.Array:
        return jnp.minimum(self.chain, math.prod(self.shared) - first.copy * self.chain)

    def link(self, first: Place, index: jax.Array) -> Place:
        """The tile at this index of a chain."""
        example, head, tile = _unravel(first.copy * self.chain + index, *self.shared[1:])
        return Place(first.batch + example, first.head + head, first.tile + tile, first.copy)

    def claim(self, target: Target, last: jax.Array, counter: Ref, scratch: Ref) -> jax.Array:
        """A warpgroup's next task. Each block starts with the task of its own number."""
        if target.interpret:
            return last + self.blocks

        def emit(counter: ir.Value, scratch: ir.Value) -> None:
            mgpu.utils.warpgroup_barrier()
            with mgpu.utils.single_thread(mgpu.utils.ThreadSubset.WARPGROUP):
                (task,) = inline.ptx("atom.global.add.s32 $0, [$1], 1;", "=r,l", [counter], [inline.int32()])
                llvm.store(task, scratch)
            mgpu.utils.warpgroup_barrier()

        inline.call(emit, [(counter, WRITE_REF), (scratch, WRITE_REF)])
        return scratch[0] + self.blocks


def split(index: jax.Array, size: jax.Array | int) -> tuple[jax.Array, jax.Array]:
    """`divmod` for an index that is not negative."""
    return lax.div(index, jnp.int32(size)), lax.rem(index, jnp.int32(size))


def _unravel(index: jax.Array, middle: int, last: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    rest, minor = split(index, last)
    return *split(rest, middle), minor
