"""The launch shape of a matmul, and where a fused matmul is of use.

What long queues of calls on an H100 show:

- Under an activation, two warpgroups on one tile lose at every width up to 2048: nothing overlaps their epilogue.
- Clusters that share x do not pay in a matmul that only stores.
- Copying x and the matrix beside an adapter's operands for cuBLAS loses to adding its result afterwards.
- At a width of 4096, a fused gated MLP gains 2% of a step with adapters and loses 1.5% without. Both must take the same
  way, to give equal log-probabilities.
- At the power limit, saved kernel time need not show in a step. Adding the residual in this epilogue and not in the
  norm, one kernel for the loss and its gradient, and a bfloat16 copy of the weights from Adam each gain next to none.
"""

import dataclasses

import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._gpu import card
from jaxkern._gpu.boxes import ALIGNMENT, BOX
from jaxkern._gpu.card import Card
from jaxkern._gpu.warpgroups import CONSUMERS

_BARRIER_BYTES, _MAX_STAGES = 1024, 8
_SMALL_MATRIX, _MIN_ROWS, _MIN_ELEMENTS = 1 << 18, 1024, 1 << 23


@dataclasses.dataclass(frozen=True)
class Plan:
    """A persistent grid, in which each block takes one tile of the result after another.

    Its warpgroups take turns on whole tiles, so that one's epilogue overlaps the other's matmul.

    Attributes:
        rows, columns: Of one warpgroup's accumulator. Several matrices share its columns.
        cluster_size: Blocks that lie one below the other, and get the matrix's boxes by one multicast.
        buffers: How many pieces a warpgroup's epilogue can have in shared memory.
        band_bytes: How much of x the grid works on until it has met every column. That part stays in the L2 cache.
        cooperative: The warpgroups work on one tile together, one below the other, and so share the matrix's boxes.
    """

    rows: int = 128
    columns: int = 128
    cluster_size: int = 2
    buffers: int = 1
    band_bytes: int = 8 << 20
    cooperative: bool = False

    @property
    def parts(self) -> int:
        """How many warpgroups work on a block's tile."""
        return CONSUMERS if self.cooperative else 1

    @property
    def block_rows(self) -> int:
        return self.rows * self.parts

    @property
    def cluster_rows(self) -> int:
        return self.block_rows * self.cluster_size

    def stages(self, card: Card, epilogue_bytes: int) -> int:
        """As many steps along the contracted axis as shared memory holds."""
        free = card.shared_memory_bytes - epilogue_bytes - _BARRIER_BYTES
        return min(max(free // (2 * BOX * (self.block_rows + self.columns)), 2), _MAX_STAGES)


def plain(columns: int, width: int = 0) -> Plan:
    """For a matmul whose epilogue only stores it. Larger tiles move fewer bytes for each FLOP, and so take less power.

    With a `width` this large an epilogue is short beside its matmul, and need not overlap another.
    """
    if width >= 4096 and columns >= 2048:
        return Plan(BOX, 4 * BOX, cluster_size=1, buffers=2, cooperative=True)
    wide, narrow = 3 * BOX, 2 * BOX
    adds_padding = columns + -columns % wide > 1.04 * (columns + -columns % narrow)
    return Plan(columns=narrow if adds_padding else wide, cluster_size=1)


def obstacle(dtype: DTypeLike) -> str | None:
    """Why the engine cannot multiply operands of this dtype here, if it cannot."""
    if dtype not in (jnp.bfloat16, jnp.float16):
        return f"the fused matmul takes bfloat16 and float16, and x is {dtype}"
    for gpu in card.non_hoppers():
        return f"the fused matmul needs compute capability 9.0, and {gpu.name} has {gpu.compute_capability}"
    return None


def too_few_rows(rows: int, matrix_size: int) -> str | None:
    """For a matmul whose time goes to reading its matrix, as in decoding."""
    if matrix_size > _SMALL_MATRIX and rows < _MIN_ROWS:
        return f"with {rows} rows, the time goes to reading the matrix; from {_MIN_ROWS} on it is fused"
    return None


def drawback(rows: int, width: int, columns: int, *, max_width: int) -> str | None:
    """Why cuBLAS and a pass over its result would be faster. An epilogue pays up to a contraction of `max_width`."""
    if width > max_width:
        return f"above a width of {max_width}, cuBLAS gains more on the matmul than the fused one saves on the pass"
    if width % ALIGNMENT or columns % ALIGNMENT:
        return f"{ALIGNMENT} does not divide the widths {width} and {columns}, so the arrays would be copied"
    # With a small matrix the time goes to launches, and one is better than two.
    if width * columns > _SMALL_MATRIX and (rows < _MIN_ROWS or rows * columns < _MIN_ELEMENTS):
        return f"a matmul of {rows} by {columns} has too few tiles to fill the GPU, and cuBLAS has smaller ones"
    return None
