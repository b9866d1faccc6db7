"""RoPE, alone and after a head norm: forward plus backward, and one decoding step."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks.ops.case import (
    OURS,
    Case,
    Contender,
    both_passes,
    eager_and_compiled,
    in_float32,
    in_jax,
    installed,
    overwriting,
    random,
    to_torch,
)
from jaxkern import reference

SHAPES = ((4, 4096, 32, 128), (16, 4096, 8, 128), (28, 4096, 9, 64))
OTHER_WIDTHS = ((6, 4096, 32, 80), (5, 4096, 32, 96), (8, 4096, 8, 256))


@dataclasses.dataclass(frozen=True)
class Rope(Case):
    """A sequence of length 1 stands for decoding: forward only, with a traced position for each example."""

    op: str
    shape: tuple[int, ...]
    interleaved: bool = False
    rotary_dim: int | None = None
    with_torch: bool = True

    @property
    def label(self) -> str:
        parts = [" x ".join(map(str, self.shape)), *["interleaved"] * self.interleaved, *["forward"] * self.decodes]
        return ", ".join(parts + ([f"turning {self.rotary_dim}"] if self.rotary_dim else []))

    @property
    def decodes(self) -> bool:
        return self.shape[1] == 1

    @property
    def normed(self) -> bool:
        return self.op == "rms_norm_rope"

    @property
    def bytes(self) -> int:
        return (2 if self.decodes else 4 + self.normed) * 2 * math.prod(self.shape)

    @property
    def pairs(self) -> int:
        return (self.rotary_dim or self.shape[-1]) // 2

    @property
    def config(self) -> jk.RopeConfig:
        return jk.RopeConfig(rotary_dim=self.rotary_dim, interleaved=self.interleaved)

    def inputs(self) -> Any:
        args = [random(0, self.shape, jnp.bfloat16), *[random(1, self.shape[-1:], jnp.float32)] * self.normed]
        return args, [jnp.arange(self.shape[0])[:, None] + 100 if self.decodes else random(2, self.shape, jnp.bfloat16)]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        if self.decodes:
            return [jax.jit(self._ours(reference))(*jax.tree.map(jnp.float32, inputs[0]), positions=inputs[1][0])]
        return in_float32(self._ours(reference), inputs)

    def contenders(self) -> dict[str, Contender]:
        def stock(turn: Callable[..., Any], x: jax.Array, *scale: jax.Array, positions: Any = None) -> jax.Array:
            y = nn.RMSNorm(dtype=x.dtype).apply({"params": {"scale": scale[0]}}, x) if scale else x
            angles = (jnp.arange(x.shape[1]) if positions is None else positions)[..., None, None] * self._frequencies()
            return turn(jnp, y, jnp.cos(angles), jnp.sin(angles)).astype(x.dtype)

        def timed(f: Callable[..., Any]) -> Contender:
            return in_jax(
                (lambda args, positions: [f(*args, positions=positions[0])]) if self.decodes else both_passes(f)
            )

        found = {OURS: timed(self._ours(jk)), "stock JAX": timed(functools.partial(stock, self._turn))}
        if not self.interleaved:
            found["stock JAX, rotate_half"] = timed(functools.partial(stock, self._rotate_half))
        if self.rotary_dim:
            reusing = functools.partial(jk.rope, config=self.config, reuse_input=True)
            found[f"{OURS}, reuse_input"] = overwriting(both_passes(reusing), 2)
        return found | (self._torch() if self.with_torch and not self.decodes and installed("torch") else {})

    def _frequencies(self) -> np.ndarray:
        return (10000.0 ** -(np.arange(self.pairs) / self.pairs)).astype(np.float32)

    def _angles(self) -> np.ndarray:
        return np.arange(self.shape[1], dtype=np.float32)[:, None] * self._frequencies()

    def _ours(self, module: Any) -> Callable[..., jax.Array]:
        if self.op == "apply_rope":
            return lambda x: module.apply_rope(
                x, np.cos(self._angles()), np.sin(self._angles()), interleaved=self.interleaved
            )
        return lambda *args, positions=None: getattr(module, self.op)(*args, positions=positions, config=self.config)

    def _turn(self, xp: Any, x: Any, cos: Any, sin: Any) -> Any:
        """The usual formula, in jnp or torch."""
        n = self.pairs
        a, b = (x[..., 0 : 2 * n : 2], x[..., 1 : 2 * n : 2]) if self.interleaved else (x[..., :n], x[..., n : 2 * n])
        parts = [a * cos - b * sin, b * cos + a * sin]
        if self.interleaved:
            parts = [xp.stack(parts, -1).reshape(*x.shape[:-1], 2 * n)]
        return xp.concatenate(parts + [x[..., 2 * n :]] * (2 * n < x.shape[-1]), -1)

    def _rotate_half(self, xp: Any, x: Any, cos: Any, sin: Any) -> Any:
        """The formula as transformers and flax write it."""
        n = self.pairs
        cos, sin = xp.concatenate([cos, cos], -1), xp.concatenate([-sin, sin], -1)
        turned = x[..., : 2 * n] * cos + xp.concatenate([x[..., n : 2 * n], x[..., :n]], -1) * sin
        return xp.concatenate([turned, x[..., 2 * n :]], -1)

    def _torch(self) -> dict[str, Contender]:
        import torch

        angles = torch.from_numpy(self._angles()).cuda()[:, None]
        cos, sin = angles.cos().bfloat16(), angles.sin().bfloat16()

        def stock(x: Any, *scale: Any) -> Any:
            return self._turn(
                torch, torch.nn.functional.rms_norm(x, x.shape[-1:], scale[0], 1e-6) if scale else x, cos, sin
            )

        found = eager_and_compiled(stock)
        if installed("liger_kernel") and not self.normed and not self.interleaved:
            found["Liger"] = Contender(lambda inputs: self._bind_liger(inputs, cos, sin))
        return found

    def _bind_liger(self, inputs: Any, cos: Any, sin: Any) -> Callable[[], Sequence[Any]]:
        """Liger turns queries and keys in one call, so the heads are split between the two."""
        import torch
        from liger_kernel.ops.rope import LigerRopeFunction

        queries = 1 << (self.shape[2] - 1).bit_length() - 1
        x, dy = (
            [part.contiguous().transpose(1, 2) for part in to_torch(array).tensor_split([queries], dim=2)]
            for (array,) in inputs
        )
        x = [part.requires_grad_() for part in x]
        tables = [torch.cat([table, table], -1).transpose(0, 1).contiguous() for table in (cos, sin)]

        def run() -> Sequence[Any]:
            y = LigerRopeFunction.apply(*x, *tables, None, 1, self.rotary_dim)
            return [tuple(part.transpose(1, 2) for part in each) for each in (y, torch.autograd.grad(y, x, dy))]

        return run


@dataclasses.dataclass(frozen=True)
class VisionRope(Rope):
    """M-RoPE, or tables with a row for each token. Stock JAX gets the same positions or tables."""

    @property
    def config(self) -> jk.RopeConfig:
        side = self.pairs * 5 // 16
        return jk.RopeConfig(sections=(self.pairs - 2 * side, side, side), interleaved_sections=True)

    @property
    def bytes(self) -> int:
        tables = 2 * 2 * 4 * math.prod(self.shape[:2]) * self.pairs  # Two in float32, read by both passes.
        return super().bytes + tables * (self.op == "token_tables")

    def inputs(self) -> Any:
        positions = jax.random.randint(jax.random.key(0), (*self.shape[:2], 3), 0, 4096)
        return *super().inputs(), [positions] if self.op == "mrope" else self._tables(positions)

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return in_float32(lambda x: self._ours(reference)(x, *inputs[2]), inputs[:2])

    def contenders(self) -> dict[str, Contender]:
        def stock(x: jax.Array, *given: jax.Array) -> jax.Array:
            cos, sin = self._tables(*given) if self.op == "mrope" else given
            return self._turn(jnp, x, cos[:, :, None], sin[:, :, None]).astype(x.dtype)

        def timed(f: Callable[..., jax.Array]) -> Contender:
            return in_jax(lambda args, cotangents, given: both_passes(lambda x: f(x, *given))(args, cotangents))

        return {OURS: timed(self._ours(jk)), "stock JAX": timed(stock)}

    def _ours(self, module: Any) -> Callable[..., jax.Array]:
        return functools.partial(module.rope, config=self.config) if self.op == "mrope" else module.apply_rope

    def _tables(self, positions: jax.Array) -> list[jax.Array]:
        assert self.config.sections
        pair = np.arange(self.pairs)
        angles = positions[..., pair % 3 * (pair < 3 * self.config.sections[1])] * self._frequencies()
        return [jnp.cos(angles), jnp.sin(angles)]


def cases(op: str) -> list[Case]:
    if op in ("mrope", "token_tables"):
        return [VisionRope(op, shape) for shape in SHAPES]
    found: list[Case] = [Rope(op, shape) for shape in SHAPES]
    if op == "rope":
        found += [Rope(op, shape, interleaved=True) for shape in SHAPES]
        found += [Rope(op, shape, rotary_dim=shape[-1] // part) for part in (2, 4) for shape in SHAPES]
        found += [Rope(op, shape, style) for shape in OTHER_WIDTHS for style in (False, True)]
    if op != "apply_rope":
        found += [Rope(op, (batch, 1, 32, 128)) for batch in (1, 64)]
    return found
