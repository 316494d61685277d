import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_argv, run_expecting_error, train
from plots import capture_figures, has_content
from tiny_hosts import save_rae_files

import biflow
import mixflow
from experiments import rae, slow_flow

SMALL_FLAGS = "--num-samples 3 --per-proc-batch-size 2 --num-sampling-steps 2"


@pytest.mark.parametrize("path_type", ["Linear", "GVP"])
def test_nearest_time_of_an_interpolation_is_its_own(path_type):
    x0, x1, m = torch.randn(5, 30), torch.randn(5, 30), torch.rand(5)
    a, s, _, _ = mixflow.get_path_coefficients(m[:, None], path_type)
    torch.testing.assert_close(slow_flow.find_nearest_time(a * x1 + s * x0, x0, x1, path_type), m, atol=2e-3, rtol=0)


def test_zero_velocity_stays_at_the_start_time(capsys):
    rows = np.random.default_rng(0).normal(size=(8, 3))
    np.savez("rows.npz", rows, rows[:, :2])  # float arrays with continuous conditions
    mixflow.main(build_argv("--data-path rows.npz --max-steps 1 --lr 0 --path-type GVP --cache-dir own"))
    slow_flow.main(build_argv("results/mixflow", SMALL_FLAGS))
    assert "between 0.05 and 0.05, which suggests --gamma 0.95" in capsys.readouterr().out
    assert has_content("slow_flow.png") and not Path("cache").exists()  # it reads the run's own cache


def test_runs_with_the_same_name_get_distinct_titles_and_the_same_noise(run, monkeypatch):
    figures = capture_figures(monkeypatch)
    slow_flow.main(build_argv(*(shutil.copytree(run, f"{parent}/run") for parent in "ab"), SMALL_FLAGS))
    assert [axis.get_title() for axis in figures[0].axes] == ["a/run (Linear)", "b/run (Linear)"]
    assert len({tuple(axis.lines[0].get_ydata().tolist()) for axis in figures[0].axes}) == 1


def test_other_classes_and_models_without_a_velocity_are_rejected(run, data):
    np.savez("other.npz", np.load(data)["arr_0"], np.arange(20) % 5)
    assert "class" in run_expecting_error(slow_flow.main, run, "--data-path other.npz")
    train(biflow, data, "out", "--max-steps 1 --w-v 0 --w-c 0")
    assert "does not predict the velocity" in run_expecting_error(slow_flow.main, "out")


def test_rae_paths_use_its_latents_and_its_time_shift(data, monkeypatch):
    save_rae_files()
    compute_slowed_times = slow_flow.compute_slowed_times
    calls = []

    def record_call(net, x1, y, times):
        calls.append((x1, times))
        return compute_slowed_times(net, x1, y, times)

    monkeypatch.setattr(slow_flow, "compute_slowed_times", record_call)
    rae.main(build_argv("slow-flow strong.pt --autoencoder ae --data-path", data, SMALL_FLAGS))
    assert len(calls) == 2 and has_content("slow_flow.png")  # 3 samples are rounded up to 2 batches
    shift = (64 * 2 * 2 / 4096) ** 0.5
    for x1, times in calls:
        assert x1.shape == (2, 64, 2, 2) and times == pytest.approx([0.05, 0.05 + 0.95 / (1 + shift), 1])
