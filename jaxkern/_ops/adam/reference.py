"""One Adam step on one array, in plain jnp. The kernel runs the same code on a chunk of an array."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import precision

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
    stochastic: bool  # Round bfloat16 results stochastically.
    default_dtypes: bool  # The user chose neither moment's dtype.
    decay: bool = False  # Apply weight decay.

    def rounds(self, leaf: Leaf) -> bool:
        """Whether the step itself must round the parameter, because `optax.apply_updates` would do it otherwise."""
        stochastic = self.stochastic and leaf.param is not None and leaf.param.dtype == jnp.bfloat16
        return stochastic or (leaf.param is not None and leaf.master is not None)


def step(options: Options, c: Coefficients, leaf: Leaf, counter: Callable[[], jax.Array], salt: Any) -> Leaf:
    """The new leaf, in the old one's dtypes. `counter()` numbers the elements, and with `salt` seeds the rounding."""
    dtypes = [x.dtype for x in leaf if x is not None]
    work = precision.working(*dtypes)

    def widen(x: Any) -> Any:
        return None if x is None else x.astype(work)

    def narrow(x: jax.Array, like: jax.Array, stream: int) -> jax.Array:
        if options.stochastic and like.dtype == jnp.bfloat16:
            return round_stochastically(x.astype(jnp.float32), noise(counter(), salt + stream))
        return (x if jnp.iscomplexobj(like) else x.real).astype(like.dtype)

    def unless_skipped(new: Any, old: Any) -> Any:
        return jnp.where(c.skip_step > 0, old, new) if options.may_skip and new is not None else new

    k = Coefficients(*map(widen, c))
    param, gradient, mu, nu, master = map(widen, (leaf.param, leaf.gradient, leaf.mu, leaf.nu, leaf.master))
    gradient *= k.gradient_scale
    if master is not None:  # A parameter that is not its master's rounding has been replaced since the last step.
        master = jnp.where(_bits(leaf.master.astype(leaf.param.dtype)) == _bits(leaf.param), master, param)
    if jnp.float16 in (leaf.mu.dtype, leaf.nu.dtype) or (param is not None and leaf.param.dtype == jnp.float16):
        nu = _restore_lost_nu(k, mu, nu, leaf.nu.dtype)
    # Written with 1 - beta alone: beta itself, rounded to float32, is not quite one minus that.
    mu = (mu - k.mu_rate * mu) + k.mu_rate * gradient
    finite_nu = jnp.minimum(nu, float(jnp.finfo(work).max))  # So that an infinite nu stays so, and is not NaN.
    nu = (nu - k.nu_rate * finite_nu) + k.nu_rate * (jnp.conj(gradient) * gradient)
    update = (k.mu_weight * mu + k.gradient_weight * gradient) / (sqrt(k.nu_weight * nu + k.eps_root) + k.eps)
    if leaf.mu.dtype == jnp.float16:
        mu = jnp.where(gradient == 0, _truncate_subnormal(mu), mu)
    weight = param if master is None else master
    if options.decay:
        update += k.weight_decay * weight
    update *= k.step_size

    new = Leaf(mu=narrow(mu, leaf.mu, stream=1), nu=narrow(nu, leaf.nu, stream=2))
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
    if options.default_dtypes and leaf.mu.dtype == jnp.float16:  # Then nu is float32 only for its range.
        dtypes = [x.dtype for x in leaf._replace(nu=None) if x is not None]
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


def sqrt(x: jax.Array) -> jax.Array:
    """The square root, with a derivative of 0 at 0. A gradient of zeros then has no NaN in its step's derivative."""
    return jnp.where(x == 0, 0.0, jnp.sqrt(jnp.where(x == 0, 1.0, x)))


def step_array(options: Options, c: Coefficients, leaf: Leaf, salt: Any) -> Leaf:
    """`step` on whole arrays."""
    return step(options, c, leaf, lambda: element_numbers(leaf.gradient), salt)


def element_numbers(x: jax.Array) -> jax.Array:
    """Each element's place in the flattened array, modulo 2**32."""
    index = jnp.zeros_like(x, jnp.uint32)
    for axis, size in enumerate(index.shape):
        index = index * jnp.asarray(size % 2**32 if isinstance(size, int) else size, jnp.uint32)
        index += lax.broadcasted_iota(jnp.uint32, index.shape, axis)
    return index


class Squares(NamedTuple):
    """A squared norm; and, in case that overflows, the squared norm of `shrink` times the same numbers."""

    plain: Any
    shrunk: Any


def shrink(dtype: Any) -> float:
    """A power of two that makes the largest numbers of `dtype` small enough to square and add up."""
    return 2.0 ** -(jnp.finfo(dtype).maxexp * 5 // 8)


def sums_of_squares(gradients: Any, scale: jax.Array) -> Squares:
    """Of `scale` times all of `gradients`."""
    work = precision.working(scale.dtype, *(g.real.dtype for g in gradients))
    parts = [part for g in gradients for part in ((g.real, g.imag) if jnp.iscomplexobj(g) else (g,))]
    scaled = [part.astype(work) * scale.astype(work) for part in parts]
    return Squares(*(sum(jnp.sum(jnp.square(x * factor)) for x in scaled) for factor in (1.0, shrink(work))))


def noise(counter: jax.Array, salt: jax.Array) -> jax.Array:
    """32 random bits for each pair of uint32s. The mixing steps are MurmurHash3's finaliser."""

    def mix(h: jax.Array) -> jax.Array:
        h = (h ^ (h >> 16)) * jnp.uint32(0x85EBCA6B)
        h = (h ^ (h >> 13)) * jnp.uint32(0xC2B2AE35)
        return h ^ (h >> 16)

    return mix(counter * jnp.uint32(0x9E3779B9) + mix(salt))


def round_stochastically(x: jax.Array, bits: jax.Array) -> jax.Array:
    """float32 to one of its two bfloat16 neighbours, with the odds that make the mean exact."""
    raw = lax.bitcast_convert_type(x, jnp.uint32)
    rounded = lax.bitcast_convert_type((raw + (bits >> 16)) & jnp.uint32(0xFFFF0000), jnp.float32)
    # Noise could carry the largest numbers into infinity, or a NaN out of being one.
    return jnp.where(jnp.abs(x) < float(jnp.finfo(jnp.bfloat16).max), rounded, x).astype(jnp.bfloat16)
