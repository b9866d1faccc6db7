"""Launch shapes for RoPE, fitted on an H100 and an H200 by `python -m benchmarks.ops.sweep`."""

import dataclasses
import itertools
import math

import numpy as np

from jaxkern._engines.rows.plan import Plan
from jaxkern._gpu.card import WARP, Card

MAX_WIDTH = 512
MIN_ROWS_IN_PLACE = 8  # In place, tiles must divide the rows. Smaller ones are slower than moving whole heads.
_SECTOR = 32  # Bytes. Writing less of a row at a time halves the speed.


def edges(width: int, pairs: int, *, interleaved: bool) -> list[int]:
    """The columns at which a head splits: between the halves of its pairs, and before the part that does not turn."""
    return [pairs] * (not interleaved) + [2 * pairs] * (2 * pairs < width)


def too_short_to_split(pairs: int, dtype: np.dtype) -> bool:
    return pairs * dtype.itemsize < _SECTOR


def fit(card: Card, width: int, edges: list[int], dtype: np.dtype, *, divisor: int) -> Plan:
    """The plan for heads that are split at `edges`. Its vector length divides `divisor`."""
    parts = [b - a for a, b in itertools.pairwise([0, *edges, width])]
    vector_length = math.gcd(card.max_load_bytes // dtype.itemsize, divisor, *parts)
    if vector_length == 8 and min(parts) < 32:  # Fewer than four threads along a row are slow.
        vector_length = 4
    threads_per_row = min(1 << ((min(parts) // vector_length).bit_length() - 1), WARP)
    return Plan(vector_length, threads_per_row, rows_per_thread=min(max(16 * threads_per_row // width, 1), 8))


def persistent(card: Card, plan: Plan, width: int, dtype: np.dtype, *, tables: bool) -> Plan:
    """`plan` for the backward kernel that sums a norm's scale gradient over the heads."""
    # A head that turns only in part has few threads along it. With more than 32 columns each, they spill.
    while width > 32 * plan.threads_per_row and plan.vector_length > 2:
        plan = dataclasses.replace(
            plan, vector_length=plan.vector_length // 2, threads_per_row=plan.threads_per_row * 2
        )
    if tables:  # The ring does not fetch them ahead, so a third warpgroup has to cover the wait for them.
        return plan.persistent(3)
    # Two warpgroups cannot turn heads as fast as an H200 brings them. Three fit only if a thread has few elements.
    if card.fast_memory and plan.rows_per_thread * width <= 16 * plan.threads_per_row:
        return dataclasses.replace(plan, rows_per_thread=plan.rows_per_thread * 4 // dtype.itemsize).persistent(3)
    return plan.persistent(2)
