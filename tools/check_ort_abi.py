"""Checks our hand-written declarations of ONNX Runtime's C ABI against its real header.

    python -m tools.check_ort_abi PATH/TO/onnxruntime_c_api.h

The header comes with ONNX Runtime's release archives and conda-forge's onnxruntime-cpp.
"""

from __future__ import annotations

import os
import re
import subprocess
import sys
from pathlib import Path

OURS = Path(__file__).parents[1] / "fusion_pass" / "kernels" / "ort" / "api.h"
FIELDS = {
    "name": "GetName",
    "provider": "GetExecutionProviderType",
    "input_type": "GetInputType",
    "input_count": "GetInputTypeCount",
    "output_type": "GetOutputType",
    "output_count": "GetOutputTypeCount",
    "destroy": "KernelDestroy",
    "input_presence": "GetInputCharacteristic",
    "output_presence": "GetOutputCharacteristic",
    "input_memory": "GetInputMemoryType",
    "create": "CreateKernelV2",
    "compute": "KernelComputeV2",
    "infer_shape": "InferOutputShapeFn",
    "least_variadic_outputs": "GetVariadicOutputMinArity",
    "variadic_outputs_are_alike": "GetVariadicOutputHomogeneity",
    "start_version": "GetStartVersion",
    "end_version": "GetEndVersion",
}


def check(header: Path) -> int:
    """The number of slots and fields. The compiler fails on one that differs."""
    calls = re.findall(r"^constexpr Entry<(\d+), .*> (\w+);", OURS.read_text(), re.MULTILINE)
    claims = [f"offsetof(OrtApi, {name}) == {slot} * sizeof(void*)" for slot, name in calls]
    claims += [
        f"offsetof(OrtCustomOp, {theirs}) == offsetof(fusion_pass::ort::CustomOp, {ours})"
        for ours, theirs in FIELDS.items()
    ]
    source = "".join(f"static_assert({claim});\n" for claim in claims)
    command = [os.environ.get("CXX", "c++"), "-std=c++17", "-fsyntax-only", "-x", "c++", "-"]
    includes = ["-I", OURS.parents[1], "-include", header, "-include", OURS]
    subprocess.run([*command, *includes], input=source, text=True, check=True)
    return len(claims)


if __name__ == "__main__":
    (path,) = sys.argv[1:]
    print(f"All {check(Path(path))} slots and fields match.")
