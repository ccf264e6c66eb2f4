"""Symbolic sizes: polynomials with integer coefficients, in sizes known only at run time."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

Kind = Literal["axis", "element", "min", "max", "broadcast", "quotient", "floor"]


@dataclass(frozen=True, eq=False)
class Symbol:
    """One unknown, with the way to compute it.

    An "axis" is (value, axis) and an "element" is (value, flat index). The other kinds are
    functions of sizes; a "quotient" is a division known to leave no remainder.
    """

    age: int  # the order in which symbols were first met
    kind: Kind
    arguments: tuple[Any, ...]
    natural: bool  # never negative
    depth: int = 0
    label: str | None = None  # for an input's axis: the name that the model gives it, or ""

    def __repr__(self) -> str:
        return self.label or f"{self.kind}{self.arguments if self.depth else self.age}"


Monomial: TypeAlias = tuple[Symbol, ...]


@dataclass(frozen=True)
class Polynomial:
    """Never a constant: arithmetic gives a plain int then. Equal means equal in every run."""

    terms: tuple[tuple[Monomial, int], ...]

    def __add__(self, other: Size) -> Size:
        return collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Size) -> Size:
        return collect((a + b, x * y) for a, x in self.terms for b, y in terms_of(other))

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    __radd__ = __add__
    __rmul__ = __mul__

    def __repr__(self) -> str:
        return "+".join("*".join(map(repr, m if c == 1 and m else (c, *m))) for m, c in self.terms)


Size: TypeAlias = int | Polynomial
Shape: TypeAlias = tuple[Size, ...]


def terms_of(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Polynomial):
        return size.terms
    return (((), int(size)),) if size else ()


def collect(terms: Iterable[tuple[Monomial, int]]) -> Size:
    totals: Counter[Monomial] = Counter()
    for monomial, coefficient in terms:
        totals[tuple(sorted(monomial, key=lambda symbol: symbol.age))] += coefficient
    kept = [term for term in totals.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return totals[()]
    kept.sort(key=lambda term: (len(term[0]), [symbol.age for symbol in term[0]]), reverse=True)
    return Polynomial(tuple(kept))


def size_of(symbol: Symbol) -> Polynomial:
    return Polynomial((((symbol,), 1),))


def symbol_of(size: Size) -> Symbol | None:
    """The symbol, if the size is nothing more."""
    match terms_of(size):
        case [((symbol,), 1)]:
            return symbol
    return None


def symbols_in(size: Size) -> list[Symbol]:
    return list(dict.fromkeys(symbol for monomial, _ in terms_of(size) for symbol in monomial))


def sources(size: Size) -> set[Any]:
    """The values that the size is computed from."""
    found: set[Any] = set()
    for symbol in symbols_in(size):
        found.update(*map(sources, symbol.arguments) if symbol.depth else [symbol.arguments[:1]])
    return found


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def substitute(size: Size, replace: Callable[[Symbol], Size]) -> Size:
    if isinstance(size, int):
        return size
    if symbol := symbol_of(size):
        return replace(symbol)
    total: Size = 0
    for monomial, coefficient in size.terms:
        total = total + coefficient * product(map(replace, monomial))
    return total


def divide(dividend: Size, divisor: Size) -> Size | None:
    """The quotient, if long division leaves no remainder."""
    if divisor == 0:
        return None
    lead, lead_coefficient = terms_of(divisor)[0]
    quotient: Size = 0
    while dividend != 0:
        monomial, coefficient = terms_of(dividend)[0]
        if coefficient % lead_coefficient or Counter(lead) - Counter(monomial):
            return None
        rest = tuple((Counter(monomial) - Counter(lead)).elements())
        step = collect([(rest, coefficient // lead_coefficient)])
        quotient, dividend = quotient + step, dividend - step * divisor
    return quotient


def common_factor(*sizes: Size) -> Size:
    """The largest monomial that divides every term."""
    terms = [term for size in sizes for term in terms_of(size)]
    if not terms:
        return 1
    shared = Counter(terms[0][0])
    for monomial, _ in terms:
        shared &= Counter(monomial)
    return collect([(tuple(shared.elements()), math.gcd(*(c for _, c in terms)))])


def evaluate(size: Size, known: Mapping[Symbol, int], default: int) -> int:
    """The size in one run, with `default` for each axis or element that is not known."""

    def value(symbol: Symbol) -> int:
        if symbol in known or not symbol.depth:
            return known.get(symbol, default)
        values = [evaluate(argument, known, default) for argument in symbol.arguments]
        if symbol.kind in ("quotient", "floor"):
            return values[0] // max(values[1], 1)
        return min(values) if symbol.kind == "min" else max(values)

    result = substitute(size, value)
    assert isinstance(result, int)
    return result
