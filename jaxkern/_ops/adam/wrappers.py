"""optax's wrappers, with its arguments and its state, that keep the one pass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import DTypeLike

from jaxkern._ops.adam import chains, clipping
from jaxkern._ops.adam.one_pass import OnePassUpdate, Request, run, with_extra_args
from jaxkern._ops.adam.state import check_kind
from jaxkern._ops.adam.transformation import is_scaled

type Transformation = optax.GradientTransformationExtraArgs
# Builds one of optax's wrappers. It passes each transformation inside through the function that it is given.
type Build = Callable[[Callable[[Any], Transformation]], Transformation]


def chain(*args: optax.GradientTransformation) -> Transformation:
    """`optax.chain`, which keeps `step`'s one-pass path if the last link has one.

    An `optax.clip_by_global_norm` just before that link becomes part of the pass.

    >>> import jax.numpy as jnp, optax, jaxkern.optim
    >>> tx = jaxkern.optim.chain(optax.add_decayed_weights(0.1), jaxkern.optim.adam(0.5))  # L2 decay
    >>> params = jnp.ones(2)
    >>> jaxkern.optim.step(tx, jnp.zeros(2), tx.init(params), params)[0].round(3).tolist()
    [0.5, 0.5]
    """
    links = list(map(with_extra_args, args))
    whole, last = optax.chain(*links), links[-1].update
    if not isinstance(last, OnePassUpdate):
        return whole
    limit = clipping.limit_of(args[-2]) if len(args) > 1 else None

    def step(grads: Any, state: Any, params: Any, request: Request) -> tuple[Any, Any]:
        if len(state) != len(args):
            raise ValueError(f"opt_state must have one part for each of the {len(args)} links; got {len(state)}")
        new_state, pairs = list(state), [(link.update, part) for link, part in zip(links, state, strict=True)]

        def around(i: int) -> chains.Chain:
            return chains.Chain(pairs[:i], pairs[i + 1 :], grads, params, dict(request.extra_args))

        if is_scaled(request.extra_args.get("loss_scale")):
            chains.warn_of_earlier_links([around(len(args) - 1)], jax.tree.leaves(params))
        for i in range(len(args) - (1 if limit is None else 2)):
            grads, request = request.scaled(grads), request._replace(factor=None, norm=None)
            grads, part = chains.run_link(*pairs[i], around(i))
            new_state[i] = request.unless_skipped(part, state[i])
        if limit is not None:
            norm, request = last.measured(grads, request)
            factor = clipping.factor(norm, "max_norm", limit)
            request = request._replace(factor=factor if request.factor is None else request.factor * factor)
        result, new_state[-1] = last.step(grads, state[-1], params, request)
        return result, tuple(new_state)

    return optax.GradientTransformationExtraArgs(whole.init, OnePassUpdate(step, last.norm))


def partition(
    transforms: Mapping[Hashable, optax.GradientTransformation],
    param_labels: Any,
    *,
    mask_compatible_extra_args: bool = False,
) -> Transformation:
    """`optax.partition`: a transformation for each label. Ours keep the one pass, and the others run as in optax.

    >>> import jax.numpy as jnp, optax, jaxkern.optim
    >>> groups = {"trained": jaxkern.optim.adam(0.5), "frozen": optax.set_to_zero()}
    >>> tx, params = jaxkern.optim.partition(groups, ["trained", "frozen"]), [jnp.ones(()), jnp.ones(())]
    >>> [round(x.item(), 3) for x in jaxkern.optim.step(tx, params, tx.init(params), params)[0]]
    [0.5, 1.0]
    """

    def build(adapt: Any) -> Transformation:
        groups = {label: adapt(tx) for label, tx in transforms.items()}
        return optax.partition(groups, param_labels, mask_compatible_extra_args=mask_compatible_extra_args)

    return _over_groups(build, transforms.values(), "partition", optax.PartitionState)


def masked(
    inner: optax.GradientTransformation, mask: Any, *, mask_compatible_extra_args: bool = False
) -> Transformation:
    """`optax.masked`. As there, the gradient of a parameter outside the mask becomes its update, unchanged.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.masked(jaxkern.optim.adam(0.5), [True, False]), [jnp.ones(()), jnp.ones(())]
    >>> [round(x.item(), 3) for x in jaxkern.optim.step(tx, params, tx.init(params), params)[0]]
    [0.5, 2.0]
    """

    def build(adapt: Any) -> Transformation:
        return optax.masked(adapt(inner), mask, mask_compatible_extra_args=mask_compatible_extra_args)

    return _over_groups(build, [inner], "masked", optax.MaskedState)


def inject_hyperparams(
    inner_factory: Callable[..., optax.GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: DTypeLike | None = None,
) -> Callable[..., Transformation]:
    """`optax.inject_hyperparams`: keeps the factory's numeric arguments in the state, to be read or changed there.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.inject_hyperparams(jaxkern.optim.adam)(0.5), jnp.ones(2)
    >>> params, state = jaxkern.optim.step(tx, params, tx.init(params), params)
    >>> params.round(3).tolist(), state.hyperparams["learning_rate"].item()
    ([0.5, 0.5], 0.5)
    """
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    static |= {"moment_bits"} & inspect.signature(inner_factory).parameters.keys()
    inject = functools.partial(optax.inject_hyperparams, static_args=static, hyperparam_dtype=hyperparam_dtype)

    @functools.wraps(inject(inner_factory))
    def factory(*args: Any, **kwargs: Any) -> Transformation:
        def build(adapt: Any) -> Transformation:
            adapted = functools.wraps(inner_factory)(lambda **arguments: adapt(inner_factory(**arguments)))
            return inject(adapted)(*args, **kwargs)

        def step(grads: Any, state: Any, params: Any, request: Request) -> tuple[Any, Any]:
            check_kind(state, "inject_hyperparams", optax.InjectStatefulHyperparamsState)
            result, new = _through_optax(build, grads, state, params, request)
            own = request.unless_skipped(*(each._replace(inner_state=None) for each in (new, state)))
            return result, own._replace(inner_state=new.inner_state)

        norm = functools.partial(clipping.norm, kwargs.get("backend"))
        return optax.GradientTransformationExtraArgs(build(with_extra_args).init, OnePassUpdate(step, norm))

    return factory


def apply_if_finite(inner: optax.GradientTransformation, max_consecutive_errors: int) -> optax.GradientTransformation:
    """`optax.apply_if_finite`: skips a step with a NaN or infinite gradient, up to so many steps in a row.

    The check takes the gradients' norm, which any clipping inside or outside shares.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.apply_if_finite(jaxkern.optim.adam(0.5), 3), jnp.ones(2)
    >>> params, state = jaxkern.optim.step(tx, jnp.array([1.0, jnp.inf]), tx.init(params), params)
    >>> params.tolist(), state.total_notfinite.item()
    ([1.0, 1.0], 1)
    """
    stock, update = optax.apply_if_finite(inner, max_consecutive_errors), inner.update
    if not isinstance(update, OnePassUpdate):
        return stock

    def step(grads: Any, state: Any, params: Any, request: Request) -> tuple[Any, Any]:
        check_kind(state, "apply_if_finite", optax.ApplyIfFiniteState)
        norm, request = update.measured(grads, request)
        finite = jnp.isfinite(norm)
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(finite, state.total_notfinite, optax.safe_increment(state.total_notfinite))
        counts = request.unless_skipped(
            (in_a_row, finite, total), (state.notfinite_count, state.last_finite, state.total_notfinite)
        )
        request = request.skipping(~finite & (in_a_row <= max_consecutive_errors))
        result, inner_state = update.step(grads, state.inner_state, params, request)
        return result, optax.ApplyIfFiniteState(*counts, inner_state)

    return optax.GradientTransformationExtraArgs(stock.init, OnePassUpdate(step, update.norm))


def _over_groups(build: Build, groups: Iterable[Any], name: str, kind: Any) -> Transformation:
    """For a wrapper that gives each of `groups` some of the parameters."""
    stock, ours = build(with_extra_args), [tx.update for tx in groups if isinstance(tx.update, OnePassUpdate)]
    if not ours:
        return stock

    def step(grads: Any, state: Any, params: Any, request: Request) -> tuple[Any, Any]:
        check_kind(state, name, kind)
        return _through_optax(build, grads, state, params, request._replace(norm=None))

    return optax.GradientTransformationExtraArgs(stock.init, OnePassUpdate(step, ours[0].norm))


@dataclasses.dataclass(frozen=True)
class _Finished:
    """One parameter's result. It is no pytree, so optax hands it on as it would an update."""

    result: Any


def _through_optax(build: Build, grads: Any, state: Any, params: Any, request: Request) -> tuple[Any, Any]:
    """Lets optax's wrapper take the trees apart and join them, while each transformation inside gets the request."""

    def adapt(tx: Any) -> Transformation:
        def update(grads: Any, state: Any, params: Any = None, /, **extra_args: Any) -> tuple[Any, Any]:
            result, state = run(tx, grads, state, params, request._replace(extra_args=extra_args))
            return jax.tree.map(_Finished, result), state

        return optax.GradientTransformationExtraArgs(tx.init, update)

    def finish(leaf: Any, param: Any) -> Any:
        if isinstance(leaf, _Finished):
            return leaf.result
        return param if leaf is None and request.apply else request.finished(request.scaled(leaf), param)

    leaves, state = build(adapt).update(grads, state, params, **request.extra_args)
    return jax.tree.map(finish, leaves, params if request.apply else leaves, is_leaf=lambda x: x is None), state
