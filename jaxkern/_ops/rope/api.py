"""The public RoPE ops."""

import jax
from jax.typing import ArrayLike

from jaxkern._core.backend import Backend
from jaxkern._ops.rope import arguments
from jaxkern._ops.rope.config import RopeConfig
from jaxkern._ops.rope.kernels import Rotate


def rope(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    config: RopeConfig = RopeConfig(),
    *,
    reuse_input: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """Rotary position embedding: turns each pair `(a, b)` of a head to `(a cos - b sin, b cos + a sin)`.

    Args:
        x: `(..., seq, heads, head_dim)`, as `jax.nn.dot_product_attention` takes it.
        positions: `(seq,)` or `(..., seq)`, integers or floats; `arange(seq)` by default. If the config has
            sections, they may have a last axis with one position for each.
        config: The frequencies and the pairing.
        reuse_input: The kernel writes the result where x was, so under partial rotation it moves only
            the elements that turn. Results are the same. If anything else reads x, XLA first copies it.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> [round(each, 4) for each in jk.rope(jnp.array([[[1.0, 0.0]]]), jnp.array([131071])).ravel().tolist()]
    [-0.818, -0.5752]
    """
    options, operands = arguments.with_config(x, positions, config, reuse_input=reuse_input)
    return Rotate(options).apply("rope", operands, backend)


def apply_rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    interleaved: bool = False,
    reuse_input: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """`rope` with the caller's tables, each `(table_len, rotary_dim // 2)`, which integer positions index.

    A token whose position is outside the tables gets NaN in the elements that turn. Tables of rank 3 or more are
    `(..., seq, rotary_dim // 2)`, with a row for each token, and take no positions. Their leading axes may be 1.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> cos, sin = jnp.array([[1.0], [0.0]]), jnp.array([[0.0], [1.0]])
    >>> jk.apply_rope(jnp.ones((3, 1, 2)), cos, sin)[:, 0].tolist()
    [[1.0, 1.0], [-1.0, 1.0], [nan, nan]]
    """
    options, operands = arguments.with_tables(x, cos, sin, positions, interleaved=interleaved, reuse_input=reuse_input)
    return Rotate(options).apply("apply_rope", operands, backend)


def rms_norm_rope(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    config: RopeConfig = RopeConfig(),
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    backend: Backend | None = None,
) -> jax.Array:
    """`rope(rms_norm(x, scale), positions, config)` in one pass, with no rounding in between. `scale` is `(head_dim,)`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.rms_norm_rope(jnp.full((1, 1, 2), 5.0), jnp.array([1.0, 2.0])).round(3).tolist()
    [[[1.0, 2.0]]]
    """
    options, operands = arguments.with_norm(x, scale, positions, config, epsilon=epsilon, scale_offset=scale_offset)
    return Rotate(options).apply("rms_norm_rope", operands, backend)
