"""The plan of the loss's fused product."""

from jaxkern._engines.products.plan import Plan

MAX_WIDTH = 3072  # Of x.


def exponentials(width: int, *, capped: bool, smoothed: bool, biased: bool) -> Plan:
    """A soft cap takes more registers than the largest accumulator leaves, and so does smoothing beside a bias.

    A wide matmul hides the spills of a cap alone.
    """
    band_bytes = 4 << 20 if width <= 1024 else 8 << 20
    if (capped and width <= 1024) or (biased and (capped or smoothed)):
        return Plan(128, 128, buffers=2, band_bytes=band_bytes)
    return Plan(128, 192, band_bytes=band_bytes)
