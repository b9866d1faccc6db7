"""The plan of a sum of matmuls."""

from jaxkern._engines.products.plan import Plan

MATMULS = Plan(cluster_size=1)


def max_width(columns: int) -> int:
    """Of the widest term. A wider one's result is small beside its work, so cuBLAS can add the adapter's afterwards."""
    return columns
