"""Float arrays as training data or as conditions: validated, measured and memory-mapped, but never altered."""

import json
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

import filelock
import numpy as np

from support import distributed
from support.cli import UserError
from support.data import arrays
from support.filesystem import check_disk_space, compute_digest, open_atomic, remove_stale_files
from support.metrics import ProgressBar
from support.model_spec import DataSpec, expand_channels

CHUNK_VALUES = 2**21


def compute_array_fingerprint(path: Path) -> str:
    """Return a digest of an .npz file's checksums, or of 256 rows of an .npy file."""
    if path.suffix.lower() == ".npz":
        return compute_digest(sorted(arrays.read_checksums(path).items()))
    rows = arrays.ShardedArray([path])
    indices = np.unique(np.linspace(0, len(rows) - 1, 256).astype(int))
    return compute_digest(len(rows), rows.row_shape, [compute_digest(rows[[index]].tobytes()) for index in indices])


def arrange_conditions(rows: np.ndarray, spatial_shape: tuple[int, ...]) -> np.ndarray:
    """Return conditions as vectors (N, D), or as arrays (N, C, *spatial_shape)."""
    if rows.ndim <= 2:
        return rows.reshape(len(rows), -1)
    if rows.shape[2:] == spatial_shape:
        return rows
    if rows.shape[1:] == spatial_shape:
        return rows[:, None]
    if rows.shape[1:-1] == spatial_shape:
        return np.moveaxis(rows, -1, 1)
    raise UserError(
        f"a condition has the shape {rows.shape[1:]}, which is neither a vector nor channels of the data's spatial "
        f"shape {spatial_shape}: reshape the conditions to (N, D), or resize them"
    )


def check_finite(rows: np.ndarray, name: str, first_index: int = 0) -> None:
    is_finite = np.isfinite(rows).reshape(len(rows), -1).all(axis=1)
    if not is_finite.all():
        raise UserError(f"{name} has a NaN or an infinite value in row {first_index + is_finite.argmin()}")


def read_conditions(source: Any, space: DataSpec, count: int | None) -> np.ndarray:
    """Validate the conditions to sample for, in the data's units: an array, a tensor, or the path of an .npy file."""
    if isinstance(source, str | Path):
        if Path(source).suffix.lower() != ".npy":
            raise UserError(f"--conditions takes an .npy file, got {source}")
        with arrays.report_corruption(Path(source)):
            source = np.load(source, mmap_mode="r")
    rows = np.asarray(source.detach().cpu().double() if hasattr(source, "detach") else source)
    if rows.dtype.kind not in "fiu" or not rows.ndim or not rows.size or count not in (None, len(rows)):
        raise UserError(
            f"--conditions needs one numeric row for each sample, got {rows.dtype} of the shape {rows.shape}"
        )
    rows = arrange_conditions(rows, space.shape[1:])
    if list(rows.shape[1:]) != space.condition_shape:
        raise UserError(
            f"--conditions has rows of the shape {list(rows.shape[1:])}; the model's have {space.condition_shape}"
        )
    check_finite(rows, "--conditions")
    return rows


class FloatArray:
    """One array of a file. An .npy is mapped in place; a member of an .npz is first streamed into the cache.

    `scale` and `shift` standardize each channel of arrange(rows). They are computed in one pass, and cached.
    """

    def __init__(
        self, path: Path, key: str, cache_root: Path, arrange: Callable[[np.ndarray], np.ndarray] = np.asarray
    ) -> None:
        self.path = path
        self.key = key
        self.arrange = arrange
        header = arrays.read_header(path, key)
        if not header.shape or 0 in header.shape or (key == "arr_0" and not 2 <= len(header.shape) <= 4):
            raise UserError(f"{path}: {key} has the shape {header.shape}; expected (N, D), (N, C, L) or (N, C, H, W)")
        self.row_shape = arrange(np.empty((1, *header.shape[1:]), bool)).shape[1:]
        self.fingerprint = compute_array_fingerprint(path)
        is_npy = path.suffix.lower() == ".npy"
        cache_key = compute_digest(self.fingerprint, self.row_shape, is_npy and path.stat().st_mtime_ns)
        self.directory = cache_root / f"{path.stem[:40]}-{key}-{cache_key}"
        self.npy_path = path if is_npy else self.directory / "00.npy"
        statistics = distributed.run_on_rank_zero(self.prepare)
        self.scale, self.shift = statistics["scale"], statistics["shift"]
        self.rows = arrays.ShardedArray([self.npy_path])

    def prepare(self) -> dict[str, list[float]]:
        """Extract and measure the array, unless an earlier run did, and return the statistics."""
        statistics_path = self.directory / "statistics.json"
        if not statistics_path.exists():
            self.directory.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(self.directory / ".lock"):
                remove_stale_files(self.directory)
                if not self.npy_path.exists():
                    self.extract()
                with open_atomic(statistics_path) as file:
                    file.write(json.dumps(self.compute_statistics()).encode())
        return json.loads(statistics_path.read_bytes())

    def extract(self) -> None:
        shape, _, dtype = arrays.read_header(self.path, self.key)
        check_disk_space(self.directory, math.prod(shape) * dtype.itemsize, "choose another --cache-dir")
        with arrays.open_array(self.path, self.key) as member, open_atomic(self.npy_path) as file:
            shutil.copyfileobj(member, file, 2**22)

    def compute_statistics(self) -> dict[str, list[float]]:
        rows = arrays.ShardedArray([self.npy_path], is_sequential=True)
        chunk_rows = max(1, CHUNK_VALUES // math.prod(self.row_shape))
        axes = (0, *range(2, len(self.row_shape) + 1))
        # Sum the differences from the first value, so that a large offset does not cancel the variance.
        origin = self.arrange(rows[[0]]).reshape(self.row_shape[0], -1)[:, 0].astype(np.float64)
        total, total_of_squares = np.zeros((2, len(origin)))
        with ProgressBar("checking", len(rows)) as progress:
            for start in range(0, len(rows), chunk_rows):
                chunk = self.arrange(rows[np.arange(start, min(start + chunk_rows, len(rows)))])
                check_finite(chunk, f"{self.path}: {self.key}", start)
                differences = chunk - expand_channels(origin.tolist(), chunk.ndim)
                total += differences.sum(axes)
                total_of_squares += np.square(differences).sum(axes)
                progress.advance(len(chunk))
        count = len(rows) * math.prod(self.row_shape[1:])
        deviation = np.sqrt(np.maximum(0, total_of_squares / count - (total / count) ** 2))
        scale = 1 / np.where(deviation > 0, deviation, 1)  # a constant channel is only shifted
        return {"scale": scale.tolist(), "shift": (origin + total / count).tolist()}
