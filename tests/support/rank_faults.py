"""A job for jobs.py: biflow.py with a fault or a probe. The first argument names the function that installs it."""

import math
import signal
from itertools import count
from unittest.mock import patch

import biflow
from support import checkpoint, distributed


def scale_loss(get_factor):
    """Multiply rank 1's loss by get_factor(n) at its nth call."""
    compute_loss, call_numbers = biflow.biflow_loss, count(1)

    def compute_scaled_loss(*args, **options):
        loss, terms = compute_loss(*args, **options)
        return loss * (get_factor(next(call_numbers)) if distributed.rank else 1), terms

    return patch.object(biflow, "biflow_loss", compute_scaled_loss)


def inject_nan():
    return scale_loss(lambda step: math.nan if step == 2 else 1)


def inject_divergence():
    return scale_loss(lambda step: 1 if step <= 10 else 60)


def inject_sigint():
    def signal_at_step_3(step):
        if step == 3:
            signal.raise_signal(signal.SIGINT)
        return 1

    return scale_loss(signal_at_step_3)


def report_crc_checks():
    is_valid_checkpoint = checkpoint.is_valid_checkpoint

    def report_and_check(path):
        print(f"rank {distributed.rank} checks the CRC of {path.name}", flush=True)
        return is_valid_checkpoint(path)

    return patch.object(checkpoint, "is_valid_checkpoint", report_and_check)


def main(argv):
    with globals()[argv[0]]():
        biflow.main(argv[1:])
