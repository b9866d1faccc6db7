"""The yardstick. Which copy comes closest to a card's bandwidth depends on the card, so the fastest counts."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from benchmarks.ops.case import Case, Contender, in_jax, installed, random, to_torch
from jaxkern._engines.leaves.chunk import Chunk
from jaxkern._engines.leaves.kernel import map_chunks
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import overwrite


@dataclasses.dataclass(frozen=True)
class Copy(Case):
    """`x + 1` on 256 MiB of float32. A plain copy is no kernel, so the timer would not see it."""

    op = "copy"
    label = "x + 1"
    bytes = 2 << 28

    def inputs(self) -> Any:
        return [random(0, (1 << 26,), jnp.float32)]

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        return [inputs[0] + 1]

    def contenders(self) -> dict[str, Contender]:
        found = {
            f"Pallas, {size} a block": in_jax(functools.partial(add_one, chunk_size=size)) for size in (1024, 4096)
        }
        found["XLA"] = in_jax(lambda x: [x + 1])
        return found | ({"PyTorch": Contender(_bind_torch)} if installed("torch") else {})


def add_one(x: jax.Array, *, chunk_size: int, interpret: bool = False) -> list[jax.Array]:
    def write(results: list[Any]) -> None:
        def formula(chunk: Chunk, refs: list[Any]) -> None:
            chunk.store(results, chunk.load(refs) + 1)

        target = Target.of(interpret=interpret)
        map_chunks(formula, [x], sizes=[x.size], chunk_size=chunk_size, target=target, name="add_one")

    return overwrite([lax.empty(x.shape, x.dtype)], write)


def _bind_torch(inputs: Any) -> Callable[[], Sequence[Any]]:
    x = to_torch(inputs[0])
    return lambda: [x + 1]
