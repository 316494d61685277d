"""Zips, tars, WebDataset and Parquet."""

import json
import os
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from data_sets import (
    PET_CLASSES,
    assert_pets,
    change_to_tmp_path,  # noqa: F401
    make_pet_files,
    make_png,
    open_expecting_error,
    open_source,
    write_directory,
    write_parquet,
    write_tar,
    write_unflagged_zip,
    write_zip,
)
from helpers import make_photo

SHARD_INDICES = [range(5), range(5, 8)]


def make_samples(indices, first_index=0, make_fields=lambda i: {"cls": f"{i // 4}\n"}):
    """The keys descend and repeat in each shard, so that only the stored order is correct."""
    samples = ((index, {"png": make_png(first_index + index)} | make_fields(index)) for index in indices)
    return {f"./{9 - index % 5}.{suffix}": content for index, files in samples for suffix, content in files.items()}


@pytest.mark.parametrize("pattern", ["in/pets-{split}-{index:04d}.tar", "in/{split}/{index}.tar"])
@pytest.mark.parametrize(
    "make_fields, class_names",
    [
        (lambda i: {"cls": f"{i // 4}\n"}, "01"),
        (lambda i: {"json": json.dumps({"label": PET_CLASSES[i]})}, ["cat", "dog"]),
        (lambda i: {"json": '{"label": 7}', "cls": str(i // 4)}, "01"),
        (lambda i: {"txt": "a pet", "json": '{"width": 8}'}, ""),
    ],
)
def test_webdataset(pattern, make_fields, class_names):
    for split, first_index in ("train", 0), ("validation", 50):
        for index, indices in enumerate(SHARD_INDICES):
            write_tar(pattern.format(split=split, index=index), make_samples(indices, first_index, make_fields))
    assert_pets("in", class_names)
    assert_pets("in", class_names, first_index=50, split="validation")


def test_single_shard_keeps_stored_order():
    assert open_source(write_tar("val.tar", make_samples(range(5)))).labels.tolist() == [0, 0, 0, 0, 1]


def test_webdataset_members_with_field_names():
    files = {"0.input.png": make_png(0), "0.output.cls": "1", "1.input.png": make_png(1), "1.output.cls": "0"}
    assert open_source(write_tar("in.tar", files)).labels.tolist() == [1, 0]


def test_json_coordinates_are_not_labels_and_keep_stored_order():
    source = open_source(write_tar("in.tar", make_samples(range(2), 0, lambda i: {"json": json.dumps({"y": i})})))
    assert (source.class_names, source.file_names, source.skipped) == ([], ["9.png", "8.png"], ["the JSON fields y"])


def test_ambiguous_json_fields_are_rejected():
    write_tar("a.tar", make_samples(range(2), 0, lambda i: {"json": '{"class": 0, "label": 1}'}))
    assert "several label columns (class, label)" in open_expecting_error("a.tar")
    assert len(open_source("a.tar", use_labels=False)) == 2
    write_tar("b.tar", make_samples(range(2), 0, lambda i: {"json": json.dumps({"split": ["train", "test"][i]})}))
    assert "splits test, train" in open_expecting_error("b.tar")


@pytest.mark.parametrize("tar_format", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_formats_with_long_names(tar_format):
    write_directory("in", make_pet_files("a long name " * 9 + "/{kind} é/{i}.png"))
    with tarfile.open("in.tar", "w", format=tar_format) as archive:
        archive.add("in", ".")
    assert_pets("in.tar", ["cat é", "dog é"])
    Path("in/link.png").symlink_to("elsewhere.png")
    with tarfile.open("in.tar", "a") as archive:
        archive.add("in/link.png")
    assert "link.png is a link" in open_expecting_error("in.tar")


def test_imagenet_has_one_tar_per_class():
    for label in range(2):
        write_tar(f"in/n0144076{label}.tar", {f"{i}.JPEG": make_png(i) for i in range(4 * label, 4 * label + 4)})
    assert_pets("in", ["n01440760", "n01440761"])


def test_zip_names_without_utf8_flag():
    files = make_pet_files("{kind}表/{i}.png")
    assert_pets(write_zip("flagged.zip", files), ["cat表", "dog表"])
    assert_pets(write_unflagged_zip("utf8.zip", files, "utf-8"), ["cat表", "dog表"])
    assert "not UTF-8" in open_expecting_error(write_unflagged_zip("shift-jis.zip", files, "cp932"))


def test_hugging_face_parquet():
    for split, first_index in ("train", 0), ("test", 50):
        for index, indices in enumerate(SHARD_INDICES):
            images = [{"bytes": make_png(first_index + i), "path": None} for i in indices]
            columns = {"image": images, "label": [i // 4 for i in indices]}
            path = f"in/data/{split}-{index:05d}-of-00002.parquet"
            write_parquet(path, columns, {"label": ["cat", "dog"]}, row_group_size=2)
    assert_pets("in", first_index=50, split="validation")
    source = assert_pets("in")
    assert source.skipped == ["data/test-00000-of-00002.parquet, data/test-00001-of-00002.parquet"]
    assert np.array_equal(list(source.read_images([1, 4, 7], 2)), [make_photo(index, 8) for index in (1, 4, 7)])
    write_directory("in", {"cover.png": make_png(9)})
    assert "pass in/data to read the shards" in open_expecting_error("in")
    assert_pets("in/data")


@pytest.mark.parametrize(
    "columns, metadata, class_names, skipped",
    [
        (
            {"fine_label": [0] * 4 + [1] * 4, "coarse_label": [0] * 8},
            {"fine_label": ["z", "a"], "coarse_label": ["pet"]},
            "za",
            ["the columns coarse_label"],
        ),
        ({"species": [0] * 4 + [1] * 4}, {"species": ["cat", "dog"]}, ["cat", "dog"], []),
        ({"Label": PET_CLASSES, "split": ["train"] * 8}, None, ["cat", "dog"], []),
        ({"label": [0.0] * 4 + [1.0] * 4}, None, "01", []),
        ({"label": [-1] * 8}, {"label": ["cat", "dog"]}, "", []),
        ({"text": ["a pet"] * 8}, None, "", ["the columns text"]),
        ({"x": range(8), "y": range(8)}, None, "", ["the columns x, y"]),
    ],
)
def test_parquet_label_columns(columns, metadata, class_names, skipped):
    write_parquet("in.parquet", {"img": [make_png(index) for index in range(8)]} | columns, metadata)
    assert assert_pets("in.parquet", class_names).skipped == skipped


def test_large_row_group_is_streamed():
    import pyarrow

    files = [make_png(0) + np.random.default_rng(seed).bytes(20_000) for seed in range(2000)]
    write_parquet("in.parquet", {"image": files}, write_batch_size=16, use_dictionary=False)
    baseline = pyarrow.total_allocated_bytes()
    allocated = [pyarrow.total_allocated_bytes() - baseline for _ in open_source("in.parquet").get_items(range(2000))]
    assert len(allocated) == 2000 and max(allocated) < sum(map(len, files)) / 4


@pytest.mark.parametrize(
    "columns, metadata, expected",
    [
        ({"label": [0, -1]}, None, "no label for 1 of 2"),
        ({"label": [0, 1]}, {"label": ["cat"]}, "from 0 to 0: 1"),
        ({"label": [0, 1], "category": [1, 0]}, None, "several label columns"),
        ({"artist": [0, 0], "genre": [0, 0]}, {"artist": ["a"], "genre": ["b"]}, "several label columns"),
        ({"image": ["a.jpg", "b.jpg"]}, None, "expected one column of image bytes"),
        ({"jpg": [b"", b""]}, None, "expected one column of image bytes"),
    ],
)
def test_invalid_parquet_columns_are_rejected(columns, metadata, expected):
    write_parquet("in.parquet", {"image": [make_png(0), make_png(1)]} | columns, metadata)
    assert expected in open_expecting_error("in.parquet")


@pytest.mark.parametrize("second_shard", [["train", "test"], ["test", "test"]])
def test_split_column_is_checked_in_every_parquet_shard(second_shard):
    for index, splits in enumerate([["train", "train"], second_shard]):
        write_parquet(f"in/part-{index}.parquet", {"image": [make_png(0), make_png(1)], "split": splits})
    assert "splits test, train" in open_expecting_error("in")


def test_missing_pyarrow_names_the_extra(monkeypatch):
    write_parquet("in.parquet", {"image": [make_png(0)]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert "[parquet]" in open_expecting_error("in.parquet")


def test_decode_errors_name_the_archive_member():
    write_zip("in.zip", {"0.png": make_png(0), "1.png": "text"})
    write_parquet("in.parquet", {"image": [{"bytes": make_png(0)}, {"bytes": None}]})
    for path, expected in ("in.zip", "in.zip/1.png"), ("in.parquet", "in.parquet, row 1"):
        errors = list(open_source(path).find_decode_errors(range(2), 0))
        assert not errors[0] and expected in errors[1]


def test_unusable_archives_are_rejected():
    notes = {f"notes/{index}.txt": "text" for index in range(500)}
    assert "has no images" in open_expecting_error(write_zip("a.zip", notes))
    assert "no arr_0" in open_expecting_error(write_zip("a.npz", notes))
    assert "part.tar: extract it" in open_expecting_error(write_zip("b.zip", {"part.tar": "x"}))
    assert "extract it" in open_expecting_error(write_directory("in", {"pets.tar.gz": "x"}) / "pets.tar.gz")
    assert "pets.tar.gz: pass one" in open_expecting_error("in")


@pytest.mark.parametrize(
    "name, size", [("in.zip", 900), ("in.parquet", 900), *(("in.tar", size) for size in (0, 2048, 2100, 2600))]
)
def test_truncated_archive_is_rejected(name, size):
    write_zip("in.zip", make_pet_files())
    write_tar("in.tar", make_pet_files())
    write_parquet("in.parquet", {"image": list(make_pet_files().values())})
    os.truncate(name, size)
    assert "download it again" in open_expecting_error(name)


def test_corrupt_tar_header_is_rejected():
    path = write_tar("in.tar", make_pet_files())
    path.write_bytes(path.read_bytes().replace(b"dog/4.png", b"dog/X.png"))
    assert "download it again" in open_expecting_error(path)


def test_archives_beside_extracted_images_are_reported():
    write_tar("in/pets.tar", make_pet_files(first_index=50))
    write_zip("in/pets.zip", make_pet_files(first_index=50))
    assert assert_pets(write_directory("in", make_pet_files())).skipped == ["pets.tar, pets.zip"]


@pytest.mark.parametrize("image_count", [1, 30])
def test_images_beside_numbered_shards_are_rejected(image_count):
    write_tar("in/backup-001.tar", make_pet_files())
    write_directory("in", {f"{index}.png": make_png(index) for index in range(image_count)})
    message = open_expecting_error("in")
    assert "both images" in message and "pass in/backup-001.tar" in message


@pytest.mark.parametrize("names", [["small/train-0.tar", "large/train-0.tar"], ["train-0.tar", "extra-0.tar"]])
def test_several_shard_sets_are_rejected(names):
    for name in names:
        write_tar(f"in/{name}", make_samples(range(2)))
    assert all(text in open_expecting_error("in") for text in ["several sets", *names])


def test_img2dataset_sidecar_tables_are_not_shards():
    for index, indices in enumerate(SHARD_INDICES):
        write_tar(f"in/{index:05d}.tar", make_samples(indices))
        write_parquet(f"in/{index:05d}.parquet", {"url": ["a.jpg"]})
    assert_pets("in", "01")


@pytest.mark.parametrize(
    "names, expected",
    [
        (["train-00000-of-00003", "train-00001-of-00003"], ["1 of 3 shards, which are missing"]),
        (["00000", "00003"], ["2 of 4 shards, which are missing"]),
        (["train-1-of-2", "train-2-of-2"], []),
        (["2019", "2023"], []),
    ],
)
@pytest.mark.parametrize("use_labels", [True, False])
def test_missing_shards_are_reported(names, expected, use_labels):
    for name in names:
        write_tar(f"in/{name}.tar", make_samples(range(2)))
    assert open_source("in", use_labels=use_labels).skipped == expected
