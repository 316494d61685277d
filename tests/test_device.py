"""Every script and host on a device, with no download. `make gpu` runs this on a GPU, and the suite on the CPU."""

import importlib
import json
import math
import os
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import build_argv, build_tiny_run_argv, load_checkpoint, make_seeded_weights, run_on_two_ranks, train
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import biflow
import mixflow
import sample
from models import MODELS, DiT, UNet
from support import cli, config, distributed, parallelize
from support.data.loader import open_data
from support.metrics import read_log
from support.run import Run

IS_GPU = os.environ.get("TEST_DEVICE") == "cuda"
requires_gpu = pytest.mark.skipif(not IS_GPU, reason="requires a GPU")


def read_losses(directory, key="loss"):
    return [record[key] for record in read_log(Path(directory)) if key in record]


# ---------------------------------------------------------------------------------------------------------------------
# Compilation and CUDA graphs. These take longest, so they come first.


def predict_modes_separately(net, _, x, t, y):
    return net(x, t, y, torch.zeros_like(y)), net(x, t, y, torch.ones_like(y))


@requires_gpu
@pytest.mark.parametrize(
    "method, build_network, has_two_calls",
    [
        pytest.param(biflow, partial(UNet, (16, 16), 1, (), 0.0), False, id="unet"),
        pytest.param(biflow, partial(UNet, (16,), 1, (), 0.0), True, id="unet-two-calls"),
        pytest.param(mixflow, partial(UNet, (16,), 1, (), 0.1), False, id="unet-dropout"),
        pytest.param(mixflow, partial(DiT, 32, 3, 2, 2), False, id="dit"),
        pytest.param(biflow, partial(DiT, 32, 3, 2, 2), True, id="dit-two-calls"),
    ],
)
def test_cuda_graphs_change_no_gradient_and_no_loss(data, validation_data, monkeypatch, method, build_network, has_two_calls):  # fmt: skip
    """A graph warms up, is recorded, and is then replayed: between validations, previews and saves."""
    monkeypatch.setitem(MODELS, "Network", build_network)
    if has_two_calls:  # before one backward pass
        monkeypatch.setattr(biflow, "predict_both_modes", predict_modes_separately)
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(1) or replay(graph))

    def record_gradients(name, uses_cuda_graphs):
        def initialize(run, model):
            assert run.uses_cuda_graphs  # the default
            run.uses_cuda_graphs = uses_cuda_graphs
            model.load_state_dict(make_seeded_weights(model.state_dict()))  # without zeros, so every gradient matters

        gradients = []
        torch.compiler.reset()
        monkeypatch.setattr(Run, "initialize", initialize)
        flags = "--model Network --compile --precision fp32 --lr 1e-4 --grad-clip 0 --max-steps 8 --log-every 4"
        with register_optimizer_step_pre_hook(lambda opt, *_: gradients.append([p.grad.cpu() for p in opt.param_groups[0]["params"]])):  # fmt: skip
            train(method, data, name, flags, "--eval-every 3 --sample-every 5 --ckpt-every 4 --val-path", validation_data)  # fmt: skip
        assert len(gradients) == 8 and bool(replays) == uses_cuda_graphs
        return gradients

    expected, actual = record_gradients("plain", False), record_gradients("graphs", True)
    for step, (actual_gradients, expected_gradients) in enumerate(zip(actual, expected, strict=True), 1):
        floor = 1e-5 * torch.nn.utils.get_total_norm(expected_gradients)  # a bias before a norm has only rounding error
        for index, (gradient, expected_gradient) in enumerate(zip(actual_gradients, expected_gradients, strict=True)):
            error = (gradient - expected_gradient).norm()
            assert error <= 5e-3 * expected_gradient.norm() + floor, f"step {step}, parameter {index}"
    for key in "loss", "val_loss":
        assert read_losses("graphs", key) == pytest.approx(read_losses("plain", key), rel=1e-4)


@pytest.mark.parametrize(
    "method, flags",
    [
        pytest.param(biflow, "--grad-accum 2", id="dit-accumulation"),
        pytest.param(mixflow, "--model Network", id="unet-cuda-graphs", marks=requires_gpu),
    ],
)
def test_compiled_bf16_follows_float32_and_never_recompiles(data, validation_data, monkeypatch, method, flags):
    monkeypatch.setitem(MODELS, "Network", partial(UNet, (16,), 1, (), 0.0))
    if not IS_GPU:  # trace the same graphs, but skip inductor
        monkeypatch.setattr(torch, "compile", lambda f, options, **rest: torch._dynamo.optimize("eager", **rest)(f))
    iterate_steps = Run.steps

    def iterate_without_recompiling(run):
        steps = iterate_steps(run)
        yield next(steps)
        with torch.compiler.set_stance("fail_on_recompile"):
            yield from steps

    torch.compiler.reset()
    monkeypatch.setattr(Run, "steps", iterate_without_recompiling)
    flags += " --lr 2e-3 --max-steps 8 --log-every 2 --sample-every 4 --eval-every 3"
    train(method, data, "exact", flags, "--precision fp32 --val-path", validation_data)
    train(method, data, "fast", flags, "--precision bf16 --compile --val-path", validation_data)
    assert read_losses("fast") == pytest.approx(read_losses("exact"), rel=0.02)
    assert read_losses("fast") != read_losses("exact")

    net = sample.load_model("fast", device=distributed.get_local_device())
    draw = partial(sample.draw, net, batch_size=4, cfg_scale=1.5, sampling_method="adams", num_sampling_steps=6)
    draw_compiled = partial(draw, precision="auto" if IS_GPU else "bf16", compile=True)
    draw_compiled(num_samples=4)
    with torch.compiler.set_stance("fail_on_recompile"):  # the last batch is short
        actual = np.array(draw_compiled(num_samples=6), float)
    assert np.sqrt(np.mean((actual - np.array(draw(num_samples=6, precision="fp32"))) ** 2)) < 1


@pytest.mark.parametrize(
    "flags, rank_count, device_type, expected",
    [
        ("--compile", 1, "cuda", True),
        ("--compile --grad-accum 2", 1, "cuda", False),
        ("--compile --grad-checkpointing", 1, "cuda", False),
        ("--compile", 2, "cuda", False),
        ("--no-compile", 1, "cuda", False),
        ("--compile", 1, "cpu", False),
    ],
)
def test_cuda_graphs_need_one_plain_pass_on_one_gpu(data, monkeypatch, flags, rank_count, device_type, expected):
    monkeypatch.setattr(parallelize, "find_missing_compiler", lambda _: None)
    with cli.exit_stack:
        argv = build_tiny_run_argv(data, "out", flags)
        run_config = config.resolve_config(mixflow.add_flags(cli.Parser(None)), argv, mixflow.RECIPES)
        loader = open_data(run_config.args, run_config.device)
        monkeypatch.setattr(distributed, "world_size", rank_count)
        monkeypatch.setattr(distributed, "run_on_all_ranks", lambda function: [function()])
        assert Run(replace(run_config, device=torch.device(device_type)), loader).uses_cuda_graphs == expected


# ---------------------------------------------------------------------------------------------------------------------
# No synchronization in a training step or a fixed-step solver

PIXELS = "--model TinyUNet --vae none --image-size 8 --global-batch-size 8 --data-path DATA"
LATENTS = "--model DeepDiT --image-size 8 --vae VAE --global-batch-size 4 --data-path DATA"
CAPTIONS = "--pipeline host --data-path in --image-size 16 --global-batch-size 2 --text-tokens 24"
STEPS = "--num-samples 2 --num-sampling-steps 2"
# The trainer and its sampler. An untrained X-flow ends at a constant, so --tau leaves the last step to V-flow.
JOBS = {
    "biflow": (f"biflow {LATENTS} --shared-trunk --grad-accum 2", f"sample {STEPS} --sampling-method heun --tau 0.25 --cfg-scale 2 --cfg-channels 3"),
    "mixflow": (f"mixflow {PIXELS} --path-type GVP --grad-checkpointing", f"sample {STEPS} --sampling-method sde"),
    "trajectories": ("biflow --model MLP --data-path trajectories.npz --global-batch-size 8", "sample --conditions goals.npy --sampling-method adams --num-sampling-steps 8 --cfg-scale 2 --cfg-interval 0.2 0.8"),
    "super_resolution": ("mixflow --model TinyDiT --data-path super_resolution.npz --global-batch-size 8", "sample --conditions blurred.npy --sampling-method adams --num-sampling-steps 4 --cfg-scale 2"),
    "ddpm": (f"experiments.ddpm train {PIXELS}", f"experiments.ddpm sample {STEPS} --cfg-scale 2"),
    "two_networks": (f"experiments.two_networks train {PIXELS}", f"experiments.two_networks sample {STEPS} --sampling-method euler --tau 0.25"),
    "noise_repeats": (f"experiments.noise_repeats {PIXELS}", f"experiments.exposure_bias epsilon-scaling {STEPS}"),
    "perturbation": (f"experiments.exposure_bias input-perturbation {PIXELS}", f"experiments.exposure_bias time-shift {STEPS}"),
    "shortcut": (f"experiments.shortcut train {PIXELS}", f"experiments.shortcut sample {STEPS}"),
    "repa": (f"experiments.repa {LATENTS} --encoder dinov2", f"sample {STEPS} --sampling-method rk4"),
    "rae": ("experiments.rae train --init-from strong.pt --autoencoder ae --global-batch-size 4 --data-path DATA", f"experiments.rae sample {STEPS} --guide-ckpt weak.pt --cfg-scale 2"),
    "sd3": (f"experiments.text_to_image train {CAPTIONS} --lora-rank 2", None),
    "qwen": (f"experiments.text_to_image train {CAPTIONS} --lora-rank 0", None),
}  # fmt: skip


@pytest.fixture
def run_command(data, tiny_vae, monkeypatch):
    monkeypatch.setitem(MODELS, "DeepDiT", partial(DiT, 32, 8, 2, 2))  # REPA aligns the eighth block

    def run(*parts):
        module, *flags = (str({"DATA": data, "VAE": tiny_vae}.get(word, word)) for word in build_argv(*parts))
        importlib.import_module(module).main(flags)

    return run


def write_inputs(job):
    if job == "trajectories":
        trajectories = torch.randn(20, 2, 8).cumsum(2).numpy()
        np.savez("trajectories.npz", trajectories, trajectories[:, :, -1])
        np.save("goals.npy", trajectories[:2, :, -1])
    if job == "super_resolution":
        fields = torch.randn(20, 1, 4, 8)
        blurred = torch.nn.functional.avg_pool2d(fields, 3, stride=1, padding=1).numpy()
        np.savez("super_resolution.npz", fields.numpy(), blurred)
        np.save("blurred.npy", blurred[:2])
    if job == "repa":
        from transformers import Dinov2Config, Dinov2Model

        Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=2)).save_pretrained("dinov2")
    if job == "rae":
        import tiny_hosts

        tiny_hosts.save_rae_files()
    if job in ("sd3", "qwen"):
        import tiny_hosts

        (tiny_hosts.build_sd3_pipeline if job == "sd3" else tiny_hosts.build_qwen_pipeline)().save_pretrained("host")
        tiny_hosts.write_captioned_images()


class SingleDeviceMode(TorchDispatchMode):
    """Reject an operation on two devices, except a non-blocking copy. Reading a meta tensor's value fails by itself."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        out = op(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves([args, kwargs, out]) if isinstance(leaf, torch.Tensor)]
        if not (kwargs or {}).get("non_blocking"):
            assert len({tensor.device for tensor in tensors if tensor.ndim}) < 2, f"{op} has a tensor on the CPU"
        return out


class CheckCompleted(Exception):
    pass


@contextmanager
def set_sync_debug_mode(mode):
    previous_mode = torch.cuda.get_sync_debug_mode() if IS_GPU else None
    set_mode = torch.cuda.set_sync_debug_mode if IS_GPU else lambda _: None
    set_mode(mode)
    try:
        yield
    finally:
        set_mode(previous_mode)


@contextmanager
def forbid_synchronization(monkeypatch):
    """Check a run's second step, or a sampler's second batch, and stop there. Without a GPU, on the meta device."""
    iterate_steps, sample_batch, autocast = Run.steps, sample.Pipeline.sample_batch, torch.autocast

    def check_second_step(run):
        steps = iterate_steps(run)
        yield next(steps)
        with set_sync_debug_mode("error"), SingleDeviceMode():
            yield next(steps)
            next(steps)
        raise CheckCompleted

    def check_second_batch(*inputs):
        sample_batch(*inputs)
        with set_sync_debug_mode("error"), SingleDeviceMode():
            sample_batch(*inputs)
        raise CheckCompleted

    with monkeypatch.context() as patch, pytest.raises(CheckCompleted):
        patch.setattr(Run, "steps", check_second_step)
        patch.setattr(sample.Pipeline, "sample_batch", check_second_batch)
        if not IS_GPU:
            patch.setattr(distributed, "get_local_device", lambda: torch.device("meta"))
            patch.setattr(torch, "autocast", lambda _, *args, **options: autocast("cpu", *args, **options))
            adam = importlib.import_module("torch.optim.adam")
            patch.setattr(adam, "_device_dtype_check_for_fused", lambda *_, **__: None)
            # These two compute a checksum of the weights, and a meta tensor has no values.
            patch.setattr(sample, "make_protocol", lambda args, *_: {"num_samples": args.num_samples})
            patch.setattr("experiments.common.hub.compare_by_content", lambda *_: {})
        yield


@pytest.mark.filterwarnings("ignore:.*meta parameter")
@pytest.mark.parametrize("job", JOBS)
def test_job_trains_resumes_and_samples_without_synchronizing(job, run_command, monkeypatch):
    trainer, sampler = JOBS[job]
    write_inputs(job)
    for last_step in 1, 2:
        run_command(trainer, "--results-dir out --max-steps", last_step)
    assert [math.isfinite(loss) for loss in read_losses("out")] == [True, True]

    if sampler:
        run_command(sampler, "--ckpt out --out samples.npz")
        first, second = np.load("samples.npz")["arr_0"]
        assert (first != second).any()  # a nearly untrained network leaves most of each sample's noise
        with forbid_synchronization(monkeypatch):
            run_command(sampler, "--ckpt out --out checked.npz")
    else:  # the stock pipeline samples
        Path("prompts.jsonl").write_text('{"prompt": "red"}')
        flags = "--layout geneval --prompts prompts.jsonl --image-size 16 --num-sampling-steps 2 --out images"
        run_command("experiments.text_to_image sample --pipeline host --weights out/export-0000002", flags)
        assert len(list(Path("images/geneval").rglob("*.png"))) == 4
        if not IS_GPU:  # a meta tensor cannot be assigned to a CPU tensor's .data
            monkeypatch.setattr("experiments.text_to_image.training.materialize_module", lambda module, device, **_: module.to(device))  # fmt: skip
    if job == "qwen":  # given a text mask, diffusers' own forward() makes a blocking copy to the device
        from diffusers import QwenImageTransformer2DModel as Transformer

        monkeypatch.setattr(Transformer, "forward", set_sync_debug_mode("default")(Transformer.forward))
    with forbid_synchronization(monkeypatch):
        run_command(trainer, "--results-dir checked --max-steps 9")


@pytest.mark.parametrize(
    "fault, message",
    [
        (lambda t: t + torch.zeros(len(t)), "device"),
        (lambda t: t + float(t[0]), "meta tensor|synchronizing"),
        (lambda t: torch.zeros(len(t)).to(t.device), "on the CPU|synchronizing"),
    ],
)
def test_check_detects_a_cpu_tensor_a_read_and_a_blocking_copy(run_command, monkeypatch, fault, message):
    sample_timesteps, transforms = biflow.sample_timesteps, iter([lambda t: t, fault])
    monkeypatch.setattr(biflow, "sample_timesteps", lambda *args: next(transforms)(sample_timesteps(*args)))
    with pytest.raises((AssertionError, RuntimeError), match=message), forbid_synchronization(monkeypatch):
        run_command("biflow --model MLP --image-size 8 --global-batch-size 8 --data-path DATA")
    assert not IS_GPU or torch.cuda.get_sync_debug_mode() == 0


# ---------------------------------------------------------------------------------------------------------------------
# Resuming, scoring and ranks


def test_resumed_run_follows_the_uninterrupted_one(data):
    train(biflow, data, "uninterrupted", "--max-steps 6 --precision fp32")
    for last_step in 3, 6:
        train(biflow, data, "resumed", "--precision fp32 --max-steps", last_step)
    states = [load_checkpoint(name)["opt"]["state"].values() for name in ("resumed", "uninterrupted")]
    moments = [[parameter_state["exp_avg"] for parameter_state in state] for state in states]
    torch.testing.assert_close(*moments, atol=1e-4, rtol=0.01)  # a GPU's kernels may differ in their last bits
    sample.main(build_argv("--ckpt resumed --num-samples 2 --cfg-scale 2"))  # Dopri5
    assert Path("sample.png").exists()


def test_distance_of_a_set_from_itself_is_zero(data):
    import eval_fid

    write_inputs("repa")
    eval_fid.main(build_argv(data, data, "--features dinov2 --weights dinov2 --json scores.json"))
    assert json.loads(Path("scores.json").read_text())["fd_dinov2"] < 1e-3


@pytest.mark.skipif(not IS_GPU or torch.cuda.device_count() < 2, reason="requires two GPUs")
def test_two_ranks_follow_one(data):
    flags = "--log-every 1 --sample-every 2 --max-steps"
    jobs = [
        ("mixflow", build_tiny_run_argv(data, name, flags, last_step, extra_flags))
        for name, extra_flags in [("ddp", ""), ("fsdp", "--fsdp")]
        for last_step in (2, 3)
    ]
    run_on_two_ranks(*jobs, ("sample", build_argv("--ckpt fsdp --num-samples 3")))
    train(mixflow, data, "one", flags, 3)
    expected = pytest.approx(read_losses("one", "grad_norm"), rel=0.03)
    assert read_losses("ddp", "grad_norm") == expected and read_losses("fsdp", "grad_norm") == expected
    assert Path("sample.png").exists()
