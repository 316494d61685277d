"""MixFlow's Figure 3: N(0, 1) to two narrow modes in 5 Euler steps, beside the exact minimiser of the loss.

python -m experiments.toy
"""

import copy
from functools import partial

import torch
from scipy.stats import gaussian_kde
from torch import Tensor, nn

import sample
from experiments.common.figure import open_figure
from mixflow import mixflow_loss, sample_times
from models import MLP
from support import cli

MODES, DEVIATION = torch.tensor([[-2.0], [2.0]]), 0.1


def sample_data(count: int) -> Tensor:
    return MODES[torch.randint(2, (count,))] + DEVIATION * torch.randn(count, 1)


def compute_exact_velocity(means: Tensor, gamma: float, t: float, x: Tensor) -> Tensor:
    """For Gaussians at `means`, (K, D): the true velocity, averaged over them and over m by the likelihood of x."""
    m = t * (1 - gamma * (torch.arange(200 if gamma else 1)[:, None, None] + 0.5) / 200)
    variance = (m * DEVIATION) ** 2 + (1 - m) ** 2
    offset = x[:, None, None] - m * means  # (B, times, K, D)
    velocity = means + (m * DEVIATION**2 - (1 - m)) / variance * offset
    weights = (-(offset**2) / (2 * variance) - variance.log() / 2).sum(3).flatten(1).softmax(dim=1)
    return (weights[..., None] * velocity.flatten(1, 2)).sum(1)


def train_model(net: nn.Module, step_count: int, batch_size: int, gamma: float) -> nn.Module:
    """Not mixflow.py's loop, which standardizes the data and would move the paper's modes from ±2 to ±1."""
    optimizer = torch.optim.Adam(net.parameters(), 1e-3, fused=True)
    for _ in range(step_count):
        t, m = sample_times(batch_size, gamma, "beta" if gamma else "uniform")
        mixflow_loss(net, torch.randn(batch_size, 1), sample_data(batch_size), t, m, None).backward()
        optimizer.step()
        optimizer.zero_grad()
    return net


@cli.handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = cli.Parser(__doc__)
    parser.flag("--steps", "training, then post-training", type=cli.parse_positive_int, nargs=2, default=[20_000, 6000])
    parser.flag("--batch-size", "samples a step", type=cli.parse_positive_int, default=2048)
    parser.flag("--gamma", "MixFlow's", type=cli.parse_fraction, default=0.8)
    parser.flag("--out", "the figure", type=cli.parse_path, default="toy.png")
    args = parser.parse_args(argv)
    torch.manual_seed(0)
    x0, grid = torch.randn(10_000, 1), torch.linspace(-3.5, 3.5, 400)
    with open_figure(args.out, 2) as axes:
        for axis, title in zip(axes, ("Trained network", "Exact minimiser"), strict=True):
            axis.fill_between(grid, gaussian_kde(sample_data(len(x0)).T)(grid), color="0.85", label="data")
            axis.set(title=title, xlabel="x after 5 Euler steps", ylabel="density (KDE)")
        base = train_model(MLP(128, 3, in_channels=1, modes=False), args.steps[0], args.batch_size, gamma=0)
        for name, gamma in ("standard", 0), ("MixFlow", args.gamma):
            net = train_model(copy.deepcopy(base), args.steps[1], args.batch_size, gamma).requires_grad_(False)
            fields: list[sample.Field] = [sample.guided(net, None), partial(compute_exact_velocity, MODES, gamma)]
            for axis, field in zip(axes, fields, strict=True):
                x = sample.solve_ode(field, x0, "euler", 5)
                print(f"{axis.get_title()}, {name}: |x| has mean {x.abs().mean():.2f}, deviation {x.abs().std():.2f}")
                axis.plot(grid, gaussian_kde(x.T)(grid), label=name)


if __name__ == "__main__":
    main()
