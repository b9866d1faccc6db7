"""AWQ dequantisation in plain jnp, and the argument checks that every backend shares."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxkern._core import checks, precision


class Operands(NamedTuple):
    """The arguments in shapes that have their axes in common, so that a sharding of one carries over to the others."""

    qweight: Any  # (groups, group size, words)
    scales: Any  # (groups, words, 8)
    qzeros: Any  # (groups, words)


def checked(qweight: Any, scales: Any, qzeros: Any) -> Operands:
    qweight, scales, qzeros = (
        checks.array("qweight", qweight),
        checks.floats("scales", scales),
        checks.array("qzeros", qzeros),
    )
    for name, x in (("qweight", qweight), ("qzeros", qzeros)):
        if x.dtype != jnp.int32:
            raise TypeError(f"{name} must be int32, with eight 4-bit values a word; got {x.dtype}")
    if qweight.ndim != 2:
        raise ValueError(f"qweight must have shape (K, N / 8); got shape {qweight.shape}")
    rows, words = qweight.shape
    groups = scales.shape[0] if scales.ndim == 2 else 0
    if scales.shape != (groups, 8 * words) or (rows % groups if groups else rows):
        raise ValueError(
            f"scales must have shape (K / G, {8 * words}), where G divides K = {rows}, "
            f"for qweight of shape {qweight.shape}; got shape {scales.shape}"
        )
    if qzeros.shape != (groups, words):
        raise ValueError(f"qzeros must have shape {(groups, words)} to match scales; got shape {qzeros.shape}")
    qweight = qweight.reshape(groups, rows // jax.core.max_dim(groups, 1), words)
    return Operands(qweight, scales=scales.reshape(groups, words, 8), qzeros=qzeros)


def nibble(word: jax.Array, column: jax.Array) -> jax.Array:
    """Column `column % 8` of a word. From its lowest bits up, a word holds columns 0, 2, 4, 6, 1, 3, 5, 7."""
    return (word >> ((column & 1) * 16 + (column & 6) * 2)) & 15


def dequantize(operands: Operands) -> jax.Array:
    """The weights, as `(groups, group size, words, 8)`."""
    column = jnp.arange(8, dtype=jnp.int32).reshape(1, 1, 1, 8)
    steps = nibble(operands.qweight[..., None], column) - nibble(operands.qzeros[:, None, :, None], column)
    scales, work = operands.scales, precision.working(operands.scales.dtype)
    return (steps.astype(work) * scales[:, None].astype(work)).astype(scales.dtype)


def as_matrix(weights: jax.Array) -> jax.Array:
    groups, size, words, _ = weights.shape
    # In two steps, because on an Explicit mesh JAX merges only one run of axes at a time.
    return weights.reshape(groups, size, words * 8).reshape(groups * size, words * 8)


def dequantize_awq(qweight: ArrayLike, scales: ArrayLike, qzeros: ArrayLike) -> jax.Array:
    """`jaxkern.dequantize_awq` in plain jnp."""
    return as_matrix(dequantize(checked(qweight, scales, qzeros)))
