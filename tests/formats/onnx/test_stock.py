"""The targets `onnx` and `ort`, on ONNX Runtime's own kernels."""

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass.formats.onnx.sessions import installed_release
from fusion_pass.formats.onnx.verify.variants import widened
from fusion_pass.verify.feeds import widened_feed
from fusion_pass.verify.samples import Trial
from models import exported
from models.net import MIN, Net
from models.spellings import spell
from tests.support import (
    accepted_feed,
    assert_close,
    finite_results,
    nodes,
    normal,
    op_counts,
    plain_attention,
    qkv,
    qkv_feed,
    run,
    session,
)

OPS = {"onnx": "Attention", "ort": "MultiHeadAttention"}
INEXPRESSIBLE = ("can only add", "soft cap", "number of heads")
DECODERS = ("codegen", "falcon", "gpt_neo", "llama.dynamo.", "mistral", "mpt", "opt")
PADDING = np.array([[1, 1, 1, 1, 0, 0], [0, 0, 1, 1, 1, 1], [0, 1, 0, 1, 1, 0], [0] * 6], bool)

each_target = pytest.mark.parametrize("target", OPS)


def stock_runs(model, feed):
    return [run(model, feed, library=False, optimize=optimize) for optimize in (False, True)]


def assert_fuses(model, target, *feeds, tolerance=2e-5, op=None, **options):
    result = fusion_pass.fuse(model, target, **options)
    counts = op_counts(result.model)
    assert (counts[op or OPS[target]], counts["Softmax"]) == (1, 0), str(result.report)
    assert result.report.sites[0].checked_on and not result.model.functions
    for feed in feeds:
        for got in stock_runs(result.model, feed):
            assert_close(got, run(model, feed), tolerance)
    return result


def the_op(result):
    (node,) = (node for node in nodes(result.model) if node.op_type.endswith("Attention"))
    return node, {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}


def of_one_length(net, kv_heads):
    """Q, K and V whose lengths the graph proves equal, as it does in self-attention."""
    q, k, v = qkv(net, kv_heads=kv_heads)
    shape = net.shape(net.size(q, 0), kv_heads, net.size(q, 2), 8)
    return q, net.Reshape(k, shape), net.Reshape(v, shape)


def decoder(fills=(MIN,), dtype=np.float32, kv_heads=2, guard=False, scores=lambda net, s: s):
    """Causal and padded. With two fills, the first is for the future and the second for padding."""
    net = Net(dtype=dtype)
    q, k, v = of_one_length(net, kv_heads)
    real = net.unsqueeze(net.input("real", ["batch", "length"], bool), 1, 2)
    past = net.LessOrEqual(net.arange(q, 2), net.unsqueeze(net.arange(q, 2), 1))
    keeps = [past, real] if len(fills) == 2 else [net.And(past, real)]

    def masked(s):
        s = scores(net, net.Mul(s, 0.3))
        for keep, fill in zip(keeps, fills, strict=True):
            s = net.Add(s, net.Where(keep, 0.0, fill))
        return s

    k, v = (net.repeat_heads(x, kv_heads, 4 // kv_heads) for x in (k, v))
    model = net.model(net.attention(q, k, v, masked, net.nan_guard if guard else lambda p: p))
    feed = qkv_feed(batch=4, kv_heads=kv_heads, queries=6, keys=6, dtype=dtype)
    return model, feed | {"real": PADDING}


@each_target
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
@pytest.mark.parametrize("fills", [[MIN], [MIN, MIN], [MIN, -1e4], [-1e9], [-100.0], [-np.inf]])
@pytest.mark.sampled(14)
def test_rows_that_are_masked_whole_come_out_as_in_the_source(target, kv_heads, fills):
    model, feed = decoder(fills, kv_heads=kv_heads, guard=fills == [-np.inf])
    assert np.isfinite(run(model, feed)[0]).all()
    assert_fuses(model, target, feed, tolerance=2e-3 if -1e4 in fills else 2e-5)


@each_target
@pytest.mark.parametrize("mode", ["fp32", "fp16"])
@pytest.mark.parametrize("fills", [[-65504.0], [-65504.0, -65504.0], [-np.inf]])
def test_a_float16_model_equals_its_source_computed_in_float32(target, mode, fills):
    model, feed = decoder(fills, np.float16, guard=True)
    fused = assert_fuses(model, target, softmax_precision=mode).model
    want = [x.astype(np.float16) for x in run(widened(model), widened_feed(feed))]
    for got in stock_runs(fused, feed):
        assert_close(got, want, 1e-2)


@each_target
def test_fp32_keeps_float16_scores_from_overflowing(target):
    net = Net(dtype=np.float16)
    model = net.model(net.attention(*qkv(net, size=64)))
    feed = qkv_feed(size=64, dtype=np.float16)
    feed |= {name: np.full_like(feed[name], 40) for name in "qk"}
    result = assert_fuses(model, target)
    for (got,) in stock_runs(result.model, feed):
        assert np.abs(got - feed["v"].mean(axis=2, keepdims=True)).max() < 1e-2
    assert any("ignore" in note for note in result.report.notes)


@each_target
@pytest.mark.parametrize("mode", ["fast", "bf16", "fp16", "int8"])
def test_the_report_says_that_a_mode_will_be_ignored(target, mode):
    notes = fusion_pass.fuse(plain_attention(), target, mode).report.notes
    assert any("will ignore fast, fp16, bf16 and int8" in note for note in notes)
    assert "ignore" not in str(fusion_pass.fuse(plain_attention(), target).report)


@each_target
def test_a_key_mask_a_negative_scale_and_lone_batches_suit_the_kernels(target):
    net = Net()
    q = net.input("q", [1, 4, "queries", 8])
    k, v = net.input("k", ["batch", 1, "keys", 8]), net.input("v", [1, 4, "keys", 3])
    bias = net.input("bias", ["batch", 1, 1, "keys"])
    model = net.model(net.attention(q, k, v, lambda s: net.Add(net.Mul(s, -0.4), bias)))
    feed = {"q": normal(1, 4, 5, 8), "k": normal(2, 1, 7, 8), "v": normal(1, 4, 7, 3)}
    feed["bias"] = normal(2, 1, 1, 7) + np.float32([0, MIN]).reshape(2, 1, 1, 1)
    assert_fuses(model, target, feed)


@each_target
def test_huge_values_in_the_padding_have_no_effect(target):
    model, feed = decoder()
    feed["k"] = np.where(PADDING[:, None, :, None], feed["k"], np.float32(1e30))
    want = run(model, feed)[0].swapaxes(1, 2)[PADDING]
    for (got,) in stock_runs(assert_fuses(model, target).model, feed):
        assert_close([got.swapaxes(1, 2)[PADDING]], [want])


@each_target
def test_a_run_time_scale_does_not_overflow_a_float16_query(target):
    net = Net(dtype=np.float16)
    scale = net.input("scale", [])
    model = net.model(net.attention(*qkv(net), lambda s: net.Mul(s, scale)))
    feed = qkv_feed(dtype=np.float16) | {"scale": np.array(100, np.float16)}
    feed["q"] *= 1000
    feed["k"] /= 30000
    assert_fuses(model, target, feed, tolerance=2e-2, softmax_precision="fp16")


def test_other_ops_of_onnx_runtime_do_not_count_as_fused_attention():
    net = Net()
    model = net.model(net.Gelu(net.attention(*qkv(net)), domain="com.microsoft"))
    assert "already" not in str(assert_fuses(model, "ort", qkv_feed()).report)


@each_target
def test_our_own_op_is_not_passed_off_as_a_stock_one(target):
    with pytest.raises(fusion_pass.OptionError, match="fuse the original"):
        fusion_pass.fuse(fusion_pass.fuse(plain_attention()).model, target)


@each_target
def test_a_plain_causal_mask_becomes_the_flag(target):
    net = Net()
    q, k, v = of_one_length(net, 4)
    ahead = net.Greater(net.distance(q, q), 0)
    model = net.model(net.attention(q, k, v, lambda s: net.Where(ahead, MIN, s)))
    feeds = (qkv_feed(queries=n, keys=n) for n in (1, 6))
    node, attributes = the_op(assert_fuses(model, target, *feeds))
    assert len(node.input) == 3
    assert attributes["is_causal" if target == "onnx" else "unidirectional"] == 1


@each_target
def test_what_the_op_cannot_express_is_left_alone_with_the_reason(target):
    net = Net()
    q, k, v = qkv(net)
    ahead = net.Greater(net.distance(q, k), 0)
    model = net.model(net.attention(q, k, v, lambda s: net.Where(ahead, -1e4, s)))
    result = fusion_pass.fuse(model, target)
    assert "sets masked scores to -10000" in result.report.sites[0].reason
    assert result.model == model


def capped(net, s):
    return net.Mul(net.Tanh(net.Div(s, 2.0)), 2.0)


def test_a_soft_cap_needs_a_runtime_that_caps_before_it_masks():
    model, feed = decoder(scores=capped)
    assert "no soft cap" in fusion_pass.fuse(model, "ort").report.sites[0].reason
    if installed_release() < (1, 27):
        assert "before 1.27" in fusion_pass.fuse(model, "onnx").report.sites[0].reason
    else:
        notes = assert_fuses(model, "onnx", feed).report.sites[0].notes
        assert "1.27 or later" in notes[-2]


@each_target
@pytest.mark.parametrize("fills", [[MIN], [MIN, MIN], [-np.inf], [-65504.0], [MIN, -1e4]])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_unspecified_padding_gives_the_causal_forms_and_the_same_real_rows(target, fills, dtype):
    fills = [max(fill, -65504.0) if dtype == np.float16 else fill for fill in fills]
    model, feed = decoder(fills, dtype)
    op = "GroupQueryAttention" if target == "ort" else None
    result = assert_fuses(model, target, op=op, unspecified_padding=True)
    assert "padded positions are unspecified" in str(result.report)
    assert result.report.verification.input_sets == 3
    if target == "onnx" and installed_release() > (1, 23, 0):
        assert the_op(result)[1]["is_causal"] == 1
    if target == "ort" and -1e4 not in fills:  # which would not be sure to hide a key
        assert len(the_op(result)[0].input) == 7, "it has a mask"
    (want,) = run(widened(model), widened_feed(feed))
    for (got,) in stock_runs(result.model, feed):
        assert np.isfinite(got).all()
        errors = np.abs(got - want).max(axis=(1, 3))[PADDING]
        assert errors.max() < (1e-2 if dtype == np.float16 else 1e-5)


def test_unspecified_padding_lets_ort_cap_the_scores():
    model, feed = decoder(scores=capped)
    feed["real"] = np.ones_like(PADDING)
    assert_fuses(model, "ort", feed, op="GroupQueryAttention", unspecified_padding=True)


@each_target
def test_unspecified_padding_does_not_excuse_a_wrong_real_row(target, monkeypatch):
    monkeypatch.setattr("fusion_pass.lower.stock_call.abs", lambda x: 2 * x, raising=False)
    with pytest.raises(fusion_pass.MismatchError):
        fusion_pass.fuse(decoder()[0], target, unspecified_padding=True)


@pytest.mark.parametrize("target", ["openvino", "openvino-gpu"])
def test_other_targets_refuse_unspecified_padding(target):
    with pytest.raises(fusion_pass.OptionError, match="only openvino-cpu gains"):
        fusion_pass.fuse(plain_attention(), target, unspecified_padding=True)


@each_target
def test_fusing_again_changes_nothing_and_the_other_targets_take_the_result(target):
    model, feed = decoder([MIN, MIN], kv_heads=4)
    fused = assert_fuses(model, target).model
    again = fusion_pass.fuse(fused, target)
    assert again.model == fused and not again.report.sites
    assert "1 fused ops" in again.report.notes[0]
    assert_fuses(fused, next(other for other in OPS if other != target), feed)
    assert_close(run(fusion_pass.fuse(fused).model, feed), run(model, feed))


@each_target
@pytest.mark.parametrize("loose", [False, True])
def test_sites_inside_both_branches_of_an_if_are_fused(target, loose):
    net = Net(13)
    q, k, v = qkv(net)
    bias, branches = net.input("bias", ["batch", 1, 1, "keys"]), {}
    for name, scale in (("then_branch", 0.3), ("else_branch", 0.7)):
        body = net.body()
        y = body.attention(q, k, v, lambda s, b=body, x=scale: b.Add(b.Mul(s, x), bias))
        branches[name] = body.finish(y)
    model = net.model(net.If(net.input("which", [], bool), **branches))
    fused = fusion_pass.fuse(model, target, unspecified_padding=loose).model
    assert op_counts(fused)[OPS[target]] == 2
    for which in (True, False):
        feed = qkv_feed() | {"bias": normal(2, 1, 1, 7), "which": np.array(which)}
        assert_close(run(fused, feed, library=False), run(model, feed))


@each_target
@pytest.mark.parametrize("seed", range(200))
@pytest.mark.sampled(100)
def test_random_spellings_keep_their_outputs(target, seed):
    case = spell(seed)
    result = fusion_pass.fuse(case.model, target, verify=seed % 4 == 0)
    (site,) = result.report.sites
    if case.is_attention and not site.fused:
        assert any(cause in site.reason for cause in INEXPRESSIBLE)
    assert op_counts(result.model)["Softmax"] == (not site.fused)
    fused = session(result.model, library=False, optimize=site.fused)
    for feed, want in finite_results(case.model, case.feeds):
        assert_close(fused.run(None, feed), want, tolerance=2e-3)


@each_target
@pytest.mark.parametrize("name", [n for n in exported.names() if n.startswith(DECODERS)])
@pytest.mark.sampled(8)
def test_with_unspecified_padding_real_decoders_keep_their_real_tokens(target, name):
    model, feed = exported.load(name), accepted_feed(exported.load(name), Trial(3, 19, "left"))
    result = fusion_pass.fuse(model, target, inputs=feed, unspecified_padding=True)
    assert all(site.checked_on for site in result.report.sites) and result.report.fused == 2
    got, want = run(result.model, feed, library=False, optimize=True)[0], run(model, feed)[0]
    real = feed["attention_mask"][:, -got.shape[1] :].astype(bool)
    assert np.isfinite(got).all() and not real.all()
    assert_close([got[real]], [want[real]], 2e-2 if "fp16" in name else 1e-4)


@each_target
@pytest.mark.parametrize("name", exported.names())
@pytest.mark.sampled(16)
def test_real_exports_keep_their_outputs(target, name):
    model = exported.load(name)
    result = fusion_pass.fuse(model, target, verify=False)
    left = [site.reason for site in result.report.sites if not site.fused]
    if name.startswith(("gemma2", "openai-gpt")):  # a soft cap, and scores times a 0/1 mask
        assert all("native can fuse it" in reason for reason in left)
    else:
        assert len(left) == 2 * name.startswith("gpt_oss"), left  # its routers
    for side in ("left", "right"):
        feed = accepted_feed(model, Trial(3, 19, side))
        got = run(result.model, feed, library=False, optimize=True)
        assert_close(got, run(model, feed), 2e-2 if "fp16" in name else 1e-4)
