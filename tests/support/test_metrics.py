"""The divergence rule, log.jsonl, the optional loggers and the estimate of the remaining time."""

import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import build_tiny_run_argv, run_expecting_error, train

import biflow
import mixflow
from support import metrics
from support.metrics import DivergenceDetector, ProgressBar, read_log


def detect_divergence(losses, resume_step=0):
    detector = DivergenceDetector({})
    detector.update(losses[:resume_step], [1.0] * resume_step)
    detector = DivergenceDetector(detector.state_dict())
    detector.update(losses[resume_step:], [1.0] * (len(losses) - resume_step))
    return detector.get_error({"step": len(losses)}, len(losses))


@pytest.mark.parametrize("noise_level", [0.002, 0.15, 0.3])
@pytest.mark.parametrize("final_loss", [0.02, 0.7, -0.3])  # a custom loss may be negative
def test_detector_ignores_noise(noise_level, final_loss):
    for seed in range(40):
        noise = np.random.default_rng(seed).normal(0, noise_level, 200)
        losses = (final_loss + 1 / np.arange(1, 201) ** 0.5) * (1 + noise)
        assert detect_divergence(losses.tolist()) is None


def test_detector_ignores_isolated_spikes():
    assert detect_divergence([1.5] * 10 + [0.5, 0.5, 0.5, 0.5, 300, 40] * 20 + [0.5] * 5) is None


def test_detector_ignores_clusters_of_outliers():
    for seed in range(40):
        losses = np.where(np.random.default_rng(seed).random(600) < 0.06, 16.0, 0.8)  # 0.1% of the rows, at batch 64
        assert detect_divergence(losses.tolist()) is None


@pytest.mark.parametrize(
    "losses",
    [
        pytest.param([1.5] * 10 + [0.3] * 50 + [9.0] * 5, id="sudden"),
        pytest.param([1.5] * 10 + np.geomspace(0.3, 9, 500).tolist(), id="gradual"),
        pytest.param([1.5] * 3 + [45.0] * 50, id="in the first ten steps"),
        pytest.param([1.5] * 10 + [0.08] * 100 + [2.4] * 100, id="from a low loss"),
    ],
)
def test_detector_reports_thirtyfold_increase(losses):
    for resume_step in 0, 2, len(losses) - 2:
        assert "diverged" in (detect_divergence(losses, resume_step) or "")


@pytest.mark.parametrize("method", [biflow, mixflow])
def test_short_runs_with_small_batches_are_not_reported(data, method):
    for seed in range(4):
        flags = "--lr 0.01 --max-steps 20 --global-batch-size", 1 + seed % 2, "--global-seed", seed
        assert train(method, data, f"seed-{seed}", *flags)["step"] == 20


def test_resuming_drops_truncated_lines_and_records_after_checkpoint(data):
    train(mixflow, data, "out", "--max-steps 1")
    with open("out/log.jsonl", "a") as file:
        file.write('{"step": 2, "loss": 9}\n{"step": 3, "lo{"step": 4, "loss": 9}\n{"step": 5, "lo')
    train(mixflow, data, "out", "--max-steps 2")
    records = read_log(Path("out"))
    assert [record["step"] for record in records] == [1, 2] and records[1]["loss"] != 9
    assert len(Path("out/log.jsonl").read_text().splitlines()) == 2


def test_new_run_backs_up_existing_log(data):
    Path("out").mkdir()
    Path("out/log.jsonl").write_text("unrelated")
    train(biflow, data, "out", "--max-steps 1")
    assert [path.read_text() for path in Path("out").glob("log-*.jsonl")] == ["unrelated"]


def test_failed_log_write_does_not_end_run(data, monkeypatch, capsys):
    def raise_os_error(*args):
        raise OSError("quota exceeded")

    monkeypatch.setattr(metrics, "open", raise_os_error, raising=False)
    assert train(biflow, data, "out", "--max-steps 2 --log-every 1")["step"] == 2
    assert "step 1 was not logged: quota exceeded" in capsys.readouterr().out


def test_loggers_record_steps_that_are_repeated_after_resume(data, monkeypatch, request):
    import wandb
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path("wandb-home").absolute()))
    request.addfinalizer(wandb.teardown)
    calls = {"log": [], "define_metric": []}

    def record_calls(name):
        function = getattr(wandb.Run, name)

        def record_call(run, argument, **options):
            calls[name].append((argument, options))
            return function(run, argument, **options)

        monkeypatch.setattr(wandb.Run, name, record_call)

    for name in calls:
        record_calls(name)
    train(biflow, data, "out", "--max-steps 3 --ckpt-every 1 --loggers tensorboard wandb")
    for step in 2, 3:
        Path(f"out/checkpoints/000000{step}.pt").unlink()
    train(biflow, data, "out", "--max-steps 3 --lr 0.01")

    losses = [record["loss"] for record in read_log(Path("out"))]
    events = EventAccumulator("out/tensorboard").Reload().Scalars("loss")
    assert [event.step for event in events] == [1, 2, 3] and [event.value for event in events] == pytest.approx(losses)
    # W&B drops a record whose `step=` argument is lower than an earlier one, so the step is logged as a metric.
    assert calls["define_metric"] == [("*", {"step_metric": "step"})] * 2
    assert not any(options for _, options in calls["log"])
    logged = [(values["step"], values["loss"]) for values, _ in calls["log"] if "loss" in values]
    assert [step for step, _ in logged] == [1, 2, 3, 2, 3] and list(dict(logged).values()) == losses
    assert b"images_per_s" in next(Path("out/wandb").rglob("*.wandb")).read_bytes()


def test_missing_logger_names_extra(data, monkeypatch):
    monkeypatch.setitem(sys.modules, "wandb", None)
    assert ".[loggers]" in run_expecting_error(biflow.main, build_tiny_run_argv(data, "out", "--loggers wandb"))


def test_remaining_time_excludes_compilation(monkeypatch, capsys):
    clock = SimpleNamespace(seconds=0, monotonic=lambda: clock.seconds)
    monkeypatch.setattr(metrics, "time", clock)
    with ProgressBar("step", 70) as progress:
        for duration in [120] + [1] * 9:
            clock.seconds += duration
            progress.advance()
        progress.report("")
    assert capsys.readouterr().out.splitlines()[-1] == "step 10/70  01:00 left"
