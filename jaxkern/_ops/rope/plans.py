"""Launch shapes for RoPE, fitted on an H100 by `python -m benchmarks.sweep`."""

import itertools
import math

import numpy as np

from jaxkern._runtime.plan import Plan

MAX_WIDTH = 512
MIN_ROWS_IN_PLACE = 8  # In place, tiles must divide the rows. Smaller ones are slower than moving whole heads.
_SECTOR = 32  # Bytes. Writing less of a row at a time halves the speed.


def edges(width: int, pairs: int, interleaved: bool) -> list[int]:
    """The columns at which a head splits: between the halves of its pairs, and before the part that does not turn."""
    return [pairs] * (not interleaved) + [2 * pairs] * (2 * pairs < width)


def too_short_to_split(pairs: int, dtype: np.dtype) -> bool:
    return pairs * dtype.itemsize < _SECTOR


def fit(width: int, edges: list[int], multiple: int, dtype: np.dtype, *, looping: bool) -> Plan:
    """The plan for heads split at `edges`, whose vectors must divide `multiple`."""
    parts = [b - a for a, b in itertools.pairwise([0, *edges, width])]
    vec = math.gcd(16 // dtype.itemsize, multiple, *parts)
    if vec == 8 and min(parts) < 32:  # Fewer than four threads along a row are slow.
        vec = 4
    lanes = min(1 << ((min(parts) // vec).bit_length() - 1), 32)
    plan = Plan(vec, lanes, depth=min(max(16 * lanes // width, 1), 8))
    return plan.looping(2) if looping else plan
