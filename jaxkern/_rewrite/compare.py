"""Runs a function as written and as `accelerate` rewrites it, and measures how far rounding alone can part the two."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, jaxpr_as_fun, jaxprs_in_params

from jaxkern._rewrite.accelerate import Accelerated, on_any_platform

type Arrays = dict[str, Any]  # By a name that tells the user which it is.

_NUDGED_RUNS = 3


class Runs(NamedTuple):
    """Each run has the results, the state that the function changed, and the gradients."""

    rewritten: Arrays
    written: Arrays
    nudged: list[Arrays]  # Of the written function, on inputs that differ in their last bit.
    dtype: np.dtype  # The least precise that the function computes in, which is the dtype of that last bit.


def run(fun: Callable[..., Any], args: Any, kwargs: Any, *, like: Accelerated) -> Runs:
    """Runs on copies, so the arguments and any Refs stay as they are."""
    written = _Program(lambda fun: fun, fun, args, kwargs)
    with on_any_platform(True):
        rewritten = _Program(like.around, fun, args, kwargs)
    rng = np.random.default_rng(0)
    cotangents = {name: rng.standard_normal(y.shape).astype(y.dtype) for name, y in written.float_results.items()}
    if not written.has_gradients(cotangents):
        cotangents = {}
    own = set(_float_dtypes(written.jaxpr))
    dtypes = {jnp.dtype(jnp.float64), *(dtype for dtype in own if dtype.itemsize > 1)}
    if like.precision:
        dtypes |= set(_float_dtypes(rewritten.jaxpr)) - own
    dtype = max(dtypes, key=lambda each: float(jnp.finfo(each).eps))

    def nudged(x: Any) -> Any:
        """Whole numbers stay, as masks and labels may be among them."""
        if not _is_float(x) or not x.ndim:
            return x
        steps = rng.integers(2, size=x.shape)
        steps = (steps - 0.5) / 2 if dtype.itemsize == 1 else steps  # A whole bit of fp8 would hide real faults.
        moved = x * (1 - float(jnp.finfo(dtype).eps) * steps).astype(x.dtype)
        return jnp.where(x == jnp.round(x), x, moved)

    return Runs(
        rewritten=rewritten.run(cotangents),
        written=written.run(cotangents),
        nudged=[written.run(cotangents, nudged) for _ in range(_NUDGED_RUNS)],
        dtype=dtype,
    )


class _Program:
    """A call of `wrap(fun)`, traced as a function of the arrays in `fun` and its arguments."""

    def __init__(self, wrap: Callable[..., Any], fun: Callable[..., Any], args: Any, kwargs: Any) -> None:
        given, tree = jax.tree.flatten_with_path({"fun": fun, "args": args, "kwargs": kwargs})
        self.inputs = {_name(path): jnp.asarray(x) for path, x in given if isinstance(x, jax.Array | np.ndarray)}

        def traced(inputs: Arrays) -> tuple[Arrays, Arrays]:
            call = jax.tree.unflatten(tree, [inputs.get(_name(path), x) for path, x in given])
            results = _arrays({"result": wrap(call["fun"])(*call["args"], **call["kwargs"])})
            return results, {f"the new {name}": x for name, x in _arrays(call).items() if x is not inputs.get(name)}

        jaxpr, shapes = jax.make_jaxpr(traced, return_shape=True)(self.inputs)
        self.jaxpr, self.output_tree = jaxpr, jax.tree.structure(shapes)
        self.float_results = {name: y for name, y in shapes[0].items() if _is_float(y)}
        self.refs = {i for i, x in enumerate(jaxpr.consts) if isinstance(x, jax.Ref)}
        self.consts = [x[...] if i in self.refs else x for i, x in enumerate(jaxpr.consts)]
        self.compiled = jax.jit(self._with_gradients)

    def has_gradients(self, cotangents: Arrays) -> bool:
        """JAX cannot differentiate every program, such as one with a `while_loop`."""
        with contextlib.suppress(ValueError, TypeError, NotImplementedError):
            self.compiled.trace(self.consts, self.inputs, cotangents)
            return True
        return False

    def run(self, cotangents: Arrays, change: Callable[[Any], Any] = lambda x: x) -> Arrays:
        return jax.device_get(self.compiled(*jax.tree.map(change, (self.consts, self.inputs)), cotangents))

    def _with_gradients(self, consts: list[Any], inputs: Arrays, cotangents: Arrays) -> Arrays:
        consts = [jax.new_ref(x) if i in self.refs else x for i, x in enumerate(consts)]
        open_jaxpr = self.jaxpr.replace(constvars=[], consts=[], invars=[*self.jaxpr.constvars, *self.jaxpr.invars])

        def evaluated(floats: Arrays) -> tuple[Arrays, Arrays]:
            outputs = jaxpr_as_fun(open_jaxpr)(*consts, *jax.tree.leaves(inputs | floats))
            results, state = jax.tree.unflatten(self.output_tree, outputs)
            return {name: results[name] for name in cotangents}, results | state

        floats = {name: x for name, x in inputs.items() if cotangents and _is_float(x)}
        differentiated, pullback, found = jax.vjp(evaluated, floats, has_aux=True)
        (gradients,) = pullback(jax.tree.map(lambda y, dy: jnp.zeros_like(y) + dy, differentiated, cotangents))
        found |= {f"the gradient of {name}": x for name, x in gradients.items()}
        found |= {f"Ref {n}": consts[i][...] for n, i in enumerate(sorted(self.refs))}
        return {name: jax.random.key_data(x) if _is_key(x) else x for name, x in found.items()}


def _arrays(tree: Any) -> Arrays:
    return {_name(path): x for path, x in jax.tree.leaves_with_path(tree) if isinstance(x, jax.Array | np.ndarray)}


def _name(path: Any) -> str:
    return path[0].key + jax.tree_util.keystr(path[1:])


def _is_float(x: Any) -> bool:
    return hasattr(x, "dtype") and jnp.issubdtype(x.dtype, jnp.floating)


def _is_key(x: Any) -> bool:
    return jnp.issubdtype(jax.typeof(x).dtype, jax.dtypes.prng_key)


def _float_dtypes(jaxpr: Jaxpr) -> Iterator[np.dtype]:
    for eqn in jaxpr.eqns:
        avals: list[Any] = [var.aval for var in (*eqn.invars, *eqn.outvars)]
        yield from (aval.dtype for aval in avals if _is_float(aval))
        for inner in jaxprs_in_params(eqn.params):
            yield from _float_dtypes(inner)
