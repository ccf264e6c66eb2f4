"""Writes ONNX files so that the path holds a whole model at every moment, old or new."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable
from itertools import count
from pathlib import Path
from typing import BinaryIO

import onnx

from fusion_pass.errors import SaveError, brief
from fusion_pass.graph.files import atomically, discard, unused_name
from fusion_pass.graph.onnx_proto import (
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

    The files that its weights come from are never overwritten, since other models may share them.
    With `share_weights`, the new model uses those files too, if they lie in its folder.
    """
    try:
        sources, folder = weight_files(proto), path.parent.resolve()
        if path.is_dir():
            raise SaveError(f"{path}: is a folder; name the file to write")
        if path.resolve() in sources:
            raise SaveError(f"{path}: holds the source's weights; choose another name")
    except (OSError, RuntimeError) as error:  # the latter for a loop of links
        raise SaveError(f"{path}: cannot write it: {brief(error)}") from error
    if fits_one_file(proto):
        _write_model(proto, path)
    elif share_weights and sources and all(source.is_relative_to(folder) for source in sources):
        _write_model(_moved(copy(proto), lambda source: source.relative_to(folder)), path)
    else:
        names = (f"{path.name}{f'.{n}' if n else ''}.data" for n in count())
        final = next(folder / name for name in names if (folder / name).resolve() not in sources)
        _write_with_weights(copy(proto), path, final)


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
