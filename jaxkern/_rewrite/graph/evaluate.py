"""Runs nodes in the current trace."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jaxkern._core import notes
from jaxkern._rewrite.graph.nodes import EINSUM, Mark, Node, Value, long_axes

type Evaluator = Callable[..., Sequence[jax.Array]]  # Takes the arrays of a node's inputs.


def run(
    nodes: Iterable[Node],
    arrays: dict[Value, jax.Array],
    instead: Mapping[Node, Evaluator] | None = None,
    *,
    annotate: bool = False,
) -> Callable[[Value], jax.Array]:
    """Evaluates the nodes, given the arrays of their inputs. Returns a function that reads a value.

    `annotate` applies the values' marks and notes. Inside a replacement, `Graph.replace` sees to those.
    """

    def read(value: Value) -> Any:
        return arrays.get(value, value.closed_over if value.constant is None else value.constant)

    for node in nodes:
        with _as_at(node):
            evaluate = (instead or {}).get(node)
            results = evaluate(*map(read, node.inputs)) if evaluate else rebind(node, list(map(read, node.inputs)))
            for value, result in zip(node.outputs, results, strict=True):
                arrays[value] = functools.reduce(notes.mark, value.notes if annotate else (), result)
        for value in node.outputs if annotate else ():
            arrays[value] = marked(arrays[value], value.marks)
    return read


def marked(array: jax.Array, marks: Iterable[Mark]) -> jax.Array:
    for mark in marks:
        with _as_at(mark):
            (array,) = _bind(mark.eqn, [array], mark.eqn.params)
    return array


def rebind(node: Node, inputs: Sequence[jax.Array], params: dict[str, Any] | None = None) -> list[jax.Array]:
    """The node's results for other inputs, and maybe other parameters."""
    if node.name == "mul" and EINSUM in str(node.eqn.source_info.name_stack):
        return [_einsum(*inputs).reshape(node.output.shape)]
    return list(inputs) if node.name == "identity" else _bind(node.eqn, inputs, params or node.params)


def _einsum(*factors: jax.Array) -> jax.Array:
    """Their elementwise product. Unlike `mul`, it sums a broadcast factor's gradient in float32."""
    axes = [long_axes(x.shape) for x in factors]
    a, b = map(jnp.squeeze, factors)
    return jnp.einsum(a, axes[0], b, axes[1], sorted({*axes[0], *axes[1]}), precision="highest")


def _bind(eqn: JaxprEqn, inputs: Sequence[jax.Array], params: dict[str, Any]) -> list[jax.Array]:
    results = eqn.primitive.bind(*inputs, **eqn.primitive.get_bind_params(params))
    return results if eqn.primitive.multiple_results else [results]


@contextlib.contextmanager
def _as_at(origin: Node | Mark) -> Iterator[None]:
    """Gives new equations the source line, the scopes and the settings of an old one."""
    names = source_info_util.current_name_stack() + origin.source.name_stack
    with source_info_util.user_context(origin.source.traceback, name_stack=names), origin.eqn.ctx.manager:
        yield
