"""BiFlow: one network predicts both the velocity and the endpoint of a straight path, and a loss makes them agree.

    python biflow.py --data-path digits                         a laptop, minutes
    python biflow.py --model UNet                               the paper's CIFAR-10 run
    torchrun --nproc_per_node=8 biflow.py --model DiT-XL/2      the paper's ImageNet run

    --w-x 0 --w-c 0     plain rectified flow, the paper's baseline
    --w-v 0 --w-c 0     the endpoint alone (RectifiedFlow-X)

x0 is noise and x1 is data. Their path is x_t = (1-t)·x0 + t·x1, so its velocity is x1 - x0.
Equation numbers are the BiFlow paper's.

A copy of this file is a method of its own. If it defines compute_drift(net, x, t, y), that replaces build_sampler.
"""

import copy
import math
from argparse import BooleanOptionalAction, Namespace
from functools import partial

from support import config
from support.cli import Parser, UserError, handle_cli_errors, parse_fraction, parse_non_negative_float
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


def biflow_loss(
    net: Callable[..., torch.Tensor],
    x0: torch.Tensor,
    x1: torch.Tensor,
    t: torch.Tensor,
    y: Any,
    w_v: float = 1.0,
    w_x: float = 1.0,
    w_c: float = 0.1,
    time_weight: bool = False,
    *,
    weight: torch.Tensor | None = None,
    both: Callable[..., tuple[torch.Tensor, ...]] | None = None,
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss, and its three terms without their w. x0 and x1 are (B, ...); t is (B,), float32 and uniform.

    net(x, t, y, b) returns the velocity where b is 0 and the endpoint where b is 1; y is whatever it takes. Drop
    labels before this call, not inside the network, or the consistency loss would compare different classes.
    both(x, t, y), if given, returns the two modes at once, which can be faster than two calls.
    """
    dtype = x1.dtype  # the network's dtype. The arithmetic is in float32.
    x0, x1 = check_shape("x0", x0, x1).float(), x1.float()
    s = t.reshape(-1, *[1] * (x1.ndim - 1))  # t, shaped to multiply x
    x_t = (1 - s) * x0 + s * x1

    needs_v, needs_m = w_v or w_c, w_x or w_c  # a mode that no term needs is not run, so the baselines cost one pass
    if both and needs_v and needs_m:
        v, m = both(x_t.to(dtype), t, y)
    else:
        b = torch.zeros_like(t, dtype=torch.long)
        if needs_v:
            v = net(x_t.to(dtype), t, y, b)
        if needs_m:
            m = net(x_t.to(dtype), t, y, b + 1)

    terms = dict.fromkeys("vxc", x_t.new_zeros(()))
    if needs_v:
        check_shape("the predicted velocity", v, x1)
        terms["v"] = mean_square(v - (x1 - x0), weight)  # Eq. 1
    if needs_m:
        check_shape("the predicted endpoint", m, x1)
        terms["x"] = mean_square((m - x1) * ((0.5 + s).sqrt() if time_weight else 1), weight)  # Eq. 5, and A.2
    if needs_v and needs_m:
        terms["c"] = mean_square(m - (x_t + (1 - s) * v), weight)  # Eq. 6; the gradient reaches both sides
    return w_v * terms["v"] + w_x * terms["x"] + w_c * terms["c"], terms  # Eq. 7


def biflow_drift(
    net: Callable[..., torch.Tensor], x: torch.Tensor, t: torch.Tensor, y: Any, tau: float = 0.5
) -> torch.Tensor:
    """dx/dt, from one call of the network: X-flow up to time tau, and V-flow after it (Eq. 10).

    tau=-1 is V-flow throughout, and tau=1 is X-flow throughout.
    """
    out = net(x, t, y, (t <= tau).long())
    s = t.reshape(-1, *[1] * (x.ndim - 1))
    x_flow = (out - x) / (1 - s).clamp(min=1e-3)  # Eq. 9: the straight line to the endpoint
    return torch.where(s <= tau, x_flow, out).to(x.dtype)


# --- to here ---

TAU = {"v": -1.0, "x": 1.0, "mix": 0.5}  # of the three flows
RECIPES = config.RECIPES  # the defaults, which depend on the network and the data


def add_sampling_flags(parser: Parser) -> None:
    parser.add_section("BiFlow")
    parser.flag("--flow", choices=TAU, help="V-flow, X-flow or both in turn (default: mix, if both were learned)")
    parser.flag("--tau", type=parse_fraction, default=TAU["mix"], help="when mix switches from X-flow to V-flow")


def build_sampler(net: Any, metadata: dict[str, Any], flow: str | None = None, tau: float = TAU["mix"]) -> Sampler:
    """How sample.py and the previews sample `net`. `metadata` is its checkpoint's config."""
    if flow is None or flow not in metadata["flows"]:  # a guide may lack the flow of the network that it guides
        flow = metadata["flows"][0]
    settings = {"flow": flow, "tau": tau} if flow == "mix" else {"flow": flow}
    tau = tau if flow == "mix" else TAU[flow]
    return Sampler(partial(biflow_drift, net, tau=tau), settings, jump_times=[tau], is_singular_at_end=tau >= 1)


def get_learned_flows(w_v: float, w_x: float, w_c: float) -> list[str]:
    """Return the flows that can sample a run with these loss weights, the default first."""
    if not (w_v or w_x):
        raise UserError("--w-v and --w-x are both 0, so the loss would not depend on the data")
    return ["mix", "v", "x"] if w_c or (w_v and w_x) else ["v"] if w_v else ["x"]


def predict_both_modes(
    net: Callable[..., torch.Tensor], shared_trunk: bool, x: torch.Tensor, t: torch.Tensor, y: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """One call on a doubled batch. A network with a shared trunk (ours) doubles it itself, where b enters."""
    b = torch.arange(2 * len(x), device=x.device) // len(x)
    inputs = [tensor if shared_trunk else torch.cat([tensor, tensor]) for tensor in (x, t, y)]
    return net(*inputs, b).chunk(2)


def compute_validation_loss(
    drift: Callable[..., torch.Tensor], x0: torch.Tensor, x1: torch.Tensor, t: torch.Tensor, y: torch.Tensor
) -> torch.Tensor:
    """The loss of plain flow matching, which is comparable across methods."""
    return biflow_loss(lambda x, t, y, b: drift(x, t, y), x0, x1, t, y, w_x=0, w_c=0)[0]


def sample_timesteps(count: int, args: Namespace, device: torch.device) -> torch.Tensor:
    t = torch.rand(count, device=device)
    if args.t_law == "logit-normal":
        t = torch.special.ndtri(t).sigmoid()  # the sigmoid of a standard normal sample
    return t / (args.time_shift - (args.time_shift - 1) * t)  # SD3's shift: above 1, towards the noise


def get_learning_rate(step: int, last_step: int, args: Namespace) -> float:
    """A linear warm-up, then the schedule. Steps count from 1."""
    if step <= args.warmup_steps:
        return args.lr * step / args.warmup_steps
    progress = (step - 1 - args.warmup_steps) / (last_step - args.warmup_steps)
    factors = {"constant": 1, "linear": 1 - progress, "cosine": (1 + math.cos(math.pi * progress)) / 2}
    return args.lr * factors[args.lr_schedule]


def add_flags(parser: Parser) -> Parser:
    parser.add_section("BiFlow")
    flag = parser.flag
    flag("--w-v", type=parse_non_negative_float, default=1.0, help="weight of the velocity loss")
    flag("--w-x", type=parse_non_negative_float, default=1.0, help="weight of the endpoint loss")
    flag("--w-c", type=parse_non_negative_float, default=0.1, help="weight of the consistency loss")
    flag("--t-law", choices=("uniform", "logit-normal"), default="uniform", help="the distribution of t")
    flag("--time-weight", action="store_true", help="multiply the endpoint loss by 0.5 + t")
    flag("--shared-trunk", action=BooleanOptionalAction, default=False, help="ours: b enters the last quarter of a DiT")
    return config.add_training_flags(parser, __file__, RECIPES)  # --model, --data-path, --lr and the rest


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    run_config = config.resolve_config(add_flags(Parser(__doc__)), argv, RECIPES)
    args = run_config.args  # from the command line, else the resumed run or --init-from, else the recipe
    flows = get_learned_flows(args.w_v, args.w_x, args.w_c)
    data = open_data(args, run_config.device, run_config.resumed, run_config.parent)
    run = Run(run_config, data, modes=True, flows=flows)
    if args.shared_trunk and "shared_trunk" not in run.spec.options:
        raise UserError(f"--shared-trunk is for the transformers, and {args.model} has no such argument")

    with run.building():
        model = build_model(run.spec)  # MODELS[args.model](input_size, in_channels, num_classes, modes=...)
    run.initialize(model)  # from --init-from, if it is given
    ema = copy.deepcopy(model).eval().requires_grad_(False)
    net = run.distribute(model, ema)  # the model, compiled and on all ranks
    both = partial(predict_both_modes, net, args.shared_trunk)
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
        t = sample_timesteps(batch_size, args, run.device)
        label_drop_mask = torch.rand(batch_size, device=run.device) < args.label_dropout

        for batch_slice, x1, y in data.batches(step):
            y = y.masked_fill(label_drop_mask[batch_slice].view(-1, *[1] * (y.ndim - 1)), data.num_classes)  # null
            with run.forward_pass(net, batch_slice):  # mixed precision, and a seed for the network's own dropout
                inputs = x0[batch_slice], x1, t[batch_slice], y
                loss, terms = biflow_loss(net, *inputs, args.w_v, args.w_x, args.w_c, args.time_weight, both=both)
            scaler.scale(loss / args.grad_accum).backward()
            run.track(loss=loss, **terms)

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
            sampler = resolve_sampler(globals(), ema, run.metadata, flow="v" if "v" in flows else "x")
            run.validate(partial(compute_validation_loss, sampler.drift))
        if run.counter.is_step_due(args.sample_every):
            run.preview(resolve_sampler(globals(), ema, run.metadata))


if __name__ == "__main__":
    main()
