"""Each op in plain jnp, with the same arguments less `backend`. The "xla" backend runs this code."""

from jaxkern._ops.attention.reference import dot_product_attention
from jaxkern._ops.awq.reference import dequantize_awq
from jaxkern._ops.linear_loss.reference import linear_cross_entropy
from jaxkern._ops.mlp.reference import gated_mlp, mlp
from jaxkern._ops.norm.reference import add_layer_norm, add_rms_norm, layer_norm, rms_norm
from jaxkern._ops.ragged.reference import ragged_dot
from jaxkern._ops.reduce.reference import argmax, col_sum, row_sum
from jaxkern._ops.rope.reference import apply_rope, rms_norm_rope, rope
from jaxkern._ops.softmax.losses import cross_entropy, kl_divergence
from jaxkern._ops.softmax.reference import log_softmax, softmax

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "apply_rope",
    "argmax",
    "col_sum",
    "cross_entropy",
    "dequantize_awq",
    "dot_product_attention",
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
]
