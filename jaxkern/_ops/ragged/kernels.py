"""The two ragged matmuls, and the op whose passes they are. They run on the products engine, or on cuBLAS."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxkern._core.backend import Backend, requested
from jaxkern._core.dot import Term
from jaxkern._core.op import Composite, Op
from jaxkern._core.signature import Signature
from jaxkern._engines.products import kernel as engine
from jaxkern._engines.products import plan
from jaxkern._gpu.card import Target
from jaxkern._ops.ragged import blocks, plans
from jaxkern._ops.ragged.reference import Groups, Operands, Options

_GROUPS = Groups("groups", "groups", "rows")
_MIN_GROUPS, _MIN_MASKED_WORK = 3, 1 << 30  # Below either, a masked matmul for each group beats cuBLAS on blocks.


class MatmulOperands(NamedTuple):
    terms: tuple[Term, ...]  # Of one matrix each.
    groups: Groups


class CotangentOperands(NamedTuple):
    x: Any
    dy: Any
    groups: Groups


def best(options: Options, dtype: DTypeLike, backend: Backend | None) -> "RaggedDot":
    """The op to apply to operands of this dtype."""
    return RaggedDot(options, in_blocks=requested(backend) == "auto" and bool(plan.obstacle(dtype)))


def _matrix_axes(summed: str, columns: str, transposed: bool) -> str:
    return f"groups {columns} {summed}" if transposed else f"groups {summed} {columns}"


@dataclasses.dataclass(frozen=True)
class _Ragged(Op):
    options: Options
    in_blocks: bool = False
    scanned: int = 0  # How many of its first matrices are a scan's slices of a stack.
    counted_by_explain: bool = False  # type: ignore[misc]

    @property
    def remark(self) -> str:  # type: ignore[override]
        return "cuBLAS on blocks of rows" if self.in_blocks else ""

    def obstacle(self, operands: Operands | CotangentOperands) -> str | None:
        return None if self.in_blocks else plan.obstacle(operands.x.dtype)

    def drawback(self, operands: Operands | CotangentOperands) -> str | None:
        (x, other, _), count = operands, len(operands.groups.ends)
        columns = other.shape[1 if self.options.transposed else -1]
        if self.in_blocks and (count < _MIN_GROUPS or count * x.size * columns < _MIN_MASKED_WORK):
            return f"{plan.obstacle(x.dtype)}; with so few groups or rows, cuBLAS gains nothing on blocks"
        return None

    def _on_engine(self, target: Target, terms: tuple[Term, ...], groups: engine.Groups, **options: Any) -> jax.Array:
        (x, matrices), *added = terms
        dtype = self.options.dtype or x.dtype
        return engine.map_product(
            lambda products, *_: engine.Outputs(products[0]),
            x,
            matrices,
            engine.Inputs(),
            added=added,
            groups=groups,
            dtype=dtype if dtype == x.dtype else jnp.float32,
            target=target,
            scanned=self.scanned,
            **options,
        ).elements.astype(dtype)


@dataclasses.dataclass(frozen=True)
class RaggedDot(_Ragged, Composite):
    def signature_for(self, operands: Operands) -> Signature:
        return Signature(Operands("rows in", _matrix_axes("in", "out", self.options.transposed), _GROUPS), "rows out")

    def reference(self, operands: Operands) -> jax.Array:
        return self.options.reference(operands)

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[jax.Array, Any]:
        x, matrix, groups = operands._replace(matrix=operands.matrix.astype(operands.x.dtype))
        kernel = Matmul(self.options, self.in_blocks, self.scanned, counted_by_explain=True)
        y = kernel(backend, MatmulOperands((Term(x, (matrix,)),), groups))
        if not differentiated:
            return y, None
        return y, Operands(x if differentiated.matrix else None, matrix if differentiated.x else None, groups)

    def backward(self, backend: Backend, saved: Operands, dy: jax.Array, dtypes: Operands) -> Operands:
        (x, matrix, groups), dy = saved, dy.astype(dtypes.x)
        options = dataclasses.replace(self.options, dtype=None)
        for_x = Matmul(dataclasses.replace(options, transposed=not options.transposed), self.in_blocks, self.scanned)
        for_matrix = MatrixCotangent(dataclasses.replace(options, dtype=dtypes.matrix), self.in_blocks)
        return Operands(
            x=None if matrix is None else for_x(backend, MatmulOperands((Term(dy, (matrix,)),), groups)),
            matrix=None if x is None else for_matrix(backend, CotangentOperands(x, dy, groups)),
            groups=Groups(None, None, None),
        )


@dataclasses.dataclass(frozen=True)
class Matmul(_Ragged):
    """The sum of the terms."""

    def signature_for(self, operands: MatmulOperands) -> Signature:
        # A split sum is added up over devices, which would count the other terms several times.
        summed = ["in"] if len(operands.terms) == 1 else [f"In{i}" for i in range(len(operands.terms))]
        terms = tuple(Term(f"rows {each}", _matrix_axes(each, "out", self.options.transposed)) for each in summed)
        return Signature(MatmulOperands(terms, _GROUPS), "rows out")

    def reference(self, operands: MatmulOperands) -> jax.Array:
        (total,) = self.options.sums(*operands)
        return total.astype(self.options.dtype or operands.terms[0].x.dtype)

    def launch(self, target: Target, operands: MatmulOperands) -> jax.Array:
        (terms, groups), transposed = operands, self.options.transposed
        (rows, width), offsets = terms[0].x.shape, groups.local_offsets()
        if groups.are_even:  # cuBLAS adds each matmul to the sum so far.
            results = (self.options.reference(Operands(x, matrix, groups)) for x, (matrix,) in terms)
            return functools.reduce(lambda total, y: y + total, results)
        if self.in_blocks:
            return blocks.switch(offsets, rows, lambda placed: placed.matmul(self.options, terms))
        if not target.runs_barriers:
            return self.reference(operands)
        own_plan = self.plan or plans.matmul(
            rows // len(groups.ends), width, terms[0].matrices[0].shape[1 if transposed else 2]
        )
        settings = {"transposed": transposed, "plan": own_plan, "name": "ragged_dot"}
        return self._on_engine(target, terms, engine.Groups(offsets), **settings)


@dataclasses.dataclass(frozen=True)
class MatrixCotangent(_Ragged):
    def signature_for(self, operands: CotangentOperands) -> Signature:
        matrix = _matrix_axes("in", "out", self.options.transposed)
        return Signature(CotangentOperands("rows in", "rows out", _GROUPS), matrix)

    def reference(self, operands: CotangentOperands) -> jax.Array:
        return self.options.matrix_cotangent(*operands)

    def launch(self, target: Target, operands: CotangentOperands) -> jax.Array:
        x, dy, groups = operands
        offsets = groups.local_offsets()
        if self.in_blocks:
            return blocks.switch(offsets, len(x), lambda placed: placed.matrix_cotangent(self.options, x, dy))
        if groups.are_even or not target.runs_barriers:
            return self.reference(operands)
        left, right = (dy, x) if self.options.transposed else (x, dy)
        own_plan = self.plan or plan.plain(right.shape[1])
        settings = {"transposed": False, "plan": own_plan, "name": "ragged_dot_dmatrix"}
        return self._on_engine(target, (Term(left, (right,)),), engine.Groups(offsets, contracted=True), **settings)
