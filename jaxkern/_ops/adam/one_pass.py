"""How a step reaches Adam through the chains and wrappers around it, so that Adam's pass does their work too."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jaxkern._ops.adam import trees


class Request(NamedTuple):
    """What a transformation is asked to do with its gradients."""

    apply: bool  # Return the new parameters. Otherwise return the updates, as optax does.
    extra_args: Mapping[str, Any]  # One mapping, so that no name in it can clash with one of ours.
    factor: Any = None  # From a clipping link. The gradients are yet to be multiplied by it.
    norm: Any = None  # Of the gradients before that, if a wrapper has already taken it.
    skip: Any = None  # A traced flag. If it is set, the parameters and the state must stay as they are.

    def scaled(self, grads: Any) -> Any:
        """The gradients times `factor`, for whatever cannot take that in."""

        def scale(gradient: Any) -> Any:
            if not trees.is_gradient(gradient):
                return gradient
            with jax.numpy_dtype_promotion("standard"):
                return (gradient * self.factor).astype(jnp.result_type(gradient))

        return grads if self.factor is None else jax.tree.map(scale, grads)

    def skipping(self, flag: Any) -> "Request":
        return self._replace(skip=flag if self.skip is None else self.skip | flag)

    def unless_skipped(self, new: Any, old: Any) -> Any:
        return new if self.skip is None else jax.tree.map(lambda a, b: jnp.where(self.skip, b, a), new, old)

    def finished(self, updates: Any, params: Any) -> Any:
        """The result, given the updates."""
        if self.apply:
            return self.unless_skipped(optax.apply_updates(params, updates), params)
        return updates if self.skip is None else self.unless_skipped(updates, optax.tree.zeros_like(updates))


@dataclasses.dataclass(frozen=True, eq=False)
class OnePassUpdate:
    """An optax update function that can also take a `Request`, and so update the parameters itself.

    Attributes:
        step: `(grads, state, params, request) -> (result, state)`.
        norm: `(gradients, scale) -> norm`, on the backend of the Adam inside.
    """

    step: Callable[[Any, Any, Any, Request], tuple[Any, Any]]
    norm: Callable[[list[jax.Array], jax.Array], jax.Array]

    def __call__(self, /, updates: Any, state: Any, params: Any = None, **extra_args: Any) -> tuple[Any, Any]:
        return self.step(updates, state, params, Request(apply=False, extra_args=extra_args))

    def measured(self, grads: Any, request: Request) -> tuple[jax.Array, Request]:
        """The norm of the gradients times their factor, and a request that spares others reading them for it."""
        if request.norm is None:
            gradients = (jnp.asarray(each) for each in jax.tree.leaves(grads) if trees.is_gradient(each))
            request = request._replace(norm=self.norm(list(map(trees.before_widening, gradients)), jnp.ones((), float)))
        return request.norm if request.factor is None else request.norm * request.factor, request


def run(tx: Any, grads: Any, state: Any, params: Any, request: Request) -> tuple[Any, Any]:
    """The result and the new state of any transformation."""
    if isinstance(tx.update, OnePassUpdate):
        return tx.update.step(grads, state, params, request)
    updates, new_state = with_extra_args(tx).update(request.scaled(grads), state, params, **request.extra_args)
    return request.finished(updates, params), request.unless_skipped(new_state, state)


def step_with(tx: Any, grads: Any, state: Any, params: Any, extra_args: Mapping[str, Any]) -> tuple[Any, Any]:
    """`optim.step`, for extra arguments of any name."""
    return run(
        optax.GradientTransformationExtraArgs(tx.init, tx.update), grads, state, params, Request(True, extra_args)
    )


def with_extra_args(tx: Any) -> optax.GradientTransformationExtraArgs:
    """As optax's `with_extra_args_support`, which would keep `loss_scale` from our `MultiSteps`."""
    if isinstance(tx.update, OnePassUpdate):
        return optax.GradientTransformationExtraArgs(tx.init, tx.update)
    return optax.with_extra_args_support(tx)
