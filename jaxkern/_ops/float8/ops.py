"""A matmul whose three passes run in fp8, and an MLP's first matmuls with their activation.

Each array comes twice: as the program has it, only so that it gets a gradient, and quantised. XLA never makes the first
unless something else reads it.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxkern._core import dot, precision
from jaxkern._core.backend import Backend
from jaxkern._core.first_order import first_order_only
from jaxkern._core.op import Composite
from jaxkern._core.signature import Signature
from jaxkern._ops.float8 import kernels, plans, reference
from jaxkern._ops.float8.kernels import Factors, Quantize, ToQuantize, axes
from jaxkern._ops.float8.reference import FORWARD, GRADIENT, Formula, Quantized
from jaxkern._ops.float8.tiles import Layouts
from jaxkern._ops.mlp.reference import with_addends

_NO_SECOND_DERIVATIVE = (
    'a matmul under precision="float8" has no second derivative, since its backward pass sees only rounded arrays; '
    'use precision="bfloat16"'
)


class Operands(NamedTuple):
    x: Any
    matrices: Any
    x8: Any
    matrices8: Any
    biases: Any = None  # Only for `Hidden`: one for each matrix, or None.
    addends: Any = None  # Likewise, in the hidden layer's shape.


@jax.jit
def amax(x: jax.Array) -> jax.Array:
    """Like `quantize`, it is one equation, which `accelerate` can find again."""
    return precision.amax(lax.stop_gradient(x))


@functools.partial(jax.jit, static_argnames=("backend", "row_axes", "transposes"))
def quantize(x: jax.Array, amax: jax.Array, *, backend: Backend, row_axes: int, transposes: bool) -> Quantized:
    kernel = Quantize(reference.Identity(), row_axes, FORWARD, (Layouts(True, transposes),))
    return kernel(backend, lax.stop_gradient(ToQuantize((x,), (amax,))))[0]


@dataclasses.dataclass(frozen=True)
class _Matmuls(Composite):
    """x's last `summed` axes meet the first of each matrix, or its last if `transposed`. `dtype` is the results'."""

    summed: int
    transposed: bool
    dtype: np.dtype

    def objections(self, operands: Operands) -> dict[str, str | None]:
        return super().objections(operands._replace(x8=None, matrices8=None))

    def obstacle(self, operands: Operands) -> str | None:
        return plans.obstacle()

    def reference(self, operands: Operands) -> Any:
        return self.forward("xla", operands, None)[0]

    def _axes(self, operands: Operands) -> tuple[Operands, str, str]:
        """The operands', the rows' and the columns'."""
        rows, summed = axes("row", operands.x.ndim - self.summed), axes("summed", self.summed)
        columns = axes("column", operands.matrices[0].ndim - self.summed)

        def quantized(first: str, second: str) -> Quantized:
            return Quantized(f"{first} {second}", f"{second} {first}", "")  # type: ignore[arg-type]

        x, matrix = quantized(rows, summed), quantized(*(columns, summed) if self.transposed else (summed, columns))
        of_matrices8 = operands.matrices8 and (matrix,) * len(operands.matrices)
        names = Operands(x.values, matrix.values, operands.x8 and x, of_matrices8, columns, f"{rows} {columns}")
        return names, rows, columns

    def _products(
        self, backend: Backend, operands: Operands, differentiated: Operands | None
    ) -> tuple[list[jax.Array], Any]:
        """Each matmul's result, and what `_cotangents` needs."""
        x8, matrices8 = operands.x8, operands.matrices8
        if differentiated:
            x8 = x8._replace(scale=first_order_only(_NO_SECOND_DERIVATIVE, x8.scale, operands.x, *operands.matrices))
        results = [
            _matmul(backend, x8.values, x8.scale, each, self.summed, self.transposed, self.dtype, is_forward=True)
            for each in matrices8
        ]
        if not differentiated:
            return results, None
        # A frozen matrix needs no input for a gradient.
        for_matrices = tuple(x8._replace(values=None) if each else None for each in differentiated.matrices)
        for_x = tuple(_summing_last(each, not self.transposed) if differentiated.x else None for each in matrices8)
        return results, (for_matrices, for_x)

    def _cotangents(
        self, backend: Backend, saved: Any, dys: Sequence[Quantized], row_axes: int, dtypes: Operands
    ) -> Operands:
        dxs, dmatrices = [], []
        for dy, x8, matrix8, dtype in zip(dys, *saved, dtypes.matrices, strict=True):
            if matrix8:
                columns = dy.values.ndim - row_axes  # type: ignore[union-attr]
                dxs.append(_matmul(backend, dy.values, dy.scale, matrix8, columns, not self.transposed, dtypes.x))
            a, b = (dy, x8) if self.transposed else (x8, dy)
            dmatrices.append(x8 and _matmul(backend, a.transposed, a.scale, b, row_axes, False, dtype))
        # cuBLASLt adds each matmul to the sum so far.
        dx = functools.reduce(lambda total, y: y + total, dxs) if dxs else None
        return Operands(dx, tuple(dmatrices), None, None)

    def _quantized_cotangents(
        self,
        backend: Backend,
        saved: Any,
        formula: Formula,
        arrays: Sequence[jax.Array],
        bound: jax.Array,
        row_axes: int,
    ) -> Sequence[Quantized]:
        """Of the matmuls' results. Only a matrix's gradient reads the transposed layout."""
        kernel = Quantize(formula, row_axes, GRADIENT, tuple(Layouts(True, bool(x8)) for x8 in saved[0]))
        bound = first_order_only(_NO_SECOND_DERIVATIVE, bound, arrays[0])
        return kernel(backend, ToQuantize(tuple(arrays), (bound,) * len(saved[0])))


@dataclasses.dataclass(frozen=True)
class Dense(_Matmuls):
    """Takes one matrix."""

    row_axes: int

    def signature_for(self, operands: Operands) -> Signature:
        names, rows, columns = self._axes(operands)
        return Signature(names, f"{rows} {columns}")

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[jax.Array, Any]:
        (y,), saved = self._products(backend, operands, differentiated)
        return y, saved

    def backward(self, backend: Backend, saved: Any, dy: jax.Array, dtypes: Operands) -> Operands:
        dys = self._quantized_cotangents(backend, saved, reference.Identity(), [dy], amax(dy), self.row_axes)
        return self._cotangents(backend, saved, dys, self.row_axes, dtypes)


@dataclasses.dataclass(frozen=True)
class Hidden(_Matmuls):
    """Returns the hidden layer as it is and quantised. It saves the slopes in 8 bits, and never the matmuls' results.

    One kernel finds the maxima and the next works out the activation again, which moves no more than storing it would.
    """

    activation: str
    sharding: jax.NamedSharding | None = None  # A constraint that the program had on the hidden layer.

    def signature_for(self, operands: Operands) -> Signature:
        names, rows, columns = self._axes(operands)
        hidden = f"{rows} {columns}"
        return Signature(names, (hidden, Quantized(hidden, f"{columns} {rows}", "")))  # type: ignore[arg-type]

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[Any, Any]:
        products, saved = self._products(backend, operands, differentiated)
        products = with_addends(list(map(dot.add_bias, products, operands.biases)), operands.addends)
        products = lax.with_sharding_constraint(products, self.sharding) if self.sharding else products
        formula, row_axes = reference.Activation(self.activation, bool(differentiated)), operands.x.ndim - 1
        maxima = list(kernels.Amax(formula, row_axes)(backend, tuple(lax.stop_gradient(products))))
        if differentiated:
            maxima[0] = first_order_only(_NO_SECOND_DERIVATIVE, maxima[0], *products)
        wanted = Layouts(True, True), *[Layouts(True, False)] * (len(maxima) - 1)
        kernel = Quantize(formula, row_axes, FORWARD, wanted)
        hidden8, *slopes = kernel(backend, ToQuantize(tuple(products), tuple(maxima)))
        hidden = formula(*(each.astype(jnp.float32) for each in products))[0].astype(self.dtype)
        return (hidden, hidden8), (saved, slopes)

    def backward(self, backend: Backend, saved: Any, cotangents: Any, dtypes: Operands) -> Operands:
        (of_matmuls, slopes), (dhidden, _) = saved, cotangents
        # A bound spares a pass over the slopes, and e5m2 has range to spare.
        bound, row_axes = amax(dhidden) * reference.largest(FORWARD), dhidden.ndim - 1
        arrays = [dhidden, *(each.values for each in slopes)]
        dys = self._quantized_cotangents(backend, of_matmuls, reference.TimesSlopes(), arrays, bound, row_axes)
        dys = [dy._replace(scale=dy.scale * slope.scale) for dy, slope in zip(dys, slopes, strict=True)]
        wide = [dhidden.astype(jnp.float32) * each.values.astype(jnp.float32) * each.scale for each in slopes]
        cotangents = self._cotangents(backend, of_matmuls, dys, row_axes, dtypes)
        return cotangents._replace(biases=tuple(map(dot.bias_cotangent, wide)), addends=tuple(wide))


def _summing_last(matrix: Quantized, is_last: bool) -> Quantized:
    """Only the layout that a matmul reads. It sums over the last axes of `values`, or else over the first."""
    return matrix._replace(transposed=None) if is_last or matrix.transposed is None else matrix._replace(values=None)


def _matmul(
    backend: Backend,
    a: Any,
    scale: jax.Array,
    b: Quantized,
    summed: int,
    is_last: bool,
    dtype: np.dtype,
    *,
    is_forward: bool = False,
) -> jax.Array:
    """Over so many last axes of a. `is_last` is for b, as in `_summing_last`."""
    values, transposed, _ = _summing_last(b, is_last)
    factors = Factors(a, values if transposed is None else transposed, scale * b.scale)  # type: ignore[arg-type]
    sums_first = transposed is None and not is_last
    return kernels.Matmul(summed, np.dtype(dtype), sums_first, is_forward)(backend, factors)
