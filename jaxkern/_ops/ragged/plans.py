"""The plans of the ragged matmuls."""

from jaxkern._engines.products.plan import Plan


def matmul(width: int, columns: int) -> Plan:
    return Plan(cluster_size=1)


def matrix_cotangent(width: int, columns: int) -> Plan:
    return Plan(cluster_size=1)


LAYOUTS = [(1.25, 0), (1.25, 0.3)]


def layouts(rows: int, groups: int) -> list[tuple[int, int]]:
    """For cuBLAS, from cheap to safe: the rows of a block, and how many blocks there are besides each group's first."""

    def length(factor: float) -> int:
        return -(-int(factor * rows) // (16 * groups)) * 16

    cheap = [(length(factor), int(share * groups)) for factor, share in LAYOUTS]
    return list(dict.fromkeys([*cheap, (length(1), (rows - 1) // length(1))]))
