"""Fetches a looping kernel's next tiles into a ring in shared memory, so that loads never wait.

The copy engine keeps several tiles in flight at no cost in registers. (Loading ahead into registers
does not work: ptxas moves the loads down to their first use.) Pallas's `copy_gmem_to_smem` wants
multiples of 128 bytes at aligned 32-bit offsets, so the copies are PTX. They widen a run of elements
to whole 16-byte units; at an array's end that reads up to 15 bytes of its padding, which nothing uses.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir

from jaxkern._runtime import inline
from jaxkern._runtime.mosaic import READ_REF, REDUCTION_BYTES, WRITE_REF, Ref, Target
from jaxkern._runtime.tiles import Tile

# Bytes a multiprocessor. Less leaves the memory idle; with more, some blocks run ahead and finish alone.
IN_FLIGHT = 40 * 1024
_LEADER = ".reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 127; setp.eq.u32 p, t, 0;"


@dataclasses.dataclass(frozen=True)
class Ring:
    """`stages` tiles of each array, for each warpgroup of a block.

    A tile of whole rows is one run in memory. A warpgroup that covers part of each row fetches one run a row.
    """

    target: Target
    dtypes: tuple[Any, ...]
    warpgroups: int
    runs: int
    run_length: int  # At most, in elements.
    stages: int = 1
    evict_first: bool = False

    def fitted(self, stages: int | None, blocks: int, other_bytes: int, *, spare_cache: bool) -> "Ring | None":
        """This ring for `blocks` blocks a multiprocessor that each use `other_bytes`, or None if no stage fits.

        Fetching too far ahead pushes a kernel's partial sums out of the L2 cache. With `spare_cache`,
        such a ring marks what it fetches as the first to be evicted.
        """
        stage = sum(self.warpgroups * self.runs * self.run_length * dtype.itemsize for dtype in self.dtypes)
        room = sum(self.warpgroups * self.runs * self._room(dtype) * dtype.itemsize for dtype in self.dtypes)
        wanted = min(max(round(IN_FLIGHT / (blocks * stage)), 1), 4) if stages is None else stages
        reserved = other_bytes + REDUCTION_BYTES + 8192  # Mosaic pads each buffer to 1 KB.
        stages = min(wanted, (self.target.shared_bytes // blocks - reserved) // room)
        evict_first = spare_cache and stages * blocks * stage > 1.1 * IN_FLIGHT
        return dataclasses.replace(self, stages=stages, evict_first=evict_first) if stages > 0 else None

    def buffers(self) -> list[Any]:
        slots = (self.warpgroups, self.stages)
        tiles = [plgpu.SMEM((*slots, self.runs, self._room(dtype)), dtype) for dtype in self.dtypes]
        return [plgpu.SMEM((*slots, 4), jnp.int32), *tiles]  # First each slot's 64-bit mbarriers: filled, and read.

    def start(self, buffers: Sequence[Ref]) -> None:
        init = "@p mbarrier.init.shared::cta.b64"
        inits = "".join(f"{init} [$0+{16 * i}], 1; {init} [$0+{16 * i + 8}], 128;" for i in range(self.stages))
        code = f"{_LEADER} {inits} fence.mbarrier_init.release.cluster;"
        inline.call(lambda barriers: inline.ptx(code, "l", [barriers]), [(self._slot(buffers[0], 0), WRITE_REF)])
        inline.call(mgpu.warpgroup_barrier, [])

    def fetch(
        self, buffers: Sequence[Ref], refs: Sequence[Ref], tile: Tile, row: jax.Array, step: Any, wanted: jax.Array
    ) -> None:
        """If `wanted`, starts copying the tile at `row` for `step` of the loop."""
        barrier, *rings = (self._slot(buffer, step) for buffer in buffers)
        length = (tile.windows[-1].stop - tile.windows[0].start) * (tile.rows // self.runs)
        args = [(barrier, WRITE_REF), (jnp.int32(length), inline.SCALAR), (wanted, inline.SCALAR)]
        code = [
            _LEADER,
            "and.pred p, p, $2; .reg .b32 size; .reg .b64 from, policy;",
            "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;",
        ]
        for ref, ring in zip(refs, rings, strict=True):
            for run in range(self.runs):
                source, destination = f"${len(args)}", f"${len(args) + 1}"
                args += [(self._source(ref, tile, row + run), READ_REF), (ring.at[run], WRITE_REF)]
                code += [
                    f"cvt.u32.u64 size, {source}; and.b32 size, size, 15; and.b64 from, {source}, -16;",
                    f"mad.lo.u32 size, $1, {ref.dtype.itemsize}, size;",
                    "add.u32 size, size, 15; and.b32 size, size, -16;",
                    "@p mbarrier.expect_tx.shared::cta.b64 [$0], size;",
                    "@p cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                    + ".L2::cache_hint" * self.evict_first,
                    f"[{destination}], [from], size, [$0]" + ", policy" * self.evict_first + ";",
                ]
        code += ["@p mbarrier.arrive.shared::cta.b64 _, [$0];"]
        inline.call(lambda *values: inline.ptx("\n".join(code), "l,r,b" + ",l" * (len(args) - 3), values), args)

    def take(
        self, buffers: Sequence[Ref], refs: Sequence[Ref], tile: Tile, row: jax.Array, step: Any
    ) -> list[jax.Array]:
        """Waits for the tile that was fetched for `step`, and loads it. Its slot is free afterwards."""
        barrier, *rings = (self._slot(buffer, step) for buffer in buffers)
        phase = [(barrier, WRITE_REF), (lax.div(step, jnp.int32(self.stages)) & 1, inline.SCALAR)]
        wait = ".reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra WAIT;"
        inline.call(lambda *values: inline.ptx(wait, "l,r", values), phase)

        height, origin = tile.rows // self.runs, tile.windows[0].start
        windows = tuple(dataclasses.replace(w, start=w.start - origin, stop=w.stop - origin) for w in tile.windows)
        staged = dataclasses.replace(tile, rows=height, windows=windows)

        def load(ref: Ref, ring: Ref, run: int) -> jax.Array:
            stride = self.run_length // height
            if tile.vec * ref.dtype.itemsize % 16 == 0:
                return staged.load(ring.at[run, : self.run_length].reshape(height, stride), 0)
            # Mosaic's own load could pick `ldmatrix`, which faults unless it is aligned to 16 bytes.
            starts = _misalignment(self._source(ref, tile, row + run)) + staged.iota(0, height) * stride
            return inline.gather(self.target, ring.at[run], staged.wide(starts) + staged.column_index(), tile.layout)

        pairs = zip(refs, rings, strict=True)
        values = [jnp.concatenate([load(ref, ring, run) for run in range(self.runs)]) for ref, ring in pairs]
        # No barrier is enough without the fence: a load can still be queued behind stores when the next copy lands.
        release = f"""{_LEADER} mbarrier.arrive.shared::cta.b64 _, [$0+8]; @!p bra DONE;
            WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0+8], $1; @!p bra WAIT;
            fence.proxy.async.shared::cta; DONE: bar.warp.sync -1;"""
        inline.call(lambda *values: inline.ptx(release, "l,r", values), phase)
        return values

    def _room(self, dtype: Any) -> int:
        """Elements in a run's buffer: the run, what widening adds, and padding to 128 bytes."""
        return pl.cdiv(self.run_length * dtype.itemsize + 32, 128) * 128 // dtype.itemsize

    def _slot(self, buffer: Ref, step: Any) -> Ref:
        warpgroup = lax.axis_index("warpgroup") if self.warpgroups > 1 else 0
        return buffer.at[
            warpgroup, step % self.stages if isinstance(step, int) else lax.rem(step, jnp.int32(self.stages))
        ]

    @staticmethod
    def _source(ref: Ref, tile: Tile, row: jax.Array) -> Ref:
        return ref.at[row, pl.ds(tile.windows[0].start, 1)]


def _misalignment(ref: Ref) -> jax.Array:
    """How many elements `ref` starts past a multiple of 16 bytes."""
    code = f"cvt.u32.u64 $0, $1; and.b32 $0, $0, 15; shr.u32 $0, $0, {ref.dtype.itemsize.bit_length() - 1};"

    def emit(pointer: ir.Value) -> list[list[ir.Value]]:
        return [inline.ptx(code, "=r,l", [pointer], [ir.IntegerType.get_signless(32)])]

    return inline.call(emit, [(ref, READ_REF)], [((), jnp.int32, inline.SCALAR)])[0]
