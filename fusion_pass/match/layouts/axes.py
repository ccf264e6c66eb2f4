"""Symbolic axes: how the stored axes of a tensor relate to attention's logical ones.

The logical axes, or roles, are b (batch), h (head), i (query), j (key), d (the features that Q and
K share) and e (V's features). A stored axis is a row-major product of pieces of roles.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cmp_to_key
from typing import TypeAlias

from fusion_pass.graph.recipes import recipe
from fusion_pass.graph.recipes.recipe import Recipe
from fusion_pass.graph.shapes.sizes import Shape, Size, divide, product
from fusion_pass.graph.view import Unknown

RESHAPES = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity"})


@dataclass(frozen=True)
class Piece:
    """The middle factor of a role whose whole size is outer * size * inner."""

    role: str
    size: Size
    outer: Size = 1
    inner: Size = 1

    @property
    def whole(self) -> bool:
        return self.outer == 1 and self.inner == 1

    def split(self, first: Size, second: Size) -> tuple[Piece, Piece]:
        return (
            replace(self, size=first, inner=second * self.inner),
            replace(self, size=second, outer=self.outer * first),
        )


Axis: TypeAlias = tuple[Piece, ...]
Axes: TypeAlias = tuple[Axis, ...]


def span(axis: Axis) -> Size:
    return product(piece.size for piece in axis)


def is_plain(axis: Axis) -> bool:
    """Whether the axis is exactly one role."""
    return len(axis) == 1 and axis[0].whole


def flatten(axes: Iterable[Axis]) -> list[Piece]:
    """The pieces in memory order, without those of size 1, and with neighbours rejoined."""
    pieces: list[Piece] = []
    for piece in (piece for axis in axes for piece in axis if piece.size != 1):
        last = pieces[-1] if pieces else None
        if last and last.role == piece.role and last.outer * last.size == piece.outer:
            pieces[-1] = replace(last, size=last.size * piece.size, inner=piece.inner)
        else:
            pieces.append(piece)
    return pieces


def regroup(axes: Axes, shape: Shape) -> Axes | None:
    """The axes after a reshape, or None if it is not provably a regrouping of their pieces.

    Whatever is left for the first axis or the first piece fits by elimination, since a reshape
    keeps the number of elements.
    """
    if len(axes) == len(shape) and tuple(map(span, axes)) == shape:
        return axes
    pieces, grouped = flatten(axes), []
    for index in reversed(range(len(shape))):
        need, taken, rest = shape[index], [], product(shape[:index])
        while need != 1 and pieces:
            piece = pieces.pop()
            if rest == 1:
                pass
            elif (quotient := divide(need, piece.size)) is not None:
                need = quotient
            elif (quotient := divide(piece.size, need)) is not None or not pieces:
                remainder, piece = piece.split(rest if quotient is None else quotient, need)
                pieces += [remainder] * (remainder.size != 1)
                need = 1
            else:
                return None
            taken.append(piece)
        if need != 1 and (rest != 1 or not taken):
            return None
        grouped.append(tuple(reversed(taken)))
    return None if pieces else tuple(reversed(grouped))


def permute(axes: Axes, order: Sequence[int]) -> Axes:
    return tuple(axes[axis] for axis in order)


def inverse(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=lambda axis: order[axis])


def fit(axis: Axis, size: Size) -> Axis:
    """An axis as a tensor of `size` has it, which broadcasts against it."""
    if size == span(axis):
        return axis
    if size == 1:
        return ()
    return (replace(axis[0], size=size),) if is_plain(axis) else axis


def arrange(x: Recipe, axes: Axes, roles: str) -> Recipe:
    """`x` with one axis for each role, in order. A role that it lacks altogether has size 1."""
    if any(piece.role not in roles for piece in flatten(axes)):
        raise Unknown("its operands do not pair up as queries, keys and values")
    if any(not axis and size != 1 for axis, size in zip(axes, x.shape, strict=True)):
        raise Unknown("one of its operands is larger than the scores")
    # Only a whole role can be left to broadcast inside the op.
    x = recipe.expand(
        x, [n if is_plain(a) else span(a) for a, n in zip(axes, x.shape, strict=True)]
    )
    pieces = [p for a, n in zip(axes, x.shape, strict=True) for p in fit(a, n) if p.size != 1]
    order = _role_order(pieces, roles)
    if order != sorted(order):
        x = recipe.transpose(recipe.reshape(x, [piece.size for piece in pieces]), order)

    present: list[Size] = []
    full: list[Size] = []
    sizes: list[Size] = []
    for role in roles:
        own = [pieces[index] for index in order if pieces[index].role == role]
        covered: Size = 1
        for piece in own:
            gap = divide(piece.outer, covered)
            if gap is None:
                raise Unknown("its axes are reshaped in a way that cannot be followed")
            present += [1, piece.size]
            full += [gap, piece.size]
            covered = piece.outer * piece.size
        present.append(1)
        full.append(own[-1].inner if own else 1)
        sizes.append(covered * full[-1])
    if present != full:
        kept = [index for index, size in enumerate(full) if size != 1]
        x = recipe.expand(recipe.reshape(x, [present[i] for i in kept]), [full[i] for i in kept])
    return recipe.reshape(x, sizes)


def scatter(x: Recipe, roles: str, axes: Axes, shape: Shape) -> Recipe:
    """The inverse of `arrange`, for axes that hold every piece."""
    pieces = flatten(axes)
    order = _role_order(pieces, roles)
    if order != sorted(order):
        x = recipe.transpose(recipe.reshape(x, [pieces[i].size for i in order]), inverse(order))
    return recipe.reshape(x, shape)


def _role_order(pieces: Sequence[Piece], roles: str) -> list[int]:
    def compare(x: int, y: int) -> int:
        a, b = pieces[x], pieces[y]
        if a.role != b.role:
            return roles.index(a.role) - roles.index(b.role)
        return -1 if divide(b.outer, a.outer * a.size) is not None else 1

    return sorted(range(len(pieces)), key=cmp_to_key(compare))
