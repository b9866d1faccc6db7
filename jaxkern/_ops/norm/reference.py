"""The norms in plain jnp, and the argument checks that every backend shares."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._runtime import checks, precision
from jaxkern._runtime.axes import Maybe, present

type Operands = tuple[jax.Array, Maybe, Maybe, Maybe]  # x, residual, scale, bias

NO_RESIDUAL: Any = object()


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
    centre: bool, x: Any, residual: Any, scale: Any, bias: Any, epsilon: Any, scale_offset: Any, dtype: Any
) -> tuple[Options, Operands]:
    x = checks.floats("x", x, min_rank=1)
    residual = None if residual is NO_RESIDUAL else checks.floats("residual", residual, shape=x.shape)
    scale = None if scale is None else checks.floats("scale", scale, shape=x.shape[-1:])
    bias = None if bias is None else checks.floats("bias", bias, shape=x.shape[-1:])
    options = Options(
        centre,
        checks.number("epsilon", epsilon, at_least=0),
        checks.number("scale_offset", scale_offset),
        x.dtype if dtype is None else checks.float_dtype("dtype", dtype),
    )
    if options.scale_offset and scale is None:
        raise ValueError(f"scale_offset is added to scale, so it needs one; got {scale_offset} and scale=None")
    return options, (x, residual, scale, bias)


def norm(options: Options, x: jax.Array, residual: Maybe, scale: Maybe, bias: Maybe) -> list[jax.Array]:
    """Returns `[y]`, or `[y, x + residual]`."""
    work = precision.working(options.dtype, *(a.dtype for a in present((x, residual, scale, bias))))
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
    return [y.astype(options.dtype)] + ([] if residual is None else [x])


def backward(options: Options, x: jax.Array, dy: jax.Array, scale: Maybe) -> list[jax.Array]:
    """The cotangents of x and, if there is one, the scale, in `dy`'s dtype."""
    options = dataclasses.replace(options, dtype=dy.dtype)
    primals = jax.tree.map(lambda a: a.astype(dy.dtype), (x, scale))
    return jax.tree.leaves(jax.vjp(lambda x, scale: norm(options, x, None, scale, None)[0], *primals)[1](dy))


def _apply(*arguments: Any) -> list[jax.Array]:
    options, operands = checked(*arguments)
    return norm(options, *operands)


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
    return _apply(True, x, NO_RESIDUAL, scale, bias, epsilon, scale_offset, dtype)[0]


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`jaxkern.rms_norm` in plain jnp."""
    return _apply(False, x, NO_RESIDUAL, scale, None, epsilon, scale_offset, dtype)[0]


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
    y, total = _apply(True, x, residual, scale, bias, epsilon, scale_offset, dtype)
    return y, total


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
    y, total = _apply(False, x, residual, scale, None, epsilon, scale_offset, dtype)
    return y, total
