"""torch.compile. DDP and FSDP are in test_distributed.py."""

from functools import partial
from pathlib import Path

import numpy as np
import torch
from helpers import assert_same_state, build_argv, build_tiny_run_argv, run_expecting_error, train
from PIL import Image

import biflow
import sample
from support import parallelize


def test_compiled_run_matches_eager_run(data):
    """The suite's one real compilation with inductor."""
    flags = "--max-steps 4 --sample-every 4"
    torch.compiler.reset()
    statistics = torch._dynamo.utils.counters["stats"]
    graph_count = statistics["unique_graphs"]
    compiled = train(biflow, data, "compiled", flags, "--compile --grad-checkpointing")
    assert statistics["unique_graphs"] == graph_count + 1  # both blocks share it
    assert_same_state(compiled, train(biflow, data, "eager", flags), atol=1e-4, rtol=1e-3)
    actual, expected = (np.asarray(Image.open(f"{name}/samples/0000004.png"), int) for name in ("compiled", "eager"))
    assert np.abs(actual - expected).max() <= 1


def test_short_last_sampling_batch_does_not_recompile(run, monkeypatch):
    graphs = []

    def record_graph(graph, *args, **options):
        graphs.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=record_graph))
    flags = "--compile --num-samples 7 --per-proc-batch-size 4 --sampling-method euler --num-sampling-steps 2"
    sample.main(build_argv("--ckpt", run, flags))
    assert len(graphs) == 1


def test_compilation_is_default_only_for_long_jobs(monkeypatch):
    monkeypatch.setattr(parallelize, "find_missing_compiler", lambda device: None)
    cases = (None, 800_000), (None, 100), (False, 800_000), (True, 100)
    actual = [parallelize.should_compile(flag, torch.device("cpu"), call_count) for flag, call_count in cases]
    assert actual == [True, False, False, True]


def test_missing_compiler_is_named(data, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")
    for variable in "CC", "CXX":
        monkeypatch.delenv(variable, raising=False)
    for device, compiler in ("cuda", "gcc"), ("cpu", "g++"):
        assert not parallelize.should_compile(None, torch.device(device), 800_000)
        assert f"install the compiler {compiler}" in capsys.readouterr().out
    assert "--compile needs" in run_expecting_error(biflow.main, build_tiny_run_argv(data, "out", "--compile"))
    assert not Path("cache").exists()
