"""Turns a formula on a tile of rows into a kernel for compute capability 9.0."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._engines.attention.pipeline import Inputs, Pipeline, Scratch, slot
from jaxkern._engines.attention.schedule import Place
from jaxkern._engines.attention.tiles import Rows
from jaxkern._gpu import inline
from jaxkern._gpu.launch import Ref, launch
from jaxkern._gpu.warpgroups import CONSUMERS, specialize


def map_tiles(
    formula: Callable[[Rows, Any, Ref], None],
    inputs: Inputs,
    pipeline: Pipeline,
    *,
    name: str,
    out_type: Any,
    sums: jax.Array | None = None,
) -> tuple[Any, jax.Array | None]:
    """Runs `formula(Rows, refs of the results, a ref of sums)` on every tile. Returns the results and the sums."""
    target = pipeline.target

    def body(inputs: Inputs, counter: Ref, sums: Ref, out: Any, scratch: Scratch) -> None:
        def receive(tiles: jax.Array) -> list[jax.Array]:
            buffer = slot(scratch.places, tiles)
            plgpu.barrier_wait(scratch.places.full.at[buffer])
            numbers = (scratch.places.buffers[buffer, i] for i in range(len(Place._fields) + 1))
            return [inline.uniform(target, number) for number in numbers]

        def run_tile(state: list[jax.Array]) -> list[jax.Array]:
            *place, steps, tiles_before, steps_before = state
            plgpu.barrier_arrive(scratch.places.empty.at[slot(scratch.places, tiles_before)])
            plgpu.barrier_wait(scratch.rows.full.at[slot(scratch.rows, tiles_before)])
            formula(Rows(pipeline, scratch, inputs, Place(*place), steps, tiles_before, steps_before), out, sums)
            return [*receive(tiles_before + 1), tiles_before + 1, steps_before + steps]

        def consume(_: jax.Array) -> None:
            zero = jnp.int32(0)
            lax.while_loop(lambda state: state[-3] > 0, run_tile, [*receive(zero), zero, zero])

        specialize(lambda: pipeline.produce(scratch, inputs, counter), consume)

    def run(inputs: Inputs, sums: jax.Array | None) -> tuple[Any, jax.Array | None]:
        counter_ref, sums_ref = jax.tree.map(jax.new_ref, lax.optimization_barrier((jnp.zeros(1, jnp.int32), sums)))
        kernel = launch(
            lambda inputs, out, scratch: body(inputs, counter_ref, sums_ref, out, scratch),
            target,
            name=name,
            clusters=pipeline.schedule.blocks,
            out_type=(out_type,),
            scratch_types={"scratch": pipeline.scratch(inputs)},
            warpgroups=CONSUMERS + 1,
            reduction_bytes=0,
            approx_math=True,
            closes_over_refs=True,
        )
        return kernel(inputs)[0], jax.tree.map(jax.freeze, sums_ref)

    with jax.enable_x64(False):  # Pallas would count its loops in 64 bits.
        return jax.jit(run)(inputs, sums)
