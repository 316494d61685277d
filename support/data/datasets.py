"""One split of a data set: images or a float array, with labels or continuous conditions."""

from argparse import Namespace
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from support import distributed
from support.cli import UserError, format_truncated_list
from support.data.arrays import find_float_header
from support.data.cache import ImageCache
from support.data.float_arrays import FloatArray, arrange_conditions, compute_array_fingerprint
from support.data.labels import read_label_array, read_npz_labels
from support.data.sources import open_image_source
from support.data.vae import VAE, normalize_images
from support.model_spec import Checkpoint, DataSpec, get_size


@dataclass
class Dataset:
    """One split: its samples, and either their labels or their continuous conditions."""

    samples: ImageCache | FloatArray
    space: DataSpec
    labels: np.ndarray  # indices into `class_names`; all 0 if there are none
    class_names: list[str]
    fingerprint: dict[str, str]  # identifies the content, wherever it is stored
    conditions: FloatArray | None = None

    def read(self, indices: np.ndarray, flips: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return uint8 pixels, a posterior's moments or float32 arrays, and y."""
        rows = self.samples.rows[indices]
        if isinstance(self.samples, FloatArray):
            rows = self.space.standardize(rows) if self.space.is_array else rows.astype(np.float32)
        elif self.space.vae == "none":
            rows[flips] = rows[flips, ..., ::-1]
        else:
            rows = rows[np.arange(len(rows)), flips.astype(int)]
        y = self.labels[indices].astype(np.int64)
        if self.conditions:
            y = self.space.encode_conditions(self.conditions.arrange(self.conditions.rows[indices]))
        return torch.from_numpy(rows), torch.from_numpy(y)

    def convert_rows(self, rows: Tensor, noise: Tensor | None) -> Tensor:
        """Return x1 from what read() returned. `noise` samples a VAE's posterior."""
        if rows.dtype == torch.uint8:  # greyscale is repeated for a network that has three channels
            return normalize_images(rows[:, : self.space.in_channels].expand(-1, *self.space.shape))
        if noise is not None and self.has_posteriors():
            return rows[:, 0].float().addcmul(rows[:, 1].float(), noise)
        return rows

    def has_posteriors(self) -> bool:
        return isinstance(self.samples, ImageCache) and self.space.vae != "none"

    def is_within(self, other: "Dataset") -> bool:
        """Return whether this has the content of `other`, or begins or ends with one of its image files."""
        if self.fingerprint == other.fingerprint:
            return True
        if isinstance(self.samples, FloatArray) or isinstance(other.samples, FloatArray):
            return False
        items = self.samples.source.get_items(sorted({0, len(self.labels) - 1}))
        return any(other.samples.source.contains_file(item) for item in items if not isinstance(item, np.ndarray))


def compute_fingerprint(name: str) -> dict[str, str]:
    if find_float_header(name, "arr_0"):
        return {"data_id": compute_array_fingerprint(Path(name))}
    return open_image_source(name, use_labels=False).get_fingerprint()


def open_images(name: str, split: str, use_labels: bool, args: Namespace, vae: VAE) -> Dataset:
    source = open_image_source(name, use_labels, split)
    if source.skipped:
        distributed.print_on_rank_zero(f"{name}: skipped {'; '.join(source.skipped)}")
    cache = ImageCache(source, args.image_size, vae, Path(args.cache_dir), args.num_workers)
    return Dataset(cache, cache.space, source.labels, source.class_names, source.get_fingerprint())


def open_float_array(name: str, use_labels: bool, args: Namespace, vae: VAE) -> Dataset:
    path = Path(name)
    array = FloatArray(path, "arr_0", Path(args.cache_dir))
    channels, *spatial_shape = array.row_shape
    size = get_size(spatial_shape)
    space = DataSpec(size, size, channels, "none", array.scale, array.shift, is_array=True)
    if vae.name != "none":  # the array holds the VAE's scaled latents
        space = vae.describe(get_size([side * vae.get_downsampling_factor() for side in spatial_shape]))
        if space.shape != array.row_shape or len(spatial_shape) != 2:
            raise UserError(
                f"{name} has rows of the shape {array.row_shape}, which are not latents of --vae {vae.name}"
            )
    if args.image_size not in (None, space.image_size):
        raise UserError(
            f"{name} is a float array of the size {space.image_size}, which is never resized: omit --image-size"
        )
    labels, class_names = read_npz_labels(path, len(array.rows), use_labels)
    return Dataset(array, space, labels, class_names, {"data_id": array.fingerprint})


def open_dataset(name: str, split: str, use_labels: bool, args: Namespace, vae: VAE) -> Dataset:
    if find_float_header(name, "arr_0"):
        return open_float_array(name, use_labels, args, vae)
    return open_images(name, split, use_labels, args, vae)


def add_conditions(dataset: Dataset, name: str, args: Namespace, has_classes: bool) -> None:
    """Add the file's float arr_1, if it has one. For a run that has it as classes, a scalar is a label."""
    if not args.labels or not (header := find_float_header(name, "arr_1")):
        return
    row_count = len(dataset.labels)
    if header.shape[:1] != (row_count,):
        raise UserError(
            f"{name}: arr_1 has the shape {header.shape}; expected a condition for each of {row_count} rows"
        )
    if has_classes and header.shape[1:] in ((), (1,)):
        dataset.labels, dataset.class_names = read_label_array(Path(name), "arr_1", row_count)
        return
    if dataset.class_names:
        raise UserError(f"{name} has both labels and a float arr_1: remove one, or append one-hot labels to arr_1")
    arrange = partial(arrange_conditions, spatial_shape=dataset.space.shape[1:])
    array = dataset.conditions = FloatArray(Path(name), "arr_1", Path(args.cache_dir), arrange)
    dataset.space = replace(
        dataset.space, condition_shape=list(array.row_shape), condition_scale=array.scale, condition_shift=array.shift
    )


def adopt_space(space: DataSpec, earlier: DataSpec) -> DataSpec:
    """Keep what trained weights depend on: the standardization, and three channels for greyscale images."""
    if space.is_array and earlier.is_array and space.in_channels == earlier.in_channels:
        space = replace(space, vae_scale=earlier.vae_scale, vae_shift=earlier.vae_shift)
    if space.condition_shape and earlier.condition_shape and space.condition_shape[0] == earlier.condition_shape[0]:
        space = replace(space, condition_scale=earlier.condition_scale, condition_shift=earlier.condition_shift)
    if not space.is_array and space.vae == earlier.vae == "none" and earlier.in_channels == 3:
        space = replace(space, in_channels=3)
    return space


def check_units(own: DataSpec, adopted: DataSpec) -> None:
    """Reject data whose own statistics are over ten times off the standardization that it adopts."""
    for name, prefix in ("data", "vae"), ("condition", "condition"):
        scale, shift, new_scale, new_shift = (
            np.asarray(getattr(space, f"{prefix}_{key}")) for space in (own, adopted) for key in ("scale", "shift")
        )
        deviation = (new_scale / scale)[scale != 1]  # a constant channel has the scale 1
        if np.max(np.abs(shift - new_shift) * new_scale) > 10 or (deviation.size and not 0.1 <= deviation.max() <= 10):
            raise UserError(
                f"the {name} in --data-path has another scale or offset than that of --init-from, whose "
                "standardization the weights keep: convert it to the same units, or omit --init-from"
            )


def adopt_classes(dataset: Dataset, class_names: list[str], flag: str) -> None:
    """Relabel `dataset` by the order of `class_names`. Without classes, every sample gets the null class."""
    if not dataset.class_names:
        dataset.labels = np.broadcast_to(len(class_names), dataset.labels.shape)
    elif dataset.class_names != class_names:  # two classes may have one name, as ImageNet's two cranes may
        index_by_name = {class_name: index for index, class_name in enumerate(class_names)}
        labels = np.array([index_by_name.get(class_name, -1) for class_name in dataset.class_names])[dataset.labels]
        if labels.min() < 0:
            unknown_class = dataset.class_names[dataset.labels[labels.argmin()]]
            raise UserError(f"{flag} has the class {unknown_class}, which the run does not have")
        dataset.labels = labels
    dataset.class_names = class_names


def print_summary(name: str, dataset: Dataset) -> None:
    content = f"arrays of the shape {dataset.space.shape}" if isinstance(dataset.samples, FloatArray) else "images"
    condition = "no classes"
    if dataset.class_names:
        count = len(dataset.class_names)
        condition = f"{count:,} {'class' if count == 1 else 'classes'} ({format_truncated_list(dataset.class_names)})"
    elif dataset.conditions:
        condition = f"continuous conditions of the shape {dataset.conditions.row_shape}"
    distributed.print_on_rank_zero(f"{name}: {len(dataset.labels):,} {content}, {condition}")


def open_training_dataset(args: Namespace, vae: VAE, earlier: Checkpoint | None, is_resumed: bool) -> Dataset:
    """`earlier` is the resumed run or the parent. Only a resumed run keeps its classes."""
    class_names = earlier.spec.classes if earlier and is_resumed else None
    use_labels = args.labels and (class_names is None or len(class_names) > 1)  # one class or none needs no labels
    dataset = open_dataset(args.data_path, "train", use_labels, args, vae)
    if not is_resumed and isinstance(dataset.samples, ImageCache) and dataset.samples.source.ambiguity_error:
        raise UserError(dataset.samples.source.ambiguity_error)
    is_same_data = earlier is not None and earlier.config.get("data_id") == dataset.fingerprint["data_id"]
    add_conditions(
        dataset, args.data_path, args, has_classes=bool(earlier and is_same_data and earlier.spec.num_classes)
    )
    if args.flip and (dataset.conditions or isinstance(dataset.samples, FloatArray)):
        raise UserError(f"{args.data_path} has float arrays or conditions, which are never flipped: omit --flip")
    if earlier:
        own_space, dataset.space = dataset.space, adopt_space(dataset.space, earlier.spec.space)
        if not is_resumed:
            check_units(own_space, dataset.space)
    if class_names and use_labels:
        adopt_classes(dataset, class_names, "--data-path")
    elif class_names:
        dataset.class_names = class_names
    print_summary(args.data_path, dataset)
    return dataset


def open_validation_dataset(args: Namespace, vae: VAE, training: Dataset) -> Dataset:
    """Open --val-path, with the standardization and the classes of `training`."""
    has_classes = bool(training.class_names)
    dataset = open_dataset(args.val_path, "validation", has_classes, args, vae)
    add_conditions(dataset, args.val_path, args, has_classes)
    dataset.space = adopt_space(dataset.space, training.space)
    print_summary(f"{args.val_path}, validation", dataset)
    if dataset.is_within(training):
        raise UserError(f"--val-path {args.val_path} holds training data: pass other data, or --eval-every 0")
    if dataset.space != training.space:
        actual, expected = ((space.shape, space.condition_shape) for space in (dataset.space, training.space))
        raise UserError(f"--val-path has the sample and condition shapes {actual}, and --data-path has {expected}")
    adopt_classes(dataset, training.class_names, "--val-path")
    return dataset
