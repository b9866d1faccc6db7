"""Polynomials in named quantities. Expressions that differ only in how they are spelled have the same one."""

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

type Monomial = frozenset[tuple[Hashable, float]]  # Each quantity with its exponent.

_ROUNDING = 1e-9  # Of float64 arithmetic on the coefficients. It is far below float32's own.


@dataclasses.dataclass(frozen=True)
class Polynomial:
    terms: frozenset[tuple[Monomial, float]] = frozenset()  # Each with its coefficient.

    @classmethod
    def of(cls, quantity: Hashable, exponent: float = 1) -> "Polynomial":
        return cls(frozenset({(frozenset({(quantity, exponent)}), 1.0)}))

    @classmethod
    def sum(cls, terms: Iterable[tuple[Iterable[tuple[Hashable, float]], float]]) -> "Polynomial":
        """Of terms that may repeat, and may each name a quantity several times."""
        parts = collections.defaultdict(list)
        for factors, coefficient in terms:
            exponents: dict[Hashable, float] = {}
            for quantity, exponent in factors:
                exponents[quantity] = exponents.get(quantity, 0) + exponent
            parts[frozenset(each for each in exponents.items() if each[1])].append(coefficient)
        totals = {monomial: math.fsum(each) for monomial, each in parts.items()}
        return cls(
            frozenset(each for each in totals.items() if abs(each[1]) > _ROUNDING * max(map(abs, parts[each[0]])))
        )

    def __add__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial.sum([*self.terms, *polynomial(other).terms])

    def __sub__(self, other: "Polynomial | float") -> "Polynomial":
        return self + polynomial(other) * -1

    def __mul__(self, other: "Polynomial | float") -> "Polynomial":
        return Polynomial.sum(([*a, *b], c * d) for a, c in self.terms for b, d in polynomial(other).terms)

    def equals(self, other: "Polynomial | float") -> bool:
        return not (self - other).terms

    @property
    def quantities(self) -> set[Any]:
        return {quantity for monomial, _ in self.terms for quantity, _ in monomial}

    @property
    def is_polynomial(self) -> bool:
        """Whether it divides by no quantity."""
        return all(exponent > 0 for monomial, _ in self.terms for _, exponent in monomial)

    @property
    def constant_term(self) -> float:
        return dict(self.terms).get(frozenset(), 0.0)

    @property
    def number(self) -> float | None:
        return None if self.quantities else self.constant_term

    @property
    def quantity(self) -> Any:
        """The quantity that it equals, if it is no more than that."""
        return next((each for each in self.quantities if self.equals(Polynomial.of(each))), None)

    def grouped(self, chosen: Callable[[Any], bool]) -> "dict[Polynomial, Polynomial]":
        """For each product of chosen quantities, what it is multiplied by."""
        groups = collections.defaultdict(list)
        for monomial, coefficient in self.terms:
            inside = frozenset(factor for factor in monomial if chosen(factor[0]))
            groups[inside].append((monomial - inside, coefficient))
        return {Polynomial.sum([(inside, 1.0)]): Polynomial.sum(rest) for inside, rest in groups.items()}

    def substitute(self, values: "dict[Any, Polynomial | float]") -> "Polynomial":
        """For quantities whose exponents are whole numbers."""
        total = ZERO
        for monomial, coefficient in self.terms:
            factors = (values.get(q, Polynomial.of(q)) for q, exponent in monomial for _ in range(int(exponent)))
            total += math.prod(map(polynomial, factors), start=polynomial(coefficient))
        return total

    def evaluate(self, arrays: dict[Any, Any]) -> Any:
        """Its value, with the operations in the order of `arrays` so that every process builds the same program."""
        order = list(arrays)
        terms = sorted((sorted((order.index(q), int(n)) for q, n in factors), c) for factors, c in self.terms)
        total: Any = None
        for factors, coefficient in terms:
            term: Any = None if math.isclose(coefficient, 1, rel_tol=_ROUNDING) and factors else coefficient
            for index, exponent in factors:
                for _ in range(exponent):
                    term = arrays[order[index]] if term is None else term * arrays[order[index]]
            total = term if total is None else total + term
        return 0.0 if total is None else total


def polynomial(value: Polynomial | float) -> Polynomial:
    return value if isinstance(value, Polynomial) else Polynomial.sum([((), value)])


ZERO, ONE = polynomial(0.0), polynomial(1.0)
