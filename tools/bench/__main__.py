"""Benchmarks fusion-pass beside its peers, as docs/benchmarks.md describes. Prints Markdown."""

from __future__ import annotations

import argparse
from pathlib import Path
from statistics import geometric_mean

from fusion_pass.kernels.library import instruction_set
from fusion_pass.op.precision import BOUNDS
from tools.bench.kernels import RowResult, time_row
from tools.bench.rows import ROWS
from tools.bench.tables import milliseconds, print_table


def _time_rows(arguments: argparse.Namespace, modes: list[str]) -> list[RowResult]:
    rows = [row for row in ROWS if not arguments.only or row.name in arguments.only]
    return [time_row(row, modes, arguments.threads, arguments.rounds) for row in rows]


def kernels(arguments: argparse.Namespace) -> None:
    """one attention of each kind, against every peer"""
    results = _time_rows(arguments, ["fp32"])
    names = list(dict.fromkeys(name for result in results for name in result.seconds))

    def cells(result: RowResult) -> list[str]:
        row = result.row
        share = row.flops / result.seconds["ours fp32"] / result.peak
        dense = not (row.padded or row.causal) and row.queries > 1
        return [
            row.name,
            row.sizes,
            *(milliseconds(result.seconds.get(name)) for name in names),
            f"{result.ratio('ours fp32'):.2f}×",
            f"{share:.0%} of {result.peak / 1e9:.0f}" if dense else "",
        ]

    headings = [
        "Row",
        "B, H, KV heads, Sq, Sk, D",
        *names,
        "Best peer ÷ ours",
        "Of the peak, GFLOP/s",
    ]
    print_table(headings, map(cells, results))
    print(f"Geometric mean: {geometric_mean(r.ratio('ours fp32') for r in results):.2f}×")
    for result in results:
        print(
            f"{result.row.name}: "
            + "; ".join(f"{n} ({form})" for n, form in result.forms.items() if form)
        )
    if arguments.chart:
        from tools.bench.chart import draw

        title = f"One attention, float32, {arguments.threads} threads, {instruction_set().upper()}"
        peers = [name for name in names if "ours" not in name and "bf16" not in name]
        rows = {
            x.row.name: {name: x.ratio(name) for name in peers if name in x.seconds}
            | {"fusion-pass": x.ratio("ours fp32")}
            for x in results
        }
        draw(rows, title, "speed ÷ the best peer's", arguments.chart)


def precision(arguments: argparse.Namespace) -> None:
    """each mode's speed, its error against float64, and its effect on real models"""
    from tools.bench import accuracy

    results = _time_rows(arguments, list(BOUNDS))

    def cells(name: str) -> list[str]:
        gains = (f"{r.seconds['ours fp32'] / r.seconds[name]:.2f}×" for r in results)
        error = f"{max(result.errors[name] for result in results):.0e}"
        if (mode := name.removeprefix("ours ")) not in BOUNDS:
            return [mode, *gains, error, *["-"] * len(accuracy.HEADINGS)]
        return [mode, *gains, error, *accuracy.cells(mode, arguments.threads, arguments.rounds)]

    names = [
        n
        for n in results[0].seconds
        if ("ours" in n or "bf16" in n) and all(n in r.seconds for r in results)
    ]
    headings = ["Mode", *(result.row.name for result in results), "Error", *accuracy.HEADINGS]
    print_table(headings, map(cells, names))


def models(arguments: argparse.Namespace) -> None:
    """whole published models, with their peak memory"""
    from tools.bench import whole

    whole.report(arguments.threads, arguments.rounds, arguments.only, arguments.chart)


def packing(arguments: argparse.Namespace) -> None:
    """texts of mixed lengths, packed, beside sorted batches and one text at a time"""
    from tools.bench import packing

    packing.report(arguments.threads, arguments.rounds, arguments.only)


def hosts(arguments: argparse.Namespace) -> None:
    """MiniLM in sentence-transformers, on real text"""
    from tools.bench import hosts

    hosts.report(arguments.threads, arguments.rounds)


def masks(arguments: argparse.Namespace) -> None:
    """packed documents and relative position biases, beside their dense forms"""
    from tools.bench import masks

    masks.report(arguments.threads, arguments.rounds)


def steps(arguments: argparse.Namespace) -> None:
    """one step on a cache in place, against GroupQueryAttention and the memory's bandwidth"""
    from tools.bench import steps

    steps.report(arguments.threads, arguments.rounds, arguments.only)


def generation(arguments: argparse.Namespace) -> None:
    """SmolLM2-135M under ONNX Runtime GenAI and under optimum"""
    from tools.bench import generation

    generation.report(arguments.threads, arguments.rounds, arguments.only)


def scaling(arguments: argparse.Namespace) -> None:
    """memory for long sequences and large weights, and time for many layers"""
    from tools.bench import scaling

    scaling.report(arguments.threads)


def targets(arguments: argparse.Namespace) -> None:
    """an encoder and a decoder, for each target that writes ONNX"""
    from tools.bench import variants

    variants.targets(arguments.threads, arguments.rounds)


def orders(arguments: argparse.Namespace) -> None:
    """MiniLM after fusing, ONNX Runtime's optimiser and its quantiser, in each order"""
    from tools.bench import variants

    variants.orders(arguments.threads, arguments.rounds)


def no_library(arguments: argparse.Namespace) -> None:
    """MiniLM and SmolLM2, fused but in a session that lacks our library"""
    from tools.bench import no_library

    no_library.report(arguments.rounds, arguments.threads)


def intel_gpu(arguments: argparse.Namespace) -> None:
    """the registers and instructions of the OpenCL kernel's variants, compiled for Intel's GPUs"""
    from tools.bench import intel_gpu

    intel_gpu.report()


def endurance(arguments: argparse.Namespace) -> None:
    """the outputs and the memory of one session over 10,000 runs from 8 threads"""
    from tools.bench import endurance

    endurance.report(arguments.threads, arguments.device == "CUDA")


def gpu(arguments: argparse.Namespace) -> None:
    """one attention of each kind in OpenVINO's GPU plugin, against its own two ways"""
    from tools.bench import openvino_gpu

    openvino_gpu.report(arguments.device, arguments.rounds, arguments.only)


def openvino(arguments: argparse.Namespace) -> None:
    """MiniLM, or another BERT file, in OpenVINO: unfused, and for each target"""
    from tools.bench import openvino_whole

    openvino_whole.report(
        arguments.device,
        arguments.rounds,
        *arguments.only[:1],
        exact=not arguments.default_precision,
    )


def cuda(arguments: argparse.Namespace) -> None:
    """one attention of each kind in ONNX Runtime's CUDA provider, against its own ops and cuDNN"""
    from tools.bench import cuda_rows

    cuda_rows.report(arguments.rounds, arguments.only, arguments.dtype)


def cuda_models(arguments: argparse.Namespace) -> None:
    """a BERT-sized encoder and a Llama-style prefill in the CUDA provider, unfused and fused"""
    from tools.bench import cuda_whole

    cuda_whole.report(arguments.rounds, arguments.only)


def cuda_steps(arguments: argparse.Namespace) -> None:
    """decoding in the CUDA provider, against GroupQueryAttention: one step, and a whole decoder"""
    from tools.bench import cuda_steps

    cuda_steps.report(arguments.rounds, arguments.only)


def cuda_scores(arguments: argparse.Namespace) -> None:
    """the modes fp32 and int8 and cuDNN, on random Q and K and on a trained model's"""
    from tools.bench import cuda_scores

    cuda_scores.report(arguments.rounds)


def main() -> None:
    on_cpu = kernels, precision, models, packing, masks, steps, generation, scaling, targets, orders
    elsewhere = hosts, endurance, gpu, openvino, cuda, cuda_models, cuda_steps, cuda_scores
    every = *on_cpu, no_library, *elsewhere, intel_gpu
    parts = {part.__name__.replace("_", "-"): part for part in every}
    parser = argparse.ArgumentParser("python -m tools.bench", description=__doc__)
    parser.add_argument(
        "part", choices=parts, help="; ".join(f"{n}: {p.__doc__}" for n, p in parts.items())
    )
    parser.add_argument("only", nargs="*", help="the rows or models to run; the default is all")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=9, help="turns that each entrant gets")
    parser.add_argument("--chart", type=Path, help="for kernels and models: an .svg or .png")
    parser.add_argument("--device", default="GPU", help="for gpu and openvino; CUDA for endurance")
    parser.add_argument(
        "--dtype", choices=["float16", "float32"], default="float16", help="for cuda"
    )
    parser.add_argument("--default-precision", action="store_true", help="for openvino on the CPU")
    arguments = parser.parse_args()
    if parts[arguments.part] in on_cpu:
        print(f"Kernel: {instruction_set()}. Threads: {arguments.threads}. Times are in ms.\n")
    parts[arguments.part](arguments)


if __name__ == "__main__":
    main()
