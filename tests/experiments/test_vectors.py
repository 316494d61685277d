from pathlib import Path

import numpy as np
from helpers import build_argv, run_expecting_error

import biflow
import sample
from experiments import vectors


def test_datasets_have_their_documented_geometry():
    vectors.main(build_argv("--out ."))
    for name, size in ("tones", 64), ("drives", 24), ("moons", 2):
        training, validation = np.load(f"{name}.npy"), np.load(f"{name}-val.npy")
        assert (training.shape, validation.shape, training.dtype) == ((50_000, size), (5000, size), np.float32)
        assert not set(map(bytes, training)) & set(map(bytes, validation))
        np.testing.assert_allclose(training.std(0), validation.std(0), rtol=0.1, atol=1e-6)
    trajectories, goals = np.load("trajectories-val.npz").values()
    assert np.array_equal(goals, trajectories[:, :, -1]) and np.array_equal(goals, np.load("goals.npy"))
    speeds = np.linalg.norm(np.diff(trajectories), axis=1)
    assert np.ptp(speeds, axis=1).max() < 1e-5 and 0.0999 < speeds.min() < speeds.max() < 0.2001


def test_trajectories_train_and_are_sampled_for_the_goals():
    vectors.main([])
    data_flags = "--data-path data/vectors/trajectories.npz --val-path data/vectors/trajectories-val.npz"
    biflow.main(build_argv(data_flags, "--max-steps 1"))
    solver_flags = "--sampling-method euler --num-sampling-steps 1 --per-proc-batch-size 5000"
    sample.main(build_argv("--ckpt results/biflow --conditions data/vectors/goals.npy", solver_flags))
    assert np.load("sample.npz")["arr_0"].shape == (5000, 2, 12)


def test_existing_files_are_never_overwritten():
    Path("goals.npy").write_text("user data")
    assert "not empty" in run_expecting_error(vectors.main, "--out .")
    assert Path("goals.npy").read_text() == "user data"
