"""Every rule, in the order in which they run. Within a phase, a comment says what a rule needs of those before it."""

from typing import Any

from jaxkern._rewrite.rules import (
    attention,
    bfloat16,
    cudnn_attention,
    experts,
    float8,
    gate,
    kept_rows,
    linear_loss,
    logits,
    lora,
    loss,
    misses,
    mlp,
    modulation,
    norm,
    norm_rope,
    paired_logits,
    quantize_once,
    ragged,
    recompute_activation,
    residual,
    rope,
    rounded_branch,
    separate_matmuls,
    shared_entropy,
    shared_matrix,
    skip_connection,
    sorted_rows,
    split_matmul,
    stacked_gradients,
    unpadded_rows,
    wide_softmax,
)
from jaxkern._rewrite.rules.rule import Rule

RULES: tuple[Rule[Any], ...] = (
    attention.RULE,
    cudnn_attention.RULE,
    norm.RULE,
    loss.RULE,
    split_matmul.RULE,  # It pays where a part feeds a kernel, such as a head norm.
    float8.MLP,
    float8.DENSE,  # It takes the chosen matmuls that are in no MLP, before an op in 16 bits can.
    mlp.RULE,
    lora.RULE,  # It takes the adapters that are in no fused MLP.
    unpadded_rows.RULE,
    experts.RULE,  # It takes a ragged_dot whose rows are not padded.
    ragged.RULE,  # It takes the calls that are in no fused MLP.
    rope.RULE,  # It pays after a head norm, or on a matmul's own result.
    modulation.RULE,
    residual.RULE,
    gate.RULE,  # It is on the branch that a residual add takes.
    norm_rope.RULE,  # It takes a norm that has no residual add.
    quantize_once.REPEAT,
    quantize_once.NORM,  # The rules above would drop a norm's maximum.
    skip_connection.RULE,  # It is for the norms that are still plain.
    shared_entropy.RULE,
    linear_loss.RULE,  # It takes logits that one loss reads.
    paired_logits.RULE,
    logits.RULE,  # It is for the losses whose matmul stays.
    kept_rows.RULE,  # It takes the slices that those two leave directly on a matmul.
    misses.VOCABULARY,  # It passes over a softmax that is attention's.
    misses.ADAM,
    bfloat16.RULE,  # The rules below would hide its matmuls.
    recompute_activation.RULE,
    rounded_branch.RULE,  # It is for the residual adds that no norm has taken.
    shared_matrix.RULE,
    separate_matmuls.RULE,  # It pays where a matmul feeds a checkpoint, such as that of an activation.
    stacked_gradients.RULE,
    sorted_rows.RULE,
    wide_softmax.RULE,  # It acts only if something else has changed.
)
