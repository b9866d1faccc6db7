"""Gives a float32 table that makes both the embeddings and the logits its gradient in one piece.

JAX would scatter the embeddings' part into zeros, and add the product's part to that in a pass over the table.
If the product writes float32 and the scatter adds float32, XLA scatters straight into the product's result.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core.notes import Note
from jaxkern._ops.softmax.loss_kernels import CrossEntropy
from jaxkern._rewrite.graph import Graph, rebind
from jaxkern._rewrite.nodes import Node, Value, is_cast
from jaxkern._rewrite.products import Product


def rewrite(graph: Graph, node: Node) -> None:
    if not node.op(CrossEntropy) or not (product := Product.of(node.operands.logits)):
        return
    dot, x = product.dot, product.dot.inputs[0]
    if not (cast := _cast_of_table(dot)) or not (lookups := _lookups(table := cast.inputs[0], but=cast)):
        return
    if table.dtype != jnp.float32 or any(each.dtype != jnp.bfloat16 for each in (x, cast.output, dot.output)):
        return
    # Devices that add up their gradients would have twice the bytes to exchange.
    meshes = (each.aval.sharding.mesh for each in (x, table))
    if any(mesh.size > 1 or mesh.explicit_axes or mesh.manual_axes for mesh in meshes):
        return

    (logits,) = graph.replace([dot.output], functools.partial(_project, dot.params["precision"]), x, table, at=dot)
    logits.notes.append(Note(None, "tied table's two gradients added without a pass of their own"))
    for lookup in (each for each in lookups if each.inputs[0] is not table):  # Its result is cast instead.
        gather = functools.partial(rebind, lookup, params=lookup.params)
        graph.replace([lookup.output], gather, [table, lookup.inputs[1]], at=lookup)


def _cast_of_table(dot: Node) -> Node | None:
    """The cast in `x @ cast(table).T`, if the product is that and nothing else reads the cast."""
    (x, matrix), axis = dot.inputs, 1
    (of_x, of_matrix), batch = dot.params["dimension_numbers"]
    if len(matrix.shape) != 2 or any(batch) or len(matrix.users) > 1:
        return None
    if move := matrix.made_by("transpose"):
        matrix, axis = move.inputs[0], move.params["permutation"].index(1)
    along_rows = (*of_x, *of_matrix) == (len(x.shape) - 1, axis)
    return matrix.node if along_rows and is_cast(matrix.node) and len(matrix.users) == 1 else None


def _lookups(table: Value, *, but: Node) -> list[Node]:
    """The gathers that read the table or a cast of it. Empty if anything else but the node `but` does."""
    others = [user for user in table.users if user is not but]
    readers = [reader for user in others for reader in (user.output.users if is_cast(user) else [user])]
    return readers if all(reader.name == "gather" for reader in readers) else []


def _product(precision: Any, x: jax.Array, table: jax.Array) -> jax.Array:
    return jnp.tensordot(x, table.astype(x.dtype), (-1, 1), precision=precision)


_project = jax.custom_jvp(_product, nondiff_argnums=(0,))


@_project.defjvp
def _project_jvp(precision: Any, primals: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    (x, table), (dx, dtable) = primals, tangents
    # The transpose keeps this algorithm and result type, so it multiplies bfloat16 operands and writes float32.
    # The cast of x is only for strict dtype promotion. XLA drops it for cuBLAS, and fuses it for Triton.
    algorithm, axes = lax.DotAlgorithmPreset.BF16_BF16_F32, (((x.ndim - 1,), (1,)), ((), ()))
    of_table = lax.dot_general(x.astype(dtable.dtype), dtable, axes, algorithm, preferred_element_type=jnp.float32)
    return _project(precision, x, table), _product(precision, dx, table) + of_table.astype(x.dtype)
