"""`Kernel`: what an op defines so that its GPU code works under JAX's transformations.

From the outside in, a call passes through: a derivative rule taken from the reference, the choice
of platform, a vmap rule, the partitioning over devices, and at last `Kernel.run`.
"""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._runtime import partition
from jaxkern._runtime.axes import Axes, Operands, present, restore
from jaxkern._runtime.backend import Backend, choose
from jaxkern._runtime.mosaic import Target

_MAX_GRID = 65535  # CUDA's limit on the grid axis that vmap adds.


class Kernel(abc.ABC):
    """A kernel with its reference. Subclasses are frozen dataclasses of static settings.

    Both take the same operands, of which any may be None, and return the same list of arrays.
    """

    @property
    def in_place(self) -> bool:
        """Whether it writes to its operands through refs, which vmap cannot batch."""
        return False

    @abc.abstractmethod
    def signature(self, *operands: Any) -> str:
        """Which axes are rows; see `jaxkern._runtime.axes`."""

    @abc.abstractmethod
    def run(self, target: Target, *operands: Any) -> list[jax.Array]:
        """Launches the kernel on one device's arrays, none of them empty."""

    @abc.abstractmethod
    def reference(self, *operands: Any) -> list[jax.Array]:
        """The same function in plain jnp."""

    def merge(self, results: list[jax.Array], over: tuple[str, ...]) -> list[jax.Array]:
        """Joins the results of devices that each had part of an axis which the results lack."""
        return lax.psum(results, over)

    def prepare(
        self, name: str, backend: Backend | None, operands: Operands, obstacle: str | None, drawback: str | None = None
    ) -> tuple[Backend, list[Any]]:
        """Chooses the mode for a call, as `backend.choose` does, and aligns its operands' shardings."""
        signature = self.signature(*operands)
        drawback = drawback or partition.drawback(signature, operands)
        return choose(name, backend, obstacle=obstacle, drawback=drawback), partition.align(signature, operands)

    def __call__(self, mode: Backend, *operands: Any) -> list[jax.Array]:
        """Runs in the mode that `backend.choose` returned."""
        if mode == "xla" or any(x.size == 0 for x in present(operands)):
            return self.reference(*operands)
        return _call(self, mode, *operands)


# jit makes equal calls share one trace and one lowered function, so equal layers compile one kernel.
@functools.partial(jax.jit, static_argnums=(0, 1))
@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _call(kernel: Kernel, mode: Backend, *operands: Any) -> list[jax.Array]:
    def run(*operands: Any) -> list[jax.Array]:
        results = _batchable(kernel, mode == "interpret", operands)
        if not any(map(partition.varying_axes, present(operands))):
            return results
        expected = jax.make_jaxpr(kernel.reference)(*operands).out_avals
        return [partition.vary(x, e.manual_axis_type.varying) for x, e in zip(results, expected, strict=True)]

    if mode == "auto":
        return lax.platform_dependent(*operands, cuda=run, default=kernel.reference)
    return run(*operands)


@_call.__wrapped__.defjvp  # type: ignore[attr-defined]
def _call_jvp(kernel: Kernel, mode: Backend, primals: Any, tangents: Any) -> Any:
    return _call(kernel, mode, *primals), jax.jvp(kernel.reference, primals, tangents)[1]


def _batchable(
    kernel: Kernel, interpret: bool, operands: Operands, groups: int = 0, vmapped: frozenset[str] = frozenset()
) -> list[jax.Array]:
    """Runs `kernel` once for each index of the first `groups` axes, which all operands share."""
    axes = Axes.parse(kernel.signature(*operands), operands, groups)
    holes = [None if x is None else True for x in operands]

    def local(copies: tuple[int, ...], *arrays: jax.Array) -> list[jax.Array]:
        return _run_groups(kernel, Target.of(interpret=interpret, copies=copies), groups, *restore(arrays, holes))

    @jax.custom_batching.custom_vmap
    def run(*arrays: jax.Array) -> list[jax.Array]:
        if not all(x.size for x in arrays):  # A vmap over nothing.
            reference = functools.reduce(lambda f, _: jax.vmap(f), range(groups), kernel.reference)
            return reference(*restore(arrays, holes))
        return partition.call(partition.Local(local, kernel.merge), axes, arrays, interpret=interpret, vmapped=vmapped)

    @run.def_vmap
    def _(size: int, batched: list[bool], *arrays: jax.Array) -> Any:
        # If only rows are batched, and nothing is summed over them, the batch is just more rows.
        as_rows = not groups and not any(axes.summed) and all(map(lambda b, s: s or not b, batched, axes.starred))
        arrays = tuple(
            x if is_batched or (as_rows and not starred) else lax.broadcast(x, (size,))
            for x, is_batched, starred in zip(arrays, batched, axes.starred, strict=True)
        )
        split = vmapped.union(*map(partition.leading_axes, arrays))
        results = _batchable(kernel, interpret, restore(arrays, holes), groups + (not as_rows), split)
        return results, [True] * len(results)

    return run(*present(operands))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_groups(kernel: Kernel, target: Target, groups: int, *operands: Any) -> list[jax.Array]:
    if not groups:
        return kernel.run(target, *operands)
    shape = present(operands)[0].shape[:groups]
    count = math.prod(shape)
    operands = jax.tree.map(lambda x: x.reshape(count, *x.shape[groups:]), operands)
    if not kernel.in_place:  # The groups run side by side, so each gets a part of the GPU.
        target = dataclasses.replace(target, sms=max(target.sms // count, 1))

    def one(operands: Any) -> list[jax.Array]:
        return kernel.run(target, *operands)

    if kernel.in_place:
        results = lax.map(one, operands)
    elif count > _MAX_GRID:
        results = lax.map(one, operands, batch_size=_MAX_GRID)
    else:
        results = jax.vmap(one)(operands)
    return [jnp.reshape(x, (*shape, *x.shape[1:])) for x in results]
