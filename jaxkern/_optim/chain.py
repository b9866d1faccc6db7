"""`optax.chain`, which hands the step's request on to each link."""

from collections.abc import Callable

import jax
import optax
from jax.extend.core import Var
from jax.tree_util import KeyPath

from jaxkern._optim import clipping
from jaxkern._optim.protocol import PyTree, Request, as_optax, run, stepper_of, with_extra_args


def chain(*args: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """`optax.chain`, which keeps `step`'s one-pass path if the last link has one.

    An `optax.clip_by_global_norm` just before a link of ours becomes part of its pass.

    >>> import jax.numpy as jnp, optax, jaxkern.optim
    >>> tx = jaxkern.optim.chain(optax.add_decayed_weights(0.1), jaxkern.optim.adam(0.5))  # L2 decay
    >>> params = jnp.ones(2)
    >>> jaxkern.optim.step(tx, jnp.zeros(2), tx.init(params), params)[0].round(3).tolist()
    [0.5, 0.5]
    """
    stock, steppers = optax.chain(*map(with_extra_args, args)), list(map(stepper_of, args))
    if not (ours := [each for each in steppers if each]):
        return stock
    limits = {i: clipping.limit_of(args[i]) for i, following in enumerate(steppers[1:]) if following}

    def take_step(grads: PyTree, state: PyTree, params: PyTree, request: Request) -> tuple[PyTree, PyTree]:
        if len(state) != len(args):
            raise ValueError(f"opt_state must have one part for each of the {len(args)} links; got {len(state)}")
        new_state = list(state)
        rounded: set[KeyPath] = set()  # Once an optimizer has rounded some updates, every later link is checked.
        for i, link in enumerate(args):
            if (limit := limits.get(i)) is not None and not rounded:
                norm, request = clipping.measure(ours[-1].launch, grads, request)
                request = request.times(clipping.factor(norm, "max_norm", limit))
            elif i == len(args) - 1 and not rounded:
                result, new_state[i] = run(link, grads, state[i], params, request)
                return result, tuple(new_state)
            else:
                own = request._replace(apply=False, rounded=rounded)
                grads, new_state[i] = _run_checked(link, grads, state[i], params, own, frozenset(rounded))
                request = request._replace(factor=None, norm=None)
                if request.rounded is not None:
                    request.rounded.update(rounded)
        return request.finished(grads, params), tuple(new_state)

    return as_optax(stock.init, take_step, ours[-1].launch)


def _run_checked(
    link: optax.GradientTransformation,
    updates: PyTree,
    state: PyTree,
    params: PyTree,
    request: Request,
    rounded: frozenset[KeyPath],
) -> tuple[PyTree, PyTree]:
    """Runs a link. It may pass on the `rounded` updates, or drop them to freeze a parameter, but not change them."""

    def watched(updates: PyTree) -> list[jax.Array]:
        return [x for path, x in jax.tree.leaves_with_path(updates) if path in rounded]

    def trial(updates: PyTree, state: PyTree, params: PyTree) -> tuple[list[jax.Array], list[jax.Array]]:
        new, _ = run(link, updates, state, params, request._replace(skip=None, rounded=None))
        return watched(updates), watched(new)

    new, new_state = run(link, updates, state, params, request)
    if list(map(id, watched(new))) != list(map(id, watched(updates))) and _changes(trial, updates, state, params):
        raise ValueError(
            "master_weights and stochastic_rounding=True decide the new 16-bit parameters, but a later link of this "
            "chain changes the updates, which would then round away. Move that link before the optimizer, put its "
            "factor into learning_rate, or leave both options out."
        )
    return new, new_state


def _changes(trial: Callable[..., tuple[list[jax.Array], list[jax.Array]]], *args: PyTree) -> bool:
    """Whether any array of `trial`'s second list is neither its twin in the first, nor a constant."""
    try:
        with jax.disable_jit():  # A jitted link would hide that it only passes an array on.
            jaxpr, (before, _) = jax.make_jaxpr(trial, return_shape=True)(*args)
    except jax.errors.JAXTypeError:  # The link runs only eagerly, and there it has made new arrays.
        return True
    variable = set(jaxpr.jaxpr.invars)
    for equation in jaxpr.eqns:
        if any(isinstance(var, Var) and var in variable for var in equation.invars):
            variable.update(equation.outvars)
    pairs = zip(jaxpr.jaxpr.outvars, jaxpr.jaxpr.outvars[len(before) :], strict=False)
    return any(new is not old and isinstance(new, Var) and new in variable for old, new in pairs)
