"""The one place that imports OpenVINO. Importing this raises MissingRuntimeError without it."""

from __future__ import annotations

import re
import sys
from typing import Any, TypeAlias

from fusion_pass.errors import MissingRuntimeError, brief
from fusion_pass.formats.files import uninterrupted

OvModel: TypeAlias = Any
OvNode: TypeAlias = Any
Port: TypeAlias = Any  # an ov.Output

_TELEMETRY = "openvino_telemetry"


def _import() -> Any:
    """OpenVINO reports each import to a web service, unless it cannot find the module for that."""
    hidden = _TELEMETRY not in sys.modules
    sys.modules.setdefault(_TELEMETRY, None)  # type: ignore[arg-type]
    try:
        with uninterrupted():  # Ctrl-C would come out as an ImportError
            import openvino
    except ImportError as error:
        raise MissingRuntimeError(
            'OpenVINO is not installed; the extra "fusion-pass[openvino]" brings it'
        ) from error
    finally:
        if hidden:
            del sys.modules[_TELEMETRY]
    return openvino


ov = _import()


def release() -> str:
    return str(ov.get_version()).partition("-")[0]


def cause(error: BaseException) -> str:
    """OpenVINO's message, without the C++ files and conditions that it passed through."""
    noise = r"(Exception from|Check '.*?' failed at) \S+:\d+:"
    return brief(Exception(re.sub(noise, "", str(error))))
