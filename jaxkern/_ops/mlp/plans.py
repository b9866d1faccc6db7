"""The plans of the MLP's two fused products."""

from jaxkern._engines.products.plan import Plan

MAX_WIDTH = 2048  # Of x.


def forward(width: int) -> Plan:
    return Plan()


def backward(width: int) -> Plan:
    return Plan(buffers=2, band_bytes=1 << 20) if width <= 1024 else Plan()
