"""Pallas GPU kernels for a transformer."""

from jaxkern._core.backend import use_backend
from jaxkern._ops.attention.api import dot_product_attention
from jaxkern._ops.awq.api import dequantize_awq
from jaxkern._ops.linear_loss.api import linear_cross_entropy
from jaxkern._ops.mlp.api import gated_mlp, mlp
from jaxkern._ops.norm.api import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxkern._ops.ragged.api import ragged_dot
from jaxkern._ops.reduce.api import argmax, col_sum, row_sum
from jaxkern._ops.rope.api import apply_rope, rms_norm_rope, rope
from jaxkern._ops.rope.config import RopeConfig
from jaxkern._ops.softmax.api import cross_entropy, kl_divergence, log_softmax, softmax
from jaxkern._rewrite.accelerate import accelerate
from jaxkern._rewrite.explain import explain

__all__ = [
    "RopeConfig",
    "accelerate",
    "add_layer_norm",
    "add_rms_norm",
    "apply_rope",
    "argmax",
    "col_sum",
    "cross_entropy",
    "dequantize_awq",
    "dot_product_attention",
    "explain",
    "gated_mlp",
    "kl_divergence",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "mlp",
    "ragged_dot",
    "rms_norm",
    "rms_norm_rope",
    "rope",
    "row_sum",
    "softmax",
    "use_backend",
]
