"""Attention, forward plus backward, beside cuDNN and FlexAttention: `python -m benchmarks.ops.attention`."""

import argparse
import dataclasses
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
import jaxkern.reference
from benchmarks import harness, report, saved
from benchmarks.ops import runner
from benchmarks.ops.case import OURS, installed, random, to_torch

_REPEATS, _TOLERANCE = 11, 2e-2
_DOCUMENT, _WINDOW = 500, 1024
_MAX_ARRAY = 1 << 27  # The most elements of a mask that is also tried as an array.
_MAX_STORED = 1 << 29  # The most scores that the reference is given.
_CHECKED = 1024  # Results are compared with the reference at so many positions, which must see no later ones.


@dataclasses.dataclass(frozen=True)
class Job:
    name: str
    batch: int
    length: int
    heads: int
    key_heads: int
    width: int
    mask: str
    softcap: float | None = None
    biased: bool = False

    @property
    def label(self) -> str:
        return f"{self.name}, {self.batch} x {self.length} x {self.heads} / {self.key_heads} x {self.width}"

    def visible(self, example: Any, query: Any, key: Any) -> Any:
        """For integer arrays of any framework."""
        if self.mask == "packed":
            return (key <= query) & (_document(example, query) == _document(example, key))
        if self.mask == "padded":
            return key < self.length - 8 * example
        return {"causal": key <= query, "window": (key <= query) & (query - key < _WINDOW), "none": key >= 0}[self.mask]

    def flags(self) -> dict[str, Any]:
        examples = np.arange(self.batch, dtype=np.int32)
        ways: dict[str, dict[str, Any]] = {
            "causal": {"is_causal": True},
            "packed": {"is_causal": True, "segment_ids": _document(examples[:, None], np.arange(self.length))},
            "window": {"is_causal": True, "local_window_size": (_WINDOW - 1, 0)},
            "padded": {"key_value_seq_lengths": self.length - 8 * examples},
            "none": {},
        }
        return ways[self.mask]

    def inputs(self) -> tuple[list[jax.Array], jax.Array]:
        """The arrays to differentiate by, and the result's cotangent."""
        shapes = [(self.batch, self.length, n, self.width) for n in (self.heads, *[self.key_heads] * 2, self.heads)]
        *arrays, cotangent = (random(i, shape, jnp.bfloat16) for i, shape in enumerate(shapes))
        return arrays + [
            random(4, (self.heads, self.length, self.length), jnp.float32) for _ in range(self.biased)
        ], cotangent

    def array(self, length: int) -> jax.Array:
        examples, positions = jnp.arange(self.batch).reshape(-1, 1, 1, 1), jnp.arange(length)
        return jnp.broadcast_to(self.visible(examples, positions[:, None], positions), (self.batch, 1, length, length))

    def error(self, result: np.ndarray) -> float:
        arrays, length = self.inputs()[0], min(self.length, _CHECKED)
        start = [x[:, :length] for x in arrays[:3]] + arrays[3:]
        attend = functools.partial(jaxkern.reference.dot_product_attention, softcap=self.softcap)
        want = np.float32(jax.jit(attend)(*start, mask=self.array(length)))
        return float(np.linalg.norm(np.float32(result[:, :length]) - want) / np.linalg.norm(want))


JOBS = [
    Job("Causal", 4, 2048, 32, 8, 64, "causal"),
    Job("Causal", 4, 2048, 16, 8, 128, "causal"),
    Job("Causal", 1, 8192, 32, 8, 128, "causal"),
    Job("Packed documents", 2, 4096, 16, 4, 128, "packed"),
    Job("Window and cap", 2, 4096, 8, 4, 256, "window", softcap=50.0),
    Job("Padded", 32, 512, 12, 12, 64, "padded"),
    Job("ViT", 128, 197, 12, 12, 64, "none"),
    Job("Padded, with a learned bias", 32, 512, 12, 12, 64, "padded", biased=True),
    Job("Causal", 2, 4096, 8, 4, 256, "causal"),
    Job("Packed documents", 1, 8192, 16, 4, 128, "packed"),
    Job("Packed documents", 1, 65536, 16, 4, 128, "packed"),
]


def in_jax(job: Job) -> dict[str, Callable[..., jax.Array]]:
    """Functions of the mask as an array, and of the inputs. cuDNN has no cap, so it runs without."""
    flags = job.flags()
    ours: Any = functools.partial(jk.dot_product_attention, softcap=job.softcap)
    cudnn: Any = functools.partial(jax.nn.dot_product_attention, implementation="cudnn")
    plain: Any = functools.partial(jaxkern.reference.dot_product_attention, softcap=job.softcap)
    fits, suits_cudnn = job.batch * job.length**2 <= _MAX_ARRAY, job.length % 2 == 0 and not job.biased
    ways: dict[str, Any] = {
        OURS: fits and (lambda mask, *arrays: ours(*arrays, mask=mask)),
        f"{OURS}, by flags": lambda _, *arrays: ours(*arrays, **flags),
        "cuDNN, by flags": suits_cudnn and job.mask != "packed" and (lambda _, *arrays: cudnn(*arrays, **flags)),
        "cuDNN": suits_cudnn and fits and (lambda mask, *arrays: cudnn(*arrays, mask=mask)),
        "reference": job.batch * job.heads * job.length**2 <= _MAX_STORED
        and (lambda mask, *arrays: plain(*arrays, mask=mask)),
    }
    return {name: f for name, f in ways.items() if f}


def both_passes(
    f: Callable[..., jax.Array], mask: Any, arrays: list[jax.Array], cotangent: jax.Array
) -> list[jax.Array]:
    result, pullback = jax.vjp(functools.partial(f, mask), *arrays)
    return [result, *pullback(cotangent)]


def prepare(job: Job, framework: str) -> harness.Measure:
    return _prepare_jax(job) if framework == "JAX" else _prepare_torch(job)


def _prepare_jax(job: Job) -> harness.Measure:
    ways, runs = in_jax(job), {}
    inputs = jax.jit(job.array, static_argnums=0)(job.length) if OURS in ways else None, *job.inputs()
    for name, f in ways.items():
        compiled: Any = jax.jit(functools.partial(both_passes, f)).lower(*inputs).compile(harness.UNTUNED)
        facts = {"temporary_bytes": compiled.memory_analysis().temp_size_in_bytes}
        runs[name] = functools.partial(compiled, *inputs), facts, job.error(np.asarray(compiled(*inputs)[0]))
    return lambda: {name: _measured(*each) for name, each in runs.items()}


def _prepare_torch(job: Job) -> harness.Measure:
    """Its block mask is made beforehand, and is not timed."""
    import torch
    from torch.nn.attention import flex_attention

    arrays, cotangent = jax.tree.map(lambda x: to_torch(x).transpose(1, 2), job.inputs())
    arrays, attend = [x.requires_grad_() for x in arrays], torch.compile(flex_attention.flex_attention)
    sizes = job.batch, None, job.length, job.length
    blocks = flex_attention.create_block_mask(lambda example, _, query, key: job.visible(example, query, key), *sizes)
    cap = job.softcap and (lambda score, *_: job.softcap * torch.tanh(score / job.softcap))

    def run() -> list[Any]:
        result = attend(*arrays, cap, blocks, enable_gqa=True)
        return [result.detach(), *torch.autograd.grad(result, arrays, cotangent)]

    error = job.error(run()[0].transpose(1, 2).float().cpu().numpy())
    return lambda: {"FlexAttention": _measured(run, {}, error)}


def _measured(run: Callable[[], Any], facts: dict[str, Any], error: float) -> dict[str, Any]:
    if not error <= _TOLERANCE:
        return {"error": f"wrong result: relative error {error:.2g}"}
    return {"us": round(sum(runner.kernel_times(run, _REPEATS)), 1), **facts}


def _document(example: Any, position: Any) -> Any:
    return (position + 171 * example) // _DOCUMENT


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.ops.attention", description=__doc__)
    parser.add_argument("--json", type=pathlib.Path, default=saved.RESULTS / "attention.json")
    args = parser.parse_args()
    harness.require_gpu()
    tasks = [(job, "JAX") for job in JOBS] + [(job, "PyTorch") for job in JOBS[:7] if installed("torch")]
    run: saved.Run = harness.machine() | {"jobs": {}}
    for (job, framework), results in zip(tasks, harness.in_turns(prepare, tasks), strict=True):
        run["jobs"].setdefault(job.label, {}).update({framework: results} if "error" in results else results)
        saved.save(args.json, run)
    print(report.machine(run), report.attention_table(run), sep="\n\n")


if __name__ == "__main__":
    main()
