"""All that differs between the supported versions of JAX, flax and optax. Each piece names its versions.

Pallas, flax and optax are imported where they are used, since not every user of this module loads them.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

_JAX = jax.__version_info__
in_conditional = jax.make_user_context(False)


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


def in_place_drawback() -> str | None:
    """Before JAX 0.11.1, XLA copies what a kernel overwrites `in_conditional`, and in the other branch too."""
    if _JAX >= (0, 11, 1) or not in_conditional.value:
        return None
    return "JAX 0.11.0 would copy the parameters and the state on every microbatch; upgrade JAX"


def equation_of_dce_rule(arguments: Sequence[Any]) -> Any:
    """From what a rule gets after its flags. From JAX 0.12 on, another argument comes before the equation."""
    return arguments[-1]


def barrier_keeping_types(tree: Any, like: Any) -> Any:
    """`lax.optimization_barrier`. Before JAX 0.11.1 that makes all operands vary alike inside a `shard_map`.

    So there the leaves get a barrier for each way in which their counterparts in `like` vary.
    """
    if _JAX >= (0, 11, 1):
        return jax.lax.optimization_barrier(tree)
    (leaves, structure), guarded = jax.tree.flatten(tree), dict[int, jax.Array]()
    kinds = [jax.typeof(x).manual_axis_type.varying for x in jax.tree.leaves(like)]
    for kind in dict.fromkeys(kinds):
        guarded |= jax.lax.optimization_barrier({i: x for i, x in enumerate(leaves) if kinds[i] == kind})
    return jax.tree.unflatten(structure, [guarded[i] for i in range(len(leaves))])


def hyperparameter_dtype(params: Any) -> Any:
    """What `inject_hyperparams` takes from optax 0.2.8 on. Before, it is the first gradient's, which may be 16-bit."""
    import optax

    return optax.tree.dtype(params, "highest") if jax.tree.leaves(params) else jnp.result_type(float)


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
