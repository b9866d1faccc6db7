"""Gradient accumulation."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern import _compat
from jaxkern._core.precision import is_gradient
from jaxkern._optim.protocol import PyTree, Request, Stepper, run, stepper_of, with_extra_args
from jaxkern._optim.wrappers import check_kind, launch_on


class MultiSteps(Stepper, optax.MultiSteps):
    """`optax.MultiSteps`, which runs `opt` only on the microbatch that completes a batch, and in one pass if it can.

    Each batch starts from zeros. So if `opt` skips a batch with a NaN or infinite gradient, the next is unharmed.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.MultiSteps(jaxkern.optim.adam(0.5), 2), jnp.ones(2)
    >>> state = tx.init(params)
    >>> for _ in range(2):
    ...     params, state = jaxkern.optim.step(tx, params, state, params)
    ...     params.round(3).tolist()
    [1.0, 1.0]
    [0.5, 0.5]
    """

    def __init__(
        self,
        opt: optax.GradientTransformation,
        every_k_schedule: int | Callable[[ArrayLike], ArrayLike],
        use_grad_mean: bool = True,
        should_skip_update_fn: optax.ShouldSkipUpdateFunction | None = None,
        accumulator_dtype: DTypeLike = jnp.float32,
    ) -> None:
        if not callable(every_k_schedule) and not (isinstance(every_k_schedule, int) and every_k_schedule > 0):
            raise ValueError(f"every_k_schedule must be a positive int, or a schedule; got {every_k_schedule!r}")
        optax.MultiSteps.__init__(self, with_extra_args(opt), every_k_schedule, use_grad_mean, should_skip_update_fn)
        self._accumulator_dtype = accumulator_dtype and jax.dtypes.canonicalize_dtype(accumulator_dtype)
        take_step = functools.partial(_take_step, opt, every_k_schedule, use_grad_mean, should_skip_update_fn)
        super().__init__(take_step, inner.launch if (inner := stepper_of(opt)) else launch_on(None))

    def init(self, params: PyTree) -> optax.MultiStepsState:
        state, dtype = optax.MultiSteps.init(self, params), self._accumulator_dtype
        if dtype is None or all(total.dtype == dtype for total in jax.tree.leaves(state.acc_grads)):
            return state
        return state._replace(acc_grads=optax.tree.zeros_like(params, dtype=dtype))  # Not every optax takes a dtype.

    def gradient_transformation(self) -> optax.GradientTransformation:
        return with_extra_args(self)


def _take_step(
    opt: optax.GradientTransformation,
    every_k: int | Callable[[ArrayLike], ArrayLike],
    mean: bool,
    should_skip: optax.ShouldSkipUpdateFunction | None,
    grads: PyTree,
    state: PyTree,
    params: PyTree,
    request: Request,
) -> tuple[PyTree, PyTree]:
    check_kind(state, "MultiSteps", optax.MultiStepsState)
    grads, skip_state = request.scaled(grads), state.skip_state
    if should_skip is not None:
        skip, new_skip_state = should_skip(grads, state.gradient_step, params)
        if (jnp.result_type(skip), jnp.shape(skip)) != (jnp.bool_, ()):
            raise ValueError(f"should_skip_update_fn must return a boolean scalar first; got {jax.typeof(skip)}")
        skip_state, request = request.unless_skipped(new_skip_state, skip_state), request.skipping(skip)

    @jax.numpy_dtype_promotion("standard")
    def add(gradient: Any, total: Any) -> Any:
        if not is_gradient(gradient):
            return total
        return (total + ((gradient - total) / (state.mini_step + 1) if mean else gradient)).astype(total.dtype)

    k = every_k(state.gradient_step) if callable(every_k) else every_k
    # Outside the branches, XLA fuses this with what makes each gradient, and need not hold them all at once.
    totals = jax.tree.map(add, grads, state.acc_grads, is_leaf=lambda x: x is None)
    totals = request.unless_skipped(totals, state.acc_grads)
    emits = request.unless_skipped(state.mini_step == k - 1, False)

    def emit() -> Any:
        batch = jax.tree.map(_in_place_of, grads, totals, is_leaf=lambda x: x is None)
        own = request._replace(factor=None, norm=None, skip=None)
        with _compat.in_conditional(True):
            result, inner = run(opt, batch, state.inner_opt_state, params, own)
        inner = optax.tree.cast_like(inner, state.inner_opt_state)
        # With one zero for all totals, XLA fills one array of each shape and copies it to the others.
        zeros = jax.tree.map(lambda _: 0, totals)
        result, inner, zeros = _compat.barrier_keeping_types((result, inner, zeros), like=(result, inner, totals))
        return result, inner, jax.tree.map(jnp.full_like, totals, zeros)

    def wait() -> Any:
        result = params if request.apply else optax.tree.zeros_like(jax.eval_shape(emit)[0])
        return result, state.inner_opt_state, totals

    # XLA copies the totals on every microbatch, unless `emit` is branch 0 and its zeros wait behind the barrier.
    result, inner, totals = lax.cond(jnp.logical_not(emits), wait, emit)
    return result, optax.MultiStepsState(
        mini_step=request.unless_skipped(optax.safe_increment(state.mini_step) % k, state.mini_step),
        gradient_step=jnp.where(emits, optax.safe_increment(state.gradient_step), state.gradient_step),
        inner_opt_state=inner,
        acc_grads=totals,
        skip_state=skip_state,
    )


def _in_place_of(gradient: Any, total: Any) -> Any:
    return total.astype(jnp.result_type(gradient)) if is_gradient(gradient) else gradient
