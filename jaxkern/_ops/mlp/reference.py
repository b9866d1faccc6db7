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
from jaxkern._core.dot import Term
from jaxkern._ops.lora import reference as lora
from jaxkern._ops.ragged import reference as ragged

ACTIVATIONS: dict[str, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "gelu_exact": functools.partial(jax.nn.gelu, approximate=False),
    "relu": jax.nn.relu,
    "relu2": lambda x: jnp.square(jax.nn.relu(x)),
}


type RaggedDot = Callable[[ragged.Options, ragged.Operands], jax.Array]


class Operands(NamedTuple):
    """Only `accelerate` passes adapters and addends, or matrices that do not have x's dtype."""

    x: Any
    matrices: Any  # The one whose product is activated, then that of a gated MLP's other factor.
    biases: Any  # One for each of those, or None.
    down: Any
    down_bias: Any = None
    adapters: Any = None  # One for each of `matrices`, or None.
    down_adapter: Any = None
    addends: Any = None  # Likewise: what is added to each of those matmuls, in the hidden layer's shape.
    groups: Any = (
        None  # Of x's rows. Each matrix and bias then has a leading axis of experts, and there are no adapters.
    )

    def with_matrices_cast(self) -> "Operands":
        matrices, down = jax.tree.map(lambda each: each.astype(self.x.dtype), (self.matrices, self.down))
        return self._replace(matrices=matrices, down=down)

    @property
    def each_adapter(self) -> tuple[lora.Adapter | None, ...]:
        return self.adapters or (None,) * len(self.matrices)


@dataclasses.dataclass(frozen=True)
class Options:
    """Only `accelerate` sets more than the activation.

    `first` is for `matrices`. With `returns_hidden`, the result is a pair whose second is the hidden layer.
    """

    activation: str
    first: lora.Options = dataclasses.field(default_factory=lora.Options)
    down: lora.Options = dataclasses.field(default_factory=lora.Options)
    returns_hidden: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.activation, str) or self.activation not in ACTIVATIONS:
            raise ValueError(f"activation must be one of {', '.join(map(repr, ACTIVATIONS))}; got {self.activation!r}")

    def is_own_slope(self, matrices: int) -> bool:
        """ReLU's derivative is `hidden > 0`, so none is saved unless it has a gate."""
        return self.activation == "relu" and matrices == 1

    def hidden(self, first: jax.Array, *factors: jax.Array) -> jax.Array:
        return functools.reduce(jnp.multiply, factors, ACTIVATIONS[self.activation](first))

    def reference(self, operands: Operands, ragged_dot: RaggedDot = ragged.Options.reference) -> Any:
        """As stock code has it, so that XLA makes the same fusions. The activation is recomputed."""

        def matmul(options: lora.Options, x: jax.Array, matrix: jax.Array, adapter: Any, bias: Any) -> jax.Array:
            if not operands.groups:
                return options.reference(x, matrix, adapter, bias)
            own = ragged.Options(options.transposed, precision=jax.default_matmul_precision.value)
            terms = filter(None, [Term(x, (matrix,)), bias_term(x, [bias], transposed=options.transposed)])
            results = (ragged_dot(own, ragged.Operands(x, matrix, operands.groups)) for x, (matrix,) in terms)
            return functools.reduce(jnp.add, results)

        first = functools.partial(matmul, self.first, operands.x)
        products = with_addends(map(first, operands.matrices, operands.each_adapter, operands.biases), operands.addends)
        hidden = (self.hidden if self.activation == "relu" else jax.checkpoint(self.hidden))(*products)
        y = matmul(self.down, hidden, operands.down, operands.down_adapter, operands.down_bias)
        return (y, hidden) if self.returns_hidden else y


def with_addends(products: Iterable[jax.Array], addends: Sequence[jax.Array | None] | None) -> list[jax.Array]:
    pairs = itertools.zip_longest(products, addends or ())
    return [y if addend is None else y + addend.astype(y.dtype) for y, addend in pairs]


def bias_term(x: jax.Array, biases: Sequence[jax.Array | None], *, transposed: bool) -> Term | None:
    """The experts' biases as matmuls of a column of ones, so that each row gets its own expert's."""
    if (given := next((each for each in biases if each is not None), None)) is None:
        return None
    filled = (jnp.zeros_like(given) if each is None else each for each in biases)
    return Term(
        jnp.ones_like(x[:, :1]), tuple(jnp.expand_dims(each, 1 + transposed).astype(x.dtype) for each in filled)
    )


def checked_gated(x: Any, gate: Any, up: Any, down: Any, group_sizes: Any) -> Operands:
    x, (gate, up, down), groups = _checked(x, group_sizes, gate=gate, up=up, down=down)
    return Operands(x, (gate, up), (None, None), down, groups=groups)


def checked_plain(x: Any, up: Any, down: Any, up_bias: Any, down_bias: Any, group_sizes: Any) -> Operands:
    x, (up, down), groups = _checked(x, group_sizes, up=up, down=down)
    up_bias, down_bias = (
        None if bias is None else checks.floats(name, bias, shape=(*matrix.shape[:-2], matrix.shape[-1]))
        for name, bias, matrix in [("up_bias", up_bias, up), ("down_bias", down_bias, down)]
    )
    return Operands(x, (up,), (up_bias,), down, down_bias, groups=groups)


def _checked(x: Any, group_sizes: Any, **given: Any) -> tuple[jax.Array, list[jax.Array], ragged.Groups | None]:
    """x and the matrices in the dtype of the products, and any groups. The last matrix is `down`."""
    x = checks.floats("x", x, min_rank=1)
    groups = None if group_sizes is None else ragged.checked_groups("x", x, group_sizes)
    matrices = {name: (checks.floats if groups else checks.matrix)(name, value) for name, value in given.items()}
    (first_name, first), *others, (_, down) = matrices.items()

    def check(name: str, matrix: jax.Array, rows: int, columns: str, source: str) -> None:
        leading = (*(groups.ends.shape if groups else ()), rows)
        if matrix.shape[:-1] != leading:
            source += f" and group_sizes of shape {groups.ends.shape}" if groups else ""
            wanted = ", ".join(map(str, (*leading, columns)))
            raise ValueError(f"{name} must have shape ({wanted}) for {source}; got shape {matrix.shape}")

    check(first_name, first, x.shape[-1], "hidden", f"x of shape {x.shape}")
    for name, other in others:
        if other.shape != first.shape:
            raise ValueError(f"{name} must have {first_name}'s shape {first.shape}; got shape {other.shape}")
    check("down", down, first.shape[-1], "out", f"{first_name} of shape {first.shape}")
    dtype = precision.of_product(x.dtype, *(each.dtype for each in matrices.values()))
    return x.astype(dtype), [each.astype(dtype) for each in matrices.values()], groups


def gated_mlp(
    x: ArrayLike,
    gate: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    activation: str = "silu",
    group_sizes: ArrayLike | None = None,
) -> jax.Array:
    """`jaxkern.gated_mlp` in plain jnp."""
    return Options(activation).reference(checked_gated(x, gate, up, down, group_sizes))


def mlp(
    x: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    *,
    activation: str = "gelu",
    group_sizes: ArrayLike | None = None,
) -> jax.Array:
    """`jaxkern.mlp` in plain jnp."""
    return Options(activation).reference(checked_plain(x, up, down, up_bias, down_bias, group_sizes))
