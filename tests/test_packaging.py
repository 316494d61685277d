import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
from helpers import ROOT, build_argv

# One process for all commands, since each import of torch takes seconds. runpy does what `python -m` does.
SCRIPT = """
import json, runpy, sys

for module, argv in json.loads(sys.argv[1]):
    sys.argv[1:] = argv
    try:
        runpy.run_module(module, run_name="__main__")
    except SystemExit as error:
        print(f"{module} exited with {error}")
"""


def test_installed_package_runs_beside_user_modules_of_the_same_names(data):
    subprocess.run([sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", Path.cwd()], cwd=ROOT, check=True)
    with zipfile.ZipFile(next(Path().glob("*.whl"))) as wheel:
        wheel.extractall("site")
    assert [path.name for path in Path("site").iterdir() if "dist-info" not in path.name] == ["bimixflow"]
    for name in "models", "support", "biflow", "mixflow", "sample", "eval_fid", "experiments":
        Path(f"{name}.py").write_text("raise RuntimeError('imported a module of the user')")
    Path("matplotlib.py").write_text("raise ImportError")

    commands = [
        ("bimixflow.biflow", build_argv("--model MLP --max-steps 1 --results-dir out --data-path", data)),
        ("bimixflow.sample", build_argv("--ckpt out --num-samples 2 --out samples.npz")),
        ("bimixflow.experiments.compare", ["--help"]),
        ("bimixflow.experiments.explain", []),
    ]
    argv = [sys.executable, "-c", SCRIPT, json.dumps(commands)]
    output = subprocess.check_output(argv, env=os.environ | {"PYTHONPATH": "site"}, text=True)
    print(output)  # shown on failure
    assert len(np.load("samples.npz")["arr_0"]) == 2
    assert "compare exited with 0" in output
    assert 'pip install "bimixflow[plots]"' in output  # there is no repository to install the extra from
