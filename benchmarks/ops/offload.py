"""Optimizer state in host memory: `python -m benchmarks.ops.offload`. Wall time, since the work is copies.

Each contender runs in a process of its own, so that the peak memory is its own.
"""

import argparse
import math
import pathlib
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental.compute_on import compute_on

from benchmarks import harness, report, saved
from benchmarks.ops.adam import donating_step
from benchmarks.ops.case import installed
from jaxkern import optim

HOST, DEVICE = jax.memory.Space.Host, jax.memory.Space.Device
CONTENDERS = ("jaxkern cpu_adamw", "device_put each way", "jaxkern adamw, state on the GPU", "XLA on the host's cores")


def shapes(layers: int) -> list[tuple[int, ...]]:
    """A Llama of width 2048. Twenty layers make 1.01 billion parameters."""
    layer = [(2048,)] * 2 + [(2048, 2048), (2048, 512)] * 2 + [(2048, 5632)] * 2 + [(5632, 2048)]
    return [(2560 * layers, 2048), (2048,), *layer * layers]


def _transformation(name: str) -> optax.GradientTransformation:
    if name.startswith("jaxkern"):
        return (optim.cpu_adamw if "cpu_adamw" in name else optim.adamw)(1e-3)
    stock = optax.adamw(1e-3)

    def move(tree: Any, space: Any) -> Any:
        return jax.tree.map(lambda x: jax.device_put(x, space) if x.ndim else x, tree)

    def update(grads: Any, state: Any, params: Any = None) -> Any:
        if name.startswith("XLA"):
            spaces = jax.tree.map(lambda x: HOST if x.ndim else DEVICE, (grads, state))
            on_host = compute_on(jax.jit(stock.update), compute_type="device_host", out_memory_spaces=spaces)
            updates, state = on_host(move(grads, HOST), state, move(params, HOST))
            return move(updates, DEVICE), state
        updates, state = stock.update(grads, move(state, DEVICE), params)
        return updates, move(state, HOST)

    return optax.GradientTransformation(lambda params: move(stock.init(params), HOST), update)


def _in_jax(name: str, layers: int) -> tuple[Callable[[], float], dict[str, Any]]:
    tx = _transformation(name)
    params, grads = ([jnp.full(shape, value) for shape in shapes(layers)] for value in (1.0, 0.5))
    state = tx.init(params)
    step = donating_step(tx).lower(params, state, grads).compile()
    memory = step.memory_analysis()

    def run() -> float:
        nonlocal params, state
        params, state = jax.block_until_ready(step(params, state, grads))
        return float(params[1][0])

    held = sum(x.nbytes for x in jax.tree.leaves((params, grads, state)) if x.sharding.memory_kind == "device")
    return run, {"gpu_bytes": held + memory.temp_size_in_bytes}


def _in_torch(layers: int) -> tuple[Callable[[], float], dict[str, Any]]:
    import torch

    params, grads = ([torch.full(shape, value, device="cuda") for shape in shapes(layers)] for value in (1.0, 0.5))
    copies = [torch.ones(param.shape, pin_memory=True) for param in params]
    for copy in copies:
        copy.grad = torch.empty(copy.shape, pin_memory=True)
    optimizer = torch.optim.AdamW(copies, 1e-3, weight_decay=1e-4, fused=True)

    def run() -> float:
        for copy, grad in zip(copies, grads, strict=True):
            copy.grad.copy_(grad, non_blocking=True)
        torch.cuda.synchronize()
        optimizer.step()
        for param, copy in zip(params, copies, strict=True):
            param.copy_(copy, non_blocking=True)
        return float(params[1][0])

    return run, {"gpu_bytes": torch.cuda.max_memory_allocated()}


def _link_alone(layers: int) -> tuple[Callable[[], float], dict[str, Any]]:
    """The floor: the moments' bytes going both ways at once, and nothing else."""
    import torch

    piece = 1 << 26
    host, device = (
        [torch.empty(piece, **where) for _ in range(2)] for where in ({"pin_memory": True}, {"device": "cuda"})
    )
    streams = [torch.cuda.Stream() for _ in range(2)]

    def run() -> float:
        for start in range(0, total := 2 * sum(map(math.prod, shapes(layers))), piece):
            for stream, (to, source) in zip(streams, ((device[0], host[0]), (host[1], device[1])), strict=True):
                with torch.cuda.stream(stream):
                    to[: total - start].copy_(source[: total - start], non_blocking=True)
        torch.cuda.synchronize()
        return math.nan

    return run, {}


def prepare(name: str, layers: int) -> Callable[[], dict[str, Any]]:
    def measure() -> dict[str, Any]:
        run, facts = _IN_TORCH[name](layers) if name in _IN_TORCH else _in_jax(name, layers)
        times = []
        for _ in range(3):
            start = time.perf_counter()
            value = run()
            times.append(time.perf_counter() - start)
        if abs(value - 0.997) > 1e-5:  # Three steps of a constant gradient.
            raise ValueError(f"wrong result: {value}")
        return {"ms": round(min(times) * 1e3, 1), **facts}

    return measure


_IN_TORCH = {"PyTorch on the host's cores": _in_torch, "the link alone, both ways at once": _link_alone}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops.offload", description=__doc__)
    parser.add_argument("--layers", type=int, default=20, help="50M parameters each")
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "offload.json")
    args = parser.parse_args()
    harness.require_gpu()
    names = [*CONTENDERS, *(_IN_TORCH if installed("torch") else ())]
    results: dict[str, Any] = {}
    run = harness.machine() | {"parameters": sum(map(math.prod, shapes(args.layers))), "contenders": results}
    for name, result in zip(names, harness.in_turns(prepare, [(name, args.layers) for name in names]), strict=True):
        results[name] = result
        saved.save(args.json, run)
    print(report.offload_table(run))


if __name__ == "__main__":
    main()
