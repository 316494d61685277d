"""mixflow.py's training loop with the loss as an argument. Every variant and host trains in it."""

import copy
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import biflow
import mixflow
from support.cli import UserError
from support.config import RunConfig
from support.data.loader import open_data
from support.model_spec import ModelSpec, build_model
from support.parallelize import copy_buffers
from support.run import Run


def expand_like(values: Tensor, x: Tensor) -> Tensor:
    """Shape one value for each sample to broadcast against the batch x."""
    return values.view(-1, *[1] * (x.ndim - 1))


@dataclass
class Batch:
    """One micro-batch. Without a --gamma flag, m equals t."""

    x0: Tensor
    x1: Tensor
    t: Tensor
    m: Tensor
    labels: Tensor  # the classes or continuous conditions, before label dropout
    label_drop_mask: Tensor
    null: int

    @property
    def y(self) -> Tensor:
        return self.labels.masked_fill(expand_like(self.label_drop_mask, self.labels), self.null)


@dataclass
class Networks:
    model: nn.Module
    net: nn.Module  # the model, compiled and on all ranks: the one that the loss calls
    ema: Any  # None for a host without an EMA


def open_run(config: RunConfig, **spec_fields: Any) -> Run:
    return Run(config, open_data(config.args, config.device, config.resumed, config.parent), **spec_fields)


def build_networks(run: Run, build: Callable[[ModelSpec], nn.Module] = build_model) -> Networks:
    with run.building():
        model = build(run.spec)
    run.initialize(model)
    ema = copy.deepcopy(model).eval().requires_grad_(False)
    return Networks(model, run.distribute(model, ema), ema)


def train(
    run: Run,
    networks: Networks,
    compute_loss: Callable[[Batch], Tensor],
    compute_validation_loss: Callable[..., Tensor] | None = None,
    write_preview: Callable[[], None] | None = None,
    *,
    get_learning_rate: Callable[[int, int, Namespace], float] = mixflow.get_learning_rate,
    update_metadata: Callable[[], None] | None = None,
    extra_optimizer: Optimizer | None = None,
) -> None:
    """Minimize compute_loss(batch), and log compute_validation_loss(x0, x1, t, y) as val_loss.

    update_metadata() runs before each checkpoint and preview. AdamW omits the parameters of `extra_optimizer`.
    """
    args, data, model, ema = run.config.args, run.data, networks.model, networks.ema
    weights: list[Tensor] = list(model.parameters())
    ema_parameters: list[Tensor] = list(ema.parameters()) if ema else []
    excluded = set(extra_optimizer.param_groups[0]["params"]) if extra_optimizer else set()
    adamw_weights = [p for p in weights if p.requires_grad and p not in excluded]
    opt = torch.optim.AdamW(adamw_weights, args.lr, (0.9, args.beta2), weight_decay=args.weight_decay, fused=True)
    optimizers = [opt, extra_optimizer] if extra_optimizer else [opt]
    scaler = torch.amp.GradScaler(run.device.type, init_scale=4096, enabled=run.precision == "fp16")
    run.keep(*optimizers, scaler=scaler, model=model, ema=ema)
    gamma, m_law = getattr(args, "gamma", 0.0), getattr(args, "m_law", "slowed")

    for step in run.steps():
        for group in run.state.get_groups():
            group["lr"] = get_learning_rate(step, run.last_step, args)

        batch_size = args.global_batch_size
        x0 = torch.randn(batch_size, *run.spec.space.shape, device=run.device)
        t, m = mixflow.sample_times(batch_size, gamma, args.t_law, m_law, run.device, args.time_shift)
        label_drop_mask = torch.rand(batch_size, device=run.device) < args.label_dropout

        for batch_slice, x1, y in data.batches(step):
            inputs = x0[batch_slice], x1, t[batch_slice], m[batch_slice], y
            with run.forward_pass(networks.net, batch_slice):
                loss = compute_loss(Batch(*inputs, label_drop_mask[batch_slice], data.num_classes))
            scaler.scale(loss / args.grad_accum).backward()
            run.track(loss=loss)

        for optimizer in optimizers:
            scaler.unscale_(optimizer)
        gradient_norm = torch.nn.utils.get_total_norm([p.grad for p in weights if p.grad is not None])
        if args.grad_clip:
            torch.nn.utils.clip_grads_with_norm_(weights, args.grad_clip, gradient_norm)
        run.skip_unless_finite(gradient_norm)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()

        if ema:
            decay = min(args.ema_decay, step / (step + 9))
            with torch.no_grad():
                torch._foreach_lerp_(ema_parameters, weights, 1 - decay)
            copy_buffers(model, ema)

        if compute_validation_loss and run.counter.is_step_due(args.eval_every, or_last=True):
            run.validate(compute_validation_loss)
        if update_metadata and (run.counter.should_save_checkpoint() or run.counter.is_step_due(args.sample_every)):
            update_metadata()
        if write_preview and run.counter.is_step_due(args.sample_every):
            write_preview()


def open_biflow_run(config: RunConfig, **spec_fields: Any) -> Run:
    args = config.args
    run = open_run(config, modes=True, flows=biflow.get_learned_flows(args.w_v, args.w_x, args.w_c), **spec_fields)
    if args.shared_trunk and "shared_trunk" not in run.spec.options:
        raise UserError(f"--shared-trunk is for the transformers, and {args.model} has no such argument")
    return run


def train_biflow(
    run: Run,
    networks: Networks,
    get_inputs: Callable[[Batch], tuple[Tensor, ...]] = lambda batch: (batch.x0, batch.x1, batch.t, batch.y),
    both: Callable[..., tuple[Tensor, ...]] | None = None,
    **options: Any,
) -> None:
    """train() with BiFlow's loss, on the x0, x1, t and y of get_inputs(batch). `both` is passed to biflow_loss."""
    args, net = run.config.args, networks.net
    both = both or partial(biflow.predict_both_modes, net, args.shared_trunk)

    def compute_loss(batch: Batch) -> Tensor:
        x0, x1, t, y = get_inputs(batch)
        return biflow.biflow_loss(net, x0, x1, t, y, args.w_v, args.w_x, args.w_c, args.time_weight, both=both)[0]

    build_sampler = partial(biflow.build_sampler, networks.ema, run.metadata)
    validate = partial(biflow.compute_validation_loss, build_sampler("v" if "v" in run.spec.flows else "x").drift)
    train(run, networks, compute_loss, validate, partial(run.preview, build_sampler()), **options)
