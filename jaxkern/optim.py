"""Adam and AdamW as optax transformations, the one-pass `step`, and optax's wrappers that keep that pass."""

from jaxkern._ops.adam.accumulation import MultiSteps
from jaxkern._ops.adam.api import adam, adamw, cpu_adamw, scale_by_adam, step
from jaxkern._ops.adam.wrappers import apply_if_finite, chain, inject_hyperparams, masked, partition

__all__ = [
    "MultiSteps",
    "adam",
    "adamw",
    "apply_if_finite",
    "chain",
    "cpu_adamw",
    "inject_hyperparams",
    "masked",
    "partition",
    "scale_by_adam",
    "step",
]
