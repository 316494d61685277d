"""The BiFlow paper's diffusion baseline, DiT: it predicts noise and variance, and samples with 250 DDPM steps.

    torchrun --nproc_per_node=8 -m experiments.ddpm train --model DiT-XL/2
    torchrun --nproc_per_node=8 -m experiments.ddpm sample --ckpt results/ddpm --cfg-scale 1.5 --cfg-channels 3

k counts from 0, nearly clean, to 999, nearly noise. The loss and the sampler are Nichol and Dhariwal's (2021).
"""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from experiments.common import commands, loop
from experiments.common.loop import expand_like
from models import ConcatenatedCondition
from support import config
from support.cli import UserError, make_number_parser
from support.model_spec import ModelSpec, build_model
from support.solvers import Drift, Field, Noise, Sampler


def get_alpha_bars(device: torch.device) -> Tensor:
    """Return the fraction of the variance that is still data after each step."""
    return (1 - torch.linspace(1e-4, 0.02, 1000, dtype=torch.float64, device=device)).cumprod(0)


def compute_posterior(alpha_bars: Tensor, index: Any, x: Tensor, noise: Tensor, mix: Any) -> tuple[Tensor, Tensor]:
    """Return the mean and the log-variance of the state before step `index` of a chain, given the `noise` in x.

    mix = -1 gives the variance if that noise is known exactly, and mix = 1 that of the forward step.
    """
    previous = torch.cat([alpha_bars.new_ones(1), alpha_bars[:-1]])
    beta = 1 - alpha_bars / previous
    min_log_var = (beta * (1 - previous) / (1 - alpha_bars)).log()
    min_log_var[0] = min_log_var[1]  # it would be log 0
    alpha_bar, beta, min_log_var = (expand_like(table[index].float(), x) for table in (alpha_bars, beta, min_log_var))
    mean = (x - beta / (1 - alpha_bar).sqrt() * noise) / (1 - beta).sqrt()
    return mean, min_log_var + (mix + 1) / 2 * (beta.log() - min_log_var)


def compute_ddpm_loss(net: Drift, x0: Tensor, x1: Tensor, k: Tensor, y: Tensor | None) -> Tensor:
    """The noise's squared error, plus the variational bound in bits, which trains the variance alone."""
    alpha_bars = get_alpha_bars(x1.device)
    alpha_bar = expand_like(alpha_bars[k].float(), x1)
    x = alpha_bar.sqrt() * x1 + (1 - alpha_bar).sqrt() * x0
    noise, mix = net(x, k.float(), y).chunk(2, dim=1)
    mean, log_var = compute_posterior(alpha_bars, k, x, noise.detach(), mix)
    true_mean, true_log_var = compute_posterior(alpha_bars, k, x, x0, -1)
    kl = (log_var - true_log_var - 1 + (true_log_var - log_var).exp() + (mean - true_mean) ** 2 / log_var.exp()) / 2
    # The last step is scored on the data instead: the mass of x1's 8-bit bin, with open bins at the ends.
    upper, lower = (torch.special.ndtr((x1 + edge - mean) / (log_var / 2).exp()) for edge in (1 / 255, -1 / 255))
    mass = torch.where(x1 > 0.999, 1, upper) - torch.where(x1 < -0.999, 0, lower)
    bound = torch.where(expand_like(k, x1) == 0, -mass.clamp(min=1e-12).log(), kl)
    return (noise - x0).square().mean() + bound.mean() / math.log(2)


def build_sampler(net: Drift, metadata: dict[str, Any], num_sampling_steps: int) -> Sampler:
    """Ancestral sampling. The field returns the guided noise and the variance, at the time t = 1 - k/999."""
    timesteps = [round(999 * index / (num_sampling_steps - 1)) for index in range(num_sampling_steps)]

    def solve(field: Field, x: Tensor, sample_noise: Noise) -> Tensor:
        all_alpha_bars = get_alpha_bars(x.device)
        alpha_bars = torch.stack([all_alpha_bars[k] for k in timesteps])
        for index, k in reversed(list(enumerate(timesteps))):
            mean, log_var = compute_posterior(alpha_bars, index, x, *field(1 - k / 999, x).chunk(2, dim=1))
            x = mean + (log_var / 2).exp() * sample_noise() if index else mean
        return x

    return Sampler(lambda x, t, y: net(x, (999 * (1 - t)).round(), y), solve=solve)


def build_network(spec: ModelSpec) -> nn.Module:
    model = build_model(spec, out_channels=2 * spec.space.in_channels)
    if isinstance(model, ConcatenatedCondition):  # it would discard the variance channels
        raise UserError("the DDPM baseline takes classes or vector conditions, not spatial ones: pass --no-labels")
    return model


def train(argv: list[str]) -> None:
    fixed = {"init_from": None, "t_law": "uniform", "time_shift": 1.0}
    fixed |= {"sample_every": 0, "val_path": None, "eval_every": 0}  # previews and val_loss need a velocity
    add_flags = partial(config.add_training_flags, method_file=__file__, recipes=config.RECIPES)
    parser = commands.build_train_parser(add_flags, __doc__, "ddpm", fixed)
    run = loop.open_run(commands.resolve_config(parser, argv, config.RECIPES), host="ddpm")
    networks = loop.build_networks(run, build_network)

    def compute_loss(batch: loop.Batch) -> Tensor:
        k = 999 - (1000 * batch.t).long().clamp(max=999)
        return compute_ddpm_loss(networks.net, batch.x0, batch.x1, k, batch.y)

    loop.train(run, networks, compute_loss)


def generate_samples(argv: list[str]) -> None:
    fixed = commands.SINGLE_FLOW | commands.FIXED_GRID | {"sampling_method": "ddpm", "model": None}
    overrides = {"num_sampling_steps": {"type": make_number_parser(int, 2, 1000), "help": "from 2 to 1000"}}
    args = commands.build_sample_parser(__doc__, fixed, overrides).parse_args(argv)

    def build_guided_network(spec: ModelSpec) -> nn.Module:
        if args.cfg_scale != 1:  # the variance channels are never guided
            args.cfg_channels = args.cfg_channels or spec.space.in_channels
        return build_network(spec)

    commands.sample_host(args, "ddpm", build_guided_network, build_sampler)


main = commands.make_main(__doc__, train=train, sample=generate_samples)
if __name__ == "__main__":
    main()
