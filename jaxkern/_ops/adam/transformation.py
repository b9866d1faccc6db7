"""Adam as an optax transformation: its scalars, and the step over a tree."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkern._ops.adam import clipping, launches, reference, trees
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options
from jaxkern._ops.adam.settings import NO_LINK, Settings
from jaxkern._ops.adam.state import ExtraState, Pieces, mismatch, pack, unpack
from jaxkern._runtime import checks


class Adam(Settings):
    def init(self, params: Any) -> Any:
        moments = optax.ScaleByAdamState(
            count=jnp.zeros([], jnp.int32),
            mu=self._hold(functools.partial(optax.tree.zeros_like, dtype=self.mu_dtype), params),
            nu=self._hold(functools.partial(optax.tree.zeros_like, dtype=self.nu_dtype), params),
        )
        extra = ExtraState(
            grad_norm=jnp.zeros([], jnp.float32) if self.needs_norm else None,
            skipped_steps=jnp.zeros([], jnp.int32) if self.skip_nonfinite else None,
            master=self._hold(_master, params) if self.master_weights else None,
        )
        return pack(self, moments, [link.init(params) for link in self._links()], extra)

    def step(
        self, grads: Any, state: Any, params: Any, *, apply: bool, loss_scale: Any = None, clip_first: Any = None
    ) -> tuple[Any, Any]:
        """Returns the new parameters if `apply`, else the updates; and the new state.

        `clip_first` is the limit of a clipping link that this step stands in for. It sees scaled gradients.
        """
        needs_params = apply or self.weight_decay is not NO_LINK or self.master_weights or self.stochastic_rounding
        if params is None and needs_params and jax.tree.leaves(grads):
            raise ValueError(
                "this optimizer needs the parameters, for weight decay, master weights or rounding; "
                "got params=None. Call tx.update(grads, opt_state, params)."
            )
        moments, link_states, extra = unpack(self, state)
        old, structure = trees.flatten(
            Leaf(params if needs_params else None, grads, moments.mu, moments.nu, extra.master), self._check_state
        )
        live = [i for i, leaf in enumerate(old) if trees.is_live(leaf)]
        decays = self.weight_decay is not NO_LINK and not (
            isinstance(self.weight_decay, int | float) and not self.weight_decay
        )
        flags = trees.mask_flags(self.mask, grads) if decays else [False] * len(old)

        scale, norm = self._gradient_scale([old[i].gradient for i in live], loss_scale, clip_first)
        skip = ~jnp.isfinite(norm) if self.skip_nonfinite else False
        c = self._coefficients(moments.count, link_states, scale, skip)
        options = Options(apply, decay=False, may_skip=self.skip_nonfinite, stochastic=self.stochastic_rounding)
        salts = self._salts(moments.count, live) if self.stochastic_rounding else None
        stepped = self._step_leaves(options, c, [old[i] for i in live], [flags[i] for i in live], salts)

        new = [leaf._replace(gradient=None) for leaf in old]
        for i, leaf in zip(live, stepped, strict=True):
            new[i] = leaf
        result = Leaf(*(structure.unflatten(leaf[field] for leaf in new) for field in range(len(Leaf._fields))))

        def advance(count: jax.Array) -> jax.Array:
            return jnp.where(skip, count, optax.safe_increment(count))

        extra = ExtraState(
            grad_norm=norm.astype(jnp.float32) if self.needs_norm else None,
            skipped_steps=extra.skipped_steps + jnp.int32(skip) if self.skip_nonfinite else None,
            master=result.master if self.master_weights else None,
        )
        moments = optax.ScaleByAdamState(advance(moments.count), result.mu, result.nu)
        return result.param if apply else result.gradient, pack(
            self, moments, jax.tree.map(advance, link_states), extra
        )

    def _hold(self, make: Callable[[Any], Any], params: Any) -> Any:
        """A part of the state: `make` of every parameter."""
        return jax.tree.map(make, params)

    def _check_state(self, path: str, leaf: Leaf) -> None:
        if self.master_weights and leaf.master is None and _is_narrow(leaf.param):
            raise mismatch(f"it has no master weights for {path}, which is {leaf.param.dtype}")
        self._check_storage(path, leaf)

    def _check_storage(self, path: str, leaf: Leaf) -> None:
        if isinstance(leaf.mu, Pieces) or jax.typeof(leaf.mu).memory_space != jax.typeof(leaf.gradient).memory_space:
            raise mismatch(f"its arrays for {path} are in pieces or in other memory than the gradient, as cpu_adamw's")

    def _step_leaves(
        self, options: Options, c: Coefficients, leaves: list[Leaf], decay: list[bool], salts: jax.Array | None
    ) -> list[Leaf]:
        return launches.step(options, self.backend, c, leaves, decay, salts)

    def _links(self) -> list[optax.GradientTransformation]:
        """optax's own transformation for each of `links`. Their states hold only schedules' counts."""
        return [
            optax.add_decayed_weights(value, self.mask)
            if name == "weight_decay"
            else optax.scale_by_learning_rate(value)
            for name, value in self.links.items()
        ]

    def _gradient_scale(self, gradients: list[jax.Array], loss_scale: Any, clip_first: Any) -> tuple[jax.Array, Any]:
        """What to multiply the gradients by, and their norm once unscaled, if it is needed."""
        if isinstance(loss_scale, numbers.Real):
            checks.number("loss_scale", loss_scale, above=0)
        scale = 1 / _scalar("loss_scale", 1 if loss_scale is None else loss_scale)
        if clip_first is not None:
            scaled_norm = launches.norm(self.backend, gradients, jnp.ones_like(scale))
            scale *= clipping.factor(scaled_norm, _scalar("max_norm", clip_first))
        norm: Any = launches.norm(self.backend, gradients, scale) if self.needs_norm else None
        if self.max_grad_norm is not None:
            scale *= clipping.factor(norm, _scalar("max_grad_norm", self.max_grad_norm))
        return scale, norm

    def _coefficients(self, count: jax.Array, link_states: list[Any], scale: jax.Array, skip: Any) -> Coefficients:
        def scheduled(name: str, default: float, link: int) -> jax.Array:
            value = getattr(self, name)
            if callable(value):
                value = value(*jax.tree.leaves(link_states[link]))
            return _scalar(name, default if value is NO_LINK or value is None else value)

        def rate(name: str) -> jax.Array:  # A Python float is subtracted before it is rounded to float32.
            beta = getattr(self, name)
            return _scalar(name, 1 - beta) if isinstance(beta, float) else 1 - _scalar(name, beta)

        def correction(rate: jax.Array, ahead: int = 0) -> Any:  # 1 / (1 - beta**step), without cancellation.
            step = count.astype(rate.dtype) + (1 + ahead)
            return -1 / jnp.expm1(step * jnp.log1p(-rate)) if self.bias_correction else 1.0

        mu_rate, nu_rate = rate("b1"), rate("b2")
        c = Coefficients(
            gradient_scale=scale,
            mu_rate=mu_rate,
            nu_rate=nu_rate,
            mu_weight=(1 - mu_rate) * correction(mu_rate, 1) if self.nesterov else correction(mu_rate),
            gradient_weight=mu_rate * correction(mu_rate) if self.nesterov else 0.0,
            nu_weight=correction(nu_rate),
            eps=self.eps,
            eps_root=self.eps_root,
            weight_decay=scheduled("weight_decay", 0.0, 0),
            step_size=-scheduled("learning_rate", -1.0, -1),
            skip=skip,
        )
        return Coefficients(*map(_scalar, c._fields, c))

    def _salts(self, count: jax.Array, live: list[int]) -> jax.Array:
        """A different uint32 for every seed, step and leaf. The count is the only state that they need."""
        seed = self.seed % 2**32 if isinstance(self.seed, int) else 0 if self.seed is None else self.seed
        of_step = reference.noise(count.astype(jnp.uint32), jnp.uint32(seed))
        return reference.noise(jnp.array(live, jnp.uint32), of_step)


@dataclasses.dataclass(frozen=True, eq=False)
class OnePassUpdate:
    """An optax update function that can also update the parameters itself, in the same pass."""

    step: Callable[..., tuple[Any, Any]]
    adam: Adam | None = None  # If `step` is this Adam's alone, with no links before it.

    def __call__(self, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        return self.step(updates, state, params, apply=False, **extra_args)


def as_optax(adam: Adam) -> optax.GradientTransformationExtraArgs:
    def step(grads: Any, state: Any, params: Any, *, apply: bool, **extra_args: Any) -> tuple[Any, Any]:
        # As everywhere in optax, the other extra arguments are meant for other links of a chain.
        return adam.step(grads, state, params, apply=apply, loss_scale=extra_args.get("loss_scale"))

    return optax.GradientTransformationExtraArgs(adam.init, OnePassUpdate(step, adam))


def _master(param: jax.Array) -> jax.Array | None:
    return param.astype(jnp.float32) if _is_narrow(param) else None


def _is_narrow(param: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(param), jnp.floating) and jnp.result_type(param).itemsize < 4


def _scalar(name: str, value: Any) -> jax.Array:
    x = checks.array(name, value)
    if x.size != 1 or jnp.iscomplexobj(x):
        raise ValueError(f"{name} must be a real scalar; got {x.dtype} of shape {x.shape}")
    return x.reshape(()).astype(float)
