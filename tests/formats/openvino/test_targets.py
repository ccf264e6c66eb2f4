"""The targets openvino and openvino-gpu, on the CPU plugin."""

import numpy as np
import pytest

import fusion_pass
from fusion_pass import MismatchError, OptionError
from fusion_pass.formats.openvino.devices import exact_settings
from fusion_pass.formats.openvino.op import fused_ops
from fusion_pass.formats.openvino.package import ov
from fusion_pass.formats.openvino.targets import gpu as openvino_gpu
from fusion_pass.formats.openvino.targets import stock as openvino_stock
from fusion_pass.formats.openvino.targets.pinning import ATTRIBUTE
from fusion_pass.formats.openvino.verify import runner as ov_runner
from fusion_pass.formats.openvino.verify import subject as ov_subject
from fusion_pass.formats.openvino.walk import all_nodes
from fusion_pass.op.attention import Attention, Operand, Term
from fusion_pass.verify.compare import difference
from fusion_pass.verify.samples import Trial
from models import exported, ov_nets
from models.net import MIN, Net
from models.ov_nets import attention, operands, ops
from models.spellings import spell
from tests.formats.openvino.support import (
    TARGETS,
    UNCOMPILABLE,
    assert_fuses,
    assert_matches_reference,
    compiled,
    source_outputs,
    type_counts,
    with_floats,
)
from tests.kernels.cases import random_attention
from tests.match.test_exports import RELATIVE_BIAS, accepted_feed
from tests.support import assert_close, finite_results, normal, qkv, qkv_feed, run

targets = pytest.mark.parametrize("target", TARGETS)


def stock(*extras, causal=False, inputs=None):
    inputs = inputs or operands()
    given = [x.output(0) for x in (*inputs, *extras)]
    factory = ov.utils.node_factory.NodeFactory("opset13")
    node = factory.create("ScaledDotProductAttention", given, {"causal": causal})
    return ov.Model([node], [x for x in (*inputs, *extras) if isinstance(x, ov.op.Parameter)])


@pytest.mark.parametrize("name", exported.names())
@pytest.mark.sampled(8)
def test_real_exports_are_fused_and_checked_as_ir(name):
    """The targets take turns. ONNX Runtime on the export itself is the judge."""
    target = sorted(TARGETS)[exported.names().index(name) % 2]
    source = exported.load(name)
    result = fusion_pass.fuse(ov_nets.converted(name), target)
    reasons = [
        site.reason for site in result.report.sites if "probabilities go" not in str(site.reason)
    ]
    if target == "openvino" and any("openvino-gpu" in str(reason) for reason in reasons):
        result = fusion_pass.fuse(ov_nets.converted(name), target := "openvino-gpu")
    fused = [site for site in result.report.sites if site.fused]
    assert len(fused) == len(reasons) >= 2, str(result.report)
    assert all(site.checked_on for site in fused)
    assert name.startswith(RELATIVE_BIAS) or "dense" not in " ".join(s.description for s in fused)
    if name in UNCOMPILABLE:
        with pytest.raises(RuntimeError):
            ov.Core().compile_model(ov_nets.converted(name), "CPU")
        assert "OpenVINO cannot compile it" in result.report.verification.unchecked
        return
    assert result.report.verification.error is not None
    feed = accepted_feed(source, Trial(3, 19, "left"))
    tolerance = 2e-2 if "fp16" in name else 1e-4
    got = compiled(result.model)(feed).to_tuple()
    assert_close(got, run(source, feed), tolerance)


@pytest.mark.parametrize("seed", range(1000, 1080))
@pytest.mark.sampled(30)
def test_random_spellings_keep_their_outputs_through_the_onnx_reader(seed):
    case = spell(seed)
    result = fusion_pass.fuse(case.model, sorted(TARGETS)[seed % 2], verify=False)
    if case.is_attention:
        (site,) = result.report.sites
        assert site.fused or "the target openvino-gpu can fuse it" in site.reason
    fused = compiled(result.model, SNIPPETS_MODE="DISABLE")
    for feed, want in finite_results(case.model, case.feeds):
        assert_close(fused(feed).to_tuple(), want, tolerance=2e-3)


@pytest.mark.parametrize("seed", range(40))
def test_our_op_runs_as_ordinary_ops_without_a_gpu(seed):
    case = with_floats(random_attention(seed), np.float32)
    assert_matches_reference(case, "CPU", dynamic=seed % 2 == 0)


@targets
def test_the_callers_model_is_not_changed_and_a_second_fusion_changes_nothing(target):
    model = ov_nets.projected()
    before = [
        (node.get_friendly_name(), len(node.output(0).target_inputs))
        for node in model.get_ordered_ops()
    ]
    once = assert_fuses(model, target, {"x": normal(2, 9, 32)})
    assert before == [
        (n.get_friendly_name(), len(n.output(0).target_inputs)) for n in model.get_ordered_ops()
    ]
    twice = fusion_pass.fuse(once.model, target)
    assert type_counts(twice.model) == type_counts(once.model)
    assert not twice.report.sites and "left as they are" in twice.report.notes[0]


def test_ir_gets_the_stock_op_by_default_and_cannot_become_onnx():
    assert fusion_pass.fuse(ov_nets.plain()).report.target == "openvino"
    with pytest.raises(OptionError, match="must be openvino, openvino-cpu or openvino-gpu"):
        fusion_pass.fuse(ov_nets.plain(), "native")
    with pytest.raises(OptionError, match="holds our own op"):
        fusion_pass.fuse(
            ours := fusion_pass.fuse(ov_nets.plain(), "openvino-gpu").model, "openvino"
        )
    assert fusion_pass.fuse(ours).report.target == "openvino-gpu"


def half(values):
    return ops.convert(ops.constant(values.astype(np.float16)), np.float32)


def int8(values):
    stored = ops.constant(np.round(values * 64 + 128).clip(0, 255).astype(np.uint8))
    shifted = ops.subtract(ops.convert(stored, np.float32), np.full((32, 1), 128, np.float32))
    return ops.multiply(shifted, np.full((32, 1), 1 / 64, np.float32))


@targets
@pytest.mark.parametrize(("weights", "element"), [(half, "f16"), (int8, "u8")])
def test_compressed_weights_stay_compressed(target, weights, element):
    result = assert_fuses(ov_nets.projected(weights), target, {"x": normal(2, 9, 32)})
    constants = (node for node in all_nodes(result.model) if isinstance(node, ov.op.Constant))
    assert sum(node.get_element_type().to_string() == element for node in constants) == 3


def quantised(x):
    return ops.fake_quantize(x, *np.array([-4, 4, -4, 4], np.float32), 256)


@targets
def test_quantised_operands_are_fused_and_quantised_probabilities_are_not(target):
    inputs = operands()
    assert_fuses(ov.Model([attention(*map(quantised, inputs))], inputs), target, qkv_feed())
    model = ov.Model([attention(*inputs, probabilities=quantised)], inputs)
    (site,) = fusion_pass.fuse(model, target).report.sites
    assert "quantised by FakeQuantize" in site.reason
    assert fusion_pass.fuse(model, target, "int8").report.fused


@targets
def test_attention_in_both_branches_of_an_if_is_fused(target):
    feeds = [qkv_feed() | {"flag": np.array(flag)} for flag in (True, False)]
    assert_fuses(ov_nets.branching(), target, *feeds, sites=2)


@targets
def test_a_stateful_decoder_keeps_its_state(target):
    model = ov_nets.stateful("llama.torchscript.sdpa.past.tf4")
    result = assert_fuses(model, target, sites=2)
    assert [site.checked_on for site in result.report.sites] == ["generated"] * 2
    assert result.report.verification.error < 1e-4
    requests = [compiled(x).create_infer_request() for x in (result.model, model)]
    assert len(requests[0].query_state()) == 4
    seen = 0
    for count in (6, 1, 1, 3):
        positions = np.arange(seen, seen := seen + count) + np.zeros((2, 1), np.int64)
        feed = {
            "input_ids": positions + np.array([[0], [3]]),
            "attention_mask": (np.arange(seen) >= [[0], [2]]).astype(np.int64),
            "position_ids": positions,
            "beam_idx": np.arange(2, dtype=np.int32),
        }
        feed = {port.any_name: feed[port.any_name] for port in model.inputs}
        assert_close(*(request.infer(feed).to_tuple() for request in requests), 1e-4)


@targets
@pytest.mark.parametrize("dtype", [bool, np.float32])
def test_left_padding_no_longer_turns_a_stock_op_into_nan(target, dtype):
    model = stock(ops.parameter([-1, 1, -1, -1], dtype, name="mask"))
    keep = np.tri(7, dtype=bool) & (np.arange(7) >= np.array([0, 3]).reshape(2, 1, 1, 1))
    mask = keep if dtype is bool else np.where(keep, 0, -np.inf).astype(np.float32)
    feed = qkv_feed(queries=7) | {"mask": mask}
    assert np.isnan(source_outputs(model, feed)[0]).any()
    assert np.isfinite(compiled(assert_fuses(model, target, feed).model)(feed)[0]).all()


@targets
def test_every_form_of_the_stock_op_is_read(target):
    bias, scale = ops.constant(normal(1, 4, 1, 1)), ops.constant(np.float32(0.7))
    ignored = ops.parameter([-1, 1, 1, -1], np.float32, name="mask")
    flat = [ops.parameter([-1, -1, 8], np.float32, name=name) for name in "qkv"]
    feed = qkv_feed()
    assert_fuses(stock(), target, feed)
    assert_fuses(stock(bias, scale), target, feed)
    assert_fuses(stock(bias, scale, ops.constant(normal(1, 4, 1, 1, seed=1))), target, feed)
    causal = assert_fuses(stock(ignored, causal=True), target, feed | {"mask": normal(2, 1, 1, 7)})
    assert causal.report.sites[0].description == "4 heads of 8, causal"
    assert_fuses(stock(inputs=operands(kv_heads=1)), target, qkv_feed(kv_heads=1))
    assert_fuses(stock(inputs=flat), target, {name: x[0] for name, x in feed.items()})


@pytest.mark.parametrize(
    ("scores", "reason"),
    [
        (lambda x: ops.tanh(x), "has no soft cap"),
        (lambda x: ops.maximum(x, np.float32(-2)), "raises low scores to -2"),
        (lambda x: ops.select(np.arange(7) < 4, x, np.float32(-3)), "sets masked scores to -3"),
    ],
)
def test_what_the_stock_op_cannot_express_is_left_to_our_own(scores, reason):
    inputs = operands()
    model = ov.Model([attention(*inputs, scores)], inputs)
    (site,) = fusion_pass.fuse(model, "openvino").report.sites
    assert reason in site.reason and "openvino-gpu" in site.reason
    assert_fuses(model, "openvino-gpu", qkv_feed(), inputs=qkv_feed())


@pytest.mark.parametrize("guard", [False, True])
@pytest.mark.parametrize("fill", [MIN, -np.inf])
def test_the_stock_op_keeps_the_sources_fully_masked_rows(fill, guard):
    inputs = [*operands(), ops.parameter([-1, 1, 1, -1], bool, name="mask")]
    output = attention(
        *inputs[:3],
        lambda x: ops.select(inputs[3], x, np.float32(fill)),
        lambda p: ops.select(ops.is_nan(p), np.float32(0), p) if guard else p,
    )
    feed = qkv_feed() | {"mask": np.arange(7) < np.array([0, 4]).reshape(2, 1, 1, 1)}
    result = assert_fuses(ov.Model([output], inputs), "openvino", feed)
    want = feed["v"][0].mean(axis=1) * (fill == MIN)
    np.testing.assert_allclose(compiled(result.model)(feed)[0][0, :, 0], want, atol=1e-6)


def test_the_stock_op_survives_a_first_run_on_one_key():
    feeds = [qkv_feed(queries=queries, keys=keys) for queries, keys in ((1, 1), (5, 7), (1, 9))]
    assert_fuses(ov_nets.plain(), "openvino", *feeds)


@pytest.mark.parametrize("mode", ["fp32", "fp16"])
def test_fp32_is_pinned_in_the_file_and_other_modes_are_reported(tmp_path, mode):
    result = fusion_pass.fuse(ov_nets.plain(), "openvino", mode)
    result.save(tmp_path / "fused.xml")
    assert (ATTRIBUTE in (tmp_path / "fused.xml").read_text()) == (mode == "fp32")
    assert any("no precision setting" in note for note in result.report.notes) == (mode != "fp32")


@pytest.mark.gpu_f16
def test_a_pinned_stock_op_does_not_overflow_in_a_float16_model():
    model, feed = ov_nets.plain(), {name: 400 * x for name, x in qkv_feed().items()}
    want = source_outputs(model, feed)[0]
    pinned, free = (
        fusion_pass.compile_openvino(fusion_pass.fuse(model, "openvino", mode).model, "GPU")(feed)
        for mode in ("fp32", "fp16")
    )
    assert difference(pinned[0], want) < 1e-2 < difference(free[0], want)


def test_a_wrong_fusion_is_caught(monkeypatch):
    lower = openvino_gpu.lower

    def spoiled(editor, site):
        lower(editor, site)
        editor.writer(site.anchor).write(site.result).get_node().stored["settings"] = "scale=0.31"

    monkeypatch.setattr(openvino_gpu, "lower", spoiled)
    with pytest.raises(MismatchError, match="differs from its source"):
        fusion_pass.fuse(ov_nets.plain(), "openvino-gpu")


@pytest.mark.parametrize("culprit", ["the plugin", "the lowering"])
def test_a_mismatch_says_whether_the_plugins_own_op_is_at_fault(monkeypatch, culprit):
    def spoil(nodes):
        for node in (x for x in nodes if x.get_type_name() == TARGETS["openvino"]):
            node.input(4).replace_source_output(ops.constant(np.float32(0.31)).output(0))

    compile_owned, pinned_op = ov_runner.compile_owned, openvino_stock.pinned_op
    if culprit == "the plugin":
        monkeypatch.setattr(
            ov_runner, "compile_owned", lambda m, *x: spoil(all_nodes(m)) or compile_owned(m, *x)
        )
    else:
        monkeypatch.setattr(
            openvino_stock, "pinned_op", lambda *x, **y: spoil([op := pinned_op(*x, **y)]) or op
        )
    with pytest.raises(MismatchError, match="differs from its source") as error:
        fusion_pass.fuse(ov_nets.plain(), "openvino")
    assert ("the fault is in how OpenVINO runs them" in str(error.value)) == (
        culprit == "the plugin"
    )


def test_a_model_that_amplifies_rounding_is_judged_by_its_own_sensitivity():
    inputs = operands()
    model = ov.Model([ops.sin(ops.multiply(attention(*inputs), np.float32(1e5)))], inputs)
    verification = fusion_pass.fuse(model, "openvino-gpu").report.verification
    assert 1e-4 < verification.error <= 4 * verification.sensitivity


def test_auto_keeps_fp32_where_the_kernel_cannot_be_measured():
    result = fusion_pass.fuse(ov_nets.plain(), "openvino-gpu", "auto")
    assert next(fused_ops(result.model)).attention.precision == "fp32"
    assert any("auto keeps fp32" in note for note in result.report.notes)


@pytest.mark.parametrize("name", ["gpt_oss.dynamo.eager.tf5", "mpt.torchscript.eager.tf4"])
def test_the_native_targets_output_compiles_in_openvino(name):
    source = exported.load(name)
    feed = accepted_feed(source, Trial(3, 19, "left"))
    got = compiled(fusion_pass.fuse(source, verify=False).model)(feed).to_tuple()
    assert_close(got, run(source, feed), 1e-4)


@targets
def test_a_window_mask_of_another_length_than_the_keys_still_fails(target):
    net = Net()
    q, k, v = qkv(net)
    distance = net.distance(q, net.input("other", ["batch", 1, "columns", 1]))
    keep = net.And(net.LessOrEqual(distance, 0), net.Greater(distance, -3))
    model = net.model(net.attention(q, k, v, lambda s: net.Where(keep, s, MIN)))
    fitting, short = (qkv_feed() | {"other": normal(2, 1, n, 1)} for n in (7, 6))
    result = assert_fuses(model, target, fitting)
    assert "window 3" in result.report.sites[0].description
    with pytest.raises(RuntimeError, match="as_long_as_the_keys"):
        compiled(result.model)(short)


def cached(x):
    """All that `x` has been so far, and the node that stores it."""
    info = ov.op.util.VariableInfo()
    info.data_shape, info.data_type, info.variable_id = (
        x.partial_shape,
        x.element_type,
        x.friendly_name,
    )
    variable = ov.op.util.Variable(info)
    joined = ops.concat([ops.read_value(ops.constant(np.zeros((2, 4, 0, 8), "f")), variable), x], 2)
    return joined, ops.assign(joined, variable)


def position(x):
    return ops.range(0, ops.gather(ops.shape_of(x), 2, 0), 1, "i64")


def test_a_mask_from_the_top_left_does_not_become_a_flag_that_a_cache_would_move():
    inputs = operands()
    (k, v), assigns = zip(*map(cached, inputs[1:]), strict=True)
    keep = ops.less_equal(position(k), ops.unsqueeze(position(inputs[0]), 1))
    output = attention(inputs[0], k, v, lambda s: ops.select(keep, s, np.float32(-np.inf)))
    model = ov.Model([ops.result(output)], assigns, inputs)
    fused = assert_fuses(model, "openvino").model
    requests = [compiled(x).create_infer_request() for x in (fused, model)]
    for count in (3, 1, 2):
        feed = qkv_feed(queries=count, keys=count)
        assert_close(*(request.infer(feed).to_tuple() for request in requests))


@targets
def test_a_causal_flag_over_a_cache_is_left_alone(target):
    inputs = operands()
    (k, v), assigns = zip(*map(cached, inputs[1:]), strict=True)
    output = ops.scaled_dot_product_attention(inputs[0], k, v, causal=True)
    (site,) = fusion_pass.fuse(ov.Model([ops.result(output)], assigns, inputs), target).report.sites
    assert "from the first key or from the last" in site.reason


@targets
def test_a_position_beyond_a_stored_triangle_picks_a_row_of_zeros(target):
    inputs = [*operands(), ops.parameter([-1], np.int64, name="positions")]
    keep = ops.gather(np.tri(7, dtype=bool), inputs[3], 0)
    output = attention(*inputs[:3], lambda s: ops.select(keep, s, np.float32(MIN)))
    feed = qkv_feed() | {"positions": np.array([0, 6, 7, -1, -9])}
    assert_fuses(ov.Model([output], inputs), target, feed, inputs=feed)


@targets
def test_one_query_head_may_be_broadcast_over_heads_of_unknown_number(target):
    inputs = [ops.parameter([-1, -1, -1, 8], np.float32, name=name) for name in "qkv"]
    assert_fuses(ov.Model([attention(*inputs)], inputs), target, qkv_feed(heads=1), qkv_feed())


@pytest.mark.parametrize("device", ["CPU", pytest.param("GPU", marks=pytest.mark.gpu)])
def test_one_query_may_be_broadcast_over_the_rows_of_a_mask(device):
    operands = (Operand(x) for x in qkv_feed(queries=1).values())
    term = Term(bias=normal(1, 1, 5, 1), right=0, fill=MIN)
    assert_matches_reference(Attention(*operands, terms=(term,)), device, dynamic=True)


def test_verification_survives_inputs_that_do_not_fit_on_one_thread(monkeypatch):
    lone = exact_settings("CPU") | {"INFERENCE_NUM_THREADS": 1}
    monkeypatch.setattr(ov_subject, "exact_settings", lambda _: lone)
    inputs = [*operands(), ops.parameter([-1, 1, -1, -1], np.float32, name="mask")]
    model = ov.Model([attention(*inputs[:3], lambda s: ops.add(s, inputs[3]))], inputs)
    assert fusion_pass.fuse(model).report.verification.error < 1e-5
