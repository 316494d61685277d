"""The three remedies for exposure bias that MixFlow is compared with. Defaults are the supplement's best values.

    python -m experiments.exposure_bias input-perturbation --init-from results/sit     trains; sample.py reads it
    python -m experiments.exposure_bias epsilon-scaling --ckpt results/sit             samples
    python -m experiments.exposure_bias time-shift --ckpt results/sit                  samples

All three were published for diffusion models. The supplement gives no formulas for velocities, so these are ours.
"""

from argparse import Namespace
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

import mixflow
import sample
from experiments.common import commands, loop
from support.cli import Parser, UserError, make_number_parser, parse_non_negative_float, parse_non_negative_int
from support.solvers import Drift, Field, Noise, Sampler, integrate_runge_kutta, make_time_grid


def compute_perturbed_loss(net: Drift, x0: Tensor, x1: Tensor, t: Tensor, y: Any, extra_noise: Tensor) -> Tensor:
    """Input Perturbation (Ning et al., 2023): the input's noise is x0 + extra_noise, and the target's is x0."""
    offset = loop.expand_like(1 - t, x1) * extra_noise
    return mixflow.mixflow_loss(lambda x, t, y: net(x + offset, t, y), x0, x1, t, t, y)


def scale_epsilon(v: Tensor, x: Tensor, t: float, scale: float) -> Tensor:
    """Epsilon Scaling (Ning et al., 2024): the velocity if the noise that v implies, x - t·v, is divided by `scale`."""
    return v / scale + (1 - 1 / scale) * x / t if t > 0 else v


def find_shifted_times(x: Tensor, t: Tensor, window: int) -> Tensor:
    """Time-Shift (Li et al., 2024): for each sample, the time near t whose noise variance is closest to its own."""
    candidates = (t[0] + torch.arange(-(window // 2), window // 2 + 1, device=x.device) / 1000).clamp(0, 1)
    return candidates[(x.flatten(1).var(dim=1, keepdim=True) - (1 - candidates) ** 2).abs().argmin(dim=1)]


def train_with_input_perturbation(argv: list[str]) -> None:
    fixed = commands.LINEAR_PATH | {"gamma": 0.0, "m_law": "slowed"}
    parser = commands.build_train_parser(mixflow.add_flags, __doc__, "input_perturbation", fixed, t_law="uniform")
    parser.flag("--strength", "the extra noise's standard deviation", type=parse_non_negative_float, default=0.15)
    run = loop.open_run(commands.resolve_config(parser, argv, mixflow.RECIPES))
    networks = loop.build_networks(run)

    def compute_loss(batch: loop.Batch) -> Tensor:
        extra_noise = run.config.args.strength * torch.randn_like(batch.x0)
        return compute_perturbed_loss(networks.net, batch.x0, batch.x1, batch.t, batch.y, extra_noise)

    validate = partial(mixflow.compute_validation_loss, networks.ema, "Linear")
    loop.train(run, networks, compute_loss, validate, partial(run.preview, Sampler(networks.ema)))


def build_sample_parser() -> Parser:
    fixed = commands.SINGLE_FLOW | commands.FIXED_GRID | {"flow": "v"}
    overrides = {"sampling_method": {"choices": ("euler", "heun"), "help": "euler or heun", "default": "heun"}}
    return commands.build_sample_parser(__doc__, fixed, overrides)


def generate(args: Namespace, compute_velocity: Callable[..., Tensor], pre_hook: Any = lambda *_: None) -> None:
    """Integrate compute_velocity(field, step_index, t, x), with a forward `pre_hook` on the network and its guide."""

    def load_model(name: str, model: str | None) -> nn.Module:
        net = sample.load_model(name, model)
        if net.spec.path_type != "Linear" or net.spec.has_custom_drift:
            raise UserError(f"these samplers need a network that predicts the Linear path's velocity; {name} does not")
        net.register_forward_pre_hook(pre_hook)
        return net

    def solve(field: Field, x: Tensor, _: Noise) -> Tensor:
        for step_index, times in enumerate(pairwise(make_time_grid(args.num_sampling_steps))):
            x = integrate_runge_kutta(partial(compute_velocity, field, step_index), x, times, args.sampling_method)
        return x

    method = Namespace(build_sampler=lambda net, _: Sampler(net, {"flow": "v", "catch_up": False}, solve=solve))
    sample.generate(args, method, load_model)


def sample_with_epsilon_scaling(argv: list[str]) -> None:
    parser = build_sample_parser()
    parser.flag("--slope", "k: the scale's increase per remaining step", type=parse_non_negative_float, default=1e-4)
    parser.flag("--last-scale", "b: the scale at the last step", type=make_number_parser(float, 0.5, 2), default=1.005)
    args = parser.parse_args(argv)

    def compute_velocity(field: Field, step_index: int, t: float, x: Tensor) -> Tensor:
        remaining_steps = args.num_sampling_steps - 1 - step_index
        return scale_epsilon(field(t, x), x, t, args.slope * remaining_steps + args.last_scale)

    generate(args, compute_velocity)


def sample_with_time_shift(argv: list[str]) -> None:
    parser = build_sample_parser()
    parser.flag("--window", "the search's width, in thousandths", type=make_number_parser(int, 0, 2000), default=8)
    parser.flag("--cutoff", "no shift in this many last thousandths", type=parse_non_negative_int, default=100)
    args = parser.parse_args(argv)
    is_shifted = False

    def replace_times(_: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        x, t, *others = inputs  # a field has one time for all samples, so each one's own is set at the network
        return x, find_shifted_times(x, t, args.window) if is_shifted else t, *others

    def compute_velocity(field: Field, step_index: int, t: float, x: Tensor) -> Tensor:
        nonlocal is_shifted
        is_shifted = step_index > 0 and 1000 * (1 - t) > args.cutoff
        return field(t, x)

    generate(args, compute_velocity, replace_times)


main = commands.make_main(
    __doc__,
    input_perturbation=train_with_input_perturbation,
    epsilon_scaling=sample_with_epsilon_scaling,
    time_shift=sample_with_time_shift,
)
if __name__ == "__main__":
    main()
