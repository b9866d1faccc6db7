"""`ragged_dot`, forward plus backward, beside PyTorch's grouped product and one dense matrix."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxkern as jk
from benchmarks import harness
from benchmarks.ops.case import OURS, Case, Contender, both_passes, compile_once, installed, random, to_torch
from jaxkern._ops.ragged import kernels, reference

_SPREAD = 8.0  # Of the Dirichlet distribution that the experts' shares are drawn from. They vary by about a third.


@dataclasses.dataclass(frozen=True)
class Ragged(Case):
    """`routing` is "any", "aligned" for multiples of 16 rows, "even", or "half" for half the rows in one group."""

    rows: int
    width: int
    columns: int
    experts: int
    routing: str
    op = "ragged_dot"

    @property
    def label(self) -> str:
        return f"{self.rows} x {self.width} x {self.columns}, {self.experts}, {self.routing}"

    @property
    def bytes(self) -> int:
        return 6 * (self.rows * (self.width + self.columns) + self.experts * self.width * self.columns)

    @property
    def needs_memory(self) -> bool:
        return self.bytes > 3e9

    @property
    def sizes(self) -> np.ndarray:
        shares = np.random.default_rng(1).dirichlet(np.full(self.experts, 1e6 if self.routing == "even" else _SPREAD))
        if self.routing == "half":
            shares = np.append(0.5, shares[1:] / shares[1:].sum() / 2)
        unit = 16 if self.routing == "aligned" else 1
        return np.random.default_rng(0).multinomial(self.rows // unit, shares).astype(np.int32) * unit

    def inputs(self) -> Any:
        shapes = (self.rows, self.width), (self.experts, self.width, self.columns), (self.rows, self.columns)
        x, matrices, dy = (random(seed, shape, jnp.bfloat16) for seed, shape in enumerate(shapes))
        return x, matrices, dy, jnp.asarray(self.sizes)

    def expected(self, inputs: Any) -> Sequence[jax.Array]:
        """A loop over the experts, each on all rows."""

        @jax.jit
        def run(x: jax.Array, matrices: jax.Array, dy: jax.Array, sizes: jax.Array) -> list[jax.Array]:
            owners = jnp.repeat(jnp.arange(self.experts), sizes, total_repeat_length=self.rows)[:, None]

            def add(sums: Any, given: Any) -> Any:
                (y, dx), (i, matrix) = sums, given
                own_x, own_dy = (jnp.where(owners == i, each, 0) for each in (x, dy))
                return (y + own_x @ matrix, dx + own_dy @ matrix.T), own_x.T @ own_dy

            sums, dmatrices = jax.lax.scan(add, (0 * dy, 0 * x), (jnp.arange(self.experts), matrices))
            return [*sums, dmatrices]

        return run(*inputs)

    def contenders(self) -> dict[str, Contender]:
        ways = {OURS: _both_passes(jk.ragged_dot)}
        if self.experts == 1:
            return ways | {"cuBLAS": _both_passes(lambda x, matrices, _: x @ matrices[0])}
        if self.routing == "aligned":  # PyTorch takes no others.
            return ways | ({"PyTorch": Contender(_in_torch)} if installed("torch") else {})
        return ways | {f"{OURS}, cuBLAS on blocks": _both_passes(_in_blocks)}


def _both_passes(f: Callable[..., jax.Array]) -> Contender:
    def run(x: jax.Array, matrices: jax.Array, dy: jax.Array, sizes: jax.Array) -> list[jax.Array]:
        return both_passes(lambda *args: f(*args, sizes))([x, matrices], [dy])

    facts: dict[str, float] = {}
    call = compile_once(jax.jit(run, compiler_options=harness.UNTUNED), facts)
    return Contender(lambda inputs: lambda: call(*inputs), facts)


def _in_blocks(x: jax.Array, matrices: jax.Array, sizes: jax.Array) -> jax.Array:
    options, operands = reference.checked(x, matrices, sizes, None)
    return kernels.RaggedDot(options, in_blocks=True).apply(reference.NAME, operands, "mosaic")


def _in_torch(inputs: Any) -> Callable[[], Sequence[Any]]:
    import torch

    x, matrices, dy, sizes = map(to_torch, inputs)
    args, ends = [x.requires_grad_(), matrices.requires_grad_()], sizes.cumsum(0).int()

    def run() -> Sequence[Any]:
        y = torch._grouped_mm(*args, ends)
        return [y, *torch.autograd.grad(y, args, dy)]

    return run


def cases(op: str) -> list[Case]:
    shapes = [(32768, 1024, 512, 32), (65536, 2048, 768, 128), (16384, 4096, 14336, 8)]
    return [
        Ragged(rows, width, columns, count, routing)
        for rows, width, columns, experts in shapes
        for count, routing in [(1, "dense"), *((experts, each) for each in ("aligned", "any", "even", "half"))]
    ]
