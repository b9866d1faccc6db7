"""A plain train step around the loss of an nnx trainer, with optax's clipping and AdamW in every way."""

from collections.abc import Callable
from typing import Any

import jax
import optax
from flax import nnx

from benchmarks.steps.timing import Job


def job(make: Callable[[jax.Array], nnx.Module], loss_fn: Callable[..., Any], batch: Any, wrt: Any = nnx.Param) -> Job:
    """`make(key)` builds the model, and `loss_fn(model, batch)` returns its loss."""
    tx = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))

    def create() -> Any:
        graphdef, params, *rest = nnx.split(make(jax.random.key(0, impl="rbg")), wrt, ...)
        return graphdef, params, rest, tx.init(params)

    def step(state: Any, batch: Any) -> tuple[Any, jax.Array]:
        graphdef, params, rest, opt_state = state
        loss, grads = jax.value_and_grad(lambda p: loss_fn(nnx.merge(graphdef, p, *rest, copy=True), batch))(params)
        updates, opt_state = tx.update(grads, opt_state, params)
        return (graphdef, optax.apply_updates(params, updates), rest, opt_state), loss

    return Job(create, step, batch)
