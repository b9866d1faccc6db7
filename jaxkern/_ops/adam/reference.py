"""One Adam step on one array, in plain jnp. The kernel runs the same code on a chunk of an array."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import precision, rounding

STATE = ("mu", "nu", "master")  # The fields of a `Leaf` that the optimizer keeps.
_FLOAT16 = jnp.finfo(jnp.float16)


class Coefficients(NamedTuple):
    """The numbers of one step, which all leaves share. They are scalars, unless a hyperparameter is an array."""

    gradient_scale: Any  # Unscales and clips.
    mu_rate: Any  # 1 - b1
    nu_rate: Any  # 1 - b2
    mu_weight: Any  # The corrected first moment is mu_weight * mu + gradient_weight * gradient.
    gradient_weight: Any
    nu_weight: Any  # The corrected second moment is nu_weight * nu.
    eps: Any
    eps_root: Any
    weight_decay: Any
    step_size: Any  # Minus the learning rate.
    skip_step: Any  # Positive to leave everything as it is.
    least_nu_ratio: Any  # No history of gradients leaves the old nu / mu**2 this low.
    steady_nu_ratio: Any  # A constant gradient leaves this ratio.

    def broadcast_to(self, shape: tuple[int, ...]) -> "Coefficients":
        """With each array, but no scalar, in a leaf's shape."""
        return Coefficients(*(jnp.broadcast_to(x, shape) if x.ndim else x for x in self))


class Leaf(NamedTuple):
    """What goes with one parameter: arrays of its shape, or None. In results, `gradient` holds the update.

    Outside this module, `mu` and `nu` may also be in pieces or in 8 bits.
    """

    param: Any = None
    gradient: Any = None
    mu: Any = None
    nu: Any = None
    master: Any = None


@dataclasses.dataclass(frozen=True)
class Options:
    """A step's static settings."""

    apply: bool  # Return new parameters. Otherwise return updates, as optax does.
    may_skip: bool  # Heed `Coefficients.skip_step`.
    stochastic: bool | None  # The user's `stochastic_rounding`.
    default_dtypes: bool  # The user chose neither moment's dtype.
    decay: bool = False  # Apply weight decay.

    def rounds(self, leaf: Leaf) -> bool:
        """Whether the step itself must round the parameter, because `optax.apply_updates` would do it otherwise."""
        if leaf.param is None:
            return False
        return leaf.master is not None or (bool(self.stochastic) and leaf.param.dtype in rounding.DTYPES)

    def made_for_float16(self, leaf: Leaf) -> bool:
        """Whether the moments have the unequal dtypes that only a float16 parameter gives them by default."""
        return self.default_dtypes and leaf.mu.dtype.itemsize < leaf.nu.dtype.itemsize

    def meets_float16(self, leaf: Leaf) -> bool:
        """Whether nu may have been through float16, in this run or in the one that saved it."""
        return self.made_for_float16(leaf) or any(x.dtype == jnp.float16 for x in jax.tree.leaves(leaf))


def step(
    options: Options,
    c: Coefficients,
    leaf: Leaf,
    counter: Callable[[], jax.Array],
    salt: jax.Array,
    sqrt: Callable[[jax.Array], jax.Array] = precision.sqrt,
) -> Leaf:
    """The new leaf, in the old one's dtypes. `counter()` numbers the elements, and with `salt` seeds the rounding."""
    dtypes = [x.dtype for x in leaf if x is not None]
    work = precision.working(*dtypes)

    def widen(x: Any) -> Any:
        return None if x is None else x.astype(work)

    def is_random(like: jax.Array) -> bool:
        return options.stochastic is not False and like.dtype in rounding.DTYPES

    @functools.cache
    def bits() -> jax.Array:
        return rounding.noise(counter(), salt)

    def narrow(x: jax.Array, like: jax.Array, stream: int) -> jax.Array:
        if is_random(like):  # One hash serves all three. They overlap only in the bits that seldom decide.
            return rounding.round_stochastically(like.dtype, x.real.astype(jnp.float32), bits() << 8 * stream)
        return (x if jnp.iscomplexobj(like) else x.real).astype(like.dtype)

    def unless_skipped(new: Any, old: Any) -> Any:
        return jnp.where(c.skip_step > 0, old, new) if options.may_skip and new is not None else new

    k = Coefficients(*map(widen, c))
    param, gradient, mu, nu, master = map(widen, (leaf.param, leaf.gradient, leaf.mu, leaf.nu, leaf.master))
    gradient *= k.gradient_scale
    if master is not None:  # A parameter that is not its master's rounding has been replaced since the last step.
        master = jnp.where(_bits(leaf.master.astype(leaf.param.dtype)) == _bits(leaf.param), master, param)
    if options.meets_float16(leaf):
        nu = _restore_lost_nu(k, mu, nu, leaf.nu.dtype)
    # Written with 1 - beta alone: beta itself, rounded to float32, is not quite one minus that.
    mu = (mu - k.mu_rate * mu) + k.mu_rate * gradient
    finite_nu = jnp.minimum(nu, float(jnp.finfo(work).max))  # So that an infinite nu stays so, and is not NaN.
    nu = (nu - k.nu_rate * finite_nu) + k.nu_rate * (jnp.conj(gradient) * gradient)
    update = (k.mu_weight * mu + k.gradient_weight * gradient) / (sqrt(k.nu_weight * nu + k.eps_root) + k.eps)
    if leaf.mu.dtype == jnp.float16 and not is_random(leaf.mu):
        mu = jnp.where(gradient == 0, _truncate_subnormal(mu), mu)
    weight = param if master is None else master
    if options.decay:
        update += k.weight_decay * weight
    update *= k.step_size

    new = Leaf(mu=narrow(mu, leaf.mu, stream=1), nu=narrow(nu, leaf.nu, stream=2))
    if leaf.nu.dtype == jnp.float16:  # `_restore_lost_nu` would undo only the roundings down, and so drive nu up.
        new = new._replace(nu=jnp.where(nu < float(_FLOAT16.tiny), nu.astype(jnp.float16), new.nu))
    if master is not None:
        master += update
        new = new._replace(param=master.astype(leaf.param.dtype), master=narrow(master, leaf.master, stream=0))
    elif options.apply or options.rounds(leaf):
        new = new._replace(param=narrow(param + update, leaf.param, stream=0))
    new = Leaf(*map(unless_skipped, new, leaf))
    if options.apply:
        return new
    if options.rounds(leaf):  # The update that takes the old parameter exactly to the new one.
        return new._replace(param=None, gradient=widen(new.param) - param)
    if leaf.gradient.dtype == jnp.float16 and options.made_for_float16(leaf):
        dtypes = [leaf.gradient.dtype]  # As in optax. The moments have other dtypes only for their range.
    return new._replace(gradient=unless_skipped(update, 0).astype(precision.promote(*dtypes)))


def _restore_lost_nu(k: Coefficients, mu: jax.Array, nu: jax.Array, stored: Any) -> jax.Array:
    """Estimates nu from mu where float16 has lost it. Dividing by what was left would throw the parameter far off."""
    if stored == jnp.float16:
        lost = (nu < float(_FLOAT16.tiny)) | (nu > float(_FLOAT16.max))
        nu = jnp.minimum(nu, float(_FLOAT16.max))
    else:  # It may have been loaded from a checkpoint in float16.
        lost = nu <= k.least_nu_ratio * (mu * mu)
    return jnp.where(lost, jnp.maximum(nu, k.steady_nu_ratio * (mu * mu)), nu)


def _truncate_subnormal(mu: jax.Array) -> jax.Array:
    """Rounds float16's subnormals towards zero. Rounded to nearest, a decaying mu would stop short of it for good."""
    spacing = float(_FLOAT16.smallest_subnormal)
    truncated = (mu * (1 / spacing)).astype(jnp.int32).astype(mu.dtype) * spacing
    return jnp.where(jnp.abs(mu) < float(_FLOAT16.tiny), truncated, mu)


def _bits(x: jax.Array) -> jax.Array:
    """For comparing narrow floats. XLA may compare the floats themselves in float32, without rounding them first."""
    return lax.bitcast_convert_type(x, jnp.dtype(f"int{8 * x.dtype.itemsize}"))


def step_array(options: Options, c: Coefficients, leaf: Leaf, salt: jax.Array) -> Leaf:
    """`step` on whole arrays."""
    return step(options, c, leaf, lambda: rounding.element_numbers(leaf.gradient), salt)
