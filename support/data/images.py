"""Image decoding, cropping and encoding. Pixels are uint8 arrays of shape (H, W, C), where C is 1 or 3."""

import hashlib
import io
import math
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin

from support.cli import UserError
from support.distributed import prefetch_map, run_on_rank_zero
from support.filesystem import open_atomic

IMAGE_SUFFIXES = tuple(".jpg .jpeg .jfif .png .webp .avif .bmp .gif .tif .tiff .ppm .pgm .heic .heif".split())
EXIF_TRANSPOSE = {  # ImageOps.exif_transpose() also rewrites the tags, which fails on a mistyped one
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
CONTENT_SAMPLE_SIZE = 256
LARGE_PIXEL_COUNT = 2**26
# A larger image needs up to 700 MB, which malloc retains per thread, so a single thread decodes all of them.
large_image_executor = ThreadPoolExecutor(1)


class ArchiveMember(NamedTuple):
    """An image file inside a zip, tar or Parquet file."""

    name: str
    read_bytes: Callable[[], bytes]

    def __str__(self) -> str:
        return self.name


ImageFile = Path | ArchiveMember


@dataclass
class ImageSource:
    """The images and labels of a data set, independent of its storage format."""

    name: str
    labels: np.ndarray  # (N,); all 0 if there are no classes
    class_names: list[str]
    fingerprint: str  # equal for a copy of the data at another path, so that a run can resume on it
    cache_key: str  # changes with the path, and with any file's name, size or mtime
    get_items: Callable[[Iterable[int]], Iterator[np.ndarray | ImageFile]]  # takes ascending indices
    file_names: Sequence[str] = field(default_factory=list)  # empty if the items are arrays
    content_sample: str = ""  # a digest of up to 256 files, which detects changes that preserve names and sizes
    skipped: list[str] = field(default_factory=list)  # descriptions of the input that is not used
    ambiguity_error: str = ""  # why the directories may not be classes; a new run raises it, a resumed run does not

    def __len__(self) -> int:
        return len(self.labels)

    def get_fingerprint(self) -> dict[str, str]:
        return {"data_id": self.fingerprint, "data_sample": self.content_sample}

    def get_files(self, indices: Iterable[int]) -> Iterator[ImageFile]:
        """Return the items at `indices` if they are files, and nothing if they are arrays."""
        return cast(Iterator[ImageFile], self.get_items(indices if self.file_names else []))

    def contains_file(self, file: ImageFile) -> bool:
        indices = [index for index, name in enumerate(self.file_names) if name.endswith(os.path.basename(str(file)))]
        return any(os.path.realpath(str(other)) == os.path.realpath(str(file)) for other in self.get_files(indices))

    def read_images(
        self, indices: Iterable[int], worker_count: int, size: tuple[int, int] | None = None
    ) -> Iterator[np.ndarray]:
        """Yield the pixels at ascending `indices`, after a centre crop to `size`, which is (height, width)."""

        def load_item(item: np.ndarray | ImageFile) -> np.ndarray:
            if isinstance(item, np.ndarray):
                return center_crop(item, size) if size else item
            return read_image(item, size)

        return prefetch_map(load_item, self.get_items(indices), worker_count)

    def find_decode_errors(self, indices: Iterable[int], worker_count: int) -> Iterator[str]:
        """Yield an error message for each file, or "" if it can be decoded."""
        return prefetch_map(find_decode_error, self.get_files(indices), worker_count)

    def count_channels(self, worker_count: int) -> int:
        """Return an array's channel count. For files, return 1 if all that can be decoded are greyscale, else 3."""
        if not self.file_names:
            return next(self.read_images([0], 0)).shape[-1]
        return 3 if any(prefetch_map(has_color, self.get_files(range(len(self))), worker_count, depth=1)) else 1

    def sample_content(self, indices: list[int]) -> None:
        self.content_sample = run_on_rank_zero(lambda: inspect_sample(self.get_files(indices)))


def configure_pillow() -> None:
    """Adjust Pillow's process-wide limits. Scripts call this; an import does not."""
    # Pillow warns from 89 million pixels, and still rejects an image of twice that from its header.
    warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
    PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # an ICC profile can exceed the default of 1 MB


def process_image[T](file: ImageFile, function: Callable[[Image.Image], T]) -> T:
    """Return function(the opened image). Any failure becomes a UserError that names the file."""
    try:
        with closing(Image.open(io.BytesIO(file.read_bytes()) if isinstance(file, ArchiveMember) else file)) as image:
            if image.mode == "F":
                raise ValueError("floating-point pixels have no fixed range")
            if image.width * image.height <= LARGE_PIXEL_COUNT:
                return function(image)

            def process_and_close() -> T:
                with closing(image):
                    return function(image)

            return large_image_executor.submit(process_and_close).result()
    except Image.UnidentifiedImageError as error:
        raise UserError(f"cannot read the image {file}: Pillow does not recognize its format") from error
    except Exception as error:  # Pillow's decoders raise many exception types
        raise UserError(f"cannot read the image {file}: {error}") from error


def read_image(file: ImageFile, size: tuple[int, int] | None = None) -> np.ndarray:
    """Decode to 8-bit RGB, apply the EXIF orientation, composite on white, and centre-crop to `size`."""

    def decode_pixels(original: Image.Image) -> np.ndarray:
        original.load()
        transpose = None
        with suppress(SyntaxError, struct.error):  # ignore corrupt EXIF data, as image viewers do
            transpose = EXIF_TRANSPOSE.get(original.getexif().get(ExifTags.Base.Orientation, 1))
        image = original if transpose is None else original.transpose(transpose)
        if image.mode != "RGB" or image.has_transparency_data:
            image = convert_to_rgb(image)
        if image is not original:
            original.close()  # frees its pixels
        return resize_and_crop(image, size) if size else np.asarray(image)

    return process_image(file, decode_pixels)


def find_decode_error(file: ImageFile) -> str:
    try:  # draft() selects 1/8 scale for a JPEG
        process_image(file, lambda image: (image.draft(None, (1, 1)), image.load()))
    except UserError as error:
        return str(error)
    return ""


def has_color(file: ImageFile) -> bool:
    with suppress(UserError):  # find_decode_errors() reports corrupt files
        if process_image(file, lambda image: image.mode) not in ("1", "L", "LA", "I", "I;16"):
            pixels = read_image(file)
            return bool((pixels != pixels[..., :1]).any())
    return False


def convert_to_rgb(image: Image.Image) -> Image.Image:
    """Convert 512 rows at a time, to bound the size of the intermediate images."""
    rgb = Image.new("RGB", image.size)
    for top in range(0, image.height, 512):
        strip = image.crop((0, top, image.width, min(top + 512, image.height)))
        if strip.mode.startswith("I"):  # 16-bit greyscale, which convert() would clip
            strip = Image.fromarray((np.asarray(strip) / 257).round().clip(0, 255).astype(np.uint8))
        if strip.has_transparency_data:
            strip = Image.alpha_composite(Image.new("RGBA", strip.size, "white"), strip.convert("RGBA"))
        rgb.paste(strip.convert("RGB"), (0, top))
    return rgb


def inspect_sample(files: Iterable[ImageFile]) -> str:
    """Return a digest of `files`. Reject 16-bit ones that use at most 14 bits, by the median maximum of up to 15."""
    digest = hashlib.sha256()
    maxima: list[tuple[int, str]] = []
    for file in files:
        with suppress(OSError, UserError):  # find_decode_errors() reports corrupt files
            digest.update(file.read_bytes())
            if len(maxima) < 15 and process_image(file, is_16_bit):
                maxima.append((int(read_image(file).max()), str(file)))
    maximum, name = sorted(maxima)[len(maxima) // 2] if maxima else (255, "")
    if maximum <= 64:
        raise UserError(
            f"16-bit images such as {name} use only {maximum / 255:.0%} of their range, as 12-bit scans do, and would "
            "be nearly black: scale them so that white is 65535, or save them in 8 bits"
        )
    return digest.hexdigest()[:16]


def is_16_bit(image: Image.Image) -> bool:
    """For colour files, Pillow exposes the bit depth only in the decoder's arguments."""
    return image.mode.startswith("I") or ";16" in str(getattr(image, "tile", ""))


def convert_to_pil(pixels: np.ndarray) -> Image.Image:
    return Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)


def limit_size(image: Image.Image, height: int, width: int) -> Image.Image:
    """Crop the centre to at most `height` by `width`."""
    if image.height <= height and image.width <= width:
        return image
    left, top = max(0, (image.width - width) // 2), max(0, (image.height - height) // 2)
    return image.crop((left, top, min(image.width, left + width), min(image.height, top + height)))


def resize_and_crop(image: Image.Image, size: tuple[int, int]) -> np.ndarray:
    """ADM's preprocessing: halve while possible, scale until the image just covers `size`, and crop the centre."""
    height, width = size
    # Without this limit, an extreme aspect ratio would make the scaled image arbitrarily large.
    image = limit_size(
        image, math.ceil(32 * image.width * height / width), math.ceil(32 * image.height * width / height)
    )
    while image.height >= 2 * height and image.width >= 2 * width:
        image = image.resize((image.width // 2, image.height // 2), Image.Resampling.BOX)
    if image.size != (width, height):
        scale = max(height / image.height, width / image.width)
        image = image.resize((round(image.width * scale), round(image.height * scale)), Image.Resampling.BICUBIC)
    return np.atleast_3d(np.asarray(limit_size(image, height, width)))


def center_crop(pixels: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    return pixels if pixels.shape[:2] == tuple(size) else resize_and_crop(convert_to_pil(pixels), size)


def make_grid(images: np.ndarray, class_count: int = 0) -> np.ndarray:
    """Tile (N, H, W, C) into one image. Up to 16 interleaved classes align in columns. Small images are enlarged."""
    column_count = math.ceil(math.sqrt(len(images)))
    if 1 < class_count <= min(16, len(images)):
        column_count = class_count * max(1, round(column_count / class_count))
    zoom = max(1, 64 // max(images.shape[1:3]))
    images = images.repeat(zoom, axis=1).repeat(zoom, axis=2)
    images = np.pad(images, ((0, -len(images) % column_count), (1, 1), (1, 1), (0, 0)), constant_values=255)
    return np.vstack([np.hstack(list(row)) for row in images.reshape(-1, column_count, *images.shape[1:])])


def write_png(path: Path, pixels: np.ndarray, protocol: str = "") -> None:
    metadata = PngImagePlugin.PngInfo()
    if protocol:
        metadata.add_text("protocol", protocol)
    with open_atomic(path, fsync=False) as file:
        convert_to_pil(pixels).save(file, "PNG", pnginfo=metadata, compress_level=3)
