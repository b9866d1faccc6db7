"""The plans of the MLP's two fused matmuls."""

from jaxkern._engines.products.plan import Plan

MAX_WIDTH = 2048  # Of x.
_NARROW = 1024  # Up to this width the results' traffic sets the pace, and a cluster only makes its blocks wait.
_CACHED_BYTES = 16 << 20


def forward(width: int, hidden: int, matrices: int) -> Plan:
    if width <= _NARROW:
        return Plan(cluster_size=1, band_bytes=_band_bytes(width * hidden * matrices))
    return Plan(rows=192, cluster_size=1) if matrices > 1 else Plan()


def backward(width: int, hidden: int) -> Plan:
    if width <= _NARROW:
        return Plan(cluster_size=1, buffers=2, band_bytes=_band_bytes(width * hidden))
    return Plan(band_bytes=4 << 20)


def _band_bytes(weights: int) -> int:
    """If the L2 cache holds the matrices, the grid goes row by row, which reads and writes memory in order."""
    return 0 if 2 * weights <= _CACHED_BYTES else 4 << 20
