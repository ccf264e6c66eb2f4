"""GroupQueryAttention in each of its forms, against ONNX Runtime's own kernel."""

import itertools

import numpy as np
import pytest

import fusion_pass
from fusion_pass import MismatchError, ModelError
from fusion_pass.formats.onnx.sessions import Runner
from fusion_pass.verify.generation import STEPS
from models.generating import genai_decoder, grouped_node
from tests.support import assert_close, assert_refused, normal, op_counts, run, session

INT8 = {"cache": np.int8, "kv_cache_bit_width": 8}
SCALES = np.random.default_rng(0).uniform(0.02, 0.04, (2, 1, 2, 1, 16)).astype(np.float32)
FORMS = {
    "plain": {},
    "packed": {"packed": True, "rotated": 16},
    "part of the head": {"size": 48, "rotated": 32},
    "interleaved": {"rotated": 16, "rotary_interleaved": 1},
    "one KV head": {"kv_heads": 1, "packed": True},
    "window": {"local_window_size": 3, "scale": 0.5},
    "soft cap": {"softcap": 1.5},
    "smooth": {"smooth_softmax": 1},
    "sinks": {"more": {11: normal(4)}},
    "bias": {"more": {10: ("bias", [1, 4, "new", "keys"])}},
    "bias by sequence": {"more": {10: ("bias", ["batch", 1, "new", "keys"])}},
    "positions": {"rotated": 16, "more": {9: ("positions", ["batch", "new"], np.int64)}},
    "both ways": {"causal": 0},
    "chunks": {"rotated": 16, "more": {16: ("counts", ["batch"], np.int32)}},
    "no past": {"more": {3: None, 4: None}},
    "float16": {"dtype": np.float16, "rotated": 16},
    "int8": {
        **INT8,
        "k_quant_type": "PER_TENSOR",
        "v_quant_type": "PER_TENSOR",
        "more": {12: np.float32([0.03]), 13: np.float32([0.02])},
    },
    "int8 by channel": {
        **INT8,
        "rotated": 16,
        "k_quant_type": "PER_CHANNEL",
        "v_quant_type": "PER_CHANNEL",
        "more": {12: SCALES[0], 13: SCALES[1]},
    },
}
# The rows of the past, the new tokens, and each sequence's length afterwards.
CALLS = [(0, 6, [6, 4]), (9, 6, [6, 6]), (5, 1, [6, 3]), (12, 1, [6, 1]), (5, 4, [9]), (20, 4, [9])]


def feed_for(model, rows, new, lengths):
    sizes = {"batch": len(lengths), "new": new, "past": rows, "keys": max(lengths)}
    feed = {}
    for seed, value in enumerate(model.graph.input):
        shape = [sizes.get(x.dim_param, x.dim_value) for x in value.type.tensor_type.shape.dim]
        code, data = value.type.tensor_type.elem_type, normal(*shape, seed=seed)
        kinds = {1: data, 10: data.astype(np.float16), 3: (30 * data).astype(np.int8)}
        feed[value.name] = kinds.get(code, np.abs(9 * data).astype(np.int64))
    counts = {
        "last": np.subtract(lengths, 1),
        "total": max(lengths),
        "counts": np.minimum(lengths, new),
    }
    return feed | {name: np.array(x, np.int32) for name, x in counts.items() if name in feed}


def real_rows(outputs, lengths):
    output, *presents = outputs
    own = [output[b, :n] for b, n in enumerate(lengths)]
    return own + [x[b, :, :n] for x in presents for b, n in enumerate(lengths)]


def runnable(form):
    model = grouped_node(**FORMS[form])
    try:
        Runner(model)(feed_for(model, *CALLS[0]))
    except ModelError as error:
        pytest.skip(f"this ONNX Runtime lacks the form: {error}")
    return model


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_fused_and_its_real_rows_agree(form):
    model = runnable(form)
    result = fusion_pass.fuse(model)
    assert op_counts(result.model)["SDPA"] == 1, str(result.report)
    assert result.report.sites[0].checked_on and result.report.verification.error is not None
    tolerance = 1e-2 if "int8" in form or form == "float16" else 2e-5
    for library, optimize in itertools.product((True, False), repeat=2):
        fused = session(result.model, library=library, optimize=optimize)
        for call in CALLS[:2] if form == "no past" else CALLS:
            feed = feed_for(model, *call)
            got, want = (real_rows(x, call[2]) for x in (fused.run(None, feed), run(model, feed)))
            assert_close(got, want, tolerance)


def test_a_padded_chunk_after_a_past_agrees():
    model = runnable("chunks")
    feed = feed_for(model, 12, 4, [9, 5]) | {"counts": np.int32([4, 1])}
    result = fusion_pass.fuse(model, inputs=feed)
    got, want = (run(x, feed)[0] for x in (result.model, model))
    assert_close([got[0], got[1, :1]], [want[0], want[1, :1]])


@pytest.mark.parametrize("library", [True, False])
@pytest.mark.parametrize("last", [-1, -7, 6, 2**31 - 1])
def test_a_length_out_of_range_fails_the_run(library, last):
    model = grouped_node(rotated=16)
    feed = feed_for(model, 5, 1, [6]) | {"last": np.int32([last])}
    with pytest.raises(Exception, match=r"outside 0 to 6|out of data bounds"):
        run(fusion_pass.fuse(model, verify=False).model, feed, library=library)


@pytest.mark.parametrize(
    ("form", "reason"),
    [
        ({"sliding_window_cache": 1, "local_window_size": 4}, "its cache slides"),
        ({"more": {14: normal(16), 15: normal(16)}}, "normalises Q and K"),
        ({"cache": np.uint8, "kv_cache_bit_width": 4}, "not int8"),
        ({"outputs": 4, "qk_output": 1}, "its score matrix is also the output"),
        ({"novelty": 1}, 'the attribute "novelty"'),
    ],
)
def test_what_stays_alone_gets_its_reason(form, reason):
    assert_refused(grouped_node(**form), reason)


def test_the_standard_target_leaves_it_alone():
    (site,) = fusion_pass.fuse(grouped_node(), "onnx").report.sites
    assert site.reason.startswith("the target onnx does not take its")


def test_verification_runs_several_steps_apart_and_shared():
    report = fusion_pass.fuse(genai_decoder()[0]).report
    assert [site.description for site in report.sites] == [
        "4 heads of 16, 2 KV heads, causal, rotary, cache"
    ] * 2
    assert (report.verification.steps, report.verification.shared_cache) == (STEPS, True)


def test_verification_catches_a_fault_that_needs_a_shared_cache(monkeypatch):
    real = Runner.sharing

    def forgetful(self, presents, feed):
        return real(self, presents, {name: x.copy() for name, x in feed.items()})

    monkeypatch.setattr(Runner, "sharing", forgetful)
    with pytest.raises(MismatchError, match="with its cache in one buffer"):
        fusion_pass.fuse(genai_decoder()[0])
