"""The launch shapes of the quantising kernels, and where fp8 pays."""

from typing import NamedTuple

from jaxkern._gpu import card
from jaxkern._gpu.card import WARP, WARPGROUP
from jaxkern._ops.float8.reference import ALIGNMENT

_MIN_SIDE = 2048  # Of a square matrix. The matmul gains by its area, and quantising costs by its two sides.
_MIN_ROWS, _MIN_WORK = 2048, 1 << 34  # With fewer rows, quantising the matrix costs too much; with less work, launches.


class Plan(NamedTuple):
    """A block for each tile. A thread holds `rows` by `columns` neighbours, so it can transpose them in registers.

    The defaults are within a point of the best for each kernel, on an H100.
    """

    rows: int = 8
    columns: int = 8
    lanes_across: int = 8
    warps_across: int = 2

    @property
    def lanes(self) -> tuple[int, int]:
        return WARP // self.lanes_across, self.lanes_across

    @property
    def warps(self) -> tuple[int, int]:
        return WARPGROUP // WARP // self.warps_across, self.warps_across

    @property
    def tile(self) -> tuple[int, int]:
        return self.warps[0] * self.lanes[0] * self.rows, self.warps[1] * self.lanes[1] * self.columns


def obstacle() -> str | None:
    for gpu in card.target_cards():
        if float(gpu.compute_capability) < 8.9:
            return f"fp8 needs compute capability 8.9, and {gpu.name} has {gpu.compute_capability}"
    return None


def drawback(rows: int, width: int, columns: int, all_columns: int) -> str | None:
    """`all_columns` are those of all matmuls that read the same rows, which are quantised once."""
    if width % ALIGNMENT or columns % ALIGNMENT:
        return f"{ALIGNMENT} does not divide the widths {width} and {columns}, so the arrays would be copied"
    if 2 * width * all_columns < _MIN_SIDE * (width + all_columns):
        return f"{width} by {all_columns} is too small to gain from fp8, which pays from {_MIN_SIDE} by {_MIN_SIDE} on"
    if rows < _MIN_ROWS or rows * width * all_columns < _MIN_WORK:
        return f"{rows} rows are too few to gain from fp8"
    return None
