"""The plan of a sum of matmuls."""

from jaxkern._engines.products.plan import Plan


def matmuls(width: int, columns: int) -> Plan:
    return Plan(cluster_size=1)


def max_width(columns: int) -> int:
    """Of the widest term. Above it, cuBLAS gains more on the matmul than it costs to add the adapter's afterwards."""
    return min(columns, 2048)
