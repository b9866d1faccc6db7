"""Operands of wgmma in shared memory, and what moves them to and from a warpgroup's registers.

Pallas does that only on refs that are tiled by (8, 64), and TMA can fill such a ref only from an array that the tiling
divides. So the refs here are only swizzled, which lays a box out in the same way, and inline code views them as tiled.
Each step has a twin in plain Pallas, for the interpreter.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxlib.mlir import ir

from jaxkern import _compat
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import Ref

# A box is what one TMA copy moves and one wgmma reads: 64 16-bit elements fill a row of the 128-byte swizzle.
BOX = 64
ALIGNMENT = 8  # TMA needs every row to start at a multiple of 16 bytes.
LAYOUT = plgpu.Layout.WGMMA
SWIZZLE_BYTES = 2 * BOX
_SWIZZLE = (plgpu.SwizzleTransform(SWIZZLE_BYTES),)  # type: ignore[abstract]
READ_BOX, WRITE_BOX = (_compat.ref_type(_SWIZZLE, write=write) for write in (False, True))


def allocate(leading: Sequence[int], dtype: DTypeLike, rows: int = BOX) -> Any:
    """Shared memory for an array of boxes."""
    return plgpu.SMEM((*leading, rows, BOX), dtype, transforms=_SWIZZLE)


def load(target: Target, box: Ref) -> jax.Array:
    if target.interpret:
        return box[...]

    def emit(box: ir.Value) -> mgpu.FragmentedArray:
        return mgpu.FragmentedArray.load_tiled(tiled(box), swizzle=SWIZZLE_BYTES, layout=LAYOUT.to_mgpu())

    return in_mosaic(emit, [(box, READ_BOX)], plgpu.ShapeDtypeStruct(box.shape, box.dtype, LAYOUT))


def store(target: Target, box: Ref, value: jax.Array) -> None:
    if target.interpret:
        box[...] = value
        return

    def emit(box: ir.Value, value: mgpu.FragmentedArray) -> None:
        value.store_tiled(tiled(box), swizzle=SWIZZLE_BYTES)

    in_mosaic(emit, [(box, WRITE_BOX), (value, LAYOUT)], None)


def spread(vector: jax.Array, shape: tuple[int, ...] = (BOX, BOX), *, axis: int) -> jax.Array:
    """A tile in wgmma's layout that has the vector along this axis, repeated along the other."""
    return plgpu.layout_cast(jax.lax.broadcast_in_dim(vector, shape, [axis]), LAYOUT)


def tiled(box: ir.Value) -> ir.Value:
    return mgpu.memref_unfold(mgpu.memref_unfold(box, 0, (None, 8)), 1, (1, None))


def in_mosaic(emit: Callable[..., Any], args: Sequence[tuple[Any, Any]], result: Any) -> Any:
    """Runs `emit` on Mosaic's own arrays and memrefs. `args` pairs each argument with its layout or its ref type."""
    step = plgpu.inline_mgpu(arg_types=[kind for _, kind in args], return_type=result)(lambda _, *args: emit(*args))
    return step(*(arg for arg, _ in args))
