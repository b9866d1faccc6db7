"""Checks the arguments of the RoPE ops, the same for every backend, and works out their angles."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._core import checks, precision
from jaxkern._ops.norm import reference as norm_reference
from jaxkern._ops.rope import angles as angle_parts
from jaxkern._ops.rope.angles import Angles
from jaxkern._ops.rope.config import RopeConfig, frequencies
from jaxkern._ops.rope.rotation import Operands, Options

_MAX_CONSTANT = 1 << 16


def with_config(x: Any, positions: Any, config: Any, *, reuse_input: Any) -> tuple[Options, Operands]:
    x = _heads(x)
    if not isinstance(config, RopeConfig):
        raise TypeError(f"config must be a RopeConfig; got {type(config).__name__}")
    rotary_dim = config.rotary_dim or x.shape[-1]
    if not isinstance(rotary_dim, int):
        raise ValueError(f"the frequencies depend on x's head width, so it cannot be symbolic; got shape {x.shape}")
    if rotary_dim > x.shape[-1]:
        raise ValueError(f"rotary_dim must be at most x's head width, {x.shape[-1]}; got {rotary_dim}")

    position, remainder = angle_parts.split_positions(_positions(positions, x, saturate=False))
    dtype = precision.working(x.dtype)
    length = x.shape[-3] if positions is None and isinstance(x.shape[-3], int) else None
    if length is None and config.scaling is not None and config.scaling.uses_length:
        units, radians = _frequencies_at(config, rotary_dim, dtype, jnp.max(position, initial=0))
    else:
        units, radians = angle_parts.split_frequencies(frequencies(config, rotary_dim, float(length or 0)), dtype)
    gain = 1.0 if config.scaling is None else config.scaling.gain
    options = Options(interleaved=config.interleaved, gain=gain, reuse_input=checks.flag("reuse_input", reuse_input))
    angles = Angles(position, remainder=remainder, units=jnp.asarray(units), radians=jnp.asarray(radians))
    return options, Operands(x, scale=None, angles=angles)


def with_norm(x: Any, scale: Any, positions: Any, config: Any, **norm: Any) -> tuple[Options, Operands]:
    """As `with_config`, after an RMSNorm with the `epsilon` and `scale_offset` in `norm`."""
    options, operands = with_config(x, positions, config, reuse_input=False)
    norm_options, norm_operands = norm_reference.checked(operands.x, scale, centre=False, dtype=None, **norm)
    return dataclasses.replace(options, norm=norm_options), operands._replace(scale=norm_operands.scale)


def with_tables(
    x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: Any, reuse_input: Any
) -> tuple[Options, Operands]:
    x = _heads(x)
    cos = checks.floats("cos", cos)
    if cos.ndim != 2 or not cos.size or 2 * cos.shape[1] > x.shape[-1]:
        raise ValueError(
            f"cos must have shape (table_len, rotary_dim // 2), with at least one row and "
            f"at most {x.shape[-1] // 2} columns for heads {x.shape[-1]} wide; got shape {cos.shape}"
        )
    sin = checks.floats("sin", sin, shape=cos.shape)
    positions = _positions(positions, x, saturate=True)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, to index the tables; got {positions.dtype}")
    position, _ = angle_parts.split_positions(positions)
    interleaved, reuse_input = checks.flag("interleaved", interleaved), checks.flag("reuse_input", reuse_input)
    options = Options(interleaved=interleaved, reuse_input=reuse_input)
    return options, Operands(x, scale=None, angles=Angles(position, cos=cos, sin=sin))


def _heads(x: Any) -> jax.Array:
    x = checks.floats("x", x)
    if x.ndim < 3:
        raise ValueError(f"x must have shape (..., seq, heads, head_dim); got shape {x.shape}")
    if x.shape[-1] % 2:
        raise ValueError(f"x's head width must be even, to form pairs; got {x.shape[-1]}")
    return x


def _positions(positions: Any, x: jax.Array, *, saturate: bool) -> jax.Array:
    """Positions of shape `(seq,)`, or of `x.shape[:-2]`."""
    tokens = x.shape[:-2]
    if positions is None:  # Layers share a constant, but a long one would bloat the program.
        short = isinstance(tokens[-1], int) and tokens[-1] <= _MAX_CONSTANT
        return jnp.asarray((np if short else jnp).arange(tokens[-1], dtype=np.int32))
    positions = checks.indices("positions", positions, saturate=saturate)
    if not jnp.issubdtype(positions.dtype, jnp.integer) and not jnp.issubdtype(positions.dtype, jnp.floating):
        raise TypeError(f"positions must be integers or floats; got {positions.dtype}")
    shape = positions.shape
    shared = shape[-1:] == tokens[-1:] and len(shape) <= len(tokens) and all(size == 1 for size in shape[:-1])
    if shared:
        return positions.reshape(tokens[-1])
    if (
        len(shape) != len(tokens)
        or shape[-1] != tokens[-1]
        or any(a not in (1, b) for a, b in zip(shape, tokens, strict=True))
    ):
        allowed = " or ".join(map(str, dict.fromkeys((tokens[-1:], tokens))))
        raise ValueError(f"positions must have shape {allowed} for x of shape {x.shape}; got shape {shape}")
    return jnp.broadcast_to(positions, tokens)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _frequencies_at(config: RopeConfig, rotary_dim: int, dtype: np.dtype, last: jax.Array) -> tuple[Any, Any]:
    with jax.enable_x64():  # For these few numbers only: float32 frequencies would drift at long positions.
        return angle_parts.split_frequencies(frequencies(config, rotary_dim, last.astype(jnp.float64) + 1), dtype)
