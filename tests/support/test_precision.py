"""Training in 16 bits, fp16's loss scale, and TF32."""

from pathlib import Path

import pytest
import torch
from helpers import assert_same_state, load_checkpoint, train

import biflow
import mixflow
from support.checkpoint import find_checkpoint
from support.metrics import read_log


def read_logged_values(directory, key):
    return [record[key] for record in read_log(Path(directory))]


@pytest.mark.parametrize("method", [biflow, mixflow])
def test_half_precision_approximates_float32(data, method):
    flags = "--max-steps 4 --log-every 1 --lr 0.01 --precision"
    train(method, data, "fp32", flags, "fp32")
    output_dtypes = set()
    for precision, dtype in ("bf16", torch.bfloat16), ("fp16", torch.float16):
        output_dtypes.clear()
        with torch.nn.modules.module.register_module_forward_hook(lambda _, __, out: output_dtypes.add(out.dtype)):
            train(method, data, precision, flags, precision)
        assert output_dtypes == {torch.float32, dtype}
        for key in "loss", "grad_norm":  # the norm is that of the unscaled gradient
            actual, expected = read_logged_values(precision, key), read_logged_values("fp32", key)
            assert actual == pytest.approx(expected, rel=0.02) and actual != expected


def test_tf32_only_sets_backend_flags(data):
    """A CPU has no TF32, so both runs are equal here."""
    for precision, is_allowed in ("fp32", False), ("tf32", True):
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = not is_allowed
        train(biflow, data, precision, "--max-steps 2 --precision", precision)
        assert torch.backends.cuda.matmul.allow_tf32 == torch.backends.cudnn.allow_tf32 == is_allowed
    assert_same_state("fp32", "tf32")


def test_fp16_overflow_skips_step_and_halves_loss_scale_which_resumes(data, scale_loss):
    for directory, stop_steps in {"uninterrupted": [5], "resumed": [1, 2, 5]}.items():
        scale_loss(mixflow, lambda step: 1e6 if step == 2 else 1)  # finite in float32
        for stop_step in stop_steps:
            train(mixflow, data, directory, "--precision fp16 --log-every 1 --max-steps", stop_step)
    checkpoints = [load_checkpoint(f"resumed/checkpoints/000000{step}.pt") for step in (1, 2, 5)]
    assert [float(checkpoint["opt"]["scale"]) for checkpoint in checkpoints] == [4096, 2048, 2048]
    torch.testing.assert_close(checkpoints[0]["model"], checkpoints[1]["model"], rtol=0, atol=0)
    assert read_logged_values("uninterrupted", "skipped") == [0, 1, 1, 1, 1]
    assert_same_state("resumed", "uninterrupted")
    assert checkpoints[2]["opt"]["scaler"] == load_checkpoint("uninterrupted")["opt"]["scaler"]  # its growth counter


def test_saved_loss_scale_is_ignored_when_resuming_in_float32(data):
    checkpoint = train(biflow, data, "resumed", "--max-steps 1 --grad-clip 0")
    checkpoint["opt"]["scale"] = torch.tensor(4096.0)
    torch.save(checkpoint, find_checkpoint("resumed"))
    assert_same_state(*(train(biflow, data, name, "--max-steps 2 --grad-clip 0") for name in ("resumed", "plain")))
