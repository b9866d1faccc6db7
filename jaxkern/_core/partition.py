"""Runs a kernel on each device's own shard, whatever kind of mesh the operands are on.

JAX's partitioner treats a kernel as a black box: it gathers the operands on an Auto mesh and
refuses them on an Explicit one. Here the kernel's `Signature` tells it what may stay split.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.experimental.custom_partitioning import ArrayMapping, SdyShardingRule, custom_partitioning
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AbstractMesh, AxisType, Mesh, NamedSharding

from jaxkern._core import digest
from jaxkern._core.signature import Axes, Names, Placement, Signature, is_whole, mesh_axes, spec, splittable


def launch_on_shards(call: Any, arrays: Sequence[jax.Array], devices: int) -> list[jax.Array]:
    """Launches a `primitive.Call` on every device's shard of `arrays`, and joins the results."""
    mesh, interpret = _mesh(arrays), call.backend == "interpret"
    if set(mesh.axis_types) == {AxisType.Manual} or (interpret and mesh.empty):
        return _unreplicated(call, *arrays)
    if _is_auto(mesh) and not interpret:  # The interpreter's callbacks cannot run in XLA's partitioner.
        return _with_custom_partitioning(call, arrays, devices)
    return _with_shard_map(call, arrays)


def program_devices(ctx: Any) -> int:
    """How many devices the program that `ctx` lowers runs on, outside any `shard_map`."""
    return getattr(ctx.module_context.axis_context, "num_devices", 1)


def export_obstacle(ctx: Any) -> str | None:
    """Why a launch cannot be part of the program that `ctx` lowers, if it cannot."""
    if ctx.module_context.lowering_parameters.for_export and program_devices(ctx) > 1 and _is_auto(_mesh(ctx.avals_in)):
        return "on an Auto mesh a kernel is partitioned by a Python callback, which cannot be saved"
    return None


def device_request(arrays: Sequence[jax.Array]) -> Any:
    """A parameter for a primitive that will be lowered to a launch on arrays whose types name no mesh.

    The program may still have one. JAX tells a lowering of it only if a `custom_partitioning` stands
    somewhere in the traced program, so this is a jaxpr that holds one and never runs.
    """
    return _jaxpr_with_custom_partitioning() if _mesh(arrays).empty else None


def with_devices(ctx: Any) -> Any:
    """The lowering context with the mesh that the operands' types name, where JAX has passed none.

    `device_request` cannot serve here, because JAX then refuses an `AbstractMesh`. The partitioner
    reads only the mesh's shape and names, so any devices will do.
    """
    context = ctx.module_context.axis_context
    if getattr(context, "device_assignment", ()) is not None:
        return ctx
    devices = (jax.local_devices()[0],) * context.num_devices
    context = dataclasses.replace(context, device_assignment=devices, abstract_mesh=_mesh(ctx.avals_in))
    return ctx.replace(module_context=ctx.module_context.replace(axis_context=context))


def drawback(signature: Signature, operands: Any) -> str | None:
    """Why the kernel would need data gathered that the reference does not, if the types show it."""
    arrays = jax.tree.leaves(operands)
    mesh = _mesh(arrays)
    if len(set(mesh.axis_types)) > 1 and any(mesh.shape[axis] > 1 for axis in mesh.auto_axes):
        return "the mesh mixes Auto axes with others"
    specs = [jax.typeof(x).sharding.spec for x in arrays]
    if any(each.unreduced or each.reduced for each in specs):
        return "an operand is sharded as reduced or unreduced"
    axes = signature.axes(operands)
    if any(mesh.shape[axis] > 1 for axis in mesh_axes(_typed_placement(axes, arrays, mesh), axes.whole())):
        return "the feature axis is sharded"
    return None


def shard_alike(signature: Signature, operands: Any) -> Any:
    """On an Explicit mesh, splits each axis of every operand as the first operand that has it does."""
    arrays = jax.tree.leaves(operands)
    mesh = _mesh(arrays)
    if not mesh.explicit_axes or any(jax.typeof(x).sharding.spec.reduced for x in arrays):
        return operands
    axes = signature.axes(operands)
    arrays = _reshard(arrays, axes.operands, _typed_placement(axes, arrays, mesh), mesh)
    return jax.tree.unflatten(jax.tree.structure(operands), arrays)


def with_whole_rows(x: jax.Array) -> jax.Array:
    """x, with its last axis gathered if an Explicit mesh splits it."""
    sharding = jax.typeof(x).sharding
    *leading, last = sharding.spec.partitions
    return jax.reshard(x, sharding.update(spec=jax.P(*leading))) if last else x


def device_count(operands: Any) -> int:
    """How many devices XLA may spread the operands over, as far as their types show it."""
    mesh = _mesh(jax.tree.leaves(operands))
    return math.prod(mesh.shape[axis] for axis in (*mesh.auto_axes, *mesh.explicit_axes))


def explicit_sharding(aval: Any) -> NamedSharding | None:
    """For an `out_sharding`."""
    return aval.sharding if aval.sharding.mesh.explicit_axes else None


def max_over(x: jax.Array, axes: tuple[str, ...]) -> jax.Array:
    """For a `Kernel.merge`."""
    return lax.pmax(x, axes) if axes else x


def vary_alike(operands: Any) -> Any:
    """Inside a `shard_map`, marks every operand as varying over each mesh axis that any of them varies over."""
    varying = frozenset().union(*map(varying_axes, jax.tree.leaves(operands)))

    def vary(x: jax.Array) -> jax.Array:
        missing = varying - varying_axes(x)
        return lax.pcast(x, tuple(sorted(missing)), to="varying") if missing else x

    return jax.tree.map(vary, operands)


def varying_axes(x: Any) -> frozenset[str]:
    """The axes of an enclosing `shard_map` over which `x` may differ."""
    return jax.typeof(x).manual_axis_type.varying


def _mesh(arrays: Sequence[Any]) -> AbstractMesh:
    types = (x if isinstance(x, jax.core.ShapedArray) else jax.typeof(x) for x in arrays)
    meshes = [jax.sharding.get_abstract_mesh(), *(each.sharding.mesh for each in types)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def _is_auto(mesh: AbstractMesh) -> bool:
    return not mesh.explicit_axes and not mesh.manual_axes


@functools.cache
def _jaxpr_with_custom_partitioning() -> Any:
    nothing = custom_partitioning(lambda: None)
    nothing.def_partition(partition=None)
    return jax.make_jaxpr(lambda: nothing())()


def _typed_placement(axes: Axes, arrays: Sequence[jax.Array], mesh: AbstractMesh) -> Placement:
    return axes.place([jax.typeof(x).sharding.spec for x in arrays], [x.shape for x in arrays], mesh.shape)


def _reshard(arrays: Sequence[Any], names: Sequence[Names], placement: Placement, mesh: AbstractMesh) -> list[Any]:
    if not mesh.explicit_axes:
        return list(arrays)
    return [jax.reshard(x, NamedSharding(mesh, spec(placement, n))) for x, n in zip(arrays, names, strict=True)]


def _on_shards(call: Any, axes: Axes, placement: Placement, mesh_shape: Any, *shards: jax.Array) -> list[jax.Array]:
    """What each device runs: its launches, and the collectives after them."""
    summed = axes.summed_over(placement)
    exchanged = tuple(axis for axis in placement.get(call.kernel.exchanged_axis, ()) if mesh_shape[axis] > 1)
    if not exchanged:
        return call.merge(call.launch_on_one_device(axes.replicas(placement, mesh_shape), *shards), summed)
    first, second = call.steps([jax.ShapeDtypeStruct(x.shape, x.dtype) for x in shards])
    between = _unreplicated(first, *shards)
    return call.merge(_unreplicated(second, *shards, *first.merge(between, [exchanged] * len(between))), summed)


def _unreplicated(call: Any, *arrays: jax.Array) -> list[jax.Array]:
    return call.launch_on_one_device((1,) * len(arrays), *arrays)


def _with_shard_map(call: Any, arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """For Explicit axes, whose shardings are known while tracing. Any Auto axes are gathered."""
    mesh, axes = _mesh(arrays), call.axes(arrays)
    given = _typed_placement(axes, arrays, mesh)
    placement = splittable(given)
    in_specs, out_specs = ([spec(placement, names) for names in side] for side in (axes.operands, axes.results))

    @jax.shard_map(mesh=mesh, in_specs=tuple(in_specs), out_specs=out_specs, check_vma=False)
    def on_shards(*shards: jax.Array) -> list[jax.Array]:
        return _on_shards(call, axes, placement, mesh.shape, *shards)

    return _reshard(on_shards(*_reshard(arrays, axes.operands, placement, mesh)), axes.results, given, mesh)


def _with_custom_partitioning(call: Any, arrays: Sequence[jax.Array], devices: int) -> list[jax.Array]:
    """For Auto axes or no mesh, where only the compiler knows the shardings. On one device this is a plain call."""
    axes = call.axes(arrays)

    @custom_partitioning
    def whole(*arrays: jax.Array) -> list[jax.Array]:
        return _unreplicated(call, *arrays)

    def partition(mesh: Mesh, operands: Any, _: Any) -> Any:
        placement: Placement = {}
        if mesh.empty:  # The program names no mesh, so there are no axes to run over: use whole arrays.
            mesh = Mesh(np.array(list(operands[0].sharding.device_set)), ("all",))
        else:
            # An axis that is gathered anyway must not keep its mesh axes from one that could stay split.
            pairs = (
                zip(names, x.sharding.spec, strict=False) for names, x in zip(axes.operands, operands, strict=True)
            )
            specs = [jax.P(*(None if is_whole(name) else entry for name, entry in each)) for each in pairs]
            placement = splittable(axes.place(specs, [x.shape for x in operands], mesh.shape))
        results = [NamedSharding(mesh, spec(placement, names)) for names in axes.results]
        inputs = tuple(NamedSharding(mesh, spec(placement, names)) for names in axes.operands)

        def on_shards(*arrays: jax.Array) -> list[jax.Array]:
            # This is traced while compiling, maybe under the caller's Explicit mesh. `mesh` is all Auto.
            with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
                return _on_shards(call, axes, placement, mesh.shape, *arrays)

        return mesh, on_shards, results, inputs

    inputs, results = (tuple(ArrayMapping(*names) for names in side) for side in (axes.operands, axes.results))
    rule = SdyShardingRule(inputs, results, need_replication_factors=axes.whole())
    whole.def_partition(partition, sharding_rule=rule)
    if devices == 1:  # The launch is then in the program itself.
        return whole(*arrays)
    # A callback makes the launch later, so the persistent cache's key would otherwise lack its settings.
    with set_xla_metadata(jaxkern_digest=digest.of_launch(call)):
        return whole(*arrays)
