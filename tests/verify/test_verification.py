import sys
from dataclasses import replace

import numpy as np
import pytest

import fusion_pass
from fusion_pass.cli.comparison import verify_pair
from fusion_pass.formats.onnx.editor import Editor
from fusion_pass.kernels.library import loop_timings
from fusion_pass.op import stored
from fusion_pass.op.precision import BOUNDS
from fusion_pass.progress import silent
from fusion_pass.verify import memory
from fusion_pass.verify.compare import difference
from models import exported
from models.net import MIN, Net
from tests.support import D, assert_fuses, normal, plain_attention, qkv, qkv_feed


def sabotage(monkeypatch, change):
    """Plants a bug between the matcher and the op."""
    real = stored.encode
    monkeypatch.setattr(stored, "encode", lambda attention: real(change(attention)))


def with_term(**fields):
    return lambda attention: replace(attention, terms=(replace(attention.terms[0], **fields),))


@pytest.mark.parametrize(
    "bug",
    [
        lambda attention: replace(attention, scale=attention.scale * 1.01),
        with_term(right=1),
        with_term(left=15),
        with_term(fill=-np.inf),  # shows only in rows that left padding masks whole
    ],
)
@pytest.mark.parametrize("whole_model_runs", [True, False])
def test_a_wrong_site_is_caught(monkeypatch, bug, whole_model_runs):
    sabotage(monkeypatch, bug)
    if not whole_model_runs:
        monkeypatch.setattr(
            "fusion_pass.formats.onnx.verify.subject.weight_bytes", lambda proto: 2**60
        )
    with pytest.raises(fusion_pass.MismatchError, match="differs from its source"):
        fusion_pass.fuse(exported.load("llama.dynamo.sdpa.tf5"))


def test_a_wrong_edit_outside_the_sites_is_caught(monkeypatch):
    real = Editor.commit

    def commit(editor, keep):
        real(editor, keep)
        next(node for node in editor.model.graph if node.op_type == "Add").op_type = "Sub"

    monkeypatch.setattr(Editor, "commit", commit)
    net = Net()
    with pytest.raises(fusion_pass.MismatchError, match="rounding explains only"):
        fusion_pass.fuse(net.model(net.Add(net.attention(*qkv(net)), 0.01)))


def test_a_model_that_amplifies_rounding_is_no_mismatch():
    net = Net()
    verification = fusion_pass.fuse(
        net.model(net.Sin(net.Mul(net.attention(*qkv(net)), 1e5)))
    ).report.verification
    assert 1e-3 < verification.error <= 4 * verification.sensitivity


@pytest.mark.parametrize("size", [8, 64])
def test_rows_that_a_fill_of_10000_leaves_coarse_are_no_mismatch(size):
    net = Net()
    model = net.model(
        net.attention(*qkv(net, size=size), lambda s: net.Add(net.Mul(s, 0.3), -10000.0))
    )
    feed = qkv_feed(queries=400, keys=9, size=size)
    result = fusion_pass.fuse(model, inputs=feed)
    assert result.report.sites[0].error > 2e-5
    assert verify_pair(model, result.model, feed, silent).error < 2e-3


def pair(finish, scales=(0.3, 0.6)):
    nets = Net(), Net()
    ends = [
        finish(net, net.attention(*qkv(net), lambda s, net=net, c=c: net.Mul(s, c)))
        for net, c in zip(nets, scales, strict=True)
    ]
    return *(net.model(*end) for net, end in zip(nets, ends, strict=True)), None, silent


@pytest.mark.parametrize(
    "finish",
    [
        lambda net, y: [net.Sin(net.Mul(y, 1e7)), y],
        lambda net, y: [net.Where(np.arange(D) < 2, y, -1e9)],
    ],
)
def test_neither_a_chaotic_output_nor_a_mask_fill_hides_a_real_difference(finish):
    with pytest.raises(fusion_pass.MismatchError, match="rounding explains only"):
        verify_pair(*pair(finish))


def rounded_after_attention(width, factor=1.0):
    net = Net()
    weight = net.weight(normal(D, width) * np.float32(factor))
    return net.model(net.cast(net.MatMul(net.attention(*qkv(net)), weight), np.float16))


@pytest.mark.parametrize("width", [8, 64, 512, 2048])
def test_float32_attention_in_a_float16_model_is_no_mismatch_but_a_real_change_is(width):
    source = rounded_after_attention(width)
    assert fusion_pass.fuse(source).report.verification.error < 2**-10
    wrong = fusion_pass.fuse(rounded_after_attention(width, 1.01), verify=False).model
    with pytest.raises(fusion_pass.MismatchError, match="differs by"):
        verify_pair(source, wrong, None, silent)


def pooled(dtype, factor=1.0):
    """Float16 embeddings, a float32 attention, and a masked sum in `dtype`."""
    net = Net()
    ids, mask = (net.input(x, ["b", "s"], np.int64) for x in ("input_ids", "attention_mask"))
    x = net.unsqueeze(net.cast(net.Gather(normal(50, D, dtype=np.float16), ids)), 1)
    bias = net.Mul(net.Sub(1.0, net.cast(net.unsqueeze(mask, 1, 2))), MIN)
    y = net.Squeeze(net.attention(x, x, x, lambda s: net.Add(net.Mul(s, 0.1), bias)), [1])
    y = net.Mul(net.cast(net.Mul(y, factor), dtype), net.cast(net.unsqueeze(mask, 2), dtype))
    return net.model(net.ReduceSum(y, [1], keepdims=0))


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_rounding_that_packing_moves_is_no_mismatch_but_a_real_change_is(dtype):
    result = fusion_pass.fuse(source := pooled(dtype))
    assert result.report.sites[0].packed
    assert verify_pair(source, result.model, None, silent).error < 2**-10
    wrong = fusion_pass.fuse(pooled(dtype, 1.006), verify=False).model  # within 8 ulps
    with pytest.raises(fusion_pass.MismatchError, match="differs by"):
        verify_pair(source, wrong, None, silent)


@pytest.mark.parametrize(
    ("mode", "loop"), [("fp32", "floats"), ("int8", "floats"), ("int8", "pairs")]
)
def test_float16_scores_in_a_site_with_a_float32_output_are_no_mismatch(mode, loop, monkeypatch):
    if loop not in loop_timings():
        pytest.skip("this CPU has no bfloat16 products")
    monkeypatch.setenv("FUSION_PASS_PRODUCTS", loop)  # or a timing would choose it
    net = Net()
    q, k, v = qkv(net)
    y = net.attention(net.cast(q, np.float16), net.cast(k, np.float16), v, net.cast)
    model = net.model(net.Tanh(net.MatMul(y, net.weight(normal(D, D)))))
    report = fusion_pass.fuse(model, softmax_precision=mode).report
    assert report.fused == 1 and report.sites[0].error < BOUNDS[mode].weights
    assert report.verification.error < {"floats": 2**-7, "pairs": 2**-4}[loop]


def test_outputs_with_no_finite_value_are_not_called_equal():
    with pytest.raises(fusion_pass.ModelError, match="no finite value"):
        verify_pair(*pair(lambda net, y: [net.Mul(y, np.nan)]))
    feed = qkv_feed() | {"q": np.full((2, 4, 5, D), np.nan, np.float32)}
    report = fusion_pass.fuse(plain_attention(), inputs=feed).report
    assert (report.sites[0].checked_on, report.verification.error) == ("generated", None)


def unchecked(model):
    report = fusion_pass.fuse(model).report
    assert report.sites[0].error < 1e-5
    assert report.verification.error is None
    assert "The whole model was not checked" in str(report)
    return report.sites[0].checked_on, report.verification.unchecked


def test_a_model_that_draws_random_numbers_has_only_its_sites_checked():
    net = Net()
    q, k, v = qkv(net)
    checked_on, reason = unchecked(net.model(net.attention(net.RandomNormalLike(q), k, v)))
    assert checked_on == "captured" and "random numbers in RandomNormalLike" in reason


def test_a_model_with_an_unknown_op_has_only_its_sites_checked():
    net = Net()
    checked_on, reason = unchecked(
        net.model(net.Mystery(net.attention(*qkv(net)), domain="someone"))
    )
    assert checked_on == "generated" and "cannot load" in reason


def test_a_model_that_accepts_no_generated_input_has_only_its_sites_checked():
    net = Net()
    picky = net.Reshape(net.input("picky", ["count"]), [-1, 4099])
    checked_on, reason = unchecked(net.model(net.attention(*qkv(net)), picky))
    assert checked_on == "generated" and "--inputs" in reason


def test_a_model_too_large_to_run_has_only_its_sites_checked(monkeypatch):
    monkeypatch.setattr(memory, "total_memory", lambda: 2_000_000)
    net = Net()
    checked_on, reason = unchecked(
        net.model(net.MatMul(net.attention(*qkv(net)), normal(D, 100_000)))
    )
    assert checked_on == "generated" and "too large" in reason


def test_lengths_that_the_graph_fixes_are_found():
    net = Net()
    patches = net.Conv(
        net.input("image", ["batch", "channels", "height", "width"]),
        normal(D, 3, 16, 16) / 30,
        strides=[16, 16],
    )
    x = net.Add(net.Transpose(net.Reshape(patches, [0, D, -1]), perm=[0, 2, 1]), normal(196, D))
    x = net.unsqueeze(x, 1)
    assert fusion_pass.fuse(net.model(net.attention(x, x, x))).report.verification.input_sets == 3


def test_without_onnx_runtime_the_model_is_still_converted(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    report = fusion_pass.fuse(plain_attention()).report
    assert report.fused == 1
    assert "fusion-pass[cpu]" in str(report).splitlines()[-1]
    with pytest.raises(fusion_pass.MissingRuntimeError):
        fusion_pass.ort_session(plain_attention())


def test_given_inputs_are_used_in_each_of_their_forms(tmp_path):
    feeds = [qkv_feed(), qkv_feed(keys=3, dtype=np.float64)]
    np.savez(tmp_path / "one.npz", **feeds[0])
    np.savez(
        tmp_path / "two.npz",
        **{f"{i}/{k}": x for i, feed in enumerate(feeds) for k, x in feed.items()},
    )
    for inputs, count in (
        (feeds[0], 1),
        (feeds, 2),
        (tmp_path / "one.npz", 1),
        (str(tmp_path / "two.npz"), 2),
    ):
        verification = assert_fuses(plain_attention(), feeds[0], inputs=inputs).report.verification
        assert (verification.inputs, verification.input_sets) == ("given", count)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"q": normal(2)}, 'lacks the input "k"'),
        (qkv_feed() | {"x": normal(2)}, 'no input "x"'),
        (qkv_feed() | {"q": normal(2, 3)}, r"has the shape \[2, 3\]"),
        (qkv_feed() | {"q": np.full((2, 4, 5, 8), "a")}, "but the model takes float32"),
        (qkv_feed() | {"v": normal(2, 4, 6, 8)}, "the inputs do not fit it"),
        ([], "holds no arrays"),
        ("missing.npz", "missing.npz: cannot read it"),
        (__file__, "is not an .npz"),
        (3, "inputs must be"),
    ],
)
def test_bad_inputs_are_explained(inputs, message):
    with pytest.raises(fusion_pass.ModelError, match=message):
        fusion_pass.fuse(plain_attention(), inputs=inputs)


def test_the_difference_ignores_only_what_is_not_finite_in_the_source():
    want = np.array([1.0, np.nan, -3e38, 2.0])
    assert difference(np.array([1.0, 7.0, -3e38, 2.5]), want) == 0.25
    assert difference(np.array([np.nan, np.nan, -3e38, 2.0]), want) == np.inf
    assert difference(want[:2], want) == np.inf
