"""Checkpoint files and ema.safetensors: corrupt, converted, shared, and written by earlier releases."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    build_argv,
    build_tiny_run_argv,
    load_checkpoint,
    run_expecting_error,
    train,
    write_image_directory,
)
from safetensors import safe_open

import biflow
import mixflow
import sample
from models import MODELS, DiT, UNet
from support.checkpoint import find_checkpoint

RELEASED = ROOT / "tests/data/format-1"
NON_UTF8_NAME = os.fsdecode(b"caf\xe9")


def compute_output(net):
    return net(torch.ones(1, 3, 8, 8), torch.tensor([0.5]), torch.tensor([1])).detach()


class FileCreator:
    """Unpickling it would create a file in the working directory."""

    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def test_unreadable_checkpoints_are_rejected_by_name(data, run):
    content = find_checkpoint(run).read_bytes()
    Path("truncated.pt").write_bytes(content[: len(content) // 2])
    Path("text.pt").write_text("hello")
    torch.save({"ema": FileCreator()}, "code.pt")
    torch.save({"conv.weight": torch.ones(1)}, "other.pt")
    torch.save(torch.ones(1), "tensor.pt")
    torch.save(load_checkpoint(run) | {"format": 99}, "future.pt")
    torch.save({"format": 1}, "incomplete.pt")
    for name in "truncated.pt", "text.pt", "code.pt", "other.pt", "tensor.pt", "future.pt", "incomplete.pt":
        assert name in run_expecting_error(sample.main, "--ckpt", name)
        assert name in run_expecting_error(mixflow.main, build_tiny_run_argv(data, "out", "--init-from", name))
    assert not Path("unpickled").exists()


def test_zeroed_range_is_detected_and_latest_valid_checkpoint_is_named(data):
    train(biflow, data, "out", "--max-steps 3 --ckpt-every 1")
    for name in "checkpoints/0000002.pt", "checkpoints/0000003.pt", "ema.safetensors":
        with open(f"out/{name}", "r+b") as file:
            file.seek(os.path.getsize(file.name) // 2)
            file.write(bytes(4096))
    for message in (
        run_expecting_error(biflow.main, "--results-dir out"),
        run_expecting_error(sample.main, "--ckpt out"),
    ):
        assert "0000003.pt is corrupt" in message and "valid one is out/checkpoints/0000001.pt" in message
    assert "corrupt" in run_expecting_error(sample.main, "--ckpt out/ema.safetensors")


@pytest.mark.parametrize("name", ["checkpoints/0000012.pt", "ema.safetensors"])
def test_loaded_network_is_independent_of_its_file(run, name):
    path = Path(shutil.copy(run / name, "."))
    net = sample.load_model(path)
    with open(path, "r+b") as file:
        file.write(bytes(path.stat().st_size))
    torch.testing.assert_close(net.state_dict(), load_checkpoint(run)["ema"], rtol=0, atol=0)


def test_non_utf8_results_directory_is_rejected_at_start(data):
    assert "UTF-8" in run_expecting_error(biflow.main, build_tiny_run_argv(data, NON_UTF8_NAME))
    assert not os.listdir()


def test_non_utf8_checkpoint_path_loads_or_is_named_as_cause(run):
    shutil.copytree(run, NON_UTF8_NAME)
    assert sample.load_model(NON_UTF8_NAME).step == 12
    assert "not valid UTF-8" in run_expecting_error(sample.main, "--ckpt", f"{NON_UTF8_NAME}/ema.safetensors")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_ema_converted_to_half_precision_loads_but_does_not_resume(run, dtype):
    contents = {key: value for key, value in load_checkpoint(run).items() if key not in ("model", "opt")}
    Path("out/checkpoints").mkdir(parents=True)
    ema = {key: value.to(dtype) for key, value in contents["ema"].items()}
    torch.save(contents | {"ema": ema}, "out/checkpoints/0000012.pt")
    actual, expected = (compute_output(sample.load_model(name)) for name in ("out", run))
    torch.testing.assert_close(actual, expected, atol=0.002, rtol=0)
    assert "--init-from" in run_expecting_error(biflow.main, "--results-dir out")


def test_compiled_block_prefix_is_removed_from_keys(run):
    contents = load_checkpoint(run)
    ema = {key.replace("blocks.0.", "blocks.0._orig_mod."): value for key, value in contents["ema"].items()}
    torch.save(contents | {"ema": ema}, "compiled.pt")
    biflow.main(build_argv("--init-from compiled.pt --lr 0 --max-steps 1 --results-dir child"))
    for name in "compiled.pt", "child":
        torch.testing.assert_close(sample.load_model(name).state_dict(), contents["ema"])


def test_ema_file_is_complete_model_without_local_paths(data, validation_data, run, tmp_path):
    flags = (
        "--max-steps 3 --ckpt-every 2 --lr 0.02 --path-type GVP --cache-dir private-cache --init-from private-parent"
    )
    shutil.copytree(run, "private-parent")
    train(mixflow, data, "private/run", flags, "--val-path", validation_data)
    shutil.copy("private/run/ema.safetensors", "model.safetensors")
    assert Path("model.safetensors").stat().st_size < 0.26 * find_checkpoint("private/run").stat().st_size
    with safe_open("model.safetensors", "pt") as file:
        metadata = json.dumps(file.metadata())
    assert not any(text in metadata for text in ("private", str(tmp_path.parent), data.name, validation_data.name))

    expected, actual = sample.load_model("private/run"), sample.load_model("model.safetensors")
    assert (actual.spec, actual.step, actual.spec.path_type) == (expected.spec, 3, "GVP")
    for name, path in ("a", "private/run"), ("b", "model.safetensors"):
        sample.main(
            build_argv(f"--ckpt {path} --out {name}.npz --num-samples 2 --sampling-method sde --num-sampling-steps 3")
        )
    assert all(np.array_equal(np.load("a.npz")[key], np.load("b.npz")[key]) for key in ("arr_0", "protocol"))
    assert "--data-path" in run_expecting_error(mixflow.main, "--init-from model.safetensors")
    mixflow.main(build_argv("--init-from model.safetensors --lr 0 --max-steps 1 --results-dir child --data-path", data))
    torch.testing.assert_close(sample.load_model("child").state_dict(), expected.state_dict())


def test_local_vae_path_is_in_no_shared_file(tiny_vae):
    train(biflow, write_image_directory("in", ["a.png"]), "out", "--max-steps 1 --sample-every 1 --vae", tiny_vae)
    assert "--vae" in run_expecting_error(sample.main, "--ckpt out/ema.safetensors")
    flags = "--num-samples 1 --sampling-method euler --num-sampling-steps 1"
    sample.main(build_argv("--ckpt out --out grid.png", flags))
    sample.main(build_argv("--ckpt out/ema.safetensors --out samples.npz --vae", tiny_vae, flags))
    for name in "out/ema.safetensors", "out/samples/0000001.png", "grid.png":
        assert str(tiny_vae).encode() not in Path(name).read_bytes()
    assert str(tiny_vae) not in str(np.load("samples.npz")["protocol"])


# ---------------------------------------------------------------------------------------------------------------------
# Files that earlier releases wrote. The .npz files beside them hold what those releases computed with compute_output().


@pytest.fixture
def released_outputs(monkeypatch):
    """Copy the files into the working directory, and register their network."""
    monkeypatch.setitem(MODELS, "FixtureDiT", partial(DiT, 4, 1, 1, 1))
    shutil.copytree(RELEASED, ".", dirs_exist_ok=True)
    return {**np.load("outputs.npz"), **np.load("released-outputs.npz")}


@pytest.mark.parametrize(
    "name, method, build",
    [("dit", biflow, partial(DiT, 4, 1, 1, 4)), ("unet", mixflow, partial(UNet, (4,), 1, (), 0.0))],
)
def test_first_release_checkpoint_opens_and_resumes(released_outputs, name, method, build, monkeypatch):
    monkeypatch.setitem(MODELS, "UNet-S", build)
    np.testing.assert_allclose(compute_output(sample.load_model(name)), released_outputs[name], atol=1e-6)
    method.main(build_argv("--data-path images.npz --max-steps 3 --results-dir", name))
    assert {int(state["step"]) for state in load_checkpoint(name)["opt"]["state"].values()} == {3}


@pytest.mark.parametrize(
    "name, method, flags",
    [
        ("greyscale", biflow, "--data-path greyscale-images"),  # that release gave greyscale PNGs three channels
        ("mixflow-child", mixflow, "--data-path images.npz --init-from parent"),  # of a deleted BiFlow run
    ],
)
def test_second_release_checkpoint_resumes_to_released_result(released_outputs, name, method, flags, capsys):
    np.testing.assert_allclose(compute_output(sample.load_model(name)), released_outputs[name], atol=1e-6)
    for step_count in 3, 4:
        method.main(build_argv(flags, "--results-dir", name, "--max-steps", step_count))
    np.testing.assert_allclose(compute_output(sample.load_model(name)), released_outputs[f"{name}-step-4"], atol=1e-5)
    assert "from step" not in capsys.readouterr().out  # no setting is reported as changed


def test_released_ema_file_opens_and_starts_child(released_outputs):
    mixflow.main(
        build_argv("--init-from ema.safetensors --data-path images.npz --lr 0 --max-steps 1 --results-dir out")
    )
    assert load_checkpoint("out")["config"]["flip"] is False  # inherited, since the data is the parent's
    for name in "ema.safetensors", "out":
        np.testing.assert_allclose(
            compute_output(sample.load_model(name)), released_outputs["ema.safetensors"], atol=1e-6
        )
