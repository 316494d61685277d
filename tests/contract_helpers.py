"""What the tests of docs/changing.md and of the contracts share: that page's diffs, and runs on any data."""

import importlib.util
import re
from pathlib import Path

import numpy as np
import torch
from helpers import ROOT, build_argv, load_checkpoint

import sample
from support.metrics import read_log

SECTIONS = re.split(r"^#{2,3} (.+)\n", (ROOT / "docs/changing.md").read_text(), flags=re.M)[1:]
SECTIONS = dict(zip(SECTIONS[::2], SECTIONS[1::2], strict=True))
DIFFS = {title: match[1] for title, text in SECTIONS.items() if (match := re.search(r"```diff\n(.*?)```", text, re.S))}
DATA_DIFF, NETWORK_DIFF, METHOD_DIFF, POST_TRAINING_DIFF, OPTIMIZER_DIFF, FLAG_DIFF, LOSS_DIFF = DIFFS
SHORT_RUN_FLAGS = "--max-steps 4 --global-batch-size 8 --lr 1e-2 --warmup-steps 0 --num-workers 0 --no-compile"
CONVERGED_RUN_FLAGS = "--max-steps 250 --global-batch-size 128 --lr 1e-2 --warmup-steps 10 --lr-schedule cosine"
FEW_STEPS = {"sampling_method": "euler", "num_sampling_steps": 4}


def apply_diffs(module, *titles):
    """Return the source of `module` (or of an empty file, for None) with the diffs of these sections."""
    source = Path(module.__file__).read_text() if module else ""
    for hunk in (hunk for title in titles for hunk in DIFFS[title].split("@@\n")):
        old, new = ("".join(line[1:] for line in hunk.splitlines(True) if line[0] != sign) for sign in "+-")
        assert source.count(old) == 1, f"docs/changing.md does not apply to {module}: {old}"
        source = source.replace(old, new)
    return source


def write_module(name, source):
    """Write NAME.py in the working directory, and execute it without adding it to sys.modules."""
    path = Path(f"{name}.py").absolute()
    path.write_text(source)
    module = importlib.util.module_from_spec(importlib.util.spec_from_file_location(name, path))
    exec(compile(source, path, "exec"), vars(module))
    return module


def build_run_argv(results_directory, *flags):
    """Unlike build_tiny_run_argv, this leaves the network and the data to `flags`, the parent or the recipe."""
    return build_argv(SHORT_RUN_FLAGS, "--results-dir", results_directory, *flags)


def run_training(method, results_directory, *flags):
    method.main(build_run_argv(results_directory, *flags))
    return load_checkpoint(results_directory)


def run_sampling(checkpoint, *flags):
    """Return the arrays that sample.py writes."""
    Path("sampled.npz").unlink(missing_ok=True)
    defaults = "--out sampled.npz --sampling-method adams --num-sampling-steps 12 --per-proc-batch-size 1024"
    sample.main(build_argv("--ckpt", checkpoint, defaults, *flags))
    with np.load("sampled.npz") as file:
        return dict(file)


def read_metric(results_directory, name):
    return [record[name] for record in read_log(Path(results_directory)) if name in record]


def integrate_euler(drift, x, y, step_count=FEW_STEPS["num_sampling_steps"]):
    with torch.no_grad():
        for step in range(step_count):
            x = x + drift(x, torch.full((len(x),), step / step_count), y) / step_count
    return x
