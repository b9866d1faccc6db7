"""Runs a `ragged_dot` as one batched matmul, on blocks of rows that each belong to one group.

XLA would make a masked copy of all rows for every group. How many such copies its schedule keeps at once changes with
any edit of the program, so a kernel elsewhere could cost the step gigabytes.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.partition import device_count, vary_alike
from jaxkern._rewrite.graph.graph import Graph
from jaxkern._rewrite.graph.nodes import FLOATS, Node
from jaxkern._rewrite.graph.replacement import Replacement
from jaxkern._rewrite.read.contraction import Contraction
from jaxkern._rewrite.rules.rule import Phase, Rule, changes

# With fewer groups or rows, copying the matrices for the blocks costs what the masked matmuls do.
_MIN_GROUPS, _MIN_ROWS = 4, 4096
_ALIGNMENT = 64  # Of a block's rows.


def match(graph: Graph, node: Node) -> Contraction | None:
    """For `(rows, in)` by `(groups, in, out)` or `(groups, out, in)`, with the rows in groups."""
    numbers, found = node.params["ragged_dot_dimension_numbers"], Contraction(node, side=1)
    shapes = [len(x.shape) for x in node.inputs], numbers.dot_dimension_numbers[0][0], numbers.lhs_ragged_dimensions
    is_plain = [*map(list, (*shapes, numbers.rhs_group_dimensions))] == [[2, 3, 1], [1], [0], [0]]
    is_float = all(x.dtype == found.x.dtype and x.dtype in FLOATS for x in node.inputs[:2])
    is_free = node.params.get("group_offset") is None and "ragged_dot" not in graph.context.skip
    return found if is_plain and is_float and is_free else None


def drawback(found: Contraction) -> str | None:
    avals = [x.aval for x in found.dot.inputs]
    if device_count(avals) > 1 or any(aval.sharding.mesh.explicit_axes for aval in avals):
        return "on a mesh, gathering the rows might move them between devices; call it inside shard_map"
    if found.matrix.shape[0] < _MIN_GROUPS or found.x.shape[0] < _MIN_ROWS:
        return f"blocks pay from {_MIN_GROUPS} groups and {_MIN_ROWS} rows on"
    return None


def build(found: Contraction) -> Replacement:
    params = found.dot.params
    ((_, contracted), _) = params["ragged_dot_dimension_numbers"].dot_dimension_numbers
    matmul = functools.partial(
        lax.dot_general,
        dimension_numbers=(((2,), tuple(contracted)), ((0,), (0,))),
        precision=params["precision"],
        preferred_element_type=found.result.dtype,
    )

    @jax.checkpoint  # The backward pass then saves the operands, and no copy of them.
    def in_blocks(*operands: jax.Array) -> jax.Array:
        x, matrices, sizes = vary_alike(operands)
        groups, row_of_slot, slot_of_row = _blocks(sizes, len(x))
        take = {"mode": "fill", "fill_value": 0, "unique_indices": True}
        # A gather would add up a matrix's gradients by atomics, in an order that does not repeat.
        copies = jnp.tensordot(groups.astype(x.dtype), matrices, 1, precision=lax.Precision.HIGHEST)
        y = matmul(x.at[row_of_slot].get(**take), copies)  # type: ignore[arg-type]
        return lax.collapse(y, 0, 2).at[slot_of_row].get(**take)  # type: ignore[arg-type]

    notes = changes(RULE.name, "ragged_dot runs on cuBLAS, in blocks of rows")
    return Replacement([found.result], in_blocks, tuple(found.dot.inputs), notes=notes)


def _blocks(sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Each block's group as a one-hot, the row in each slot of each block, and each row's slot.

    An empty slot, and a row past the last group, get an index that is out of bounds.
    """
    count = len(sizes)
    length = -(-rows // (count * _ALIGNMENT)) * _ALIGNMENT
    blocks = rows // length + count  # Each group has at most one that is not full.
    ends = jnp.minimum(jnp.cumsum(jnp.clip(sizes.astype(jnp.int32), 0, rows), dtype=jnp.int32), rows)
    starts = jnp.concatenate([jnp.zeros_like(ends[:1]), ends[:-1]])
    slot_ends = jnp.cumsum((ends - starts + length - 1) // length * length, dtype=jnp.int32)
    slot_starts = jnp.concatenate([jnp.zeros_like(ends[:1]), slot_ends[:-1]])

    def of_group(index: jax.Array, starts: jax.Array, ends: jax.Array) -> jax.Array:
        return (starts <= index[:, None]) & (index[:, None] < ends)

    slots, row = jnp.arange(blocks * length, dtype=jnp.int32).reshape(blocks, length), jnp.arange(rows, dtype=jnp.int32)
    of_block, of_row = of_group(slots[:, 0], slot_starts, slot_ends), of_group(row, starts, ends)
    shift, end = (jnp.sum(of_block * each, 1, jnp.int32, keepdims=True) for each in (slot_starts - starts, ends))
    row_of_slot = jnp.where(slots - shift < end, slots - shift, rows + slots)
    slot_of_row = row + jnp.where(row < ends[-1], jnp.sum(of_row * (slot_starts - starts), 1, jnp.int32), slots.size)
    return of_block, row_of_slot, slot_of_row


RULE: Rule[Contraction] = Rule("ragged_blocks", Phase.TUNE, ("ragged_dot_general",), match, build, drawback)
