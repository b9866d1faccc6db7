"""The MLPs in plain jnp, and the argument checks that every backend shares."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._core import checks, precision
from jaxkern._ops.lora import reference as lora

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


class Operands(NamedTuple):
    """All have one dtype, except the biases and the adapters. Only `accelerate` passes adapters and addends."""

    x: Any
    matrices: Any  # The one whose product is activated, then that of a gated MLP's other factor.
    biases: Any  # One for each of those, or None.
    down: Any
    down_bias: Any = None
    adapters: Any = None  # One for each of `matrices`, or None.
    down_adapter: Any = None
    addends: Any = None  # Likewise: what is added to each of those matmuls, in the hidden layer's shape.

    @property
    def each_adapter(self) -> tuple[lora.Adapter | None, ...]:
        return self.adapters or (None,) * len(self.matrices)


@dataclasses.dataclass(frozen=True)
class Options:
    """Only `accelerate` sets more than the activation.

    A transposed matrix is (out, in). With `returns_hidden`, the result is a pair whose second is the hidden layer.
    """

    activation: str
    transposed: bool = False
    down: lora.Options = dataclasses.field(default_factory=lora.Options)
    returns_hidden: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.activation, str) or self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}; got {self.activation!r}")

    def hidden(self, first: jax.Array, *factors: jax.Array) -> jax.Array:
        return functools.reduce(jnp.multiply, factors, ACTIVATIONS[self.activation](first))

    def reference(self, operands: Operands) -> Any:
        """As stock code has it, so that XLA makes the same fusions. The activation is recomputed."""
        matmul = functools.partial(lora.Options(self.transposed).reference, operands.x)
        products = with_addends(
            map(matmul, operands.matrices, operands.each_adapter, operands.biases), operands.addends
        )
        hidden = (self.hidden if self.activation == "relu" else jax.checkpoint(self.hidden))(*products)
        y = self.down.reference(hidden, operands.down, operands.down_adapter, operands.down_bias)
        return (y, hidden) if self.returns_hidden else y


def with_addends(products: Iterable[jax.Array], addends: Sequence[jax.Array | None] | None) -> list[jax.Array]:
    pairs = itertools.zip_longest(products, addends or ())
    return [y if addend is None else y + addend.astype(y.dtype) for y, addend in pairs]


def checked_gated(x: Any, gate: Any, up: Any, down: Any) -> Operands:
    x, (gate, up, down) = _checked(x, gate=gate, up=up, down=down)
    return Operands(x, (gate, up), (None, None), down)


def checked_plain(x: Any, up: Any, down: Any, up_bias: Any, down_bias: Any) -> Operands:
    x, (up, down) = _checked(x, up=up, down=down)
    up_bias, down_bias = (
        None if bias is None else checks.floats(name, bias, shape=matrix.shape[1:])
        for name, bias, matrix in [("up_bias", up_bias, up), ("down_bias", down_bias, down)]
    )
    return Operands(x, (up,), (up_bias,), down, down_bias)


def _checked(x: Any, **given: Any) -> tuple[jax.Array, list[jax.Array]]:
    """x and the matrices in the dtype of the products. The last matrix is `down`."""
    x = checks.floats("x", x, min_rank=1)
    matrices = {name: checks.matrix(name, value) for name, value in given.items()}
    (first_name, first), *others, (_, down) = matrices.items()
    if first.shape[0] != x.shape[-1]:
        raise ValueError(
            f"{first_name} must have shape ({x.shape[-1]}, hidden) for x of shape {x.shape}; got shape {first.shape}"
        )
    for name, other in others:
        if other.shape != first.shape:
            raise ValueError(f"{name} must have {first_name}'s shape {first.shape}; got shape {other.shape}")
    if down.shape[0] != first.shape[1]:
        raise ValueError(
            f"down must have shape ({first.shape[1]}, out) for {first_name} of shape {first.shape}; "
            f"got shape {down.shape}"
        )
    dtype = precision.of_product(x.dtype, *(each.dtype for each in matrices.values()))
    return x.astype(dtype), [each.astype(dtype) for each in matrices.values()]


def gated_mlp(x: ArrayLike, gate: ArrayLike, up: ArrayLike, down: ArrayLike, *, activation: str = "silu") -> jax.Array:
    """`jaxkern.gated_mlp` in plain jnp."""
    return Options(activation).reference(checked_gated(x, gate, up, down))


def mlp(
    x: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    *,
    activation: str = "gelu",
) -> jax.Array:
    """`jaxkern.mlp` in plain jnp."""
    return Options(activation).reference(checked_plain(x, up, down, up_bias, down_bias))
