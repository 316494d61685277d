"""Weights from other codebases and from the Hub, and the network that --init-from starts with."""

import shutil
from argparse import Namespace
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import torch
from helpers import (
    build_argv,
    build_tiny_run_argv,
    load_checkpoint,
    make_photo,
    make_seeded_weights,
    run_expecting_error,
    train,
    write_image_directory,
)
from safetensors.torch import save_file

import biflow
import mixflow
import sample
from models import MODELS
from support import pretrained

X = torch.linspace(-1, 1, 384).view(2, 3, 8, 8)
T = torch.tensor([0.2, 0.9])
Y = torch.tensor([0, 2])
VELOCITY_MODE = torch.tensor([0, 0])
FROZEN_CHILD_FLAGS = "--lr 0 --max-steps 1 --results-dir child"

# ---------------------------------------------------------------------------------------------------------------------
# --init-from


def test_mixflow_starts_from_biflow_velocity(run):
    mixflow.main(build_argv("--init-from", run, FROZEN_CHILD_FLAGS))
    parent, child = sample.load_model(run), sample.load_model("child")
    torch.testing.assert_close(child(X, T, Y), parent(X, T, Y, VELOCITY_MODE))
    assert child.step == 1 and child.spec.flows == ["v"]


def test_biflow_starts_from_velocity_of_parent_without_modes(data, capsys):
    train(mixflow, data, "parent", "--max-steps 5 --lr 0.01")
    biflow.main(build_argv("--init-from parent", FROZEN_CHILD_FLAGS))
    expected = sample.load_model("parent")(X, T, Y)
    assert expected.abs().mean() > 0.01 and "new layers: b_embedder" in capsys.readouterr().out
    torch.testing.assert_close(sample.load_model("child")(X, T, Y, VELOCITY_MODE), expected)


@pytest.mark.parametrize("method", [biflow, mixflow])
def test_constructor_options_are_inherited_from_ema_file(data, method):
    train(biflow, data, "parent", "--shared-trunk --max-steps 1")
    for step_count in 1, 2:
        train(method, data, "child", "--init-from parent/ema.safetensors --max-steps", step_count)
        assert sample.load_model("child").trunk_depth == 1


def test_incompatible_parent_is_rejected(data, run):
    train(biflow, data, "endpoint", "--w-v 0 --w-c 0 --max-steps 1")
    assert "never learned the velocity" in run_expecting_error(mixflow.main, "--init-from endpoint")
    assert "did not learn --flow v" in run_expecting_error(sample.main, "--ckpt endpoint --flow v")
    assert "X-flow alone" in run_expecting_error(sample.main, "--ckpt", run, "--guide-ckpt endpoint --cfg-scale 2")
    for model in "TinyUNet", "SiT-T/2":
        message = run_expecting_error(mixflow.main, "--init-from", run, "--model", model)
        assert "TinyDiT" in message and model in message


def test_classes_are_matched_by_name_and_new_ones_start_as_null_class(run):
    write_image_directory("in", ["2/a.png", "new/a.png"])
    mixflow.main(build_argv("--init-from", run, "--data-path in", FROZEN_CHILD_FLAGS))
    parent, child = (load_checkpoint(name)["ema"][pretrained.LABEL_KEY] for name in (run, "child"))
    assert torch.equal(child, parent[[2, 3, 3]])


def test_explicit_labels_flag_requires_classes(run):
    argv = build_argv("--init-from", run, FROZEN_CHILD_FLAGS, "--data-path", write_image_directory("flat", ["0.png"]))
    assert "flat has none" in run_expecting_error(mixflow.main, [*argv, "--labels"]) and not Path("cache").exists()
    mixflow.main([*argv, "--no-labels"])
    assert load_checkpoint("child")["config"]["num_classes"] == 0


def test_colour_parent_trains_on_greyscale_npz_as_on_repeated_channels(run):
    images = np.stack([make_photo(index, 8)[..., :1] for index in range(4)])
    for name, channel_count in ("greyscale", 1), ("colour", 3):
        np.savez(name, images.repeat(channel_count, axis=-1))
        for step_count in 1, 2:
            train(mixflow, f"{name}.npz", name, "--cache-dir cache --init-from", run, "--max-steps", step_count)
    torch.testing.assert_close(load_checkpoint("greyscale")["model"], load_checkpoint("colour")["model"])


# ---------------------------------------------------------------------------------------------------------------------
# SiT's files


@pytest.fixture
def sit_weights():
    """As the official code saves them, with variance outputs, for two classes of 64 px."""
    return make_seeded_weights(MODELS["SiT-T/2"](8, 4, 2, modes=False, out_channels=8).state_dict())


def test_sit_training_checkpoint_starts_run_on_its_path(sit_weights, tiny_vae, monkeypatch):
    torch.save(sit_weights, "bare.pt")
    zero_weights = {key: 0 * value for key, value in sit_weights.items()}
    flags = Namespace(path_type="GVP", prediction="velocity")
    torch.save({"model": zero_weights, "ema": sit_weights, "opt": {}, "args": flags}, "full.pt")
    monkeypatch.setitem(pretrained.RELEASED_URLS, "SiT-XL-2-256x256.pt", Path("bare.pt").absolute().as_uri())
    expected = sample.load_model("SiT-XL-2-256x256.pt").state_dict()

    write_image_directory("in", ["a/1.png", "b/1.png"])
    argv = build_argv("--init-from full.pt --data-path in --image-size 16 --global-batch-size 2 --vae", tiny_vae)
    assert "GVP path" in run_expecting_error(biflow.main, argv)
    mixflow.main(argv + FROZEN_CHILD_FLAGS.split())
    child = sample.load_model("child")
    assert child.spec.path_type == "GVP"
    torch.testing.assert_close(child.state_dict(), expected)


def test_noise_predicting_checkpoints_are_rejected(sit_weights):
    for flags in Namespace(model="DiT-T/2"), Namespace(path_type="Linear", prediction="noise"):
        torch.save({"ema": sit_weights, "args": flags}, "noise.pt")
        assert "predicts noise" in run_expecting_error(sample.main, "--ckpt noise.pt")


def test_bare_dit_is_distinguished_from_sit_by_variance_outputs(sit_weights):
    torch.save(sit_weights, "bare.pt")
    save_file(sit_weights, "bare.safetensors")
    for flags in "--ckpt bare.pt", "--ckpt bare.safetensors", "--ckpt bare.pt --model DiT-T/2":
        message = run_expecting_error(sample.main, flags)
        assert "predicts noise" in message and "--model SiT-T/2" in message
    assert "not a SiT-B/2" in run_expecting_error(sample.main, "--ckpt bare.pt --model SiT-B/2")
    sit_weights["final_layer.linear.weight"].view(4, 8, -1)[:, 4:] = 0
    torch.save(sit_weights, "sit.pt")
    torch.testing.assert_close(
        *(sample.load_model(*args).state_dict() for args in (["sit.pt"], ["bare.pt", "SiT-T/2"]))
    )


def test_ddp_and_compile_prefixes_are_removed(sit_weights):
    torch.save(sit_weights, "bare.pt")
    prefixed = {"module." + key.replace(".attn.", "._orig_mod.attn."): value for key, value in sit_weights.items()}
    torch.save(prefixed, "prefixed.pt")
    torch.testing.assert_close(
        *(sample.load_model(name, "SiT-T/2").state_dict() for name in ("prefixed.pt", "bare.pt"))
    )


def test_accelerate_directory_is_rejected_with_name_of_weights_file(sit_weights):
    Path("saved").mkdir()
    save_file(sit_weights, "saved/model.safetensors")
    for name in "optimizer.bin", "random_states_0.pkl":
        torch.save({}, f"saved/{name}")
    assert "saved/model.safetensors" in run_expecting_error(sample.main, "--ckpt saved")
    assert sample.load_model("saved/model.safetensors", "SiT-T/2").spec.num_classes == 2


@pytest.mark.parametrize("learn_sigma", [True, False])
def test_biflow_velocity_exports_to_sit_over_its_own_file(data, learn_sigma):
    contents = train(biflow, data, "out", "--model SiT-T/2 --shared-trunk --max-steps 1")
    torch.save(contents | {"ema": make_seeded_weights(contents["ema"])}, "model.pt")
    net = sample.load_model("model.pt")
    torch.save(sample.sit_state_dict(net, learn_sigma), "model.pt")
    sit = MODELS["SiT-T/2"](8, 3, 3, modes=False, out_channels=6 if learn_sigma else 3)
    sit.load_state_dict(torch.load("model.pt"))
    torch.testing.assert_close(sit(X, T, Y)[:, :3], net(X, T, Y, VELOCITY_MODE), atol=1e-4, rtol=0)
    torch.save(net.state_dict(), "bare.pt")
    assert "ema.safetensors" in run_expecting_error(sample.main, "--ckpt bare.pt")


# ---------------------------------------------------------------------------------------------------------------------
# The Hub


@pytest.mark.parametrize(
    "name, expected_request",
    [
        ("hf://me/model", ("me/model", "ema.safetensors", None)),
        ("hf://me/model@v2/xl/ema.safetensors", ("me/model", "xl/ema.safetensors", "v2")),
        ("https://huggingface.co/me/model/resolve/main/a.pt?download=true", ("me/model", "a.pt", "main")),
        ("https://huggingface.co/me/model/blob/main/a.pt", ("me/model", "a.pt", "main")),
    ],
)
def test_hub_names_resolve_to_repository_file_and_revision(run, data, monkeypatch, name, expected_request):
    requests = []

    def download_file(repository, file, revision):
        requests.append((repository, file, revision))
        return shutil.copy(run / "ema.safetensors", ".")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    assert sample.load_model(name).step == 12
    mixflow.main(build_tiny_run_argv(data, "child", "--max-steps 1 --init-from", name))
    assert load_checkpoint("child")["config"]["parent_step"] == 12
    assert "does not exist" in run_expecting_error(sample.main, "--ckpt me/model/ema.safetensors")  # a local path
    assert set(requests) == {expected_request}
