import shutil

import numpy as np
import pytest
import torch
from helpers import build_argv
from plots import capture_figures, get_lines, has_content

import biflow
import sample
from experiments import paths


def test_straightness_of_a_right_angle():
    corner = torch.tensor([[0.0, 0], [1, 1], [2, 0]])[:, None]
    assert paths.compute_straightness(corner) == pytest.approx((0.5**0.5, 0.5))


def test_euler_path_of_exponential_growth():
    states = paths.trace_euler_path(lambda t, x: x, torch.ones(1), [0, 0.5, 0.75, 1])
    assert states.flatten().tolist() == [1, 1.5, 1.5 * 1.25, 1.5 * 1.25**2]


def test_plot_shows_the_consistency_loss_along_each_runs_guided_path(run, monkeypatch):
    figures = capture_figures(monkeypatch)
    copies = [shutil.copytree(run, f"{parent}/run") for parent in "ab"]
    paths.main(build_argv(*copies, "--num-samples 3 --num-sampling-steps 2 --cfg-scale 20"))
    loss_axis, cosine_axis, _ = figures[0].axes
    assert list(get_lines(loss_axis)) == [label.get_text() for label in cosine_axis.get_xticklabels()]
    assert list(get_lines(loss_axis)) == ["a/run", "b/run"] and has_content("paths.png")

    net = sample.load_model(run).requires_grad_(False)
    x = sample.make_noise_source(0, range(3), (3, 8, 8), torch.device("cpu"))()
    y, b = torch.arange(3), torch.zeros(3, dtype=torch.long)
    for time in 0, 0.5:
        t = torch.full((3,), float(time))
        endpoint = net(x, t, y, b + 1)
        expected = (endpoint - (x + (1 - time) * net(x, t, y, b))).square().mean().item()
        assert get_lines(loss_axis)["a/run"][time] == pytest.approx(expected, rel=1e-4)
        x = x.lerp(net(x, t, b + 3, b + 1).lerp(endpoint, 20), 0.5)  # X-flow's guided step from t = 0


def test_float_arrays_with_continuous_conditions(capsys):
    rows = np.random.default_rng(0).normal(size=(8, 3))
    np.savez("rows.npz", rows, rows[:, :2])
    np.save("conditions.npy", rows[:, :2])
    biflow.main(build_argv("--data-path rows.npz --max-steps 1 --lr 0 --w-v 0 --w-c 0"))  # every endpoint is 0
    paths.main(build_argv("results/biflow --conditions conditions.npy --num-sampling-steps 3 --cfg-scale 2"))
    assert "mean cosine 1.0000, maximum deviation 0.0000" in capsys.readouterr().out
