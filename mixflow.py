"""MixFlow: post-train a flow model on slowed interpolations (arXiv 2512.19311).

    python mixflow.py --init-from results/biflow                                one of our runs, on its own data
    torchrun --nproc_per_node=8 mixflow.py --init-from SiT-XL-2-256x256.pt      the paper's ImageNet run
    torchrun --nproc_per_node=8 mixflow.py --model SiT-B/2                      from scratch

    --gamma 0 --t-law uniform     standard training: the control to compare with, at equal steps

A sampler lags: its state at time t looks like the true interpolation at an earlier time m. So give the
network the interpolation at m, with the time label t. x0 is noise, at time 0, and x1 is data, at time 1.

A copy of this file is a method of its own. If it defines compute_drift(net, x, t, y), that replaces build_sampler.
"""

import copy
import math
import re
from argparse import BooleanOptionalAction, Namespace
from functools import partial

from support import config
from support.cli import Parser, handle_cli_errors, parse_fraction
from support.data.loader import open_data
from support.model_spec import build_model
from support.parallelize import copy_buffers
from support.run import Run
from support.solvers import Sampler, resolve_sampler

# isort: split
# --- paste from here ---
from collections.abc import Callable
from typing import Any

import torch


def sample_times(
    n: int,
    gamma: float,
    t_law: str = "beta",
    m_law: str = "slowed",
    device: torch.device | str | None = None,
    shift: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """t ~ Beta(2, 1) and m ~ U[(1-gamma)·t, t], each (n,). "uniform" makes either U[0, 1], as the ablations do.

    A `shift` above 1 then moves both towards the noise, as SD3's does.
    The paper's gamma, for large models on latents, is 0.8. Ours is 0.2 for all others, which 0.8 makes worse.
    """
    t, u = torch.rand(2, n, device=device)
    t = {
        "beta": t.sqrt(),  # a late t has a wider range of m to cover, so it is sampled more often
        "uniform": t,
        "logit-normal": torch.special.ndtri(t).sigmoid(),  # the sigmoid of a standard normal sample
    }[t_law]
    m = {"slowed": t * (1 - gamma * u), "uniform": u}[m_law]
    return t / (shift - (shift - 1) * t), m / (shift - (shift - 1) * m)


def get_path_coefficients(t: torch.Tensor, path_type: str = "Linear") -> tuple[torch.Tensor, ...]:
    """a, s, da/dt and ds/dt of the interpolation x_t = a·x1 + s·x0."""
    if path_type == "Linear":
        return t, 1 - t, torch.ones_like(t), -torch.ones_like(t)
    if path_type == "GVP":
        a, s = torch.sin(torch.pi / 2 * t), torch.cos(torch.pi / 2 * t)
        return a, s, torch.pi / 2 * s, -torch.pi / 2 * a
    raise ValueError(f"path_type must be Linear or GVP, got {path_type}")


def check_shape(name: str, tensor: torch.Tensor, x1: torch.Tensor) -> torch.Tensor:
    if tensor.shape != x1.shape:  # it could broadcast silently
        raise ValueError(f"{name} has the shape {tuple(tensor.shape)}, but x1 has {tuple(x1.shape)}")
    return tensor


def mean_square(error: torch.Tensor, weight: torch.Tensor | None) -> torch.Tensor:
    """The optional `weight` is (B,), one for each sample, or a mask with as many dimensions as `error`."""
    if weight is None:
        return error.square().mean()
    weight = weight.reshape(*weight.shape, *[1] * (error.ndim - weight.ndim)).expand_as(error).to(error.dtype)
    return (weight * error.square()).sum() / weight.sum().clamp(min=1e-30)


def mixflow_loss(
    net: Callable[..., torch.Tensor],
    x0: torch.Tensor,
    x1: torch.Tensor,
    t: torch.Tensor,
    m: torch.Tensor,
    y: Any,
    path_type: str = "Linear",
    target_at: str = "m",
    *,
    weight: torch.Tensor | None = None,
) -> torch.Tensor:
    """x0 and x1 are (B, ...); t and m are (B,) and float32; net(x, t, y) returns a velocity. m = t is plain training.

    The target is the velocity at m. On the GVP path, where it changes with time, the authors report faster
    convergence with target_at="t".
    """
    shape = (-1, *[1] * (x1.ndim - 1))
    a, s, _, _ = get_path_coefficients(m.reshape(shape), path_type)
    _, _, da, ds = get_path_coefficients({"m": m, "t": t}[target_at].reshape(shape), path_type)
    x_m = (a * x1 + s * check_shape("x0", x0, x1)).to(x1.dtype)  # the network's dtype. The rest is in float32, as t is.
    velocity = da * x1 + ds * x0
    prediction = net(x_m, t, y)  # the whole method: the input is from time m, and its label is t
    return mean_square(check_shape("the prediction", prediction, x1) - velocity, weight)


# The paper ends here, and leaves the sampler as it was. But the network now expects every state to lag its time
# label, so samples retain some noise. The rest of this block is our lag correction, catch-up (docs/methods.md).


def mixflow_drift(
    net: Callable[..., torch.Tensor], x: torch.Tensor, t: torch.Tensor, y: Any, lead: float = 0.0
) -> torch.Tensor:
    """dx/dt with the time label offset by `lead`. A lead of 0 is the published sampler."""
    return net(x, (t / max(1 - lead, 0.05)).clamp(max=1), y)


@torch.no_grad()
def measure_lead(
    net: Callable[..., torch.Tensor],
    x0: torch.Tensor,
    x1: torch.Tensor,
    y: Any,
    gamma: float,
    path_type: str = "Linear",
) -> float:
    """Measure the time offset that a network has learned under `gamma`, on one batch. It is 0 before post-training.

    It is twice the offset that fits true interpolations best, since late in the path the label is clamped at 1.
    It stays below gamma, where samples begin to overshoot.
    """
    t = (torch.arange(len(x1), device=x1.device) + 0.5) / len(x1)

    def compute_error(lead: float) -> float:
        return mixflow_loss(lambda x, t, y: mixflow_drift(net, x, t, y, lead / 2), x0, x1, t, t, y, path_type).item()

    return min((gamma * k / 4 for k in range(4)), key=compute_error) if gamma else 0.0


def predict_noise(net: Callable[..., torch.Tensor], x: torch.Tensor, y: Any, path_type: str) -> torch.Tensor:
    """The network's estimate of x0, given the time label 1."""
    a, s, da, ds = map(float, get_path_coefficients(torch.ones(()), path_type))
    return (da * x - a * net(x, torch.ones(len(x), device=x.device), y)) / (da * s - a * ds)


@torch.no_grad()
def measure_grain(net: Callable[..., torch.Tensor], x1: torch.Tensor, y: Any, path_type: str = "Linear") -> float:
    """Measure the residual noise level that the network predicts for real data: texture, which samples should keep."""
    return predict_noise(net, x1, y, path_type).float().square().mean().sqrt().item()


def denoise(
    net: Callable[..., torch.Tensor], x: torch.Tensor, y: Any, lead: float, grain: float, path_type: str = "Linear"
) -> torch.Tensor:
    """One evaluation after the solver: step against the noise that a sample has beyond the data's own level."""
    noise = predict_noise(net, x, y, path_type)
    noise_level = noise.reshape(len(x), -1).square().mean(1).sqrt().reshape(-1, *[1] * (x.ndim - 1))
    excess = torch.where(noise_level > grain, 1 - grain / noise_level, 0)
    return x - lead / 2 * excess * noise


# --- to here ---


def uses_paper_recipe(model: str, vae: str) -> bool:
    """Large transformers on latents get the paper's gamma and sampler. It has no recipe for other models."""
    return bool(re.fullmatch(r"[DS]iT-(B|L|XL)/\d+", model)) and vae != "none"


# The defaults for a transformer, the U-Net, the small U-Net, digits and the MLP.
RECIPES = config.RECIPES | {
    "model": ("SiT-XL/2", "UNet", "UNet-S", "UNet-S", "MLP"),
    "max_steps": (500_000, 250_000, 10_000, 600, 4000),
    "gamma": lambda args: 0.8 if uses_paper_recipe(args.model, args.vae) else 0.2,  # docs/results.md has the reason
}


def add_sampling_flags(parser: Parser) -> None:
    parser.add_section("MixFlow")
    default = "on, except for the paper's models"
    parser.flag("--catch-up", action=BooleanOptionalAction, help=f"our lag correction (default: {default})")


def build_sampler(net: Any, metadata: dict[str, Any], catch_up: bool | None = None) -> Sampler:
    """How sample.py and the previews sample `net`. `metadata` is its checkpoint's config."""
    lead = metadata.get("lead")
    if catch_up is None:
        catch_up = not uses_paper_recipe(metadata["model"], metadata["vae"])
    if not (catch_up and lead):
        return Sampler(partial(mixflow_drift, net), {"catch_up": False})

    def remove_residual_noise(field: Callable[[float, torch.Tensor], torch.Tensor], x: torch.Tensor) -> torch.Tensor:
        return denoise(lambda x, t, y: field(1.0, x), x, None, lead, metadata["grain"], metadata["path_type"])

    final_step = None if metadata.get("grain") is None else remove_residual_noise
    return Sampler(partial(mixflow_drift, net, lead=lead), {"catch_up": True}, final_step=final_step)


def measure_lag(ema: Callable[..., torch.Tensor], run: Run) -> None:
    """Store what catch-up needs in the next checkpoint."""
    x0, x1, _, y = run.data.get_probe_batch()
    with run.evaluation_context():
        run.metadata["lead"] = measure_lead(ema, x0, x1, y, run.metadata["max_gamma"], run.spec.path_type)
        run.metadata["grain"] = measure_grain(ema, x1, y, run.spec.path_type)


def get_max_gamma(run_config: config.RunConfig) -> float:
    """A network retains the lead that it learned in an earlier run, whose gamma may have been larger."""
    earlier = run_config.earlier.config if run_config.earlier else {}
    return max(run_config.args.gamma, earlier.get("max_gamma", earlier.get("gamma", 0)))


def compute_validation_loss(
    net: Callable[..., torch.Tensor], path_type: str, x0: torch.Tensor, x1: torch.Tensor, t: torch.Tensor, y: Any
) -> torch.Tensor:
    """The loss of plain flow matching, which is comparable across methods."""
    return mixflow_loss(net, x0, x1, t, t, y, path_type)


def get_learning_rate(step: int, last_step: int, args: Namespace) -> float:
    """A linear warm-up, then the schedule. Steps count from 1."""
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    progress = (step - 1 - args.warmup_steps) / (last_step - args.warmup_steps)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.lr * factors[args.lr_schedule]


def add_flags(parser: Parser) -> Parser:
    parser.add_section("MixFlow")
    flag = parser.flag
    flag("--gamma", type=parse_fraction, help="m lies in [t - gamma*t, t] (default: 0.2; the paper's models, 0.8)")
    flag("--path-type", choices=("Linear", "GVP"), default="Linear", help="the interpolation")
    flag("--t-law", choices=("beta", "uniform", "logit-normal"), default="beta", help="the distribution of t")
    flag("--m-law", choices=("slowed", "uniform"), default="slowed", help="that of m; uniform ignores t and gamma")
    flag("--target-at", choices=("m", "t"), default="m", help="the time of the GVP path's target velocity")
    return config.add_training_flags(parser, __file__, RECIPES)  # --model, --data-path, --lr and the rest


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    run_config = config.resolve_config(add_flags(Parser(__doc__)), argv, RECIPES)
    args = run_config.args  # from the command line, else the resumed run or --init-from, else the recipe
    data = open_data(args, run_config.device, run_config.resumed, run_config.parent)
    # A BiFlow parent keeps its architecture, and is called in its velocity mode.
    run = Run(run_config, data, modes=bool(run_config.earlier and run_config.earlier.spec.modes))
    run.metadata["max_gamma"] = get_max_gamma(run_config)

    with run.building():
        model = build_model(run.spec)  # MODELS[args.model](input_size, in_channels, num_classes, modes=...)
    run.initialize(model)  # from --init-from, if it is given
    ema = copy.deepcopy(model).eval().requires_grad_(False)
    net = run.distribute(model, ema)  # the model, compiled and on all ranks
    weights: list[torch.Tensor] = list(model.parameters())
    ema_parameters: list[torch.Tensor] = list(ema.parameters())
    opt = torch.optim.AdamW(weights, args.lr, betas=(0.9, args.beta2), weight_decay=args.weight_decay, fused=True)
    scaler = torch.amp.GradScaler(run.device.type, init_scale=4096, enabled=run.precision == "fp16")
    run.keep(opt, scaler=scaler, model=model, ema=ema)  # restores them now, and saves them from here on

    for step in run.steps():  # seeds torch before each step; logs and saves after it, when due or signalled
        for group in opt.param_groups:
            group["lr"] = get_learning_rate(step, run.last_step, args)

        # Every rank samples for the global batch and uses its slice, so the number of GPUs does not change the run.
        batch_size = args.global_batch_size
        x0 = torch.randn(batch_size, *data.space.shape, device=run.device)
        t, m = sample_times(batch_size, args.gamma, args.t_law, args.m_law, run.device, args.time_shift)
        label_drop_mask = torch.rand(batch_size, device=run.device) < args.label_dropout

        for batch_slice, x1, y in data.batches(step):
            y = y.masked_fill(label_drop_mask[batch_slice].view(-1, *[1] * (y.ndim - 1)), data.num_classes)  # null
            with run.forward_pass(net, batch_slice):  # mixed precision, and a seed for the network's own dropout
                inputs = x0[batch_slice], x1, t[batch_slice], m[batch_slice], y
                loss = mixflow_loss(net, *inputs, args.path_type, args.target_at)
            scaler.scale(loss / args.grad_accum).backward()
            run.track(loss=loss)

        scaler.unscale_(opt)  # the scaler acts in fp16 only; otherwise scaler.step(opt) is opt.step()
        gradient_norm = torch.nn.utils.get_total_norm([p.grad for p in weights if p.grad is not None])
        if args.grad_clip:
            torch.nn.utils.clip_grads_with_norm_(weights, args.grad_clip, gradient_norm)
        run.skip_unless_finite(gradient_norm)
        scaler.step(opt)
        scaler.update()
        opt.zero_grad()

        # Until it reaches --ema-decay, the EMA covers about the last tenth of the run, so short runs work too.
        decay = min(args.ema_decay, step / (step + 9))
        with torch.no_grad():
            torch._foreach_lerp_(ema_parameters, weights, 1 - decay)  # ema += (1 - decay)·(weight - ema)
        copy_buffers(model, ema)  # such as a batch norm's statistics, which are averages already

        if run.counter.is_step_due(args.eval_every, or_last=True):
            sampler = resolve_sampler(globals(), ema, run.metadata, catch_up=False)
            run.validate(partial(compute_validation_loss, sampler.drift, args.path_type))
        if run.counter.should_save_checkpoint() or run.counter.is_step_due(args.sample_every):
            measure_lag(ema, run)
        if run.counter.is_step_due(args.sample_every):
            run.preview(resolve_sampler(globals(), ema, run.metadata))


if __name__ == "__main__":
    main()
