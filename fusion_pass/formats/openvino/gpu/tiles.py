"""Chooses the kernel's tile sizes from a device's limits. portable.cl describes the tiles."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

_QUAD = 16  # bytes in a float4
_USUAL_SIZE = 128  # stands for a head size that is known only at run time
_ENOUGH_MEMORY = 48 << 10  # more would only leave room for fewer work-groups at once


@dataclass(frozen=True)
class Limits:
    local_memory: int  # bytes
    work_group: int  # items
    compute_units: int
    registers: int  # 32-bit ones that an item can have without spilling
    sub_groups: bool = False  # whether to use Intel's


@dataclass(frozen=True)
class Tiles:
    down: int  # the work-group is down × across items
    across: int
    rows: int  # queries that one item keeps
    quads: int  # groups of four output columns that it keeps for each
    slice_quads: int  # groups of four features of Q and K in local memory at once
    slice_keys: int  # rows of V there at once
    shared_heads: int  # query heads that decoding serves from one read of K and V
    roomy: bool  # there are registers to unroll loops with
    sub_groups: bool = False  # then sub_groups.cl describes the tiles, and Q is not sliced

    @property
    def items(self) -> int:
        return self.down * self.across

    @property
    def queries(self) -> int:
        return self.down * self.rows

    @property
    def keys(self) -> int:
        return 4 * self.across

    @property
    def columns(self) -> int:
        return self.keys * self.quads

    @property
    def tile_memory(self) -> int:
        """In float4s, as is `memory`."""
        if self.sub_groups:
            return self.queries * (self.across + self.slice_quads)
        first = (self.queries + self.keys) * (self.slice_quads | 1)
        second = self.queries * (self.across | 1) + self.slice_keys * self.across * self.quads
        return max(first, second)

    @property
    def memory(self) -> int:
        statistics = self.queries * ((self.across | 1) + 2) + 3
        scoring = self.shared_heads * self.items * 5
        merging = 4 * self.items * self.quads + 2 * self.down
        return -(-max(4 * self.tile_memory + statistics, scoring, merging) // 4)


def choose(limits: Limits, depth: int | None, width: int | None, extras: int = 0) -> Tiles:
    """`depth` is the head size of Q and K, and `width` that of V. `extras` counts the op's other
    tensors, whose elements need registers too."""
    candidates = [*_shrinking(limits, depth or _USUAL_SIZE, width or _USUAL_SIZE, extras)]
    if limits.sub_groups and depth and width:
        candidates.insert(0, _for_sub_groups(depth, width))
    fitting = (
        tiles
        for tiles in candidates
        if tiles.items <= limits.work_group
        and tiles.memory * _QUAD <= min(limits.local_memory, _ENOUGH_MEMORY)
    )
    return next(fitting, Tiles(1, 1, 1, 1, 1, 4, 1, roomy=False))


def _for_sub_groups(depth: int, width: int) -> Tiles:
    quads = 1 if width <= 64 else 2
    whole_depth = 4 * -(-depth // 16)
    return Tiles(4 * quads, 16, 4 // quads, quads, whole_depth, 64, 2, roomy=False, sub_groups=True)


def _shrinking(limits: Limits, depth: int, width: int, extras: int) -> Iterator[Tiles]:
    """From the fastest to the smallest."""
    roomy = limits.registers > 200
    rows, most_quads = 8 if roomy else 3 if extras > 2 and width > 64 else 4, 2
    depth_quads, width_quads = -(-depth // 4), -(-width // 4)
    widest = 16 if width_quads > 8 else 8
    for items in (128, 64, 32, 16, 8, 4, 2):
        across = min(widest, max(items // 8, 1))
        down = items // across
        own_rows = min(rows, 64 // down)
        parts = -(-width_quads // (across * most_quads))
        quads = -(-width_quads // (across * parts))
        base = Tiles(down, across, own_rows, quads, 1, 4, 4, roomy)
        for most in (16, 8, 4):
            slices = -(-depth_quads // most)
            yield replace(
                base,
                slice_quads=-(-depth_quads // slices),
                slice_keys=min(base.keys, max(4 * most // quads, 4)),
                shared_heads=1 if most == 4 else 4 if roomy or quads == 1 else 2,
            )
