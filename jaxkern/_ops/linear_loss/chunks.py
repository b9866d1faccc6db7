"""Works a loss out a chunk of rows at a time, so that only one chunk's logits exist at once."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero

from jaxkern._core import partition, precision
from jaxkern._ops.softmax.reference import IGNORED


class Operands(NamedTuple):
    x: Any
    matrix: Any
    bias: Any
    labels: Any  # int32: a class, `IGNORED` or `INVALID`.
    classes: Any  # The number of each class, split over devices as the matrix's columns are.


class Rows(NamedTuple):
    losses: Any
    argmax: Any = None
    entropy: Any = None


type RowsOf = Callable[[Operands], Rows]


@dataclasses.dataclass(frozen=True)
class Chunks:
    """Adds an axis of `count` chunks to arrays of rows. Rows are dealt out in turn, so all devices share each chunk.

    Attributes:
        rows: The shape of the rows, as one device has them if `sharding` is given.
        kept: How many of their leading axes stay as they are. The others are flattened, padded and divided.
        sharding: That of the rows, if an Explicit mesh splits them.
    """

    rows: tuple[int, ...]
    kept: int
    count: int
    sharding: Any = None

    @classmethod
    def of(cls, x: jax.Array, size: int) -> "Chunks":
        rows, sharding = x.shape[:-1], jax.typeof(x).sharding
        sharding = sharding.update(spec=jax.P(*sharding.spec.partitions[:-1]))
        splits = (math.prod(map(sharding.mesh.shape.get, jax.tree.leaves(each))) for each in sharding.spec.partitions)
        local = tuple(length // split for length, split in zip(rows, splits, strict=True))
        count = -(-math.prod(local) // max(size * math.prod(local) // math.prod(rows), 1))
        if local != rows:
            return cls(local, 0, count, sharding)
        # XLA may have split any axis. Merging or padding those would move rows between devices.
        counts = range(count, 2 * count) if sharding.mesh.size > 1 and sharding.mesh.auto_axes else [count]
        even = next((each for each in counts if rows[-1] % each == 0), None)
        return cls(rows, len(rows) - 1, even) if even else cls(rows, 0, count)

    @property
    def axis(self) -> int:
        return self.kept + 1

    def split(self, array: jax.Array, fill: int = 0) -> jax.Array:
        leading, rest = self.rows[: self.kept], array.ndim - len(self.rows)

        def local(array: jax.Array) -> jax.Array:
            tail, length = array.shape[len(self.rows) :], math.prod(self.rows[self.kept :])
            flat, extra = array.reshape(*leading, length, *tail), -length % self.count
            flat = jnp.pad(flat, [(0, extra)] + [(0, 0)] * rest, constant_values=fill) if extra else flat
            return flat.reshape(*leading, (length + extra) // self.count, self.count, *tail)

        return self._on_shards(local, array, splits=True)

    def join(self, array: jax.Array) -> jax.Array:
        def local(array: jax.Array) -> jax.Array:
            tail, length = array.shape[self.axis + 1 :], array.shape[self.kept] * self.count
            flat = array.reshape(*self.rows[: self.kept], length, *tail)
            return lax.slice_in_dim(flat, 0, math.prod(self.rows[self.kept :]), axis=self.kept).reshape(
                *self.rows, *tail
            )

        return self._on_shards(local, array, splits=False)

    def _on_shards(self, local: Callable[[jax.Array], jax.Array], array: jax.Array, *, splits: bool) -> jax.Array:
        if self.sharding is None:
            return local(array)
        names = tuple(jax.tree.leaves(tuple(self.sharding.spec.partitions)))
        before, after = (self.sharding.spec, jax.P(names))[:: 1 if splits else -1]
        on_shards = jax.shard_map(
            local, mesh=self.sharding.mesh, in_specs=before, out_specs=after, axis_names=set(names)
        )
        return on_shards(jax.reshard(array, self.sharding.update(spec=before)))


def sweep(rows_of: RowsOf, size: int, operands: Operands, weights: Rows | None = None) -> tuple[Rows, Any]:
    """Every row's results. With `weights`, also the gradient of their sum under those weights, as `Operands`.

    The gradient is taken of each chunk while its logits exist. That of the matrix and the bias adds up in float32.
    """
    chunks, wide = Chunks.of(operands.x, size), precision.working(operands.x.dtype)
    operands, weights = partition.vary_alike((operands, weights))
    xs, labels = chunks.split(operands.x), chunks.split(operands.labels, IGNORED)
    matrix, weights = operands.matrix.astype(xs.dtype), jax.tree.map(chunks.split, weights)
    bias = None if operands.bias is None else operands.bias.astype(wide)

    def of_chunk(index: jax.Array) -> tuple[Any, Any]:
        """What there is for each of its rows, and what is summed over them."""
        x, own_labels, own_weights = jax.tree.map(
            lambda each: lax.dynamic_index_in_dim(each, index, chunks.axis, keepdims=False), (xs, labels, weights)
        )

        def rows(x: jax.Array, matrix: jax.Array, bias: jax.Array | None) -> tuple[list[Any], Rows]:
            results = rows_of(Operands(x, matrix, bias, own_labels, operands.classes))
            return [each for each, weight in zip(results, weights or (), strict=False) if weight is not None], results

        if weights is None:
            return (rows(x, matrix, bias)[1], None), None
        # The wide matrix only asks for a wide gradient. It is cast straight back, so XLA never makes it.
        _, pullback, results = jax.vjp(rows, x, matrix.astype(wide), bias, has_aux=True)
        dx, *sums = pullback([each + jnp.zeros_like(results.losses) for each in jax.tree.leaves(own_weights)])
        return (results, dx), sums

    def step(index: jax.Array, carry: Any) -> Any:
        (per_row, sums), (own, own_sums) = carry, of_chunk(index)
        update = functools.partial(lax.dynamic_update_index_in_dim, index=index, axis=chunks.axis)
        return jax.tree.map(update, per_row, own), jax.tree.map(lax.add, sums, own_sums)

    per_row, sums = jax.tree.unflatten(*_zeros(of_chunk))
    per_row = jax.tree.map(lambda each: _repeated(each, chunks), per_row)
    per_row, sums = lax.fori_loop(0, chunks.count, step, (per_row, sums))
    results, dx = jax.tree.map(chunks.join, per_row)
    return results, None if sums is None else Operands(dx, sums[0], sums[1], None, None)


def masked(losses: jax.Array, weights: jax.Array) -> jax.Array:
    """With zero for each loss that is not finite and has no weight."""
    return jnp.where((weights == 0) & ~jnp.isfinite(losses), 0, losses)


@functools.partial(jax.custom_jvp, nondiff_argnames=("rows_of", "size"))
def weighted_sum(rows_of: RowsOf, size: int, operands: Operands, weights: jax.Array) -> tuple[jax.Array, Any]:
    """The sum of the weighted losses, and each row's argmax. Its gradient takes no second product for the logits."""
    (losses, argmax, _), _ = sweep(rows_of, size, operands)
    return jnp.sum(masked(losses, weights) * weights), argmax


def _weighted_sum_jvp(rows_of: RowsOf, size: int, primals: Any, tangents: Any) -> Any:
    operands, weights = primals
    (losses, argmax, _), gradients = sweep(rows_of, size, operands, Rows(weights))
    losses = masked(losses, weights)
    total = jnp.sum(losses * weights)
    change = jnp.zeros_like(total)
    for gradient, tangent in [*zip(gradients[:3], tangents[0][:3], strict=True), (losses, tangents[1])]:
        if tangent is not None and not isinstance(tangent, SymbolicZero):
            change += jnp.sum(gradient.astype(total.dtype) * tangent.astype(total.dtype))
    no_change = jax.tree.map(lambda each: SymbolicZero(jax.typeof(each).to_tangent_aval()), argmax)
    return (total, argmax), (change, no_change)


weighted_sum.defjvp(_weighted_sum_jvp, symbolic_zeros=True)


def checkpointed(rows_of: RowsOf, size: int, operands: Operands) -> Rows:
    """Every row's results, in a form that JAX differentiates by itself."""
    chunks, wide = Chunks.of(operands.x, size), precision.working(operands.x.dtype)
    matrix, bias = jax.tree.map(lambda each: each.astype(wide), (operands.matrix, operands.bias))
    split = chunks.split(operands.x), chunks.split(operands.labels, IGNORED)

    @functools.partial(jax.checkpoint, prevent_cse=False)
    def rows(chunk: Any) -> Rows:
        return rows_of(Operands(chunk[0], matrix, bias, chunk[1], operands.classes))

    results = lax.map(rows, jax.tree.map(lambda each: jnp.moveaxis(each, chunks.axis, 0), split))
    return jax.tree.map(lambda each: chunks.join(jnp.moveaxis(each, 0, chunks.axis)), results)


def _zeros(of_chunk: Callable[[jax.Array], Any]) -> tuple[Any, list[jax.Array]]:
    """Zeros with the types of its results, sharding included."""
    jaxpr, shapes = jax.make_jaxpr(of_chunk, return_shape=True)(0)
    return jax.tree.structure(shapes), list(map(jax.interpreters.ad.zeros_like_aval, jaxpr.out_avals))


def _repeated(x: jax.Array, chunks: Chunks) -> jax.Array:
    return jnp.moveaxis(lax.broadcast(x, [chunks.count]), 0, chunks.axis)
