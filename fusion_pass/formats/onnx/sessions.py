"""ONNX Runtime sessions with our kernels registered."""

from __future__ import annotations

import ctypes
import math
import os
import re
import sys
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from fusion_pass.errors import MissingRuntimeError, ModelError, OptionError, brief
from fusion_pass.formats.files import uninterrupted
from fusion_pass.formats.onnx.load import load
from fusion_pass.formats.onnx.save import fits_one_file, save
from fusion_pass.formats.sources import ModelSource, name_of
from fusion_pass.graph.view import BFLOAT16, Array, Feed
from fusion_pass.kernels.cuda.driver import driver
from fusion_pass.kernels.library import library_path

CUDA = "CUDAExecutionProvider"
OLDEST_RELEASE = (1, 23)  # as in pyproject.toml
INSTALL_HINT = 'ONNX Runtime is not installed; the extra "fusion-pass[cpu]" brings it'
REINSTALL = 'run "pip uninstall onnxruntime onnxruntime-gpu", and then install'


def onnxruntime() -> Any:
    try:
        with uninterrupted():  # Ctrl-C would come out as an ImportError
            import onnxruntime
    except ImportError as error:
        raise MissingRuntimeError(INSTALL_HINT) from error
    if not hasattr(onnxruntime, "InferenceSession"):  # one of its two packages was removed
        raise MissingRuntimeError(f"ONNX Runtime is half installed; {REINSTALL} one")
    return onnxruntime


def installed_release() -> tuple[int, ...] | None:
    try:
        return tuple(map(int, re.findall(r"\d+", onnxruntime().__version__)[:3]))
    except MissingRuntimeError:
        return None


def ort_options(options: Any = None) -> Any:
    """`onnxruntime.SessionOptions` with our library, for a host that makes the session itself.

    Args:
        options: Your own, to register the library with. The default is new ones.
    """
    options = onnxruntime().SessionOptions() if options is None else options
    if not isinstance(options, onnxruntime().SessionOptions):
        raise OptionError(f"expected an onnxruntime.SessionOptions, not {type(options).__name__}")
    register(options)
    return options


def ort_session(
    model: ModelSource, providers: Sequence[Any] | None = None, *, options: Any = None
) -> Any:
    """A plain `onnxruntime.InferenceSession` that runs fused ops on our kernel.

    Args:
        model: A path or an `onnx.ModelProto`, fused or not.
        providers: As for `InferenceSession`. The default is the CPU. Our kernels serve that
            and `CUDAExecutionProvider`. If the first does not start, there is a RuntimeWarning.
        options: An `onnxruntime.SessionOptions` to register the library with.
    """
    session = _open(model, ort_options(options or None), providers)
    asked = [x if isinstance(x, str) else x[0] for x in providers or ()]
    if asked and asked[0] not in (in_use := session.get_providers()):
        warnings.warn(
            f"fusion-pass: {asked[0]} did not start, so the model runs on {in_use[0]}; "
            "`fusion-pass doctor` shows what is missing",
            RuntimeWarning,
            stacklevel=2,
        )
    return session


def _open(model: ModelSource, options: Any, providers: Sequence[Any] | None) -> Any:
    if isinstance(model, str | os.PathLike):
        try:
            return _session(os.fspath(model), options, providers)
        except ModelError:
            pass  # our loader explains bad files better, and follows a hub cache's links
    try:
        return _from_proto(load(model), options, providers)
    except _Rejected as error:
        raise ModelError(f"{name_of(model)}: {error}") from error


class Runner:
    """Runs a loaded proto. Whatever ONNX Runtime rejects becomes a ModelError.

    That is on the CPU, unless `cuda` has the CUDA provider's options.
    """

    def __init__(
        self,
        proto: onnx.ModelProto,
        *,
        optimize: bool = False,
        share_buffers: bool = True,
        threads: int = 0,
        library: bool = True,
        cuda: Mapping[str, object] | None = None,
        profile: Path | None = None,
    ) -> None:
        runtime = onnxruntime()
        options = runtime.SessionOptions()
        options.log_severity_level = 4
        options.intra_op_num_threads, options.enable_mem_reuse = threads, share_buffers
        # Several sessions take turns, and an idle one's threads must leave the cores to the next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimize:
            options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, str(profile)
        if library:
            register(options)
        self._session = _from_proto(proto, options, None if cuda is None else [(CUDA, cuda)])
        self._names = [output.name for output in self._session.get_outputs()]
        types = [v.type for v in (*self._session.get_inputs(), *self._session.get_outputs())]
        self.has_bf16 = "tensor(bfloat16)" in types

    def __call__(self, feed: Feed) -> dict[str, Any]:
        try:
            outputs = self._run_bf16(feed) if self.has_bf16 else self._session.run(None, feed)
        except Exception as error:  # its exception types share no base
            raise _Rejected(f"ONNX Runtime cannot run it: {_cause(error)}") from error
        return dict(zip(self._names, outputs, strict=True))

    def end_profile(self) -> Path:
        return Path(self._session.end_profiling())

    def sharing(self, presents: Mapping[str, str], feed: Feed) -> dict[str, Any]:
        """Each input that `presents` names is overwritten by the output named beside it."""
        run = self.in_place(presents, feed)  # which keeps the buffers alive for the copy
        return dict(zip(self._names, run().copy_outputs_to_cpu(), strict=True))

    def in_place(self, presents: Mapping[str, str], feed: Feed) -> Callable[[], Any]:
        """Such a run, to be repeated. It copies nothing out, and returns the binding."""
        binding, wrap = self._session.io_binding(), onnxruntime().OrtValue.ortvalue_from_numpy
        values = {name: wrap(np.asarray(x, order="C")) for name, x in feed.items()}
        pasts = {present: past for past, present in presents.items()}

        def run() -> Any:
            try:
                for name, value in values.items():
                    binding.bind_ortvalue_input(name, value)
                for name in self._names:
                    if name in pasts:
                        binding.bind_ortvalue_output(name, values[pasts[name]])
                    else:
                        binding.bind_output(name)
                self._session.run_with_iobinding(binding)
            except Exception as error:  # its exception types share no base
                raise _Rejected(f"ONNX Runtime cannot run it: {_cause(error)}") from error
            return binding

        return run

    def _run_bf16(self, feed: Feed) -> list[Array]:
        """ONNX Runtime's plain `run` takes only NumPy's own types."""
        values, bf16 = onnxruntime().OrtValue, BFLOAT16
        arrays = {name: np.array(array, order="C") for name, array in feed.items()}
        wrapped = {
            name: values.ortvalue_from_numpy_with_onnx_type(
                x.view(np.uint16), onnx.TensorProto.BFLOAT16
            )
            if x.dtype == bf16
            else values.ortvalue_from_numpy(x)
            for name, x in arrays.items()
        }
        return [
            np.frombuffer(ctypes.string_at(x.data_ptr(), 2 * math.prod(x.shape())), bf16).reshape(
                x.shape()
            )
            if x.data_type() == "tensor(bfloat16)"
            else x.numpy().copy()
            for x in self._session.run_with_ort_values(None, wrapped)
        ]


def names_cuda(device: str | None) -> bool:
    """Any other device is OpenVINO's."""
    if device is None or not device.upper().startswith("CUDA"):
        return False
    if device.upper() != "CUDA":
        raise OptionError("the device is plain CUDA; CUDA_VISIBLE_DEVICES chooses the GPU")
    return True


def require_cuda() -> None:
    """Left to itself, ONNX Runtime would only warn, and use the CPU."""
    if CUDA not in onnxruntime().get_available_providers():
        raise MissingRuntimeError(
            f'this ONNX Runtime has no CUDA provider; {REINSTALL} the extra "fusion-pass[cuda]"'
        )
    driver()
    empty = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 18]> g (float x) => (float y) {y = Neg(x)}'
    )
    options = onnxruntime().SessionOptions()
    options.log_severity_level = 4
    try:
        started, cause = CUDA in _from_proto(empty, options, [CUDA]).get_providers(), ""
    except _Rejected as error:
        started, cause = False, f" ({error})"
    if not started:
        raise MissingRuntimeError(f"the CUDA provider did not start; check nvidia-smi{cause}")


@cache
def _load_cuda_libraries() -> None:
    """pip puts them where the loader does not look. PyTorch will have loaded its own."""
    if CUDA in onnxruntime().get_available_providers() and "torch" not in sys.modules:
        with redirect_stdout(sys.stderr):
            onnxruntime().preload_dlls()


class _Rejected(ModelError):
    """ONNX Runtime refused a model or its inputs."""


def register(options: Any) -> None:
    """The library leaves options that have it already as they are."""
    path = library_path()
    try:
        options.register_custom_ops_library(path)
    except Exception as error:  # its exception types share no base
        raise MissingRuntimeError(f"cannot load the kernel library: {_cause(error)}") from error


def _from_proto(proto: onnx.ModelProto, options: Any, providers: Sequence[Any] | None) -> Any:
    if fits_one_file(proto):
        return _session(proto.SerializeToString(), options, providers)
    with tempfile.TemporaryDirectory(prefix="fusion-pass-", ignore_cleanup_errors=True) as folder:
        save(proto, path := Path(folder, "model.onnx"))
        return _session(str(path), options, providers)


def _session(source: str | bytes, options: Any, providers: Sequence[Any] | None) -> Any:
    create = onnxruntime().InferenceSession
    if any(CUDA in provider for provider in providers or () if isinstance(provider, str | tuple)):
        _load_cuda_libraries()
    try:
        return create(source, options, providers or ["CPUExecutionProvider"], enable_fallback=False)
    except Exception as error:  # its exception types share no base
        if setting := re.search(r"fusion_pass::SDPA: (.*FUSION_PASS_.*)", str(error)):
            raise OptionError(setting[1]) from error
        raise _Rejected(f"ONNX Runtime cannot load it: {_cause(error)}") from error


def _cause(error: Exception) -> str:
    """Without the error code, and the C++ file and function that ONNX Runtime puts first."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(
        r"Non-zero status code returned while running (\w+) node. Name:('.*?') Status Message:",
        r"\1 \2:",
        text,
    )
    return brief(Exception(re.sub(r"\S+\.(cc|h):\d+ .*?\)( const)? ", "", text, count=1)))
