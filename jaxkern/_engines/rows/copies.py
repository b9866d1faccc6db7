"""The two ways to fill the ring: bulk copies from compute capability 9.0 on, and `cp.async` before.

Pallas's `copy_gmem_to_smem` wants multiples of 128 bytes at aligned 32-bit offsets, so both are PTX. Each copy is
widened to whole 16-byte units. If an array ends within a unit, no copy reads the rest of that unit.

All threads of a warpgroup call the methods together. `barriers` is the slot's part of what `barrier_types` asked for.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxkern._gpu import inline
from jaxkern._gpu.card import WARPGROUP, Card
from jaxkern._gpu.launch import READ_REF, WRITE_REF, Ref

UNIT = 16  # Bytes.
# Sets the predicate p in the first thread of each warpgroup.
LEADER = ".reg .pred p; .reg .b32 t; mov.u32 t, %tid.x; and.b32 t, t, 127; setp.eq.u32 p, t, 0;"


class Segment(NamedTuple):
    source: Ref  # Its first element in global memory.
    destination: Ref  # Its buffer in shared memory, which gets the whole unit that holds that element first.


class Fetch(NamedTuple):
    """What one slot is to be filled with."""

    segments: Sequence[Segment]
    length: jax.Array  # Of each segment, in elements.
    wanted: jax.Array  # If not, nothing is copied.
    near_end: jax.Array | None  # Whether a segment may reach its array's last unit. None if all those units are whole.


@dataclasses.dataclass(frozen=True)
class BulkCopies:
    """One thread hands each segment to the copy engine, which counts the bytes that arrive on an mbarrier."""

    card: Card
    stages: int
    evict_first: bool

    def barrier_types(self, slots: tuple[int, ...]) -> list[Any]:
        """A slot has two 64-bit mbarriers. One completes when the slot is full, the other when it has been read."""
        return [plgpu.SMEM((*slots, 4), jnp.int32)]

    def start(self, barriers: Sequence[Ref]) -> None:
        """Takes the first slot's barriers, and sets up those of all stages."""
        init = "@p mbarrier.init.shared::cta.b64"
        inits = "".join(f"{init} [$0+{16 * i}], 1; {init} [$0+{16 * i + 8}], 128;" for i in range(self.stages))
        inline.run(f"{LEADER} {inits} fence.mbarrier_init.release.cluster;", "l", [(barriers[0], WRITE_REF)])
        inline.call(mgpu.warpgroup_barrier, [])

    def issue(self, barriers: Sequence[Ref], fetch: Fetch) -> None:
        """Starts the copies."""
        args = [(barriers[0], WRITE_REF), (fetch.length, inline.SCALAR), (fetch.wanted, inline.SCALAR)]
        # On 12.x a copy to `shared::cluster` is a system call. `shared::cta` needs CUDA 12.8, which only 9.0 can lack.
        space = "shared::cluster" if self.card.major == 9 else "shared::cta"
        bulk = f"cp.async.bulk.{space}.global.mbarrier::complete_tx::bytes" + ".L2::cache_hint" * self.evict_first
        expect = "mbarrier.expect_tx.shared::cta.b64 [$0], size;"
        widened, exact = [], [".reg .pred q; .reg .b32 left, to;"]
        for segment in fetch.segments:
            source, destination = f"${len(args)}", f"${len(args) + 1}"
            args += [(segment.source, READ_REF), (segment.destination, WRITE_REF)]
            start = _from_start_of_unit(source, "$1", segment.source.dtype.itemsize)
            copy = f"{bulk}\n[{destination}], [from], size, [$0]" + ", policy" * self.evict_first + ";"
            widened += [*start, "add.u32 size, size, 15; and.b32 size, size, -16;", f"@p {expect}", f"@p {copy}"]
            # A bulk copy takes the whole units, if there are any. `cp.async` can stop within the last one.
            exact += [
                *start,
                "and.b32 left, size, 15; sub.u32 size, size, left;",
                f"setp.ne.and.u32 q, size, 0, p; @q {expect} @q {copy}",
                f"mad.wide.u32 from, size, 1, from; cvt.u32.u64 to, {destination}; add.u32 to, to, size;",
                f"setp.ne.and.u32 q, left, 0, p; @q cp.async.cg.shared.global [to], [from], {UNIT}, left;",
            ]
        exact += ["@p cp.async.mbarrier.arrive.shared::cta.b64 [$0];"]  # Makes the barrier wait for `cp.async` too.
        copies, constraints = widened, "l,r,b" + ",l,l" * len(fetch.segments)
        if fetch.near_end is not None:  # Exact copies of every tile would cost up to 5% of the speed.
            copies = [f"@${len(args)} bra.uni EXACT;", *widened, "bra.uni DONE; EXACT:", *exact, "DONE:"]
            args, constraints = [*args, (fetch.near_end, inline.SCALAR)], f"{constraints},b"
        code = [
            LEADER,
            "and.pred p, p, $2; .reg .b32 size; .reg .b64 from, policy;",
            "createpolicy.fractional.L2::evict_first.b64 policy, 1.0;",
            *copies,
            "@p mbarrier.arrive.shared::cta.b64 _, [$0];",
        ]
        inline.run("\n".join(code), constraints, args)

    def wait(self, barriers: Sequence[Ref], parity: jax.Array) -> None:
        """Until the slot is full. `parity` changes with each round of the ring."""
        code = ".reg .pred p; WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0], $1; @!p bra WAIT;"
        inline.run(code, "l,r", [(barriers[0], WRITE_REF), (parity, inline.SCALAR)])

    def release(self, barriers: Sequence[Ref], parity: jax.Array) -> None:
        """Holds back the slot's next copy until every thread has read the slot."""
        # A barrier alone is not enough. Without the fence, a load can still be queued when the next copy lands.
        code = f"""{LEADER} mbarrier.arrive.shared::cta.b64 _, [$0+8]; @!p bra DONE;
            WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [$0+8], $1; @!p bra WAIT;
            fence.proxy.async.shared::cta; DONE: bar.warp.sync -1;"""
        inline.run(code, "l,r", [(barriers[0], WRITE_REF), (parity, inline.SCALAR)])


@dataclasses.dataclass(frozen=True)
class ThreadCopies:
    """The threads copy a segment's units in turn, with `cp.async`. The methods are those of `BulkCopies`.

    Each `issue` commits one group of copies, even an empty one, so the slot that is taken next is always `stages` old.
    """

    stages: int

    def barrier_types(self, slots: tuple[int, ...]) -> list[Any]:
        return []

    def start(self, barriers: Sequence[Ref]) -> None:
        pass

    def issue(self, barriers: Sequence[Ref], fetch: Fetch) -> None:
        args = [(fetch.length, inline.SCALAR), (fetch.wanted, inline.SCALAR)]
        code = [
            ".reg .pred p; .reg .b32 mine, size, to, left; .reg .b64 from;",
            f"mov.u32 mine, %tid.x; and.b32 mine, mine, {WARPGROUP - 1}; mul.lo.u32 mine, mine, {UNIT};",
        ]
        for segment in fetch.segments:
            source, destination, itemsize = f"${len(args)}", f"${len(args) + 1}", segment.source.dtype.itemsize
            args += [(segment.source, READ_REF), (segment.destination, WRITE_REF)]
            code += [
                *_from_start_of_unit(source, "$0", itemsize),
                "selp.b32 size, size, 0, $1; sub.s32 size, size, mine; mad.wide.u32 from, mine, 1, from;",
                f"cvt.u32.u64 to, {destination}; add.u32 to, to, mine;",
            ]
            for offset in range(0, segment.destination.size * itemsize, WARPGROUP * UNIT):
                copy = f"@p cp.async.cg.shared.global [to+{offset}], [from+{offset}], {UNIT}"
                if fetch.near_end is not None:  # A last operand limits the bytes that are read.
                    copy = f"sub.s32 left, size, {offset}; min.s32 left, left, {UNIT}; {copy}, left"
                code += [f"setp.gt.s32 p, size, {offset}; {copy};"]
        inline.run("\n".join([*code, "cp.async.commit_group;"]), "r,b" + ",l,l" * len(fetch.segments), args)

    def wait(self, barriers: Sequence[Ref], parity: jax.Array) -> None:
        # A thread can wait only for its own copies, and it reads those of others too.
        inline.run(f"cp.async.wait_group {self.stages - 1};", "", [])
        inline.call(mgpu.warpgroup_barrier, [])

    def release(self, barriers: Sequence[Ref], parity: jax.Array) -> None:
        inline.call(mgpu.warpgroup_barrier, [])


def _from_start_of_unit(source: str, length: str, itemsize: int) -> list[str]:
    """Sets `from` to the unit that `source` points into, and `size` to the bytes from there to the segment's end."""
    return [
        f"cvt.u32.u64 size, {source}; and.b32 size, size, 15; and.b64 from, {source}, -16;",
        f"mad.lo.u32 size, {length}, {itemsize}, size;",
    ]
