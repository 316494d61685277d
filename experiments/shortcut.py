"""Shortcut models (Frans et al., 2025), which are conditioned on their step size, with MixFlow on their flow samples.

    torchrun --nproc_per_node=8 -m experiments.shortcut train --model DiT-B/2 --gamma 0 --t-law uniform
    torchrun --nproc_per_node=8 -m experiments.shortcut train --init-from results/shortcut --results-dir results/mixed
    python -m experiments.shortcut sample --ckpt results/mixed --num-sampling-steps 4

The MixFlow paper gives no recipe for these, so this one is ours.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import mixflow
from experiments.common import commands, loop
from experiments.common.loop import expand_like
from models import TimestepEmbedder, zero_module
from support.cli import UserError, parse_non_negative_float
from support.model_spec import ModelSpec, build_model
from support.solvers import Sampler

FINEST_LEVEL = 7  # level l takes steps of 2^-l


def build_network(spec: ModelSpec) -> nn.Module:
    """Return a network of MODELS with the level in the place of BiFlow's mode: net(x, t, y, level)."""
    model = build_model(spec)
    network: Any = getattr(model, "network", model)
    network.b_embedder = TimestepEmbedder(network.t_embedder.mlp[2].out_features)
    zero_module(network.b_embedder.mlp[2])  # so that a model from SiT starts unchanged
    return model


@torch.no_grad()
def compute_bootstrap_target(
    ema: Callable[..., Tensor], x: Tensor, t: Tensor, y: Tensor, level: Tensor, null: int, guidance: float
) -> Tensor:
    """The mean velocity of two steps of the next finer level. Guidance is applied once, at the finest of these."""
    half_step = torch.exp2(-1.0 - level)

    def predict_velocity(x: Tensor, t: Tensor) -> Tensor:
        v = ema(x, t, y, level + 1)
        if guidance == 1:
            return v
        unconditional = ema(x, t, torch.full_like(y, null), level + 1)
        return torch.where(expand_like(level, x) == FINEST_LEVEL - 1, unconditional + guidance * (v - unconditional), v)

    first = predict_velocity(x, t)
    second = predict_velocity((x + expand_like(half_step, x) * first).clamp(-4, 4), t + half_step)
    return ((first + second) / 2).clamp(-4, 4)


def compute_shortcut_loss(networks: loop.Networks, batch: loop.Batch, level: Tensor, guidance: float) -> Tensor:
    """The first eighth of the samples learn their `level` from the EMA. The others, at the finest, learn the flow."""
    n = len(level) // 8
    x0, x1 = batch.x0, batch.x1 + 1e-5 * batch.x0  # the authors' path keeps this much noise
    y = torch.cat([batch.labels[:n], batch.y[n:]])  # bootstrap samples have no label dropout

    def predict(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        """Offset the bootstrap samples' output, so that its error from x1 - x0 is the error from their own target."""
        target = compute_bootstrap_target(networks.ema, x[:n], t[:n], y[:n], level[:n], batch.null, guidance)
        output = networks.net(x, t, y, level)
        return torch.cat([output[:n] - target + (x1 - x0)[:n], output[n:]])

    return mixflow.mixflow_loss(predict, x0, x1, batch.t, batch.m, y)


def sample_levels(t: Tensor, m: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Map MixFlow's t and m to each sample's t, m and level. A sample's t is the start of a step of its level."""
    n = len(t) // 8
    # Bootstrap times stay uniform and unslowed, since one-step sampling needs t = 0. Their levels are random, not
    # evenly assigned, so that a small micro-batch reaches them all too.
    level = torch.full_like(t, FINEST_LEVEL, dtype=torch.long)
    level[:n] = torch.randint_like(level[:n], FINEST_LEVEL)
    slowing = torch.cat([torch.ones_like(t[:n]), m[n:] / t[n:].clamp(min=1e-12)])
    t = torch.cat([torch.rand_like(t[:n]), t[n:]])
    step_count = torch.exp2(level.float())
    t = (t * step_count).floor().clamp(max=step_count - 1) / step_count
    return t, slowing * t, level


def build_sampler(net: Callable[..., Tensor], metadata: dict[str, Any], num_sampling_steps: int) -> Sampler:
    level = num_sampling_steps.bit_length() - 1
    return Sampler(lambda x, t, y: net(x, t, y, torch.full_like(t, level, dtype=torch.long)))


def train(argv: list[str]) -> None:
    fixed, recipe = commands.LINEAR_PATH | {"m_law": "slowed"}, {"ema_decay": 0.999, "weight_decay": 0.1}
    parser = commands.build_train_parser(mixflow.add_flags, __doc__, "shortcut", fixed, None, **recipe)
    parser.flag("--bootstrap-cfg", "the guidance that larger steps learn", type=parse_non_negative_float, default=1.5)
    # A parent's shared trunk would hide the level from three quarters of the blocks.
    run = loop.open_run(commands.resolve_config(parser, argv, mixflow.RECIPES), host="shortcut", shared_trunk=False)
    args, data = run.config.args, run.data
    if (micro_batch_size := data.local_batch_size // args.grad_accum) % 8:
        raise UserError(f"the micro-batch size must be a multiple of 8, got {micro_batch_size}")
    networks = loop.build_networks(run, build_network)
    guidance = args.bootstrap_cfg if data.num_classes or data.space.condition_shape else 1

    def compute_loss(batch: loop.Batch) -> Tensor:
        t, m, level = sample_levels(batch.t, batch.m)
        return compute_shortcut_loss(networks, replace(batch, t=t, m=m), level, guidance)

    sampler = build_sampler(networks.ema, run.metadata, 2**FINEST_LEVEL)
    validate = partial(mixflow.compute_validation_loss, sampler.drift, "Linear")
    loop.train(run, networks, compute_loss, validate, partial(run.preview, sampler))


def generate_samples(argv: list[str]) -> None:
    fixed = commands.SINGLE_FLOW | commands.FIXED_GRID | {"sampling_method": "euler", "model": None}
    args = commands.build_sample_parser(__doc__, fixed, num_sampling_steps=4).parse_args(argv)
    if 2**FINEST_LEVEL % args.num_sampling_steps:
        raise UserError(f"--num-sampling-steps must be 1, 2, 4, 8, 16, 32, 64 or 128, got {args.num_sampling_steps}")
    if args.cfg_scale != 1 and args.num_sampling_steps < 2**FINEST_LEVEL and not args.guide_ckpt:
        raise UserError("--cfg-scale needs 128 steps: larger ones have learned the guidance of --bootstrap-cfg")
    commands.sample_host(args, "shortcut", build_network, build_sampler)


main = commands.make_main(__doc__, train=train, sample=generate_samples)
if __name__ == "__main__":
    main()
