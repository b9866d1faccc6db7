"""Argument checks that several ops make. Each error names the argument, what came and what is needed."""

import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike


def array(name: str, value: Any) -> jax.Array:
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex)
    if not is_array and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{name} must be an array; got {type(value).__name__}")
    return value if isinstance(value, jax.Array) else jnp.asarray(value)


def indices(name: str, value: Any, *, saturate: bool) -> jax.Array:
    """As `array`, for labels and positions. Without x64 mode, JAX would wrap NumPy's 64-bit integers around.

    With `saturate`, one that does not fit becomes the nearest that does, which is still out of range. Else it raises.
    """
    if isinstance(value, np.ndarray | np.generic) and value.dtype in (np.int64, np.uint64):
        limits = np.iinfo(jax.dtypes.canonicalize_dtype(value.dtype))
        clipped = np.clip(value, limits.min, limits.max)
        if not saturate and (lost := np.extract(clipped != value, value)).size:
            raise ValueError(f"{name} must fit in {limits.dtype} unless x64 mode is on; got {lost[0]}")
        value = clipped
    return array(name, value)


def floats(name: str, value: Any, *, min_rank: int = 0, shape: tuple[int, ...] | None = None) -> jax.Array:
    """`value` as a real floating-point array."""
    x = array(name, value)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise TypeError(f"{name} must have a real floating-point dtype; got {x.dtype}")
    if x.ndim < min_rank:
        axes = "axes" if min_rank > 1 else "axis"
        raise ValueError(f"{name} must have at least {min_rank} {axes}; got shape {x.shape}")
    if shape is not None and x.shape != shape:
        raise ValueError(f"{name} must have shape {shape}; got shape {x.shape}")
    return x


def real_array(name: str, value: Any) -> jax.Array:
    """`value` as floats, in its own dtype if that is floating-point."""
    x = array(name, value)
    return floats(name, x.astype(float) if jnp.issubdtype(x.dtype, jnp.integer) else x)


def matrix(name: str, value: Any) -> jax.Array:
    x = floats(name, value)
    if x.ndim != 2:
        raise ValueError(f"{name} must be a matrix; got shape {x.shape}")
    return x


def float_dtype(name: str, value: Any) -> np.dtype:
    try:
        if jnp.issubdtype(value, jnp.floating):
            return jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        pass
    raise TypeError(f"{name} must be a real floating-point dtype; got {value!r}")


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise TypeError(f"{name} must be True or False; got {value!r}")
    return bool(value)


def number(name: str, value: Any, *, at_least: float = -math.inf, above: float = -math.inf) -> float:
    """`value` as a finite Python float. It is compiled into the kernel, so it cannot be traced."""
    if isinstance(value, jax.core.Tracer):
        raise TypeError(f"{name} must be a constant; got a traced value. Make it a static argument of jit.")
    is_scalar = isinstance(value, jax.Array | np.ndarray | np.generic) and not value.shape
    if not isinstance(value, numbers.Real) and not (is_scalar and _is_real(value.dtype)):
        raise TypeError(f"{name} must be a real number; got {value!r}")
    result = float(value)
    if not math.isfinite(result):
        raise ValueError(f"{name} must be finite; got {value}")
    if result < at_least or result <= above:
        bound = f"at least {at_least:g}" if result < at_least else f"greater than {above:g}"
        raise ValueError(f"{name} must be {bound}; got {value}")
    return result


def real(name: str, value: Any) -> jax.Array:
    """`value`, which may be traced, as floats; a scalar if it has one element. An integer of any size will do."""
    x = array(name, float(value) if isinstance(value, numbers.Real) else value)
    if jnp.iscomplexobj(x):
        raise ValueError(f"{name} must be real; got {x.dtype}")
    return (x.reshape(()) if x.size == 1 else x).astype(float)


def scalar(name: str, value: Any) -> jax.Array:
    if (x := real(name, value)).ndim:
        raise ValueError(f"{name} must be a real scalar; got shape {x.shape}")
    return x


def state_mismatch(cause: str) -> ValueError:
    return ValueError(f"opt_state must come from this optimizer's init, but {cause}")


def _is_real(dtype: DTypeLike) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) or jnp.issubdtype(dtype, jnp.integer)
