"""How a sum of matmuls runs."""

from jaxkern._engines.products.plan import Plan

MAX_WIDTH = 2048  # Of the widest term. Above it, cuBLAS takes them.


def matmuls(width: int, columns: int) -> Plan:
    return Plan()


def pays_to_join(rows: int, width: int, columns: int) -> bool:
    """Whether copying both operands of a matmul moves fewer bytes than storing a term that is added to it."""
    return width * (rows + columns) < rows * columns
