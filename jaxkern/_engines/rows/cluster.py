"""Sums and maxima along a row that is divided between the warpgroups of a block, or of a cluster of blocks.

Every warp posts its partial sums to a mailbox, waits for the others, and adds up the mailbox in the
same order, so all get the same bits. The steps of a kernel's loop alternate between two mailboxes. A
warp can be at most one step ahead of the slowest, so nothing is overwritten before it is read.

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

from jaxkern._engines.rows.tiles import PAIRWISE, Reduction
from jaxkern._gpu import inline
from jaxkern._gpu.card import WARP, WARPGROUP, Target
from jaxkern._gpu.launch import WRITE_REF, Ref
from jaxkern._gpu.layouts import Layout

_EXCHANGES = 2  # At most, in one step of a kernel's loop.
_SUMS = 4  # At most, for each row in one exchange.
# Sets the predicate `first` in a block's first thread, and `a` to the address in shared memory of operand 0.
_FIRST = ".reg .pred first; .reg .b32 t, a; mov.u32 t, %tid.x; setp.eq.u32 first, t, 0; cvt.u32.u64 a, $0;"


def _reduce_in_warpgroup(target: Target, op: Reduction, value: jax.Array) -> jax.Array:
    """Reduces each row of one warpgroup's value, whose width is a power of two."""
    # XLA's order of summation depends on the row count. A GPU's does not, so neither may the interpreter's.
    while target.interpret and (half := value.shape[1] // 2):
        value = PAIRWISE[op](value[:, :half], value[:, half:])
    return jnp.sum(value, axis=1) if op == "add" else jnp.max(value, axis=1)


@dataclasses.dataclass(frozen=True)
class Cluster:
    """`warpgroups` warpgroups in each of `blocks` blocks, both powers of two, that work on `rows` rows at once."""

    target: Target
    warpgroups: int
    blocks: int
    rows: int

    @property
    def size(self) -> int:
        return self.warpgroups * self.blocks

    @property
    def mailbox_shape(self) -> tuple[int, ...]:
        """On a GPU, in shared memory. It has a float from every warp."""
        return _EXCHANGES, 2, _SUMS * self.rows, self.size * WARPGROUP // WARP

    def warpgroup_rank(self) -> jax.Array:
        """This warpgroup's place in the cluster."""
        block = lax.axis_index("block") if self.blocks > 1 else jnp.int32(0)
        return block * self.warpgroups + (lax.axis_index("warpgroup") if self.warpgroups > 1 else 0)

    def buffers(self, clusters: int) -> tuple[list[Any], list[Any]]:
        """The results and the scratch memory that a launch needs for a mailbox and its barriers, in that order."""
        if self.size == 1:
            return [], []
        if not self.target.interpret:  # An mbarrier is two int32s.
            return [], [plgpu.SMEM(self.mailbox_shape, jnp.float32), plgpu.SMEM((_EXCHANGES, 2, 2), jnp.int32)]
        kind = functools.partial(plgpu.ClusterBarrier, collective_axes=("block",)) if self.blocks > 1 else plgpu.Barrier
        barrier = kind(num_arrivals=self.warpgroups, num_barriers=2 * _EXCHANGES)
        return [jax.ShapeDtypeStruct((clusters, _EXCHANGES, 2, self.size, _SUMS * self.rows), jnp.float32)], [barrier]

    def start(self, buffers: Sequence[Ref]) -> None:
        """Sets up the barriers. Every warpgroup calls it once, before any reduction."""
        if self.blocks > 1 and not self.target.interpret:
            inits = "".join(f"@first mbarrier.init.shared::cta.b64 [a+{8 * i}], 1;" for i in range(2 * _EXCHANGES))
            code = f"""
                {_FIRST} {inits}
                fence.mbarrier_init.release.cluster;
                barrier.cluster.arrive.relaxed.aligned; barrier.cluster.wait.aligned;"""
            inline.run(code, "l", [(buffers[1], WRITE_REF)])


@dataclasses.dataclass
class ClusterReduction:
    """The reductions of step number `step` of a kernel's loop. `buffers` are the refs of `Cluster.buffers`."""

    cluster: Cluster
    buffers: Sequence[Ref]
    step: jax.Array
    exchanges: int = 0  # How many this step has made.

    def reduce(self, op: Reduction, value: jax.Array, layout: Layout) -> jax.Array:
        """Reduces each row of `value`, which is one chunk wide, over the cluster."""
        cluster, step, exchange, count = self.cluster, self.step, self.exchanges, len(value)
        if cluster.size == 1:
            return _reduce_in_warpgroup(cluster.target, op, value)
        assert exchange < _EXCHANGES and count <= _SUMS * cluster.rows
        self.exchanges += 1
        mailbox, barriers = self.buffers
        slot = step & 1
        if cluster.target.interpret:
            box = mailbox.at[lax.axis_index("cluster"), exchange, slot]
            box[cluster.warpgroup_rank(), :count] = _reduce_in_warpgroup(cluster.target, op, value)
            plgpu.barrier_arrive(barriers.at[2 * exchange + slot])
            plgpu.barrier_wait(barriers.at[2 * exchange + slot])
            return _reduce_in_warpgroup(cluster.target, op, box[:, :count].T)

        def emit(rows: list[ir.Value], *places: ir.Value) -> list[list[ir.Value]]:
            combine, code = arith.addf if op == "add" else arith.maximumf, self._exchange_ptx(op, count)
            partials = [functools.reduce(combine, inline.elements(row)) for row in rows]
            constraints = ",".join(["=f"] * count + ["f"] * count + ["l", "l", "r", "r"])
            sums = inline.ptx(code, constraints, [*partials, *places], [ir.F32Type.get()] * count)
            return [[inline.register([each]) for each in sums]]

        args = [
            (value, layout),
            (mailbox.at[exchange, slot], WRITE_REF),
            (barriers.at[exchange, slot], WRITE_REF),
            (cluster.warpgroup_rank(), inline.SCALAR),
            ((step >> 1) & 1, inline.SCALAR),
        ]
        return inline.call(emit, args, [((count,), jnp.float32, layout.reduce(1))])[0]

    def omit_last_exchange(self) -> None:
        """Stands in for a step's last exchange when all warpgroups leave it out, so that its barrier stays in phase."""
        if self.cluster.blocks > 1 and not self.cluster.target.interpret:
            code = f"{_FIRST} @first mbarrier.arrive.shared::cta.b64 _, [a];"
            barrier = self.buffers[1].at[_EXCHANGES - 1, self.step & 1]
            inline.run(code, "l", [(barrier, WRITE_REF)])

    def _exchange_ptx(self, op: Reduction, count: int) -> str:
        """PTX that reduces each of `count` floats over the cluster's threads. Each warp posts its own result."""
        mailbox, barrier, rank, parity = (f"${2 * count + i}" for i in range(4))
        combine = "add.rn.f32" if op == "add" else "max.NaN.f32"
        warps, sums = self.cluster.mailbox_shape[-1], range(count)
        butterfly = functools.partial(inline.butterfly, combine, [f"v{i}" for i in sums])
        code = [
            f".reg .f32 v<{count}>, other; .reg .b32 t, lane, box, mine, bar, peer; .reg .pred p;",
            f"mov.u32 t, %tid.x; and.b32 lane, t, 31; cvt.u32.u64 box, {mailbox};",
            f"bfe.u32 mine, t, 5, 2; mad.lo.u32 mine, {rank}, 4, mine; mad.lo.u32 mine, mine, 4, box;",
            *(f"mov.f32 v{i}, ${count + i};" for i in sums),
            butterfly(WARP),
        ]
        if self.cluster.blocks == 1:
            code += ["setp.eq.u32 p, lane, 0;"]
            code += [f"@p st.shared.f32 [mine+{4 * warps * i}], v{i};" for i in sums]
            code += ["bar.sync 0;"]
        else:  # Lane k posts to block k, whose barrier counts the bytes that arrive.
            post = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.f32"
            code += [
                f"cvt.u32.u64 bar, {barrier}; setp.eq.u32 p, t, 0;",
                f"@p mbarrier.arrive.expect_tx.shared::cta.b64 _, [bar], {4 * warps * count};",
                f"setp.lt.u32 p, lane, {self.cluster.blocks};",
                "@p mapa.shared::cluster.u32 mine, mine, lane; @p mapa.shared::cluster.u32 peer, bar, lane;",
                *(f"@p {post} [mine+{4 * warps * i}], v{i}, [peer];" for i in sums),
                # The default scope is the block's, which does not order loads after the stores of other blocks.
                f"WAIT: mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [bar], {parity}; @!p bra WAIT;",
            ]
        code += [f"and.b32 lane, lane, {min(warps, WARP) - 1}; mad.lo.u32 box, lane, 4, box;"]
        for i in sums:
            code += [f"ld.shared.f32 v{i}, [box+{4 * warps * i}];"]
            code += [
                f"ld.shared.f32 other, [box+{4 * (warps * i + more)}]; {combine} v{i}, v{i}, other;"
                for more in range(WARP, warps, WARP)
            ]
        code += [butterfly(min(warps, WARP))]
        return "\n".join(code + [f"mov.f32 ${i}, v{i};" for i in sums])
