"""Turns a formula on a tile of rows into a kernel over whole arrays."""

import dataclasses
import functools
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.rows.cluster import Cluster, ClusterReduction
from jaxkern._engines.rows.formula import Rows
from jaxkern._engines.rows.grid import Grid
from jaxkern._engines.rows.l2 import prefetch_to_l2
from jaxkern._engines.rows.plan import Plan
from jaxkern._engines.rows.ring import Ring
from jaxkern._gpu import inline
from jaxkern._gpu.card import Target
from jaxkern._gpu.launch import add_up, launch, overwrite


@dataclasses.dataclass(frozen=True)
class Inputs:
    """A formula's keyword arguments. It gets a float32 tile of each matrix and vector, and refs to the tables."""

    matrices: Mapping[str, jax.Array | None]  # Of one shape, (..., width). None stays None.
    vectors: Mapping[str, jax.Array | None] = dataclasses.field(default_factory=dict)  # Of shape (width,).
    tables: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Trees of arrays of any shape.
    edges: Sequence[int] = ()  # The columns at which `Tile.split` is to split a tile.


@dataclasses.dataclass(frozen=True)
class Outputs:
    """The name of each value that a formula returns, and the dtype to store it in, or None to drop it."""

    matrices: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Tiles, for arrays shaped as the inputs.
    per_row: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # For arrays of (plan.row_splits, ...).
    column_sums: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # Tiles, to sum over rows in float32.
    amax: str | None = None  # The name of a tile whose largest finite magnitude is wanted, as the result "amax".
    in_place_columns: int | None = None  # If set, matrices overwrite the inputs of their names, up to this column.


def map_rows(
    formula: Callable[..., Mapping[str, Any]],
    inputs: Inputs,
    outputs: Outputs,
    *,
    plan: Plan,
    target: Target,
    name: str,
    approx_math: bool = False,
) -> dict[str, Any]:
    """Runs `formula(rows, **inputs)` on every tile, with a `Rows`, and returns `outputs` by name.

    Each matrix is read or written once. `name` is the kernel's in profiles, and `approx_math` allows
    the hardware's approximate sine, cosine, exponential and logarithm.
    """
    *leading, width = next(iter(_given(inputs.matrices).values())).shape
    in_place, summed = outputs.in_place_columns is not None, list(_given(outputs.column_sums))
    grid = Grid.of(plan, target, math.prod(leading), outputs.in_place_columns or width, may_overlap=not in_place)
    plan = grid.plan
    cluster = Cluster(target, plan.warpgroups, plan.cluster_size, grid.tile_rows)
    mailbox_results, mailbox_scratch = cluster.buffers(grid.clusters)
    matrices = jax.tree.map(lambda x: x.reshape(-1, width), _given(inputs.matrices))
    dtypes, mailbox_bytes = [x.dtype for x in matrices.values()], 4 * math.prod(cluster.mailbox_shape)
    # The ring can fetch only whole rows.
    ring = Ring.of(grid, dtypes, mailbox_bytes, spare_cache=bool(summed)) if grid.width == width else None

    def body(matrices: Any, vectors: Any, tables: Any, stored: Any, partial_sums: Any, *buffers: Any) -> None:
        *mailbox, slots = buffers
        first_tile, split = (f(lax.axis_index("cluster"), jnp.int32(plan.row_splits)) for f in (lax.div, lax.rem))
        tile, sources = grid.tile(inputs.edges, split + cluster.warpgroup_rank()), list(matrices.values())
        stored = {key: ref.at[split] if key in outputs.per_row else ref for key, ref in stored.items()}

        def prefetch(ring: Ring, step: Any) -> None:
            index = first_tile + step * grid.clusters
            ring.fetch(slots, sources, tile, grid.first_row(index), step, wanted=index < grid.tiles)

        def do_tile(step: jax.Array, totals: list[Any]) -> list[jax.Array]:
            index = first_tile + step * grid.clusters
            first_row = grid.first_row(index)
            if ring:
                loaded = ring.take(slots, sources, tile, first_row, step)
                if not ring.late:
                    prefetch(ring, step + ring.stages)
            else:
                prefetch_to_l2(grid, sources, first_row, cluster.warpgroup_rank)
                loaded = [tile.load(ref, first_row) for ref in sources]
            tiles = dict.fromkeys(inputs.matrices)
            tiles |= {key: x.astype(jnp.float32) for key, x in zip(matrices, loaded, strict=True)}
            rows = Rows(target, tile, width, first_row, ClusterReduction(cluster, mailbox, step))
            results = formula(rows, **tiles, **vector_tiles, **tables)
            if in_place and not target.interpret:  # In a ragged row, two threads load some of the same columns.
                inline.call(mgpu.warpgroup_barrier, [])
            for key, ref in stored.items():
                if key == "amax":
                    place = index, split + cluster.warpgroup_rank()
                    inline.store_amax(target, ref.at[place], results[str(outputs.amax)], tile.layout)
                else:
                    grid.store(tile, ref, index, results[key])
            if ring and ring.late:
                prefetch(ring, step + ring.stages)
            overlap = index * grid.tile_rows - first_row if grid.leftover_rows and summed else None
            terms = [tile.fold_rows(results[key], overlap) for key in summed]
            totals = [term if total is None else total + term for total, term in zip(totals, terms, strict=True)]
            inline.pin_rounding(target)
            return totals

        if ring:
            ring.start(slots)
            for step in range(ring.stages):
                prefetch(ring, step)
        vector_tiles = jax.tree.map(lambda ref: tile.load_columns(ref).astype(jnp.float32), vectors)
        cluster.start(mailbox)
        if grid.clusters == grid.tiles:
            totals = do_tile(jnp.int32(0), [None] * len(summed))
        else:
            zeros = plgpu.layout_cast(jnp.zeros((grid.thread_rows, tile.columns), jnp.float32), tile.layout)
            steps = lax.div(grid.tiles - first_tile + (grid.clusters - 1), jnp.int32(grid.clusters))
            totals = lax.fori_loop(jnp.int32(0), steps, do_tile, [zeros] * len(summed))
        for ref, total in zip(partial_sums, totals, strict=True):
            tile.store_column_sums(target, ref.at[first_tile], total)

    kernel = functools.partial(
        launch,
        target=target,
        name=name,
        clusters=grid.clusters * plan.row_splits,
        scratch_types=[*mailbox_scratch, ring.buffers() if ring else []],
        warpgroups=plan.warpgroups,
        cluster_size=plan.cluster_size,
        approx_math=approx_math,
    )
    vectors, tables = OrderedDict(inputs.vectors), OrderedDict(inputs.tables)
    if in_place:
        only_read = OrderedDict((key, x) for key, x in matrices.items() if key not in outputs.matrices)

        def write(refs: Any) -> None:
            def in_order(others: Any, *rest: Any) -> None:
                body({key: (refs | others)[key] for key in matrices}, *rest[:2], refs, [], *rest[2:])

            kernel(in_order)(only_read, vectors, tables)

        written = overwrite(OrderedDict((key, matrices[key]) for key in outputs.matrices), write)
        return {key: x.reshape(*leading, width) for key, x in written.items()}

    stored_types: Any = OrderedDict()
    for wanted, shape in ((outputs.matrices, (grid.rows, width)), (outputs.per_row, (plan.row_splits, grid.rows))):
        stored_types |= {key: jax.ShapeDtypeStruct(shape, dtype) for key, dtype in _given(wanted).items()}
    if outputs.amax:  # Each warp stores its own, which takes no exchange.
        stored_types["amax"] = jax.ShapeDtypeStruct((grid.tiles, plan.warpgroups_per_row, inline.WARPS), jnp.float32)
    partial_types = [jax.ShapeDtypeStruct((grid.clusters, width), jnp.float32)] * len(summed)
    out_type = (stored_types, partial_types, *mailbox_results)
    stored, partial_sums, *_ = kernel(body, out_type=out_type)(matrices, vectors, tables)
    results = dict.fromkeys([*outputs.matrices, *outputs.per_row, *outputs.column_sums])
    results |= zip(summed, add_up(partial_sums), strict=True)
    results |= {"amax": jnp.max(stored.pop("amax"))} if outputs.amax else {}
    for key, x in stored.items():
        results[key] = x.reshape(plan.row_splits, *leading) if key in outputs.per_row else x.reshape(*leading, width)
    return results


def _given(mapping: Mapping[str, Any]) -> OrderedDict[str, Any]:
    """Without the Nones. JAX keeps the order of an `OrderedDict`, where it would sort a `dict`."""
    return OrderedDict((key, value) for key, value in mapping.items() if value is not None)
