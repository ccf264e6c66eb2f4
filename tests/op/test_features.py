"""A new operand, setting or type is refused by whatever does not list it. It is never dropped."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pytest
from hypothesis import given

import fusion_pass
from fusion_pass import ModelError
from fusion_pass.formats.openvino.builder import Builder
from fusion_pass.formats.openvino.gpu.device import COMMON
from fusion_pass.formats.openvino.gpu.layer import Kernels
from fusion_pass.formats.openvino.op import unfused
from fusion_pass.formats.openvino.package import ov
from fusion_pass.kernels.cuda.offline import variants
from fusion_pass.match import sites
from fusion_pass.op import reference, stored
from fusion_pass.op.attention import Attention, Operand, Term
from fusion_pass.op.schema import SCHEMA, Spec
from tests.kernels.cases import random_attention, seeds
from tests.kernels.harness import op_model, open_session
from tests.support import normal, plain_attention


@dataclass(frozen=True)
class Gated(Attention):
    gates: Any = None


@dataclass(frozen=True)
class Dilated(Term):
    dilation: int = 1


def gated(attention):
    own = {field.name: getattr(attention, field.name) for field in fields(attention)}
    return Gated(**own, gates=attention.query.tensor)


NOVELTIES = {"gates": gated, "dilation": lambda x: replace(x, terms=(Dilated(dilation=2),))}


@pytest.fixture(params=NOVELTIES)
def novelty(request, monkeypatch):
    """Its name, and a function that adds it to an attention."""
    if request.param == "gates":
        monkeypatch.setitem(SCHEMA, "gates", Spec("gates", "op", "scores", "bhi1", "float32"))
        monkeypatch.setattr(Attention, "gates", None, raising=False)
    return request.param, NOVELTIES[request.param]


@pytest.mark.parametrize("target", ["native", "onnx", "ort", "openvino", "openvino-gpu"])
def test_every_target_leaves_the_site_alone_and_names_it(monkeypatch, novelty, target):
    (name, add), match = novelty, sites.match_softmax

    def matching(*arguments):
        site = match(*arguments)
        return replace(site, attention=add(site.attention))

    monkeypatch.setattr(sites, "match_softmax", matching)
    (site,) = fusion_pass.fuse(plain_attention(), target).report.sites
    assert site.reason == f"the target {target} does not take its {name}"


def on_ports(attention):
    return attention.map(lambda x: ov.opset13.parameter(x.shape, x.dtype).output(0))


BACK_ENDS = {
    "the reference": reference.attend,
    "the op's definition": lambda x: unfused(Builder(), on_ports(x)),
    "the OpenCL kernel": lambda x: Kernels(COMMON, None, views=False).call(Builder(), on_ports(x)),
    "the CUDA kernel": lambda x: variants(x, 90),
}
PLAIN = Attention(*(Operand(normal(1, 2, 3, 8, seed=seed)) for seed in range(3)))


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_every_back_end_refuses_it(novelty, back_end):
    name, add = novelty
    with pytest.raises(ModelError, match=f"{back_end} does not take its {name}"):
        BACK_ENDS[back_end](add(PLAIN))


def test_the_library_refuses_it(novelty):
    name, add = novelty
    with pytest.raises(Exception, match=f'"{name}" is unknown to this release'):
        open_session(op_model(add(PLAIN))[0])


def test_a_new_type_is_not_read_as_an_old_one():
    attention = replace(PLAIN, key=Operand(np.ones((1, 2, 3, 8), np.int16)))
    with pytest.raises(ModelError, match="does not take its int16"):
        variants(attention, 90)
    model, feed = op_model(attention)
    with pytest.raises(Exception, match=r"key .* has an unsupported element type"):
        open_session(model).run(None, feed)


@given(seeds)
def test_decoding_undoes_encoding(seed):
    attention = random_attention(seed)
    named = attention.with_inputs({name: name for name in attention.inputs})
    assert stored.decode(stored.encode(named), list(named.inputs)) == named
