""".npz files, named data sets, and the digests of format 1."""

import os
import pickle
from pathlib import Path

import numpy as np
import pytest
from data_sets import (
    assert_pets,
    change_to_tmp_path,  # noqa: F401
    open_expecting_error,
    open_source,
    write_directory,
    write_images,
    write_parquet,
    write_tar,
    write_unflagged_zip,
    write_zip,
)
from helpers import make_photo

from support.data.labels import read_label_array
from support.filesystem import compute_digest

IMAGES = (np.arange(5 * 8 * 8 * 3) % 251).astype(np.uint8).reshape(5, 8, 8, 3)


@pytest.mark.parametrize(
    "arrays, expected",
    [
        ({"arr_0": IMAGES / 255}, "holds float64"),
        ({"arr_0": IMAGES.transpose(0, 3, 1, 2)}, "(5, 3, 8, 8)"),
        ({"arr_0": IMAGES[:0]}, "(0, 8, 8, 3)"),
        ({"arr_0": IMAGES.astype(object)}, "holds object"),
        ({"arr_0": IMAGES[0]}, "a single image"),
        ({"arr_0": IMAGES, "y": np.arange(5)}, "also has y"),
        ({"images": IMAGES}, "no arr_0"),
        ({"arr_0": IMAGES, "arr_1": np.arange(4)}, "one label per row"),
        ({"arr_0": IMAGES, "arr_1": np.arange(5) - 1}, "integers"),
        ({"arr_0": IMAGES, "arr_1": np.arange(5) * 10**12}, "integers"),
        ({"arr_0": IMAGES, "labels": np.arange(5) / 2}, "integers"),
        ({"arr_0": IMAGES, "arr_1": np.arange(5).astype(object)}, "allow_pickle"),
        ({"arr_0": IMAGES, "arr_1": np.arange(5), "labels": np.arange(5)}, "several label arrays"),
    ],
)
def test_invalid_npz_is_rejected(arrays, expected):
    np.savez("in.npz", **arrays)
    assert expected in open_expecting_error("in.npz")


def test_npy_is_not_an_image_source():
    np.save("in.npy", IMAGES)
    assert "arr_0 of an .npz file" in open_expecting_error("in.npy")


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("images", [IMAGES, np.asfortranarray(IMAGES), IMAGES[..., 0]])
def test_npz_storage_variants(save, images):
    save("in.npz", images, np.arange(5)[:, None])
    source, expected = open_source("in.npz"), images.reshape(5, 8, 8, -1)
    assert np.array_equal(list(source.read_images(range(5), 2, size=(8, 8))), expected)
    assert source.labels.tolist() == [0, 1, 2, 3, 4] and source.count_channels(0) == expected.shape[-1]


@pytest.mark.parametrize("key, dtype", [("arr_1", np.uint8), ("arr_1", bool), ("labels", float), ("Class", int)])
def test_npz_label_arrays(key, dtype):
    np.savez("in.npz", [make_photo(index, 8) for index in range(8)], **{key: (np.arange(8) // 4).astype(dtype)})
    assert_pets("in.npz", "01")
    assert_pets("in.npz", (), use_labels=False)


def test_float_arr_1_holds_labels_only_on_request():
    np.savez("in.npz", IMAGES, np.arange(5.0))
    assert open_source("in.npz").class_names == []
    labels, class_names = read_label_array(Path("in.npz"), "arr_1", 5)
    assert (labels.tolist(), class_names) == ([0, 1, 2, 3, 4], list("01234"))


def test_named_datasets(monkeypatch):
    from torchvision.datasets import CIFAR10, cifar

    batch = {"data": IMAGES.repeat(4, 1).repeat(4, 2).transpose(0, 3, 1, 2).reshape(5, -1), "labels": [0, 1, 2, 3, 9]}
    files = {name: batch for name, _ in CIFAR10.train_list + CIFAR10.test_list}
    files[CIFAR10.meta["filename"]] = {"label_names": list("abcdefghij")}
    write_directory(f"data/{CIFAR10.base_folder}", {name: pickle.dumps(content) for name, content in files.items()})
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)
    sources = open_source("cifar10"), open_source("cifar10", split="validation"), open_source("digits")
    assert [(source.fingerprint, len(source), source.count_channels(0)) for source in sources] == [
        ("cifar10", 25, 3),
        ("cifar10-test", 5, 3),
        ("digits", 1797, 1),
    ]
    assert np.array_equal(next(sources[0].read_images([6], 0))[::4, ::4], IMAGES[1])
    unlabelled = open_source("digits", use_labels=False)
    assert not unlabelled.class_names and not unlabelled.labels.any()


@pytest.mark.parametrize(
    "names, base, groups",
    [
        (["b.png", "a.png"], "", [["a.png", "b.png"]]),
        (["2/x.png", "10/x/y.png", "10/x.png"], "", [["10/x/y.png", "10/x.png"], ["2/x.png"]]),
        (["train/a/1.png", "train/a b/1.png", "val/a/1.png"], "train", [["a/1.png"], ["a b/1.png"]]),
    ],
)
def test_directory_order_and_digests_match_format_1(names, base, groups):
    root = write_images("in", names).resolve() / base
    sizes = tuple(compute_digest([(name, (root / name).stat().st_size) for name in group]) for group in groups)
    mtimes = tuple(compute_digest([(root / name).stat().st_mtime_ns for name in group]) for group in groups)
    source = open_source("in")
    assert (source.name, source.file_names) == (root.name, sum(groups, []))
    assert (source.fingerprint, source.cache_key) == (compute_digest(sizes), compute_digest(str(root), sizes, mtimes))


def write_pinned_inputs():
    """PPM files have the same bytes with every version of Pillow and zlib."""
    names = ["train/z/é.ppm", "train/z/ö.ppm", "train/z/ā.ppm", "train/a/1.ppm", "test/a/1.ppm"]
    files = {name: b"P6 8 8 255\n" + image.tobytes() for name, image in zip(names, IMAGES, strict=True)}
    for path in write_directory("in", files).rglob("*.ppm"):
        os.utime(path, ns=(0, 10**18))
    write_zip("in.zip", files)
    write_unflagged_zip("unflagged.zip", files, "utf-8")
    write_tar("in.tar", files)
    write_parquet("in.parquet", {"image": list(files.values())})
    np.savez("in.npz", IMAGES[..., 0], np.arange(5, dtype="<i8"))
    for path in Path().glob("*.*"):
        os.utime(path, ns=(0, 10**18))


@pytest.mark.parametrize(
    "path, expected",
    [
        ("in", ("train", "8e0eb30c28b1f4b9", "16e153701d62f916", "26d1e119b64d92ad")),
        ("in.tar", ("in.tar", "8e0eb30c28b1f4b9", "16e153701d62f916", "feac329da63a7f0b")),
        ("in.npz", ("in", "", "ddeddc24d09009c7", "ddeddc24d09009c7")),
        ("in.zip", ("in.zip", "8e0eb30c28b1f4b9", "16e153701d62f916")),
        ("unflagged.zip", ("unflagged.zip", "397a91b7ab68806e", "c817adcadb133198")),
        ("in.parquet", ("in.parquet", "a2d4e050f7710b3d")),
    ],
)
def test_digests_equal_those_of_released_version(path, expected, monkeypatch):
    write_pinned_inputs()
    monkeypatch.setattr(Path, "resolve", lambda path: Path("/data", path))  # the cache key includes the absolute path
    source = open_source(path)
    actual = source.name, source.content_sample, source.fingerprint, source.cache_key
    assert actual[: len(expected)] == expected  # the omitted digests depend on a library's output size
