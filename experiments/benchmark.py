"""Measure our code beside its peers, in one run, and print a Markdown table (docs/results.md).

    python -m experiments.benchmark                             every row
    python -m experiments.benchmark train-SiT-B/2 vae           the rows whose names start with these
    python -m experiments.benchmark solver --ckpt results/demo  solver accuracy, also on your own runs

Each timing has its own process, random weights and the defaults of a long job. A ratio above 1 means that ours is
faster or more accurate. Errors are the RMS difference of the final pixels, in levels of 255.
"""

import math
import multiprocessing
import os
import time
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from contextlib import chdir, redirect_stdout
from functools import cache, partial
from itertools import count, islice, product
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

import biflow
import eval_fid
import mixflow
import sample
from models import MODELS
from support import checkpoint, distributed, parallelize
from support.cli import Parser, UserError, handle_cli_errors, parse_path, parse_positive_int, suggest_name
from support.data.vae import VAE, normalize_images
from support.model_spec import Checkpoint, DataSpec, ModelSpec, build_model
from support.precision import HALF_DTYPES, autocast, configure_tf32, resolve_precision
from support.run import Run
from support.solvers import Field

ROUND_COUNT = 4  # the first compiles, and the fastest is reported
IMAGE_SIZE = 256
VAE_CHANNELS = (128, 256, 512, 512)  # the papers' VAE
SAMPLING_STEPS = 24
ACCURACY_SAMPLES = 8
DDPM = "google/ddpm-cifar10-32"

Line = tuple[str, ...]  # the table's cells after the row's name: a description, ours, the peer and the ratio
Row = tuple[str | None, Callable[..., Any]]  # a description and a rate's function, or None and one that returns Lines

# ---------------------------------------------------------------------------------------------------------------------
# Speed. Each measure_ function returns our rate or, with `is_peer`, the peer's.


def time_rounds(steps: Iterator[int], round_length: int, rates: list[float]) -> Iterator[int]:
    """Yield ROUND_COUNT rounds of `steps`, and append each round's steps a second to `rates`."""
    for _ in range(ROUND_COUNT):
        start_time = time.perf_counter()
        yield from islice(steps, round_length)
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        rates.append(round_length / (time.perf_counter() - start_time))


def measure_call_rate(function: Callable[[], object], round_length: int = 1) -> float:
    rates: list[float] = []
    for _ in time_rounds(count(), round_length, rates):
        function()
    return max(rates)


def make_dataset(model: str, sample_count: int = 512) -> tuple[Tensor, Tensor]:
    """Return random latents for a transformer, images for a U-Net or trajectories for the MLP, and two classes."""
    shape = (4, IMAGE_SIZE // 8, IMAGE_SIZE // 8) if "/" in model else (2, 32) if model == "MLP" else (3, 32, 32)
    return torch.randn(sample_count, *shape), torch.arange(sample_count) % 2


def measure_training(model: str, method: str, batch_size: int, round_length: int, is_peer: bool = False) -> float:
    """Run the real script, and leave its loop before the first checkpoint."""
    if is_peer:
        return measure_peer_training(model, method, batch_size, round_length)
    np.savez("data.npz", *(tensor.numpy() for tensor in make_dataset(model)))
    flags = f"--model {model} --data-path data.npz --global-batch-size {batch_size} --grad-clip 0".split()
    rates: list[float] = []
    iterate_steps = Run.steps
    with patch.object(Run, "steps", lambda run: time_rounds(iterate_steps(run), round_length, rates)):
        (mixflow if method == "mixflow" else biflow).main([*flags, "--log-every", str(round_length)])
    return batch_size * max(rates)


class PeerNetwork(nn.Module):
    """diffusers' network of the size of MODELS[model]. BiFlow's mode replaces the label, at the same cost."""

    def __init__(self, model: str, device: torch.device, cuda_graphs: bool) -> None:
        from diffusers import DiTTransformer2DModel, UNet2DModel

        super().__init__()
        build: Any = MODELS[model]
        if "/" in model:
            hidden_size, depth, num_heads, patch_size = build.args
            options = {"sample_size": IMAGE_SIZE // 8, "patch_size": patch_size, "num_embeds_ada_norm": 2}
            self.network = DiTTransformer2DModel(num_heads, hidden_size // num_heads, 4, 4, depth, **options)
        else:
            level_channels, depth, attention_levels, dropout = build.args
            prefixes = ["Attn" if level in attention_levels else "" for level in range(len(level_channels))]
            self.network = UNet2DModel(
                block_out_channels=level_channels,
                layers_per_block=depth,
                down_block_types=[f"{prefix}DownBlock2D" for prefix in prefixes],
                up_block_types=[f"{prefix}UpBlock2D" for prefix in reversed(prefixes)],
                attention_head_dim=64,
                dropout=dropout,
                num_class_embeds=2,
            ).to(memory_format=torch.channels_last)
        self.to(device)
        blocks = [m for m in self.modules() if type(m).__name__ in ("ResnetBlock2D", "Attention")]
        if parallelize.should_compile(None, device, math.inf):
            parallelize.compile_blocks(getattr(self.network, "transformer_blocks", blocks), cuda_graphs)

    def forward(self, x: Tensor, t: Tensor, y: Tensor, b: Tensor | None = None) -> Tensor:
        return self.network(x, 1000 * t, class_labels=y if b is None else b).sample.float()


def measure_peer_training(model: str, method: str, batch_size: int, round_length: int) -> float:
    """A bare loop with our loss, precision, optimizer, EMA, compilation and CUDA graphs, and its data on the device."""
    device = distributed.init_distributed()
    precision = resolve_precision("auto", device, training=True)
    samples, labels = (tensor.to(device) for tensor in make_dataset(model))
    build_mlp = partial(MODELS["MLP"], (32,), 2, 2, modes=method == "biflow")  # its recipe is too short to compile
    net = build_mlp().to(device) if model == "MLP" else PeerNetwork(model, device, cuda_graphs=device.type == "cuda")
    parameters: list[Tensor] = list(net.parameters())
    ema_parameters = [parameter.detach().clone() for parameter in parameters]
    optimizer = torch.optim.AdamW(parameters, 1e-4, weight_decay=0, fused=True)

    def take_step() -> None:
        indices = torch.randint(len(samples), (batch_size,), device=device)
        x1, y = samples[indices], labels[indices]
        x0, (t, m) = torch.randn_like(x1), mixflow.sample_times(batch_size, 0.8, device=device)
        torch.compiler.cudagraph_mark_step_begin()
        with autocast(device, precision):
            if method == "mixflow":
                loss = mixflow.mixflow_loss(net, x0, x1, t, m, y)
            else:
                loss, _ = biflow.biflow_loss(net, x0, x1, t, y, both=partial(biflow.predict_both_modes, net, False))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            torch._foreach_lerp_(ema_parameters, parameters, 1e-4)

    return batch_size * measure_call_rate(take_step, round_length)


@torch.no_grad()
def measure_vae(operation: str, batch_size: int, is_peer: bool = False) -> float:
    from diffusers import AutoencoderKL

    device = distributed.init_distributed()
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    model = AutoencoderKL(**blocks, block_out_channels=VAE_CHANNELS, layers_per_block=2, force_upcast=False)
    images = torch.randint(256, (batch_size, 3, IMAGE_SIZE, IMAGE_SIZE), dtype=torch.uint8, device=device)
    latents = torch.randn(batch_size, 4, IMAGE_SIZE // 8, IMAGE_SIZE // 8, device=device)
    if is_peer:
        model = model.to(device).eval()
        functions = {"encode": lambda: model.encode(normalize_images(images)), "decode": lambda: model.decode(latents)}
    else:
        model.save_pretrained("vae")
        vae = VAE(os.path.abspath("vae"), device, "auto")
        space = vae.describe(IMAGE_SIZE)
        vae.compile_for(1_000_000, IMAGE_SIZE)
        functions = {"encode": lambda: vae.encode(images, space), "decode": lambda: vae.decode(latents, space)}
    return batch_size * measure_call_rate(functions[operation], 4 if device.type == "cuda" else 1)


def solve_unipc(field: Field, x: Tensor, steps: int) -> Tensor:
    """diffusers' UniPC at its defaults. Its sigma is 1 - t, so its model output is the negated velocity."""
    from diffusers import UniPCMultistepScheduler

    scheduler = UniPCMultistepScheduler(use_flow_sigmas=True, prediction_type="flow_prediction")
    scheduler.set_timesteps(steps)
    scheduler.set_begin_index(0)
    for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas[:-1].tolist(), strict=True):
        x = scheduler.step(-field(1 - sigma, x), timestep, x).prev_sample  # `timestep` is rounded, and `sigma` is not
    return x


@torch.no_grad()
def measure_sampling(model: str, batch_size: int, is_peer: bool = False) -> float:
    """Guided latents a second, from SAMPLING_STEPS evaluations in the same precision."""
    device = distributed.init_distributed()
    if is_peer:
        precision = resolve_precision("auto", device, training=False, allow_bf16=True)
        peer = PeerNetwork(model, device, cuda_graphs=False).to(HALF_DTYPES.get(precision, torch.float32)).eval()
        noise, labels = (tensor.to(device) for tensor in make_dataset(model, batch_size))
        field = sample.guided(autocast(device, precision)(peer), labels, 1.5, null=0)
        return batch_size * measure_call_rate(lambda: solve_unipc(field, noise, SAMPLING_STEPS))
    spec = ModelSpec(model, DataSpec(IMAGE_SIZE, IMAGE_SIZE // 8, 4, "ema"), num_classes=1000, classes=None)
    net = checkpoint.restore_model(Checkpoint(0, spec, build_model(spec).state_dict())).to(device)
    options: Any = {"cfg_scale": 1.5, "sampling_method": "adams", "num_sampling_steps": SAMPLING_STEPS}
    options |= {"batch_size": batch_size, "compile": parallelize.should_compile(None, device, math.inf)}
    return batch_size * measure_call_rate(lambda: sample.draw(net, range(batch_size), output_type="latent", **options))


def measure_frechet_distance(feature_count: int, is_peer: bool = False) -> float:
    from scipy.linalg import sqrtm

    features = np.random.default_rng(0).standard_normal((2, feature_count, 2 * feature_count)).clip(min=0)
    (mu1, sigma1), (mu2, sigma2) = ((rows.mean(axis=1), np.cov(rows)) for rows in features)
    if is_peer:  # the matrix root is nearly all of the usual formula's work
        return measure_call_rate(lambda: sqrtm(sigma1 @ sigma2))
    return measure_call_rate(lambda: eval_fid.compute_frechet_distance(mu1, sigma1, mu2, sigma2))


# ---------------------------------------------------------------------------------------------------------------------
# Accuracy, on trained models


def build_ddpm_field(unet: nn.Module, precision: str) -> sample.VelocityField:
    """A DDPM's state is x_t, rescaled. Its timestep is the one with t's ratio of noise to data."""
    noise_ratios = np.sqrt(1 / np.cumprod(1 - np.linspace(1e-4, 0.02, 1000)) - 1)

    def compute_velocity(t: float, x: Tensor) -> Tensor:
        t = float(np.clip(t, 1 / (1 + noise_ratios[-1]), 1 / (1 + noise_ratios[0])))
        timestep = np.interp(np.log((1 - t) / t), np.log(noise_ratios), np.arange(1000))
        with autocast(x.device, precision):
            return (x - unet(x / math.hypot(t, 1 - t), x.new_full((len(x),), timestep)).sample.float()) / t

    return sample.VelocityField(compute_velocity)


@torch.no_grad()
def measure_accuracy(name: str, cfg_scale: float = 1.0) -> list[Line]:
    """Each solver's distance from a fine solve, and each native 16-bit type's from the same solver in float32."""
    from diffusers import UNet2DModel

    device = distributed.init_distributed()
    configure_tf32("fp32")
    if name == DDPM:
        try:
            unet = UNet2DModel.from_pretrained(DDPM, use_safetensors=True).to(device)
        except OSError:
            return [("", f"skipped: cannot download {DDPM}", "", "")]
        space, build_field = DataSpec(32, 32, 3), partial(build_ddpm_field, unet)
    else:
        net = sample.load_model(name, device=device)
        space, build_field = net.spec.space, partial(sample.build_velocity_field, net, cfg_scale=cfg_scale)
        if space.is_array or space.condition_shape or (cfg_scale != 1 and not net.spec.num_classes):
            return [("", "skipped: needs images without continuous conditions, and classes to guide by", "", "")]
    vae = sample.resolve_vae(None, space, device, "fp32")
    noise = sample.make_noise_source(0, range(ACCURACY_SAMPLES), space.shape, device)()

    @cache
    def solve(method: str, steps: int = 1, precision: str = "fp32", rtol: float = 1e-3) -> tuple[Tensor, int]:
        """Return the pixels in levels of 255, and the number of network evaluations."""
        field = build_field(precision=precision)
        field.final_step = None  # MixFlow's is no part of a solver
        with patch.object(field, "function", wraps=field.function) as counter:
            solve_ode: Any = solve_unipc if method == "unipc" else partial(sample.solve_ode, method=method, rtol=rtol)
            x = solve_ode(field, noise, steps=steps)
        return 127.5 * vae.decode(x, space).clamp(-1, 1), counter.call_count

    lines: list[Line] = []
    reference, _ = solve("dopri5", rtol=1e-5)
    for peer, peer_steps in ("unipc", 12), ("unipc", SAMPLING_STEPS), ("dopri5", 1):
        peer_pixels, peer_count = solve(peer, peer_steps)
        pixels, adams_count = solve("adams", peer_count // 3 if peer == "dopri5" else peer_count)
        error, peer_error = (float((x - reference).square().mean().sqrt()) for x in (pixels, peer_pixels))
        description = f"error of adams in {adams_count} evaluations; {peer} in {peer_count}"
        lines.append((description, f"{error:.3f}", f"{peer_error:.3f}", f"{peer_error / max(error, 1e-9):.2f}"))
    precisions = {resolve_precision("auto", device, training) for training in (True, False)} - {"fp32"}
    for solver, precision in product([("dopri5", 1), ("adams", SAMPLING_STEPS)], sorted(precisions)):
        (pixels, half_count), (exact_pixels, exact_count) = solve(*solver, precision), solve(*solver)
        description = f"error of {solver[0]} in {precision}, {half_count} evaluations; fp32, {exact_count}"
        lines.append((description, f"{(pixels - exact_pixels).square().mean().sqrt():.3f}", "0", ""))
    return lines


# ---------------------------------------------------------------------------------------------------------------------
# The table


def list_rows(models: list[str] | None, checkpoints: list[str], is_gpu: bool) -> dict[str, Row]:
    """The most informative rows come first, since --timeout skips the last."""
    rows: dict[str, Row] = {}

    def add_training(model: str, method: str) -> None:
        batch_size = 256 if model == "MLP" else 16 if not is_gpu else 32 if "/" in model else 128
        peer = "a bare torch loop" if model == "MLP" else "diffusers, tuned alike"
        measure = partial(measure_training, model, method, batch_size, 200 if model == "MLP" else 20 if is_gpu else 2)
        rows[f"train-{model}-{method}"] = f"samples/s at batch {batch_size}; {peer}", measure

    largest, batch_size = ("SiT-XL/2", 32) if is_gpu else ("SiT-S/2", 2)
    for model, method in product(models or [largest], ["biflow", "mixflow"]):
        add_training(model, method)
    for model in "SiT-B/2", "SiT-S/2", "MLP":
        add_training(model, "mixflow")
    for operation in "encode", "decode":
        rows[f"vae-{operation}"] = "images/s; stock diffusers, eager", partial(measure_vae, operation, batch_size)
    description = f"guided latents/s, adams in {SAMPLING_STEPS} evaluations; diffusers with UniPC, tuned alike"
    rows[f"sample-{largest}"] = description, partial(measure_sampling, largest, 2 * batch_size)
    rows["frechet"] = "distances/s in 2,048 dimensions; scipy.linalg.sqrtm", partial(measure_frechet_distance, 2048)
    add_training("UNet", "biflow")
    rows["solver-ddpm"] = None, partial(measure_accuracy, DDPM)
    for name, cfg_scale in product(checkpoints, [1, 4]):
        path = os.path.abspath(name) if os.path.exists(name) else name  # a measurement runs in a temporary directory
        rows[f"solver-{name}-cfg{cfg_scale}"] = None, partial(measure_accuracy, path, cfg_scale)
    return rows


def run_measurement(function: Callable[[], Any], directory: str) -> tuple[Any, str]:
    """Return the result and a note on its peak GPU memory, or None and the reason."""
    configure_tf32("auto")
    try:
        with chdir(directory), redirect_stdout(None):
            result = function()
    except (Exception, SystemExit) as error:  # the other rows are still measured
        traceback.print_exc(limit=0 if isinstance(error, UserError | SystemExit) else None)
        return None, "FAILED: " + " ".join(f"{type(error).__name__}: {error}".replace("|", "/").split())[:200]
    peak_bytes = torch.cuda.max_memory_reserved() if torch.cuda.is_initialized() else 0
    return result, f" ({peak_bytes / 1e9:.1f} GB)" if peak_bytes else ""


def run_in_subprocess(function: Callable[[], Any], deadline: float) -> tuple[Any, str]:
    """run_measurement() in a new process, which is killed at `deadline`, a value of time.monotonic()."""
    if time.monotonic() >= deadline:
        return None, "skipped: --timeout"
    with TemporaryDirectory() as directory, ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        try:
            return pool.submit(run_measurement, function, directory).result(deadline - time.monotonic())
        except TimeoutError:
            for process in multiprocessing.active_children():
                process.kill()
            return None, "skipped: --timeout"
        except BrokenExecutor:
            return None, "FAILED: the process died"


def measure_row(description: str | None, measure: Callable[..., Any], deadline: float) -> list[Line]:
    result, note = run_in_subprocess(measure, deadline)
    if description is None:
        return result or [("", note, "", "")]
    peer_result, peer_note = run_in_subprocess(partial(measure, is_peer=True), deadline)
    cells = [f"{rate:,.2f}{text}" if rate else text for rate, text in [(result, note), (peer_result, peer_note)]]
    return [(description, *cells, f"{result / peer_result:.2f}" if result and peer_result else "")]


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = Parser(__doc__)
    flag = parser.flag
    flag("rows", "names of rows, or their prefixes: train, vae, sample, frechet, solver", nargs="*")
    flag("--models", "train these with both methods, not the largest", nargs="+", choices=MODELS, metavar="NAME")
    flag("--ckpt", "add solver rows for these runs, unguided and guided", nargs="+", type=parse_path, default=[])
    flag("--timeout", "seconds after which the remaining rows are skipped", type=parse_positive_int, default=86_400)
    args = parser.parse_args(argv)
    deadline = time.monotonic() + args.timeout
    device = distributed.get_local_device()
    rows = list_rows(args.models, args.ckpt, device.type == "cuda")
    for prefix in args.rows:
        if not any(name.startswith(prefix) for name in rows):
            raise UserError(f"no row's name starts with {prefix}: {suggest_name(prefix, rows)}")

    hardware = torch.cuda.get_device_name() if device.type == "cuda" else f"CPU, {torch.get_num_threads()} threads"
    print(f"{hardware}; torch {torch.__version__}; training in {resolve_precision('auto', device, training=True)}\n")
    print("| Row | Measure; peer | Ours | Peer | Ratio |\n|---|---|---|---|---|", flush=True)
    failed_names = []
    for name in (name for name in rows if name.startswith(tuple(args.rows) or "")):
        for line in measure_row(*rows[name], deadline):
            print(f"| {' | '.join([name, *line])} |", flush=True)
            failed_names += [name] * any(cell.startswith("FAILED") for cell in line)
    if failed_names:
        raise UserError(f"these rows failed: {', '.join(failed_names)}")


if __name__ == "__main__":
    main()
