"""REPA, RAE and shortcut models. With MixFlow off, each loss is the host's own, written here in the host's terms."""

import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from helpers import (
    ROOT,
    assert_same_state,
    build_argv,
    build_tiny_run_argv,
    load_checkpoint,
    make_seeded_weights,
    run_expecting_error,
    run_on_two_ranks,
    train,
)
from safetensors.torch import load_file, save_file
from tiny_hosts import save_rae_files
from torch.optim.optimizer import register_optimizer_step_pre_hook

import mixflow
import sample
from experiments import rae, repa, shortcut
from experiments.common.loop import Batch, Networks
from experiments.rae.autoencoder import Autoencoder
from experiments.rae.network import DiTDH
from models import MODELS, SIZES, DiT
from support import checkpoint
from support.metrics import read_log
from support.model_spec import DataSpec
from support.solvers import shift_time

CPU = torch.device("cpu")
RAE_TRAIN = "train --init-from strong.pt --autoencoder ae --global-batch-size 4 --data-path"
RAE_SAMPLE = "sample --num-samples 2 --num-sampling-steps 2 --ckpt"
AUTOENCODER_FILE = "ae/diffusion_pytorch_model.safetensors"


def make_batch(batch_size=8, channels=4, size=8):
    x0, x1 = torch.randn(2, batch_size, channels, size, size)
    return x0, x1, torch.rand(batch_size), torch.randint(2, (batch_size,))


@pytest.fixture
def rae_files():
    save_rae_files()


@pytest.fixture
def check_slowed_inputs(monkeypatch):
    """Assert that the first loss of a run received m <= t, and standard normal noise as x0."""
    calls, compute_loss = [], mixflow.mixflow_loss
    monkeypatch.setattr(mixflow, "mixflow_loss", lambda *a: calls.append(a) or compute_loss(*a))
    yield
    _, x0, _, t, m = calls[0][:5]
    assert (m <= t).all() and (m < t).any()
    assert [x0.mean(), x0.std(), x0.diff().std()] == pytest.approx([0, 1, 2**0.5], abs=0.15)


@pytest.fixture
def parameter_groups():
    """The optimizer's first parameter group at each step."""
    groups = []
    with register_optimizer_step_pre_hook(lambda opt, *_: groups.append(dict(opt.param_groups[0]))):
        yield groups


# ---------------------------------------------------------------------------------------------------------------------
# REPA


def save_encoder(directory):
    from transformers import Dinov2Config, Dinov2Model

    config = Dinov2Config(hidden_size=8, num_hidden_layers=1, num_attention_heads=2, image_size=28)
    Dinov2Model(config).save_pretrained(directory)


@pytest.fixture
def repa_model(monkeypatch):
    """SiT-T/2 with eight blocks, and a small projector."""
    monkeypatch.setattr(repa, "PROJECTOR_SIZE", 16)
    monkeypatch.setitem(SIZES, "T", (16, 8, 2))
    monkeypatch.setitem(MODELS, "SiT-T/2", partial(DiT, 16, 8, 2, 2))


def test_repa_projector_has_the_released_shapes():
    with torch.device("meta"):
        weights = repa.AlignedDiT(768, 1152, 1, 16, 2).state_dict()
    shapes = [weights[f"projectors.0.{index}.weight"].shape for index in (0, 2, 4)]
    assert shapes == [(2048, 1152), (2048, 2048), (768, 2048)]


def test_repa_loss_equals_the_official_one(repa_model):
    official, converted = (repa.AlignedDiT(5, 16, 8, 2, 2, 4, 4, 2, False) for _ in range(2))
    official.load_state_dict(make_seeded_weights(official.state_dict()))  # REPA's network is SiT's, given 1 - t
    torch.save(official.state_dict(), "last.pt")
    converted.load_state_dict(checkpoint.read_checkpoint(Path("last.pt")).ema)

    (noise, images, sigma, y), features, tokens = make_batch(2, size=4), torch.randn(2, 4, 5), []
    official.eval().blocks[7].register_forward_hook(lambda _, __, output: tokens.append(output))
    s = sigma.view(-1, 1, 1, 1)
    denoising = F.mse_loss(official((1 - s) * images + s * noise, sigma, y), noise - images)
    cosine = (F.normalize(features, dim=-1) * F.normalize(official.projectors["0"](tokens[0]), dim=-1)).sum(-1).mean()
    actual = repa.compute_repa_loss(converted, features, 0.5, noise, images, 1 - sigma, 1 - sigma, y)
    torch.testing.assert_close(actual, denoising - 0.5 * cosine)


def test_repa_encodes_the_images_of_the_batch(data, validation_data, repa_model, check_slowed_inputs, monkeypatch):
    encoded, trained, compute_loss = [], [], repa.compute_repa_loss

    class RecordingEncoder(torch.nn.Module):
        size, feature_sizes = 8, {"": 4}

        def extract_tokens(self, pixels):
            encoded.append(pixels / 127.5 - 1)
            return torch.ones(len(pixels), 17, 4)

    monkeypatch.setattr(repa, "DINOv2", lambda *_, **__: RecordingEncoder())
    monkeypatch.setattr(repa, "compute_repa_loss", lambda *a: trained.append(a[4]) or compute_loss(*a))
    flags = "--model SiT-T/2 --grad-accum 2 --sample-every 2 --val-path", validation_data
    for step_count in 1, 2:
        config = train(repa, data, "out", *flags, "--max-steps", step_count)["config"]
    assert len(encoded) == 4
    torch.testing.assert_close(encoded, trained)
    assert "lead" in config and config["grain"] > 0 and read_log(Path("out"))[-1]["val_loss"] > 0
    assert Path("out/samples/0000002.png").exists()
    assert len(sample.draw(sample.load_model("out"), [0], sampling_method="euler", num_sampling_steps=2)) == 1


def test_repa_accepts_a_negative_loss_and_compares_its_encoder_by_content(data, repa_model):
    save_encoder("encoder")
    flags = "--model SiT-T/2 --image-size 4 --global-batch-size 20 --proj-coeff 20 --lr 0.02 --log-every 1"
    train(repa, data, "out", flags, "--max-steps 13 --encoder", Path("encoder").absolute())
    assert max(record["loss"] for record in read_log(Path("out"))[-5:]) < 0
    assert str(Path.cwd()) not in str(checkpoint.read_safetensors(Path("out/ema.safetensors"))["config"])

    Path("encoder").rename("moved")
    save_encoder("encoder")
    assert "--encoder" in run_expecting_error(repa.main, "--results-dir out --max-steps 14")
    repa.main(build_argv("--results-dir out --max-steps 14 --encoder moved"))
    assert load_checkpoint("out")["step"] == 14


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model TinyDiT", "at least 8 blocks"),
        ("--model TinyUNet", "transformer"),
        ("--model SiT-S/2-rotary", "non-rotary"),
        ("--model SiT-S/2 --image-size 8 4", "square images"),
    ],
)
def test_repa_rejects_unsuitable_networks_and_data(data, flags, message):
    assert message in run_expecting_error(repa.main, build_tiny_run_argv(data, "out", flags))


# ---------------------------------------------------------------------------------------------------------------------
# RAE


def test_rae_loss_and_time_grid_equal_the_official_ones():
    noise, latents, u, y = make_batch(2, 768, 16)
    sigma = (6.9282032 * u / (1 + 5.9282032 * u)).view(-1, 1, 1, 1)

    def predict_official(x, sigma):
        return x.sin() + sigma.view(-1, 1, 1, 1)

    expected = F.mse_loss(predict_official((1 - sigma) * latents + sigma * noise, sigma), noise - latents)
    t = shift_time(1 - u, rae.get_time_shift(DataSpec(256, 16, 768)))
    actual = mixflow.mixflow_loss(lambda x, t, y: -predict_official(x, 1 - t), noise, latents, t, t, y)
    torch.testing.assert_close(actual, expected)

    times, sampler = [], rae.build_sampler(None, {}, "euler", 50, 6.9282)
    end_time = sampler.solve(lambda t, x: times.append(t) or 1, torch.zeros(1), None).item()
    assert len(times) == 49 and 1 - end_time == pytest.approx(0.0069, abs=1e-4)


@pytest.mark.parametrize(("sizes", "expected"), [((384, 12, 6), (190, 196)), ((1152, 28, 16), (382, 838))])
def test_dit_dh_has_the_released_tensor_and_parameter_counts(sizes, expected):
    with torch.device("meta"):
        net = DiTDH(16, 768, 1000, *zip(sizes, (2048, 2, 16), strict=True))
    assert (len(net.state_dict()), round(sum(p.numel() for p in net.parameters()) / 1e6)) == expected


def test_rae_from_a_released_name_to_samples(data, rae_files, check_slowed_inputs, monkeypatch):
    import huggingface_hub

    downloads = []
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", lambda *a, revision: downloads.append(a) or "strong.pt")
    flags = RAE_TRAIN, data, "--init-from DiTDH-XL-256 --sample-every 2"
    rae.main(build_argv(*flags, "--results-dir uninterrupted --max-steps 4"))
    rae.main(build_argv(*flags, "--results-dir resumed --max-steps 2"))
    rae.main(build_argv("train --results-dir resumed --max-steps 4"))
    file = "DiTs/Dinov2/wReg_base/ImageNet256/DiTDH-XL/stage2_model.pt"
    assert downloads == [("nyu-visionx/RAE-collections", file)] * 2
    assert_same_state("resumed", "uninterrupted")
    assert Path("resumed/samples/0000004.png").exists()

    rae.main(build_argv(RAE_SAMPLE, "resumed --out plain.npz"))
    rae.main(build_argv(RAE_SAMPLE, "resumed --out guided.npz --guide-ckpt weak.pt --cfg-scale 1.5"))
    plain, guided = (np.load(f"{name}.npz")["arr_0"] for name in ("plain", "guided"))
    assert guided.shape == (2, 8, 8, 3) and not np.array_equal(guided, plain)
    assert "experiments.rae sample" in run_expecting_error(sample.main, "--ckpt resumed")
    assert "needs --init-from" in run_expecting_error(rae.main, "train")


@pytest.mark.parametrize("uses_new_names", [False, True])
def test_rae_autoencoder_loads_with_old_and_new_layer_names(rae_files, uses_new_names):
    weights = make_seeded_weights(load_file(AUTOENCODER_FILE))
    old_names = "attention.query", "attention.key", "attention.value", "output.dense"

    def rename(key):
        for pair in zip(old_names, ("q_proj", "k_proj", "v_proj", "o_proj"), strict=True):
            source, target = pair if uses_new_names else pair[::-1]
            key = key.replace(f".attention.{source}.", f".attention.{target}.") if key.startswith("encoder.") else key
        return key

    stored = {rename(key): value for key, value in weights.items()}
    save_file(stored | {"decoder.decoder_pos_embed": torch.zeros(1)}, AUTOENCODER_FILE)
    model = Autoencoder("ae", CPU, "fp32").model
    del stored[next(key for key in stored if ("q_proj" if uses_new_names else "attention.query") in key)]
    save_file(stored, AUTOENCODER_FILE)
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    message = run_expecting_error(rae.main, RAE_SAMPLE, "strong.pt --autoencoder ae")
    assert "autoencoder ae: the weights do not fit" in message


def test_rae_samples_are_class_balanced_and_truncated(rae_files, monkeypatch):
    latents, decode = [], Autoencoder.decode
    monkeypatch.setattr(Autoencoder, "decode", lambda *a: latents.append(a[1]) or decode(*a))
    rae.main(build_argv(RAE_SAMPLE, "strong.pt --autoencoder ae --num-samples 30 --out samples.npz"))
    pixels, labels = (np.load("samples.npz")[key] for key in ("arr_0", "arr_1"))
    assert np.bincount(labels).tolist() == [10] * 3 and labels.tolist() != [0, 1, 2] * 10
    levels = Autoencoder("ae", CPU, "fp32").model.decode(latents[0]).sample.clamp(0, 1).mul(255).permute(0, 2, 3, 1)
    assert (pixels == levels.floor().numpy()).mean() > 0.999 and (pixels == levels.round().numpy()).mean() < 0.95


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("", (0.4, "beta", 0.25)),
        ("--gamma 0", (0, "logit-normal", 0.25)),
        ("--gamma 0 --t-law uniform --time-shift 2", (0, "uniform", 2)),
    ],
)
def test_rae_recipe_applies_to_released_weights(data, rae_files, parameter_groups, monkeypatch, flags, expected):
    calls, sample_times = [], mixflow.sample_times
    monkeypatch.setattr(mixflow, "sample_times", lambda *a: calls.append((a[1], a[2], a[5])) or sample_times(*a))
    monkeypatch.setattr(rae, "DECAY_STEPS", 2)
    rae.main(build_argv(RAE_TRAIN, data, "--max-steps 1", flags))
    (group,) = parameter_groups
    assert calls == [expected] and load_checkpoint("results/rae")["config"]["ema_decay"] == 0.9995
    assert tuple(group["betas"]) == (0.9, 0.95) and group["lr"] == pytest.approx(0.55 * 2e-4)


def test_rae_validation_is_deterministic_and_shared_files_have_no_local_path(data, validation_data, rae_files):
    rae.main(build_argv(RAE_TRAIN, data, "--max-steps 2 --lr 0 --eval-every 1 --val-path", validation_data))
    first, second = (record["val_loss"] for record in read_log(Path("results/rae")))
    assert first == second > 0
    assert "pass --autoencoder" in run_expecting_error(rae.main, RAE_SAMPLE, "results/rae/ema.safetensors")
    rae.main(build_argv(RAE_SAMPLE, "results/rae --out a.npz"))
    rae.main(build_argv(RAE_SAMPLE, "results/rae/ema.safetensors --autoencoder ae --out b.npz"))
    assert np.array_equal(np.load("a.npz")["arr_0"], np.load("b.npz")["arr_0"])
    for name in "a.npz", "results/rae/ema.safetensors":
        assert bytes(Path.cwd()) not in Path(name).read_bytes()


def test_rae_compares_its_autoencoder_by_content(data, rae_files, monkeypatch):
    rae.main(build_argv(RAE_TRAIN, data, "--max-steps 1"))
    Path("ae").rename("moved")
    save_rae_files()  # other random weights, at the old path
    assert "--autoencoder" in run_expecting_error(rae.main, "train --max-steps 2")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    rae.main(build_argv("train --max-steps 2 --autoencoder=~/moved"))
    assert load_checkpoint("results/rae")["config"]["autoencoder"] == str(Path("moved").resolve())


def test_rae_trains_on_greyscale_images_with_other_classes_and_rejects_float_arrays(rae_files):
    np.savez("grey.npz", np.random.default_rng(0).integers(256, size=(4, 8, 8, 1), dtype=np.uint8), [0, 1, 0, 1])
    rae.main(build_argv(RAE_TRAIN, "grey.npz --max-steps 1 --lr 0"))
    key = "y_embedder.embedding_table.weight"
    assert torch.equal(load_checkpoint("results/rae")["ema"][key], torch.load("strong.pt")["ema"][key][[-1] * 3])
    np.save("floats.npy", np.random.default_rng(0).normal(size=(4, 3, 8, 8)))
    assert "RAE needs images" in run_expecting_error(rae.main, RAE_TRAIN, "floats.npy --results-dir floats")


def test_format_1_rae_run_resumes_with_its_own_t_distribution(rae_files):
    """The fixture was written at commit ec88ac1, by this command with --max-steps 2."""
    fixtures = ROOT / "tests/data/format-1"
    shutil.copytree(fixtures / "rae", "rae")
    flags = "train --init-from start.pt --autoencoder ae --global-batch-size 2 --gamma 0 --results-dir rae --data-path"
    rae.main(build_argv(flags, fixtures / "images.npz", "--max-steps 3"))
    before, after = load_checkpoint(fixtures / "rae"), load_checkpoint("rae")
    assert after["config"]["t_law"] == "beta" and {int(state["step"]) for state in after["opt"]["state"].values()} == {
        3
    }
    torch.testing.assert_close(after["model"], before["model"], atol=3e-4, rtol=0)
    rae.main(build_argv(RAE_SAMPLE, fixtures / "rae", "--out samples.npz"))
    assert np.load("samples.npz")["arr_0"].std() > 0


# ---------------------------------------------------------------------------------------------------------------------
# Shortcut models


def test_shortcut_loss_equals_the_official_one():
    noise, images, _, labels = make_batch(16)
    t, m, level = shortcut.sample_levels(*[torch.rand(16)] * 2)
    level[:2], t[:2], m[:2] = torch.tensor([6, 1]), 0.5, 0.5

    def predict(x, t, y, level, gain=1.0):
        return gain * 3 * x.cos() + (t + y + level / 7).view(-1, 1, 1, 1)

    s, ema = t.view(-1, 1, 1, 1), partial(predict, gain=0.9)
    x, targets = (1 - (1 - 1e-5) * s) * noise + s * images, images - (1 - 1e-5) * noise
    for index, scale in enumerate([1.5, 1]):
        d, row = 2.0 ** -int(level[index]), slice(index, index + 1)

        def predict_guided(x, t, row=row, scale=scale):
            return scale * ema(x, t, labels[row], level[row] + 1) + (1 - scale) * ema(x, t, 9, level[row] + 1)

        a = predict_guided(x[row], t[row])
        targets[row] = ((a + predict_guided((x[row] + a * d / 2).clamp(-4, 4), t[row] + d / 2)) / 2).clamp(-4, 4)
    batch = Batch(noise, images, t, m, labels, torch.ones(16, dtype=torch.bool), null=9)
    y = torch.cat([labels[:2], torch.full((14,), 9)])  # only the flow samples have label dropout
    actual = shortcut.compute_shortcut_loss(Networks(None, predict, ema), batch, level, 1.5)
    torch.testing.assert_close(actual, F.mse_loss(predict(x, t, y, level), targets))


def test_mixflow_changes_only_the_flow_samples_of_a_shortcut_model():
    t, m, level = shortcut.sample_levels(*mixflow.sample_times(8000, 0.8))
    assert torch.equal(t * 2**level, (t * 2**level).round()) and t.max() < 1
    assert set(level[:1000].tolist()) == set(range(7)) and (level[1000:] == 7).all() and torch.equal(t[:1000], m[:1000])
    assert t[1000:].mean() == pytest.approx(2 / 3, abs=0.02) and m[1000:].mean() == pytest.approx(0.4, abs=0.02)


def test_shortcut_recipe_overrides_a_parent_of_another_method_only(
    run, validation_data, check_slowed_inputs, parameter_groups
):
    flags = "train --max-steps 1 --global-batch-size 16 --val-path", validation_data
    shortcut.main(build_argv(*flags, "--results-dir first --ema-decay 0.5 --init-from", run))
    shortcut.main(build_argv(*flags, "--results-dir second --init-from first"))
    assert [group["weight_decay"] for group in parameter_groups] == [0.1, 0.1]
    assert load_checkpoint("second")["config"]["ema_decay"] == 0.5 and read_log(Path("first"))[-1]["val_loss"] > 0
    assert "multiple of 8" in run_expecting_error(shortcut.main, *flags, "--grad-accum 4 --init-from first")


def test_shortcut_model_learns_a_two_point_distribution_in_one_step(monkeypatch):
    """One Euler step of plain flow matching gives the mean, 0."""
    monkeypatch.setattr(shortcut, "FINEST_LEVEL", 3)  # fewer levels to bootstrap through
    monkeypatch.setitem(MODELS, "MLP", partial(MODELS["MLP"].func, 32, 2))
    np.save("points.npy", np.resize([-1.0, 1.0], (64, 1)))
    flags = "--gamma 0 --t-law uniform --max-steps 500 --lr 0.01 --lr-schedule linear --sample-every 0 --num-workers 0"
    shortcut.main(build_argv("train --data-path points.npy", flags))
    flags = "sample --ckpt results/shortcut --num-samples 200 --num-sampling-steps"
    shortcut.main(build_argv(flags, 1))
    samples = np.load("sample.npz")["arr_0"]
    assert np.median(abs(abs(samples) - 1)) < 0.15 and abs(samples.mean()) < 0.25
    assert "must be 1, 2, 4" in run_expecting_error(shortcut.main, flags, 3)
    assert "needs 128 steps" in run_expecting_error(shortcut.main, flags, "4 --cfg-scale 2")


def test_hosts_and_variants_on_two_ranks(data, run, rae_files, tiny_vae):
    save_encoder("encoder")
    weights = make_seeded_weights(MODELS["SiT-T/2"](4, 4, 3, modes=False).state_dict())
    torch.save(weights | {"projectors.0.0.bias": torch.ones(16)}, "last.pt")
    Path("small_repa.py").write_text(  # SiT-T has four blocks
        "from experiments import repa\nrepa.ALIGNED_DEPTH, repa.PROJECTOR_SIZE = 4, 16\nmain = repa.main\n"
    )
    repa_flags = "--init-from last.pt --image-size 8 --global-batch-size 2 --encoder encoder --max-steps 1 --fsdp"
    sde_flags = "--sampling-method sde --num-sampling-steps 2 --cfg-scale 1.8 --cfg-interval 0.3 1"
    shortcut_flags = "--global-batch-size 16 --max-steps 2 --fsdp --init-from"
    run_on_two_ranks(
        ("small_repa", build_argv(repa_flags, "--vae", tiny_vae, "--data-path", data)),
        ("sample", build_argv("--ckpt results/repa --num-samples 2 --out repa.png", sde_flags)),
        ("experiments.rae", build_argv(RAE_TRAIN, data, "--max-steps 2 --fsdp")),
        ("experiments.rae", build_argv(RAE_SAMPLE, "results/rae --out rae.png")),
        ("experiments.shortcut", build_argv("train", shortcut_flags, run)),
        ("experiments.shortcut", build_argv("sample --ckpt results/shortcut --num-samples 2 --out shortcut.png")),
        ("experiments.quick", build_tiny_run_argv(data, "quick", "--model DiT-T/4 --max-steps 2")),
        ("experiments.two_networks", ["train", *build_tiny_run_argv(data, "two_ranks", "--max-steps 2")]),
    )
    assert all(Path(f"{name}.png").exists() for name in ("repa", "rae", "shortcut"))
    assert load_checkpoint("quick")["step"] == load_checkpoint("two_ranks")["step"] == 2
    repa_state = load_checkpoint("results/repa")
    assert 0 < (repa_state["model"]["projectors.0.0.bias"] - 1).abs().max() < 1e-3  # it was loaded, and trained
    assert repa_state["config"]["grad_clip"] == 1
