"""Any network: modules that share no code with ours train, average, resume, post-train, shard and sample."""

import copy
from functools import partial
from pathlib import Path

import custom_networks
import numpy as np
import pytest
import torch
from contract_helpers import (
    CONVERGED_RUN_FLAGS,
    FEW_STEPS,
    FLAG_DIFF,
    LOSS_DIFF,
    OPTIMIZER_DIFF,
    apply_diffs,
    build_run_argv,
    integrate_euler,
    read_metric,
    run_training,
    write_module,
)
from helpers import assert_same_state, load_checkpoint, run_on_two_ranks, write_image_directory
from torch import nn

import biflow
import mixflow
import sample
from models import MODELS
from support.run import Run

each_network = pytest.mark.parametrize("model", ["Irregular", "TinyDiffusers"])


@pytest.fixture(autouse=True)
def write_arrays(isolate_test):
    rng = np.random.default_rng(0)
    np.savez("train.npz", rng.standard_normal((12, 2, 4, 4)), np.arange(12) % 3)
    np.savez("validation.npz", rng.standard_normal((3, 2, 4, 4)), np.arange(3))


@pytest.fixture
def runs(monkeypatch):
    """Each Run of this process. Its `initial_model` is a copy of the network before the first step."""
    runs, keep = [], Run.keep

    def record_run(self, *optimizers, **objects):
        keep(self, *optimizers, **objects)
        self.initial_model = copy.deepcopy(objects["model"]).eval()
        runs.append(self)

    monkeypatch.setattr(Run, "keep", record_run)
    return runs


def assert_same_velocity(actual, expected):
    x, t, y = torch.randn(4, 2, 4, 4), torch.rand(4), torch.arange(4)
    torch.testing.assert_close(actual(x, t, y), expected(x, t, y))


@each_network
def test_network_resumes_post_trains_and_samples(model, runs):
    flags = f"--model {model} --data-path train.npz"
    run_training(biflow, "resumed", flags, "--max-steps 1")
    assert_same_state(*(run_training(biflow, name, flags, "--max-steps 2") for name in ("resumed", "base")))
    ema = runs[-1].state.ema

    noise, y = torch.randn(3, 2, 4, 4), torch.arange(3)
    expected = integrate_euler(lambda x, t, y: 2 * ema(x, t, y) - ema(x, t, torch.full_like(y, 3)), noise, y)
    for name in "base", "base/ema.safetensors":
        net = sample.load_model(name)
        actual = sample.draw(net, [0, 1, 2], noise=noise, cfg_scale=2, flow="v", output_type="latent", **FEW_STEPS)
        torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)

    # Another seed constructs other random buffers, which the parent's must replace.
    run_training(
        mixflow, "post", "--init-from base/ema.safetensors --data-path train.npz --global-seed 1 --max-steps 1"
    )
    assert_same_velocity(runs[-1].initial_model, ema)
    run_training(mixflow, "post", "--max-steps 2")
    assert_same_velocity(sample.load_model("post/ema.safetensors"), runs[-1].state.ema)


def test_ema_averages_parameters_and_copies_buffers(runs):
    run_training(
        biflow, "run", "--model Irregular --data-path train.npz --ckpt-every 1 --weight-decay 0.1 --ema-decay 0.2"
    )
    initial, final = runs[0].initial_model.state_dict(), load_checkpoint("run")
    parameter_names = dict(runs[0].initial_model.named_parameters(remove_duplicate=False)).keys()
    expected = dict(initial)
    for step in range(1, 5):
        decay = min(0.2, step / (step + 9))
        for key, value in load_checkpoint(f"run/checkpoints/{step:07d}.pt")["model"].items():
            expected[key] = decay * expected[key] + (1 - decay) * value if key in parameter_names else value
    torch.testing.assert_close(final["ema"], expected)

    unchanged_layers = {key.rpartition(".")[0] or key for key in initial if final["ema"][key].equal(initial[key])}
    assert unchanged_layers == {"permutation", "frozen", "layers.5", "projectors.0"}
    net = sample.load_model("run/ema.safetensors")
    assert net.tied.weight is net.layers[0].weight and final["ema"]["call_count"] == 4


def test_validation_loss_of_a_batch_norm_ema_is_close_to_that_of_the_live_network(runs):
    rng = np.random.default_rng(0)
    for name in "train", "validation":
        np.save(f"{name}.npy", rng.choice([-1.0, 1.0], (512, 1)) + 0.1 * rng.standard_normal((512, 4)))
    run_training(biflow, "run", "--model Vector --data-path train.npy --val-path validation.npy", CONVERGED_RUN_FLAGS)
    batch = runs[0].data.validation_data.get_fixed_batch(np.arange(512))
    both = partial(biflow.predict_both_modes, runs[0].state.model.train(), False)  # with a training batch's statistics
    live_loss = biflow.biflow_loss(None, *batch, both=both)[1]["v"].item()
    assert live_loss < 1 and read_metric("run", "val_loss")[-1] == pytest.approx(live_loss, rel=0.1)  # untrained: 2


def test_biflow_starts_from_a_network_without_modes_and_reports_the_new_layer(runs, capsys):
    run_training(mixflow, "parent", "--model Irregular --data-path train.npz")
    run_training(biflow, "child", "--init-from parent --max-steps 1")
    assert "new layers: b_embedder\n" in capsys.readouterr().out
    assert_same_velocity(runs[1].initial_model, runs[0].state.ema)


@pytest.mark.parametrize("name", ["step", "spec", "flags", "network"])
def test_layer_may_have_the_name_of_an_attribute_that_the_sampler_uses(name, monkeypatch, runs):
    class NamedLayerNetwork(nn.Module):
        def __init__(self, input_size, in_channels, num_classes, modes):
            super().__init__()
            self.add_module(name, nn.Conv2d(in_channels, in_channels, 1))

        def forward(self, x, t, y, b=None):
            return getattr(self, name)(x)

    monkeypatch.setitem(MODELS, "Named", NamedLayerNetwork)
    run_training(mixflow, "run", "--model Named --data-path train.npz --max-steps 1 --gamma 0")
    noise = torch.randn(2, 2, 4, 4)
    actual = sample.draw(sample.load_model("run"), noise=noise, output_type="latent", **FEW_STEPS)
    torch.testing.assert_close(actual, integrate_euler(runs[0].state.ema, noise, None))


@pytest.mark.parametrize("initial_cache", [None, torch.ones(1)], ids=["allocated", "resized"])
def test_buffer_may_be_allocated_during_training(initial_cache, monkeypatch, runs):
    class CachingNetwork(nn.Conv2d):
        def __init__(self, input_size, in_channels, num_classes, modes):
            super().__init__(in_channels, in_channels, 1)
            self.register_buffer("cache", initial_cache, persistent=False)

        def forward(self, x, t, y, b=None):
            if self.cache is None or len(self.cache) < x.shape[-1]:
                self.cache = torch.arange(x.shape[-1]).cos()
            return super().forward(x * self.cache)

    monkeypatch.setitem(MODELS, "Caching", CachingNetwork)
    flags = "--model Caching --data-path train.npz"
    run_training(biflow, "resumed", flags, "--max-steps 2")
    assert_same_state(run_training(biflow, "resumed"), run_training(biflow, "run", flags))
    assert_same_velocity(sample.load_model("run/ema.safetensors"), runs[-1].state.ema)


def test_other_classes_are_reported_as_matched_by_index(capsys):
    write_image_directory("first", ["cat/1.png", "dog/2.png"])
    write_image_directory("second", ["dog/1.png", "fox/2.png"])
    run_training(biflow, "parent", "--model Irregular --data-path first --vae none --image-size 8 --max-steps 1")
    run_training(biflow, "child", "--init-from parent --data-path second --max-steps 1")
    assert "by index" in capsys.readouterr().out


@each_network
def test_compilation_and_recomputation_do_not_change_the_result(model, monkeypatch):
    monkeypatch.setattr(torch, "compile", custom_networks.compile_without_inductor)
    flags = f"--model {model} --data-path train.npz --max-steps 2"
    expected = run_training(biflow, "eager", flags)
    custom_networks.traced_graphs.clear()
    assert_same_state(run_training(biflow, "compiled", flags, "--compile"), expected)
    assert custom_networks.traced_graphs
    recomputed = run_training(biflow, "recomputed", flags, "--grad-checkpointing")
    torch.testing.assert_close(recomputed["opt"]["state"], expected["opt"]["state"], rtol=0, atol=0)
    if model == "Irregular":  # tracing is slow, and this does not depend on the network
        net = sample.load_model("compiled")
        torch.testing.assert_close(*(sample.draw(net, [0], compile=flag, **FEW_STEPS) for flag in (True, False)))
    torch.compiler.reset()


def test_networks_conditions_and_edits_on_two_ranks():
    """Two ranks see the micro-batches of one process with --grad-accum 2, so batch norm and dropout agree with it."""
    rng = np.random.default_rng(0)
    np.savez("conditioned.npz", rng.standard_normal((12, 2, 4, 4)), rng.standard_normal((12, 1, 4, 4)))
    edited = write_module("edited", apply_diffs(mixflow, OPTIMIZER_DIFF, FLAG_DIFF, LOSS_DIFF))
    evaluated = "--data-path train.npz --val-path validation.npz --sample-every 3"
    configurations = {
        "irregular": (biflow, f"--model Irregular {evaluated}"),
        "diffusers": (biflow, "--model TinyDiffusers --data-path train.npz"),
        "edited": (edited, "--model Irregular --data-path conditioned.npz --antithetic --grad-clip 1"),
    }
    jobs = [("custom_networks", [])]

    def add_job(name, variant, flags):
        method, common_flags = configurations[name]
        argv = build_run_argv(f"{name}-{variant}", common_flags, "--max-steps 3 --log-every 1", flags)
        jobs.append((method.__name__, argv))

    for name, (method, flags) in configurations.items():
        run_training(method, name, flags, "--max-steps 3 --log-every 1 --grad-accum 2")
        for variant, flags in ("ddp", ""), ("fsdp", "--fsdp"), ("bf16", "--fsdp --precision bf16"):
            add_job(name, variant, flags)
    for variant, flags in ("ddp", ""), ("fsdp", "--fsdp"):
        add_job("irregular", f"{variant}-resumed", f"{flags} --max-steps 1")
        add_job("irregular", f"{variant}-resumed", flags)
        add_job("irregular", f"{variant}-compiled", f"{flags} --compile")
    jobs.append(("mixflow", build_run_argv("post", "--init-from irregular-ddp --fsdp --max-steps 1 --log-every 1")))
    run_on_two_ranks(*jobs)

    for name in configurations:
        for variant, tolerance in ("ddp", 1e-4), ("fsdp", 1e-4), ("bf16", 0.05):
            for metric in "loss", "grad_norm":
                expected = pytest.approx(read_metric(name, metric), rel=tolerance)
                assert read_metric(f"{name}-{variant}", metric) == expected, (name, variant, metric)
    for variant in "ddp", "fsdp":
        assert_same_state(f"irregular-{variant}-resumed", f"irregular-{variant}")
        assert_same_state(f"irregular-{variant}-compiled", f"irregular-{variant}")
    assert_same_state("irregular-fsdp", "irregular-ddp", atol=1e-4, rtol=1e-4)
    assert read_metric("irregular-fsdp", "val_loss") == pytest.approx(
        read_metric("irregular-ddp", "val_loss"), rel=1e-4
    )
    assert_same_velocity(sample.load_model("irregular-fsdp/ema.safetensors"), sample.load_model("irregular-fsdp"))
    assert Path("irregular-fsdp/samples/0000003.npz").exists()
    run_training(mixflow, "post-one-rank", "--init-from irregular-ddp --grad-accum 2 --max-steps 1 --log-every 1")
    assert read_metric("post", "loss") == pytest.approx(read_metric("post-one-rank", "loss"), rel=1e-4)


def test_tensor_attribute_and_resized_persistent_buffer_are_restored(monkeypatch, runs):
    class StatefulNetwork(nn.Conv2d):
        def __init__(self, input_size, in_channels, num_classes, modes):
            super().__init__(in_channels, in_channels, 1)
            self.frequency = torch.randn(())
            self.register_buffer("table", torch.zeros(0))

        def forward(self, x, t, y, b=None):
            if not len(self.table):
                self.table = torch.randn(x.shape[-1])
            return super().forward((self.frequency * x).sin() * self.table)

    monkeypatch.setitem(MODELS, "Stateful", StatefulNetwork)
    flags = "--model Stateful --data-path train.npz"
    run_training(biflow, "resumed", flags, "--max-steps 2")
    assert_same_state(run_training(biflow, "resumed"), run_training(biflow, "run", flags))
    samples = [sample.draw(sample.load_model(name), **FEW_STEPS) for name in ("run", "resumed/ema.safetensors")]
    assert torch.equal(*samples)
