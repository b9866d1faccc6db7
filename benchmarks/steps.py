"""Compiles and measures one whole train step."""

import time
from collections.abc import Callable
from typing import Any

import jax

from benchmarks import harness, tracing

# Both sides use cuBLAS for every product, as is usual on Hopper: it also compiles several times faster.
COMPILER_OPTIONS: dict[str, Any] = {"xla_gpu_enable_triton_gemm": False}
# XLA merges the q, k and v products into one, and must then copy slices out of it for any kernel but its own.
UNMERGED = {"xla_gpu_dot_merger_threshold_mb": 0}
# Tuning the products on a vocabulary this large, in several processes at once, does not fit in the GPU's memory.
UNTUNED_ABOVE, UNTUNED = 100_000, {"xla_gpu_autotune_level": 0}
PROFILED_STEPS = 4

type Measure = Callable[[], dict[str, Any]]


def options(vocabulary: int, merge_products: bool) -> dict[str, Any]:
    return COMPILER_OPTIONS | ({} if merge_products else UNMERGED) | (UNTUNED if vocabulary > UNTUNED_ABOVE else {})


def prepare(create: Callable[[], Any], step: Callable[..., Any], batch: Any, options: dict[str, Any]) -> Measure:
    """Compiles `state, loss = step(state, batch)`, and returns the function that measures it."""
    lowered_create = jax.jit(create).lower()
    start = time.perf_counter()
    compiled = jax.jit(step, donate_argnums=0).lower(lowered_create.out_info, batch).compile(options)
    compile_s = time.perf_counter() - start
    initial, memory = lowered_create.compile(options), compiled.memory_analysis()
    assert memory is not None

    def measure() -> dict[str, Any]:
        state, on_device, losses = initial(), jax.device_put(batch), []

        def run() -> jax.Array:
            nonlocal state
            state, loss = compiled(state, on_device)
            losses.append(loss)
            return loss

        return {
            "ms": harness.wall_ms(run, steps=10),
            "peak_bytes": memory.argument_size_in_bytes + memory.temp_size_in_bytes,
            "compile_s": round(compile_s, 1),
            "loss_at_step_10": round(float(losses[9]), 3),
            **tracing.summary(tracing.record(run, PROFILED_STEPS), PROFILED_STEPS),
        }

    return measure
