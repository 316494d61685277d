"""Ranks, devices and worker threads, for one process or for many under torchrun."""

import atexit
import ctypes
import os
import platform
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from support.cli import UserError, describe_user_error, escape_control_characters

M_TRIM_THRESHOLD = -1  # glibc's mallopt parameters
M_MMAP_MAX = -4


def get_launcher_variable(name: str, default: int) -> int:
    value = os.environ.get(name, "")
    return int(value) if value.isdecimal() else default


# A scheduler may set only one of RANK and WORLD_SIZE. The script is then a single process.
world_size = max(1, get_launcher_variable("WORLD_SIZE", 1)) if get_launcher_variable("RANK", -1) >= 0 else 1
rank = get_launcher_variable("RANK", 0) if world_size > 1 else 0
host_group: Any = None  # a gloo group for control messages, which therefore never synchronize with the GPU


def get_local_device() -> torch.device:
    with warnings.catch_warnings(record=True) as caught:  # torch only warns when CUDA fails to initialize
        warnings.simplefilter("always")
        is_available = torch.cuda.is_available()
    if not is_available:
        if os.environ.get("CUDA_VISIBLE_DEVICES") not in ("", "-1") and (caught or torch.cuda.device_count()):
            reason = str(caught[0].message).split(". ")[0] if caught else "the driver may be too old"
            raise UserError(
                f"this torch, built for CUDA {torch.version.cuda}, cannot initialize the GPU: {reason}. Install the "
                "wheel for the CUDA version that nvidia-smi shows, as in pip install --force-reinstall torch "
                "torchvision --index-url https://download.pytorch.org/whl/cu126, or set CUDA_VISIBLE_DEVICES= to use "
                "the CPU"
            )
        return torch.device("cpu")
    index = get_launcher_variable("LOCAL_RANK", 0)
    if index >= torch.cuda.device_count():
        raise UserError(f"this machine has {torch.cuda.device_count()} GPUs: lower torchrun's --nproc_per_node")
    return torch.device("cuda", index)


def configure_malloc() -> None:
    """Make glibc retain freed memory. Otherwise every large tensor is mapped again, with a fault for each page."""
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_MAX, 0)
        libc.mallopt(M_TRIM_THRESHOLD, -1)


def init_distributed() -> torch.device:
    """Join the process group, if there is one, and return this rank's device. It may be called repeatedly."""
    global host_group
    device = get_local_device()
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True
    else:
        configure_malloc()
    if world_size > 1 and not dist.is_initialized():
        if rank >= world_size or not (os.environ.get("MASTER_ADDR") and os.environ.get("MASTER_PORT")):
            raise UserError(f"RANK={rank} and WORLD_SIZE={world_size} were not set by torchrun: use it, or unset them")
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
        try:  # ranks wait on this group during caching, decoding and writing, which can take hours
            host_group = dist.new_group(backend="gloo", timeout=timedelta(days=7))
        except RuntimeError as error:
            raise UserError(f"the ranks cannot connect: set GLOO_SOCKET_IFNAME to their network ({error})") from error
        atexit.register(dist.destroy_process_group, None if device.type == "cpu" else host_group)  # NCCL's may hang
    return device


def run_on_all_ranks[T](function: Callable[[], T]) -> list[T]:
    """Call `function` on every rank and return all results. If it raises on one rank, every rank raises."""
    if world_size == 1:
        return [function()]
    results: list[Any] = [None] * world_size
    try:
        result = function()
    except Exception as error:
        message = describe_user_error(error) or f"rank {rank} failed with {error!r}"
        dist.all_gather_object(results, UserError(message), group=host_group)
        raise
    dist.all_gather_object(results, result, group=host_group)
    for other_result in results:
        if isinstance(other_result, UserError):
            raise other_result
    return results


def run_on_rank_zero[T](function: Callable[[], T]) -> T:
    """Call `function` on rank 0, and return its result or raise its error on every rank."""
    results: list[Any] = run_on_all_ranks(lambda: function() if rank == 0 else None)
    return results[0]


def all_reduce_max(value: int) -> int:
    if world_size == 1:
        return value
    tensor = torch.tensor(value)
    dist.all_reduce(tensor, dist.ReduceOp.MAX, group=host_group)
    return int(tensor)


def all_reduce_sum(tensor: torch.Tensor) -> torch.Tensor:
    """Sum a CPU tensor over the ranks, in place."""
    if world_size > 1:
        dist.all_reduce(tensor, group=host_group)
    return tensor


def prefetch_map[A, T](
    function: Callable[[A], T], items: Iterable[A], worker_count: int, depth: int = 16
) -> Iterator[T]:
    """map(function, items), with `depth` items in flight for each thread. Pillow and NumPy release the GIL."""
    if not worker_count:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(worker_count) as pool:
        queue: deque[Future[T]] = deque()
        for item in items:
            queue.append(pool.submit(function, item))
            if len(queue) > depth * worker_count:
                yield queue.popleft().result()
        while queue:
            yield queue.popleft().result()


def copy_to_device(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Copy without synchronizing, which on a GPU requires pinned memory."""
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)


def seed_torch(*key: int) -> None:
    seed = int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0])
    torch.default_generator.manual_seed(seed)  # torch.manual_seed also queues a call for every absent device type
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed(seed)


def print_on_rank_zero(message: str) -> None:
    """Print one line. Control characters in it, as in a class name, are escaped."""
    if rank == 0:
        with suppress(OSError):  # a closed terminal must not prevent a save
            print(escape_control_characters(message), flush=True)
