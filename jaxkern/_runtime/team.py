"""Row sums and maxima across a team: the warpgroups of a cluster of blocks that split a wide row between them.

Every member posts its partial sums to a mailbox, waits for the others, and adds up the mailbox in
the same order, so all get the same bits. Steps alternate between two mailboxes: a member can be at
most one step ahead of the slowest, so nothing is overwritten before it is read.

Pallas's own tools do not serve here. `jnp.sum` gives all warpgroups of a block the same scratch
memory, and `async_store_smem` sends no less than a float from every thread. So on a GPU the exchange
is PTX; in the interpreter, which has no memory shared across a cluster, the mailbox is in global memory.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import arith

from jaxkern._runtime import inline
from jaxkern._runtime.mosaic import WARP, WARPGROUP, WRITE_REF, Layout, Ref, Target
from jaxkern._runtime.tiles import PAIRWISE, Reduction

_ROUNDS = 2  # Exchanges in one step of a kernel.
_SUMS = 4  # Sums for each row in one exchange.
_FIRST = ".reg .pred first; .reg .b32 t, a; mov.u32 t, %tid.x; setp.eq.u32 first, t, 0; cvt.u32.u64 a, $0;"


def reduce_rows(target: Target, op: Reduction, value: jax.Array) -> jax.Array:
    """Reduces each row of one warpgroup's value, whose width is a power of two."""
    # XLA's order of summation depends on the row count. A GPU's does not, so neither may the interpreter's.
    while target.interpret and (half := value.shape[1] // 2):
        value = PAIRWISE[op](value[:, :half], value[:, half:])
    return jnp.sum(value, axis=1) if op == "add" else jnp.max(value, axis=1)


@dataclasses.dataclass(frozen=True)
class Team:
    """`warpgroups` warpgroups in each of `cluster` blocks, both powers of two, that work on `rows` rows at once."""

    target: Target
    warpgroups: int
    cluster: int
    rows: int

    @property
    def size(self) -> int:
        return self.warpgroups * self.cluster

    @property
    def _warps(self) -> int:
        return self.size * WARPGROUP // WARP

    @property
    def shared_bytes(self) -> int:
        return _ROUNDS * 2 * _SUMS * self.rows * self._warps * 4

    def member(self) -> jax.Array:
        """This warpgroup's place in the team."""
        block = lax.axis_index("cluster") if self.cluster > 1 else jnp.int32(0)
        return block * self.warpgroups + (lax.axis_index("warpgroup") if self.warpgroups > 1 else 0)

    def buffers(self, teams: int) -> tuple[list[Any], list[Any]]:
        """The results and the scratch memory that a launch needs for `reduce`, in that order."""
        if self.size == 1:
            return [], []
        if not self.target.interpret:
            return [], [
                plgpu.SMEM((_ROUNDS, 2, _SUMS * self.rows, self._warps), jnp.float32),
                plgpu.SMEM((_ROUNDS, 2, 2), jnp.int32),  # 64-bit mbarriers.
            ]
        barrier = (
            plgpu.ClusterBarrier(collective_axes=("cluster",), num_arrivals=self.warpgroups, num_barriers=2 * _ROUNDS)
            if self.cluster > 1
            else plgpu.Barrier(num_arrivals=self.warpgroups, num_barriers=2 * _ROUNDS)
        )
        return [jax.ShapeDtypeStruct((teams, _ROUNDS, 2, self.size, _SUMS * self.rows), jnp.float32)], [barrier]

    def start(self, buffers: Sequence[Ref]) -> None:
        """Sets up the barriers. Every member calls it once, before any `reduce`."""
        if self.cluster > 1 and not self.target.interpret:
            inits = "".join(f"@first mbarrier.init.shared::cta.b64 [a+{8 * i}], 1;" for i in range(2 * _ROUNDS))
            code = f"""
                {_FIRST} {inits}
                fence.mbarrier_init.release.cluster;
                barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"""
            inline.call(lambda barriers: inline.ptx(code, "l", [barriers]), [(buffers[1], WRITE_REF)])

    def reduce(
        self, buffers: Sequence[Ref], step: jax.Array, turn: int, op: Reduction, value: jax.Array, layout: Layout
    ) -> jax.Array:
        """Reduces each row of `value`, which is one chunk wide, over the team.

        `step` counts the kernel's loop from 0, and `turn` counts the calls within a step.
        """
        mailbox, barriers = buffers
        count = value.shape[0]
        assert turn < _ROUNDS and count <= _SUMS * self.rows
        slot = step & 1
        if self.target.interpret:
            box = mailbox.at[lax.axis_index("block"), turn, slot]
            box[self.member(), :count] = reduce_rows(self.target, op, value)
            plgpu.barrier_arrive(barriers.at[2 * turn + slot])
            plgpu.barrier_wait(barriers.at[2 * turn + slot])
            return reduce_rows(self.target, op, box[:, :count].T)

        def emit(rows: list[ir.Value], *places: ir.Value) -> list[list[ir.Value]]:
            partials = [
                functools.reduce(arith.addf if op == "add" else arith.maximumf, inline.elements(row)) for row in rows
            ]
            constraints = ",".join(["=f"] * count + ["f"] * count + ["l", "l", "r", "r"])
            sums = inline.ptx(self._exchange(op, count), constraints, [*partials, *places], [ir.F32Type.get()] * count)
            return [[inline.register([each]) for each in sums]]

        args = [
            (value, layout),
            (mailbox.at[turn, slot], WRITE_REF),
            (barriers.at[turn, slot], WRITE_REF),
            (self.member(), inline.SCALAR),
            ((step >> 1) & 1, inline.SCALAR),
        ]
        return inline.call(emit, args, [((count,), jnp.float32, layout.reduce(1))])[0]

    def skip(self, buffers: Sequence[Ref], step: jax.Array) -> None:
        """Stands in for a step's last `reduce` when all members leave it out, so that its barrier stays in phase."""
        if self.cluster > 1 and not self.target.interpret:
            code = f"{_FIRST} @first mbarrier.arrive.shared::cta.b64 _, [a];"
            barrier = buffers[1].at[_ROUNDS - 1, step & 1]
            inline.call(lambda barrier: inline.ptx(code, "l", [barrier]), [(barrier, WRITE_REF)])

    def _exchange(self, op: Reduction, count: int) -> str:
        """PTX that reduces each of `count` floats over all threads of the team. Each warp posts one float for each."""
        mailbox, barrier, member, parity = (f"${2 * count + i}" for i in range(4))
        combine = "add.rn.f32" if op == "add" else "max.NaN.f32"
        warps, sums = self._warps, range(count)

        def butterfly(lanes: int) -> list[str]:
            return [
                f"shfl.sync.bfly.b32 other, v{i}, {1 << bit}, 31, -1; {combine} v{i}, v{i}, other;"
                for bit in range(lanes.bit_length() - 1)
                for i in sums
            ]

        code = [
            f".reg .f32 v<{count}>, other; .reg .b32 t, lane, box, mine, bar, peer; .reg .pred p;",
            f"mov.u32 t, %tid.x; and.b32 lane, t, 31; cvt.u32.u64 box, {mailbox};",
            f"bfe.u32 mine, t, 5, 2; mad.lo.u32 mine, {member}, 4, mine; mad.lo.u32 mine, mine, 4, box;",
            *(f"mov.f32 v{i}, ${count + i};" for i in sums),
            *butterfly(WARP),
        ]
        if self.cluster == 1:
            code += ["setp.eq.u32 p, lane, 0;"]
            code += [f"@p st.shared.f32 [mine+{4 * warps * i}], v{i};" for i in sums]
            code += ["bar.sync 0;"]
        else:  # Lane k posts to block k, whose barrier counts the bytes that arrive.
            post = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32"
            code += [
                f"cvt.u32.u64 bar, {barrier}; setp.eq.u32 p, t, 0;",
                f"@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [bar], {4 * warps * count};",
                f"setp.lt.u32 p, lane, {self.cluster};",
                "@p mapa.shared::cluster.u32 mine, mine, lane; @p mapa.shared::cluster.u32 peer, bar, lane;",
                *(f"@p {post} [mine+{4 * warps * i}], v{i}, [peer];" for i in sums),
                f"WAIT: mbarrier.try_wait.parity.shared::cta.b64 p, [bar], {parity}; @!p bra WAIT;",
            ]
        code += [f"and.b32 lane, lane, {min(warps, WARP) - 1}; mad.lo.u32 box, lane, 4, box;"]
        for i in sums:
            code += [f"ld.shared.f32 v{i}, [box+{4 * warps * i}];"]
            code += [
                f"ld.shared.f32 other, [box+{4 * (warps * i + more)}]; {combine} v{i}, v{i}, other;"
                for more in range(WARP, warps, WARP)
            ]
        code += butterfly(min(warps, WARP))
        return "\n".join(code + [f"mov.f32 ${i}, v{i};" for i in sums])
