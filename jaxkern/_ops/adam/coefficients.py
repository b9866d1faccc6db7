"""Works out the numbers of one step from Adam's settings and its step counts."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._core.checks import real
from jaxkern._core.precision import is_narrow
from jaxkern._ops.adam.reference import Coefficients
from jaxkern._ops.adam.settings import NO_LINK, Settings


def at_step(settings: Settings, count: jax.Array, link_states: list[Any], scale: Any, skip_step: Any) -> Coefficients:
    """`count` is the number of steps already taken, and `scale` multiplies the gradients."""

    def scheduled(name: str, default: float) -> jax.Array:
        value = getattr(settings, name)
        if callable(value):
            value = value(*jax.tree.leaves(link_states[list(settings.links).index(name)]))
        return real(name, default if value is NO_LINK or value is None else value)

    def rate(name: str) -> jax.Array:  # A Python float is subtracted before it is rounded to float32.
        beta = getattr(settings, name)
        if isinstance(beta, float):
            return real(name, 1 - beta)
        # A traced beta may have been rounded to 1, as 0.999 is in bfloat16. It stands for the middle of such numbers.
        return jnp.maximum(1 - real(name, beta), float(jnp.finfo(beta.dtype).eps) / 8 if is_narrow(beta) else -jnp.inf)

    def warmed_up(rate: jax.Array, steps: int) -> jax.Array:  # 1 - beta ** (count + steps), without cancellation.
        step = jnp.maximum(count.astype(rate.dtype) + steps, 1)
        return jnp.where(rate == 1, 1, -jnp.expm1(step * jnp.log1p(-jnp.where(rate == 1, 0.5, rate))))

    def correction(rate: jax.Array, steps: int = 1) -> Any:
        return 1 / warmed_up(rate, steps) if settings.bias_correction else 1.0

    mu_rate, nu_rate = rate("b1"), rate("b2")
    b1, b2 = 1 - mu_rate, 1 - nu_rate
    c = Coefficients(
        gradient_scale=scale,
        mu_rate=mu_rate,
        nu_rate=nu_rate,
        mu_weight=b1 * correction(mu_rate, 2) if settings.nesterov else correction(mu_rate),
        gradient_weight=mu_rate * correction(mu_rate) if settings.nesterov else 0.0,
        nu_weight=correction(nu_rate),
        eps=_unless_underflowed(settings.eps),
        eps_root=settings.eps_root,
        weight_decay=scheduled("weight_decay", 0.0),
        step_size=-scheduled("learning_rate", -1.0),
        skip_step=skip_step,
        # By the Cauchy-Schwarz inequality, with a margin of 4 for rounding.
        least_nu_ratio=nu_rate * jnp.maximum(b2 - b1 * b1, 0) / (4 * mu_rate * mu_rate),
        steady_nu_ratio=warmed_up(nu_rate, 0) / jnp.square(warmed_up(mu_rate, 0)),
    )
    return Coefficients(*map(real, c._fields, c))


def _unless_underflowed(eps: Any) -> Any:
    """`optax.inject_hyperparams` casts eps to the parameters' dtype, and in float16 the default becomes 0."""
    return jnp.maximum(real("eps", eps), 1e-8) if getattr(eps, "dtype", None) == jnp.float16 else eps


def check_broadcasts(c: Coefficients, path: str, shape: tuple[int, ...]) -> None:
    """As in optax, a hyperparameter may be an array that broadcasts against every parameter."""
    names = {"step_size": "learning_rate", "mu_rate": "b1", "nu_rate": "b2"}
    for name, x in c._asdict().items():
        if x.ndim > len(shape) or any(a not in (1, b) for a, b in zip(x.shape[::-1], shape[::-1], strict=False)):
            raise ValueError(
                f"{names.get(name, name)} must be a scalar, or broadcast to the shape {shape} of {path}; "
                f"got shape {x.shape}"
            )
