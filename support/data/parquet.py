"""Parquet files with a column of encoded images, read in place."""

import json
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any, NamedTuple

from support.cli import UserError, format_truncated_list, import_optional
from support.data.archives import map_across_ranks, stat_files
from support.data.images import CONTENT_SAMPLE_SIZE, ArchiveMember, ImageSource
from support.data.labels import check_single_split, encode_labels, find_column, find_label_column, make_empty_labels
from support.filesystem import compute_digest

IMAGE_COLUMNS = ("image", "img", "jpg", "png")


class Schema(NamedTuple):
    binary_columns: list[str]
    other_columns: list[str]
    class_names: dict[str, list[str]]  # of each column that Hugging Face's metadata marks as a ClassLabel


@contextmanager
def open_parquet_file(path: Path) -> Iterator[Any]:
    arrow, parquet = import_optional("pyarrow", "parquet"), import_optional("pyarrow.parquet", "parquet")
    try:  # with a buffer, a row group of any size is read one page at a time
        with parquet.ParquetFile(path, buffer_size=2**20, pre_buffer=False) as file:
            yield file
    except (arrow.ArrowException, OSError, ValueError) as error:
        reason = format_truncated_list([str(error)])
        raise UserError(f"{path} is corrupt, truncated or not a Parquet file ({reason}): download it again") from error


def read_schema_and_size(path: Path) -> tuple[Schema, int]:
    with open_parquet_file(path) as file:
        schema, row_count = file.schema_arrow, file.metadata.num_rows
        features = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info", {}).get("features", {})
    class_names = {name: spec["names"] for name, spec in features.items() if isinstance(spec, dict) and "names" in spec}
    binary_columns = sorted(column.name for column in schema if is_binary_column(column))
    return Schema(binary_columns, sorted(set(schema.names) - set(binary_columns)), class_names), row_count


def is_binary_column(column: Any) -> bool:
    """Accept plain bytes, and a struct with a `bytes` field."""
    fields = [field for field in column.flatten() if field.name in (column.name, f"{column.name}.bytes")]
    return any("binary" in str(field.type) and not field.type.num_fields for field in fields)


def read_column(paths: list[Path], column: str) -> list[Any]:
    def read_values(path: Path) -> list[Any]:
        with open_parquet_file(path) as file:
            return file.read([column], use_threads=False).column(0).to_pylist()

    return [value for values in map_across_ranks(read_values, paths) for value in values]


def partition_indices(indices: Iterable[int], sizes: Iterable[int]) -> Iterator[tuple[int, list[int]]]:
    """For consecutive partitions of `sizes` rows, yield each one that ascending `indices` select, with its own rows."""
    offsets = [0, *accumulate(sizes)]
    for partition, group in groupby(indices, lambda index: bisect_right(offsets, index) - 1):
        yield partition, [index - offsets[partition] for index in group]


def read_files(path: Path, column: str, row_indices: list[int]) -> Iterator[bytes]:
    """Yield the bytes at ascending `row_indices`. Other row groups are not read."""
    with open_parquet_file(path) as file:
        sizes = [file.metadata.row_group(group).num_rows for group in range(file.num_row_groups)]
        for group, group_rows in partition_indices(row_indices, sizes):
            batches = file.iter_batches(32, [group], [column], use_threads=False)
            cells = enumerate(cell for batch in batches for cell in batch.column(0).to_pylist())
            for row in group_rows:
                cell = next(cell for index, cell in cells if index == row)
                yield (cell["bytes"] if isinstance(cell, dict) else cell) or b""


def open_parquet(root: Path, paths: list[Path], use_labels: bool) -> ImageSource:
    shards = map_across_ranks(read_schema_and_size, paths)
    schema, sizes = shards[0][0], [size for _, size in shards]
    if mismatched := [path for path, (other, _) in zip(paths, shards, strict=True) if other != schema]:
        raise UserError(f"{mismatched[0]} has other columns or classes than {paths[0]}: move one of them out")
    columns = schema.binary_columns + schema.other_columns
    image_columns = [
        name for name in schema.binary_columns if find_column([name], IMAGE_COLUMNS)
    ] or schema.binary_columns
    if len(image_columns) != 1 or not sum(sizes):
        raise UserError(
            f"{paths[0]} has {sizes[0]:,} rows of {format_truncated_list(columns)}: "
            "expected one column of image bytes, or exactly one that is named image, img, jpg or png"
        )
    if split_column := find_column(schema.other_columns, ["split"]):
        check_single_split(read_column(paths, split_column), str(root))

    def get_items(indices: Iterable[int]) -> Iterator[ArchiveMember]:
        for shard, rows in partition_indices(indices, sizes):
            for row, content in zip(rows, read_files(paths[shard], image_columns[0], rows), strict=True):
                yield ArchiveMember(f"{paths[shard]}, row {row}", partial(bytes, content))

    names = [f"{path.name}, row {row}" for path, size in zip(paths, sizes, strict=True) for row in range(size)]
    stats = stat_files(paths)
    fingerprint = compute_digest(sizes, [size for _, size, _ in stats])
    cache_key = compute_digest(str(root.resolve()), stats)
    source = ImageSource(root.resolve().name, *make_empty_labels(len(names)), fingerprint, cache_key, get_items, names)
    if use_labels:
        if column := find_label_column(schema.other_columns, str(root), fallback=schema.class_names):
            values, class_names = read_column(paths, column), schema.class_names.get(column)
            source.labels, source.class_names = encode_labels(values, names, str(root), class_names)
        if unused := [name for name in columns if name not in (image_columns[0], column, split_column)]:
            source.skipped.append(f"the columns {format_truncated_list(unused)}")
    # Only the first rows of a shard can be read without decoding the preceding ones.
    sampled = range(0, len(paths), max(1, len(paths) // 8))
    row_limit = CONTENT_SAMPLE_SIZE // len(sampled)
    source.sample_content(
        [sum(sizes[:shard]) + row for shard in sampled for row in range(min(sizes[shard], row_limit))]
    )
    return source
