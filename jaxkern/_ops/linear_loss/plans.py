"""The plan of the loss's fused product."""

from jaxkern._engines.products.plan import Plan

MAX_WIDTH = 3072  # Of x.


def exponentials(width: int, *, capped: bool) -> Plan:
    """A soft cap takes more registers than the largest accumulator leaves."""
    band_bytes = 4 << 20 if width <= 1024 else 8 << 20
    return (
        Plan(128, 128, buffers=2, band_bytes=band_bytes)
        if capped and width <= 1024
        else Plan(128, 192, band_bytes=band_bytes)
    )
