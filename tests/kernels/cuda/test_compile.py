"""Compiles variants with NVRTC, which needs no GPU, and keeps them on disk."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.cuda.offline import (
    BF16,
    BFLOAT,
    DECODING,
    DENSE,
    F16,
    F32,
    GPUS,
    KB,
    PER_KEY,
    PER_ROW,
    PREFILL,
    SPLIT_TF32,
    TF32,
    Limits,
    Sizes,
    compile_variant,
    features,
)

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="NVRTC is opened on Linux only")

CAUSAL, PADDING = {"right": 1}, {"bias": PER_KEY, "bias_type": F16}
EVERYTHING = (
    {"left": 1, "right": 1, "offset": 1, "slopes": 1, "absolute": 1, "mask": DENSE},
    {"action": 1, "bias": DENSE, "bias_type": BF16, "mask": PER_KEY},
    {"bias": PER_ROW, "bias_type": F32},
    {"action": 2},
)
COMMON = {
    "dense": features(64),
    "padded": features(64, PADDING),
    "causal": features(128, CAUSAL, operands=BFLOAT),
    "alibi": features(128, CAUSAL | {"slopes": 1}),
    "float32": features(64, CAUSAL, operands=TF32),
    "cached": features(128, CAUSAL | {"offset": 1}, lengths=1),
}
RARE = {
    "everything": features(80, *EVERYTHING, softcap=1, prescaled=1),
    "indexed": features(
        64,
        {"labels": 1, "right": 1},
        {"table": 1, "table_type": F16, "key_index": 1},
        {"action": 1, "table": 1, "table_type": 3, "regions": 1},
    ),
    "zeroed": features(64, {"action": 3, "right": 1, "mask": PER_KEY}),
    "rounded first": features(256, PADDING, output_type=F32),
    "odd, full float32": features(43, CAUSAL, operands=SPLIT_TF32, value_size=7),
    "packed": features(64, PADDING, {"action": 1, "mask": PER_KEY, "slots": 1}),
    "other caches": features(80, lengths=1, key_type=5, value_type=F32),
    "sliced": features(576, CAUSAL, value_size=512),
}
TARGETS = {
    "sm_80": (PREFILL, GPUS["sm_80"]),
    "sm_90": (Sizes(1, 1, 1, 128, 128), GPUS["sm_90"]),
    "sm_120, decode": (DECODING, GPUS["sm_120"]),
    "sm_90, 3 warpgroups": (Sizes(132, 1, 1, 384, 4096), GPUS["sm_90"]),
    "sm_90, 4 warpgroups": (Sizes(132, 1, 1, 512, 4096), GPUS["sm_90"]),
}
SMALL = features(16), DECODING, GPUS["sm_80"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_PASS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def stack_of_a_clean_build(*variant):
    log = compile_variant(*variant)
    assert "warning" not in log and "Performance Loss" not in log, log
    return int(re.search(r"properties for attend\n.*?(\d+) bytes stack frame", log)[1])


@pytest.mark.parametrize(
    ("name", "target"),
    [
        (name, target)
        for name in COMMON | RARE
        for target in TARGETS
        if "warpgroups" not in target or name in ("dense", "padded", "packed")
    ],
)
@pytest.mark.sampled(6)
def test_a_variant_compiles_cleanly(name, target):
    stack = stack_of_a_clean_build((COMMON | RARE)[name], *TARGETS[target])
    assert name in RARE or stack <= 64, "the accumulators have left the registers"


@pytest.mark.parametrize("size", [128, 80, 256])
@pytest.mark.sampled(1)
def test_an_8_bit_variant_compiles_cleanly(size):
    stack = stack_of_a_clean_build(features(size, CAUSAL, quantised=1), PREFILL, GPUS["sm_90"])
    assert stack < 128, "more than the planner, which has few registers here, is on the stack"


def test_a_gpu_newer_than_the_compiler_gets_ptx(cache):
    compile_variant(*SMALL[:2], Limits(990, 99, 99 * KB, 100 * KB, 4096 * KB, False))
    assert b".entry attend" in next(cache.iterdir()).read_bytes()


def in_new_process(**environment):
    script = (
        "from tests.kernels.cuda.test_compile import *\n"
        "print('cached' if compile_variant(*SMALL) is None else 'compiled')"
    )
    return subprocess.Popen(
        [sys.executable, "-c", script],
        cwd=Path(__file__).parents[3],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_processes_that_compile_at_once_leave_one_entry_that_needs_no_compiler(cache):
    racers = [in_new_process() for _ in range(4)]
    assert {racer.communicate()[0] for racer in racers} <= {"compiled\n", "cached\n"}
    assert len(list(cache.iterdir())) == 1
    assert in_new_process(FUSION_PASS_NVRTC="/nowhere").communicate()[0] == "cached\n"


def test_a_missing_compiler_is_named():
    said = in_new_process(FUSION_PASS_NVRTC="/nowhere").communicate()[0]
    assert "FUSION_PASS_NVRTC must be NVRTC's path: /nowhere" in said


@pytest.mark.parametrize(
    "spoil",
    [lambda x: b"", lambda x: x[:-100], lambda x: x[:-9] + bytes([x[-9] ^ 1]) + x[-8:]],
    ids=["empty", "truncated", "one bit"],
)
def test_a_corrupt_entry_is_replaced(cache, spoil):
    compile_variant(*SMALL)
    (entry,) = cache.iterdir()
    entry.write_bytes(spoil(entry.read_bytes()))
    assert compile_variant(*SMALL) is not None
    assert compile_variant(*SMALL) is None


def test_another_variants_entry_is_not_taken_for_this_one(cache):
    compile_variant(*SMALL)
    (entry,) = cache.iterdir()
    compile_variant(features(32), *SMALL[1:])
    (other,) = set(cache.iterdir()) - {entry}
    other.replace(entry)
    assert compile_variant(*SMALL) is not None


@pytest.mark.parametrize("home", ["", "a file"])
def test_without_a_home_to_write_to_it_still_compiles(tmp_path, monkeypatch, home):
    (tmp_path / "a file").touch()  # unlike permissions, this stops root too
    monkeypatch.delenv("FUSION_PASS_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setenv("HOME", home and str(tmp_path / home))
    assert all("attend" in compile_variant(*SMALL) for _ in range(2))


def test_the_default_folder_follows_xdg(tmp_path, monkeypatch):
    monkeypatch.delenv("FUSION_PASS_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    compile_variant(*SMALL)
    assert [entry.suffix for entry in (tmp_path / "fusion-pass").iterdir()] == [".kernel"]
