"""`Kernel`: GPU code with what it needs to work under JAX's transformations."""

import abc
from typing import Any

import jax
from jax import lax

from jaxkern._core import primitive
from jaxkern._core.backend import Backend
from jaxkern._core.signature import Signature
from jaxkern._gpu.card import Target


class Kernel(abc.ABC):
    """A launch with its reference. Subclasses are frozen dataclasses of static settings.

    Both take the same operands and return the same results. Each of those is one array, or a named tuple
    in which an absent array is None.
    """

    @property
    def in_place(self) -> bool:
        """Whether it writes to its operands through refs, which vmap cannot batch."""
        return False

    @abc.abstractmethod
    def signature(self, operands: Any, /) -> Signature: ...

    @abc.abstractmethod
    def reference(self, operands: Any, /) -> Any:
        """The function in plain jnp. It also gives the results' types, and their derivatives."""

    @abc.abstractmethod
    def launch(self, target: Target, operands: Any, /) -> Any:
        """The function on the GPU, for one device's arrays. None of them is empty."""

    def merge(self, results: Any, over: Any) -> Any:
        """Joins the devices' results. `over` has, in the place of each result, the mesh axes to join it across."""
        return jax.tree.map(lambda x, axes: lax.psum(x, axes) if axes else x, results, over)

    def __call__(self, backend: Backend, operands: Any) -> Any:
        """Runs on a backend that `backend.choose` has returned."""
        if backend == "xla" or any(x.size == 0 for x in jax.tree.leaves(operands)):
            return self.reference(operands)
        return primitive.bind(self, backend, operands)
