"""The image cache: resumable, never stale, and compatible with earlier releases. Two ranks: test_distributed.py."""

import hashlib
import mmap
import os
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from data_sets import encode_image, make_pet_files, open_source, write_directory, write_parquet, write_tar, write_zip
from helpers import ROOT, build_tiny_run_argv, make_photo, run_expecting_error, write_image_directory
from PIL import Image

import biflow
from support.cli import UserError
from support.data import arrays, cache
from support.data.vae import VAE

RELEASED = ROOT / "tests/data/format-1"


def read_rows(loader):
    return loader.dataset.samples.rows[range(len(loader))]


def write_bitmaps(images):
    """Write ./in. Its files have the same names, sizes and mtimes for any images."""
    files = {f"{index:02d}.bmp": encode_image(image, "BMP") for index, image in enumerate(images)}
    for path in write_directory("in", files).iterdir():
        os.utime(path, (0, 0))
    return files


def get_released_directory(data_path):
    """Return the name that both releases give the 8 px pixel cache of a directory. It has no content sample."""
    digest = hashlib.sha256(ascii((1, open_source(data_path).cache_key, 8, "none")).encode()).hexdigest()
    return Path("cache", f"{data_path}-8-{digest[:16]}")


def test_interrupted_latent_cache_encodes_only_missing_shards(tiny_vae, open_loader, monkeypatch):
    root = write_image_directory("in", [f"{index:02d}.png" for index in range(20)])
    expected = read_rows(open_loader(root, "--vae", tiny_vae))
    (directory,) = Path("cache").iterdir()
    (directory / "meta.json").unlink()
    (directory / "01.npy").rename(directory / ".0123abcd.partial")
    encode, batch_sizes = VAE.encode, []
    monkeypatch.setattr(VAE, "encode", lambda vae, x, space: batch_sizes.append(len(x)) or encode(vae, x, space))
    for _ in range(2):
        np.testing.assert_allclose(read_rows(open_loader(root, "--vae", tiny_vae)), expected, atol=2e-3)
    assert sum(batch_sizes) == 2 * 8 and not list(directory.glob("*.partial"))


@pytest.mark.parametrize("name", ["in", "in.zip", "in.tar", "in.parquet", "in.npz"])
def test_interrupted_pixel_cache_resumes_from_every_source(open_loader, monkeypatch, name):
    files, expected = make_pet_files(), np.stack([make_photo(index, 8) for index in range(8)])
    write_directory("in", files)
    write_zip("in.zip", files)
    write_tar("in.tar", files)
    write_parquet("in.parquet", {"image": list(files.values())})
    np.savez_compressed("in.npz", expected)
    monkeypatch.setattr(cache, "MIN_PIXEL_SHARD_ROWS", 3)
    open_loader(name).prepare()
    (directory,) = Path("cache").iterdir()
    for file_name in "meta.json", "01.npy":
        (directory / file_name).unlink()
    assert np.array_equal(read_rows(open_loader(name)).transpose(0, 2, 3, 1), expected)


def test_changed_mtime_image_size_or_file_list_starts_new_cache(open_loader):
    root = write_image_directory("in", ["a.bmp", "b.bmp"])
    open_loader(root).prepare()
    os.utime(root / "a.bmp", (0, 0))  # the only sign of an edit outside the content sample
    open_loader(root).prepare()
    assert len(os.listdir("cache")) == 2
    assert read_rows(open_loader(root, "--image-size 4")).shape == (2, 3, 4, 4)
    assert len(read_rows(open_loader(write_image_directory(root, ["c.bmp"])))) == 3


@pytest.mark.parametrize("name", ["in", "in.tar"])
def test_replaced_images_with_same_names_sizes_and_mtimes_start_new_cache(open_loader, name):
    for first_index in 0, 50:
        images = [make_photo(first_index + index, 8) for index in range(4)]
        os.utime(write_tar("in.tar", write_bitmaps(images)), (0, 0))
        assert np.array_equal(read_rows(open_loader(name)).transpose(0, 2, 3, 1), images)


def test_disk_space_is_checked_before_images_are_decoded(open_loader, monkeypatch):
    monkeypatch.setattr(
        shutil, "disk_usage", lambda path: SimpleNamespace(free=1000 if "cache" in path.parts else 2**40)
    )
    root = write_directory("in", make_pet_files() | {"cat/corrupt.png": "corrupt"})
    message = run_expecting_error(biflow.main, build_tiny_run_argv(root, "out"))
    assert "--cache-dir" in message and "corrupt.png" not in message
    assert not list(Path("cache").rglob("*.npy"))


def test_truncated_cache_is_reported(data, open_loader):
    open_loader(data).prepare()
    os.truncate(next(Path("cache").rglob("00.npy")), 1000)
    with pytest.raises(UserError, match="delete it"):
        open_loader(data).prepare()


@pytest.mark.skipif(not hasattr(mmap, "MADV_RANDOM"), reason="needs madvise")
def test_large_cache_is_read_without_read_ahead(data, open_loader, monkeypatch):
    class RecordingMap(mmap.mmap):
        advice = ()

        def madvise(self, option):
            self.advice += (option,)
            super().madvise(option)

    monkeypatch.setattr(mmap, "mmap", RecordingMap)
    monkeypatch.setattr(arrays, "MAX_RESIDENT_BYTES", 1000)
    loader = open_loader(data)
    assert np.array_equal(read_rows(loader).transpose(0, 2, 3, 1), np.load(data)["arr_0"])
    assert [mapping.advice[0] for mapping in loader.dataset.samples.rows.mappings] == [mmap.MADV_RANDOM]
    rows = loader.dataset.samples.rows
    rows.mappings[0].advice = ()
    assert len(rows[np.zeros(100, int)]) == 100 and rows.mappings[0].advice == (mmap.MADV_DONTNEED,) * 4  # 32 rows each


# ---------------------------------------------------------------------------------------------------------------------
# Caches that earlier releases wrote


def test_released_caches_open():
    (pixels, _), (latents, metadata) = (cache.open_cache(RELEASED / name) for name in ("pixel-cache", "latent-cache"))
    assert np.array_equal(pixels[range(4)], np.load(RELEASED / "images.npz")["arr_0"].transpose(0, 3, 1, 2))
    assert metadata["vae_scale"] == 0.18215
    assert np.array_equal(latents[[3]][0], np.load(RELEASED / "outputs.npz")["latent"])


def test_released_cache_of_npz_is_reused(open_loader):
    directory = shutil.copytree(RELEASED / "pixel-cache", "cache/images-8-efd5ed4d085950c1")  # the released name
    open_loader(RELEASED / "images.npz").prepare()
    assert list(Path("cache").iterdir()) == [Path(directory)]


def test_released_cache_of_unchanged_images_is_reused(open_loader):
    shutil.copytree(RELEASED / "greyscale-images", "in")
    directory = shutil.copytree(RELEASED / "greyscale-cache", get_released_directory("in"))  # it has three channels
    x1 = open_loader("in").get_fixed_batch(np.arange(4))[1]
    expected = np.stack([Image.open(path) for path in sorted(Path("in").rglob("*.png"))])[:, None]
    np.testing.assert_allclose(x1, expected / 127.5 - 1, atol=1e-6)
    assert list(Path("cache").iterdir()) == [directory]


@pytest.mark.parametrize("change", ["all replaced", "one replaced", "all slightly edited"])
def test_released_cache_is_not_reused_for_changed_images(open_loader, change):
    images = np.stack([make_photo(index, 8) for index in range(20)])
    write_bitmaps(images)
    open_loader("in").prepare()
    directory = next(Path("cache").iterdir()).rename(get_released_directory("in"))
    assert open_loader("in").dataset.samples.directory == directory
    images[1 if change == "one replaced" else slice(None)] ^= 3 if change == "all slightly edited" else 255
    write_bitmaps(images)
    assert get_released_directory("in") == directory
    assert np.array_equal(read_rows(open_loader("in")).transpose(0, 2, 3, 1), images)
