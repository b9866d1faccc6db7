"""optax's wrappers, with its arguments and its state, that keep the one pass."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jaxkern import _compat
from jaxkern._core import checks
from jaxkern._core.backend import Backend
from jaxkern._core.precision import is_narrow
from jaxkern._optim import clipping
from jaxkern._optim.protocol import Launch, PyTree, Request, as_optax, run, stepper_of, with_extra_args

type Transformation = optax.GradientTransformationExtraArgs
type Adapt = Callable[[optax.GradientTransformation], Transformation]
type Build = Callable[[Adapt], Transformation]  # Builds one of optax's wrappers, and adapts each transformation in it.


def partition(
    transforms: Mapping[Hashable, optax.GradientTransformation],
    param_labels: PyTree,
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

    def build(adapt: Adapt) -> Transformation:
        groups = {label: adapt(tx) for label, tx in transforms.items()}
        return optax.partition(groups, param_labels, mask_compatible_extra_args=mask_compatible_extra_args)

    return _over_groups(build, transforms.values(), "partition", optax.PartitionState)


def masked(
    inner: optax.GradientTransformation, mask: PyTree, *, mask_compatible_extra_args: bool = False
) -> Transformation:
    """`optax.masked`. As there, the gradient of a parameter outside the mask becomes its update, unchanged.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.masked(jaxkern.optim.adam(0.5), [True, False]), [jnp.ones(()), jnp.ones(())]
    >>> [round(x.item(), 3) for x in jaxkern.optim.step(tx, params, tx.init(params), params)[0]]
    [0.5, 2.0]
    """

    def build(adapt: Adapt) -> Transformation:
        return optax.masked(adapt(inner), mask, mask_compatible_extra_args=mask_compatible_extra_args)

    return _over_groups(build, [inner], "masked", optax.MaskedState)


def inject_hyperparams(
    inner_factory: Callable[..., optax.GradientTransformation],
    static_args: str | Iterable[str] = (),
    hyperparam_dtype: DTypeLike | None = None,
) -> Callable[..., Transformation]:
    """`optax.inject_hyperparams`: keeps the factory's numeric arguments in the state, to be read or changed there.

    Those of our own optimizers are float32 even beside 16-bit parameters: in bfloat16, 0.999 would be 1.

    >>> import jax.numpy as jnp, jaxkern.optim
    >>> tx, params = jaxkern.optim.inject_hyperparams(jaxkern.optim.adam)(0.5), jnp.ones(2)
    >>> params, state = jaxkern.optim.step(tx, params, tx.init(params), params)
    >>> params.round(3).tolist(), state.hyperparams["learning_rate"].item()
    ([0.5, 0.5], 0.5)
    """
    static = {static_args} if isinstance(static_args, str) else set(static_args)
    static |= {"moment_bits"} & inspect.signature(inner_factory).parameters.keys()
    is_ours = getattr(getattr(inner_factory, "func", inner_factory), "__module__", None) == "jaxkern.optim"

    @functools.wraps(optax.inject_hyperparams(inner_factory, static))
    def factory(*args: Any, **kwargs: Any) -> Transformation:
        def build(params: PyTree, adapt: Adapt) -> Transformation:
            widens = is_ours and hyperparam_dtype is None and all(map(is_narrow, jax.tree.leaves(params)))
            dtype = jnp.float32 if widens else hyperparam_dtype or _compat.hyperparameter_dtype(params)
            adapted = functools.wraps(inner_factory)(lambda **arguments: adapt(inner_factory(**arguments)))
            return optax.inject_hyperparams(adapted, static, dtype)(*args, **kwargs)

        def take_step(grads: PyTree, state: PyTree, params: PyTree, request: Request) -> tuple[PyTree, PyTree]:
            check_kind(state, "inject_hyperparams", optax.InjectStatefulHyperparamsState)
            result, new = _through_optax(functools.partial(build, params), grads, state, params, request)
            if is_ours:  # A saved run may hold them in 16 bits.
                new = new._replace(hyperparams=optax.tree.cast_like(new.hyperparams, state.hyperparams))
            own = request.unless_skipped(*(each._replace(inner_state=None) for each in (new, state)))
            return result, own._replace(inner_state=new.inner_state)

        build(None, with_extra_args)  # Refuses wrong arguments at once, as optax does.
        launch = launch_on(kwargs.get("backend"))
        return as_optax(lambda params: build(params, with_extra_args).init(params), take_step, launch)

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
    stock, stepper = optax.apply_if_finite(inner, max_consecutive_errors), stepper_of(inner)
    if not stepper:
        return stock

    def take_step(grads: PyTree, state: PyTree, params: PyTree, request: Request) -> tuple[PyTree, PyTree]:
        check_kind(state, "apply_if_finite", optax.ApplyIfFiniteState)
        norm, request = clipping.measure(stepper.launch, grads, request)
        finite = jnp.isfinite(norm)
        in_a_row = jnp.where(finite, 0, optax.safe_increment(state.notfinite_count))
        total = jnp.where(finite, state.total_notfinite, optax.safe_increment(state.total_notfinite))
        counts = request.unless_skipped(
            (in_a_row, finite, total), (state.notfinite_count, state.last_finite, state.total_notfinite)
        )
        request = request.skipping(~finite & (in_a_row <= max_consecutive_errors))
        result, inner_state = stepper.take_step(grads, state.inner_state, params, request)
        return result, optax.ApplyIfFiniteState(*counts, inner_state)

    return as_optax(stock.init, take_step, stepper.launch)


def check_kind(state: PyTree, wrapper: str, kind: Any) -> None:
    """For a wrapper whose state is the named tuple `kind`. Checkpoints may restore it as another class."""
    if not all(hasattr(state, field) for field in kind._fields):
        raise checks.state_mismatch(f"{wrapper} gives a {kind.__name__} where this has a {type(state).__name__}")


def launch_on(backend: Backend | None) -> Launch:
    return lambda function, *args: function(backend, *args)


def _over_groups(build: Build, groups: Iterable[optax.GradientTransformation], name: str, kind: Any) -> Transformation:
    """For a wrapper that gives each of `groups` some of the parameters."""
    stock, ours = build(with_extra_args), list(filter(None, map(stepper_of, groups)))
    if not ours:
        return stock

    def take_step(grads: PyTree, state: PyTree, params: PyTree, request: Request) -> tuple[PyTree, PyTree]:
        check_kind(state, name, kind)
        return _through_optax(build, grads, state, params, request._replace(norm=None))

    return as_optax(stock.init, take_step, ours[0].launch)


@dataclasses.dataclass(frozen=True)
class _Finished:
    """One parameter's result. It is no pytree, so optax hands it on as it would an update."""

    result: jax.Array


def _through_optax(build: Build, grads: PyTree, state: PyTree, params: PyTree, request: Request) -> tuple[Any, Any]:
    """Lets optax's wrapper take the trees apart and join them, while each transformation inside gets the request."""

    def adapt(tx: optax.GradientTransformation) -> Transformation:
        def update(grads: PyTree, state: PyTree, params: PyTree = None, /, **extra_args: Any) -> tuple[Any, Any]:
            result, state = run(tx, grads, state, params, request._replace(extra_args=extra_args))
            return jax.tree.map(_Finished, result), state

        return optax.GradientTransformationExtraArgs(tx.init, update)

    def finish(path: KeyPath, leaf: PyTree, param: PyTree) -> PyTree:
        return leaf.result if isinstance(leaf, _Finished) else request.finished(request.scaled(leaf), param, path)

    leaves, state = build(adapt).update(grads, state, params, **request.extra_args)
    others = params if request.apply else leaves
    return jax.tree.map_with_path(finish, leaves, others, is_leaf=lambda x: x is None), state
