"""A block in which one warpgroup loads and the others multiply."""

from collections.abc import Callable

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

CONSUMERS = 2  # Warpgroups that multiply. One more loads.
# Three warpgroups share 512 registers a lane. The one that only loads gives most of its part to the others.
_PRODUCER_REGISTERS, _CONSUMER_REGISTERS = 24, 240


def specialize(produce: Callable[[], None], consume: Callable[[jax.Array], None]) -> None:
    """Runs each warpgroup's role. A consumer is given its number, and ends once its stores by TMA are done."""
    warpgroup = lax.axis_index("warpgroup")

    @pl.when(warpgroup == CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(_PRODUCER_REGISTERS, action="decrease")
        produce()

    @pl.when(warpgroup < CONSUMERS)
    def _() -> None:
        plgpu.set_max_registers(_CONSUMER_REGISTERS, action="increase")
        consume(warpgroup)
        plgpu.wait_smem_to_gmem(0)
