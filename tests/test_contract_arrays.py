"""Any array: float data of any rank and storage, non-square and greyscale images, and latents, through the scripts."""

import threading
import tracemalloc
from functools import partial
from pathlib import Path

import custom_networks  # noqa: F401
import numpy as np
import psutil
import pytest
import torch
from contract_helpers import CONVERGED_RUN_FLAGS, FEW_STEPS, build_run_argv, read_metric, run_sampling, run_training
from helpers import assert_same_state, make_photo, run_expecting_error
from PIL import Image

import biflow
import mixflow
import sample
from models import MLP, MODELS
from support.data import float_arrays


def make_array(*shape, seed=0):
    """Channel c has the mean 100·c and the standard deviation c + 1."""
    channel = np.arange(shape[1]).reshape(-1, *[1] * (len(shape) - 2))
    return 100 * channel + (channel + 1) * np.random.default_rng(seed).standard_normal(shape)


@pytest.fixture
def training_batches(monkeypatch):
    """The x1 of every call of BiFlow's loss."""
    batches, compute_loss = [], biflow.biflow_loss

    def record_batch(net, x0, x1, *arguments, **options):
        batches.append(x1)
        return compute_loss(net, x0, x1, *arguments, **options)

    monkeypatch.setattr(biflow, "biflow_loss", record_batch)
    return batches


def assert_same_rows(actual, expected):
    """The batches hold each row of `expected` equally often, in any order, and no other row."""
    distances = (
        np.abs(torch.cat(actual).numpy()[:, None] - expected).reshape(-1, len(expected), expected[0].size).max(2)
    )
    assert actual[0].shape[1:] == expected.shape[1:] and distances.min(1).max() < 1e-5
    assert len(set(np.bincount(distances.argmin(1), minlength=len(expected)))) == 1


@pytest.mark.parametrize(
    ("save", "name", "dtype", "order", "offset"),
    [
        (np.save, "data.npy", "<f2", "C", 0),
        (np.save, "data.npy", ">f8", "F", 1e9),
        (np.savez, "data.npz", "<f8", "C", -1e9),
        (np.savez_compressed, "data.npz", ">f4", "F", 1e4),
    ],
)
def test_loss_receives_standardized_rows_from_any_storage(save, name, dtype, order, offset, training_batches):
    array = make_array(8, 3, 4, 6) + offset
    array[:, 1] = 7
    array = array.astype(dtype, order=order)
    save(name, array)
    contents = Path(name).read_bytes()
    config = run_training(biflow, "run", "--model TinyUNet --data-path", name)["config"]

    values = array.astype(np.float64) - array[:1, :, :1, :1]  # exact, so the expected rows have no rounding error
    mean, deviation = values.mean((0, 2, 3), keepdims=True), values.std((0, 2, 3), keepdims=True)
    assert_same_rows(training_batches, (values - mean) / np.where(deviation, deviation, 1))
    assert config["vae"] == "none" and config["vae_shift"][1] == 7 and Path(name).read_bytes() == contents


@pytest.mark.parametrize(
    ("model", "shape"),
    [
        ("TinyMLP", (5,)),
        ("TinyMLP", (2, 3, 5)),
        ("TinyDiT", (3, 6)),
        ("TinyDiT", (2, 4, 6)),
        ("TinyUNet", (2, 7)),
        ("TinyUNet", (5, 5, 3)),
    ],
)
def test_array_trains_resumes_post_trains_and_samples(model, shape):
    np.savez("train.npz", make_array(12, *shape), np.arange(12) % 2)
    np.save("validation.npy", make_array(5, *shape, seed=1))
    flags = f"--model {model} --data-path train.npz --val-path validation.npy --sample-every 2"
    run_training(biflow, "resumed", flags, "--max-steps 1")
    assert_same_state(*(run_training(biflow, name, flags, "--max-steps 2") for name in ("resumed", "base")))
    run_training(mixflow, "post", "--init-from base --max-steps 2 --sample-every 2")

    previews = [np.load(f"{name}/samples/0000002.npz")["arr_0"] for name in ("base", "post")]
    for samples in *previews, run_sampling("post/ema.safetensors", "--num-samples 16 --cfg-scale 2")["arr_0"]:
        assert samples.shape == (16, *shape) and samples.dtype == np.float32
        means = np.moveaxis(samples, 1, 0).reshape(shape[0], -1).mean(1)
        np.testing.assert_allclose(means, 100 * np.arange(shape[0]), atol=10)
    assert all(0.5 < read_metric(name, "val_loss")[-1] < 5 for name in ("base", "post"))  # in standardized units


def test_samples_match_the_distribution_in_the_units_of_the_data(monkeypatch):
    monkeypatch.setitem(MODELS, "MLP", partial(MLP, 64, 3))  # TinyMLP is too shallow for two modes
    rng = np.random.default_rng(0)
    u, v = rng.standard_normal((2, 4096))
    array = np.stack([1e5 + 20 * u, 1e-4 * (0.8 * u + 0.6 * v), rng.choice([-3, 3, 3], 4096) + 0.3 * v, 0 * u + 7], 1)
    np.save("data.npy", array)
    run_training(biflow, "base", "--data-path data.npy", CONVERGED_RUN_FLAGS, "--max-steps 400")
    run_training(mixflow, "post", "--init-from base", CONVERGED_RUN_FLAGS, "--max-steps 100 --lr 2e-3")

    for name in "base", "post":
        samples = run_sampling(name, "--num-samples 1024")["arr_0"].astype(np.float64)
        standardized = (samples - array.mean(0))[:, :3] / array.std(0)[:3]
        np.testing.assert_allclose(standardized.mean(0), 0, atol=0.15)
        np.testing.assert_allclose(np.cov(standardized.T), np.corrcoef(array[:, :3].T), atol=0.2)
        assert np.mean(np.abs(samples[:, 2]) < 1.5) < 0.2  # two modes; a Gaussian has 0.37 of its mass there
        assert np.abs(samples[:, 3] - 7).mean() < 0.1
    drawn = sample.draw(sample.load_model("post"), num_samples=8, sampling_method="adams", num_sampling_steps=12)
    np.testing.assert_allclose(drawn, samples[:8], rtol=1e-3, atol=1e-7)


def test_validation_and_post_training_use_the_statistics_of_the_first_run(training_batches):
    array = make_array(8, 3)
    np.save("first.npy", array)
    np.save("shifted.npy", array + 10)
    run_training(biflow, "base", "--model TinyMLP --data-path first.npy --val-path shifted.npy --lr 0")
    assert read_metric("base", "val_loss")[-1] > 20
    training_batches.clear()
    run_training(biflow, "child", "--init-from base --data-path shifted.npy")
    assert_same_rows(training_batches, (array + 10 - array.mean(0)) / array.std(0))


@pytest.mark.parametrize(("model", "shape"), [("MLP", (4,)), ("MLP", (2, 4)), ("UNet-S", (2, 4, 4))])
def test_default_network_follows_the_rank_of_the_array(model, shape):
    np.save("data.npy", make_array(8, *shape))
    args = biflow.config.resolve_config(
        biflow.add_flags(biflow.Parser(None)), ["--data-path", "data.npy"], biflow.RECIPES
    ).args
    assert (args.model, args.vae, args.flip, args.image_size) == (model, "none", False, None)


@pytest.mark.parametrize(("flag", "key", "value"), [("--data-path", "arr_0", np.nan), ("--val-path", "arr_1", -np.inf)])
def test_non_finite_value_is_rejected_with_its_row_index(flag, key, value, monkeypatch):
    monkeypatch.setattr(float_arrays, "CHUNK_VALUES", 64)  # the row is not in the first chunk
    arrays = {"arr_0": make_array(100, 2, 4), "arr_1": make_array(100, 3)}
    np.savez("finite.npz", **arrays)
    arrays[key][77, 1] = value
    np.savez_compressed("invalid.npz", **arrays)
    argv = build_run_argv("run", "--model TinyMLP --data-path finite.npz", flag, "invalid.npz")
    for _ in range(2):  # the first attempt must not leave a valid cache
        error = run_expecting_error(biflow.main, argv)
        assert f"invalid.npz: {key}" in error and "row 77" in error


@pytest.mark.parametrize(
    ("shape", "flags", "expected_error"),
    [
        ((8, 2, 4, 6), "--flip", "never flipped"),
        ((8, 2, 4, 6), "--image-size 4", "never resized"),
        ((8, 2, 4, 5), "--model TinyDiT", "multiple of the patch size"),
        ((8, 2), "--model TinyUNet", "--model MLP"),
        ((8, 1, 2, 2, 2), "", "(N, C, H, W)"),
        ((0, 2), "", "(N, D)"),
    ],
)
def test_array_is_rejected_rather_than_altered(shape, flags, expected_error):
    np.save("data.npy", make_array(*shape))
    assert expected_error in run_expecting_error(biflow.main, build_run_argv("run", "--data-path data.npy", flags))


def test_other_array_cannot_resume_a_run_and_samples_cannot_be_images():
    np.save("data.npy", make_array(8, 2))
    run_training(biflow, "run", "--model TinyMLP --data-path data.npy --max-steps 1")
    assert ".npz" in run_expecting_error(sample.main, "--ckpt run --out grid.png")
    np.save("data.npy", make_array(8, 2, seed=1))
    assert "other data" in run_expecting_error(biflow.main, build_run_argv("run"))


@pytest.mark.parametrize("model", ["TinyDiT", "TinyUNet"])
def test_non_square_images_keep_their_shape(model, training_batches):
    images = np.stack([make_photo(i, 12)[:4] for i in range(8)])
    np.savez("wide.npz", images)
    run_training(biflow, "base", "--data-path wide.npz --vae none --no-flip --image-size 4 12 --model", model)
    assert_same_rows(training_batches, images.transpose(0, 3, 1, 2) / 127.5 - 1)
    run_training(mixflow, "post", "--init-from base --max-steps 1 --sample-every 1")
    assert run_sampling("post", "--num-samples 2")["arr_0"].shape == (2, 4, 12, 3)
    width, height = Image.open("post/samples/0000001.png").size
    assert width > 2 * height


def test_greyscale_images_have_one_channel_unless_the_parent_has_three(run, training_batches):
    images = np.stack([make_photo(i, 8)[..., 0] for i in range(8)])
    np.savez("grey.npz", images)
    Path("grey").mkdir()
    for index, image in enumerate(images):
        Image.fromarray(image).convert("RGB" if index % 2 else "L").save(f"grey/{index}.png")

    for name, flags, channel_count in [
        ("from-array", "--data-path grey.npz --model TinyDiT --vae none --image-size 8", 1),
        ("from-files", "--data-path grey --model TinyUNet --vae none --image-size 8", 1),
        ("from-colour", f"--data-path grey.npz --init-from {run} --cache-dir cache", 3),
    ]:
        training_batches.clear()
        run_training(biflow, name, flags, "--no-flip --max-steps 1")
        run_training(biflow, name, "--max-steps 2 --sample-every 2")
        assert_same_rows(training_batches, images[:, None].repeat(channel_count, 1) / 127.5 - 1)
        assert run_sampling(name, "--num-samples 2")["arr_0"].shape == (2, 8, 8, channel_count)
        assert (
            sample.draw(sample.load_model(name), num_samples=1, **FEW_STEPS)[0].mode
            == {1: "L", 3: "RGB"}[channel_count]
        )


def test_greyscale_images_are_encoded_as_three_equal_channels(tiny_vae):
    images = np.stack([make_photo(i, 8)[:4, :, :1] for i in range(8)])
    for name, array in ("grey", images), ("colour", images.repeat(3, 3)):
        np.savez(f"{name}.npz", array)
        run_training(
            biflow, name, f"--model TinyDiT --data-path {name}.npz --image-size 4 8 --max-steps 2 --vae", tiny_vae
        )
    assert_same_state("grey", "colour")


def test_latents_are_trained_on_unchanged_and_samples_are_decoded(tiny_vae, training_batches):
    from diffusers import AutoencoderKL

    latents = make_array(8, 4, 2, 4).astype(np.float32) / 100
    np.save("latents.npy", latents)
    run_training(biflow, "base", "--model TinyDiT --data-path latents.npy --vae", tiny_vae)
    assert_same_rows(training_batches, latents)
    run_training(mixflow, "post", "--init-from base --max-steps 1")
    run_training(mixflow, "post", "--max-steps 2 --sample-every 2")
    assert Path("post/samples/0000002.png").exists()

    x = sample.draw(sample.load_model("post"), num_samples=2, output_type="latent", **FEW_STEPS)
    expected = AutoencoderKL.from_pretrained(tiny_vae).decode(x / 0.7 + 0.1).sample.detach().clamp(-1, 1)
    images = run_sampling("post", "--num-samples 2 --sampling-method euler --num-sampling-steps 4")["arr_0"]
    assert images.dtype == np.uint8
    np.testing.assert_allclose(images, 127.5 * (expected.permute(0, 2, 3, 1) + 1), atol=0.51)

    for shape in (8, 3, 2, 4), (8, 4, 8), (8, 4):
        np.save("other.npy", make_array(*shape))
        argv = build_run_argv("other", "--model TinyMLP --data-path other.npy --vae", tiny_vae)
        assert "not latents" in run_expecting_error(biflow.main, argv)


def measure_resident_growth(function):
    """Return how far the resident set, mapped files included, rises during function()."""
    process, finished = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def poll_size():
        while not finished.wait(0.005):
            sizes.append(process.memory_info().rss)

    thread = threading.Thread(target=poll_size)
    thread.start()
    try:
        function()
    finally:
        finished.set()
        thread.join()
    return max(sizes) - sizes[0]


def test_resident_memory_does_not_grow_with_the_file():
    def train_on_zeros(row_count):
        np.lib.format.open_memmap(f"{row_count}.npy", "w+", np.float64, (row_count, 64))  # sparse: it takes no disk
        run_training(biflow, f"run-{row_count}", f"--model TinyMLP --data-path {row_count}.npy --max-steps 8")

    train_on_zeros(2**15)  # one chunk, so that lazy imports and the allocator's pools are not counted
    assert measure_resident_growth(lambda: train_on_zeros(2**20)) < 2**27  # a quarter of the file


def test_compressed_archive_is_streamed_into_the_cache(monkeypatch):
    monkeypatch.setattr(float_arrays, "CHUNK_VALUES", 2**16)
    np.save("small.npy", make_array(8, 2))
    run_training(biflow, "warm-up", "--model TinyMLP --data-path small.npy --max-steps 1")  # for lazy imports
    np.savez_compressed("zeros.npz", np.broadcast_to(0.0, (2**16, 64)))
    tracemalloc.start()
    try:
        run_training(biflow, "run", "--model TinyMLP --data-path zeros.npz --max-steps 1")
        assert tracemalloc.get_traced_memory()[1] < 2**24  # half of the array
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("scale, offset", [(100, 0), (0.01, 0), (1, 50), (2, 1)])
def test_child_keeps_the_standardization_and_rejects_other_units(scale, offset):
    rows = np.random.default_rng(0).standard_normal((64, 2))
    np.save("parent.npy", rows)
    np.save("child.npy", scale * rows + offset)
    parent = run_training(biflow, "parent", "--data-path parent.npy --max-steps 1")
    flags = "--init-from parent --data-path child.npy"
    if scale == 2:
        assert run_training(mixflow, "child", flags)["config"]["vae_scale"] == parent["config"]["vae_scale"]
    else:
        assert "same units" in run_expecting_error(mixflow.main, build_run_argv("child", flags))
