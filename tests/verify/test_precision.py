import numpy as np
import pytest

import fusion_pass
from fusion_pass.formats.onnx.op import precisions
from fusion_pass.formats.onnx.sessions import CUDA, Runner, onnxruntime
from fusion_pass.formats.onnx.verify.variants import widened
from fusion_pass.kernels.library import loop_for
from fusion_pass.op.precision import BOUNDS
from fusion_pass.verify import auto
from fusion_pass.verify.auto import Option
from fusion_pass.verify.compare import difference
from fusion_pass.verify.feeds import widened_feed
from models import exported
from models.net import Net
from tests.kernels.harness import BF16
from tests.support import plain_attention, qkv, qkv_feed, run

LLAMA = "llama.dynamo.sdpa.tf5"


@pytest.mark.parametrize("mode", BOUNDS)
@pytest.mark.parametrize("name", [LLAMA, "llama.dynamo.sdpa.fp16.tf5", "t5.torchscript.eager.tf4"])
@pytest.mark.sampled(4)
def test_each_mode_is_stored_and_verified_against_its_own_bound(mode, name):
    result = fusion_pass.fuse(exported.load(name), softmax_precision=mode)
    assert (
        set(precisions(result.model)) == {site.precision for site in result.report.sites} == {mode}
    )
    assert all((site.error < 1e-5) == (mode == "fp32") for site in result.report.sites)


def test_the_report_says_where_a_mode_is_computed_more_precisely():
    notes = {
        mode: fusion_pass.fuse(plain_attention(), softmax_precision=mode).report.notes
        for mode in BOUNDS
    }
    assert not notes["fp32"] and "products stay in fp32" in notes["fp16"][0]
    has_cuda = CUDA in onnxruntime().get_available_providers()
    assert notes["fast"] == ["on CUDA, fast is the same as fp32"] * has_cuda
    assert bool(notes["bf16"]) == (loop_for("bf16") == "floats")


@pytest.mark.parametrize("mode", BOUNDS)
def test_bf16_tensors_run_in_every_mode(mode):
    net = Net(dtype=BF16)
    model, feed = (
        net.model(net.attention(*qkv(net), lambda s: net.Mul(s, 0.25))),
        qkv_feed(dtype=BF16),
    )
    result = fusion_pass.fuse(model, softmax_precision=mode)
    assert result.report.sites[0].checked_on
    assert difference(Runner(result.model)(feed), Runner(widened(model))(widened_feed(feed))) < 2e-2


def test_chosen_sites_get_their_own_mode():
    model = exported.load("t5.torchscript.eager.tf4")
    result = fusion_pass.fuse(model, softmax_precision={"*decoder*": "bf16", "*EncDec*": "fast"})
    assert precisions(result.model) == ["fp32", "bf16", "fast"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"softmax_precision": "fp8"}, "none of fp32, fast"),
        ({"softmax_precision": {"nowhere": "fast"}}, 'no fused site is named "nowhere"'),
        ({"softmax_precision": "auto", "verify": False}, "needs verification"),
        ({"tolerance": -1}, "tolerance"),
        ({"target": "tpu"}, '"tpu" is not available'),
    ],
)
def test_a_bad_option_is_explained(options, message):
    with pytest.raises(fusion_pass.OptionError, match=message):
        fusion_pass.fuse(plain_attention(), **options)


def timed_as(monkeypatch, **seconds):
    monkeypatch.setattr(auto, "timed", lambda runs: {mode: seconds.get(mode, 10) for mode in runs})
    monkeypatch.setattr("fusion_pass.formats.onnx.draft.faster_modes", lambda: [*seconds])


def test_auto_times_each_site():
    report = fusion_pass.fuse(plain_attention(), softmax_precision="auto").report
    assert report.sites[0].gain >= 1 and "auto" in report.notes[0]


@pytest.mark.parametrize(
    ("tolerance", "seconds", "expected", "words"),
    [
        (1e-8, {"fast": 8, "int8": 4}, "fp32", "could be up to 2.50×"),
        (0.5, {"fast": 9.5, "bf16": 17}, "fp32", "no mode is clearly faster"),
        (0.5, {"fast": 8, "bf16": 17}, "fast", "1.25× as fast"),
        (0.5, {"bf16": 5, "int8": 4.9}, "bf16", "2.00× as fast"),
        (0.5, {"bf16": 5, "int8": 4}, "int8", "2.50× as fast"),
    ],
)
def test_auto_picks_the_fastest_mode_within_the_tolerance(
    monkeypatch, tolerance, seconds, expected, words
):
    timed_as(monkeypatch, **seconds)
    result = fusion_pass.fuse(exported.load(LLAMA), softmax_precision="auto", tolerance=tolerance)
    assert (
        precisions(result.model)
        == [site.precision for site in result.report.sites]
        == [expected] * 2
    )
    assert result.report.verification.error < tolerance + 1e-5
    assert any(words in note for note in result.report.notes)
    assert result.report.sites[0].gain == 10 / seconds.get(expected, 10)


def test_auto_upgrades_the_least_affected_sites_first():
    errors = {f"site{n}": {"fp32": 0, "fast": n, "bf16": 100 * n} for n in (4, 1, 3, 2, 5000)}
    chosen = auto.choose(
        dict.fromkeys(errors, "fp32"),
        {
            site: {mode: Option(own[mode], time) for mode, time in zip(own, (9, 6, 3), strict=True)}
            for site, own in errors.items()
        },
        lambda modes: sum(errors[s][m] for s, m in modes.items()) < 400,
    )
    assert list(chosen.values()) == ["fast", "bf16", "fast", "bf16", "fp32"]


@pytest.mark.parametrize("mode", ["fp32", "auto"])
@pytest.mark.parametrize("guard", [False, True])
def test_a_layer_that_overflows_f16_is_rescued_and_auto_keeps_it_in_fp32(monkeypatch, mode, guard):
    timed_as(monkeypatch, fast=5)
    net = Net(dtype=np.float16)
    q, k, v = qkv(net, size=64)
    tame = net.attention(q, k, v, lambda s: net.Mul(s, 0.125))
    big_q, big_k = (
        net.input(f"big_{x}", ["batch", 4, length, 64])
        for x, length in (("q", "queries"), ("k", "keys"))
    )
    # The Transpose makes ONNX Runtime store the scores in f16, as a GPU would.
    wild = net.attention(
        big_q,
        big_k,
        v,
        lambda s: net.Mul(
            net.cast(net.Transpose(s, perm=[0, 1, 2, 3]), np.float32), np.float32(0.125)
        ),
        lambda p: net.nan_guard(net.cast(p)) if guard else net.cast(p),
    )
    model, feed = net.model(net.Add(tame, wild)), qkv_feed(size=64, dtype=np.float16)
    feed |= {f"big_{x}": feed[x] / 20 + np.float16(40) for x in "qk"}
    (truth,) = run(widened(model), widened_feed(feed))
    assert difference(run(model, feed)[0], truth) > 0.1

    result = fusion_pass.fuse(model, softmax_precision=mode, inputs=feed, tolerance=0.05)
    assert difference(run(result.model, feed)[0], truth) < 0.01
    first, second = result.report.sites
    assert (first.precision == "fp32", second.precision) == (mode == "fp32", "fp32")
    assert second.largest_score > 100_000 and "overflows float16" in second.notes[0]
    assert not first.notes
