"""The OpenCL kernel, inside the real GPU plugin."""

import os

import numpy as np
import pytest

from fusion_pass import OptionError
from fusion_pass.formats.openvino import compile as ov_compile
from fusion_pass.formats.openvino.gpu.device import COMMON, MODEST
from fusion_pass.formats.openvino.gpu.tiles import Limits
from fusion_pass.formats.openvino.op import FusionPassSDPA
from fusion_pass.formats.openvino.package import ov
from fusion_pass.op import reference
from fusion_pass.op.attention import Action, Attention, Layout, Operand, Term
from fusion_pass.op.precision import BOUNDS
from models.net import MIN
from tests.formats.openvino.support import (
    assert_matches_reference,
    compiled,
    op_model,
    with_floats,
    with_halves,
)
from tests.kernels.cases import random_attention, random_indexed
from tests.support import normal, qkv_feed

pytestmark = pytest.mark.gpu
MODES = list(BOUNDS)


def attention(feed, *terms, **fields):
    return Attention(*(Operand(feed[name]) for name in "qkv"), terms=terms, **fields)


@pytest.mark.parametrize("seed", range(48))
@pytest.mark.sampled(10)
def test_every_feature_stays_within_each_modes_bound(seed):
    case = random_attention(seed, MODES[seed % 4] if seed >= 24 else "fp32")
    assert_matches_reference(with_floats(case, np.float32), dynamic=seed % 6 == 0)


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(4)
def test_labels_tables_and_masks_after_the_softmax(seed):
    case = with_floats(random_indexed(seed, "fp32"), np.float32)
    assert_matches_reference(case, dynamic=seed % 2 == 0)


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.sampled(2)
def test_decoding_joins_its_shares_of_the_keys(seed):
    keys, width = (1100, 513)[seed % 2], (64, 7, 150)[seed % 3]
    feed = qkv_feed(kv_heads=2, queries=1, keys=keys) | {"v": normal(2, 2, keys, width)}
    is_real = np.arange(keys) >= np.array([keys - 9, keys]).reshape(2, 1, 1, 1)
    terms = [Term(mask=is_real, fill=(MIN, -np.inf)[seed // 4])]
    terms += [Term(mask=np.arange(keys) % 3 > 0, action=Action.ZERO)] * (seed % 4 == 1)
    case = attention(feed, *terms, sinks=normal(4, 1, 1) if seed % 4 == 2 else None)
    assert_matches_reference(case, dynamic=seed != 3)


@pytest.mark.gpu_f16
@pytest.mark.parametrize("seed", range(24))
@pytest.mark.sampled(4)
def test_the_variant_on_sub_groups(monkeypatch, seed):
    """The stand-in for a GPU hides its sub-groups from the plugin, but compiles them."""
    if "OPENCL_LAYERS" not in os.environ and not ov_compile.device_limits("GPU").sub_groups:
        pytest.skip("the GPU is not Intel's")
    monkeypatch.setattr(ov_compile, "device_limits", lambda _: COMMON)
    monkeypatch.setenv("FUSION_PASS_OPENCL", "sub-groups")
    case = (random_indexed if seed % 3 else random_attention)(seed, "fp32")
    case = with_halves(case) if seed % 2 else with_floats(case, np.float32)
    hint = "f16" if seed % 2 else "f32"
    assert_matches_reference(case, dynamic=seed % 4 > 1, INFERENCE_PRECISION_HINT=hint)


@pytest.mark.parametrize(
    ("name", "message"), [("sub-groups", "Intel's"), ("x", "must be portable")]
)
def test_a_variant_that_the_device_lacks_is_refused(monkeypatch, name, message):
    monkeypatch.setattr(ov_compile, "device_limits", lambda _: MODEST)
    monkeypatch.setenv("FUSION_PASS_OPENCL", name)
    with pytest.raises(OptionError, match=message):
        compiled(op_model(attention(qkv_feed()))[0], "GPU")


@pytest.mark.gpu_f16
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.sampled(5)
def test_float16_tensors_reach_the_kernel_as_they_are(seed):
    case = with_halves(random_attention(100 + seed, MODES[seed % 4]))
    assert_matches_reference(case, dynamic=seed % 3 == 0, INFERENCE_PRECISION_HINT="f16")


@pytest.mark.gpu_f16
@pytest.mark.parametrize("queries", [1, 9])
def test_float16_scores_and_sums_cannot_overflow(queries):
    big = np.full((1, 2, 1024, 64), 40, np.float16)
    case = attention({"q": big[:, :, :queries], "k": big, "v": big * 2.5})
    model, arrays = op_model(case)
    got = compiled(model, "GPU", INFERENCE_PRECISION_HINT="f16")(arrays)[0]
    assert (got == 100).all()


@pytest.mark.parametrize("size", [1, 72, 512])
@pytest.mark.parametrize("queries", [1, 37])
@pytest.mark.sampled(3)
def test_any_head_size_runs_with_a_value_size_of_its_own(size, queries):
    feed = qkv_feed(queries=queries, keys=50, size=size) | {"v": normal(2, 4, 50, size + 3)}
    assert_matches_reference(attention(feed, scale=size**-0.5))


@pytest.mark.parametrize("queries", [1, 70])
@pytest.mark.parametrize(
    "limits", [Limits(48 << 10, 1024, 1, 255), Limits(4 << 10, 256, 1, 128), Limits(1024, 1, 1, 32)]
)
@pytest.mark.sampled(3)
def test_other_devices_tiles_give_the_same_results(monkeypatch, limits, queries):
    monkeypatch.setattr(ov_compile, "device_limits", lambda _: limits)
    feed = qkv_feed(kv_heads=1, queries=queries, keys=300, size=80)
    term = Term(mask=np.arange(300) >= 70, right=0, from_end=True, fill=-10000.0)
    assert_matches_reference(attention(feed, term, scale=0.1))


@pytest.mark.parametrize("fill", [MIN, -np.inf, -10000.0])
def test_every_valid_length_and_padding_side_on_one_compiled_model(fill):
    feed = qkv_feed(batch=4, queries=150, keys=150)
    valid = np.arange(150) < np.array([0, 1, 149, 70]).reshape(4, 1, 1, 1)
    cases = [
        attention(feed, Term(mask=mask, right=0, fill=fill), scale=0.35)
        for mask in (valid, valid[..., ::-1])
    ]
    run = compiled(op_model(cases[0])[0], "GPU")
    for case in cases:
        got = run(op_model(case)[1])[0]
        np.testing.assert_allclose(got, reference.attend(case), atol=2e-3 if fill > MIN else 1e-5)


def test_a_masked_key_whose_score_outweighs_its_fill_is_not_skipped():
    feed = qkv_feed(batch=1, queries=40, keys=600)
    feed["q"] = np.abs(feed["q"]) + 1
    feed["k"][:, :, 590] = 5000
    got = assert_matches_reference(attention(feed, Term(mask=np.arange(600) < 20, fill=-10000.0)))
    np.testing.assert_allclose(got[0, :, 0], feed["v"][0, :, 590], atol=1e-6)


@pytest.mark.parametrize("fill", [MIN, -10000.0])
def test_the_values_of_hidden_tiles_are_never_read(fill):
    feed = qkv_feed(queries=40, keys=600)
    term = Term(bias=np.where(np.arange(600) // 128 == 2, 0, fill).astype(np.float32))
    want = reference.attend(attention(feed, term))
    feed["v"][:, :, :256] = feed["v"][:, :, 384:] = np.nan
    model, arrays = op_model(attention(feed, term))
    np.testing.assert_allclose(compiled(model, "GPU")(arrays)[0], want, atol=1e-5)


@pytest.mark.parametrize("visible", [0, 1024])
def test_a_lone_visible_key_gives_its_value_in_decoding(visible):
    feed = qkv_feed(batch=1, kv_heads=1, queries=1, keys=1025, size=64)
    term = Term(mask=np.arange(1025) == visible, action=Action.REPLACE, fill=MIN)
    got = assert_matches_reference(attention(feed, term, scale=0.1))
    np.testing.assert_array_equal(got[0, 3, 0], feed["v"][0, 0, visible])


@pytest.mark.parametrize("queries", [1, 40])
def test_nan_in_a_visible_key_spreads_unless_the_source_guards_against_it(queries):
    feed = qkv_feed(queries=queries, keys=300)
    feed["k"][0, 1, 17, 3] = np.nan
    pairs = (op_model(attention(feed, nan_guard=guard, precision="bf16")) for guard in (0, 1))
    bare, guarded = (compiled(model, "GPU")(arrays)[0] for model, arrays in pairs)
    assert np.isnan(bare[0, 1]).all() and np.isfinite(bare[1]).all()
    np.testing.assert_array_equal(guarded, np.nan_to_num(bare))


@pytest.mark.parametrize("axis", range(4))
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.sampled(2)
def test_operands_may_be_views_into_one_tensor(axis, dynamic):
    parts = [normal(2, 9, 4, 6, seed=n) for n in range(3)]
    packed, layout = np.concatenate(parts, axis), Layout("bshd")
    shape = [-1, *packed.shape[1:]] if dynamic else list(packed.shape)
    x = ov.opset13.parameter(shape, np.float32)
    # The Relu and the Negative give the plugin a tensor of its own to cut in place.
    whole = ov.opset13.subtract(ov.opset13.relu(x), ov.opset13.relu(ov.opset13.negative(x)))
    views = ov.opset13.split(whole, axis, 3).outputs()
    op = FusionPassSDPA.of(Attention(*(Operand(view, layout) for view in views), layout))
    want = reference.attend(Attention(*(Operand(part, layout) for part in parts), layout))
    np.testing.assert_allclose(compiled(ov.Model([op], [x]), "GPU")([packed])[0], want, atol=1e-5)


def test_one_compiled_model_follows_changing_lengths_and_refuses_ones_that_disagree():
    def case(batch, queries, keys, columns):
        feed = qkv_feed(batch=batch, queries=queries, keys=keys)
        return attention(feed, Term(bias=normal(batch, 1, 1, columns), right=0, from_end=True))

    run = compiled(op_model(case(2, 5, 7, 7), dynamic=True)[0], "GPU")
    for sizes in [
        (2, 5, 7, 7),
        (2, 64, 64, 64),
        (2, 65, 9, 1),
        (2, 1, 1, 1),
        (0, 5, 7, 7),
        (2, 0, 7, 7),
        (2, 5, 0, 0),
    ]:
        got = run(op_model(case(*sizes))[1])[0]
        np.testing.assert_allclose(got, reference.attend(case(*sizes)), atol=1e-5)
    arrays = [*qkv_feed().values(), normal(2, 1, 1, 6)]
    with pytest.raises(RuntimeError, match="must_agree"):
        run(arrays)


@pytest.mark.parametrize(
    "wrong", [{3: (2, 2, 5, 5)}, {1: (2, 4, 5, 4)}, {1: (2, 3, 5, 8)}, {2: (2, 8, 5, 8)}]
)
def test_heads_and_head_sizes_that_disagree_are_refused(wrong):
    q, k, v, bias = ports = [ov.opset13.parameter([-1] * 4, np.float32) for _ in range(4)]
    op = Attention(*(Operand(x.output(0)) for x in (q, k, v)), terms=(Term(bias=bias.output(0)),))
    run = compiled(ov.Model([FusionPassSDPA.of(op)], ports), "GPU")
    good = [(2, 4, 5, 8)] * 3 + [(2, 1, 5, 5)]
    with pytest.raises(RuntimeError, match="do not agree"):
        run([normal(*wrong.get(n, shape)) for n, shape in enumerate(good)])


def test_the_output_may_be_a_tensor_of_the_callers_on_the_device():
    case = attention(qkv_feed())
    model, arrays = op_model(case, dynamic=True)
    request = (run := compiled(model, "GPU")).create_infer_request()
    shape = ov.Shape(arrays[0].shape)
    remote = ov_compile.core().get_default_context("GPU").create_tensor(ov.Type.f32, shape, {})
    request.set_tensor(run.output(0).any_name, remote)
    for index, array in enumerate(arrays):
        request.set_input_tensor(index, ov.Tensor(array))
    request.start_async()
    request.wait()
    remote.copy_to(host := ov.Tensor(ov.Type.f32, shape))
    np.testing.assert_allclose(host.data, reference.attend(case), atol=1e-5)
