"""Atomic writes and downloads."""

import os
import shutil
from pathlib import Path

import pytest

from support.checkpoint import find_checkpoint
from support.cli import UserError
from support.filesystem import download_file, open_atomic


def test_concurrent_atomic_writes_do_not_share_temporary_file():
    path = Path("file")
    with open_atomic(path) as outer:
        outer.write(b"outer ")
        outer.flush()
        with open_atomic(path) as inner:
            inner.write(b"inner content")
        assert path.read_bytes() == b"inner content"
        outer.write(b"content")
    assert path.read_bytes() == b"outer content" and os.listdir() == ["file"]


def test_interrupted_atomic_write_preserves_file():
    Path("file").write_bytes(b"previous")
    with pytest.raises(KeyboardInterrupt), open_atomic(Path("file")) as file:
        file.write(b"incomplete")
        raise KeyboardInterrupt
    assert Path("file").read_bytes() == b"previous" and os.listdir() == ["file"]


def test_truncated_download_is_neither_stored_nor_reused(run):
    content, url = find_checkpoint(run).read_bytes(), Path("remote.pt").absolute().as_uri()
    Path("remote.pt").write_bytes(content[:-100])
    with pytest.raises(UserError, match="truncated"):
        download_file(url, "model.pt")
    assert not list(Path("torch").rglob("model.pt"))
    shutil.copy("remote.pt", "torch/hub/checkpoints/model.pt")
    Path("remote.pt").write_bytes(content)
    assert download_file(url, "model.pt").read_bytes() == content
