import json
import os
import shutil
import zipfile
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pytest
import scipy.stats
import torch
from helpers import build_argv, run_expecting_error, run_on_two_ranks, train
from PIL import Image
from plots import capture_figures, get_error_bars, get_lines, has_content, parse_tables
from stubs import InceptionStub

import biflow
import eval_fid
import sample
from experiments import curve
from support.metrics import read_log

SAMPLING = "--num-samples 4 --sampling-method euler --num-sampling-steps 1"


@pytest.fixture
def flags(data, monkeypatch):
    monkeypatch.setattr(eval_fid, "Inception", InceptionStub)
    return ["--sample", SAMPLING, "--reference", str(data)]


@pytest.fixture
def figures(monkeypatch):
    """The figures, which are not rendered."""
    figures = []
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", lambda figure, *_, **__: figures.append(figure))
    return figures


def score_with_scripts(path, data, flags=""):
    Path("expected.npz").unlink(missing_ok=True)
    sample.main(build_argv(SAMPLING, flags, "--out expected.npz --ckpt", Path(path)))
    eval_fid.main(build_argv(data, "expected.npz --json expected.json"))
    return json.loads(Path("expected.json").read_text())["fid"]


def get_scores(figures):
    return get_error_bars(figures[-1].axes[-1])


def test_losses_and_scores_are_plotted_and_cached(data, validation_data, flags, monkeypatch, capsys):
    figures = capture_figures(monkeypatch)
    train(biflow, data, "a/run", "--max-steps 2 --ckpt-every 1 --eval-every 2 --val-path", validation_data)
    train(biflow, data, "b/run", "--max-steps 1 --lr 0.02 --w-c 0.3")
    with open("b/run/log.jsonl", "a") as log:
        log.write('{"step": 2, "loss": null, "val_loss": null}\n{"step": 3, "lo')
    a1, a2, b1 = (score_with_scripts(path, data) for path in sorted(Path().glob("*/run/checkpoints/*.pt")))
    assert len({a1, a2, b1}) == 3

    curve.main(["a/run", "b/run", *flags])
    assert get_scores(figures) == {"a/run": {1: a1, 2: a2}, "b/run": {1: b1}} and has_content("curve.png")
    loss, val_loss = map(get_lines, figures[-1].axes[:2])
    first, second = read_log(Path("a/run"))
    assert loss == {"a/run": {1: first["loss"], 2: second["loss"]}, "b/run": {1: read_log(Path("b/run"))[0]["loss"]}}
    assert val_loss == {"a/run": {2: second["val_loss"]}}
    output = capsys.readouterr().out
    assert f"best of a/run: a/run/checkpoints/000000{1 if a1 < a2 else 2}.pt, FID {min(a1, a2):.4f}\n" in output
    assert "note that there are 4 samples" in output and not list(Path().glob("*/run/**/*.npz"))

    monkeypatch.delattr(sample, "generate")
    curve.main(["a/run", "b/run", "--against", "w_c", *flags])
    assert get_scores(figures) == {"a/run": {0.1: a2}, "b/run": {0.3: b1}}


def test_sweep_averages_over_training_and_sampling_seeds(data, flags, figures, capsys):
    for name, training_flags in ("seed0", ""), ("seed1", "--global-seed 1"), ("other", "--w-c 0.3"):
        train(biflow, data, name, "--max-steps 2 --ckpt-every 1 --lr 0.05", training_flags)
    shutil.copytree("seed0", "duplicate")  # an equal seed is not an independent run
    solver = "--num-sampling-steps 3 --global-seed"
    expected = [score_with_scripts(name, data, f"{solver} {seed}") for name in ("seed0", "seed1") for seed in (0, 5)]
    capsys.readouterr()
    curve.main([*build_argv("seed0 seed1 other duplicate --sweep global-seed=0,5 num-sampling-steps=1,3"), *flags])
    (table,) = parse_tables(capsys.readouterr().out)
    columns = "Run", "Step", "num_sampling_steps", "Seeds", "Network evaluations"
    assert [[row[key] for key in columns] for row in table] == [
        [name, "2", steps, seed_count, steps]
        for name, seed_count in [("seed0, seed1", "4"), ("other", "2"), ("duplicate", "2")]
        for steps in "13"
    ]
    assert table[1]["FID"] == f"{mean(expected):.5g} ± {stdev(expected):.2g}"
    assert get_scores(figures)["seed0, seed1"][3] == pytest.approx(mean(expected))

    curve.main(["other", "--sweep", "sampling-method=heun,adams", "cfg-scale=2", *flags])
    (table,) = parse_tables(capsys.readouterr().out)
    assert [(row["sampling_method"], row["Network evaluations"]) for row in table] == [("heun", "2"), ("adams", "1")]

    Path("duplicate").rename("2nd")  # a value that starts with a digit, but is not a number
    curve.main(["other", "--sweep", "guide-ckpt=2nd", "cfg-scale=.5", *flags])
    assert parse_tables(capsys.readouterr().out)[0][0]["guide_ckpt"] == "2nd"
    curve.main(["other", "--sweep", "cfg-scale=.5", "guide-ckpt=2nd", *flags])
    assert list(get_scores(figures)["other, guide_ckpt 2nd"]) == [0.5]


def test_second_pass_scores_only_new_checkpoints_with_linear_reads(run, flags, figures, monkeypatch):
    Path("out/checkpoints").mkdir(parents=True)
    sampled, reads = [], []
    record = dict.fromkeys(eval_fid.TITLES, 1.0) | {"network_evaluations": 1}
    monkeypatch.setattr(curve.FidScorer, "score_model", lambda _, path, *__: sampled.append(path.stem) or record)
    infolist = zipfile.ZipFile.infolist
    monkeypatch.setattr(
        zipfile.ZipFile, "infolist", lambda archive: reads.append(archive.filename) or infolist(archive)
    )
    for steps in range(1, 11), range(11, 13):
        for step in steps:
            os.link(run / "checkpoints/0000006.pt", f"out/checkpoints/{step:07d}.pt")
        sampled.clear()
        reads.clear()
        curve.main(["out", *flags])
        assert list(map(int, sampled)) == list(steps)
        assert sum(str(name).endswith(".pt") for name in reads) == steps[-1] == len(get_scores(figures)["out"])


def test_deleted_checkpoint_retains_its_score_unless_its_step_is_trained_again(data, flags, figures, capsys):
    train(biflow, data, "out", "--max-steps 3 --ckpt-every 1")
    curve.main(["out", *flags])
    old_scores = get_scores(figures)["out"]
    for path in Path("out/checkpoints").glob("*[23].pt"):
        path.unlink()
    train(biflow, data, "out", "--max-steps 3 --ckpt-every 1 --lr 0.02 --keep-last 1")
    curve.main(["out", *flags])
    expected = score_with_scripts("out", data)
    assert expected != old_scores[3] and get_scores(figures)["out"] == {1: old_scores[1], 3: expected}

    (path,) = Path("out/scores").glob("0000001-*.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"fid": 0.0}))
    curve.main(["out", *flags])
    assert "best of out: out/checkpoints/0000001.pt (deleted), FID 0.0000" in capsys.readouterr().out


def test_checkpoint_that_is_deleted_during_the_pass_is_skipped(run, flags, figures, monkeypatch):
    shutil.copytree(run, "out")
    generate, path = sample.generate, Path("out/checkpoints/0000012.pt")
    monkeypatch.setattr(sample, "generate", lambda *args: (path.unlink(), generate(*args)))
    curve.main(["out", *flags])
    assert list(get_scores(figures)["out"]) == [6]


def test_other_reference_or_sampling_flags_invalidate_the_score(run, data, flags, figures):
    shutil.copytree(run, "out")
    scores = set()
    for image_count, more_flags in (20, []), (10, []), (10, ["--sample", f"{SAMPLING} --flow v"]):
        np.savez("real.npz", np.load(data)["arr_0"][:image_count])
        curve.main(["out", *flags, "--against", "lr", "--reference", "real.npz", *more_flags])
        scores.add(get_scores(figures)["out"][1e-3])
    assert len(scores) == 3


def test_corrupt_checkpoint_is_reported_after_the_others_are_scored(run, flags, figures):
    shutil.copytree(run, "out")
    Path("out/checkpoints/0000003.pt").write_bytes(b"truncated")
    assert "0000003.pt is corrupt" in run_expecting_error(curve.main, ["out", *flags])
    assert list(get_scores(figures)["out"]) == [6, 12]


def test_invalid_flags_are_rejected_before_sampling(run, flags, monkeypatch):
    monkeypatch.setattr(sample, "generate", lambda *_: pytest.fail("sampling must not start"))
    Image.new("L", (1, 1)).save("user.png")
    invalid_flags = {
        "does not exist": ["--reference", "missing"],
        "--cfg": ["--sample", "--cfg 4"],
        "--feature": ["--score", "--feature dinov2"],
        "--steps": ["--sweep", "steps=1,2"],
        "--sweep": ["--sweep", "cfg-scale"],
        "no numeric setting": ["--against", "gamma"],
        "not written by bimixflow": ["--out", "user.png"],
    }
    for expected, invalid in invalid_flags.items():
        assert expected in run_expecting_error(curve.main, [str(run), *flags, *invalid])
    assert "not a run directory" in run_expecting_error(curve.main, ["missing", *flags])


def test_distances_of_conditioned_float_arrays(run, figures, monkeypatch, capsys):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(4000, 2, 20)) * np.linspace(1, 3, 20) + 100).astype(np.float32)
    np.savez("arrays.npz", rows, rows[:, :, 0])
    biflow.main(build_argv("--data-path arrays.npz --results-dir out --max-steps 1 --global-batch-size 4"))
    score_samples, calls = curve.DistanceScorer.score_samples, []
    monkeypatch.setattr(curve.DistanceScorer, "score_samples", lambda *args: calls.append(args) or score_samples(*args))
    curve.main(
        ["out", "--distances", "pixels", "--sample", f"{SAMPLING} --num-sampling-steps 3 --per-proc-batch-size 3"]
    )
    assert parse_tables(capsys.readouterr().out)[0][0]["Network evaluations"] == "3"
    assert "other data" in run_expecting_error(
        curve.main, ["out", str(run), "--distances", "pixels", "--sample", SAMPLING]
    )

    scorer = calls[0][0]
    reference = torch.from_numpy(scorer.data.space.standardize(rows))
    samples = 1.2 * reference[:2000] + 0.3
    record = scorer.score_samples(samples)
    projections = [x.flatten(1).double() @ scorer.axes for x in (reference, samples)]
    expected = mean(map(scipy.stats.wasserstein_distance, *(projection.T for projection in projections)))
    assert record["sliced"] == pytest.approx(expected, rel=0.01) and record["spread"] == pytest.approx(1.2, abs=0.01)
    assert projections[0][:, :32].std(0).min() > reference.flatten(1).std(0).sort().values[6]  # the principal axes
    offset = torch.from_numpy(scorer.data.space.standardize(rows + 2))
    assert scorer.score_samples(offset)["frechet"] == pytest.approx(40 * 2**2, rel=1e-3)  # in the data's units


def test_two_ranks_give_the_scores_of_one(run, data, flags):
    shutil.copytree(run, "out")
    state = torch.load("out/checkpoints/0000012.pt", weights_only=True)
    state["ema"] = {key: value * 1e30 for key, value in state["ema"].items()}  # diverged
    torch.save(state, "out/checkpoints/0000013.pt")
    Path("use_stub.py").write_text(
        "import eval_fid, stubs\n\ndef main(argv):\n    eval_fid.Inception = stubs.InceptionStub\n"
    )
    np.savez("fake.npz", np.load(data)["arr_0"][:7] // 2)
    output = run_on_two_ranks(
        ("use_stub", []),
        ("eval_fid", build_argv(data, "fake.npz --json two.json --cache-dir two")),
        ("experiments.curve", ["out", *flags, "--score", "--cache-dir two"], "0000013.pt"),
    )
    eval_fid.main(build_argv(data, "fake.npz --json one.json"))
    one, two = (json.loads(Path(name).read_text()) for name in ("one.json", "two.json"))
    assert all(two[key] == pytest.approx(one[key]) for key in ("fid", "is", "precision", "recall"))
    (table,) = parse_tables(output)
    assert [row["Step"] for row in table] == ["6", "12"] and has_content("curve.png")
    assert float(table[1]["FID"]) == pytest.approx(score_with_scripts(run, data), rel=1e-4)
