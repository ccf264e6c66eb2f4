"""The op inside ONNX Runtime's CUDA provider. tests/kernels checks its numbers there too."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest
from typer.testing import CliRunner

import fusion_pass
from fusion_pass.cli.commands import app
from fusion_pass.formats.onnx.sessions import CUDA
from fusion_pass.op import reference
from fusion_pass.op.attention import Attention, Operand, Term
from fusion_pass.verify.samples import Trial
from models import exported, full_sized
from models.generating import genai_decoder
from tests.kernels.harness import CUDA_PATHS, error_bound, forced, has_cuda, op_model, run_poisoned
from tests.support import accepted_feed, assert_close, nodes, plain_attention, qkv_feed, run

pytestmark = pytest.mark.skipif(not has_cuda(), reason="needs onnxruntime-gpu and an NVIDIA GPU")


def padded_call(queries, keys, seed=0, dtype=np.float16, precision="fp32"):
    """It takes scratch memory: for the survey, the counter, or the splits of its keys."""
    rng = np.random.default_rng(seed)
    feed = qkv_feed(batch=8, heads=8, kv_heads=4, queries=queries, keys=keys, size=64, dtype=dtype)
    mask = np.arange(keys) < rng.integers(1, keys, (8, 1, 1, 1))
    operands = (Operand(rng.permutation(feed[name])) for name in "qkv")
    terms = (Term(mask=mask, fill=-10000.0),)
    return Attention(*operands, scale=0.125, terms=terms, precision=precision)


def assert_right(got, call):
    bound = error_bound(call, "cuda", tf32=True)
    np.testing.assert_allclose(got, reference.attend(call), rtol=0, atol=bound, equal_nan=False)


@pytest.mark.parametrize(
    "sizes",
    [(400, 700, np.float16, "fp32"), (1, 4000, np.float16, "fp32"), (400, 700, np.float32, "bf16")],
)
def test_a_cuda_graph_replays_with_new_data_and_new_lengths(sizes):
    calls = [padded_call(*sizes[:2], seed, *sizes[2:]) for seed in range(4)]
    model, feed = op_model(calls[0])
    session = fusion_pass.ort_session(model, [(CUDA, {"enable_cuda_graph": 1})])
    wrap, binding = onnxruntime.OrtValue.ortvalue_from_numpy, session.io_binding()
    inputs, output = {n: wrap(x, "cuda") for n, x in feed.items()}, wrap(feed["query"], "cuda")
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_ortvalue_output("output", output)
    for call in calls:
        for name, array in op_model(call)[1].items():
            inputs[name].update_inplace(array)
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        assert_right(output.numpy(), call)


def test_sessions_and_threads_run_at_once():
    calls = [padded_call(*sizes) for sizes in ((400, 700), (1, 4000), (40, 2000), (3, 900))]
    feeds = [op_model(call)[1] for call in calls]
    sessions = [fusion_pass.ort_session(op_model(calls[0])[0], [CUDA]) for _ in range(3)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda n: sessions[n % 3].run(None, feeds[n % 4])[0], range(240)))
    for n, got in enumerate(results):
        np.testing.assert_array_equal(got, results[n % 4])
    for got, call in zip(results, calls, strict=False):
        assert_right(got, call)


@pytest.mark.parametrize("path", CUDA_PATHS)
def test_131072_causal_tokens_agree_on_sampled_rows(path):
    length = 131072
    feed = qkv_feed(1, 2, 1, length, length, 128, np.float16)
    causal = (Term(right=0, from_end=True, fill=-65504.0),)

    def call(rows, keys):
        parts = feed["q"][:, :, rows], feed["k"][:, :, keys], feed["v"][:, :, keys]
        return Attention(*map(Operand, parts), scale=0.25, terms=causal)

    with forced(path, threads=100):
        got = run_poisoned(call(slice(None), slice(None)), feed["q"].shape)
    assert np.isfinite(got).all()
    for row in (0, 1, 127, 128, 65535, 65536, 100003, length - 1):
        want = reference.attend(call([row], slice(row + 1)))
        np.testing.assert_allclose(got[:, :, [row]], want, rtol=0, atol=2e-3 * np.abs(want).max())


def test_float32_uses_tf32_unless_the_provider_or_the_environment_forbids_it(monkeypatch):
    call = padded_call(64, 200, dtype=np.float32)
    model, feed = op_model(call)

    def error(**options):
        (got,) = fusion_pass.ort_session(model, [(CUDA, options)]).run(None, feed)
        return np.abs(got - reference.attend(call)).max()

    assert error(use_tf32=0) < 5e-6 < 1e-4 < error() < 5e-3
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "0")
    assert error() < 5e-6


@pytest.mark.parametrize("name", ["PATH", "MULTIPROCESSORS"])
def test_a_bad_override_is_named(monkeypatch, name):
    monkeypatch.setenv(f"FUSION_PASS_CUDA_{name}", "sm_75")
    with pytest.raises(fusion_pass.OptionError, match=f"FUSION_PASS_CUDA_{name} must be"):
        fusion_pass.ort_session(fusion_pass.fuse(plain_attention()).model, [CUDA])


def test_lengths_make_no_variants_and_a_second_process_needs_no_compiler(tmp_path):
    fusion_pass.fuse(plain_attention()).save(tmp_path / "fused.onnx")
    script = f"""
import sys, fusion_pass, numpy
session = fusion_pass.ort_session(sys.argv[1], ["{CUDA}"])
for queries, keys in [(q, k) for q in (1, 2, 31, 64, 200, 999) for k in (1, 5, 128, 3000)]:
    q, k = (numpy.ones((2, 4, n, 8), "f4") for n in (queries, keys))
    assert numpy.allclose(session.run(None, dict(q=q, k=k, v=k)), 1, atol=1e-3)
"""
    command = [sys.executable, "-c", script, tmp_path / "fused.onnx"]
    environment = os.environ | {"FUSION_PASS_CACHE": str(tmp_path / "cache")}
    subprocess.run(command, env=environment, check=True)
    assert len(list((tmp_path / "cache").iterdir())) == 2  # for few rows, and for many
    subprocess.run(command, env=environment | {"FUSION_PASS_NVRTC": "/nowhere"}, check=True)


def on_gpu(model, feed, path):
    """The outputs, and how many copies to the CPU the provider adds."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.optimized_model_filepath = 4, str(path)
    options.intra_op_num_threads = 1
    outputs = fusion_pass.ort_session(model, [(CUDA, {"use_tf32": 0})], options=options).run(
        None, feed
    )
    return outputs, sum(node.op_type == "MemcpyToHost" for node in nodes(onnx.load(path)))


@pytest.mark.parametrize("name", exported.names())
def test_an_export_agrees_and_copies_no_more_to_the_cpu_than_its_source(tmp_path, name):
    model = exported.load(name)
    feed = accepted_feed(model, Trial(3, 19, "left"))
    got, copies = on_gpu(fusion_pass.fuse(model, verify=False).model, feed, tmp_path / "a.onnx")
    assert_close(got, run(model, feed), 2e-2 if "fp16" in name else 1e-4)
    assert copies <= on_gpu(model, feed, tmp_path / "b.onnx")[1]


def test_a_packed_model_waits_for_the_device_once(tmp_path):
    model = full_sized.encoder(np.float16, layers=3, width=128, heads=2)
    packed = fusion_pass.fuse(model, verify=False, unspecified_padding=True).model
    _, copies = on_gpu(packed, accepted_feed(model, Trial(3, 19, "right")), tmp_path / "a.onnx")
    assert copies == 0
    assert [node.op_type for node in nodes(packed)].count("NonZero") == 1


@pytest.mark.parametrize(("command", "said"), [("verify", "agree"), ("bench", "Kernel: CUDA")])
def test_the_commands_take_the_device(tmp_path, command, said):
    model = full_sized.decoder(np.float32, layers=1, width=128, heads=4, kv_heads=2)
    paths = [str(tmp_path / name) for name in ("a.onnx", "b.onnx")]
    onnx.save(model, paths[0])
    fusion_pass.fuse(model).save(paths[1])
    done = CliRunner().invoke(app, [command, *paths, "--device", "CUDA"])
    assert done.exit_code == 0 and said in done.output, done.output


@pytest.mark.parametrize("trial", [Trial(1, 40, "none"), Trial(3, 120, "none")])
def test_a_decoder_with_lengths_of_its_own_agrees(tmp_path, trial):
    model, _ = genai_decoder()
    feed = accepted_feed(model, trial)
    got, _ = on_gpu(fusion_pass.fuse(model, verify=False).model, feed, tmp_path / "a.onnx")
    assert_close(got, run(model, feed), 1e-4)


@pytest.mark.parametrize(
    "name",
    ["bert.dynamo.sdpa.tf5", "llama.dynamo.sdpa.fp16.tf5", "modernbert.torchscript.eager.tf4"],
)
@pytest.mark.parametrize(
    "trial", [Trial(3, 19, "left"), Trial(2, 40, "right"), Trial(2, 9, "none")]
)
def test_a_packed_export_gives_what_it_does_on_the_cpu(tmp_path, name, trial):
    model = exported.load(name)
    packed, feed = (
        fusion_pass.fuse(model, verify=False, unspecified_padding=True).model,
        accepted_feed(model, trial),
    )
    got, _ = on_gpu(packed, feed, tmp_path / "a.onnx")
    assert_close(got, run(packed, feed), 2e-2 if "fp16" in name else 1e-4)
