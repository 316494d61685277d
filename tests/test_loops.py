"""Both training loops against a plain reference and against exact answers. Injected faults test those checks."""

import signal
from functools import cache
from pathlib import Path
from statistics import NormalDist
from types import ModuleType, SimpleNamespace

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
    make_photo,
    run_expecting_error,
    run_on_two_ranks,
    train,
    write_image_directory,
)
from PIL import Image
from torch import nn

import biflow
import mixflow
import sample
from models import MODELS
from support import solvers
from support.data.images import make_grid
from support.data.loader import get_epoch_order
from support.distributed import seed_torch
from support.metrics import read_log

METHODS = {"biflow": biflow, "mixflow": mixflow}


class PlainNetwork(nn.Module):
    """No weight starts at zero, so every input affects the first step. The buffer does not depend on the batching."""

    def __init__(self, input_size, in_channels, num_classes, modes):
        super().__init__()
        size = in_channels * input_size**2
        self.label_count = num_classes + 1
        hidden = [nn.Linear(size + 2 + self.label_count, 48), nn.SiLU(), nn.Linear(48, 48), nn.SiLU()]
        self.layers = nn.Sequential(*hidden, nn.Linear(48, 48), nn.SiLU(), nn.Linear(48, size))
        self.register_buffer("max_input", torch.zeros(()))

    def forward(self, x, t, y, b=None):
        if torch.is_grad_enabled() and self.training:
            self.max_input.clamp_(min=x.max())
        b = torch.zeros_like(t) if b is None else b
        inputs = [3 * x.flatten(1), 6 * t[:, None] - 3, 3 * b[:, None], 3 * F.one_hot(y, self.label_count)]
        return self.layers(torch.cat(inputs, dim=1)).view_as(x)


@pytest.fixture
def plain_network(monkeypatch):
    monkeypatch.setitem(MODELS, "TinyDiT", PlainNetwork)
    monkeypatch.setitem(MODELS, "UNet-S", PlainNetwork)


def load_images(path):
    arrays = np.load(path)
    return torch.from_numpy(arrays["arr_0"]).permute(0, 3, 1, 2) / 127.5 - 1, torch.from_numpy(arrays["arr_1"])


def expand_time(t):
    return t[:, None, None, None]


# ---------------------------------------------------------------------------------------------------------------------
# A few steps, against a reference. It takes only the seeds, the data order and the previews' solver from support/.

STEP_COUNT = 6
BATCH_SIZE = 16
# The expected defaults, which are never passed as flags: the papers' values, and UNet-S's recipe.
DEFAULTS = {"weight_decay": 0, "beta2": 0.999, "ema_decay": 0.9999, "label_dropout": 0.1, "lr_schedule": "constant"}
DEFAULTS |= {"time_shift": 1, "lr": 1e-3, "grad_clip": 1, "t_law": None, "w_v": 1, "w_x": 1, "w_c": 0.1}
DEFAULTS |= {"time_weight": False, "gamma": 0.2, "m_law": "slowed", "path_type": "Linear", "target_at": "m"}


def shift_time(t, shift):
    """SD3's formula, which is defined on the noise level."""
    noise_level = 1 - t
    return 1 - shift * noise_level / (1 + (shift - 1) * noise_level)


def apply_inverse_cdf(uniform, distribution):
    if distribution == "logit-normal":
        return torch.distributions.Normal(0, 1).icdf(uniform).sigmoid()
    return uniform.sqrt() if distribution == "beta" else uniform


def interpolate(x0, x1, t, path_type="Linear"):
    """Return the point at time t, and its velocity."""
    if path_type == "Linear":
        return torch.lerp(x0, x1, expand_time(t)), x1 - x0
    angle = expand_time(t) * torch.pi / 2
    return angle.sin() * x1 + angle.cos() * x0, torch.pi / 2 * (angle.cos() * x1 - angle.sin() * x0)


def drop_labels(y, fraction):
    return torch.where(torch.rand(BATCH_SIZE) < fraction, 3, y)


def compute_biflow_loss(net, x0, x1, y, args):
    t = shift_time(apply_inverse_cdf(torch.rand(BATCH_SIZE), args.t_law), args.time_shift)
    y = drop_labels(y, args.label_dropout)
    x, target = interpolate(x0, x1, t)
    v, endpoint = (net(x, t, y, torch.full_like(y, b)) for b in (0, 1))
    endpoint_loss = ((expand_time(t) + 0.5 if args.time_weight else 1) * (endpoint - x1) ** 2).mean()
    consistency_loss = F.mse_loss(endpoint, x + expand_time(1 - t) * v)
    return args.w_v * F.mse_loss(v, target) + args.w_x * endpoint_loss + args.w_c * consistency_loss


def compute_mixflow_loss(net, x0, x1, y, args):
    t_uniform, m_uniform = torch.rand(2, BATCH_SIZE)
    t = apply_inverse_cdf(t_uniform, args.t_law or "beta")
    m = torch.lerp(t, (1 - args.gamma) * t, m_uniform) if args.m_law == "slowed" else m_uniform
    t, m = (shift_time(time, args.time_shift) for time in (t, m))
    x, _ = interpolate(x0, x1, m, args.path_type)
    _, target = interpolate(x0, x1, t if args.target_at == "t" else m, args.path_type)
    return F.mse_loss(net(x, t, drop_labels(y, args.label_dropout)), target)


def list_learning_rates(args):
    """Two steps of warm-up, then four of the schedule."""
    factors = {"constant": [1, 1, 1, 1], "linear": [1, 0.75, 0.5, 0.25], "cosine": [1, 0.8535534, 0.5, 0.1464466]}
    return [args.lr * factor for factor in (0.5, 1, *factors[args.lr_schedule])]


@torch.no_grad()
def compute_val_loss(net, x1, y, path_type="Linear"):
    """Each image has its own noise and time, which depend on its index alone."""
    x0 = np.stack([np.random.default_rng(index).standard_normal(x1.shape[1:], np.float32) for index in range(len(x1))])
    t = torch.tensor([(index + 1) * (5**0.5 - 1) / 2 % 1 for index in range(len(x1))])
    x, target = interpolate(torch.from_numpy(x0), x1, t, path_type)
    return F.mse_loss(net(x, t, y), target).item()


@cache
def train_reference(name, data, validation_data, **options):
    """Return the model, its EMA and the log."""
    args = SimpleNamespace(**DEFAULTS | options)
    images, labels = load_images(data)
    order = np.concatenate([get_epoch_order(0, epoch, len(images))[0] for epoch in range(STEP_COUNT)])
    seed_torch(0)
    net = PlainNetwork(8, 3, 3, True)
    ema = PlainNetwork(8, 3, 3, True).eval().requires_grad_(False)
    ema.load_state_dict(net.state_dict())
    optimizer = torch.optim.AdamW(net.parameters(), betas=(0.9, args.beta2), weight_decay=args.weight_decay)
    compute_loss = {"biflow": compute_biflow_loss, "mixflow": compute_mixflow_loss}[name]
    log = []
    for step, learning_rate in enumerate(list_learning_rates(args), 1):
        seed_torch(0, step)
        indices = order[(step - 1) * BATCH_SIZE : step * BATCH_SIZE]
        loss = compute_loss(net, torch.randn(BATCH_SIZE, 3, 8, 8), images[indices], labels[indices], args)
        optimizer.zero_grad()
        loss.backward()
        gradient_norm = nn.utils.clip_grad_norm_(net.parameters(), args.grad_clip or torch.inf)
        optimizer.param_groups[0]["lr"] = learning_rate
        optimizer.step()
        decay = min(args.ema_decay, step / (step + 9))
        for ema_parameter, parameter in zip(ema.parameters(), net.parameters(), strict=True):
            ema_parameter.copy_(decay * ema_parameter + (1 - decay) * parameter.detach())
        log.append({"loss": loss.item(), "grad_norm": gradient_norm.item(), "lr": learning_rate})
    ema.max_input.copy_(net.max_input)
    log[-1]["val_loss"] = compute_val_loss(ema, *load_images(validation_data), args.path_type)
    return net, ema, log


def make_reference_field(net, tau, lead=0):
    """Return dx/dt as a function of (t, x), for the classes in turn."""

    def compute_velocity(t, x):
        y = torch.arange(len(x)) % 3
        out = net(x, torch.full((len(x),), min(1.0, t / (1 - lead))), y, torch.full_like(y, int(t <= tau)))
        return (out - x) / (1 - t) if t <= tau else out

    return compute_velocity


def convert_to_pixels(x):
    return (127.5 * (x.clamp(-1, 1) + 1)).round().byte().permute(0, 2, 3, 1).numpy()


@pytest.fixture(scope="module")
def cache_directory(tmp_path_factory):
    return tmp_path_factory.mktemp("cache")


@pytest.fixture
def check_against_reference(data, validation_data, cache_directory, plain_network):
    """A function that trains and samples with a method's module. A failed assertion names the output that differs."""

    def check_method(name, method, options):
        argv = build_argv(
            "--model UNet-S --image-size 8 --no-flip --grad-accum 2 --warmup-steps 2 --log-every 1 --num-workers 0",
            f"--max-steps {STEP_COUNT} --sample-every {STEP_COUNT} --global-batch-size {BATCH_SIZE} --results-dir out",
            *("--data-path", data, "--val-path", validation_data, "--cache-dir", cache_directory),
            *(f"--{key.replace('_', '-')} {'' if value is True else value}" for key, value in options.items()),
        )
        net, ema, log = train_reference(name, data, validation_data, **options)
        method.main(argv)
        for record, expected in zip(read_log(Path("out")), log, strict=True):
            assert {key: record[key] for key in expected} == pytest.approx(expected, rel=1e-5), "log"
        state = load_checkpoint("out")
        for key, network in ("model", net), ("ema", ema):
            error = torch.cat([(state[key][name] - value).flatten() for name, value in network.named_parameters()])
            assert error.abs().mean() < 1e-7, key  # the mean, since Adam magnifies the rounding of a tiny gradient
            assert state[key]["max_input"].item() == pytest.approx(network.max_input.item()), "buffer"

        tau = 0.5 if name == "biflow" and options.get("w_x") != 0 else -1
        noise = torch.randn(16, 3, 8, 8, generator=torch.Generator().manual_seed(0))
        field = make_reference_field(ema, tau, state["config"].get("lead") or 0)
        x = solvers.integrate_adams(field, noise, solvers.make_adams_grid(16, jump_times=[tau]), [tau])
        preview = np.asarray(Image.open(f"out/samples/{STEP_COUNT:07d}.png"), int)
        assert np.abs(preview - make_grid(convert_to_pixels(x))).max() <= 1, "preview"

        flags = "--num-samples 3 --label-order in-turn --sampling-method euler --num-sampling-steps 5 --no-catch-up"
        sample.main(build_argv("--ckpt out --out out.npz", flags))
        x = sample.make_noise_source(0, range(3), (3, 8, 8), torch.device("cpu"))()
        for step in range(5):
            x = x + make_reference_field(ema, tau)(step / 5, x) / 5
        assert np.abs(np.load("out.npz")["arr_0"].astype(int) - convert_to_pixels(x)).max() <= 1, "samples"

    return check_method


# Options that act on different parts of a step share a run.
COMMON_OPTIONS = [
    {},
    {"ema_decay": 0.2, "weight_decay": 0.5, "lr_schedule": "linear", "t_law": "logit-normal", "grad_clip": 0},
    {"beta2": 0.5, "label_dropout": 0.6, "lr_schedule": "cosine", "time_shift": 3, "lr": 0.01, "grad_clip": 0.05},
]
METHOD_OPTIONS = {
    "biflow": [{"w_v": 0.5, "w_x": 2, "w_c": 1, "time_weight": True}, {"w_x": 0, "w_c": 0}],
    "mixflow": [
        {"gamma": 0, "t_law": "uniform"},
        {"path_type": "GVP", "gamma": 0.8},
        {"path_type": "GVP", "target_at": "t", "m_law": "uniform"},
    ],
}


@pytest.mark.parametrize(
    "name, options", [(name, options) for name in METHODS for options in COMMON_OPTIONS + METHOD_OPTIONS[name]], ids=str
)
def test_training_options_match_the_reference(name, options, check_against_reference):
    check_against_reference(name, METHODS[name], options)


@pytest.mark.parametrize("name", METHODS)
def test_ema_reaches_the_papers_decay_late_in_a_run(name, data, plain_network):
    state = train(METHODS[name], data, "out", "--max-steps 1")
    state["ema"] = {key: torch.zeros_like(value) for key, value in state["ema"].items()}
    torch.save(state | {"step": 10**6}, "out/checkpoints/1000000.pt")
    state = train(METHODS[name], data, "out", "--max-steps 1000001")
    expected = {key: value if key == "max_input" else value / 1e4 for key, value in state["model"].items()}
    torch.testing.assert_close(state["ema"], expected, rtol=1e-5, atol=0)


# ---------------------------------------------------------------------------------------------------------------------
# A complete run, against the exact answer. An image is one grey pixel, from an even mixture of three Gaussians.

MEANS = torch.tensor([-0.6, 0.0, 0.6])
DEVIATION = 0.1
COMPONENTS = {0: [0, 2], 1: [1], 2: [0, 1, 2]}  # the Gaussians of each class. The last label is the null class.
ERROR_LIMITS = {"velocity": 0.1, "null class": 0.1, "endpoint": 0.04, "samples": 0.04}


def get_normal_quantiles(count):
    return torch.tensor([NormalDist().inv_cdf((index + 0.5) / count) for index in range(count)])


def compute_exact_velocity(x, t, label, gamma=0.0):
    """The minimiser of MixFlow's loss: the mean velocity of all paths that are at x at a time in [(1-gamma)·t, t]."""
    m = t * (1 - gamma * (torch.arange(100)[:, None] + 0.5) / 100)  # (time, 1)
    means = MEANS[COMPONENTS[label]]
    variance = (m * DEVIATION) ** 2 + (1 - m) ** 2
    offset = x[:, None, None] - m * means  # (x, time, Gaussian)
    velocity = means + (m * DEVIATION**2 - (1 - m)) / variance * offset
    log_density = -(offset**2) / (2 * variance) - variance.log() / 2
    return (log_density.flatten(1).softmax(1) * velocity.flatten(1)).sum(1)


def measure_errors(name, method):
    """Train, and return the largest error of each kind: RMS for fields, and the Wasserstein distance for samples."""
    pixels = 127.5 * (1 + MEANS[:, None] + DEVIATION * get_normal_quantiles(500))
    np.savez("mixture.npz", pixels.round().byte().reshape(-1, 1, 1, 1), np.repeat([0, 1, 0], 500))
    gamma = 0.8 if name == "mixflow" else 0
    flags = "--image-size 1 --global-batch-size 512 --max-steps 1000 --lr 0.02 --lr-schedule cosine --beta2 0.95"
    train(method, "mixture.npz", "out", flags, "--label-dropout 0.3", f"--gamma {gamma}" if gamma else "")
    net = sample.load_model("out").requires_grad_(False)
    errors = {}

    def record_error(kind, error):
        errors[kind] = max(errors.get(kind, 0), float(error))

    for label, components in COMPONENTS.items():
        for t in 0.1, 0.4, 0.7:
            m = t * (1 - gamma / 2)
            x = (m * MEANS[components, None] + (1 - m) * get_normal_quantiles(30)).flatten()  # typical training inputs
            inputs = expand_time(x), torch.full_like(x, t), torch.full((len(x),), label)
            expected = compute_exact_velocity(x, t, label, gamma)
            record_error(
                "null class" if label == 2 else "velocity", F.mse_loss(net(*inputs).flatten(), expected).sqrt()
            )
            if name == "biflow":
                endpoint = net(*inputs, torch.ones_like(x)).flatten()
                record_error("endpoint", F.mse_loss(endpoint, x + (1 - t) * expected).sqrt())

    # BiFlow's default sampler must reproduce the data. MixFlow's published one must reproduce the exact field's samples.
    flags = "--no-catch-up --sampling-method euler --num-sampling-steps 20" if gamma else ""
    sample.main(
        build_argv("--ckpt out --out out.npz --num-samples 3000 --per-proc-batch-size 3000 --classes 0 1", flags)
    )
    samples, labels = load_images("out.npz")
    for label in 0, 1:
        x = (
            MEANS[COMPONENTS[label], None] + DEVIATION * get_normal_quantiles(1500 // len(COMPONENTS[label]))
        ).flatten()
        if gamma:
            x = get_normal_quantiles(1500)
            for step in range(20):
                x = x + compute_exact_velocity(x, step / 20, label, gamma) / 20
        record_error("samples", (samples[labels == label].flatten().sort().values - x.sort().values).abs().mean())
    return errors


@pytest.mark.parametrize("name", METHODS)
def test_run_learns_and_samples_the_exact_answer(name, plain_network):
    errors = measure_errors(name, METHODS[name])
    assert all(error < ERROR_LIMITS[kind] for kind, error in errors.items()), errors


# ---------------------------------------------------------------------------------------------------------------------
# Injected faults: a substring of a method file, its replacement, and the first output that must then differ

COMMON_FAULTS = {
    "noise and data swapped": ("x0[batch_slice], x1,", "x1, x0[batch_slice],", "log"),
    "noise from the wrong slice": ("x0[batch_slice]", "x0[: len(y)]", "log"),
    "times from the wrong slice": (" t[batch_slice]", " t[: len(y)]", "log"),
    "labels never dropped": ("< args.label_dropout", "< 0", "log"),
    "labels always dropped": ("< args.label_dropout", "< 1", "log"),
    "labels dropped to class 0": (", data.num_classes)", ", 0)", "log"),
    "labels of other images": ("y.masked_fill", "y.roll(1).masked_fill", "log"),
    "time shift inverted": ("    run = Run(", "    args.time_shift = 1 / args.time_shift\n    run = Run(", "log"),
    "learning rate not set": ('group["lr"] =', "_ =", "log"),
    "learning rate one step late": ("learning_rate(step, run", "learning_rate(step - 1, run", "log"),
    "loss not averaged over micro-batches": ("loss / args.grad_accum", "loss", "log"),
    "no gradient clipping": ("if args.grad_clip:", "if False:", "log"),
    "no zero_grad": ("opt.zero_grad()", "pass", "log"),
    "no weight decay": ("=args.weight_decay", "=0", "log"),
    "EMA never updated": ("weights, 1 - decay)", "weights, 0.0)", "log"),
    "EMA decay inverted": ("weights, 1 - decay)", "weights, decay)", "log"),
    "EMA operands swapped": ("(ema_parameters, weights,", "(weights, ema_parameters,", "log"),
    "EMA without warm-up": ("step / (step + 9)", "1", "log"),
    "EMA buffers never updated": ("copy_buffers(model, ema)", "pass", "buffer"),
    "EMA buffers averaged": (
        "copy_buffers(model, ema)",
        "torch._foreach_lerp_(list(ema.buffers()), list(model.buffers()), 1 - decay)",
        "buffer",
    ),
    "val_loss from the live weights": ("= resolve_sampler(globals(), ema", "= resolve_sampler(globals(), model", "log"),
    "previews from the live weights": (
        "(resolve_sampler(globals(), ema",
        "(resolve_sampler(globals(), model",
        "preview",
    ),
}
FAULTS = {
    "biflow": COMMON_FAULTS | {
        "w_v and w_x swapped": ("*inputs, args.w_v, args.w_x", "*inputs, args.w_x, args.w_v", "log"),
        "w_x and w_c swapped": ("args.w_x, args.w_c, args.time", "args.w_c, args.w_x, args.time", "log"),
        "modes swapped": ("net(*inputs, b)", "net(*inputs, 1 - b)", "log"),
        "val_loss from X-flow": ('flow="v" if "v" in flows else "x"', 'flow="x"', "log"),
        "previews from V-flow": ("ema, run.metadata))", 'ema, run.metadata, flow="v"))', "preview"),
        "wrong default tau": ('"mix": 0.5', '"mix": 0.3', "preview"),
        "wrong default of --tau": ('default=TAU["mix"]', "default=0.3", "samples"),
        "wrong mode in sampling": ("(t <= tau).long()", "(t > tau).long()", "log"),
    },
    "mixflow": COMMON_FAULTS | {
        "t and m swapped": ("t[batch_slice], m[batch_slice]", "m[batch_slice], t[batch_slice]", "log"),
        "m equals t": ("m[batch_slice]", "t[batch_slice]", "log"),
        "m not shifted": ("m / (shift - (shift - 1) * m)", "m", "log"),
        "gamma ignored": ("sample_times(batch_size, args.gamma", "sample_times(batch_size, 0.8", "log"),
    },
}  # fmt: skip


def inject_fault(name, fault, monkeypatch):
    """Return a copy of a method's module with the fault, or with none. sample.py uses the copy too."""
    path = ROOT / f"{name}.py"
    source = path.read_text("utf-8")
    if fault:
        original, replacement, _ = FAULTS[name][fault]
        assert source.count(original) == 1, f"{name}.py has changed: update the fault {fault!r}"
        source = source.replace(original, replacement)
    method = ModuleType(name)
    method.__file__ = str(path)
    exec(source, vars(method))
    monkeypatch.setattr(sample, name, method)
    return method


@pytest.mark.parametrize("name, fault", [(name, fault) for name in METHODS for fault in (None, *FAULTS[name])])
def test_reference_detects_an_injected_fault(name, fault, check_against_reference, monkeypatch):
    method = inject_fault(name, fault, monkeypatch)
    options = {"lr": 0.01, "time_shift": 3, "weight_decay": 0.5, "grad_clip": 0.05}
    options["w_x" if name == "biflow" else "gamma"] = 0.4
    if fault is None:  # the control
        check_against_reference(name, method, options)
        return
    with pytest.raises(AssertionError, match=f"^{FAULTS[name][fault][2]}\n"):
        check_against_reference(name, method, options)


@pytest.mark.parametrize("name, fault", [("biflow", "noise and data swapped"), ("mixflow", "t and m swapped")])
def test_exact_answer_detects_an_injected_fault(name, fault, plain_network, monkeypatch):
    errors = measure_errors(name, inject_fault(name, fault, monkeypatch))
    assert errors["velocity"] > 3 * ERROR_LIMITS["velocity"] and errors["samples"] > 2 * ERROR_LIMITS["samples"]


# ---------------------------------------------------------------------------------------------------------------------
# val_loss


def read_val_losses(directory):
    return {record["step"]: record["val_loss"] for record in read_log(Path(directory)) if "val_loss" in record}


def test_val_loss_depends_on_the_ema_alone(run, validation_data):
    expected = compute_val_loss(sample.load_model(run), *load_images(validation_data))

    def build_job_argv(directory, flags=""):
        return build_argv(
            "--init-from", run, "--val-path", validation_data, "--lr 0 --max-steps 1 --results-dir", directory, flags
        )

    biflow.main(build_job_argv("biflow"))
    mixflow.main(build_job_argv("mixflow"))
    mixflow.main(
        build_job_argv("other", "--global-seed 5 --global-batch-size 4 --grad-accum 2 --time-shift 3 --label-dropout 1")
    )
    # The last batch has one image, so one rank has none.
    run_on_two_ranks(("biflow", build_job_argv("ddp")), ("mixflow", build_job_argv("fsdp", "--fsdp")))
    for directory in "biflow", "mixflow", "other", "ddp", "fsdp":
        assert read_val_losses(directory) == {1: pytest.approx(expected, rel=1e-5)}, directory


def test_val_loss_of_the_endpoint_baseline_uses_the_implied_velocity(data, validation_data, plain_network):
    train(biflow, data, "out", "--w-v 0 --w-c 0 --max-steps 2 --val-path", validation_data)
    net = sample.load_model("out")

    def compute_velocity(x, t, y):
        return (net(x, t, y, torch.ones_like(y)) - x) / expand_time(1 - t)

    expected = compute_val_loss(compute_velocity, *load_images(validation_data))
    assert read_val_losses("out") == {2: pytest.approx(expected, rel=1e-5)}


def test_validation_classes_are_matched_by_name(plain_network):
    write_image_directory("images", ["cat/a.png", "dog/a.png", "fox/a.png"])
    x1 = torch.from_numpy(np.stack([make_photo(index, 8) for index in range(2)])).permute(0, 3, 1, 2) / 127.5 - 1
    for names, labels in (["dog/a.png", "fox/a.png"], [1, 2]), (["a.png", "b.png"], [3, 3]):  # 3 is the null class
        directory = f"out-{labels[0]}"
        train(
            mixflow, "images", directory, "--max-steps 1 --val-path", write_image_directory(f"val-{labels[0]}", names)
        )
        expected = compute_val_loss(sample.load_model(directory), x1, torch.tensor(labels))
        assert read_val_losses(directory) == {1: pytest.approx(expected, rel=1e-5)}
    val_path = write_image_directory("unknown-class", ["cat/a.png", "yak/a.png"])
    assert "yak" in run_expecting_error(mixflow.main, build_tiny_run_argv("images", "rejected", "--val-path", val_path))


@pytest.mark.parametrize("name", METHODS)
def test_validation_does_not_affect_training(name, data, validation_data, tiny_vae, cache_directory, plain_network):
    flags = "--max-steps 5 --cache-dir", cache_directory, "--vae", tiny_vae  # sampling a posterior uses random numbers
    validated = train(METHODS[name], data, "validated", *flags, "--eval-every 2 --val-path", validation_data)
    assert_same_state(validated, train(METHODS[name], data, "plain", *flags))
    assert list(read_val_losses("validated")) == [2, 4, 5] and not read_val_losses("plain")


@pytest.mark.parametrize("name", METHODS)
def test_signal_aborts_validation_and_the_step_is_saved(name, data, validation_data, plain_network, monkeypatch):
    method = METHODS[name]
    compute_validation_loss = method.compute_validation_loss
    calls = []

    def signal_and_compute_loss(*inputs):
        assert callable(signal.getsignal(signal.SIGTERM))  # the default action would terminate pytest
        signal.raise_signal(signal.SIGTERM)
        calls.append(inputs)
        return compute_validation_loss(*inputs)

    argv = build_tiny_run_argv(data, "out", "--max-steps 4 --eval-every 2 --val-path", validation_data)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as exit_info:
        patch.setattr(method, "compute_validation_loss", signal_and_compute_loss)
        method.main(argv)
    assert exit_info.value.code == 128 + signal.SIGTERM and load_checkpoint("out")["step"] == 2
    assert len(calls) == 1 and not read_val_losses("out")  # one of the two batches gives no val_loss
    method.main(argv)
    assert_same_state("out", train(method, data, "uninterrupted", "--max-steps 4"))
