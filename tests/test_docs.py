"""The manual's Python snippets and commands run as written."""

import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from fusion_pass.cli import app
from fusion_pass.formats.openvino.package import ov
from fusion_pass.op.precision import BOUNDS
from models import exported, ov_nets
from tests.support import run

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(language):
    pattern = re.compile(rf"^```{language}\n(.*?)^```", re.MULTILINE | re.DOTALL)
    return [block for page in PAGES for block in pattern.findall(page.read_text())]


@pytest.fixture
def model_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = exported.load("llama.torchscript.sdpa.past.tf4")
    (tmp_path / "onnx").mkdir()
    for path in ("model.onnx", "onnx/model.onnx"):
        onnx.save(model, path)
    ov.save_model(ov_nets.converted("llama.torchscript.sdpa.past.tf4"), "model.xml")


def test_the_python_snippets_run(model_folder):
    names = {}
    for snippet in blocks("python"):
        exec(snippet, names)
    assert names["result"].report.fused == 2
    # The generation loop gives the tokens that the source does on each whole prefix.
    tokens, source = names["tokens"], exported.load("llama.torchscript.sdpa.past.tf4")
    feed = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), np.float32) for x in names["pasts"]}
    feed |= {"input_ids": np.array([tokens]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
    assert run(source, feed)[0][0, 2:-1].argmax(axis=1).tolist() == tokens[3:]


def test_the_commands_run(model_folder):
    lines = [line for block in blocks("sh") for line in block.splitlines()]
    commands = [
        shlex.split(line, comments=True)[1:] for line in lines if line.startswith("fusion-pass ")
    ]
    assert len(commands) >= 3
    for arguments in commands:
        assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0


def test_every_link_leads_to_a_file():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"


def test_the_documented_bounds_are_the_tested_ones():
    text = (ROOT / "docs" / "precision.md").read_text()
    for mode, bound in BOUNDS.items():
        cells = re.search(rf"\| `{mode}` \|.*\| (\S+) \| (\S+) \|", text).groups()
        stated = [2.0 ** int(x[2:]) if x.startswith("2^") else float(x) for x in cells]
        assert stated == [bound.weights, bound.operands]
