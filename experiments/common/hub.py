"""Pretrained models on the Hub or in a local directory."""

import json
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from support.cli import UserError, import_optional
from support.config import RunConfig
from support.filesystem import compute_digest
from support.model_spec import Weights

WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"


def map_weights(directory: Path) -> Weights:
    """Memory-map the weights, so that they are read on first access and a machine's ranks share the pages."""
    index_path = directory / f"{WEIGHTS_FILE}.index.json"
    try:
        weight_map = json.loads(index_path.read_text())["weight_map"] if index_path.exists() else {"": WEIGHTS_FILE}
        return {key: value for file in set(weight_map.values()) for key, value in load_file(directory / file).items()}
    except (SafetensorError, OSError, ValueError) as error:
        raise UserError(f"the weights in {directory} are missing or corrupt: {error}") from error


def build_empty_model(directory: Path, class_name: str | None = None) -> Any:
    """Build the model of config.json with its parameters on the meta device. It must be a `class_name`, if given."""
    diffusers = import_optional("diffusers", "hosts")
    config = diffusers.AutoModel.load_config(directory)
    if class_name and config.get("_class_name") != class_name:
        raise UserError(f"{directory} holds the class {config.get('_class_name')}, expected {class_name}")
    with import_optional("accelerate", "hosts").init_empty_weights():
        return getattr(diffusers, config["_class_name"]).from_config(config)


def compare_by_content(config: RunConfig, key: str, model: nn.Module) -> dict[str, str]:
    """Make a resumed run compare the frozen `model`'s weights, not the flag `key`. Return the entries for metadata."""
    flags, name = vars(config.args), vars(config.args)[key]
    if not config.resumed or f"{key}_digest" in config.resumed.config:  # format 1 may have the name only
        del flags[key]
    flags[f"{key}_digest"] = compute_digest(sorted(p.flatten()[:4].tolist() for p in model.parameters()))
    return {key: str(Path(name).resolve()) if Path(name).is_dir() else name}
