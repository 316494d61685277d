"""Two ranks under two torchrun agents, as on two nodes, and the environments that schedulers and drivers leave."""

import json
import os
import platform
import runpy
import shutil
import socket
import subprocess
import sys
import warnings
from contextlib import chdir, suppress
from pathlib import Path

import filelock
import numpy as np
import psutil
import pytest
import torch
from helpers import (
    ROOT,
    TORCHRUN,
    assert_same_state,
    build_tiny_run_argv,
    load_checkpoint,
    make_photo,
    run_expecting_error,
    train,
    wait_for_exit,
    wait_for_step,
    write_image_directory,
)

import biflow
import mixflow
from support import distributed
from support.cli import UserError
from support.data.cache import open_cache
from support.metrics import read_log

SPLIT_FLAGS = "--max-steps 3 --log-every 1"
SPLITS = {
    "ddp": "--sample-every 3",
    "ddp-recomputed": "--grad-accum 2 --grad-checkpointing",
    "fsdp": "--fsdp --grad-accum 2 --grad-checkpointing --sample-every 3",
}
LOSS_WEIGHTS = {"biflow": "", "baseline": "--w-x 0 --w-c 0 --sample-every 0"}
HALF_FLAGS = "--max-steps 2 --log-every 1 --global-batch-size 2 --label-dropout 0 --model"
HALF_CASES = [("TinyUNet", "bf16"), ("TinyDiT", "bf16"), ("TinyDiT", "fp16")]
IMAGE_SOURCES = ["images", "images.zip", "images.tar", "images.parquet"]


def write_image_sources():
    import pyarrow.parquet

    root = write_image_directory("images", [f"{index % 3}/{index}.png" for index in range(11)])
    for archive_format in "zip", "tar":
        shutil.make_archive("images", archive_format, root)
    paths = sorted(root.rglob("*.png"))
    columns = {"image": [path.read_bytes() for path in paths], "label": [int(path.parent.name) for path in paths]}
    pyarrow.parquet.write_table(pyarrow.table(columns), "images.parquet")


def build_jobs(data, vae):
    def build_job(module, name, *flags, data_path=data):
        return module, build_tiny_run_argv(data_path, name, *flags)

    def build_fault_job(fault, name, flags):
        return "rank_faults", [fault, *build_tiny_run_argv(data, name, flags)]

    jobs = [
        build_job("biflow", f"{loss}-{split}", SPLIT_FLAGS, SPLITS[split], LOSS_WEIGHTS[loss])
        for loss in LOSS_WEIGHTS
        for split in SPLITS
    ]
    resumed_runs = {
        "ddp": ["--max-steps 6"],
        "ddp-resumed": ["--max-steps 3 --num-workers 2", "--max-steps 5", "--max-steps 6"],  # step 5 ends an epoch
        "fsdp": ["--max-steps 6 --fsdp"],
        "fsdp-resumed": ["--max-steps 4 --fsdp", "--max-steps 6"],
        "resharded": ["--max-steps 3 --fsdp", "--max-steps 4 --no-fsdp"],
    }
    jobs += [build_job("mixflow", name, flags) for name, stages in resumed_runs.items() for flags in stages]
    jobs += [
        build_job("biflow", model + bits, HALF_FLAGS, model, "--fsdp --precision", bits) for model, bits in HALF_CASES
    ]
    for name, flags in {"ddp": "", "fsdp": "--fsdp", "fp16": "--fsdp --precision fp16"}.items():
        jobs.append(build_fault_job("inject_nan", f"nan-{name}", f"--max-steps 3 {flags}"))
    for source in IMAGE_SOURCES:
        flags = "--max-steps 1 --cache-dir", f"cache-{source}", "--vae", vae if source == "images" else "none"
        jobs.append(build_job("biflow", f"run-{source}", *flags, data_path=source))
    return jobs + [
        build_fault_job("inject_nan", "nan-resumed", "--max-steps 2 --fsdp --precision fp16"),
        build_job("biflow", "nan-resumed", "--max-steps 3"),
        (*build_fault_job("inject_divergence", "diverged", "--max-steps 14 --ckpt-every 10"), "0000010.pt"),
        (*build_job("biflow", "indivisible", "--global-batch-size 7"), "7 is not divisible by 2 ranks"),
        (*build_fault_job("inject_sigint", "signalled", "--max-steps 5"), "130"),
        build_fault_job("report_crc_checks", "signalled", "--max-steps 5"),
        build_job("biflow", "unsignalled", "--max-steps 5"),
        build_job("biflow", "killed", "--max-steps 4000 --log-every 1 --ckpt-every 1 --keep-last 2"),
    ]


def run_two_agents(data, vae):
    """Run all jobs in the working directory. During the last one, start a rival job and then kill rank 1."""
    write_image_sources()
    train(mixflow, data, "resharded", "--max-steps 2")
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    command = [*TORCHRUN, "--nnodes=2", "--nproc_per_node=1", "--master_addr=127.0.0.1", f"--master_port={port}"]
    script = [str(ROOT / "tests/jobs.py"), json.dumps(build_jobs(data, vae))]
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)}  # for rank_faults.py
    agents = []
    for node in 0, 1:
        with open(f"node-{node}.txt", "w") as file:
            argv = [*command, f"--node_rank={node}", *script]
            agents.append(subprocess.Popen(argv, stdout=file, stderr=file, env=environment))
    try:
        wait_for_step(agents[0], "killed", 3)
        assert agents[0].poll() is None, Path("node-0.txt").read_text() + Path("node-1.txt").read_text()
        Path("rival.txt").write_text(run_expecting_error(biflow.main, "--results-dir killed"))
    finally:
        with suppress(psutil.NoSuchProcess):
            for worker in psutil.Process(agents[1].pid).children():
                worker.kill()
        for agent in agents:
            wait_for_exit(agent, None)
    Path("exit-statuses.json").write_text(json.dumps([agent.returncode for agent in agents]))


@pytest.fixture
def results(data, tiny_vae, tmp_path_factory):
    """The directory of the two-rank jobs. They run once, also if pytest-xdist spreads the tests over its workers."""
    root = tmp_path_factory.getbasetemp()
    directory = (root.parent if "PYTEST_XDIST_WORKER" in os.environ else root) / "two-ranks"
    with filelock.FileLock(f"{directory}.lock"):
        if not directory.exists():
            directory.mkdir()
            with chdir(directory):
                run_two_agents(data, tiny_vae)
    assert (directory / "exit-statuses.json").exists(), "the two-rank jobs failed in an earlier test"
    return directory


def read_logged_values(directory, key):
    return [record[key] for record in read_log(Path(directory))]


def read_first_moments(directory):
    """Adam's first moment is a mean of the gradients, before their normalization."""
    return {key: state["exp_avg"] for key, state in load_checkpoint(directory)["opt"]["state"].items()}


@pytest.mark.parametrize("loss", LOSS_WEIGHTS)
def test_ddp_fsdp_and_accumulation_equal_one_rank(results, data, loss):
    expected = train(biflow, data, "single", SPLIT_FLAGS, LOSS_WEIGHTS[loss])
    train(biflow, data, "accumulated", SPLIT_FLAGS, LOSS_WEIGHTS[loss], "--grad-accum 4")
    for directory in *(results / f"{loss}-{split}" for split in SPLITS), "accumulated":
        torch.testing.assert_close(read_first_moments(directory), read_first_moments("single"), atol=2e-7, rtol=1e-3)
        assert_same_state(directory, expected, atol=2e-4, rtol=1e-3)
        for key in "loss", "grad_norm":
            assert read_logged_values(directory, key) == pytest.approx(read_logged_values("single", key), rel=1e-4)


def test_only_rank_zero_writes_and_prints(results):
    assert ["done:" in (results / f"node-{node}.txt").read_text() for node in (0, 1)] == [True, False]
    for split in "ddp", "fsdp":
        assert read_logged_values(results / f"biflow-{split}", "step") == [1, 2, 3]
        assert os.listdir(results / f"biflow-{split}/samples") == ["0000003.png"]


def test_two_ranks_resume_bit_for_bit(results):
    for name in "ddp", "fsdp":
        assert_same_state(results / f"{name}-resumed", results / name)


def test_run_resumes_with_other_rank_count_and_sharding(results, data):
    assert_same_state(
        train(mixflow, data, results / "resharded", "--max-steps 6"), results / "ddp", atol=5e-4, rtol=1e-3
    )


@pytest.mark.parametrize("model, precision", HALF_CASES)
def test_fsdp_in_half_precision_approximates_float32(results, data, model, precision):
    train(biflow, data, "fp32", HALF_FLAGS, model)
    actual, expected = (read_logged_values(name, "grad_norm") for name in (results / (model + precision), "fp32"))
    assert actual == pytest.approx(expected, rel=0.05) and actual != pytest.approx(expected, rel=1e-6)


def test_nan_on_one_rank_is_skipped_by_both(results):
    for name in "ddp", "fsdp", "fp16":
        checkpoint = load_checkpoint(results / f"nan-{name}")
        assert checkpoint["opt"]["skipped"] == 1
        assert all(value.isfinite().all() for value in checkpoint["model"].values())
    assert load_checkpoint(results / "nan-fp16")["opt"]["scale"] == 2048
    assert_same_state(results / "nan-resumed", results / "nan-fp16")


def test_every_rank_raises_user_error(results):
    for node in 0, 1:
        output = (results / f"node-{node}.txt").read_text()
        assert "rejected: error: --global-batch-size 7" in output and "rejected: error: the loss diverged" in output
    assert os.listdir(results / "diverged/checkpoints") == ["0000010.pt"]


def test_signal_to_one_rank_saves_and_stops_both(results):
    assert sorted(os.listdir(results / "signalled/checkpoints")) == ["0000003.pt", "0000005.pt"]
    assert_same_state(results / "signalled", results / "unsignalled")


def test_only_rank_zero_checks_crc_on_resume(results):
    assert [(results / f"node-{node}.txt").read_text().count("checks the CRC") for node in (0, 1)] == [1, 0]


def test_second_job_in_same_directory_is_rejected(results):
    assert "another job" in (results / "rival.txt").read_text()


def test_killed_rank_ends_job_and_run_resumes(results, data):
    assert all(json.loads((results / "exit-statuses.json").read_text()))
    flags = "--max-steps", load_checkpoint(results / "killed")["step"] + 1, "--log-every 1"
    train(biflow, data, results / "killed", *flags)
    train(biflow, data, "uninterrupted", *flags)
    actual, expected = (read_logged_values(name, "loss") for name in (results / "killed", "uninterrupted"))
    assert actual == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("source", IMAGE_SOURCES)
def test_cache_built_by_two_ranks_equals_that_of_one(results, tiny_vae, open_loader, source):
    loader = open_loader(results / source, "--vae", tiny_vae if source == "images" else "none")
    (directory,) = (results / f"cache-{source}").iterdir()
    actual, expected = open_cache(directory)[0][range(11)], loader.dataset.samples.rows[range(11)]
    if source == "images":  # latents, with one shard from each rank
        assert len(list(directory.glob("0?.npy"))) == 2
        np.testing.assert_allclose(actual, expected, atol=2e-3)
    else:
        assert np.array_equal(actual, expected) and np.array_equal(actual[0].transpose(1, 2, 0), make_photo(0, 8))
    assert np.load(directory / "labels.npy").tolist() == [0] * 4 + [1] * 4 + [2] * 3
    assert loader.get_fingerprint().items() <= load_checkpoint(results / f"run-{source}")["config"].items()


# ---------------------------------------------------------------------------------------------------------------------
# Environments


def import_with_variables(monkeypatch, variables):
    for name in "WORLD_SIZE", "RANK", "MASTER_ADDR":
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    return runpy.run_path(distributed.__file__)


@pytest.mark.parametrize(
    "variables",
    [
        {"WORLD_SIZE": "8"},
        {"WORLD_SIZE": "8", "RANK": "", "LOCAL_RANK": ""},
        {"RANK": "3"},
        {"WORLD_SIZE": "", "RANK": "0"},
    ],
)
def test_incomplete_scheduler_variables_mean_single_process(monkeypatch, variables):
    module = import_with_variables(monkeypatch, variables)
    assert (module["init_distributed"]().type, module["rank"], module["world_size"]) == ("cpu", 0, 1)


def test_rank_without_master_address_is_rejected(monkeypatch):
    with pytest.raises(UserError, match="torchrun"):
        import_with_variables(monkeypatch, {"WORLD_SIZE": "2", "RANK": "1"})["init_distributed"]()


def test_device_index_is_local_rank(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setenv("RANK", "9")
    monkeypatch.setenv("LOCAL_RANK", "1")
    assert distributed.get_local_device() == torch.device("cuda", 1)
    monkeypatch.setenv("LOCAL_RANK", "8")
    with pytest.raises(UserError, match="--nproc_per_node"):
        distributed.get_local_device()


@pytest.mark.parametrize("has_warning", [True, False])  # torch warns only at the first query
def test_outdated_driver_is_reported(data, monkeypatch, has_warning):
    def is_available():
        if has_warning:
            warnings.warn("The NVIDIA driver on your system is too old (found version 12020). Please", stacklevel=1)
        return False

    monkeypatch.setattr(torch.cuda, "is_available", is_available)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0 if has_warning else 1)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    message = run_expecting_error(biflow.main, build_tiny_run_argv(data, "out"))
    assert "too old" in message and "pip install" in message and ("12020" in message) == has_warning


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc")
def test_freed_memory_is_retained():
    """In a new process: after another test's failed allocation, glibc serves this thread from an arena of mappings."""
    code = """
import psutil, torch
from support import distributed
distributed.configure_malloc()
tensor = torch.ones(2**26, dtype=torch.uint8)  # glibc's default maps and unmaps anything over 32 MB
resident_bytes = psutil.Process().memory_info().rss
del tensor
print(resident_bytes - psutil.Process().memory_info().rss)
"""
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < 2**24
