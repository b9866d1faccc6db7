"""Adam's arguments, and the checks on them."""

import contextlib
import dataclasses
import enum
import math
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jaxkern._core import backend as backends
from jaxkern._core import checks, precision
from jaxkern._core.backend import Backend


class _Absent(enum.Enum):  # An enum, because its members stay themselves when they are copied or pickled.
    LINK = enum.auto()


NO_LINK: Any = _Absent.LINK  # For a learning rate or weight decay that is not part of the transformation.
_HYPERPARAM_DTYPE = "inject_hyperparams casts to the parameters' dtype, unless given hyperparam_dtype=jnp.float32"


@dataclasses.dataclass(eq=False, kw_only=True)
class Settings:
    """The arguments of `optim.adamw`, which `adam` and `scale_by_adam` have fewer links of. Numbers may be traced."""

    learning_rate: Any = NO_LINK
    weight_decay: Any = NO_LINK
    mask: Any = None
    b1: Any
    b2: Any
    eps: Any
    eps_root: Any
    mu_dtype: Any
    nu_dtype: Any
    nesterov: bool
    bias_correction: bool
    max_grad_norm: Any
    skip_nonfinite: bool
    master_weights: bool = False
    stochastic_rounding: bool | None = None
    seed: Any = None
    moment_bits: Any = None
    backend: Backend | None

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if field.type is bool or (field.name == "stochastic_rounding" and self.stochastic_rounding is not None):
                setattr(self, field.name, checks.flag(field.name, getattr(self, field.name)))
        for name, value in self.links.items():
            if isinstance(value, numbers.Real):
                checks.number(name, value)
        for name, beta in self._constants("b1", "b2").items():
            _check_beta(name, beta)
        for name, value in self._constants("eps", "eps_root").items():
            for extreme in _extremes(value):
                checks.number(name, extreme, at_least=0)
        for name, limit in self._constants("max_grad_norm").items():
            if limit is not None and not np.array_equal(limit, math.inf):  # Infinity gives the norm without clipping.
                checks.number(name, limit, above=0)
        for name in ("mu_dtype", "nu_dtype"):
            _check_moment_dtype(name, getattr(self, name))
        self._check_moment_bits()
        if self.seed is not None and self.stochastic_rounding is False and not self.moment_bits:
            raise ValueError("seed is for stochastic rounding, which stochastic_rounding=False turns off")
        if self.seed is not None and not _is_integer(self.seed):
            raise TypeError(f"seed must be one integer, such as 0; got {self.seed!r}")
        if self.backend is not None:
            backends.checked(self.backend, "backend")

    @property
    def links(self) -> dict[str, Any]:
        """The number or schedule of each link that follows `scale_by_adam` in optax's chain, in order."""
        both = {"weight_decay": self.weight_decay, "learning_rate": self.learning_rate}
        return {name: value for name, value in both.items() if value is not NO_LINK}

    @property
    def needs_norm(self) -> bool:
        return self.max_grad_norm is not None or self.skip_nonfinite

    def moment_dtypes(self, param: Any) -> tuple[Any, Any]:
        """The dtypes of a parameter's mu and nu, unless they have 8 bits. None stands for the parameter's own."""
        if self.moment_bits:
            return (precision.working(jnp.result_type(param)),) * 2
        if jnp.result_type(param) != jnp.float16:
            return self.mu_dtype, self.nu_dtype
        # float16 cannot hold the square of an ordinary gradient, nor an unscaled gradient itself.
        mu_dtype = jnp.float32 if self.master_weights else jnp.bfloat16
        return (
            mu_dtype if self.mu_dtype is None else self.mu_dtype,
            jnp.float32 if self.nu_dtype is None else self.nu_dtype,
        )

    def _check_moment_bits(self) -> None:
        if (bits := self.moment_bits) is None:
            return
        if not isinstance(bits, numbers.Integral) or bits != 8:
            hint = '. optax.inject_hyperparams needs static_args="moment_bits"' * isinstance(bits, jax.Array)
            raise ValueError(f"moment_bits must be 8 or None; got {bits!r}{hint}")
        if self.mu_dtype is not None or self.nu_dtype is not None:
            raise ValueError("moment_bits=8 decides how both moments are stored, so leave out mu_dtype and nu_dtype")

    def _constants(self, *names: str) -> dict[str, Any]:
        return {name: value for name in names if not isinstance(value := getattr(self, name), jax.core.Tracer)}


def _extremes(value: Any) -> list[Any]:
    """The smallest and the largest number in an array; anything else as it is."""
    if not isinstance(value, jax.Array | np.ndarray) or not value.size:
        return [value]
    on_host = np.asarray(value)  # Inside a trace, JAX's own min and max would give tracers.
    return [on_host.min(), on_host.max()]


def _check_beta(name: str, beta: Any) -> None:
    dtype = getattr(beta, "dtype", None)
    for extreme in _extremes(beta):
        if not 0 <= checks.number(name, extreme) < 1:
            rounded = extreme == 1 and dtype in (jnp.bfloat16, jnp.float16)
            hint = f" in {dtype}: {_HYPERPARAM_DTYPE}" if rounded else ""
            raise ValueError(f"{name} must be in [0, 1); got {extreme}{hint}")


def _check_moment_dtype(name: str, dtype: DTypeLike) -> None:
    with contextlib.suppress(TypeError):
        if dtype is None or jnp.issubdtype(dtype, jnp.complexfloating):
            return
    checks.float_dtype(name, dtype)


def _is_integer(x: Any) -> bool:
    if isinstance(x, jax.Array | np.ndarray):
        return not x.shape and jnp.issubdtype(x.dtype, jnp.integer)
    return isinstance(x, numbers.Integral)
