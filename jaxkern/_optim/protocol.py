"""How a step reaches an optimizer through the wrappers around it, so that the optimizer's pass does their work too."""

import numbers
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath

from jaxkern._core import checks
from jaxkern._core.precision import is_gradient
from jaxkern._optim.updates import Updater

type PyTree = Any
# Calls a function with an optimizer's backend, followed by the other arguments.
type Launch = Callable[..., jax.Array]

USE_STEP = (
    "Call jaxkern.optim.step, or use jaxkern.linen.TrainState or jaxkern.nnx.Optimizer, and import any chain, "
    "partition, masked, inject_hyperparams, apply_if_finite or MultiSteps around it from jaxkern.optim, not optax."
)


class Request(NamedTuple):
    """What a transformation is asked to do with its gradients."""

    extra_args: Mapping[str, Any]  # One mapping, so that no name in it can clash with one of ours.
    updater: Updater | None = None  # None under `update`, whose caller adds the updates to the parameters.
    apply: bool = False  # Return the new parameters. Otherwise return the updates.
    factor: jax.Array | None = None  # From the loss scale and from clipping. The gradients are yet to be multiplied.
    widens: bool = False  # The gradients came in float16, which cannot hold them once they are unscaled.
    norm: jax.Array | None = None  # Of this device's gradients before `factor`, if a wrapper has already taken it.
    skip: jax.Array | None = None  # If this flag is set, the parameters and the state must stay as they are.
    rounded: set[KeyPath] | None = None  # Collects the updates that lead exactly to a rounded parameter.

    def scaled(self, grads: PyTree) -> PyTree:
        """The gradients times `factor`, for whatever cannot take that in."""
        if (factor := self.factor) is None:
            return grads

        @jax.numpy_dtype_promotion("standard")
        def scale(gradient: jax.Array) -> jax.Array:
            dtype = jnp.float32 if self.widens and _is_float16(gradient) else jnp.result_type(gradient)
            return (gradient * factor).astype(dtype)

        return jax.tree.map(lambda g: scale(g) if is_gradient(g) else g, grads)

    def times(self, factor: jax.Array) -> Self:
        return self._replace(factor=factor if self.factor is None else self.factor * factor)

    def skipping(self, flag: jax.Array) -> Self:
        return self._replace(skip=flag if self.skip is None else self.skip | flag)

    def unless_skipped(self, new: PyTree, old: PyTree) -> PyTree:
        skip = self.skip
        return new if skip is None else jax.tree.map(lambda a, b: jnp.where(skip, b, a), new, old)

    def finished(self, updates: PyTree, params: PyTree, root: KeyPath = ()) -> PyTree:
        """The result, given the updates of the parameters at the path `root`."""
        if self.apply and self.updater:
            return self.unless_skipped(self.updater.apply(params, updates, root), params)
        return updates if self.skip is None else self.unless_skipped(updates, optax.tree.zeros_like(updates))


# From the gradients, the state and the parameters to the result that is requested and the new state.
type TakeStep = Callable[[PyTree, PyTree, PyTree, Request], tuple[PyTree, PyTree]]


class Stepper:
    """A transformation of ours, which can serve any `Request`. `run` finds it behind its `update` method."""

    def __init__(self, take_step: TakeStep, launch: Launch) -> None:
        self.take_step, self.launch = take_step, launch

    def update(self, /, updates: PyTree, state: PyTree, params: PyTree = None, **extra_args: Any) -> tuple[Any, Any]:
        if extra_args.get("loss_scale") is not None:
            raise ValueError(f"update takes no loss_scale, which other links and groups would not heed. {USE_STEP}")
        return self.take_step(updates, state, params, Request(extra_args))


def as_optax(init: optax.TransformInitFn, take_step: TakeStep, launch: Launch) -> optax.GradientTransformationExtraArgs:
    return optax.GradientTransformationExtraArgs(init, Stepper(take_step, launch).update)


def stepper_of(tx: optax.GradientTransformation) -> Stepper | None:
    """None for another library's transformation, and for a subclass with an `update` of its own."""
    update: Any = tx.update
    return update.__self__ if getattr(update, "__func__", None) is Stepper.update else None


def with_extra_args(tx: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """As optax's `with_extra_args_support`, which would hide our `MultiSteps` and drop its extra arguments."""
    if isinstance(getattr(tx.update, "__self__", None), Stepper):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)


def step(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, extra_args: Mapping[str, Any]
) -> tuple[PyTree, PyTree]:
    """`optim.step`, for extra arguments of any name."""
    others = {name: value for name, value in extra_args.items() if name != "loss_scale"}
    request = Request(others, Updater(tx.init, state, params), apply=True)
    if (loss_scale := extra_args.get("loss_scale")) is not None:
        if isinstance(loss_scale, numbers.Real):
            checks.number("loss_scale", loss_scale, above=0)
        widens = any(map(_is_float16, jax.tree.leaves(grads)))
        request = request._replace(factor=1 / checks.scalar("loss_scale", loss_scale), widens=widens)
    return run(optax.GradientTransformationExtraArgs(tx.init, tx.update), grads, state, params, request)


def run(
    tx: optax.GradientTransformation, grads: PyTree, state: PyTree, params: PyTree, request: Request
) -> tuple[PyTree, PyTree]:
    """The result and the new state of any transformation."""
    if stepper := stepper_of(tx):
        return stepper.take_step(grads, state, params, request)

    def update(state: PyTree) -> tuple[PyTree, PyTree]:
        return with_extra_args(tx).update(request.scaled(grads), state, params, **request.extra_args)

    updates, new_state = _keeping_float16(update, state) if request.widens else update(state)
    return request.finished(updates, params), request.unless_skipped(new_state, state)


def _keeping_float16(update: Callable[[PyTree], tuple[PyTree, PyTree]], state: PyTree) -> tuple[PyTree, PyTree]:
    """Widened gradients turn optax's float16 state into float32. This turns it back."""
    try:
        updates, new = update(state)
    except TypeError:  # A `lax.cond` between old and new state, as in `optax.apply_if_finite`, needs both widened.
        updates, new = update(jax.tree.map(lambda x: x.astype(jnp.float32) if _is_float16(x) else x, state))
    return updates, jax.tree.map(lambda x, old: x.astype(jnp.float16) if _is_float16(old) else x, new, state)


def _is_float16(x: object) -> bool:
    return getattr(x, "dtype", None) == jnp.float16
