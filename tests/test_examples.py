"""Each example in its real host. These need the extra `hosts` and --sweep."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import fusion_pass
from models.generating import genai_decoder
from tools import published

EXAMPLES = Path(__file__).parents[1] / "examples"
TEXTS = [" ".join(f"{n} ships sail past the old harbour".split() * (1 + n % 9)) for n in range(200)]
PROMPT = "The three largest rivers of Europe are"

pytestmark = pytest.mark.sampled(0)


def run_example(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def kernel_runs(profile):
    events = json.loads(Path(profile).read_bytes())
    return sum(event.get("args", {}).get("op_name") == "SDPA" for event in events)


@pytest.fixture
def profiled(monkeypatch, tmp_path):
    ort_options = fusion_pass.ort_options

    def with_a_profile():
        options = ort_options()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
        return options

    monkeypatch.setattr(fusion_pass, "ort_options", with_a_profile)


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    """The packed folder, and the original's embeddings of the texts."""
    host = pytest.importorskip("sentence_transformers")
    source, fused = (tmp_path_factory.mktemp(name) for name in ("source", "fused"))
    original = host.SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", backend="onnx")
    original.save_pretrained(str(source))
    result = fusion_pass.fuse(source, unspecified_padding=True)
    assert [site.packed for site in result.report.sites] == [True] * 6
    result.save(fused)
    return fused, original.encode(TEXTS)


def test_sentence_transformers(embedder, profiled, monkeypatch):
    folder, want = embedder
    names = run_example(monkeypatch, "embed.py", folder, *TEXTS[:9])
    np.testing.assert_allclose(names["embeddings"], want[:9], atol=1e-5)
    assert kernel_runs(names["model"][0].auto_model.session.end_profiling()) == 6


def test_ray_data_with_two_workers(embedder, tmp_path, monkeypatch):
    ray, (folder, want) = pytest.importorskip("ray"), embedder
    shutil.copytree(folder, own := tmp_path / "model")
    model = onnx.load(path := own / "onnx" / "model.onnx")
    model.ClearField("functions")  # so that only our library can run it
    onnx.save(model, path)
    (corpus := tmp_path / "corpus.txt").write_text("\n".join(TEXTS))
    # Without this file Ray asks the clouds' metadata services where it runs, even with reports off.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    with ray.init("local", num_cpus=2, include_dashboard=False, _node_ip_address="127.0.0.1"):
        run_example(monkeypatch, "embed_corpus.py", own, corpus, tmp_path / "out", 2)
        rows = ray.data.read_parquet(str(tmp_path / "out")).take_all()
    got = {row["text"]: row["embedding"] for row in rows}
    assert len(rows) == len(TEXTS)
    np.testing.assert_allclose([got[text] for text in TEXTS], want, atol=1e-5)


def test_optimum(profiled, tmp_path, monkeypatch):
    pytest.importorskip("optimum.onnxruntime")
    fusion_pass.fuse(source := published.export("SmolLM2-135M-Instruct")).save(tmp_path / "fused")
    want, got = (
        run_example(monkeypatch, "generate_optimum.py", folder, PROMPT)
        for folder in (source, tmp_path / "fused")
    )
    assert got["tokens"].tolist() == want["tokens"].tolist()
    assert kernel_runs(got["model"].session.end_profiling()) == 30 * 32


def test_genai(tmp_path, monkeypatch, capsys):
    """With random weights, since GenAI's builder needs a newer transformers than optimum allows."""
    pytest.importorskip("onnxruntime_genai")
    download = pytest.importorskip("huggingface_hub").hf_hub_download
    for name in ("tokenizer.json", "tokenizer_config.json"):
        download("HuggingFaceTB/SmolLM2-135M-Instruct", name, local_dir=tmp_path / "source")
    model, config = genai_decoder(vocabulary=49152)
    onnx.save(model, (source := tmp_path / "source") / "model.onnx")
    (source / "genai_config.json").write_text(json.dumps(config))
    fusion_pass.fuse(source).save(fused := tmp_path / "fused")
    config = json.loads((path := fused / "genai_config.json").read_bytes())
    config["model"]["decoder"]["session_options"]["enable_profiling"] = str(tmp_path / "profile")
    path.write_text(json.dumps(config))
    texts = []
    for folder in (source, fused):
        capsys.readouterr()
        run_example(monkeypatch, "generate_genai.py", folder, PROMPT)
        texts.append(capsys.readouterr().out)
    assert texts[1] == texts[0] and len(texts[0]) > len(PROMPT) + 32
    assert sum(map(kernel_runs, tmp_path.glob("profile*"))) == 2 * 32
