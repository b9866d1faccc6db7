"""Where a sum of matmuls runs on the products engine."""

from jaxkern._engines.products import plan

_WIDE = 2048


def drawback(rows: int, width: int, columns: int) -> str | None:
    """For one term. With few columns, cuBLAS gains more on the matmul than it costs to add the adapter's afterwards."""
    return plan.drawback(rows, width, columns, max_width=width if columns >= _WIDE else columns)
