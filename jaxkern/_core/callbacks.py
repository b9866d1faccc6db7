"""Names a launch's `custom_partitioning` callback by what it does.

JAX names it by its address, which is part of the persistent cache's key, so a program on an Auto mesh would never hit.
JAX does not promise its table of callbacks. If that changes, the address stays, and tests/core/test_cache.py notices.
"""

import sys
from collections.abc import Sequence
from typing import Any

from jax.experimental.custom_partitioning import custom_partitioning
from jaxlib.mlir import ir

from jaxkern._core import digest
from jaxkern._core.partition import program_devices
from jaxkern._gpu import custom_call


def name_by_digest(ctx: Any, results: Sequence[Any], call: Any) -> None:
    """`results` are those that `ctx` has just lowered a `primitive.Call` to."""
    table = getattr(sys.modules[custom_partitioning.__module__], "_sharding_callbacks", {})
    producer = getattr(getattr(results[0], "owner", None), "operation", None)
    for operation in custom_call.calls_of("CustomSPMDPartitioning", producer) if producer else ():
        callback: Any = table.get(getattr(operation.attributes["backend_config"], "value_bytes", None))
        if not hasattr(callback, "mesh"):
            continue
        program, shapes = ctx.module_context, [(x.shape, x.dtype) for x in ctx.avals_in]
        name = digest.of_launch(call, shapes, dict(callback.mesh.shape), program_devices(ctx), program.platforms)
        # The table is weak, so each program keeps alive the callback that stands in it.
        program.add_keepalive(table.setdefault(name.encode(), callback))
        operation.attributes["backend_config"] = ir.StringAttr.get(name)
