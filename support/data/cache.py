"""Images, decoded and encoded once, by all ranks together, into .npy shards (docs/formats.md)."""

import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from functools import cached_property
from itertools import batched, chain, islice
from pathlib import Path
from typing import Any

import filelock
import numpy as np
import torch

from support import distributed
from support.cli import UserError
from support.data.arrays import ShardedArray, write_npy
from support.data.images import ImageSource
from support.data.vae import VAE
from support.filesystem import check_disk_space, compute_digest, open_atomic, remove_stale_files
from support.metrics import ProgressBar
from support.model_spec import DataSpec, Size, get_dimensions

FORMAT = 1
MAX_SHARDS = 64
MIN_PIXEL_SHARD_ROWS = 4096


def list_shards(directory: Path, row_count: int, shard_rows: int) -> dict[Path, range]:
    starts = enumerate(range(0, row_count, shard_rows))
    return {directory / f"{index:02d}.npy": range(start, min(start + shard_rows, row_count)) for index, start in starts}


def is_complete(directory: Path) -> bool:
    return distributed.run_on_rank_zero((directory / "meta.json").exists)


def open_cache(directory: Path) -> tuple[ShardedArray, dict[str, Any]]:
    """Return the rows and the metadata of a complete cache."""
    try:
        metadata = json.loads((directory / "meta.json").read_text())
        if metadata["format"] != FORMAT:
            raise ValueError(f"its format is {metadata['format']}, and this version reads {FORMAT}")
        return ShardedArray(list(list_shards(directory, metadata["rows"], metadata["shard_rows"]))), metadata
    except (OSError, ValueError, KeyError, UserError) as error:
        raise UserError(f"cannot read the cache {directory} ({error}): delete it to rebuild it") from error


def build_cache(
    directory: Path,
    labels: np.ndarray,
    row_shape: Sequence[int],
    dtype: str,
    encode: Callable[[list[int]], Iterator[np.ndarray]],
    **metadata: Any,
) -> ShardedArray:
    """Write each missing shard on one rank, and then meta.json, which marks the cache as complete."""
    shard_rows = max(math.ceil(len(labels) / MAX_SHARDS), MIN_PIXEL_SHARD_ROWS if dtype == "|u1" else 8)
    shards = list_shards(directory, len(labels), shard_rows)
    metadata.update(format=FORMAT, rows=len(labels), shard_rows=shard_rows, row_shape=row_shape, dtype=dtype)

    def find_missing_shards() -> list[Path]:
        directory.mkdir(parents=True, exist_ok=True)
        distributed.print_on_rank_zero(f"caching {len(labels):,} images in {directory}")
        locks.enter_context(filelock.FileLock(directory / ".lock"))  # waits for another job that builds this cache
        remove_stale_files(directory)
        missing = [path for path in shards if not path.exists()]
        required_bytes = sum(len(shards[path]) for path in missing) * math.prod(row_shape) * np.dtype(dtype).itemsize
        check_disk_space(directory, required_bytes, "choose another --cache-dir")
        return missing

    def write_shards() -> None:
        with ProgressBar("caching", len(indices)) as progress:
            for path in local_shards:
                with open_atomic(path) as file:
                    row_count = len(shards[path])
                    write_npy(file, progress.iterate(islice(rows, row_count)), (row_count, *row_shape), dtype)

    def write_metadata() -> None:
        with open_atomic(directory / "labels.npy") as file:
            np.save(file, labels.astype(np.int64))
        with open_atomic(directory / "meta.json") as file:
            file.write(json.dumps(metadata).encode())

    with ExitStack() as locks:
        local_shards = distributed.run_on_rank_zero(find_missing_shards)[distributed.rank :: distributed.world_size]
        indices = [index for path in local_shards for index in shards[path]]
        rows = encode(indices)
        distributed.run_on_all_ranks(write_shards)
        distributed.run_on_rank_zero(write_metadata)
    return open_cache(directory)[0]


class ImageCache:
    """A source as uint8 pixels (C, H, W), or as float16 latents (unflipped and flipped, mean and deviation, c, h, w).

    `space` is known at once. `rows` is built on first use, on all ranks together, which may take hours.
    """

    def __init__(self, source: ImageSource, image_size: Size, vae: VAE, root: Path, worker_count: int) -> None:
        if len(get_dimensions(image_size)) != 2:
            raise UserError("--init-from was not trained on images: pass --image-size")
        self.source = source
        self.vae = vae
        self.worker_count = worker_count
        prefix = f"{source.name[:40]}-{image_size if isinstance(image_size, int) else 'x'.join(map(str, image_size))}"
        key = [FORMAT, source.cache_key, image_size, *vae.get_cache_key()]
        self.directory = root / f"{prefix}-{compute_digest(*key, *filter(None, [source.content_sample]))}"
        if is_complete(self.directory):
            self.space = replace(DataSpec.from_config(open_cache(self.directory)[1]), vae=vae.name)
            return
        if vae.name == "none":
            channels = distributed.run_on_rank_zero(lambda: source.count_channels(worker_count))
            self.space = DataSpec(image_size, image_size, channels)
        else:
            self.space = vae.describe(image_size)
        unsampled_directory = root / f"{prefix}-{compute_digest(*key)}"  # format 1 also allows a key without the sample
        if is_complete(unsampled_directory) and distributed.run_on_rank_zero(lambda: self.matches(unsampled_directory)):
            self.directory = unsampled_directory

    def matches(self, directory: Path) -> bool:
        """Encode a sample of the images again, and compare it with that cache's rows. A VAE's rounding may differ."""
        sample_size, tolerance = (256, 0) if self.vae.name == "none" else (16, 0.1)
        indices = np.unique(np.linspace(0, len(self.source) - 1, sample_size).round().astype(int)).tolist()
        actual = open_cache(directory)[0][indices].astype(np.float32)
        error = actual - np.stack(list(self.encode(indices)))
        deviation = actual.std()
        return all(np.sqrt(np.mean(row**2)) <= tolerance * deviation for row in error)

    @cached_property
    def rows(self) -> ShardedArray:
        if is_complete(self.directory):
            return open_cache(self.directory)[0]
        shape, dtype = (self.space.shape, "|u1") if self.vae.name == "none" else ((2, 2, *self.space.shape), "<f2")
        metadata = asdict(self.space) | {"classes": self.source.class_names}
        return build_cache(self.directory, self.source.labels, shape, dtype, self.check_and_encode, **metadata)

    def check_and_encode(self, indices: list[int]) -> Iterator[np.ndarray]:
        """Report corrupt files first. Replacing one starts a new cache, so it must not be found after hours."""

        def find_decode_errors() -> list[str]:
            with ProgressBar("checking", len(indices)) as progress:
                return list(filter(None, progress.iterate(self.source.find_decode_errors(indices, self.worker_count))))

        if self.source.file_names and (errors := list(chain(*distributed.run_on_all_ranks(find_decode_errors)))):
            raise UserError("; ".join(errors[:20]) + (f"; and {len(errors) - 20} more" if len(errors) > 20 else ""))
        self.vae.compile_for(2 * len(indices), self.space.image_size)
        return self.encode(indices)

    def encode(self, indices: list[int]) -> Iterator[np.ndarray]:
        size: Any = get_dimensions(self.space.image_size)
        images = (image.transpose(2, 0, 1) for image in self.source.read_images(indices, self.worker_count, size))
        if self.vae.name == "none":
            yield from (image[: self.space.in_channels] for image in images)
            return
        for batch in batched(images, max(1, self.vae.get_batch_size(self.space.image_size) // 2)):  # noqa: B911
            pixels = distributed.copy_to_device(torch.from_numpy(np.stack(batch)), self.vae.device)
            rows = self.vae.encode(torch.stack([pixels, pixels.flip(-1)], dim=1).flatten(0, 1), self.space).half().cpu()
            if not rows.isfinite().all():
                raise UserError(f"VAE {self.vae.name} overflows in {self.vae.precision}: use --precision tf32")
            yield from rows.unflatten(0, (-1, 2)).numpy()
