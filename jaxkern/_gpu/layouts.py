"""How a warpgroup's registers hold a tile."""

import operator
from collections.abc import Iterator
from typing import Any

from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu.card import WARP, WARPGROUP

type Layout = Any  # Pallas has no public type for it.
type Pair = tuple[int, ...]


def block_layout(warps: Pair, lanes: Pair, elements: Pair, *, transposed: bool = False) -> Layout:
    """Gives each thread a block of neighbours. Each pair counts rows and columns.

    `transposed` gives the layout of the transposed tile in which every element stays in its thread.
    """
    step = -1 if transposed else 1
    warps, lanes, elements = (each[::step] for each in (warps, lanes, elements))
    of_warp = tuple(map(operator.mul, lanes, elements))
    tile = tuple(map(operator.mul, warps, of_warp))
    tiling = plgpu.Tiling((tile, of_warp, elements, elements[1:])).canonicalize()
    positions = _long_axes(tiling, tile)
    warp_dims, lane_dims = (tuple(next(positions) for size in each if size > 1)[::step] for each in (warps, lanes))
    return plgpu.Layout.TILED(tiling, warp_dims=warp_dims, lane_dims=lane_dims, vector_dim=-1)


def _long_axes(tiling: plgpu.Tiling, tile: tuple[int, ...]) -> Iterator[int]:
    """Mosaic accepts only the canonical tiling, which drops some axes of size 1 and keeps the order of the rest."""
    shape = tiling.tile_shape(tile)
    return (axis - len(shape) for axis, size in enumerate(shape) if size > 1)


def row_layout(rows: int, threads_per_row: int, vector_length: int) -> Layout:
    """Lays a warpgroup out as `rows` by `threads_per_row` threads, each with `vector_length` adjacent elements.

    If that is less than a warpgroup, the spare threads hold copies.
    """
    lane_columns = min(threads_per_row, WARP)
    lane_rows = min(rows, WARP // lane_columns)
    warp_columns, warp_rows = threads_per_row // lane_columns, rows // lane_rows
    tile = (rows, threads_per_row * vector_length)
    tiling = plgpu.Tiling((tile, (lane_rows, lane_columns * vector_length), (vector_length,))).canonicalize()
    positions = _long_axes(tiling, tile)

    def dims(total: int, m_size: int, n_size: int) -> tuple[Any, ...]:
        spare = total // (m_size * n_size)
        copies = [plgpu.Replicated(spare)] if spare > 1 else []
        return (*copies, *(next(positions) for size in (m_size, n_size) if size > 1))

    return plgpu.Layout.TILED(
        tiling,
        warp_dims=dims(WARPGROUP // WARP, warp_rows, warp_columns),
        lane_dims=dims(WARP, lane_rows, lane_columns),
        vector_dim=-1,
    )
