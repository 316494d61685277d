"""Checkpoint files and ema.safetensors: finding, reading and writing them (docs/formats.md)."""

import argparse
import json
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from models import MODELS
from support import distributed
from support.cli import UserError, format_truncated_list
from support.filesystem import open_atomic
from support.model_spec import Checkpoint, ModelSpec, Weights, build_model
from support.parallelize import replace_buffer
from support.pretrained import LOSS_HEAD, convert_sit_checkpoint, download_checkpoint

FORMAT = 1
EMA_FILE = "ema.safetensors"
BUFFER_PREFIX = "non_persistent."
REDACTED_PATH = "(a local folder)"
LOCAL_PATH_KEYS = ("val_path", "results_dir", "cache_dir", "inherited")


def list_checkpoints(directory: Path) -> list[Path]:
    """Return the files named STEP.pt, oldest first."""
    paths = [path for path in directory.glob("*.pt") if re.fullmatch(r"[0-9]+", path.stem)]
    return sorted(paths, key=lambda path: int(path.stem))


def find_checkpoint(name: str | Path) -> Path:
    """Resolve a file, a run's directory (to its latest checkpoint), a file on the Hub, or a released model's name."""
    path = Path(os.path.expanduser(name))
    if not path.is_dir():
        return path if path.exists() else download_checkpoint(str(name), EMA_FILE)
    if paths := list_checkpoints(path / "checkpoints") or list_checkpoints(path) or list(path.glob(EMA_FILE)):
        return paths[-1]
    if others := sorted(str(file) for file in path.iterdir() if file.suffix in (".safetensors", ".bin", ".pt")):
        raise UserError(
            f"{path} is not a run's directory: pass its weights file, one of {format_truncated_list(others)}"
        )
    raise UserError(f"{path} has no checkpoints yet")


def is_valid_checkpoint(path: Path) -> bool:
    """Verify the CRC of every tensor in the zip, which torch.load does not do."""
    with open(path, "rb") as file, suppress(Exception), zipfile.ZipFile(file) as archive:  # zipfile raises many types
        return not any(member.CRC for member in archive.infolist()) or archive.testzip() is None
    return False


def verify_checkpoint(path: Path) -> Path:
    if path.suffix == ".safetensors" or is_valid_checkpoint(path):
        return path
    paths = list_checkpoints(path.parent)
    earlier_paths = paths[: paths.index(path)] if path in paths else []
    message = f"checkpoint {path} is corrupt, truncated or not a PyTorch file"
    if valid_path := next(filter(is_valid_checkpoint, reversed(earlier_paths)), None):
        message += f". The latest valid one is {valid_path}: pass that, or move the later ones away to resume from it"
    raise UserError(message)


def resolve_checkpoint_path(name: str | Path) -> Path:
    """Find and verify the file on rank 0 only, so that all ranks read the same one while its run saves others."""
    if not torch.distributed.is_initialized() or distributed.host_group is None:  # inside a user's own program
        return verify_checkpoint(find_checkpoint(name))
    path = distributed.run_on_rank_zero(lambda: verify_checkpoint(find_checkpoint(name)))
    return path if path.exists() else find_checkpoint(name)  # another node has its own download cache


def load_tensors(path: Path) -> Any:
    """Memory-map the file without running code from it. SiT stores a Namespace, the only class that is allowed."""
    if path.suffix == ".safetensors":
        return read_safetensors(path)
    try:
        with torch.serialization.safe_globals([argparse.Namespace]):
            can_map = str(path).encode(errors="replace").decode() == str(path)  # torch maps only UTF-8 paths
            return torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # the unpickler raises many types
        raise UserError(
            f"cannot read checkpoint {path}: it is not a PyTorch file, or it holds objects other than tensors and "
            "plain values, which are never loaded"
        ) from error


def read_checkpoint(
    path: Path, model_name: str | None = None, convert: Callable[..., Checkpoint] = convert_sit_checkpoint
) -> Checkpoint:
    """Read a verified file. convert(contents, path, model_name) handles another codebase's."""
    contents = load_tensors(path)
    if not isinstance(contents, dict) or "format" not in contents:
        return convert(contents, path, model_name)
    if contents["format"] != FORMAT:
        raise UserError(f"{path} has format {contents['format']}, and this version reads {FORMAT}: upgrade bimixflow")
    if missing_keys := {"step", "config", "ema"} - contents.keys():
        raise UserError(f"{path} is not a complete checkpoint: it lacks {', '.join(sorted(missing_keys))}")
    optional = {key: contents[key] for key in ("model", "opt", "buffers") if key in contents}
    config = contents["config"]
    ema = {key.replace("_orig_mod.", ""): value for key, value in contents["ema"].items()}  # torch.compile's prefix
    return Checkpoint(contents["step"], ModelSpec.from_config(config), ema, config, **optional)


def write_checkpoint(path: Path, contents: dict[str, Any]) -> None:
    path.parent.mkdir(exist_ok=True)
    with open_atomic(path) as file:
        try:
            torch.save(contents, file)
        except RuntimeError as error:  # how torch's writer reports a full disk
            raise OSError(str(error.__context__ or error)) from error


# ---------------------------------------------------------------------------------------------------------------------
# ema.safetensors


def compute_checksum(weights: Weights) -> int:
    crc = 0
    for key in sorted(weights):
        crc = zlib.crc32(weights[key].detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data, crc)
    return crc


def redact_local_paths(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `config` as it may appear in a file that is shared."""

    def is_local_path(value: object) -> bool:
        has_separator = isinstance(value, str) and os.sep in value and value not in MODELS
        return has_separator and (os.path.isabs(str(value)) or os.path.exists(str(value)))

    return {key: REDACTED_PATH if is_local_path(value) else value for key, value in config.items()}


def write_safetensors(path: Path, step: int, config: dict[str, Any], ema: Weights, buffers: Weights) -> None:
    public_config = redact_local_paths({key: value for key, value in config.items() if key not in LOCAL_PATH_KEYS})
    public_config["init_from"] = config["init_from"] and REDACTED_PATH
    if public_config["data_path"] == REDACTED_PATH:  # a name such as cifar10 is retained
        del public_config["data_path"]
    tensors = ema | {BUFFER_PREFIX + key: value for key, value in buffers.items()}
    tensors = {key: value.clone(memory_format=torch.contiguous_format) for key, value in tensors.items()}  # untied
    metadata = {"format": FORMAT, "step": step, "config": public_config, "crc32": compute_checksum(tensors)}
    with open_atomic(path) as file:
        file.write(safetensors.torch.save(tensors, {"format": "pt", "bimixflow": json.dumps(metadata)}))


def read_safetensors_step(path: Path) -> int | None:
    with suppress(OSError, SafetensorError, ValueError, KeyError, TypeError), safe_open(path, "pt") as file:
        return json.loads(file.metadata()["bimixflow"])["step"]
    return None


def read_safetensors(path: Path) -> dict[str, Any]:
    """Return a checkpoint's contents without `model` and `opt` or, for another codebase's file, the bare weights."""
    try:
        with safe_open(path, "pt") as file:
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
            metadata = json.loads((file.metadata() or {}).get("bimixflow", "{}"))
    except (SafetensorError, ValueError, OSError) as error:
        raise UserError(f"checkpoint {path} is corrupt, truncated or unreadable ({error})") from error
    if not metadata:
        return tensors
    was_halved = any(tensor.itemsize == 2 for tensor in tensors.values())  # by the user, after the checksum
    if not was_halved and compute_checksum(tensors) != metadata.get("crc32"):
        raise UserError(f"checkpoint {path} is corrupt: its weights do not match their checksum")
    buffer_keys = [key for key in tensors if key.startswith(BUFFER_PREFIX)]
    buffers = {key.removeprefix(BUFFER_PREFIX): tensors.pop(key) for key in buffer_keys}
    return metadata | {"ema": tensors, "buffers": buffers}


# ---------------------------------------------------------------------------------------------------------------------
# From weights to a network


def load_state_dict(model: nn.Module, weights: Weights, buffers: Weights | None = None, assign: bool = False) -> None:
    """`weights` must match `model` exactly, except for a head that only a training loss reads."""
    model_keys = {key.replace("_orig_mod.", ""): key for key in model.state_dict()}
    weights = {
        model_keys.get(key, key): value
        for key, value in weights.items()
        if key in model_keys or not key.startswith(LOSS_HEAD)
    }
    saved_tensors = weights | (buffers or {})
    for key, buffer in list(model.named_buffers()):  # a network may have resized a buffer in its forward pass
        if key in saved_tensors and (key not in weights or saved_tensors[key].shape != buffer.shape):
            replace_buffer(model, key, saved_tensors[key].to(buffer.device, copy=True))
    try:
        model.load_state_dict(weights, assign=assign)
    except RuntimeError as error:
        raise UserError(f"the weights do not fit the network: {' '.join(str(error).split())[:400]}") from error


def build_uninitialized(build: Callable[[], nn.Module]) -> nn.Module:
    """Skip the random initialization, which takes seconds for XL/2, if a state dict has all of the tensors."""
    with suppress(Exception), torch.device("meta"):  # a constructor may need real values
        model = build()
        tensors = [leaf for module in model.modules() for leaf in tree_leaves(vars(module)) if isinstance(leaf, Tensor)]
        if sorted(map(id, tensors)) == sorted(set(map(id, model.state_dict(keep_vars=True).values()))):  # none is tied
            return model.to_empty(device="cpu")
    with torch.random.fork_rng(devices=[]):
        return build()


class NetworkWrapper(nn.Module):
    """Carries restore_model()'s attributes for a network that already uses one of their names."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.network(*args, **kwargs)


def restore_model(checkpoint: Checkpoint, build: Callable[[ModelSpec], nn.Module] = build_model) -> Any:
    """Return a copy of the EMA network in eval mode, with the attributes `spec`, `step` and `flags` (the config)."""
    model: Any = build_uninitialized(lambda: build(checkpoint.spec))
    load_state_dict(model, checkpoint.ema, checkpoint.buffers)
    if any(hasattr(model, name) for name in ("spec", "step", "flags")):
        model = NetworkWrapper(model)
    model.spec = checkpoint.spec
    model.step = checkpoint.step
    model.flags = checkpoint.config | checkpoint.spec.to_config()
    return model.eval()
