"""Adam and AdamW as optax transformations, and the one-pass `step`."""

from jaxkern._ops.adam.api import adam, adamw, chain, cpu_adamw, scale_by_adam, step

__all__ = ["adam", "adamw", "chain", "cpu_adamw", "scale_by_adam", "step"]
