"""The flow for a folder: each model in it is fused, and the rest is copied."""

from __future__ import annotations

import json
import shutil
from dataclasses import replace
from pathlib import Path
from typing import NoReturn

from fusion_pass import pipeline
from fusion_pass.errors import MissingRuntimeError, OptionError, SaveError
from fusion_pass.formats import genai
from fusion_pass.formats.choice import ONNX_TARGETS, output_for
from fusion_pass.formats.draft import Output
from fusion_pass.formats.folder import FUSED_FOLDER, Folder, read_folder
from fusion_pass.formats.onnx.load import source_weights
from fusion_pass.formats.sources import is_openvino
from fusion_pass.formats.staging import checksums, require_replaceable, staging
from fusion_pass.kernels.library import library_path
from fusion_pass.progress import Progress
from fusion_pass.releases import own_release
from fusion_pass.report import Report, Verification


def chosen_models(root: Path, options: pipeline.Options) -> tuple[list[Path], list[str]]:
    """Those that `run` would fuse, and a note on each of the others."""
    return _chosen(read_folder(root), options)


def inspect(root: Path, options: pipeline.Options, progress: Progress) -> Report:
    models, notes = chosen_models(root, options)
    return _joined(root, [pipeline.inspect(root / x, options, progress) for x in models], notes)


def run(root: Path, options: pipeline.Options, progress: Progress) -> tuple[Output, Report]:
    folder = read_folder(root)
    models, notes = _chosen(folder, options)
    if options.inputs is not None and len(models) > 1:
        raise OptionError(
            f"{root}: holds {len(models)} models, and inputs can be given only for one"
        )
    cached = [x for x in models if options.cache and _has_cache(root / x, options)] or models
    outputs, reports = {}, []
    for name in models:
        own = options if name in cached else replace(options, cache=None)
        model, report = pipeline.run(root / name, own, progress)
        reports.append(report)
        if report.fused:
            outputs[name] = output_for(model, root / name)
    native = [
        name for name, x in zip(models, reports, strict=True) if x.target == "native" and x.fused
    ]
    homes = {_home(folder, name) for name in native}
    for home in sorted(filter(None, homes)):
        notes.append(
            f"{home / genai.CONFIG} now loads {genai.LIBRARY}, which is built for this platform"
        )
    if None in homes:
        notes.append("to run on our kernel, the host's session must register our library")
    return FolderOutput(folder, outputs, [*filter(None, homes)]), _joined(root, reports, notes)


def _home(folder: Folder, model: Path) -> Path | None:
    """The folder of the GenAI configuration that names a model."""
    return next(
        (x for x, own in folder.genai.items() if model in map(x.joinpath, own.models)), None
    )


def require_writable(root: Path, output: Path) -> None:
    """So that a long fusion does not end in a refusal to save it."""
    try:
        if not _is_same(root, output):
            require_replaceable(output, FUSED_FOLDER)
    except OSError as error:
        raise SaveError(f"{output}: cannot write it: {error.strerror}") from error


def _is_same(root: Path, output: Path) -> bool:
    return output.exists() and output.samefile(root)


def _chosen(folder: Folder, options: pipeline.Options) -> tuple[list[Path], list[str]]:
    """The models that the target can write under their own names, and notes on the others."""
    wants_onnx = options.target in ONNX_TARGETS or options.cache
    models, notes = [], []
    for name in folder.models:
        is_ir, home = is_openvino(folder.root / name), _home(folder, name)
        if (options.target or options.cache) and is_ir == bool(wants_onnx):
            notes.append(f"{name} is left as it is, since the target writes the other format")
        elif (
            home
            and options.target in (None, "native")
            and (reason := folder.genai[home].obstacle())
        ) or (is_ir and (reason := _why_no_openvino())):
            notes.append(f"{name} is left as it is: {reason}")
        else:
            models.append(name)
    if not models:
        raise OptionError(f"{folder.root}: holds no model that can be fused; {notes[0]}")
    return models, notes


def _why_no_openvino() -> str | None:
    try:
        import fusion_pass.formats.openvino.package  # noqa: F401
    except MissingRuntimeError as error:
        return str(error)
    return None


def _has_cache(model: Path, options: pipeline.Options) -> bool:
    return any(site.attention.has_cache for site in pipeline.analyse(model, options=options).sites)


def _joined(root: Path, reports: list[Report], notes: list[str]) -> Report:
    several = Verification("each model has its own result")
    verification = reports[0].verification if len(reports) == 1 else several
    sites = [site for report in reports for site in report.sites]
    return Report(str(root), reports[0].target, sites, verification, notes, reports)


class FolderOutput:
    def __init__(self, folder: Folder, fused: dict[Path, Output], homes: list[Path]) -> None:
        """`homes` are the GenAI folders that need our library."""
        self._folder, self._fused, self._homes = folder, fused, homes

    def model(self) -> NoReturn:
        raise OptionError(f"{self._folder.root}: is a folder, so its result can only be saved")

    def save(self, path: Path) -> None:
        folder, in_place = self._folder, _is_same(self._folder.root, path)
        kept = self._kept()
        with staging(path, None if in_place else FUSED_FOLDER) as new:
            for name in folder.folders:
                (new / name).mkdir(exist_ok=True)
            # In place, an empty stand-in keeps a file's name from being given to new weights.
            for name in kept:
                if in_place:
                    (new / name).touch()
                else:
                    shutil.copy(folder.root / name, new / name)
            for name, output in self._fused.items():
                output.save(new / name)
            for name in kept if in_place else ():
                (new / name).unlink()
            for home in self._homes:
                for own in (genai.LIBRARY, genai.CONFIG):
                    (new / home / own).unlink(missing_ok=True)  # the copy may be read-only
                shutil.copyfile(library_path(), new / home / genai.LIBRARY)
                (new / home / genai.CONFIG).write_text(folder.genai[home].with_library(), "utf-8")
            if not in_place:
                manifest = {"fusion_pass": own_release(), "sha256": checksums(new)}
                (new / FUSED_FOLDER.manifest).write_text(json.dumps(manifest, indent=2), "utf-8")

    def _kept(self) -> list[Path]:
        """All but the fused models, and the weights that only they read."""
        root = self._folder.root
        weights = {
            x: {path.resolve() for path in source_weights(root / x)} for x in self._folder.models
        }
        dropped = set().union(*(weights[x] for x in self._fused))
        dropped.difference_update(*(paths for x, paths in weights.items() if x not in self._fused))
        names = (name for name in self._folder.files if name not in self._fused)
        return [name for name in names if (root / name).resolve() not in dropped]
