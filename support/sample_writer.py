"""Where samples go. The ranks write batches as they finish them, so an interrupted job resumes on any number of ranks.

A directory gets one PNG for each sample. A grid or an .npz file is packed last, from one .npy file for each batch.
"""

import json
import math
import mimetypes
import shutil
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from support import distributed
from support.cli import UserError
from support.data import arrays
from support.data.images import IMAGE_SUFFIXES, make_grid, write_png
from support.filesystem import DirectoryLock, check_disk_space, open_atomic
from support.metrics import ProgressBar

Protocol = dict[str, Any]  # the settings that produced some samples, stored with them
MAX_GRID_PIXELS = 2**27
FILE_SUFFIXES = {*IMAGE_SUFFIXES, *mimetypes.types_map, *".npy .pt .pth .safetensors .pkl .parquet .gz .tgz".split()}


def read_protocol(path: Path) -> Protocol | None:
    """Return the settings of a directory, a grid or an .npz file, if sample.py wrote it."""
    try:
        if path.is_dir():
            return json.loads((path / "protocol.json").read_text()) if (path / "protocol.json").exists() else None
        if path.suffix.lower() == ".png":
            with suppress(OSError), Image.open(path) as image:
                return json.loads(image.info.get("protocol", "null"))
        if path.suffix.lower() == ".npz" and "protocol" in arrays.read_checksums(path):
            return json.loads(str(arrays.read_array(path, "protocol")))
    except ValueError as error:
        raise UserError(f"the protocol in {path} is corrupt: {error}") from error
    return None


def get_image_path(directory: Path, index: int) -> Path:
    return directory / f"{index:06d}.png"


class SampleWriter:
    """`sample_shape` is (H, W, C) for uint8 images, or that of a float32 array. `labels` become an .npz's arr_1."""

    def __init__(
        self,
        path: Path,
        protocol: Protocol,
        sample_shape: tuple[int, ...],
        dtype: Any,
        labels: np.ndarray | None = None,
    ) -> None:
        self.path = path
        self.protocol = protocol
        self.shape = (protocol["num_samples"], *sample_shape)
        self.dtype = np.dtype(dtype)
        self.labels = labels
        suffix = path.suffix.lower()
        self.is_grid, self.is_npz = suffix == ".png", suffix == ".npz"
        self.is_directory = not (self.is_grid or self.is_npz)
        self.directory = path if self.is_directory else path.with_name(f"{path.name}.parts")
        if self.dtype != np.uint8 and not self.is_npz:
            raise UserError(f"the samples are float arrays, so --out must end in .npz, got {path}")
        if self.is_directory and suffix in FILE_SUFFIXES and not path.is_dir():
            raise UserError(f"--out must end in .png or .npz, or be a directory; got a {path.suffix} file")
        if not self.is_directory and path.is_dir():
            raise UserError(f"--out {path} is a directory, but is named like a file")
        if self.is_grid and self.shape[0] * max(64**2, math.prod(sample_shape[:2])) > MAX_GRID_PIXELS:
            raise UserError(f"{self.shape[0]} images are too many for a grid: use an .npz file or a directory as --out")

    def find_changed_settings(self, path: Path) -> list[str] | None:
        """Compare the protocol at `path` with ours. Return None if nothing is there. Only a grid is ever replaced."""
        if not path.exists():
            return None
        saved = read_protocol(path)
        if path.is_dir():  # a job that failed before its first batch has left nothing to preserve
            names = (file.name for file in path.iterdir() if not file.name.startswith("."))
            if all(name == "protocol.json" and isinstance(saved, dict) and "num_samples" in saved for name in names):
                return None
        if not isinstance(saved, dict):
            raise UserError(f"{path} already holds something else, which is never replaced: choose another --out")
        keys = [key for key in saved | self.protocol if key != "network_evaluations"]
        changed_keys = [key for key in keys if saved.get(key) != self.protocol.get(key)]
        if changed_keys and not self.is_grid:
            remedy = f"pass the checkpoint of step {saved.get('step')}, " if "step" in changed_keys else ""
            raise UserError(
                f"{path} already holds samples with another {', '.join(changed_keys)}: {remedy}delete it, or choose "
                "another --out"
            )
        return changed_keys

    def find_missing_ranges(self) -> list[range] | None:
        """Lock the output, and return the runs of indices that are still missing, or None if the .npz is complete."""
        if self.find_changed_settings(self.path) is not None and self.is_npz:
            return None
        self.find_changed_settings(self.directory)  # before the lock file is created in an unrelated directory
        DirectoryLock(self.directory, "--out")
        if self.find_changed_settings(self.directory):
            distributed.print_on_rank_zero(f"discarding the unfinished grid in {self.directory}, of other settings")
            for path in self.directory.glob("[0-9]*.npy"):
                path.unlink()
        (self.directory / ".failed").unlink(missing_ok=True)
        is_missing = np.ones(self.shape[0], bool)
        for path in self.directory.glob("[0-9]*.png" if self.is_directory else "[0-9]*.npy"):
            if path.stem.isdecimal() and path.stat().st_size:  # a power failure can leave an empty PNG
                row_count = 1 if self.is_directory else arrays.read_header(path).shape[0]
                is_missing[int(path.stem) : int(path.stem) + row_count] = False
        if is_missing.any():
            self.write_protocol(self.protocol)
        row_count = int(is_missing.sum()) + (self.shape[0] if self.is_npz else 0)
        check_disk_space(self.directory, row_count * math.prod(self.shape[1:]) * self.dtype.itemsize, "change --out")
        edges = np.flatnonzero(np.diff(is_missing, prepend=False, append=False))
        return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]

    def write_protocol(self, protocol: Protocol) -> None:
        with open_atomic(self.directory / "protocol.json") as file:
            file.write(json.dumps(protocol, indent=1).encode())

    def write_batch(self, indices: range, samples: np.ndarray) -> None:
        if self.is_directory:
            for index, image in zip(indices, samples, strict=True):
                write_png(get_image_path(self.directory, index), image)
        else:
            with open_atomic(self.directory / f"{indices.start:08d}.npy") as file:
                arrays.write_npy(file, [samples], samples.shape, self.dtype)

    def generate(
        self, generate_batch: Callable[[range], np.ndarray], batch_size: int, count_evaluations: Callable[[], int] = int
    ) -> float | None:
        """Generate the missing samples on all ranks. Return the mean evaluations of a batch, if there was any."""
        missing_ranges = distributed.run_on_rank_zero(self.find_missing_ranges)
        if missing_ranges is None:
            return None
        batch_size = min(batch_size, math.ceil(self.shape[0] / distributed.world_size))
        batches = [
            run[start : start + batch_size] for run in missing_ranges for start in range(0, len(run), batch_size)
        ]
        local_batches = batches[distributed.rank :: distributed.world_size]
        distributed.run_on_all_ranks(lambda: self.write_batches(generate_batch, local_batches))
        evaluations = sum(distributed.run_on_all_ranks(count_evaluations)) / len(batches) if batches else None
        distributed.run_on_rank_zero(lambda: self.finish(evaluations))
        return evaluations

    def write_batches(self, generate_batch: Callable[[range], np.ndarray], batches: list[range]) -> None:
        """Write each batch while the next one is generated."""
        failure_marker = self.directory / ".failed"  # without it, the other ranks would continue for hours
        try:
            with ThreadPoolExecutor(1) as pool, ProgressBar("sampling", sum(map(len, batches))) as progress:
                if len(batches) > 1:
                    progress.report("")
                pending_write = pool.submit(lambda: None)
                for indices in batches:
                    if failure_marker.exists():
                        break
                    samples = generate_batch(indices)
                    pending_write.result()
                    pending_write = pool.submit(self.write_batch, indices, samples)
                    progress.advance(len(indices))
                pending_write.result()
        except Exception:
            failure_marker.touch()
            raise

    def finish(self, evaluations: float | None) -> None:
        protocol = self.protocol | ({"network_evaluations": evaluations} if evaluations else {})
        if self.is_directory:
            return self.write_protocol(protocol) if evaluations else None
        self.find_changed_settings(self.path)  # a file may have been put there meanwhile
        batches = (arrays.read_array(path, "arr_0") for path in sorted(self.directory.glob("[0-9]*.npy")))
        if self.is_grid:
            class_count = len(np.unique(self.labels)) if self.labels is not None and self.labels.ndim == 1 else 0
            write_png(self.path, make_grid(np.concatenate(list(batches)), class_count), json.dumps(protocol))
        else:
            members = {} if self.labels is None else {"arr_1": self.labels}
            members["protocol"] = np.array(json.dumps(protocol))
            arrays.write_npz(self.path, batches, self.shape, self.dtype, **members)
        shutil.rmtree(self.directory, ignore_errors=True)  # NFS retains the lock file while it is held
