"""Evaluation during a run: the loss on the validation data, and previews."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from support import distributed
from support.cli import UserError
from support.data import arrays
from support.data.images import make_grid, write_png
from support.data.loader import Loader
from support.data.vae import VAE, convert_to_uint8
from support.model_spec import DataSpec, ModelSpec
from support.solvers import Drift, integrate_adams, make_adams_grid

PREVIEW_COUNT = 16
PREVIEW_STEPS = 16


def compute_mean_loss(data: Loader, compute_loss: Callable[..., Tensor]) -> float:
    sums = torch.zeros(2, dtype=torch.float64)
    for sample_count, batch in data.iterate_validation_batches():
        sums += torch.tensor([sample_count * float(compute_loss(*batch)), sample_count], dtype=torch.float64)
    total, sample_count = distributed.all_reduce_sum(sums).tolist()
    return total / sample_count


def sample_preview(
    drift: Drift, jump_times: Sequence[float], spec: ModelSpec, data: Loader, time_shift: float
) -> Tensor:
    """Sample from the same noise every time. The step count is fixed: under FSDP all ranks must make the same calls."""
    x = torch.randn(PREVIEW_COUNT, *spec.space.shape, generator=torch.Generator().manual_seed(0)).to(data.device)
    if spec.space.condition_shape:  # those of the first validation samples, or else of the first training samples
        source = data.validation_data or data
        y = source.get_fixed_batch(np.arange(PREVIEW_COUNT) % len(source))[3]
    else:
        classes = spec.trained_classes or [spec.num_classes]
        y = torch.tensor(np.resize(classes[:: max(1, len(classes) // PREVIEW_COUNT)], PREVIEW_COUNT), device=x.device)
    grid = make_adams_grid(PREVIEW_STEPS, shift=time_shift, jump_times=jump_times)
    return integrate_adams(lambda t, x: drift(x, x.new_full((len(x),), t), y), x, grid, jump_times)


def write_preview(path: Path, x: Tensor, space: DataSpec, vae: VAE) -> None:
    """Write images as a .png grid, and float arrays as an .npz in the data's units."""
    try:
        samples = torch.cat([vae.decode(sample, space) for sample in x.split(1)])  # training holds most of the memory
        path.parent.mkdir(exist_ok=True)
        if space.is_array:
            arrays.write_npz(path.with_suffix(".npz"), [samples.cpu().numpy()], samples.shape, np.float32)
        else:
            write_png(path.with_suffix(".png"), make_grid(convert_to_uint8(samples)))
    except (UserError, OSError, torch.OutOfMemoryError) as error:  # a failed preview must not end the run
        distributed.print_on_rank_zero(f"no preview at step {int(path.name)}: {error}")
