"""Adam with its state in host memory, streamed through the GPU kernel a piece at a time."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.backend import requested
from jaxkern._core.checks import state_mismatch as mismatch
from jaxkern._core.rounding import Salts
from jaxkern._ops.adam import donation, launches
from jaxkern._ops.adam.reference import STATE, Coefficients, Leaf, Options
from jaxkern._ops.adam.rule import Adam
from jaxkern._ops.adam.state import Pieces, parts_of

# Elements in a piece. Three pieces are on the GPU at once: arriving, stepping and leaving.
# Saved state has this layout, so a change needs a migration.
PIECE = 1 << 24

_HOST, _DEVICE = jax.memory.Space.Host, jax.memory.Space.Device


class HostAdam(Adam):
    def _hold(self, make: Any, params: Any) -> Any:
        def hold(param: Any) -> Any:
            param = jnp.asarray(param)
            # One piece at a time, so that the whole state is never on the GPU.
            parts = [jax.device_put(make(_rows(param, rows)), _HOST) for rows in _cuts(param.shape)]
            return parts[0] if len(parts) == 1 or parts[0] is None else Pieces(tuple(parts))

        return jax.tree.map(hold, params)

    def _check_storage(self, path: str, leaf: Leaf) -> None:
        if (got := len(parts_of(leaf.mu))) != (expected := len(_cuts(leaf.gradient.shape))):
            raise mismatch(
                f"cpu_adamw keeps the state of {path} in {expected} pieces; got {got}. "
                "docs/optimizers.md shows how to convert adamw's state"
            )

    def launch(self, function: Callable[..., Any], *args: Any, after: Any = None) -> Any:
        """`function(backend, *args)`.

        JAX cannot lower the interpreter's ordered callbacks in a program that returns host memory. So
        the interpreter runs inside one plain callback, which waits for `after`: two must not run at once.
        """
        if requested(self.backend) != "interpret":
            return function(self.backend, *args)
        run = jax.jit(functools.partial(function, "interpret"))
        return jax.pure_callback(lambda _, *args: run(*args), run.eval_shape(*args), after, *args)

    def _step_leaves(
        self, options: Options, c: Coefficients, leaves: list[Leaf], decay: list[bool], salts: Salts | None
    ) -> list[Leaf]:
        c = c._replace(step_size=donation.pair_by_memory(c.step_size))
        # A job is one piece of one leaf. Sorted by size, the jobs keep both directions of the PCIe link equally busy.
        cuts = [_cuts(leaf.gradient.shape) for leaf in leaves]
        jobs = [(i, k) for i in range(len(leaves)) for k in range(len(cuts[i]))]
        state: dict[Any, dict[str, Any]] = {
            (i, k): {n: parts_of(x)[k] for n in STATE if (x := getattr(leaves[i], n)) is not None} for i, k in jobs
        }
        jobs.sort(key=lambda job: state[job]["mu"].size)
        params = [leaf.param for leaf in leaves]
        updates: list[Any] = [None] * len(leaves)
        new = None

        def step(i: int, k: int) -> None:
            nonlocal new
            rows = cuts[i][k]
            # Tied to the state's arrival, or XLA would copy out every piece's rows at the start.
            state[i, k], param, gradient = lax.optimization_barrier((state[i, k], params[i], leaves[i].gradient))
            piece = Leaf(param=_rows(param, rows), gradient=_rows(gradient, rows), **state[i, k])
            salt = salts and Salts(salts.step + 2 * k, salts.leaves[i : i + 1])  # A piece uses two consecutive salts.
            own = Coefficients(*(_rows(x, rows) if x.ndim else x for x in c.broadcast_to(gradient.shape)))

            def launch(backend: Any, c: Coefficients, piece: Leaf, salt: Any) -> Leaf:
                return launches.step(options, backend, c, [piece], [decay[i]], salt)[0]

            new = self.launch(launch, own, piece, salt, after=new)
            state[i, k] = {name: getattr(new, name) for name in state[i, k]}
            if options.apply:
                params[i] = _with_rows(param, rows, new.param)
                state[i, k], params[i] = lax.optimization_barrier((state[i, k], params[i]))
            else:
                whole = jnp.zeros_like(gradient, new.gradient.dtype) if updates[i] is None else updates[i]
                updates[i] = _with_rows(whole, rows, new.gradient)

        # XLA runs at most two copies at once. Barriers pair them up: one array arrives while another leaves.
        moved: list[tuple[Any, str]] = []
        for arriving, leaving in zip([*jobs, None, None], [None, None, *jobs], strict=True):
            for name in STATE:
                moves = [(job, to) for job, to in ((arriving, _DEVICE), (leaving, _HOST)) if name in state.get(job, ())]
                if not moves:
                    continue
                places = moved + [(job, name) for job, _ in moves]
                tied = lax.optimization_barrier([state[job][field] for job, field in places])
                for (job, field), x in zip(places, tied, strict=True):
                    state[job][field] = x
                for job, to in moves:
                    state[job][name] = jax.device_put(state[job][name], to)
                moved = [(job, name) for job, _ in moves]
            if arriving is not None:
                step(*arriving)

        def joined(i: int, name: str) -> Any:
            parts: Any = tuple(state[i, k].get(name) for k in range(len(cuts[i])))
            return Pieces(parts) if isinstance(getattr(leaves[i], name), Pieces) else parts[0]

        results = [Leaf(param=p) if options.apply else Leaf(gradient=u) for p, u in zip(params, updates, strict=True)]
        return [leaf._replace(**{name: joined(i, name) for name in STATE}) for i, leaf in enumerate(results)]


def _cuts(shape: tuple[int, ...]) -> list[slice | None]:
    """The rows of each piece of a leaf, or `[None]` for a leaf that stays whole."""
    size = math.prod(shape)
    if size <= PIECE or shape[0] == 1:
        return [None]
    rows = max(PIECE // (size // shape[0]), 1)
    return [slice(start, min(start + rows, shape[0])) for start in range(0, shape[0], rows)]


def _rows(x: Any, rows: slice | None) -> Any:
    return x if x is None or rows is None else x[rows]


def _with_rows(x: jax.Array, rows: slice | None, new: jax.Array) -> jax.Array:
    return new if rows is None else lax.dynamic_update_slice_in_dim(x, new, rows.start, axis=0)
