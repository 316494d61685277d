"""The command sample.py: its outputs, their protocols, resuming, and what it rejects."""

import json
import os
import re
import shutil
import sys
import tracemalloc
from argparse import Namespace
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_argv, load_checkpoint, run_expecting_error, run_on_two_ranks, train
from PIL import Image
from scipy import stats

import biflow
import mixflow
import sample
from support.cli import exit_stack
from support.data.loader import open_data
from support.data.vae import convert_to_uint8
from support.filesystem import DirectoryLock
from support.sample_writer import SampleWriter, read_protocol

EULER = "--sampling-method euler --num-sampling-steps 3"


def generate(checkpoint, *flags, out="samples.npz"):
    """Run the command with EULER and two samples, unless `flags` override them. Return the arrays and the protocol."""
    sample.main(build_argv("--ckpt", checkpoint, EULER, "--num-samples 2 --out", out, *flags))
    with np.load(out) as arrays:
        return dict(arrays) | {"protocol": json.loads(str(arrays["protocol"]))}


def save_with_config(source, path, **config):
    contents = load_checkpoint(source)
    torch.save(contents | {"config": contents["config"] | config}, path)
    return path


# ---------------------------------------------------------------------------------------------------------------------
# Outputs


def test_samples_depend_only_on_the_seed_and_the_index(run):
    flags = "--sampling-method sde --num-sampling-steps 4 --cfg-scale 2 --num-samples 7"
    expected = generate(run, flags)
    other_seed = generate(run, flags, "--global-seed 1", out="other.npz")
    sample.main(build_argv("--ckpt", run, flags, "--out directory --per-proc-batch-size 1"))
    run_on_two_ranks(
        ("sample", build_argv("--ckpt", run, flags, "--out two.npz --per-proc-batch-size 3")),
        ("sample", build_argv("--ckpt", run, flags, "--out single.npz --num-samples 1")),  # rank 1 has no batch
        ("sample", build_argv("--ckpt", run, flags, "--out two.npz --cfg-scale 3"), "another cfg_scale"),
    )
    files = np.stack([np.asarray(Image.open(path)) for path in sorted(Path("directory").glob("*.png"))])
    for actual, count in (np.load("two.npz")["arr_0"], 7), (files, 7), (np.load("single.npz")["arr_0"], 1):
        assert actual.dtype == np.uint8 and len(actual) == count
        assert np.abs(expected["arr_0"][:count].astype(int) - actual).max() <= 1
    assert np.array_equal(np.load("two.npz")["arr_1"], expected["arr_1"])
    assert len({image.tobytes() for image in [*expected["arr_0"], *other_seed["arr_0"]]}) == 14
    assert read_protocol(Path("two.npz")) == read_protocol(Path("directory")) == expected["protocol"]
    assert not list(Path().glob("*.parts"))


def test_label_orders(run):
    def generate_labels(out, *flags):
        return generate(run, "--num-sampling-steps 1 --num-samples 90", *flags, out=out)["arr_1"].tolist()

    default, balanced = generate_labels("random.npz"), generate_labels("balanced.npz", "--label-order balanced")
    assert generate_labels("in-turn.npz", "--label-order in-turn") == [0, 1, 2] * 30
    assert generate_labels("classes.npz", "--classes 2 0") == [2, 0] * 45
    assert sorted(balanced) == sorted([0, 1, 2] * 30) != sorted(default) and balanced != [0, 1, 2] * 30

    net = sample.load_model(run)
    labels, other_labels = (sample.resolve_conditions(net.spec, None, None, 30_000, "random", seed) for seed in (0, 1))
    assert labels[:90].tolist() == default != other_labels[:90].tolist()
    assert stats.chisquare(np.bincount(3 * labels[:-1] + labels[1:])).pvalue > 0.01  # uniform and independent
    images = sample.draw(net, default, sampling_method="euler", num_sampling_steps=1)
    assert np.array_equal(images, np.load("random.npz")["arr_0"])


def test_pixels_round_to_nearest_unless_truncated(run):
    levels = torch.arange(256.0).view(1, 1, 16, 16)
    for offset in -0.49, 0.49:
        assert np.array_equal(convert_to_uint8((levels + offset) / 127.5 - 1).ravel(), np.arange(256))
    rounded, truncated = generate(run), generate(run, "--truncate-pixels", out="truncated.npz")
    assert set((rounded["arr_0"].astype(int) - truncated["arr_0"]).ravel()) == {0, 1}


def test_an_npz_is_written_in_constant_memory():
    writer = SampleWriter(Path("large.npz"), {"num_samples": 400}, (128, 128, 3), "uint8")
    tracemalloc.start()
    with exit_stack:
        writer.generate(lambda indices: np.stack([np.full((128, 128, 3), i % 256, np.uint8) for i in indices]), 4)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < os.path.getsize("large.npz") / 10
    assert np.load("large.npz")["arr_0"][:, 0, 0, 0].tolist() == [i % 256 for i in range(400)]


def test_the_largest_job_reports_progress_before_its_first_batch(run, monkeypatch, capsys):
    monkeypatch.setattr(sample.Pipeline, "sample_batch", lambda *_: sys.exit("first batch"))
    monkeypatch.setattr("support.sample_writer.check_disk_space", lambda *_: None)
    with pytest.raises(SystemExit, match="first batch"):
        generate(run, "--num-samples 10000000 --no-compile")
    assert "sampling 0/10000000" in "".join(capsys.readouterr())


# ---------------------------------------------------------------------------------------------------------------------
# Protocols


@pytest.mark.parametrize(
    "flags, evaluation_count",
    [
        (EULER, 3),
        ("--sampling-method Heun", 6),
        ("--sampling-method heun --flow x", 5),
        ("--sampling-method sde --cfg-scale 2", 3),
        ("--sampling-method adams --num-sampling-steps 7 --cfg-scale 2 --cfg-interval 0.2 0.8 --time-shift 3", 7),
    ],
)
def test_network_evaluations_are_printed_and_recorded(run, capsys, flags, evaluation_count):
    protocol = generate(run, flags, "--num-samples 3 --per-proc-batch-size 2")["protocol"]
    output = capsys.readouterr().out
    assert f" {evaluation_count} network evaluations" in output and "ignoring" not in output
    assert protocol["network_evaluations"] == evaluation_count


@pytest.mark.parametrize(
    "flags, ineffective_flags",
    [
        ("--sampling-method dopri5", "--num-sampling-steps 9 --time-shift 3"),
        ("--flow v", "--atol 0.1 --rtol 0.1 --tau 0.2"),
        ("", "--catch-up --cfg-channels 2 --cfg-interval 0.2 0.8"),
    ],
)
def test_ineffective_flags_are_reported_and_left_out_of_the_protocol(run, capsys, flags, ineffective_flags):
    expected = generate(run, flags, out="expected.npz")
    capsys.readouterr()
    actual = generate(run, flags, ineffective_flags)
    (line,) = [line for line in capsys.readouterr().out.splitlines() if line.startswith("ignoring")]
    names = re.findall(r"--([a-z-]+)", ineffective_flags)
    assert re.findall(r"--([a-z-]+)", line) == names
    assert not actual["protocol"].keys() & {name.replace("-", "_") for name in names}
    assert actual["protocol"] == expected["protocol"] and np.array_equal(actual["arr_0"], expected["arr_0"])


@pytest.mark.parametrize(
    "method, flags, expected",
    [
        (biflow, "--w-x 0 --w-c 0", {"w_v": 1, "w_x": 0, "w_c": 0}),
        (mixflow, "--gamma 0 --t-law uniform", {"gamma": 0, "t_law": "uniform", "catch_up": False}),
    ],
)
def test_the_protocol_distinguishes_a_baseline_from_its_method(data, method, flags, expected):
    train(method, data, "baseline", "--max-steps 1", flags)
    protocol = generate("baseline", "--cfg-scale 2")["protocol"]
    training = {"model": "TinyDiT", "step": 1, "lr": 1e-3, "global_batch_size": 8, "vae": "none"}
    sampling = {"sampling_method": "euler", "num_sampling_steps": 3, "cfg_scale": 2, "global_seed": 0, "num_samples": 2}
    assert protocol.items() >= (expected | training | sampling).items()
    assert {"precision", "labels", "weights"} < protocol.keys()
    assert generate("baseline/ema.safetensors", "--cfg-scale 2", out="shared.npz")["protocol"] == protocol


def test_outputs_contain_no_local_path(data, tiny_vae, tmp_path):
    vae = shutil.copytree(tiny_vae, tmp_path / "private-vae")
    run = tmp_path / "private-run"
    train(biflow, shutil.copy(data, tmp_path / "private-data.npz"), run, "--max-steps 1 --vae", vae)
    for out in "grid.png", "samples.npz", "directory":
        flags = "--vae private-vae --cfg-scale 2 --guide-ckpt", run, "--num-samples 2 --out", tmp_path / out
        sample.main(build_argv("--ckpt", run, EULER, *flags))
        protocol = json.dumps(read_protocol(Path(out)))
        assert "cfg_scale" in protocol and "private" not in protocol and tmp_path.name not in protocol
    assert b"private" not in Path("directory/000000.png").read_bytes() + (run / "ema.safetensors").read_bytes()


# ---------------------------------------------------------------------------------------------------------------------
# Resuming and locking


@pytest.mark.parametrize("out", ["out.npz", "out"])
def test_a_job_resumes_only_from_samples_of_the_same_settings(run, out, monkeypatch):
    flags = "--num-samples 6 --per-proc-batch-size 2"
    expected = generate(run, flags)["arr_0"]
    argv = build_argv("--ckpt", run, EULER, flags, "--out", out)
    make_noise_source, sampled_indices = sample.make_noise_source, []

    def interrupt_third_batch(seed, indices, *arguments):
        sampled_indices.extend(indices)
        if len(sampled_indices) == 6:
            raise KeyboardInterrupt
        return make_noise_source(seed, indices, *arguments)

    monkeypatch.setattr(sample, "make_noise_source", interrupt_third_batch)
    with pytest.raises(SystemExit):
        sample.main(argv)
    for _ in range(2):
        sample.main(argv)
    assert sampled_indices == [0, 1, 2, 3, 4, 5, 4, 5]
    actual = [Image.open(f"out/{index:06d}.png") for index in range(6)] if out == "out" else np.load(out)["arr_0"]
    assert np.array_equal(actual, expected)
    assert "another cfg_" in run_expecting_error(sample.main, [*argv, "--cfg-scale", "2"])
    assert "weights" in run_expecting_error(sample.main, [*argv, "--ckpt", str(run / "checkpoints/0000006.pt")])


def test_resuming_after_the_run_has_saved_again_names_the_original_checkpoint(run, monkeypatch):
    original = run / "checkpoints/0000006.pt"
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(SampleWriter, "finish", lambda *_: sys.exit(1))
        generate(original)
    assert "checkpoint of step 6" in run_expecting_error(
        sample.main, "--ckpt", run, EULER, "--num-samples 2 --out samples.npz"
    )
    protocol = generate(original)["protocol"]
    assert os.listdir() == ["samples.npz"] and protocol["step"] == 6


@pytest.mark.parametrize("out", ["samples.npz", "directory"])
def test_a_job_that_failed_before_its_first_batch_does_not_block_the_next(run, out, monkeypatch):
    monkeypatch.setattr(sample, "MAX_ADAPTIVE_STEPS", 1)
    assert "dopri5 failed" in run_expecting_error(sample.main, "--ckpt", run, "--num-samples 1 --out", out)
    sample.main(build_argv("--ckpt", run, EULER, "--num-samples 1 --out", out))
    assert read_protocol(Path(out))["sampling_method"] == "euler"


def test_a_grid_of_ours_is_replaced(run):
    for seed in 0, 1:
        sample.main(build_argv("--ckpt", run, EULER, "--global-seed", seed))
        protocol = read_protocol(Path("sample.png"))
        assert (protocol["global_seed"], protocol["label_order"], protocol["num_samples"]) == (seed, "in-turn", 16)


def test_a_second_job_on_the_same_output_is_rejected(run):
    with exit_stack:
        DirectoryLock(Path("sample.png.parts"), "--out")
        assert "another job" in run_expecting_error(sample.main, "--ckpt", run, EULER)


def test_a_directory_name_may_contain_a_dot(run):
    sample.main(build_argv("--ckpt", run, EULER, "--num-samples 1 --out cfg1.5"))
    assert Path("cfg1.5/000000.png").exists()


def test_a_failure_on_one_rank_stops_the_others():
    writer, failing_writer = (SampleWriter(Path("out"), {"num_samples": 9}, (8, 8, 3), "uint8") for _ in range(2))

    def generate_batch(indices):
        with pytest.raises(ZeroDivisionError):
            failing_writer.write_batches(lambda _: 1 / 0, [range(8, 9)])
        return np.zeros((1, 8, 8, 3), np.uint8)

    with exit_stack:
        writer.find_missing_ranges()
        writer.write_batches(generate_batch, [range(0, 1), range(1, 2), range(2, 3)])
    with exit_stack:
        assert writer.find_missing_ranges() == [range(1, 9)] and not Path("out/.failed").exists()


# ---------------------------------------------------------------------------------------------------------------------
# Rejections


@pytest.mark.parametrize(
    "flags, expected_message",
    [
        ("--classes 3", "from 0 to 2"),
        ("--classes -1", "from 0 to 2"),
        ("--conditions y.npy", "--classes"),
        ("--cfg-channels 4", "at most 3"),
        ("--cfg-interval 0.8 0.2", "earlier"),
        ("--cfg-interval 300 1000", "in [0, 1], got 300"),
        ("--vae ema", "cannot decode"),
        ("--model SiT-B/2", "holds a TinyDiT"),
        ("--method missing.py", "not a Python file"),
        ("--sampling-method explicit_adams", "nearest valid name is adams"),
        ("--sampling-method implicit_adams", "nearest valid name is adams"),
        ("--out figure.pdf", ".pdf"),
        ("--out video.MP4", ".MP4"),
        ("--out unrelated.png", "something else"),
        ("--out unrelated.npz", "something else"),
        ("--out unrelated", "something else"),
        ("--num-samples 50000", "too many for a grid"),
        ("--num-samples 1000000000000", "--num-samples: must be in"),
        ("--per-proc-batch-size 1000000", "--per-proc-batch-size: must be in"),
        ("--sampling-method euler --num-sampling-steps 1000000000", "--num-sampling-steps: must be in"),
    ],
)
def test_invalid_flags_are_rejected_without_changing_any_file(run, data, flags, expected_message):
    def read_files():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path("unrelated").mkdir()
    Path("unrelated/000000.png").write_text("a user's file")
    shutil.copy(data, "unrelated.npz")
    Image.new("RGB", (4, 4)).save("unrelated.png")
    expected_files = read_files()
    assert expected_message in run_expecting_error(sample.main, "--ckpt", run, flags)
    assert read_files() == expected_files


def test_non_finite_samples_are_rejected(run):
    contents = load_checkpoint(run)
    contents["ema"]["final_layer.linear.bias"].fill_(np.nan)
    torch.save(contents, "diverged.pt")
    assert "not finite" in run_expecting_error(sample.main, "--ckpt diverged.pt", EULER)
    assert not Path("sample.png").exists()


def test_guidance_needs_a_trained_null_condition_even_if_label_dropout_was_inherited(data):
    train(biflow, data, "parent", "--max-steps 1 --label-dropout 0")
    train(mixflow, data, "child", "--max-steps 1 --init-from parent")
    for checkpoint in "parent", "child", "child/ema.safetensors":
        assert "--label-dropout 0" in run_expecting_error(sample.main, "--cfg-scale 2 --ckpt", checkpoint)


def test_a_guide_must_have_the_same_class_names_and_an_effect(run):
    save_with_config(run, "animals.pt", classes=["cat", "dog", "fox"])
    save_with_config(run, "vehicles.pt", classes=["bus", "car", "van"])
    assert "classes" in run_expecting_error(sample.main, "--ckpt animals.pt --guide-ckpt vehicles.pt --cfg-scale 2")
    assert "no effect" in run_expecting_error(sample.main, "--ckpt animals.pt --guide-ckpt animals.pt")
    assert generate("animals.pt", "--classes fox 0")["arr_1"].tolist() == [2, 0]
    assert "nearest valid name is dog" in run_expecting_error(sample.main, "--ckpt animals.pt --classes dgo")


def test_autoguidance_needs_no_labels(data):
    train(biflow, data, "run", "--no-labels --max-steps 6 --ckpt-every 3")
    assert "unconditional" in run_expecting_error(sample.main, "--ckpt run --cfg-scale 2")
    assert "unconditional" in run_expecting_error(sample.main, "--ckpt run --classes 0")
    unguided = generate("run")
    self_guided = generate("run", "--cfg-scale 9 --guide-ckpt run", out="self.npz")
    guided = generate("run", "--cfg-scale 9 --guide-ckpt run/checkpoints/0000003.pt", out="guided.npz")
    assert np.array_equal(unguided["arr_0"], self_guided["arr_0"]) and "arr_1" not in unguided
    assert not np.array_equal(unguided["arr_0"], guided["arr_0"]) and "label_order" not in unguided["protocol"]


# ---------------------------------------------------------------------------------------------------------------------
# MixFlow's catch-up


def test_catch_up_is_the_default_and_no_catch_up_is_the_published_sampler(data):
    train(mixflow, data, "run", "--max-steps 4 --lr 0.01")
    save_with_config("run", "lagging.pt", lead=0.5, grain=0.1)
    save_with_config("run", "no-grain.pt", lead=0.5, grain=None)
    net, y = sample.load_model("run").requires_grad_(False), torch.tensor([0, 1])

    def integrate_euler(time_labels):
        x = sample.make_noise_source(0, range(2), (3, 8, 8), torch.device("cpu"))()
        for time_label in time_labels:
            x = x + net(x, torch.full((2,), float(time_label)), y) / 3
        return x

    cases = [
        ("lagging.pt --no-catch-up", integrate_euler([0, 1 / 3, 2 / 3]), False, 3),
        ("no-grain.pt", integrate_euler([0, 2 / 3, 1]), True, 3),
        ("lagging.pt", mixflow.denoise(net, integrate_euler([0, 2 / 3, 1]), y, lead=0.5, grain=0.1), True, 4),
    ]
    for index, (flags, expected, catch_up, evaluation_count) in enumerate(cases):
        actual = generate(flags, "--classes 0 1", out=f"{index}.npz")
        assert np.abs(actual["arr_0"] - convert_to_uint8(expected).astype(int)).max() <= 1
        assert actual["protocol"].items() >= {"catch_up": catch_up, "network_evaluations": evaluation_count}.items()


@pytest.mark.parametrize(
    "model, vae, expected",
    [("SiT-XL/2", "ema", False), ("SiT-B/2", "none", True), ("SiT-S/2", "ema", True), ("UNet", "ema", True)],
)
def test_the_papers_models_get_the_published_sampler(model, vae, expected):
    config = {"model": model, "vae": vae, "lead": 0.4}
    assert mixflow.build_sampler(None, config).settings == {"catch_up": expected}
    assert mixflow.build_sampler(None, config, catch_up=not expected).settings == {"catch_up": not expected}


def test_a_checkpoint_stores_the_lead_and_the_grain_of_its_own_ema(data, monkeypatch):
    def measure_loss(net, x0, x1, y, gamma, path_type):  # replaces measure_lead, which is 0 after so few steps
        return gamma * mixflow.compute_validation_loss(net, path_type, x0, x1, torch.full((len(x1),), 0.3), y).item()

    monkeypatch.setattr(mixflow, "measure_lead", measure_loss)
    config = train(mixflow, data, "run", "--max-steps 5 --lr 0.01 --gamma 0.6 --path-type GVP")["config"]
    with exit_stack:
        x0, x1, _, y = open_data(Namespace(**config), torch.device("cpu"), None, None).get_probe_batch()
    net = sample.load_model("run")
    assert net.flags["lead"] == pytest.approx(measure_loss(net, x0, x1, y, 0.6, "GVP"), rel=1e-5)
    assert net.flags["grain"] == pytest.approx(mixflow.measure_grain(net, x1, y, "GVP"), rel=1e-5)
