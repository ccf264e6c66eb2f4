"""The table of the op's operands, as operands.txt has it."""

from __future__ import annotations

from importlib.resources import files
from string import digits
from typing import NamedTuple


class Spec(NamedTuple):
    """One row. operands.txt explains the columns."""

    name: str
    owner: str
    role: str
    axes: str
    types: str


_LINES = (files("fusion_pass.op") / "operands.txt").read_text("utf-8").splitlines()
SCHEMA = {x.name: x for x in (Spec(*line.split()) for line in _LINES if not line.startswith("#"))}


def inputs_of(owner: str) -> list[str]:
    """The names of the inputs that the "op" or each "term" may have."""
    return [x.name for x in SCHEMA.values() if x.owner == owner and x.role != "output"]


def spec_of(name: str) -> Spec:
    """The row for an operand such as "query", or "mask2" for the third term's mask."""
    return SCHEMA[name.rstrip(digits)]
