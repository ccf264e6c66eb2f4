"""SmolLM2-135M under ONNX Runtime GenAI and under optimum, original and fused."""

from __future__ import annotations

import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import numpy as np

import fusion_pass
from tools import published
from tools.bench.tables import milliseconds, print_table

_NEW_TOKENS = 48
_HEADINGS = ["Model", "Context", "Form", "Prompt", "Tokens a second", "Peak MB"]


def _python(host: str) -> str:
    command = shutil.which("optimum-cli") if host == "optimum" else None
    return str(Path(command).with_name("python")) if command else sys.executable


def _rows(
    name: str, forms: dict[str, tuple[str, Path]], context: int, threads: int, rounds: int
) -> list[list]:
    """Each form is a host and a folder. They take turns, and the first is the original."""
    prompt = np.random.default_rng(0).integers(100, 20000, context).tolist()
    script, library = Path(__file__).with_name("generators.py"), fusion_pass.library_path()
    results: dict[str, list[dict]] = {form: [] for form in forms}
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = (
            [_python(host), "-P", script, host, folder, str(threads), library]
            for host, folder in forms.values()
        )
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for request in [[prompt[:8], 2]] + [[prompt, _NEW_TOKENS]] * rounds:
            for own, worker in zip(results.values(), workers, strict=True):
                time.sleep(0.3)
                print(json.dumps(request), file=worker.stdin, flush=True)
                own.append(json.loads(worker.stdout.readline()))
    rows, first = [], None
    for form, (_, *runs) in results.items():
        seconds = statistics.median(run["prompt"] for run in runs)
        rate = 1 / statistics.median(step for run in runs for step in run["steps"])
        gains = (
            [f" ({x:.2f}×)" for x in (first[0] / seconds, rate / first[1])] if first else ["", ""]
        )
        first = first or (seconds, rate)
        figures = milliseconds(seconds) + gains[0], f"{rate:.1f}{gains[1]}"
        rows.append([name, context, form, *figures, round(runs[-1]["megabytes"])])
    return rows


def report(threads: int, rounds: int, only: list[str]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as scratch:

        def fused(source: Path, **options: str) -> Path:
            fusion_pass.fuse(source, verify=False, **options).save(
                folder := tempfile.mkdtemp(dir=scratch)
            )
            return Path(folder)

        for precision in (x for x in ("int4", "fp32") if not only or x in only):
            source = published.genai(precision)
            forms = {"original": ("genai", source), "fused": ("genai", fused(source))}
            for context, turns in ((64, 3 * rounds), (4096, rounds)):
                rows += _rows(f"GenAI, {precision}", forms, context, threads, turns)
        if not only or "optimum" in only:
            source = published.export("SmolLM2-135M-Instruct")
            forms = {"original": ("optimum", source), "fused": ("optimum", fused(source))}
            forms["in place"] = "in_place", fused(source, cache="in-place")
            rows += _rows("optimum, fp32", forms, 2048, threads, rounds)
    print_table(_HEADINGS, rows)
