"""From a checkpoint to samples.

    python sample.py --ckpt results/biflow --cfg-scale 4 --classes 207 360 --out dogs.png
    torchrun --nproc_per_node=8 sample.py --ckpt results/biflow --cfg-scale 1.5 --out samples.npz

From Python, draw(load_model("results/biflow"), classes=[207, 360], cfg_scale=4) returns the same images.

A sample's noise and label depend on the seed and its index alone. The same command resumes an interrupted job, and
the output records the settings that produced it.
"""

import math
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from itertools import batched, pairwise
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

import biflow
import mixflow
from models import DiT, fold_mode_embedding
from support import checkpoint, cli, distributed, parallelize, solvers
from support.cli import Parser, UserError, handle_cli_errors, make_number_parser, parse_path
from support.conditions import MAX_SAMPLES, resolve_conditions
from support.config import get_method_settings, has_trained_null_condition
from support.data.images import center_crop, configure_pillow, convert_to_pil, convert_to_rgb
from support.data.vae import VAE, convert_to_uint8, normalize_images, resolve_vae_name
from support.filesystem import compute_digest
from support.model_spec import DataSpec, ModelSpec, get_dimensions
from support.precision import HALF_NAMES, PRECISIONS, autocast, configure_tf32, resolve_precision
from support.pretrained import OUTPUT_KEYS
from support.sample_writer import SampleWriter
from support.solvers import RUNGE_KUTTA, Drift, Field, Noise, Sampler

ADAPTIVE = ("dopri5", "dopri8", "bosh3", "fehlberg2", "adaptive_heun")
FIXED_STEP = ("adams", *RUNGE_KUTTA, "sde")
MAX_ADAPTIVE_STEPS = 2000  # a trained network needs some tens
MAX_FIXED_STEPS = 100_000

# ---------------------------------------------------------------------------------------------------------------------
# Guidance and solvers


def guided(
    drift: Drift,
    y: Tensor | None,
    scale: float = 1.0,
    null: int | None = None,
    weak: Drift | None = None,
    channels: int | None = None,
    interval: Sequence[float] = (0, 1),
) -> Field:
    """Extrapolate away from a worse drift: that of `weak` (autoguidance), or else that of the condition `null`."""
    if scale != 1 and not weak and (y is None or null is None):
        raise ValueError("guidance needs a `weak` drift, or y and the `null` label, which is the class count")
    if (spec := getattr(drift, "spec", None)) and (spec.has_custom_drift or "v" not in spec.flows):
        raise UserError("this network's output is not its drift: use build_velocity_field(net)")

    def compute_velocity(time: float, x: Tensor) -> Tensor:
        t = x.new_full((len(x),), time)
        if scale == 1 or not interval[0] <= time <= interval[1]:
            return drift(x, t, y)
        if weak:
            conditional, unconditional = drift(x, t, y), weak(x, t, y)
        else:
            assert y is not None and null is not None
            both = drift(torch.cat([x, x]), torch.cat([t, t]), torch.cat([y, torch.full_like(y, null)]))
            conditional, unconditional = both.chunk(2)
        guidance_delta = (scale - 1) * (conditional - unconditional)
        if channels:
            guidance_delta[:, channels:] = 0
        return conditional + guidance_delta

    return compute_velocity


@dataclass
class VelocityField:
    """A (t, x) function, with what solve_ode() must know to integrate it as its method intends."""

    function: Field
    jump_times: Sequence[float] = ()  # these three have the meanings that they have in Sampler
    is_singular_at_end: bool = False
    final_step: Callable[[Field, Tensor], Tensor] | None = None

    def __call__(self, t: float | Tensor, x: Tensor) -> Tensor:
        return self.function(float(t), x)


def integrate_adaptive(
    field: Field, x: Tensor, grid: Sequence[float], method: str, atol: float, rtol: float, jump_times: Sequence[float]
) -> Tensor:
    import torchdiffeq

    low, high = sorted(grid)
    as_tensor = partial(torch.tensor, dtype=torch.float64, device=x.device)
    inner_jumps = sorted({t for t in jump_times if low < t < high})
    # Without step_t, torchdiffeq steps past the end and interpolates back.
    options = {"step_t": as_tensor(grid[-1:]), "jump_t": as_tensor(inner_jumps), "max_num_steps": MAX_ADAPTIVE_STEPS}
    odeint = partial(torchdiffeq.odeint, method=method, atol=atol, rtol=rtol, options=options)
    try:
        return odeint(lambda t, x: field(min(max(float(t.detach()), low), high), x), x, as_tensor(grid))[-1]
    except AssertionError as error:  # how torchdiffeq reports a failure
        raise UserError(
            f"{method} failed ({str(error).split(':')[0]}): the network's output is not finite or not smooth. Try "
            "--precision tf32, a larger --rtol or --sampling-method adams"
        ) from error


def solve_ode(
    field: Field,
    x: Tensor,
    method: str = "dopri5",
    steps: int = 250,
    shift: float = 1.0,
    atol: float = 1e-6,
    rtol: float = 1e-3,
    *,
    start_time: float = 0.0,
    backwards: bool = False,
) -> Tensor:
    """Integrate x from `start_time` to the data at 1 or, `backwards`, from the data to `start_time`."""
    if method not in (*ADAPTIVE, "adams", *RUNGE_KUTTA) or not 0 <= start_time <= 1 or min(steps, shift) <= 0:
        raise UserError(
            "solve_ode needs an ODE solver, positive steps and shift, and a start_time in [0, 1]; "
            f"got {method}, {steps}, {shift} and {start_time}"
        )
    field = field if isinstance(field, VelocityField) else VelocityField(field)
    if method == "adams":  # it never evaluates t = 1
        grid = solvers.make_adams_grid(steps, start_time, 1.0, shift, field.jump_times)
        integrate = partial(solvers.integrate_adams, jump_times=field.jump_times)
    elif method in RUNGE_KUTTA:
        grid = solvers.make_time_grid(steps, shift, start_time)[: -1 if field.is_singular_at_end else None]
        integrate = partial(solvers.integrate_runge_kutta, method=method)
    else:
        grid = [start_time, max(start_time, 1 - 1e-3) if field.is_singular_at_end else 1.0]
        integrate = partial(integrate_adaptive, method=method, atol=atol, rtol=rtol, jump_times=field.jump_times)

    # X-flow divides by 1 - t, so its grid ends early. An Euler step across the gap lands on the predicted endpoint.
    gap = 1 - grid[-1]
    if backwards:
        x = x - gap * field(grid[-1], x) if gap else x
        return integrate(field, x, grid[::-1]) if start_time < grid[-1] else x
    x = integrate(field, x, grid) if start_time < grid[-1] else x
    x = x + gap * field(grid[-1], x) if gap else x
    return field.final_step(field, x) if field.final_step else x


def solve_sde(
    field: Field, x: Tensor, noise: Noise, steps: int = 250, shift: float = 1.0, path_type: str = "Linear"
) -> Tensor:
    """SiT's Euler-Maruyama sampler: dx = (v + s·score) dt + sqrt(2s) dW, then one noiseless step of 0.04.

    The score follows from the velocity, so a step takes one evaluation.
    """
    grid = [*solvers.make_time_grid(steps - 1, shift, end=0.96), 1.0] if steps > 1 else [0.0, 1.0]
    for t, next_t in pairwise(grid):
        a, s, da, ds = map(float, mixflow.get_path_coefficients(torch.tensor(t, dtype=torch.float64), path_type))
        v = field(t, x)
        x = x + (next_t - t) * (v + (a * v - da * x) / (da * s - a * ds))
        if next_t < 1:
            x = x + (2 * s * (next_t - t)) ** 0.5 * noise()
    return field.final_step(field, x) if isinstance(field, VelocityField) and field.final_step else x


# ---------------------------------------------------------------------------------------------------------------------
# From a network to samples


def add_options(parser: Parser, method: ModuleType | None = None) -> Parser:
    """The flags that the command and draw() share. Both are validated by this parser, and then by Pipeline."""
    flag = parser.flag
    parser.add_section("guidance")
    flag("--cfg-scale", "1 is no guidance", type=cli.parse_non_negative_float, default=1.0)
    flag("--cfg-channels", "guide the first few channels; the papers use 3 (default: all)", type=cli.parse_positive_int)
    flag("--cfg-interval", "the times to guide in", type=cli.parse_fraction, nargs=2, default=[0.0, 1.0], metavar="T")

    parser.add_section("solver")
    names = f"adaptive: {', '.join(ADAPTIVE)}; fixed-step: {', '.join(FIXED_STEP)}"
    flag("--sampling-method", names, type=str.lower, choices=ADAPTIVE + FIXED_STEP, default="dopri5", metavar="NAME")
    flag("--num-sampling-steps", "for fixed steps", type=make_number_parser(int, 1, MAX_FIXED_STEPS), default=250)
    flag("--time-shift", "above 1, fixed steps are denser near the noise", type=cli.parse_time_shift, default=1.0)
    flag("--atol", "for adaptive solvers", type=make_number_parser(float, 1e-12), default=1e-6)
    flag("--rtol", "for adaptive solvers", type=cli.parse_non_negative_float, default=1e-3)
    flag("--global-seed", "seeds the noise and the labels", type=cli.parse_non_negative_int, default=0)

    parser.add_section("speed and memory")
    flag("--per-proc-batch-size", "samples in a batch on each rank", type=make_number_parser(int, 1, 16384), default=64)
    flag("--precision", "auto is fp16, or else bf16 for fixed-step solvers", choices=PRECISIONS, default="auto")
    flag("--compile", "use torch.compile (default: from 5000 network calls)", action=BooleanOptionalAction)
    return add_method_options(parser, method)


def add_method_options(parser: Parser, method: ModuleType | None = None) -> Parser:
    for module in biflow, mixflow, method:
        if module and hasattr(module, "add_sampling_flags"):
            module.add_sampling_flags(parser)
    return parser


def select_method(net: Any, method: ModuleType | None) -> ModuleType:
    """Return the method file that samples `net`: the one that the user passed, or else ours for what it predicts."""
    name = net.flags.get("method")
    has_drift = hasattr(method, "compute_drift")
    is_own_file = Path(getattr(method, "__file__", str(name))).stem == name
    if net.spec.has_custom_drift and not (has_drift and is_own_file):
        raise UserError(f"the model is sampled by its own compute_drift: pass --method {name}.py, or method={name}")
    is_trainer = hasattr(method, "main") and (has_drift or hasattr(method, "add_sampling_flags"))  # not only a sampler
    if is_trainer and not is_own_file:
        raise UserError(f"{name} trained the model, so another trainer's sampler does not apply: omit --method")
    return method or (mixflow if net.spec.flows == ["v"] else biflow)


def check_options(net: Any, options: Namespace, guide: Any) -> None:
    spec = net.spec
    if options.flow not in (None, *spec.flows):
        raise UserError(f"the model did not learn --flow {options.flow}; it has {', '.join(spec.flows)}")
    if (options.cfg_channels or 0) > spec.space.in_channels:
        raise UserError(f"--cfg-channels must be at most {spec.space.in_channels}, got {options.cfg_channels}")
    if options.cfg_interval[0] > options.cfg_interval[1]:
        raise UserError(f"--cfg-interval takes the earlier time first (noise is at 0), got {options.cfg_interval}")
    if options.cfg_scale == 1:
        if guide:
            raise UserError("--guide-ckpt has no effect at --cfg-scale 1")
    elif guide:
        if difference := guide.spec.find_difference(spec):
            raise UserError(f"--guide-ckpt and --ckpt differ in {difference}")
    elif not spec.is_conditional:
        raise UserError("the model is unconditional, so it has no classifier-free guidance")
    elif not has_trained_null_condition(net.flags):
        raise UserError("the model was trained with --label-dropout 0, so it has no null condition to guide by")


class Pipeline:
    """A network, its method's sampler and validated options. It runs a copy, never the caller's network."""

    def __init__(
        self, net: Any, options: Namespace, guide: Any = None, method: Any = None, sample_count: int = 0
    ) -> None:
        check_options(net, options, guide)
        self.spec: ModelSpec = net.spec
        self.options = options
        parameter = next(net.parameters())
        self.device = parameter.device
        is_adaptive = options.sampling_method in ADAPTIVE
        precision = HALF_NAMES.get(parameter.dtype, options.precision)  # 16-bit weights determine it
        self.precision = resolve_precision(precision, self.device, training=False, allow_bf16=not is_adaptive)
        calls_per_batch = 60 if is_adaptive else options.num_sampling_steps  # an estimate
        call_count = sample_count // options.per_proc_batch_size * calls_per_batch
        self.is_compiled = parallelize.should_compile(options.compile, self.device, call_count)
        self.evaluation_count = 0
        self.sampler = self.build_sampler(net, method, vars(options))
        self.weak_drift = None
        if guide:  # it takes the method's options that had an effect on the network, and no others
            guide_options = vars(options) | add_method_options(Parser(None)).get_defaults() | self.sampler.settings
            has_same_method = guide.flags.get("method") == net.flags.get("method") or guide.spec.host
            weak = self.build_sampler(guide, method if has_same_method else None, guide_options)
            if weak.is_singular_at_end and not self.sampler.is_singular_at_end:
                raise UserError("--guide-ckpt learned X-flow alone, so it can only guide X-flow")
            self.weak_drift = weak.drift

    def build_sampler(self, net: Any, method: Any, options: dict[str, Any]) -> Sampler:
        def count_evaluation(*_: Any) -> None:
            self.evaluation_count += 1

        method = select_method(net, method)
        net = parallelize.copy_for_inference(net, self.precision, self.is_compiled)
        net.register_forward_hook(count_evaluation)
        return solvers.resolve_sampler(vars(method), net, net.flags, **options)

    def build_field(self, conditions: np.ndarray) -> VelocityField:
        """`conditions` is a result of resolve_conditions(). They are repeated in turn if x has more rows."""
        options, sampler, space = self.options, self.sampler, self.spec.space
        y = space.encode_conditions(conditions) if space.condition_shape else conditions.astype(np.int64)
        y_on_device = distributed.copy_to_device(torch.from_numpy(y), self.device)
        guidance = options.cfg_scale, self.spec.num_classes, self.weak_drift, options.cfg_channels, options.cfg_interval

        def compute_velocity(t: float, x: Tensor) -> Tensor:
            y = y_on_device if len(y_on_device) == len(x) else y_on_device[torch.arange(len(x)) % len(y_on_device)]
            with autocast(self.device, self.precision):
                return guided(sampler.drift, y, *guidance)(t, x)

        jump_times = [*sampler.jump_times, *(options.cfg_interval if options.cfg_scale != 1 else [])]
        return VelocityField(compute_velocity, jump_times, sampler.is_singular_at_end, sampler.final_step)

    @torch.no_grad()
    def sample_batch(self, indices: Sequence[int], conditions: np.ndarray, noise: Tensor | None = None) -> Tensor:
        """Return the samples at `indices` of a job with these `conditions` and `noise`, in the network's space."""
        options = self.options
        padding = min(options.per_proc_batch_size, len(conditions)) - len(indices) if self.is_compiled else 0
        padded_indices = [*indices, *[indices[-1]] * padding]  # a short last batch would compile again
        field = self.build_field(conditions[padded_indices])
        sample_noise = make_noise_source(options.global_seed, padded_indices, self.spec.space.shape, self.device)
        x = sample_noise()
        if noise is not None:
            x = torch.as_tensor(noise)[padded_indices].to(x)
        steps = options.num_sampling_steps, options.time_shift
        if self.sampler.solve:
            x = self.sampler.solve(field, x, sample_noise)
        elif options.sampling_method == "sde":
            x = solve_sde(field, x, sample_noise, *steps, self.spec.path_type)
        else:
            x = solve_ode(field, x, options.sampling_method, *steps, options.atol, options.rtol)
        return x[: len(indices)]


def make_noise_source(seed: int, indices: Sequence[int], shape: Sequence[int], device: torch.device) -> Noise:
    """One generator for each sample, so that neither the batch size nor the number of ranks changes its noise."""
    generators = [np.random.default_rng([seed, index]) for index in indices]

    def sample_noise() -> Tensor:
        noise = np.stack([generator.standard_normal(shape, np.float32) for generator in generators])
        return distributed.copy_to_device(torch.from_numpy(noise), device)

    return sample_noise


@lru_cache(maxsize=2)  # so that a second call of draw() does not load it again
def get_vae(name: str, device: torch.device, precision: str, per_channel: bool) -> VAE:
    return VAE(name, device, precision, per_channel)


def resolve_vae(name: str | Path | None, space: DataSpec, device: torch.device, precision: str) -> VAE:
    vae = get_vae(resolve_vae_name(str(name or space.vae)), device, precision, isinstance(space.vae_shift, list))
    vae.check(space)
    return vae


# ---------------------------------------------------------------------------------------------------------------------
# The Python interface (docs/sampling.md)


def load_model(path: str | Path, model: str | None = None, device: torch.device | str = "cpu") -> Any:
    """Return the EMA network of a checkpoint or a run's directory, in eval mode. Its `spec` describes it.

    SiT's and REPA's files load too. Their size is read from the weights, and checked against `model` if that is given.
    """
    saved = checkpoint.read_checkpoint(checkpoint.resolve_checkpoint_path(path), model)
    if saved.spec.host:
        raise UserError(f"{path} is sampled by python -m experiments.{saved.spec.host} sample")
    if model and model.replace("DiT", "SiT") != saved.spec.model.replace("DiT", "SiT"):
        raise UserError(f"{path} holds a {saved.spec.model}, not a {model}: omit --model")
    return checkpoint.restore_model(saved).to(device)


def draw(
    net: Any,
    classes: Sequence[int | str] | None = None,
    *,
    conditions: Any = None,
    num_samples: int | None = None,
    seed: int = 0,
    noise: Tensor | None = None,
    guide: Any = None,
    method: ModuleType | None = None,
    output_type: str | None = None,
    batch_size: int = 64,
    vae: str | Path | None = None,
    **options: Any,
) -> Any:
    """Sample a network from load_model() on its device: once for each of `classes` or `conditions`, or `num_samples`.

    `options` are the command's flags for guidance, the solver and the method. `noise` replaces the seed's, and has the
    shape (n, *net.spec.space.shape). `guide` is a weaker network, for autoguidance. `method` is a method's module.
    `output_type` is "pil" (the default for images), "pt" (unclipped floats: images in [0, 1], or arrays in the data's
    units) or "latent" (the network's space).
    """
    space = net.spec.space
    options = {"global_seed": seed, "per_proc_batch_size": batch_size} | options
    args = add_options(Parser(None), method).parse_keywords(options)
    output_types = ["pt", "latent"] if space.is_array else ["pil", "pt", "latent"]
    output_type = output_type or output_types[0]
    if output_type not in output_types:
        raise UserError(f"output_type must be one of {output_types} for this model, got {output_type!r}")
    if num_samples is None and (noise is not None or (classes is None and conditions is None)):
        num_samples = 16 if noise is None else len(noise)
    conditions = resolve_conditions(net.spec, classes, conditions, num_samples)
    if noise is not None and noise.shape != (len(conditions), *space.shape):
        raise UserError(f"noise must have the shape {(len(conditions), *space.shape)}, got {tuple(noise.shape)}")

    pipeline = Pipeline(net, args, guide, method, len(conditions))
    index_batches = batched(range(len(conditions)), args.per_proc_batch_size)
    batches = (pipeline.sample_batch(indices, conditions, noise) for indices in index_batches)
    if output_type == "latent":
        return torch.cat(list(batches))
    decoder = resolve_vae(vae, space, pipeline.device, args.precision)
    decoded = (decoder.decode(x, space) for x in batches)
    if output_type == "pil":
        return [convert_to_pil(pixels) for batch in decoded for pixels in convert_to_uint8(batch)]
    return torch.cat([batch if space.is_array else (batch + 1) / 2 for batch in decoded]).to(pipeline.device)


def build_velocity_field(
    net: Any,
    classes: Sequence[int | str] | None = None,
    *,
    conditions: Any = None,
    guide: Any = None,
    method: ModuleType | None = None,
    **options: Any,
) -> VelocityField:
    """Return the differentiable (t, x) function that draw() integrates for the same arguments."""
    pipeline = Pipeline(net, add_options(Parser(None), method).parse_keywords(options), guide, method)
    return pipeline.build_field(resolve_conditions(net.spec, classes, conditions, None))


def encode_images(net: Any, images: Sequence[Image.Image], vae: str | Path | None = None) -> Tensor:
    """Resize and crop PIL images as training does, and return them in the network's space (a posterior's mean)."""
    space, device = net.spec.space, next(net.parameters()).device
    if space.is_array:
        raise UserError("the model was trained on float arrays: use net.spec.space.standardize(array)")
    size: Any = get_dimensions(space.image_size)
    mode = "L" if space.vae == "none" and space.in_channels == 1 else "RGB"
    rgb_images = (convert_to_rgb(ImageOps.exif_transpose(image)) for image in images)
    arrays = (np.atleast_3d(np.asarray(image.convert(mode))) for image in rgb_images)
    batch = torch.from_numpy(np.stack([center_crop(array, size) for array in arrays])).permute(0, 3, 1, 2).to(device)
    if space.vae == "none":
        return normalize_images(batch)
    return resolve_vae(vae, space, device, "auto").encode(batch, space)[:, 0]


def decode_images(net: Any, x: Tensor, vae: str | Path | None = None) -> list[Image.Image]:
    """The inverse of encode_images()."""
    space = net.spec.space
    if space.is_array:
        raise UserError("the model was trained on float arrays: use net.spec.space.destandardize(array)")
    return list(map(convert_to_pil, convert_to_uint8(resolve_vae(vae, space, x.device, "auto").decode(x, space))))


def sit_state_dict(net: Any, learn_sigma: bool = True) -> dict[str, Tensor]:
    """Return a transformer's velocity as weights for the official SiT code, whose sample.py needs learn_sigma=False."""
    spec = net.spec
    is_standard = isinstance(net, DiT) and net.turns is None and net.y_projection is None and not spec.has_custom_drift
    if not (is_standard and "v" in spec.flows and isinstance(spec.space.input_size, int)):
        raise UserError("the official SiT code loads only square, non-rotary transformers that predict the velocity")
    weights = fold_mode_embedding(net.state_dict())
    for key in OUTPUT_KEYS if learn_sigma else ():  # the variance outputs, which SiT has but never uses
        by_pixel = weights[key].unflatten(0, (-1, spec.space.in_channels))
        weights[key] = torch.cat([by_pixel, torch.zeros_like(by_pixel)], dim=1).flatten(0, 1)
    return weights


# ---------------------------------------------------------------------------------------------------------------------
# The command


def add_flags(parser: Parser, method: ModuleType | None = None) -> Parser:
    flag = parser.flag
    parser.add_section("what to sample")
    flag("--ckpt", "a file, a run's directory, hf://OWNER/REPO or SiT-XL-2-256x256.pt", type=parse_path, required=True)
    flag("--method", "a method file that defines compute_drift(net, x, t, y)", type=parse_path, metavar="FILE")
    flag("--out", "a .png grid, an .npz or a directory of PNGs (default: sample.png or sample.npz)", type=parse_path)
    flag("--num-samples", "(default: 16 in a grid, else 50000)", type=make_number_parser(int, 1, MAX_SAMPLES))
    flag("--classes", "class indices or names (default: all that had training data)", nargs="+", type=parse_class)
    flag("--conditions", "an .npy file with one continuous condition for each sample", type=parse_path, metavar="FILE")
    orders = ("random", "balanced", "in-turn")
    flag("--label-order", "(default: in-turn for a grid or --classes, else random, as in SiT)", choices=orders)
    flag("--guide-ckpt", "autoguidance: extrapolate away from this weaker model", type=parse_path)
    flag("--vae", "decode with ema, mse, a Hub name or a directory (default: the checkpoint's)", type=parse_path)
    flag("--truncate-pixels", "round pixels down, as REPA's and ADM's samplers do", action="store_true")
    flag("--model", "the expected architecture of another codebase's weights, such as SiT-XL/2")
    return add_options(parser, method)


def parse_class(text: str) -> int | str:
    return int(text) if text.lstrip("-").isdecimal() else text


def find_ineffective_options(args: Namespace, sampler: Sampler) -> set[str]:
    """Return the options that have no effect with this sampler, solver and guidance."""
    keys = add_method_options(Parser(None)).get_defaults().keys() - sampler.settings.keys()
    keys |= {"num_sampling_steps", "time_shift"} if args.sampling_method in ADAPTIVE else {"atol", "rtol"}
    return keys | ({"cfg_channels", "cfg_interval"} if args.cfg_scale == 1 else set())


def make_protocol(args: Namespace, pipeline: Pipeline, net: Any, guide: Any, conditions: np.ndarray) -> dict[str, Any]:
    """Return the settings that have an effect on the samples. Files are identified by content, never by path."""
    spec = net.spec
    omitted_keys = find_ineffective_options(args, pipeline.sampler)
    omitted_keys |= {"out", "ckpt", "method", "guide_ckpt", "model", "conditions", "per_proc_batch_size", "compile"}
    omitted_keys |= set() if spec.num_classes else {"classes", "label_order"}
    omitted_keys |= {"truncate_pixels"} if spec.space.is_array else set()

    protocol = {"method": net.flags.get("method"), "model": spec.model, "step": net.step}
    protocol |= get_method_settings(net.flags) | {"image_size": spec.space.image_size, "path_type": spec.path_type}
    for key, network in ("weights", net), ("guide_weights", guide):
        protocol[key] = network and f"{checkpoint.compute_checksum(network.state_dict()):08x}"
    protocol |= {key: value for key, value in vars(args).items() if key not in omitted_keys}
    protocol |= pipeline.sampler.settings | {"precision": pipeline.precision}
    protocol["labels"] = f"{len(np.unique(conditions))} classes, {args.label_order}" if spec.num_classes else None
    if spec.space.condition_shape:
        protocol["conditions"] = compute_digest(checkpoint.compute_checksum({"y": torch.tensor(conditions)}))
    if args.method:
        protocol["method_file"] = compute_digest(Path(args.method).read_bytes())
    return checkpoint.redact_local_paths(protocol)


def generate(
    args: Namespace, method: Any = None, load: Callable[[str, str | None], Any] = load_model, vae: VAE | None = None
) -> None:
    """draw(), split among the ranks, into a resumable output. An experiment may pass its own method, loader and VAE."""
    device = distributed.init_distributed()
    configure_tf32(args.precision)
    configure_pillow()
    net = load(args.ckpt, args.model).to(device)
    guide = load(args.guide_ckpt, None).to(device) if args.guide_ckpt else None
    space = net.spec.space
    out = Path(args.out or ("sample.npz" if space.is_array else "sample.png"))
    is_grid = out.suffix.lower() == ".png"
    args.label_order = args.label_order or ("in-turn" if is_grid or args.classes else "random")
    count = args.num_samples or (None if args.conditions else 16 if is_grid else 50_000)
    conditions = resolve_conditions(net.spec, args.classes, args.conditions, count, args.label_order, args.global_seed)
    args.num_samples = len(conditions)
    local_count = math.ceil(args.num_samples / distributed.world_size)
    args.per_proc_batch_size = min(args.per_proc_batch_size, local_count)
    pipeline = Pipeline(net, args, guide, method, local_count)
    defaults = add_options(Parser(None)).get_defaults()
    ignored_keys = [key for key in find_ineffective_options(args, pipeline.sampler) if vars(args)[key] != defaults[key]]
    if ignored_flags := ", ".join(map(cli.format_flag, sorted(ignored_keys))):
        distributed.print_on_rank_zero(f"ignoring {ignored_flags}: no effect with this model, solver and guidance")

    decoder = vae or resolve_vae(args.vae, space, device, args.precision)
    decoder.compile_for(local_count, space.image_size)
    args.vae = f"local-{decoder.compute_fingerprint()}" if decoder.list_files() else decoder.name

    def generate_batch(indices: range) -> np.ndarray:
        samples = decoder.decode(pipeline.sample_batch(indices, conditions), space)
        return samples.numpy() if space.is_array else convert_to_uint8(samples, args.truncate_pixels)

    protocol = make_protocol(args, pipeline, net, guide, conditions)
    labels = conditions if net.spec.is_conditional else None
    sample_shape, dtype = (space.shape, "float32") if space.is_array else (decoder.get_image_shape(space), "uint8")
    writer = SampleWriter(out, protocol, sample_shape, dtype, labels)
    evaluations = writer.generate(generate_batch, args.per_proc_batch_size, lambda: pipeline.evaluation_count)
    cost = f"{evaluations:g} network evaluations a batch" if evaluations else "already complete"
    distributed.print_on_rank_zero(f"{out}: {args.num_samples} samples, {cost}")


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    method_parser = Parser(None, add_help=False)  # a method file may add flags and models, so it is imported first
    method_parser.flag("--method", "", type=parse_path)
    method_file = method_parser.parse_known_args(argv)[0].method
    method = cli.import_file(method_file) if method_file else None
    generate(add_flags(Parser(__doc__), method).parse_args(argv), method)


if __name__ == "__main__":
    main()
