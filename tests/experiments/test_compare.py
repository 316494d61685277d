import json
import re
import shlex
import signal
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from helpers import ROOT, build_argv, load_checkpoint, run_expecting_error
from plots import capture_figures, get_error_bars, has_content, parse_tables
from stubs import compute_exact_distance

import biflow
import sample
from experiments import compare, curve
from experiments.compare import ROWS, VALIDATION_ROW, plot
from models import MODELS
from support.metrics import read_log

FLAGS = "--out out --steps 4 --seeds 0 --sampling-steps 2 --num-samples 8 --features pixels --timed-steps 1"
TRAINING = "-- --model TinyDiT --image-size 8 --vae none --global-batch-size 4 --lr 0.01 --num-workers 0 --data-path"


@pytest.fixture
def fixed_costs(monkeypatch):
    """Each training sample takes one second."""
    monkeypatch.setattr(compare, "measure_seconds_per_sample", lambda args, run: 1)


def read_summary(directory="out"):
    return json.loads(Path(directory, "summary.json").read_text())


def test_every_row_scores_the_unclipped_samples_of_its_method(data, validation_data, fixed_costs, monkeypatch, capsys):
    monkeypatch.setitem(MODELS, "TinyDiT-rotary", partial(MODELS["TinyDiT"], rotary=True))
    training_flags = build_argv(TRAINING, data, "--val-path", validation_data)
    compare.main(build_argv(FLAGS, "--rows", *{name[0] for name in ROWS}) + training_flags)
    table, _ = parse_tables(capsys.readouterr().out)
    assert [row["Fréchet distance"] for row in table] == [*ROWS, VALIDATION_ROW]
    reference = np.load(data)["arr_0"].reshape(20, -1) / 127.5 - 1
    validation = np.load(validation_data)["arr_0"][[*range(7), 8]].reshape(8, -1) / 127.5 - 1
    assert float(table.pop()["2 Euler steps"]) == pytest.approx(compute_exact_distance(reference, validation), rel=1e-3)

    scores = {line["row"]: line for line in read_summary()["scores"]}
    options = {
        "BiFlow V": {"flow": "v"},
        "BiFlow X": {"flow": "x"},
        "tau 0.25": {"tau": 0.25},
        "tau 0.75": {"tau": 0.75},
    }
    options |= {name: {"catch_up": "catch-up" in name} for name in ROWS if name.startswith("MixFlow")}
    for cells, (name, row) in zip(table, ROWS.items(), strict=True):
        directory = Path("out/seed0", row.run)
        net = sample.load_model(directory / f"checkpoints/{round(4 * row.length):07d}.pt")
        solver = {"sampling_method": "euler", "num_sampling_steps": 2}
        x = 2 * sample.draw(net, num_samples=8, output_type="pt", **solver, **options.get(name, {})) - 1
        expected = compute_exact_distance(reference, x.permute(0, 2, 3, 1).flatten(1))
        assert x.abs().max() > 1 or row.run not in ("flow", "control")  # clipping would change these scores
        assert float(cells["2 Euler steps"]) == pytest.approx(expected, rel=1e-4), name
        parent_steps = load_checkpoint(net.flags["init_from"])["step"] if net.flags["init_from"] else 0
        assert int(cells["Steps"]) == net.step + parent_steps == 4 * float(cells["Time"])
        val_losses = {record["step"]: record["val_loss"] for record in read_log(directory)}
        assert scores[name]["val_loss"][-1] == [net.step, val_losses[net.step]]
        if name.startswith(("w_c", "MixFlow")):
            assert float(name.split()[1].rstrip(",")) == net.flags["w_c" if name[0] == "w" else "gamma"]

    figures = capture_figures(monkeypatch)
    plot.main(["out", "--out", "paper.pdf"])
    assert Path("paper.pdf").read_bytes().startswith(b"%PDF")
    expected = scores["BiFlow X"]["frechet"] / scores["Rectified flow"]["frechet"]
    assert get_error_bars(figures[0].axes[0])["BiFlow X"] == {2: expected}
    expected = scores["MixFlow 0.2, catch-up"]["frechet"] / scores["Control"]["frechet"]
    assert get_error_bars(figures[0].axes[9])["MixFlow 0.2, catch-up"] == {2: expected}


def test_float_arrays_with_the_mlp_and_adams(capsys):
    np.save("points.npy", np.random.default_rng(0).normal(100, 1, (50, 2)).astype(np.float32))
    flags = "--features dinov2 --rows Control --sampling-method adams --sampling-steps 3 0"  # DINOv2 is for images only
    compare.main(build_argv(FLAGS, flags, "-- --data-path points.npy --global-batch-size 4"))
    ((row,), _) = parse_tables(output := capsys.readouterr().out)
    assert output.startswith("|") and row["Fréchet distance"] == "Control" and float(row["Time"]) > 0
    net = sample.load_model("out/seed0/control")
    for heading, solver in ("3 Adams steps", {"sampling_method": "adams", "num_sampling_steps": 3}), ("Dopri5", {}):
        expected = compute_exact_distance(np.load("points.npy"), sample.draw(net, num_samples=8, **solver))
        assert net.spec.model == "MLP" and float(row[heading]) == pytest.approx(expected, rel=1e-3)
    plot.main(["out", "--out", "figures"])
    assert has_content("figures/biflow.png") and has_content("figures/mixflow.png")


def test_latents_are_decoded_and_dinov2_gets_unclipped_images(data, tiny_vae, fixed_costs, monkeypatch):
    score_samples, calls = curve.DistanceScorer.score_samples, []
    monkeypatch.setattr(curve.DistanceScorer, "score_samples", lambda *args: calls.append(args) or score_samples(*args))
    flags = ["--features", "dinov2", "--dinov2-size", "14", "--rows", "BiFlow V"]
    compare.main(build_argv(FLAGS) + flags + build_argv(TRAINING, data, "--vae", tiny_vae))
    ((scorer, x),) = calls
    x = 50 * x
    images = scorer.data.vae.decode(x, scorer.data.space)
    assert x.shape == (8, 4, 4, 4) and images.abs().max() > 1
    torch.testing.assert_close(scorer.compute_moments(x)[0].float(), scorer.dinov2(127.5 * images + 127.5)[""].mean(0))


def test_makefile_command_resumes_with_its_original_steps(data, validation_data, monkeypatch):
    command = re.search(r"compare:\n\t.* -m experiments.compare ((?:.*\\\n)*.*)", (ROOT / "Makefile").read_text())[1]
    flags, training_flags = (shlex.split(part) for part in command.replace("\\\n", " ").split("\t-- "))
    flags += build_argv("--num-samples 2 --features pixels --sampling-steps 1 --rows Control")
    training_flags += build_argv(
        "--image-size 8 --global-batch-size 2 --data-path", data, "--val-path", validation_data
    )
    monkeypatch.setitem(MODELS, "UNet", MODELS["TinyUNet"])
    monkeypatch.setattr(compare, "measure_seconds_per_sample", lambda args, run: 30)  # 4 steps fit, but not 8
    compare.main([*flags, "--out", "expected", "--", *training_flags])
    assert read_summary("expected")["costs"]["Control"]["steps"] == 9

    def run_until_call(name, target, interrupt):
        with monkeypatch.context() as patch, pytest.raises(SystemExit):
            function = getattr(target, name)
            patch.setattr(target, name, lambda *args, **kwargs: interrupt() or function(*args, **kwargs))
            compare.main([*flags, "--out", "out", "--", *training_flags])

    Path("out").mkdir()
    Path("out/.0.partial").touch()  # from a job that was killed while it wrote settings.json
    run_until_call("biflow_loss", biflow, lambda: signal.raise_signal(signal.SIGTERM))
    assert load_checkpoint("out/seed0/flow")["step"] == 1
    monkeypatch.delattr(compare, "measure_seconds_per_sample")
    run_until_call("draw", sample, lambda: signal.raise_signal(signal.SIGINT))
    compare.main([*flags, "--out", "out", "--", *training_flags])
    assert read_summary() == read_summary("expected")

    monkeypatch.delattr(sample, "draw")  # the scores are cached
    compare.main([*flags, "--out", "out", "--", *training_flags])
    assert "other --steps" in run_expecting_error(compare.main, [*flags, "--out", "out", "--", *training_flags[:-2]])


def test_invalid_flags_and_foreign_directories_are_rejected(data, fixed_costs):
    assert "must be constant" in run_expecting_error(compare.main, FLAGS, TRAINING, data, "--lr-schedule linear")
    invalid_flags = {"--dinov2-size 8": "multiple of 14", "--rows None": "matches none", "--minutes 1": "no time"}
    for flags, expected in invalid_flags.items():
        assert expected in run_expecting_error(compare.main, FLAGS, flags, TRAINING, data)
    Path("out").mkdir()
    Path("out/settings.json").write_text("user data")
    assert "not empty" in run_expecting_error(compare.main, FLAGS, TRAINING, data)
    assert Path("out/settings.json").read_text() == "user data"
    assert "no finished comparison" in run_expecting_error(plot.main, "out")
