"""The public MLPs."""

import jax
from jax.typing import ArrayLike

from jaxkern._core.backend import Backend, requested
from jaxkern._ops.mlp import reference
from jaxkern._ops.mlp.experts import Experts
from jaxkern._ops.mlp.kernels import Mlp


def gated_mlp(
    x: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: str = "silu",
    group_sizes: ArrayLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`(activation(x @ gate) * (x @ up)) @ down`, with no pass over the hidden layer between the products.

    Args:
        x: `(..., width)`. If it has 16 bits, the matrices are cast to its dtype.
        gate, up: `(width, hidden)`.
        down: `(hidden, out)`.
        activation: "silu", "gelu" (with tanh, as `jax.nn.gelu`), "gelu_exact", "relu", or "relu2" for its square.
        group_sizes: Makes it a mixture of experts, as in `ragged_dot`. x is then `(rows, width)`, and each matrix and
            bias has a leading axis of experts.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> one = jnp.ones((1, 1))
    >>> jk.gated_mlp(jnp.array([[2.0], [1.0]]), one, 3 * one, one, activation="relu").tolist()
    [[12.0], [3.0]]
    """
    return _apply("gated_mlp", activation, reference.checked_gated(x, gate, up, down, group_sizes), backend)


def mlp(
    x: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    *,
    activation: str = "gelu",
    group_sizes: ArrayLike | None = None,
    backend: Backend | None = None,
) -> jax.Array:
    """`activation(x @ up + up_bias) @ down + down_bias`. The other arguments are as `gated_mlp`'s.

    >>> import jax.numpy as jnp, jaxkern as jk
    >>> one = jnp.ones((1, 1))
    >>> jk.mlp(jnp.array([[2.0], [-2.0]]), one, one, jnp.ones(1), activation="relu2").tolist()
    [[9.0], [0.0]]
    """
    return _apply("mlp", activation, reference.checked_plain(x, up, down, up_bias, down_bias, group_sizes), backend)


def _apply(name: str, activation: str, operands: reference.Operands, backend: Backend | None) -> jax.Array:
    options = reference.Options(activation)
    return (Experts(options, backend=requested(backend)) if operands.groups else Mlp(options)).apply(
        name, operands, backend
    )
