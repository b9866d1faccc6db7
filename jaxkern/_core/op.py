"""The op layer: what an op declares, the choice of its backend, and the one `custom_vjp`."""

import abc
import dataclasses
import functools
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values
from jax.typing import DTypeLike

from jaxkern._core import notes, partition, primitive
from jaxkern._core.backend import Backend, choose, why_not
from jaxkern._core.signature import Signature
from jaxkern._gpu.card import Target


@dataclasses.dataclass(frozen=True)
class Kernel(abc.ABC):
    """A launch with its reference. Subclasses are frozen dataclasses of static settings.

    Both take the same operands and return the same results. Each of those is one array, or a named tuple
    in which an absent array is None.
    """

    plan: Any = dataclasses.field(default=None, kw_only=True)  # A launch shape in place of its own, for sweeps.
    signature: ClassVar[Signature]
    in_place = False  # Whether it writes to its operands through refs, which vmap cannot batch.
    takes_vmap_axes = False  # Whether `launch` itself takes the leading axes that vmap gives to every operand.
    counted_by_explain = True  # As a call of its op. Of an op's forward kernels, one is.
    remark: ClassVar[str] = ""  # What `explain` says beside it.
    # An axis that it sums along and whose sums it then uses. Where devices split that axis, `steps` run in its place.
    exchanged_axis: ClassVar[str | None] = None

    def signature_for(self, operands: Any, /) -> Signature:
        """For kernels whose signature depends on their operands."""
        return self.signature

    @abc.abstractmethod
    def reference(self, operands: Any, /) -> Any:
        """The function in plain jnp. It also gives the results' types, and their derivatives."""

    @abc.abstractmethod
    def launch(self, target: Target, operands: Any, /) -> Any:
        """The function on the GPU, for one device's arrays. None of them is empty."""

    def without_unused(self, used: Any, /) -> "Kernel | None":
        """A kernel that has None for some results that nothing uses, if there is one. `used` has a flag for each."""
        return None

    def steps(self) -> tuple["Kernel", "Kernel"]:
        """The first takes its operands. The second takes them and the first's merged results, and gives its results."""
        raise TypeError(f"{type(self).__name__} has no exchanged_axis")

    def merge(self, results: Any, over: Any) -> Any:
        """Joins the devices' results. `over` has, in the place of each result, the mesh axes to join it across."""
        return jax.tree.map(lambda x, axes: lax.psum(x, axes) if axes else x, results, over)

    def __call__(self, backend: Backend, operands: Any) -> Any:
        """Runs on a backend that `backend.choose` has returned."""
        if backend == "xla" or any(x.size == 0 for x in jax.tree.leaves(operands)):
            return self.reference(operands)
        return primitive.bind(self, backend, operands)


class Op(Kernel):
    """A forward kernel as a public function calls it. Its derivatives are its reference's."""

    def obstacle(self, operands: Any, /) -> str | None:
        """Why the kernel cannot take these operands, if it cannot. Their dtypes are already known to suit it."""
        return None

    def drawback(self, operands: Any, /) -> str | None:
        """Why the reference would be faster, if it would."""
        return None

    def objections(self, operands: Any) -> dict[str, str | None]:
        """The obstacle and the drawback for `backend.choose`: the op's own, and those that all ops share."""
        arrays = jax.tree.leaves(operands)
        floats = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
        if obstacle := primitive.symbolic_obstacle(arrays) or dtype_obstacle(*floats) or self.obstacle(operands):
            return {"obstacle": obstacle}
        drawback = self.drawback(operands) or partition.drawback(self.signature_for(operands), operands)
        return {"obstacle": None, "drawback": drawback}

    def apply(self, name: str, operands: Any, backend: Backend | None) -> Any:
        """Runs on the backend that the caller asks for, or on the better one. `name` is for logs and errors."""
        objections = self.objections(operands)
        chosen = choose(name, backend, **objections)
        operands = partition.shard_alike(self.signature_for(operands), operands)
        with notes.scope(name):
            if reason := why_not(backend, **objections):
                return notes.mark(self(chosen, operands), notes.Note(name, reason))
            if not isinstance(self, OpWithBackward):
                return self(chosen, operands)
            return self.differentiable(chosen, operands)


class OpWithBackward(Op):
    """An op whose first derivative runs on kernels too."""

    def differentiable(self, backend: Backend, operands: Any) -> Any:
        """Runs on a backend that `backend.choose` has returned, with `backward` as its derivative."""
        if backend == "xla":
            return self.reference(operands)
        # Operands of one sharding type get cotangents of the type that the backward kernel gives them.
        # JAX transposes these casts into whatever sums over devices remain.
        return _with_backward(self, backend, jax.tree.map(jnp.result_type, operands), partition.vary_alike(operands))

    def forward(self, backend: Backend, operands: Any, differentiated: Any, /) -> tuple[Any, Any]:
        """The results, and what `save` gives."""
        results = self(backend, operands)
        return results, self.save(operands, results, differentiated)

    def save(self, operands: Any, results: Any, differentiated: Any, /) -> Any:
        """What `backward` needs. `differentiated` has a flag in the place of each operand."""
        return operands

    @abc.abstractmethod
    def backward(self, backend: Backend, saved: Any, cotangents: Any, dtypes: Any, /) -> Any:
        """The operands' cotangents, with None for zeros. They are cast to `dtypes`, the operands' own, afterwards.

        The cotangent of a result that nothing uses comes as None.
        """


class Composite(OpWithBackward):
    """An op whose passes are several steps, each a `Kernel` or plain jnp. XLA partitions the jnp."""

    @abc.abstractmethod
    def forward(self, backend: Backend, operands: Any, differentiated: Any, /) -> tuple[Any, Any]:
        """The results, and what `backward` needs. `differentiated` is None if there will be no backward pass."""

    def launch(self, target: Target, operands: Any, /) -> Any:
        raise TypeError(f"{type(self).__name__} is no single launch")

    def __call__(self, backend: Backend, operands: Any) -> Any:
        return self.reference(operands) if backend == "xla" else self.forward(backend, operands, None)[0]


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Static[T]:
    """Takes a hashable value from the forward pass to the backward pass, among the saved arrays."""

    value: T


def dtype_obstacle(*dtypes: Any) -> str | None:
    for dtype in dtypes:
        if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the kernels take float32, bfloat16 and float16, not {dtype}"
    return None


@functools.partial(jax.custom_vjp, nondiff_argnames=("op", "backend", "dtypes"))
def _with_backward(op: OpWithBackward, backend: Backend, dtypes: Any, operands: Any) -> Any:
    return op(backend, operands)


def _forward(op: OpWithBackward, backend: Backend, dtypes: Any, primals: Any) -> Any:
    return op.forward(backend, custom_vjp_primal_tree_values(primals), jax.tree.map(lambda x: x.perturbed, primals))


def _backward(op: OpWithBackward, backend: Backend, dtypes: Any, saved: Any, cotangents: Any) -> Any:
    def cast(gradient: Any, dtype: DTypeLike) -> Any:
        return None if gradient is None or dtype is None else gradient.astype(dtype)

    cotangents = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, cotangents)
    saved = jax.tree.map(jnp.asarray, saved)  # A constant of a jaxpr comes back as a NumPy array.
    return (jax.tree.map(cast, op.backward(backend, saved, cotangents, dtypes), dtypes, is_leaf=lambda x: x is None),)


_with_backward.defvjp(_forward, _backward, symbolic_zeros=True)
