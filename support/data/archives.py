"""Directories, zips and tars, listed and read in place."""

import json
import os
import posixpath
import re
import tarfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from support import distributed
from support.cli import UserError
from support.data.images import ArchiveMember, ImageFile
from support.data.labels import LABEL_COLUMNS, normalize_column_name

HIDDEN_PATH = re.compile(r"(^|/)(\.|(__MACOSX|@eaDir|lost\+found)(/|$))")
MAX_MEMBER_BYTES = 2**31
MAX_JSON_BYTES = 2**20
ZIP_ENCRYPTED_FLAG = 0x1
ZIP_UTF8_FLAG = 0x800
# The JSON fields that are retained. y and target are not labels, but they affect format 1's image order.
SAMPLE_FIELDS = {*LABEL_COLUMNS, "y", "target", "targets", "split"}


class FileEntry(NamedTuple):
    name: str  # a POSIX path, relative to the root
    size: int
    mtime: int = 0  # in nanoseconds; 0 in an archive
    offset: int = 0  # the member index in a zip, or the byte offset in a tar
    shard_index: int = 0
    fields: tuple[tuple[str, Any], ...] = ()  # from the sample's .cls or .json member in a tar
    digest_name: str = ""  # the name that format 1 sorts and hashes, if it is not `name`


class FileTree(NamedTuple):
    root: Path
    files: list[FileEntry]
    get_file: Callable[[FileEntry], ImageFile]
    archive_paths: list[Path]  # empty for a directory

    def filter_by_suffix(self, *suffixes: str) -> list[FileEntry]:
        return [file for file in self.files if file.name.lower().endswith(suffixes)]

    def list_names(self, *suffixes: str) -> list[str]:
        return [file.name for file in self.filter_by_suffix(*suffixes)]


def map_across_ranks[A, T](function: Callable[[A], T], items: list[A]) -> list[T]:
    """Compute each result on one rank, and return all results on every rank."""
    rank, world_size = distributed.rank, distributed.world_size
    results = distributed.run_on_all_ranks(lambda: [function(item) for item in items[rank::world_size]])
    return [results[index % world_size][index // world_size] for index in range(len(items))]


def stat_files(paths: list[Path]) -> list[tuple[str, int, int]]:
    return map_across_ranks(lambda path: (path.name, path.stat().st_size, path.stat().st_mtime_ns), paths)


def normalize_member_name(name: str) -> str:
    return posixpath.normpath(name.replace("\\", "/")).lstrip("/")


def list_directory(root: Path, suffixes: tuple[str, ...]) -> FileTree:
    """List the files that end in one of `suffixes`, recursively."""

    def scan_directory(prefix: str) -> tuple[list[FileEntry], list[str]]:
        files, subdirectories = [], []
        with os.scandir(root / prefix) as entries:
            for entry in entries:
                if HIDDEN_PATH.search(entry.name):
                    continue
                if entry.is_dir():
                    is_cycle = entry.is_symlink() and (root / prefix).resolve().is_relative_to(Path(entry).resolve())
                    subdirectories += [] if is_cycle else [f"{prefix}{entry.name}/"]
                elif entry.name.lower().endswith(suffixes):
                    stat = entry.stat()
                    files.append(FileEntry(prefix + entry.name, stat.st_size, stat.st_mtime_ns))
        return files, subdirectories

    all_files: list[FileEntry] = []
    prefixes = [""]
    while prefixes:
        listings = map_across_ranks(scan_directory, prefixes)
        all_files += (file for files, _ in listings for file in files)
        prefixes = [prefix for _, subdirectories in listings for prefix in subdirectories]
    return FileTree(root, all_files, lambda file: root / file.name, [])


def list_zip(path: Path) -> FileTree:
    files = []
    try:
        archive = zipfile.ZipFile(path)
        members = archive.infolist()
        for index, member in enumerate(members):
            if member.flag_bits & ZIP_ENCRYPTED_FLAG:
                raise UserError(f"{path} is encrypted: extract it, and pass the directory")
            # zipfile decodes a name that declares no encoding as CP437, and format 1 hashes the result.
            is_declared = member.flag_bits & ZIP_UTF8_FLAG or member.filename != member.orig_filename
            name = normalize_member_name(member.filename if is_declared else member.filename.encode("cp437").decode())
            if not member.is_dir() and not HIDDEN_PATH.search(name):
                digest_name = "" if name.isascii() else normalize_member_name(member.filename)
                files.append(FileEntry(name, member.file_size, offset=index, digest_name=digest_name))
    except UnicodeDecodeError as error:
        raise UserError(f"{path} has file names that are not UTF-8: extract it, and pass the directory") from error
    except (zipfile.BadZipFile, ValueError, NotImplementedError) as error:
        raise UserError(f"{path} is corrupt, truncated or not a zip file ({error}): download it again") from error

    def read_member(file: FileEntry) -> bytes:
        if file.size > MAX_MEMBER_BYTES:
            raise UserError(f"{path / file.name} decompresses to more than {MAX_MEMBER_BYTES:,} bytes")
        try:
            return archive.read(members[file.offset])
        except Exception as error:  # each compression method has its own exception type
            raise UserError(f"cannot decompress {path / file.name}: {error}") from error

    return FileTree(path, files, lambda file: ArchiveMember(f"{path}/{file.name}", partial(read_member, file)), [path])


def list_tars(root: Path, paths: list[Path]) -> FileTree:
    def read_member(file: FileEntry) -> bytes:
        with open(paths[file.shard_index], "rb") as stream:
            stream.seek(file.offset)
            return stream.read(file.size)

    def get_file(file: FileEntry) -> ArchiveMember:
        return ArchiveMember(f"{paths[file.shard_index]}/{file.name}", partial(read_member, file))

    listings = map_across_ranks(lambda index: list_tar(paths[index], index), list(range(len(paths))))
    return FileTree(root, [file for files in listings for file in files], get_file, paths)


def list_tar(path: Path, shard_index: int) -> list[FileEntry]:
    """List the members in stored order. As in WebDataset, 7.cls, or else 7.json, describes 7.jpg."""
    files = []
    fields: dict[str, tuple[tuple[str, Any], ...]] = {}
    try:
        with open(path, "rb") as stream, tarfile.open(fileobj=stream, mode="r:", encoding="utf-8") as archive:
            while member := archive.next():
                archive.members.clear()  # type: ignore[attr-defined]  # tarfile would retain every header
                name = normalize_member_name(member.name)
                if member.isdir() or HIDDEN_PATH.search(name):
                    continue
                if not member.isfile():
                    raise UserError(
                        f"{path / name} is a link or a special file: extract {path}, and pass the directory"
                    )
                stem, _, suffix = name.rpartition(".")
                stream.seek(member.offset_data)
                if suffix == "cls":
                    fields[stem] = (("cls", stream.read(member.size).decode()),)
                elif suffix == "json" and member.size < MAX_JSON_BYTES and not name.endswith("dataset.json"):
                    record = json.loads(stream.read(member.size))
                    items = record.items() if isinstance(record, dict) else ()
                    retained = (item for item in items if normalize_column_name(item[0]) in SAMPLE_FIELDS)
                    fields.setdefault(stem, tuple(item for item in retained if item[1] is not None))
                else:
                    files.append(FileEntry(name, member.size, offset=member.offset_data, shard_index=shard_index))
            stream.seek(archive.offset)  # tarfile also stops without an error at a truncated or corrupt header
            if stream.read(tarfile.BLOCKSIZE) != bytes(tarfile.BLOCKSIZE):
                raise tarfile.ReadError("no end-of-archive block")
    except (tarfile.TarError, ValueError) as error:
        raise UserError(f"{path} is corrupt, truncated or not a plain tar file ({error}): download it again") from error
    stems = [file.name.rpartition(".")[0] for file in files]
    if fields and fields.keys().isdisjoint(stems):  # the members have field names, as in 7.input.jpg and 7.output.cls
        fields = {re.sub(r"\.[^/]*$", "", stem): value for stem, value in fields.items()}
        stems = [re.sub(r"\.[^/]*$", "", stem) for stem in stems]
    return [file._replace(fields=fields.get(stem, ())) for file, stem in zip(files, stems, strict=True)]
