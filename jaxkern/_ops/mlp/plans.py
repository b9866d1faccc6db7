"""The plans of the MLP's two fused matmuls."""

from jaxkern._engines.products.plan import Plan

_NARROW = 1024  # Up to this width the results' traffic sets the pace, and a cluster only makes its blocks wait.
_WIDE = 2048
_CACHED_BYTES = 16 << 20


def max_width(matrices: int) -> int:
    """Of x. A gate's pass costs cuBLAS about what it gains on a width of 4096, and adapters tip the balance."""
    return 2 * _WIDE if matrices > 1 else _WIDE


def forward(width: int, hidden: int, matrices: int) -> Plan:
    if width <= _NARROW:
        return Plan(cluster_size=1, band_bytes=_band_bytes(width * hidden * matrices))
    return Plan(rows=192, cluster_size=1) if matrices > 1 else Plan()


def backward(width: int, hidden: int) -> Plan:
    if width <= _NARROW:
        return Plan(cluster_size=1, buffers=2, band_bytes=_band_bytes(width * hidden))
    return Plan(band_bytes=4 << 20) if width <= _WIDE else Plan(cluster_size=1)


def _band_bytes(weights: int) -> int:
    """If the L2 cache holds the matrices, the grid goes row by row, which reads and writes memory in order."""
    return 0 if 2 * weights <= _CACHED_BYTES else 4 << 20
