"""Says which backend each op takes on this machine and why, and checks it against its reference."""

import argparse
import importlib.metadata
import logging
import os
import platform
import sys
import threading
import typing
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
from rich import progress

import jaxkern as jk
from jaxkern import optim
from jaxkern._core.backend import Backend, requested
from jaxkern._gpu.card import built_as
from jaxkern.testing import assert_matches_reference

_THREADS = 6


class _Choices(logging.Handler):
    """Keeps, for each thread, the first backend that an op has chosen and why."""

    def __init__(self) -> None:
        super().__init__()
        self.own = threading.local()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name == "jaxkern" and not getattr(self.own, "first", None):
            self.own.first = record.getMessage().split(": ", 1)[1]


def _checks(rows: int) -> dict[str, Callable[[], None]]:
    """Small inputs that reach each way of laying out a row: narrow, unaligned, in a cluster or in two passes."""
    rng = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return rng.standard_normal(shape, np.float32)

    def words(*shape: int) -> np.ndarray:
        return rng.integers(-(2**31), 2**31, shape, np.int32)

    def adam(params: list[np.ndarray], grads: list[np.ndarray]) -> None:
        ours, reference = (optim.adamw(0.1, eps=0.1, max_grad_norm=1.0, backend=name) for name in (None, "xla"))
        results = (jax.jit(partial(optim.step, tx))(grads, tx.init(params), params)[0] for tx in (ours, reference))
        jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-6, atol=2e-6), *results)

    def adam_in_8_bits(params: np.ndarray, grads: np.ndarray) -> None:
        ours, reference = (optim.adamw(0.1, moment_bits=8, backend=name) for name in (None, "xla"))
        state = jax.jit(partial(optim.step, ours))(params, ours.init(params), params)[1]
        results = (jax.jit(partial(optim.step, tx))(grads, state, params) for tx in (ours, reference))
        for got, want in zip(*map(jax.tree.leaves, results), strict=True):  # A tie may round to either code.
            np.testing.assert_allclose(np.float32(got), want, rtol=2e-6, atol=1 if got.itemsize == 1 else 2e-6)

    in_float8 = jk.accelerate(lambda x, up, down: jax.nn.gelu(x @ up) @ down, precision="float8")
    float8_shapes = [(4096, 2048), *[(2048, 2048)] * 2] if rows > 1000 else [(256, 256)] * 3  # What "auto" takes.
    x, wide, heads = normal(rows, 768).astype(jnp.bfloat16), normal(rows // 8 + 1, 8197), normal(2, rows, 3, 64)
    narrow, up = x[:, :200], normal(200, 1032) / 14  # With a matrix this small, "auto" takes the fused matmul.
    length = min(rows, 300)
    query, key = (normal(2, length, count, 64).astype(jnp.bfloat16) for count in (2, 1))
    calls: list[tuple[typing.Any, ...]] = [
        (jk.layer_norm, wide, normal(8197), normal(8197)),
        (jk.rms_norm, x, normal(768)),
        (jk.add_layer_norm, x, normal(rows, 768), normal(768), normal(768)),
        (jk.add_rms_norm, x, x[::-1], normal(768)),
        (jk.rope, heads, np.arange(rows) + 10**6),
        (jk.apply_rope, heads, normal(rows, 32), normal(rows, 32)),
        (jk.rms_norm_rope, heads, normal(64)),
        (jk.softmax, np.tile(wide, 2)),
        (jk.log_softmax, x),
        (jk.cross_entropy, wide, np.arange(len(wide))),
        (jk.kl_divergence, wide, 2 * wide[:, ::-1]),
        (jk.linear_cross_entropy, narrow, normal(200, 1001) / 14, np.arange(rows) % 1001),
        (jk.gated_mlp, narrow, up, up[::-1], up.T),
        (jk.mlp, narrow, up, up.T, normal(1032), normal(200)),
        (jk.ragged_dot, narrow, normal(5, 200, 520) / 14, np.array([rows // 7, 0, rows // 2, 1, rows // 4])),
        (jk.dot_product_attention, query, key, key[::-1], None, rng.random((2, 1, length, length)) < 0.5),
        (jk.argmax, wide),
        (jk.row_sum, x),
        (jk.col_sum, x),
        (jk.dequantize_awq, words(64, 16), normal(2, 128).astype(np.float16), words(2, 16)),
    ]
    ops = {call[0].__name__: partial(assert_matches_reference, *call) for call in calls}
    float8_arrays = ((normal(*shape) / 32).astype(jnp.bfloat16) for shape in float8_shapes)
    return ops | {
        "optim.adamw": partial(adam, *([normal(rows, 33), normal(5)] for _ in range(2))),
        "optim.adamw, 8 bits": partial(adam_in_8_bits, normal(65, 96), normal(65, 96)),
        'precision="float8"': partial(assert_matches_reference, in_float8, *float8_arrays),
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m jaxkern", description=__doc__)
    parser.add_argument("--backend", choices=typing.get_args(Backend), help="default: JAXKERN_BACKEND, or auto")
    try:
        backend = requested(parser.parse_args().backend)
        other_card = built_as()
    except ValueError as error:
        parser.error(str(error))

    versions = [f"Python {platform.python_version()}"]
    for package in ("jaxkern", "jax", "jaxlib", "flax", "optax"):
        try:
            versions.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            versions.append(f"{package} (not installed)")
    device = jax.local_devices()[0]
    capability = f", compute capability {device.compute_capability}" if device.platform == "gpu" else ""
    print(f"{', '.join(versions)}\n{jax.local_device_count()} x {device.device_kind}{capability}{other_card}\n")

    log, choices = logging.getLogger("jaxkern"), _Choices()
    log.addHandler(choices)
    log.setLevel(logging.DEBUG)
    log.propagate = False

    def run(check: Callable[[], None]) -> str:
        choices.own.first = None
        try:
            with jk.use_backend(backend):
                check()
            verdict = "ok"
        except Exception as error:  # Whatever goes wrong on an untried card belongs in the report.
            verdict = f"FAILED ({type(error).__name__}: {' '.join(str(error).split())[:300]})"
        return f"{verdict}: {choices.own.first or 'no backend'}"

    checks, failures = _checks(rows=2311 if device.platform == "gpu" and backend != "interpret" else 11), 0
    # Most of the time goes to compilers, which run side by side. The interpreter runs one kernel at a time.
    pool = ThreadPoolExecutor(1 if backend == "interpret" else _THREADS)
    try:
        lines, quiet = zip(checks, pool.map(run, checks.values()), strict=True), not sys.stdout.isatty()
        for name, line in progress.track(lines, "Checking", len(checks), transient=True, disable=quiet):
            failures += not line.startswith("ok")
            print(f"{name:<23}{line}", flush=True)
    finally:
        pool.shutdown(cancel_futures=True)
    print(f"\n{failures} failed." if failures else "\nEvery op matches its reference.")
    return int(failures > 0)


if __name__ == "__main__":
    # XLA would time many kernels for each matmul of the references.
    os.environ["XLA_FLAGS"] = f"--xla_gpu_autotune_level=0 {os.environ.get('XLA_FLAGS', '')}"
    sys.exit(main())
