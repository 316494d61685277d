"""Image decoding, cropping and grids."""

import struct
import subprocess
import sys
import threading
import tracemalloc
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest
from data_sets import (
    change_to_tmp_path,  # noqa: F401
    encode_image,
    make_pet_files,
    make_png,
    open_expecting_error,
    open_source,
    write_directory,
    write_zip,
)
from helpers import make_photo
from PIL import Image, ImageOps, PngImagePlugin

from support.data import images
from support.data.images import center_crop, configure_pillow, make_grid, read_image


def write_image(pixels, image_format="PNG", **options):
    return write_directory("in", {"a.png": encode_image(pixels, image_format, **options)}) / "a.png"


def test_every_image_mode_decodes_to_rgb():
    rgb = make_photo(3, 32)
    image = Image.fromarray(rgb)
    grey, palette = np.asarray(image.convert("L")), image.quantize()
    rgba = np.dstack([rgb, np.tile([255, 0], (32, 16)).astype(np.uint8)])
    cases = {
        "grey.png": (Image.fromarray(grey), {}, np.dstack([grey] * 3)),
        "16-bit.png": (Image.fromarray(grey.astype(np.uint16) * 257), {}, np.dstack([grey] * 3)),
        "16-bit.tiff": (Image.fromarray(grey.astype(np.uint16) * 257), {}, np.dstack([grey] * 3)),
        "palette.png": (palette, {}, np.asarray(palette.convert("RGB"))),
        "alpha.png": (Image.fromarray(rgba), {}, np.where(rgba[..., 3:] > 0, rgb, 255)),
        "cmyk.JPEG": (image.convert("CMYK"), {"quality": 100}, rgb),
        "lossless.webp": (image, {"lossless": True}, rgb),
        "png-content.jpg": (image, {"format": "PNG"}, rgb),
    }
    for name, (original, options, _) in cases.items():
        original.save(name, **options)
    for name, pixels in zip(sorted(cases), open_source(".").read_images(range(len(cases)), 2), strict=True):
        assert np.abs(pixels.astype(int) - cases[name][2]).max() <= 4, name


@pytest.mark.parametrize("height, width, size", [(427, 640, 64), (427, 300, 256), (50, 77, 128), (333, 333, 32)])
def test_square_crop_matches_adm(height, width, size):
    pixels = make_photo(0, 640)[:height, :width]
    image = Image.fromarray(pixels)
    while min(image.size) >= 2 * size:
        image = image.resize([length // 2 for length in image.size], Image.BOX)
    scaled = np.asarray(image.resize([round(length * size / min(image.size)) for length in image.size], Image.BICUBIC))
    top, left = ((length - size) // 2 for length in scaled.shape[:2])
    assert np.array_equal(center_crop(pixels, (size, size)), scaled[top : top + size, left : left + size])


def test_non_square_crop_covers_size_and_keeps_center():
    pixels = make_photo(0, 32)
    assert np.array_equal(center_crop(pixels, (16, 32)), pixels[8:24])
    assert np.array_equal(center_crop(pixels, (32, 8)), pixels[:, 12:20])
    assert np.array_equal(read_image(write_image(pixels), (8, 16)), center_crop(pixels, (16, 16))[4:12])


@pytest.mark.parametrize("shape", [(1, 200_000), (200_000, 1), (7, 9)])
@pytest.mark.parametrize("size", [(256, 256), (2, 200), (200, 2)])
def test_crop_of_extreme_aspect_ratio(shape, size):
    assert center_crop(np.zeros((*shape, 1), np.uint8), size).shape == (*size, 1)


def test_grid_of_non_square_images():
    assert make_grid(np.zeros((5, 8, 32, 3), np.uint8)).shape == (2 * (16 + 2), 3 * (64 + 2), 3)


def make_oversized_png():
    def make_chunk(chunk_type, body):
        return struct.pack(">I", len(body)) + chunk_type + body + struct.pack(">I", zlib.crc32(chunk_type + body))

    header = struct.pack(">IIBBBBB", 100_000, 100_000, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + make_chunk(b"IHDR", header) + make_chunk(b"IDAT", b"") + make_chunk(b"IEND", b"")


def test_decode_errors_name_every_corrupt_image():
    files = {"empty.png": b"", "oversized.png": make_oversized_png(), "valid.png": make_png(0)}
    files["truncated.jpg"] = encode_image(make_photo(1, 128), "JPEG")[:1000]
    *errors, valid_error = open_source(write_directory("in", files)).find_decode_errors(range(4), 2)
    assert all(name in error for name, error in zip(sorted(files)[:3], errors, strict=True)) and not valid_error


def test_count_channels_is_1_only_if_every_image_is_greyscale():
    grey = make_photo(0, 8)[..., 0]
    files = {"a.png": encode_image(grey), "b.png": encode_image(np.dstack([grey] * 3)), "corrupt.png": b""}
    assert open_source(write_directory("in", files)).count_channels(2) == 1
    assert open_source(write_directory("in", {"z.png": make_png(0)})).count_channels(2) == 3


def test_count_channels_stops_at_first_color_image(monkeypatch):
    source, files = open_source(write_directory("in", make_pet_files())), []
    monkeypatch.setattr(images, "read_image", lambda file: files.append(file) or read_image(file))
    assert source.count_channels(0) == 3 and len(files) == 1


def test_mistyped_exif_tag_does_not_prevent_rotation():
    tags = struct.pack("<HHIHH", 274, 3, 1, 6, 0) + struct.pack("<HHI4s", 283, 2, 4, b"300")  # a resolution as text
    exif = b"Exif\0\0II" + struct.pack("<HIH", 42, 8, 2) + tags + bytes(4)
    path = write_image(np.rot90(make_photo(3, 32)), "JPEG", exif=exif, quality=100, subsampling=0)
    assert np.abs(read_image(path).astype(int) - make_photo(3, 32)).max() <= 4


@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_matches_pillow(orientation):
    exif = Image.Exif()
    exif[0x0112] = orientation
    path = write_image(make_photo(0, 8)[:5], exif=exif)
    assert np.array_equal(read_image(path), ImageOps.exif_transpose(Image.open(path)))


@pytest.mark.parametrize("image_format", ["PNG", "WEBP"])
@pytest.mark.parametrize("exif", [b"no header here", b"II*\0\xff"])
def test_corrupt_exif_is_ignored(image_format, exif):
    path = write_image(make_photo(0, 8), image_format, exif=b"Exif\0\0" + exif, lossless=True)
    assert np.array_equal(read_image(path), make_photo(0, 8))


def test_import_does_not_configure_pillow():
    code = """
import warnings, torch.distributed
from PIL import Image, PngImagePlugin
get_settings = lambda: (Image.MAX_IMAGE_PIXELS, PngImagePlugin.MAX_TEXT_CHUNK, list(warnings.filters))
expected = get_settings()
import support.data.sources
assert get_settings() == expected
"""
    subprocess.run([sys.executable, "-c", code], cwd=Path(images.__file__).parents[2], check=True)


def test_configure_pillow_allows_large_icc_profile(monkeypatch):
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 2**20)  # Pillow's default
    path = write_image(make_photo(0, 8), icc_profile=bytes(3_000_000))
    with warnings.catch_warnings():
        configure_pillow()
    assert np.array_equal(read_image(path), make_photo(0, 8))


@pytest.mark.parametrize("image_format, factor", [("TIFF", 16), ("PNG", 4), ("PNG", 64), ("PNG", 1)])
def test_16_bit_images_with_low_range_are_rejected(image_format, factor):
    scans = [make_photo(index, 8)[..., 0].astype(np.uint16) * factor for index in range(3)]
    files = {f"{index}.{image_format}": encode_image(scan, image_format) for index, scan in enumerate(scans)}
    assert "12-bit" in open_expecting_error(write_directory("in", files))
    assert "12-bit" in open_expecting_error(write_zip("in.zip", files))


def test_single_dark_16_bit_image_is_not_rescaled():
    grey = make_photo(0, 8)[..., 0].astype(np.uint16)
    write_directory("in", {"a.png": encode_image(grey * 257), "b.png": encode_image(grey * 16)})
    bright, dark = open_source("in").read_images(range(2), 0)
    assert np.array_equal(bright[..., 0], grey) and dark.max() <= 16


def test_conversion_covers_every_strip():
    grey = np.resize(make_photo(0, 32)[..., 0], (1100, 7))
    assert np.array_equal(read_image(write_image(grey)), np.dstack([grey] * 3))


def test_one_thread_decodes_all_large_images(monkeypatch):
    threads = set()
    monkeypatch.setattr(images, "LARGE_PIXEL_COUNT", 10)
    monkeypatch.setattr(images, "resize_and_crop", lambda *_: threads.add(threading.current_thread()))
    source = open_source(write_directory("in", make_pet_files()))
    for worker_count in 0, 4:
        assert len(list(source.read_images(range(8), worker_count, size=(8, 8)))) == 8
    assert len(threads) == 1


def test_image_is_cropped_before_conversion_to_numpy():
    source = open_source(write_image(np.zeros((1500, 1500, 3), np.uint8)).parent)
    tracemalloc.start()  # traces NumPy's and Python's allocations, but not Pillow's
    next(source.read_images([0], 0, size=(8, 8)))
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 1500 * 1500
