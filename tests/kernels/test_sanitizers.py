"""Runs the kernel tests again on a build with AddressSanitizer and UBSan.

That build has the widest instruction set, which has every path of the kernel; with --sweep, all of
them. On a CPU without AVX-512 bf16 it is `emulated512`, which has the same tile shapes and pairs.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from fusion_pass.kernels.library import instruction_sets

ROOT = Path(__file__).parents[2]
BUILD = ROOT / "build" / "sanitized"


def runtime_library(name):
    command = [os.environ.get("CXX", "c++"), f"-print-file-name={name}"]
    return Path(subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip())


def test_the_kernels_make_no_stray_access_and_have_no_undefined_behaviour(request):
    preload = [runtime_library("libasan.so"), runtime_library("libstdc++.so")]
    if sys.platform != "linux" or not all(path.is_absolute() for path in preload):
        pytest.skip("needs Linux, and GCC's AddressSanitizer")
    sweeps = request.config.getoption("sweep")
    widest = "avx512bf16" if "avx512bf16" in instruction_sets() else "emulated512"
    options = [
        "-DFUSION_PASS_SANITIZE=ON",
        f"-DFUSION_PASS_SETS={';'.join([widest, *instruction_sets() * sweeps])}",
        # The same checks as calls, in smaller functions, compile a third faster.
        "-DCMAKE_CXX_FLAGS_RELEASE=-O1 -fno-inline-functions-called-once"
        " --param=asan-instrumentation-with-call-threshold=0",
    ]
    subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, *options], check=True)
    subprocess.run(["cmake", "--build", BUILD, "--parallel", str(os.cpu_count())], check=True)
    environment = os.environ | {
        "FUSION_PASS_LIBRARY": str(BUILD / "libfusion_pass.so"),
        "LD_PRELOAD": " ".join(map(str, preload)),
        # Python and ONNX Runtime keep memory until exit. The second check is on from GCC 13, and
        # moves local variables to memory that is not aligned for AVX-512.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
        "CUDA_VISIBLE_DEVICES": "",  # NVIDIA's driver needs addresses that the sanitizer reserves
    }
    tests = [
        Path(__file__).parent,
        "--ignore",
        __file__,
        *("--ignore", Path(__file__).with_name("cuda")),  # which has a sanitizer of its own
        *("-k", "not cuda"),
        "--sweep" if sweeps else "--thin=3",  # here one build gets the whole of each sample
        "--capture=sys",
        "-x",
        "-p",
        "no:cacheprovider",
    ]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:6000]
