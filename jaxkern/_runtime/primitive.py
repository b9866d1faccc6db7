"""The JAX primitive that stands for a kernel in a traced program.

Its types and derivatives come from the kernel's reference, and vmap adds an axis to it. Only when the
program is lowered, and the platform and the mesh are known, does it become a launch or the reference.
A `custom_jvp` could not do this job: `scan` drops that rule when it linearises its body.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import export, lax
from jax.experimental import io_callback
from jax.extend.core import Primitive, no_effects
from jax.interpreters import ad, batching, mlir

from jaxkern._runtime import partition
from jaxkern._runtime.axes import Axes, Operands, present, restore
from jaxkern._runtime.backend import Backend
from jaxkern._runtime.mosaic import Target

_MAX_GRID = 65535  # CUDA's limit on the grid axis that vmap adds.

kernel_p = Primitive("jaxkern")
kernel_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Call:
    """The primitive's settings.

    Attributes:
        kernel: A `Kernel`.
        backend: Any but "xla".
        holes: None for each operand that is None.
        vmap_axes: How many leading axes vmap has added to every operand and result.
    """

    kernel: Any
    backend: Backend
    holes: tuple[bool | None, ...]
    vmap_axes: int = 0

    def bind(self, *arrays: jax.Array) -> list[jax.Array]:
        return kernel_p.bind(*arrays, call=self, asks_for_devices=partition.device_request(arrays))

    def axes(self, arrays: Sequence[jax.Array]) -> Axes:
        operands = restore(arrays, self.holes)
        return Axes.parse(self.kernel.signature(*operands), operands, self.vmap_axes)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        reference = functools.reduce(lambda f, _: jax.vmap(f), range(self.vmap_axes), self.kernel.reference)
        return reference(*restore(arrays, self.holes))

    def launch(self, *arrays: jax.Array) -> list[jax.Array]:
        interpret = self.backend == "interpret"

        def on_one_device(copies: tuple[int, ...], *shards: jax.Array) -> list[jax.Array]:
            target = Target.of(interpret=interpret, copies=copies)
            return _run_groups(self.kernel, target, self.vmap_axes, *restore(shards, self.holes))

        local = partition.Local(on_one_device, self.kernel.merge)
        return partition.call(local, self.axes(arrays), arrays, interpret=interpret)


# jit makes equal calls share one trace and one lowered function, so equal layers compile one kernel.
@functools.partial(jax.jit, static_argnums=(0, 1))
def bind(kernel: Any, backend: Backend, operands: Operands) -> list[jax.Array]:
    return Call(kernel, backend, tuple(None if x is None else True for x in operands)).bind(*present(operands))


def symbolic_obstacle(arrays: Sequence[Any]) -> str | None:
    for x in arrays:
        if any(map(export.is_symbolic_dim, x.shape)):
            return f"a kernel is built for one shape, and {x.shape} is symbolic"
    return None


@kernel_p.def_impl
def _run_eagerly(*arrays: jax.Array, call: Call, **_: Any) -> list[jax.Array]:
    with jax.disable_jit(False):
        return jax.jit(Call.bind, static_argnums=0)(call, *arrays)


@kernel_p.def_effectful_abstract_eval
def _result_types(*avals: Any, call: Call, **_: Any) -> tuple[Any, Any]:
    effects = no_effects
    if call.backend == "interpret":  # The interpreter is made of ordered callbacks.
        effects = jax.make_jaxpr(lambda: io_callback(print, None, ordered=True))().effects
    return jax.make_jaxpr(call.reference)(*avals).out_avals, effects


def _jvp(primals: Sequence[jax.Array], tangents: Sequence[Any], *, call: Call, **_: Any) -> Any:
    # An operand with no tangent is held constant. A tangent of zeros could meet an infinity and give NaN.
    moving = {i: tangent for i, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero)}

    def reference(changed: dict[int, jax.Array]) -> list[jax.Array]:
        return call.reference(*(changed.get(i, x) for i, x in enumerate(primals)))

    return call.bind(*primals), jax.jvp(reference, [{i: primals[i] for i in moving}], [moving])[1]


def _vmap(axis: Any, arrays: Sequence[jax.Array], dims: Sequence[int | None], *, call: Call, **_: Any) -> Any:
    if all(dim is None for dim in dims):
        results = call.bind(*arrays)
        return results, [None] * len(results)
    axes = call.axes([x if dim is None else _without(x, dim) for x, dim in zip(arrays, dims, strict=True)])
    # If only rows are batched, and nothing is summed over them, the batch is just more rows.
    only_rows = all(starred or dim is None for dim, starred in zip(dims, axes.starred, strict=True))
    as_rows = only_rows and not call.vmap_axes and not any(axes.summed)
    arrays = [
        x if as_rows and not starred else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim, starred in zip(arrays, dims, axes.starred, strict=True)
    ]
    results = dataclasses.replace(call, vmap_axes=call.vmap_axes + (not as_rows)).bind(*arrays)
    return results, [0] * len(results)


def _without(x: jax.Array, dim: int) -> Any:
    return jax.ShapeDtypeStruct(x.shape[:dim] + x.shape[dim + 1 :], x.dtype)


def _lowering(on_cuda: bool) -> Callable[..., Any]:
    def lower(ctx: Any, *values: Any, call: Call, **_: Any) -> Any:
        # vmap can make a shape empty or symbolic after the op has chosen its backend.
        obstacle = symbolic_obstacle(ctx.avals_in) or partition.export_obstacle(ctx)
        if obstacle and call.backend != "auto":
            raise ValueError(f'backend "{call.backend}" cannot be exported here: {obstacle}. Use "auto" or "xla".')
        if obstacle or not all(x.size for x in ctx.avals_in) or (call.backend == "auto" and not on_cuda):
            return mlir.lower_fun(call.reference)(ctx, *values)
        # Pallas keeps tracers of its own while it builds a kernel. None of the user's can be among them.
        with jax.check_tracer_leaks(False):
            return mlir.lower_fun(call.launch)(
                ctx if call.backend == "interpret" else partition.with_devices(ctx), *values
            )

    return lower


ad.primitive_jvps[kernel_p] = _jvp
batching.fancy_primitive_batchers[kernel_p] = _vmap
mlir.register_lowering(kernel_p, _lowering(on_cuda=True), platform="cuda")
mlir.register_lowering(kernel_p, _lowering(on_cuda=False))


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _run_groups(kernel: Any, target: Target, groups: int, *operands: Any) -> list[jax.Array]:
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
