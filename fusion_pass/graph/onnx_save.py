"""Writes ONNX files so that the path holds a whole model at every moment, old or new."""

from __future__ import annotations

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import onnx

from fusion_pass.errors import SaveError, brief
from fusion_pass.graph.onnx_load import (
    PROTO_LIMIT,
    Extent,
    all_tensors,
    copy,
    extent,
    external_tensors,
    point_at,
    tensor_bytes,
)

_ALIGNMENT = 4096  # lets a runtime map the weights instead of reading them


def weight_bytes(proto: onnx.ModelProto) -> int:
    return sum(map(tensor_bytes, all_tensors(proto)))


def fits_one_file(proto: onnx.ModelProto) -> bool:
    room_for_nodes = 64 << 20
    in_memory = next(external_tensors(proto), None) is None
    return in_memory and weight_bytes(proto) < PROTO_LIMIT - room_for_nodes


@contextmanager
def atomically(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only once it is complete."""
    temporary = _unused_name(path)
    try:
        if path.exists() and not (path.is_file() or path.is_dir()):
            with path.open("wb") as device:  # such as /dev/stdout, which must not be replaced
                yield device
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with temporary.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if path.exists():
            temporary.chmod(path.stat().st_mode & 0o777)
        temporary.replace(path)
    except OSError as error:
        raise SaveError(f"{path}: cannot write it: {brief(error)}") from error
    finally:
        _discard(temporary)


def save(proto: onnx.ModelProto, path: Path, keep: Iterable[Path] = ()) -> onnx.ModelProto:
    """Writes the model, with large weights in "NAME.data" beside it.

    No file in `keep` is overwritten. Returns the model as it would load from `path`.
    """
    if path.is_dir():
        raise SaveError(f"{path}: is a folder; name the file to write")
    if fits_one_file(proto):
        with atomically(path) as file:
            file.write(proto.SerializeToString())
        return proto

    # An older model at `path` may rely on the final name. So the weights first get a name of their
    # own, and the final one only after the new model is in place.
    proto = copy(proto)
    final = path.with_name(path.name + ".data")
    weights = final if not os.path.lexists(final) else _unused_name(final, hidden=False)
    older = _identity(path)
    try:
        with atomically(weights) as file:
            _write_weights(proto, file)
        _write_model(proto, path, weights)
    except BaseException:
        if _identity(path) == older:
            _discard(weights)
        raise
    if weights != final and final.parent.resolve() / final.name not in set(keep):
        weights = _rename_weights(proto, path, weights, final)
    _point_all_at(proto, weights.resolve())
    return proto


def _rename_weights(proto: onnx.ModelProto, path: Path, weights: Path, final: Path) -> Path:
    link = _unused_name(final)
    try:
        link.hardlink_to(weights)
        link.replace(final)
        _write_model(proto, path, final)
    except (OSError, SaveError):
        return weights  # the model is whole, under a less pretty name
    finally:
        _discard(link)
    _discard(weights)
    return final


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


def _point_all_at(proto: onnx.ModelProto, weights: Path) -> None:
    for tensor in external_tensors(proto):
        where = extent(tensor)
        point_at(tensor, Extent(weights, where.offset, where.length))


def _write_model(proto: onnx.ModelProto, path: Path, weights: Path) -> None:
    _point_all_at(proto, Path(weights.name))
    with atomically(path) as file:
        file.write(proto.SerializeToString())


def _unused_name(path: Path, *, hidden: bool = True) -> Path:
    stem, token = path.name[:48], secrets.token_hex(4)
    return path.parent / (f".{stem}.{token}.tmp" if hidden else f"{stem}.{token}")


def _identity(path: Path) -> int | None:
    return path.lstat().st_ino if os.path.lexists(path) else None


def _discard(path: Path) -> None:
    with suppress(OSError):
        path.unlink()
