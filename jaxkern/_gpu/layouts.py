"""How a warpgroup's registers hold a tile of rows."""

from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu.card import WARP, WARPGROUP

type Layout = Any  # Pallas has no public type for it.


def row_layout(rows: int, threads_per_row: int, vector_length: int) -> Layout:
    """Lays a warpgroup out as `rows` by `threads_per_row` threads, each with `vector_length` adjacent elements.

    If that is less than a warpgroup, the spare threads hold copies.
    """
    lane_columns = min(threads_per_row, WARP)
    lane_rows = min(rows, WARP // lane_columns)
    warp_columns, warp_rows = threads_per_row // lane_columns, rows // lane_rows
    tile = (rows, threads_per_row * vector_length)
    tiling = plgpu.Tiling((tile, (lane_rows, lane_columns * vector_length), (vector_length,))).canonicalize()
    # Mosaic accepts only the canonical tiling, which drops some axes of size 1 and keeps the order of the rest.
    shape = tiling.tile_shape(tile)
    positions = iter([axis - len(shape) for axis, size in enumerate(shape) if size > 1])

    def dims(total: int, down: int, across: int) -> tuple[Any, ...]:
        spare = total // (down * across)
        copies = [plgpu.Replicated(spare)] if spare > 1 else []
        return (*copies, *(next(positions) for size in (down, across) if size > 1))

    return plgpu.Layout.TILED(
        tiling,
        warp_dims=dims(WARPGROUP // WARP, warp_rows, warp_columns),
        lane_dims=dims(WARP, lane_rows, lane_columns),
        vector_dim=-1,
    )
