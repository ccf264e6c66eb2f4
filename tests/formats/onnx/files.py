"""Model files, good and bad."""

import pickle
import zipfile

import onnx
from onnx import helper

from models.net import Net
from tests.support import D, normal, plain_attention, qkv


def with_weights():
    net = Net()
    q, k, v = qkv(net)
    return net.model(net.MatMul(net.attention(q, k, v), normal(D, 300)))


def save_external(path, location="weights.bin"):
    path.parent.mkdir(parents=True, exist_ok=True)
    onnx.save(with_weights(), path, save_as_external_data=True, location=location)
    return path


def relocated(path, location):
    model = onnx.load(save_external(path), load_external_data=False)
    model.graph.initializer[0].external_data[0].value = str(location)
    path.write_bytes(model.SerializeToString())


def outside(path, spell):
    secret = path.parent.parent / "secret.bin"
    secret.write_bytes(bytes(20000))
    relocated(path, spell(secret))


def linked_outside(path):
    outside(path, lambda secret: "link.bin")
    (path.parent / "link.bin").symlink_to(path.parent.parent / "secret.bin")


def checkpoint(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({}))


def edited(path, edit):
    model = plain_attention()
    edit(model)
    path.write_bytes(model.SerializeToString())


def recursive(model):
    call = helper.make_node("Again", ["x"], ["y"], domain="local")
    model.functions.append(
        helper.make_function("local", "Again", ["x"], ["y"], [call], model.opset_import)
    )
    model.graph.node.append(helper.make_node("Again", ["q"], ["z"], domain="local"))


def deeply_nested(model):
    graph = model.graph
    for _ in range(26):
        graph = (
            graph.node.add(op_type="If")
            .attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH)
            .g
        )
        graph.name = "inner"


def set_input(model, name):
    model.graph.node[0].input[0] = name


LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"

BAD_FILES = {
    "No such file": lambda path: None,
    "a directory": lambda path: path.mkdir(),
    "is empty": lambda path: path.write_bytes(b""),
    "is truncated, or": lambda path: path.write_bytes(with_weights().SerializeToString()[:999]),
    "is a Git LFS pointer, not": lambda path: path.write_bytes(LFS),
    "is an HTML page": lambda path: path.write_text("\ufeff\n<!DOCTYPE html><html></html>"),
    "zip archive, such as a PyTorch checkpoint": checkpoint,
    "pickle, such as a PyTorch checkpoint": lambda path: path.write_bytes(pickle.dumps({}, 2)),
    ".ort format": lambda path: path.write_bytes(b"\x14\0\0\0ORTM" + bytes(64)),
    "safetensors": lambda path: path.write_bytes((2).to_bytes(8, "little") + b'{"a":1}'),
    '"gone.bin" is missing': lambda path: relocated(path, "gone.bin"),
    '"weights.bin" is truncated': lambda path: (
        save_external(path),
        (path.parent / "weights.bin").write_bytes(b"x"),
    ),
    '"weights.bin" is a Git LFS': lambda path: (
        save_external(path),
        (path.parent / "weights.bin").write_bytes(LFS),
    ),
    '"../secret.bin" lies outside': lambda path: outside(path, lambda secret: "../secret.bin"),
    '/secret.bin" lies outside the': lambda path: outside(path, str),
    '"link.bin" lies outside': linked_outside,
    "has a cycle": lambda path: edited(
        path, lambda model: set_input(model, model.graph.output[0].name)
    ),
    "which nothing defines": lambda path: edited(path, lambda model: set_input(model, "ghost")),
    "recursive": lambda path: edited(path, recursive),
    "more than 24 deep": lambda path: edited(path, deeply_nested),
}
