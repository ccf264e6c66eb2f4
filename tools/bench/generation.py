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

Forms = dict[str, tuple[str, Path]]  # each a host and a folder; the first is the original

_NEW_TOKENS = 48
_HEADINGS = ["Model", "Context", "Form", "Prompt", "Tokens a second", "Peak MB"]


def _python(host: str) -> str:
    command = shutil.which("optimum-cli") if host == "optimum" else None
    return str(Path(command).with_name("python")) if command else sys.executable


def _turns(forms: Forms, context: int, threads: int, rounds: int) -> list[list[dict]]:
    """Each form's results, from new processes that take turns."""
    prompt = np.random.default_rng(0).integers(100, 20000, context).tolist()
    script, library = Path(__file__).with_name("generators.py"), fusion_pass.library_path()
    results: list[list[dict]] = [[] for _ in forms]
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        commands = (
            [_python(host), "-P", script, host, folder, str(threads), library]
            for host, folder in forms.values()
        )
        workers = [stack.enter_context(subprocess.Popen(command, **pipes)) for command in commands]
        for request in [[prompt[:8], 2]] + [[prompt, _NEW_TOKENS]] * rounds:
            for own, worker in zip(results, workers, strict=True):
                time.sleep(0.1)
                print(json.dumps(request), file=worker.stdin, flush=True)
                own.append(json.loads(worker.stdout.readline()))
    return [own[1:] for own in results]


def _rows(name: str, forms: Forms, context: int, threads: int, rounds: int) -> list[list]:
    """Two processes on one file can differ by several percent, so short runs get several."""
    lives = [_turns(forms, context, threads, rounds) for _ in range(6 if context < 100 else 1)]
    results = {form: [run for life in lives for run in life[i]] for i, form in enumerate(forms)}
    rows, first = [], None
    for form, runs in results.items():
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
            rows += _rows(f"GenAI, {precision}", forms, 64, threads, rounds)
            if precision == "int4":
                forms["fused, bf16"] = "genai", fused(source, softmax_precision="bf16")
            rows += _rows(f"GenAI, {precision}", forms, 4096, threads, rounds)
        if not only or "optimum" in only:
            source = published.export("SmolLM2-135M-Instruct")
            forms = {"original": ("optimum", source), "fused": ("optimum", fused(source))}
            forms["in place"] = "in_place", fused(source, cache="in-place")
            rows += _rows("optimum, fp32", forms, 2048, threads, rounds)
    print_table(_HEADINGS, rows)
