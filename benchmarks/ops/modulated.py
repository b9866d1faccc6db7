"""A diffusion transformer's gated, modulated LayerNorm, and one device's share of a norm under tensor parallelism."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp

import jaxkern as jk
from benchmarks.ops.case import (
    OURS,
    Case,
    Contender,
    RowsCase,
    both_passes,
    eager_and_compiled,
    in_float32,
    in_jax,
    installed,
    random,
)
from benchmarks.ops.norms import ARRAY_BYTES
from jaxkern import reference
from jaxkern._gpu.card import Target
from jaxkern._ops.norm.kernels import Norm, NormBackward
from jaxkern._ops.norm.reference import BackwardOperands, Operands, Options


@dataclasses.dataclass(frozen=True)
class Gated(Case):
    op: str
    shape: tuple[int, int, int]

    @property
    def label(self) -> str:
        return " x ".join(map(str, self.shape))

    @property
    def bytes(self) -> int:
        return (4 + 6) * 2 * math.prod(self.shape)

    def inputs(self) -> Any:
        examples, _, width = self.shape
        arrays = [random(i, self.shape, jnp.bfloat16) for i in range(4)]
        return arrays[:2] + [random(4 + i, (examples, 1, width), jnp.bfloat16) for i in range(3)], arrays[2:]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return in_float32(functools.partial(_gated, reference), inputs, shared_gradient=False)

    def contenders(self) -> dict[str, Contender]:
        flax_norm = functools.partial(nn.LayerNorm(use_scale=False, use_bias=False, dtype=jnp.bfloat16).apply, {})
        ways = {OURS: functools.partial(_gated, jk), "flax": functools.partial(_stock, flax_norm)}
        found = {name: in_jax(both_passes(f, shared_gradient=False)) for name, f in ways.items()}
        if installed("torch"):
            from torch.nn import functional

            stock = functools.partial(_stock, lambda x: functional.layer_norm(x, x.shape[-1:], eps=1e-6))
            found |= eager_and_compiled(stock, shared_gradient=False)
        return found


def _gated(module: Any, x: Any, residual: Any, scale: Any, shift: Any, gate: Any) -> Any:
    return module.add_layer_norm(x, residual, scale, shift, gate=gate, scale_offset=1.0)


def _stock(norm: Any, x: Any, residual: Any, scale: Any, shift: Any, gate: Any) -> Any:
    total = residual + gate * x
    return norm(total) * (1 + scale) + shift, total


@dataclasses.dataclass(frozen=True)
class Shard(RowsCase):
    """An RMSNorm's steps on a shard, forward plus backward. A barrier stands for each exchange, on both sides."""

    @property
    def bytes(self) -> int:
        return (3 + 5) * 2 * self.rows * self.width

    def inputs(self) -> Any:
        x, dy = (random(i, (self.rows, self.width), jnp.bfloat16) for i in range(2))
        return [x, random(2, (self.width,), jnp.float32)], [dy]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return in_float32(reference.rms_norm, inputs)

    def contenders(self) -> dict[str, Contender]:
        def stock(x: jax.Array, scale: jax.Array) -> jax.Array:
            wide = x.astype(jnp.float32)
            mean_square = jax.lax.optimization_barrier(jnp.mean(wide * wide, axis=-1, keepdims=True))
            return (wide * jax.lax.rsqrt(mean_square + 1e-6) * scale).astype(x.dtype)

        return {OURS: in_jax(self.in_steps), "stock JAX": in_jax(both_passes(stock))}

    @staticmethod
    def in_steps(args: Sequence[jax.Array], cotangents: Sequence[jax.Array], interpret: bool = False) -> list[Any]:
        (x, scale), target = args, Target.of(interpret=interpret)
        options, operands = (
            Options(centre=False, epsilon=1e-6, scale_offset=0.0, dtype=x.dtype),
            Operands(x, scale=scale),
        )

        def run(kernel: Any, operands: Any) -> Any:
            first, second = kernel.steps()
            return second.launch(target, (operands, jax.lax.optimization_barrier(first.launch(target, operands))))

        backward = NormBackward(options, jax.tree.map(jnp.result_type, operands))
        gradients = run(backward, BackwardOperands(x, dy=cotangents[0], scale=scale))
        return [run(Norm(options), operands).y, gradients.x, gradients.scale]


def cases(op: str) -> list[Case]:
    if op == "norm_shard":
        return [Shard(op, ARRAY_BYTES // 2 // width, width) for width in (256, 512, 1024, 1152, 2048, 2560, 4096)]
    sizes = [(tokens, width) for width in (1024, 1152, 3072) for tokens in (256, 4096)]
    return [Gated(op, (round(ARRAY_BYTES / 2 / tokens / width), tokens, width)) for tokens, width in sizes]
