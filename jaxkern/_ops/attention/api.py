"""The public attention."""

import jax
from jax.typing import ArrayLike

from jaxkern._core.backend import Backend
from jaxkern._ops.attention import ops, reference


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: ArrayLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`jax.nn.dot_product_attention`, without storing the scores. A query that sees no key averages all values.

    Args:
        query: `(batch, queries, heads, width)`. All arrays may leave out the batch axis.
        key, value: `(batch, keys, key heads, width)`. Each key head serves a run of query heads. The values may
            have another width.
        bias: Added to the scores, `(batch, heads, queries, keys)`, to which it broadcasts.
        mask: Booleans that broadcast likewise. True lets a query see a key.
        scale: The scores' factor. By default, one over the root of the width.
        is_causal: Hides the keys after a query's own position, counted from the start of both.
        query_seq_lengths: `(batch,)`. Queries from there on give zeros.
        key_value_seq_lengths: `(batch,)`. Keys from there on are hidden.
        local_window_size: How many keys a query sees before and after its own position.
        softcap: Makes the scores `softcap * tanh(scores / softcap)`, after the scale and before the bias and the mask.
        segment_ids: `(batch, length)` integers. A query sees the keys of its own segment.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> zeros, values = jnp.zeros((4, 1, 1)), jnp.arange(1.0, 5.0).reshape(4, 1, 1)
    >>> jk.dot_product_attention(zeros, zeros, values, is_causal=True, segment_ids=[0, 0, 1, 1]).ravel().tolist()
    [1.0, 1.5, 3.0, 3.5]
    """
    options, operands = reference.checked(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        softcap=softcap,
        segment_ids=segment_ids,
    )
    return reference.ungrouped(ops.best(options, operands, backend).apply(reference.NAME, operands, backend), query)
