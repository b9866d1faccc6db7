"""A call of cuDNN's attention where our kernels are faster: a causal one, or one with a dense mask."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._gpu import card
from jaxkern._ops.attention.masks import HIDES
from jaxkern._ops.attention.reference import NAME, Hiding, Mask, Operands, Options
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import Node, Value
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read import axes, masks
from jaxkern._rewrite.read.masks import Condition, Term
from jaxkern._rewrite.rules.attention import placed
from jaxkern._rewrite.rules.rule import Phase, Refusal, Rule

# JAX promises neither this primitive's name nor its parameters.
_PRIMITIVE = "dot_product_attention_fwd_wrapper"
_LENGTH_FIRST = 0  # Its `layout` for (batch, length, heads, width).
_CAUSAL_LENGTHS, _CAUSAL_WIDTHS = range(1024, 4097), (64, 128)  # cuDNN catches up on longer sequences.


class DenseMask(NamedTuple):
    visible: Condition
    dimensions: list[axes.Order]
    fill: float


class Match(NamedTuple):
    call: Node
    params: dict[str, Any]
    operands: list[Value]
    dense: DenseMask | None


def match(graph: Graph, node: Node) -> Match | Refusal | None:
    body = node.params["call_jaxpr"]
    if len(body.eqns) != 1 or (eqn := body.eqns[0]).primitive.name != _PRIMITIVE or card.non_hoppers():
        return None
    params, given = eqn.params, dict(zip(body.invars, node.inputs, strict=True))
    query, key, value, bias, *others = (given.get(var) for var in eqn.invars)
    if not (query and key and value):
        return None
    is_plain = params["mask_type"].name in ("NO_MASK", "CAUSAL") and params["layout"] == _LENGTH_FIRST
    is_plain &= not params["dropout_rate"] and len(node.outputs) == 1 and not any(x and x.size for x in others)
    if not (bias and bias.size):
        is_causal = params["mask_type"].name == "CAUSAL" and not params["sliding_window_length"]
        is_square = query.shape[1::2] == key.shape[1::2] == value.shape[1::2]
        pays = is_square and query.shape[1] in _CAUSAL_LENGTHS and query.shape[3] in _CAUSAL_WIDTHS
        return Match(node, params, [query, key, value], None) if is_plain and is_causal and pays else None
    if not is_plain:
        return Refusal(NAME, "cuDNN reads its dense mask for every head; pass the mask alone, or with is_causal")
    dimensions = list(map(axes.new, bias.shape))
    found = masks.zero_or_number(Term.of(bias, axes.joined(dimensions)))
    if not found or found[1] > HIDES:
        return None
    return Match(node, params, [query, key, value], DenseMask(found[0], dimensions, found[1]))


def build(found: Match) -> Replacement:
    params, dense = found.params, found.dense
    window, inputs = params["sliding_window_length"], list(dict.fromkeys(dense.visible.term.inputs() if dense else ()))
    flags = Hiding(window and window - 1, 0 if params["mask_type"].name == "CAUSAL" or window else None)

    def attend(query: jax.Array, key: jax.Array, value: jax.Array, given: list[jax.Array]) -> jax.Array:
        (batch, queries, heads, width), (_, keys, key_heads, _) = query.shape, key.shape
        query = query.reshape(batch, queries, key_heads, heads // key_heads, width)
        if not dense:
            return placed(Options(float(params["scale"]), hiding=flags), Operands(query, key, value))
        is_absorbed = dense.fill < -(2**32)
        mask = dense.visible.evaluate(dict(zip(inputs, given, strict=True)), dense.dimensions)
        mask = mask.reshape(len(mask), *((1, 1) if mask.shape[1] == 1 else query.shape[2:4]), *mask.shape[2:])
        hiding = Hiding(fill=dense.fill, added=True)
        if (allowed := flags.visible(Mask(), queries, keys)) is not None:
            # A row that the dense mask hides whole is left with the keys that the flags allow.
            blind = ~(mask & allowed).any(-1, keepdims=True)
            query = jnp.where(jnp.moveaxis(blind, 3, 1), 0, query) if is_absorbed else query
            mask, hiding = (mask | blind) & allowed, dataclasses.replace(hiding, added=False)
        return placed(
            Options(float(params["scale"]), hiding=hiding),
            Operands(query, key, value, mask=Mask(mask)),
            absorbed=is_absorbed,
        )

    return Replacement([found.call.output], attend, (*found.operands, inputs), op=NAME)


RULE: Rule[Match] = Rule("cudnn_attention", Phase.FIND, ("custom_vjp_call",), match, build, ops=(NAME,))
