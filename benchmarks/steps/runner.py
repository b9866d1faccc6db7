"""Compiles many steps side by side, and then times each alone.

Autotuning takes gigabytes of the GPU's memory, so the compiling processes have all ended before the first step runs.
"""

import collections
import math
import multiprocessing
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from typing import Any, NamedTuple

import jax
import numpy as np

from benchmarks import harness
from benchmarks.steps import jobs
from benchmarks.steps.timing import Compiled

_LOSS_TOLERANCE = 1e-2


class Task(NamedTuple):
    name: str
    way: str
    own_setting: bool

    @property
    def label(self) -> str:
        return self.way + ", own setting" * self.own_setting


def tasks(names: Iterable[str]) -> list[Task]:
    return [
        Task(name, way, own_setting)
        for name in names
        for own_setting in (False, True)[: 1 + bool(jobs.MODELS[name].setting)]
        for way in jobs.WAYS
    ]


def results(tasks: Sequence[Task], processes: int, profile: bool) -> Iterator[tuple[Task, dict[str, Any]]]:
    """Each model's stock step must come before its others."""
    # The processes share what autotuning has found, so equal matmuls get equal kernels in all ways.
    with tempfile.TemporaryDirectory() as cache, ThreadPoolExecutor(processes) as threads:

        def compiled(task: Task) -> Compiled | str:
            with _process(XLA_PYTHON_CLIENT_ALLOCATOR="platform") as process:  # It frees memory at once.
                return _result(process.submit(_compile, task, cache))

        programs = list(threads.map(compiled, tasks))
        # What ran out of memory beside the others gets the GPU to itself.
        waiting = collections.deque(
            (task, compiled(task) if isinstance(program, str) and "RESOURCE_EXHAUSTED" in program else program)
            for task, program in zip(tasks, programs, strict=True)
        )
    first_losses: dict[str, list[float]] = {}
    while waiting:
        with _process(XLA_PYTHON_CLIENT_PREALLOCATE="true", XLA_PYTHON_CLIENT_MEM_FRACTION="0.9") as process:
            while waiting:
                task, program = waiting.popleft()
                result = program if isinstance(program, str) else _result(process.submit(_measure, program, profile))
                yield task, {"error": result} if isinstance(result, str) else checked(result, first_losses, task.name)
                if isinstance(result, str) and result is not program:
                    break  # After a CUDA error, a process can run nothing more.


def checked(result: dict[str, Any], first_losses: dict[str, list[float]], name: str) -> dict[str, Any]:
    """Marks a step whose first losses are not those of its model's first way."""
    got, want = result["losses"], first_losses.setdefault(name, result["losses"])
    is_close = np.allclose(got, want, rtol=_LOSS_TOLERANCE, atol=_LOSS_TOLERANCE)
    return result if is_close else result | {"error": f"wrong result: the losses are {got}, and stock's {want}"}


def _process(**environment: str) -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _update, (environment,))


def _update(environment: dict[str, str]) -> None:
    os.environ.update(environment)


def _result[T](future: Future[T]) -> T | str:
    """One broken step must not cost the others their results."""
    failure = future.exception()
    return harness.describe(failure) if failure else future.result()


def _compile(task: Task, cache: str) -> Compiled:
    jax.config.update("jax_compilation_cache_dir", cache)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", math.inf)  # XLA's choices go there, and no program.
    job = jobs.MODELS[task.name].build(task.way, *[True] * task.own_setting)
    return Compiled.of(job, {}).serialized()


def _measure(program: Compiled, profile: bool) -> dict[str, Any]:
    return program.loaded().measure(profile)
