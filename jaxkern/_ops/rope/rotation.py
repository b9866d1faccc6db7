"""The rotation in plain jnp: the kernels' reference."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import precision
from jaxkern._ops.norm import reference as norm_reference
from jaxkern._ops.rope.angles import Angles, angle
from jaxkern._ops.rope.sections import Sections


@dataclasses.dataclass(frozen=True)
class Options:
    """A call's static settings."""

    interleaved: bool  # Pairs are neighbours, not half the rotated width apart.
    gain: float = 1.0  # Multiplies the cosines and sines.
    inverse: bool = False  # Rotate backwards.
    norm: norm_reference.Options | None = None  # Normalise each head first.
    reuse_input: bool = False  # The kernel may write over its input. Not with a norm.
    sections: Sections | None = None  # If each token has several positions.

    def transposed(self) -> "Options":
        """The transpose of the rotation alone."""
        return dataclasses.replace(self, inverse=not self.inverse, norm=None)


class Operands(NamedTuple):
    x: Any
    scale: Any  # Of the norm, if there is one.
    angles: Any


def angle_axes(options: Options, operands: Any) -> Angles:
    """For a `Signature`."""
    return operands.angles.signature(operands.x, sections=options.sections is not None)


def turn(options: Options, a: jax.Array, b: jax.Array, *factors: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Rotates the points (a, b). `factors` are as `Angles.tables`. With four, `inverse` stands for the transpose."""
    factors = factors if options.gain == 1 else tuple(each * options.gain for each in factors)
    cos, sin, second_cos, second_sin = factors if len(factors) == 4 else factors * 2
    if options.inverse:
        return a * cos + b * second_sin, b * second_cos - a * sin
    return a * cos - b * sin, b * second_cos + a * second_sin


def cos_sin(options: Options, angles: Angles) -> tuple[jax.Array, ...]:
    """Each token's cosines and sines, in the order of `Angles.tables`: `(seq, pairs)` or `(..., seq, pairs)`."""
    if angles.position is None:
        return angles.tables

    def for_pairs(per_token: jax.Array) -> jax.Array:
        if not options.sections:
            return per_token[..., None]
        pair = lax.broadcast_to_rank(jnp.arange(angles.pairs, dtype=jnp.int32), per_token.ndim)
        return options.sections.select(pair, jnp.split(per_token, per_token.shape[-1], axis=-1))

    position = for_pairs(angles.position)
    if angles.cos is not None:
        inside = (position >= 0) & (position < angles.cos.shape[0])
        tokens = jax.typeof(angles.position).sharding
        sharding = tokens.update(spec=jax.P(*tokens.spec, None)) if tokens.mesh.explicit_axes else None
        # Widened before the lookup, so that a table's gradient is summed in float32.
        tables = (jnp.asarray(table, precision.working(table.dtype)) for table in angles.tables)
        return tuple(
            jnp.where(inside, table.at[angles.position].get(mode="clip", out_sharding=sharding), jnp.nan)
            for table in tables
        )
    units, fraction, frequency = (lax.broadcast_to_rank(x, position.ndim) for x in (angles.units, *angles.radians))
    theta = angle(position, units, fraction)
    if angles.remainder is not None:
        theta += for_pairs(angles.remainder).astype(theta.dtype) * frequency
    return jnp.cos(theta), jnp.sin(theta)


def rotate(options: Options, operands: Operands) -> jax.Array:
    return _rotate(options, operands.x, operands.scale, *cos_sin(options, operands.angles))


def angle_cotangents(options: Options, operands: Operands, dy: jax.Array) -> Angles:
    """The cotangents of float positions or of tables. Few models learn either, so XLA computes them."""
    angles = operands.angles
    if angles.cos is None:
        _, pullback = jax.vjp(lambda angles: rotate(options, operands._replace(angles=angles)), angles)
        return Angles(position=None, remainder=pullback(dy)[0].remainder)
    per_token = (each.astype(jnp.float32) for each in cos_sin(options, angles))
    cotangents = jax.vjp(functools.partial(_rotate, options, operands.x, operands.scale), *per_token)[1](dy)
    if angles.position is not None:
        sums = _sum_by_position(jnp.concatenate(cotangents, axis=-1), angles.position, len(angles.cos))
        cotangents = jnp.split(sums, len(cotangents), axis=-1)
    return Angles(position=None, **dict(zip(("cos", "sin", "second_cos", "second_sin"), cotangents, strict=False)))


def _sum_by_position(values: jax.Array, positions: jax.Array, length: int) -> jax.Array:
    """Adds each token's values to its row of an empty table. A scatter of floats would use atomics, and not repeat."""
    mesh = jax.typeof(values).sharding.mesh
    if mesh.explicit_axes:
        values, positions = jax.reshard((values, positions), jax.NamedSharding(mesh, jax.P()))
    if not positions.size:
        return jnp.zeros((length, values.shape[-1]), values.dtype)
    order = jnp.argsort(positions.ravel())
    positions, values = positions.ravel()[order], values.reshape(len(order), -1)[order]

    def add_if_equal(left: Any, right: Any) -> Any:
        return right[0], right[1] + jnp.where((left[0] == right[0])[:, None], left[1], 0)

    # XLA's GPU backend drops entries when it fuses the scan's interleaving with the gathers around it.
    _, running = lax.associative_scan(add_if_equal, lax.optimization_barrier((positions, values)))
    running = lax.optimization_barrier(running)
    last = jax.ops.segment_max(jnp.arange(len(order), dtype=jnp.int32), positions, length, indices_are_sorted=True)
    return jnp.where((last >= 0)[:, None], running[jnp.maximum(last, 0)], 0)


def _rotate(options: Options, x: jax.Array, scale: jax.Array | None, *factors: jax.Array) -> jax.Array:
    y = x.astype(precision.working(*(each.dtype for each in jax.tree.leaves((x, factors, scale)))))
    if options.norm:
        norm = dataclasses.replace(options.norm, dtype=y.dtype)
        y = norm_reference.norm(norm, norm_reference.Operands(y, scale=scale)).y
    return _turn_heads(options, y, *factors).astype(x.dtype)


def _turn_heads(options: Options, x: jax.Array, *factors: jax.Array) -> jax.Array:
    """Rotates every head of each token by that token's cosines and sines, in x's dtype."""
    pairs = factors[0].shape[-1]
    factors = tuple(lax.broadcast_to_rank(each.astype(x.dtype)[..., None, :], x.ndim) for each in factors)
    if options.interleaved:
        a, b = jnp.unstack(x[..., : 2 * pairs].reshape(*x.shape[:-1], pairs, 2), axis=-1)
        rotated = [jnp.stack(turn(options, a, b, *factors), axis=-1).reshape(*x.shape[:-1], 2 * pairs)]
    else:
        rotated = list(turn(options, x[..., :pairs], x[..., pairs : 2 * pairs], *factors))
    return jnp.concatenate([*rotated, x[..., 2 * pairs :]], axis=-1)
