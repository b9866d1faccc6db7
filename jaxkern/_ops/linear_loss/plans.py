"""The plan of the loss's fused matmul."""

from jaxkern._engines.products.plan import Plan
from jaxkern._ops.linear_loss.reference import Options

MAX_WIDTH = 3072  # Of x.


def exponentials(options: Options, width: int, *, biased: bool) -> Plan:
    """The largest accumulator leaves too few registers for a clip, a second result, a cap, or smoothing and a bias.

    A wide matmul hides the spills of a cap alone.
    """
    loss, band_bytes = options.loss, 4 << 20 if width <= 1024 else 8 << 20
    spills = (loss.softcap and width <= 1024) or (biased and (loss.softcap or "gaps" in loss.asked))
    if spills or loss.clip or options.returns_logits:
        return Plan(128, 128, buffers=2, band_bytes=band_bytes)
    return Plan(128, 192, band_bytes=band_bytes)
