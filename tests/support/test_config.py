"""Flags: recipes, invalid values, and what a resumed run and --init-from pass on."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from helpers import (
    assert_same_state,
    build_argv,
    build_tiny_run_argv,
    load_checkpoint,
    make_photo,
    run_expecting_error,
    train,
    write_image_directory,
)

import biflow
import mixflow
import sample
from support import config
from support.cli import Parser
from support.metrics import read_log


def resolve_flags(method, *flags):
    return vars(config.resolve_config(method.add_flags(Parser(None)), build_argv(*flags), method.RECIPES).args)


def assert_includes(actual, expected):
    assert {key: actual[key] for key in expected} == expected


# ---------------------------------------------------------------------------------------------------------------------
# Recipes and invalid flags


@pytest.mark.parametrize(
    "method, model, method_values",
    [
        (biflow, "DiT-XL/2", {"max_steps": 800_000, "t_law": "uniform", "w_v": 1, "w_x": 1, "w_c": 0.1}),
        (mixflow, "SiT-XL/2", {"max_steps": 500_000, "t_law": "beta", "m_law": "slowed", "path_type": "Linear"}),
    ],
)
def test_imagenet_defaults_match_papers(method, model, method_values):
    expected = {"data_path": "data/imagenet", "image_size": 256, "vae": "ema", "flip": True, "labels": True}
    expected |= {"global_batch_size": 256, "lr": 1e-4, "lr_schedule": "constant", "warmup_steps": 0, "grad_clip": 0}
    expected |= {"weight_decay": 0, "beta2": 0.999, "ema_decay": 0.9999, "label_dropout": 0.1, "time_shift": 1}
    assert_includes(resolve_flags(method, "--model", model), expected | method_values)
    assert resolve_flags(method, "--model DiT-L/4")["max_steps"] == 500_000


@pytest.mark.parametrize("flags", ["--model UNet", "--data-path cifar10"])
def test_cifar10_defaults_match_paper(flags):
    expected = {"model": "UNet", "data_path": "cifar10", "image_size": 32, "vae": "none", "labels": False, "flip": True}
    expected |= {"global_batch_size": 128, "lr": 2e-4, "warmup_steps": 5000, "grad_clip": 1, "max_steps": 250_000}
    assert_includes(resolve_flags(biflow, flags), expected)


@pytest.mark.parametrize(
    "flags, gamma",
    [
        ("", 0.8),
        ("--data-path digits", 0.2),
        ("--data-path digits --gamma 0", 0),
        ("--model DiT-B/2 --vae none", 0.2),
        ("--model DiT-B/2-rotary", 0.2),
        ("--model UNet --vae ema", 0.2),
    ],
)
def test_default_gamma_is_papers_only_for_its_models(flags, gamma):
    assert resolve_flags(mixflow, flags)["gamma"] == gamma


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--lr nan", "--lr"),
        ("--max-steps 0", "at least 1"),
        ("--unknown", "--unknown"),
        ("--model dit-xl2", "the nearest valid name is DiT-XL/2 "),
        ("--grad-accum 3", "not divisible"),
        ("--w-v 0 --w-x 0", "both 0"),
        ("--image-size 7", "multiple of the patch size 2"),
        ("--image-size 8 8 8", "SIDE or H W"),
        ("--vae missing", "--vae"),
        ("--init-from missing.pt", "does not exist"),
        ("--beta2 1", "--beta2"),
        ("--ema-decay 1.5", "in [0, 1], got 1.5"),
        ("--time-shift 0", "--time-shift"),
        ("--eval-every 5", "--val-path"),
        ("--val-path missing", "missing does not exist"),
    ],
)
def test_invalid_flag_is_rejected_before_caching(data, flags, expected):
    assert expected in run_expecting_error(biflow.main, build_tiny_run_argv(data, "out", flags))
    assert not Path("cache").exists()


@pytest.mark.parametrize("method", [biflow, mixflow])
def test_help_shows_every_default_and_one_recipe_table(method, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        method.main(["--help"])
    text, table = capsys.readouterr().out.split("\nrecipes")
    rows = {row[0]: row[1:] for row in map(str.split, table.splitlines()[2:])}
    assert rows["--lr"] == ["0.0001", "0.0002", "0.001", "0.002", "0.001"]
    entries = re.split(r"\n  (?=--)", text)[1:]
    without_default = {entry.split()[0].rstrip(",") for entry in entries if "default: " not in entry} - rows.keys()
    assert without_default - {"--time-weight"} == {"--init-from", "--epochs", "--val-path"}
    assert "usage:" not in text and "SiT-B/8" not in text


# ---------------------------------------------------------------------------------------------------------------------
# Resuming


@pytest.mark.parametrize(
    "method, flags", [(biflow, "--w-c 0.3 --time-weight"), (mixflow, "--gamma 0.5 --path-type GVP")]
)
def test_resumed_run_supplies_every_omitted_flag(data, method, flags):
    flags += " --no-flip --no-labels --global-seed 3 --beta2 0.9 --grad-accum 2"
    train(method, data, "resumed", flags, "--max-steps 2")
    method.main(build_argv("--results-dir resumed --max-steps 4"))
    assert_same_state("resumed", train(method, data, "uninterrupted", flags, "--max-steps 4"))


def test_epochs_and_max_steps_replace_each_other_on_resume(data):
    limits = "--epochs 1", "--max-steps 4", "--epochs 2"
    assert [train(biflow, data, "out", limit)["step"] for limit in limits] == [3, 4, 5]


def test_changed_settings_are_rejected_by_name(data, run, read_files):
    shutil.copytree(run, "out")
    expected_files = read_files("out")
    message = run_expecting_error(
        biflow.main, build_tiny_run_argv(data, "out", "--beta2 0.5 --w-c 0.2 --global-seed 1")
    )
    assert all(text in message for text in ("--beta2 was 0.999 and is now 0.5", "--w-c", "--global-seed"))
    assert "method biflow, not mixflow" in run_expecting_error(mixflow.main, build_tiny_run_argv(data, "out"))
    other_data = write_image_directory("in", ["a.png"])
    assert "--data-path" in run_expecting_error(biflow.main, build_tiny_run_argv(other_data, "out"))
    assert "started from scratch" in run_expecting_error(biflow.main, "--results-dir out --init-from", run)
    assert read_files("out") == expected_files


def test_changed_learning_rate_and_clipping_are_logged_and_persist(data, capsys):
    train(mixflow, data, "out", "--max-steps 2 --log-every 1")
    mixflow.main(build_argv("--results-dir out --max-steps 4 --lr 0.005 --grad-clip 0.5"))
    changes = ["--lr was 0.001 and is now 0.005", "--grad-clip was 1.0 and is now 0.5"]
    assert f"from step 3: {'; '.join(changes)}" in capsys.readouterr().out

    mixflow.main(build_argv("--results-dir out --max-steps 5"))
    assert "from step" not in capsys.readouterr().out
    records = read_log(Path("out"))
    assert [record.get("changed") for record in records] == [None, None, changes, None, None]
    assert [record["lr"] for record in records] == [0.0005, 0.001, 0.005, 0.005, 0.005]
    assert load_checkpoint("out")["config"]["grad_clip"] == 0.5


def test_changed_max_steps_is_logged_if_it_moves_schedule(data):
    for step_count in 4, 6:
        train(biflow, data, "out", "--lr-schedule linear --log-every 1 --max-steps", step_count)
    change = "--max-steps was 4 and is now 6, which moves the linear schedule"
    records = read_log(Path("out"))
    assert [record.get("changed") for record in records] == [None, None, None, None, [change], None]
    assert [1000 * record["lr"] for record in records] == pytest.approx([0.5, 1, 1, 0.5, 0.5, 0.25])


def test_added_flag_is_saved_as_plain_value(data, monkeypatch, capsys):
    train(biflow, data, "out", "--max-steps 1")
    add_flags = biflow.add_flags
    monkeypatch.setattr(biflow, "add_flags", lambda parser: parser.flag("--notes", "", type=Path) or add_flags(parser))
    for step_count in 2, 3:
        assert train(biflow, data, "out", "--notes a/b --max-steps", step_count)["config"]["notes"] == "a/b"
    assert capsys.readouterr().out.count("--notes a/b is new") == 1


def test_moved_project_with_local_vae_resumes(tiny_vae):
    def train_in(project, results_directory, step_count):
        os.chdir(project)
        checkpoint = train(biflow, "images", results_directory, "--vae vae --max-steps", step_count)
        os.chdir("..")
        return checkpoint

    write_image_directory("original/images", ["cat/0.png", "dog/1.png"])
    shutil.copytree(tiny_vae, "original/vae")
    expected = train_in("original", "uninterrupted", 2)
    train_in("original", "resumed", 1)
    shutil.copytree("original", "moved", copy_function=shutil.copy)
    shutil.rmtree("original")
    actual = train_in("moved", "resumed", 2)
    assert_same_state(actual, expected)
    assert actual["config"]["vae"] == str(Path("moved/vae").resolve())


# ---------------------------------------------------------------------------------------------------------------------
# --init-from


def test_child_inherits_network_data_and_optimizer_flags_but_not_loss_flags(data, validation_data):
    inherited = "--cache-dir elsewhere --beta2 0.9 --no-flip --shared-trunk --val-path", validation_data
    train(biflow, data, "parent", *inherited, "--w-x 0 --w-c 0 --t-law logit-normal --max-steps 1")
    expected = {"model": "TinyDiT", "data_path": str(data), "cache_dir": "elsewhere", "beta2": 0.9, "flip": False}
    expected |= {"shared_trunk": True, "lr": 0.01, "w_x": 1, "w_c": 0.1, "t_law": "uniform"}
    for step_count in 1, 2:
        biflow.main(build_argv("--init-from parent --results-dir child --lr 0.01 --max-steps", step_count))
        assert_includes(load_checkpoint("child")["config"], expected)
        assert read_log(Path("child"))[-1]["val_loss"] > 0
    assert not Path("cache").exists()


@pytest.mark.parametrize("parent", ["parent", "parent/ema.safetensors"])
@pytest.mark.parametrize("is_directory", [False, True])
def test_dataset_flags_are_inherited_for_copy_of_same_data(data, parent, is_directory):
    if is_directory:
        data = write_image_directory("in", ["cat/0.png", "dog/1.png"])
    copy = Path(shutil.copytree(data, "copy") if is_directory else shutil.copy(data, "copy.npz"))
    train(biflow, data, "parent", "--no-flip --no-labels --max-steps 1")
    mixflow.main(build_argv("--init-from", parent, "--data-path", copy, "--max-steps 1 --results-dir child"))
    assert_includes(load_checkpoint("child")["config"], {"flip": False, "labels": False, "num_classes": 0})


def test_dataset_flags_are_not_inherited_for_other_data_at_same_path(data, validation_data):
    train(
        biflow, shutil.copy(data, "in.npz"), "parent", "--no-flip --no-labels --max-steps 1 --val-path", validation_data
    )
    np.savez("in.npz", [make_photo(50 + index, 8) for index in range(20)], np.arange(20) % 3)
    assert_includes(
        resolve_flags(mixflow, "--init-from parent --data-path in.npz"),
        {"flip": True, "labels": True, "val_path": None},
    )


def test_child_resumes_after_parent_is_deleted(run):
    shutil.copytree(run, "parent")
    mixflow.main(build_argv("--init-from parent --max-steps 4 --results-dir uninterrupted"))
    mixflow.main(build_argv("--init-from parent --max-steps 1 --results-dir resumed"))
    mixflow.main(build_argv("--init-from parent/ema.safetensors --max-steps 2 --results-dir resumed"))
    shutil.rmtree("parent")
    mixflow.main(build_argv("--init-from parent/ --max-steps 4 --results-dir resumed"))
    assert_same_state("resumed", "uninterrupted")


def test_parent_that_trained_further_is_rejected_with_both_steps(run):
    shutil.copytree(run, "parent")
    argv = build_argv("--init-from parent --max-steps 1 --results-dir child")
    mixflow.main(argv)
    biflow.main(build_argv("--results-dir parent --max-steps 13"))
    message = run_expecting_error(mixflow.main, argv)
    assert "step 12" in message and "step 13" in message


def test_child_gets_new_batches_and_noise_that_its_control_shares(data, monkeypatch):
    compute_loss, inputs = mixflow.mixflow_loss, {}

    def train_one_step(name, flags=""):
        def record_inputs(net, x0, x1, *args):
            inputs.setdefault(name, (x0, x1))
            return compute_loss(net, x0, x1, *args)

        monkeypatch.setattr(mixflow, "mixflow_loss", record_inputs)
        train(mixflow, data, name, "--max-steps 1", flags)

    def compare_inputs(first, second):
        return [a.equal(b) for a, b in zip(inputs[first], inputs[second], strict=True)]

    train_one_step("parent")
    train_one_step("child", "--init-from parent")
    train_one_step("control", "--init-from parent --gamma 0 --t-law uniform")
    train_one_step("grandchild", "--init-from child")
    assert compare_inputs("child", "control") == [True, True]
    for pair in ("child", "parent"), ("grandchild", "child"), ("grandchild", "parent"):
        assert compare_inputs(*pair) == [False, False]


def test_lead_is_not_capped_by_childs_smaller_gamma(data, monkeypatch):
    monkeypatch.setattr(mixflow, "measure_lead", lambda net, x0, x1, y, gamma, path_type: gamma / 2)
    train(mixflow, data, "parent", "--gamma 0.8 --max-steps 1")
    for step_count in 1, 2:
        child = train(mixflow, data, "child", "--init-from parent/ema.safetensors --gamma 0.2 --max-steps", step_count)
        assert child["config"]["lead"] == 0.4
    assert train(mixflow, data, "grandchild", "--init-from child --gamma 0 --max-steps 1")["config"]["lead"] == 0.4


def test_guidance_is_rejected_if_no_ancestor_trained_null_condition(data, run):
    train(biflow, data, "parent", "--label-dropout 0 --max-steps 1")
    train(mixflow, data, "child", "--init-from parent --max-steps 1")
    train(mixflow, data, "grandchild", "--init-from child/ema.safetensors --max-steps 1")
    for name in "parent", "child", "grandchild":
        assert "--label-dropout 0" in run_expecting_error(sample.main, "--cfg-scale 2 --ckpt", name)
    train(mixflow, data, "guidable", "--label-dropout 0 --max-steps 1 --init-from", run)
    sample.main(
        build_argv("--ckpt guidable --cfg-scale 2 --num-samples 1 --sampling-method euler --num-sampling-steps 1")
    )
    assert Path("sample.png").exists()


def test_resuming_rejects_another_parent_that_cannot_be_compared_by_content(run):
    mixflow.main(build_argv("--init-from", run, "--max-steps 1 --results-dir out"))
    for name in "SiT-XL-2-256x256.pt", "deleted/run":
        assert f"not --init-from {name}" in run_expecting_error(mixflow.main, "--results-dir out --init-from", name)
