"""Traces a function of any arguments, static ones too."""

import functools
import sys
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Jaxpr


class Traced(NamedTuple):
    jaxpr: Jaxpr
    arrays: list[Any]  # Its arguments.
    results: Callable[[Sequence[jax.Array]], Any]  # Puts its results back among those that are not arrays.


def trace(thunk: Callable[[], Any], *, eager: bool) -> Traced:
    """Traces a function of no arguments. What it closes over is left as it is, so nothing has to be declared static.

    In an eager call, arrays on a device are data rather than constants, and become arguments as tracers do.
    """
    others: list[Any] = []
    trees = []

    def flat() -> list[Any]:
        leaves, tree = jax.tree.flatten(thunk())
        trees.append(tree)
        others.extend(None if isinstance(leaf, jax.core.Tracer) else leaf for leaf in leaves)
        return [leaf for leaf in leaves if isinstance(leaf, jax.core.Tracer)]

    def results(arrays: Sequence[jax.Array]) -> Any:
        remaining = iter(arrays)
        return jax.tree.unflatten(trees[0], [next(remaining) if other is None else other for other in others])

    jaxpr = jax.make_jaxpr(flat)()
    closed_over = dict(zip(jaxpr.constvars, jaxpr.consts, strict=True))
    traced = {var: x for var, x in closed_over.items() if isinstance(x, jax.Array if eager else jax.core.Tracer)}
    known = {var: x for var, x in closed_over.items() if var not in traced}
    jaxpr = jaxpr.replace(constvars=list(known), consts=list(known.values()), invars=list(traced))
    return Traced(jaxpr, list(traced.values()), results)


def trace_abstractly(fun: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Jaxpr, list[Any]]:
    """The jaxpr of a call on copies of its arguments, and the arrays and `ShapeDtypeStruct`s among those."""
    fun, args, kwargs = unbound(fun, args, kwargs)
    nnx = sys.modules.get("flax.nnx")
    leaves, tree = jax.tree.flatten(nnx.to_tree((fun, args, kwargs)) if nnx else (fun, args, kwargs))
    arrays = {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}

    def flat(*tracers: Any) -> list[Any]:
        given = dict(zip(arrays, tracers, strict=True))
        call = jax.tree.unflatten(tree, [given.get(i, leaf) for i, leaf in enumerate(leaves)])
        fun, args, kwargs = call = nnx.from_tree(call) if nnx else call
        result = fun(*args, **kwargs)
        return [x for x in jax.tree.leaves((result, call)) if isinstance(x, jax.core.Tracer)]

    return jax.make_jaxpr(flat)(*arrays.values()), list(arrays.values())


def unbound(fun: Any, args: Any, kwargs: Any) -> tuple[Any, Any, Any]:
    """What a method or a partial is bound to may have state, so it has to be among the arguments."""
    if type(fun) is functools.partial:
        return unbound(fun.func, (*fun.args, *args), fun.keywords | kwargs)
    return (fun.__func__, (fun.__self__, *args), kwargs) if isinstance(fun, types.MethodType) else (fun, args, kwargs)
