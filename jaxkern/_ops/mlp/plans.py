"""The plans of the MLP's two fused matmuls."""

from jaxkern._engines.products.plan import Plan

MAX_WIDTH = 2048  # Of x. Experts have no limit, since cuBLAS cannot take their groups.
_NARROW = 1024  # Up to this width the results' traffic sets the pace, and a cluster only makes its blocks wait.
_CACHED_BYTES = 16 << 20
_FEW_ELEMENTS = 1 << 20  # Of a hidden layer whose time goes to launches.


def forward(width: int, hidden: int, matrices: int, *, grouped: bool) -> Plan:
    """Blocks that lie one below the other would double what a group is padded to."""
    if width <= _NARROW:
        return Plan(cluster_size=1, band_bytes=_band_bytes(width * hidden * matrices))
    return Plan(rows=192, cluster_size=1) if matrices > 1 or grouped else Plan()


def backward(width: int, hidden: int, *, grouped: bool) -> Plan:
    if width > MAX_WIDTH:
        return Plan(columns=192, cluster_size=1)
    if width <= _NARROW or grouped:
        return Plan(cluster_size=1, buffers=2, band_bytes=_band_bytes(width * hidden))
    return Plan(band_bytes=4 << 20)


def even_drawback(experts: int, rows: int, hidden: int) -> str | None:
    """For experts that have so many rows each, which cuBLAS takes as a batch."""
    padded = rows + -rows % Plan().rows
    if padded > 1.125 * rows and experts * padded * hidden > _FEW_ELEMENTS:
        return f"with {rows} rows for each expert, much of the kernel's tiles would be padding; cuBLAS has smaller ones"
    return None


def _band_bytes(weights: int) -> int:
    """If the L2 cache holds the matrices, the grid goes row by row, which reads and writes memory in order."""
    return 0 if 2 * weights <= _CACHED_BYTES else 4 << 20
