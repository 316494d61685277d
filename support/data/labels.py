"""Label files, label columns and label arrays, and the conversion of their values to class indices."""

import csv
import io
import json
import posixpath
import re
import unicodedata
from collections.abc import Collection, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from support.cli import UserError, format_truncated_list
from support.data import arrays

MAX_CLASS_COUNT = 1_000_000
NUMBER = re.compile(r"[-+]?\d{1,30}([.,]\d*)?([eE][-+]?\d\d?)?")
LABEL_FILE = re.compile(r"(metadata|labels)\.(csv|tsv|jsonl)|dataset\.json|val_annotations\.txt", re.IGNORECASE)
# Column names as normalize_column_name() returns them. Names such as y and target do not always denote a class.
FILE_COLUMNS = "filename filepath file path imagepath imagename imagefile imagefilename image img imageid id".split()
LABEL_COLUMNS = "label labels finelabel class classes cls classname classid classlabel labelname labelid".split()
LABEL_COLUMNS += ["category", "categoryid"]
CAPTION_COLUMNS = ("text", "caption", "prompt")

Row = dict[str, Any]
Labels = tuple[np.ndarray, list[str]]  # each image's class index, and the class names


def make_empty_labels(row_count: int) -> Labels:
    return np.zeros(row_count, np.int64), []


def normalize_column_name(column: str) -> str:
    return "".join(filter(str.isalnum, column.lower()))


def find_column(columns: Iterable[str], candidates: Sequence[str]) -> str | None:
    """Return the column that matches the earliest of `candidates`, ignoring case and punctuation."""
    normalized = {normalize_column_name(column): column for column in columns}
    return next((normalized[candidate] for candidate in candidates if candidate in normalized), None)


def find_label_column(columns: Iterable[str], location: str, fallback: Collection[str] = ()) -> str | None:
    """Return the only column in LABEL_COLUMNS, or else the only one in `fallback`."""
    matches = [column for column in columns if normalize_column_name(column) in LABEL_COLUMNS] or list(fallback)
    if len(matches) > 1:
        raise UserError(
            f"{location} has several label columns ({format_truncated_list(matches)}): "
            "name one `label` and rename or remove the others, or pass --no-labels"
        )
    return matches[0] if matches else None


def check_single_split(values: Iterable[Any], location: str) -> None:
    if len(splits := {str(value) for value in values if value is not None}) > 1:
        raise UserError(
            f"{location} mixes the splits {format_truncated_list(sorted(splits))}: "
            "store each split in a directory or shard of its own, and pass that"
        )


def make_natural_sort_key(name: str) -> tuple[str, str]:
    """Sort 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), name), name


def encode_class_names(names: Sequence[str]) -> Labels:
    class_names = sorted(set(names), key=make_natural_sort_key)
    indices = {name: index for index, name in enumerate(class_names)}
    return np.array([indices[name] for name in names], np.int64), class_names


def normalize_label(label: Any) -> str:
    """Map 1, "01" and 1.0 to "1", and every notation for a missing value to ""."""
    text = unicodedata.normalize("NFC", "" if label is None else str(label).strip())
    if NUMBER.fullmatch(text) and not re.search(r"[1-9][.,]000$", text):  # 1,000 may have a thousands separator
        value = Decimal(text.replace(",", "."))
        text = str(int(value)) if value == int(value) else text
    return "" if text.lower() in ("-1", "nan", "n/a", "#n/a") or text == "NA" else text


def casefold_label(label: str) -> str:
    """Map labels that differ by a likely typo to one key. Single letters are case-sensitive."""
    return unicodedata.normalize("NFKC", label).casefold().rstrip(".") if len(label) > 1 else label


def encode_labels(
    values: Sequence[Any], image_names: Sequence[str], location: str, class_names: list[str] | None = None
) -> Labels:
    """Convert one value per image. Integers are class indices, into `class_names` if given; other values are names."""

    def make_error(problem: str, examples: list[str]) -> UserError:
        return UserError(f"{location} has {problem}: {format_truncated_list(examples)}. Fix that, or pass --no-labels")

    texts = [normalize_label(value) for value in values]
    distinct = sorted(set(texts))
    if distinct == [""]:
        return make_empty_labels(len(texts))
    if unlabelled := [name for name, text in zip(image_names, texts, strict=True) if not text]:
        raise make_error(f"no label for {len(unlabelled):,} of {len(texts):,} images", unlabelled)
    if compound := [text for text in distinct if text.startswith(("[", "{"))]:
        raise make_error("labels that are not a single class", compound)
    word_count = sum(not NUMBER.fullmatch(text) for text in distinct)
    if word_count == 0 or (word_count == 1 and len(distinct) > 2):  # one word among numbers is an error, like #DIV/0!
        limit = len(class_names) if class_names else MAX_CLASS_COUNT
        if invalid := [text for text in distinct if not (text.isdecimal() and len(text) < 20 and int(text) < limit)]:
            raise make_error(f"labels that are not integers from 0 to {limit - 1}", invalid)
        labels = np.array([int(text) for text in texts], np.int64)
        return labels, class_names or [str(label) for label in range(labels.max() + 1)]
    spellings: dict[str, str] = {}
    for text in distinct:
        if (other := spellings.setdefault(casefold_label(text), text)) != text:
            raise make_error("two spellings of a label", [other, text])
    return encode_class_names(texts)


def read_npz_labels(path: Path, row_count: int, use_labels: bool) -> Labels:
    """Read a non-float arr_1, or an array that is named like a label column. A float arr_1 is a condition."""
    keys = list(arrays.read_checksums(path)) if use_labels and path.suffix.lower() != ".npy" else []
    candidates = [key for key in keys if normalize_column_name(key) in LABEL_COLUMNS]
    if "arr_1" in keys and arrays.read_header(path, "arr_1").dtype.kind != "f":
        candidates.append("arr_1")
    if len(candidates) > 1:
        raise UserError(f"{path} has several label arrays ({', '.join(candidates)}): keep one, or pass --no-labels")
    if candidates:
        return read_label_array(path, candidates[0], row_count)
    if other := sorted(set(keys) - {"arr_0", "arr_1", "protocol", "mu", "sigma", "mu_s", "sigma_s"}):
        raise UserError(f"{path} also has {format_truncated_list(other)}: save labels as `labels`, or pass --no-labels")
    return make_empty_labels(row_count)


def read_label_array(path: Path, key: str, row_count: int) -> Labels:
    labels = arrays.read_array(path, key)
    is_vector = labels.shape in ((row_count,), (row_count, 1)) and labels.dtype.kind in "biuf"
    if not is_vector or not np.all((labels >= 0) & (labels < MAX_CLASS_COUNT) & (labels % 1 == 0)):
        raise UserError(
            f"{path}: {key} must be {row_count} integers from 0 to {MAX_CLASS_COUNT - 1}, one label per row "
            f"(got {labels.dtype} of shape {labels.shape}). Store a continuous condition as a float arr_1"
        )
    return labels.ravel().astype(np.int64), [str(label) for label in range(int(labels.max()) + 1)]


def normalize_path(path: str) -> str:
    """Normalize the separators and the Unicode form, which differ between Windows, macOS and Linux."""
    return unicodedata.normalize("NFC", posixpath.normpath(path.replace("\\", "/")))


def match_paths(values: dict[str, str], image_names: list[str], all_image_names: list[str]) -> list[str | None]:
    """Look up each image by its path, with or without suffix. If no path matches, use base names if they are unique."""

    def look_up_paths(table: dict[str, str], paths: Iterable[str]) -> list[str | None]:
        return [table.get(path, table.get(path.rpartition(".")[0])) for path in map(normalize_path, paths)]

    matches = look_up_paths(values, image_names)
    if any(matches) or any(
        len(set(map(posixpath.basename, paths))) < len(paths) for paths in (values, all_image_names)
    ):
        return matches
    table = {posixpath.basename(path): value for path, value in values.items()}
    return look_up_paths(table, map(posixpath.basename, image_names))


def parse_csv(text: str) -> Iterator[Row]:
    """The header is the first line that, with any delimiter, has one of FILE_COLUMNS and another column."""
    candidates = []
    for delimiter in ",;\t|":
        reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
        if header := next((row for row in islice(reader, 20) if len(row) > 1 and find_column(row, FILE_COLUMNS)), None):
            candidates.append((header, reader))
    if not candidates:
        return
    header, reader = min(candidates, key=lambda candidate: candidate[1].line_num)
    for cells in reader:
        if "".join(cells[len(header) :]).strip():
            raise csv.Error(f"line {reader.line_num} has more cells than the header: quote text that contains commas")
        if "".join(cells).strip():
            yield dict(zip(header, cells, strict=False))


def parse_json_object(text: str | bytes, location: str) -> Row:
    try:
        return {**json.loads(text)}
    except (ValueError, TypeError, RecursionError) as error:
        raise UserError(f"{location} is not a JSON object: {error}") from error


def decode_text(content: bytes, location: str) -> str:
    try:
        if b"\0" in content:
            raise UnicodeError("it contains NUL bytes")
        return content.decode("utf-8-sig")
    except UnicodeError as error:
        raise UserError(f"{location} is not UTF-8 text: save it as UTF-8 ({error})") from error


def read_table(name: str, content: bytes, location: str) -> Iterator[Row]:
    """Yield the rows of a table, in the format that the suffix of `name` selects. Errors name `location`."""
    suffix = posixpath.splitext(name)[1].lower()
    text = decode_text(content, location)
    try:
        if suffix == ".json":  # StyleGAN's and EDM's dataset.json
            pairs = parse_json_object(text, location).get("labels") or []
            yield from ({"file": file, "label": label} for file, label in pairs)
        elif suffix == ".jsonl":
            lines = enumerate(io.StringIO(text, newline=None), 1)
            yield from (parse_json_object(line, f"{location}, line {number}") for number, line in lines if line.strip())
        else:  # Tiny ImageNet's val_annotations.txt has no header
            yield from parse_csv("file\tlabel\tx0\ty0\tx1\ty1\n" + text if suffix == ".txt" else text)
    except (ValueError, TypeError, csv.Error) as error:
        raise UserError(f"cannot parse {location}: {error}") from error


def read_label_files(
    root: Path, tables: dict[str, bytes], image_names: list[str], all_image_names: list[str], is_required: bool
) -> tuple[Labels | None, list[str]]:
    """Return the labels in `tables`, or None if they define none, and descriptions of what is unused.

    If labels are required, a table must have a label column or a caption column. All names are relative to `root`.
    """
    labels: dict[str, str] = {}
    splits: dict[str, str] = {}
    unused_columns: set[str] = set()
    has_labels = False
    for name, content in tables.items():
        location = str(root / name)
        columns = dict.fromkeys(column for row in read_table(name, content, location) for column in row)
        file_column, split_column = find_column(columns, FILE_COLUMNS), find_column(columns, ["split"])
        label_column = find_label_column(columns, location)
        unused_columns |= set(columns) - {"", file_column, label_column, split_column}
        for row in read_table(name, content, location):
            if not file_column or not (file_name := str(row.get(file_column, "")).strip()):
                continue
            path = normalize_path(posixpath.join(posixpath.dirname(name), file_name))
            if label_column in row and labels.setdefault(path, label := normalize_label(row[label_column])) != label:
                raise UserError(f"{location} gives {format_truncated_list([path])} a second label: remove one")
            if split_column in row:
                splits[path] = str(row[split_column])
        if name.lower().endswith(".json"):  # "labels": null declares that there are no classes
            has_labels |= "labels" in parse_json_object(content, location)
        elif file_column and label_column:
            has_labels = True
        elif is_required and not find_column(columns, CAPTION_COLUMNS):
            raise UserError(
                f"{location} needs rows with the columns file_name and label, but begins with "
                f"{content[:100].decode(errors='replace')!r}: rename its columns, or pass --no-labels"
            )

    location = format_truncated_list([str(root / name) for name in tables], 1)
    skipped = [f"the columns {format_truncated_list(sorted(unused_columns))} of {location}"] if unused_columns else []
    if splits:
        check_single_split(match_paths(splits, image_names, all_image_names), location)
    if not has_labels:
        return None, skipped
    values = match_paths(labels, image_names, all_image_names)
    if labels and all(value is None for value in values):
        raise UserError(
            f"{location} lists {format_truncated_list(labels)}, but the images are "
            f"{format_truncated_list(image_names)}. Fix the paths, or pass --no-labels"
        )
    if len(labels) > len(image_names):  # the other rows may belong to another split
        matched_count = sum(value is not None for value in match_paths(labels, all_image_names, all_image_names))
        if len(labels) > matched_count:
            skipped.append(f"{len(labels) - matched_count:,} rows of {location}, whose images are missing")
    return encode_labels(values, image_names, location), skipped
