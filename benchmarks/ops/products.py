"""The ops with matrix products, forward plus backward, in a long queue: `python -m benchmarks.ops.products`.

A product runs at the power limit, so a short burst would flatter it.
"""

import argparse
import dataclasses
import functools
import math
import pathlib
import time
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import jaxkern as jk
from benchmarks import harness, report, saved
from benchmarks.ops.case import OURS, both_passes, installed, random, to_torch

TURNS = 2  # For each contender, after a short one to warm up.
_TOLERANCE = 3e-2  # Against stock JAX, for both round to bfloat16.
_LOSS, _LORA, _STOCK = "linear_cross_entropy", "gated_mlp with adapters", "stock JAX"
_RANK = 16


@dataclasses.dataclass(frozen=True)
class Job:
    """`columns` is the hidden width, or the vocabulary. A job that is `alone` is too large for the peers."""

    op: str
    rows: int
    width: int
    columns: int
    chunk_size: int | None = None
    alone: bool = False
    seconds: float = 1.5  # Of a turn. At 0.2 s, two identical programs can differ by a tenth.

    @property
    def label(self) -> str:
        return f"{self.rows} x {self.width} x {self.columns}" + f", chunks of {self.chunk_size}" * self.alone

    def inputs(self) -> tuple[list[jax.Array], Any]:
        """The arrays to differentiate by, and the labels, or the result's cotangent and any frozen matrices."""

        def matrix(seed: int, *shape: int) -> jax.Array:
            return random(seed, shape, jnp.bfloat16) * shape[0] ** -0.5

        x, dy = (random(seed, (self.rows, self.width), jnp.bfloat16) for seed in (0, 1))
        up = matrix(2, self.width, self.columns)
        if self.op == _LOSS:
            return [x, up], jnp.asarray(np.random.default_rng(0).integers(0, self.columns, self.rows, np.int32))
        down = matrix(3, self.columns, self.width)
        if self.op == _LORA:
            frozen = [matrix(4, *up.shape), up, down]
            shapes = (each for w in frozen for each in [(len(w), _RANK), (_RANK, w.shape[1])])
            return [x, *(matrix(seed, *shape) for seed, shape in enumerate(shapes, 5))], (dy, frozen)
        if self.op == "gated_mlp":
            return [x, matrix(4, *up.shape), up, down], dy
        return [x, up, down, matrix(4, self.columns), matrix(5, self.width)], dy


JOBS = [
    Job(_LOSS, 8192, 1024, 151936, chunk_size=4096),
    Job(_LOSS, 16384, 4096, 128256, chunk_size=4096),
    Job(_LOSS, 131072, 4096, 128256, chunk_size=4096, alone=True),
    Job("gated_mlp", 16384, 576, 1536),
    Job("gated_mlp", 8192, 1024, 3072),
    Job("gated_mlp", 8192, 2048, 8192),
    Job("gated_mlp", 8192, 4096, 14336),
    Job(_LORA, 8192, 1024, 3072),
    Job(_LORA, 8192, 2048, 8192),
    Job(_LORA, 8192, 4096, 14336),
    Job("mlp", 65536, 256, 1024),
    Job("mlp", 16384, 768, 3072),
    Job("mlp", 8192, 2048, 8192),
]


def in_jax(job: Job) -> dict[str, Callable[..., Any]]:
    """Stock code recomputes its activation."""

    def gated(x: Any, gate: Any, up: Any, down: Any) -> jax.Array:
        return jax.checkpoint(lambda g, u: jax.nn.silu(g) * u)(x @ gate, x @ up) @ down

    def plain(x: Any, up: Any, down: Any, up_bias: Any, down_bias: Any) -> jax.Array:
        return jax.checkpoint(jax.nn.gelu)(x @ up + up_bias) @ down + down_bias

    def stock(x: Any, kernel: Any, labels: Any) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels((x @ kernel).astype(jnp.float32), labels).mean()

    def composed(x: Any, kernel: Any, labels: Any) -> jax.Array:
        return jk.cross_entropy(x @ kernel, labels, reuse_logits=True).mean()

    def of_mlp(f: Any) -> Any:
        return lambda arrays, dy: both_passes(f)(arrays, [dy])

    def of_loss(f: Any) -> Any:
        return lambda arrays, labels: jax.tree.leaves(jax.value_and_grad(f, (0, 1))(*arrays, labels))

    def of_adapted(f: Any) -> Any:
        return lambda arrays, given: both_passes(functools.partial(f, given[1]))(arrays, [given[0]])

    if job.op == _LORA:
        return {
            OURS: of_adapted(jk.accelerate(functools.partial(_adapted, False))),
            _STOCK: of_adapted(functools.partial(_adapted, True)),
        }
    if job.op != _LOSS:
        return {OURS: of_mlp(getattr(jk, job.op)), _STOCK: of_mlp(gated if job.op == "gated_mlp" else plain)}
    ours = functools.partial(jk.linear_cross_entropy, reduction="mean")
    chunked = functools.partial(ours, chunk_size=job.chunk_size)
    ways = {OURS: ours, f"chunks of {job.chunk_size}": chunked, "cuBLAS and cross_entropy": composed, _STOCK: stock}
    return {name: of_loss(f) for name, f in ({OURS: chunked} if job.alone else ways).items()}


def _adapted(recomputes: bool, frozen: Any, x: Any, *adapters: Any) -> jax.Array:
    def linear(i: int, x: Any) -> jax.Array:
        return x @ frozen[i] + 2 * (x @ adapters[2 * i] @ adapters[2 * i + 1])

    def hidden(gate: Any, up: Any) -> jax.Array:
        return jax.nn.silu(gate) * up

    return linear(2, (jax.checkpoint(hidden) if recomputes else hidden)(linear(0, x), linear(1, x)))


def in_torch(job: Job) -> dict[str, Callable[..., Any]]:
    """Functions of the same arrays, with matrices of (out, in), and of the labels or the cotangent."""
    import torch
    from torch.nn.functional import cross_entropy, gelu, linear, silu

    def gated(multiply: Any, x: Any, gate: Any, up: Any, down: Any) -> Any:
        return linear(multiply(linear(x, gate), linear(x, up)), down)

    formulas: dict[str, Any] = {
        _LOSS: lambda x, kernel, labels: cross_entropy(linear(x, kernel).float(), labels),
        "gated_mlp": lambda *arrays: gated(lambda g, u: silu(g) * u, *arrays),
        "mlp": lambda x, up, down, first, last: linear(gelu(linear(x, up, first), approximate="tanh"), down, last),
    }
    ways: dict[str, Any] = {"torch.compile": torch.compile(formulas[job.op], dynamic=False, fullgraph=True)}
    if installed("liger_kernel") and job.op != "mlp":
        from liger_kernel.ops.swiglu import LigerSiLUMulFunction
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        fused = functools.partial(gated, LigerSiLUMulFunction.apply)
        ways["Liger"] = liger_fused_linear_cross_entropy if job.op == _LOSS else fused

    def both(f: Any, arrays: list[Any], given: Any) -> list[Any]:
        y = f(*arrays, given) if job.op == _LOSS else f(*arrays)
        dx, *others = torch.autograd.grad(y, arrays, None if job.op == _LOSS else given)
        return [y.detach(), dx, *(each.t() for each in others)]

    return {name: functools.partial(both, f) for name, f in ways.items()}


def prepare(job: Job, framework: str) -> harness.Measure:
    return _prepare_jax(job) if framework == "JAX" else _prepare_torch(job)


def _prepare_jax(job: Job) -> harness.Measure:
    # Tuning the matmuls of a large vocabulary, in several processes at once, does not fit in the GPU's memory.
    # If XLA merged the gate's matmul with up's, stock would have to copy slices out of the result.
    options = (harness.UNTUNED if job.columns > 100_000 else harness.CUBLAS) | {"xla_gpu_dot_merger_threshold_mb": 0}
    make_inputs = jax.jit(job.inputs).lower().compile()
    types = make_inputs.out_info
    compiled: dict[str, Any] = {name: jax.jit(f).lower(*types).compile(options) for name, f in in_jax(job).items()}
    corners = jax.jit(lambda results: list(map(_corner, results))).lower(compiled[OURS].out_info).compile()

    def measure() -> dict[str, Any]:
        inputs = make_inputs()
        runs = {name: functools.partial(f, *inputs) for name, f in compiled.items()}
        return {
            name: {
                **times,
                "temporary_bytes": compiled[name].memory_analysis().temp_size_in_bytes,
                "samples": [np.asarray(y, np.float64) for y in corners(runs[name]())],
            }
            for name, times in _in_long_queues(runs, jax.block_until_ready, job.seconds).items()
        }

    return measure


def _prepare_torch(job: Job) -> harness.Measure:
    import torch

    (x, *others), given = jax.tree.map(to_torch, jax.jit(job.inputs)())
    arrays = [each.requires_grad_() for each in (x, *(each.t().contiguous() for each in others))]
    given = given.long() if job.op == _LOSS else given
    runs: dict[str, Any] = {name: functools.partial(f, arrays, given) for name, f in in_torch(job).items()}
    facts = {}
    for name, run in runs.items():
        samples = [_corner(y).double().cpu().numpy() for y in run()]
        torch.cuda.reset_peak_memory_stats()
        results = run()
        facts[name] = {"temporary_bytes": torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()}
        facts[name]["samples"] = samples
        del results
        torch.cuda.empty_cache()
    if job.op != _LOSS:  # PyTorch's host code takes longer than a small MLP does on the GPU.
        runs = {name: _as_cuda_graph(run) for name, run in runs.items()}

    def measure() -> dict[str, Any]:
        times = _in_long_queues(runs, lambda _: torch.cuda.synchronize(), job.seconds)
        return {name: times[name] | facts[name] for name in runs}

    return measure


def _as_cuda_graph(run: Callable[[], Any]) -> Callable[[], Any]:
    import torch

    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):  # cuBLAS sets up a workspace for each stream, which it cannot do in a capture.
        run()
    with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):  # JAX's threads use CUDA too.
        results = run()

    def replay() -> Any:
        graph.replay()
        return results

    return replay


def _corner(y: Any) -> Any:
    return y[(slice(256),) * y.ndim]


def _in_long_queues(
    runs: Mapping[str, Callable[[], Any]], wait: Callable[[Any], Any], seconds: float
) -> dict[str, Any]:
    """The milliseconds of each, by turn and as a median. Turns go back and forth, so all meet an equally hot card."""

    def timed(run: Callable[[], Any], calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            results = run()[0]  # Letting go of the gradients at once keeps the queue's memory bounded.
        wait(results)
        return (time.perf_counter() - start) / calls

    calls = {name: math.ceil(seconds / min(timed(run, 1), timed(run, 1))) for name, run in runs.items()}
    for name, run in runs.items():
        timed(run, math.ceil(calls[name] / 3))
    orders = (list(runs)[:: (-1) ** turn] for turn in range(TURNS))
    turns = [{name: timed(runs[name], calls[name]) for name in order} for order in orders]
    ms = {name: [round(1e3 * turn[name], 4) for turn in turns] for name in runs}
    return {name: {"ms": round(float(np.median(each)), 4), "turns_ms": each} for name, each in ms.items()}


def judged(results: dict[str, Any]) -> dict[str, Any]:
    """Without the samples, and with an error in the place of a contender whose samples are not stock's."""
    expected = results.get(_STOCK, {}).get("samples")

    def judge(each: dict[str, Any]) -> dict[str, Any]:
        pairs = zip(each["samples"], expected, strict=True) if expected and "samples" in each else ()
        error = np.max([0, *(np.linalg.norm(got - want) / np.linalg.norm(want) for got, want in pairs)])
        if not error <= _TOLERANCE:
            return {"error": f"wrong result: relative error {error:.2g}"}
        return {key: value for key, value in each.items() if key != "samples"}

    return {name: judge(each) for name, each in results.items()}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops.products", description=__doc__)
    parser.add_argument("--lora", action="store_true", help="time frozen MLPs with adapters instead")
    parser.add_argument("--json", type=pathlib.Path, help="default: benchmarks/results/products.json, or lora.json")
    args = parser.parse_args()
    harness.require_gpu()
    jobs = [job for job in JOBS if (job.op == _LORA) == args.lora]
    tasks = [(job, "JAX") for job in jobs] + [
        (job, "PyTorch") for job in jobs if installed("torch") and not job.alone and job.op != _LORA
    ]
    found: dict[Job, Any] = {}
    run: saved.Run = harness.machine() | {"ops": {}}
    for (job, framework), results in zip(tasks, harness.in_turns(prepare, tasks), strict=True):
        named = {OURS if framework == "JAX" else framework: results} if "error" in results else results
        found[job] = found.get(job, {}) | named
        run["ops"].setdefault(job.op, {})[job.label] = judged(found[job])
        saved.save(args.json or saved.RESULTS / f"{'lora' if args.lora else 'products'}.json", run)
    print(report.machine(run), report.product_tables(run), sep="\n\n")


if __name__ == "__main__":
    main()
