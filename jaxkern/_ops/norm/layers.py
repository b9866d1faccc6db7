"""What the linen and nnx norms share: when the kernel can stand in for flax's code, and how."""

import math
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core import backend as backends
from jaxkern._core import checks, notes, precision
from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import checked


def obstacle(layer: Any, x: jax.Array, *, mask: Any, centre: bool) -> str | None:
    """Why the op cannot compute what `layer`, a flax LayerNorm or RMSNorm, would on these inputs, if it cannot."""
    checks.number("epsilon", layer.epsilon, at_least=0)
    checked_offset(layer.scale_offset, use_scale=layer.use_scale)
    reduced = _axes(layer.reduction_axes, x)
    has_params = layer.use_scale or (centre and layer.use_bias)
    dtypes = [x.dtype, layer.dtype or x.dtype, layer.param_dtype if has_params else x.dtype]
    obstacles = {
        "a mask": mask is not None,
        "an axis_name": layer.axis_name is not None,
        "reduction_axes that are not the last ones": not reduced
        or reduced != list(range(x.ndim - len(reduced), x.ndim)),
        "feature_axes outside the reduction_axes": has_params and not set(_axes(layer.feature_axes, x)) <= set(reduced),
        "integer or complex numbers": not all(jnp.issubdtype(dtype, jnp.floating) for dtype in dtypes),
    }
    return next((f"only flax's own code handles {name}" for name, applies in obstacles.items() if applies), None)


def checked_offset(scale_offset: Any, *, use_scale: bool) -> float:
    offset = checks.number("scale_offset", scale_offset)
    if offset and not use_scale:
        raise ValueError(f"scale_offset is added to the scale, so it needs one; got {scale_offset} and use_scale=False")
    return offset


def scale_init(init: Any, scale_offset: float) -> Any:
    """In the place of flax's default, one that makes the scale and its offset add up to 1."""
    is_default = init is jax.nn.initializers.ones
    return jax.nn.initializers.constant(1 - scale_offset) if scale_offset and is_default else init


def with_offset(layer: Any, scale: jax.Array) -> jax.Array:
    return scale.astype(precision.working(scale.dtype)) + layer.scale_offset


def feature_shape(layer: Any, x: jax.Array) -> tuple[int, ...]:
    return tuple(x.shape[axis] for axis in _axes(layer.feature_axes, x))


def normalise(layer: Any, x: jax.Array, *, residual: Any, scale: Any, bias: Any = None, centre: bool) -> Any:
    """Runs the op for a `layer` with no `obstacle`. Returns y, or `(y, x + residual)`."""
    residual = None if residual is None else checks.floats("residual", residual, shape=x.shape)
    kept = x.ndim - len(_axes(layer.reduction_axes, x))
    width = math.prod(x.shape[kept:])

    def flat(name: str, param: jax.Array | None) -> jax.Array | None:
        if param is None:
            return None
        features = _axes(layer.feature_axes, x)
        if param.size != math.prod(feature_shape(layer, x)):
            raise ValueError(
                f"{name} has {param.size} features, but x of shape {x.shape} has {feature_shape(layer, x)}"
            )
        shape = [x.shape[axis] if axis in features else 1 for axis in range(kept, x.ndim)]
        return jnp.broadcast_to(param.reshape(shape), x.shape[kept:]).reshape(width)

    dtype = layer.dtype or precision.promote(*(a.dtype for a in jax.tree.leaves((x, residual, scale, bias))))
    rows, scale, bias = x.reshape(*x.shape[:kept], width), flat("scale", scale), flat("bias", bias)
    settings = {"epsilon": layer.epsilon, "scale_offset": layer.scale_offset, "dtype": dtype}
    options, operands = checked(rows, scale, bias, centre=centre, **settings)
    if residual is None:
        return Norm(options).apply(options.name, operands, backend=None).y.reshape(x.shape)
    operands = operands.with_residual(residual.reshape(rows.shape))
    results = Norm(options).apply(f"add_{options.name}", operands, backend=None)
    return results.y.reshape(x.shape), results.total.reshape(x.shape)


def with_flax(call: Any, x: jax.Array, *, residual: Any, mask: Any, centre: bool, obstacle: str) -> Any:
    """Runs flax's own `call`, with the residual added first. Raises on a backend that never falls back."""
    name = "layer_norm" if centre else "rms_norm"
    backends.choose("LayerNorm" if centre else "RMSNorm", None, obstacle=obstacle)
    total = x if residual is None else x + checks.floats("residual", residual, shape=x.shape)
    with notes.scope(name):
        y = notes.mark(call(total, mask=mask), notes.Note(name, obstacle))
    return y if residual is None else (y, total)


def _axes(axes: Any, x: jax.Array) -> list[int]:
    axes = tuple(axes) if isinstance(axes, Iterable) else (axes,)
    if any(not -x.ndim <= axis < x.ndim for axis in axes):
        raise ValueError(f"the layer's axes {axes} are out of range for x of shape {x.shape}")
    return sorted({axis % x.ndim for axis in axes})
