"""Recognises an activation, and the gate around it, however they are spelled.

Each activation is its input times a curve, such as the sigmoid. The program is read back to its matmuls as a
polynomial in them and in their curves.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxkern._ops.mlp.formulas import TANH_CUBIC, TANH_LINEAR
from jaxkern._rewrite.graph import facts, walks
from jaxkern._rewrite.graph.nodes import Mismatch, Node, Value, is_row_view
from jaxkern._rewrite.read import pointwise
from jaxkern._rewrite.read.polynomial import Polynomial, polynomial

_MAX_TERMS = 16
_OTHER = "it has another activation, or more than an activation and a gate"
_CONSTANTS = (
    TANH_LINEAR,
    2 * TANH_LINEAR,
    TANH_CUBIC,
    TANH_LINEAR * TANH_CUBIC,
    2 * TANH_LINEAR * TANH_CUBIC,
    math.sqrt(0.5),
    math.sqrt(2),
)
_WRITTEN_OUT = 1e-7  # How far a constant that a program gives in decimals may be off.


class Curve(NamedTuple):
    name: str  # The activation's. Or "exp" for exp(-x), or "max" for the step in `maximum(x, 0)`.
    of: Value


class Activated(NamedTuple):
    """`activation(first input)`, times the second if there is one. `nodes` are the equations that work that out."""

    activation: str
    inputs: tuple[Value, ...]
    nodes: list[Node]


def activated(result: Value, is_input: Callable[[Value], object]) -> Activated:
    """What `result` is of the values that `is_input` accepts. Raises `Mismatch` if it is no activation of them."""
    known: dict[Value, Polynomial] = {}

    def is_step(value: Value) -> bool:
        node = value.node
        has_rule = node and (node.name in _RULES or is_row_view(node) or _is_relu(node))
        return bool(has_rule) and facts.number(value) is None and not is_input(value)

    def read(value: Value) -> Polynomial:
        if (number := facts.number(value)) is not None and math.isfinite(number):
            return polynomial(_exact(number, value.dtype))
        if value not in known and not is_input(value):
            if value.node and value.size >= result.size:
                raise Mismatch(f"{value.node.eqn.primitive.name} is applied between its matmuls")
            raise Mismatch("the activation's input is not the result of a matmul alone")
        return known.get(value) or Polynomial.of(value)

    nodes = walks.upstream([result], is_step) if is_step(result) else []
    for node in nodes:
        arguments = list(map(read, node.inputs))
        if not is_row_view(node) and any(x.shape != node.output.shape and facts.number(x) is None for x in node.inputs):
            raise Mismatch("a matmul's result is broadcast")
        known[node.output] = arguments[0] if is_row_view(node) else _RULES.get(node.name, _relu)(node, *arguments)
        if len(known[node.output].terms) > _MAX_TERMS:
            raise Mismatch(_OTHER)
    form = read(result)
    inputs = [each for each in form.quantities if not isinstance(each, Curve)]
    for curve in (each for each in form.quantities if isinstance(each, Curve)):
        once = Polynomial.of(curve.of) * Polynomial.of(curve)
        # `maximum` has half a derivative at zero, so only its square is what the kernel computes.
        formulas = {curve.name: once} if curve.name not in ("exp", "max") else {}
        formulas |= {"relu2": once * once} if curve.name in ("relu", "max") else {}
        factors = [each for each in inputs if each != curve.of]
        for name, activation in formulas.items():
            if len(factors) < 2 and form.equals(math.prod(map(Polynomial.of, factors), start=activation)):
                return Activated(name, (curve.of, *factors), nodes)
    raise Mismatch(_OTHER)


def _exact(number: float, dtype: np.dtype) -> float:
    """The constant of an activation that the number stands for, if any."""
    for each in (sign * constant for constant in _CONSTANTS for sign in (1, -1)):
        if number == float(np.asarray(each).astype(dtype)) or math.isclose(number, each, rel_tol=_WRITTEN_OUT):
            return each
    return number


def _curve(argument: Polynomial, **arguments: Callable[[Polynomial], Polynomial]) -> Polynomial:
    """The curve, one of those named, that has this argument. Negating the argument takes each from c to 1 - c."""
    for value in (each for each in argument.quantities if not isinstance(each, Curve)):
        for name, of in arguments.items():
            curve, expected = Polynomial.of(Curve(name, value)), of(Polynomial.of(value))
            if argument.equals(expected) or argument.equals(expected * -1):
                return curve if argument.equals(expected) else polynomial(1.0) - curve
    raise Mismatch(_OTHER)


def _sigmoid(argument: Polynomial) -> Polynomial:
    return _curve(argument, silu=lambda x: x, gelu=lambda x: (x + x * x * x * TANH_CUBIC) * (2 * TANH_LINEAR))


def _normal_cdf(argument: Polynomial) -> Polynomial:
    """(1 + erf(argument)) / 2."""
    return _curve(argument, gelu_exact=lambda x: x * math.sqrt(0.5))


def _times_curve(name: str, x: Polynomial) -> Polynomial:
    return x * Polynomial.of(_of_input(name, x))


def _of_input(name: str, x: Polynomial) -> Curve:
    if x.quantity is None or isinstance(x.quantity, Curve):
        raise Mismatch(_OTHER)
    return Curve(name, x.quantity)


def _relu(_: Node, x: Polynomial) -> Polynomial:
    return _times_curve("relu", x)


def _maximum(_: Node, a: Polynomial, b: Polynomial) -> Polynomial:
    if 0 not in (a.number, b.number):
        raise Mismatch(_OTHER)
    return _times_curve("max", a + b)


def _divide(_: Node, a: Polynomial, b: Polynomial) -> Polynomial:
    if b.number:
        return a * (1 / b.number)
    if isinstance(curve := (b - 1).quantity, Curve) and curve.name == "exp":
        return a * Polynomial.of(Curve("silu", curve.of))
    raise Mismatch(_OTHER)


def _power(x: Polynomial, exponent: float | None) -> Polynomial:
    if exponent not in (2, 3):
        raise Mismatch(_OTHER)
    return x * x if exponent == 2 else x * x * x


def _is_relu(node: Node) -> bool:
    """Whether it is `jax.nn.relu`, which has a derivative rule and so is one node."""
    return pointwise.library_function(node) == "relu"


_RULES: dict[str, Callable[..., Polynomial]] = {
    "add": lambda _, a, b: a + b,
    "sub": lambda _, a, b: a - b,
    "mul": lambda _, a, b: a * b,
    "neg": lambda _, x: x * -1,
    "div": _divide,
    "max": _maximum,
    "square": lambda _, x: x * x,
    "integer_pow": lambda node, x: _power(x, node.params["y"]),
    "pow": lambda _, x, exponent: _power(x, exponent.number),
    "exp": lambda _, x: Polynomial.of(_of_input("exp", x * -1)),
    "logistic": lambda _, x: _sigmoid(x),
    "tanh": lambda _, x: _sigmoid(x * 2) * 2 - 1,
    "erf": lambda _, x: _normal_cdf(x) * 2 - 1,
    "erfc": lambda _, x: _normal_cdf(x * -1) * 2,
}
