"""Fixtures that open a data set as a trainer does, and that inject faults into a training loop."""

from itertools import count
from pathlib import Path

import pytest
import torch
from helpers import build_tiny_run_argv

import biflow
from support import config
from support.cli import Parser
from support.data.loader import open_data
from support.step_counter import StepCounter


@pytest.fixture
def open_loader():
    """open_loader(data_path, *flags) returns the Loader of that command. A run in ./out is resumed."""

    def open_with_flags(data_path, *flags):
        argv = build_tiny_run_argv(data_path, "out", *flags)
        run_config = config.resolve_config(biflow.add_flags(Parser(None)), argv, biflow.RECIPES)
        return open_data(run_config.args, run_config.device, run_config.resumed, run_config.parent)

    return open_with_flags


@pytest.fixture
def scale_loss(monkeypatch):
    """scale_loss(method, get_factor) multiplies the method's training loss by get_factor(n) at its nth call."""
    originals = {}

    def patch_loss(method, get_factor):
        name = f"{method.__name__}_loss"
        compute_loss = originals.setdefault(name, getattr(method, name))
        call_numbers = count(1)

        def compute_scaled_loss(*args, **options):
            result = compute_loss(*args, **options)
            factor = get_factor(next(call_numbers)) if torch.is_grad_enabled() else 1
            return (result[0] * factor, result[1]) if method is biflow else result * factor

        monkeypatch.setattr(method, name, compute_scaled_loss)

    return patch_loss


@pytest.fixture
def call_at_step(monkeypatch):
    """call_at_step(step, callback) calls it once, after that step's update and before the step is logged or saved."""
    callbacks = {}
    is_step_due = StepCounter.is_step_due

    def call_and_check(counter, *args, **options):
        callbacks.pop(counter.step, lambda: None)()
        return is_step_due(counter, *args, **options)

    monkeypatch.setattr(StepCounter, "is_step_due", call_and_check)
    return callbacks.__setitem__


@pytest.fixture
def read_files():
    """read_files(directory) maps the relative path of every file to its content."""

    def read_directory(directory):
        paths = filter(Path.is_file, Path(directory).rglob("*"))
        return {path.relative_to(directory): path.read_bytes() for path in paths}

    return read_directory
