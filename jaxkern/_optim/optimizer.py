"""Makes an update rule into a transformation, with clipping, skipping and the care that 16-bit parameters need."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from jaxkern._core import notes
from jaxkern._core.precision import is_narrow
from jaxkern._optim import callers, clipping, updates
from jaxkern._optim.protocol import USE_STEP, PyTree, Request, as_optax


class Rule(Protocol):
    """What an optimizer's folder provides. The attributes after `name` are the user's options.

    Its state counts the steps in a field `count`. With `max_grad_norm` or `skip_nonfinite`, the state is a tuple whose
    last part has the fields `grad_norm` and `skipped_steps`, which `step` leaves as they are.
    """

    name: str
    max_grad_norm: ArrayLike | None
    skip_nonfinite: bool
    master_weights: bool
    stochastic_rounding: bool | None
    seed: ArrayLike | None

    def init(self, params: PyTree) -> PyTree: ...

    def step(
        self, grads: PyTree, state: PyTree, params: PyTree, *, apply: bool, scale: ArrayLike, skip: jax.Array | None
    ) -> tuple[PyTree, PyTree]:
        """The new parameters or the updates, and the new state, for `scale` times the gradients.

        With `master_weights` or `stochastic_rounding=True`, an update leads exactly to the rounded new parameter.
        """

    def launch[T](self, function: Callable[..., T], *args: Any) -> T:
        """`function(backend, *args)`."""


def optimizer(rule: Rule) -> optax.GradientTransformationExtraArgs:
    return as_optax(functools.partial(_init, rule), functools.partial(_take_step, rule), rule.launch)


def _init(rule: Rule, params: PyTree) -> PyTree:
    if rule.stochastic_rounding is None and not rule.master_weights:
        updates.mark(params, rule.seed)
    return rule.init(params)


def _take_step(rule: Rule, grads: PyTree, state: PyTree, params: PyTree, request: Request) -> tuple[PyTree, PyTree]:
    if rule.master_weights or rule.stochastic_rounding:
        if request.updater is None:
            option = "master_weights" if rule.master_weights else "stochastic_rounding=True"
            raise ValueError(f"{option} decides the new parameters, which update leaves to its caller. {USE_STEP}")
        if request.rounded is not None:
            request.rounded.update(path for path, param in jax.tree.leaves_with_path(params) if is_narrow(param))
    if request.apply:  # Otherwise the updates take the gradients' dtype.
        grads = jax.tree.map(clipping.before_widening, grads)

    own, norm = request, None
    if rule.max_grad_norm is not None or rule.skip_nonfinite:
        norm, _ = clipping.measure(rule.launch, grads, request, all_shards=True)
        if rule.max_grad_norm is not None:
            own = own.times(clipping.factor(norm, "max_grad_norm", rule.max_grad_norm))
        if rule.skip_nonfinite:
            own = own.skipping(~jnp.isfinite(norm))
    scale = 1.0 if own.factor is None else own.factor
    result, state = rule.step(grads, state, params, apply=request.apply, scale=scale, skip=own.skip)
    if norm is not None:
        *parts, last = state
        skips = last.skipped_steps + jnp.int32(~jnp.isfinite(norm)) if rule.skip_nonfinite else None
        recorded, skips = request.unless_skipped(
            (norm.astype(jnp.float32), skips), (last.grad_norm, last.skipped_steps)
        )
        state = (*parts, last._replace(grad_norm=recorded, skipped_steps=skips))
    if notes.explaining.value and not request.apply:
        result = notes.mark(result, notes.Note(rule.name, callers.why_not_one_pass(in_step=bool(request.updater))))
    return result, state
