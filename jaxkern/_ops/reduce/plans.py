"""Launch shapes for the reductions, fitted on an H100 by `python -m benchmarks.ops.sweep`."""

import numpy as np

from jaxkern._engines.rows.plan import Plan
from jaxkern._gpu.card import Card


def along_rows(card: Card, width: int, dtype: np.dtype) -> Plan:
    return Plan.fit(card, width, [dtype], columns=32 if width <= 4096 else 64, elements=32, split=True)


def down_columns(card: Card, width: int, dtype: np.dtype) -> Plan:
    return Plan.fit(card, width, [dtype], columns=16, elements=64, split=True).persistent(2)
