"""The scale and bias that a program applies to normalised rows: vectors, or one vector for each example."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_cast, is_narrowing, long_axes
from jaxkern._rewrite.graph.walks import behind, chain, downstream, unbroadcast, unwidened
from jaxkern._rewrite.read.algebra import Quantity, RowAlgebra
from jaxkern._rewrite.read.polynomial import ONE, ZERO, Polynomial


class Affine(NamedTuple):
    """`normalised * scale + bias`. Both are polynomials in operands."""

    scale: Polynomial
    bias: Polynomial

    def arguments(self, arrays: dict[Quantity, jax.Array], shape: tuple[int, ...]) -> dict[str, Any]:
        """A norm's `scale`, `bias` and `scale_offset`, given the operands' arrays and the shape of its x."""
        given = {quantity: as_parameter(array, shape) for quantity, array in arrays.items()}
        wide = {quantity: array.astype(jnp.promote_types(array.dtype, "float32")) for quantity, array in given.items()}

        def evaluated(form: Polynomial) -> jax.Array:
            array = given[form.quantity] if form.quantity else form.evaluate(wide)
            return jnp.broadcast_to(array, (*jnp.shape(array)[:-1], shape[-1]))

        scale, bias = self
        offset = scale.constant_term if (scale - scale.constant_term).quantity else 0.0
        return {
            "scale": None if scale.equals(1) else evaluated(scale - offset),
            "bias": None if bias.equals(0) else evaluated(bias),
            "scale_offset": offset,
        }


class AffineAlgebra(RowAlgebra):
    """Its operands are what a norm takes as parameters."""

    def row_sum(self, product: Polynomial) -> Polynomial:
        raise Mismatch("the normalised rows are summed")

    def allows_axes(self, axes: tuple[int, ...], result: Value) -> bool:
        return is_parameter(axes, result.shape)

    def external_operand(self, source: Value, per_row: bool) -> Polynomial:
        if per_row and source.size > 1:
            raise Mismatch("each row is combined with a number from elsewhere")
        inner, offset = self._without_offset(source, keeps_rounding=True)
        if inner is not source:  # It may have been repeated in between.
            inner, more = self._without_offset(_unrepeated(inner), keeps_rounding=True)
            offset += more
        return self.operand(inner, per_row=False) + offset

    def argument(self, value: Value, result: Value) -> Polynomial:
        if value not in self.known and self.is_full(value):  # A parameter may be repeated before anything else.
            inner, offset = self._without_offset(value, keeps_rounding=False)
            return super().argument(inner, result) + offset
        return super().argument(value, result)

    def _without_offset(self, value: Value, *, keeps_rounding: bool) -> tuple[Value, float]:
        """The value before casts and added constants, and the sum of those. The kernel does both itself, in float32.

        `keeps_rounding` stops at a cast to 16 bits, so that a parameter acts as its 16-bit copy in a frozen model does.
        """

        def goes(node: Node) -> bool:
            if node.name == "add":
                return self.number(node.inputs[1]) is not None and node.inputs[0].shape == node.output.shape
            return is_cast(node) and not (keeps_rounding and is_narrowing(node))

        offsets = (self.number(node.inputs[1]) or 0 for node in chain(value, goes) if node.name == "add")
        return behind(value, goes), sum(offsets)

    def is_modulated(self, affine: Affine) -> bool:
        """Whether it differs between examples."""
        return any(value.size > self.width for value in self.operands_of(affine).values())

    def affine_forms(self, normalised: Polynomial, leading: Polynomial) -> dict[Value, Affine]:
        """The values that scale and shift `normalised`, of which `leading` is a term with coefficient 1."""
        forms = {}
        for value, form in self.known.items():
            groups = form.grouped(lambda quantity: quantity.name != "operand")
            affine = Affine(scale=groups.get(leading, ZERO), bias=groups.get(ONE, ZERO))
            # Rows may have to be regrouped to tell the examples apart.
            fits = value.shape == self.x.shape or (self.is_full(value) and self.is_modulated(affine))
            if fits and affine.scale.terms and form.equals(normalised * affine.scale + affine.bias):
                forms[value] = affine
        return forms

    def last_of(self, forms: dict[Value, Affine]) -> tuple[list[Value], Affine, str | None]:
        """The last values of one form that leave no intermediate behind, and why any later ones do."""
        leak = None
        for last in (value for value in reversed(forms) if unwidened(value) is value):
            results = [value for value in forms if forms[value] == forms[last] and value.aval == last.aval]
            # A result in float32 stands for no copy of it that has been rounded on the way.
            results = [v for v in results if v.dtype.itemsize == 2 or self.roundings[v] == self.roundings[last]]
            results = [value for value in results if not _derives(value, results)]
            if not (why := self.leak(results)):
                return results, forms[last], leak
            leak = why
        raise Mismatch(leak)

    def shape_for(self, parameters: Iterable[Value]) -> tuple[int, ...]:
        return shape_for([value.shape for value in self.known if self.is_full(value)], parameters)


def is_parameter(axes: tuple[int, ...], shape: tuple[int, ...]) -> bool:
    """Whether an operand that varies along these axes is one vector for all rows, or one for each example.

    An operand as large as the array is neither. XLA can fuse what makes it into its reader, and a kernel cannot.
    """
    every = long_axes(shape)
    leading = axes[:-1] == every[: len(axes) - 1] and (len(axes) == 1 or (axes != every and 0 not in shape))
    return axes[-1:] == (len(shape) - 1,) and leading


def shape_for(shapes: Sequence[tuple[int, ...]], parameters: Iterable[Value]) -> tuple[int, ...]:
    """The first of several groupings of the same rows whose leading axes are the examples of every parameter."""
    sizes = {value.size for value in parameters}
    for shape in shapes:
        if all(_example_axes(size, shape) is not None for size in sizes):
            return shape
    raise Mismatch("its parameters divide the rows into examples in different ways")


def as_parameter(array: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """The array as a norm takes it for x of this shape, which comes from `shape_for`. A single number stays one."""
    if not (axes := _example_axes(array.size, shape)):
        return jnp.ravel(array)
    return array.reshape(*shape[:axes], *[1] * (len(shape) - 1 - axes), shape[-1])


def _example_axes(size: int, shape: tuple[int, ...]) -> int | None:
    return next((n for n in range(len(shape)) if size in (1, math.prod(shape[:n]) * shape[-1])), None)


def _unrepeated(parameter: Value) -> Value:
    """What it is broadcast from, if that is still a parameter or one number."""
    (source, axes), every = unbroadcast(parameter), long_axes(parameter.shape)
    return source if not axes or axes == (*every[: len(axes) - 1], every[-1]) else parameter


def _derives(value: Value, others: list[Value]) -> bool:
    """Whether `value` only leads, through casts, to others."""
    ends = downstream(value, lambda user: is_cast(user) and user.output not in others)
    return all(map(is_cast, ends))
