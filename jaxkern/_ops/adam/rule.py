"""Adam's state, and its step over a tree. `_optim/optimizer.py` makes that a transformation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core.checks import state_mismatch as mismatch
from jaxkern._core.precision import is_gradient, is_narrow
from jaxkern._core.rounding import Salts, leaf_salts, step_salt
from jaxkern._ops.adam import annotations, blocks, coefficients, launches, trees
from jaxkern._ops.adam.reference import STATE, Coefficients, Leaf, Options
from jaxkern._ops.adam.settings import NO_LINK, Settings
from jaxkern._ops.adam.state import ExtraState, Pieces, pack, parts_of, retyped, unpack

_MU_CODES, _NU_CODES = jnp.int8, jnp.uint8


class Adam(Settings):
    name = "adam"

    def init(self, params: Any) -> Any:
        moments = optax.ScaleByAdamState(
            count=jnp.zeros([], jnp.int32),
            mu=self._hold(lambda param: self._zeros(param, self.moment_dtypes(param)[0], _MU_CODES), params),
            nu=self._hold(lambda param: self._zeros(param, self.moment_dtypes(param)[1], _NU_CODES), params),
        )
        extra = ExtraState(
            grad_norm=jnp.zeros([], jnp.float32) if self.needs_norm else None,
            skipped_steps=jnp.zeros([], jnp.int32) if self.skip_nonfinite else None,
            master=self._hold(_master, params) if self.master_weights else None,
        )
        return annotations.fit(pack(self, moments, [link.init(params) for link in self._links()], extra))

    def step(
        self, grads: Any, state: Any, params: Any, *, apply: bool, scale: ArrayLike, skip: jax.Array | None
    ) -> tuple[Any, Any]:
        needs_params = apply or self.weight_decay is not NO_LINK or self.master_weights or self.stochastic_rounding
        if params is None and needs_params and jax.tree.leaves(grads):
            raise ValueError("this optimizer needs the parameters; got params=None. Pass them after opt_state.")
        moments, link_states, extra = unpack(self, state)
        held = Leaf(mu=moments.mu, nu=moments.nu, master=extra.master)
        given = Leaf(*(retyped(tree, grads) for tree in held))._replace(param=params, gradient=grads)
        old, paths = trees.flatten(given if needs_params else given._replace(param=None), self._check_state)
        live = [i for i, leaf in enumerate(old) if is_gradient(leaf.gradient)]
        decay = self.weight_decay
        decays = decay is not NO_LINK and not (isinstance(decay, int | float) and decay == 0)
        flags = trees.mask_flags(self.mask, grads) if decays else [False] * len(old)

        options = Options(
            apply=apply,
            may_skip=skip is not None,
            stochastic=self.stochastic_rounding,
            default_dtypes=self.mu_dtype is None and self.nu_dtype is None,
        )
        skip_step = False if skip is None else skip
        c = coefficients.at_step(self, moments.count, link_states, scale, skip_step)
        for i in live if any(x.ndim for x in c) else ():
            coefficients.check_broadcasts(c, paths[i], old[i].gradient.shape)
            if self.moment_bits:
                raise ValueError("with moment_bits=8 every hyperparameter must be a scalar; got an array")
        narrow = self.stochastic_rounding is not False and any(map(is_narrow, jax.tree.leaves((params, held))))
        salts = None
        if narrow or self.moment_bits:
            salts = Salts(step_salt(self.seed, moments.count), leaf_salts(live))
        stepped = self._step_leaves(options, c, [old[i] for i in live], [flags[i] for i in live], salts)

        changed = dict(zip(live, stepped, strict=True))
        new = [changed.get(i, leaf._replace(gradient=None)) for i, leaf in enumerate(old)]
        mu, nu, master = (trees.refilled(getattr(held, name), (getattr(x, name) for x in new)) for name in STATE)

        def advance(count: jax.Array) -> jax.Array:
            return jnp.where(skip_step, count, optax.safe_increment(count))

        extra = ExtraState(extra.grad_norm, extra.skipped_steps, master)
        moments = optax.ScaleByAdamState(advance(moments.count), mu, nu)
        state = pack(self, moments, jax.tree.map(advance, link_states), extra)
        structure = jax.tree.structure(params if apply else grads, is_leaf=lambda x: x is None)
        return jax.tree.unflatten(structure, (x.param if apply else x.gradient for x in new)), state

    def launch(self, function: Callable[..., Any], *args: Any) -> Any:
        return function(self.backend, *args)

    def _hold(self, make: Callable[[Any], Any], params: Any) -> Any:
        """A part of the state: `make` of every parameter."""
        return jax.tree.map(make, params)

    def _zeros(self, param: Any, dtype: DTypeLike, codes: Any) -> Any:
        if self.moment_bits and blocks.suits(param):
            return blocks.zeros_like(param, codes)
        return optax.tree.zeros_like(param, dtype)

    def _check_state(self, path: str, leaf: Leaf) -> None:
        if self.master_weights and leaf.master is None and is_narrow(leaf.param):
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
        self, options: Options, c: Coefficients, leaves: list[Leaf], decay: list[bool], salts: Salts | None
    ) -> list[Leaf]:
        return launches.step(options, self.backend, c, leaves, decay, salts)

    def _links(self) -> list[optax.GradientTransformation]:
        """optax's own transformation for each of `links`. Their states hold only schedules' counts."""
        decay = functools.partial(optax.add_decayed_weights, mask=self.mask)
        makers: dict[str, Any] = {"weight_decay": decay, "learning_rate": optax.scale_by_learning_rate}
        return [makers[name](value) for name, value in self.links.items()]


def _master(param: jax.Array) -> jax.Array | None:
    return param.astype(jnp.float32) if is_narrow(param) else None
