"""Neither the names of a model's axes nor its value_info may change what the fused model gives."""

import itertools
import zlib

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.pipeline import analyse
from fusion_pass.verify.samples import Sampler, Trial
from models import exported
from models.net import MIN, Net
from tests.formats.openvino.support import UNCOMPILABLE, compiled
from tests.support import (
    accepted_feed,
    assert_close,
    normal,
    op_counts,
    qkv_feed,
    run,
    session,
)

ONNX_TARGETS = ("native", "onnx", "ort")
TARGETS = (*ONNX_TARGETS, "openvino", "openvino-gpu")
NAMINGS = ("alike", "different", "random", "stale")


def named_axes(model):
    values = (*model.graph.input, *model.graph.output, *model.graph.value_info)
    return [dim for x in values for dim in x.type.tensor_type.shape.dim if dim.dim_param]


def with_stale_value_info(model, feed):
    """As left by exporting at fixed sizes, and then naming the inputs' axes."""
    fixed = onnx.ModelProto.FromString(model.SerializeToString())
    fixed.graph.ClearField("value_info")
    for value in fixed.graph.input:
        for dim, size in zip(value.type.tensor_type.shape.dim, feed[value.name].shape, strict=True):
            dim.dim_value = size
    for value in fixed.graph.output:
        value.type.tensor_type.ClearField("shape")
    model.graph.ClearField("value_info")
    model.graph.value_info.extend(onnx.shape_inference.infer_shapes(fixed).graph.value_info)
    return model


def renamed(name, naming, rng):
    model = exported.load(name)
    if naming == "stale":
        return with_stale_value_info(model, accepted_feed(model, Trial(1, 8, "none")))
    for number, dim in enumerate(named_axes(model)):
        numbers = {"alike": 0, "different": number, "random": rng.integers(3)}
        dim.dim_param = f"n{numbers[naming]}"
    return model


def feeds_for(model, rng):
    """Some that the export was made for, and some in which axes of one name differ."""
    analysis = analyse(model)
    sampler = Sampler(analysis.view, analysis.sites)
    samples = list(itertools.islice(sampler.samples(Trial(3, 11, "left")), 3))
    uneven = [x for sample in samples[:2] for x in sampler.uneven(sample)]
    samples += [uneven[index] for index in rng.permutation(len(uneven))[:4]]
    feeds = [sampler.feed(sample, sampler.inputs) for sample in samples]
    return [accepted_feed(model, Trial(2, 7, "right")), *feeds]


def runs(result):
    """Each way to run a fused model, with the runtime's default optimisations."""
    if result.report.target not in ONNX_TARGETS:
        return [lambda feed: compiled(result.model)(feed).to_tuple()]
    libraries = (True, False) if result.report.target == "native" else (False,)
    sessions = [session(result.model, library=x, optimize=True) for x in libraries]
    return [lambda feed, own=own: own.run(None, feed) for own in sessions]


def assert_same_on(target, model, *feeds):
    result = fusion_pass.fuse(model, target)
    assert result.report.fused == len(result.report.sites) > 0, str(result.report)
    for feed, compute in itertools.product(feeds, runs(result)):
        assert_close(compute(feed), run(model, feed, reuse=False), 1e-4)
    return result


@pytest.mark.sampled(18)
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("naming", NAMINGS)
@pytest.mark.parametrize("name", exported.names())
def test_renaming_an_exports_axes_changes_no_result(name, naming, target):
    rng, original = np.random.default_rng(zlib.crc32(name.encode())), exported.load(name)
    if target != "ort" and "dynamo23" in name:
        target = "native"  # OpenVINO reads no Attention node, and `onnx` has nothing to change
    model = renamed(name, naming, rng)
    result = fusion_pass.fuse(model, target, verify=False)
    plain = fusion_pass.fuse(original, target, verify=False)
    assert [x.description for x in result.report.sites] == [
        x.description for x in plain.report.sites
    ]
    if name in UNCOMPILABLE and target not in ONNX_TARGETS:
        with pytest.raises(fusion_pass.ModelError, match="cannot compile"):
            compiled(original)
        return
    source, computes, compared = session(original, reuse=False), runs(result), 0
    for feed in feeds_for(original, rng)[: None if target in ONNX_TARGETS else 1]:
        try:
            want = source.run(None, feed)
        except Exception:  # ONNX Runtime's errors share no base
            continue
        for compute in computes:
            assert_close(compute(feed), want, 2e-2 if "fp16" in name else 1e-4)
            compared += 1
    assert compared


def alike(net):
    return [net.input(name, ["batch", 4, "seq", 8]) for name in "qkv"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_mask_that_is_cut_to_the_keys_keeps_its_own_diagonal(target):
    net = Net()
    q, k, v = alike(net)
    length, queries = net.size(net.input("mask", ["batch", "seq"]), 1), net.size(q, 2)
    full = net.Expand(MIN, net.shape(queries, length))
    causal = net.Trilu(full, net.Add(net.Sub(length, queries), 1), upper=1)
    cut = net.Slice(causal, [0], net.shape(net.size(k, 2)), [1])
    model = net.model(net.attention(q, k, v, lambda s: net.Add(s, cut)))
    feeds = (qkv_feed(queries=6, keys=6) | {"mask": normal(2, n)} for n in (6, 9))
    assert_same_on(target, model, *feeds)


@pytest.mark.parametrize("target", TARGETS)
def test_a_causal_mask_over_more_keys_of_the_same_name_is_no_square_flag(target):
    net = Net()
    q, k, v = alike(net)
    keep = net.Less(net.distance(q, k), 1)
    model = net.model(net.attention(q, k, v, lambda s: net.Where(keep, s, MIN)))
    assert_same_on(target, model, qkv_feed(queries=3, keys=7), qkv_feed(queries=7, keys=7))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("lone", ["bias", "qkv"])
def test_axes_of_one_name_may_still_broadcast(target, lone):
    net = Net()
    bias = net.input("bias", ["batch", 1, "seq", "seq"])
    model = net.model(net.attention(*alike(net), lambda s: net.Add(s, bias)))
    feed = qkv_feed(batch=1 if lone == "qkv" else 3, queries=7)
    assert_same_on(target, model, feed | {"bias": normal(1 if lone == "bias" else 3, 1, 1, 7)})


def self_attention(net, x, source, scores=lambda s: s):
    def heads(y):
        split = net.Reshape(
            net.MatMul(y, normal(32, 32, seed=len(net.graph.node)) / 6), [0, 0, 4, 8]
        )
        return net.Transpose(split, perm=[0, 2, 1, 3])

    mixed = net.attention(heads(x), heads(source), heads(source), scores)
    return net.Add(x, net.Reshape(net.Transpose(mixed, perm=[0, 2, 1, 3]), [0, 0, 32]))


@pytest.mark.parametrize("target", ONNX_TARGETS)
def test_tensors_of_different_lengths_do_not_come_to_share_a_buffer(target):
    net = Net()
    x, states = (net.input(name, ["batch", "sequence", 32]) for name in ("tokens", "states"))
    for crosses in (False, True) * 3:
        x = self_attention(net, x, states if crosses else x)
    feeds = ({"tokens": normal(2, n, 32), "states": normal(2, 7, 32)} for n in (5, 9))
    assert_same_on(target, net.model(x), *feeds)


@pytest.mark.parametrize("target", ONNX_TARGETS)
def test_stale_sizes_are_not_passed_on(target):
    net = Net()
    x = net.input("x", ["batch", "length", 32])
    model = with_stale_value_info(net.model(self_attention(net, x, x)), {"x": normal(1, 8, 32)})
    result = assert_same_on(target, model, {"x": normal(2, 4, 32)})
    assert (result.model.graph.input, result.model.graph.output) == (
        model.graph.input,
        model.graph.output,
    )


@pytest.mark.parametrize("target", ONNX_TARGETS)
def test_an_output_with_stale_sizes_keeps_them_to_itself(target):
    net = Net()
    hidden = net.Relu(net.input("x", ["batch", "length", 32]))
    model = net.model(hidden, self_attention(net, hidden, hidden))
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(hidden, 1, [1, 8, 32]))
    result = assert_same_on(target, model, {"x": normal(2, 4, 32)})
    assert result.model.graph.output == model.graph.output


def test_the_stated_shapes_let_the_runtime_fuse_the_nodes_round_our_op(tmp_path):
    result = fusion_pass.fuse(exported.load("bert.dynamo.sdpa.tf5"), verify=False)
    session(result.model, optimize=True, optimized_model_filepath=str(tmp_path / "best.onnx"))
    counts = op_counts(onnx.load(tmp_path / "best.onnx"))
    assert counts["SkipLayerNormalization"] > counts["SDPA"] > 0
