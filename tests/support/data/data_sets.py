"""A data set of four cats and four dogs, and functions that write it in each supported format."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest
from helpers import make_photo
from PIL import Image

from support.cli import UserError
from support.data.sources import open_image_source

PET_CLASSES = ["cat"] * 4 + ["dog"] * 4


@pytest.fixture(autouse=True)
def change_to_tmp_path(tmp_path, monkeypatch):
    """Test modules import this fixture, so that they also run with --noconftest."""
    monkeypatch.chdir(tmp_path)


def encode_image(pixels, image_format="PNG", **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, **options)
    return file.getvalue()


def make_png(index):
    return encode_image(make_photo(index, 8))


def make_pet_files(pattern="{kind}/{i}.png", first_index=0):
    """Map file names to content. Another `first_index` gives other images."""
    return {pattern.format(kind=kind, i=i): make_png(first_index + i) for i, kind in enumerate(PET_CLASSES)}


def write_directory(root, files):
    for name, content in files.items():
        Path(root, name).parent.mkdir(parents=True, exist_ok=True)
        Path(root, name).write_bytes(content.encode() if isinstance(content, str) else content)
    return Path(root)


def write_images(root, names):
    return write_directory(root, {name: make_png(index) for index, name in enumerate(names)})


def write_zip(path, files):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in reversed(files.items()):
            archive.writestr(name, content)
    return Path(path)


def write_unflagged_zip(path, files, encoding):
    """Encode the names without setting the UTF-8 flag, as macOS and older versions of Windows do."""

    class UnflaggedZipInfo(zipfile.ZipInfo):
        def _encodeFilenameFlags(self):
            return self.filename.encode(encoding), 0

    return write_zip(path, {UnflaggedZipInfo(name): content for name, content in files.items()})


def write_tar(path, files):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w") as archive:
        for name, content in files.items():
            content = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return Path(path)


def write_parquet(path, columns, class_names=None, **options):
    import pyarrow.parquet

    Path(path).parent.mkdir(parents=True, exist_ok=True)
    features = {column: {"_type": "ClassLabel", "names": names} for column, names in (class_names or {}).items()}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})} if class_names else None
    pyarrow.parquet.write_table(pyarrow.table(columns, metadata=metadata), path, **options)
    return Path(path)


def open_source(path, **options):
    return open_image_source(str(path), **options)


def assert_pets(path, class_names=("cat", "dog"), first_index=0, **options):
    """Assert that `path` gives the eight images in order, with their labels, and return its source."""
    source = open_source(path, **options)
    expected = [make_photo(first_index + index, 8) for index in range(8)]
    assert np.array_equal(list(source.read_images(range(len(source)), 0)), expected)
    assert source.class_names == list(class_names)
    assert source.labels.tolist() == [0] * 4 + [1 if class_names else 0] * 4
    assert not source.ambiguity_error
    return source


def open_expecting_error(path, **options):
    with pytest.raises(UserError) as error:
        open_source(path, **options)
    assert len(str(error.value)) < 700 and "\n" not in str(error.value)
    return str(error.value)
