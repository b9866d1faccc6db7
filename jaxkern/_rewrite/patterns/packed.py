"""Divides a packed product, such as q, k and v in one, where its parts would have to be copied out of it."""

from typing import Any

import jax
from jax import lax

from jaxkern._core.notes import Note
from jaxkern._rewrite.graph import Graph
from jaxkern._rewrite.nodes import OPAQUE, Node, feeds
from jaxkern._rewrite.products import Product, column_spans

_MIN_COLUMNS, _MAX_PARTS = 128, 4  # Narrower or more products would cost more than the copies.


def rewrite(graph: Graph, node: Node) -> None:
    if node.name not in ("split", "slice") or node is not next(iter((whole := node.inputs[0]).users)):
        return
    spans = [column_spans(user) for user in whole.users]
    parts = {value: span for each in spans for value, span in each.items()}
    if not all(spans) or not 1 < len(parts) <= _MAX_PARTS or not any(feeds(part, OPAQUE) for part in parts):
        return
    if any(start % 8 or stop % 8 or stop - start < _MIN_COLUMNS for start, stop in parts.values()):
        return
    # On several devices the matrix may be split along its columns, and slicing it would move it.
    if (
        sum(value.size for value in parts) > whole.size
        or whole.aval.sharding.mesh.size > 1
        or not (product := Product.of(whole))
    ):
        return

    def replacement(inputs: Any) -> list[jax.Array]:
        def part(start: int, stop: int) -> jax.Array:
            return product.with_columns(inputs, lambda x, axis: lax.slice_in_dim(x, start, stop, axis=axis))

        return [part(*span) for span in parts.values()]

    first, *_ = graph.replace(list(parts), replacement, product.inputs, at=product.dot)
    first.notes.append(Note(None, f"packed product divided into {len(parts)}"))
