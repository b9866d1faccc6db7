"""Adds updates to the parameters, where no optimizer's own pass does.

An optimizer of ours rounds its 16-bit parameters stochastically even if other links follow it, or optax's wrappers
hide it. Nothing but updates and state can come out of those. So its `init` marks its parameters, and the step finds
the marks in the jaxpr of the whole transformation's `init`.
"""

import dataclasses
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, Var, primitives
from jax.tree_util import KeyPath, keystr

from jaxkern._core import rounding
from jaxkern._core.precision import is_gradient

_MARK = "jaxkern rounds stochastically with seed "


def mark(params: Any, seed: object) -> None:
    for param in jax.tree.leaves(params):
        if isinstance(param, jax.core.Tracer) and param.dtype in rounding.DTYPES:
            checkpoint_name(param, f"{_MARK}{seed if isinstance(seed, int | np.integer) else 0}")


@dataclasses.dataclass(frozen=True)
class Updater:
    """For one step of the transformation that has this `init` and `state`."""

    init: optax.TransformInitFn
    state: Any
    params: Any

    def apply(self, params: Any, updates: Any, root: KeyPath) -> Any:
        """`optax.apply_updates` on the parameters at the path `root`."""

        @functools.cache
        def step_salt(seed: int) -> jax.Array:
            return rounding.step_salt(seed, sum((jnp.sum(count) for count in self._counts), jnp.int32(0)))

        def add(path: KeyPath, param: Any, update: Any) -> Any:
            if not is_gradient(update):
                return param
            if getattr(param, "dtype", None) not in rounding.DTYPES or root + path not in self._marked:
                return optax.apply_updates(param, update)
            seed, number = self._marked[root + path]  # The optimizer's own noise takes the numbers from 0 up.
            return _add_stochastically(param, update, rounding.Salts(step_salt(seed), rounding.leaf_salts([~number])))

        return jax.tree.map_with_path(add, params, updates, is_leaf=lambda x: x is None)

    @functools.cached_property
    def _counts(self) -> list[jax.Array]:
        """The steps that the parts of the state have counted, which make the noise differ at each."""
        return [x for path, x in jax.tree.leaves_with_path(self.state) if keystr(path[-1:], simple=True) == "count"]

    @functools.cached_property
    def _marked(self) -> dict[KeyPath, tuple[int, int]]:
        """The seed and the number of each marked parameter."""
        try:
            jaxpr = jax.make_jaxpr(self.init)(self.params).jaxpr
        except Exception:  # Nothing obliges another library's `init` to be traceable.
            return {}
        paths = [path for path, _ in jax.tree.leaves_with_path(self.params)]
        marks = _marks(jaxpr, ({i} for i in range(len(paths))))
        return {paths[i]: (seed, i) for i, seed in marks}


def _marks(jaxpr: Jaxpr, inputs: Iterable[set[int]]) -> Iterator[tuple[int, int]]:
    """The number and the seed of each marked parameter. `inputs` has the parameters that each input is made from."""
    sources = dict(zip(jaxpr.invars, inputs, strict=True))
    for equation in jaxpr.eqns:
        given = [sources.get(var, set()) if isinstance(var, Var) else set() for var in equation.invars]
        sources |= dict.fromkeys(equation.outvars, set().union(*given))  # `optax.flatten` joins them before the mark.
        if equation.primitive is primitives.jit_p:
            yield from _marks(equation.params["jaxpr"].jaxpr, given)
        elif (name := str(equation.params.get("name"))).startswith(_MARK):
            yield from ((i, int(name.removeprefix(_MARK))) for i in given[0])


@jax.jit
def _add_stochastically(param: jax.Array, update: jax.Array, salts: rounding.Salts) -> jax.Array:
    total = param.astype(jnp.float32) + update.astype(jnp.float32)
    bits = rounding.noise(rounding.element_numbers(total), salts.of(0))
    return rounding.round_stochastically(param.dtype, total, bits)
