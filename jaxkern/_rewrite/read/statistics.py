"""The quantities that losses are polynomials in. Each belongs to a `Source`, or to two."""

from typing import NamedTuple

from jaxkern._rewrite.read.algebra import Quantity
from jaxkern._rewrite.read.polynomial import Polynomial


class Source(NamedTuple):
    """An array over the classes: the logits (0), or the other logits or the probabilities that they meet (1)."""

    array: int
    frozen: bool = False  # Whether it is seen through a `stop_gradient`.


# One number a class. The arguments of "log" and "softmax" are a source, and that of "nonzero" is a quantity.
ELEMENT, LOG, SOFTMAX, NONZERO = "x", "log", "softmax", "nonzero"
ONE_HOT = Polynomial.of(Quantity("one-hot", per_row=False))

# One number a row, of one source: logsumexp(x), x[label], sum(x) and sum(x * log(x)).
LOGSUMEXP, PICKED, SUM, SUM_X_LOG_X = "logsumexp", "picked", "sum", "sum of x log x"
SUM_OF_EXP = "sum of exp"  # For `(source, shift)`, sum(exp(x + shift)).
EXPECTED, DOT = "expected", "dot"  # For `(x, y)`, sum(softmax(x) * y) and sum(x * y).
HAS_CLASS = Quantity("has class", per_row=True)  # Whether the label is a class.


def per_class(name: str, argument: object) -> Polynomial:
    return Polynomial.of(Quantity(name, False, argument))


def per_row(name: str, argument: object) -> Polynomial:
    return Polynomial.of(Quantity(name, True, argument))


def named(form: Polynomial, *names: str) -> list[Quantity]:
    return [each for each in form.quantities if each.name in names]
