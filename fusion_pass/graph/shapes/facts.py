"""What holds between sizes in every run that the model itself survives.

Two axes are equal only if some node fails otherwise. A shared name proves nothing, since exports
give one name to axes that differ, and the runtimes accept that.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import Any

from fusion_pass.graph.shapes.sizes import (
    Kind,
    Shape,
    Size,
    Symbol,
    common_factor,
    divide,
    product,
    size_of,
    substitute,
    symbol_of,
    symbols_in,
    terms_of,
)

MAX_BOUNDS = 64  # keeps each proof cheap; one that is forgotten only loses a simplification


class Facts:
    def __init__(self, outer: Facts | None = None) -> None:
        """What a branch or a loop body learns stays in it, as it may never run."""
        self._symbols: dict[tuple[Any, ...], Symbol] = outer._symbols if outer else {}
        self._equal: dict[Symbol, Size] = dict(outer._equal) if outer else {}
        self._natural: list[Size] = list(outer._natural) if outer else []
        # For each divisor, what it is known to divide with no remainder.
        self._dividends: dict[Size, list[Size]] = (
            {divisor: [*known] for divisor, known in outer._dividends.items()} if outer else {}
        )
        self._resolved: dict[Symbol, Size] = {}
        # Pairs that no proof uses, but that sample inputs had better make equal.
        self.hints: set[tuple[Size, Size]] = set(outer.hints) if outer else set()

    def axis(self, value: object, axis: int, label: str | None = None) -> Size:
        """`label` is None unless the value is an input; it is empty if the axis has no name."""
        return size_of(self._symbol("axis", (value, axis), natural=True, label=label))

    def element(self, value: object, index: int) -> Size:
        return size_of(self._symbol("element", (value, index), natural=False))

    def resolve(self, size: Size) -> Size:
        """The form in which sizes that are known to be equal compare equal."""
        return substitute(size, self._resolve_symbol)

    def resolve_all(self, sizes: Iterable[Size]) -> Shape:
        return tuple(map(self.resolve, sizes))

    def at_least(self, a: Size, b: Size) -> bool:
        """Whether a >= b is proved."""
        gap = a - b
        if isinstance(gap, int):
            return gap >= 0
        if (symbol := symbol_of(b)) and symbol.kind in ("min", "max") and isinstance(a, int):
            return (any if symbol.kind == "min" else all)(
                self.at_least(a, x) for x in symbol.arguments
            )
        return _plainly_natural(gap) or any(_plainly_natural(gap - n) for n in self._natural)

    def minimum(self, a: Size, b: Size) -> Size:
        return self._extreme("min", (a, b))

    def maximum(self, a: Size, b: Size) -> Size:
        return self._extreme("max", (a, b))

    def quotient(self, a: Size, b: Size, *, exact: bool) -> Size:
        """a // b, for sizes that are not negative."""
        if isinstance(a, int) and isinstance(b, int):
            return a // b if b else 0
        if (whole := divide(a, b)) is not None:
            return whole
        a, b = _cancel(a, b)
        if exact and (stretched := self._as_stretches(a, b)) is not None:
            return stretched
        return (
            self._exact_quotient(a, b) if exact else self._function("floor", (a, b), natural=True)
        )

    def _exact_quotient(self, a: Size, b: Size) -> Size:
        """Once 2 * x / y is known to be whole, 4 * x / y is twice that."""
        known = self._dividends.setdefault(b, [])
        for other in known:
            if isinstance(factor := divide(a, other), int) and factor > 1:
                return factor * self._exact_quotient(other, b)
        if a not in known and len(known) < MAX_BOUNDS:
            known.append(a)
            self._resolved.clear()
        return self._function("quotient", (a, b), natural=True)

    def _as_stretches(self, a: Size, b: Size) -> Size | None:
        """a / b, if each factor of b is in a after a broadcast. As bc(x, y) / x is a whole number
        by itself, this shows that 4 * bc(x, y) / x is a multiple of 4."""
        while pair := _stretch_in(a, b):
            factor = self._function("quotient", pair, natural=True)
            a, b = _cancel(a * pair[1] * factor, b * pair[0])
        return a if b == 1 else None

    def broadcast(self, a: Size, b: Size) -> Size:
        """The size that two axes have together, in a node that fails unless they broadcast."""
        a, b = self.resolve(a), self.resolve(b)
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if _never_one(a) and _never_one(b):
            self.require_equal(a, b)
            return self.resolve(a)
        for whole, part in ((a, b), (b, a)):
            if self.at_least(1, part):
                return whole
            limits = _members("min", part)
            if whole in limits:  # a slice that may have been cut short fits only if it was not
                for limit in limits:
                    if isinstance(limit, int) and limit > 1:
                        self._require_natural(limit - whole)
                return self.resolve(whole)
        self.hint(a, b)
        return self.stretched((a, b))

    def stretched(self, sizes: Iterable[Size]) -> Size:
        """As `broadcast`, without learning from it."""
        members = {member for size in sizes for member in _members("broadcast", size)} - {1}
        ordered = sorted(members, key=_order)
        if fixed := [member for member in ordered if _never_one(member)]:
            return fixed[0]
        return self._function("broadcast", tuple(ordered), natural=True) if ordered else 1

    def require_equal(self, a: Size, b: Size) -> None:
        """Learns from a node that fails unless a == b."""
        a, b = self.resolve(a), self.resolve(b)
        if a == b:
            return
        if a != 0 and b != 0:
            a, b = _cancel(a, b)
        for one, other in ((a, b), (b, a)):
            symbol = symbol_of(one)
            if symbol and symbol.kind == "quotient" and isinstance(other, int):
                self.require_equal(symbol.arguments[0], symbol.arguments[1] * other)
            elif other == 1 and not symbol and _plainly_natural(one) and len(terms_of(one)) == 1:
                for factor in symbols_in(one):  # whole numbers whose product is 1
                    self.require_equal(size_of(factor), 1)
        for pair in _unstretched(a, b) or _unstretched(b, a):
            self.require_equal(*pair)
        gap = self.resolve(a - b)
        solutions = []
        for symbol in symbols_in(gap):
            for sign in (1, -1):
                rest = size_of(symbol) - sign * gap
                if all(_may_define(symbol, other) for other in symbols_in(rest)):
                    solutions.append((_plainly_natural(rest), _turn(symbol), symbol, rest))
        if solutions:
            *_, symbol, rest = max(solutions, key=lambda solution: solution[:2])
            self._equal[symbol] = rest
            if symbol.natural:
                self._require_natural(rest)
            self._resolved.clear()
            self._natural = list(self.resolve_all(self._natural))
            self._resolved.clear()
        self.hint(a, b)

    def hint(self, a: Size, b: Size) -> None:
        if a != b and len(self.hints) < MAX_BOUNDS:
            self.hints.add((a, b))

    def _require_natural(self, size: Size) -> None:
        if len(self._natural) < MAX_BOUNDS and not self.at_least(size, 0):
            self._natural.append(size)
            self._resolved.clear()

    def _resolve_symbol(self, symbol: Symbol) -> Size:
        if symbol not in self._resolved:
            result: Size = size_of(symbol)
            self._resolved[symbol] = result  # ends a circle of definitions
            if symbol in self._equal:
                result = self.resolve(self._equal[symbol])
            elif symbol.depth:
                result = self.resolve(
                    self._rebuild(symbol.kind, self.resolve_all(symbol.arguments))
                )
            self._resolved[symbol] = result
        return self._resolved[symbol]

    def _rebuild(self, kind: Kind, arguments: Shape) -> Size:
        if kind == "broadcast":
            return self.stretched(arguments)
        if kind in ("min", "max"):
            return self._extreme(kind, arguments)
        return self.quotient(*arguments, exact=kind == "quotient")

    def _extreme(self, kind: Kind, sizes: Shape) -> Size:
        def beats(a: Size, b: Size) -> bool:
            return self.at_least(b, a) if kind == "min" else self.at_least(a, b)

        kept: list[Size] = []
        for size in sorted({m for given in sizes for m in _members(kind, given)}, key=_order):
            if not any(beats(other, size) for other in kept):
                kept = [other for other in kept if not beats(size, other)] + [size]
        natural = (all if kind == "min" else any)(self.at_least(size, 0) for size in kept)
        return self._function(kind, tuple(kept), natural=natural)

    def _function(self, kind: Kind, arguments: Shape, *, natural: bool) -> Size:
        if len(arguments) == 1:
            return arguments[0]
        depth = 1 + max((s.depth for size in arguments for s in symbols_in(size)), default=0)
        return size_of(self._symbol(kind, arguments, natural=natural, depth=depth))

    def _symbol(
        self,
        kind: Kind,
        arguments: tuple[Any, ...],
        *,
        natural: bool,
        depth: int = 0,
        label: str | None = None,
    ) -> Symbol:
        key = (kind, arguments, natural)
        if key not in self._symbols:
            self._symbols[key] = Symbol(len(self._symbols), kind, arguments, natural, depth, label)
        return self._symbols[key]


def _may_define(symbol: Symbol, other: Symbol) -> bool:
    """Whether `other` is sure to be computable wherever `symbol` is. A labelled one is an input."""
    return _turn(other) < _turn(symbol) or (other is not symbol and other.label is not None)


def _turn(symbol: Symbol) -> tuple[int, int]:
    """A symbol can be computed wherever one with a later turn can. A function of sizes takes its
    turn from them, however late it was first met."""
    inner = (x for size in symbol.arguments for x in symbols_in(size)) if symbol.depth else ()
    return max((_turn(x)[0] for x in inner), default=symbol.age), symbol.age


def _stretch_in(dividend: Size, divisor: Size) -> tuple[Size, Size] | None:
    """A factor of each, of which the first is the second after a broadcast."""
    for wide in map(size_of, symbols_in(common_factor(dividend))):
        for narrow in map(size_of, symbols_in(common_factor(divisor))):
            if set(_members("broadcast", narrow)) < set(_members("broadcast", wide)):
                return wide, narrow
    return None


def vanishes_with(size: Size, length: Size) -> bool:
    """Whether `size` is sure to be 0 if `length` is."""
    factors = map(size_of, symbols_in(common_factor(size)))
    own = set(_members("broadcast", length))
    return any(own <= set(_members("broadcast", factor)) for factor in factors)


def _unstretched(a: Size, b: Size) -> list[tuple[Size, Size]]:
    """If bc(x, x') * bc(y, y') == x * y, as after a Reshape, then neither x nor y was stretched."""
    match terms_of(a):
        case [(symbols, 1)] if 1 < len(symbols) <= 4:
            outer = [size_of(symbol) for symbol in symbols]
            for inner in itertools.product(*(_members("broadcast", size) for size in outer)):
                if product(inner) == b:
                    return list(zip(outer, inner, strict=True))
    return []


def _plainly_natural(size: Size) -> bool:
    return all(c > 0 and all(s.natural for s in monomial) for monomial, c in terms_of(size))


def _never_one(size: Size) -> bool:
    if isinstance(size, int):
        return size != 1
    return terms_of(common_factor(size))[0][1] > 1


def _members(kind: Kind, size: Size) -> Shape:
    symbol = symbol_of(size)
    return symbol.arguments if symbol and symbol.kind == kind else (size,)


def _order(size: Size) -> list[tuple[list[int], int]]:
    return [([symbol.age for symbol in monomial], c) for monomial, c in terms_of(size)]


def _cancel(a: Size, b: Size) -> tuple[Size, Size]:
    factor = common_factor(a, b)
    x, y = divide(a, factor), divide(b, factor)
    assert x is not None and y is not None
    return x, y
