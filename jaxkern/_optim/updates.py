"""Adds updates to the parameters, where no optimizer's own pass does.

An optimizer of ours rounds its 16-bit parameters stochastically even if other links follow it, or optax's wrappers
hide it. Nothing but updates and state can come out of those. So its `init` marks its parameters, and the step finds
the marks in the jaxpr of the whole transformation's `init`.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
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

        def add(path: KeyPath, param: Any, update: Any) -> Any:
            if not is_gradient(update):
                return param
            if getattr(param, "dtype", None) not in rounding.DTYPES or root + path not in self._marked:
                return optax.apply_updates(param, update)
            return _add_stochastically(param, update, self._counts, *self._marked[root + path])

        return jax.tree.map_with_path(add, params, updates, is_leaf=lambda x: x is None)

    @functools.cached_property
    def _counts(self) -> list[jax.Array]:
        """The steps that the parts of the state have counted, which make the noise differ at each."""
        return [x for path, x in jax.tree.leaves_with_path(self.state) if keystr(path[-1:], simple=True) == "count"]

    @functools.cached_property
    def _marked(self) -> dict[KeyPath, tuple[np.uint32, np.uint32]]:
        """The seed and the number of each marked parameter."""
        try:
            jaxpr = jax.make_jaxpr(self.init)(self.params).jaxpr
        except Exception:  # Nothing obliges another library's `init` to be traceable.
            return {}
        paths = [path for path, _ in jax.tree.leaves_with_path(self.params)]
        marks = _marks(jaxpr, {var: i for i, var in enumerate(jaxpr.invars)})
        return {paths[i]: (np.uint32(seed % 2**32), np.uint32(i)) for i, seed in marks}


def _marks(jaxpr: Jaxpr, leaves: Mapping[Var, int]) -> Iterator[tuple[int, int]]:
    """The number and the seed of each marked leaf."""
    for equation in jaxpr.eqns:
        given = {i: leaves[var] for i, var in enumerate(equation.invars) if isinstance(var, Var) and var in leaves}
        if equation.primitive is primitives.jit_p:
            body = equation.params["jaxpr"].jaxpr
            yield from _marks(body, {body.invars[i]: leaf for i, leaf in given.items()})
        elif given and (name := str(equation.params.get("name"))).startswith(_MARK):
            yield given[0], int(name.removeprefix(_MARK))


@jax.jit
def _add_stochastically(
    param: jax.Array, update: jax.Array, counts: list[jax.Array], seed: np.uint32, leaf: jax.Array
) -> jax.Array:
    steps = sum((jnp.sum(count).astype(jnp.uint32) for count in counts), jnp.uint32(0))
    total = param.astype(jnp.float32) + update.astype(jnp.float32)
    # The leaves share one hash, since XLA would launch a kernel for each of their own.
    salt = rounding.salts(seed, steps, ~jnp.uint32(0)) + leaf * jnp.uint32(0x6C8E9CF5)
    bits = rounding.noise(rounding.element_numbers(total), salt)
    return rounding.round_stochastically(param.dtype, total, bits)
