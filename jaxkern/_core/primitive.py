"""The JAX primitive that stands for a kernel in a traced program.

Its types and derivatives come from the kernel's reference, and vmap adds an axis to it. Only when the
program is lowered, and the platform and the mesh are known, does it become a launch or the reference.
A `custom_jvp` could not do this job: `scan` drops that rule when it linearises its body.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax import export
from jax.experimental import io_callback
from jax.extend.core import JaxprEqn, Primitive, no_effects
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxkern import _compat
from jaxkern._core import callbacks, lowering, partition
from jaxkern._core.backend import Backend
from jaxkern._core.signature import Axes
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import side_by_side

kernel_p = Primitive("jaxkern")
kernel_p.multiple_results = True


@dataclasses.dataclass(frozen=True)
class Call:
    """The primitive's settings. Its methods take and return the leaves of a `Kernel`'s operands and results."""

    kernel: Any
    backend: Backend
    operand_tree: Any
    result_tree: Any
    vmap_axes: int = 0  # How many leading axes vmap has added to every operand and result.

    def bind(self, *arrays: jax.Array) -> list[jax.Array]:
        return kernel_p.bind(*arrays, call=self, asks_for_devices=partition.device_request(arrays))

    def axes(self, arrays: Sequence[Any]) -> Axes:
        operands = self.operand_tree.unflatten(arrays)
        results = self.result_tree.unflatten(range(self.result_tree.num_leaves))
        # The kernel picks its signature by the ranks that it will see.
        unbatched = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[self.vmap_axes :], x.dtype), operands)
        return self.kernel.signature_for(unbatched).axes(operands, results, self.vmap_axes)

    def reference(self, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self._vmapped(self.kernel.reference)(self.operand_tree.unflatten(arrays)))

    def steps(self, shards: Sequence[jax.ShapeDtypeStruct]) -> tuple["Call", "Call"]:
        """The calls of `Kernel.steps` on one device's arrays."""
        (first, second), operands = self.kernel.steps(), self.operand_tree.unflatten(shards)
        between = jax.eval_shape(self._vmapped(first.reference), operands)
        return (
            dataclasses.replace(self, kernel=first, result_tree=jax.tree.structure(between)),
            dataclasses.replace(self, kernel=second, operand_tree=jax.tree.structure((operands, between))),
        )

    def launch_on_one_device(self, replicas: Sequence[int], *shards: jax.Array) -> list[jax.Array]:
        target = Target.of(interpret=self.backend == "interpret", replicas=self.operand_tree.unflatten(replicas))
        launch = _Launch(self, target)
        return launch(*shards) if target.interpret else lowering.on_one_device(launch, *shards)

    def merge(self, results: Sequence[jax.Array], over: Sequence[tuple[str, ...]]) -> list[jax.Array]:
        return jax.tree.leaves(self.kernel.merge(*map(self.result_tree.unflatten, (results, over))))

    def _vmapped(self, function: Any) -> Any:
        return functools.reduce(lambda f, _: jax.vmap(f), range(self.vmap_axes), function)


@dataclasses.dataclass(frozen=True)
class _Launch:
    """A `lowering.Launch`."""

    call: Call
    target: Target

    def __call__(self, *shards: jax.Array) -> list[jax.Array]:
        call = self.call
        results = _launch_vmapped(call.kernel, self.target, call.vmap_axes, call.operand_tree.unflatten(shards))
        return call.result_tree.flatten_up_to(results)

    def reference(self, *shards: jax.Array) -> list[jax.Array]:
        return self.call.reference(*shards)


# jit makes equal calls share one trace and one lowered function, so equal layers compile one kernel.
@functools.partial(jax.jit, static_argnames=("kernel", "backend"))
def bind(kernel: Any, backend: Backend, operands: Any) -> Any:
    arrays, operand_tree = jax.tree.flatten(operands)
    call = Call(kernel, backend, operand_tree, jax.tree.structure(jax.eval_shape(kernel.reference, operands)))
    return call.result_tree.unflatten(call.bind(*arrays))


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
    shapes = ([size for i, size in enumerate(x.shape) if i != dim] for x, dim in zip(arrays, dims, strict=True))
    axes = call.axes([jax.ShapeDtypeStruct(shape, x.dtype) for shape, x in zip(shapes, arrays, strict=True)])
    # If only rows are batched, and nothing is summed over them, the batch is just more rows.
    only_rows = all(starred or dim is None for dim, starred in zip(dims, axes.starred_operands, strict=True))
    as_rows = only_rows and not call.vmap_axes and all(axes.starred_results)
    arrays = [
        x if as_rows and not starred else batching.bdim_at_front(x, dim, axis.size, axis.explicit_mesh_axis)
        for x, dim, starred in zip(arrays, dims, axes.starred_operands, strict=True)
    ]
    results = dataclasses.replace(call, vmap_axes=call.vmap_axes + (not as_rows)).bind(*arrays)
    return results, [0] * len(results)


def _drop_unused(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    """Under `jax.checkpoint`, the first forward pass has no use for what a kernel saves for the backward pass."""
    eqn = _compat.equation_of_dce_rule(rest)
    call = eqn.params["call"]
    if not any(used) and not eqn.effects:
        return [False] * len(eqn.invars), None
    if kernel := call.kernel.without_unused(call.result_tree.unflatten(used)):
        # Only the tree of the results matters here, and that is the same for any shapes.
        avals: list[Any] = [x.aval for x in eqn.invars]
        plain = (jax.ShapeDtypeStruct(aval.shape[call.vmap_axes :], aval.dtype) for aval in avals)
        with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
            results = jax.eval_shape(kernel.reference, call.operand_tree.unflatten(plain))
        kept = [x for x, y in zip(eqn.outvars, call.result_tree.flatten_up_to(results), strict=True) if y is not None]
        call = dataclasses.replace(call, kernel=kernel, result_tree=jax.tree.structure(results))
        eqn = eqn.replace(outvars=kept, params=eqn.params | {"call": call})
    return [True] * len(eqn.invars), eqn


def _lower(ctx: Any, *values: Any, call: Call, platform: str, **_: Any) -> Any:
    # vmap can make a shape empty or symbolic after the op has chosen its backend.
    obstacle = symbolic_obstacle(ctx.avals_in) or partition.export_obstacle(ctx)
    if obstacle and call.backend != "auto":
        raise ValueError(f'backend "{call.backend}" cannot be exported here: {obstacle}. Use "auto" or "xla".')
    if obstacle or not all(x.size for x in ctx.avals_in) or (call.backend == "auto" and platform != "cuda"):
        return mlir.lower_fun(call.reference)(ctx, *values)
    ctx = ctx if call.backend == "interpret" else partition.with_devices(ctx)
    # The interpreter's threads do not inherit `jax.enable_x64`, so its own indices must have 32 bits.
    needs_x64 = call.backend != "interpret" or any(x.dtype.itemsize > 4 for x in (*ctx.avals_in, *ctx.avals_out))
    # Pallas keeps tracers of its own while it builds a kernel. None of the user's can be among them.
    with jax.check_tracer_leaks(False), jax.enable_x64(needs_x64 and jax.enable_x64.value):
        devices = partition.program_devices(ctx)
        results = mlir.lower_fun(lambda *arrays: partition.launch_on_shards(call, arrays, devices))(ctx, *values)
        callbacks.name_by_digest(ctx, results, call)
    return results


ad.primitive_jvps[kernel_p] = _jvp
partial_eval.dce_rules[kernel_p] = _drop_unused
batching.fancy_primitive_batchers[kernel_p] = _vmap
mlir.register_lowering(kernel_p, functools.partial(_lower, platform="cuda"), platform="cuda")
mlir.register_lowering(kernel_p, functools.partial(_lower, platform="cpu"))  # And any other.


@functools.partial(jax.jit, static_argnames=("kernel", "target", "vmap_axes"))
def _launch_vmapped(kernel: Any, target: Target, vmap_axes: int, operands: Any) -> Any:
    """Launches `kernel` for each index of the leading `vmap_axes` axes."""
    if not vmap_axes or kernel.takes_vmap_axes:
        return kernel.launch(target, operands)
    return side_by_side(kernel.launch, target, vmap_axes, operands, in_place=kernel.in_place)
