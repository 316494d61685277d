"""docs/changing.md: its diffs apply and its commands run. A copy of a method file is a method of its own."""

import os
import re
import signal
import sys
from contextlib import chdir
from functools import partial
from itertools import count
from pathlib import Path

import custom_networks  # noqa: F401
import numpy as np
import pytest
import torch
from contract_helpers import (
    CONVERGED_RUN_FLAGS,
    DATA_DIFF,
    FEW_STEPS,
    FLAG_DIFF,
    LOSS_DIFF,
    METHOD_DIFF,
    NETWORK_DIFF,
    OPTIMIZER_DIFF,
    POST_TRAINING_DIFF,
    SECTIONS,
    SHORT_RUN_FLAGS,
    apply_diffs,
    build_run_argv,
    integrate_euler,
    read_metric,
    run_sampling,
    run_training,
    write_module,
)
from helpers import assert_same_state, build_argv, build_tiny_run_argv, load_checkpoint, run_expecting_error, train
from PIL import Image

import biflow
import mixflow
import models
import sample
from support.cli import UserError
from support.metrics import read_log

each_method = pytest.mark.parametrize("method", [biflow, mixflow], ids=["biflow", "mixflow"])


@pytest.fixture(autouse=True)
def restore_import_state(monkeypatch):
    """sample.py --method imports a file, and adds its directory to sys.path."""
    monkeypatch.syspath_prepend(".")
    yield
    for name in "myflow", "mypost":
        sys.modules.pop(name, None)


def run_documented_commands(title, training_flags, **modules):
    """Run the section's python commands in this process. `modules` are the scripts that the user has written."""
    modules |= {"biflow": biflow, "mixflow": mixflow, "sample": sample}
    commands = re.findall(r"^python (\w+)\.py (.+)", SECTIONS[title], re.M)
    assert len(commands) >= 2
    for script, flags in commands:
        extra_flags = "--sampling-method adams --num-sampling-steps 8" if script == "sample" else training_flags
        modules[script].main(build_argv(flags, extra_flags))


# ---------------------------------------------------------------------------------------------------------------------
# Data and networks


def test_documented_trajectories_reach_their_goals(monkeypatch):
    monkeypatch.setitem(models.MODELS, "MLP", partial(models.MLP, 32, 2))
    write_module("make_paths", apply_diffs(None, DATA_DIFF))
    run_documented_commands(DATA_DIFF, f"{CONVERGED_RUN_FLAGS} --global-batch-size 64 --max-steps 150 --num-workers 0")
    paths = np.load("planned.npz")["arr_0"]
    assert paths.shape == (2, 2, 16)
    np.testing.assert_allclose(paths[:, :, -1], np.load("goals.npy"), atol=10)  # the goals range from -50 to 50


def test_documented_network_trains_and_samples(monkeypatch):
    edited_models = write_module("edited_models", apply_diffs(models, NETWORK_DIFF))
    monkeypatch.setitem(models.MODELS, "Diffusers", edited_models.MODELS["Diffusers"])
    run_documented_commands(NETWORK_DIFF, f"{SHORT_RUN_FLAGS} --max-steps 1")
    assert Image.open("digits.png").mode == "L"
    monkeypatch.delitem(models.MODELS, "Diffusers")
    assert "add it to models.py" in run_expecting_error(sample.main, "--ckpt results/diffusers")


# ---------------------------------------------------------------------------------------------------------------------
# Methods


@pytest.fixture(scope="module")
def endpoint_run(tmp_path_factory):
    """The documented method and its run, on two classes of Gaussians with the means -3 and 3 and the deviation 1."""
    directory = tmp_path_factory.mktemp("method")
    with chdir(directory):
        for name, row_count in ("train", 2048), ("validation", 64):
            labels = np.arange(row_count) % 2
            noise = np.random.default_rng(row_count).standard_normal((row_count, 2))
            np.savez(f"{name}.npz", 6 * labels[:, None] - 3 + noise, labels)
        myflow = write_module("myflow", apply_diffs(biflow, METHOD_DIFF))
        flags = "--model TinyMLP --data-path train.npz --val-path validation.npz --sample-every 400 --max-steps 400"
        run_training(myflow, "run", CONVERGED_RUN_FLAGS, flags, "--cache-dir", directory / "cache")
    return myflow, directory / "run"


def test_documented_method_trains_post_trains_and_samples(monkeypatch):
    monkeypatch.setitem(models.MODELS, "UNet-S", models.MODELS["TinyMLP"])
    myflow = write_module("myflow", apply_diffs(biflow, METHOD_DIFF))
    mypost = write_module("mypost", apply_diffs(mixflow, POST_TRAINING_DIFF))
    run_documented_commands(METHOD_DIFF, SHORT_RUN_FLAGS, myflow=myflow)
    run_documented_commands(POST_TRAINING_DIFF, SHORT_RUN_FLAGS, mypost=mypost)
    assert sorted(os.listdir("results")) == ["myflow", "mypost"] and Path("myflow.png").exists()
    assert '"method": "mypost"' in Image.open("mypost.png").info["protocol"]
    assert "compute_drift" in run_expecting_error(mixflow.main, "--init-from results/myflow")


def test_previews_and_validation_use_compute_drift(endpoint_run):
    _, run = endpoint_run
    previews = np.load(run / "samples/0000400.npz")["arr_0"]
    assert np.abs(previews - np.resize([-3, 3], (16, 1))).mean() < 1.2
    assert read_metric(run, "val_loss")[-1] == pytest.approx(np.pi / 2 / 10**0.5, rel=0.3)  # the closed-form minimum


@pytest.mark.parametrize("solver", ["dopri5", "adams", "heun", "sde"])
def test_every_kind_of_solver_samples_the_data_by_compute_drift(endpoint_run, solver):
    myflow, run = endpoint_run
    flags = f"--num-samples 512 --classes 0 1 --sampling-method {solver} --num-sampling-steps 40 --method"
    arrays = run_sampling(run, flags, Path(myflow.__file__))
    errors = arrays["arr_0"] - (6 * arrays["arr_1"][:, None] - 3)
    assert abs(errors.mean()) < 0.2 and errors.std() == pytest.approx(1, rel=0.25)


def test_guidance_extrapolates_compute_drift(endpoint_run):
    myflow, run = endpoint_run
    run_training(biflow, "weak", "--model TinyMLP --data-path", run.parent / "train.npz")
    net, weak = sample.load_model(run / "ema.safetensors"), sample.load_model("weak")
    drift, noise, y = partial(myflow.compute_drift, net), torch.randn(2, 2), torch.arange(2)
    options = {"method": myflow, "noise": noise, "cfg_scale": 3, "output_type": "latent", **FEW_STEPS}
    for guide, weak_drift in [
        (None, lambda x, t, y: drift(x, t, torch.full_like(y, 2))),
        (weak, partial(biflow.biflow_drift, weak)),
        (net, drift),
    ]:
        expected = integrate_euler(lambda x, t, y, weak=weak_drift: 3 * drift(x, t, y) - 2 * weak(x, t, y), noise, y)
        torch.testing.assert_close(sample.draw(net, [0, 1], guide=guide, **options), expected, atol=1e-4, rtol=1e-4)


def test_checkpoint_is_rejected_without_its_method_and_never_imports_it(endpoint_run):
    myflow, run = endpoint_run
    Path("myflow.py").write_text("open('imported', 'w').close()")
    write_module("other", Path(myflow.__file__).read_text())
    run_training(biflow, "base", "--model TinyMLP --max-steps 1 --data-path", run.parent / "train.npz")
    for flags in [
        ["--ckpt", run],
        ["--ckpt", run / "ema.safetensors"],
        ["--ckpt", run, "--method other.py"],
        ["--ckpt", run, "--method", Path(biflow.__file__)],
        ["--ckpt base --cfg-scale 2 --guide-ckpt", run],
    ]:
        assert "--method myflow.py" in run_expecting_error(sample.main, build_argv(*flags))
    sys.modules.pop("other")
    for function in sample.draw, sample.build_velocity_field:
        with pytest.raises(UserError, match="method=myflow"):
            function(sample.load_model(run))
    assert not Path("imported").exists()


def test_checkpoint_of_another_method_is_not_sampled_by_compute_drift(endpoint_run, run):
    myflow, _ = endpoint_run
    assert "biflow" in run_expecting_error(sample.main, build_argv("--ckpt", run, "--method", Path(myflow.__file__)))


@each_method
def test_copy_has_its_own_runs_and_starts_from_a_base_run(method, data, capsys):
    source = Path(method.__file__).read_text()
    extra_layer = "        model.projectors = torch.nn.Linear(2, 2)\n    run.initialize("
    myflow = write_module("myflow", source.replace("    run.initialize(", extra_layer))
    base, flags = (
        f"results/{method.__name__}",
        f"{SHORT_RUN_FLAGS} --model TinyDiT --vae none --image-size 8 --data-path",
    )
    method.main(build_argv(flags, data))
    assert f"the method {method.__name__}" in run_expecting_error(myflow.main, build_run_argv(base))

    myflow.main(build_argv(flags, data, f"--init-from {base} --lr 0"))
    assert "new layers: projectors\n" in capsys.readouterr().out
    assert "the method myflow" in run_expecting_error(method.main, build_run_argv("results/myflow"))
    options = {"num_samples": 2, "output_type": "pt", "catch_up": False, **FEW_STEPS}
    torch.testing.assert_close(*(sample.draw(sample.load_model(name), **options) for name in ("results/myflow", base)))


# ---------------------------------------------------------------------------------------------------------------------
# Smaller edits


def hook_training_calls(hook):
    """In this context, hook(n, output) follows the network's nth call with gradients, and may replace its output."""
    call_indices = count(1)

    def call_hook(module, _, output):
        return hook(next(call_indices), output) if isinstance(module, models.DiT) and output.requires_grad else None

    return torch.nn.modules.module.register_module_forward_hook(call_hook)


def assert_resumes_after_sigterm(edited, data, flags=""):
    """A run that gets the signal during a step saves that step, and then resumes to the uninterrupted result."""

    def send_sigterm(call_index, _):
        if call_index == 2:
            assert callable(signal.getsignal(signal.SIGTERM))  # otherwise it would terminate pytest
            os.kill(os.getpid(), signal.SIGTERM)

    with hook_training_calls(send_sigterm), pytest.raises(SystemExit) as stop:
        train(edited, data, "resumed", "--max-steps 6", flags)
    assert stop.value.code == 128 + signal.SIGTERM and load_checkpoint("resumed")["step"] < 6
    assert_same_state(*(train(edited, data, name, "--max-steps 6", flags) for name in ("resumed", "uninterrupted")))


def flatten_weights(checkpoint):
    return torch.nn.utils.parameters_to_vector(checkpoint["model"].values())


@each_method
def test_another_optimizer(method, data):
    edited = write_module(method.__name__, apply_diffs(method, OPTIMIZER_DIFF))
    assert_resumes_after_sigterm(edited, data)
    assert {key for state in load_checkpoint("resumed")["opt"]["state"].values() for key in state} == {
        "momentum_buffer"
    }

    with hook_training_calls(lambda call_index, output: output * torch.nan if call_index == 3 else None):
        train(edited, data, "nan", "--max-steps 4 --ckpt-every 1")
    before, skipped, after = (load_checkpoint(f"nan/checkpoints/000000{step}.pt") for step in (2, 3, 4))
    torch.testing.assert_close(*([item["model"], item["opt"]["state"]] for item in (before, skipped)), rtol=0, atol=0)
    assert after["opt"]["skipped"] == 1 and flatten_weights(after).isfinite().all()
    assert not flatten_weights(after).equal(flatten_weights(skipped))

    error = run_expecting_error(method.main, build_tiny_run_argv(data, "resumed", "--max-steps 7"))
    assert "the optimizer was SGD and is now AdamW" in error


@each_method
def test_new_flag_on_a_run_that_began_without_it(method, data, capsys):
    edited = write_module(method.__name__, apply_diffs(method, FLAG_DIFF))
    for name in "resumed", "uninterrupted", "disabled":
        train(method, data, name, "--max-steps 2")
    baseline = train(method, data, "baseline", "--max-steps 6")
    assert_same_state(train(edited, data, "disabled", "--max-steps 6"), baseline)
    error = run_expecting_error(edited.main, build_tiny_run_argv(data, "disabled", "--max-steps 7 --antithetic"))
    assert "--antithetic was False and is now True" in error

    train(edited, data, "resumed", "--max-steps 3 --antithetic")
    assert "from step 3: --antithetic True is new" in capsys.readouterr().out
    assert read_log(Path("resumed"))[-1]["changed"] == ["--antithetic True is new"]
    assert_resumes_after_sigterm(edited, data, "--antithetic")
    assert not flatten_weights(load_checkpoint("resumed")).equal(flatten_weights(baseline))


def test_resuming_keeps_an_edited_hyperparameter_of_the_optimizer(data):
    train(mixflow, data, "run", "--max-steps 2")
    edited = write_module("mixflow", apply_diffs(mixflow).replace("betas=(0.9,", "betas=(0.0,"))
    state = train(edited, data, "run", "--max-steps 3 --grad-clip 0")["opt"]["state"]
    norm = torch.nn.utils.get_total_norm([moments["exp_avg"] for moments in state.values()])
    assert norm.item() == pytest.approx(read_metric("run", "grad_norm")[-1])  # the last gradient alone


@each_method
def test_another_loss_term(method, data):
    assert_resumes_after_sigterm(write_module("edited", apply_diffs(method, LOSS_DIFF)), data, "--log-every 1")
    baseline = train(method, data, "baseline", "--max-steps 6 --log-every 1")
    assert not flatten_weights(load_checkpoint("resumed")).equal(flatten_weights(baseline))
    record, baseline_record = (read_log(Path(name))[0] for name in ("resumed", "baseline"))
    assert record["loss"] == pytest.approx(baseline_record["loss"] + 0.1 * record["edge"]) and record["edge"] > 0.1


def test_parameter_outside_the_model_is_rejected(data):
    source = apply_diffs(biflow).replace("AdamW(weights,", "AdamW([*weights, torch.nn.Parameter(torch.ones(1))],")
    assert "a part of the model" in run_expecting_error(
        write_module("edited", source).main, build_tiny_run_argv(data, "run")
    )


@each_method
def test_evaluation_blocks_are_optional(method, data):
    source, block_count = re.subn(r"^ {8}if run\.counter\..*\n( {12}.*\n)+", "", apply_diffs(method), flags=re.M)
    assert block_count >= 2 and not re.search(r"run\.(counter|validate|preview)", source)
    assert_resumes_after_sigterm(write_module("edited", source), data)
    assert '"catch_up": true' not in str(run_sampling("resumed", "--num-samples 1")["protocol"])
