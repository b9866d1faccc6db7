"""An MLP for each group of rows. It has the dense one's two fused matmuls, and ragged ones where that has cuBLAS."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core import partition
from jaxkern._core.backend import Backend
from jaxkern._core.dot import Term
from jaxkern._core.signature import Signature
from jaxkern._ops.mlp import kernels, plans
from jaxkern._ops.mlp.reference import Operands, bias_term
from jaxkern._ops.ragged import kernels as ragged
from jaxkern._ops.ragged import reference as ragged_reference
from jaxkern._ops.ragged.reference import Groups, Options


@dataclasses.dataclass(frozen=True)
class Experts(kernels.Mlp):
    """Where it is not fused, its matmuls are calls of `ragged_dot` on `backend`."""

    backend: Backend = dataclasses.field(kw_only=True)

    def signature_for(self, operands: Operands) -> Signature:
        return kernels.with_groups(super().signature_for(operands), operands.groups)

    def drawback(self, operands: Operands) -> str | None:
        if partition.device_count(operands) > 1:
            return "XLA may split the experts over devices; inside jax.shard_map their MLP is fused"
        if not operands.groups.are_even:
            return None
        experts, hidden = len(operands.down), operands.down.shape[2 if self.options.down.transposed else 1]
        return super().drawback(operands) or plans.even_drawback(experts, len(operands.x) // experts, hidden)

    def reference(self, operands: Operands) -> Any:
        def ragged_dot(options: Options, given: ragged_reference.Operands) -> jax.Array:
            return ragged.best(options, given.x.dtype, self.backend).apply(ragged_reference.NAME, given, self.backend)

        return self.options.reference(operands, ragged_dot)

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[jax.Array, Any]:
        x, matrices, biases, down, down_bias, *_, addends, groups = operands.with_matrices_cast()
        options = self.options
        is_own_slope, transposed = options.is_own_slope(len(matrices)), options.down.transposed
        of_biases = bias_term(x, biases, transposed=options.first.transposed)
        given = kernels.ForwardOperands(Term(x, matrices), (None,) * len(matrices), of_biases, addends, groups)
        hidden, slopes = kernels.Forward(options, bool(differentiated) and not is_own_slope)(backend, given)
        terms = filter(None, [Term(hidden, (down,)), bias_term(x, [down_bias], transposed=transposed)])
        y = ragged.Matmul(Options(transposed), scanned=options.down.scanned)(
            backend, ragged.MatmulOperands(tuple(terms), groups)
        )
        if not differentiated:
            return y, None
        # A frozen matrix needs no input for a gradient.
        inputs = x if any(differentiated.matrices) else None, hidden if differentiated.down else None
        return y, (inputs, matrices, down, (hidden,) if is_own_slope else slopes, groups)

    def backward(self, backend: Backend, saved: Any, dy: jax.Array, dtypes: Operands) -> Operands:
        ((x, hidden), matrices, down, slopes, groups), options = saved, self.options
        dy = dy.astype(dtypes.x)
        given = kernels.BackwardOperands(slopes, Term(dy, (down,)), groups=groups)
        dproducts, _ = kernels.Backward(options, biased=(False,) * len(matrices))(backend, given)
        terms = tuple(Term(each, (matrix,)) for each, matrix in zip(dproducts, matrices, strict=True))

        def of_matrix(x: jax.Array | None, dy: jax.Array, transposed: bool = False, dtype: Any = None) -> Any:
            kernel = ragged.MatrixCotangent(Options(transposed, dtype))
            return None if x is None else kernel(backend, ragged.CotangentOperands(x, dy, groups))

        def of_bias(dtype: DTypeLike, dy: jax.Array) -> jax.Array | None:
            return None if dtype is None else of_matrix(jnp.ones_like(dy[:, :1]), dy, dtype=jnp.float32)[:, 0]

        for_x = ragged.Matmul(Options(not options.first.transposed), scanned=len(terms) * options.first.scanned)
        return Operands(
            x=for_x(backend, ragged.MatmulOperands(terms, groups)),
            matrices=tuple(of_matrix(x, each, options.first.transposed, dtypes.matrices[0]) for each in dproducts),
            biases=tuple(map(of_bias, dtypes.biases, dproducts)),
            down=of_matrix(hidden, dy, options.down.transposed, dtypes.down),
            down_bias=of_bias(dtypes.down_bias, dy),
            addends=dtypes.addends and dproducts,
            groups=Groups(None, None, None),
        )
