"""The norms in plain jnp, and the argument checks that every backend shares."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxkern._core import checks, precision
from jaxkern._ops.norm import parameters


class Operands(NamedTuple):
    x: Any
    residual: Any = None
    scale: Any = None
    bias: Any = None
    gate: Any = None  # Multiplies x before the residual is added.

    @property
    def parameters(self) -> dict[str, Any]:
        """They all have one shape, which `Options.token_axes` describes."""
        return {"scale": self.scale, "bias": self.bias, "gate": self.gate}

    @property
    def total_dtype(self) -> np.dtype | None:
        return None if self.residual is None else precision.promote(self.x.dtype, self.residual.dtype)

    def with_residual(self, residual: Any) -> "Operands":
        return self._replace(residual=checks.floats("residual", residual, shape=self.x.shape))


class BackwardOperands(NamedTuple):
    """With a residual, `x` is the sum that the forward pass returned, and `dtotal` its cotangent."""

    x: Any
    dy: Any = None
    dtotal: Any = None
    scale: Any = None
    gate: Any = None
    gated: Any = None  # What the gate multiplied, if the gate's cotangent is wanted.


class Results(NamedTuple):
    y: Any
    total: Any = None  # gate * x + residual, if there is a residual.
    amax: Any = None  # y's largest finite magnitude, if the options ask for it.


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's static settings. `centre` subtracts each row's mean, which makes an RMSNorm a LayerNorm."""

    centre: bool
    epsilon: float
    scale_offset: float
    dtype: np.dtype
    # None if the parameters are vectors. Otherwise they have x's shape without so many axes before its last.
    token_axes: int | None = None
    amax: bool = False  # For an fp8 matmul of the result.

    @property
    def name(self) -> str:
        return "layer_norm" if self.centre else "rms_norm"

    @property
    def for_each_row(self) -> bool:
        """Whether every row has parameters of its own."""
        return self.token_axes == 0

    def results(self, y: jax.Array, total: jax.Array | None) -> Results:
        return Results(y.astype(self.dtype), total, precision.amax(lax.stop_gradient(y)) if self.amax else None)

    def for_tokens(self, parameter: jax.Array, like: jax.Array) -> jax.Array:
        """The parameter with the dtype and the rank of `like`."""
        parameter = parameter.astype(like.dtype)
        return jnp.expand_dims(parameter, range(parameter.ndim - 1, like.ndim - 1))

    def sum_over_tokens(self, x: jax.Array) -> jax.Array:
        """The transpose of `for_tokens`."""
        first = 0 if self.token_axes is None else x.ndim - 1 - self.token_axes
        return jnp.sum(x, axis=tuple(range(first, x.ndim - 1)))


def checked(
    x: Any,
    scale: Any,
    bias: Any = None,
    gate: Any = None,
    *,
    centre: bool,
    epsilon: Any,
    scale_offset: Any,
    dtype: DTypeLike | None,
) -> tuple[Options, Operands]:
    x = checks.floats("x", x, min_rank=1)
    token_axes, given = parameters.of_one_shape(x, scale=scale, bias=bias, gate=gate)
    options = Options(
        centre=centre,
        epsilon=checks.number("epsilon", epsilon, at_least=0),
        scale_offset=checks.number("scale_offset", scale_offset),
        dtype=x.dtype if dtype is None else checks.float_dtype("dtype", dtype),
        token_axes=token_axes,
    )
    if options.scale_offset and scale is None:
        raise ValueError(f"scale_offset is added to scale, so it needs one; got {scale_offset} and scale=None")
    return options, Operands(x, **given)


def norm(options: Options, operands: Operands) -> Results:
    x, residual, scale, bias, gate = operands
    work = precision.working(options.dtype, *(a.dtype for a in jax.tree.leaves(operands)))
    y = x.astype(work)
    if residual is not None:
        y = (y if gate is None else y * options.for_tokens(gate, y)) + residual.astype(work)
        x = y.astype(operands.total_dtype)
        y = x.astype(work) if gate is None else _with_tangent_of(x.astype(work), y)
    if options.centre:
        # The first mean is rounded, which matters if it dwarfs the spread; the second removes what it missed.
        y -= lax.stop_gradient(jnp.mean(y, axis=-1, keepdims=True))
        drift = jnp.mean(y, axis=-1, keepdims=True)
        variance = jnp.mean(y * y, axis=-1, keepdims=True) - drift * drift
        y = (y - drift) * lax.rsqrt(jnp.where(variance < 0, 0, variance) + options.epsilon)
    else:
        y *= lax.rsqrt(jnp.mean(y * y, axis=-1, keepdims=True) + options.epsilon)
    return options.results(affine(options, y, scale, bias), total=None if residual is None else x)


@jax.custom_jvp
def _with_tangent_of(rounded: jax.Array, exact: jax.Array) -> jax.Array:
    """`rounded`, but its cotangent goes to `exact`. The gate's gradient is then a sum of terms that are not rounded."""
    return rounded


_with_tangent_of.defjvp(lambda primals, tangents: (_with_tangent_of(*primals), tangents[1]))


def affine(options: Options, y: jax.Array, scale: Any, bias: Any = None) -> jax.Array:
    if scale is not None:
        y *= options.for_tokens(scale.astype(y.dtype) + options.scale_offset, y)
    return y if bias is None else y + options.for_tokens(bias, y)


def backward(options: Options, x: jax.Array, dy: jax.Array, scale: jax.Array | None) -> Operands:
    """The cotangents of x and, if there is one, the scale, in `dy`'s dtype."""
    options = dataclasses.replace(options, dtype=dy.dtype)
    operands = jax.tree.map(lambda a: a.astype(dy.dtype), Operands(x, scale=scale))
    return jax.vjp(lambda operands: norm(options, operands).y, operands)[1](dy)[0]


def sum_backward(options: Options, saved: BackwardOperands, dsum: jax.Array) -> Operands:
    """The cotangents of x, the residual and the gate, from that of their sum."""
    if saved.gate is None:
        return Operands(x=dsum, residual=dsum)
    dsum = dsum.astype(jnp.float32)
    dgate = None if saved.gated is None else options.sum_over_tokens(dsum * saved.gated.astype(jnp.float32))
    return Operands(x=dsum * options.for_tokens(saved.gate, dsum), residual=dsum, gate=dgate)


def all_cotangents(options: Options, dtypes: Operands, operands: BackwardOperands, of_norm: Operands) -> Operands:
    """Those that `dtypes` has a dtype for, given the result of `backward`. Sums over rows stay in float32."""
    dsum = of_norm.x if operands.dtotal is None else of_norm.x + operands.dtotal.astype(jnp.float32)
    dbias = options.sum_over_tokens(operands.dy.astype(jnp.float32))
    found = sum_backward(options, operands, dsum)._replace(scale=of_norm.scale, bias=dbias)
    if not options.for_each_row:
        dtypes = dtypes._replace(**jax.tree.map(lambda _: jnp.float32, dtypes.parameters))
    return Operands(*(None if dtype is None else x.astype(dtype) for x, dtype in zip(found, dtypes, strict=True)))


def layer_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`jaxkern.layer_norm` in plain jnp."""
    options, operands = checked(x, scale, bias, centre=True, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return norm(options, operands).y


def rms_norm(
    x: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`jaxkern.rms_norm` in plain jnp."""
    options, operands = checked(x, scale, centre=False, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype)
    return norm(options, operands).y


def add_layer_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    *,
    gate: ArrayLike | None = None,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`jaxkern.add_layer_norm` in plain jnp."""
    options, operands = checked(
        x, scale, bias, gate, centre=True, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype
    )
    return norm(options, operands.with_residual(residual))[:2]


def add_rms_norm(
    x: ArrayLike,
    residual: ArrayLike,
    scale: ArrayLike | None = None,
    *,
    gate: ArrayLike | None = None,
    epsilon: float = 1e-6,
    scale_offset: float = 0.0,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, jax.Array]:
    """`jaxkern.add_rms_norm` in plain jnp."""
    options, operands = checked(
        x, scale, gate=gate, centre=False, epsilon=epsilon, scale_offset=scale_offset, dtype=dtype
    )
    return norm(options, operands.with_residual(residual))[:2]
