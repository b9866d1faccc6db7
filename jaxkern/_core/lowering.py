"""Lowers one device's launch to a module of its own, which every program that has the launch then takes in.

The module depends on the launch alone. So it is made once in a process, or read from the persistent cache.
"""

import contextlib
import dataclasses
import functools
import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

import jax
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func

from jaxkern._core import stored
from jaxkern._gpu import card, custom_call, precompile, ptxas

_launch_p = Primitive("jaxkern_launch")
_launch_p.multiple_results = True


class Launch(Protocol):
    """A frozen dataclass of all that decides the launch."""

    @property
    def target(self) -> card.Target: ...

    def __call__(self, *shards: jax.Array) -> list[jax.Array]: ...

    def reference(self, *shards: jax.Array) -> list[jax.Array]: ...


@dataclasses.dataclass(frozen=True)
class _Gpu(jax.sharding.AbstractDevice):
    compute_capability: str


@jax.tree_util.register_static
class _Modules:
    """A launch's modules, by the platforms and by whether they are for an export."""

    def __init__(self) -> None:
        self.bytecode: dict[Any, bytes] = {}


@functools.partial(jax.jit, static_argnums=(0, 1))
def _modules_for(launch: Launch, shapes: Any) -> _Modules:
    """jit is the cache, since its key has all of JAX's modes that may change a trace."""
    return _Modules()


def on_one_device(launch: Launch, *shards: jax.Array) -> list[jax.Array]:
    modules = _modules_for.eval_shape(launch, tuple((x.shape, x.dtype) for x in shards))
    return _launch_p.bind(*shards, launch=launch, modules=modules)


@dataclasses.dataclass(frozen=True)
class _Part:
    """A `Launch` within another."""

    function: Callable[..., Any]
    settings: tuple[Any, ...]
    target: card.Target
    operand_tree: Any

    def __call__(self, *arrays: jax.Array) -> list[jax.Array]:
        return jax.tree.leaves(self.function(*self.settings, self.target, self.operand_tree.unflatten(arrays)))

    reference = __call__


def shared[T](function: Callable[..., T], settings: tuple[Any, ...], target: card.Target, operands: Any) -> T:
    """The jitted `function(*settings, target, operands)`, lowered once however many launches call it."""
    if target.interpret:
        return function(*settings, target, operands)
    arrays, tree = jax.tree.flatten(operands)
    types = jax.tree.unflatten(tree, _without_mesh(arrays))
    results = jax.tree.structure(jax.eval_shape(functools.partial(function, *settings, target), types))
    return jax.tree.unflatten(results, on_one_device(_Part(function, settings, target, tree), *arrays))


def _empty_mesh() -> jax.sharding.AbstractMesh:
    """The current one if it has no axes, since it may name the card."""
    mesh = jax.sharding.get_abstract_mesh()
    return mesh if mesh.empty else jax.sharding.AbstractMesh((), ())


def _without_mesh(avals: Sequence[Any]) -> list[jax.core.ShapedArray]:
    return [jax.core.ShapedArray(x.shape, x.dtype, sharding=jax.NamedSharding(_empty_mesh(), jax.P())) for x in avals]


def _on_card_of(launch: Launch) -> Any:
    """Mosaic lowers for the current mesh's device, else for the default device, and else for compute capability 9.0."""
    gpu = _Gpu("NVIDIA GPU", launch.target.card.multiprocessors, "gpu", launch.target.card.compute_capability)
    return jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=gpu))


@_launch_p.def_abstract_eval
def _result_types(*avals: Any, launch: Launch, **_: Any) -> list[jax.core.ShapedArray]:
    with jax.sharding.use_abstract_mesh(_empty_mesh()):
        return _without_mesh(jax.eval_shape(launch.reference, *_without_mesh(avals)))


def _lower(ctx: Any, *values: ir.Value, launch: Launch, modules: _Modules) -> Sequence[ir.Value]:
    program, shapes = ctx.module_context, [(x.shape, x.dtype) for x in ctx.avals_in]
    variant = tuple(ctx.platforms or program.platforms), ctx.is_forward_compat()
    client = _cuda_client(program)
    if variant not in modules.bytecode:
        path = stored.path_for(launch, shapes, variant) if client and not _keeps_locations() else None
        if not (code := path and stored.read(path)):
            if not (own := _new_context(ctx)):
                return _in_place(ctx, launch, values)
            code = _as_module(ctx.replace(module_context=own), launch, values)
            if path and custom_call.kernels_in(own.module):  # The others are cuDNN's, and depend on its version.
                stored.write(path, code)
        modules.bytecode[variant] = code
    module = ir.Module.parse(modules.bytecode[variant])
    for kernel in custom_call.kernels_in(module) if client else ():
        precompile.start(kernel, client)
    main: Any = ir.SymbolTable(module.operation)["main"]
    result_types = main.type.results
    name = mlir.merge_mlir_modules(program.module, "launch", module, program.symbol_table)
    return func.CallOp(result_types, name, values).results


def _cuda_client(program: Any) -> Any:
    """The client that will compile the program for a GPU. An export has none."""
    client = getattr(program, "backend", None)
    return client if client and client.platform in ("gpu", "cuda") and tuple(program.platforms) == ("cuda",) else None


def _keeps_locations() -> bool:
    """For a profiler that shows a kernel's source lines."""
    return jax.config.values["jax_compilation_cache_include_metadata_in_key"]


def _new_context(ctx: Any) -> Any:
    """For a module on one device. JAX does not promise this constructor, so it is None if that has changed."""
    try:
        return mlir.ModuleContext(
            platforms=ctx.platforms or ctx.module_context.platforms,
            backend=ctx.module_context.backend,
            axis_context=mlir.ShardingContext(1, (jax.local_devices()[0],)),
            keepalives=[],
            channel_iterator=itertools.count(1),
            host_callbacks=[],
            lowering_parameters=ctx.module_context.lowering_parameters,
            context=ctx.module_context.context,
        )
    except (TypeError, AttributeError):
        return None


def _as_module(ctx: Any, launch: Launch, like: Sequence[ir.Value]) -> bytes:
    """Fills the context's empty module."""
    own, types = ctx.module_context, [x.type for x in like]
    main = func.FuncOp("main", (types, []), ip=own.ip)
    own.symbol_table.insert(main)
    with ir.InsertionPoint(main.add_entry_block()):
        results = _in_place(ctx.replace(const_lowering={}, dim_var_values=()), launch, main.arguments)
        func.ReturnOp(results)
    main.function_type = ir.TypeAttr.get(ir.FunctionType.get(types, [x.type for x in results]))
    passmanager.PassManager.parse("builtin.module(symbol-dce)").run(own.module.operation)
    for kernel in () if _keeps_locations() else custom_call.kernels_in(own.module):
        custom_call.make_reproducible(kernel)
    return custom_call.bytecode(own.module)


def _in_place(ctx: Any, launch: Launch, values: Sequence[ir.Value]) -> Sequence[ir.Value]:
    with _on_card_of(launch), _without_garbage_collection(), ptxas.asked_once():
        return mlir.lower_fun(launch)(ctx.replace(avals_in=_without_mesh(ctx.avals_in)), *values)


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Pallas makes so many objects that Python would walk its whole heap several times for a program's kernels."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


mlir.register_lowering(_launch_p, _lower)
