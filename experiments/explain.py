"""A diagram of both methods, from the exact fields of two-dimensional data: python -m experiments.explain"""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from experiments.common.figure import open_figure
from experiments.paths import trace_euler_path
from experiments.toy import DEVIATION, compute_exact_velocity
from support import cli, solvers

ANGLES = torch.linspace(-2.0, 2.0, 60)
MEANS = torch.stack([6.2 + 1.7 * ANGLES.cos(), 2.1 * ANGLES.sin()], dim=1)  # Gaussians along an arc
BLUE, ORANGE, GREEN = "#1f6fb4", "#e8710a", "#2a8a4a"


def add_label(axis: Any, text: str, point: Tensor, position: tuple[float, float], color: str, marker: str = "") -> None:
    axis.plot(*point, marker=marker, color=color, markersize=9, zorder=5)
    line = {"arrowstyle": "-", "color": color, "lw": 0.6, "shrinkB": 4}
    axis.annotate(text, point.tolist(), position, color=color, ha="center", va="center", arrowprops=line)


def plot_biflow(axis: Any, x0: Tensor) -> None:
    field = partial(compute_exact_velocity, MEANS, 0)  # at the minimiser of the loss, X-flow equals V-flow
    states = trace_euler_path(field, torch.cat([torch.tensor([[-0.5, 0.55]]), x0]), solvers.make_time_grid(50))
    axis.plot(*states[:26].unbind(2), color=ORANGE, lw=0.6, alpha=0.35)  # X-flow until t = 0.5
    axis.plot(*states[25:].unbind(2), color=BLUE, lw=0.6, alpha=0.35)  # V-flow
    t, x = 18 / 50, states[18, 0]
    v = field(t, x[None])[0]
    endpoint = x + (1 - t) * v
    axis.plot(*torch.stack([x, endpoint]).T, "--", color=GREEN)
    axis.arrow(*x.tolist(), *(v / 4).tolist(), color=BLUE, width=0.04, zorder=4)
    add_label(axis, "state xₜ", x, (0.9, 2.7), "black", "o")
    add_label(axis, "velocity v", x + v / 7, (3.4, 2.7), BLUE)
    add_label(axis, "endpoint x̂₁", endpoint, (6.6, 2.9), ORANGE, "D")
    add_label(axis, "a loss makes them agree:\nx̂₁ = xₜ + (1 − t) v", x.lerp(endpoint, 0.7), (3.4, -2.7), GREEN)
    axis.set_title("BiFlow: one network, two predictions")


def plot_mixflow(axis: Any, x0: Tensor, x1: Tensor) -> None:
    axis.plot(*torch.stack([x0, x1]).unbind(2), color="0.5", lw=0.6, alpha=0.3)
    start, end, t, gamma = torch.tensor([-0.5, -0.4]), MEANS[42], 0.7, 0.8
    earliest, x_m, x_t = (start.lerp(end, time) for time in ((1 - gamma) * t, 0.4, t))
    axis.plot(*torch.stack([start, end]).T, ".-", color="black", lw=1)
    axis.plot(*torch.stack([earliest, x_t]).T, color=ORANGE, lw=9, alpha=0.4, solid_capstyle="butt")
    axis.arrow(*x_m.tolist(), *((end - start) / 6).tolist(), color=BLUE, width=0.04, zorder=4)
    add_label(axis, "standard input,\nat time t", x_t, (5.2, 2.8), "black", "o")
    add_label(axis, "MixFlow's input, from a time\nm < t but labelled t", x_m, (0.9, 2.8), ORANGE, "o")
    add_label(axis, "the target stays x₁ − x₀", x_m + (end - start) / 10, (3.4, -2.7), BLUE)
    axis.set_title("MixFlow: train on states that lag")


@cli.handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = cli.Parser(__doc__)
    parser.flag("--out", "the figure", type=cli.parse_path, default="methods.png")
    torch.manual_seed(0)
    x0, x1 = torch.randn(500, 2), MEANS[torch.randint(len(MEANS), (500,))] + DEVIATION * torch.randn(500, 2)
    with open_figure(parser.parse_args(argv).out, 2) as axes:
        for axis in axes:
            for points, label, x, color in (x0, "noise x₀", -1.3, "0.8"), (x1, "data x₁", 7.3, "0.45"):
                axis.scatter(*points.T, s=4, color=color, lw=0)
                axis.text(x, -2.7, label, color="0.35", ha="center", va="center")
            axis.set(xlim=(-2.6, 8.5), ylim=(-3.3, 3.5), aspect="equal", frame_on=False, xticks=[], yticks=[])
        plot_biflow(axes[0], x0[:24])
        plot_mixflow(axes[1], x0[:25], x1[:25])


if __name__ == "__main__":
    main()
