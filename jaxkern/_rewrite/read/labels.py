"""The ways in which a program picks each row's class, and what each does with a label that is no class."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._rewrite.graph import facts
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_reshape, is_view, long_axes
from jaxkern._rewrite.graph.walks import behind, same, unbroadcast


class Pick(NamedTuple):
    labels: Value
    # Takes the entries at the nearest class, and whether each label is a class. Returns what the program would.
    finish: Callable[[jax.Array, jax.Array], jax.Array]


class Target(NamedTuple):
    """An array that is `on` at each row's label and `off` elsewhere. A label that is no class is on nowhere."""

    labels: Value
    on: float
    off: float


def pick(node: Node) -> Pick:
    """For a gather or a dynamic slice that takes one entry of each row."""
    x, indices, last = node.inputs[0], node.inputs[-1], len(node.inputs[0].shape) - 1
    rows = long_axes(x.shape[:-1])
    if node.output.size * x.shape[-1] != x.size or set(node.params["slice_sizes"]) != {1}:
        raise Mismatch("the gather does not take one class of each row")
    if node.name == "dynamic_slice":
        return Pick(indices, lambda picked, _: picked)
    numbers, mode = node.params["dimension_numbers"], node.params["mode"]
    indexed = tuple(numbers.start_index_map)
    pairs = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims, strict=True)
    batched = sorted((a, b) for a, b in pairs if a in rows)
    if (
        indexed != (last,)
        or batched != list(zip(rows, long_axes(indices.shape), strict=False))
        or len(batched) < len(rows)
    ):
        parts = joined.inputs if (joined := indices.made_by("concatenate")) else []
        if (
            indexed != tuple(range(last + 1))
            or len(parts) != last + 1
            or not all(map(_counts_rows, range(last), parts, [x] * last))
        ):
            raise Mismatch("the gather does not take one class of each row")
        indices = parts[-1]
    return Pick(indices, functools.partial(_gathered, mode, node.params["fill_value"]))


def target(value: Value, depth: int = 6) -> Target | None:
    """For a one-hot of integer labels, which may have been smoothed."""
    if not (node := value.node) or not depth:
        return None
    if node.name == "eq":
        for given, classes in (node.inputs, node.inputs[::-1]):
            (source, axes), is_integer = unbroadcast(given), jnp.issubdtype(given.dtype, jnp.integer)
            if is_integer and axes == long_axes(value.shape[:-1]) and _counts_classes(classes, value.shape[-1]):
                return Target(source, 1, 0)
        return None
    varying = [x for x in node.inputs if facts.number(x) is None]
    if len(varying) != 1 or varying[0].shape[-1:] != value.shape[-1:] or varying[0].size != value.size:
        return None
    if not (inner := target(varying[0], depth - 1)):
        return None
    if is_view(node) or (node.name == "convert_element_type" and {inner.on, inner.off} <= {0, 1}):
        return inner
    functions: dict[str, Callable[..., float]] = {
        "add": np.add,
        "sub": np.subtract,
        "mul": np.multiply,
        "neg": np.negative,
    }
    function = (functions | {"select_n": lambda which, *cases: cases[int(which)]}).get(node.name)
    if not function or not jnp.issubdtype(value.dtype, jnp.floating):
        return None
    on, off = (
        float(function(*(each if x is varying[0] else facts.number(x) for x in node.inputs))) for each in inner[1:]
    )
    return Target(inner.labels, on, off) if math.isfinite(on - off) else None


def nearest_class(labels: jax.Array, width: int, *, by_gather: bool) -> jax.Array:
    """Each label, or the class nearest to it. `by_gather` lets checkify's index checks see a label that is no class."""
    if not by_gather:
        return jnp.clip(labels, 0, min(width - 1, jnp.iinfo(labels.dtype).max))
    sharding = jax.typeof(labels).sharding
    at = jnp.arange(width, dtype=jnp.int32).at[labels]
    return at.get(
        mode="clip", wrap_negative_indices=False, out_sharding=sharding if sharding.mesh.explicit_axes else None
    )


def equal(a: Value, b: Value) -> bool:
    return same(behind(a, is_reshape), behind(b, is_reshape))


def is_per_row(value: Value) -> bool:
    return len(value.shape) - 1 not in unbroadcast(value)[1]


def _counts_classes(value: Value, width: int) -> bool:
    """Whether each row is 0, 1, 2 and so on."""
    (counter, along), last = unbroadcast(value), len(value.shape) - 1
    if node := value.made_by("iota"):
        return node.params["dimension"] == last and value.shape[-1] == width <= jnp.iinfo(value.dtype).max + 1
    return (
        along == (last,) and counter.constant is not None and np.array_equal(facts.array(counter).ravel(), range(width))
    )


def _counts_rows(axis: int, indices: Value, x: Value) -> bool:
    """Whether these are each row's own index along `axis`, as in `x[arange(n), labels]`."""
    return indices.constant is not None and np.array_equal(
        facts.array(indices).ravel(), np.indices(x.shape[:-1])[axis].ravel()
    )


def _gathered(mode: lax.GatherScatterMode, fill: float, picked: jax.Array, has_class: jax.Array) -> jax.Array:
    if mode == lax.GatherScatterMode.CLIP:
        return picked
    # A broken promise to stay in bounds reads the nearest class, and the scatter of its gradient is dropped.
    promised = mode == lax.GatherScatterMode.PROMISE_IN_BOUNDS
    return jnp.where(has_class, picked, lax.stop_gradient(picked) if promised else fill)
