"""Finds the parts of an ov.Model: its bodies, its nodes and the names of its tensors."""

from __future__ import annotations

from collections.abc import Iterator

from fusion_pass.formats.openvino.package import OvModel, OvNode, Port


def bodies(node: OvNode) -> list[OvModel]:
    kind = node.get_type_name()
    if kind == "If":
        return [node.get_then_body(), node.get_else_body()]
    return [node.get_function()] if kind in ("Loop", "TensorIterator") else []


def all_nodes(model: OvModel) -> Iterator[OvNode]:
    for node in model.get_ordered_ops():
        yield node
        for body in bodies(node):
            yield from all_nodes(body)


def make_names_unique(model: OvModel) -> None:
    """So that a node can be found again in a clone. An IR file's names are unique already."""
    nodes = list(all_nodes(model))
    taken, seen = {node.get_friendly_name() for node in nodes}, set()
    for node in nodes:
        name = node.get_friendly_name()
        if name in seen:
            name = next(n for i in range(len(taken) + 1) if (n := f"{name}_{i}") not in taken)
            taken.add(name)
        node.set_friendly_name(name)
        seen.add(name)


def interface_names(port: Port) -> list[str]:
    """All that a model's input or output may be called, the preferred name first."""
    names = sorted(port.get_names(), key=lambda name: (name.isdecimal(), name))
    return names or [port.get_node().get_friendly_name()]


def inner_name(port: Port) -> str:
    return f"{port.get_node().get_friendly_name()}:{port.get_index()}"


def redirect(old: Port, new: Port) -> None:
    """Gives `old`'s readers and its names to `new`."""
    if old == new:
        return
    for target in old.get_target_inputs():
        target.replace_source_output(new)
    names = old.get_names()
    old.set_names(set())
    new.add_names(names)
