"""The plans of the ragged matmuls."""

from typing import NamedTuple

from jaxkern._engines.products.plan import Plan, plain
from jaxkern._gpu.boxes import BOX

_CHEAP = [(1.125, 0.0), (1.3, 0.3)]  # A block's rows as a share of the mean group's, and further blocks for each group.


class Layout(NamedTuple):
    """For cuBLAS. Each group has one block of `length` rows, and all share `spare` further ones."""

    length: int
    spare: int
    has_sums: bool  # Whether a group may take more than one of those.


def matmul(mean_rows: int, width: int, columns: int) -> Plan:
    if mean_rows <= BOX // 2:  # The time goes to reading the matrices.
        return Plan(rows=BOX, cluster_size=1)
    return plain(columns, width)


def layouts(rows: int, groups: int) -> list[Layout]:
    """From cheap to safe. Any groups fit in the last."""

    def length(share: float) -> int:
        return -(-int(share * rows) // (16 * groups)) * 16

    cheap = [Layout(length(share), int(spare * groups), has_sums=False) for share, spare in _CHEAP]
    return list(dict.fromkeys([*cheap, Layout(length(1), (rows - 1) // length(1), has_sums=True)]))
