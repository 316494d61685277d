"""A run on one rank: resuming, its output, skipped steps, previews and platforms."""

import inspect
import mmap
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    assert_same_state,
    build_argv,
    build_tiny_run_argv,
    load_checkpoint,
    run_expecting_error,
    train,
    write_image_directory,
)
from PIL import Image

import biflow
import mixflow
import sample
from support import VERSION
from support.data import arrays
from support.data.vae import VAE
from support.metrics import read_log


def read_logged_values(key):
    return [record[key] for record in read_log(Path("out"))]


@pytest.mark.parametrize(
    "method, flags, stop_step",
    [(biflow, "--num-workers 2", 3), (mixflow, "--path-type GVP", 5)],  # 5 steps of 8 are exactly 2 epochs of 20
)
def test_resumed_run_equals_uninterrupted_run(data, method, flags, stop_step):
    flags += " --model TinyUNet"  # it has dropout
    expected = train(method, data, "uninterrupted", flags, "--max-steps 8 --num-workers 0")
    train(method, data, "resumed", flags, "--max-steps", stop_step, "--sample-every", stop_step)
    assert_same_state(train(method, data, "resumed", flags, "--max-steps 8"), expected)
    assert Image.open(f"resumed/samples/{stop_step:07d}.png").size == (264, 264)


def test_run_writes_checkpoints_log_and_progress(data, capsys):
    checkpoint = train(biflow, data, "out", "--epochs 2 --ckpt-every 2 --log-every 2")
    assert sorted(os.listdir("out/checkpoints")) == ["0000002.pt", "0000004.pt", "0000005.pt"]
    assert set(checkpoint) == {"format", "step", "config", "model", "ema", "opt"}
    assert checkpoint["config"]["version"] == VERSION
    assert read_logged_values("step") == [2, 4, 5]
    for record in read_log(Path("out")):
        assert record["loss"] == pytest.approx(record["v"] + record["x"] + 0.1 * record["c"])
    output = capsys.readouterr().out
    assert "images/s" in output and "left" in output and "\r" not in output


@pytest.mark.parametrize(
    "method, flags, expected",
    [(biflow, "--w-x 0 --w-c 0", ["w_v 1", "w_x 0", "w_c 0"]), (mixflow, "--gamma 0", ["gamma 0", "t_law beta"])],
)
def test_first_lines_give_method_settings(data, method, flags, expected, capsys):
    train(method, data, "out", flags, "--max-steps 1")
    header = capsys.readouterr().out.partition("step 1/1")[0]
    assert all(text in header for text in [*expected, "lr 0.001", "global_batch_size 8", "1 x cpu, fp32"])


@pytest.mark.parametrize("has_driver", [False, True])
def test_cpu_only_torch_is_reported_on_gpu_machine(data, has_driver, monkeypatch, capsys):
    monkeypatch.setattr(torch.backends.cuda, "is_built", lambda: False)
    monkeypatch.setattr(shutil, "which", lambda name: has_driver and name == "nvidia-smi")
    train(biflow, data, "out", "--max-steps 1")
    assert ("install a CUDA build" in capsys.readouterr().out) == has_driver


def test_network_narrower_than_patch_is_rejected_unless_it_predicts_only_endpoint(data):
    for method in biflow, mixflow:
        message = run_expecting_error(method.main, build_tiny_run_argv(data, "out", "--model SiT-T/8"))
        assert all(remedy in message for remedy in ("smaller patch", "wider model", "--w-v 0 --w-c 0"))
    assert not Path("cache").exists()
    assert train(biflow, data, "out", "--model SiT-T/8 --w-v 0 --w-c 0 --max-steps 1")["config"]["flows"] == ["x"]


def test_optimizer_with_parameter_outside_model_is_rejected(data, monkeypatch):
    adamw = torch.optim.AdamW

    def build_optimizer(parameters, *args, **options):
        return adamw([*parameters, torch.ones(1)], *args, **options)

    monkeypatch.setattr(torch.optim, "AdamW", build_optimizer)
    assert "a part of the model" in run_expecting_error(biflow.main, build_tiny_run_argv(data, "out"))


@pytest.mark.parametrize("method", [biflow, mixflow])
def test_step_with_nan_gradient_is_skipped(data, method, scale_loss):
    scale_loss(method, lambda step: np.nan if step == 3 else 1)
    last = train(method, data, "out", "--max-steps 5 --ckpt-every 1")
    before, after = (load_checkpoint(f"out/checkpoints/000000{step}.pt") for step in (2, 3))
    torch.testing.assert_close(*([item["model"], item["opt"]["state"]] for item in (before, after)), rtol=0, atol=0)
    assert all(value.isfinite().all() for value in last["ema"].values())
    assert {int(state["step"]) for state in last["opt"]["state"].values()} == {4}
    assert [loss is None for loss in read_logged_values("loss")] == [False, False, True, False, False]
    assert read_logged_values("skipped") == [0, 0, 1, 1, 1]


def test_failed_preview_does_not_end_run(data, monkeypatch, capsys):
    def raise_out_of_memory(*args):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(VAE, "decode", raise_out_of_memory)
    assert train(biflow, data, "out", "--max-steps 2 --sample-every 1")["step"] == 2
    assert "no preview at step 1" in capsys.readouterr().out


def test_main_path_needs_no_posix_only_call(monkeypatch):
    """Remove what Windows lacks. filelock and shutil chose their POSIX implementations at import, and keep them."""
    posix_only_names = {
        signal: "SIGUSR1 SIGUSR2 SIGHUP SIGKILL SIGALRM SIGPIPE alarm setitimer pthread_sigmask",
        os: "O_DIRECTORY fork getuid killpg setsid pread pwrite posix_fadvise fdatasync sched_getaffinity sync",
        mmap: "MADV_RANDOM MADV_DONTNEED MADV_SEQUENTIAL MAP_SHARED PROT_READ",
    }
    open_descriptor = os.open

    def open_unless_directory(path, flags, *args, **options):
        caller = inspect.currentframe().f_back.f_globals["__name__"]
        assert caller.startswith(("filelock", "shutil")) or not os.path.isdir(path), "Windows cannot open a directory"
        return open_descriptor(path, flags, *args, **options)

    write_image_directory("in", ["cat/0.png", "dog/1.png"])
    expected = train(biflow, "in", "posix", "--max-steps 2 --cache-dir posix-cache")
    with monkeypatch.context() as patch:
        for module, names in posix_only_names.items():
            for name in names.split():
                patch.delattr(module, name, raising=False)
        patch.setattr(os, "open", open_unless_directory)
        patch.setattr(arrays, "MAX_RESIDENT_BYTES", 0)  # every cache counts as large
        train(biflow, "in", "out", "--max-steps 1 --sample-every 1")
        assert_same_state(train(biflow, "in", "out", "--max-steps 2 --keep-last 1 --num-workers 2"), expected)
        mixflow.main(build_argv("--init-from out --max-steps 1 --results-dir child"))
        sample.main(
            build_argv("--ckpt child --num-samples 2 --sampling-method euler --num-sampling-steps 1 --out a.npz")
        )
    assert np.load("a.npz")["arr_0"].shape == (2, 8, 8, 3)
