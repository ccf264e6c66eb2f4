"""Tells a fault in the plugin's handling of the stock op from one of ours."""

from __future__ import annotations

import math
from dataclasses import replace

from fusion_pass.formats.draft import Evidence
from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.op import unfused
from fusion_pass.formats.openvino.verify.subject import OpenVinoSubject
from fusion_pass.formats.openvino.walk import all_nodes, redirect
from fusion_pass.graph.names import PREFIX
from fusion_pass.op.attention import Attention, Operand, Term
from fusion_pass.verify.subject import Subject

BLAME = (
    "The fused model agrees once its stock ops are spelled out and the plugin's own fusion is off, "
    "so the fault is in how OpenVINO runs them. The targets openvino-cpu and openvino-gpu avoid it"
)


def without_the_plugins_fusion(evidence: Evidence) -> Evidence:
    excerpts = [replace(x, fused=_spelled_out(x.fused)) for x in evidence.excerpts]
    return replace(evidence, fused=_spelled_out(evidence.fused), excerpts=excerpts)


def _spelled_out(subject: Subject) -> OpenVinoSubject:
    """With the definition of each stock op that we wrote, to be run as a source is."""
    assert isinstance(subject, OpenVinoSubject)
    nodes = list(all_nodes(model := subject.model.clone()))
    names = Builder(node.get_friendly_name() for node in nodes)
    for node in nodes:
        if node.get_friendly_name().startswith(f"{PREFIX}ScaledDotProductAttention"):
            *matrices, mask, scale = (inputs := node.input_values())[:5]
            query, key, value = map(Operand, matrices)
            is_causal = node.get_attributes()["causal"]
            term = Term(right=0, fill=-math.inf) if is_causal else Term(bias=mask)
            sinks = inputs[5] if len(inputs) > 5 else None
            op = Attention(query, key, value, scales=scale, terms=(term,), sinks=sinks)
            redirect(node.output(0), unfused(names.another(), op)[0])
    model.validate_nodes_and_infer_types()
    return replace(subject, model=model, device=None)
