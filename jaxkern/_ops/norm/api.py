"""The public norms."""

import jax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.backend import Backend
from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import checked


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`(x - mean(x)) / sqrt(var(x) + epsilon) * (scale + scale_offset) + bias`, over the last axis.

    Args:
        x: `(..., width)`.
        scale: `(width,)`, or None for no scaling. Or one for each example: x's shape with ones for the axes of
            the tokens, such as `(B, 1, width)` for x of shape `(B, T, width)`.
        bias: Shaped like a scale, or None for no bias.
        epsilon: Added to the variance.
        scale_offset: Added to `scale` in float32; 1 gives Gemma's zero-centred scale.
        dtype: Of the result; x's by default.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.layer_norm(jnp.array([9999.0, 10001.0])).round(3).tolist()
    [-1.0, 1.0]
    """
    options, operands = checked(x, scale, bias, centre=True, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return Norm(options).apply(options.name, operands, backend).y


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`x / sqrt(mean(x**2) + epsilon) * (scale + scale_offset)`, over the last axis. Arguments as `layer_norm`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.rms_norm(jnp.array([300.0, -300.0], jnp.float16)).tolist()
    [1.0, -1.0]
    """
    options, operands = checked(x, scale, centre=False, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return Norm(options).apply(options.name, operands, backend).y


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    gate: ArrayLike | None = None,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(layer_norm(x + residual), x + residual)` in one pass.

    `residual` has x's shape. The sum has the dtype that `x + residual` would, so a float32 residual
    stream stays float32 beside 16-bit activations; the normalised result has `dtype`, x's by default.
    With a `gate`, which is shaped like a scale, the sum is `gate * x + residual`, in that same dtype.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> y, total = jk.add_layer_norm(jnp.array([1.0, 2.0], jnp.bfloat16), jnp.array([1.0, 4.0]))
    >>> y.dtype.name, y.tolist(), total.dtype.name, total.tolist()
    ('bfloat16', [-1.0, 1.0], 'float32', [2.0, 6.0])
    """
    options, operands = checked(
        x, scale, bias, gate, centre=True, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype
    )
    return Norm(options).apply(f"add_{options.name}", operands.with_residual(residual), backend)[:2]


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    gate: ArrayLike | None = None,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass. The gate and the dtypes as `add_layer_norm`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> y, total = jk.add_rms_norm(jnp.array([1.0, 2.0]), jnp.array([2.0, 1.0]))
    >>> y.round(3).tolist(), total.tolist()
    ([1.0, 1.0], [3.0, 3.0])
    """
    options, operands = checked(
        x, scale, gate=gate, centre=False, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype
    )
    return Norm(options).apply(f"add_{options.name}", operands.with_residual(residual), backend)[:2]
