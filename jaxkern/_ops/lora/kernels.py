"""An adapted matmul as one contraction over its width and its rank, in the forward pass and for x's cotangent."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax

from jaxkern._core import dot, partition
from jaxkern._core.backend import Backend
from jaxkern._core.dot import Term
from jaxkern._core.op import Composite, Kernel
from jaxkern._core.signature import Signature
from jaxkern._engines.products import plan
from jaxkern._engines.products.kernel import Inputs, Outputs, map_product
from jaxkern._gpu.card import Target
from jaxkern._ops.lora import plans, thin
from jaxkern._ops.lora.reference import Operands, Options

NAME = "lora"


class Summands(NamedTuple):
    terms: tuple[Term, ...]  # Of one matrix each. The last is the adapters'.
    bias: Any = None  # The first matmul's.


@dataclasses.dataclass(frozen=True)
class Lora(Composite):
    """Returns one result for each matrix."""

    options: Options

    def signature_for(self, operands: Operands) -> Signature:
        columns = [f"Columns{i}" for i in range(len(operands.matrices))]
        matrices = tuple(f"{each} In" if self.options.transposed else f"In {each}" for each in columns)
        adapters = tuple(adapter.axes("In", each) for adapter, each in zip(operands.adapters, columns, strict=True))
        axes = Operands("*rows In", matrices, adapters, tuple(columns))
        return Signature(axes, tuple(f"*rows {each}" for each in columns))

    def obstacle(self, operands: Operands) -> str | None:
        dtype = operands.x.dtype
        return None if dtype.itemsize == 2 else f"it is fused in bfloat16 and float16, and the matmul is of {dtype}"

    def drawback(self, operands: Operands) -> str | None:
        if partition.device_count(operands) > 1:
            return "XLA may split the matmul's sum over devices; inside jax.shard_map it is fused"
        return plan.too_few_rows(math.prod(operands.x.shape[:-1]), max(each.size for each in operands.matrices))

    def reference(self, operands: Operands) -> tuple[jax.Array, ...]:
        return tuple(map(functools.partial(self.options.reference, operands.x), *operands[1:]))

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[Any, Any]:
        (x, matrices, _, biases), adapters = operands, thin.cast(operands.adapters, operands.x.dtype)
        matrices = tuple(each.astype(x.dtype) for each in matrices)
        # A matmul that XLA had merged with its adapter's would be rounded before its bias, and copy its matrix.
        (for_adapters, *xs), transposed = dot.aliases(x, 1 + len(matrices)), self.options.transposed
        reduced, kernel = thin.reduced(for_adapters, adapters), Matmuls(self.options, counted_by_explain=True)
        results = tuple(
            kernel.summed(backend, Term(x, (matrix,)), thin.term([adapter], [own], transposed=transposed), bias=bias)
            for x, matrix, adapter, own, bias in zip(xs, matrices, adapters, reduced, biases, strict=True)
        )
        reads_x = differentiated and (any(differentiated.matrices) or thin.reads_input(differentiated.adapters))
        return results, (x if reads_x else None, matrices, adapters, reduced)

    def backward(self, backend: Backend, saved: Any, cotangents: Any, dtypes: Operands) -> Operands:
        (x, matrices, adapters, reduced), transposed = saved, self.options.transposed
        dys = [None if dy is None else dy.astype(dtypes.x) for dy in cotangents]
        own = thin.cotangents(x, adapters, reduced, dys, transposed=not transposed)
        of_matrix = functools.partial(dot.matrix_cotangent, transposed=transposed)
        triples = zip(dot.aliases(x, len(dys)), dys, dtypes.matrices, strict=True)
        return Operands(
            x=input_cotangent(backend, dys, matrices, own, self.options),
            matrices=tuple(
                None if x is None or dy is None else of_matrix(x, dy, dtype=dtype) for x, dy, dtype in triples
            ),
            adapters=own.adapters,
            biases=tuple(jax.tree.map(dot.bias_cotangent, dys)),
        )


def input_cotangent(
    backend: Backend, dys: thin.Arrays, matrices: Sequence[jax.Array], own: thin.Cotangents, options: Options
) -> jax.Array:
    """Of the array that these matrices and their adapters read."""
    terms = [Term(dy, (matrix,)) for dy, matrix in zip(dys, matrices, strict=True) if dy is not None]
    kernel = Matmuls(Options(not options.transposed, scanned=options.scanned))
    dx = kernel.summed(backend, *terms, own.term) if own.term else kernel.one_by_one(Summands(tuple(terms)))
    return dx if own.masked is None else dx + own.masked


@dataclasses.dataclass(frozen=True)
class Matmuls(Kernel):
    """The sum of `Summands`."""

    options: Options
    counted_by_explain: bool = False  # type: ignore[misc]

    def summed(self, backend: Backend, *terms: Term | None, bias: jax.Array | None = None) -> jax.Array:
        """On several devices a term's sum may be split, which XLA then has to see."""
        given = Summands(tuple(filter(None, terms)), bias)
        is_plain = len(given.terms) == 1 or partition.device_count(given) > 1
        return self.one_by_one(given) if is_plain else self(backend, given)

    def signature_for(self, summands: Summands) -> Signature:
        matrix = "columns In{}" if self.options.transposed else "In{} columns"
        terms = tuple(Term(f"*rows In{i}", matrix.format(i)) for i in range(len(summands.terms)))
        return Signature(Summands(terms, "columns"), "*rows columns")

    def reference(self, summands: Summands) -> jax.Array:
        ((x, (matrix,)), *others), bias = summands
        return self.options.sum(x, matrix, bias, *dot.sums(others, transposed=self.options.transposed))

    def one_by_one(self, summands: Summands) -> jax.Array:
        """cuBLAS adds each matmul to the sum so far."""
        terms, bias = summands
        if self.options.wide and len(terms) > 1:
            return self.reference(summands)
        first, *others = (dot.project(x, matrix, transposed=self.options.transposed) for x, (matrix,) in terms)
        # XLA looks for the matmul on the left.
        return functools.reduce(lambda total, y: y + total, others, dot.add_bias(first, bias))

    def launch(self, target: Target, summands: Summands) -> jax.Array:
        (terms, bias), transposed = summands, self.options.transposed
        x, matrices = terms[0]
        rows, columns = math.prod(x.shape[:-1]), matrices[0].shape[int(not transposed)]
        widths = (each.x.shape[-1] for each in terms[:-1])
        is_slower = any(plans.drawback(rows, width, columns) for width in widths)
        # XLA decides whether a matmul is rounded before its bias, and has to do so as in a model without adapters.
        needs_xla = self.options.wide or bias is not None or target.card.compute_capability != "9.0"
        if needs_xla or (is_slower and not target.interpret):
            return self.one_by_one(summands)
        return map_product(
            lambda products, *_: Outputs(products[0]),
            x,
            matrices,
            Inputs(),
            added=terms[1:],
            transposed=transposed,
            plan=self.plan or plan.plain(columns, x.shape[-1]),
            target=target,
            name="lora",
            scanned=(len(terms) - 1) * self.options.scanned,
        ).elements
