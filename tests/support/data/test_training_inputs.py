"""Image sources, through the training and sampling scripts."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from data_sets import encode_image, make_pet_files, make_png, open_source, write_directory, write_images, write_zip
from helpers import assert_same_state, build_argv, build_tiny_run_argv, make_photo, run_expecting_error, train
from PIL import PngImagePlugin

import biflow
import sample


def test_archive_with_splits_trains_to_same_state_as_plain_directory():
    write_zip("in.zip", make_pet_files("p/Train/{kind}/{i}.png") | make_pet_files("p/Test/{kind}/{i}.png", 50))
    expected = train(biflow, write_directory("plain", make_pet_files()), "a", "--max-steps 2")
    assert_same_state(train(biflow, "in.zip", "b", "--max-steps 2"), expected)


@pytest.mark.parametrize("class_count", [0, 1001])
def test_directory_with_special_characters_is_not_modified(class_count):
    root = write_images("my photos [é] *?", [f"{index}/x.png" for index in range(class_count)] or ["x.png"])
    expected_paths = sorted(root.rglob("*"))
    assert train(biflow, root, "résultats [1]", "--max-steps 1")["config"]["num_classes"] == class_count
    assert sorted(root.rglob("*")) == expected_paths


def test_generated_output_is_not_training_data():
    train(biflow, write_directory(".", make_pet_files()), "results/a", "--max-steps 1 --sample-every 1")
    for output_path in "grid.png", "generated":
        sample.main(build_argv("--ckpt results/a --num-samples 2 --num-sampling-steps 2 --out", output_path))
    assert len(open_source(".")) == 8 and len(open_source("generated", use_labels=False)) == 2
    assert train(biflow, ".", "results/a", "--max-steps 2")["step"] == 2


def test_first_lines_name_unused_columns(capsys):
    write_directory("in", {"0.png": make_png(0), "metadata.csv": "file_name,text\n0.png,a cat"})
    train(biflow, "in", "out", "--max-steps 1")
    assert "the columns text" in capsys.readouterr().out


def test_new_run_rejects_paired_directories():
    write_images("in", ["input/0.png", "target/0.png"])
    assert "conditions" in run_expecting_error(biflow.main, build_tiny_run_argv("in", "out"))


def test_script_accepts_large_icc_profile(monkeypatch):
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**20)  # Pillow's default
    write_directory("in", {"0.png": encode_image(make_photo(0, 8), icc_profile=bytes(3_000_000))})
    assert train(biflow, "in", "out", "--max-steps 1")["step"] == 1


def test_corrupt_images_are_named_before_training():
    write_directory("in", {"valid.png": make_png(0), "empty.png": b"", "truncated.png": make_png(0)[:100]})
    message = run_expecting_error(biflow.main, build_tiny_run_argv("in", "out"))
    assert "empty.png" in message and "truncated.png" in message and "valid.png" not in message
    assert not Path("out/checkpoints").exists()


def test_only_classes_with_images_are_sampled():
    np.savez("in.npz", [make_photo(index, 8) for index in range(4)], [3, 3, 8, 8])
    train(biflow, "in.npz", "out", "--max-steps 1")
    sample.main(build_argv("--ckpt out --out samples.npz --num-samples 12 --num-sampling-steps 2"))
    assert set(np.load("samples.npz")["arr_1"]) == {3, 8}


def test_run_resumes_on_copy_and_rejects_changed_images_or_labels():
    files = {f"{index}.bmp": encode_image(make_photo(index, 8), "BMP") for index in range(2)}
    files["metadata.csv"] = "file_name,label\n0.bmp,a\n1.bmp,b"
    train(biflow, write_directory("in", files), "out", "--max-steps 1")
    shutil.copytree("in", "copy", copy_function=shutil.copy)
    assert train(biflow, "copy", "out", "--max-steps 2")["step"] == 2
    for change in {"1.bmp": files["0.bmp"]}, {"metadata.csv": "file_name,label\n0.bmp,b\n1.bmp,a"}:
        write_directory("copy", files | change)
        assert "--data-path" in run_expecting_error(biflow.main, build_tiny_run_argv("copy", "out", "--max-steps 3"))
