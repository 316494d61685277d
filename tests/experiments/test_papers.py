"""Every command in docs/papers.md is parsed, and one of each kind is run on tiny data, networks and downloads."""

import re
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from documented_commands import SHELL_BLOCK, list_commands
from helpers import ROOT, build_argv, make_photo, make_seeded_weights
from stubs import InceptionStub
from test_hosts import save_encoder
from tiny_hosts import build_sd3_pipeline, save_rae_files, write_captioned_images

import eval_fid
import models
from experiments import repa
from experiments.rae.network import DiTDH
from support.data import vae
from support.sample_writer import read_protocol

PAGE = "docs/papers.md"
SAMPLING_FLAGS = "--num-samples 2 --num-sampling-steps 2 --rtol 1"
TRAINING_FLAGS = "--max-steps 1 --global-batch-size 8 --num-workers 0"


@pytest.fixture(scope="module")
def commands():
    return list_commands(PAGE)


def get_output(command):
    if command.module == "experiments.repa":
        return "results/repa"
    return command.get_value("--results-dir") or command.get_value("--out")


def select_one_of_each_kind(commands):
    """Return the first use of each script or subcommand and of each of its flags, with its inputs and its score."""
    first_by_kind = {}
    for command in commands:
        subcommand = tuple(word for word in command.argv[:1] if re.fullmatch("[a-z][a-z-]+", word))
        for flag_name in None, *(word for word in command.argv if word.startswith("--")):
            first_by_kind.setdefault((command.module, subcommand, flag_name), command)
    examples = [command for command in first_by_kind.values() if command.module != "eval_fid"]
    outputs = {get_output(command) for command in examples}
    selected = []
    for command in reversed(commands):
        is_input = any(get_output(command) in later.argv for later in selected)
        is_score = command.module == "eval_fid" and command.argv[1] in outputs
        if command in examples or is_input or is_score:
            selected.insert(0, command)
    return selected


def get_tiny_flags(command):
    """Return flags that override the command's sizes and downloads."""
    module, argv = command
    if module in ("eval_fid", "experiments.time_laws"):
        return []
    if module == "experiments.curve":
        return ["--sample", f"{command.get_value('--sample')} {SAMPLING_FLAGS}"]
    if module == "experiments.toy":
        return build_argv("--steps 1 1 --batch-size 2")
    if module == "experiments.text_to_image":
        if argv[0] == "sample":
            weights = command.get_value("--weights").replace("0010000", "0000001")
            return build_argv("--image-size 16 --num-sampling-steps 1 --weights", weights)
        return build_argv(TRAINING_FLAGS, "--image-size 16 --text-tokens 24 --grad-accum 1")

    flags = {"experiments.rae": ["--autoencoder ae"], "experiments.repa": ["--encoder encoder"]}.get(module, [])
    if module == "experiments.repa" or "--results-dir" in argv or argv[0] == "train":
        flags.append(TRAINING_FLAGS)
        if "--model" in argv:
            flags.append("--image-size 64" if "512" in argv else "--image-size 32")
        if not ("UNet" in argv or module == "experiments.shortcut"):
            flags.append("--data-path imagenet.npz")
    elif "--ckpt" in argv and module in ("sample", "experiments.two_networks"):
        flags.append(SAMPLING_FLAGS)
    else:  # these have no adaptive solver
        flags.append(SAMPLING_FLAGS.removesuffix("--rtol 1") + "--data-path imagenet.npz" * ("slow-flow" in argv))
    return build_argv(*flags)


@pytest.fixture
def tiny_networks(monkeypatch):
    for name in "DiT-L/4", "DiT-XL/2", "SiT-B/2", "SiT-XL/2":
        monkeypatch.setitem(models.MODELS, name, partial(models.DiT, 20, 1, 2, 2))
    for name in "UNet", "UNet-S":
        monkeypatch.setitem(models.MODELS, name, partial(models.UNet, (8,), 1, (), 0.1))
    monkeypatch.setitem(models.SIZES, "XL", (20, 1, 2))  # a SiT file's size is inferred from its width
    monkeypatch.setitem(models.MODELS, "SiT-T/2", partial(models.DiT, 16, 8, 2, 2))  # REPA needs eight blocks
    monkeypatch.setitem(models.SIZES, "T", (16, 8, 2))
    monkeypatch.setattr(repa, "PROJECTOR_SIZE", 16)
    monkeypatch.setattr(eval_fid, "Inception", InceptionStub)


@pytest.fixture
def tiny_downloads(tiny_networks, monkeypatch):
    from diffusers import AutoencoderKL

    images = np.stack([make_photo(i, 32) for i in range(6)])
    np.savez("imagenet.npz", images, [0, 1, 88, 207, 980, 999])
    cifar10 = SimpleNamespace(data=images, targets=list(range(6)), classes=list("abcdef"))
    monkeypatch.setattr("torchvision.datasets.CIFAR10", lambda *_, **__: cifar10)

    download_directory = Path(torch.hub.get_dir(), "checkpoints")
    download_directory.mkdir(parents=True)
    for name in eval_fid.ADM_FILES.values():
        np.savez(download_directory / Path(name).name, images)
    for name, path in ("SiT-XL/2", download_directory / "SiT-XL-2-256x256.pt"), ("SiT-T/2", "last.pt"):
        torch.save(models.MODELS[name](4, 4, 1000, modes=False).state_dict(), path)
    save_encoder("encoder")
    save_rae_files()
    for name in "DiTDH-XL-256", "DiTDH-S-256", "DiTDH-XL-512", "DiTDH-S-512":
        torch.save({"ema": make_seeded_weights(DiTDH(2, 64, 1000, (16, 32), (1, 2), (2, 2)).state_dict())}, name)

    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    AutoencoderKL(**blocks, block_out_channels=[4] * 4, norm_num_groups=2).save_pretrained("vae")
    monkeypatch.setitem(vae.HUB_NAMES, "ema", "vae")

    build_sd3_pipeline().save_pretrained("stabilityai/stable-diffusion-3.5-medium")
    write_captioned_images()
    Path("in").rename("photos")
    Path("evaluation_metadata.jsonl").write_text('{"prompt": "red"}\n')


def test_every_command_is_accepted_by_its_parser(commands):
    assert len(commands) > 250
    for command in commands:
        command.check_syntax()


def test_no_run_resumes_another_and_every_input_run_is_trained_earlier(commands):
    directories = ["results/shortcut", "results/repa"]  # the defaults of those scripts
    for command in commands:
        output_directory = command.get_value("--results-dir")
        inputs = {word.partition("/export-")[0] for word in command.argv if word.startswith("results/")}
        assert output_directory not in directories and inputs <= {*directories, output_directory}, command
        directories += [output_directory] if output_directory else []


def test_one_command_of_each_kind_runs(commands, tiny_downloads):
    selected = select_one_of_each_kind(commands)
    assert {command.module for command in selected} == {command.module for command in commands}
    for command in selected:
        if command.module == "experiments.benchmark":  # it compiles and times: see test_benchmark.py
            continue
        command.run(*get_tiny_flags(command))
        if command.module == "eval_fid":  # samples that are compared with a published score follow its protocol
            reference, samples_path = command.argv
            protocol = read_protocol(Path(samples_path))
            assert not protocol.get("catch_up")
            if reference == "cifar10":
                assert protocol.get("labels") is None
            else:
                assert protocol["labels"].endswith("balanced" if protocol["model"] == "DiT-DH" else "random")


def test_every_command_is_in_a_shell_block():
    prose = SHELL_BLOCK.sub("", (ROOT / PAGE).read_text())
    inline_code = re.findall(r"`(.*?)`", prose)
    assert "```" not in prose
    assert [code for code in inline_code if re.search(r"^(python|torchrun|run|score|-m) |\.py ", code)] == []
