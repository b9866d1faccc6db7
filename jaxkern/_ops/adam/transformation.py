"""Adam as an optax transformation: its state, and its step over a tree."""

import functools
import numbers
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from jaxkern._core import checks, notes
from jaxkern._ops.adam import blocks, callers, chains, clipping, coefficients, launches, trees
from jaxkern._ops.adam.one_pass import OnePassUpdate, Request
from jaxkern._ops.adam.reference import Coefficients, Leaf, Options
from jaxkern._ops.adam.settings import NO_LINK, Settings
from jaxkern._ops.adam.state import ExtraState, Pieces, mismatch, pack, parts_of, retyped, unpack

_MU_CODES, _NU_CODES = jnp.int8, jnp.uint8


class Adam(Settings):
    def init(self, params: Any) -> Any:
        moments = optax.ScaleByAdamState(
            count=jnp.zeros([], jnp.int32),
            mu=self._hold(lambda param: self._zeros(param, self.moment_dtypes(param)[0], _MU_CODES), params),
            nu=self._hold(lambda param: self._zeros(param, self.moment_dtypes(param)[1], _NU_CODES), params),
        )
        self._warn_if_nu_stalls({x.dtype for x in jax.tree.leaves(moments.nu)})
        extra = ExtraState(
            grad_norm=jnp.zeros([], jnp.float32) if self.needs_norm else None,
            skipped_steps=jnp.zeros([], jnp.int32) if self.skip_nonfinite else None,
            master=self._hold(_master, params) if self.master_weights else None,
        )
        return pack(self, moments, [link.init(params) for link in self._links()], extra)

    def step(self, grads: Any, state: Any, params: Any, request: Request) -> tuple[Any, Any]:
        """Returns the new parameters or the updates, and the new state."""
        # As everywhere in optax, the other extra arguments are meant for other links of a chain.
        apply, loss_scale = request.apply, request.extra_args.get("loss_scale")
        needs_params = apply or self.weight_decay is not NO_LINK or self.master_weights or self.stochastic_rounding
        if params is None and needs_params and jax.tree.leaves(grads):
            raise ValueError(
                "this optimizer needs the parameters, for weight decay, master weights or rounding; "
                "got params=None. Call tx.update(grads, opt_state, params)."
            )
        moments, link_states, extra = unpack(self, state)
        held = Leaf(mu=moments.mu, nu=moments.nu, master=extra.master)
        given = Leaf(*(retyped(tree, grads) for tree in held))._replace(param=params, gradient=grads)
        old, structure, paths = trees.flatten(given if needs_params else given._replace(param=None), self._check_state)
        if apply:  # Otherwise the updates take the gradients' dtype.
            old = [leaf._replace(gradient=trees.before_widening(leaf.gradient)) for leaf in old]
        live = [i for i, leaf in enumerate(old) if trees.is_live(leaf)]
        decay = self.weight_decay
        decays = decay is not NO_LINK and not (isinstance(decay, int | float) and decay == 0)
        flags = trees.mask_flags(self.mask, grads) if decays else [False] * len(old)

        options = Options(
            apply=apply,
            may_skip=self.skip_nonfinite or request.skip is not None,
            stochastic=self.stochastic_rounding,
            default_dtypes=self.mu_dtype is None and self.nu_dtype is None,
        )
        if not apply and any(options.rounds(old[i]) for i in live):
            originals = structure.flatten_up_to(params)
            chains.refuse_later_links([originals[i] for i in live if options.rounds(old[i])])
        if is_scaled(loss_scale):
            chains.warn_of_earlier_links(list(chains.enclosing()), jax.tree.leaves(params))
            if any(old[i].mu.dtype == jnp.float16 for i in live):
                warnings.warn(
                    "mu is float16, where gradients that need a loss_scale underflow once they are unscaled. "
                    "Use mu_dtype=jnp.float32 or master_weights=True, and cast saved moments to float32.",
                    stacklevel=2,
                )

        scale, norm = self._gradient_scale([old[i].gradient for i in live], loss_scale, request)
        own_skip = ~jnp.isfinite(norm) if self.skip_nonfinite else False
        skip_step = request.skipping(own_skip).skip
        c = coefficients.at_step(self, moments.count, link_states, scale, skip_step)
        for i in live if any(x.ndim for x in c) else ():
            coefficients.check_broadcasts(c, paths[i], old[i].gradient.shape)
            if self.moment_bits:
                raise ValueError("with moment_bits=8 every hyperparameter must be a scalar; got an array")
        salts = coefficients.salts(self.seed, moments.count, live) if self.needs_noise else None
        stepped = self._step_leaves(options, c, [old[i] for i in live], [flags[i] for i in live], salts)
        if not apply and notes.explaining.value:
            stepped = notes.mark(stepped, notes.Note("adam", callers.why_not_one_pass()))

        changed = dict(zip(live, stepped, strict=True))
        new = [changed.get(i, leaf._replace(gradient=None)) for i, leaf in enumerate(old)]
        result = Leaf(*(structure.unflatten(getattr(leaf, field) for leaf in new) for field in Leaf._fields))
        # In the containers that they came in, which `retyped` may have changed.
        kept = jax.tree.unflatten(jax.tree.structure(held), jax.tree.leaves(result._replace(param=None, gradient=None)))

        def advance(count: jax.Array) -> jax.Array:
            return jnp.where(skip_step, count, optax.safe_increment(count))

        counters = ExtraState(
            grad_norm=norm.astype(jnp.float32) if self.needs_norm else None,
            skipped_steps=extra.skipped_steps + jnp.int32(own_skip) if self.skip_nonfinite else None,
            master=None,
        )
        counters = request.unless_skipped(counters, ExtraState(extra.grad_norm, extra.skipped_steps, None))
        extra = counters._replace(master=kept.master if self.master_weights else None)
        moments = optax.ScaleByAdamState(advance(moments.count), kept.mu, kept.nu)
        state = pack(self, moments, jax.tree.map(advance, link_states), extra)
        return result.param if apply else result.gradient, state

    def norm(self, gradients: list[jax.Array], scale: jax.Array) -> jax.Array:
        return clipping.norm(self.backend, gradients, scale)

    def _hold(self, make: Callable[[Any], Any], params: Any) -> Any:
        """A part of the state: `make` of every parameter."""
        return jax.tree.map(make, params)

    def _zeros(self, param: Any, dtype: Any, codes: Any) -> Any:
        if self.moment_bits and blocks.suits(param):
            return blocks.zeros_like(param, codes)
        return optax.tree.zeros_like(param, dtype)

    def _warn_if_nu_stalls(self, dtypes: set[Any]) -> None:
        for dtype in dtypes:
            if dtype == jnp.float16 or (dtype == jnp.bfloat16 and not self.stochastic_rounding):
                warnings.warn(
                    f"Adam's second moment stalls in {dtype}, and small steps of 16-bit parameters round away. Use "
                    "master_weights=True with nu_dtype=jnp.float32, or, for bfloat16, stochastic_rounding=True.",
                    stacklevel=3,
                )

    def _check_state(self, path: str, leaf: Leaf) -> None:
        if self.master_weights and leaf.master is None and _is_narrow(leaf.param):
            raise mismatch(f"it has no master weights for {path}, which is {leaf.param.dtype}")
        for moment, codes in ((leaf.mu, _MU_CODES), (leaf.nu, _NU_CODES)):
            for part in parts_of(moment):
                blocks.check(path, part, codes, self.moment_bits)
        self._check_storage(path, leaf)

    def _check_storage(self, path: str, leaf: Leaf) -> None:
        spaces = {jax.typeof(x).memory_space for x in jax.tree.leaves((leaf.mu, leaf.gradient))}
        if isinstance(leaf.mu, Pieces) or len(spaces) > 1:
            raise mismatch(f"its arrays for {path} are in pieces or in other memory than the gradient, as cpu_adamw's")

    def _step_leaves(
        self, options: Options, c: Coefficients, leaves: list[Leaf], decay: list[bool], salts: jax.Array | None
    ) -> list[Leaf]:
        return launches.step(options, self.backend, c, leaves, decay, salts)

    def _links(self) -> list[optax.GradientTransformation]:
        """optax's own transformation for each of `links`. Their states hold only schedules' counts."""
        decay = functools.partial(optax.add_decayed_weights, mask=self.mask)
        makers: dict[str, Any] = {"weight_decay": decay, "learning_rate": optax.scale_by_learning_rate}
        return [makers[name](value) for name, value in self.links.items()]

    def _gradient_scale(self, gradients: list[jax.Array], loss_scale: Any, request: Request) -> tuple[jax.Array, Any]:
        """What to multiply the gradients by, and their norm once unscaled, if it is needed."""
        if isinstance(loss_scale, numbers.Real):
            checks.number("loss_scale", loss_scale, above=0)
        scale = 1 / coefficients.scalar("loss_scale", 1 if loss_scale is None else loss_scale)
        if request.factor is not None:
            scale *= request.factor
        norm: Any = None
        if self.needs_norm:
            norm = self.norm(gradients, scale) if request.norm is None else request.norm * scale
        if self.max_grad_norm is not None:
            scale *= clipping.factor(norm, "max_grad_norm", self.max_grad_norm)
        return scale, norm


def as_optax(adam: Adam) -> optax.GradientTransformationExtraArgs:
    return optax.GradientTransformationExtraArgs(adam.init, OnePassUpdate(adam.step, adam.norm))


def is_scaled(loss_scale: Any) -> bool:
    return loss_scale is not None and not (isinstance(loss_scale, numbers.Real) and loss_scale == 1)


def _master(param: jax.Array) -> jax.Array | None:
    return param.astype(jnp.float32) if _is_narrow(param) else None


def _is_narrow(param: jax.Array) -> bool:
    return jnp.issubdtype(jnp.result_type(param), jnp.floating) and jnp.result_type(param).itemsize < 4
