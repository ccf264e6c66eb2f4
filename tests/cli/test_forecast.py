"""`bench` with one model. The clock is replaced wherever a line depends on it."""

import os
import re

import numpy as np
import onnx
import pytest

import fusion_pass
from fusion_pass import pipeline
from fusion_pass.cli import forecast
from fusion_pass.cli.jobs import Request, jobs_for
from fusion_pass.formats.onnx.profile import attention_share
from fusion_pass.formats.openvino import compile as ov_compile
from fusion_pass.formats.openvino import devices
from fusion_pass.formats.openvino.gpu.device import COMMON, MODEST
from fusion_pass.formats.openvino.package import ov
from models import exported, ov_nets
from models.generating import genai_decoder
from models.net import Net
from tests.support import command, normal, plain_attention, qkv_feed

ENCODER = "bert.dynamo.sdpa.tf5"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path


def bench(monkeypatch, *arguments, options_take=1.0):
    """The original takes 4 s, the plain fusion 2 s, and one with any option `options_take`."""
    seen, fuse_with = [], forecast.fuse_with

    def fuse(model, options, *progress):
        seen.append(options)
        return fuse_with(model, options, *progress)

    def medians(entrants, runs, progress):
        for entrant in entrants:
            entrant()
        is_plain = seen[-1].verify or not seen[-1].pack  # the latter was fused for the profile
        return [4.0, 2.0 if is_plain else options_take]

    monkeypatch.setattr(forecast, "fuse_with", fuse)
    monkeypatch.setattr(forecast, "medians", medians)
    done = command("bench", "--length", 16, *arguments)
    assert done.exit_code == 0, done.output
    return done.stdout


def test_an_encoder_gets_a_padded_batch_and_the_options_that_gain(folder, monkeypatch):
    onnx.save(exported.load(ENCODER), "model.onnx")
    text = bench(monkeypatch, "model.onnx")
    assert "can fuse 2 of 2 sites" in text and "input_ids 8×16" in text
    assert "Padding takes about 44%" in text  # lengths of 16, 14, ..., 2
    assert 0 < int(re.search(r"Attention takes (\d+)%", text)[1]) < 100
    assert float(re.search(r"2.00×  differs (\S+) +fused", text)[1]) < 1e-5
    assert re.search(r"4.00×  changes padding +with --unspecified-padding", text)
    assert "with --softmax-precision fast" in text
    assert [path.name for path in folder.iterdir()] == ["model.onnx"]


def test_a_model_that_takes_one_size_of_image_gets_that_size(monkeypatch):
    onnx.save(exported.load("beit.torchscript.sdpa.tf4"), "model.onnx")
    assert re.search(r"2.00×  differs \S+ +fused", bench(monkeypatch, "model.onnx"))


@pytest.mark.parametrize("name", [ENCODER, "gpt2.torchscript.eager.past.tf4"])
def test_a_length_that_the_model_rejects_is_halved_with_a_note(monkeypatch, name):
    onnx.save(exported.load(name), "model.onnx")
    text = bench(monkeypatch, "model.onnx", "--length", 192)
    assert "rejects --length 192" in text and re.search(r"8×96|prompt of 96", text)


def test_two_models_are_not_timed_on_one_token_in_place_of_too_many():
    onnx.save(exported.load(ENCODER), "model.onnx")
    done = command("bench", "model.onnx", "model.onnx", "--length", 192)
    assert done.exit_code == 2 and "try another --length" in " ".join(done.output.split())


def test_an_option_that_gains_nothing_is_not_offered(monkeypatch):
    onnx.save(exported.load(ENCODER), "model.onnx")
    text = bench(monkeypatch, "model.onnx", "--batch", 2, options_take=1.95)
    assert "2×16" in text and "fused" in text and "with --" not in text and "Padding" not in text


def test_nor_is_one_that_only_met_a_slower_run_of_the_original(monkeypatch):
    onnx.save(exported.load(ENCODER), "model.onnx")
    times = iter([[4.0, 2.0]])
    monkeypatch.setattr(forecast, "medians", lambda *_: next(times, [6.0, 2.1]))
    done = command("bench", "model.onnx", "--length", 16)
    assert "2.00×" in done.stdout and "with --" not in done.stdout


def test_a_plain_decoder_is_timed_on_a_prompt_and_on_the_next_token(monkeypatch):
    onnx.save(exported.load("llama.torchscript.sdpa.past.tf4"), "model.onnx")
    prompt, step = bench(monkeypatch, "model.onnx").split("The next token")
    assert "A prompt of 16 tokens" in prompt and "--cache" not in prompt
    assert float(re.search(r"differs (\S+) +with --cache in-place", step)[1]) < 1e-5


def test_in_the_next_token_cross_attention_has_all_the_encoders_rows():
    model = exported.load("llama.torchscript.sdpa.past.tf4")
    net = Net(opset=model.opset_import[0].version)
    query, keys = net.input("query", [1, 2, 1, 8]), net.input("memory", [1, 2, "rows", 8])
    cross = net.model(net.attention(query, keys, keys))
    cross = onnx.shape_inference.infer_shapes(cross)
    cross.ir_version = model.ir_version
    analysis = pipeline.analyse(onnx.compose.merge_models(model, cross, [], prefix2="x_"))
    request = Request(None, None, 16, False, 0, 1, None)
    (_, step), _ = jobs_for(analysis, lambda feed: {}, request)
    assert (step.feed["input_ids"].shape[1], step.feed["x_memory"].shape[2]) == (1, 16)


def test_each_model_of_a_folder_is_timed(folder, monkeypatch):
    (folder / "all").mkdir()
    net = Net()
    onnx.save(net.model(net.Relu(net.input("x", [3]))), "all/head.onnx")
    onnx.save(genai_decoder()[0], "all/model.onnx")
    head, decoder = bench(monkeypatch, "all").split("all/model.onnx")
    assert "can fuse 0 of 0 sites" in head and " ms " not in head
    assert "The next token" in decoder and "--cache" not in decoder
    assert "does not apply" not in decoder


def test_for_ir_our_own_target_is_an_option(monkeypatch):
    ov.save_model(ov_nets.converted("albert.torchscript.sdpa.tf4"), "model.xml")
    text = bench(monkeypatch, "model.xml")
    assert "with --target openvino-cpu\n" in text
    assert "with --target openvino-cpu --unspecified-padding" in text


def test_in_openvino_a_decoder_generates_even_if_the_stock_op_takes_no_site(monkeypatch):
    onnx.save(exported.load("gemma2.dynamo.eager.tf5"), "capped.onnx")
    text = bench(monkeypatch, "capped.onnx", "--device", "CPU", "--batch", 1)
    assert "fused, at 0 sites" in text and "with --target openvino-cpu\n" in text
    assert "OpenVINO on CPU in " in text
    onnx.save(exported.load("llama.torchscript.sdpa.past.tf4"), "model.onnx")
    assert "The next token" in bench(monkeypatch, "model.onnx", "--device", "CPU")


@pytest.mark.gpu
def test_on_a_gpu_it_chooses_between_the_stock_op_and_our_kernel(monkeypatch):
    monkeypatch.setattr(devices, "device_limits", lambda _: MODEST)
    ov.save_model(ov_nets.projected(), "model.xml", compress_to_fp16=False)
    text = bench(monkeypatch, "model.xml", "--device", "GPU", options_take=1.95)
    assert "with --target openvino-gpu\n" in text and "lacks Intel's sub-groups" in text
    assert "Choose --target openvino, the stock op." in text


@pytest.mark.gpu_f16
def test_on_intels_gpu_it_times_both_variants(monkeypatch):
    if "OPENCL_LAYERS" not in os.environ and not devices.device_limits("GPU").sub_groups:
        pytest.skip("the GPU is not Intel's")
    for module in (devices, ov_compile):  # the stand-in for a GPU hides its sub-groups
        monkeypatch.setattr(module, "device_limits", lambda _: COMMON)
    ov.save_model(ov_nets.projected(), "model.xml", compress_to_fp16=False)
    text = bench(monkeypatch, "model.xml", "--device", "GPU")
    assert float(re.search(r"differs (\S+) +with .*FUSION_PASS_OPENCL=sub-groups", text)[1]) < 1e-2
    assert "Choose --target openvino-gpu." in text and not os.environ["FUSION_PASS_OPENCL"]


def test_given_inputs_are_used_with_the_real_clock():
    onnx.save(plain_attention(), "model.onnx")
    np.savez("x.npz", **qkv_feed())
    done = command("bench", "model.onnx", "--inputs", "x.npz", "--runs", 1)
    assert done.exit_code == 0 and re.search(r" ms +[\d.]+× +differs \S+ +fused", done.stdout)


def test_the_share_counts_only_nodes_that_fusing_removes():
    net = Net()
    other = net.model(net.Relu(net.input("x", [512, 512])))
    assert attention_share(other, other, {"x": normal(512, 512)}, 1) == 0
    fused = fusion_pass.fuse(source := plain_attention()).model
    assert attention_share(source, fused, qkv_feed(), 1) == 1
