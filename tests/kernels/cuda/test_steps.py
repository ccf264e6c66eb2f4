"""Generation on the GPU: caches in place, lengths that only the device knows, and CUDA graphs."""

from dataclasses import replace

import numpy as np
import onnxruntime
import pytest

import fusion_pass
from fusion_pass.formats.onnx.sessions import CUDA
from fusion_pass.op import reference
from fusion_pass.op.attention import Attention, Operand
from models.generating import genai_decoder
from tests.kernels.cuda.calls import CAUSAL, stepping
from tests.kernels.harness import BF16, CUDA_PATHS, BoundOp, forced, has_cuda, op_model
from tests.kernels.test_step import assert_step_matches
from tests.support import assert_close, normal, run

pytestmark = pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu and an NVIDIA GPU")

STEPS = {
    "one token": {},
    "a head of 128": {"size": 128},
    "three tokens": {"new": 3},
    "two tiles of rows": {"new": 7, "group": 3},
    "a large group": {"group": 40},
    "a chunk": {"new": 150, "size": 128},
    "a sliced head": {"size": 320},
    "unaligned": {"size": 22},
    "int8": {"cache": np.int8, "size": 128},
    "int8, a chunk": {"cache": np.int8, "new": 150},
    "int8 under float32": {"cache": np.int8, "dtype": np.float32, "size": 80},
    "float32 under bfloat16": {"cache": np.float32, "dtype": BF16, "new": 2},
    "float16 under float32": {"cache": np.float16, "dtype": np.float32},
}


@pytest.mark.parametrize("name", STEPS)
def test_a_step_is_right_whether_or_not_its_keys_are_split(name):
    call = stepping([0, 64, 191, 192, 1199], **STEPS[name])
    for threads, shared in ((1, True), (100, True), (100, False)):
        assert_step_matches(call, "cuda", threads, shared=shared)


@pytest.mark.parametrize("path", CUDA_PATHS)
@pytest.mark.parametrize("new", [1, 150])
def test_a_window_over_a_cache(path, new):
    call = replace(stepping([700, 1100], new), terms=(replace(CAUSAL, left=130),))
    assert_step_matches(call, path, 100, shared=True)


@pytest.mark.parametrize("new", [1, 150])
@pytest.mark.parametrize("wrong", [1200, 1400, 2**31 - 1])
def test_a_length_out_of_range_writes_no_row_and_spoils_no_other_sequence(new, wrong):
    call = replace(stepping([300, 1199, 400], new), last=np.int32([300, wrong, 400]))
    right = replace(call, last=np.int32([300, 1199, 400]))
    want = reference.attend(right)
    with forced("cuda", 100):
        got = BoundOp(call, [want.shape, *[call.past_key.shape] * 2], shared=True).run()
    np.testing.assert_allclose(got["output"][::2], want[::2], atol=5e-3, equal_nan=False)
    np.testing.assert_array_equal(got["past_key"][1], call.past_key[1])
    assert np.isnan(got["past_value"][0, :, 301:]).all()
    assert np.isnan(got["past_value"][2, :, 401:]).all()


def test_keys_and_values_may_have_different_numbers_of_new_rows():
    query, key, value = (Operand(normal(1, 1, n, 8, seed=n)) for n in (5, 4, 2))
    pasts = {"past_key": normal(1, 1, 16, 8), "past_value": normal(1, 1, 16, 8, seed=1)}
    call = Attention(query, key, value, **pasts, extent=np.ones(8, bool))
    assert_step_matches(call, "cuda", 2, shared=True)


def captured(model, feed, shapes):
    """A run as a CUDA graph, and its buffers. An output whose shape is a name is that input."""
    session = fusion_pass.ort_session(model, [(CUDA, {"enable_cuda_graph": 1, "use_tf32": 0})])
    wrap, binding = onnxruntime.OrtValue.ortvalue_from_numpy, session.io_binding()
    buffers = {name: wrap(x, "cuda") for name, x in feed.items()}
    for name, value in buffers.items():
        binding.bind_ortvalue_input(name, value)
    for name, like in shapes.items():
        buffers[name] = buffers[like] if isinstance(like, str) else wrap(like, "cuda")
        binding.bind_ortvalue_output(name, buffers[name])

    def replay(**changes):
        for name, x in changes.items():
            buffers[name].update_inplace(np.ascontiguousarray(x))
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)

    return replay, buffers


def test_one_graph_serves_lengths_past_the_extent_that_it_was_captured_with():
    model, feed = op_model(stepping([10, 20]))
    presents = {"present_key": "past_key", "present_value": "past_value"}
    replay, buffers = captured(model, feed, {"output": np.zeros((2, 1, 512), "f2"), **presents})
    for last in ([10, 20], [11, 21], [12, 22], [64, 700], [1199, 0]):
        call = stepping(last, seed=last[0])
        replay(**{name: x for name, x in call.inputs.items() if x.size})
        want = reference.attend(call)
        np.testing.assert_allclose(buffers["output"].numpy(), want, atol=5e-3, equal_nan=False)


def test_one_graph_of_a_fused_decoder_generates_what_its_source_does():
    model, _ = genai_decoder()
    tokens, room = np.random.default_rng(0).integers(0, 64, (1, 100)), 128
    pasts = [x.name for x in model.graph.input if "past" in x.name]
    empty = dict.fromkeys(pasts, np.zeros((1, 2, 0, 16), "f4"))
    want = run(model, {"input_ids": tokens, "attention_mask": np.ones_like(tokens), **empty})[0]

    def inputs(n):
        mask = (np.arange(room) <= n).astype(np.int64)[None]
        return {"input_ids": tokens[:, n : n + 1].copy(), "attention_mask": mask}

    feed = inputs(0) | dict.fromkeys(pasts, np.zeros((1, 2, room, 16), "f4"))
    shapes = {name.replace("past_key_values", "present"): name for name in pasts}
    fused = fusion_pass.fuse(model, verify=False).model
    replay, buffers = captured(fused, feed, {"logits": np.zeros((1, 1, 64), "f4"), **shapes})
    for n in range(100):
        replay(**inputs(n))
        assert_close([buffers["logits"].numpy()], [want[:, n : n + 1]], 1e-4)
