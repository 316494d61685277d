import json
import subprocess
import sys
import time
import zlib
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import tiny_models  # noqa: F401
import torch
from PIL import Image

from support import checkpoint
from support.metrics import read_log

ROOT = Path(__file__).parent.parent
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
TINY_RUN_FLAGS = (
    "--model TinyDiT --vae none --image-size 8 --global-batch-size 8 --lr 1e-3 --grad-clip 1 --warmup-steps 2 "
    "--sample-every 0 --num-workers 0 --no-compile"
)


def build_argv(*parts):
    """Strings are split on whitespace; paths and numbers are one argument each."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def build_tiny_run_argv(data_path, results_directory, *flags):
    """A later flag replaces an earlier one, so `flags` may override TINY_RUN_FLAGS."""
    return build_argv(TINY_RUN_FLAGS, "--data-path", Path(data_path), "--results-dir", Path(results_directory), *flags)


def load_checkpoint(name):
    """Return the contents of a checkpoint file, or of a run's latest."""
    return torch.load(checkpoint.find_checkpoint(name), weights_only=True)


def train(method, data_path, results_directory, *flags):
    method.main(build_tiny_run_argv(data_path, results_directory, *flags))
    return load_checkpoint(results_directory)


def run_expecting_error(main, *flags):
    """Return the one line that a script exits with."""
    with pytest.raises(SystemExit) as error:
        main(flags[0] if isinstance(flags[0], list) else build_argv(*flags))
    assert str(error.value).startswith("error: ") and "\n" not in str(error.value)
    return str(error.value)


def start_process(script, argv, rank_count=1, **options):
    launcher = [*TORCHRUN, "--standalone", f"--nproc_per_node={rank_count}"] if rank_count > 1 else [sys.executable]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT} | options
    return subprocess.Popen([*launcher, str(ROOT / script), *argv], text=True, start_new_session=True, **options)


def start_jobs(*jobs, rank_count=1, **options):
    """Start (module, argv) jobs in turn in a new process, which knows the tiny models (see jobs.py)."""
    return start_process("tests/jobs.py", [json.dumps(jobs)], rank_count, **options)


def wait_for_exit(process, expected_status=0):
    output, _ = process.communicate(timeout=600)
    assert expected_status is None or process.returncode == expected_status, output
    return output


def run_on_two_ranks(*jobs):
    """One torchrun for all jobs, since its start-up takes longer than they do."""
    return wait_for_exit(start_jobs(*jobs, rank_count=2))


def wait_for_step(process, results_directory, step):
    deadline = time.monotonic() + 300
    while process.poll() is None and not any(record["step"] >= step for record in read_log(Path(results_directory))):
        assert time.monotonic() < deadline
        time.sleep(0.005)


def assert_same_state(actual, expected, **tolerance):
    """Two checkpoints hold the same training state: bit for bit, unless a tolerance is given."""
    actual, expected = (item if isinstance(item, dict) else load_checkpoint(item) for item in (actual, expected))
    assert actual["step"] == expected["step"]
    states = [
        [item["model"], item["ema"], {key: item["opt"][key] for key in ("state", "scale", "skipped")}]
        for item in (actual, expected)
    ]
    torch.testing.assert_close(*states, **(tolerance or {"rtol": 0, "atol": 0}))


@cache
def load_photograph():
    from sklearn.datasets import load_sample_image

    return load_sample_image("china.jpg")


def make_photo(i, size):
    """A crop of a real photograph, different for each i."""
    top, left = 37 * i % 290, 101 * i % 500
    return np.asarray(Image.fromarray(load_photograph()[top : top + 128, left : left + 128]).resize((size, size)))


def write_image_directory(root, names, size=8):
    for i, name in enumerate(names):
        (Path(root) / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(make_photo(i, size)).save(Path(root) / name)
    return Path(root)


def make_seeded_tensor(name, shape, scale=1.0):
    """A tensor that depends on its name alone, on any machine."""
    rng = np.random.RandomState(zlib.crc32(name.encode()))
    return torch.from_numpy(rng.uniform(-scale, scale, tuple(shape)).astype(np.float32))


def make_seeded_weights(state):
    """Weights with no zeros, so that every layer matters. The fixed position tables are kept."""
    fixed_keys = ("pos_embed", "freqs_cos", "freqs_sin")
    return {
        k: v if k.endswith(fixed_keys) else make_seeded_tensor(k, v.shape, v.shape[-1] ** -0.5 if v.ndim == 2 else 0.2)
        for k, v in state.items()
    }


def compute_mixture_velocity(t, x, means=(-1.0, 2.0), deviation=0.5, path_type="Linear"):
    """The exact field from N(0, 1) to an even mixture of Gaussians, for each element of x."""
    c, n = np.cos(np.pi * t / 2), np.sin(np.pi * t / 2)
    a, s, da, ds = (t, 1 - t, 1, -1) if path_type == "Linear" else (n, c, np.pi / 2 * c, -np.pi / 2 * n)
    means, variance = x.new_tensor(means), (a * deviation) ** 2 + s**2
    offset = x[..., None] - a * means
    each = da * means + (da * a * deviation**2 + ds * s) / variance * offset
    return ((-(offset**2) / (2 * variance)).softmax(-1) * each).sum(-1)
