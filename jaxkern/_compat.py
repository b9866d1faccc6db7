"""All that differs between the supported versions of JAX and flax. Each piece names the version that makes it needless.

Pallas and flax are imported where they are used, since a reference loads neither.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_JAX = jax.__version_info__


def interpreter_obstacle() -> str | None:
    """Before JAX 0.11.2, Mosaic's interpreter has no layouts, and so runs none of the kernels."""
    if _JAX >= (0, 11, 2):
        return None
    return f"Mosaic GPU's interpreter runs these kernels from JAX 0.11.2 on, and this is {jax.__version__}"


def interpreter(*, detect_races: bool) -> Any:
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if obstacle := interpreter_obstacle():
        raise ValueError(obstacle)
    return plgpu.InterpretGPUParams(detect_races=detect_races)


def ref_type(transforms: tuple[Any, ...] = (), *, write: bool) -> Any:
    """The type of a ref that inline code takes. From JAX 0.12 on, it says whether the code writes to it."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    access: dict[str, Any] = {"write": write} if hasattr(plgpu.RefType, "write") else {}
    return plgpu.RefType(transforms, **access)


def store_uncoalesced(ref: Any, value: jax.Array) -> None:
    """From JAX 0.12 on, a plain store refuses a layout that is not coalesced."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    if store := getattr(plgpu, "store", None):
        store(ref, value, optimized=False)
    else:
        ref[...] = value


def window(ref: Any, rows: Any, columns: Any) -> Any:
    """`ref.at[rows, columns]` for two `pl.Slice`s. Before JAX 0.11.1, Mosaic cannot load a part of a single row so."""
    if _JAX >= (0, 11, 1) or rows.size > 1:
        return ref.at[rows, columns]
    return ref.at[rows.start, columns].reshape(1, columns.size)


def closing_over_refs(kernel: Any) -> Callable[..., Any]:
    """A `plgpu.kernel` that may write to refs from outside. Before JAX 0.11.1, its `custom_vmap` fails on those."""
    return kernel if _JAX >= (0, 11, 1) else kernel.fun


def equation_of_dce_rule(arguments: Sequence[Any]) -> Any:
    """From what a rule gets after its flags. From JAX 0.12 on, another argument comes before the equation."""
    return arguments[-1]


def nnx_rope() -> Any:
    """`flax.nnx.RoPE`, or before flax 0.12.9 a module that holds the same variables."""
    from flax import nnx

    class RotationTables(nnx.Module):
        def __init__(self, theta: float, embedding_size: int | None, max_seq_len: int | None) -> None:
            if embedding_size is None and max_seq_len is None:
                self.cached_sin = self.cached_cos = None
                return
            if embedding_size is None or max_seq_len is None:
                raise ValueError("embedding_size and max_seq_len must be given together")
            if embedding_size <= 0 or embedding_size % 2:
                raise ValueError(f"embedding_size must be positive and even; got {embedding_size}")
            wavelengths = theta ** (jnp.arange(0.0, embedding_size, 2) / embedding_size)
            angles = jnp.arange(float(max_seq_len))[:, None] * (1 / wavelengths)
            self.cached_sin, self.cached_cos = nnx.Variable(jnp.sin(angles)), nnx.Variable(jnp.cos(angles))

    return getattr(nnx, "RoPE", RotationTables)
