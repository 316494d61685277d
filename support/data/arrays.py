"""NumPy files, read and written without loading them into memory. Caches, float inputs and samples are all .npy."""

import math
import mmap
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from support.cli import UserError, format_truncated_list
from support.filesystem import open_atomic

MAX_RESIDENT_BYTES = 2**27  # the pages of a larger array are unmapped after each read


class Header(NamedTuple):
    shape: tuple[int, ...]
    is_fortran_order: bool
    dtype: np.dtype


@contextmanager
def report_corruption(path: Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, ValueError, EOFError, TokenError) as error:
        raise UserError(f"{path} is corrupt, truncated or not a NumPy file: {error}") from error


def read_checksums(path: Path) -> dict[str, int]:
    """Return the CRC-32 of each array in an .npz file, from the archive's index."""
    with report_corruption(path), zipfile.ZipFile(path) as archive:
        return {member.filename.removesuffix(".npy"): member.CRC for member in archive.infolist()}


@contextmanager
def open_array(path: Path, key: str = "arr_0") -> Iterator[IO[bytes]]:
    """Open an .npy file, or the member `key` of an .npz file."""
    if path.suffix.lower() == ".npy":
        with report_corruption(path), open(path, "rb") as file:
            yield file
    elif key in (keys := read_checksums(path)):
        with report_corruption(path), zipfile.ZipFile(path) as archive, archive.open(f"{key}.npy") as file:
            yield file
    else:
        raise UserError(f"{path} has no {key}, only {format_truncated_list(keys)}: use np.savez(path, data, labels)")


def parse_header(file: IO[bytes]) -> Header:
    """Leave `file` at the first element."""
    parse = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    return Header(*parse(file))


def read_header(path: Path, key: str = "arr_0") -> Header:
    with open_array(path, key) as file:
        return parse_header(file)


def find_float_header(name: str, key: str) -> Header | None:
    """Return the header if `name` is a NumPy file whose array `key` is floating-point. An .npy has only arr_0."""
    path = Path(name)
    if not path.is_file() or path.suffix.lower() not in (".npy", ".npz"):
        return None
    if key not in (["arr_0"] if path.suffix.lower() == ".npy" else read_checksums(path)):
        return None
    header = read_header(path, key)
    return header if header.dtype.kind == "f" else None


def read_array(path: Path, key: str) -> np.ndarray:
    with open_array(path, key) as file:
        return npy.read_array(file, allow_pickle=False)


def iterate_rows(path: Path, indices: Iterable[int]) -> Iterator[np.ndarray]:
    """Yield the rows of `arr_0` at ascending `indices`. The archive may be compressed."""
    with open_array(path) as file:
        shape, is_fortran_order, dtype = parse_header(file)
        if is_fortran_order:  # every row spans the entire member
            array = np.frombuffer(file.read(), dtype).reshape(shape, order="F")
            yield from (array[index] for index in indices)
            return
        offset, row_bytes = file.tell(), math.prod(shape[1:]) * dtype.itemsize
        for index in indices:
            file.seek(offset + index * row_bytes)
            yield np.frombuffer(file.read(row_bytes), dtype).reshape(shape[1:])


def write_npy(file: IO[bytes], chunks: Iterable[np.ndarray], shape: Sequence[int], dtype: Any) -> None:
    """Write one array of `shape` from consecutive chunks of it."""
    npy.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": tuple(shape)})
    for chunk in chunks:
        file.write(chunk.astype(dtype, copy=False).tobytes())


def write_npz(path: Path, chunks: Iterable[np.ndarray], shape: Sequence[int], dtype: Any, **arrays: np.ndarray) -> None:
    """Write `arr_0` from consecutive chunks, and `arrays` beside it."""
    with open_atomic(path) as output, zipfile.ZipFile(output, "w") as archive:
        with archive.open("arr_0.npy", "w", force_zip64=True) as file:
            write_npy(file, chunks, shape, dtype)
        for key, array in arrays.items():
            with archive.open(f"{key}.npy", "w", force_zip64=True) as file:
                npy.write_array(file, array, allow_pickle=False)


class ShardedArray:
    """Memory-mapped .npy files as one read-only array. All shards but the last have the same length."""

    def __init__(self, paths: Sequence[Path], is_sequential: bool = False) -> None:
        self.shards = []
        for path in paths:
            with report_corruption(path):
                self.shards.append(npy.open_memmap(path, "r"))
        self.mappings: list[Any] = [shard.base for shard in self.shards]
        self.row_shape = self.shards[0].shape[1:]
        self.dtype = self.shards[0].dtype
        self.is_large = sum(map(len, self.mappings)) > MAX_RESIDENT_BYTES and hasattr(mmap, "MADV_RANDOM")
        self.rows_per_release = len(self)
        if self.is_large and not is_sequential:
            self.rows_per_release = 32  # the kernel may map 2 MB around each random row
            for mapping in self.mappings:
                mapping.madvise(mmap.MADV_RANDOM)  # read-ahead would fetch about 30 times the requested bytes

    def __len__(self) -> int:
        return sum(map(len, self.shards))

    def __getitem__(self, indices: Sequence[int] | np.ndarray) -> np.ndarray:
        """Copy the rows at `indices`."""
        shard_indices, row_indices = np.divmod(indices, len(self.shards[0]))
        rows = np.empty((len(indices), *self.row_shape), self.dtype)
        for shard_index in np.unique(shard_indices):
            positions = np.flatnonzero(shard_indices == shard_index)
            for group in np.array_split(positions, math.ceil(len(positions) / self.rows_per_release)):
                rows[group] = self.shards[shard_index][row_indices[group]]
                if self.is_large:  # keep the resident set flat; the pages stay in the page cache
                    self.mappings[shard_index].madvise(mmap.MADV_DONTNEED)
        return rows
