"""Indices that the program shows to be a known table in an unknown order, as `argsort(experts) // k` is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import Node, Value, is_reshape

_MAX_DEPTH = 4  # Of permutations that are made from others by a gather or a scatter.
_ELEMENTWISE: dict[str, Callable[..., Any]] = {
    **facts.FOLDS,
    **{"div": lambda a, b: (a - np.fmod(a, b)) // b, "rem": np.fmod, "sign": np.sign, "min": np.minimum},
    **{"ge": np.greater_equal, "le": np.less_equal, "or": np.bitwise_or, "shift_right_arithmetic": np.right_shift},
    "clamp": lambda low, x, high: np.clip(x, low, high),
}


class Shuffled(NamedTuple):
    """`table[order]`, flattened. `order` holds each number below its size once."""

    table: np.ndarray
    order: Value

    def repeats(self, rows: int) -> int | None:
        """How often it names each of so many rows, if that is the same for all and it names nothing else."""
        count = len(self.table) // rows
        return count if np.array_equal(np.sort(self.table), np.repeat(np.arange(rows), count)) else None


def shuffled(index: Value, depth: int = _MAX_DEPTH) -> Shuffled | None:
    def is_step(x: Value) -> bool:
        node = x.node if x.constant is None and np.dtype(x.dtype).kind in "biu" else None
        return bool(node and (node.name in _ELEMENTWISE or is_reshape(node) or _is_lookup(node)))

    nodes = walks.upstream([index], is_step) if is_step(index) else []
    made = {node.output for node in nodes}
    unknown = {x for x in (index, *(x for node in nodes for x in node.inputs)) if x not in made and x.constant is None}
    if len(unknown) != 1 or (order := unknown.pop()).size != index.size or not _is_permutation(order, depth):
        return None
    known = {order: np.arange(order.size).astype(order.dtype)}
    for node in nodes:
        if _is_lookup(node):
            table, places = facts.array(node.inputs[0]), known[node.inputs[1]]
            if places.min() < 0 or places.max() >= len(table):
                return None
            known[node.output] = table[places]
            continue
        if any(x not in known and np.size(x.constant) != 1 for x in node.inputs) or node.output.size not in (
            1,
            index.size,
        ):
            return None
        operands = [known[x] if x in known else np.reshape(x.constant, ()) for x in node.inputs]
        if node.name in ("div", "rem") and not np.all(operands[1]):
            return None
        known[node.output] = np.asarray(_ELEMENTWISE.get(node.name, np.asarray)(*operands)).astype(node.output.dtype)
    return Shuffled(known[index], order)


def indexes_rows(node: Node) -> bool:
    """Whether a gather is `x[index]`, or a scatter `x.at[index]`."""
    (x, index), numbers = node.inputs[:2], node.params["dimension_numbers"]
    window, collapsed, indexed, batching = map(tuple, numbers[:4])
    moved = node.output if node.name == "gather" else node.inputs[2]
    is_plain = collapsed == indexed == (0,) and not batching and moved.shape == (*index.shape[:-1], *x.shape[1:])
    return is_plain and window == tuple(range(len(index.shape) - 1, len(moved.shape))) and moved.size > 0


def _is_lookup(node: Node) -> bool:
    return node.name == "gather" and np.ndim(node.inputs[0].constant) == 1 and indexes_rows(node)


def _is_permutation(value: Value, depth: int) -> bool:
    for _ in range(walks.MAX_CHAIN):
        if value.constant is not None:
            return np.array_equal(np.sort(facts.array(value), axis=None), np.arange(value.size))
        if not (node := value.node) or np.dtype(value.dtype).kind not in "iu":
            return False
        if node.name == "sort":
            value = node.inputs[node.outputs.index(value)]
        elif node.name in ("transpose", "rev", "stop_gradient") or is_reshape(node):
            value = node.inputs[0]
        elif node.name in ("gather", "scatter") and depth and indexes_rows(node):
            index = shuffled(node.inputs[1], depth - 1)
            if not index or index.repeats(node.inputs[0].shape[0]) != 1:
                return False
            value, depth = node.inputs[0 if node.name == "gather" else 2], depth - 1
        else:
            found = shuffled(value, depth - 1) if depth and node.name in _ELEMENTWISE else None
            return bool(found and found.repeats(value.size) == 1)
    return False
