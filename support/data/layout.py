"""The interpretation of path names: which files belong to a split, and which directories are classes.

Sibling directories or shards are splits if all are named as splits. A single directory is a wrapper. Other
directories are classes. Every further test in this module only rejects (the table in docs/data.md).
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from support.cli import UserError, format_truncated_list

SPLIT_BY_WORD = (
    dict.fromkeys(["train", "training"], "train")
    | dict.fromkeys(["val", "valid", "validation", "dev"], "validation")
    | dict.fromkeys(["test", "testing", "eval", "evaluation", "holdout"], "test")
    | dict.fromkeys(["pred", "prediction", "unlabeled", "unlabelled"], "unlabelled")
)
COMMON_CLASS_NAMES = ("train", "valid")  # as in bus and train, or valid and invalid
ROLE_NAME = re.compile(
    r"(input|output|source|src|target|tgt|mask|image|photo|label|condition|gt|ground.?truth|[lh]r|(low|high).?res)s?"
    r"(.?(image|img)s?)?",
    re.I,
)
CONTAINER_NAME = re.compile(r"(jpeg)?images([\d_].*)?|imgs?|jpe?g|data|annotations|assets", re.I)


def parse_split_name(name: str) -> tuple[str, str]:
    """Return the split in `name`, or "", and the remaining words: seg_Training2 gives ("train", "seg")."""
    words = re.findall(r"[^\W\d_]+", re.sub(r"(?<=[a-z])(?=[A-Z])|(?=(set|data)$)", " ", name).lower())
    splits = [SPLIT_BY_WORD[word] for word in words if word in SPLIT_BY_WORD]
    return splits[-1] if splits else "", " ".join(word for word in words if word not in SPLIT_BY_WORD)


def resolve_split(location: Path, available: Collection[str], split: str) -> str:
    """Return the one of the `available` splits to read. Validation falls back to the test split."""
    if len(available) == 1 and "train" not in available:  # the path already selects one split, or names none
        return next(iter(available))
    resolved = "test" if split == "validation" and split not in available else split
    if resolved not in available:
        raise UserError(
            f"{location} has no {split} split, only {format_truncated_list(sorted(available))}: "
            "pass the directory or shard to use"
        )
    return resolved


def list_subdirectories(names: Iterable[str]) -> dict[str, set[str]]:
    """Map each top-level directory in `names` to its subdirectories."""
    directories = defaultdict(set)
    for directory, *remainder in (name.split("/", 2) for name in names if "/" in name):
        directories[directory].update(remainder[:-1])
    return dict(sorted(directories.items()))


def find_split_directory(location: Path, directories: dict[str, set[str]], split: str) -> str | None:
    """Return the directory to read if `directories` are splits, or None if they are classes or a wrapper."""
    parsed = {name: parse_split_name(name) for name in directories if parse_split_name(name)[0]}
    splits = {name_split for name_split, _ in parsed.values()}
    remainders = {remainder for _, remainder in parsed.values()}
    exact_names = [name for name, (_, remainder) in parsed.items() if not remainder]
    are_splits = len(parsed) == len(directories) and len(splits) > 1
    is_single_split = len(parsed) == len(directories) == 1 and bool(exact_names or any(directories.values()))
    if (are_splits or is_single_split) and len(remainders) == 1:
        resolved = resolve_split(location, splits, split)
        if len(matches := [name for name, (name_split, _) in parsed.items() if name_split == resolved]) == 1:
            return matches[0]
    has_pair = len(set(parsed.values())) > len(remainders)  # seg_train and seg_test, but not bullet_train and test_tube
    has_split_name = any(directories[name] or name.lower() not in COMMON_CLASS_NAMES for name in exact_names)
    if are_splits or has_pair or has_split_name:
        example = min(parsed, key=lambda name: parsed[name][0] != split)
        raise UserError(
            f"the directories in {location} ({format_truncated_list(directories)}) may be splits or classes: pass "
            f"one split, such as {location / example}, or, if they are classes, rename {format_truncated_list(parsed)}"
        )
    return None


def find_image_prefix(root: Path, names: list[str], split: str, is_archive_root: bool) -> tuple[str, str]:
    """Descend through wrappers and splits. Return the prefix of the images, and that of their class directories.

    They differ only for a single class: one directory of images directly under `root` or under a split.
    """
    prefix = class_prefix = ""
    while directories := list_subdirectories(names):
        split_directory = find_split_directory(root / prefix, directories, split)
        top_level_images = [name for name in names if "/" not in name]
        if not split_directory and (len(directories) > 1 or top_level_images):
            return prefix, prefix
        directory = f"{split_directory or next(iter(directories))}/"
        if top_level_images and len(directories) == 1:
            raise UserError(
                f"{root / prefix} has both images ({format_truncated_list(top_level_images)}) and the split "
                f"{directory}: pass {root / prefix / directory}, or move the images into a directory and pass that"
            )
        names = [name.removeprefix(directory) for name in names if name.startswith(directory)]
        prefix += directory
        if split_directory or (is_archive_root and prefix == directory):  # an archive's only directory is a wrapper
            class_prefix = prefix
    return prefix, class_prefix if prefix.removeprefix(class_prefix).count("/") == 1 else prefix


def select_nested_split(location: Path, names: list[str], split: str) -> list[bool]:
    """Return a mask of the `names` to read. Every class may contain the splits, as in cat/train and cat/test."""
    paths = (name.split("/", 2) for name in names)
    keys = [(parts[0], SPLIT_BY_WORD.get(parts[1].lower(), "") if len(parts) == 3 else "") for parts in paths]
    distinct = set(keys)
    splits = {name_split for _, name_split in distinct}
    evaluated_classes = {name for name, name_split in distinct if name_split in ("validation", "test")}
    if splits != {"train"} and not any((name, "train") in distinct for name in evaluated_classes):
        return [True] * len(names)
    if incomplete := sorted({name for name, _ in distinct if (name, "train") not in distinct}):
        raise UserError(
            f"{location} has splits inside classes, but no train directory in {format_truncated_list(incomplete)}: "
            "add it to every class or, if they are not splits, rename them"
        )
    resolved = resolve_split(location, splits, split)
    return [name_split == resolved for _, name_split in keys]


def find_first_difference(path: str, other_path: str) -> str:
    pairs = zip(path.split("/"), other_path.split("/"), strict=False)
    return next((part for part, other_part in pairs if part != other_part), path)


def find_ambiguity(location: Path, class_names: list[str], names: list[str]) -> str:
    """Return an error message if the top-level directories of `names` became classes but may not be, else ""."""
    directories = list_subdirectories(names)
    if len(class_names) < 2 or directories.keys() != set(class_names):
        return ""
    problem = f"the directories in {location} ({format_truncated_list(class_names)}) do not look like classes"
    if len(roles := [name for name in class_names if ROLE_NAME.fullmatch(name)]) > 1:
        return (
            f"{problem}, but like paired images: store the conditions as the float arr_1 of an .npz file "
            f"(docs/data.md), or pass one directory, such as {location / roles[-1]}. If they are classes, rename them"
        )
    nested = [name for name, children in directories.items() if 1 < len(children) == len(directories) - 1]
    copies = [name for name in nested if {name, *directories[name]} == directories.keys()]
    if containers := copies or [name for name in class_names if CONTAINER_NAME.fullmatch(name)]:
        return (
            f"{problem}: pass the one to use, such as {location / containers[-1]}. "
            f"If they are classes, rename {format_truncated_list(containers)}"
        )
    are_numbered = all(re.fullmatch(r"\d{5}/(img)?\d{5,}\.\w+", name) for name in names)  # FFHQ and img2dataset
    are_shards = are_numbered and len(set(map(posixpath.basename, names))) == len(names)
    are_initials = all(re.match(r"([a-z])/\1[^/]+/", name) for name in names)  # Places and SUN
    return f"{problem}: pass --no-labels, or list the labels in a metadata.csv" if are_shards or are_initials else ""


def select_shards(root: Path, shard_names: list[str], split: str) -> list[str]:
    """Return the shards of one split, by names such as train-0001.tar or data/train/0001.parquet."""
    splits = {name: parse_split_name(name)[0] for name in shard_names}
    examples = {name_split: name for name, name_split in reversed(splits.items())}
    if "" not in examples or len(examples) == 1:
        resolved = resolve_split(root, examples, split)
        shard_names = [name for name in shard_names if splits[name] == resolved]
        examples = {f"{Path(name).parent}/*{Path(name).suffix}": name for name in reversed(shard_names)}
    if len(examples) > 1:
        raise UserError(
            f"{root} has several sets of shards, such as {format_truncated_list(sorted(examples.values()))}: "
            "pass one shard, or a directory that contains one set"
        )
    return shard_names


def count_missing_shards(shard_names: list[str]) -> int:
    """Count by names such as train-00001-of-00003.parquet, or by the gaps in a numbering that starts at 0 or 1."""
    if total := re.search(r"\d-of-(\d+)[^/]*$", shard_names[0]):
        return max(0, int(total[1]) - len(shard_names))
    numbers = {int(match[1]) for name in shard_names if (match := re.search(r"(\d+)\.\w+$", name))}
    return max(numbers) + 1 - min(numbers) - len(numbers) if numbers & {0, 1} else 0
