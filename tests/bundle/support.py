"""Makes bundles with the command, and builds and runs their programs as a user would."""

import json
import os
import shutil
import subprocess

import numpy as np

from tests.support import command


def bundle(model, folder, *options):
    """Returns the manifest."""
    result = command("bundle", model, "-o", folder, *options)
    assert result.exit_code == 0, result.output
    return json.loads((folder / "manifest.json").read_text())


def build(source, folder, *definitions):
    for step in (["-S", source, "-B", folder, *definitions], ["--build", folder, "-j2"]):
        done = subprocess.run(["cmake", *step], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
    return folder / "run"


def execute(program, *arguments):
    """From another folder, and with nothing in its environment that leads to Python or to us."""
    kept = ("LD_", "OCL_", "OPENCL_", "POCL_")
    environment = {name: x for name, x in os.environ.items() if name.startswith(kept)}
    linker = program.parent / "path" / "ld"  # PoCL needs one
    if not linker.exists():
        linker.parent.mkdir()
        linker.symlink_to(shutil.which("ld"))
    environment["PATH"] = str(linker.parent)
    return subprocess.run(
        [program, *arguments], cwd="/", env=environment, capture_output=True, text=True
    )


def outputs_for(program, folder, device, inputs, scratch):
    given, results = scratch / "given", scratch / "results"
    given.mkdir(exist_ok=True)
    for index, array in enumerate(inputs):
        np.save(given / f"input{index}.npy", array)
    done = execute(program, folder, device, given, results)
    assert done.returncode == 0, done.stdout + done.stderr
    return [np.load(results / f"output{n}.npy") for n in range(len(list(results.iterdir())))]
