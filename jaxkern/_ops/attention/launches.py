"""Launches the three passes on one device's arrays, which may have more leading axes from vmap."""

import dataclasses
import functools
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._engines.attention.kernel import map_tiles
from jaxkern._engines.attention.pipeline import Inputs, Pipeline, Side, box_count
from jaxkern._engines.attention.plan import TILE, WORD, Plan
from jaxkern._engines.attention.schedule import Schedule
from jaxkern._gpu.card import Target
from jaxkern._ops.attention import formulas, masks, plans
from jaxkern._ops.attention.formulas import Results
from jaxkern._ops.attention.reference import Operands, Options

type Vectors = dict[str, jax.Array]


class _Flat(NamedTuple):
    """The operands as the engine takes them: with one axis for all examples and one for all heads."""

    query: jax.Array
    key: jax.Array
    value: jax.Array
    bias: Any
    keep: Any
    tiles: masks.Tiles

    @classmethod
    def of(cls, operands: Operands) -> "_Flat":
        query, key, value, bias, keep, tiles = operands
        query = query.reshape(-1, query.shape[-4], math.prod(query.shape[-3:-1]), query.shape[-1])
        key, value = (x.reshape(-1, *x.shape[-3:]) for x in (key, value))
        trailing = masks.Tiles(by_query=2, by_key=2, words=2, first=1, stop=1, segments=1, fill=1)
        return cls(query, key, value, _merged(bias, 2), _merged(keep, 2), masks.Tiles(*map(_merged, tiles, trailing)))

    def inputs(self, of_queries: Side, of_keys: tuple[jax.Array, ...], *, by_query: bool) -> Inputs:
        tiles = self.tiles
        of_mask = _present(first=tiles.first, stop=tiles.stop, fill=tiles.fill, query_segments=tiles.segments)
        queries = Side(of_queries.matrices, of_queries.vectors | of_mask)
        keys = Side(of_keys, _present(key_segments=tiles.segments))
        sides = (queries, keys, tiles.by_query) if by_query else (keys, queries, tiles.by_key)
        return Inputs(*sides, _present(words=tiles.words, keep=self.keep), self.bias)


def forward(options: Options, zero_if_empty: bool, target: Target, operands: Operands) -> Results:
    flat = _Flat.of(operands)
    batch, queries, heads, _ = flat.query.shape
    per_query = jax.ShapeDtypeStruct((batch, heads, masks.padded_length(queries)), jnp.float32)
    output = jax.ShapeDtypeStruct((batch, queries, heads, flat.value.shape[-1]), flat.value.dtype)
    inputs = flat.inputs(Side((flat.query,), {}), (flat.key, flat.value), by_query=True)
    # The scores, and the last step's weights in 16 bits. Beside a bias, a cap or dropout takes one tile more.
    tiles = 1.5 + (flat.bias is not None and (flat.keep is not None or bool(options.softcap)))
    pipeline = Pipeline(target, _plan(inputs, [output], tiles), _query_schedule(target, flat), by_query=True, group=1)
    formula = functools.partial(formulas.forward, options, zero_if_empty)
    out_type = Results(output, per_query, per_query)
    out, _ = map_tiles(formula, inputs, pipeline, name="attention_forward", out_type=out_type)
    *leading, _, heads, group, _ = operands.query.shape
    statistics = jax.tree.map(lambda x: x.reshape(*leading, heads, group, -1), out[1:])
    return Results(out.output.reshape(*operands.query.shape[:-1], -1), *statistics)


def backward(
    options: Options, target: Target, operands: Operands, results: Results, doutput: jax.Array, *, of_bias: bool
) -> list[jax.Array | None]:
    """The gradients of the query, the key, the value, and the bias if asked."""
    flat = _Flat.of(operands)
    # A softmax's backward pass subtracts this sum from the cotangent of each probability.
    delta = jnp.sum(doutput.astype(jnp.float32) * results.output.astype(jnp.float32), axis=-1)
    vectors = {"shift": results.shift, "peak": results.peak, "delta": masks.padded(jnp.moveaxis(delta, -3, -1))}
    matrices = flat.query, doutput.reshape(*flat.query.shape[:-1], -1)
    queries = Side(matrices, {name: _merged(x, 1) for name, x in vectors.items()})
    dquery, dbias = _query_gradient(options, target, flat, queries, of_bias)
    gradients = dquery, *_key_gradients(options, target, flat, queries), dbias
    return [None if g is None else g.reshape(x.shape) for g, x in zip(gradients, operands, strict=False)]


def _query_gradient(
    options: Options, target: Target, flat: _Flat, queries: Side, of_bias: bool
) -> tuple[jax.Array, jax.Array | None]:
    inputs = flat.inputs(queries, (flat.key, flat.value), by_query=True)
    schedule, sums = _query_schedule(target, flat), None
    if of_bias:
        batch, heads, rows, keys = flat.bias.shape
        shared = schedule.shape[0] // batch, schedule.shape[1] // heads, schedule.shape[2] if rows == 1 else 1
        schedule = dataclasses.replace(schedule, shared=shared)
        sums = jnp.zeros((schedule.copies, batch, heads, *map(masks.padded_length, (rows, keys))), jnp.float32)
    plan = _plan(inputs, [flat.query], 2 + bool(options.softcap))
    dquery, sums = map_tiles(
        functools.partial(formulas.query_gradient, options),
        inputs,
        Pipeline(target, plan, schedule, by_query=True, group=1),
        name="attention_dquery",
        out_type=jax.ShapeDtypeStruct(flat.query.shape, flat.query.dtype),
        sums=sums,
    )
    if sums is None:
        return dquery, None
    return dquery, (sums.sum((0, 3))[:, :, None] if rows == 1 else sums.sum(0)[:, :, :rows])[..., :keys]


def _key_gradients(options: Options, target: Target, flat: _Flat, queries: Side) -> list[jax.Array]:
    """Of the keys and the values."""
    matrices, schedule = (flat.key, flat.value), _key_schedule(target, flat)
    (batch, keys, key_heads, _), heads = flat.key.shape, schedule.shape[1]
    formula = functools.partial(formulas.key_gradients, options)
    gradients: dict[int, jax.Array] = {}
    for wanted in [(0,), (1,)] if plans.splits_key_pass(sum(map(box_count, matrices))) else [(0, 1)]:
        rows = matrices if 0 in wanted else matrices[:1]
        inputs = flat.inputs(queries, rows, by_query=False)
        types = {i: jax.ShapeDtypeStruct((batch, keys, heads, matrices[i].shape[-1]), flat.key.dtype) for i in wanted}
        plan = _plan(inputs, types.values(), len(rows) + bool(options.softcap))
        pipeline = Pipeline(target, plan, schedule, by_query=False, group=flat.query.shape[2] // heads)
        gradients |= map_tiles(formula, inputs, pipeline, name="attention_dkey", out_type=types)[0]
    return [gradients[i].reshape(batch, keys, key_heads, heads // key_heads, -1).sum(3) for i in range(2)]


def _query_schedule(target: Target, flat: _Flat) -> Schedule:
    batch, queries, heads, _ = flat.query.shape
    return Schedule((batch, heads, masks.padded_length(queries) // TILE), target.multiprocessors, last_first=True)


def _key_schedule(target: Target, flat: _Flat) -> Schedule:
    """A task sums over a whole group of heads, unless their masks differ or that leaves too few tasks."""
    (batch, keys, key_heads, _), all_heads = flat.key.shape, flat.query.shape[2]
    tiles, fewest = masks.padded_length(keys) // TILE, max(key_heads, flat.tiles.by_key.shape[1])
    counts = (n for n in range(fewest, all_heads, key_heads) if all_heads % n == 0)
    heads = next((n for n in counts if batch * n * tiles >= 1.5 * target.multiprocessors), all_heads)
    return Schedule((batch, heads, tiles), target.multiprocessors, last_first=False)


def _plan(inputs: Inputs, results: Iterable[Any], score_tiles: float) -> Plan:
    return plans.plan(
        row_boxes=sum(map(box_count, inputs.rows.matrices)),
        column_boxes=sum(map(box_count, inputs.columns.matrices)),
        result_boxes=sum(map(box_count, results)),
        score_tiles=score_tiles + (inputs.bias is not None),
        extras=[4] * len(inputs.columns.vectors) + [4 * TILE // WORD] * len(inputs.words),
    )


def _merged(x: jax.Array | None, trailing: int) -> jax.Array | None:
    """(..., batch, heads, group) and so many more axes, as (examples, heads) and those."""
    if x is None:
        return None
    return x.reshape(-1, math.prod(x.shape[-trailing - 2 : -trailing]), *x.shape[-trailing:])


def _present(**arrays: jax.Array | None) -> Vectors:
    return {name: x for name, x in arrays.items() if x is not None}
