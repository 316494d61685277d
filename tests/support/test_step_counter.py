"""Signals and kills of a single process. Those of several ranks are in test_distributed.py."""

import os
import pty
import random
import signal
import time
from pathlib import Path

import pytest
from helpers import (
    assert_same_state,
    build_tiny_run_argv,
    load_checkpoint,
    start_jobs,
    train,
    wait_for_exit,
    wait_for_step,
)

import biflow
import mixflow
from support.metrics import read_log


@pytest.mark.parametrize(
    "method, number", [(biflow, signal.SIGTERM), (mixflow, signal.SIGINT), (mixflow, signal.SIGUSR1)]
)
def test_signal_saves_current_step_and_run_resumes(data, method, number, call_at_step, capsys):
    def raise_signal():
        assert signal.getsignal(number) != original_handler  # which would end pytest
        signal.raise_signal(number)

    original_handler = signal.getsignal(number)
    call_at_step(3, raise_signal)
    with pytest.raises(SystemExit) as stop:
        train(method, data, "out", "--max-steps 5")
    assert stop.value.code == 128 + number and "stopped at step 3," in capsys.readouterr().out
    assert load_checkpoint("out")["step"] == read_log(Path("out"))[-1]["step"] == 3
    assert signal.getsignal(number) == original_handler
    assert_same_state(*(train(method, data, name, "--max-steps 5") for name in ("out", "uninterrupted")))


def test_sighup_stays_ignored_under_nohup(data, call_at_step):
    call_at_step(1, lambda: signal.raise_signal(signal.SIGHUP))
    original_handler = signal.signal(signal.SIGHUP, signal.SIG_IGN)
    try:
        assert train(biflow, data, "out", "--max-steps 2")["step"] == 2
    finally:
        signal.signal(signal.SIGHUP, original_handler)


def test_run_survives_sigkill_and_closed_terminal(data):
    """KILLS=25 makes this the long version, with that many kills at random moments."""
    flags = "--max-steps 4000 --log-every 1 --ckpt-every 1 --keep-last 2 --num-workers 2"
    rng = random.Random(0)

    def start_and_wait(**options):
        last_step = max((record["step"] for record in read_log(Path("out"))), default=0)
        process = start_jobs(("biflow", build_tiny_run_argv(data, "out", flags)), **options)
        wait_for_step(process, "out", last_step + rng.randint(3, 6))
        time.sleep(rng.uniform(0, 0.05))
        return process

    for _ in range(int(os.environ.get("KILLS", 1))):
        process = start_and_wait()
        process.kill()
        wait_for_exit(process, -signal.SIGKILL)

    controller, terminal = pty.openpty()
    process = start_and_wait(stdout=terminal, stderr=terminal)
    os.close(controller)
    os.close(terminal)
    process.send_signal(signal.SIGHUP)
    process.wait(300)
    step = load_checkpoint("out")["step"]
    assert step == read_log(Path("out"))[-1]["step"] < 4000

    flags = "--log-every 1 --max-steps", step + 2
    assert_same_state(*(train(biflow, data, name, *flags) for name in ("out", "uninterrupted")))
    actual, expected = ([record["loss"] for record in read_log(Path(name))] for name in ("out", "uninterrupted"))
    assert actual == expected and len(os.listdir("out/checkpoints")) == 2
