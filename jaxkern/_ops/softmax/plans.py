"""Launch shapes for softmax and cross-entropy, fitted on an H100 by `python -m benchmarks.sweep`."""

import numpy as np

from jaxkern._runtime.plan import Plan


def softmax(width: int, dtype: np.dtype, *, backward: bool) -> Plan:
    """A block a tile wherever a warpgroup's registers hold a row; a looping cluster beyond that."""
    most = 128 if not backward and dtype.itemsize == 2 and width % 8 == 0 else 64
    for columns in (32, 64, most):
        if (plan := Plan.fit(width, [dtype], columns=columns, elements=16)).shares == 1:
            return plan
    return Plan.fit(width, [dtype], columns=64, elements=16).looping(2)


def loss(width: int, dtype: np.dtype, *, backward: bool) -> Plan:
    """The forward pass has fewer, larger parts, because they have to be merged."""
    return Plan.fit(width, [dtype], columns=16 if backward else 64, elements=32, split=True)
