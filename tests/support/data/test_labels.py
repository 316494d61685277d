"""Label files, as spreadsheets and Windows save them."""

import cProfile
import json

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
    write_zip,
)

from support.cli import UserError
from support.data.labels import read_table

ROWS = [(f"{index}.png", kind) for index, kind in enumerate(PET_CLASSES)]


def format_table(header, line, newline="\n", rows=ROWS):
    lines = (line.format(file=file, kind=kind, n=int(kind == "dog")) for file, kind in rows)
    return newline.join([header, *lines, ""])


def write_flat_directory(table, name="metadata.csv"):
    return write_directory("in", make_pet_files("{i}.png") | {name: table})


@pytest.mark.parametrize(
    "name, text",
    [
        ("metadata.csv", format_table("file_name,label", "{file},{kind}")),
        ("metadata.csv", format_table("\ufefffile_name;label", "{file};{kind}", "\r\n")),
        ("Metadata.CSV", format_table("Label\t File Name ", "{kind} \t.\\{file}", "\r")),
        ("metadata.csv", format_table("sep=;\nMy pets, 2024;;\n;;\nid;file_name;label", '7;"./{file}";{kind}\n;;')),
        ("metadata.csv", format_table("file_name;label;tags", "{file};{kind};trees, path, sky")),
        ("metadata.csv", format_table("file_name,coarse_label,fine_label,y", "{file},pet,{kind},3")),
        ("labels.csv", format_table(",filename,class", "0, {file}, {kind}", rows=ROWS[::-1] + [("gone.png", "fox")])),
        ("metadata.jsonl", format_table("\ufeff", '{{"label": "{kind}", "file_name": "{file}"}}', "\r\n")),
        ("val_annotations.txt", format_table("", "{file}\t{kind}\t0\t5")),
    ],
)
def test_label_file_formats(name, text):
    assert_pets(write_flat_directory(text, name))
    assert_pets(write_zip("in.zip", make_pet_files("set/train/{i}.png") | {f"set/train/{name}": text}))


@pytest.mark.parametrize("label", ["{n}", "{n}.0", "{n},00", "0{n}", "{n}.000000e+00"])
def test_numeric_label_formats(label):
    assert_pets(write_flat_directory(format_table("file_name;label", "{file};" + label)), "01")


def test_label_file_in_parent_directory_with_accents_and_backslashes():
    files = make_pet_files("train/cafe\u0301/{i}.png") | make_pet_files("test/{i}.png", 50)
    table = format_table("file_name,label", "train\\caf\u00e9\\{file},{kind}")
    assert_pets(write_directory("in", files | {"metadata.csv": table}))


@pytest.mark.parametrize("write, path", [(write_directory, "in"), (write_zip, "in.zip")])
@pytest.mark.parametrize("class_names", ["01", ""])
def test_stylegan_directories_are_not_classes(write, path, class_names):
    files = {f"{index // 3:05d}/img{index:08d}.png": make_png(index) for index in range(8)}
    labels = [[name, index // 4] for index, name in enumerate(files)] if class_names else None
    assert_pets(write(path, files | {"dataset.json": json.dumps({"labels": labels})}), class_names)


def test_tiny_imagenet_validation_labels():
    files = make_pet_files("train/{kind}/images/{i}.png") | make_pet_files("val/images/val_{i}.png", 50)
    write_directory("in", files | {"val/val_annotations.txt": format_table("", "val_{file}\t{kind}\t0\t5").lstrip()})
    assert_pets("in")
    assert_pets("in", first_index=50, split="validation")


def test_base_names_match_only_if_unique():
    table = format_table("id,label", "{file},{kind}").replace(".png", "")
    assert_pets(write_directory("in", make_pet_files("train/{i}.png") | {"labels.csv": table}))
    write_directory("in", make_pet_files("test/{i}.png", 50))
    assert "but the images are train/0.png" in open_expecting_error("in")


def test_unused_caption_column_is_reported():
    source = assert_pets(write_flat_directory(format_table("file_name,text", "{file},a {kind}")), ())
    assert source.skipped == ["the columns text of in/metadata.csv"]


def test_tables_without_labels_do_not_override_class_directories():
    tables = {"labels.csv": "number,name\n0,cat\n", "dataset.json": '{"year": 1}'}
    tables["metadata.csv"] = format_table("file_name,x,y", "{kind}/{file},3,5")
    assert "the columns x, y" in assert_pets(write_directory("in", make_pet_files() | tables)).skipped[0]


@pytest.mark.parametrize(
    "text, expected",
    [
        (format_table("file_name,label", "{file},{kind}", rows=ROWS[1:]), "no label for 1 of 8 images: 0.png"),
        (format_table("file_name,label", "{file},{kind}") + "0.png,dog", "gives 0.png a second label"),
        (format_table("file_name,label", "{file},{kind}").replace("cat", "Cat", 1), "Cat, cat"),
        (format_table("file_name,label", "{file},{kind}").replace("dog", "dog.", 1), "dog, dog."),
        (format_table("file_name,label", "{file},{n}.5"), "not integers"),
        (format_table("file_name;label", "{file};1.000"), "not integers"),
        (format_table("file_name,label", "{file},{n}").replace("0.png,0", "0.png,#DIV/0!"), "999999: #DIV/0!"),
        (format_table("file_name,label", "{file},[{n}]"), "not a single class"),
        (format_table("file_name,label", "other-{file},{kind}"), "lists other-0.png"),
        (format_table("file_name,breed", "{file},{kind}"), "file_name and label"),
        (format_table("file_name,x,y", "{file},3,{n}"), "file_name and label"),
        (format_table("file_name,target", "{file},{n}"), "file_name and label"),
        (format_table("file_name,class,category", "{file},{kind},pet"), "several label columns (class, category)"),
        (format_table("file_name,label,split", "{file},{kind},part{n}"), "the splits part0, part1"),
        (format_table("file_name,label", "{file},{kind}").encode("utf-16"), "save it as UTF-8"),
        (format_table("file_name,label", "{file},{kind}").encode("utf-16-le"), "save it as UTF-8"),
        (format_table("file_name,label", "{file},{kind}, small"), "line 2 has more cells"),
        ("", "file_name and label"),
    ],
)
def test_invalid_label_file_is_rejected(text, expected):
    message = open_expecting_error(write_flat_directory(text))
    assert expected in message and "metadata.csv" in message
    assert_pets("in", (), use_labels=False)


def test_label_file_takes_precedence_over_class_directories():
    table = format_table("file_name,label", "{kind}/{file},{kind}").replace("0.png,cat", "0.png,dog")
    source = open_source(write_directory("in", make_pet_files() | {"metadata.csv": table}))
    assert (source.class_names, source.labels.tolist()) == (["cat", "dog"], [1, 0, 0, 0, 1, 1, 1, 1])


def test_rows_without_images_are_reported_unless_in_another_split():
    table = format_table("file_name,label,split", "train/{file},{kind},train\ntest/{file},{kind},test")
    files = make_pet_files("train/{i}.png") | make_pet_files("test/{i}.png", 50)
    assert len(assert_pets(write_directory("in", files | {"labels.csv": table})).skipped) == 1
    write_directory("in", {"labels.csv": table + "train/gone.png,cat,train"})
    assert "1 rows of in/labels.csv, whose images are missing" in open_source("in").skipped


def test_unused_table_is_reported():
    table = format_table("id,label", "{file},{kind}")
    assert "train.csv" in open_source(write_flat_directory(table, "train.csv")).skipped[0]


def test_split_column_that_differs_between_directories_is_rejected():
    write_directory("in", make_pet_files() | {"metadata.csv": format_table("file_name,split", "{kind}/{file},part{n}")})
    assert "the splits part0, part1" in open_expecting_error("in")


def test_one_label_file_per_directory_takes_linear_time():
    def count_function_calls(directory_count):
        files = {"0.png": make_png(0), "metadata.csv": "file_name,label\n0.png,cat"}
        write_zip("in.zip", {f"d{index}/{name}": files[name] for index in range(directory_count) for name in files})
        with cProfile.Profile() as profile:
            assert open_source("in.zip").class_names == ["cat"]
        return sum(entry.callcount for entry in profile.getstats())

    assert count_function_calls(1200) < 4.5 * count_function_calls(300)


def test_read_table_names_invalid_json_line():
    rows = read_table("a.jsonl", b'{"text": "a cat"}\n\n[1]', "in/a.jsonl")
    assert next(rows) == {"text": "a cat"}
    with pytest.raises(UserError, match="in/a.jsonl, line 3"):
        next(rows)


def test_unread_split_column_is_reported_without_labels():
    root = write_flat_directory(format_table("file_name,label,split", "{file},{kind},part{n}"))
    assert "split column of metadata.csv" in open_source(root, use_labels=False).skipped[0]
