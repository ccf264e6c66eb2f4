"""The softmax precision modes: their error bounds, and which site gets which."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

from fusion_pass.errors import OptionError

AUTO = "auto"
FP16_MAX = 65504.0

Request = str | Mapping[str, str]


@dataclass(frozen=True)
class Bound:
    """|error| <= (weights + 2 * operands * A) * max|V|, where A = max Σ|scale * q * k|.

    For `int8`, A = max D * |scale| * max|q| * max|k|, since a row's numbers share one step.
    The rounding of the output to a 16-bit tensor comes on top.
    """

    weights: float  # relative, in the probabilities and their product with V
    operands: float  # relative, in each product of q and k


BOUNDS = {
    "fp32": Bound(2e-6, 2**-22),
    "fast": Bound(2.5e-4, 2**-22),
    "fp16": Bound(1.5e-3, 2**-10),
    "bf16": Bound(1.2e-2, 2**-7),
    "int8": Bound(1.2e-2, 8e-3),
}


def validate(request: Request) -> None:
    if isinstance(request, Mapping) and not all(isinstance(site, str) for site in request):
        raise OptionError("sites are chosen by name, so the keys of the precisions must be strings")
    for mode in request.values() if isinstance(request, Mapping) else [request]:
        if mode not in (*BOUNDS, AUTO):
            raise OptionError(
                f'the softmax precision "{mode}" is none of {", ".join(BOUNDS)}, auto'
            )


def assign(request: Request, names: Sequence[str]) -> list[str]:
    """Each site's mode."""
    if not isinstance(request, Mapping):
        return [request] * len(names)
    for pattern in request:
        if pattern != "*" and not any(_matches(name, pattern) for name in names):
            raise OptionError(f'no fused site is named "{pattern}"; `inspect` lists the names')
    return [mode_of(request, name) for name in names]


def mode_of(request: Request, name: str) -> str:
    """Of several patterns that match a site's name, the last wins."""
    if not isinstance(request, Mapping):
        return request
    return ["fp32", *(mode for pattern, mode in request.items() if _matches(name, pattern))][-1]


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
