"""The public RoPE ops: the choice of backend, and the `custom_vjp` around their kernels."""

import functools
from typing import Any

import jax
from jax.custom_derivatives import custom_vjp_primal_tree_values
from jax.typing import ArrayLike

from jaxkern._ops.rope import arguments, plans, rotation
from jaxkern._ops.rope.angles import Angles
from jaxkern._ops.rope.config import RopeConfig
from jaxkern._ops.rope.kernels import NormBackward, Rotate
from jaxkern._ops.rope.rotation import Options
from jaxkern._runtime import mosaic, plan
from jaxkern._runtime.axes import present
from jaxkern._runtime.backend import Backend


def rope(
    x: ArrayLike,
    positions: ArrayLike | None = None,
    config: RopeConfig = RopeConfig(),
    *,
    reuse_input: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """Rotary position embedding: turns each pair `(a, b)` of a head to `(a cos - b sin, b cos + a sin)`.

    Args:
        x: `(..., seq, heads, head_dim)`, as `jax.nn.dot_product_attention` takes it.
        positions: `(seq,)` or `(..., seq)`, integers or floats; `arange(seq)` by default.
        config: The frequencies and the pairing.
        reuse_input: The kernel writes the result where x was, so under partial rotation it moves only
            the elements that turn. Results are the same. If anything else reads x, XLA first copies it.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> [round(each, 4) for each in jk.rope(jnp.array([[[1.0, 0.0]]]), jnp.array([131071])).ravel().tolist()]
    [-0.818, -0.5752]
    """
    return _apply("rope", backend, *arguments.with_config(x, positions, config, reuse_input=reuse_input))


def apply_rope(
    x: ArrayLike,
    cos: ArrayLike,
    sin: ArrayLike,
    positions: ArrayLike | None = None,
    *,
    interleaved: bool = False,
    reuse_input: bool = False,
    backend: Backend | None = None,
) -> jax.Array:
    """`rope` with the caller's tables, each `(table_len, rotary_dim // 2)`, which integer positions index.

    A token whose position is outside the tables gets NaN in the elements that turn.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> cos, sin = jnp.array([[1.0], [0.0]]), jnp.array([[0.0], [1.0]])
    >>> jk.apply_rope(jnp.ones((3, 1, 2)), cos, sin)[:, 0].tolist()
    [[1.0, 1.0], [-1.0, 1.0], [nan, nan]]
    """
    return _apply("apply_rope", backend, *arguments.with_tables(x, cos, sin, positions, interleaved, reuse_input))


def rms_norm_rope(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    positions: ArrayLike | None = None,
    config: RopeConfig = RopeConfig(),
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    backend: Backend | None = None,
) -> jax.Array:
    """`rope(rms_norm(x, scale), positions, config)` in one pass, with no rounding in between. `scale` is `(head_dim,)`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> jk.rms_norm_rope(jnp.full((1, 1, 2), 5.0), jnp.array([1.0, 2.0])).round(3).tolist()
    [[[1.0, 2.0]]]
    """
    return _apply(
        "rms_norm_rope", backend, *arguments.with_config(x, positions, config, (scale, epsilon, scale_offset))
    )


def _apply(name: str, backend: Backend | None, options: Options, x: jax.Array, scale: Any, angles: Angles) -> jax.Array:
    operands = (x, scale, *angles)
    obstacle = mosaic.dtype_obstacle(*(a.dtype for a in present((x, scale, angles.cos, angles.sin))))
    if angles.cos is not None and isinstance(angles.cos.size, int) and angles.cos.size >= 2**31:
        obstacle = "the kernel counts a table's entries in 32 bits"
    mode, (x, scale, *parts) = Rotate(options).prepare(
        name, backend, operands, obstacle or plan.obstacle(x.shape, plans.MAX_WIDTH)
    )
    if mode == "xla":
        return rotation.rotate(options, x, scale, Angles(*parts))
    return _rope(options, mode, x, scale, Angles(*parts))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _rope(options: Options, mode: Backend, x: jax.Array, scale: Any, angles: Angles) -> jax.Array:
    return Rotate(options)(mode, x, scale, *angles)[0]


def _rope_forward(options: Options, mode: Backend, *primals: Any) -> Any:
    learns_angles = any(part.perturbed for part in primals[2] if part is not None)
    x, scale, angles = custom_vjp_primal_tree_values(primals)
    saved = (x if options.norm else None, x if learns_angles else None, scale, angles)
    return Rotate(options)(mode, x, scale, *angles)[0], saved


def _rope_backward(options: Options, mode: Backend, saved: Any, dy: jax.Array) -> Any:
    x, x_for_angles, scale, angles = saved
    if options.norm:
        dx, *dscale = NormBackward(options)(mode, x, dy, scale, *angles)
    else:
        dx, *dscale = Rotate(options.transposed())(mode, dy, None, *angles)
    dangles = None if x_for_angles is None else rotation.angle_cotangents(options, x_for_angles, scale, angles, dy)
    return dx, dscale[0].astype(scale.dtype) if dscale else None, dangles


_rope.defvjp(_rope_forward, _rope_backward, symbolic_zeros=True)
