"""Checks on the links around our Adam, which would otherwise spoil its steps in silence.

optax tells a link nothing of its neighbours, so they are read from the frames of the chains that are calling.
"""

import inspect
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import optax
from jax.extend.core import Var

from jaxkern._ops.adam import callers

_CHAIN = inspect.unwrap(optax.chain(optax.identity()).update).__code__
_NAMED_CHAIN = inspect.unwrap(optax.named_chain().update).__code__


class Chain(NamedTuple):
    """A chain in the middle of its update. Each link is an update function and its state."""

    earlier: Sequence[tuple[Callable[..., Any], Any]]
    later: Sequence[tuple[Callable[..., Any], Any]]
    updates: Any
    params: Any
    extra_args: dict[str, Any]


def enclosing() -> Iterator[Chain]:
    """Each `optax.chain`, `optax.named_chain` or `optim.chain` that the caller runs in."""
    for frame in callers.frames():
        # `_changes` runs links on trial. If one is another Adam of ours, it must not try that same chain again.
        if frame.f_code is _changes.__code__:
            return
        if frame.f_code is run_link.__code__:
            yield frame.f_locals["chain"]
        elif frame.f_code in (_CHAIN, _NAMED_CHAIN):
            names = frame.f_locals
            if frame.f_code is _CHAIN:
                links = list(zip(names["update_fns"], names["state"], strict=True))
            else:
                links = [(tx.update, names["state"][name]) for name, tx in names["transforms"]]
            at = len(names["new_state"])
            yield Chain(links[:at], links[at + 1 :], names["updates"], names["params"], names["extra_args"])


def run_link(update: Callable[..., Any], state: Any, chain: Chain) -> Any:
    """Runs a link of `optim.chain`, in a frame that `enclosing` can read."""
    return update(chain.updates, state, chain.params, **chain.extra_args)


def refuse_later_links(rounded: Sequence[Any]) -> None:
    """Raises if a later link would change the updates of the parameters in `rounded`, which Adam has rounded."""
    if any(_changes(chain, chain.later, rounded) for chain in enclosing()):
        raise ValueError(
            "master_weights and stochastic_rounding decide the new 16-bit parameters, but a later link of this chain "
            "changes the updates, which would then round away. Move that link before Adam, or put its factor into "
            "learning_rate, as a schedule or through optax.inject_hyperparams."
        )


def warn_of_earlier_links(chains: Sequence[Chain], params: Sequence[Any]) -> None:
    """Warns if a link works on the gradients of `params` before Adam divides them by the loss scale."""
    if any(_changes(chain, chain.earlier, params) for chain in chains):
        warnings.warn(
            "links before Adam see gradients that are still multiplied by loss_scale, so a limit or a weight decay "
            "there is off by that factor. Use Adam's own max_grad_norm and weight_decay, which come after unscaling.",
            stacklevel=2,
        )


def _changes(chain: Chain, links: Sequence[tuple[Callable[..., Any], Any]], params: Sequence[Any]) -> bool:
    """Whether `links` do anything to the updates of `params` but pass them on, or drop them to freeze a parameter."""
    if not links:
        return False
    structure: Any
    updates, structure = jax.tree.flatten(chain.updates, is_leaf=lambda x: x is None)
    ids = set(map(id, params))
    theirs = [] if chain.params is None else structure.flatten_up_to(chain.params)
    # A wrapper such as `optax.masked` hands on the same arrays. If some other has hidden them, watch every leaf.
    watched = [i for i, param in enumerate(theirs) if id(param) in ids] or range(len(updates))

    def run(*updates: jax.Array) -> list[Any]:
        tree = structure.unflatten(updates)
        for update, state in links:
            tree, _ = update(tree, state, chain.params, **chain.extra_args)
        leaves = structure.flatten_up_to(tree)
        return [leaves[i] for i in watched]

    try:
        jaxpr = jax.make_jaxpr(run)(*updates).jaxpr
    except jax.errors.JAXTypeError:  # A link that runs only eagerly, such as one that prints.
        return False
    computed: set[Any] = set()
    given = set(jaxpr.invars)
    for equation in jaxpr.eqns:
        if any(isinstance(var, Var) and (var in given or var in computed) for var in equation.invars):
            computed.update(equation.outvars)
    return any(isinstance(var, Var) and var in computed for var in jaxpr.outvars)
