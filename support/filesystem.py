"""Atomic writes, directory locks and downloads."""

import hashlib
import os
import shutil
import uuid
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO

import filelock
import torch

from support.cli import UserError, exit_stack


@contextmanager
def open_atomic(path: Path, fsync: bool = True) -> Iterator[BinaryIO]:
    """Open `path` for writing. It appears complete or not at all; with `fsync`, also after a power failure."""
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        with open(temporary_path, "wb") as file:
            yield file
            if fsync:
                file.flush()
                os.fsync(file.fileno())
        temporary_path.replace(path)
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


def remove_stale_files(directory: Path) -> None:
    """Delete what open_atomic() left in a job that was killed. The caller must hold the directory's lock."""
    for path in filter(Path.is_file, directory.glob(".*.partial")):
        path.unlink()


def rename_to_backup(path: Path) -> None:
    if path.exists() and path.stat().st_size:
        path.rename(path.with_stem(f"{path.stem}-{path.stat().st_mtime_ns}"))


def check_disk_space(directory: Path, required_bytes: int, remedy: str) -> None:
    free_bytes = shutil.disk_usage(directory).free
    if required_bytes > free_bytes:
        raise UserError(
            f"{directory} needs {required_bytes / 1e9:.3g} GB, but {free_bytes / 1e9:.3g} GB are free: {remedy}"
        )


class DirectoryLock:
    """Exclusive write access to a directory until main() ends. The operating system releases it if the job dies."""

    def __init__(self, directory: Path, flag: str) -> None:
        directory.mkdir(parents=True, exist_ok=True)
        self.path = directory / ".lock"
        try:
            exit_stack.enter_context(filelock.FileLock(self.path, timeout=1, thread_local=False))
        except filelock.Timeout:
            raise UserError(f"another job is writing to {directory}: stop it, or choose another {flag}") from None
        self.stat = self.path.stat()
        remove_stale_files(directory)

    def is_valid(self) -> bool:
        """Return False if the directory was renamed, deleted or emptied: its path may now belong to another job."""
        return self.path.exists() and os.path.samestat(self.path.stat(), self.stat)


def compute_digest(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:16]


def download_file(url: str, name: str, sha256: str | None = None) -> Path:
    """Download once into torch's hub cache ($TORCH_HOME). Without `sha256`, the file must be a zip (.pt, .npz)."""
    path = Path(torch.hub.get_dir(), "checkpoints", name)

    def is_complete() -> bool:
        return path.exists() if sha256 else zipfile.is_zipfile(path)  # a zip ends with its index

    if not is_complete():
        path.parent.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(f"{path}.lock"):  # one rank downloads, and the others wait
            try:
                if not is_complete():
                    torch.hub.download_url_to_file(url, str(path), hash_prefix=sha256)
                if not is_complete():
                    path.unlink()
                    raise OSError("the download is truncated")
            except (OSError, RuntimeError, HTTPException) as error:
                raise UserError(f"cannot download {url} ({error}): retry, or save the file as {path}") from error
    return path
