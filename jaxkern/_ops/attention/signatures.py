"""The names of the axes of attention's arrays. Devices may split the batch, the heads and their groups."""

from typing import Any

import jax

from jaxkern._ops.attention.reference import Operands

QUERY, KEY, VALUE = "batch Queries heads group Width", "batch Keys heads Width", "batch Keys heads Out"
OUTPUT, PER_QUERY = "batch Queries heads group Out", "batch heads group Positions"


def axis_names(operands: Operands) -> Operands:
    """Every other axis of a bias or a mask, and any that broadcasts, gets a name of its own and stays whole."""
    batch, _, heads, group, _ = operands.query.shape
    shared = ("batch", batch), ("heads", heads), ("group", group)

    def names(path: Any, x: Any) -> str:
        label = "".join(filter(str.isalnum, jax.tree_util.keystr(path))).title()
        leading = {i: name for i, (name, size) in enumerate(shared[: 3 if x.ndim > 2 else 1]) if x.shape[i] == size}
        return " ".join(leading.get(i, f"{label}{i}") for i in range(x.ndim))

    return jax.tree.map_with_path(names, operands)._replace(query=QUERY, key=KEY, value=VALUE)
