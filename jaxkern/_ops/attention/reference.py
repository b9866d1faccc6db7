"""Attention in plain jnp, and the argument checks that all backends share."""

import dataclasses
import functools
import math
import numbers
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxkern._core import checks, precision

NAME = "dot_product_attention"
DEFAULT_FILL = -0.7 * float(np.finfo(np.float32).max)  # As in `jax.nn.dot_product_attention`.


class Mask(NamedTuple):
    """A query sees a key if all of these that are present allow it."""

    array: Any = None  # Booleans that broadcast to the scores.
    query_lengths: Any = None  # (batch,)
    key_lengths: Any = None
    segments: Any = None  # (batch, length)

    def without_padded_queries(self, result: jax.Array) -> jax.Array:
        """With zeros for the queries past their length."""
        if self.query_lengths is None:
            return result
        real = lax.broadcasted_iota(np.int32, (1, result.shape[1]), 1) < self.query_lengths[:, None]
        return jnp.where(real[..., None, None, None], result, 0)


class Operands(NamedTuple):
    """The scores are (batch, heads, group, queries, keys). What broadcasts to them has all five axes."""

    query: Any  # (batch, queries, heads, group, width)
    key: Any  # (batch, keys, heads, width)
    value: Any
    bias: Any = None
    keep: Any = None  # Dropout's mask.
    mask: Any = Mask()

    def with_arrays(self, *first: Any) -> "Operands":
        return self._replace(**dict(zip(self._fields, first, strict=False)))

    @classmethod
    def cotangents(cls, *first: Any) -> "Operands":
        """With None for all the others."""
        return cls._make([None] * len(cls._fields)).with_arrays(*first)


class BackwardOperands(NamedTuple):
    operands: Operands
    results: Any  # Of the forward kernel.
    doutput: Any


@dataclasses.dataclass(frozen=True)
class Hiding:
    """Which scores are hidden by their position alone, and what becomes of every hidden score.

    Attributes:
        before, after: How many keys a query sees on each side of its own position. None is all.
        fill: What takes a hidden score's place, or is `added` to it.
        zero_if_blind: Whether a query that sees no key gives zeros. Otherwise it gives what the fill implies.
    """

    before: int | None = None
    after: int | None = None
    fill: float = DEFAULT_FILL
    added: bool = False
    zero_if_blind: bool = False

    def bounds(self, mask: Mask, queries: int, keys: int) -> tuple[jax.Array, jax.Array] | None:
        """Each query's first key and the key after its last, as (batch or 1, queries). None if it has all."""
        if self.before is None and self.after is None and mask.query_lengths is None and mask.key_lengths is None:
            return None
        query = lax.broadcasted_iota(np.int32, (1, queries), 1)
        first = 0 * query if self.before is None else jnp.maximum(query - self.before, 0)
        stop = 0 * query + keys if self.after is None else jnp.minimum(query + self.after + 1, keys)
        if mask.key_lengths is not None:
            stop = jnp.minimum(stop, mask.key_lengths[:, None])
        if mask.query_lengths is not None:
            stop = jnp.where(query < mask.query_lengths[:, None], stop, 0)
        return first + 0 * stop, stop

    def visible(self, mask: Mask, queries: int, keys: int) -> jax.Array | None:
        """The whole mask as one array that broadcasts to the scores, or None if it hides nothing."""
        bounds = self.bounds(mask, queries, keys)
        first, stop = (each[:, None, None] for each in bounds) if bounds else (None, None)
        segments = None if mask.segments is None else mask.segments[:, None, None]
        return all_of(mask.array, within(first, stop, keys), same_segment(segments, segments))


@dataclasses.dataclass(frozen=True)
class Options:
    scale: float
    softcap: float | None = None
    keep_scale: float = 1.0  # A factor of the probabilities, such as dropout's for those that it keeps.
    hiding: Hiding = Hiding()

    def reference(self, operands: Operands) -> jax.Array:
        result = self.weighted_sum(jax.nn.softmax(self.masked_scores(operands)), operands)
        if self.hiding.zero_if_blind and (visible := self._visible(operands)) is not None:
            result = jnp.where(jnp.moveaxis(visible.any(-1), 3, 1)[..., None], result, 0)
        return operands.mask.without_padded_queries(result)

    def masked_scores(self, operands: Operands) -> jax.Array:
        scores, fill = self.scores(operands), DEFAULT_FILL if self.hiding.zero_if_blind else self.hiding.fill
        if (visible := self._visible(operands)) is None:
            return scores
        return jnp.where(visible, scores, scores + fill if self.hiding.added else fill)

    def scores(self, operands: Operands) -> jax.Array:
        """Before the mask."""
        query, key, _, bias = operands[:4]
        # Without the algorithm, the backward pass would multiply in float32.
        algorithm = lax.DotAlgorithmPreset.BF16_BF16_F32 if query.dtype == jnp.bfloat16 else None
        options = {"precision": algorithm, "preferred_element_type": precision.working(query.dtype)}
        scores = _einsum("bhgtd,{}->bhgts", jnp.moveaxis(query, 1, 3), key, query, **options) * self.scale
        if self.softcap:
            scores = jnp.tanh(scores / self.softcap) * self.softcap
        return scores if bias is None else scores + bias.astype(scores.dtype)

    def weighted_sum(self, probabilities: jax.Array, operands: Operands) -> jax.Array:
        if operands.keep is not None:
            probabilities = jnp.where(operands.keep, probabilities, 0)
        weights = (probabilities * self.keep_scale).astype(operands.value.dtype)
        return jnp.moveaxis(_einsum("bhgts,{}->bhgtd", weights, operands.value, operands.query), 3, 1)

    def _visible(self, operands: Operands) -> jax.Array | None:
        return self.hiding.visible(operands.mask, operands.query.shape[1], operands.key.shape[1])


def all_of(*masks: jax.Array | None) -> jax.Array | None:
    present = [each for each in masks if each is not None]
    return functools.reduce(jnp.logical_and, present) if present else None


def within(first: jax.Array | None, stop: jax.Array | None, keys: int) -> jax.Array | None:
    if first is None or stop is None:
        return None
    key = lax.broadcasted_iota(np.int32, (1, 1, 1, 1, keys), 4)
    return (first[..., None] <= key) & (key < stop[..., None])


def same_segment(of_queries: jax.Array | None, of_keys: jax.Array | None) -> jax.Array | None:
    return None if of_queries is None or of_keys is None else of_queries[..., None] == of_keys[..., None, :]


def _einsum(spec: str, a: jax.Array, shared: jax.Array, query: jax.Array, **options: Any) -> jax.Array:
    """`spec` has {} for the axes of `shared`, the keys or the values of a group of heads."""
    sharding = jax.typeof(query).sharding
    batch, _, heads, group, _ = sharding.spec.partitions
    if not any(sharding.spec.partitions):
        return jnp.einsum(spec.format("bshd"), a, shared, **options)
    # On an Explicit mesh, a matmul's transpose may not sum over a split group. That of a broadcast may.
    shape, split = (
        (*shared.shape[:3], *query.shape[3:4], shared.shape[3]),
        sharding.update(spec=jax.P(batch, None, heads, group)),
    )
    shared = lax.broadcast_in_dim(shared, shape, (0, 1, 2, 4), out_sharding=split)
    return jnp.einsum(spec.format("bshgd"), a, shared, **options)


def checked(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None,
    mask: ArrayLike | None,
    *,
    scale: Any,
    is_causal: bool,
    query_seq_lengths: ArrayLike | None,
    key_value_seq_lengths: ArrayLike | None,
    local_window_size: int | tuple[int, int] | None,
    softcap: float | None,
    segment_ids: ArrayLike | None,
) -> tuple[Options, Operands]:
    q, k, v = (_heads(*pair) for pair in [("query", query), ("key", key), ("value", value)])
    (batch, queries, heads, width), (_, keys, key_heads, _) = q.shape, k.shape
    if k.dtype != q.dtype or v.dtype != q.dtype:
        raise TypeError(f"query, key and value must have one dtype; got {q.dtype}, {k.dtype} and {v.dtype}")
    if k.shape[::3] != (batch, width):
        raise ValueError(f"key must have the query's batch size {batch} and width {width}; got shape {np.shape(key)}")
    if v.shape[:3] != k.shape[:3]:
        raise ValueError(f"value must have the key's shape {np.shape(key)} but for its width; got {np.shape(value)}")
    if not key_heads or heads % key_heads:
        raise ValueError(f"query must have a multiple of the key's {key_heads} heads; got {heads}")
    k, v = (_repeated_for_mesh(x, q) for x in (k, v))
    scores = batch, heads, queries, keys
    if bias is not None:
        bias = _grouped("bias", checks.real_array("bias", bias), scores, k.shape[2])
    if mask is not None:
        if (mask := checks.array("mask", mask)).dtype != bool:
            raise TypeError(f"mask must be boolean; got {mask.dtype}. A mask that is added goes in bias.")
        mask = _grouped("mask", mask, scores, k.shape[2])
    if segment_ids is not None:
        if queries != keys:
            raise ValueError(f"segment_ids needs as many queries as keys; got {queries} and {keys}")
        segment_ids = _integers("segment_ids", segment_ids, (batch, queries), saturate=False)
    lengths = [
        None if given is None else _integers(name, given, (batch,), saturate=True)
        for name, given in [("query_seq_lengths", query_seq_lengths), ("key_value_seq_lengths", key_value_seq_lengths)]
    ]
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else scale
    if isinstance(scale, jax.core.Tracer) or checks.number("scale", scale) <= 0:
        q, scale = (q.astype(precision.working(q.dtype)) * checks.scalar("scale", scale)).astype(q.dtype), 1.0
    before, after = _window(local_window_size, queries + keys)
    after = min(after or 0, 0) if checks.flag("is_causal", is_causal) else after
    softcap = None if softcap is None else checks.number("softcap", softcap, above=0)
    q = q.reshape(batch, queries, k.shape[2], heads // k.shape[2], width)
    operands = Operands(q, k, v, bias, mask=Mask(mask, *lengths, segment_ids))  # type: ignore[call-arg]
    return Options(float(scale), softcap, hiding=Hiding(before, after)), operands


def ungrouped(result: jax.Array, query: ArrayLike) -> jax.Array:
    """A result with the axes that the caller's `query` has."""
    return result.reshape(*np.shape(query)[:-1], result.shape[-1])


def _heads(name: str, value: ArrayLike) -> jax.Array:
    x = checks.floats(name, value)
    if x.ndim not in (3, 4):
        raise ValueError(f"{name} must be (batch, length, heads, width) or (length, heads, width); got shape {x.shape}")
    return lax.broadcast_to_rank(x, 4)


def _repeated_for_mesh(x: jax.Array, query: jax.Array) -> jax.Array:
    """With enough heads for each device of an Explicit mesh to have whole groups. A single group can be split."""
    sharding = jax.typeof(query).sharding
    shards = math.prod(sharding.mesh.shape[axis] for axis in jax.tree.leaves(sharding.spec.partitions[2]))
    times = math.lcm(x.shape[2], shards) // x.shape[2]
    return x if times == 1 or x.shape[2] == 1 else jnp.repeat(x, times, axis=2, out_sharding=sharding)


def _grouped(name: str, x: jax.Array, scores: tuple[int, ...], key_heads: int) -> jax.Array:
    if x.ndim > 4 or any(size not in (1, full) for size, full in zip(x.shape[::-1], scores[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to (batch, heads, queries, keys) = {scores}; got shape {x.shape}")
    batch, heads, *rest = (x := lax.broadcast_to_rank(x, 4)).shape
    return x.reshape(batch, *((1, 1) if heads == 1 else (key_heads, heads // key_heads)), *rest)


def _integers(name: str, value: ArrayLike, shape: tuple[int, ...], *, saturate: bool) -> jax.Array:
    x = checks.indices(name, np.asarray(value) if isinstance(value, list | tuple) else value, saturate=saturate)
    if not jnp.issubdtype(x.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype; got {x.dtype}")
    if x.shape != shape and (1, *x.shape) != shape:
        raise ValueError(f"{name} must have shape {shape}; got shape {x.shape}")
    if saturate:
        x = jnp.clip(x, 0, min(jnp.iinfo(x.dtype).max, jnp.iinfo(np.int32).max)).astype(np.int32)
    return x.reshape(shape)


def _window(size: Any, limit: Any) -> tuple[int | None, int | None]:
    """A side that reaches past `limit` hides nothing, and might overflow an int32."""
    if size is None:
        return None, None
    sides = size if isinstance(size, tuple | list) else (size, size)
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) for side in sides):
        raise TypeError(f"local_window_size must be an integer, or a pair for before and after; got {size!r}")
    if isinstance(limit, int):
        sides = [None if side >= limit else max(side, -limit) for side in sides]
    before, after = (None if side is None else int(side) for side in sides)
    return before, after


def dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    bias: ArrayLike | None = None,
    mask: ArrayLike | None = None,
    *,
    scale: float | None = None,
    is_causal: bool = False,
    query_seq_lengths: ArrayLike | None = None,
    key_value_seq_lengths: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    softcap: float | None = None,
    segment_ids: ArrayLike | None = None,
) -> jax.Array:
    """`jaxkern.dot_product_attention` in plain jnp. It stores the scores."""
    options, operands = checked(
        query,
        key,
        value,
        bias,
        mask,
        scale=scale,
        is_causal=is_causal,
        query_seq_lengths=query_seq_lengths,
        key_value_seq_lengths=key_value_seq_lengths,
        local_window_size=local_window_size,
        softcap=softcap,
        segment_ids=segment_ids,
    )
    return ungrouped(options.reference(operands), query)
