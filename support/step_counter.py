"""The current step of a run, and the signals that stop it."""

import signal
from collections.abc import Callable
from types import FrameType
from typing import Any

from support import distributed
from support.cli import exit_stack

SAVE_FAILED = signal.NSIG  # a stop reason that is no signal's number


class StepCounter:
    """Steps count from 1. A signal to any rank stops all ranks after the same step."""

    def __init__(self, step: int, last_step: int, checkpoint_interval: int) -> None:
        self.step = step
        self.last_step = last_step
        self.checkpoint_interval = checkpoint_interval
        self.local_stop_reason = 0  # a signal's number or SAVE_FAILED, on this rank
        self.stop_reason = 0  # agreed among the ranks
        self.polled_step = step

    def install_signal_handlers(self) -> None:
        """They are restored when main() ends."""
        for name in "SIGTERM", "SIGINT", "SIGUSR1", "SIGHUP":
            number = getattr(signal, name, None)  # Windows has only the first two
            if number and not (name == "SIGHUP" and signal.getsignal(number) == signal.SIG_IGN):  # as under nohup
                exit_stack.callback(signal.signal, number, signal.signal(number, self.request_stop))

    def request_stop(self, reason: int, frame: FrameType | None = None) -> None:
        self.local_stop_reason = reason

    def poll_stop_reason(self) -> int:
        """Return the reason that any rank has to stop, or 0. Every rank must call this."""
        return distributed.all_reduce_max(self.local_stop_reason)

    def make_interruptible[T](self, function: Callable[..., T]) -> Callable[..., T]:
        """Make `function` raise InterruptedError after a stop signal, so that a save precedes SIGKILL."""

        def call_unless_stopped(*inputs: Any) -> T:
            if self.poll_stop_reason():
                raise InterruptedError
            return function(*inputs)

        return call_unless_stopped

    def is_step_due(self, interval: int, or_last: bool = False) -> bool:
        return interval > 0 and (self.step % interval == 0 or (or_last and self.step == self.last_step))

    def should_save_checkpoint(self) -> bool:
        """The first call in a step decides, for all ranks alike."""
        if self.polled_step != self.step:
            self.polled_step = self.step
            self.stop_reason = self.poll_stop_reason()
        return self.is_finished() or self.is_step_due(self.checkpoint_interval)

    def is_finished(self) -> bool:
        return self.stop_reason > 0 or self.step >= self.last_step
