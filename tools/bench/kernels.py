"""Times one attention on every row, beside its peers."""

from __future__ import annotations

import statistics
import sys
from collections.abc import Sequence
from dataclasses import dataclass

from fusion_pass.kernels.library import loop_timings
from fusion_pass.op.precision import BOUNDS
from fusion_pass.verify.compare import difference
from tools.bench.entrants import Entrant, Field
from tools.bench.peak import Peak
from tools.bench.rows import Data, Row
from tools.bench.turns import medians


@dataclass(frozen=True)
class RowResult:
    row: Row
    seconds: dict[str, float]  # each entrant's best form
    forms: dict[str, str]
    errors: dict[str, float]  # against float64
    peak: float

    @property
    def best_peer(self) -> float:
        return min(
            t for name, t in self.seconds.items() if "ours" not in name and "bf16" not in name
        )

    def ratio(self, name: str) -> float:
        return self.best_peer / self.seconds[name]


def time_row(row: Row, modes: Sequence[str], threads: int, rounds: int) -> RowResult:
    data, peak = Data(row), Peak(threads)
    field = Field(data, threads)
    entrants = [field.ours(mode) for mode in modes] + list(field.peers())
    if (
        "bf16" in modes
        and "pairs" in loop_timings()
        and any(e.name == "OpenVINO" for e in entrants)
    ):
        entrants += field.openvino("bf16")
    checked = [
        (entrant, error) for entrant in entrants if (error := _check(entrant, data)) is not None
    ]
    peaks: list[float] = []
    times = medians([e.runs for e, _ in checked], rounds, lambda: peaks.append(peak.measure()))
    result = RowResult(row, {}, {}, {}, statistics.median(peaks))
    for (entrant, error), seconds in zip(checked, times, strict=True):
        if seconds < result.seconds.get(entrant.name, float("inf")):
            result.seconds[entrant.name], result.forms[entrant.name] = seconds, entrant.form
            result.errors[entrant.name] = error
    return result


def _check(entrant: Entrant, data: Data) -> float | None:
    """The error, or None for a peer's form that fails or is wrong. Ours must be right."""
    mode = entrant.name.split()[-1]
    try:
        entrant.runs[0]()
        error = difference(entrant.output(), data.expected)
        if error > 1e-4 + (4 * BOUNDS[mode].weights if mode in BOUNDS else 0):
            raise ValueError(f"its error is {error:.1e}")
    except Exception as failure:
        if entrant.name.startswith("ours"):
            raise
        print(
            f"{data.row.name}: {entrant.name} ({entrant.form}) is out: {str(failure)[:120]}",
            file=sys.stderr,
        )
        return None
    return error
