"""Launch shapes for softmax and cross-entropy, fitted on an H100 by `python -m benchmarks.ops.sweep`."""

from collections.abc import Sequence

import jax
import numpy as np

from jaxkern._engines.rows.plan import MAX_ON_CHIP, Plan, on_this_card
from jaxkern._gpu.card import Card


def softmax(card: Card, width: int, dtype: np.dtype, *, backward: bool) -> Plan:
    """A block for each tile if a warpgroup's registers hold a row. Wider rows take a persistent cluster.

    A row that outgrows this card's clusters is split between blocks, as the loss's backward pass splits it.
    """
    if width > on_this_card(card, MAX_ON_CHIP):
        return loss(card, width, dtype, backward=True)
    most = 128 if not backward and dtype.itemsize == 2 and width % 8 == 0 else 64
    for columns in (32, 64, most):
        if (plan := Plan.fit(card, width, [dtype], columns=columns, elements=16)).warpgroups_per_row == 1:
            return plan
    return Plan.fit(card, width, [dtype], columns=64, elements=16).persistent(2)


def loss(card: Card, width: int, dtype: np.dtype, *, backward: bool, capped: bool = False) -> Plan:
    """The forward pass has fewer, larger parts, because they have to be merged.

    A soft cap doubles the arithmetic. Smaller tiles then let more blocks load while others compute.
    """
    columns, elements = (16, 16 if capped else 32) if backward else (64, 32)
    return Plan.fit(card, width, [dtype], columns=columns, elements=elements, split=True)


def pair(card: Card, arrays: Sequence[jax.Array], *, backward: bool) -> Plan:
    """For a kernel that reads two arrays of logits or probabilities."""
    columns = 16 if backward else 32
    return Plan.fit(card, arrays[0].shape[-1], [x.dtype for x in arrays], columns=columns, elements=columns, split=True)
