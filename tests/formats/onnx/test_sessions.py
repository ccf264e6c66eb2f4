import gc
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest

import fusion_pass
from fusion_pass.formats.onnx.sessions import CUDA
from fusion_pass.formats.pair import open_pair
from tests.support import plain_attention, qkv_feed, run


@pytest.fixture(scope="module")
def fused():
    return fusion_pass.fuse(plain_attention()).model


@pytest.mark.parametrize("library", [True, False])
def test_the_kernel_runs_if_it_is_registered_and_the_function_body_if_not(tmp_path, fused, library):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    if library:
        session = fusion_pass.ort_session(fused, ["CPUExecutionProvider"], options=options)
    else:
        session = onnxruntime.InferenceSession(fused.SerializeToString(), options)
    assert type(session) is onnxruntime.InferenceSession
    session.run(None, qkv_feed())
    profile = (tmp_path / session.end_profiling()).read_text()
    assert ('"Softmax"' in profile, '"SDPA"' in profile) == (not library, library)


def test_one_options_object_serves_several_sessions(fused):
    options = onnxruntime.SessionOptions()
    first, second = (fusion_pass.ort_session(fused, options=options) for _ in range(2))
    del options
    gc.collect()
    np.testing.assert_array_equal(first.run(None, qkv_feed()), second.run(None, qkv_feed()))


@pytest.mark.parametrize("steps", ["own ours", "ours own", "own own", "copy ours"])
def test_the_library_may_be_registered_twice(tmp_path, fused, steps):
    options = onnxruntime.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    paths = {"own": fusion_pass.library_path()}
    paths["copy"] = shutil.copy(paths["own"], tmp_path)
    for step in steps.split():
        if step == "ours":
            fusion_pass.ort_options(options)
        else:
            options.register_custom_ops_library(paths[step])
    session = onnxruntime.InferenceSession(fused.SerializeToString(), options)
    session.run(None, qkv_feed())
    assert '"SDPA"' in (tmp_path / session.end_profiling()).read_text()


def test_one_session_serves_several_threads(fused):
    session = fusion_pass.ort_session(fused)
    feeds = [qkv_feed(queries=1 + 9 * n, keys=300 - n) for n in range(32)]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda feed: session.run(None, feed), feeds))
    for feed, got in zip(feeds, results, strict=True):
        np.testing.assert_allclose(got, run(plain_attention(), feed), atol=1e-5)


def test_a_missing_library_is_named_and_the_body_is_checked_instead(monkeypatch):
    monkeypatch.setenv("FUSION_PASS_LIBRARY", "/nowhere/library.so")
    with pytest.raises(fusion_pass.MissingRuntimeError, match="/nowhere/library"):
        fusion_pass.library_path()
    report = fusion_pass.fuse(plain_attention()).report
    assert report.sites[0].checked_on and "function body was checked" in report.notes[0]


@pytest.mark.skipif(CUDA in onnxruntime.get_available_providers(), reason="CUDA is installed")
@pytest.mark.parametrize("device", ["CUDA", "cuda"])
def test_asking_for_cuda_without_it_names_the_extra(fused, device):
    with pytest.raises(fusion_pass.MissingRuntimeError, match=r"fusion-pass\[cuda\]"):
        open_pair(plain_attention(), fused, device)


def test_other_ways_to_ask_for_cuda_are_told_the_right_one(fused):
    with pytest.raises(fusion_pass.OptionError, match="CUDA_VISIBLE_DEVICES"):
        open_pair(plain_attention(), fused, "cuda:1")
    with pytest.raises(fusion_pass.OptionError, match="verify --device CUDA"):
        fusion_pass.fuse(plain_attention(), device="CUDA")


def test_a_half_installed_runtime_says_how_to_mend_it(monkeypatch, fused):
    monkeypatch.delattr(onnxruntime, "InferenceSession")
    with pytest.raises(fusion_pass.MissingRuntimeError, match="pip uninstall"):
        fusion_pass.ort_session(fused)


def test_a_bad_file_is_named(tmp_path):
    (tmp_path / "model.onnx").write_bytes(b"")
    with pytest.raises(fusion_pass.ModelError, match=r"model\.onnx: is empty"):
        fusion_pass.ort_session(tmp_path / "model.onnx")
