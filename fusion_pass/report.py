"""What a fusion did and what was checked: data for scripts, and a table for people."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from io import StringIO
from typing import Any

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text


@dataclass
class SiteReport:
    """One Softmax or stock attention node."""

    name: str
    fused: bool
    reason: str | None = None  # why it was left alone
    description: str | None = None
    precision: str | None = None
    checked_on: str | None = None  # "captured" or "generated" tensors; None if it was not checked
    error: float | None = None  # relative to the site's largest output
    largest_score: float | None = None
    notes: list[str] = field(default_factory=list)
    packed: bool = False  # it and the ops round it skip the padded tokens
    dense: bool = False  # it still reads a mask or a bias that grows as Sq × Sk
    gain: float | None = None  # under `auto`: its measured time in fp32 over that in its mode


@dataclass
class Verification:
    """The comparison of the whole model's outputs."""

    unchecked: str | None = None  # why they were not compared
    inputs: str | None = None  # "given" or "generated"
    input_sets: int = 0
    error: float | None = None  # relative to each output's largest value
    sensitivity: float | None = None  # how far rounding alone moves the source's outputs
    against_float32: bool = False  # the error is from the 16-bit source computed in float32
    uneven_sets: int = 0  # more input sets, in which axes of one name differ in length
    steps: int = 0  # of generation, each on the cache that the one before left
    shared_cache: bool = False  # they were also run with each past and present in one buffer

    def __str__(self) -> str:
        if self.error is None:
            return f"The whole model was not checked: {str(self.unchecked).rstrip('.')}."
        source = "the source computed in float32" if self.against_float32 else "the source"
        sets = f"{self.input_sets} {self.inputs} input set{'s' * (self.input_sets != 1)}"
        text = f"The outputs agree with {source} to {self.error:.1e} on {sets}"
        if self.uneven_sets:
            text += f", and on {self.uneven_sets} where axes of one name differ"
        if self.steps:
            text += f", and over {self.steps} step{'s' * (self.steps != 1)} of generation"
            text += " with the cache apart and shared" * self.shared_cache
        if self.sensitivity is not None:
            text += f"; rounding alone moves the source's own by {self.sensitivity:.1e}"
        return text + "."


@dataclass
class Report:
    """`print(report)` gives the table, and `to_json` the same for scripts."""

    model: str
    target: str
    sites: list[SiteReport] = field(default_factory=list)
    verification: Verification = field(default_factory=Verification)
    notes: list[str] = field(default_factory=list)
    models: list[Report] = field(default_factory=list)  # for a folder: the report on each

    @property
    def fused(self) -> int:
        """The number of sites that were fused."""
        return sum(site.fused for site in self.sites)

    def to_dict(self) -> dict[str, Any]:
        counts = {"fused": self.fused, "left_alone": len(self.sites) - self.fused}
        return {**counts, **asdict(self), "models": [model.to_dict() for model in self.models]}

    def to_json(self) -> str:
        return json.dumps(self.to_dict(), indent=2) + "\n"

    def __str__(self) -> str:
        console = Console(file=(text := StringIO()), width=120, color_system=None)
        for part in render(self):
            console.print(part, soft_wrap=isinstance(part, Text))
        return "\n".join(line.rstrip() for line in text.getvalue().splitlines())


def plain(text: str, style: str = "") -> Text:
    """Text from a model or a path: never markup, and never a terminal's control codes."""
    return Text("".join(c if c.isprintable() else ascii(c)[1:-1] for c in text), style)


def render(report: Report, *, done: bool = True) -> Iterator[RenderableType]:
    """With `done` false, speaks of what would be fused."""
    for model in report.models:
        yield plain(f"{model.model}:", "bold")
        yield from render(model, done=done)
    if report.models:
        yield from (plain(f"Note: {note}.") for note in report.notes)
        if len(report.models) > 1:
            yield plain(f"In all, {report.fused} of {len(report.sites)} sites.", "bold")
        return
    fused = [site for site in report.sites if site.fused]
    if fused:
        yield _table(fused, done=done)
    for site in report.sites:
        if not site.fused:
            yield plain(f"{site.name}  left alone: {site.reason}", "yellow")
    notes: dict[str, list[str]] = {}
    for site in fused:
        for note in site.notes:
            notes.setdefault(note, []).append(site.name)
    for note, names in notes.items():
        yield plain(f"{names[0] if len(names) == 1 else f'{len(names)} sites'}: {note}", "yellow")
    for note in report.notes:
        yield plain(f"Note: {note}.")
    if not report.sites:
        yield plain("Found no attention to fuse.", "bold")
    else:
        verb = "Fused" if done else "Can fuse"
        yield plain(f"{verb} {len(fused)} of {len(report.sites)} sites.", "bold")
    if fused and done:
        checked = sum(site.checked_on is not None for site in fused)
        if checked:
            yield plain(f"Checked {checked} of {len(fused)} against the subgraphs they replace.")
            yield plain(str(report.verification))
        elif report.verification.error is None:
            yield plain(f"Nothing was checked: {str(report.verification.unchecked).rstrip('.')}.")
        else:
            yield plain(f"No site could be checked alone. {report.verification}")


def _table(sites: list[SiteReport], *, done: bool) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    measured = any(site.error is not None for site in sites)
    for heading in ["site", "attention"] + ["softmax"] * done + ["error", "top score"] * measured:
        table.add_column(heading, overflow="fold", no_wrap=heading not in ("site", "attention"))
    for site in sites:
        cells = [site.name, site.description or ""] + [site.precision or ""] * done
        if measured:
            cells += (
                ["-"] * 2
                if site.error is None
                else [f"{site.error:.1e}", f"{site.largest_score:.3g}"]
            )
        table.add_row(*map(plain, cells))
    return table
