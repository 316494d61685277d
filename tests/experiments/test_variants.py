"""The papers' variants and baselines, and the loop that they share."""

from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import assert_same_state, build_argv, build_tiny_run_argv, load_checkpoint, run_expecting_error, train
from torch import nn

import biflow
import mixflow
import sample
from experiments import ddpm, exposure_bias, noise_repeats, shortcut, two_networks
from models import MODELS, DiT
from support import checkpoint
from support.metrics import read_log
from support.solvers import Sampler


def generate_samples(main, *flags):
    name = f"samples-{len(list(Path().glob('samples-*.npz')))}.npz"
    main(build_argv(*flags, "--num-samples 2 --out", name))
    return np.load(name)["arr_0"].astype(float)


class BatchNormNetwork(nn.Module):
    def __init__(self, input_size, in_channels, num_classes, modes):
        super().__init__()
        self.norm = nn.BatchNorm2d(in_channels)
        self.frozen = nn.Parameter(torch.ones(1), requires_grad=False)
        self.inner = MODELS["TinyDiT"](input_size, in_channels, num_classes, modes=modes)

    def forward(self, x, t, y, b=None):
        return self.inner(self.frozen * self.norm(x), t, y, b)


def test_shared_loop_equals_mixflow_with_every_option_and_with_buffers(data, validation_data, monkeypatch):
    monkeypatch.setitem(MODELS, "BatchNorm", BatchNormNetwork)
    flags = "--max-steps 5 --ema-decay 0.2 --weight-decay 0.3 --beta2 0.8 --label-dropout 0.5 --lr-schedule cosine"
    flags += " --model BatchNorm --t-law logit-normal --time-shift 2 --grad-accum 2 --grad-clip 0.1 --eval-every 2"
    flags += f" --sample-every 5 --val-path {validation_data}"
    assert train(mixflow, data, "core", flags, "--gamma 0")["ema"]["norm.num_batches_tracked"] == 10
    exposure_bias.main(["input-perturbation", *build_tiny_run_argv(data, "shared", flags, "--strength 0")])
    assert_same_state("shared", "core")
    expected, actual = ([record["val_loss"] for record in read_log(Path(name))] for name in ("core", "shared"))
    assert actual == expected and len(actual) == 3
    assert Path("shared/samples/0000005.png").read_bytes() == Path("core/samples/0000005.png").read_bytes()


def test_fixed_flags_are_absent_and_help_shows_the_variant_defaults(capsys):
    assert "unrecognized arguments: --time-shift" in run_expecting_error(ddpm.main, "train --time-shift 2")
    assert "[2, 1000]" in run_expecting_error(ddpm.main, "sample --ckpt x --num-sampling-steps", 10**9)
    assert "must be train or sample" in run_expecting_error(ddpm.main, "--model UNet")
    with pytest.raises(SystemExit):
        two_networks.main(build_argv("train --help"))
    text = " ".join(capsys.readouterr().out.split())
    assert "--w-c" in text and "--w-v" not in text and "(default: results/two_networks)" in text


@pytest.mark.parametrize(
    ("module", "train_command", "sample_command"),
    [
        (ddpm, "train", "sample --cfg-scale 2"),
        (two_networks, "train", "sample --cfg-scale 2 --sampling-method euler"),
        (shortcut, "train", "sample"),
        (exposure_bias, "input-perturbation", "time-shift --cfg-scale 2"),
        (noise_repeats, "", ""),
    ],
)
def test_variants_train_on_conditioned_float_arrays(module, train_command, sample_command):
    rng = np.random.default_rng(0)
    np.savez("arrays.npz", 1000 + rng.normal(size=(16, 2, 6)), rng.normal(size=(16, 3)))
    np.save("conditions.npy", np.zeros((2, 3)))
    module.main(
        build_argv(train_command, "--data-path arrays.npz --global-batch-size 8 --max-steps 1 --results-dir out")
    )
    flags = sample_command or "--sampling-method euler", "--ckpt out --conditions conditions.npy --num-sampling-steps 2"
    samples = generate_samples(module.main if sample_command else sample.main, *flags)
    assert samples.shape == (2, 2, 6) and (module is ddpm or abs(samples - 1000).max() < 10)


def test_two_networks_sample_each_flow_from_its_own_network(data):
    two_networks.main(["train", *build_tiny_run_argv(data, "out", "--max-steps 3 --lr 0.1")])
    saved = checkpoint.read_checkpoint(checkpoint.find_checkpoint("out"))
    assert {key.split(".")[0] for key in saved.ema} == {"v", "m"}
    net = checkpoint.restore_model(saved, two_networks.TwoNetworks)
    net.forward = lambda x, t, y, b: (net.m if b[0] else net.v)(x, t, y)
    samples = []
    for flow in "v", "x", "mix":
        expected = sample.draw(net, [0, 1], flow=flow, sampling_method="euler", num_sampling_steps=4)
        flags = "sample --ckpt out --sampling-method euler --num-sampling-steps 4 --classes 0 1 --flow"
        samples.append(generate_samples(two_networks.main, flags, flow))
        assert np.array_equal(samples[-1], np.stack(expected))
    assert len(np.unique(samples, axis=0)) == 3
    assert "experiments.two_networks sample" in run_expecting_error(sample.main, "--ckpt out")
    assert "not trained by python -m experiments.ddpm" in run_expecting_error(ddpm.main, "sample --ckpt out")


def test_variants_reject_unsuitable_networks(data):
    too_narrow = build_tiny_run_argv(data, "two", "--model SiT-T/8")
    assert "too narrow" in run_expecting_error(two_networks.main, ["train", *too_narrow])
    no_trunk = build_tiny_run_argv(data, "repeats", "--model TinyUNet --shared-trunk")
    assert "--shared-trunk is for the transformers" in run_expecting_error(noise_repeats.main, no_trunk)
    np.savez("maps.npz", *np.random.default_rng(0).normal(size=(2, 8, 1, 8, 8)))
    assert "not spatial" in run_expecting_error(ddpm.main, "train --data-path maps.npz --model TinyDiT")


def test_noise_repeats_gives_each_image_four_noises_and_times(data, monkeypatch):
    compute_loss, calls = biflow.biflow_loss, []
    monkeypatch.setattr(biflow, "biflow_loss", lambda *a, **k: calls.append(a[1:5]) or compute_loss(*a, **k))
    train(noise_repeats, data, "out", "--max-steps 1")
    x0, x1, t, y = calls[0]
    assert [len(tensor.unique(dim=0)) for tensor in (x0, x1, t)] == [32, 8, 32]
    assert len(torch.cat([x1.flatten(1), y[:, None]], dim=1).unique(dim=0)) == 8


def test_ddpm_posterior_equals_diffusers():
    from diffusers import DDPMScheduler

    scheduler, (x, noise) = DDPMScheduler(clip_sample=False), torch.randn(2, 1, 3, 4, 4)
    for k in 1, 500, 999:
        mean, log_var = ddpm.compute_posterior(ddpm.get_alpha_bars("cpu"), torch.tensor([k]), x, noise, -1)
        expected = scheduler.step(noise, k, x, torch.Generator().manual_seed(1)).prev_sample
        actual = mean + (log_var / 2).exp() * torch.randn(x.shape, generator=torch.Generator().manual_seed(1))
        torch.testing.assert_close(actual, expected, atol=2e-3, rtol=1e-3)


def test_ddpm_loss_and_sampler_on_exact_predictions():
    (x0, x1), k = torch.randn(2, 3, 1, 4, 4), torch.tensor([1, 400, 999])
    loss = ddpm.compute_ddpm_loss(lambda *_: torch.cat([x0, -torch.ones_like(x0)], 1), x0, x1, k, None)
    assert loss == pytest.approx(0, abs=1e-6)

    def predict_noise(x, k, y):  # the data is N(1, 0.5²)
        alpha_bar = ddpm.get_alpha_bars("cpu")[k.long()].float()[:, None]
        return torch.cat([(1 - alpha_bar) ** 0.5 * (x - alpha_bar**0.5) / (alpha_bar / 4 + 1 - alpha_bar), 0 * x], 1)

    sampler = ddpm.build_sampler(predict_noise, {}, 250)
    x = sampler.solve(sample.guided(sampler.drift, None), torch.randn(4000, 1), lambda: torch.randn(4000, 1))
    assert [x.mean(), x.std()] == pytest.approx([1, 0.5], abs=0.03)


def test_ddpm_guides_the_noise_but_not_the_variance(data, monkeypatch):
    flags = "--max-steps 3 --lr 0.1 --results-dir out"
    ddpm.main(
        build_argv("train --model TinyDiT --vae none --image-size 8 --global-batch-size 8 --data-path", data, flags)
    )
    outputs = []

    def build_recording_sampler(net, metadata):
        return Sampler(net, solve=lambda field, x, _: outputs.append(field(0.5, x).chunk(2, dim=1)) or x)

    monkeypatch.setattr(ddpm, "build_sampler", build_recording_sampler)
    for scale in 1, 4:
        generate_samples(ddpm.main, "sample --ckpt out --cfg-scale", scale)
    (noise, variance), (guided_noise, guided_variance) = outputs
    torch.testing.assert_close(guided_variance, variance)
    assert (guided_noise - noise).abs().max() > 1e-3


def test_exposure_bias_formulas():
    (x0, x1, extra_noise), t = torch.randn(3, 2, 1, 4, 4), torch.tensor([0.3, 0.3])
    expected = (0.3 * x1 + 0.7 * (x0 + extra_noise) - (x1 - x0)).square().mean()
    actual = exposure_bias.compute_perturbed_loss(lambda x, t, y: x, x0, x1, t, None, extra_noise)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(x1 - 0.3 * exposure_bias.scale_epsilon(x0, x1, 0.3, 1.25), (x1 - 0.3 * x0) / 1.25)
    x = x0 / x0.flatten(1).std(1).view(2, 1, 1, 1) * torch.tensor([0.698, 2]).view(2, 1, 1, 1)
    assert exposure_bias.find_shifted_times(x, t, 8).tolist() == pytest.approx([0.302, 0.296])


def test_epsilon_scaling_reduces_to_heun(run):
    flags = "--num-sampling-steps 5 --ckpt", run
    expected = generate_samples(sample.main, *flags, "--sampling-method heun --flow v")
    neutral, scaled = (
        generate_samples(exposure_bias.main, "epsilon-scaling --last-scale 1 --slope", slope, *flags)
        for slope in (0, 0.1)
    )
    assert np.count_nonzero(neutral - expected) <= 1 < np.count_nonzero(scaled - expected)


def test_time_shift_relabels_the_network_and_its_guide_between_the_first_step_and_the_cutoff(run, monkeypatch):
    times, forward = [], DiT.forward
    monkeypatch.setattr(DiT, "forward", lambda net, x, t, *a: times.append(t[0].item()) or forward(net, x, t, *a))
    flags = "time-shift --sampling-method euler --num-sampling-steps 4 --window 20 --cutoff 300 --cfg-scale 2"
    generate_samples(exposure_bias.main, flags, "--ckpt", run, "--guide-ckpt", run)
    # The barely trained network leaves the variance near 1, so the earliest candidate is the closest.
    assert times[::2] == times[1::2] == pytest.approx([0, 0.24, 0.49, 0.75])


def test_input_perturbation_post_trains_a_run_for_sample_py(run):
    exposure_bias.main(build_argv("input-perturbation --init-from", run, "--max-steps 2"))
    config = load_checkpoint("results/input_perturbation")["config"]
    assert (config["method"], config["strength"], config["t_law"]) == ("input_perturbation", 0.15, "uniform")
    flags = "--ckpt results/input_perturbation --sampling-method euler --num-sampling-steps 2"
    assert generate_samples(sample.main, flags).shape == (2, 8, 8, 3)
