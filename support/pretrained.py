"""Weights from elsewhere: downloads, the official SiT and REPA files, and the start of a run from --init-from."""

import math
import re
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

from models import SIZES, compute_sinusoid_angles
from support.cli import UserError, format_truncated_list
from support.distributed import print_on_rank_zero
from support.filesystem import download_file
from support.model_spec import Checkpoint, DataSpec, ModelSpec, Weights

RELEASED_URLS = {
    "SiT-XL-2-256x256.pt": "https://www.dl.dropboxusercontent.com/scl/fi/as9oeomcbub47de5g4be0/SiT-XL-2-256.pt"
    "?rlkey=uxzxmpicu46coq3msb17b9ofa&dl=0"
}
HUB_PATTERN = re.compile(
    r"(?:hf://|https://huggingface\.co/)([\w.-]+/[\w.-]+)(?:(?:@|/blob/|/resolve/)([^/]+))?(?:/([^?]*))?(?:\?.*)?"
)
PATH_TYPES = {"Linear": "Linear", "GVP": "GVP", "linear": "Linear", "cosine": "GVP"}  # SiT's names, then REPA's
LOSS_HEAD = "projectors."  # the prefix of the layers that only an alignment loss reads
LABEL_KEY = "y_embedder.embedding_table.weight"
OUTPUT_KEYS = ("final_layer.linear.weight", "final_layer.linear.bias")


def download_checkpoint(name: str, default_file: str) -> Path:
    """Download a released model by name, hf://OWNER/REPO[@REVISION][/FILE], or a huggingface.co URL."""
    if name in RELEASED_URLS:
        return download_file(RELEASED_URLS[name], name)
    if not (match := HUB_PATTERN.fullmatch(name)):
        raise UserError(f"checkpoint {name} does not exist")
    from huggingface_hub import hf_hub_download

    repository, revision, file = match.groups()
    try:
        return Path(hf_hub_download(repository, file or default_file, revision=revision))
    except Exception as error:  # the client raises many exception types
        raise UserError(f"cannot download {name}: {' '.join(str(error).split())[:300]}") from error


def extract_weights(contents: Any) -> Weights:
    """Return the EMA if the file has one, without the prefixes that DDP and torch.compile add to keys."""
    weights = contents.get("ema", contents.get("model", contents)) if isinstance(contents, dict) else None
    if not isinstance(weights, dict):
        return {}
    tensors = {str(key).replace("_orig_mod.", ""): value for key, value in weights.items() if torch.is_tensor(value)}
    return {key.removeprefix("module."): value.float() for key, value in tensors.items()}


def convert_sit_checkpoint(contents: Any, path: Path, model_name: str | None = None) -> Checkpoint:
    """Convert a SiT or REPA file, bare or from its train.py. `model_name` is what the user says that it holds."""
    weights = extract_weights(contents)
    missing_keys = {"pos_embed", "x_embedder.proj.weight", LABEL_KEY, *OUTPUT_KEYS} - weights.keys()
    if missing_keys or "t_embedder.W" in weights:  # the latter is RAE's
        raise UserError(f"{path} is not a bimixflow, SiT or REPA checkpoint")
    if "b_embedder.weight" in weights:
        raise UserError(f"{path} has bimixflow weights without their configuration: use the run's ema.safetensors")
    flags = contents.get("args") or {}
    flags = vars(flags) if isinstance(flags, Namespace) else flags
    prediction = flags.get("prediction", "v")
    path_type = flags.get("path_type", "Linear")
    if prediction not in ("velocity", "v") or path_type not in PATH_TYPES:
        raise UserError(f"{path} predicts {prediction} on the {path_type} path; expected velocity on Linear or GVP")

    hidden_size, channels, patch_size, _ = weights["x_embedder.proj.weight"].shape
    size = next((name for name, dimensions in SIZES.items() if dimensions[0] == hidden_size), None)
    if size is None or channels != 4 or patch_size not in (1, 2, 4, 8, 16):
        raise UserError(f"{path} is not a standard SiT: width {hidden_size}, patch {patch_size}, {channels} channels")
    name = f"SiT-{size}/{patch_size}"
    # DiT's files have the same keys, but DiT trains the variance outputs, which SiT leaves at 0.
    variance_weights = weights[OUTPUT_KEYS[0]].unflatten(0, (patch_size**2, -1))[:, channels:]
    is_declared_sit = path.name in RELEASED_URLS or (model_name or "").startswith("SiT")
    if ("path_type" not in flags) if flags else re.match(r"DiT-XL-2-\d+x\d+", path.name):
        raise UserError(f"{path} is a DiT diffusion model, which predicts noise; flow matching needs SiT's weights")
    if variance_weights.any() and not flags and not is_declared_sit:
        raise UserError(f"{path} looks like DiT, which predicts noise. If it is SiT, add --model {name}")
    for key in OUTPUT_KEYS:
        weights[key] = weights[key].unflatten(0, (patch_size**2, -1))[:, :channels].flatten(0, 1)
    if "encoder_depth" in flags or any(key.startswith(LOSS_HEAD) for key in weights):
        weights = convert_repa_weights(weights)

    input_size = patch_size * math.isqrt(weights["pos_embed"].shape[1])
    space = DataSpec(8 * input_size, input_size, channels, flags.get("vae", "ema"), vae_scale=0.18215)
    spec = ModelSpec(name, space, len(weights[LABEL_KEY]) - 1, None, path_type=PATH_TYPES[path_type])
    return Checkpoint(step=0, spec=spec, ema=weights)


def convert_repa_weights(weights: Weights) -> Weights:
    """REPA takes 1 - t and returns the negated velocity. Both changes are linear, so the weights can absorb them."""
    weights = {re.sub(r"^decoder_blocks\.(\d+)", lambda m: f"blocks.{int(m[1]) + 8}", k): v for k, v in weights.items()}
    on_cos, on_sin = weights["t_embedder.mlp.0.weight"].chunk(2, dim=1)
    w = compute_sinusoid_angles(torch.ones(1), on_cos.shape[1])  # expand cos(w - wt) and sin(w - wt)
    first_layer = torch.cat([on_cos * w.cos() + on_sin * w.sin(), on_cos * w.sin() - on_sin * w.cos()], dim=1)
    return weights | {key: -weights[key] for key in OUTPUT_KEYS} | {"t_embedder.mlp.0.weight": first_layer}


def check_parent(parent: Checkpoint, spec: ModelSpec) -> None:
    """Reject a parent whose output has another meaning than this run's."""
    parent_spec = parent.spec
    if parent_spec.host not in (None, spec.host):
        raise UserError(f"--init-from belongs to python -m experiments.{parent_spec.host}")
    if parent_spec.has_custom_drift and not spec.has_custom_drift:
        raise UserError(
            f"--init-from was trained by {parent.config['method']}.py, which defines compute_drift, so its output may "
            "not be a velocity: post-train it with a method file that defines compute_drift too"
        )
    if parent_spec.path_type == "GVP" and spec.path_type != "GVP":
        raise UserError("--init-from is on the GVP path, and this run is on the Linear path")
    if "v" not in parent_spec.flows and spec.flows == ["v"] and not spec.has_custom_drift:
        raise UserError("--init-from never learned the velocity, which is all that this run trains")


def match_classes(parent: ModelSpec, spec: ModelSpec) -> list[int]:
    """Return the parent's index of each class, or -1 for a new one. Without names, equal counts match by index."""
    if parent.num_classes == spec.num_classes and parent.classes in (None, spec.classes):
        return list(range(spec.num_classes))
    index_by_name = {name: index for index, name in enumerate(parent.classes or [])}
    indices = [index_by_name.get(name, -1) for name in spec.classes or []]
    if indices:
        print_on_rank_zero(f"{indices.count(-1)} of the {len(indices)} classes are new to --init-from")
    return indices


def load_pretrained_weights(parent: Checkpoint, model: Any, spec: ModelSpec) -> None:
    """Copy the parent's EMA weights into the layers of the same names, and report the others."""
    check_parent(parent, spec)
    weights = parent.ema
    if hasattr(model, "adapt_weights"):
        weights = model.adapt_weights(weights, match_classes(parent.spec, spec))
    elif parent.spec.classes not in (None, spec.classes):
        print_on_rank_zero("--init-from has other classes: this network keeps their weights by index")

    parameters = dict(model.named_parameters(remove_duplicate=False))
    tensors = parameters | dict(model.named_buffers(remove_duplicate=False))
    if not parameters.keys() & weights.keys():
        raise UserError(f"--init-from holds a {parent.spec.model}, which has no layer of this run's {spec.model}")
    for key, value in (weights | parent.buffers).items():
        if key in tensors and tensors[key].shape == value.shape:
            tensors[key].detach().copy_(value)
        elif key in parameters:  # a buffer of another shape depends on the input size, and keeps its initial value
            raise UserError(
                f"{key} has the shape {tuple(value.shape)} in --init-from, a {parent.spec.describe()}, and "
                f"{tuple(tensors[key].shape)} in this run's {spec.describe()}"
            )
    for description, keys in ("new", parameters.keys() - weights.keys()), ("unused", weights.keys() - tensors.keys()):
        if layers := sorted({key.rpartition(".")[0] or key for key in keys}):
            print_on_rank_zero(f"--init-from: {description} layers: {format_truncated_list(layers, 12)}")
