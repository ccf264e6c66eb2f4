"""Writes ONNX files so that the path holds a whole model at every moment, old or new."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from itertools import count
from mmap import ACCESS_READ, mmap
from pathlib import Path
from typing import BinaryIO

import onnx

from fusion_pass.errors import SaveError, brief
from fusion_pass.formats.files import atomically, discard, unused_name
from fusion_pass.formats.onnx.proto import (
    PROTO_LIMIT,
    Extent,
    all_tensors,
    copy,
    extent,
    external_tensors,
    point_at,
    tensor_bytes,
    weight_files,
)

_ALIGNMENT = 4096  # lets a runtime map the weights instead of reading them


def weight_bytes(proto: onnx.ModelProto) -> int:
    return sum(map(tensor_bytes, all_tensors(proto)))


def fits_one_file(proto: onnx.ModelProto) -> bool:
    room_for_nodes = 64 << 20
    in_memory = next(external_tensors(proto), None) is None
    return in_memory and weight_bytes(proto) < PROTO_LIMIT - room_for_nodes


def save(proto: onnx.ModelProto, path: Path, *, share_weights: bool = False) -> None:
    """Writes the model, with large weights in "NAME.data" beside it.

    A file of that name is replaced only if it belongs to the older model at `path`, and to that
    alone. Otherwise the name becomes "NAME.1.data". The source's weights are never replaced.
    With `share_weights`, the new model uses those files too, if they lie in its folder.
    """
    try:
        sources, folder = weight_files(proto), path.parent.resolve()
        if path.is_dir():
            raise SaveError(f"{path}: is a folder; name the file to write")
        require_onnx_name(path)
        if path.resolve() in sources:
            raise SaveError(f"{path}: holds the source's weights; choose another name")
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        raise SaveError(f"{path}: cannot write it: {brief(error)}") from error
    if fits_one_file(proto):
        _write_model(proto, path)
    elif share_weights and sources and all(_can_name(source, folder) for source in sources):
        _write_model(_moved(copy(proto), lambda source: source.relative_to(folder)), path)
    else:
        stem = os.fsencode(path.name).decode(errors="replace")  # a proto holds only UTF-8
        names = (folder / f"{stem}{f'.{n}' if n else ''}.data" for n in count())
        unused = (name for name in names if os.path.realpath(name) not in map(str, sources))
        final = next(x for x in unused if not os.path.lexists(x) or _owns(path, x))
        _write_with_weights(copy(proto), path, final)


def require_onnx_name(path: Path) -> None:
    if path.suffix.lower() == ".ort":
        raise SaveError(
            f"{path}: ONNX Runtime would take that name for its .ort format; name it .onnx"
        )


def _can_name(weights: Path, folder: Path) -> bool:
    """Whether a model in the folder can give a file's location, which must be UTF-8."""
    return weights.is_relative_to(folder) and str(weights.relative_to(folder)).isprintable()


def _owns(model: Path, weights: Path) -> bool:
    """A model that was copied or renamed still reads its weights by their old name."""
    others = (x for x in weights.parent.iterdir() if x.suffix.lower() == ".onnx")
    shared = any(_names(other, weights) for other in others if other.name != model.name)
    return _names(model, weights) and not shared


def _names(model: Path, weights: Path) -> bool:
    """Whether a file gives that location for a tensor. Searching spares parsing a large model."""
    entry = onnx.StringStringEntryProto(key="location", value=weights.name).SerializeToString()
    try:
        if not model.is_file():
            return False
        with model.open("rb") as file, mmap(file.fileno(), 0, access=ACCESS_READ) as data:
            return data.find(entry) >= 0
    except (OSError, ValueError):  # the latter for an empty file
        return False


def _write_with_weights(proto: onnx.ModelProto, path: Path, final: Path) -> None:
    """An older model at `path` may rely on the `final` name. So the weights first get a name of
    their own, and the final one only after the new model is in place."""
    weights = unused_name(final, hidden=False) if os.path.lexists(final) else final
    older = _identity(path)
    try:
        with atomically(weights) as file:
            _write_weights(proto, file)
        _write_model(_moved(proto, lambda _: Path(weights.name)), path)
    except BaseException:
        if _identity(path) == older:
            discard(weights)
        raise
    if weights == final:
        return
    link = unused_name(final)
    try:
        link.hardlink_to(weights)
        link.replace(final)
        _write_model(_moved(proto, lambda _: Path(final.name)), path)
    except (OSError, SaveError):
        return  # the model is whole, with a less pretty name for its weights
    finally:
        discard(link)
    discard(weights)


def _write_weights(proto: onnx.ModelProto, file: BinaryIO) -> None:
    for tensor in all_tensors(proto):
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            chunks: Iterable[bytes] = extent(tensor).chunks()
        elif tensor.HasField("raw_data") and tensor_bytes(tensor) >= _ALIGNMENT:
            chunks = [tensor.raw_data]
        else:
            continue
        file.write(bytes(-file.tell() % _ALIGNMENT))
        offset = file.tell()
        file.writelines(chunks)
        point_at(tensor, Extent(Path(), offset, file.tell() - offset))


def _moved(proto: onnx.ModelProto, move: Callable[[Path], Path]) -> onnx.ModelProto:
    for tensor in external_tensors(proto):
        where = extent(tensor)
        point_at(tensor, Extent(move(where.path), where.offset, where.length))
    return proto


def _write_model(proto: onnx.ModelProto, path: Path) -> None:
    with atomically(path) as file:
        file.write(proto.SerializeToString())


def _identity(path: Path) -> int | None:
    return path.lstat().st_ino if os.path.lexists(path) else None
