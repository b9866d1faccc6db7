"""The RoPE ops in plain jnp."""

import jax
from jax.typing import ArrayLike

from jaxkern._ops.rope import arguments
from jaxkern._ops.rope.config import RopeConfig
from jaxkern._ops.rope.rotation import rotate


def rope(
    x: ArrayLike, positions: ArrayLike | None = None, config: RopeConfig = RopeConfig(), *, reuse_input: bool = False
) -> jax.Array:
    """`jaxkern.rope` in plain jnp. Here XLA places the result, so `reuse_input` changes nothing."""
    return rotate(*arguments.with_config(x, positions, config, reuse_input=reuse_input))


def apply_rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    interleaved: bool = False,
    reuse_input: bool = False,
) -> jax.Array:
    """`jaxkern.apply_rope` in plain jnp."""
    return rotate(*arguments.with_tables(x, cos, sin, positions, interleaved=interleaved, reuse_input=reuse_input))


def rms_norm_rope(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    config: RopeConfig = RopeConfig(),
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
) -> jax.Array:
    """`jaxkern.rms_norm_rope` in plain jnp."""
    return rotate(*arguments.with_norm(x, scale, positions, config, epsilon=epsilon, scale_offset=scale_offset))
