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
from jaxkern._ops.rope.sections import Sections, check_total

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
    if config.sections:
        check_total(config.sections, rotary_dim)

    given = _positions(positions, x, saturate=False)
    sections = None
    if config.sections and _has_sections(given.shape, x, len(config.sections)):
        sections = Sections(config.sections, config.interleaved_sections)
    position, remainder = angle_parts.split_positions(_for_tokens("positions", given, x, has_last_axis=bool(sections)))
    dtype = precision.working(x.dtype)
    length = x.shape[-3] if positions is None and isinstance(x.shape[-3], int) else None
    if length is None and config.scaling is not None and config.scaling.uses_length:
        units, radians = _frequencies_at(config, rotary_dim, dtype, jnp.max(position, initial=0))
    else:
        units, radians = angle_parts.split_frequencies(frequencies(config, rotary_dim, float(length or 0)), dtype)
    gain = 1.0 if config.scaling is None else config.scaling.gain
    reuse_input = checks.flag("reuse_input", reuse_input)
    options = Options(interleaved=config.interleaved, gain=gain, reuse_input=reuse_input, sections=sections)
    angles = Angles(position, remainder=remainder, units=jnp.asarray(units), radians=jnp.asarray(radians))
    return options, Operands(x, scale=None, angles=angles)


def with_norm(x: Any, scale: Any, positions: Any, config: Any, **norm: Any) -> tuple[Options, Operands]:
    """As `with_config`, after an RMSNorm with the `epsilon` and `scale_offset` in `norm`."""
    options, operands = with_config(x, positions, config, reuse_input=False)
    scale = None if scale is None else checks.floats("scale", scale, shape=operands.x.shape[-1:])
    norm_options, norm_operands = norm_reference.checked(operands.x, scale, centre=False, dtype=None, **norm)
    return dataclasses.replace(options, norm=norm_options), operands._replace(scale=norm_operands.scale)


def with_tables(
    x: Any, cos: Any, sin: Any, positions: Any, *, interleaved: Any, reuse_input: Any
) -> tuple[Options, Operands]:
    x = _heads(x)
    interleaved, reuse_input = checks.flag("interleaved", interleaved), checks.flag("reuse_input", reuse_input)
    options, cos = Options(interleaved=interleaved, reuse_input=reuse_input), checks.floats("cos", cos)
    pairs = x.shape[-1] // 2
    if cos.ndim < 2 or not cos.shape[-1] or not (cos.size or cos.ndim > 2) or cos.shape[-1] > pairs:
        cut = "::2" if interleaved else f":{pairs}"
        advice = f". These hold each angle twice, so pass cos[..., {cut}] and sin[..., {cut}]"
        raise ValueError(
            f"cos must have shape (table_len, rotary_dim // 2) or (..., seq, rotary_dim // 2), with at least one row "
            f"and at most {pairs} columns for heads {x.shape[-1]} wide; got shape {cos.shape}"
            + advice
            * (cos.shape[-1:] == x.shape[-1:])
        )
    sin = checks.floats("sin", sin, shape=cos.shape)
    if cos.ndim > 2:
        if positions is not None:
            raise ValueError(f"positions must be None, because tables of shape {cos.shape} have a row for each token")
        cos, sin = (_for_tokens("cos", table, x, has_last_axis=True) for table in (cos, sin))
        return options, Operands(x, scale=None, angles=Angles(position=None, cos=cos, sin=sin))
    positions = _for_tokens("positions", _positions(positions, x, saturate=True), x, has_last_axis=False)
    if not jnp.issubdtype(positions.dtype, jnp.integer):
        raise TypeError(f"positions must be integers, to index the tables; got {positions.dtype}")
    position, _ = angle_parts.split_positions(positions)
    return options, Operands(x, scale=None, angles=Angles(position, cos=cos, sin=sin))


def _heads(x: Any) -> jax.Array:
    x = checks.floats("x", x)
    if x.ndim < 3:
        raise ValueError(f"x must have shape (..., seq, heads, head_dim); got shape {x.shape}")
    if x.shape[-1] % 2:
        raise ValueError(f"x's head width must be even, to form pairs; got {x.shape[-1]}")
    return x


def _positions(positions: Any, x: jax.Array, *, saturate: bool) -> jax.Array:
    tokens = x.shape[:-2]
    if positions is None:  # Layers share a constant, but a long one would bloat the program.
        short = isinstance(tokens[-1], int) and tokens[-1] <= _MAX_CONSTANT
        return jnp.asarray((np if short else jnp).arange(tokens[-1], dtype=np.int32))
    positions = checks.indices("positions", positions, saturate=saturate)
    if not jnp.issubdtype(positions.dtype, jnp.integer) and not jnp.issubdtype(positions.dtype, jnp.floating):
        raise TypeError(f"positions must be integers or floats; got {positions.dtype}")
    return positions


def _is_shared(shape: tuple[int, ...], tokens: tuple[int, ...]) -> bool:
    """Whether an array of this shape has an entry for each place in the sequence, and the same for every example."""
    return shape[-1:] == tokens[-1:] and all(size == 1 for size in shape[:-1])


def _fits(shape: tuple[int, ...], tokens: tuple[int, ...]) -> bool:
    if len(shape) != len(tokens):
        return len(shape) < len(tokens) and _is_shared(shape, tokens)
    return shape[-1] == tokens[-1] and all(a in (1, b) for a, b in zip(shape, tokens, strict=True))


def _for_tokens(name: str, array: jax.Array, x: jax.Array, *, has_last_axis: bool) -> jax.Array:
    """With the shape `(seq,)` or `x.shape[:-2]`, before a last axis of its own if it has one."""
    tokens, rank = x.shape[:-2], array.ndim - has_last_axis
    shape, last = array.shape[:rank], array.shape[rank:]
    if has_last_axis and _is_shared(shape, tokens):
        return array.reshape(tokens[-1], *last)
    if not _fits(shape, tokens):
        allowed = " or ".join(str(each + last) for each in dict.fromkeys((tokens[-1:], tokens)))
        advice = "" if has_last_axis or array.ndim <= len(tokens) else ". M-RoPE needs a RopeConfig with sections"
        raise ValueError(f"{name} must have shape {allowed} for x of shape {x.shape}; got shape {array.shape}{advice}")
    if _is_shared(shape, tokens):
        return array.reshape(tokens[-1])
    if shape != tokens and jnp.issubdtype(array.dtype, jnp.floating):  # The copies' gradients add up in float32.
        array = array.astype(precision.working(array.dtype))
    return jnp.broadcast_to(array, tokens + last)


def _has_sections(shape: tuple[int, ...], x: jax.Array, count: int) -> bool:
    """Whether positions of this shape have a last axis for M-RoPE's sections. Text needs none."""
    tokens = x.shape[:-2]
    with_axis, without = shape[-1:] == (count,) and _fits(shape[:-1], tokens), _fits(shape, tokens)
    if with_axis and without:
        raise ValueError(
            f"positions of shape {shape} could be (..., seq) or (..., seq, {count}) for x of shape {x.shape}; "
            f"give them the shape {(*tokens, count)}, and repeat a text token's position along the last axis"
        )
    if not with_axis and not without:
        advice = ". jnp.moveaxis(positions, 0, -1) converts the layout of transformers" * (shape[:1] == (count,))
        raise ValueError(
            f"positions must have shape {(*tokens, count)} or {(tokens[-1], count)} for x of shape {x.shape} and "
            f"{count} sections, or for text the same without the last axis; got shape {shape}{advice}"
        )
    return with_axis


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _frequencies_at(config: RopeConfig, rotary_dim: int, dtype: np.dtype, last: jax.Array) -> tuple[Any, Any]:
    with jax.enable_x64():  # For these few numbers only: float32 frequencies would drift at long positions.
        return angle_parts.split_frequencies(frequencies(config, rotary_dim, last.astype(jnp.float64) + 1), dtype)
