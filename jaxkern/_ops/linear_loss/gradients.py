"""The gradients of the fused loss, from the exponentials that its forward pass stored."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._core import dot, partition, precision
from jaxkern._core.backend import Backend
from jaxkern._engines.products import plan
from jaxkern._ops.linear_loss import kernels
from jaxkern._ops.linear_loss.chunks import Operands


class LogitsCotangent(NamedTuple):
    """`where(class == label, at_label, values * factor) + offset`. All but `values` have one number a row."""

    values: jax.Array
    total: jax.Array  # The row's sum of exponentials, which bounds its values.
    factor: jax.Array
    at_label: jax.Array
    offset: jax.Array | None  # From label smoothing.


def sum_dtype(dtypes: Operands) -> Any:
    """The dtype in which a matmul gives the matrix's gradient."""
    return jnp.float32 if dtypes.matrix == jnp.float32 else dtypes.x


@functools.partial(jax.custom_jvp, nondiff_argnames=("backend", "transposed", "dtypes"))
def of_operands(
    backend: Backend, transposed: bool, dtypes: Operands, operands: Operands, dlogits: LogitsCotangent
) -> Operands:
    """The cotangents of x, the bias and, if `operands` has x, the matrix.

    Each row's factor goes onto x and onto its gradient, so that nothing but two matmuls reads the stored values.
    """
    x, matrix, _, labels, classes = operands
    entries, factor = _factored(dlogits, matrix.dtype)
    values = kernels.SetLabels()(backend, kernels.Entries(dlogits.values, labels, entries, classes))
    rows, offset = tuple(range(labels.ndim)), dlogits.offset
    dx = dot.project(values, matrix, transposed=not transposed, dtype=jnp.float32) * factor[..., None]
    if offset is not None:
        dx += offset[..., None] * lax.broadcast_to_rank(jnp.sum(matrix, int(not transposed), jnp.float32), dx.ndim)

    def summed(left: jax.Array, scaled: jax.Array, dtype: DTypeLike = jnp.float32) -> jax.Array:
        """The cotangent of a matrix that `left` meets. `scaled` is `left` times the factor."""
        if offset is None:
            return dot.matrix_cotangent(scaled, values, transposed=transposed, dtype=dtype)
        smoothing = jnp.expand_dims(jnp.sum(left.astype(jnp.float32) * offset[..., None], rows), int(not transposed))
        return dot.matrix_cotangent(scaled, values, transposed=transposed, dtype=jnp.float32) + smoothing

    of_x = None if x is None else (x, (x.astype(jnp.float32) * factor[..., None]).astype(x.dtype))
    if dtypes.bias is None:
        return Operands(dx, of_x and summed(*of_x, sum_dtype(dtypes)), None, None, None)
    # The bias is a row of the matrix that meets ones in x, so the same matmul can give its gradient.
    # That would move the boundaries between devices, if they split the rows of the matrix.
    of_ones, axis = _ones_and_factor(factor, values.dtype), int(transposed)
    if of_x is None or partition.device_count(x) > 1:
        dmatrix, dbias = of_x and summed(*of_x, sum_dtype(dtypes)), summed(*of_ones)
    else:
        joined = (jnp.concatenate(pair, axis=-1) for pair in zip(of_x, of_ones, strict=True))
        dmatrix, dbias = jnp.split(summed(*joined), [x.shape[-1]], axis)
    return Operands(dx, dmatrix, jnp.sum(dbias, axis), None, None)


def _ones_and_factor(factor: jax.Array, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """Columns that add up to one, and columns that add up to the factor with twice the bits that `dtype` has."""
    column, high = lax.broadcast_to_rank(jnp.arange(plan.ALIGNMENT), factor.ndim + 1), precision.rounded(factor, dtype)
    parts = jnp.where(column == 0, high[..., None], jnp.where(column == 1, (factor - high)[..., None], 0))
    return jnp.where(column == 0, jnp.ones_like(parts), 0).astype(dtype), parts.astype(dtype)


@of_operands.defjvp
def _of_operands_jvp(backend: Backend, transposed: bool, dtypes: Operands, primals: Any, tangents: Any) -> Any:
    """Second derivatives come from the plain formula, because `_factored` has none where a row's factor is zero."""
    results = of_operands(backend, transposed, dtypes, *primals)
    tangents = jax.jvp(functools.partial(plainly, transposed, dtypes), primals, tangents)[1]
    return results, jax.tree.map(lambda tangent, result: tangent.astype(result.dtype), tangents, results)


def plainly(
    transposed: bool, dtypes: Operands, operands: Operands, dlogits: LogitsCotangent, direct: jax.Array | None = None
) -> Operands:
    """`of_operands`, with a pass over the stored values. `direct` is a further cotangent of the matmul's result."""
    x, matrix, _, labels, classes = operands
    scaled = dlogits.values.astype(jnp.float32) * dlogits.factor[..., None]
    wide = kernels.SetLabels().reference(kernels.Entries(scaled, labels, dlogits.at_label, classes))
    wide = wide if dlogits.offset is None else wide + dlogits.offset[..., None]
    narrow = (wide if direct is None else wide + direct.astype(jnp.float32)).astype(matrix.dtype)
    dmatrix = None if x is None else dot.matrix_cotangent(x, narrow, transposed=transposed, dtype=jnp.float32)
    dx = dot.project(narrow, matrix, transposed=not transposed, dtype=jnp.float32)
    dbias = None if dtypes.bias is None else jnp.sum(wide, tuple(range(labels.ndim)))
    return Operands(dx, dmatrix, dbias, None, None)


def _factored(dlogits: LogitsCotangent, dtype: DTypeLike) -> tuple[jax.Array, jax.Array]:
    """The label's entry in `dtype`, and the factor that turns it and the other values into their cotangents."""
    # If the total has no cotangent, the factor must carry the label's, and be too small to show in the other entries.
    least = jnp.abs(dlogits.at_label) * 2.0**-24 / dlogits.total
    factor = jnp.where(jnp.abs(dlogits.factor) < least, least, dlogits.factor)
    entries = dlogits.at_label / jnp.where(factor == 0, 1, factor)
    # The label's entry is the largest, so its rounding error goes into the factor, which spreads it over the others.
    info = jnp.finfo(dtype)
    rounded = lax.reduce_precision(entries, info.nexp, info.nmant)
    return entries.astype(dtype), factor * jnp.where(rounded == 0, 1, entries / jnp.where(rounded == 0, 1, rounded))
