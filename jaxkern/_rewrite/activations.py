"""Recognises an activation, and the gate around it, however they are spelled.

Each activation is its input times a curve, such as the sigmoid. The program is read back to its products as a
polynomial in them and in their curves.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from jaxkern._ops.mlp.formulas import TANH_CUBIC, TANH_LINEAR
from jaxkern._rewrite import facts, sources
from jaxkern._rewrite.nodes import Mismatch, Node, Value, is_cast, is_row_reshape
from jaxkern._rewrite.polynomial import Polynomial, polynomial

_MAX_NODES, _MAX_TERMS = 48, 16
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
    of: Any


class Activated(NamedTuple):
    """`activation(first)`, times the factor if there is one. `nodes` are the equations that work that out."""

    activation: str
    inputs: tuple[Any, ...]
    nodes: list[Node]


def activated(result: Value, leaf: Callable[[Value], Any]) -> Activated:
    """What `result` is of the values that `leaf` has a name for. Raises `Mismatch` if it is no activation of them."""
    reader = _Reader(leaf)
    form = reader.read(result)
    leaves = [each for each in form.quantities if not isinstance(each, Curve)]
    for curve in (each for each in form.quantities if isinstance(each, Curve)):
        once = Polynomial.of(curve.of) * Polynomial.of(curve)
        # `maximum` has half a derivative at zero, so only its square is what the kernel computes.
        known = {curve.name: once} if curve.name not in ("exp", "max") else {}
        known |= {"relu2": once * once} if curve.name in ("relu", "max") else {}
        factors = [each for each in leaves if each != curve.of]
        for name, activation in known.items():
            if len(factors) < 2 and form.equals(math.prod(map(Polynomial.of, factors), start=activation)):
                return Activated(name, (curve.of, *factors), reader.nodes)
    raise Mismatch("it is none of the activations")


class _Reader:
    def __init__(self, leaf: Callable[[Value], Any]) -> None:
        self.leaf, self.nodes = leaf, list[Node]()
        self.known: dict[Value, Polynomial] = {}

    def read(self, value: Value) -> Polynomial:
        if value not in self.known:
            if (number := facts.number(value)) is not None and math.isfinite(number):
                self.known[value] = polynomial(_exact(number, value.dtype))
            elif (name := self.leaf(value)) is not None:
                self.known[value] = Polynomial.of(name)
            elif not value.node or len(self.nodes) > _MAX_NODES:
                raise Mismatch("it is of more than products")
            else:
                self.nodes.append(value.node)
                self.known[value] = self._rule(value.node)
        if len(self.known[value].terms) > _MAX_TERMS:
            raise Mismatch("the arithmetic is too involved to follow")
        return self.known[value]

    def _rule(self, node: Node) -> Polynomial:
        name = node.name
        if is_cast(node) or is_row_reshape(node):
            return self.read(node.inputs[0])
        if name not in _RULES and not _is_relu(node):
            raise Mismatch(f"{name} is part of it")
        if any(x.shape != node.output.shape and facts.number(x) is None for x in node.inputs):
            raise Mismatch("a product is broadcast")
        return _RULES.get(name, _relu)(node, *map(self.read, node.inputs))


def _exact(number: float, dtype: Any) -> float:
    """The constant of an activation that the number stands for, if any."""
    for each in (sign * constant for constant in _CONSTANTS for sign in (1, -1)):
        if number == float(np.asarray(each).astype(dtype)) or math.isclose(number, each, rel_tol=_WRITTEN_OUT):
            return each
    return number


def _curve(argument: Polynomial, **arguments: Callable[[Polynomial], Polynomial]) -> Polynomial:
    """The curve, one of those named, that has this argument. Negating the argument takes each from c to 1 - c."""
    for leaf in (each for each in argument.quantities if not isinstance(each, Curve)):
        for name, of in arguments.items():
            curve, expected = Polynomial.of(Curve(name, leaf)), of(Polynomial.of(leaf))
            if argument.equals(expected) or argument.equals(expected * -1):
                return curve if argument.equals(expected) else polynomial(1.0) - curve
    raise Mismatch("a curve has another argument")


def _sigmoid(argument: Polynomial) -> Polynomial:
    return _curve(argument, silu=lambda x: x, gelu=lambda x: (x + x * x * x * TANH_CUBIC) * (2 * TANH_LINEAR))


def _normal_cdf(argument: Polynomial) -> Polynomial:
    """(1 + erf(argument)) / 2."""
    return _curve(argument, gelu_exact=lambda x: x * math.sqrt(0.5))


def _times_curve(name: str, x: Polynomial) -> Polynomial:
    return x * Polynomial.of(_of_leaf(name, x))


def _of_leaf(name: str, x: Polynomial) -> Curve:
    if x.quantity is None or isinstance(x.quantity, Curve):
        raise Mismatch("a curve has another argument")
    return Curve(name, x.quantity)


def _relu(_: Node, x: Polynomial) -> Polynomial:
    return _times_curve("relu", x)


def _maximum(_: Node, a: Polynomial, b: Polynomial) -> Polynomial:
    if 0 not in (a.number, b.number):
        raise Mismatch("it is clipped")
    return _times_curve("max", a + b)


def _divide(_: Node, a: Polynomial, b: Polynomial) -> Polynomial:
    if b.number:
        return a * (1 / b.number)
    if isinstance(curve := (b - 1).quantity, Curve) and curve.name == "exp":
        return a * Polynomial.of(Curve("silu", curve.of))
    raise Mismatch("it divides by an array")


def _power(x: Polynomial, exponent: float | None) -> Polynomial:
    if exponent not in (2, 3):
        raise Mismatch("it has another power")
    return x * x if exponent == 2 else x * x * x


def _is_relu(node: Node) -> bool:
    """Whether it is `jax.nn.relu`, which has a derivative rule and so is one node."""
    if node.name != "custom_jvp_call":
        return False
    body = node.params["call_jaxpr"]
    return body.debug_info.func_name == "relu" and not sources.is_users_function(body)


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
    "exp": lambda _, x: Polynomial.of(_of_leaf("exp", x * -1)),
    "logistic": lambda _, x: _sigmoid(x),
    "tanh": lambda _, x: _sigmoid(x * 2) * 2 - 1,
    "erf": lambda _, x: _normal_cdf(x) * 2 - 1,
    "erfc": lambda _, x: _normal_cdf(x * -1) * 2,
}
