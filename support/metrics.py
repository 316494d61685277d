"""Progress output, log.jsonl, the optional loggers, and divergence detection."""

import json
import math
import sys
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from support import distributed
from support.cli import UserError, exit_stack, import_optional
from support.filesystem import open_atomic, rename_to_backup

Record = dict[str, Any]  # one line of log.jsonl
MAX_CONSECUTIVE_SKIPPED_STEPS = 20  # fp16 skips a few to find its loss scale


class ProgressBar:
    """A bar on a terminal. When piped, one line for each report, or once a minute. Only rank 0 prints."""

    def __init__(self, name: str, total: int, initial: int = 0, unit: str = "sample") -> None:
        self.name = name
        self.total = total
        self.count = initial
        self.report_time = time.monotonic()
        self.recent_counts: deque[tuple[float, int]] = deque(maxlen=100)  # without the first item, which compiles
        self.is_piped = not sys.stderr.isatty()
        is_hidden = distributed.rank > 0 or self.is_piped
        self.bar = tqdm(desc=name, total=total, initial=initial, unit=unit, disable=is_hidden, dynamic_ncols=True)

    def __enter__(self) -> "ProgressBar":
        return self

    def __exit__(self, *error: object) -> None:
        self.bar.close()

    def advance(self, count: int = 1) -> None:
        self.count += count
        self.bar.update(count)
        self.recent_counts.append((time.monotonic(), self.count))
        if time.monotonic() - self.report_time > 60:
            self.report("")

    def iterate[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            yield item
            self.advance()

    def report(self, text: str) -> None:
        self.report_time = time.monotonic()
        if not self.is_piped:
            self.bar.set_postfix_str(text)
            return
        parts = [f"{self.name} {self.count}/{self.total}", text]
        if len(self.recent_counts) > 1:
            (start_time, start_count), (end_time, _) = self.recent_counts[0], self.recent_counts[-1]
            seconds_left = (end_time - start_time) * (self.total - self.count) / (self.count - start_count)
            parts.append(f"{tqdm.format_interval(seconds_left)} left")
        distributed.print_on_rank_zero("  ".join(filter(None, parts)))


class MetricBuffer:
    """Scalars by name and step. They stay on the device until the next record, so a step never synchronizes."""

    def __init__(self) -> None:
        self.steps: dict[str, list[int]] = defaultdict(list)
        self.tensors: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, step: int, values: dict[str, Tensor]) -> None:
        for name, value in values.items():
            self.steps[name].append(step)
            self.tensors[name].append(value.detach().float().mean() if value.ndim else value.detach())

    def drain(self) -> dict[str, list[float]]:
        """Return each name's value at each step since the last call, as the mean over micro-batches and ranks."""
        local = {name: (self.steps[name], torch.stack(tensors).tolist()) for name, tensors in self.tensors.items()}
        self.steps.clear()
        self.tensors.clear()
        by_step: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
        for rank_values in distributed.run_on_all_ranks(lambda: local):
            for name, (steps, values) in rank_values.items():
                for step, value in zip(steps, values, strict=True):
                    by_step[name][step].append(value)
        return {name: [sum(values) / len(values) for values in steps.values()] for name, steps in by_step.items()}


def compute_finite_mean(values: list[float]) -> float:
    return fmean([value for value in values if math.isfinite(value)] or [math.nan])


class DivergenceDetector:
    """Counts skipped steps, and applies the one rule for a finite loss.

    A run has diverged when most of its last ten losses exceed 2 and either twice the highest of its first ten or twenty
    times its lowest ten-step mean. Data with outliers passes, since its spikes are isolated.
    """

    def __init__(self, opt: dict[str, Any]) -> None:
        """`opt` is that of the resumed checkpoint, or empty."""
        self.skipped_steps = int(opt.get("skipped", 0))
        self.consecutive_skipped_steps = int(opt.get("streak", 0))
        self.initial_losses: list[float] = list(opt.get("initial_losses", []))
        self.recent_losses: deque[float] = deque(opt.get("recent_losses", []), maxlen=10)
        self.lowest_mean: float = opt.get("lowest_mean", math.inf)
        self.high_loss_count: int = opt.get("high_loss_count", 0)  # in the entire run

    def state_dict(self) -> dict[str, Any]:
        counts = {"skipped": float(self.skipped_steps), "streak": float(self.consecutive_skipped_steps)}
        losses = {"initial_losses": list(self.initial_losses), "recent_losses": list(self.recent_losses)}
        summary = {"lowest_mean": self.lowest_mean, "high_loss_count": self.high_loss_count}
        return {key: torch.tensor(count) for key, count in counts.items()} | losses | summary

    def count_high_losses(self, window: int = 1) -> int:
        """Return how many of the last `window` losses exceed the limit."""
        limit = max(2, min(2 * max(self.initial_losses, default=0), 20 * self.lowest_mean))
        return sum(loss > limit for loss in list(self.recent_losses)[-window:])

    def update(self, losses: list[float], gradient_norms: list[float]) -> None:
        for norm in gradient_norms:
            self.skipped_steps += not math.isfinite(norm)
            self.consecutive_skipped_steps = 0 if math.isfinite(norm) else self.consecutive_skipped_steps + 1
        for loss in filter(math.isfinite, losses):
            self.recent_losses.append(loss)
            if len(self.initial_losses) < 10:
                self.initial_losses.append(loss)
                self.lowest_mean = max(1, self.initial_losses[0])  # until there are ten; 1 is the noise's variance
            else:
                self.lowest_mean = min(self.lowest_mean, fmean(self.recent_losses))
            self.high_loss_count += self.count_high_losses()

    def get_error(self, record: Record, last_step: int) -> str | None:
        """Return why the run must stop at this record, if it must."""
        is_last_step = record["step"] == last_step
        if self.consecutive_skipped_steps >= (min(2, last_step) if is_last_step else MAX_CONSECUTIVE_SKIPPED_STEPS):
            return f"the gradient was not finite in the last {self.consecutive_skipped_steps} steps"
        if not math.isfinite(record.get("weight_norm", 0)):
            return "the weights are not finite"
        high_count = self.count_high_losses(window=10)
        # No later step can confirm a rise at the end of the run, so fewer suffice there, if they are its first.
        is_first_rise = high_count == self.high_loss_count and (high_count >= 3 or self.count_high_losses(2) == 2)
        if high_count > 5 or (is_last_step and is_first_rise):
            lowest_loss = min(self.lowest_mean, *self.initial_losses)
            return f"the loss diverged from {lowest_loss:.3g} to {max(self.recent_losses):.3g}"
        return None


class MetricLogger:
    """Turns the tracked values into records, and writes them to log.jsonl and the optional loggers on rank 0."""

    def __init__(self, directory: Path, step: int, batch_size: int, changes: list[str]) -> None:
        self.path = directory / "log.jsonl"
        self.batch_size = batch_size
        self.buffer = MetricBuffer()
        self.extra_fields: Record = {"changed": changes} if changes else {}  # for the next record only
        self.sinks: list[Callable[[str, float, int], Any]] = []
        self.last_step = step
        self.start_time = time.perf_counter()  # of the steps since the last record, advanced past any evaluation

    def open(self, loggers: list[str], config: dict[str, Any]) -> None:
        """On rank 0. A killed job may have logged steps after its last checkpoint, which will be taken again."""
        directory = self.path.parent
        retained_records = [record for record in read_log(directory) if record["step"] <= self.last_step]
        if self.last_step == 0:
            rename_to_backup(self.path)
        with open_atomic(self.path) as file:
            file.write("".join(json.dumps(record) + "\n" for record in retained_records).encode())
        if "tensorboard" in loggers:
            tensorboard = import_optional("torch.utils.tensorboard", "loggers")
            writer = tensorboard.SummaryWriter(directory / "tensorboard", purge_step=self.last_step + 1)
            self.sinks.append(exit_stack.enter_context(writer).add_scalar)
        if "wandb" in loggers:
            wandb = import_optional("wandb", "loggers")
            try:
                run = wandb.init(dir=directory, name=directory.name, id=config["run_id"], resume="allow", config=config)
            except wandb.Error as error:
                raise UserError(f"W&B did not start: run wandb login, or set WANDB_MODE=offline ({error})") from error
            exit_stack.callback(run.finish)
            run.define_metric("*", step_metric="step")  # W&B's own step cannot go back when a run resumes
            self.sinks.append(lambda key, value, step: run.log({key: value, "step": step}))

    def make_record(self, step: int, learning_rate: float, detector: DivergenceDetector) -> Record:
        """Summarize the steps since the last record, and pass them to `detector`. This synchronizes."""
        values = self.buffer.drain()
        gradient_norms = values.pop("grad_norm", [0.0])
        detector.update(values.get("loss", []), gradient_norms)
        record = {"step": step} | {key: compute_finite_mean(value) for key, value in values.items()} | self.extra_fields
        throughput = (step - self.last_step) * self.batch_size / (time.perf_counter() - self.start_time)
        self.extra_fields, self.last_step = {}, step
        return record | {
            "lr": learning_rate,
            "grad_norm": gradient_norms[-1],
            "skipped": detector.skipped_steps,
            "images_per_s": throughput,
        }

    def write(self, record: Record) -> None:
        if distributed.rank > 0:
            return
        numbers = {key: value for key, value in record.items() if isinstance(value, int | float)}
        nulls = {key: None for key, value in numbers.items() if not math.isfinite(value)}  # JSON has no NaN
        try:
            with open(self.path, "a") as file:
                file.write(json.dumps(record | nulls) + "\n")
            for key in numbers.keys() - {"step", *nulls}:
                for sink in self.sinks:
                    sink(key, record[key], record["step"])
        except Exception as error:  # a failed logger must not end the run
            distributed.print_on_rank_zero(f"step {record['step']} was not logged: {error}")


def format_record(record: Record) -> str:
    parts = [f"{key} {record[key]:.4f}" for key in ("loss", "val_loss") if key in record]
    parts.append(f"{record['images_per_s']:.4g} images/s")
    if record["skipped"]:
        parts.append(f"{record['skipped']} steps skipped")
    return "  ".join(parts)


def read_log(directory: Path) -> list[Record]:
    path = directory / "log.jsonl"
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # a line that a kill or a full disk truncated
            records += [json.loads(line)] if line.startswith(b'{"step"') else []
    return records
