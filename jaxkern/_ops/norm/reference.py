"""The norms in plain jnp, and the argument checks that every backend shares."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core import checks, precision


class Operands(NamedTuple):
    x: Any
    residual: Any = None
    scale: Any = None
    bias: Any = None

    def with_residual(self, residual: Any) -> "Operands":
        return self._replace(residual=checks.floats("residual", residual, shape=self.x.shape))


class Results(NamedTuple):
    y: Any
    total: Any = None  # x + residual, if there is a residual.


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's static settings. `centre` subtracts each row's mean, which makes an RMSNorm a LayerNorm."""

    centre: bool
    epsilon: float
    scale_offset: float
    dtype: np.dtype

    @property
    def name(self) -> str:
        return "layer_norm" if self.centre else "rms_norm"


def checked(
    x: Any, scale: Any, bias: Any = None, *, centre: bool, epsilon: Any, scale_offset: Any, dtype: Any
) -> tuple[Options, Operands]:
    x = checks.floats("x", x, min_rank=1)
    scale = None if scale is None else checks.floats("scale", scale, shape=x.shape[-1:])
    bias = None if bias is None else checks.floats("bias", bias, shape=x.shape[-1:])
    options = Options(
        centre=centre,
        epsilon=checks.number("epsilon", epsilon, at_least=0),
        scale_offset=checks.number("scale_offset", scale_offset),
        dtype=x.dtype if dtype is None else checks.float_dtype("dtype", dtype),
    )
    if options.scale_offset and scale is None:
        raise ValueError(f"scale_offset is added to scale, so it needs one; got {scale_offset} and scale=None")
    return options, Operands(x, scale=scale, bias=bias)


def norm(options: Options, operands: Operands) -> Results:
    x, residual, scale, bias = operands.x, operands.residual, operands.scale, operands.bias
    work = precision.working(options.dtype, *(a.dtype for a in jax.tree.leaves(operands)))
    if residual is not None:
        x = (x.astype(work) + residual.astype(work)).astype(precision.promote(x.dtype, residual.dtype))
    y = x.astype(work)
    if options.centre:
        # The first mean is rounded, which matters if it dwarfs the spread; the second removes what it missed.
        y -= lax.stop_gradient(jnp.mean(y, axis=-1, keepdims=True))
        drift = jnp.mean(y, axis=-1, keepdims=True)
        variance = jnp.mean(y * y, axis=-1, keepdims=True) - drift * drift
        y = (y - drift) * lax.rsqrt(jnp.where(variance < 0, 0, variance) + options.epsilon)
    else:
        y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + options.epsilon)
    if scale is not None:
        y *= lax.broadcast_to_rank(scale.astype(work) + options.scale_offset, y.ndim)
    if bias is not None:
        y += lax.broadcast_to_rank(bias.astype(work), y.ndim)
    return Results(y.astype(options.dtype), total=None if residual is None else x)


def backward(options: Options, x: jax.Array, dy: jax.Array, scale: jax.Array | None) -> Operands:
    """The cotangents of x and, if there is one, the scale, in `dy`'s dtype."""
    options = dataclasses.replace(options, dtype=dy.dtype)
    operands = jax.tree.map(lambda a: a.astype(dy.dtype), Operands(x, scale=scale))
    return jax.vjp(lambda operands: norm(options, operands).y, operands)[1](dy)[0]


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`jaxkern.layer_norm` in plain jnp."""
    options, operands = checked(x, scale, bias, centre=True, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return norm(options, operands).y


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`jaxkern.rms_norm` in plain jnp."""
    options, operands = checked(x, scale, centre=False, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return norm(options, operands).y


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`jaxkern.add_layer_norm` in plain jnp."""
    options, operands = checked(x, scale, bias, centre=True, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return tuple(norm(options, operands.with_residual(residual)))


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`jaxkern.add_rms_norm` in plain jnp."""
    options, operands = checked(x, scale, centre=False, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return tuple(norm(options, operands.with_residual(residual)))
