"""The order of samples, class indices, and validation data."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from data_sets import make_pet_files, make_png, write_directory, write_images, write_tar, write_zip
from helpers import build_argv, load_checkpoint, make_photo, train

import biflow
from support.checkpoint import find_checkpoint
from support.cli import UserError
from support.data.loader import MAX_STORED_PERMUTATION, permute_positions


def read_pixels(loader):
    return loader.dataset.samples.rows[range(len(loader))].transpose(0, 2, 3, 1)


@pytest.mark.parametrize("worker_count", [0, 2])
def test_each_epoch_has_every_image_once(data, open_loader, worker_count):
    loader = open_loader(data, "--num-workers", worker_count)
    indices, flips = map(np.concatenate, zip(*map(loader.get_step_indices, range(1, 51)), strict=True))
    epochs = indices.reshape(20, 20)
    assert (np.sort(epochs) == np.arange(20)).all() and len(np.unique(epochs, axis=0)) == 20
    assert 0.4 < flips.mean() < 0.6

    images, labels = (array[indices] for array in np.load(data).values())
    images[flips] = images[flips, :, ::-1]
    _, x1, y = zip(*(batch for step in range(1, 51) for batch in loader.batches(step)), strict=True)
    np.testing.assert_allclose(torch.cat(x1).permute(0, 2, 3, 1), images / 127.5 - 1, atol=1e-6)
    assert np.array_equal(torch.cat(y), labels)


def test_computed_permutation_is_bijection():
    sample_count = MAX_STORED_PERMUTATION + 1  # half of the values of its 22 bits are out of range
    indices, _ = permute_positions(np.arange(sample_count), 0, 0, sample_count)
    assert (np.bincount(indices) == 1).all() and indices.max() == sample_count - 1


@pytest.mark.parametrize("sample_count", [MAX_STORED_PERMUTATION + 1, 2**24 - 1, 10**8, 10**10])
def test_computed_permutation_is_well_mixed(sample_count):
    def compute_chi_square(first, second):
        """Of two values in range(16): 255 ± 23 if they are uniform and independent."""
        counts = np.bincount(16 * first + second, minlength=256)
        return ((counts - counts.mean()) ** 2 / counts.mean()).sum()

    positions = np.arange(20_000)
    for seed in range(5):
        indices, flips = permute_positions(positions, seed, 0, sample_count)
        assert len(np.unique(indices)) == len(indices) and indices.min() >= 0 and indices.max() < sample_count
        assert np.array_equal(permute_positions(positions[77:99], seed, 0, sample_count)[0], indices[77:99])
        assert 0.48 < flips.mean() < 0.52
        next_epoch, other_seed = (permute_positions(positions, *key, sample_count)[0] for key in ((seed, 1), (9, 0)))
        for other in np.roll(indices, 1), np.roll(indices, 256), next_epoch, other_seed:
            assert compute_chi_square(16 * indices // sample_count, 16 * other // sample_count) < 400  # sorted classes
            assert compute_chi_square(indices % 16, other % 16) < 400  # interleaved classes


# ---------------------------------------------------------------------------------------------------------------------
# Classes


def test_resumed_run_keeps_its_class_order(open_loader):
    root = write_images("in", [f"{index}/0.png" for index in range(12)])
    text_order = sorted(map(str, range(12)))  # that of the files, and of the first release's classes
    new = open_loader(root).dataset
    assert new.class_names == [str(index) for index in range(12)]

    checkpoint = train(biflow, root, "out", "--max-steps 1")
    checkpoint["config"]["classes"] = text_order
    del checkpoint["config"]["data_labels"]
    torch.save(checkpoint, find_checkpoint("out"))
    resumed = open_loader(root).dataset
    assert resumed.class_names == text_order and resumed.samples.directory == new.samples.directory
    for dataset in new, resumed:
        assert [dataset.class_names[label] for label in dataset.labels] == text_order
    assert train(biflow, root, "out", "--max-steps 2")["config"]["classes"] == text_order


def test_resumed_run_keeps_wrapper_directory_as_its_only_class(open_loader):
    root = write_directory("in", make_pet_files("pets/{kind}/{i}.png"))
    checkpoint = train(biflow, root, "out", "--max-steps 1")
    checkpoint["config"] |= {"classes": ["pets"], "num_classes": 1}
    torch.save(checkpoint, find_checkpoint("out"))
    dataset = open_loader(root).dataset
    assert dataset.class_names == ["pets"] and not dataset.labels.any()


def test_ambiguous_directories_stop_only_new_run(open_loader):
    root = write_images("in", ["a/abbey/1.png", "a/alley/1.png", "b/barn/1.png"])
    with pytest.raises(UserError, match="metadata.csv"):
        open_loader(root)
    checkpoint = train(biflow, root, "out", "--max-steps 1 --no-labels")
    checkpoint["config"] |= {"classes": ["a", "b"], "num_classes": 2, "labels": True}
    torch.save(checkpoint, find_checkpoint("out"))
    assert open_loader(root).dataset.labels.tolist() == [0, 0, 1]


# ---------------------------------------------------------------------------------------------------------------------
# Validation data


@pytest.mark.parametrize("validation_split, other_split", [("val", "test"), ("Test", "pred")])
def test_val_path_selects_validation_split(open_loader, validation_split, other_split):
    for split, first_index in ("train", 0), (validation_split, 50), (other_split, 70):
        write_directory("in", make_pet_files(split + "/{kind}/{i}.png", first_index))
    loader = open_loader("in", "--val-path in").validation_data
    assert np.array_equal(read_pixels(loader), [make_photo(50 + index, 8) for index in range(8)])
    assert loader.dataset.labels.tolist() == [0] * 4 + [1] * 4


def test_first_lines_describe_both_splits(open_loader, capsys):
    files = make_pet_files("train/{kind}/{i}.png") | make_pet_files("val/{kind}/{i}.png", 50)
    open_loader(write_directory("in", files | {"test/0.png": make_png(0)}), "--val-path in")
    assert capsys.readouterr().out.splitlines() == [
        "in: skipped 9 images outside this split (test, val)",
        "in: 8 images, 2 classes (cat, dog)",
        "in: skipped 9 images outside this split (test, train)",
        "in, validation: 8 images, 2 classes (cat, dog)",
    ]


def test_validation_classes_are_matched_by_name(open_loader):
    write_directory("in", make_pet_files())
    for name, expected_label in ("dog/0.png", 1), ("0.png", 2):  # 2 is the null class
        directory = write_directory(f"validation-{expected_label}", {name: make_png(50)})
        assert open_loader("in", "--val-path", directory).validation_data.dataset.labels.tolist() == [expected_label]
    with pytest.raises(UserError, match="--val-path has the class fox"):
        open_loader("in", "--val-path", write_directory("foxes", {"fox/0.png": make_png(50)}))


@pytest.mark.parametrize("pattern", ["train/{kind}/{i}.png", "{kind}/train/{i}.png", "seg_train/{kind}/{i}.png"])
def test_val_path_never_selects_training_split(open_loader, pattern):
    write_directory("in", make_pet_files())
    with pytest.raises(UserError, match="validation"):
        open_loader("in", "--val-path", write_directory("other", make_pet_files(pattern, 50)))


@pytest.mark.parametrize(
    "data_path, val_path",
    [
        ("digits", "digits"),
        ("in", "in"),
        ("in", "copy"),
        ("in", "in.zip"),
        ("in", "in/cat"),
        ("in.npz", "in.npz"),
    ],
)
def test_training_data_is_rejected_as_validation_data(data, open_loader, data_path, val_path):
    shutil.copytree(write_directory("in", make_pet_files()), "copy")
    write_zip("in.zip", make_pet_files())
    shutil.copy(data, "in.npz")
    with pytest.raises(UserError, match="--val-path .* training"):
        open_loader(data_path, "--val-path", val_path)


def test_training_shard_is_rejected_as_validation_data(open_loader):
    for index in range(2):
        write_tar(f"shards/000{index}.tar", make_pet_files(f"{index}-{{i}}.png", 8 * index))
    with pytest.raises(UserError, match="holds training data"):
        open_loader("shards", "--val-path shards/0001.tar")


def test_latent_array_validates_run_on_flipped_images(tiny_vae, data, open_loader):
    np.save("latents.npy", np.ones((3, 4, 4, 4), np.float32))
    loader = open_loader(data, "--flip --val-path latents.npy --vae", tiny_vae)
    assert loader.flip and loader.validation_data.get_fixed_batch(np.arange(3))[1].eq(1).all()


def test_cifar10_trains_unconditionally_and_validates_on_test_split(monkeypatch, open_loader):
    from torchvision.datasets import CIFAR10, cifar

    directory = Path("data", CIFAR10.base_folder)
    directory.mkdir(parents=True)
    images = np.stack([make_photo(index, 32) for index in range(4)])
    batch = {"data": images.transpose(0, 3, 1, 2).reshape(4, -1), "labels": [0, 1, 2, 9]}
    files = {name: batch for name, _ in CIFAR10.train_list}
    files["test_batch"] = {"data": 255 - batch["data"][:3], "labels": [0, 1, 2]}
    files[CIFAR10.meta["filename"]] = {"label_names": list("abcdefghij")}
    write_directory(directory, {name: pickle.dumps(content) for name, content in files.items()})
    monkeypatch.setattr(cifar, "check_integrity", lambda *_: True)  # so nothing is downloaded

    biflow.main(build_argv("--data-path cifar10 --model TinyDiT --global-batch-size 1 --max-steps 1 --results-dir out"))
    config = load_checkpoint("out")["config"]
    assert [config[key] for key in ("num_classes", "image_size", "vae", "lr")] == [0, 32, "none", 2e-4]
    loader = open_loader("cifar10", "--image-size 32 --val-path cifar10")
    assert np.array_equal(read_pixels(loader), np.tile(images, (5, 1, 1, 1)))
    assert np.array_equal(read_pixels(loader.validation_data), 255 - images[:3])
