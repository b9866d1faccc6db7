"""The train step of `ordinary.Llama` in PyTorch with torchao's fp8, with each layer and the loss compiled."""

import gc
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.nn import functional
from torchao.float8 import convert_to_float8_training

from benchmarks import harness
from benchmarks.steps import timing
from benchmarks.steps.models import ordinary


class RMSNorm(nn.RMSNorm):
    def __init__(self, width: int) -> None:
        super().__init__(width, eps=1e-6)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.float()).to(x.dtype)


class Layer(nn.Module):
    def __init__(self, shape: ordinary.Shape) -> None:
        super().__init__()

        def linear(inputs: int, outputs: int) -> nn.Module:
            return nn.Linear(inputs, outputs, bias=False)

        self.head_width, counts = shape.head_width, (shape.heads, shape.kv_heads, shape.kv_heads)
        self.qkv = nn.ModuleList(linear(shape.width, count * shape.head_width) for count in counts)
        self.q_norm, self.k_norm = (RMSNorm(shape.head_width) if shape.head_norms else nn.Identity() for _ in range(2))
        self.out = linear(shape.heads * shape.head_width, shape.width)
        self.gate, self.up = linear(shape.width, shape.hidden), linear(shape.width, shape.hidden)
        self.down = linear(shape.hidden, shape.width)
        self.first_norm, self.second_norm = RMSNorm(shape.width), RMSNorm(shape.width)

    def forward(self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
        def rope(heads: torch.Tensor) -> torch.Tensor:
            a, b = heads.chunk(2, dim=-1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1).to(heads.dtype)

        h = self.first_norm(x)
        q, k, v = (linear(h).unflatten(-1, (-1, self.head_width)).transpose(1, 2) for linear in self.qkv)
        q, k = rope(self.q_norm(q)), rope(self.k_norm(k))
        heads = functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = x + self.out(heads.transpose(1, 2).flatten(2))
        h = self.second_norm(x)
        return x + self.down(functional.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        shape, half = model.shape, model.shape.head_width // 2
        self.embed, self.norm = nn.Embedding(model.vocabulary, shape.width), RMSNorm(shape.width)
        nn.init.normal_(self.embed.weight, std=shape.width**-0.5)
        self.layers = nn.ModuleList(torch.compile(Layer(shape), fullgraph=True) for _ in range(model.layers))
        self.angles = nn.Buffer(torch.arange(model.tokens[1])[:, None] * shape.theta ** (-torch.arange(half) / half))

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        x, cos, sin = self.embed(tokens[:, :-1]).bfloat16(), self.angles.cos(), self.angles.sin()
        for layer in self.layers:
            x = layer(x, cos, sin)
        return self.loss(x, tokens[:, 1:])

    @torch.compile(fullgraph=True)
    def loss(self, x: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = functional.linear(self.norm(x), self.embed.weight)
        return functional.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())


def trainer(model: Any, device: str) -> Any:
    """A function that takes one step and returns its loss."""
    with torch.device(device):
        net, tokens = Llama(model), torch.tensor(model.batch()).long()
    convert_to_float8_training(net)  # The head is no module, so it stays.
    optimizer = torch.optim.AdamW(net.parameters(), lr=3e-4, weight_decay=1e-4, fused=True)

    def step() -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            loss = net(tokens)
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step


def prepare(model: Any) -> harness.Measure:
    """PyTorch compiles by running. Two layers give the code of all, and leave memory for the other processes."""
    float(trainer(model.clone(layers=2), "cuda")())
    gc.collect()
    torch.cuda.empty_cache()

    def measure() -> dict[str, Any]:
        step = trainer(model, "cuda")
        losses = [float(step()) for _ in range(timing.FIRST_STEPS)]
        torch.cuda.reset_peak_memory_stats()

        def timed(count: int = 10) -> float:
            first, last = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            step()  # As in `harness.wall_ms`, the clock starts with work already queued.
            first.record()
            for _ in range(count):
                step()
            last.record()
            last.synchronize()
            return first.elapsed_time(last) / count

        return {
            "ms": round(float(np.median([timed() for _ in range(3)])), 2),
            "peak_bytes": torch.cuda.max_memory_allocated(),
            "losses": [round(loss, 4) for loss in losses],
        }

    return measure
