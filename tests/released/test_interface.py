"""The names, arguments and flags of release 0.1.0. Later releases may only add to them."""

import importlib
import inspect

import pytest
import typer

import fusion_pass
from fusion_pass.cli import app
from tests.support import plain_attention

FUSING = "softmax_precision='fp32', inputs=None, verify=True"
SIGNATURES = {
    "fuse": f"model, target=None, {FUSING}, *, tolerance=1e-3, device=None, "
    "unspecified_padding=False",
    "FuseAttentionPass": f"target='native', {FUSING}, *, tolerance=1e-3, unspecified_padding=False",
    "ort_session": "model, providers=None, *, options=None",
    "compile_openvino": "model, device='CPU', config=None",
    "library_path": "",
    "Result": "model, report, source",
    "Report": "model, target, sites=..., verification=..., notes=...",
}
ERRORS = ("MismatchError", "MissingRuntimeError", "ModelError", "OptionError", "SaveError")
MODULES = {
    "api": ("fuse", "Result"),
    "cli": ("app", "main"),
    "errors": ("FusionPassError", *ERRORS),
    "ir_pass": ("FuseAttentionPass",),
    "report": ("Report", "SiteReport", "Verification"),
}

SHARED = {"--target": None, "--report": None, "--unspecified-padding": False}
FUSE = SHARED | {
    **dict.fromkeys(("--output", "-o", "--site-precision", "--inputs", "--device")),
    **{"--softmax-precision": "fp32", "--tolerance": 1e-3, "--verify": True, "--no-verify": True},
}
PAIR = {"--inputs": None, "--device": None}
TIMING = {"--batch": 1, "--length": 256, "--padded": False, "--threads": 0, "--runs": 15}
COMMANDS = {  # the number of arguments, and each flag's default
    "fuse": (1, FUSE),
    "inspect": (1, SHARED),
    "verify": (2, PAIR),
    "bench": (2, PAIR | TIMING),
    "bundle": (1, FUSE | {"--cuda-arch": None}),
    "doctor": (0, {}),
    "demo": (0, {}),
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_every_call_that_was_valid_still_is(name):
    old = inspect.signature(eval(f"lambda {SIGNATURES[name]}: None")).parameters
    new = inspect.signature(getattr(fusion_pass, name)).parameters
    positional = [x.name for x in old.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    assert name in fusion_pass.__all__
    assert list(new)[: len(positional)] == positional
    for before in old.values():
        assert new[before.name].kind == before.kind
        assert before.default in (..., new[before.name].default)
    assert all(new[x].default is not new[x].empty for x in new.keys() - old.keys())


def test_the_errors_keep_their_bases():
    assert all(issubclass(getattr(fusion_pass, x), fusion_pass.FusionPassError) for x in ERRORS)
    assert issubclass(fusion_pass.OptionError, ValueError)


@pytest.mark.parametrize("module", MODULES)
def test_the_modules_keep_their_names(module):
    found = importlib.import_module(f"fusion_pass.{module}")
    assert all(callable(getattr(found, name)) for name in MODULES[module])


@pytest.mark.parametrize("name", COMMANDS)
def test_the_commands_keep_their_arguments_and_flags(name):
    count, flags = COMMANDS[name]
    parameters = typer.main.get_command(app).commands[name].params
    arguments = [x for x in parameters if x.param_type_name == "argument"]
    defaults = {flag: x.default for x in parameters for flag in x.opts + x.secondary_opts}
    assert sum(x.required for x in arguments) <= count <= len(arguments)
    assert flags.items() <= defaults.items()
    assert all(x.opts[0] in flags for x in parameters if x.required and x not in arguments)


def test_the_report_keeps_its_keys():
    report = fusion_pass.fuse(plain_attention()).report.to_dict()
    assert {"model", "target", "fused", "left_alone", "notes"} <= report.keys()
    assert {"name", "fused", "reason", "description", "precision"} <= report["sites"][0].keys()
    assert {"notes", "checked_on", "error", "largest_score"} <= report["sites"][0].keys()
    assert {"error", "sensitivity", "against_float32"} <= report["verification"].keys()
    assert {"inputs", "input_sets", "unchecked"} <= report["verification"].keys()
