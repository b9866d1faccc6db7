"""Launch shapes for the norms, fitted on an H100 and an H200 by `python -m benchmarks.ops.sweep`.

Those for cards with smaller clusters are chosen only to fit the registers. They have not been timed.

The widest rows that are read once, with clusters of 16 blocks: 262,144 forward, or half that with a gate; and backward
196,608 for RMSNorm, 131,072 for LayerNorm and 65,536 with a gate. They shrink in proportion to the largest cluster.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np

from jaxkern._engines.rows.plan import MAX_ON_CHIP, Plan, on_this_card
from jaxkern._gpu.card import Card
from jaxkern._ops.norm.reference import Results

# Beyond these widths the backward pass outgrows a cluster of 16, and reading rows twice is faster than spilling.
_WIDEST, _WIDEST_CENTRED = 196_608, 131_072
_WIDEST_GATED = 65_536  # A gate adds two tiles, a vector and a sum to the registers, so a thread takes fewer columns.


def forward(
    card: Card, width: int, read: Sequence[np.dtype], written: Results, *, centre: bool, gated: bool = False
) -> Plan:
    """A block for each tile reaches copy speed. Wide rows loop instead, so that they load the parameters once."""
    dtypes, adds = [*read, *jax.tree.leaves(written)], written.total is not None
    if width > on_this_card(card, MAX_ON_CHIP // 2 if gated else MAX_ON_CHIP):
        return forward_after_moments(card, width, dtypes)
    # Short rows get few columns a thread, because a launch on a few of them takes as long as its busiest thread.
    plan = Plan.fit(
        card, width, dtypes, columns=8 if width <= 256 else 24 if gated else 16 if adds else 32, elements=16
    )
    if plan.warpgroups_per_row == 1:  # Two rows then need only one load of the parameters.
        return dataclasses.replace(plan, rows_per_thread=max(plan.rows_per_thread, 2))
    plan = Plan.fit(card, width, dtypes, columns=32, elements=16, warpgroups=4)
    # The parameters, in float32, are no more bytes a column than a row moves.
    light_parameters = (8 if centre else 4) <= sum(dtype.itemsize for dtype in dtypes)
    # A block of four warpgroups has a multiprocessor to itself, so its row alone must keep the memory busy.
    enough_loads = plan.warpgroups < 4 or width * sum(dtype.itemsize for dtype in read) >= card.bytes_in_flight
    if plan.cluster_size == 1 and plan.vector_length > 2:
        if light_parameters and enough_loads:
            return plan
        if card.fast_memory and not gated:
            return _forward_on_fast_memory(card, width, dtypes, centre=centre)
    plan = Plan.fit(card, width, dtypes, columns=32 if gated else 64, elements=32)
    return plan.persistent(6 if plan.warpgroups_per_row == 1 and plan.vector_length > 2 else 2)


def backward(card: Card, width: int, dtypes: Sequence[np.dtype], *, centre: bool, gated: bool = False) -> Plan:
    """Each persistent warpgroup writes a row of partial sums, so there are few of them, with many registers each."""
    if width > on_this_card(card, _WIDEST_GATED if gated else _WIDEST_CENTRED if centre else _WIDEST):
        return backward_after_moments(card, width, dtypes)
    if gated:
        return Plan.fit(card, width, dtypes, columns=24, elements=24, warpgroups=2).persistent(2)
    if card.fast_memory and (plan := _backward_on_fast_memory(card, width, dtypes, centre=centre)):
        return plan
    plan = Plan.fit(card, width, dtypes, columns=32, elements=32)
    if plan.warpgroups_per_row > 1 and plan.warpgroups <= 2:  # A step's exchange takes as long for two rows as for one.
        plan = Plan.fit(card, width, dtypes, columns=32, elements=48)
    return plan.persistent(2)


def moments(card: Card, width: int, read: Sequence[np.dtype]) -> Plan:
    """For the first pass over rows that blocks or devices split. Two rows need only one load of the scale."""
    return Plan.fit(card, width, read, columns=32, elements=64, split=True)


def forward_after_moments(card: Card, width: int, dtypes: Sequence[np.dtype]) -> Plan:
    return Plan.fit(card, width, dtypes, columns=8, elements=16, split=True)


def backward_after_moments(card: Card, width: int, dtypes: Sequence[np.dtype]) -> Plan:
    return Plan.fit(card, width, dtypes, columns=16, elements=16, split=True).persistent(4)


def _forward_on_fast_memory(card: Card, width: int, dtypes: Sequence[np.dtype], *, centre: bool) -> Plan:
    """Two rows share a load of the parameters. Only the widest LayerNorms are still faster in a loop."""
    if centre and width > 12288:
        return Plan.fit(card, width, dtypes, columns=32, elements=32, warpgroups=2).persistent(2)
    return Plan.fit(card, width, dtypes, columns=32, elements=64)


def _backward_on_fast_memory(card: Card, width: int, dtypes: Sequence[np.dtype], *, centre: bool) -> Plan | None:
    """Tiles that give about 48 KB in flight, where the usual plan's give 32 or 64. None if those serve."""
    fit, sizes = functools.partial(Plan.fit, card, width, dtypes, warpgroups=2), [dtype.itemsize for dtype in dtypes]
    half = fit(columns=16, elements=16)
    if width.bit_count() == 1 and half.warpgroups_per_row == 1:
        return half.persistent(3)
    if width.bit_count() == 1 and min(sizes) == 4 and half.cluster_size <= 4:
        return half.persistent(2)
    if sum(sizes) > 6:  # More than x, dy and dx in 16 bits.
        return None
    plan = fit(columns=32, elements=40).persistent(2)
    if centre and width == 16384:  # Clusters of two fill every multiprocessor, and those of four do not.
        return dataclasses.replace(plan, stages=2)
    return plan if plan.warpgroups_per_row == 1 else None
