"""Turns an elementwise formula into one kernel over many arrays of different sizes."""

import collections
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.leaves.chunk import Chunk
from jaxkern._gpu.card import WARP, Target
from jaxkern._gpu.launch import Ref, add_up, launch
from jaxkern._gpu.layouts import row_layout

# XLA's scheduler counts what a launch overwrites as new memory. If one launch has most of the state, that sets the peak
# of every schedule, and XLA may pick one that keeps activations for longer.
_IN_PLACE_LAUNCHES = 4
_MIN_ELEMENTS = 1 << 25  # Enough work to hide the cost of a launch.


def max_leaves(*, arrays: int) -> int:
    """How many leaves with so many arrays each fit one launch. 500 pointers fill the 4 KB that it may always pass."""
    return min(100, 500 // arrays)


def batches[Key: Hashable](
    keys: Sequence[Key], sizes: Sequence[int], limit: int, *, in_place: bool = False
) -> Iterator[tuple[Key, list[int]]]:
    """Groups the indices that have equal keys into launches. Empty leaves stay apart, for they need none."""
    sizes = [size if isinstance(size, int) else 1 for size in sizes]  # Symbolic sizes cannot be sorted.
    elements = max(sum(sizes) // _IN_PLACE_LAUNCHES, _MIN_ELEMENTS) if in_place else max(sum(sizes), 1)
    groups = collections.defaultdict(list)
    for i in sorted(range(len(keys)), key=sizes.__getitem__):
        groups[keys[i], sizes[i] == 0].append(i)
    for (key, _), members in groups.items():
        # Dealt out in order of size, equal layers make equal launches, which share one compiled kernel.
        by_size = min(sum(sizes[i] for i in members) // elements, len(members))
        launches = max(pl.cdiv(len(members), limit), by_size)
        for first in range(launches):
            yield key, members[first::launches]


def map_chunks(
    formula: Callable[[Chunk, Any], Sequence[jax.Array] | None],
    inputs: Any,
    *,
    sizes: Sequence[int],
    chunk_size: int,
    target: Target,
    name: str,
    sums: int = 0,
) -> Any:
    """Runs `formula(chunk, refs of inputs)` in a block for each chunk of flat arrays with these `sizes`.

    `chunk_size` is a multiple of 512. If the formula returns `sums` float32 scalars, this returns
    the sum of each over all chunks.
    """
    bounds = np.cumsum([0, *(pl.cdiv(size, chunk_size) for size in sizes)])
    # A column for each array: its first block, the block after its last, its number, and its last chunk's length.
    table = [bounds[:-1], bounds[1:], range(len(sizes)), [(size - 1) % chunk_size + 1 for size in sizes]]

    def body(refs: Any, table: Ref, *partials: Ref) -> None:
        # Each warp searches the whole table at once, four columns a thread.
        block, layout = lax.axis_index("cluster"), row_layout(1, WARP, 4).reduce(0)
        starts, stops, *rest = (plgpu.load(table.at[i], layout=layout, optimized=False) for i in range(4))
        mine = (starts <= block) & (block < stops)
        start, stop, leaf, tail = (jnp.sum(jnp.where(mine, row, 0), dtype=jnp.int32) for row in (starts, stops, *rest))
        valid = jnp.where(block == stop - 1, tail, chunk_size)
        chunk = Chunk(target, tuple(sizes), chunk_size, leaf, number=block - start, valid=valid)
        for ref, value in zip(partials, formula(chunk, refs) or (), strict=True):
            ref[block] = value

    blocks = int(bounds[-1])
    out_type = (jax.ShapeDtypeStruct((blocks,), jnp.float32),) * sums
    padded = np.pad(np.array(table, np.int32), ((0, 0), (0, 4 * WARP - len(sizes))))
    return add_up(list(launch(body, target, name=name, clusters=blocks, out_type=out_type)(inputs, padded) or ()))
