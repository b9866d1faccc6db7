"""Compiles kernels side by side, while JAX still lowers the rest of their program.

XLA would compile a program's kernels one after another. But Mosaic keeps what it has compiled for the whole process, so
compiling each kernel alone in a thread leaves XLA only to look it up. If that fails, XLA compiles it as it always does.
"""

import concurrent.futures
import contextlib
import logging
import os
from typing import Any

from jax.extend.backend import get_compile_options
from jax.interpreters import mlir
from jaxlib import xla_client
from jaxlib.mlir import ir

from jaxkern._gpu import custom_call

_log = logging.getLogger("jaxkern.compile")
_threads = concurrent.futures.ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="jaxkern-compile")
started: dict[bytes, concurrent.futures.Future[bool]] = {}  # By the kernel's hash: whether it was compiled.


def start(call: ir.Operation, client: Any) -> None:
    """Starts on a Mosaic custom call, for the CUDA client that will compile its program."""
    if (key := custom_call.kernel_hash(call)) not in started:
        with contextlib.suppress(RuntimeError):  # No thread starts once Python is exiting.
            started[key] = _threads.submit(_compile, custom_call.alone(call), client)


def _compile(program: bytes, client: Any) -> bool:
    """On the client itself, so that nothing shows in JAX's logs or its persistent cache."""
    try:
        module = ir.Module.parse(program, mlir.make_ir_context())  # Threads cannot share a context.
        attached = client.local_devices()  # A program may also be compiled ahead of time, for an absent card.
        device, compile_ = (attached[0], client.compile_and_load) if attached else (client.devices()[0], client.compile)
        compile_(module, xla_client.DeviceList((device,)), get_compile_options(1, 1, [[device.id]]))
    except Exception:  # If the kernel is at fault, compiling its program reports that.
        _log.debug("A kernel is left to XLA to compile.", exc_info=True)
        return False
    return True
