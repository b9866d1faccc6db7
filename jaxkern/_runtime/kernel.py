"""`Kernel`: what an op defines so that its GPU code works under JAX's transformations."""

import abc
from typing import Any

import jax
from jax import lax

from jaxkern._runtime import partition, primitive
from jaxkern._runtime.axes import Operands, present
from jaxkern._runtime.backend import Backend, choose
from jaxkern._runtime.mosaic import Target


class Kernel(abc.ABC):
    """A kernel with its reference. Subclasses are frozen dataclasses of static settings.

    Both take the same operands, of which any may be None, and return the same list of arrays.
    """

    @property
    def in_place(self) -> bool:
        """Whether it writes to its operands through refs, which vmap cannot batch."""
        return False

    @abc.abstractmethod
    def signature(self, *operands: Any) -> str:
        """Which axes are rows; see `jaxkern._runtime.axes`."""

    @abc.abstractmethod
    def run(self, target: Target, *operands: Any) -> list[jax.Array]:
        """Launches the kernel on one device's arrays, none of them empty."""

    @abc.abstractmethod
    def reference(self, *operands: Any) -> list[jax.Array]:
        """The same function in plain jnp."""

    def merge(self, results: list[jax.Array], over: tuple[str, ...]) -> list[jax.Array]:
        """Joins the results of devices that each had part of an axis which the results lack."""
        return lax.psum(results, over)

    def prepare(
        self, name: str, backend: Backend | None, operands: Operands, obstacle: str | None, drawback: str | None = None
    ) -> tuple[Backend, list[Any]]:
        """Chooses the mode for a call, as `backend.choose` does, and aligns its operands' shardings."""
        signature = self.signature(*operands)
        drawback = drawback or partition.drawback(signature, operands)
        obstacle = primitive.symbolic_obstacle(present(operands)) or obstacle
        return choose(name, backend, obstacle=obstacle, drawback=drawback), partition.align(signature, operands)

    def __call__(self, mode: Backend, *operands: Any) -> list[jax.Array]:
        """Runs in the mode that `backend.choose` returned."""
        if mode == "xla" or any(x.size == 0 for x in present(operands)):
            return self.reference(*operands)
        return primitive.bind(self, mode, operands)
