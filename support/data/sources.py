"""Open an image data set: a directory, an archive, shards, an .npz file, `cifar10` or `digits` (docs/data.md).

The image order, `name`, `fingerprint`, `cache_key` and `content_sample` are part of format 1 and must not change.
"""

import heapq
import posixpath
import re
from collections.abc import Iterable, Iterator
from itertools import compress, groupby
from pathlib import Path, PurePosixPath

import numpy as np

from support import distributed
from support.cli import UserError, format_truncated_list
from support.data import archives, arrays, labels, layout
from support.data.archives import FileEntry, FileTree
from support.data.images import CONTENT_SAMPLE_SIZE, IMAGE_SUFFIXES, ImageFile, ImageSource
from support.data.parquet import open_parquet
from support.filesystem import compute_digest

NAMED_DATASETS = ("cifar10", "digits")
SHARD_SUFFIXES = (".tar", ".parquet")
COMPRESSED_SUFFIXES = (".tar.gz", ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst", ".7z", ".rar")
ARCHIVE_SUFFIXES = (*SHARD_SUFFIXES, *COMPRESSED_SUFFIXES, ".zip", ".npz", ".npy")
TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", "metadata.jsonl", "labels.jsonl", "dataset.json", "val_annotations.txt")
LISTED_SUFFIXES = (*IMAGE_SUFFIXES, *ARCHIVE_SUFFIXES, *TABLE_SUFFIXES, "log.jsonl", "protocol.json")


def open_image_source(name: str, use_labels: bool = True, split: str = "train") -> ImageSource:
    """Open the "train" or "validation" split of a data set. This is a collective call.

    Without `use_labels`, no label file is read, and images may lie outside the class directories.
    """
    if name in NAMED_DATASETS:
        images, targets, class_names = load_digits() if name == "digits" else load_cifar10(split)
        if not use_labels:
            targets, class_names = labels.make_empty_labels(len(images))
        name = "cifar10-test" if name == "cifar10" and split != "train" else name
        return ImageSource(name, targets, class_names, name, name, lambda indices: (images[index] for index in indices))
    try:
        return open_path(Path(name), use_labels, split)
    except OSError as error:
        raise UserError(f"cannot read {name}: {error}") from error


def open_path(path: Path, use_labels: bool, split: str) -> ImageSource:
    if path.is_dir():
        return open_directory(path, use_labels, split)
    file = next((candidate for candidate in (path, *path.parents) if candidate.is_file()), None)
    if file and file.suffix.lower() in (".zip", ".tar"):  # the rest of the path is a directory inside the archive
        tree = archives.list_zip(file) if file.suffix.lower() == ".zip" else archives.list_tars(file, [file])
        return open_tree(tree, use_labels, split, "".join(f"{part}/" for part in path.relative_to(file).parts))
    if path == Path("data/imagenet"):
        raise UserError(
            "data/imagenet is missing: put ImageNet's training images there (or a link to them), one directory per "
            "class, as in data/imagenet/n01440764/*.JPEG, or select other data with --data-path"
        )
    if file != path:
        raise UserError(f"{path} does not exist: expected a directory, a data file (docs/data.md), cifar10 or digits")
    if path.name.lower().endswith(COMPRESSED_SUFFIXES):
        raise UserError(f"{path} does not allow random access: extract it, and pass the directory")
    return open_parquet(path, [path], use_labels) if path.suffix.lower() == ".parquet" else open_npz(path, use_labels)


def load_digits() -> tuple[np.ndarray, np.ndarray, list[str]]:
    """Load Alpaydin and Kaynak's 1,797 handwritten digits of 8 px from scikit-learn."""
    from sklearn import datasets

    digits = datasets.load_digits()
    return (digits.images * 255 / 16).round().astype(np.uint8)[..., None], digits.target, list("0123456789")


def load_cifar10(split: str) -> tuple[np.ndarray, np.ndarray, list[str]]:
    from torchvision.datasets import CIFAR10

    def download_dataset() -> None:
        try:
            CIFAR10("data", download=True)
        except (OSError, RuntimeError) as error:
            raise UserError(f"cannot download CIFAR-10 ({error}): save {CIFAR10.url} in data/") from error

    distributed.run_on_rank_zero(download_dataset)
    dataset = CIFAR10("data", train=split == "train")  # torchvision verifies each file's MD5 before unpickling it
    return dataset.data, np.array(dataset.targets), dataset.classes


def open_npz(path: Path, use_labels: bool) -> ImageSource:
    stored_shape, _, dtype = arrays.read_header(path)
    shape = (*stored_shape, 1) if len(stored_shape) == 3 else stored_shape
    if path.suffix.lower() == ".npy" or dtype != np.uint8 or len(shape) != 4 or shape[3] not in (1, 3) or 0 in shape:
        raise UserError(
            f"{path} holds {dtype} of shape {stored_shape}, but images must be the uint8 arr_0 of an .npz file, "
            "of shape (N, H, W, 3 or 1). Store other data as floats"
        )
    if len(stored_shape) == 3 and shape[2] in (1, 3, 4) and shape[1] != shape[2]:
        raise UserError(f"{path}: arr_0 of shape {stored_shape} may be a single image: save it as (N, H, W, 3 or 1)")

    def get_items(indices: Iterable[int]) -> Iterator[np.ndarray]:
        return map(np.atleast_3d, arrays.iterate_rows(path, indices))

    checksums = arrays.read_checksums(path)
    fingerprint = compute_digest(shape, checksums["arr_0"], checksums.get("arr_1"))
    npz_labels = labels.read_npz_labels(path, shape[0], use_labels)
    return ImageSource(path.stem, *npz_labels, fingerprint, fingerprint, get_items)


def open_directory(root: Path, use_labels: bool, split: str) -> ImageSource:
    """Open the directory's images or, if it has none, its shards."""
    tree = archives.list_directory(root, LISTED_SUFFIXES)
    outputs = find_generated_outputs(tree)
    tree = tree._replace(files=[file for file in tree.files if not file.name.startswith(outputs)])
    images = tree.list_names(*IMAGE_SUFFIXES)
    sidecars = {name.removesuffix(".tar") + ".parquet" for name in tree.list_names(".tar")}  # img2dataset's
    shards = sorted(set(tree.list_names(*SHARD_SUFFIXES)) - sidecars, key=labels.make_natural_sort_key)
    if outputs and not images and not shards:
        raise UserError(f"{root} has only generated images ({format_truncated_list(outputs)}): pass their directory")
    if images and (numbered := [name for name in shards if re.search(r"(?<!\d)00[^/]*$|train[^/]*\.parquet$", name)]):
        shard_path = root / (numbered[0] if len(shards) == 1 else posixpath.dirname(numbered[0]))
        raise UserError(
            f"{root} has both images, such as {images[0]}, and shards, such as {numbered[0]}: move either out"
            + (f", or pass {shard_path} to read the shards" if shard_path != root else "")
        )
    if images or not shards:
        source = open_tree(tree, use_labels, split)
        unused = set(tree.list_names(*ARCHIVE_SUFFIXES))
    else:
        shards = layout.select_shards(root, shards, split)
        source = open_shards(root, shards, use_labels, split)
        unused = set(tree.list_names(*ARCHIVE_SUFFIXES, *TABLE_SUFFIXES)) - {*shards, *sidecars}
    if unused:
        source.skipped.append(format_truncated_list(sorted(unused)))
    if outputs:
        source.skipped.append(f"generated output ({format_truncated_list(outputs)})")
    return source


def open_shards(root: Path, names: list[str], use_labels: bool, split: str) -> ImageSource:
    paths = [root / name for name in names]
    if paths[0].suffix.lower() == ".parquet":
        source = open_parquet(root, paths, use_labels)
    else:
        source = open_tree(archives.list_tars(root, paths), use_labels, split)
    if missing_count := layout.count_missing_shards(names):
        source.skipped.append(f"{missing_count:,} of {missing_count + len(names):,} shards, which are missing")
    return source


def find_generated_outputs(tree: FileTree) -> tuple[str, ...]:
    """Return the path prefixes of what this project wrote into the directory: runs, samples, grids and figures."""
    prefixes = set()
    for log_name in tree.list_names("log.jsonl"):
        run_prefix = log_name.removesuffix("log.jsonl")
        if any((tree.root / run_prefix / name).is_dir() for name in ("checkpoints", "samples")):
            prefixes.add(run_prefix or "samples/")
    for name in tree.list_names("protocol.json"):
        if b'"num_samples"' in (tree.root / name).read_bytes():
            prefixes.add(name.removesuffix("protocol.json"))
    if "" in prefixes:  # the root itself is a directory of samples
        return ()
    directories = tuple(sorted(prefixes))

    def is_generated(file: FileEntry) -> bool:
        with open(tree.root / file.name, "rb") as stream:
            return bool(re.search(rb"tEXt(protocol\0|Creator\0[ a-z]*bimixflow)", stream.read(256)))

    # Sample grids are newer than the training images, so only the 1,000 newest PNG files are checked.
    png_files = [file for file in tree.filter_by_suffix(".png") if not file.name.startswith(directories)]
    newest = heapq.nlargest(1000, png_files, key=lambda file: file.mtime)
    grids = distributed.run_on_rank_zero(lambda: sorted(file.name for file in newest if is_generated(file)))
    return *directories, *grids


def open_tree(tree: FileTree, use_labels: bool, split: str, subdirectory: str = "") -> ImageSource:
    all_images = [file for file in tree.filter_by_suffix(*IMAGE_SUFFIXES) if file.name.startswith(subdirectory)]
    if not all_images:
        others = format_truncated_list(tree.list_names(*ARCHIVE_SUFFIXES))
        hint = f", only {others}: {'extract it' if tree.archive_paths else 'pass one of them'}" if others else ""
        raise UserError(f"{tree.root / subdirectory} has no images ({' '.join(IMAGE_SUFFIXES)}){hint}")
    names = [file.name.removeprefix(subdirectory) for file in all_images]
    is_archive_root = bool(tree.archive_paths) and not subdirectory
    prefixes = layout.find_image_prefix(tree.root / subdirectory, names, split, is_archive_root)
    prefix, class_prefix = (subdirectory + relative_prefix for relative_prefix in prefixes)
    images = [file for file in all_images if file.name.startswith(prefix)]
    names = [file.name.removeprefix(class_prefix) for file in images]
    images = list(compress(images, layout.select_nested_split(tree.root / class_prefix, names, split)))
    labels.check_single_split((dict(file.fields).get("split") for file in images), str(tree.root))

    source = build_tree_source(tree, images, base="train/" if prefix.startswith("train/") else "")
    if unused := {file.name for file in all_images} - {file.name for file in images}:
        siblings = sorted({layout.find_first_difference(name, images[0].name) for name in unused})
        source.skipped.append(f"{len(unused):,} images outside this split ({format_truncated_list(siblings)})")
    if use_labels:
        source.labels, source.class_names = read_tree_labels(tree, images, class_prefix, source.skipped)
        names = [file.name.removeprefix(class_prefix) for file in images]
        source.ambiguity_error = layout.find_ambiguity(tree.root / class_prefix, source.class_names, names)
    elif tables := find_label_files(tree, [file.name for file in images], []):
        split_tables = [name for name, content in tables.items() if re.search(rb"(?i)\bsplit\b", content[:4096])]
        if split_tables:
            source.skipped.append(f"the split column of {format_truncated_list(split_tables)}, so all splits are used")
    return source


def build_tree_source(tree: FileTree, images: list[FileEntry], base: str) -> ImageSource:
    """Sort `images` in place, in the order of a directory walk from `base`. WebDataset shards keep their order."""

    def get_digest_name(file: FileEntry) -> str:
        return (file.digest_name or file.name).removeprefix(base)

    def get_group(file: FileEntry) -> str:
        directory, _, remainder = get_digest_name(file).partition("/")
        return directory if remainder else ""

    if len(tree.archive_paths) < 2 and all(name.lower() == "split" for name, _ in images[0].fields):
        images.sort(key=lambda file: (get_group(file), get_digest_name(file).replace("/", "\0")))
    groups = [list(files) for _, files in groupby(images, get_group)]
    size_digests = tuple(compute_digest([(get_digest_name(file), file.size) for file in files]) for files in groups)
    mtime_digests = tuple(compute_digest([file.mtime for file in files]) for files in groups)
    root = (tree.root if tree.archive_paths else tree.root / base).resolve()
    archive_state = [base, archives.stat_files(tree.archive_paths)] if tree.archive_paths else []
    cache_key = compute_digest(str(root), size_digests, mtime_digests, *archive_state)

    def get_items(indices: Iterable[int]) -> Iterator[ImageFile]:
        return (tree.get_file(images[index]) for index in indices)

    names, fingerprint = [file.name.removeprefix(base) for file in images], compute_digest(size_digests)
    source = ImageSource(root.name, *labels.make_empty_labels(len(names)), fingerprint, cache_key, get_items, names)
    source.sample_content(np.unique(np.linspace(0, len(names) - 1, CONTENT_SAMPLE_SIZE).round().astype(int)).tolist())
    return source


def read_tree_labels(tree: FileTree, images: list[FileEntry], class_prefix: str, skipped: list[str]) -> labels.Labels:
    """Use the shards' own labels, else label files, else the directories under `class_prefix`. Extend `skipped`."""
    names = [file.name for file in images]
    fields = {name for file in images for name, _ in file.fields}
    column = labels.find_label_column(sorted(fields), str(tree.root))
    if unused_fields := sorted(fields - {column, "split"}):
        skipped.append(f"the JSON fields {format_truncated_list(unused_fields)}")
    if column:
        return labels.encode_labels([dict(file.fields).get(column) for file in images], names, str(tree.root))
    if tree.archive_paths and all(re.fullmatch(r"n\d{8}", path.stem) for path in tree.archive_paths):  # ImageNet's
        return labels.encode_class_names([tree.archive_paths[file.shard_index].stem for file in images])

    directories = [posixpath.dirname(name.removeprefix(class_prefix)).partition("/")[0] for name in names]
    tables, all_names = find_label_files(tree, names, skipped), tree.list_names(*IMAGE_SUFFIXES)
    listed, unused = labels.read_label_files(tree.root, tables, names, all_names, len(set(directories)) == 1)
    skipped += unused
    if listed or not any(directories):
        return listed or labels.make_empty_labels(len(names))
    if "" in directories:
        raise UserError(
            f"{tree.root / class_prefix} has both class directories, such as {max(directories)}, and images outside "
            f"them, such as {names[directories.index('')]}: move those, pass one directory, or pass --no-labels"
        )
    return labels.encode_class_names(directories)


def find_label_files(tree: FileTree, image_names: list[str], skipped: list[str]) -> dict[str, bytes]:
    """Return the content of the label files in the images' directories and above. Add other tables to `skipped`."""
    parents = {PurePosixPath(directory) for directory in set(map(posixpath.dirname, image_names))}
    ancestors = parents.union(*(parent.parents for parent in parents))
    tables, unused_tables = {}, []
    for file in sorted(tree.filter_by_suffix(*TABLE_SUFFIXES)):
        if not labels.LABEL_FILE.fullmatch(posixpath.basename(file.name)):
            unused_tables.append(file.name)
        elif PurePosixPath(file.name).parent in ancestors:
            tables[file.name] = tree.get_file(file).read_bytes()
    if unused_tables:
        skipped.append(f"{format_truncated_list(unused_tables)} (labels are read from a metadata.csv)")
    return tables
