"""Generates text for tools/bench/generation.py, in a process of its own.

It imports nothing of ours, so it may run in optimum's environment, and its peak memory is that of
the host alone. Each line of input is a request, and each line of output its result, both in JSON.
"""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

Steps = Callable[[list[int], int], Iterator[int]]  # from a prompt, so many greedy tokens


def genai(folder: str, threads: int, _: str) -> Steps:
    import onnxruntime_genai as og

    config, options = og.Config(folder), {"session_options": {"intra_op_num_threads": threads}}
    config.overlay(json.dumps({"model": {"decoder": options}}))
    model = og.Model(config)

    def steps(prompt: list[int], count: int) -> Iterator[int]:
        parameters, total = og.GeneratorParams(model), len(prompt) + count
        parameters.set_search_options(max_length=total, min_length=total)
        generator = og.Generator(model, parameters)
        generator.append_tokens(np.int32(prompt))
        for _ in range(count):
            generator.generate_next_token()
            yield int(generator.get_next_tokens()[0])

    return steps


def _options(threads: int, library: str):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.register_custom_ops_library(library)
    return options


def in_place(folder: str, threads: int, library: str) -> Steps:
    """The loop of docs/generation.md."""
    import onnxruntime

    session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), _options(threads, library))

    def steps(prompt: list[int], count: int) -> Iterator[int]:
        binding, tokens, new = session.io_binding(), [*prompt], len(prompt)
        binding.bind_output("logits")
        for past, present in zip(session.get_inputs()[3:], session.get_outputs()[1:], strict=True):
            shape = [1, past.shape[1], len(prompt) + count, past.shape[3]]
            buffer = onnxruntime.OrtValue.ortvalue_from_shape_and_type(shape, np.float32)
            binding.bind_ortvalue_input(past.name, buffer)
            binding.bind_ortvalue_output(present.name, buffer)
        for _ in range(count):
            binding.bind_cpu_input("input_ids", np.array([tokens[-new:]]))
            binding.bind_cpu_input("attention_mask", np.ones((1, len(tokens)), np.int64))
            binding.bind_cpu_input("position_ids", np.arange(len(tokens))[None, -new:])
            binding.bind_output("logits")
            session.run_with_iobinding(binding)
            tokens.append(int(binding.get_outputs()[0].numpy()[0, -1].argmax()))
            new = 1
            yield tokens[-1]

    return steps


def optimum(folder: str, threads: int, library: str) -> Callable:
    import torch
    from optimum.onnxruntime import ORTModelForCausalLM

    torch.set_num_threads(1)  # its idle threads would spin beside the session's
    model = ORTModelForCausalLM.from_pretrained(folder, session_options=_options(threads, library))

    def timed(prompt: list[int], count: int) -> list[tuple[int, float]]:
        ids, stamps = torch.tensor([prompt]), []

        def note(tokens: torch.Tensor, *_: object, **__: object) -> bool:
            stamps.append((int(tokens[0, -1]), time.perf_counter()))
            return False

        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(
            ids, attention_mask=torch.ones_like(ids), stopping_criteria=[note], **lengths
        )
        return stamps

    return timed


def main() -> None:
    host, folder, threads, library = sys.argv[1:]
    generate = globals()[host](folder, int(threads), library)
    for line in sys.stdin:
        start = time.perf_counter()
        made = generate(*json.loads(line))
        stamps = made if host == "optimum" else [(token, time.perf_counter()) for token in made]
        tokens, times = zip(*stamps, strict=True)
        peak = int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])
        result = {"prompt": times[0] - start, "steps": np.diff(times).tolist(), "tokens": tokens}
        print(json.dumps(result | {"megabytes": peak * 1024 / 1e6}), flush=True)


if __name__ == "__main__":
    main()
