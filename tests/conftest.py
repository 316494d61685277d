import gc
import os
import platform
import signal

gc.set_threshold(100_000)  # at the default, traversing torch's objects takes a third of the time of importing it
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job or nohup would ignore these two
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.environ.setdefault("OMP_NUM_THREADS", "1")  # for this process and its children: the tests run two at a time
if os.environ.get("TEST_DEVICE") != "cuda":  # `make gpu` sets it. The suite runs on the CPU, where results repeat.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
if platform.machine() == "x86_64":  # so that --precision auto is float32 on every CPU. Tests of 16 bits ask for them.
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

import numpy as np  # noqa: E402
import pytest  # noqa: E402
import torch  # noqa: E402
from helpers import make_photo, train  # noqa: E402

import biflow  # noqa: E402


@pytest.fixture(autouse=True)
def isolate_test(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """20 crops of a photograph, 8 px, in 3 classes."""
    path = tmp_path_factory.mktemp("data") / "tiny.npz"
    np.savez(path, np.stack([make_photo(i, 8) for i in range(20)]), np.arange(20) % 3)
    return path


@pytest.fixture(scope="session")
def validation_data(tmp_path_factory):
    """9 other crops, in the same classes."""
    path = tmp_path_factory.mktemp("data") / "validation.npz"
    np.savez(path, np.stack([make_photo(100 + i, 8) for i in range(9)]), np.arange(9) % 3)
    return path


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """A short BiFlow run on `data`."""
    directory = tmp_path_factory.mktemp("run")
    train(biflow, data, directory / "run", "--max-steps 12 --ckpt-every 6 --cache-dir", directory / "cache")
    return directory / "run"


@pytest.fixture(scope="session")
def tiny_vae(tmp_path_factory):
    """A random AutoencoderKL that halves the resolution, with a scale and a shift of its own."""
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    directory = tmp_path_factory.mktemp("vae")
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    vae = AutoencoderKL(**blocks, block_out_channels=[8, 8], norm_num_groups=4, scaling_factor=0.7, shift_factor=0.1)
    vae.save_pretrained(directory)
    return directory
