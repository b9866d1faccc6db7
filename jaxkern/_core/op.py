"""`Op`: a forward kernel as a public function calls it. Here are the choice of backend and the one `custom_vjp`."""

import abc
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero, custom_vjp_primal_tree_values

from jaxkern._core import partition, primitive
from jaxkern._core.backend import Backend, choose
from jaxkern._core.kernel import Kernel


class Op(Kernel):
    """An op with no backward kernel: its derivatives are its reference's."""

    @abc.abstractmethod
    def name(self, operands: Any, /) -> str:
        """The public function's, for logs and errors."""

    def obstacle(self, operands: Any, /) -> str | None:
        """Why the kernel cannot take these operands, if it cannot. Their dtypes are already known to suit it."""
        return None

    def drawback(self, operands: Any, /) -> str | None:
        """Why the reference would be faster, if it would."""
        return None

    def apply(self, operands: Any, backend: Backend | None) -> Any:
        """Runs on the backend that the caller asks for, or on the better one."""
        arrays, signature = jax.tree.leaves(operands), self.signature(operands)
        floats = [x.dtype for x in arrays if jnp.issubdtype(x.dtype, jnp.inexact)]
        obstacle = primitive.symbolic_obstacle(arrays) or dtype_obstacle(*floats) or self.obstacle(operands)
        drawback = self.drawback(operands) or partition.drawback(signature, operands)
        backend = choose(self.name(operands), backend, obstacle=obstacle, drawback=drawback)
        operands = partition.shard_alike(signature, operands)
        if backend == "xla" or not isinstance(self, OpWithBackward):
            return self(backend, operands)
        # Operands of one sharding type get cotangents of the type that the backward kernel gives them.
        # JAX transposes these casts into whatever sums over devices remain.
        return _with_backward(self, backend, jax.tree.map(jnp.result_type, operands), partition.vary_alike(operands))


class OpWithBackward(Op):
    """An op whose first derivative runs on kernels too."""

    def save(self, operands: Any, results: Any, differentiated: Any, /) -> Any:
        """What `backward` needs. `differentiated` has a flag in the place of each operand."""
        return operands

    @abc.abstractmethod
    def backward(self, backend: Backend, saved: Any, cotangents: Any, dtypes: Any, /) -> Any:
        """The operands' cotangents, with None for zeros. They are cast to `dtypes`, the operands' own, afterwards.

        The cotangent of a result that nothing uses comes as None.
        """


def dtype_obstacle(*dtypes: Any) -> str | None:
    for dtype in dtypes:
        if dtype not in (jnp.float32, jnp.bfloat16, jnp.float16):
            return f"the kernels take float32, bfloat16 and float16, not {dtype}"
    return None


@functools.partial(jax.custom_vjp, nondiff_argnames=("op", "backend", "dtypes"))
def _with_backward(op: OpWithBackward, backend: Backend, dtypes: Any, operands: Any) -> Any:
    return op(backend, operands)


def _forward(op: OpWithBackward, backend: Backend, dtypes: Any, primals: Any) -> Any:
    operands = custom_vjp_primal_tree_values(primals)
    results = op(backend, operands)
    return results, op.save(operands, results, jax.tree.map(lambda x: x.perturbed, primals))


def _backward(op: OpWithBackward, backend: Backend, dtypes: Any, saved: Any, cotangents: Any) -> Any:
    cotangents = jax.tree.map(lambda x: None if isinstance(x, SymbolicZero) else x, cotangents)
    gradients = op.backward(backend, saved, cotangents, dtypes)
    return (jax.tree.map(_cast, gradients, dtypes, is_leaf=lambda x: x is None),)


def _cast(gradient: jax.Array | None, dtype: Any) -> jax.Array | None:
    return None if gradient is None or dtype is None else gradient.astype(dtype)


_with_backward.defvjp(_forward, _backward, symbolic_zeros=True)
