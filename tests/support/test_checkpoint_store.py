"""No divergence, full disk, stale file or moved directory may cost a run its last good checkpoint."""

import math
import os
import resource
import shutil
import signal
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from helpers import assert_same_state, build_argv, build_tiny_run_argv, load_checkpoint, run_expecting_error, train

import biflow
import mixflow
import sample
from support import checkpoint
from support.metrics import read_log


def list_saved_steps():
    return [int(path.stem) for path in checkpoint.list_checkpoints(Path("out/checkpoints"))]


def get_shared_step():
    return sample.load_model("out/ema.safetensors").step


# ---------------------------------------------------------------------------------------------------------------------
# Divergence


def test_excessive_learning_rate_stops_run_at_last_good_checkpoint(capsys):
    train(biflow, "digits", "out", "--grad-clip 0 --max-steps 10 --ckpt-every 10 --keep-last 1 --log-every 1")
    capsys.readouterr()
    message = run_expecting_error(biflow.main, "--results-dir out --lr 0.3 --max-steps 120")
    assert "loss diverged" in message and "out/checkpoints/0000010.pt" in message
    assert list_saved_steps() == [10] and get_shared_step() == 10 and "done" not in capsys.readouterr().out
    losses = [record["loss"] for record in read_log(Path("out"))]
    assert 30 * losses[9] < max(losses) < math.inf

    biflow.main(build_argv("--results-dir out --lr 0.001 --max-steps 15"))  # the remedy that the message gives
    assert list_saved_steps() == [15]


@pytest.mark.parametrize("factor, expected", [(30, "loss diverged"), (math.nan, "gradient was not finite")])
def test_last_good_checkpoint_survives_keep_last(data, scale_loss, factor, expected):
    scale_loss(mixflow, lambda step: 1 if step <= 20 else factor)
    interval = 1 if factor == 30 else 20  # a skipped step leaves the weights good, so it may be saved
    argv = build_tiny_run_argv(data, "out", "--max-steps 100 --keep-last 1 --ckpt-every", interval)
    for _ in range(2):  # as a scheduler restarts a failed job
        message = run_expecting_error(mixflow.main, argv)
        assert expected in message and "out/checkpoints/0000020.pt" in message
        assert list_saved_steps() == [20] and get_shared_step() == 20


def test_divergence_in_last_steps_is_not_saved(data, scale_loss):
    scale_loss(mixflow, lambda step: 1 if step <= 12 else 30)
    argv = build_tiny_run_argv(data, "out", "--max-steps 14 --ckpt-every 12 --keep-last 1")
    assert "0000012.pt" in run_expecting_error(mixflow.main, argv)
    assert list_saved_steps() == [12] and get_shared_step() == 12


def test_stop_signal_during_divergence_preserves_last_good_checkpoint(data, scale_loss, call_at_step):
    scale_loss(mixflow, lambda step: 1 if step <= 12 else 30)
    call_at_step(13, lambda: signal.raise_signal(signal.SIGTERM))
    argv = build_tiny_run_argv(data, "out", "--max-steps 20 --ckpt-every 12 --keep-last 1")
    with pytest.raises(SystemExit):
        mixflow.main(argv)
    assert "0000012.pt" in run_expecting_error(mixflow.main, argv) and 12 in list_saved_steps()


@pytest.mark.parametrize("first_nan_step", [1, 3])
def test_run_that_ends_with_skipped_steps_fails(data, scale_loss, capsys, first_nan_step):
    scale_loss(biflow, lambda step: 1 if step < first_nan_step else math.nan)
    for _ in range(2):
        message = run_expecting_error(biflow.main, build_tiny_run_argv(data, "out", "--max-steps 4"))
        assert "not finite" in message and "no checkpoint" in message
    assert "done" not in capsys.readouterr().out


def test_weights_that_overflow_in_last_step_are_not_saved(data):
    train(mixflow, data, "out", "--max-steps 2")
    message = run_expecting_error(mixflow.main, "--results-dir out --max-steps 3 --lr 1e38 --keep-last 1")
    assert "weights are not finite" in message and "0000002.pt" in message and list_saved_steps() == [2]


# ---------------------------------------------------------------------------------------------------------------------
# The disk


def test_disk_without_space_for_one_checkpoint_is_rejected_at_start(data, run, monkeypatch):
    free_bytes = checkpoint.find_checkpoint(run).stat().st_size // 2
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free_bytes))
    assert "--results-dir" in run_expecting_error(biflow.main, build_tiny_run_argv(data, "out"))
    assert not Path("cache").exists()


def test_failed_write_stops_run_and_preserves_last_checkpoint(data):
    expected = train(biflow, data, "out", "--max-steps 2")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (checkpoint.find_checkpoint("out").stat().st_size // 2, limits[1]))
    try:
        message = run_expecting_error(biflow.main, "--results-dir out --max-steps 4000 --ckpt-every 100 --keep-last 1")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot write out/checkpoints/0000100.pt" in message
    assert read_log(Path("out"))[-1]["step"] < 200  # it does not train on until the next save
    assert os.listdir("out/checkpoints") == ["0000002.pt"]
    assert_same_state("out", expected)


def test_training_continues_while_checkpoint_is_written(data, monkeypatch, call_at_step):
    expected = train(mixflow, data, "plain", "--max-steps 3")
    write_checkpoint, has_advanced = checkpoint.write_checkpoint, threading.Event()

    def write_after_next_steps(*args):
        assert has_advanced.wait(60)
        write_checkpoint(*args)

    monkeypatch.setattr(checkpoint, "write_checkpoint", write_after_next_steps)
    call_at_step(5, has_advanced.set)
    train(mixflow, data, "out", "--max-steps 5 --ckpt-every 3")
    assert_same_state("out/checkpoints/0000003.pt", expected)


# ---------------------------------------------------------------------------------------------------------------------
# The run's directory


def test_stale_files_are_removed_before_first_step(data, call_at_step):
    train(biflow, data, "out", "--max-steps 2 --ckpt-every 1")
    for name in "checkpoints/.0000009.pt.partial", ".0123abcd.partial":
        Path("out", name).write_text("incomplete")
    names = []
    call_at_step(3, lambda: names.extend(path.name for path in Path("out").rglob("*.p*")))
    train(biflow, data, "out", "--max-steps 5 --keep-last 1")
    assert names == ["0000002.pt"] and list_saved_steps() == [5]


@pytest.mark.parametrize(
    "change, is_reused", [("renamed", False), ("renamed", True), ("deleted", False), ("emptied", True)]
)
def test_run_saves_beside_lost_directory_and_stops(data, run, call_at_step, read_files, change, is_reused):
    def change_directory():
        while not Path("out/ema.safetensors").exists():  # the background write of step 2
            time.sleep(0.001)
        if change == "renamed":
            os.rename("out", "renamed")
        elif change == "deleted":
            shutil.rmtree("out")
        else:
            for path in Path("out").iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
        if is_reused:
            shutil.copytree(run, "out", dirs_exist_ok=True)

    call_at_step(3, change_directory)
    flags = "--max-steps 5 --ckpt-every 2 --keep-last 1 --sample-every 3"
    message = run_expecting_error(biflow.main, build_tiny_run_argv(data, "out", flags))
    (sibling,) = Path().glob("out-*")
    assert sibling.name in message and load_checkpoint(sibling)["step"] == 4
    assert read_files("out") == (read_files(run) if is_reused else {})
    biflow.main(build_argv("--results-dir", sibling))
    assert_same_state(sibling, train(biflow, data, "uninterrupted", "--max-steps 5"))


def test_new_run_backs_up_earlier_ema(data, run):
    shutil.copytree(run, "out", ignore=shutil.ignore_patterns("checkpoints"))
    assert sample.load_model("out").step == 12
    for name in "out", "out/ema.safetensors":
        assert "own directory" in run_expecting_error(
            biflow.main, build_tiny_run_argv(data, "out", "--init-from", name)
        )
    expected = train(biflow, data, "out", "--max-steps 1")
    (backup_path,) = Path("out").glob("ema-*.safetensors")
    assert backup_path.read_bytes() == (run / "ema.safetensors").read_bytes()
    torch.testing.assert_close(sample.load_model("out/ema.safetensors").state_dict(), expected["ema"], rtol=0, atol=0)


def test_resuming_rewrites_missing_or_outdated_ema(data, run):
    shutil.copytree(run, "out")
    Path("out/ema.safetensors").unlink()
    train(biflow, data, "out", "--max-steps 12")
    assert get_shared_step() == 12
    Path("out/checkpoints/0000012.pt").unlink()
    train(biflow, data, "out", "--max-steps 6")
    assert get_shared_step() == 6
    assert [sample.load_model(path).step for path in Path("out").glob("ema-*.safetensors")] == [12]
