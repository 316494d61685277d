"""Any condition: vectors, and arrays of the data's spatial shape, through the scripts."""

from pathlib import Path

import custom_networks  # noqa: F401
import numpy as np
import pytest
import torch
from contract_helpers import (
    CONVERGED_RUN_FLAGS,
    FEW_STEPS,
    build_run_argv,
    integrate_euler,
    read_metric,
    run_sampling,
    run_training,
)
from helpers import assert_same_state, make_photo, run_expecting_error

import biflow
import mixflow
import sample
from support.cli import UserError


def write_random_data(name, shape, condition_shape, row_count=12):
    rng = np.random.default_rng(row_count)
    conditions = 50 + 10 * rng.standard_normal((row_count, *condition_shape))
    np.savez(name, rng.standard_normal((row_count, *shape)), conditions)
    return conditions


def write_goals(name, row_count):
    """A sample is 10 times its condition, which is -1, 0 or 1, plus noise. So the mean condition is 0 too."""
    goals = np.resize([-1.0, 0.0, 1.0], (row_count, 1))
    np.savez(name, 10 * goals + np.random.default_rng(row_count).standard_normal((row_count, 2)), goals)


@pytest.mark.parametrize("model", ["TinyMLP", "Vector", "PlainVector"])
def test_samples_follow_a_vector_and_the_null_condition_is_distinct_from_zero(model):
    write_goals("train.npz", 1200)
    run_training(biflow, "run", "--data-path train.npz --label-dropout 0.3 --model", model, CONVERGED_RUN_FLAGS)
    goals = np.resize([-1, 0, 1], 600)
    np.save("goals.npy", goals)
    arrays = run_sampling("run", "--conditions goals.npy")
    errors = (arrays["arr_0"] - 10 * goals[:, None]).reshape(-1, 3, 2)
    assert np.abs(errors.mean(0)).max() < 1 and errors.std(0).max() < 2 and errors.std(0).min() > 0.4
    np.testing.assert_array_equal(arrays["arr_1"][:, 0], goals)

    np.save("zeros.npy", np.zeros(600))
    unconditional = run_sampling("run", "--conditions zeros.npy --cfg-scale 0")["arr_0"]
    np.testing.assert_allclose(unconditional.std(0), (200 / 3 + 1) ** 0.5, rtol=0.2)  # all three goals


def test_validation_previews_and_post_training_use_the_conditions():
    write_goals("train.npz", 1200)
    write_goals("validation.npz", 60)
    flags = CONVERGED_RUN_FLAGS, "--max-steps 150 --sample-every 150"
    run_training(biflow, "base", "--model TinyMLP --data-path train.npz --val-path validation.npz", *flags)
    run_training(mixflow, "post", "--init-from base", *flags)
    for name in "base", "post":
        # The minimum is pi/2 times the deviation that the condition leaves: 0.19. Without the condition it is over 0.6.
        assert 0.1 < read_metric(name, "val_loss")[-1] < 0.45
        previews = np.load(f"{name}/samples/0000150.npz")["arr_0"]
        assert np.abs(previews - np.resize([-10, 0, 10], (16, 1))).mean() < 2  # 9 for random goals


def test_samples_follow_a_spatial_condition_of_uint8_images():
    rng = np.random.default_rng(0)
    masks = rng.integers(2, size=(264, 2, 4)).astype(np.float32)
    images = (40 + 160 * masks[..., None]).repeat(3, 3).astype(np.uint8)
    np.savez("train.npz", images[8:], masks[8:])
    np.save("masks.npy", masks[:8])
    flags = "--model TinyDiT --vae none --image-size 2 4 --data-path train.npz --global-batch-size 32 --max-steps 150"
    assert not run_training(biflow, "run", CONVERGED_RUN_FLAGS, flags)["config"]["flip"]
    samples = run_sampling("run", "--conditions masks.npy")["arr_0"]
    assert samples.dtype == np.uint8 and np.abs(samples.astype(int) - images[:8]).mean() < 25  # 80 for random masks


@pytest.mark.parametrize(
    ("model", "shape", "condition_shape"),
    [
        ("TinyDiT", (2, 4, 6), (3,)),
        ("TinyDiT", (2, 4, 6), (4, 6, 3)),
        ("TinyUNet", (2, 5), (1, 5)),
        ("TinyMLP", (2, 3), (4, 3)),
        ("Irregular", (2, 3, 4), (3,)),
    ],
)
def test_conditioned_run_resumes_post_trains_and_is_guided(model, shape, condition_shape):
    write_random_data("train.npz", shape, condition_shape)
    conditions = write_random_data("validation.npz", shape, condition_shape, 3)
    flags = f"--model {model} --data-path train.npz --val-path validation.npz"
    run_training(biflow, "resumed", flags, "--max-steps 2")
    assert_same_state(run_training(biflow, "resumed"), run_training(biflow, "base", flags))
    run_training(mixflow, "post", "--init-from base --sample-every 4")
    assert np.load("post/samples/0000004.npz")["arr_0"].shape == (16, *shape) and read_metric("post", "val_loss")

    net, noise = sample.load_model("post/ema.safetensors"), torch.randn(3, *shape)
    training_conditions = np.load("train.npz")["arr_1"]
    stacked = np.concatenate([conditions, training_conditions])
    stacked = np.moveaxis(stacked, -1, 1) if len(condition_shape) == 3 else stacked
    axes = 0, *range(2, stacked.ndim)
    y = (stacked[:3] - stacked[3:].mean(axes, keepdims=True)) / stacked[3:].std(axes, keepdims=True)
    y = torch.tensor(np.concatenate([y, np.ones_like(y[:, :1])], 1)).float()
    expected = integrate_euler(lambda x, t, y: 3 * net(x, t, y) - 2 * net(x, t, 0 * y), noise, y)
    options = {"conditions": conditions, "noise": noise, "catch_up": False, "output_type": "latent", **FEW_STEPS}
    torch.testing.assert_close(sample.draw(net, cfg_scale=3, **options), expected, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(sample.draw(net, **options), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("method", [biflow, mixflow])
def test_label_dropout_nulls_entire_conditions_and_rows_stay_paired(method, monkeypatch):
    array = np.random.default_rng(0).standard_normal((64, 1, 2, 3))
    np.savez("train.npz", array, 5 * array + 3)
    name = f"{method.__name__}_loss"
    compute_loss, batches = getattr(method, name), []

    def record_batch(net, x0, x1, *arguments, **options):
        batches.append((x1, arguments[1 if method is biflow else 2]))
        return compute_loss(net, x0, x1, *arguments, **options)

    monkeypatch.setattr(method, name, record_batch)
    flags = "--model TinyMLP --data-path train.npz --global-batch-size 128 --grad-accum 2 --label-dropout 0.25"
    run_training(method, "run", flags)
    x1, y = map(torch.cat, zip(*batches[:8], strict=True))
    is_null = (y == 0).flatten(1).all(1)
    assert is_null.float().mean().item() == pytest.approx(0.25, abs=0.06)
    torch.testing.assert_close(y[~is_null], torch.cat([x1, torch.ones_like(x1)], 1)[~is_null])


@pytest.mark.parametrize(
    ("model", "condition_shape", "parent_flags"),
    [("TinyDiT", (3,), "--no-labels"), ("TinyDiT", (1, 4, 4), ""), ("TinyUNet", (1, 4, 4), "")],
)
def test_child_starts_from_the_velocity_of_its_parent(model, condition_shape, parent_flags):
    conditions = write_random_data("train.npz", (2, 4, 4), condition_shape)[:2]
    run_training(mixflow, "parent", f"--model {model} --data-path train.npz --gamma 0", parent_flags)
    run_training(biflow, "child", "--init-from parent --labels --lr 0 --max-steps 1")
    options = {"num_samples": 2, "flow": "v", **FEW_STEPS}
    expected = sample.draw(sample.load_model("parent"), conditions=None if parent_flags else conditions, **options)
    torch.testing.assert_close(sample.draw(sample.load_model("child"), conditions=conditions, **options), expected)


def test_parent_without_the_channels_of_a_spatial_condition_is_rejected():
    write_random_data("train.npz", (2, 4, 4), (1, 4, 4))
    run_training(biflow, "parent", "--model TinyDiT --data-path train.npz --no-labels --max-steps 1")
    assert "condition" in run_expecting_error(biflow.main, build_run_argv("child", "--init-from parent --labels"))


def test_conditions_work_with_a_vae_and_a_grid(tiny_vae):
    np.savez("train.npz", np.stack([make_photo(i, 8) for i in range(8)]), np.linspace(0, 1, 8))
    run_training(biflow, "run", "--model TinyDiT --data-path train.npz --image-size 8 --sample-every 4 --vae", tiny_vae)
    np.save("conditions.npy", [0.0, 0.5, 1.0])
    assert run_sampling("run", "--conditions conditions.npy --cfg-scale 2")["arr_0"].shape == (3, 8, 8, 3)
    sample.main("--ckpt run --conditions conditions.npy --sampling-method euler --num-sampling-steps 2".split())
    assert Path("sample.png").exists() and Path("run/samples/0000004.png").exists()


@pytest.mark.parametrize(
    ("conditions", "flags", "expected_error"),
    [
        (np.zeros((7, 3)), "", "8 rows"),
        (np.zeros((8, 3, 4, 4)), "", "spatial shape (8, 8)"),
        (np.zeros((8, 3)), "--flip", "never flipped"),
        (np.zeros((8, 8, 8, 3), np.uint8), "", "float"),
        (np.zeros((8, 3)), "--val-path other.npz", "condition shapes"),
    ],
)
def test_invalid_training_conditions_are_rejected(conditions, flags, expected_error):
    images = np.stack([make_photo(i, 8) for i in range(8)])
    np.savez("train.npz", images, conditions)
    np.savez("other.npz", images[:4], np.zeros((4, 2)))
    argv = build_run_argv("run", "--model TinyDiT --vae none --image-size 8 --data-path train.npz", flags)
    assert expected_error in run_expecting_error(biflow.main, argv)


def test_other_conditions_of_the_same_images_are_other_data():
    images = np.stack([make_photo(i, 8) for i in range(8)])
    np.savez("train.npz", images, np.arange(8.0))
    run_training(biflow, "run", "--model TinyDiT --vae none --image-size 8 --data-path train.npz --max-steps 1")
    np.savez("train.npz", images, np.arange(8.0)[::-1])
    assert "other data" in run_expecting_error(biflow.main, build_run_argv("run"))


def test_invalid_sampling_conditions_are_rejected(run):
    conditions = write_random_data("train.npz", (2,), (3,))
    run_training(biflow, "run", "--model TinyMLP --data-path train.npz --max-steps 1 --label-dropout 0")
    np.save("valid.npy", conditions)
    np.save("narrow.npy", conditions[:, :2])
    np.save("infinite.npy", np.where(np.arange(12)[:, None] == 5, np.inf, conditions))
    for flags, expected_error in [
        ("", "--conditions"),
        ("--classes 0", "--conditions"),
        ("--conditions narrow.npy", "shape [2]"),
        ("--conditions infinite.npy", "row 5"),
        ("--conditions missing.npy", "missing.npy"),
        ("--conditions train.npz", ".npy"),
        ("--conditions valid.npy --num-samples 5", "for each sample"),
        ("--conditions valid.npy --cfg-scale 2", "--label-dropout 0"),
        (f"--conditions valid.npy --ckpt {run}", "--classes"),
    ]:
        assert expected_error in run_expecting_error(sample.main, "--ckpt run", flags)
    with pytest.raises(UserError, match="shape"):
        sample.draw(sample.load_model("run"), conditions=conditions[0])

    run_sampling("run", "--conditions valid.npy")
    np.save("valid.npy", conditions + 1)
    flags = "--ckpt run --conditions valid.npy --out sampled.npz --sampling-method adams --num-sampling-steps 12"
    assert "another conditions" in run_expecting_error(sample.main, flags)


def test_scalar_condition_does_not_become_the_classes_of_a_parent(run):
    np.savez("ages.npz", np.stack([make_photo(i, 8) for i in range(4)]), np.array([23.0, 31.0, 47.0, 80.0]))
    config = run_training(mixflow, "child", "--init-from", run, "--data-path ages.npz")["config"]
    assert (config["num_classes"], config["condition_shape"]) == (0, [1])


def test_images_are_not_resized_to_a_smaller_spatial_condition():
    np.savez("pairs.npz", np.stack([make_photo(i, 64) for i in range(2)]), np.ones((2, 3, 32, 32)))
    assert "(64, 64)" in run_expecting_error(biflow.main, build_run_argv("out", "--model UNet-S --data-path pairs.npz"))
