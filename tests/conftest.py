import hashlib
import math
import os
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--sweep", action="store_true", help="run every case, not a sample of them")
    parser.addoption("--thin", type=int, default=1, help="make each sample so many times smaller")


def pytest_collection_modifyitems(config, items):
    """Of a test marked `sampled(n)`, keeps the n cases whose names have the lowest checksums."""
    if config.getoption("sweep"):
        return
    cases = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("sampled"):
            cases[item.path, item.originalname, *marker.args].append(item)
    dropped = set()
    for (*_, count), group in cases.items():
        count = math.ceil(count / config.getoption("thin"))
        dropped.update(
            sorted(group, key=lambda x: hashlib.sha256(x.name.encode()).digest())[count:]
        )
    config.hook.pytest_deselected(items=list(dropped))
    items[:] = [item for item in items if item not in dropped]


def pytest_runtest_setup(item):
    needs_f16 = item.get_closest_marker("gpu_f16")
    if not (needs_f16 or item.get_closest_marker("gpu")):
        return
    from fusion_pass.formats.openvino.read import core

    required = os.environ.get("FUSION_PASS_REQUIRE_GPU")
    if not any(name.startswith("GPU") for name in core().available_devices):
        outcome = pytest.fail if required else pytest.skip
        outcome("OpenVINO finds no GPU; `make opencl` installs a stand-in that runs on the CPU")
    if needs_f16 and "FP16" not in core().get_property("GPU", "OPTIMIZATION_CAPABILITIES"):
        outcome = pytest.fail if required == "f16" else pytest.skip
        outcome("the OpenCL device has no float16; `make test-f16` installs one that does")
