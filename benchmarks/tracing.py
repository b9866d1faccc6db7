"""Where a train step's time goes, from a trace by JAX's profiler."""

import collections
import pathlib
import re
import tempfile
from collections.abc import Callable
from typing import Any

import jax

KINDS = {
    "jaxkern": r"jaxkern",
    "attention": r"cudnn|fmha|flash|sdpa",
    "products": r"gemm|nvjet|cutlass|cublas|xmma",
    "XLA fusions": r"",
}


def record(step: Callable[[], Any], steps: int) -> Any:
    """A trace of `steps` calls, which the host makes without waiting in between."""
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level, options.enable_hlo_proto = 0, False
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            jax.block_until_ready([step() for _ in range(steps)])
        (path,) = pathlib.Path(folder).rglob("*.xplane.pb")
        return jax.profiler.ProfileData.from_file(str(path))


def summary(trace: Any, steps: int) -> dict[str, Any]:
    """For one step: kernel time by kind and by name, and how the host launched it."""

    def events(plane: str) -> list[Any]:
        return [e for each in trace.planes if each.name.startswith(plane) for line in each.lines for e in line.events]

    kernels, calls = events("/device:GPU"), [event.name for event in events("/host:CPU")]
    by_kind, by_name = dict.fromkeys(KINDS, 0.0), collections.defaultdict[str, float](float)
    for kernel in kernels:
        ms = kernel.duration_ns / 1e6 / steps
        by_kind[next(kind for kind, pattern in KINDS.items() if re.search(pattern, kernel.name))] += ms
        by_name[re.sub(r"(_\d+)+$|_mosaic_gpu.*", "", kernel.name)[:48]] += ms
    return {
        "ms_by_kind": {kind: round(ms, 2) for kind, ms in by_kind.items()},
        "ms_by_kernel": {name: round(ms, 2) for name, ms in sorted(by_name.items(), key=lambda each: -each[1])[:32]},
        "graph_launches": sum(name.startswith("cuGraphLaunch") for name in calls) / steps,
        "launches_outside_graphs": sum("cuda_graph_id" not in dict(kernel.stats) for kernel in kernels) / steps,
        "synchronisations": sum("Synchronize" in name for name in calls) / steps,
    }
