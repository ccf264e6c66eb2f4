"""The arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from fusion_pass.errors import OptionError

Model = Annotated[
    Path, Argument(help="An ONNX file, or OpenVINO IR (.xml).", show_default=False, readable=False)
]
ModelOrFolder = Annotated[
    Path,
    Argument(
        help="An ONNX file, OpenVINO IR (.xml), or a folder with some.",
        show_default=False,
        readable=False,
    ),
]
Cache = Annotated[
    str | None,
    Option(
        metavar="C",
        help="`in-place` lets a plain decoder keep each past and its present in one buffer.",
    ),
]
First = Annotated[Path, Argument(metavar="A", help="The original model.", readable=False)]
Second = Annotated[Path, Argument(metavar="B", help="The fused model.", readable=False)]
Inputs = Annotated[
    Path | None,
    Option(
        metavar="X.npz",
        help="Inputs to use instead of generated ones, as numpy.savez writes them. Each key is an "
        "input's name, or 0/name, 1/name and so on for several sets.",
    ),
]
Target = Annotated[
    str | None,
    Option(
        metavar="T",
        help="What to write. `native`, the default for ONNX, is our own op. `onnx` is the "
        "standard Attention, and `ort` ONNX Runtime's own ops; neither needs our library. "
        "`openvino`, the default for IR, is OpenVINO's stock op. `openvino-cpu` and "
        "`openvino-gpu` are ours in IR.",
    ),
]
Padding = Annotated[
    bool,
    Option(
        "--unspecified-padding",
        help="Let the outputs at padded positions change. `native` and `openvino-cpu` then skip "
        "the padded tokens and give zeros there; `onnx` and `ort` can use their causal and grouped "
        "forms.",
    ),
]
Pack = Annotated[
    bool,
    Option(
        help="For `native` and `openvino-cpu`: skip the padded tokens wherever that changes no "
        "output. Turn it off if shapes must not depend on the data, as in a CUDA graph."
    ),
]
Device = Annotated[
    str | None,
    Option(metavar="D", help="The OpenVINO device to run the fused model on, such as CPU or GPU."),
]
PairDevice = Annotated[
    str | None,
    Option(metavar="D", help="CUDA for ONNX Runtime on a GPU, or an OpenVINO device: CPU, GPU."),
]
ReportFile = Annotated[
    Path | None,
    Option(
        "--report",
        metavar="R.json",
        help="Also write the report as JSON; `-` prints it in place of the table.",
    ),
]
Precision = Annotated[
    str,
    Option(
        metavar="P",
        help="`fp32`; `fast`, with a cheaper exponential; `fp16`, `bf16` or `int8`, whose "
        "products may take such numbers; or `auto`, the fastest measured at each site that stays "
        "within --tolerance.",
    ),
]
SitePrecisions = Annotated[
    list[str] | None,
    Option(
        metavar="SITE=P",
        help="The precision for the sites whose names match SITE, which may hold wildcards. "
        "Repeat it as needed; the last match wins.",
    ),
]
Tolerance = Annotated[
    float, Option(help="How far `auto` may move an output, relative to its largest value.")
]
Verify = Annotated[bool, Option(help="Check each site, and the whole model, against the source.")]


def precision_request(default: str, choices: list[str] | None) -> dict[str, str]:
    precisions = {"*": default}
    for choice in choices or ():
        site, _, mode = choice.rpartition("=")
        if not site:
            raise OptionError(f'--site-precision takes SITE=P, not "{choice}"')
        precisions.pop(site, None)
        precisions[site] = mode
    return precisions
