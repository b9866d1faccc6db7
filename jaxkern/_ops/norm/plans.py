"""Launch shapes for the norms, fitted on an H100 by `python -m benchmarks.sweep`."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jaxkern._runtime.plan import Plan
from jaxkern._runtime.staging import IN_FLIGHT

# Beyond these widths the backward pass outgrows a cluster's registers, and reading rows twice is faster than spilling.
_WIDEST, _WIDEST_CENTRED = 196_608, 131_072


def forward(width: int, read: Sequence[np.dtype], written: Sequence[np.dtype], *, centre: bool) -> Plan:
    """A block a tile reaches copy speed, until reloading the parameters for every tile costs more than looping."""
    dtypes, adds = [*read, *written], len(read) > 1
    # Short rows are spread thinly, because a launch on a few of them takes as long as its busiest thread.
    plan = Plan.fit(width, dtypes, columns=8 if width <= 256 else 16 if adds else 32, elements=16)
    if plan.shares == 1:
        return dataclasses.replace(plan, depth=max(plan.depth, 2))  # Two rows share one load of the parameters.
    plan = Plan.fit(width, dtypes, columns=32, elements=16, warpgroups=4)
    light_parameters = (8 if centre else 4) <= sum(dtype.itemsize for dtype in dtypes)
    # A block of four warpgroups has a multiprocessor to itself, so its row alone must keep the memory busy.
    enough_loads = plan.warpgroups < 4 or width * sum(dtype.itemsize for dtype in read) >= IN_FLIGHT
    if plan.cluster == 1 and plan.vec > 2 and light_parameters and enough_loads:
        return plan
    plan = Plan.fit(width, dtypes, columns=64, elements=32)
    return plan.looping(6 if plan.shares == 1 and plan.vec > 2 else 2)


def backward(width: int, read: Sequence[np.dtype], written: Sequence[np.dtype], *, centre: bool) -> Plan:
    """Each looping warpgroup adds a row of partial sums to the traffic, so there are few, with many registers each."""
    dtypes = [*read, *written]
    if width > (_WIDEST_CENTRED if centre else _WIDEST):
        return Plan.fit(width, dtypes, columns=16, elements=32, split=True).looping(4)
    plan = Plan.fit(width, dtypes, columns=32, elements=32)
    if plan.shares > 1 and plan.warpgroups <= 2:  # A step's exchange takes as long for two rows as for one.
        plan = Plan.fit(width, dtypes, columns=32, elements=48)
    return plan.looping(2)


def moments(width: int, read: Sequence[np.dtype]) -> Plan:
    """For the first pass of a `backward` that splits rows. Four rows share one load of the scale."""
    return Plan.fit(width, read, columns=32, elements=128, split=True)
