"""Takes one column of each row, and any padding, out of a piece.

Few of a thread's elements are ever in such a column. So a thread tests once for all sixteen that it has of a row, and
mostly jumps over the comparisons and selects, which would be a third of the loss's epilogue.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jaxlib.mlir import ir

from jaxkern._gpu import inline
from jaxkern._gpu.boxes import BOX, LAYOUT
from jaxkern._gpu.card import Target

# In wgmma's layout, a thread has these columns of two rows, counted from its first.
# Its registers alternate between the rows.
_OFFSETS = [start + i for start in range(0, BOX, 8) for i in range(2)]
_ROWS = 2


def take_out(
    target: Target, piece: jax.Array, fill: float, *, columns: jax.Array, chosen: jax.Array, limit: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The piece with `fill` in each row's `chosen` column and from `limit` on, and one whose rows sum to the chosen.

    All are pieces. `columns` numbers the elements, and `chosen` and `limit` are the same all along a row.
    """
    if target.interpret:
        return jnp.where((columns == chosen) | (columns >= limit), fill, piece), jnp.where(columns == chosen, piece, 0)

    def emit(values: list[ir.Value], chosen: list[ir.Value], limit: list[ir.Value]) -> list[list[ir.Value]]:
        f32 = ir.F32Type.get()
        nothing = mgpu.c(-0.0, f32)  # LLVM drops a sum with this.
        masked: list[Any] = list(values)
        taken = [inline.register([nothing] * 2)] * len(values)
        for row in range(_ROWS):
            scalars = [x for each in values[row::_ROWS] for x in inline.elements(each)]
            bounds = [inline.elements(each[row])[0] for each in (chosen, limit)]
            constraints = ",".join([*["=f"] * (len(scalars) + 1), *map(str, range(len(scalars))), "r", "r"])
            *kept, picked = inline.ptx(_code(fill), constraints, [*scalars, *bounds], [f32] * (len(scalars) + 1))
            masked[row::_ROWS] = [inline.register(kept[i : i + 2]) for i in range(0, len(kept), 2)]
            taken[row] = inline.register([picked, nothing])
        return [masked, taken]

    arguments = [(each, LAYOUT) for each in (piece, chosen - columns, limit - columns)]
    masked, taken = inline.call(emit, arguments, [(piece.shape, piece.dtype, LAYOUT)] * 2)
    return masked, taken


def _code(fill: float) -> str:
    """For one row. The operands are its elements, the chosen one's value, the elements again, and the two offsets."""
    count, bits = len(_OFFSETS), f"0f{np.float32(fill).view(np.uint32):08X}"
    picked, chosen, limit = f"${count}", f"${2 * count + 1}", f"${2 * count + 2}"
    selects = "".join(
        f"setp.eq.s32 p, chosen, {offset}; @p mov.f32 {picked}, ${i};"
        f"setp.le.or.s32 p, limit, {offset}, p; @p mov.f32 ${i}, {bits};\n"
        for i, offset in enumerate(_OFFSETS)
    )
    # The last offset has every bit that any offset has.
    return f"""
        .reg .pred p; .reg .s32 chosen, limit, other_bits;
        mov.s32 chosen, {chosen}; mov.s32 limit, {limit}; mov.f32 {picked}, 0f00000000;
        and.b32 other_bits, chosen, {~_OFFSETS[-1]};
        setp.ne.s32 p, other_bits, 0; setp.gt.and.s32 p, limit, {_OFFSETS[-1]}, p;
        @p bra done;
        {selects}
        done:"""
