"""The steps of a matmul and its epilogue that Pallas cannot express. Each has a twin for the interpreter.

One wgmma here can span boxes from different matrices.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import nvvm

from jaxkern._core import precision
from jaxkern._gpu import inline
from jaxkern._gpu.boxes import BOX, LAYOUT, READ_BOX, SWIZZLE_BYTES, in_mosaic, tiled
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import WRITE_REF, Ref

# `LAYOUT` with one float a register. With pairs, LLVM moves registers around while a wgmma is still writing them.
_ACCUMULATOR = plgpu.Layout.TILED(
    plgpu.Tiling(((64, 8), (16, 8), (8, 8), (2,), (1,))), warp_dims=(-8,), lane_dims=(-4, -3), vector_dim=-1
)


def zeros(target: Target, shape: tuple[int, int]) -> jax.Array:
    """A new accumulator."""
    if target.interpret:
        return jnp.zeros(shape, jnp.float32)

    def emit() -> mgpu.FragmentedArray:
        zero = mgpu.FragmentedArray.splat(mgpu.c(0.0, ir.F32Type.get()), shape, _ACCUMULATOR.to_mgpu())
        return mgpu.WGMMAAccumulator.from_registers(zero).value

    return in_mosaic(emit, [], plgpu.ShapeDtypeStruct(shape, jnp.float32, _ACCUMULATOR))


def wgmma(
    target: Target, accumulator: jax.Array, x: Ref, matrix: Ref, *, x_transposed: bool, transposed: bool
) -> jax.Array:
    """Starts `accumulator + x @ matrix`. x has a box for each 64 rows, and `matrix` one for each 64 columns.

    The flags say whether each of those boxes is transposed.
    """
    if target.interpret:

        def matmul(slab: Ref, box: Ref) -> jax.Array:
            def run(result: Ref) -> jax.Array:
                plgpu.wgmma(
                    result,
                    slab.transpose((1, 0)) if x_transposed else slab,
                    box.transpose((1, 0)) if transposed else box,
                )
                return result[...]

            return pl.run_scoped(run, plgpu.ACC((slab.shape[0], BOX), jnp.float32))

        slabs = [x.at[pl.ds(row, BOX)] for row in range(0, x.shape[0], BOX)] if x_transposed else [x]
        return accumulator + jnp.block([[matmul(each, matrix.at[i]) for i in range(matrix.shape[0])] for each in slabs])

    def emit(accumulator: mgpu.FragmentedArray, x: ir.Value, matrix: ir.Value) -> mgpu.FragmentedArray:
        if x_transposed:
            x = mgpu.memref_transpose(mgpu.memref_unfold(x, 0, (None, BOX // 8, 8)), (0, 1, 3, 2))
        else:
            x = tiled(x)
        if transposed:
            matrix = mgpu.memref_transpose(tiled(mgpu.memref_fold(matrix, 0, 2)), (1, 0, 3, 2))
        else:
            matrix = mgpu.memref_transpose(mgpu.memref_unfold(matrix, 1, (None, 8)), (1, 0, 2, 3))
        before = mgpu.WGMMAAccumulator.from_registers(accumulator, sync=False)
        after = mgpu.wgmma(before, x, matrix, swizzle=SWIZZLE_BYTES)
        nvvm.wgmma_commit_group_sync_aligned()
        return after.value

    result = plgpu.ShapeDtypeStruct(accumulator.shape, jnp.float32, _ACCUMULATOR)
    return in_mosaic(emit, [(accumulator, _ACCUMULATOR), (x, READ_BOX), (matrix, READ_BOX)], result)


def finish(accumulator: jax.Array) -> jax.Array:
    """Waits for every wgmma, and returns the accumulator."""
    plgpu.wgmma_wait(0)
    return plgpu.layout_cast(accumulator, LAYOUT)


def store_rows(target: Target, ref: Ref, row: jax.Array, column: jax.Array, piece: jax.Array, end: Any) -> None:
    """Stores a piece with this corner straight from the registers, without its rows from `end` on."""
    width = ref.shape[1]
    if target.interpret:

        def store_row(length: int, i: jax.Array) -> None:
            ref[row + i, pl.ds(column, length)] = piece[i, :length]

        for length in {min(BOX, width - start) for start in range(0, width, BOX)}:
            count = jnp.where(jnp.minimum(BOX, width - column) == length, jnp.clip(end - row, 0, BOX), 0)
            pl.loop(jnp.int32(0), count)(functools.partial(store_row, length))
        return
    rows, columns = (plgpu.broadcasted_iota(jnp.int32, piece.shape, axis, layout=LAYOUT) for axis in (0, 1))
    wanted = (rows < end - row) & (columns < width - column)

    def emit(base: ir.Value, row: ir.Value, column: ir.Value, offsets: list[ir.Value], values: list[ir.Value]) -> None:
        bits = 16 * piece.dtype.itemsize  # A register holds two neighbours.
        code = f"""
            .reg .pred p; .reg .s64 address;
            mad.wide.s32 address, $1, {width * piece.dtype.itemsize}, $0;
            mad.wide.s32 address, $2, {piece.dtype.itemsize}, address;
            mad.wide.s32 address, $3, {piece.dtype.itemsize}, address;
            setp.ge.s32 p, $3, 0; @p st.global.b{bits} [address], $4;"""
        for offset, value in zip(offsets, values, strict=True):
            word = mgpu.utils.bitcast(value, ir.IntegerType.get_signless(bits))
            inline.ptx(
                code, f"l,r,r,r,{'r' if bits == 32 else 'l'}", [base, row, column, inline.elements(offset)[0], word]
            )

    offsets = jnp.where(wanted, rows * width + columns, -1)
    corner = [(each, inline.SCALAR) for each in (row, column)]
    inline.call(emit, [(ref, WRITE_REF), *corner, (offsets, LAYOUT), (piece, LAYOUT)])


def row_max(target: Target, value: jax.Array) -> jax.Array:
    """The largest number in each row, or NaN if it has one."""
    return precision.max_or_nan(value, axis=1) if target.interpret else jnp.max(value, axis=1)


def rounded_to_bfloat16(target: Target, value: jax.Array) -> jax.Array:
    """Still in float32. A cast there and back would take the special function units, which the exponentials need."""
    if target.interpret:
        return precision.rounded(value, jnp.bfloat16)
    # It packs the rounded number above sixteen zeros, which is that number's float32.
    return inline.elementwise("cvt.rn.bf16x2.f32 $0, $1, 0f00000000;", value, LAYOUT)


def reciprocal(target: Target, value: jax.Array) -> jax.Array:
    return inline.reciprocal(target, value, LAYOUT)


def column_sums(target: Target, value: jax.Array, scratch: Ref) -> jax.Array:
    """As `jnp.sum` over the rows, which would give the same scratch to all warpgroups."""
    if target.interpret:
        return jnp.sum(value, axis=0)
    result = plgpu.ShapeDtypeStruct(value.shape[1:], value.dtype, LAYOUT.reduce(0))
    return in_mosaic(
        lambda value, scratch: value.reduce("add", 0, scratch), [(value, LAYOUT), (scratch, WRITE_REF)], result
    )
