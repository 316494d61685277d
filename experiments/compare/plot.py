"""Plot finished comparisons, one column for each, as ratios to the baseline of each method.

python -m experiments.compare.plot results/8 results/16 results/32 --out paper.pdf
"""

import json
from pathlib import Path
from typing import Any

import numpy as np

from experiments.common.figure import open_figure
from experiments.compare import DISTANCES, ROWS, VALIDATION_ROW, select_scores
from experiments.curve import compute_mean_and_deviation
from support.cli import Parser, UserError, handle_cli_errors, parse_path

FLOW = "Rectified flow"
SWEEPS = {  # the row of each value
    "τ": {0: "BiFlow V", 0.25: "tau 0.25", 0.5: "BiFlow Mix", 0.75: "tau 0.75", 1: "BiFlow X"},
    "w_c": {0: "w_c 0", 0.1: "BiFlow Mix", 0.3: "w_c 0.3", 1: "w_c 1"},
}


def plot_ratios(axis: Any, points: dict[Any, tuple[Any, Any]], **style: Any) -> None:
    """Each point has a row's scores and its baseline's, by seed. The error bars are the deviation of their ratio."""
    ratios = {x: compute_mean_and_deviation(np.divide(*pair)) for x, pair in points.items() if all(map(len, pair))}
    if ratios:
        axis.errorbar(list(ratios), *zip(*ratios.values(), strict=True), marker=".", capsize=2, **style)
    axis.axhline(1, color="black", linewidth=0.8)


def plot_distances(grid: Any, summaries: list[Any], baseline: str, prefixes: tuple[str, ...]) -> None:
    for axes, (key, title) in zip(grid, DISTANCES.items(), strict=False):
        for axis, summary in zip(axes, summaries, strict=False):
            steps = sorted({line["sampling_steps"] for line in summary["scores"]} - {0})
            for index, row in enumerate([*(name for name in ROWS if name.startswith(prefixes)), VALIDATION_ROW]):
                points: Any = {n: [select_scores(summary, name, n, key) for name in (row, baseline)] for n in steps}
                style = {"color": "0.6", "linestyle": ":"} if row == VALIDATION_ROW else {"color": f"C{index}"}
                plot_ratios(axis, points, label=row if axis is grid[0, 0] else None, **style)
            axis.set(xscale="log", xlabel=f"{summary['solver']} steps", title=f"{title}, {summary['shape']}")
            axis.set(ylabel=f"over {baseline.lower()}'s", ylim=0, xticks=steps, xticklabels=steps)
            axis.minorticks_off()


def plot_biflow(grid: Any, summaries: list[Any]) -> None:
    """The last row shows convergence, and the effect of τ and w_c at the largest number of sampling steps."""
    plot_distances(grid, summaries, FLOW, (f"{FLOW},", "BiFlow"))
    for index, summary in enumerate(summaries):
        style = {"color": f"C{index + 4}", "label": summary["shape"]}
        steps = max(line["sampling_steps"] for line in summary["scores"])
        logs = [list(map(dict, select_scores(summary, row, steps, "val_loss"))) for row in ("BiFlow V", FLOW)]
        logged_steps = sorted(logs[0][0].keys() & logs[1][0].keys()) if all(logs) else []
        points: Any = {step: [[log[step] for log in seeds] for seeds in logs] for step in logged_steps}
        plot_ratios(grid[2, 0], points, **style)
        grid[2, 0].set(xlabel="training step", ylabel="over rectified flow's", title="BiFlow's val_loss")
        for axis, (setting, rows) in zip(grid[2, 1:], SWEEPS.items(), strict=False):
            points = {x: [select_scores(summary, r, steps, "frechet") for r in (row, FLOW)] for x, row in rows.items()}
            plot_ratios(axis, points, **style)
            axis.set(xlabel=setting, ylabel="over rectified flow's", title=f"Fréchet distance at {steps} steps")


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = Parser(__doc__)
    parser.flag("comparisons", "the --out directories of experiments.compare", type=parse_path, nargs="+")
    parser.flag("--out", "one figure's file, or a directory for two PNG files", type=parse_path, default=".")
    args = parser.parse_args(argv)
    summaries, out = [], Path(args.out)
    for directory in args.comparisons:
        if not (path := Path(directory, "summary.json")).is_file():
            raise UserError(f"{directory} has no finished comparison: run python -m experiments.compare")
        summary = {"solver": "Euler"} | json.loads(path.read_bytes())
        summaries.append(summary | {"shape": " × ".join(map(str, summary["shape"]))})

    is_file, column_count = out.suffix and not out.is_dir(), max(3, len(summaries))
    with open_figure(out if is_file else out / "biflow.png", column_count, 5 if is_file else 3, height=3.0) as axes:
        plot_biflow(axes.reshape(-1, column_count), summaries)
        if is_file:
            plot_distances(axes.reshape(5, -1)[3:], summaries, "Control", ("MixFlow",))
        for axis in axes:
            axis.set_visible(axis.has_data())
    if not is_file:
        with open_figure(out / "mixflow.png", len(summaries), 2, height=3.0) as axes:
            plot_distances(axes.reshape(2, -1), summaries, "Control", ("MixFlow",))


if __name__ == "__main__":
    main()
