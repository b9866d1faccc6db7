"""Adam and AdamW as optax transformations, the one-pass `step`, and optax's wrappers that keep that pass."""

from typing import Any

import optax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.backend import Backend
from jaxkern._ops.adam.host import HostAdam
from jaxkern._ops.adam.rule import Adam
from jaxkern._optim import protocol
from jaxkern._optim.accumulation import MultiSteps
from jaxkern._optim.chain import chain
from jaxkern._optim.optimizer import optimizer
from jaxkern._optim.wrappers import apply_if_finite, inject_hyperparams, masked, partition

__all__ = [
    "MultiSteps",
    "adam",
    "adamw",
    "apply_if_finite",
    "chain",
    "cpu_adamw",
    "inject_hyperparams",
    "masked",
    "partition",
    "scale_by_adam",
    "step",
]


def scale_by_adam(
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    bias_correction: bool = True,
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    stochastic_rounding: bool | None = None,
    seed: ArrayLike | None = None,
    backend: Backend | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.scale_by_adam`: Adam's direction, with no learning rate. See `adamw` for the arguments.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx = jaxkern.optim.scale_by_adam()
    >>> tx.update(jnp.array([3.0, -0.5]), tx.init(jnp.zeros(2)))[0].round(3).tolist()
    [1.0, -1.0]
    """
    return optimizer(Adam(**locals()))


def adam(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    bias_correction: bool = True,
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    master_weights: bool = False,
    stochastic_rounding: bool | None = None,
    seed: ArrayLike | None = None,
    moment_bits: int | None = None,
    backend: Backend | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adam`: `adamw` without weight decay.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.adam(0.5), jnp.zeros(2)
    >>> tx.update(jnp.array([3.0, -0.5]), tx.init(params))[0].round(3).tolist()
    [-0.5, 0.5]
    """
    return optimizer(Adam(**locals()))


def adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    bias_correction: bool = True,
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    master_weights: bool = False,
    stochastic_rounding: bool | None = None,
    seed: ArrayLike | None = None,
    moment_bits: int | None = None,
    backend: Backend | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`optax.adamw`, computed in float32 whatever the dtypes. At step t, from 1:

        mu = b1 * mu + (1 - b1) * g
        nu = b2 * nu + (1 - b2) * g**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        update = -learning_rate * (direction + weight_decay * param)

    The arguments up to `nesterov` are optax's. `update` is optax's too, so it refuses `master_weights` and
    `stochastic_rounding=True`, which need `step`.

    Args:
        mu_dtype: Of the first moment; the parameter's by default, but bfloat16 for float16.
        nu_dtype: Of the second moment; the parameter's by default, but float32 for float16.
        bias_correction: False drops the divisions by `1 - b**t`.
        max_grad_norm: Clips the gradients as `optax.clip_by_global_norm` does.
        skip_nonfinite: If the gradients' norm is NaN or infinite, changes nothing and counts the skip.
        master_weights: Keeps and updates a float32 copy of each 16-bit parameter.
        stochastic_rounding: Rounding 16-bit results up or down at random, without bias. None does so for
            the moments, and under `step` for the parameters. True insists on both, and False rounds to nearest.
        seed: An integer for `stochastic_rounding` and `moment_bits`; 0 by default.
        moment_bits: 8 stores both moments in 2.125 bytes a parameter, rounded stochastically.
        backend: Overrides `use_backend` and `JAXKERN_BACKEND`.

    >>> import jax.numpy as jnp, optax, jaxkern.optim
    >>> tx, params = jaxkern.optim.adamw(0.5, weight_decay=0.5, max_grad_norm=1.0), jnp.ones(2)
    >>> params, state = jaxkern.optim.step(tx, jnp.array([3.0, -4.0]), tx.init(params), params)
    >>> params.round(3).tolist(), optax.tree.get(state, "grad_norm").item()
    ([0.25, 1.25], 5.0)
    """
    return optimizer(Adam(**locals()))


def cpu_adamw(
    learning_rate: optax.ScalarOrSchedule,
    b1: ArrayLike = 0.9,
    b2: ArrayLike = 0.999,
    eps: ArrayLike = 1e-8,
    eps_root: ArrayLike = 0.0,
    mu_dtype: DTypeLike | None = None,
    weight_decay: optax.ScalarOrSchedule = 1e-4,
    mask: Any = None,
    *,
    nesterov: bool = False,
    nu_dtype: DTypeLike | None = None,
    bias_correction: bool = True,
    max_grad_norm: ArrayLike | None = None,
    skip_nonfinite: bool = False,
    master_weights: bool = False,
    stochastic_rounding: bool | None = None,
    seed: ArrayLike | None = None,
    moment_bits: int | None = None,
    backend: Backend | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adamw` with the moments and master weights in pinned host memory, for state that does not fit the GPU.

    Each step streams them through the GPU kernel, so it takes as long as the link to the host needs.
    The state of a parameter with more than 2**24 elements is stored as pieces of its first axis.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.cpu_adamw(0.5, weight_decay=0.0), jnp.ones(2)
    >>> params, state = jaxkern.optim.step(tx, params, tx.init(params), params)
    >>> params.round(3).tolist(), state[0].mu.sharding.memory_kind
    ([0.5, 0.5], 'pinned_host')
    """
    return optimizer(HostAdam(**locals()))


def step(
    tx: optax.GradientTransformation, grads: Any, opt_state: Any, params: Any, **extra_args: Any
) -> tuple[Any, Any]:
    """Returns the new `(params, opt_state)`: in one pass where `tx` offers it, else by `update` and `apply_updates`.

    `loss_scale=` divides the gradients before any part of `tx` sees them. Other extra arguments go to `tx`.

    The one pass writes in place. Donate `params` and `opt_state` to the enclosing `jax.jit`, or XLA
    has to copy them first. jit pairs donated arguments with results by their order, so the copies
    go only if the jitted function returns them in the order in which it takes them.

    >>> import jax.numpy as jnp, optax, jaxkern.optim
    >>> tx, params = optax.sgd(0.5), jnp.ones(2)
    >>> jaxkern.optim.step(tx, jnp.ones(2), tx.init(params), params)[0].tolist()
    [0.5, 0.5]
    """
    return protocol.step(tx, grads, opt_state, params, extra_args)
