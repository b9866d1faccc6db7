"""Takes the preparation of attention's masks out of loops and checkpoints, so that all layers and passes share it."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxpr_as_fun

from jaxkern._ops.attention import masks
from jaxkern._rewrite.graph.evaluate import Evaluator
from jaxkern._rewrite.graph.graph import holds, is_ours

type Arrays = tuple[jax.Array, ...]

# Work that must not be done twice, or whose result a checkpoint is there to forget.
_HEAVY = {"dot_general", "conv_general_dilated", "custom_vjp_call", "scan", "while", "random_bits", "jaxkern"}


class Hoisted(NamedTuple):
    """`outside` takes a body's first arguments. `inside` takes its results, and then all of the body's arguments."""

    outside: Callable[..., list[jax.Array]]
    inside: Callable[..., list[jax.Array]]


# Equal layers share the two functions, so that JAX shares their traces.
_splits: weakref.WeakKeyDictionary[Jaxpr, dict[int, Hoisted | None]] = weakref.WeakKeyDictionary()


def split(body: Jaxpr, fixed: int) -> Hoisted | None:
    """None unless the body prepares a mask from its first `fixed` arguments alone."""
    known = _splits.setdefault(body, {})
    if fixed not in known:
        known[fixed] = _split(body, fixed)
    return known[fixed]


def _split(body: Jaxpr, fixed: int) -> Hoisted | None:
    known, light = {*body.constvars, *body.invars[:fixed]}, []
    for eqn in body.eqns:
        if all(x in known for x in eqn.invars if isinstance(x, Var)) and not eqn.effects and not holds(eqn, _HEAVY):
            light.append(eqn)
            known.update(eqn.outvars)
    if not (prepared := set(map(id, filter(_prepares, light)))):
        return None
    results = [x for eqn in light if id(eqn) in prepared for x in eqn.outvars]
    needed, before = set(results), []
    for eqn in reversed(light):
        if needed.intersection(eqn.outvars):
            before.append(eqn)
            needed.update(x for x in eqn.invars if isinstance(x, Var))
    names = body.debug_info.with_unknown_names()
    outside = body.replace(invars=body.invars[:fixed], outvars=results, eqns=before[::-1], debug_info=names)
    rest = [eqn for eqn in body.eqns if id(eqn) not in prepared]
    inside = body.replace(invars=[*results, *body.invars], eqns=rest, debug_info=names)
    return Hoisted(jaxpr_as_fun(outside.replace(effects=frozenset())), jaxpr_as_fun(inside))


def around_checkpoint(params: dict[str, Any]) -> Evaluator | None:
    body = params["jaxpr"]
    if params.get("differentiated") or body.effects or not (hoisted := split(body, len(body.invars))):
        return None

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        prepared, prevents = hoisted.outside(*arrays), params.get("prevent_cse", True)
        prevents = prevents if isinstance(prevents, bool) else (*[False] * len(prepared), *prevents)
        return jax.checkpoint(hoisted.inside, prevent_cse=prevents, policy=params["policy"])(*prepared, *arrays)

    return run


def around_scan(params: dict[str, Any]) -> Evaluator | None:
    fixed, carried, _ = map(len, params["ft_in"].unpack())
    if params["jaxpr"].effects or not (hoisted := split(params["jaxpr"], fixed)):
        return None

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        prepared = hoisted.outside(*arrays[:fixed])

        def step(carry: Arrays, slices: Arrays) -> tuple[Arrays, Arrays]:
            results = tuple(hoisted.inside(*prepared, *arrays[:fixed], *carry, *slices))
            return results[:carried], results[carried:]

        options = {key: params[key] for key in ("length", "reverse", "unroll")}
        carry, stacked = lax.scan(step, arrays[fixed : fixed + carried], arrays[fixed + carried :], **options)
        return [*carry, *stacked]

    return run


def _prepares(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "jit" and is_ours(eqn) and eqn.params["name"] == masks.prepare.__name__  # type: ignore[attr-defined]
