"""What a benchmark is made of: a `Case`, and contenders written in JAX or PyTorch."""

import abc
import dataclasses
import functools
import importlib.util
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp

OURS = "jaxkern"


@dataclasses.dataclass
class Contender:
    """`bind(inputs)` gives a function that runs once and returns the results to check. It may fill in `facts`."""

    bind: Callable[[Any], Callable[[], Sequence[Any]]]
    facts: dict[str, float] = dataclasses.field(default_factory=dict)


class Case(abc.ABC):
    """One job at one size. Subclasses are frozen dataclasses, which worker processes are sent."""

    op: str
    tolerance = 4e-3  # Relative L2 error allowed to jaxkern. Peers, which round more often, get 2e-2.

    @property
    def needs_memory(self) -> bool:
        """So much that only a few workers may take such cases."""
        return False

    @property
    @abc.abstractmethod
    def label(self) -> str: ...

    @property
    @abc.abstractmethod
    def bytes(self) -> int:
        """The least that the job can move to and from memory."""

    @abc.abstractmethod
    def inputs(self) -> Any: ...

    @abc.abstractmethod
    def expected(self, inputs: Any) -> Sequence[jax.Array]: ...

    @abc.abstractmethod
    def contenders(self) -> dict[str, Contender]: ...


@dataclasses.dataclass(frozen=True)
class RowsCase(Case):
    """One whose size is that of a matrix."""

    op: str
    rows: int
    width: int

    @property
    def label(self) -> str:
        return f"{self.rows} x {self.width}"


@functools.partial(jax.jit, static_argnums=(1, 2))
def random(seed: int, shape: tuple[int, ...], dtype: Any) -> jax.Array:
    """Values that bfloat16 holds exactly, so that every contender sees the same inputs."""
    return jax.random.normal(jax.random.key(seed, impl="rbg"), shape, jnp.bfloat16).astype(dtype)


def installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None


def compile_once(f: Any, facts: dict[str, float]) -> Callable[..., Any]:
    """Compiles the jitted `f` at its first call, and notes in `facts` its temporaries and copies."""
    compiled = None

    def call(*args: Any) -> Any:
        nonlocal compiled
        if compiled is None:
            compiled = f.lower(*args).compile()
            facts["temporary_bytes"] = compiled.memory_analysis().temp_size_in_bytes
            # The timer sees kernels only, so any plain copy of an array has to be counted here.
            facts["copies"] = len(re.findall(r"\[\d[^=\n]* copy\(", compiled.as_text()))
        return compiled(*args)

    return call


def in_jax(f: Callable[..., Sequence[jax.Array]]) -> Contender:
    facts: dict[str, float] = {}
    call = compile_once(jax.jit(f), facts)
    return Contender(lambda inputs: lambda: call(*inputs), facts)


def overwriting(f: Callable[..., Sequence[jax.Array]], count: int) -> Contender:
    """As `in_jax`, for an `f` whose results replace its first `count` arrays. Each run starts from the last one's."""

    def step(inputs: Any) -> Any:
        leaves, structure = jax.tree.flatten(inputs)
        return jax.tree.unflatten(structure, [*f(*inputs), *leaves[count:]])

    facts: dict[str, float] = {}
    call = compile_once(jax.jit(step, donate_argnums=0), facts)

    def bind(inputs: Any) -> Callable[[], Sequence[Any]]:
        inputs = jax.tree.map(jnp.copy, inputs)

        def run() -> Sequence[Any]:
            nonlocal inputs
            inputs = call(inputs)
            return jax.tree.leaves(inputs)[:count]

        return run

    return Contender(bind, facts)


def both_passes(f: Callable[..., Any], *, shared_gradient: bool = True) -> Callable[..., list[jax.Array]]:
    """`f`'s forward and backward pass, as a function of `(arguments, cotangents)`. Returns results and gradients."""

    def run(args: Sequence[jax.Array], cotangents: Sequence[jax.Array]) -> list[jax.Array]:
        results, pullback = jax.vjp(lambda *args: jax.tree.leaves(f(*args)), *args)
        # In a model other layers lie between the passes, so XLA may not merge them here.
        results, cotangents = jax.lax.optimization_barrier((results, list(cotangents)))
        return _distinct(results, pullback(cotangents), shared_gradient)

    return run


def in_float32(f: Callable[..., Any], inputs: Any, **options: bool) -> list[jax.Array]:
    """`both_passes(f)` on float32 copies of the inputs."""
    return jax.jit(lambda inputs: both_passes(f, **options)(*jax.tree.map(jnp.float32, inputs)))(inputs)


def to_torch(x: jax.Array) -> Any:
    import torch

    return torch.from_dlpack(x.block_until_ready()).clone()  # A copy, because Liger writes to its inputs.


def eager_and_compiled(f: Callable[..., Any], **options: bool) -> dict[str, Contender]:
    """The two contenders that a formula in PyTorch gives."""
    import torch

    torch._dynamo.config.recompile_limit = 1000
    compiled = torch.compile(f, dynamic=False, fullgraph=True)
    return {"PyTorch": in_torch(f, **options), "torch.compile": in_torch(compiled, **options)}


def in_torch(f: Callable[..., Any], *, backward: bool = True, shared_gradient: bool = True) -> Contender:
    """As `both_passes`, or the first alone. Parameters take x's dtype, which PyTorch's fused kernels need."""
    import torch

    def bind(inputs: Any) -> Callable[[], Sequence[Any]]:
        args, cotangents = jax.tree.map(to_torch, inputs)
        args = [arg.to(args[0].dtype).requires_grad_(backward) for arg in args]

        def run() -> Sequence[Any]:
            results = jax.tree.leaves(f(*args))
            if not backward:
                return results
            return _distinct(results, torch.autograd.grad(results, args, cotangents), shared_gradient)

        return run

    return Contender(bind)


def _distinct(results: Sequence[Any], gradients: Sequence[Any], shared_gradient: bool) -> list[Any]:
    """Two results mean a fused add. Without a gate its operands share a gradient, and returning it twice copies it."""
    return [*results, *gradients[(len(results) - 1) * shared_gradient :]]
