"""Wrappers, splits and class directories."""

from pathlib import Path

import pytest
from data_sets import (
    assert_pets,
    change_to_tmp_path,  # noqa: F401
    make_pet_files,
    make_png,
    open_expecting_error,
    open_source,
    write_directory,
    write_images,
    write_tar,
    write_zip,
)
from helpers import make_photo

from support.data.images import write_png


def test_hidden_and_non_image_files_are_ignored():
    write_images("in", ["cat/a.png", "cat/sub/b.png", "dog/c.JPG", ".ipynb_checkpoints/d.png", "__MACOSX/e.png"])
    write_directory("in", dict.fromkeys([".DS_Store", "cat/._a.jpg", "cat/a.txt", "notes/a.md", "Thumbs.db"], "text"))
    source = open_source("in")
    assert (source.class_names, source.labels.tolist()) == (["cat", "dog"], [0, 0, 1])


def test_unusable_paths_are_rejected():
    Path("empty").mkdir()
    assert "no images" in open_expecting_error("empty")
    assert "outside them, such as x.png" in open_expecting_error(write_images("mixed", ["a/1.png", "x.png"]))
    assert len(open_source("mixed", use_labels=False)) == 2
    assert "does not exist" in open_expecting_error("missing")
    assert "does not exist" in open_expecting_error("~no-such-user")
    assert "data/imagenet is missing" in open_expecting_error("data/imagenet")
    Path("empty/0.png").symlink_to("deleted.png")
    assert "empty/0.png" in open_expecting_error("empty")


@pytest.mark.parametrize("write, path", [(write_directory, "in"), (write_zip, "in.zip"), (write_tar, "in.tar")])
@pytest.mark.parametrize(
    "train_pattern, other_patterns",
    [
        ("pets/images/{kind}/{i}.png", []),
        ("a/b/c/d/{kind}/{i}.png", ["__MACOSX/a/{kind}/{i}.png"]),
        ("Train/{kind}/{i}.png", ["Test/{kind}/{i}.png"]),
        ("train/{kind}/{i}.png", ["val/{kind}/{i}.png", "cover{i}.png"]),
        ("pets/training/{kind}/{i}.png", ["pets/validation/{kind}/{i}.png", "pets/testing/{i}.png"]),
        ("seg_train/seg_train/{kind}/{i}.png", ["seg_test/seg_test/{kind}/{i}.png", "seg_pred/seg_pred/{i}.png"]),
        ("set/training_set/{kind}/{i}.png", ["set/test_set/{kind}/{i}.png"]),
        ("trainset/{kind}/{i}.png", ["testset/{kind}/{i}.png"]),
        ("train2017/{kind}/{i}.png", ["val2017/{kind}/{i}.png"]),
        ("tiny/train/{kind}/images/{i}.png", ["tiny/val/images/{i}.png", "tiny/test/images/{i}.png"]),
        ("ILSVRC/Data/CLS-LOC/train/{kind}/{i}.png", ["ILSVRC/Data/CLS-LOC/val/{i}.png"]),
        ("{kind}/train/{i}.png", ["{kind}/test/{i}.png"]),
    ],
)
def test_common_download_layouts(write, path, train_pattern, other_patterns):
    files = make_pet_files(train_pattern) | {"meta/train.txt": "notes"}
    for pattern in other_patterns:
        files |= make_pet_files(pattern, 50)
    assert_pets(write(path, dict(reversed(files.items()))))


@pytest.mark.parametrize(
    "names",
    [
        ["bus", "train"],
        ["invalid", "valid"],
        ["bullet_train", "goldfish", "test_tube"],
        ["train_interior", "train_station"],
        ["mask", "no_mask"],
        ["00000", "00001"],
        ["only"],
    ],
)
def test_class_names_may_resemble_splits_roles_or_shards(names):
    source = open_source(write_images("in", [f"{name}/00000.png" for name in names]))
    assert source.class_names == names and not source.ambiguity_error


@pytest.mark.parametrize(
    "directories, expected",
    [
        (["train", "test", "bus"], "such as in/train"),
        (["train/a", "extra/a"], "such as in/train"),
        (["a", "b", "test"], "such as in/test"),
        (["trainA", "trainB", "testA", "testB"], "such as in/trainA"),
        (["val/a", "test/a"], "no train split"),
        ([".", "test"], "and the split test/: pass in/test"),
        ([".", "train"], "and the split train/: pass in/train"),
        (["cat/train", "cat/test", "dog"], "no train directory in dog"),
    ],
)
def test_ambiguous_splits_are_rejected(directories, expected):
    assert expected in open_expecting_error(write_images("in", [f"{name}/0.png" for name in directories]))


def test_subdirectories_of_classes_may_resemble_splits():
    assert len(open_source(write_images("in", ["school/test/0.png", "travel/train/0.png", "travel/bus/0.png"]))) == 3


def test_path_selects_directory_inside_archive():
    write_zip("in.zip", make_pet_files("train/{kind}/{i}.png") | make_pet_files("extra/{kind}/{i}.png", 50))
    assert "such as in.zip/train" in open_expecting_error("in.zip")
    assert_pets("in.zip/train")
    assert_pets("in.zip/extra", first_index=50)


def test_wrapper_is_not_a_class():
    assert_pets(write_zip("in.zip", make_pet_files("photos/{i}.png")), ())
    assert_pets(write_directory("in", make_pet_files("download/photos/{i}.png")), ())


def test_numbered_classes_sort_numerically():
    source = open_source(write_images("in", [f"{index}/0.png" for index in range(12)]))
    assert source.class_names == [str(index) for index in range(12)]
    assert [source.class_names[label] for label in source.labels] == sorted(source.class_names)


def test_other_splits_are_reported():
    files = make_pet_files("train/{kind}/{i}.png") | make_pet_files("val/{kind}/{i}.png") | {"test/0.png": make_png(0)}
    assert open_source(write_directory("in", files)).skipped == ["9 images outside this split (test, val)"]
    assert open_source("in", split="validation").skipped == ["9 images outside this split (test, train)"]


@pytest.mark.parametrize("expected, other", [("val", "test"), ("Test", "pred")])
def test_validation_reads_val_or_else_test(expected, other):
    for name, first_index in ("train", 0), (expected, 50), (other, 70):
        write_directory(f"in/{name}", make_pet_files(first_index=first_index))
    assert_pets("in", first_index=50, split="validation")


@pytest.mark.parametrize("pattern", ["train/{kind}/{i}.png", "{kind}/train/{i}.png", "seg_train/{kind}/{i}.png"])
def test_validation_never_reads_train_split(pattern):
    assert "only train" in open_expecting_error(write_directory("in", make_pet_files(pattern)), split="validation")


def test_generated_output_is_skipped():
    run_files = {"results/a/log.jsonl": "", "results/a/samples/1.png": make_png(9)}
    sample_files = {"generated/protocol.json": '{"num_samples": 1}', "generated/0.png": make_png(9)}
    write_png(write_directory("in", make_pet_files() | run_files | sample_files) / "grid.png", make_photo(9, 8), "{}")
    assert assert_pets("in").skipped == ["generated output (generated/, results/a/, grid.png)"]
    assert len(open_source("in/generated")) == 1
    assert "only generated images (a/)" in open_expecting_error("in/results")


def test_symlink_cycle_is_not_followed():
    (write_directory("in", make_pet_files()) / "cat/all").symlink_to("..")
    assert_pets("in")


@pytest.mark.parametrize(
    "names, expected",
    [
        (["images/cat_1.png", "annotations/trimaps/cat_1.png"], "such as in/images"),
        (["CUB/images/cat/1.png", "CUB/segmentations/cat/1.png"], "such as in/CUB/images"),
        (["cat/1.png", "dog/1.png", "pets/cat/1.png", "pets/dog/1.png"], "such as in/pets"),
        (["00000/00000.png", "00000/00001.png", "01000/01000.png"], "--no-labels"),
        (["00000/img00000000.png", "00001/img00001000.png"], "--no-labels"),
        (["a/abbey/1.png", "a/alley/1.png", "b/barn/1.png"], "metadata.csv"),
        (["input/0.png", "target/0.png"], "conditions"),
        (["input_images/0.png", "target_images/0.png"], "conditions"),
        (["low_res/0.png", "high_res/0.png"], "conditions"),
        (["train/Source/0.png", "train/masks/0.png", "train/edges/0.png"], "conditions"),
    ],
)
def test_directories_that_are_not_classes_set_ambiguity_error(names, expected):
    assert expected in open_source(write_images("in", names)).ambiguity_error
    assert not open_source("in", use_labels=False).ambiguity_error
