"""Reads and checks the inputs that a user supplies."""

from __future__ import annotations

import os
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fusion_pass.errors import ModelError, brief
from fusion_pass.graph.view import Feed, Graph, Value, is_float

Inputs = str | os.PathLike[str] | Mapping[str, Any] | Sequence[Mapping[str, Any]]


def read_inputs(inputs: Inputs, graph: Graph) -> list[Feed]:
    declared = {value.name: value for value in graph.inputs}
    if isinstance(inputs, (str, os.PathLike)):
        where, feeds = os.fspath(inputs), _read_archive(os.fspath(inputs), declared)
    elif isinstance(inputs, Mapping):
        where, feeds = "inputs", [inputs]
    elif isinstance(inputs, list | tuple) and all(isinstance(feed, Mapping) for feed in inputs):
        where, feeds = "inputs", list(inputs)
    else:
        raise ModelError("inputs must be an .npz file, a dict of arrays, or a list of such dicts")
    if not feeds:
        raise ModelError(f"{where}: holds no arrays")
    names = {alias: value.name for value in graph.inputs for alias in value.aliases}
    feeds = [{names.get(name, name): x for name, x in feed.items()} for feed in feeds]
    for feed in feeds:
        if unknown := [name for name in feed if name not in declared]:
            raise ModelError(
                f'{where}: the model has no input "{unknown[0]}", only {", ".join(declared)}'
            )
        if missing := [n for n, v in declared.items() if n not in feed and not v.has_default]:
            raise ModelError(f'{where}: lacks the input "{missing[0]}"')
    return [
        {name: _conform(x, declared[name], where) for name, x in feed.items()} for feed in feeds
    ]


def _read_archive(path: str, declared: Mapping[str, Value]) -> list[Mapping[str, Any]]:
    """A key is an input's name, or "N/name" for the N-th of several sets."""
    try:
        archive = np.load(path, allow_pickle=False)
        if not isinstance(archive, np.lib.npyio.NpzFile):
            raise ValueError
        with archive:
            arrays = dict(archive)
    except OSError as error:
        raise ModelError(f"{path}: cannot read it: {brief(error)}") from error
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ModelError(
            f"{path}: is not an .npz of plain arrays, as numpy.savez writes"
        ) from error
    feeds: dict[str, dict[str, Any]] = {}
    for key, array in arrays.items():
        group, _, name = key.partition("/")
        numbered = key not in declared and group.isdecimal() and bool(name)
        feeds.setdefault(group if numbered else "", {})[name if numbered else key] = array
    return list(feeds.values())


def _conform(data: Any, value: Value, where: str) -> Any:
    if value.dtype is None:  # a sequence, a map or an optional, which the runtime will check
        return data
    subject = f'{where}: "{value.name}"'
    try:
        array = np.asarray(data)
    except ValueError as error:
        raise ModelError(f"{subject} is not a rectangular array") from error
    wanted = value.declared
    if wanted is not None and (
        len(wanted) != array.ndim
        or any(isinstance(n, int) and n != m for n, m in zip(wanted, array.shape, strict=True))
    ):
        shown = ", ".join("?" if n is None else str(n) for n in wanted)
        raise ModelError(
            f"{subject} has the shape {list(array.shape)}, but the model takes [{shown}]"
        )
    if array.dtype == value.dtype or value.dtype == object:
        return array
    if array.dtype.kind in "biu" or is_float(array.dtype):
        with np.errstate(all="ignore"):
            converted = array.astype(value.dtype)
        if is_float(value.dtype) or np.array_equal(converted, array):
            return converted
    raise ModelError(f"{subject} is {array.dtype}, but the model takes {value.dtype}")
