"""Launch shapes for the reductions, fitted on an H100 by `python -m benchmarks.sweep`."""

import numpy as np

from jaxkern._runtime.plan import Plan


def along_rows(width: int, dtype: np.dtype) -> Plan:
    return Plan.fit(width, [dtype], columns=32 if width <= 4096 else 64, elements=32, split=True)


def down_columns(width: int, dtype: np.dtype) -> Plan:
    return Plan.fit(width, [dtype], columns=16, elements=64, split=True).looping(2)
