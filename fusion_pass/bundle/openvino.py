"""The files of a bundle for OpenVINO."""

from __future__ import annotations

import shutil
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fusion_pass.bundle.folder import copy_library, copy_program
from fusion_pass.formats.openvino.compile import decompress
from fusion_pass.formats.openvino.cpu.extension import SOURCES
from fusion_pass.formats.openvino.devices import device_limits, has_halves, is_gpu
from fusion_pass.formats.openvino.gpu.config import write_config
from fusion_pass.formats.openvino.gpu.device import COMMON, as_chosen
from fusion_pass.formats.openvino.gpu.layer import kernels_in
from fusion_pass.formats.openvino.gpu.source import Role
from fusion_pass.formats.openvino.gpu.variant import Variant
from fusion_pass.formats.openvino.op import CPU_TARGET, fused_ops, target_of
from fusion_pass.formats.openvino.package import OvModel, release
from fusion_pass.formats.openvino.read import read
from fusion_pass.formats.openvino.save import save
from fusion_pass.formats.openvino.walk import interface_names
from fusion_pass.op.stored import VERSION

MODEL = "model.xml"


def usual_target(path: Path) -> str:
    return CPU_TARGET if target_of(read(path)[0]) == CPU_TARGET else "openvino-gpu"


def write(model: OvModel, folder: Path, device: str | None) -> dict[str, Any]:
    """Changes the model, to fit `device` if that is a GPU. Returns its part of the manifest."""
    facts: dict[str, Any] = {
        "model": MODEL,
        "runtime": {"name": "openvino", "made_with": release()},
    }
    facts["inputs"] = [interface_names(port)[0] for port in model.inputs]
    facts["outputs"] = [interface_names(port)[0] for port in model.outputs]
    if next(fused_ops(model), None) is None:
        save(model, folder / MODEL)
        copy_program("openvino", folder)
        return facts
    if target_of(model) == CPU_TARGET:
        save(model, folder / MODEL)
        copy_program("openvino", folder)
        for source in SOURCES:
            shutil.copyfile(source, folder / source.name)
        return facts | {"op_version": VERSION, "library": copy_library(folder)}
    gpu = device if device and is_gpu(device) else None
    if not gpu or not has_halves(gpu):
        decompress(model)
    limits = as_chosen(device_limits(gpu) if gpu else COMMON)
    with kernels_in(model, limits) as kernels:
        save(model, folder / MODEL)
        config = write_config(kernels.variants, folder)
        (folder / "variants.inc").write_text("".join(map(_declaration, kernels.variants)), "utf-8")
    copy_program("openvino", folder, "extension.cpp")
    return facts | {"op_version": VERSION, "opencl": {"config": config.name, **asdict(limits)}}


def _declaration(variant: Variant) -> str:
    """For extension.cpp. Nothing in it comes from the model's names."""
    orders = ", ".join(f'"{layout.order}"' for layout in variant.attention.layouts)
    shares = variant.enough_shares if variant.role is Role.FIRST else 0
    return f"VARIANT({variant.name}, {orders}, {len(variant.attention.extras)}, {shares})\n"
