"""Runs cases: checks every contender's results, then times each alone on the GPU.

Compiling takes far longer than measuring, so worker processes compile and check side by side. Only
when all have finished do they take turns at timing.
"""

import collections
import contextlib
import itertools
import math
import multiprocessing
import queue
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic.gpu import profiler

from benchmarks import harness, saved
from benchmarks.ops.case import OURS, Case, Contender
from benchmarks.ops.copy_speed import Copy

_REPEATS, _SMALL_REPEATS, _SMALL_BYTES = 15, 201, 5e7
_LARGE_WORKERS = 4
_PEER_TOLERANCE = 2e-2


def run(cases: Sequence[Case], jobs: int, seconds: float = math.inf) -> Iterator[dict[str, Any]]:
    """Measures the copy speed and `cases`. Yields all results so far after each, so that a crash loses none.

    Small cases that no worker has begun to compile after `seconds` are left out.
    """
    small, large = ([case for case in cases if case.needs_memory == wanted] for wanted in (False, True))
    results = itertools.chain(
        _run_pool([Copy(), *small], jobs, time.time() + seconds), _run_pool(large, min(jobs, _LARGE_WORKERS), math.inf)
    )
    _, copies = next(results)
    speeds = {name: round(Copy.bytes / each["us"] / 1e3, 1) for name, each in copies.items() if "us" in each}
    header, measured = harness.machine() | {"copy_gb_per_s": max(speeds.values()), "copies_gb_per_s": speeds}, {}
    for case, contenders in results:
        row = {"op": case.op, "label": case.label, "bytes": case.bytes, "contenders": contenders}
        measured[case.op, case.label] = row
        yield header | {"cases": [measured[key] for each in cases if (key := (each.op, each.label)) in measured]}


def exit_if_ours_failed(run: saved.Run) -> None:
    if any("error" in case["contenders"][OURS] for case in run["cases"]):
        sys.exit("jaxkern failed on some cases; see above.")


def _run_pool(cases: Sequence[Case], jobs: int, deadline: float) -> Iterator[tuple[Case, dict[str, Any]]]:
    """Each case and its results, starting with the first."""
    context = multiprocessing.get_context("spawn")
    jobs = min(jobs, len(cases))
    done, taken, ready, turn = context.Queue(), context.Value("i", 0), context.Barrier(jobs), context.Lock()
    arguments = (cases, deadline, taken, ready, turn, done)
    workers = [context.Process(target=_work, args=arguments, daemon=True) for _ in range(jobs)]
    for worker in workers:
        worker.start()
    finished = 0
    while finished < jobs:
        with contextlib.suppress(queue.Empty):
            if result := done.get(timeout=1):
                yield result
            finished += not result
        if any(worker.exitcode for worker in workers):
            sys.exit("A benchmark process failed; its error is above.")
    for worker in workers:
        worker.kill()
    for worker in workers:
        worker.join()


def _work(cases: Sequence[Case], deadline: float, taken: Any, ready: threading.Barrier, turn: Any, done: Any) -> None:
    prepared = {}
    while True:
        with taken.get_lock():
            index, taken.value = taken.value, taken.value + 1
        if index >= len(cases) or (index and time.time() > deadline):
            break
        try:
            prepared[index] = _check(cases[index])
            _release_memory()
        except Exception as failure:  # One broken case must not cost the others their results.
            prepared[index] = {}, {OURS: harness.describe(failure)}
    if 0 in prepared:
        turn.acquire()
    ready.wait()
    if 0 not in prepared:
        turn.acquire()
    for index, (contenders, errors) in prepared.items():
        results: dict[str, Any] = {name: {"error": error} for name, error in errors.items()}
        inputs = None
        for name, contender in contenders.items():
            try:
                inputs = cases[index].inputs() if inputs is None else inputs
                results[name] = _time(contender.bind(inputs), cases[index].bytes) | contender.facts
                _release_memory()
            except Exception as failure:
                results[name] = {"error": harness.describe(failure)}
        done.put((cases[index], results))
    done.put(None)
    done.close()
    done.join_thread()  # Sends these results before the next worker's.
    turn.release()
    ready.wait()  # The GPU wipes a process's memory when it exits, which would slow the next one's kernels.


def _check(case: Case) -> tuple[dict[str, Contender], dict[str, str]]:
    """The contenders that give the right results, and what went wrong with the others."""
    inputs = case.inputs()
    expected = case.expected(inputs)
    passed, errors = {}, {}
    for name, contender in case.contenders().items():
        try:
            results = _wait(contender.bind(inputs)())
            error = max(float(_error(_to_jax(got), want)) for got, want in zip(results, expected, strict=True))
            if not error <= (case.tolerance if name.startswith(OURS) else _PEER_TOLERANCE):
                raise ValueError(f"wrong result: relative error {error:.2g}")
            passed[name] = contender
        except Exception as failure:  # A peer may refuse a shape; the report says so.
            errors[name] = harness.describe(failure)
    return passed, errors


@jax.jit
def _error(got: jax.Array, want: jax.Array) -> jax.Array:
    got, want = got.astype(jnp.float32), want.astype(jnp.float32)
    return jnp.nan_to_num(jnp.linalg.vector_norm(got - want) / jnp.linalg.vector_norm(want), nan=jnp.inf)


def _to_jax(result: Any) -> jax.Array:
    if isinstance(result, tuple):  # Heads that a peer keeps in separate arrays.
        return jnp.concatenate([_to_jax(part) for part in result], axis=-2)
    return result if isinstance(result, jax.Array) else jnp.from_dlpack(result.detach().contiguous())


def _wait(results: Any) -> Any:
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()
    return jax.block_until_ready(results)


def _release_memory() -> None:
    if "torch" in sys.modules:
        sys.modules["torch"].cuda.empty_cache()


class _Repeated:
    """Runs a function several times. It passes for a jitted one, so that the profiler calls it as it is."""

    trace = lower = True

    def __init__(self, run: Callable[[], Any], repeats: int) -> None:
        self.run, self.repeats = run, repeats

    def __call__(self) -> None:
        for _ in range(self.repeats):  # Without waiting in between: an idle GPU starts slowly.
            results = self.run()
        _wait(results)


def kernel_times(run: Callable[[], Any], repeats: int) -> list[float]:
    """The microseconds of each kernel that `run` launches. CUPTI sees PyTorch's too.

    Each is the mean of the middle half of its runs. A median could not resolve less than the clock's 32 ns.
    """
    _, kernels = profiler.Cupti(finalize=False).measure(_Repeated(run, repeats), aggregate=False)()
    by_name = collections.defaultdict(list)
    for name, ms in kernels:
        by_name[name].append(ms * 1e3)
    # Records from different threads arrive out of order, but those of one kernel keep theirs.
    ranked = np.sort(np.hstack([np.reshape(times, (repeats, -1)) for times in by_name.values()]), axis=0)
    return ranked[repeats // 4 : repeats - repeats // 4].mean(axis=0).tolist()


def _time(run: Callable[[], Any], size: int) -> dict[str, Any]:
    times = kernel_times(run, _SMALL_REPEATS if size < _SMALL_BYTES else _REPEATS)
    result: dict[str, Any] = {"us": round(sum(times), 3), "launches": len(times)}
    return result | ({"kernels_us": [round(us, 2) for us in times]} if len(times) <= 8 else {})
