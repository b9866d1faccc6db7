"""How long `accelerate` takes on 30 layers and on 300: `python -m benchmarks.steps.rewrite_time`. Needs no GPU."""

import functools
import time
from collections.abc import Callable
from typing import Any

import jax

import jaxkern as jk
from benchmarks import harness, report, saved
from benchmarks.steps.models import ordinary


def seconds_to_trace(f: Callable[..., Any], *args: Any) -> float:
    """The least of three times, each with JAX's caches empty."""

    def once() -> float:
        jax.clear_caches()
        start = time.perf_counter()
        jax.make_jaxpr(lambda *args: f(*args))(*args)
        return time.perf_counter() - start

    return round(min(once() for _ in range(3)), 2)


def measure(layers: int) -> dict[str, float]:
    model = ordinary.MODELS["Qwen3-0.6B"].clone(layers=layers)
    batch = model.batch()
    args = jax.eval_shape(functools.partial(model.init, jax.random.key(0)), batch), batch
    with jk.use_backend("mosaic"):  # Without a GPU, "auto" would keep a second copy of the program for the CPU.
        return {
            "stock": seconds_to_trace(model.apply, *args),
            "accelerate": seconds_to_trace(jk.accelerate(model.apply), *args),
        }


def main() -> None:
    run = harness.machine() | {"seconds": {str(layers): measure(layers) for layers in (30, 300)}}
    saved.save(saved.RESULTS / "rewrite_time.json", run)
    print(report.rewrite_table(run))


if __name__ == "__main__":
    main()
