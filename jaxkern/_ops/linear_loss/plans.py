"""The plan of the loss's fused product."""

from jaxkern._engines.products.plan import Plan
from jaxkern._ops.linear_loss.reference import Options

MAX_WIDTH = 3072  # Of x.


def exponentials(options: Options, width: int, *, biased: bool) -> Plan:
    """A soft cap or a clip takes more registers than the largest accumulator leaves, and so does a second result.

    Smoothing does beside a bias. A wide matmul hides the spills of a cap alone.
    """
    capped, smoothed = options.loss.softcap or options.loss.clip, options.loss.label_smoothing
    band_bytes = 4 << 20 if width <= 1024 else 8 << 20
    if options.returns_logits or (capped and width <= 1024) or (biased and (capped or smoothed)):
        return Plan(128, 128, buffers=2, band_bytes=band_bytes)
    return Plan(128, 192, band_bytes=band_bytes)
