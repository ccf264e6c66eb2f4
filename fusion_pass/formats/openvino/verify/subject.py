"""An OpenVINO model under verification, and the altered copies that it is compared with."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from fusion_pass.errors import ModelError
from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.devices import exact_settings
from fusion_pass.formats.openvino.op import set_precisions
from fusion_pass.formats.openvino.package import OvModel, Port, cause, ov
from fusion_pass.formats.openvino.types import numpy_type
from fusion_pass.formats.openvino.verify.padding import Padding
from fusion_pass.formats.openvino.verify.runner import Runner, require_fitting
from fusion_pass.formats.openvino.walk import all_nodes, inner_name, interface_names
from fusion_pass.graph.view import FLOAT32, HALVES, Feed, Value
from fusion_pass.verify.subject import NUDGE, Run, Subject


@dataclass(frozen=True)
class OpenVinoSubject:
    model: OvModel
    inputs: Sequence[str]  # what feeds call each of the model's
    outputs: Sequence[str]
    device: str | None = None  # None for a source, which runs on the CPU with nothing fused
    padding: Padding | None = None  # where its outputs are to be taken as zeros

    @classmethod
    def of(
        cls, model: OvModel, device: str | None = None, like: OvModel | None = None
    ) -> OpenVinoSubject:
        """Where an input or an output is one of those of `like`, it goes by that one's name."""
        like = model if like is None else like
        inputs, outputs = _names(model.inputs, like.inputs), _names(model.outputs, like.outputs)
        return cls(model, inputs, outputs, device)

    def output_names(self) -> list[str]:
        return list(self.outputs)

    def weight_bytes(self) -> int:
        return sum(
            n.get_byte_size() for n in all_nodes(self.model) if isinstance(n, ov.op.Constant)
        )

    def has_halves(self) -> bool:
        """In its tensors. Weights that are only stored in 16 bits do not count."""
        nodes = (n for n in all_nodes(self.model) if not isinstance(n, ov.op.Constant))
        return any(map(_is_half, (port for node in nodes for port in node.outputs())))

    def rounds_elsewhere(self) -> bool:
        """No: every layer runs in float32."""
        return False

    def runner(self) -> Run:
        device = self.device or "CPU"
        # The CPU plugin's own attention fusion is wrong for some layouts and lengths.
        config = exact_settings(device) | ({} if self.device else {"SNIPPETS_MODE": "DISABLE"})
        run, padding = Runner(self.model, self.inputs, self.outputs, device, config), self.padding
        return run if padding is None else lambda feed: padding.cleared(feed, run(feed))

    def sharing_runner(self, presents: Mapping[str, str]) -> None:
        """No target of OpenVINO's has the op's cache."""

    def may_try(self, feed: Feed) -> bool:
        """The CPU plugin runs on past some shapes that do not fit, and in these ops it follows
        indices outside their tensor."""
        kinds = (node.get_type_name() for node in all_nodes(self.model))
        if any(kind.startswith(("GatherE", "GatherND", "Scatter")) for kind in kinds):
            return False
        try:
            require_fitting(self.model, [feed[name].shape for name in self.inputs])
        except RuntimeError:
            return False
        return True

    def as_deployed(self) -> dict[str, Subject]:
        """The plugins' own rewrites of a fused model are on in every run."""
        return {}

    def widened(self) -> OpenVinoSubject:
        """At an inference precision of f32, the plugins widen all but the inputs and outputs."""
        steps = ov.preprocess.PrePostProcessor(self.model.clone())
        for ports, step in ((self.model.inputs, steps.input), (self.model.outputs, steps.output)):
            for index in (index for index, port in enumerate(ports) if _is_half(port)):
                step(index).tensor().set_element_type(ov.Type.f32)
        try:
            return replace(self, model=steps.build())
        except RuntimeError as error:
            raise ModelError(cause(error)) from error

    def computed_names(self) -> set[str]:
        return set(_ports(self.model))

    def exposing(self, names: Iterable[str]) -> OpenVinoSubject:
        model, names = self.model.clone(), sorted(set(names))
        ports = _ports(model)
        model.add_results([ov.op.Result(ports[name]) for name in names])
        return replace(self, model=model, outputs=[*self.outputs, *names])

    def nudged(self, values: Iterable[Value]) -> OpenVinoSubject:
        model, build = self.model.clone(), Builder()
        ports, amount = _ports(model), ov.op.Parameter(ov.Type.f32, ov.PartialShape([]))
        for seed, value in enumerate(dict.fromkeys(values)):
            if (exact := ports.get(value.name)) is None or value.dtype is None:
                continue
            readers, wide = exact.get_target_inputs(), build.cast(exact, FLOAT32)
            bounds = build.constant(-1, FLOAT32), build.constant(1, FLOAT32)
            seeds = {"global_seed": 1, "op_seed": seed + 1}
            noise = build(
                "RandomUniform", build("Shape", wide), *bounds, output_type="f32", **seeds
            )
            step = build("Mul", build("Mul", noise, amount.output(0)), wide)
            moved = build.cast(build("Add", wide, step), value.dtype)
            for reader in readers:
                reader.replace_source_output(moved)
        model.add_parameters([amount])
        return replace(self, model=model, inputs=[*self.inputs, NUDGE])

    def with_precisions(self, modes: Mapping[str, str]) -> OpenVinoSubject:
        set_precisions(model := self.model.clone(), modes)
        return replace(self, model=model)


def _is_half(port: Port) -> bool:
    return numpy_type(port.get_element_type()) in HALVES


def _ports(model: OvModel) -> dict[str, Port]:
    """Those of the main graph, by the names that they have in the view."""
    ports = {inner_name(port): port for node in model.get_ops() for port in node.outputs()}
    results = zip(model.outputs, model.get_results(), strict=True)
    return ports | {interface_names(port)[0]: result.input_value(0) for port, result in results}


def _names(ports: Sequence[Port], others: Sequence[Port]) -> list[str]:
    known = {name: names[0] for names in map(interface_names, others) for name in names}
    found: list[str] = []
    for index, port in enumerate(ports):
        names = interface_names(port)
        unnamed = index < len(others) and not (port.get_names() and others[index].get_names())
        fallback = interface_names(others[index])[0] if unnamed else names[0]
        found.append(next((known[name] for name in names if name in known), fallback))
    return found
