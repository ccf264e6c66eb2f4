"""The peak memory of a job, run alone in a new process. This reads Linux's /proc."""

from __future__ import annotations

import pickle
import re
import subprocess
import sys
from pathlib import Path
from typing import Any

# The child imports only what its job needs, as imports count too.
_JOBS = {
    "ort": """
import onnxruntime
options = onnxruntime.SessionOptions()
options.intra_op_num_threads = threads
if library:
    options.register_custom_ops_library(library)
onnxruntime.InferenceSession(path, options).run(None, feed)
""",
    "openvino": """
sys.modules["openvino_telemetry"] = None
import openvino
config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
openvino.Core().compile_model(path, "CPU", config)(feed)
""",
    "fuse": """
import fusion_pass
fusion_pass.fuse(path, verify=False).save(output)
""",
}
_FRAME = """
import pickle, sys
globals().update(pickle.load(sys.stdin.buffer))
{}
print(open("/proc/self/status").read())
"""


def peak_megabytes(job: str, path: Path, **variables: Any) -> float:
    command = [sys.executable, "-c", _FRAME.format(_JOBS[job])]
    arguments = pickle.dumps({"path": str(path), **variables})
    status = subprocess.run(command, input=arguments, stdout=subprocess.PIPE, check=True).stdout
    return int(re.findall(rb"VmHWM:\s*(\d+)", status)[0]) * 1024 / 1e6
