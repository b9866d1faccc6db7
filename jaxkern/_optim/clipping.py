"""The gradients' norm, and clipping by it as a factor that the optimizer's own pass applies."""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import primitives
from jax.typing import ArrayLike

from jaxkern._core import checks
from jaxkern._core.precision import is_gradient
from jaxkern._ops.global_norm.api import global_norm, manual_axes
from jaxkern._optim.protocol import Launch, PyTree, Request


def measure(launch: Launch, grads: PyTree, request: Request, *, all_shards: bool = False) -> tuple[jax.Array, Request]:
    """The norm of the gradients times their factor, and a request that spares others reading them for it."""
    norm, all_shards = request.norm, all_shards and bool(manual_axes())
    if norm is None or all_shards:
        gradients = [before_widening(jnp.asarray(each)) for each in jax.tree.leaves(grads) if is_gradient(each)]
        norm = launch(functools.partial(global_norm, in_update=not request.apply, all_shards=all_shards), gradients)
        request = request if all_shards else request._replace(norm=norm)
    return norm if request.factor is None else norm * request.factor, request


def factor(norm: jax.Array, name: str, limit: ArrayLike) -> jax.Array:
    """What clips gradients of this norm to `limit`, the argument called `name`."""
    limit = checks.scalar(name, limit)
    clips = ~(norm < limit)  # A NaN norm clips, and so spreads, as in optax.
    return jnp.where(clips, limit, 1) / jnp.where(clips, norm, 1)


def limit_of(link: optax.GradientTransformation) -> ArrayLike | None:
    """The limit that `link` clips to, if it is `optax.clip_by_global_norm`.

    XLA cannot fuse that link into a kernel, so left alone it writes a clipped copy of every gradient.
    A transformation is only a pair of closures; if optax reshapes this one, it runs as any other link.
    """
    model: Any = optax.clip_by_global_norm(1.0).update
    if not inspect.isfunction(link.update) or link.update.__code__ is not model.__code__:
        return None
    return inspect.getclosurevars(link.update).nonlocals.get("max_norm")


def before_widening(gradient: jax.Array) -> jax.Array:
    """The bfloat16 array that a float32 gradient is a cast of, if the trace shows one. Otherwise the gradient.

    A float32 matrix that is used in bfloat16 has such a gradient. XLA fuses the cast into optax's code, but for a
    kernel it would write it out. JAX promises no way to ask how a tracer was made. If that changes, this finds nothing.
    """
    equation = getattr(gradient, "parent", None) if isinstance(gradient, jax.core.Tracer) else None
    if getattr(equation, "primitive", None) is not primitives.convert_element_type_p or gradient.dtype != jnp.float32:
        return gradient
    return next((x for x in getattr(equation, "in_tracers", ()) if x.dtype == jnp.bfloat16), gradient)
