"""Train both methods and their controls, and score each at several numbers of sampling steps (docs/results.md).

    python -m experiments.compare --out results/digits --features pixels -- --data-path digits --model DiT-T/4

Flags after -- go to the trainers. With a --val-path, the validation data is scored too, as the lower bound. The same
command resumes after an interruption.
"""

import importlib
import json
import sys
import tempfile
import time
from argparse import Namespace
from contextlib import redirect_stdout
from itertools import product
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import biflow
import sample
from eval_fid import print_table
from experiments.curve import DistanceScorer, format_mean, read_evenly_spaced, score_checkpoint, write_json
from support import cli, config
from support.cli import Parser, UserError, handle_cli_errors, make_number_parser, parse_path, parse_positive_int
from support.data.loader import open_data
from support.metrics import read_log

CREATOR = "a comparison by bimixflow"
DISTANCES = {key: DistanceScorer.titles[key] for key in ("frechet", "sliced")}
VALIDATION_ROW = "Held-out data"
RUNS = {  # the trainer's module and its flags
    "flow": "biflow --w-x 0 --w-c 0",
    "biflow": "biflow",
    "quick": "experiments.quick",
    "control": "mixflow --gamma 0 --t-law uniform",
    **{f"w_c-{w_c}": f"biflow --w-c {w_c}" for w_c in (0, 0.3, 1)},
    **{f"gamma-{gamma}": f"mixflow --gamma {gamma}" for gamma in (0.8, 0.2)},
}


class Row(NamedTuple):
    run: str
    length: float  # in multiples of --steps
    sampling_flags: str = ""
    parent: "Row | None" = None  # its --init-from


CONVERGED = Row("flow", 2)
ROWS = {
    "Rectified flow": Row("flow", 1),
    "Rectified flow, twice the steps": CONVERGED,
    **{f"BiFlow {flow}": Row("biflow", 1, f"--flow {flow.lower()}") for flow in ("V", "X", "Mix")},
    "Control": Row("control", 0.25, "", CONVERGED),
    "MixFlow 0.8, published sampler": Row("gamma-0.8", 0.25, "--no-catch-up", CONVERGED),
    "MixFlow 0.8, catch-up": Row("gamma-0.8", 0.25, "--catch-up", CONVERGED),
    "MixFlow 0.2, published sampler": Row("gamma-0.2", 0.25, "--no-catch-up", CONVERGED),
    "MixFlow 0.2, catch-up": Row("gamma-0.2", 0.25, "--catch-up", CONVERGED),
    "Quick recipe": Row("quick", 0.5),
    **{f"tau {tau}": Row("biflow", 1, f"--tau {tau}") for tau in (0.25, 0.75)},
    **{f"w_c {w_c}": Row(f"w_c-{w_c}", 1) for w_c in (0, 0.3, 1)},
}


def run_trainer(args: Namespace, run: str, directory: Path, flags: str, *more_flags: str) -> None:
    module, *run_flags = f"{RUNS[run]} {flags} --sample-every 0 --keep-last 0".split()
    importlib.import_module(module).main([*args.training, *run_flags, *more_flags, "--results-dir", str(directory)])


def train_row(args: Namespace, row: Row, seed: int) -> Path:
    """Return the row's checkpoint, after training it and its parent if necessary."""
    directory, steps = Path(args.out, f"seed{seed}", row.run), round(row.length * args.steps)
    if not (path := directory / "checkpoints" / f"{steps:07d}.pt").exists():
        parent_flags = ["--init-from", str(train_row(args, row.parent, seed))] if row.parent else []
        flags = f"--max-steps {steps} --ckpt-every {args.steps} --global-seed {seed}"
        run_trainer(args, row.run, directory, flags, *parent_flags)
    return path


def measure_seconds_per_sample(args: Namespace, run: str) -> float:
    with tempfile.TemporaryDirectory() as directory:
        flags = f"--max-steps {4 * args.timed_steps} --log-every {args.timed_steps} --ckpt-every 0 --eval-every 0"
        run_trainer(args, run, Path(directory), flags)
        return 1 / median(record["images_per_s"] for record in read_log(Path(directory))[1:])  # the first is warm-up


def fit_steps(args: Namespace, stages: list[Row], costs: dict[str, float], batch_size: int, seconds: float) -> int:
    """Assume that a network evaluation costs half a training sample, and that saving and scoring take 20%."""
    evaluations = len(args.rows) * args.num_samples * sum(steps or 100 for steps in args.sampling_steps)
    training_seconds = 0.8 * seconds / len(args.seeds) - evaluations * costs["flow"] / 2
    lengths = {stage.run: stage.length for stage in sorted(stages, key=lambda stage: stage.length)}  # the longest
    steps = 4 * int(training_seconds / sum(length * costs[run] * batch_size for run, length in lengths.items()) / 4)
    if steps < 4:
        raise UserError(f"--minutes {args.minutes:g} leaves no time to train: raise it, or lower --num-samples")
    return steps


def read_state(args: Namespace) -> dict[str, Any]:
    """Return the settings, the steps and the timings of the comparison in --out, or those of a new one."""
    path, settings = Path(args.out, "settings.json"), {k: vars(args)[k] for k in ("training", "steps", "minutes")}
    if not any(path.parent.glob("[!.]*")):
        return {"about": CREATOR, "settings": settings, "steps": None if args.minutes else args.steps, "costs": {}}
    if not path.exists() or CREATOR.encode() not in path.read_bytes():
        raise UserError(f"{args.out} is not empty and contains no comparison: choose another --out")
    state = {"costs": {}} | json.loads(path.read_bytes())
    if state["settings"] | settings != state["settings"]:
        raise UserError(f"{args.out} has a comparison with other --steps, --minutes or training flags: change --out")
    return state


def score_row(args: Namespace, name: str, seed: int, steps: int, scorer: DistanceScorer) -> dict[str, Any]:
    path = train_row(args, ROWS[name], seed)
    solver = f"--sampling-method {args.sampling_method} --num-sampling-steps {steps}" if steps else ""
    flags = f"{ROWS[name].sampling_flags} {solver} --num-samples {args.num_samples} --per-proc-batch-size 200"
    record = score_checkpoint(path, flags.split(), scorer)
    log = [line for line in read_log(path.parent.parent) if "val_loss" in line and line["step"] <= record["step"]]
    return {key: record[key] for key in scorer.titles} | {"val_loss": [(r["step"], r["val_loss"]) for r in log]}


def select_scores(summary: dict[str, Any], row: str, steps: int, key: str) -> list[Any]:
    """Return one value for each seed, or none if the row was not scored."""
    return [line[key] for line in summary["scores"] if (line["row"], line["sampling_steps"]) == (row, steps)]


def print_tables(args: Namespace, summary: dict[str, Any]) -> None:
    solvers = {steps: f"{steps} {summary['solver']} steps" if steps else "Dopri5" for steps in args.sampling_steps}
    for key, title in DISTANCES.items():
        rows = []
        for name in dict.fromkeys(line["row"] for line in summary["scores"]):
            row = {title: name}
            if cost := summary["costs"].get(name):
                row |= {"Steps": f"{cost['steps']:,}", "Time": f"{cost['time']:.2f}"}
            row |= {solver: format_mean(select_scores(summary, name, steps, key)) for steps, solver in solvers.items()}
            rows.append(row | {"Spread": format_mean(select_scores(summary, name, args.sampling_steps[-1], "spread"))})
        print_table(rows)
        print()
    print("Time is the training time over rectified flow's. Spread is the last solver's deviation over the data's.")


def parse_flags(argv: list[str] | None) -> Namespace:
    parser, non_negative = Parser(__doc__), cli.parse_non_negative_int
    flag = parser.flag
    flag("training", "flags for the trainers", nargs="*")
    flag("--out", "a directory for the runs and scores", type=parse_path, required=True)
    flag("--steps", "BiFlow's; MixFlow adds a quarter to twice as many", type=parse_positive_int, default=2000)
    flag("--minutes", "choose --steps to fit this total duration", type=make_number_parser(float, 0.01))
    flag("--seeds", "the training seeds", type=non_negative, nargs="+", default=[0, 1, 2])
    flag("--rows", "name prefixes; also Quick, tau, w_c", nargs="+", default=["Rect", "BiFlow", "Control", "MixFlow"])
    flag("--sampling-method", "the fixed-step solver", choices=sample.FIXED_STEP, default="euler")
    flag("--sampling-steps", "its step counts; 0 selects Dopri5", type=non_negative, nargs="+", default=[2, 5, 10, 50])
    flag("--num-samples", "for each score", type=make_number_parser(int, 2), default=1000)
    flag("--features", "of images, for the Fréchet distance", choices=("pixels", "dinov2"), default="dinov2")
    flag("--dinov2-size", "DINOv2-small's input size", type=parse_positive_int, default=112)
    flag("--timed-steps", "the length of each of three timed intervals", type=parse_positive_int, default=20)
    args = parser.parse_args(argv)
    for key, factor in ("steps", 4), ("dinov2_size", 14):
        if vars(args)[key] % factor:
            raise UserError(f"{cli.format_flag(key)} must be a multiple of {factor}, got {vars(args)[key]}")
    if unknown := [prefix for prefix in args.rows if not any(name.startswith(prefix) for name in ROWS)]:
        raise UserError(f"--rows {unknown[0]} matches none of the rows, which are: {'; '.join(ROWS)}")
    args.rows = [name for name in ROWS if name.startswith(tuple(args.rows))]
    return args


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    start_time, args = time.monotonic(), parse_flags(argv)
    state = read_state(args)
    training_argv = [*args.training, "--results-dir", args.out]
    training = config.resolve_config(biflow.add_flags(Parser(None)), training_argv, biflow.RECIPES)
    if training.args.lr_schedule != "constant":
        raise UserError("--lr-schedule must be constant, since one run is scored at several lengths")
    stages = {name: [stage for stage in (ROWS[name].parent, ROWS[name]) if stage] for name in args.rows}
    all_stages, costs = [stage for name in args.rows for stage in stages[name]], state["costs"]
    summary: dict[str, Any] = {"solver": args.sampling_method.capitalize(), "costs": {}, "scores": []}

    with redirect_stdout(sys.stderr):  # stdout has only the tables
        data = open_data(training.args, training.device, parent=training.parent)
        scorer = DistanceScorer(data, args.features, args.dinov2_size, max(5000, args.num_samples))
        for run in sorted({"flow", *(stage.run for stage in all_stages)} - costs.keys()):
            costs[run] = measure_seconds_per_sample(args, run)
        seconds = 60 * (args.minutes or 0) - (time.monotonic() - start_time)
        args.steps = state["steps"] or fit_steps(args, all_stages, costs, data.batch_size, seconds)
        write_json(Path(args.out, "settings.json"), state | {"steps": args.steps})
        for seed, name, steps in product(args.seeds, args.rows, args.sampling_steps):
            labels = {"row": name, "seed": seed, "sampling_steps": steps}
            summary["scores"].append(labels | score_row(args, name, seed, steps, scorer))
        if data.validation_data:
            x = read_evenly_spaced(data.validation_data, args.num_samples)
            if len(x) < args.num_samples:
                print(f"--val-path has {len(x)} samples, fewer than --num-samples, so its distances are too high")
            record = scorer.score_samples(x) | {"row": VALIDATION_ROW}
            for seed, steps in product(args.seeds, args.sampling_steps):
                summary["scores"].append(record | {"seed": seed, "sampling_steps": steps})

    for name in args.rows:
        steps = round(args.steps * sum(stage.length for stage in stages[name]))
        relative_time = sum(stage.length * costs[stage.run] for stage in stages[name]) / costs["flow"]
        summary["costs"][name] = {"steps": steps, "time": relative_time}
    write_json(Path(args.out, "summary.json"), summary | {"shape": data.space.shape})
    print_tables(args, summary)
