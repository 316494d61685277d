from functools import partial
from pathlib import Path

import pytest
import torch
from helpers import assert_same_state, build_argv, build_tiny_run_argv, load_checkpoint, run_expecting_error, train

import mixflow
import sample
from experiments import quick
from models import MODELS, DiT
from support.cli import UserError
from support.metrics import read_log

FLAGS = "--model DiT-T/4 --lr 0.01 --max-steps 6 --ckpt-every 3 --log-every 1"


@pytest.fixture(autouse=True)
def shrink_model(monkeypatch):  # Muon computes in bf16, which some CPUs emulate
    monkeypatch.setitem(MODELS, "DiT-T/4-rotary", partial(DiT, 48, 2, 2, 4, rotary=True))


def test_muon_optimizes_the_block_matrices_and_resumes_exactly(data):
    state = train(quick, data, "out", FLAGS)
    muon_keys = {name for name, moments in state["opt"]["state"].items() if "momentum_buffer" in moments}
    layers = "attn.qkv", "attn.proj", "mlp.fc1", "mlp.fc2"
    assert muon_keys == {f"blocks.{index}.{layer}.weight" for index in range(2) for layer in layers}
    assert all(("exp_avg" in moments) != (name in muon_keys) for name, moments in state["opt"]["state"].items())
    assert [record["lr"] for record in read_log(Path("out"))] == pytest.approx([0.01, 0.02, 0.02, 0.015, 0.01, 0.005])
    assert [group["lr"] for group in state["opt"]["groups"]] == pytest.approx([0.005, 0.005])
    earlier_weights = load_checkpoint("out/checkpoints/0000003.pt")["model"]
    assert all(not torch.equal(earlier_weights[name], state["model"][name]) for name in state["opt"]["state"])

    Path("out/checkpoints/0000006.pt").unlink()
    quick.main(build_argv("--results-dir out"))
    assert_same_state("out", state)


def test_core_scripts_accept_the_checkpoint(data):
    train(quick, data, "out", FLAGS, "--max-steps 2")
    net = sample.load_model("out")
    assert net.trunk_depth == 1 and net.turns is not None
    assert len(sample.draw(net, [0, 1], sampling_method="euler", num_sampling_steps=2)) == 2
    with pytest.raises(UserError, match="rotary"):
        sample.sit_state_dict(net)

    mixflow.main(build_argv("--init-from out --image-size 16 --max-steps 1 --results-dir larger"))
    assert load_checkpoint("larger")["ema"]["turns"].shape == (2, 16, 12)


@pytest.mark.parametrize("model", ["UNet-S", "MLP"])
def test_networks_other_than_transformers_are_rejected(data, model):
    assert "for the transformers" in run_expecting_error(quick.main, build_tiny_run_argv(data, "out", "--model", model))


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_nan_in_a_muon_gradient_skips_both_optimizers(data, precision, monkeypatch):
    def build_with_nan_gradient(*arguments, shared_trunk=False, **options):
        net = DiT(48, 2, 2, 4, *arguments, shared_trunk=shared_trunk, rotary=True, **options)
        factors = iter([1, torch.nan, 1])
        net.blocks[0].mlp["fc1"].weight.register_hook(lambda gradient: gradient * next(factors))
        return net

    monkeypatch.setitem(MODELS, "DiT-T/4-rotary", build_with_nan_gradient)
    state = train(quick, data, "out", FLAGS, "--max-steps 3 --ckpt-every 1 --precision", precision)
    assert state["opt"]["skipped"] == 1 and all(weight.isfinite().all() for weight in state["model"].values())
    before, after = (load_checkpoint(f"out/checkpoints/000000{step}.pt")["model"] for step in (1, 2))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
