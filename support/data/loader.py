"""Batches. A step's samples depend only on the seed and the step: not on the ranks, the workers or restarts."""

import math
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from functools import lru_cache
from itertools import chain, count
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import distributed
from support.data.datasets import Dataset, open_training_dataset, open_validation_dataset
from support.data.vae import VAE
from support.filesystem import compute_digest
from support.model_spec import Checkpoint

Batch = tuple[Tensor, Tensor, Tensor, Tensor]  # x0, x1, t and y
MAX_STORED_PERMUTATION = 2**21


@lru_cache(maxsize=4)
def get_epoch_order(seed: int, epoch: int, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return a permutation of the samples, and whether each is flipped."""
    rng = np.random.default_rng([seed, epoch])
    return rng.permutation(sample_count), rng.integers(2, size=sample_count).astype(bool)


def permute_positions(positions: np.ndarray, seed: int, epoch: int, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
    """Index the epoch's order. A large one is computed, not stored: a bijection on k bits, until it is in range."""
    if sample_count <= MAX_STORED_PERMUTATION:
        order, flips = get_epoch_order(seed, epoch, sample_count)
        return order[positions], flips[positions]
    bits = sample_count.bit_length()
    keys = np.random.default_rng([seed, epoch]).integers(2**62, size=(4, 2))
    indices, is_pending = positions.copy(), np.ones(len(positions), bool)
    while is_pending.any():
        for multiplier, offset in keys:
            mixed = (indices[is_pending] * (multiplier | 1) + offset) % 2**bits
            indices[is_pending] = mixed ^ (mixed >> bits // 2)
        is_pending = indices >= sample_count
    return indices, positions % 2 == 1


@dataclass
class Loader:
    """Epochs follow each other without a gap, so no sample is omitted and any data set fills any batch."""

    dataset: Dataset
    vae: VAE
    batch_size: int  # over all ranks
    micro_batch_count: int = 1  # in a step, on each rank
    flip: bool = False
    seed: int = 0
    worker_count: int = 0
    validation_data: "Loader | None" = None
    next_step: int = 0
    queue: Iterator[tuple[Tensor, Tensor]] = field(default_factory=lambda: iter(()))

    def __post_init__(self) -> None:
        self.space = self.dataset.space
        self.device = self.vae.device
        self.num_classes = len(self.dataset.class_names)
        self.local_batch_size = self.batch_size // distributed.world_size

    def __len__(self) -> int:
        return len(self.dataset.labels)

    def get_fingerprint(self) -> dict[str, Any]:
        """Return what must be equal when a run resumes."""
        labels = {"data_labels": compute_digest(self.dataset.labels.tobytes())} if self.num_classes else {}
        scaling = {} if self.space.is_array else {"vae_scale": self.space.vae_scale, "vae_shift": self.space.vae_shift}
        vae = {"data_vae": distributed.run_on_rank_zero(self.vae.compute_fingerprint)}
        return self.dataset.fingerprint | labels | scaling | vae

    def get_spec_fields(self) -> dict[str, Any]:
        counts = np.bincount(self.dataset.labels, minlength=self.num_classes) if self.num_classes else np.ones(0)
        classes = {"classes": self.dataset.class_names, "empty_classes": np.flatnonzero(counts == 0).tolist()}
        return asdict(self.space) | classes | {"num_classes": self.num_classes}

    def prepare(self) -> None:
        """Build the caches, if they do not exist yet."""
        _ = self.dataset.samples.rows
        if self.validation_data:
            self.validation_data.prepare()

    def get_indices(self, start: int, sample_count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices and the flips of consecutive samples in the run's endless stream."""
        epochs, positions = np.divmod(np.arange(start, start + sample_count), len(self))
        epoch_range = range(epochs[0], epochs[-1] + 1)
        parts = [permute_positions(positions[epochs == epoch], self.seed, epoch, len(self)) for epoch in epoch_range]
        indices, flips = map(np.concatenate, zip(*parts, strict=True))
        return indices, flips & self.flip

    def get_step_indices(self, step: int) -> tuple[np.ndarray, np.ndarray]:
        start = (step - 1) * self.batch_size + distributed.rank * self.local_batch_size
        return self.get_indices(start, self.local_batch_size)

    def read_steps(self, steps: range) -> Iterator[tuple[Tensor, Tensor]]:
        indices, flips = map(np.concatenate, zip(*map(self.get_step_indices, steps), strict=True))
        return zip(*(tensor.split(self.local_batch_size) for tensor in self.dataset.read(indices, flips)), strict=True)

    def batches(self, step: int) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield this rank's micro-batches: their slice of the global batch, the data x1, and the condition y.

        y holds labels, or continuous conditions (DataSpec.encode_conditions). Filled with `num_classes`, it is null.
        """
        if step != self.next_step:
            self.prepare()
            # Small batches are read several steps at a time, since a thread's wake-up would cost more than the read.
            step_count = min(32, math.ceil(2**18 / (self.local_batch_size * math.prod(self.space.shape))))
            step_ranges = (range(start, start + step_count) for start in count(step, step_count))
            self.queue = chain.from_iterable(
                distributed.prefetch_map(self.read_steps, step_ranges, self.worker_count, 1)
            )
        self.next_step = step + 1
        rows, y = (distributed.copy_to_device(tensor, self.device) for tensor in next(self.queue))
        offset, noise = distributed.rank * self.local_batch_size, None
        if self.dataset.has_posteriors():  # sample for the global batch, so that how it is split has no effect
            noise = torch.randn(self.batch_size, *self.space.shape, device=self.device)[offset : offset + len(rows)]
        x1 = self.dataset.convert_rows(rows, noise)
        size = self.local_batch_size // self.micro_batch_count
        for start in range(0, self.local_batch_size, size):
            yield slice(offset + start, offset + start + size), x1[start : start + size], y[start : start + size]

    def get_fixed_batch(self, indices: np.ndarray) -> Batch:
        """Return these samples, each with a noise and a time that depend on its index alone."""
        noises = [np.random.default_rng(index).standard_normal((2, *self.space.shape), np.float32) for index in indices]
        golden_ratio = (5**0.5 - 1) / 2  # its multiples cover [0, 1] evenly, in any range of indices
        t = torch.from_numpy((indices + 1) * golden_ratio % 1).float()
        tensors = *self.dataset.read(indices, np.zeros(len(indices), bool)), torch.from_numpy(np.stack(noises)), t
        rows, y, noise, t = (distributed.copy_to_device(tensor, self.device) for tensor in tensors)
        return noise[:, 0], self.dataset.convert_rows(rows, noise[:, 1]), t, y

    def get_probe_batch(self) -> Batch:
        """Return a small batch of training samples to measure a network on: the same at every call, on every rank."""
        return self.get_fixed_batch(self.get_indices(0, min(128, max(8, 2**16 // math.prod(self.space.shape))))[0])

    def iterate_validation_batches(self) -> Iterator[tuple[int, Batch]]:
        """Yield this rank's batches of the validation data, each with the number of samples that it counts for."""
        assert self.validation_data
        size = self.local_batch_size // self.micro_batch_count
        for start in range(0, len(self.validation_data), size * distributed.world_size):
            offset = start + distributed.rank * size
            indices = np.arange(offset, min(offset + size, len(self.validation_data)))
            # Under FSDP, a rank that has no samples left must still call the network.
            yield len(indices), self.validation_data.get_fixed_batch(indices if len(indices) else np.arange(1))


def open_data(
    args: Namespace, device: torch.device, resumed: Checkpoint | None = None, parent: Checkpoint | None = None
) -> Loader:
    """Open the data that a trainer's flags name. Images are only listed here; Loader.prepare() caches them."""
    earlier = resumed or parent
    vae = VAE(args.vae, device, args.precision)
    if earlier and earlier.spec.space.vae != "none" and not isinstance(earlier.spec.space.vae_shift, list):
        # Weights that were trained with one scale and shift keep them, even if this VAE has per-channel statistics.
        is_same_local_vae = vae.list_files() and vae.compute_fingerprint() == earlier.config.get("data_vae")
        vae.per_channel = not (is_same_local_vae or earlier.spec.space.vae == args.vae)
    dataset = open_training_dataset(args, vae, earlier, is_resumed=bool(resumed))
    seed = getattr(args, "stream_seed", args.global_seed)
    data = Loader(dataset, vae, args.global_batch_size, args.grad_accum, args.flip, seed, args.num_workers)
    if args.val_path and args.eval_every:
        data.validation_data = Loader(open_validation_dataset(args, vae, dataset), vae, args.global_batch_size)
    return data
