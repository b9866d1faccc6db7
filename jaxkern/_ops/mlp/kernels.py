"""The MLP's two fused matmuls, and the op that puts cuBLAS's plain ones around them.

The forward product stores the hidden layer and its slopes: its derivatives by each of the products that make it. They
take the room that those products would, and leave the backward product nothing to do but multiply by them.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike

from jaxkern._core import dot
from jaxkern._core.backend import Backend
from jaxkern._core.dot import Term
from jaxkern._core.op import Composite, Kernel
from jaxkern._core.signature import Signature
from jaxkern._engines.products import plan
from jaxkern._engines.products.kernel import Groups, Inputs, Outputs, map_product
from jaxkern._gpu.card import Target
from jaxkern._ops.lora import kernels as lora
from jaxkern._ops.lora import thin
from jaxkern._ops.mlp import formulas, plans
from jaxkern._ops.mlp.reference import Operands, Options, with_addends
from jaxkern._ops.ragged import reference as ragged

HIDDEN = "*rows hidden"


class Activated(NamedTuple):
    hidden: Any
    slopes: Any  # One for each matrix, or None.


class ForwardOperands(NamedTuple):
    term: Any
    biases: Any
    added: Any = None  # The `Term` of the adapters, or of the experts' biases.
    addends: Any = None
    groups: Any = None


class BackwardOperands(NamedTuple):
    slopes: Any  # First, so that the devices split the work as they did in the forward pass.
    term: Any  # The cotangent of the MLP's result, and the last matrix.
    adapter: Any = None  # The `Term` of that matrix's adapter.
    addend: Any = None  # The rest of the hidden layer's cotangent: from an adapter with dropout, or any other reader.
    groups: Any = None


class Cotangents(NamedTuple):
    products: Any
    biases: Any


@dataclasses.dataclass(frozen=True)
class Mlp(Composite):
    options: Options
    hidden_sharding: jax.NamedSharding | None = None  # A constraint that the program had on the hidden layer.

    def signature_for(self, operands: Operands) -> Signature:
        axes = Operands(
            x="*rows In",
            matrices=_matrix_axes("In", self.options.first.transposed),
            biases="hidden",
            down=_matrix_axes("out", not self.options.down.transposed),
            down_bias="out",
            adapters=operands.adapters and tuple(each and each.axes("In", "hidden") for each in operands.adapters),
            down_adapter=operands.down_adapter and operands.down_adapter.axes("hidden", "out"),
            addends=HIDDEN,
        )
        return Signature(axes, results=("*rows out", HIDDEN) if self.options.returns_hidden else "*rows out")

    def obstacle(self, operands: Operands) -> str | None:
        return plan.obstacle(operands.x.dtype)

    def drawback(self, operands: Operands) -> str | None:
        *rows, width = operands.x.shape
        hidden, out = operands.down.shape[-2:][:: -1 if self.options.down.transposed else 1]
        drawbacks = (plan.drawback(math.prod(rows), each, hidden, max_width=plans.MAX_WIDTH) for each in (width, out))
        return next(filter(None, drawbacks), None)

    def reference(self, operands: Operands) -> Any:
        return self.options.reference(operands)

    def forward(self, backend: Backend, operands: Operands, differentiated: Operands | None) -> tuple[Any, Any]:
        (x, matrices, biases, down, *_), options = operands.with_matrices_cast(), self.options
        first, last = (thin.cast(each, x.dtype) for each in (operands.each_adapter, [operands.down_adapter]))
        reduced, is_own_slope = thin.reduced(x, first), options.is_own_slope(len(matrices))
        of_adapters = thin.term(first, reduced, transposed=options.first.transposed)
        given = ForwardOperands(Term(x, matrices), biases, of_adapters, operands.addends)
        kernel = Forward(options, bool(differentiated) and not is_own_slope, adapted=any((*first, *last)))
        hidden, slopes = self._constrained(kernel(backend, given))
        for_down, for_adapter = dot.aliases(hidden, 2) if any(last) else (hidden, hidden)
        last_reduced = thin.reduced(for_adapter, last)
        added = thin.term(last, last_reduced, transposed=options.down.transposed)
        y = lora.Matmuls(options.down).summed(backend, Term(for_down, (down,)), added, bias=operands.down_bias)
        results = (y, hidden) if options.returns_hidden else y
        if not differentiated:
            return results, None
        # A frozen matrix needs no input for a gradient.
        x = x if any(differentiated.matrices) or thin.reads_input(differentiated.each_adapter) else None
        kept = hidden if differentiated.down or thin.reads_input([differentiated.down_adapter]) else None
        return results, (
            (x, matrices, first, reduced),
            (hidden,) if is_own_slope else slopes,
            (kept, down, last, last_reduced),
        )

    def backward(self, backend: Backend, saved: Any, cotangents: Any, dtypes: Operands) -> Operands:
        (x, matrices, first, reduced), slopes, (hidden, down, last, last_reduced) = saved
        options = self.options
        dy, dhidden = cotangents if options.returns_hidden else (cotangents, None)
        if dy is None:
            dy = jnp.zeros_like(dot.project(slopes[0], down, transposed=options.down.transposed))
        dy = dy.astype(dtypes.x)
        of_last = thin.cotangents(hidden, last, last_reduced, [dy], transposed=not options.down.transposed)
        kernel = Backward(options, biased=tuple(each is not None for each in dtypes.biases))
        addend = dhidden if of_last.masked is None else with_addends([of_last.masked], [dhidden])[0]
        dproducts, dbiases = kernel(backend, BackwardOperands(slopes, Term(dy, (down,)), of_last.term, addend))
        dproducts = self._constrained(dproducts)
        of_first = thin.cotangents(x, first, reduced, dproducts, transposed=not options.first.transposed)

        def of_matrix(
            x: jax.Array | None, dy: jax.Array, dtype: DTypeLike, transposed: bool = options.first.transposed
        ) -> jax.Array | None:
            return None if x is None else dot.matrix_cotangent(x, dy, transposed=transposed, dtype=dtype)

        return Operands(
            x=lora.input_cotangent(backend, dproducts, matrices, of_first, options.first),
            matrices=tuple(map(of_matrix, dot.aliases(x, len(matrices)), dproducts, dtypes.matrices)),
            biases=dbiases,
            down=of_matrix(hidden, dy, dtypes.down, options.down.transposed),
            down_bias=dot.bias_cotangent(dy),
            adapters=dtypes.adapters and of_first.adapters,
            down_adapter=of_last.adapters[0],
            addends=dtypes.addends and dproducts,
        )

    def _constrained[T](self, arrays: T) -> T:
        return lax.with_sharding_constraint(arrays, self.hidden_sharding) if self.hidden_sharding else arrays


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    """Returns `Activated`."""

    options: Options
    saves_slopes: bool
    adapted: bool = False  # Whether any matrix of the MLP has an adapter.

    @property
    def remark(self) -> str:  # type: ignore[override]
        return "with its adapters" if self.adapted else ""

    def signature_for(self, operands: ForwardOperands) -> Signature:
        term, added = (_term_axes(each, self.options.first.transposed) for each in ("In", "Rank"))
        axes = ForwardOperands(term, "hidden", operands.added and added, HIDDEN)
        return with_groups(Signature(axes, results=HIDDEN), operands.groups)

    def without_unused(self, used: Activated) -> Kernel | None:
        return dataclasses.replace(self, saves_slopes=False) if self.saves_slopes and not any(used.slopes) else None

    def reference(self, operands: ForwardOperands) -> Activated:
        term, biases, added, addends, groups = operands
        products = with_addends(_sums(term, added, groups, transposed=self.options.first.transposed), addends)
        hidden, pullback = jax.vjp(self.options.hidden, *map(dot.add_bias, products, biases))
        slopes = pullback(jnp.ones_like(hidden)) if self.saves_slopes else (None,) * len(products)
        return jax.tree.map(lambda each: each.astype(term.x.dtype), Activated(hidden, slopes))

    def launch(self, target: Target, operands: ForwardOperands) -> Activated:
        def formula(products: list[jax.Array], _: jax.Array, given: Inputs) -> Outputs:
            inputs = with_addends(with_addends(products, given.elements), given.per_column)
            hidden, *slopes = formulas.hidden_and_slopes(self.options.activation, *inputs)
            return Outputs(Activated(hidden, tuple(slopes) if self.saves_slopes else (None,) * len(products)))

        (x, matrices), biases, added, addends, groups = operands
        if groups and not target.runs_barriers:
            return self.reference(operands)
        width, hidden = matrices[0].shape[-2:][:: -1 if self.options.first.transposed else 1]
        return map_product(
            formula,
            x,
            matrices,
            Inputs(elements=addends, per_column=biases),
            added=list(filter(None, [added])),
            groups=groups and Groups(groups.local_offsets()),
            transposed=self.options.first.transposed,
            plan=self.plan or plans.forward(width, hidden, len(matrices), grouped=bool(groups)),
            target=target,
            name="mlp_forward",
            scanned=self.options.first.scanned,
        ).elements


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    """Returns the `Cotangents` of the products before the activation, and of those biases that there are."""

    options: Options
    biased: tuple[bool, ...]

    def signature_for(self, operands: BackwardOperands) -> Signature:
        term, adapter = (_term_axes(each, not self.options.down.transposed) for each in ("Out", "Rank"))
        axes = BackwardOperands(HIDDEN, term, operands.adapter and adapter, HIDDEN)
        return with_groups(Signature(axes, Cotangents(HIDDEN, "hidden")), operands.groups)

    def reference(self, operands: BackwardOperands) -> Cotangents:
        slopes, term, adapter, addend, groups = operands
        (dhidden,) = _sums(term, adapter, groups, transposed=not self.options.down.transposed)
        outputs = self._formula(dhidden, *jax.tree.map(lambda each: each.astype(jnp.float32), (slopes, addend)))
        return Cotangents(
            products=jax.tree.map(lambda each: each.astype(term.x.dtype), outputs.elements),
            biases=jax.tree.map(dot.bias_cotangent, outputs.column_sums),
        )

    def launch(self, target: Target, operands: BackwardOperands) -> Cotangents:
        slopes, (dy, down), adapter, addend, groups = operands
        if groups and not target.runs_barriers:
            return self.reference(operands)
        outputs = map_product(
            lambda products, _, given: self._formula(products[0], *given.elements),
            dy,
            down,
            Inputs(elements=(slopes, addend)),
            added=list(filter(None, [adapter])),
            groups=groups and Groups(groups.local_offsets()),
            transposed=not self.options.down.transposed,
            plan=self.plan or plans.backward(dy.shape[-1], slopes[0].shape[-1], grouped=bool(groups)),
            target=target,
            name="mlp_backward",
            scanned=self.options.down.scanned,
        )
        return Cotangents(outputs.elements, outputs.column_sums)

    def _formula(self, dhidden: jax.Array, slopes: Any, addend: jax.Array | None) -> Outputs:
        dhidden = dhidden if addend is None else dhidden + addend
        if self.options.is_own_slope(len(slopes)):
            products = (jnp.where(slopes[0] > 0, dhidden, 0.0),)
        else:
            products = tuple(dhidden * slope for slope in slopes)  # type: ignore[assignment]
        sums = tuple(each if biased else None for each, biased in zip(products, self.biased, strict=True))
        return Outputs(elements=products, column_sums=sums)


def with_groups(dense: Signature, groups: ragged.Groups | None) -> Signature:
    """The signature for experts, if there are groups. Whatever has no rows gets an axis of those."""
    if not groups:
        return dense
    operands, results = jax.tree.map(
        lambda axes: axes[1:] if axes.startswith("*rows") else f"Groups {axes}", (dense.operands, dense.results)
    )
    return Signature(operands._replace(groups=ragged.Groups("Groups", "Groups", "rows")), results)


def _sums(term: Term, added: Term | None, groups: ragged.Groups | None, *, transposed: bool) -> list[jax.Array]:
    terms = [term, *filter(None, [added])]
    return ragged.Options(transposed).sums(terms, groups) if groups else dot.sums(terms, transposed=transposed)


def _matrix_axes(summed: str, transposed: bool) -> str:
    return f"hidden {summed}" if transposed else f"{summed} hidden"


def _term_axes(summed: str, transposed: bool) -> Term:
    return Term(f"*rows {summed}", _matrix_axes(summed, transposed))
