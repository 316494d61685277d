"""Latents, and the autoencoders that --vae accepts."""

import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_argv, build_tiny_run_argv, make_photo, run_expecting_error, train, write_image_directory
from PIL import Image

import biflow
import sample
from support.checkpoint import find_checkpoint
from support.cli import UserError
from support.data.vae import VAE, convert_to_uint8, resolve_vae_name

SAMPLE_FLAGS = "--ckpt out --out samples.npz --num-samples 1 --sampling-method euler --num-sampling-steps 1"


def copy_vae(source, name="vae", **config_changes):
    directory = shutil.copytree(source, Path(name).resolve())
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config_changes))
    return directory


def read_moments(loader):
    """Return the first image's (unflipped and flipped, mean and standard deviation, c, h, w)."""
    return torch.from_numpy(loader.dataset.samples.rows[[0]][0]).float()


def test_cache_holds_posteriors_of_both_flips_and_batches_sample_them(tiny_vae, open_loader):
    from diffusers import AutoencoderKL

    x = torch.tensor(make_photo(0, 8)).permute(2, 0, 1)[None] / 127.5 - 1
    posterior = AutoencoderKL.from_pretrained(tiny_vae).encode(torch.cat([x, x.flip(-1)])).latent_dist
    expected = torch.stack([(posterior.mean - 0.1) * 0.7, posterior.std * 0.7], dim=1).detach()
    loader = open_loader(write_image_directory("in", ["a.png"]), "--global-batch-size 4000 --vae", tiny_vae)
    torch.testing.assert_close(read_moments(loader), expected, atol=1e-3, rtol=1e-3)
    ((_, x1, y),) = loader.batches(1)
    assert not y.any()
    flips = loader.get_step_indices(1)[1]
    for is_flipped in 0, 1:
        samples = x1[flips == is_flipped]
        torch.testing.assert_close(
            torch.stack([samples.mean(0), samples.std(0)]), expected[is_flipped], atol=0.08, rtol=0
        )


def test_pretrained_vae_reconstructs_photograph(open_loader):
    loader = open_loader(write_image_directory("in", ["a.png"], size=64), "--vae ema --image-size 64")
    moments = read_moments(loader)
    assert loader.space.vae_scale == 0.18215 and moments.shape == (2, 2, 4, 8, 8)
    unflipped, flipped = convert_to_uint8(loader.vae.decode(moments[:, 0], loader.space)).astype(float)
    errors = [np.abs(image - make_photo(0, 64)).mean() for image in (unflipped, np.fliplr(flipped), flipped)]
    assert max(errors[:2]) < 16 and errors[2] > 20


def test_per_channel_statistics_are_applied(tiny_vae, open_loader):
    mean, std = torch.tensor([[1.0, -2, 0, 3], [2, 0.5, 1, 4]])
    vae = copy_vae(tiny_vae, latents_mean=mean.tolist(), latents_std=std.tolist())
    write_image_directory("in", ["a.png"])
    plain, per_channel = (open_loader("in", "--vae", name) for name in (tiny_vae, vae))
    plain_latents, latents = read_moments(plain)[:, 0], read_moments(per_channel)[:, 0]
    expected = (plain_latents / 0.7 + 0.1 - mean.view(4, 1, 1)) * 0.7 / std.view(4, 1, 1)
    torch.testing.assert_close(latents, expected, atol=5e-3, rtol=1e-3)
    images = per_channel.vae.decode(latents, per_channel.space), plain.vae.decode(plain_latents, plain.space)
    torch.testing.assert_close(*images, atol=0.016, rtol=0)
    for step_count in 1, 2:
        checkpoint = train(biflow, "in", "out", "--vae", vae, "--max-steps", step_count)
        assert checkpoint["config"]["vae_shift"] == mean.tolist()
    sample.main(build_argv(SAMPLE_FLAGS))

    checkpoint["config"] |= {"vae_scale": 0.7, "vae_shift": 0.1}  # as the first release, which ignored them, saved it
    torch.save(checkpoint, find_checkpoint("out"))
    resumed = open_loader("in", "--vae", vae)
    assert resumed.space.vae_scale == 0.7 and torch.equal(read_moments(resumed), read_moments(plain))


@pytest.mark.parametrize(
    "config_changes, flags, expected",
    [
        ({"_class_name": "AutoencoderDC"}, "", "is AutoencoderDC"),
        ({"layers_per_block": 2}, "", "lacks the weights"),
        ({"latents_mean": [0, 1]}, "", "needs 4 values"),
        ({}, "--image-size 7", "multiple of 2"),
    ],
)
def test_unusable_vae_is_rejected(data, tiny_vae, config_changes, flags, expected):
    argv = build_tiny_run_argv(data, "out", flags, "--vae", copy_vae(tiny_vae, **config_changes))
    assert expected in run_expecting_error(biflow.main, argv)


def test_hub_name_and_pipeline_directory_resolve(tiny_vae):
    assert resolve_vae_name("stabilityai/sd-vae-ft-ema") == "stabilityai/sd-vae-ft-ema"
    assert str(copy_vae(tiny_vae, "pipeline/vae")) == resolve_vae_name("pipeline")
    with pytest.raises(UserError, match="does not exist"):
        resolve_vae_name("pipeline/missing")  # a mistyped local path is not a Hub name


def test_run_resumes_with_touched_vae_and_rejects_other_weights(tiny_vae, data):
    flags = "--vae", copy_vae(tiny_vae), "--max-steps"
    train(biflow, data, "out", *flags, 1)
    (path,) = Path("vae").glob("*.safetensors")
    os.utime(path, (0, 0))
    assert train(biflow, data, "out", *flags, 2)["step"] == 2
    path.write_bytes(path.read_bytes()[:-4] + struct.pack("<f", 0.5))
    assert "--vae has other weights" in run_expecting_error(biflow.main, build_tiny_run_argv(data, "out", *flags, 3))


def test_decoder_must_have_latent_space_of_model(tiny_vae, data):
    config = train(biflow, data, "out", "--max-steps 1 --vae", tiny_vae)["config"]
    assert [config[key] for key in ("vae", "vae_scale", "vae_shift")] == [str(tiny_vae), 0.7, 0.1]
    for vae in "none", copy_vae(tiny_vae, "rescaled", scaling_factor=0.2):
        assert "--vae" in run_expecting_error(sample.main, SAMPLE_FLAGS, "--vae", vae)
    sample.main(build_argv(SAMPLE_FLAGS, "--vae", copy_vae(tiny_vae)))
    assert np.load("samples.npz")["arr_0"].shape == (1, 8, 8, 3)


@pytest.mark.parametrize("force_upcast", [False, True])
def test_force_upcast_disables_fp16(tiny_vae, force_upcast):
    directory = copy_vae(tiny_vae, force_upcast=force_upcast)
    space = VAE(str(directory), torch.device("cpu"), "fp32").describe(8)
    output_dtypes = set()

    def record_dtype(module, inputs, output):
        if isinstance(module, torch.nn.Conv2d):
            output_dtypes.add(output.dtype)

    for name, x in ("encode", torch.zeros(1, 3, 8, 8, dtype=torch.uint8)), ("decode", torch.zeros(1, 4, 4, 4)):
        output_dtypes.clear()
        with torch.nn.modules.module.register_module_forward_hook(record_dtype):
            getattr(VAE(str(directory), torch.device("cpu"), "fp16"), name)(x, space)
        assert (torch.float16 in output_dtypes) != force_upcast


def test_single_channel_vae_trains_and_samples_greyscale_images(tiny_vae, data):
    from diffusers import AutoencoderKL

    config = AutoencoderKL.load_config(tiny_vae) | {"in_channels": 1, "out_channels": 1}
    AutoencoderKL.from_config(config).save_pretrained("vae")
    Path("in").mkdir()
    Image.fromarray(make_photo(0, 8)).convert("L").save("in/a.png")
    train(biflow, "in", "out", "--vae vae --max-steps 1 --sample-every 1")
    sample.main(build_argv(SAMPLE_FLAGS))
    assert np.load("samples.npz")["arr_0"].shape == (1, 8, 8, 1) and Path("out/samples/0000001.png").exists()
    assert "one channel" in run_expecting_error(biflow.main, build_tiny_run_argv(data, "colour", "--vae vae"))


def test_pixels_are_rounded_unless_truncation_is_requested():
    x = 0.999 * torch.tensor([-1, 0.005, 1]).view(1, 3, 1, 1)
    assert convert_to_uint8(x).ravel().tolist() == [0, 128, 255]
    assert convert_to_uint8(x, truncate=True).ravel().tolist() == [0, 128, 254]
