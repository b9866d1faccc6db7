"""The launch shape of an attention kernel.

On an H100, halving the columns of a step costs about 16%. Making the two warpgroups take turns gains nothing.
"""

import dataclasses

from jaxkern._gpu.boxes import BOX
from jaxkern._gpu.warpgroups import CONSUMERS

TILE = CONSUMERS * BOX  # A mask is summarised in square tiles of this side. Each warpgroup takes 64 of a tile's rows.
WORD = 32  # Queries whose bits share an int32.
# What a tile's entry in a list says about it. The entry is `KINDS * index + kind`.
FULL, MIXED, FILLED, KINDS = 0, 1, 2, 4  # In a filled tile, hidden scores have weight in some row's softmax.


@dataclasses.dataclass(frozen=True)
class Plan:
    """A persistent grid, in which each block takes one tile of rows after another.

    Attributes:
        step: The columns that one pass of the inner loop takes: 32, 64 or 128.
        stages: How many steps' operands shared memory holds.
        row_buffers: How many tiles of rows it holds.
        result_boxes: The boxes through which each warpgroup stores its results.
    """

    step: int = TILE
    stages: int = 2
    row_buffers: int = 1
    result_boxes: int = 1
