"""The public norms: checks, the choice of backend, and the `custom_vjp` that joins the two kernels."""

import functools
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import ArrayLike, DTypeLike

from jaxkern._ops.norm import reference
from jaxkern._ops.norm.kernels import Backward, Forward
from jaxkern._ops.norm.reference import NO_RESIDUAL, Options
from jaxkern._runtime import mosaic, plan
from jaxkern._runtime.axes import present
from jaxkern._runtime.backend import Backend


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
        scale: `(width,)`, or None for no scaling.
        bias: `(width,)`, or None for no bias.
        epsilon: Added to the variance.
        scale_offset: Added to `scale` in float32; 1 gives Gemma's zero-centred scale.
        dtype: Of the result; x's by default.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.layer_norm(jnp.array([9999.0, 10001.0])).round(3).tolist()
    [-1.0, 1.0]
    """
    return apply(backend, True, x, NO_RESIDUAL, scale, bias, epsilon, scale_offset, dtype)[0]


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
    return apply(backend, False, x, NO_RESIDUAL, scale, None, epsilon, scale_offset, dtype)[0]


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(layer_norm(x + residual), x + residual)` in one pass.

    `residual` has x's shape. The sum has the dtype that `x + residual` would, so a float32 residual
    stream stays float32 beside 16-bit activations; the normalised result has `dtype`, x's by default.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> y, total = jk.add_layer_norm(jnp.array([1.0, 2.0], jnp.bfloat16), jnp.array([1.0, 4.0]))
    >>> y.dtype.name, y.tolist(), total.dtype.name, total.tolist()
    ('bfloat16', [-1.0, 1.0], 'float32', [2.0, 6.0])
    """
    y, total = apply(backend, True, x, residual, scale, bias, epsilon, scale_offset, dtype)
    return y, total


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
    backend: Backend | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`(rms_norm(x + residual), x + residual)` in one pass. Dtypes as `add_layer_norm`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> y, total = jk.add_rms_norm(jnp.array([1.0, 2.0]), jnp.array([2.0, 1.0]))
    >>> y.round(3).tolist(), total.tolist()
    ([1.0, 1.0], [3.0, 3.0])
    """
    y, total = apply(backend, False, x, residual, scale, None, epsilon, scale_offset, dtype)
    return y, total


def apply(backend: Backend | None, *arguments: Any) -> list[jax.Array]:
    options, operands = reference.checked(*arguments)
    x, residual, *_ = operands
    dtypes = [options.dtype, *(a.dtype for a in present(operands))]
    obstacle = mosaic.dtype_obstacle(*dtypes) or plan.obstacle(x.shape, plan.MAX_ON_CHIP)
    mode, aligned = Forward(options).prepare(
        "add_" * (residual is not None) + options.name, backend, operands, obstacle
    )
    if mode == "xla":
        return reference.norm(options, *aligned)
    return _norm(options, mode, tuple(None if a is None else a.dtype for a in operands), *aligned)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1, 2))
def _norm(options: Options, mode: Backend, dtypes: Any, *operands: Any) -> list[jax.Array]:
    return Forward(options)(mode, *operands)


def _norm_forward(options: Options, mode: Backend, dtypes: Any, *primals: Any) -> Any:
    x, residual, scale, bias = custom_vjp_primal_tree_values(primals)
    results = Forward(options)(mode, x, residual, scale, bias)
    return results, (x if residual is None else results[1], scale)


def _norm_backward(options: Options, mode: Backend, dtypes: Any, saved: Any, cotangents: Any) -> Any:
    x, scale = saved
    dy, dsum = (None if isinstance(c, SymbolicZero) else c for c in [*cotangents, None][:2])
    if dy is None:
        # Only the sum is used. A cotangent of zeros for y could meet a NaN in y, and spread it.
        assert dsum is not None
        return *(dsum.astype(dtype) for dtype in dtypes[:2]), None, None
    # x and the residual get the same cotangent, written once for each dtype.
    distinct = tuple(dict.fromkeys(present(dtypes[:2])))
    results = iter(Backward(options, distinct, has_bias=dtypes[3] is not None)(mode, x, dy, dsum, scale))
    dx = {dtype: next(results) for dtype in distinct}
    return *map(dx.get, dtypes[:2]), *(None if dtype is None else next(results).astype(dtype) for dtype in dtypes[2:])


_norm.defvjp(_norm_forward, _norm_backward, symbolic_zeros=True)
