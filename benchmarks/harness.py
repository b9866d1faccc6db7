"""What all benchmarks share: the GPU, XLA's options, the wall clock, and processes that take turns."""

import contextlib
import importlib.metadata
import math
import multiprocessing
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import saved
from jaxkern._gpu.card import built_as

# cuBLAS for every matmul compiles several times faster than XLA's default, and faster still without autotuning.
CUBLAS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
UNTUNED = CUBLAS | {"xla_gpu_autotune_level": 0}

type Measure = Callable[[], dict[str, Any]]


def share_gpu() -> bool:
    """Lets workers share the GPU, and says if there is one. Call it before anything else touches JAX's devices."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    return jax.default_backend() == "gpu"


def require_gpu() -> None:
    if not share_gpu():
        sys.exit(
            "The benchmarks need an NVIDIA GPU, and JAX sees none. For one, install with the extra cuda13 or cuda12."
        )


def machine(peers: Sequence[str] = ("torch", "liger-kernel")) -> dict[str, Any]:
    versions = {}
    for package in ("jax", "flax", "optax", *peers):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return {"card": jax.devices()[0].device_kind + built_as(), "commit": saved.commit(), "versions": versions}


def describe(failure: BaseException) -> str:
    return f"{type(failure).__name__}: {failure}".splitlines()[0][:200]


def wall_ms(step: Callable[[], Any], run_ms: float) -> float:
    """Wall time of one call in a steady stream of them: the median of three runs of about `run_ms`."""

    def timed(steps: int) -> float:
        # The clock starts when one call ends with the next already queued, as in a training loop.
        before, last = step(), step()
        jax.block_until_ready(before)
        start = time.perf_counter()
        for _ in range(steps - 1):
            last = step()
        jax.block_until_ready(last)
        return (time.perf_counter() - start) / steps * 1e3

    steps = math.ceil(run_ms / timed(1))
    return round(float(np.median([timed(steps) for _ in range(3)])), 2)


def in_turns(prepare: Callable[..., Measure], jobs: Sequence[tuple[Any, ...]]) -> Iterator[dict[str, Any]]:
    """Runs every `prepare(*job)` at once, a process each; then the functions that they return, one at a time."""
    context = multiprocessing.get_context("spawn")
    ready, done, turns = context.Barrier(len(jobs) + 1), context.Queue(), [context.Event() for _ in jobs]
    workers = [
        context.Process(target=_take_turn, args=(prepare, job, ready, turn, done), daemon=True)
        for job, turn in zip(jobs, turns, strict=True)
    ]
    for worker in workers:
        worker.start()
    ready.wait(timeout=1800)
    for worker, turn in zip(workers, turns, strict=True):
        turn.set()
        # A worker cannot exit until a result that is larger than the pipe's buffer has been read.
        while worker.is_alive() and done.empty():
            worker.join(timeout=0.1)
        result = None if done.empty() else done.get()
        worker.join()  # Its memory is free again before the next one starts.
        yield {"error": f"exit code {worker.exitcode}"} if result is None else result


def _take_turn(prepare: Callable[..., Any], job: tuple[Any, ...], ready: Any, turn: Any, done: Any) -> None:
    try:
        try:
            measure = prepare(*job)
        finally:
            ready.wait()
            turn.wait()
        done.put(measure())
    except Exception as failure:
        done.put({"error": describe(failure)})
    done.close()
    done.join_thread()
    os._exit(0)  # Tearing down gigabytes one buffer at a time takes longer than the measurement.
