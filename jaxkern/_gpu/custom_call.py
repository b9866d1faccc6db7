"""What jaxkern relies on in Mosaic's custom call, which JAX does not promise: its target, and three attributes.

A call that looks otherwise is left alone, and is then compiled as Mosaic made it. tests/core/test_cache.py notices.
"""

import hashlib
import io
from collections.abc import Iterator
from typing import Any

from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func

_TARGET, _CONFIG = "mosaic_gpu_v2", "mhlo.backend_config"
_COUNTER = "mosaic_gpu.dump_basename"  # It holds how many kernels the process has lowered.


def calls_of(target: str, operation: ir.Operation) -> Iterator[ir.Operation]:
    """The custom calls with this target, at any depth."""
    if operation.name == "stablehlo.custom_call" and str(operation.attributes["call_target_name"]) == f'"{target}"':
        yield operation
    for region in operation.regions:
        for block in region.blocks:
            for each in block.operations:
                yield from calls_of(target, each.operation)


def kernels_in(module: ir.Module) -> list[ir.Operation]:
    calls = calls_of(_TARGET, module.operation)
    return [call for call in calls if {"module", "kernel_hash"} <= _config(call).keys()]


def kernel_hash(call: ir.Operation) -> bytes:
    """Mosaic compiles one kernel for each hash in a process."""
    return ir.StringAttr(_config(call)["kernel_hash"]).value_bytes


def make_reproducible(call: ir.Operation) -> None:
    """Takes the file names, the line numbers and the counter out of a kernel. JAX would put them in its cache's key."""
    config, context = _config(call), call.context
    was_allowed, context.allow_unregistered_dialects = context.allow_unregistered_dialects, True
    try:
        kernel = ir.Module.parse(ir.StringAttr(config["module"]).value_bytes, context)
        passmanager.PassManager.parse("builtin.module(strip-debuginfo)", context).run(kernel.operation)
    except ir.MLIRError:
        return
    finally:
        context.allow_unregistered_dialects = was_allowed
    if _COUNTER in kernel.operation.attributes:
        del kernel.operation.attributes[_COUNTER]
    code = bytecode(kernel)
    config |= {"module": ir.StringAttr.get(code), "kernel_hash": ir.StringAttr.get(hashlib.sha256(code).digest())}
    call.attributes[_CONFIG] = ir.DictAttr.get(config)


def alone(call: ir.Operation) -> bytes:
    """A program that makes only this call."""
    module = ir.Module.create()
    with ir.InsertionPoint(module.body):
        main = func.FuncOp("main", ([x.type for x in call.operands], [x.type for x in call.results]))
    with ir.InsertionPoint(main.add_entry_block()):
        attributes = {name: call.attributes[name] for name in call.attributes}
        copy = ir.Operation.create(call.name, main.type.results, list(main.arguments), attributes)
        func.ReturnOp(copy.results)
    return bytecode(module)


def bytecode(module: ir.Module) -> bytes:
    """In the version that Mosaic writes. Later ones also record the order in which each value got its uses."""
    module.operation.write_bytecode(file := io.BytesIO(), desired_version=0)
    return file.getvalue()


def _config(call: ir.Operation) -> dict[str, ir.Attribute]:
    config: Any = call.attributes[_CONFIG] if _CONFIG in call.attributes else ()  # noqa: SIM401
    return {each.name: each.attr for each in config}
