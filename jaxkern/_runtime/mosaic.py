"""Launching a Mosaic GPU kernel, and the register layout that kernels share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._runtime import backend

# Pallas has no public types for these.
type Ref = Any
type Layout = Any

WARP = 32
WARPGROUP = 128
REDUCTION_BYTES = WARPGROUP * 16 * 4  # Scratch for `jnp.sum`: sixteen floats a thread between barriers.
DTYPES = (jnp.dtype(jnp.float32), jnp.dtype(jnp.bfloat16), jnp.dtype(jnp.float16))

# Since JAX 0.12, inline code must say which refs it only reads, and a plain store refuses uncoalesced layouts.
_READ_ONLY: dict[str, Any] = {"write": False} if hasattr(plgpu.RefType, "write") else {}
READ_REF, WRITE_REF = plgpu.RefType(**_READ_ONLY), plgpu.RefType()
_unchecked_store = getattr(plgpu, "store", None)


@dataclasses.dataclass(frozen=True)
class Target:
    """Where one launch runs.

    Attributes:
        interpret: In the CPU interpreter, not on a GPU.
        sms: How many multiprocessors the launch should fill.
        shared_bytes: The shared memory that one multiprocessor has for staging tiles.
        copies: For each operand, how many of the devices that a sum runs over hold this same shard.
    """

    interpret: bool
    sms: int
    shared_bytes: int
    copies: tuple[int, ...] = ()

    @classmethod
    def of(cls, *, interpret: bool, copies: tuple[int, ...] = ()) -> "Target":
        if interpret:  # One multiprocessor, so that small tests go round the kernels' loops.
            return cls(True, 1, 0, copies)
        for device in backend.cuda_devices():
            return cls(False, device.core_count, device.shared_memory_per_block_optin, copies)
        return cls(False, 132, 227 * 1024, copies)  # With no GPU to ask, an H100's.


def dtype_obstacle(*dtypes: Any) -> str | None:
    """Why the kernels cannot take arrays of these dtypes, if they cannot."""
    for dtype in dtypes:
        if dtype not in DTYPES:
            return f"the kernels take float32, bfloat16 and float16, not {dtype}"
    return None


def launch(
    body: Callable[..., None],
    target: Target,
    *,
    name: str,
    blocks: int,
    out_type: Any = (),
    scratch_types: Any = (),
    warpgroups: int = 1,
    cluster: int = 1,
    approx_math: bool = False,
) -> Callable[..., Any]:
    """`body` as a function of arrays, run by `blocks` clusters of `cluster` blocks.

    The body finds its place with `lax.axis_index` of "block" and, where there are several,
    "cluster" and "warpgroup". No barriers are inserted for it, so a thread may read only memory
    that the launch does not write, or that this same thread writes.
    """
    mesh: dict[str, Any] = {}
    if warpgroups > 1:
        mesh |= {"num_threads": warpgroups, "thread_name": "warpgroup"}
    if cluster > 1:
        mesh |= {"cluster": (cluster,), "cluster_names": ("cluster",)}
    # The race detector's clocks are shared between devices, which gives false alarms on a mesh.
    one_device = jax.sharding.get_abstract_mesh().size <= 1
    kernel = plgpu.kernel(
        body,
        out_type=out_type,
        scratch_types=scratch_types,
        grid=(blocks,),
        grid_names=("block",),
        kernel_name=f"jaxkern_{name}",
        compiler_params=plgpu.CompilerParams(
            lowering_semantics=plgpu.LoweringSemantics.Lane,
            unsafe_no_auto_barriers=True,
            reduction_scratch_bytes=REDUCTION_BYTES,
            approx_math=approx_math,
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=one_device) if target.interpret else None,
        **mesh,
    )
    return lambda *operands: _in_own_buffers(kernel, *operands)


def overwrite[T](arrays: T, write: Callable[[T], None]) -> T:
    """A tree of arrays, after `write` has changed them through refs.

    XLA reuses an array's buffer if nothing else needs it any more, and copies it first otherwise.
    """
    return _in_own_buffers(pl.run_state(write), arrays)


def _in_own_buffers(kernel: Callable[..., Any], *operands: Any) -> Any:
    """Calls `kernel` so that XLA gives each operand and result a buffer of its own.

    XLA would otherwise fold a neighbouring slice or update into the call, and pass a pointer into
    the larger array. Mosaic refuses one that is not aligned to 256 bytes, and a kernel that works in
    place would read garbage. The barriers are gone by the time the program runs.
    """
    return lax.optimization_barrier(kernel(*lax.optimization_barrier(operands)))


def store(ref: Ref, value: jax.Array) -> None:
    """`ref[...] = value`, for a value of any size and layout."""
    if value.size == 1:  # Mosaic stores a single element only as a scalar, which summing makes it.
        ref[(0,) * value.ndim] = functools.reduce(jnp.sum, [0] * value.ndim, value)
    elif _unchecked_store:
        _unchecked_store(ref, value, optimized=False)
    else:
        ref[...] = value


def row_layout(rows: int, lanes: int, vec: int) -> Layout:
    """A warpgroup's layout with `lanes` threads along a row, `vec` adjacent elements each, `rows` rows at once.

    If `rows * lanes` is less than a warpgroup, the spare threads hold copies.
    """
    lane_columns = min(lanes, WARP)
    lane_rows = min(rows, WARP // lane_columns)
    warp_columns, warp_rows = lanes // lane_columns, rows // lane_rows
    tile = (rows, lanes * vec)
    tiling = plgpu.Tiling((tile, (lane_rows, lane_columns * vec), (vec,))).canonicalize()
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
