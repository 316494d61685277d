"""RAE's autoencoder: DINOv2's tokens, and a decoder that was trained on them."""

import math
from argparse import Namespace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from experiments.common.hub import build_empty_model, map_weights
from support import checkpoint
from support.cli import Parser, UserError, import_optional, parse_path
from support.data.vae import VAE
from support.model_spec import Checkpoint, DataSpec
from support.precision import autocast

# transformers has renamed DINOv2's attention layers since the autoencoder was released.
RENAMED_LAYERS = {"attention.query": "q_proj", "attention.key": "k_proj", "attention.value": "v_proj"}
RENAMED_LAYERS |= {"output.dense": "o_proj"}
UNUSED_KEYS = ("decoder.decoder_pos_embed", "encoder.layernorm.")  # diffusers computes the first; RAE drops the second


def normalize_key(key: str) -> str:
    for old, new in RENAMED_LAYERS.items() if key.startswith("encoder.") else ():
        key = key.replace(f".attention.{old}.", f".attention.{new}.")
    return key


class Autoencoder(VAE):
    """diffusers' AutoencoderRAE, whose images are in [0, 1]."""

    @cached_property
    def model(self) -> Any:
        import_optional("transformers", "hosts")
        directory = Path(self.name)
        try:
            if not directory.is_dir():
                download = import_optional("huggingface_hub", "hosts").snapshot_download
                directory = Path(download(self.name, allow_patterns=["*.json", "*.safetensors"]))
            # from_pretrained would leave a renamed layer without weights, or with random ones.
            model = build_empty_model(directory, "AutoencoderRAE")
            model_keys = {normalize_key(key): key for key in model.state_dict()}
            weights = {model_keys.get(normalize_key(key), key): value for key, value in map_weights(directory).items()}
            weights = {key: value.clone() for key, value in weights.items() if not key.startswith(UNUSED_KEYS)}
            checkpoint.load_state_dict(model, weights, assign=True)
        except (OSError, ValueError, UserError) as error:
            raise UserError(f"cannot load the autoencoder {self.name}: {error}") from error
        return model.float().to(self.device).eval().requires_grad_(False)

    def get_image_shape(self, space: DataSpec) -> tuple[int, ...]:
        return self.model.decoder_image_size, self.model.decoder_image_size, 3

    @torch.no_grad()
    def encode_pixels(self, pixels: Tensor) -> Tensor:
        """Colour or greyscale pixels in [-1, 1] -> latents, in float32 as in RAE's own code."""
        with autocast(self.device, "fp32"):
            return self.model.encode((pixels.expand(-1, 3, -1, -1) + 1) / 2).latent

    def decode_latents(self, x: Tensor, space: DataSpec) -> Tensor:
        with autocast(self.device, self.precision):
            return 2 * self.model.decode(x).sample.float() - 1


def add_autoencoder_flag[T: Parser](parser: T) -> T:
    default = "the checkpoint's, else the released one for the network's size"
    parser.flag("--autoencoder", f"a Hub name or a directory (default: {default})", type=parse_path)
    return parser


def load_autoencoder(args: Namespace, saved: Checkpoint, device: torch.device) -> Autoencoder:
    """Load --autoencoder, or its default for `saved`, and reject one of another latent shape."""
    space = saved.spec.space
    released_name = "nyu-visionx/RAE-dinov2-wReg-base-ViTXL-n08" + ("-i512" if space.input_size == 32 else "")
    name = args.autoencoder or saved.config.get("autoencoder") or released_name
    if name == checkpoint.REDACTED_PATH:
        raise UserError("the checkpoint does not record the path of its local autoencoder: pass --autoencoder")
    precision = getattr(args, "precision", "auto")
    autoencoder = Autoencoder(name, device, "tf32" if precision == "auto" else precision)
    grid_size = math.isqrt(autoencoder.model.num_patches)
    if (shape := (autoencoder.model.config.encoder_hidden_size, grid_size, grid_size)) != space.shape:
        raise UserError(f"the autoencoder {name} has latents of the shape {shape}, and the network takes {space.shape}")
    return autoencoder
