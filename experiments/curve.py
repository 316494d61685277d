"""Score the checkpoints of runs, print a table over runs and seeds, and plot the losses and the score.

    python -m experiments.curve results/biflow results/baseline --sample "--cfg-scale 1.5 --cfg-channels 3"
    python -m experiments.curve results/w_c-* --against w_c
    python -m experiments.curve results/seed* --sweep cfg-scale=1,1.5,2 sampling-method=euler,adams global-seed=0,1

Scores are cached in RUN/scores, so running it again scores only new checkpoints. With --against or --sweep, only each
run's last checkpoint is scored. Runs that differ only in --global-seed share a row. It also runs under torchrun.
"""

import inspect
import json
import shlex
import zipfile
from argparse import Namespace
from collections import Counter, defaultdict
from contextlib import suppress
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

import eval_fid
import sample
from experiments.common.figure import check_output_path, name_runs, open_figure
from support import checkpoint, cli, config, distributed
from support.cli import Parser, UserError, handle_cli_errors, parse_path
from support.data.images import configure_pillow
from support.data.loader import Loader, open_data
from support.distributed import print_on_rank_zero, run_on_rank_zero
from support.feature_extractors import DINOv2
from support.filesystem import compute_digest, open_atomic
from support.metrics import Record, read_log
from support.precision import autocast, configure_tf32, resolve_precision

# The keys of a checkpoint's config that may differ between the seeds of one experiment.
SEED_KEYS = config.RESUME_MUTABLE_KEYS + "global_seed stream_seed run_id inherited parent_checksum lead grain".split()


class FidScorer:
    """sample.py, then eval_fid.py."""

    def __init__(self, reference: str, flags: list[str]) -> None:
        args = eval_fid.add_flags(Parser(None)).parse_args([*flags, "--", reference, reference])
        self.evaluator = eval_fid.Evaluator(args)
        self.fingerprint = self.evaluator.fingerprint
        self.titles = eval_fid.INCEPTION_TITLES if args.features == "inception" else {"fd_dinov2": "FD-DINOv2"}

    def score_model(self, path: Path, flags: list[str], samples_path: Path) -> Record:
        with cli.exit_stack:  # the unwrapped main() raises UserError instead of exiting
            inspect.unwrap(sample.main)([*flags, "--ckpt", str(path), "--out", str(samples_path)])
        configure_tf32("fp32")
        record = self.evaluator.score_samples(eval_fid.open_image_set(str(samples_path), self.evaluator.net))
        run_on_rank_zero(samples_path.unlink)  # 10 GB for ImageNet
        return record | {"network_evaluations": record["protocol"].get("network_evaluations")}


class DistanceScorer:
    """Two distances from unclipped samples to the training data, and the ratio of their standard deviations."""

    titles = {"frechet": "Fréchet distance", "sliced": "Sliced Wasserstein distance", "spread": "Spread"}

    def __init__(self, data: Loader, features: str, dinov2_size: int = 112, reference_count: int = 5000) -> None:
        data.prepare()
        self.data = data
        uses_dinov2 = features == "dinov2" and not data.space.is_array
        self.dinov2 = DINOv2("facebook/dinov2-small", dinov2_size).to(data.device) if uses_dinov2 else None
        self.fingerprint = compute_digest(data.get_fingerprint(), uses_dinov2 and dinov2_size, reference_count)
        reference = read_evenly_spaced(data, reference_count)
        self.moments = self.compute_moments(reference)
        self.reference = reference.flatten(1).double().cpu()
        principal_axes = torch.linalg.eigh(torch.atleast_2d(self.reference.T.cov())).eigenvectors[:, -32:]
        generator = torch.Generator().manual_seed(0)
        random_axes = torch.randn(len(principal_axes), 32, generator=generator, dtype=torch.float64)
        self.axes = torch.cat([principal_axes, F.normalize(random_axes, dim=0)], dim=1)

    def compute_moments(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the mean and covariance of the decoded samples' DINOv2 features, or else of their values."""
        features = self.data.vae.decode(x, self.data.space)
        if self.dinov2:
            with autocast(x.device, resolve_precision("auto", x.device, training=False, allow_bf16=True)):
                batches = features.expand(-1, 3, -1, -1).split(100)
                features = torch.cat([self.dinov2(127.5 * (batch + 1))[""] for batch in batches])
        features = features.flatten(1).double()
        return features.mean(0), torch.atleast_2d(features.T.cov())

    def score_samples(self, x: Tensor) -> Record:
        """`x` is in the network's space, where the sliced distance and the spread are measured."""
        values = x.flatten(1).double().cpu()
        levels = (torch.arange(len(x), dtype=torch.float64) + 0.5) / len(x)
        differences = (values @ self.axes).sort(dim=0).values - (self.reference @ self.axes).quantile(levels, dim=0)
        return {
            "frechet": eval_fid.compute_frechet_distance(*self.moments, *self.compute_moments(x)),
            "sliced": float(differences.abs().mean()),  # in one dimension, the mean difference of equal quantiles
            "spread": float((values.var(0).sum() / self.reference.var(0).sum()).sqrt()),
        }

    def score_model(self, path: Path, flags: list[str], samples_path: Path) -> Record:
        parser = sample.add_options(Parser(None))
        parser.flag("--num-samples", "", type=cli.make_number_parser(int, 2), default=1000)
        options = vars(parser.parse_args(flags))
        count, batch_size = options["num_samples"], options.pop("per_proc_batch_size")
        net = sample.load_model(path, device=self.data.device)
        if net.spec.space != self.data.space:
            raise UserError("it was trained on other data than the first run")
        if conditions := self.data.dataset.conditions:
            options["conditions"] = conditions.rows[np.linspace(0, len(self.data) - 1, count).astype(int)]
        calls: list[None] = []
        net.register_forward_hook(lambda *_: calls.append(None))
        x = sample.draw(net, output_type="latent", batch_size=batch_size, **options)
        return self.score_samples(x) | {"network_evaluations": len(calls) / -(-count // batch_size)}


def read_evenly_spaced(data: Loader, limit: int) -> Tensor:
    return data.get_fixed_batch(np.linspace(0, len(data) - 1, min(len(data), limit)).astype(int))[1]


def write_json(path: Path, contents: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open_atomic(path) as file:
        file.write(json.dumps(contents, indent=1).encode())


def compute_cache_key(flags: list[str], scorer: Any) -> str:
    """A flag may name a file, such as --method's, which can be edited."""
    return compute_digest(flags, scorer.fingerprint, [Path(f).stat().st_mtime_ns for f in flags if Path(f).is_file()])


def score_checkpoint(path: Path, flags: list[str], scorer: Any, log_record: Record | None = None) -> Record:
    """Score RUN/checkpoints/STEP.pt with these sampling flags, unless RUN/scores has the result for its content."""
    score_path = path.parent.parent / "scores" / f"{path.stem}-{compute_cache_key(flags, scorer)}.json"

    def read_record() -> Record:
        with zipfile.ZipFile(path if zipfile.is_zipfile(path) else checkpoint.verify_checkpoint(path)) as archive:
            digest = compute_digest([member.CRC for member in archive.infolist()])
        if score_path.exists() and (record := json.loads(score_path.read_bytes()))["digest"] == digest:
            return record
        return {"step": int(path.stem), "digest": digest, "config": checkpoint.read_checkpoint(path).config}

    if "log" not in (record := run_on_rank_zero(read_record)):
        samples_path = score_path.with_name(f"{score_path.stem}-{record['digest']}.npz")
        record |= scorer.score_model(path, flags, samples_path) | {"log": log_record}
        run_on_rank_zero(lambda: write_json(score_path, record))
        print_on_rank_zero(f"scored {shlex.join([str(path), *flags])}")
    return record


def score_run(run: Path, flags: list[str], scorer: Any, is_last_only: bool, errors: list[str]) -> list[Record]:
    """Return the records in order of step. A checkpoint that cannot be scored adds a message to `errors`."""
    paths, log = run_on_rank_zero(lambda: (checkpoint.list_checkpoints(run / "checkpoints"), read_log(run)))
    log_by_step = {record["step"]: record for record in log}
    records = {}
    # A checkpoint that --keep-last deleted retains its score. If its step was trained again, the log record differs.
    for path in [] if is_last_only else run.glob(f"scores/*-{compute_cache_key(flags, scorer)}.json"):
        record = json.loads(path.read_bytes())
        if record["log"] and record["log"] == log_by_step.get(record["step"]):
            records[record["step"]] = record
    for path in paths[-1:] if is_last_only else paths:
        try:
            records[int(path.stem)] = score_checkpoint(path, flags, scorer, log_by_step.get(int(path.stem)))
        except (UserError, FileNotFoundError) as error:
            if path.exists():  # otherwise a running trainer has just deleted it
                errors.append(f"cannot score {path}: {error}")
    return [records[step] | {"checkpoint": run / f"checkpoints/{step:07d}.pt"} for step in sorted(records)]


def group_seeds(records: list[Record]) -> list[list[Record]]:
    """Group the records that have equal settings, but distinct pairs of a training seed and a sampling seed."""
    groups, seed_counts = defaultdict(list), Counter[tuple[Any, ...]]()
    for record in records:
        settings = {key: value for key, value in record["config"].items() if key not in SEED_KEYS}
        key = compute_digest(record["step"], sorted(settings.items()), record["swept"])
        seed_key = key, record["config"]["global_seed"], record["sampling_seed"]
        seed_counts[seed_key] += 1
        groups[key, seed_counts[seed_key]].append(record)
    return list(groups.values())


def compute_mean_and_deviation(values: Any) -> tuple[float, float]:
    values = np.array(values, float)  # None becomes NaN
    return values.mean(), values.std(ddof=1) if len(values) > 1 else 0


def format_mean(values: Any) -> str:
    mean, deviation = compute_mean_and_deviation(values)
    return "n/a" if np.isnan(mean) else f"{mean:.5g}" + (f" ± {deviation:.2g}" if len(set(values)) > 1 else "")


def report_scores(axis: Any, records: list[Record], titles: dict[str, str], against: str) -> None:
    """Print the table and each run's best checkpoint, and plot the first score against the setting `against`."""
    metric, title = next(iter(titles.items()))
    rows, series = [], defaultdict(list)
    for group in group_seeds(records):
        first, name = group[0], ", ".join(dict.fromkeys(record["run"] for record in group))
        columns = (titles | {"network_evaluations": "Network evaluations"}).items()
        means = {heading: format_mean([record[key] for record in group]) for key, heading in columns}
        rows.append({"Run": name, "Step": first["step"], **first["swept"], "Seeds": len(group), **means})
        label = ", ".join([name, *(f"{key} {value}" for key, value in first["swept"].items() if key != against)])
        x = (first["config"] | first | first["swept"])[against]
        with suppress(ValueError):  # a swept value is a string, and a solver's name or a path stays one
            x = float(x)
        series[label].append((x, *compute_mean_and_deviation([record[metric] for record in group])))
    for label, points in series.items():
        axis.errorbar(*zip(*points, strict=True), marker="o", label=label)
    axis.set(xlabel=against, ylabel=title)
    eval_fid.print_table(rows)
    for name in dict.fromkeys(record["run"] for record in records):
        best = min((record for record in records if record["run"] == name), key=lambda record: record[metric])
        status = "" if best["checkpoint"].exists() else " (deleted)"
        print_on_rank_zero(f"best of {name}: {best['checkpoint']}{status}, {title} {best[metric]:.4f}")
    for note in dict.fromkeys(note for record in records for note in record.get("notes", [])):
        print_on_rank_zero(f"for a comparison with published scores, note that {note}")


def plot_runs(runs: dict[str, Path], records: list[Record], titles: dict[str, str], args: Namespace) -> None:
    logs = {name: read_log(run) for name, run in runs.items()}
    keys = [key for key in ("loss", "val_loss") if any(line.get(key) for log in logs.values() for line in log)]
    with open_figure(args.out, len(keys) + 1) as axes:
        report_scores(axes[-1], records, titles, args.against)
        for (key, axis), (name, log) in product(zip(keys, axes, strict=False), logs.items()):
            points = {line["step"]: line[key] for line in log if line.get(key) is not None}
            axis.plot(list(points), list(points.values()), ".-", markersize=3, label=name if points else None)
            axis.set(xlabel="step", ylabel=key)


def parse_sweep(text: str) -> tuple[str, list[str]]:
    name, values = text.split("=", 1)
    return name.replace("-", "_"), list(dict.fromkeys(values.split(",")))


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = Parser(__doc__)
    flag = parser.flag
    flag("runs", "run directories", nargs="+", type=parse_path)
    flag("--against", "the x axis: a setting such as w_c (default: the first swept flag, else step)")
    flag("--sweep", "sample.py's flags to vary", nargs="+", type=parse_sweep, default=[], metavar="FLAG=A,B")
    flag("--sample", "flags for sample.py, in one string", type=shlex.split, default=[])
    flag("--reference", "as for eval_fid.py", type=parse_path, default="imagenet256")
    flag("--score", "flags for eval_fid.py, in one string", type=shlex.split, default=[])
    flag("--distances", "instead of eval_fid.py, compare with the first run's data", choices=("pixels", "dinov2"))
    flag("--out", "the figure", type=parse_path, default="curve.png")
    args = parser.parse_args(argv)
    device, runs, sweep = distributed.init_distributed(), name_runs(args.runs), dict(args.sweep)
    args.against = (args.against or next((key for key in sweep if key != "global_seed"), "step")).replace("-", "_")
    cli.import_optional("matplotlib", "plots")
    check_output_path(args.out)
    for run in runs.values():
        if not (paths := run_on_rank_zero(partial(checkpoint.list_checkpoints, run / "checkpoints"))):
            raise UserError(f"{run} is not a run directory, or has no checkpoints yet")
        is_setting = args.against not in {"step", *sweep} - {"global_seed"}
        if is_setting and not isinstance(checkpoint.read_checkpoint(paths[-1]).config.get(args.against), int | float):
            raise UserError(f"{run} has no numeric setting {args.against} to plot --against")
    configure_pillow()
    if args.distances:
        saved = checkpoint.read_checkpoint(checkpoint.resolve_checkpoint_path(args.runs[0]))
        scorer: Any = DistanceScorer(open_data(Namespace(**saved.config), device, saved), args.distances)
    else:
        scorer = FidScorer(args.reference, args.score)

    records, errors = list[Record](), list[str]()
    for (name, run), values in product(runs.items(), product(*sweep.values())):
        swept = dict(zip(sweep, values, strict=True))
        flags = [*args.sample, *(word for key, value in swept.items() for word in (cli.format_flag(key), value))]
        labels = {"run": name, "sampling_seed": swept.pop("global_seed", None), "swept": swept}
        is_last_only = bool(sweep) or args.against != "step"
        records += [record | labels for record in score_run(run, flags, scorer, is_last_only, errors)]
    if records:
        run_on_rank_zero(lambda: plot_runs(runs, records, scorer.titles, args))
    if errors:
        raise UserError(errors[0] + (f" ({len(errors) - 1} more could not be scored)" if errors[1:] else ""))


if __name__ == "__main__":
    main()
