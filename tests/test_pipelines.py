"""Beside other people's tools: onnx_ir's passes, and ONNX Runtime's optimiser and quantiser."""

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime
import pytest
from onnx.inliner import inline_local_functions
from onnx_ir.passes.common import (
    CommonSubexpressionEliminationPass,
    InlinePass,
    RemoveUnusedNodesPass,
)
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import fusion_pass
from fusion_pass.formats.onnx.proto import graphs
from fusion_pass.verify.compare import difference
from fusion_pass.verify.samples import Trial
from models import exported
from models.net import MIN, Net
from tests.support import (
    accepted_feed,
    assert_close,
    assert_fuses,
    command,
    normal,
    op_counts,
    qkv,
    qkv_feed,
    run,
)

SOURCE = "llama.dynamo.sdpa.tf5"


@pytest.mark.parametrize(
    ("target", "op"), [("native", "SDPA"), ("onnx", "Attention"), ("ort", "MultiHeadAttention")]
)
def test_the_pass_runs_among_others_and_leaves_its_input_alone(target, op):
    source = exported.load(SOURCE)
    model, fuser = ir.from_proto(source), fusion_pass.FuseAttentionPass(target)
    before = ir.to_proto(model)
    steps = ir.passes.Sequential(
        fuser, CommonSubexpressionEliminationPass(), RemoveUnusedNodesPass()
    )
    result = steps(model)
    fused, feed = ir.to_proto(result.model), accepted_feed(source, Trial(2, 11, "left"))
    assert result.modified and op_counts(fused)[op] == fuser.report.fused == 2
    assert ir.to_proto(model) == before
    for library in (True, False):
        assert_close(run(fused, feed, library=library), run(source, feed), 1e-4)
    assert not fuser(result.model).modified


def test_the_pass_leaves_external_weights_on_disk(tmp_path):
    onnx.save(exported.load(SOURCE), tmp_path / "a.onnx", save_as_external_data=True)
    fused = fusion_pass.FuseAttentionPass()(ir.load(tmp_path / "a.onnx")).model
    weights = [value.const_value for value in fused.graph.initializers.values()]
    assert all(isinstance(x, ir.ExternalTensor) for x in weights if x.nbytes > 2048)
    (tmp_path / "b").mkdir()
    ir.save(fused, tmp_path / "b/b.onnx", external_data="b.data")
    feed = accepted_feed(exported.load(SOURCE), Trial(2, 11, "right"))
    assert_close(run(tmp_path / "b/b.onnx", feed), run(tmp_path / "a.onnx", feed), 1e-4)


def test_the_pass_refuses_a_target_that_is_not_onnx():
    with pytest.raises(fusion_pass.OptionError, match="writes ONNX"):
        fusion_pass.FuseAttentionPass("openvino")


def bert():
    """Two layers, spelled so that ONNX Runtime's optimiser finds their attention."""
    net, seeds = Net(17), iter(range(99))

    def linear(x):
        return net.Add(
            normal(32, seed=next(seeds)), net.MatMul(x, normal(32, 32, seed=next(seeds)) / 6)
        )

    def norm(x):
        return net.LayerNormalization(x, np.ones(32, np.float32), normal(32), axis=-1, epsilon=1e-5)

    x = norm(net.input("x", ["batch", "length", 32]))
    real = net.unsqueeze(net.unsqueeze(net.input("mask", ["batch", "length"], np.int64), 1), 2)
    bias = net.Mul(net.Sub(1.0, net.cast(real)), MIN)
    for _ in range(2):
        q, k, v = (
            net.Transpose(net.Reshape(linear(x), [0, 0, 4, 8]), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = net.Softmax(net.Add(net.Div(net.MatMul(q, k), 8**0.5), bias), axis=-1)
        y = net.Reshape(net.Transpose(net.MatMul(weights, v), perm=[0, 2, 1, 3]), [0, 0, 32])
        x = norm(net.Add(linear(y), x))
    return net.model(x)


def optimise(source, output):
    optimize_model(str(source), "bert", 4, 32, opt_level=0).save_model_to_file(str(output))


def quantise(source, output):
    quantize_dynamic(source, output, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})


def resave(source, output):
    """What the optimiser does first by default, in a session that lacks our library."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(output)
    onnxruntime.InferenceSession(source, options)


@pytest.mark.parametrize(
    ("order", "ops"),
    [
        ("optimise fuse", 2),
        ("fuse optimise", 2),
        ("quantise fuse", 2),
        ("fuse quantise", 2),
        ("resave optimise fuse quantise", 2),
        ("fuse optimise quantise", 2),
        ("fuse resave optimise", 0),
        ("fuse resave optimise fuse", 2),
        ("optimise quantise fuse", 2),
    ],
)
def test_the_optimiser_and_the_quantiser_may_run_before_or_after(tmp_path, order, ops):
    feed = {"x": normal(2, 9, 32), "mask": (np.arange(9) < [[9], [4]]).astype(np.int64)}
    want = run(bert(), feed)  # which loads our library, whose domain a saved model then imports
    onnx.save(bert(), path := tmp_path / "source.onnx")
    steps = {"optimise": optimise, "quantise": quantise, "resave": resave}
    steps["fuse"] = lambda source, output: fusion_pass.fuse(source).save(output)
    for step in order.split():
        steps[step](path, path := tmp_path / f"{step}.onnx")
    if "optimise fuse" in order and not order.startswith("fuse"):
        assert op_counts(onnx.load(tmp_path / "optimise.onnx"))["Attention"] == 2
    assert op_counts(onnx.load(path))["SDPA"] == ops
    for library in (True, False):
        got = run(path, feed, library=library, optimize=True)
        assert difference(got, want) < (0.1 if "quantise" in order else 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        "bert.dynamo.sdpa.tf5",
        "gpt_oss.dynamo.eager.tf5",
        "gptj.torchscript.eager.past.tf4",
        "llama.dynamo23.sdpa.past.tf5",
        "llama.torchscript.sdpa.past.tf4",
        "swinv2.torchscript.eager.tf4",
    ],
)
def test_an_inlined_body_is_reported_and_fused_again(tmp_path, name):
    source, inlined = exported.load(name), tmp_path / "inlined.onnx"
    first = fusion_pass.fuse(source, verify=False)
    first.save(tmp_path / "fused.onnx")
    resave(tmp_path / "fused.onnx", inlined)
    assert not op_counts(onnx.load(inlined))["SDPA"]
    assert "2 sites are the body of our op" in " ".join(command("inspect", inlined).stdout.split())
    again = fusion_pass.fuse(inlined)
    assert op_counts(again.model)["SDPA"] == 2
    assert [x.dense for x in again.report.sites] == [x.dense for x in first.report.sites]
    feed = accepted_feed(source, Trial(2, 11, "right"))
    assert_close(run(again.model, feed), run(source, feed), 1e-4)


INLINERS = {
    "onnx": inline_local_functions,
    "onnx_ir": lambda model: ir.to_proto(InlinePass()(ir.from_proto(model)).model),
}


def three_variants(net):
    q, k, v = qkv(net)
    masked = net.attention(q, k, v, lambda x: net.Where(net.Greater(net.distance(q, k), 0), MIN, x))
    biased = net.attention(masked, k, v, lambda x: net.Add(x, net.cast(net.distance(q, k))))
    return net.model(net.attention(biased, k, v))


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("inliner", INLINERS)
def test_a_body_that_is_only_inlined_has_one_site_for_each_op(inliner, opset):
    source = three_variants(Net(opset))
    inlined = INLINERS[inliner](fusion_pass.fuse(source, verify=False).model)
    assert op_counts(inlined)["Softmax"] == 9
    again = assert_fuses(inlined, qkv_feed(), sites=3)
    assert again.report.verification.unchecked is None
    assert {site.checked_on for site in again.report.sites} == {"captured"}
    assert_close(run(again.model, qkv_feed()), run(source, qkv_feed()))


def choice(net, number, result):
    """An If on `number < 1`, whose branches have the same names inside as any other's."""
    branches = {}
    for name, factor in (("then_branch", 0.2), ("else_branch", 0.3)):
        body = Net(net.opset)
        branches[name] = body.finish(result(body, body.constant(factor)))
    return net.If(net.Less(number, 1.0), **branches)


def attending(q):
    return lambda body, factor: body.attention(body.Mul(q, factor), "k", "v")


def test_only_a_fixed_choice_is_taken_out_and_its_names_do_not_clash():
    net = Net()
    x, _, _ = qkv(net)
    for _ in range(20):  # so that the outer graph has none of the branches' names
        net.constant(0.0)
    del net.graph.initializer[:]
    for number in (0.0, 1.0, net.input("number", [])):
        x = choice(net, number, attending(x))
    feeds = [qkv_feed() | {"number": np.array(number, np.float32)} for number in (0, 5)]
    assert op_counts(assert_fuses(net.model(x), *feeds, sites=4).model)["If"] == 1


@pytest.mark.parametrize("kind", ["no attention", "a sequence", "weights as inputs"])
def test_a_fixed_choice_that_is_unlike_our_body_stays(kind):
    net = Net(13)
    q, _, _ = qkv(net)
    if kind == "no attention":
        x = choice(net, 0.0, lambda body, factor: body.Mul(q, factor))
    elif kind == "a sequence":
        x = choice(net, 0.0, lambda body, c: body.SequenceConstruct(attending(q)(body, c)))
        x = net.SequenceAt(x, 0)
    else:
        x = choice(net, 0.0, attending(q))
    model = net.model(x)
    if kind == "weights as inputs":  # as IR version 3 requires
        model.ir_version = 3
        for graph, _ in graphs(model.graph):
            graph.input.extend(
                onnx.helper.make_tensor_value_info(w.name, w.data_type, w.dims)
                for w in graph.initializer
            )
    fused = fusion_pass.fuse(model).model
    assert op_counts(fused)["If"] == 1
    assert_close(run(fused, qkv_feed()), run(model, qkv_feed()))


def test_an_inlined_guard_is_not_taken_for_a_padding_mask(tmp_path):
    fusion_pass.fuse(exported.load("mpnet.torchscript.eager.tf4"), verify=False).save(
        tmp_path / "a"
    )
    resave(tmp_path / "a", tmp_path / "inlined.onnx")
    again = fusion_pass.fuse(tmp_path / "inlined.onnx")
    assert "still computes the padded tokens" in " ".join(again.report.notes)
    assert not any(site.packed for site in again.report.sites)
