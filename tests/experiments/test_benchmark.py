"""The benchmark, on the CPU at tiny size."""

import multiprocessing
import os
import time
from functools import partial
from tempfile import mkdtemp
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import build_argv, run_expecting_error

import sample
from experiments import benchmark
from models import MODELS, DiT, UNet
from support import parallelize


@pytest.fixture
def read_table(capsys, monkeypatch, tmp_path):
    """Measure in this process, with tiny networks and no compilation. The function returns the printed rows' cells."""
    monkeypatch.setattr(benchmark, "run_in_subprocess", lambda function, _: benchmark.run_measurement(function, mkdtemp(dir=tmp_path)))  # fmt: skip
    monkeypatch.setattr(parallelize, "should_compile", lambda *_: False)
    for name, value in {"ROUND_COUNT": 1, "IMAGE_SIZE": 32, "VAE_CHANNELS": (32,) * 4, "ACCURACY_SAMPLES": 2}.items():
        monkeypatch.setattr(benchmark, name, value)
    monkeypatch.setitem(MODELS, "SiT-S/2", partial(DiT, 32, 1, 2, 2))
    monkeypatch.setitem(MODELS, "UNet", partial(UNet, (32,), 1, (), 0.1))
    return lambda: [line[2:-2].split(" | ") for line in capsys.readouterr().out.splitlines()[4:]]


def test_each_ratio_is_the_quotient_of_its_rates(read_table, monkeypatch):
    measure_frechet_distance, time_rounds = benchmark.measure_frechet_distance, benchmark.time_rounds
    monkeypatch.setattr(benchmark, "measure_frechet_distance", lambda _, **options: measure_frechet_distance(16, **options))  # fmt: skip
    monkeypatch.setattr(benchmark, "time_rounds", lambda steps, _, rates: time_rounds(steps, 1, rates))
    benchmark.main(build_argv("frechet train-SiT-S train-MLP vae sample"))
    rows = read_table()
    expected_names = "train-SiT-S/2-biflow train-SiT-S/2-mixflow train-MLP-mixflow vae-encode vae-decode sample-SiT-S/2 frechet"  # fmt: skip
    assert [row[0] for row in rows] == expected_names.split()
    for _, _, *cells in rows:
        rate, peer_rate, ratio = (float(cell.replace(",", "")) for cell in cells)
        assert ratio == pytest.approx(rate / peer_rate, rel=0.03, abs=0.01)


def test_rate_is_that_of_the_fastest_round(monkeypatch):
    clock, durations = [0], iter([50, 1, 4, 4, 2, 2, 3, 3])
    monkeypatch.setattr(benchmark, "time", SimpleNamespace(perf_counter=lambda: sum(clock)))
    assert benchmark.measure_call_rate(lambda: clock.append(next(durations)), round_length=2) == 0.5


def test_peer_unet_has_the_size_of_ours(monkeypatch):
    monkeypatch.setattr(parallelize, "should_compile", lambda *_: False)
    with torch.device("meta") as device:
        networks = MODELS["UNet"](), benchmark.PeerNetwork("UNet", device, cuda_graphs=False)
    parameter_count, peer_count = (sum(parameter.numel() for parameter in net.parameters()) for net in networks)
    assert parameter_count == pytest.approx(peer_count, rel=0.01)


def test_gpu_rows_start_with_the_readme_command():
    assert next(iter(benchmark.list_rows(None, [], is_gpu=True))) == "train-SiT-XL/2-biflow"
    assert "train-DiT-L/4-mixflow" in benchmark.list_rows(["DiT-L/4"], [], is_gpu=True)


def test_failed_row_does_not_stop_the_others(read_table, monkeypatch):
    def measure_vae(operation, _, is_peer=False):
        if is_peer and operation == "encode":
            raise RuntimeError("no kernel | image")
        return 2.0 if is_peer else 3.0

    monkeypatch.setattr(benchmark, "measure_vae", measure_vae)
    assert run_expecting_error(benchmark.main, "vae").endswith("failed: vae-encode")
    expected_cells = [["3.00", "FAILED: RuntimeError: no kernel / image", ""], ["3.00", "2.00", "1.50"]]
    assert [row[2:] for row in read_table()] == expected_cells
    assert "frechet" in run_expecting_error(benchmark.main, "fechet")


def test_subprocess_is_killed_at_the_deadline():
    for timeout in 0, 0.2:
        result = benchmark.run_in_subprocess(partial(time.sleep, 1000), time.monotonic() + timeout)
        assert result == (None, "skipped: --timeout") and not multiprocessing.active_children()


def test_solver_rows_compare_at_the_stated_evaluation_counts(read_table, run, monkeypatch):
    def fail_download(*_, **__):
        raise OSError

    monkeypatch.setattr("diffusers.UNet2DModel.from_pretrained", fail_download)
    monkeypatch.setattr(benchmark, "resolve_precision", lambda *_, **__: "bf16")
    benchmark.main(["solver-ddpm", f"solver-{os.path.relpath(run)}-cfg4", "--ckpt", os.path.relpath(run)])
    ddpm, at_12, at_24, dopri5, dopri5_bf16, adams_bf16 = read_table()
    assert ddpm[2].startswith("skipped: cannot download")
    assert at_12[1].endswith("adams in 12 evaluations; unipc in 12") and at_24[1].endswith(
        "24 evaluations; unipc in 24"
    )
    adams_count, dopri5_count = (int(word) for word in dopri5[1].split() if word.isdecimal())
    assert adams_count == dopri5_count // 3
    assert float(at_24[2]) <= float(at_12[2]) < float(at_12[3]) and float(at_24[3]) < float(at_12[3])
    assert 0 < float(dopri5_bf16[2]) < 1 and 0 < float(adams_bf16[2]) < 1


def test_ddpm_field_and_unipc_transport_noise_to_a_gaussian():
    """The exact noise prediction for N(0.3, 0.5²), whose flow maps x0 to 0.3 + 0.5·x0."""
    log_alphas_cumprod = np.cumsum(np.log(1 - np.linspace(1e-4, 0.02, 1000)))

    def predict_noise(x, timestep):
        alpha = np.exp(np.interp(float(timestep[0]), np.arange(1000), log_alphas_cumprod))
        return SimpleNamespace(sample=(1 - alpha) ** 0.5 * (x - alpha**0.5 * 0.3) / (alpha * 0.25 + 1 - alpha))

    field, noise = benchmark.build_ddpm_field(predict_noise, "fp32"), torch.randn(2, 3, 4, 4)
    for x in sample.solve_ode(field, noise), benchmark.solve_unipc(field, noise, 100):
        torch.testing.assert_close(x, 0.3 + 0.5 * noise, atol=0.02, rtol=0)
