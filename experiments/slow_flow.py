"""MixFlow's Figures 1 and A.1: at what time m is the true interpolation closest to a sampler's state at time t?

    python -m experiments.slow_flow results/sit results/mixflow

Each path starts on a true interpolation at t = 0.05 (ours), so that it has an x0 and an x1 to be compared with.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

import sample
from experiments.common.figure import name_runs, open_figure
from experiments.paths import trace_euler_path
from mixflow import get_path_coefficients
from support import cli, distributed, solvers
from support.data.loader import Loader, open_data
from support.model_spec import Checkpoint


class Subject(NamedTuple):
    net: Any
    encode: Callable[[Tensor], Tensor] | None = None  # from the loader's batches to the network's space
    time_shift: float = 1.0  # of the sampler's steps


def find_nearest_time(x: Tensor, x0: Tensor, x1: Tensor, path_type: str) -> Tensor:
    """(B, D) each -> (B,): Eq. 12's projection, or on the curved path the best of 1,000 times."""
    if path_type == "Linear":
        return ((x - x0) * (x1 - x0)).sum(1) / (x1 - x0).square().sum(1)
    times = torch.linspace(0, 1, 1000, device=x.device)
    coefficients = torch.stack(get_path_coefficients(times, path_type)[:2])  # (2, 1000)
    ends = torch.stack([x1, x0], dim=1)  # (B, 2, D)
    distance = ((ends @ ends.mT @ coefficients - 2 * ends @ x[..., None]) * coefficients).sum(1)  # squared, less |x|²
    return times[distance.argmin(1)]


def compute_slowed_times(net: Any, x1: Tensor, y: Tensor, times: list[float]) -> Tensor:
    """(times, B): the slowed time of each state on Euler's paths, with the published sampler's time labels."""
    x0, path_type = torch.randn_like(x1), net.spec.path_type
    a, s, _, _ = get_path_coefficients(torch.tensor(times[0]), path_type)
    states = trace_euler_path(sample.guided(net, y), a * x1 + s * x0, times).flatten(2)
    return torch.stack([find_nearest_time(x, x0.flatten(1), x1.flatten(1), path_type) for x in states]).cpu()


def open_training_data(name: str, subject: Subject, args: Namespace, device: torch.device) -> Loader:
    """Open the data as a resumed run would, but without flips."""
    spec, config = subject.net.spec, subject.net.flags
    if "v" not in spec.flows or spec.has_custom_drift:
        raise cli.UserError(f"{name} does not predict the velocity")
    data_path = args.data_path or config.get("data_path", "data/imagenet")
    flags = Namespace(data_path=data_path, cache_dir=args.cache_dir or config.get("cache_dir", "cache"))
    vars(flags).update(image_size=spec.space.image_size, vae=spec.space.vae, precision="auto", num_workers=4)
    vars(flags).update(labels=bool(spec.num_classes or spec.space.condition_shape), flip=False, val_path=None)
    vars(flags).update(global_batch_size=min(args.per_proc_batch_size, args.num_samples), global_seed=0, grad_accum=1)
    data = open_data(flags, device, Checkpoint(0, spec, {}, config))
    has_same_shape = subject.encode or data.space.shape == spec.space.shape
    has_same_labels = data.num_classes == spec.num_classes and data.space.condition_shape == spec.space.condition_shape
    if not (has_same_shape and has_same_labels):
        raise cli.UserError(f"{name} was trained on other classes, conditions or shapes than {data_path} has")
    return data


def add_flags(parser: cli.Parser) -> cli.Parser:
    parser.flag("runs", "checkpoints or run directories", type=cli.parse_path, nargs="+")
    parser.flag("--data-path", "the training data (default: the checkpoint's, or data/imagenet)", type=cli.parse_path)
    parser.flag("--cache-dir", "of the preprocessed data (default: the checkpoint's, or cache)", type=cli.parse_path)
    parser.flag(
        "--num-samples", "paths for each run, rounded up to batches", type=cli.parse_positive_int, default=20_000
    )
    parser.flag("--num-sampling-steps", "Euler steps", type=cli.parse_positive_int, default=50)
    parser.flag("--per-proc-batch-size", "paths in a batch", type=cli.parse_positive_int, default=100)
    parser.flag("--out", "the figure", type=cli.parse_path, default="slow_flow.png")
    return parser


@torch.no_grad()
def plot_slow_flow(args: Namespace, load: Callable[[Path], Subject]) -> None:
    device = distributed.init_distributed()
    subjects = {name: load(path) for name, path in name_runs(args.runs).items()}  # validates all runs first
    loaders = {name: open_training_data(name, subject, args, device) for name, subject in subjects.items()}
    with open_figure(args.out, len(loaders)) as axes:
        for (name, data), axis in zip(loaders.items(), axes, strict=True):
            net, encode, time_shift = subjects.pop(name)
            times = solvers.make_time_grid(args.num_sampling_steps, time_shift, start=0.05)
            distributed.seed_torch(0)
            steps = range(1, math.ceil(args.num_samples / data.local_batch_size) + 1)
            batches = ((encode(x1) if encode else x1, y) for step in steps for _, x1, y in data.batches(step))
            m = torch.cat([compute_slowed_times(net.to(device), x1, y, times) for x1, y in batches], dim=1)
            low, high = m[-1].aminmax()
            print(f"{name}: m ends between {low:.2f} and {high:.2f}, which suggests --gamma {1 - low.clamp(0, 1):.2f}")
            axis.fill_between(times, m.amin(1), m.amax(1), alpha=0.3, label="range")
            axis.plot(times, m.mean(1), label="mean")
            axis.plot(times, times, "k--", linewidth=1, label="m = t")
            axis.set(xlabel="sampling time t", ylabel="slowed time m", title=f"{name} ({net.spec.path_type})")


@cli.handle_cli_errors
def main(argv: list[str] | None) -> None:
    plot_slow_flow(add_flags(cli.Parser(__doc__)).parse_args(argv), lambda path: Subject(sample.load_model(path)))


if __name__ == "__main__":
    main()
