"""How a network is executed: compilation, CUDA graphs, activation checkpointing, DDP and FSDP2."""

import copy
import os
import shutil
import sysconfig
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from models import DiTBlock, Resample, UNetBlock
from support import distributed
from support.cli import UserError
from support.precision import HALF_DTYPES

MIN_COMPILED_CALLS = 5000  # network calls that repay the compilation


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the members of the outermost ModuleLists: the units of compilation, recomputation and sharding."""
    blocks = []
    for child in module.children():
        is_block = isinstance(module, nn.ModuleList) and type(child).forward is not nn.Module.forward
        blocks += [child] if is_block else find_blocks(child)
    return [block for block in dict.fromkeys(blocks) if list(block.parameters())]


def find_missing_compiler(device: torch.device) -> str | None:
    """Return what torch.compile lacks on this machine, if anything."""
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"the compiler {compiler}"
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        return "Python's headers (python3-dev)"
    if device.type == "cuda" and not (find_spec("triton") and torch.cuda.get_device_capability(device) >= (7, 0)):
        return "Triton, on a GPU of compute capability 7 or higher"
    return None


def should_compile(flag: bool | None, device: torch.device, call_count: float) -> bool:
    if flag is False or (flag is None and call_count < MIN_COMPILED_CALLS):
        return False
    missing = find_missing_compiler(device)
    if missing and flag:
        raise UserError(f"--compile needs {missing}: install it, or pass --no-compile")
    if missing:
        distributed.print_on_rank_zero(f"running without torch.compile, which is slower: install {missing}")
    return not missing


def compile_blocks(blocks: Iterable[nn.Module], cuda_graphs: bool = False) -> None:
    """Compile in place, so that parameter names stay. Blocks of one shape share one graph, which compiles faster."""
    # A U-Net has many block shapes. DDP already overlaps communication between blocks, and need not split them.
    with_dynamo_config = partial(torch._dynamo.config.patch, recompile_limit=64, optimize_ddp=False)
    for block in blocks:
        options: Any = {"triton.cudagraphs": cuda_graphs}
        if next(block.parameters()).is_cpu:  # inductor would restore the slow fused attention, and slow down dropout
            options = {"pattern_matcher": False, "fallback_random": True}
        block.forward = with_dynamo_config()(torch.compile(block.forward, dynamic=False, options=options))


def copy_for_inference(model: nn.Module, precision: str, is_compiled: bool) -> Any:
    """Return a frozen copy in eval mode that shares the parameters' storage, and leave `model` unchanged."""
    memo = {id(parameter): nn.Parameter(parameter.detach(), requires_grad=False) for parameter in model.parameters()}
    model = copy.deepcopy(model, memo).eval()
    blocks = find_blocks(model)
    for block in blocks:
        if isinstance(block, DiTBlock | UNetBlock | Resample) and precision in HALF_DTYPES:
            for layer in block.modules():  # cast once, where autocast would cast at every call
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.to(HALF_DTYPES[precision])
    if is_compiled:
        compile_blocks(blocks)
    return model


def replace_buffer(model: nn.Module, name: str, value: Tensor) -> None:
    """`value` may have another shape. A non-persistent buffer stays non-persistent."""
    module_name, _, attribute = name.rpartition(".")
    setattr(model.get_submodule(module_name), attribute, value)


def copy_buffers(source: nn.Module, target: nn.Module) -> None:
    """A network may allocate, resize or replace a buffer in its forward pass, so each is cloned."""
    for name, buffer in source.named_buffers(remove_duplicate=False):
        replace_buffer(target, name, buffer.detach().clone())


def has_unused_parameters(model: nn.Module, inputs: tuple[Tensor, ...]) -> bool:
    """Return whether model(*inputs) leaves a trainable parameter without a gradient, as it does an extra head."""
    model = copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})  # with its own buffers
    total: Any = sum(output.sum() for output in tree_leaves(model(*inputs)))
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return any(gradient is None for gradient in torch.autograd.grad(total, parameters, allow_unused=True))


def enable_recomputation(model: nn.Module) -> None:
    for block in find_blocks(model):
        block.forward = partial(checkpoint, block.forward, use_reentrant=False)


def wrap_ddp(model: nn.Module, find_unused_parameters: bool = False) -> nn.Module:
    # A 1×1 kernel is the same in both memory formats, so this warning is spurious.
    warnings.filterwarnings("ignore", r"(?s)Grad strides do not match.*sizes\(\) = \[\d+, \d+, 1, 1\]")
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # torch 2.11 has only broadcast_buffers
        return DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False, find_unused_parameters=find_unused_parameters
        )


def shard_model(
    model: nn.Module, device: torch.device, precision: str, materialize: Callable[[nn.Module], None] = lambda _: None
) -> None:
    """Apply FSDP in place. materialize(module) loads a block that is still on disk, just before it is sharded."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    if scalars := [name for name, parameter in model.named_parameters() if not parameter.ndim]:
        raise UserError(f"--fsdp cannot shard the scalar parameter {scalars[0]}: give it the shape (1,)")
    mesh = init_device_mesh(device.type, (distributed.world_size,))
    use_counts = Counter(id(parameter) for _, parameter in model.named_parameters(remove_duplicate=False))
    # A parameter that is tied across blocks is sharded with the root module.
    blocks = [block for block in find_blocks(model) if all(use_counts[id(p)] == 1 for p in block.parameters())]
    for module in *blocks, model:
        materialize(module)
        # Blocks are gathered in 16 bits, since autocast's own copies would stay unsharded until the backward pass.
        # Batch norm needs its parameters in the type of its buffers.
        dtype = None if module is model or list(module.buffers()) else HALF_DTYPES.get(precision)
        policy = MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False)
        fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)


def get_full_tensor(tensor: Any) -> Any:
    """Gather a tensor that FSDP may have sharded. Every rank must call this."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def shard_like(full_tensor: Tensor, parameter: Any) -> Tensor:
    """Return a copy of `full_tensor` with the device and the sharding of `parameter`."""
    full_tensor = full_tensor.to(parameter.device, copy=True)
    if not hasattr(parameter, "device_mesh"):
        return full_tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(full_tensor, parameter.device_mesh, parameter.placements, src_data_rank=None).clone()
