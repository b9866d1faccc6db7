"""RMSNorm and LayerNorm in plain jnp. The search starts at a root of a sum."""

from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._ops.norm.kernels import Norm
from jaxkern._ops.norm.reference import checked
from jaxkern._rewrite import facts
from jaxkern._rewrite.affine import Affine, AffineAlgebra
from jaxkern._rewrite.algebra import Quantity, X, is_row_product
from jaxkern._rewrite.graph import Graph, kernel
from jaxkern._rewrite.nodes import (
    ELEMENTWISE,
    RESHAPES,
    Mismatch,
    NearMiss,
    Node,
    Value,
    long_axes,
    readers,
    unbroadcast,
    unwidened,
)
from jaxkern._rewrite.polynomial import ZERO, Polynomial

MEAN, MEAN_SQUARE = (Polynomial.of(Quantity(name, per_row=True)) for name in ("mean", "mean square"))
SPREADS = {False: MEAN_SQUARE, True: MEAN_SQUARE - MEAN * MEAN}  # Without and with centring.
_MIN_EPSILON = 1e-25  # On a row of zeros, the root's derivative is epsilon ** -1.5.
_OTHER_ROOT = "the root is not of a mean square or a variance, plus epsilon"
_MODULATED_APART = (
    "its result is scaled for each example more than once, or along other axes than the leading ones. "
    "XLA fuses that with the norm; a kernel takes one scale, such as (B, 1, D) for x of shape (B, T, D)"
)


class Spread(NamedTuple):
    """The mean square or the variance, plus epsilon."""

    centre: bool
    epsilon: float


class NormAlgebra(AffineAlgebra):
    def row_sum(self, product: Polynomial) -> Polynomial:
        if product not in (X, X * X):
            raise Mismatch("the sum is not of the input or its square")
        return (MEAN if product == X else MEAN_SQUARE) * self.width

    def power(self, base: Polynomial, exponent: float) -> Polynomial:
        if base.number is not None or (exponent in (1, 2) and not _spreads(base)):
            return super().power(base, exponent)
        coefficient, spread, inner = _as_power_of_spread(base)
        if inner * exponent == 1:
            return (SPREADS[spread.centre] + spread.epsilon) * coefficient**exponent
        return Polynomial.of(Quantity("spread", True, spread), inner * exponent) * coefficient**exponent

    def rule(self, node: Node) -> Polynomial:
        if node.name == "abs" and all(map(_squares, node.output.users)):
            return self.arguments(node)[0]
        if node.name == "max":  # A variance is clamped against its own rounding errors.
            for a, b in (arguments := self.arguments(node), arguments[::-1]):
                if b.equals(0) and _as_power_of_spread(a):
                    return a
            raise Mismatch("a statistic is clamped, where the kernel would add epsilon")
        if node.name == "select_n" and (which := facts.number(node.inputs[0])) is not None:  # As in `jnp.var`.
            return self.argument(node.inputs[1 + int(which)], node.output)
        return super().rule(node)


def rewrite(graph: Graph, root: Node) -> None:
    if root.name not in ("rsqrt", "sqrt", "pow") or not (path := _path_to_input(root)):
        return
    algebras = [NormAlgebra(x) for x in _candidates(path)]
    # A LayerNorm is also an RMSNorm of the centred input, so it has to be tried first.
    algebras.sort(key=lambda each: not any(spread.centre for spread in _spreads(each.known.get(root.output, ZERO))))
    reasons: list[tuple[bool, int, NearMiss]] = []
    for algebra in algebras:
        try:
            return _replace(graph, algebra, root, path)
        except NearMiss as miss:
            reasons.append((root.output not in algebra.known, len(reasons), miss))
    if reasons:
        raise min(reasons)[-1]


def _replace(graph: Graph, algebra: NormAlgebra, root: Node, path: list[Node]) -> None:
    x, known = algebra.x, algebra.known
    spread = next(iter(_spreads(known.get(root.output, ZERO))), None)
    subtracts = any(node.name == "sub" for node in path)
    name = "layer_norm" if (spread.centre if spread else subtracts and MEAN in known.values()) else "rms_norm"
    try:
        if spread is None:
            raise Mismatch(next((why for node, why in algebra.failures.items() if node in path), _OTHER_ROOT))
        results, affine = _results(algebra, spread, root)
        if 0 < spread.epsilon < _MIN_EPSILON:
            raise Mismatch(f"epsilon comes to {spread.epsilon:.2g} beside the mean square, too little for float32")
        if not algebra.is_modulated(affine) and all(_modulates(user) for value in results for user in readers(value)):
            raise Mismatch(_MODULATED_APART)
        operands = algebra.operands_of(affine)
        shape = algebra.shape_for(operands.values())

        def replacement(x: jax.Array, arrays: list[jax.Array]) -> list[jax.Array]:
            arguments = affine.arguments(dict(zip(operands, arrays, strict=True)), shape)
            options, given = checked(x.reshape(shape), **arguments, **spread._asdict(), dtype=results[0].dtype)
            return [kernel(Norm(options), name, given).y] * len(results)

        graph.replace(results, replacement, unwidened(x), list(operands.values()), at=root)
    except Mismatch as mismatch:
        raise NearMiss(name, str(mismatch)) from None


def _results(algebra: NormAlgebra, spread: Spread, root: Node) -> tuple[list[Value], Affine]:
    """The last values that are `normalised * scale + bias` and leave no intermediate behind, with scale and bias."""
    inverse_root = Polynomial.of(Quantity("spread", True, spread), -0.5)
    forms = algebra.affine_forms((X - MEAN if spread.centre else X) * inverse_root, leading=X * inverse_root)
    # Another norm of the same input is found from its own root, unless it has the same scale and bias too.
    after_root = {root.output}
    for value in algebra.known:
        if value.node and not after_root.isdisjoint(value.node.inputs):
            after_root.add(value)
    own = {value: form for value, form in forms.items() if value in after_root}
    forms = {value: form for value, form in forms.items() if value not in own and form in own.values()} | own
    if not forms:
        stopped = (node for node in algebra.failures if node.name != "end")
        after = (
            algebra.failures[node] for node in stopped if any(_spreads(algebra.known.get(x, ZERO)) for x in node.inputs)
        )
        raise Mismatch(next(after, "the root does not divide the input whose squares it sums"))
    # Either the root is of a true mean, or something later makes up for it. Else this only looks like a norm.
    true_mean = any(form.equals(SPREADS[spread.centre] + spread.epsilon) for form in algebra.known.values())
    if not true_mean and not any(all(abs(c - 1) < 1e-9 for _, c in scale.terms) for scale, _ in forms.values()):
        raise Mismatch(f"the sum of squares is not divided by the row's length, {algebra.width}")
    if not spread.centre and (node := unwidened(algebra.x).made_by("sub")) and node.inputs[1].shape[-1:] == (1,):
        raise Mismatch("what is subtracted from each row is not simply its mean")
    return algebra.last_of(forms)


def _as_power_of_spread(form: Polynomial) -> tuple[float, Spread, float]:
    """`form` as `coefficient * spread ** exponent`, with a positive coefficient."""
    if _spreads(form):
        (monomial, coefficient), *others = form.terms
        if others and form.constant_term:
            raise Mismatch("epsilon is added outside the root")
        if not others and len(monomial) == 1 and coefficient > 0:
            ((quantity, exponent),) = monomial
            return coefficient, quantity.argument, exponent  # type: ignore[attr-defined]
    elif any(quantity.name == "operand" for quantity in form.quantities):
        raise Mismatch("epsilon is not a constant; make it a Python number or a static argument")
    coefficient = form.grouped(lambda _: True).get(MEAN_SQUARE, ZERO).constant_term
    for centre, spread in SPREADS.items():
        if coefficient > 0 and form.constant_term >= 0 and form.equals(spread * coefficient + form.constant_term):
            return coefficient, Spread(centre, form.constant_term / coefficient), 1
    raise Mismatch(_OTHER_ROOT)


def _spreads(form: Polynomial) -> list[Spread]:
    return [quantity.argument for quantity in form.quantities if quantity.name == "spread"]


def _squares(node: Node) -> bool:
    if node.name in ("mul", "pow"):
        return node.inputs[0] is node.inputs[1] if node.name == "mul" else facts.number(node.inputs[1]) == 2
    return node.name == "square" or (node.name == "integer_pow" and node.params["y"] == 2)


def _modulates(node: Node) -> bool:
    """Whether it multiplies by a factor that varies along the rows, and over some of the other axes but not all."""
    every = long_axes(node.output.shape) if node.name == "mul" else ()
    varying = (unbroadcast(value)[1] for value in node.inputs if every)
    return any(1 < len(axes) < len(every) and axes[-1] == every[-1] and axes[0] == every[0] for axes in varying)


def _path_to_input(root: Node) -> list[Node]:
    """The nodes from the root back to sums of squares, and a few before those. Empty if there is no such sum."""
    path: list[Node] = []
    pending, sums = [(root, 0)], []
    while pending and len(path) < 48:
        node, after_sum = pending.pop(0)
        is_sum = node.name == "reduce_sum" or (node.name == "dot_general" and is_row_product(node))
        if node in path or after_sum > 5 or not (is_sum or node.name in ELEMENTWISE or node.name in RESHAPES):
            continue
        path.append(node)
        sums += [node] if is_sum and not after_sum else []
        depth = after_sum + 1 if is_sum or after_sum else 0
        pending += [(x.node, depth) for x in node.inputs if x.node and x.constant is None]
    multiplies = any(node.name in ("mul", "dot_general") or _squares(node) for node in path[1:])
    shapes = {node.inputs[0].shape for node in sums}
    # The global norm of a tree, or of one matrix, is no near miss.
    is_global = root.output.size == 1 and any(len(long_axes(shape)) != 1 for shape in shapes)
    return path if multiplies and len(shapes) == 1 and len(sums) <= 4 and not is_global else []


def _candidates(path: list[Node]) -> Iterator[Value]:
    """The arrays that the sums could be of, the nearest first."""
    shape = next(node.inputs[0].shape for node in path if node.name in ("reduce_sum", "dot_general"))
    values = (unwidened(x) for node in path for x in node.inputs if x.shape == shape and x.constant is None)
    for value in dict.fromkeys(values if shape and shape[-1] > 1 else ()):
        if jnp.issubdtype(value.dtype, jnp.floating) and not (value.node and _squares(value.node)):
            yield value
