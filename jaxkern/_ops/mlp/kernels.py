"""The MLP's two fused matmuls, and the op that puts cuBLAS's plain ones around them.

The forward product stores the hidden layer and its slopes: its derivatives by each of the products that make it. They
take the room that those products would, and leave the backward product nothing to do but multiply by them.
"""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxkern._core import dot, partition
from jaxkern._core.backend import Backend
from jaxkern._core.op import Composite, Kernel
from jaxkern._core.signature import Signature
from jaxkern._engines.products import plan
from jaxkern._engines.products.kernel import Inputs, Outputs, map_product
from jaxkern._gpu.card import Target
from jaxkern._ops.mlp import formulas, plans
from jaxkern._ops.mlp.reference import Operands, Options

HIDDEN = "*rows hidden"


class Activated(NamedTuple):
    hidden: Any
    slopes: Any  # One for each matrix, or None.


class BackwardOperands(NamedTuple):
    slopes: Any  # First, so that the devices split the work as they did in the forward pass.
    dy: Any
    down: Any


class Cotangents(NamedTuple):
    products: Any
    biases: Any


@dataclasses.dataclass(frozen=True)
class Mlp(Composite):
    options: Options
    hidden_sharding: jax.NamedSharding | None = None  # A constraint that the program had on the hidden layer.

    def signature_for(self, operands: Operands) -> Signature:
        down = "out hidden" if self.options.down_transposed else "hidden out"
        return Signature(_forward_axes(self.options)._replace(down=down), results="*rows out")

    def obstacle(self, operands: Operands) -> str | None:
        return plan.obstacle(operands.x.dtype)

    def drawback(self, operands: Operands) -> str | None:
        *rows, width = operands.x.shape
        hidden, out = operands.down.shape[:: -1 if self.options.down_transposed else 1]
        drawbacks = (plan.drawback(math.prod(rows), each, hidden, max_width=plans.MAX_WIDTH) for each in (width, out))
        return next(filter(None, drawbacks), None)

    def reference(self, operands: Operands) -> jax.Array:
        return self.options.reference(operands)

    def forward(self, backend: Backend, operands: Operands, differentiated: Any) -> tuple[jax.Array, Any]:
        saves = differentiated is not None and not _is_own_slope(self.options, operands.matrices)
        activated = self._constrained(Forward(self.options, saves)(backend, operands._replace(down=None)))
        y = dot.project(activated.hidden, operands.down, transposed=self.options.down_transposed)
        return y, (operands._replace(biases=None), activated)

    def backward(self, backend: Backend, saved: Any, dy: jax.Array, dtypes: Operands) -> Operands:
        ((x, matrices, _, down), (hidden, slopes)), options = saved, self.options
        slopes = (hidden,) if _is_own_slope(options, matrices) else slopes
        kernel = Backward(options, biased=tuple(each is not None for each in dtypes.biases))
        dproducts, dbiases = kernel(backend, BackwardOperands(slopes, dy, down))
        dproducts = self._constrained(dproducts)
        dxs = [dot.project(*pair, transposed=not options.transposed) for pair in zip(dproducts, matrices, strict=True)]
        # XLA would merge products that share x, and copy their other operands side by side to do so.
        # On several devices, each alias of x might be gathered by itself.
        xs = (x,) * len(matrices)
        pairs = zip(xs if partition.device_count(x) > 1 else lax.optimization_barrier(xs), dproducts, strict=True)
        return Operands(
            x=functools.reduce(lax.add, dxs),
            matrices=tuple(dot.matrix_cotangent(*pair, transposed=options.transposed, dtype=x.dtype) for pair in pairs),
            biases=dbiases,
            down=dot.matrix_cotangent(hidden, dy, transposed=options.down_transposed, dtype=x.dtype),
        )

    def _constrained[T](self, arrays: T) -> T:
        return lax.with_sharding_constraint(arrays, self.hidden_sharding) if self.hidden_sharding else arrays


@dataclasses.dataclass(frozen=True)
class Forward(Kernel):
    """Takes the operands without `down`, and returns `Activated`."""

    options: Options
    saves_slopes: bool

    def signature_for(self, operands: Operands) -> Signature:
        return Signature(_forward_axes(self.options), results=HIDDEN)

    def without_unused(self, used: Activated) -> Kernel | None:
        return dataclasses.replace(self, saves_slopes=False) if self.saves_slopes and not any(used.slopes) else None

    def reference(self, operands: Operands) -> Activated:
        hidden, pullback = jax.vjp(self.options.hidden, *self.options.products(*operands[:3], jnp.float32))
        slopes = pullback(jnp.ones_like(hidden)) if self.saves_slopes else (None,) * len(operands.matrices)
        return jax.tree.map(lambda each: each.astype(operands.x.dtype), Activated(hidden, slopes))

    def launch(self, target: Target, operands: Operands) -> Activated:
        def formula(products: list[jax.Array], _: jax.Array, given: Inputs) -> Outputs:
            first, *factor = (y if b is None else y + b for y, b in zip(products, given.per_column, strict=True))
            y, slope = formulas.WITH_SLOPE[self.options.activation](first)
            result = Activated(y * factor[0], (slope * factor[0], y)) if factor else Activated(y, (slope,))
            return Outputs(result if self.saves_slopes else result._replace(slopes=(None,) * len(products)))

        width, hidden = operands.matrices[0].shape[:: -1 if self.options.transposed else 1]
        return map_product(
            formula,
            operands.x,
            operands.matrices,
            Inputs(per_column=operands.biases),
            transposed=self.options.transposed,
            plan=self.plan or plans.forward(width, hidden, len(operands.matrices)),
            target=target,
            name="mlp_forward",
        ).elements


@dataclasses.dataclass(frozen=True)
class Backward(Kernel):
    """Returns the `Cotangents` of the products before the activation, and of those biases that there are."""

    options: Options
    biased: tuple[bool, ...]

    def signature_for(self, operands: BackwardOperands) -> Signature:
        down = "Out hidden" if self.options.down_transposed else "hidden Out"
        return Signature(BackwardOperands(HIDDEN, "*rows Out", down), Cotangents(HIDDEN, "hidden"))

    def reference(self, operands: BackwardOperands) -> Cotangents:
        slopes, dy, down = operands
        dhidden = dot.project(dy, down, transposed=not self.options.down_transposed, dtype=jnp.float32)
        outputs = self._formula(dhidden, [each.astype(jnp.float32) for each in slopes])
        return Cotangents(
            products=jax.tree.map(lambda each: each.astype(dy.dtype), outputs.elements),
            biases=jax.tree.map(lambda each: jnp.sum(each, tuple(range(each.ndim - 1))), outputs.column_sums),
        )

    def launch(self, target: Target, operands: BackwardOperands) -> Cotangents:
        outputs = map_product(
            lambda products, _, given: self._formula(products[0], given.elements),
            operands.dy,
            [operands.down],
            Inputs(elements=operands.slopes),
            transposed=not self.options.down_transposed,
            plan=self.plan or plans.backward(operands.dy.shape[-1], operands.slopes[0].shape[-1]),
            target=target,
            name="mlp_backward",
        )
        return Cotangents(outputs.elements, outputs.column_sums)

    def _formula(self, dhidden: jax.Array, slopes: Any) -> Outputs:
        if _is_own_slope(self.options, slopes):
            products = (jnp.where(slopes[0] > 0, dhidden, 0.0),)
        else:
            products = tuple(dhidden * slope for slope in slopes)  # type: ignore[assignment]
        sums = tuple(each if biased else None for each, biased in zip(products, self.biased, strict=True))
        return Outputs(elements=products, column_sums=sums)


def _forward_axes(options: Options) -> Operands:
    return Operands("*rows In", "hidden In" if options.transposed else "In hidden", "hidden", down=None)


def _is_own_slope(options: Options, matrices: Any) -> bool:
    """ReLU's derivative is `hidden > 0`, so none is saved."""
    return options.activation == "relu" and len(matrices) == 1
