"""Conversions between images and the network's space: a VAE's latents, or pixels in [-1, 1]."""

import hashlib
import json
import math
import re
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from support import distributed, parallelize
from support.cli import UserError, format_truncated_list, parse_path
from support.filesystem import compute_digest
from support.model_spec import DataSpec, Size, get_dimensions, get_size
from support.precision import HALF_DTYPES, autocast, resolve_precision

HUB_NAMES = {"ema": "stabilityai/sd-vae-ft-ema", "mse": "stabilityai/sd-vae-ft-mse"}
MIN_COMPILED_PIXELS = 15_000 * 256**2  # on a GPU, this much work repays 20 s of compilation


def resolve_vae_name(name: str) -> str:
    """Return a --vae value that holds in any working directory."""
    if name in HUB_NAMES or name == "none":
        return name
    path = Path(parse_path(name))
    for directory in path, path / "vae":  # a pipeline keeps its VAE in a subdirectory
        if (directory / "config.json").is_file():
            return str(directory.resolve())
    if re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not path.parent.exists():
        return name
    raise UserError(
        f"VAE {name} does not exist: --vae takes ema, mse, none, a Hub name or a directory with config.json"
    )


def broadcast_channels(value: float | list[float], like: Tensor) -> Tensor | float:
    return like.new_tensor(value).view(-1, 1, 1) if isinstance(value, list) else value


def normalize_images(images: Tensor) -> Tensor:
    """uint8 -> [-1, 1]"""
    return images / 127.5 - 1


def convert_to_uint8(x: Tensor, truncate: bool = False) -> np.ndarray:
    """(B, C, H, W) in [-1, 1] -> uint8 (B, H, W, C). DiT and SiT round to nearest; ADM, REPA and RAE truncate."""
    levels = 127.5 * (x.float() + 1) if truncate else 127.5 * x.float() + 128
    return levels.clamp(0, 255).to(torch.uint8).permute(0, 2, 3, 1).cpu().numpy()


class VAE:
    """diffusers' AutoencoderKL, or the identity for the name "none". The weights load on first use.

    Without `per_channel`, a config's latents_mean and latents_std are ignored, as a network may have been trained.
    """

    def __init__(self, name: str, device: torch.device, precision: str, per_channel: bool = True) -> None:
        self.name = name
        self.device = device
        self.precision = resolve_precision(precision, device, training=False, allow_bf16=True)
        self.per_channel = per_channel
        self.is_compiled = False

    def list_files(self) -> list[Path]:
        is_local = Path(self.name).is_absolute()
        return sorted(filter(Path.is_file, Path(self.name).iterdir())) if is_local else []

    def get_cache_key(self) -> list[object]:
        """Return everything that the latents depend on. It is a part of cache format 1."""
        if self.name == "none":
            return [self.name]
        files = self.list_files()
        key = [self.name, self.precision in HALF_DTYPES, *((file.name, file.stat().st_mtime_ns) for file in files)]
        try:
            config = json.loads(Path(self.name, "config.json").read_bytes()) if files else {}
        except ValueError as error:
            raise UserError(f"{self.name}/config.json is corrupt: {error}") from error
        is_per_channel = config.get("_class_name") == "AutoencoderKL" and self.has_channel_statistics(config)
        return [*key, "per channel"] if is_per_channel else key

    def compute_fingerprint(self) -> str:
        """Return a digest of a local VAE's weights, independent of their path and their mtime."""
        digests = []
        for path in self.list_files():
            if re.fullmatch(r"[^.]+\.safetensors", path.name):  # not variants, such as .fp16.safetensors
                with open(path, "rb") as file:
                    digests.append(hashlib.file_digest(file, "sha256").hexdigest())
        return compute_digest(digests)

    def has_channel_statistics(self, config: Mapping[str, Any]) -> bool:
        return self.per_channel and bool(config.get("latents_mean") or config.get("latents_std"))

    @cached_property
    def model(self) -> Any:
        from diffusers import AutoencoderKL

        name = HUB_NAMES.get(self.name, self.name)
        try:
            with warnings.catch_warnings(action="ignore"):  # about diffusers' own calls to the Hub
                config = AutoencoderKL.load_config(name)
                class_name = config.get("_class_name", "AutoencoderKL" if "latent_channels" in config else "unknown")
                if class_name != "AutoencoderKL":
                    raise UserError(f"--vae takes diffusers' AutoencoderKL, and the class of {name} is {class_name}")
                options = {"use_safetensors": True, "low_cpu_mem_usage": False, "output_loading_info": True}
                model, loading_info = AutoencoderKL.from_pretrained(name, **options)
        except (OSError, ValueError, RuntimeError) as error:
            reason = " ".join(str(error).split())[:300]
            raise UserError(f"cannot load VAE {self.name}; offline, pass a directory as --vae. {reason}") from error
        if missing_keys := loading_info["missing_keys"]:
            raise UserError(f"VAE {self.name} lacks the weights {format_truncated_list(sorted(missing_keys))}")
        if config.get("force_upcast") and self.precision == "fp16":  # it overflows in fp16
            self.precision = resolve_precision("auto", self.device, training=True).replace("fp16", "fp32")
        return torch.nn.Module.to(model.requires_grad_(False), self.device, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def get_downsampling_factor(self) -> int:
        return 2 ** (len(self.model.config.block_out_channels) - 1)

    def describe(self, image_size: Size) -> DataSpec:
        config = self.model.config
        factor = self.get_downsampling_factor()
        if any(side % factor for side in get_dimensions(image_size)):
            raise UserError(f"--image-size must be a multiple of {factor} for this VAE, got {image_size}")
        input_size = get_size([side // factor for side in get_dimensions(image_size)])
        channels = config.latent_channels
        scale, shift = config.scaling_factor, config.shift_factor or 0.0
        if self.has_channel_statistics(config):  # as in SDXL's pipeline: (z - mean) × scaling_factor / std
            scale = (scale / np.ravel(config.latents_std or [1.0] * channels)).tolist()
            shift = np.ravel(config.latents_mean or [shift] * channels).tolist()
            if not len(scale) == len(shift) == channels:
                raise UserError(f"VAE {self.name} needs {channels} values in latents_mean and in latents_std")
        return DataSpec(image_size, input_size, channels, self.name, scale, shift)

    def check(self, space: DataSpec) -> None:
        """Reject a VAE of another latent space than the network's, before any sampling."""
        if (self.name == "none") != (space.vae == "none"):
            raise UserError(f"--vae {self.name} cannot decode a model that was trained with --vae {space.vae}")
        if self.name != "none":
            actual, expected = ((s.shape, s.vae_scale, s.vae_shift) for s in (self.describe(space.image_size), space))
            if actual != expected:
                raise UserError(
                    f"--vae {self.name} has the latent shape, scale and shift {actual}; expected {expected}"
                )

    def compile_for(self, image_count: int, image_size: Size) -> None:
        """Compile the residual blocks, if encoding or decoding this many images repays it."""
        is_long_job = image_count * math.prod(get_dimensions(image_size)) >= MIN_COMPILED_PIXELS
        if self.name == "none" or self.device.type != "cuda" or self.is_compiled or not is_long_job:
            return
        if not parallelize.find_missing_compiler(self.device):
            parallelize.compile_blocks(m for m in self.model.modules() if type(m).__name__ == "ResnetBlock2D")
            self.is_compiled = True

    def get_image_shape(self, space: DataSpec) -> tuple[int, ...]:
        """Return (H, W, C) of a decoded image."""
        channels = space.in_channels if self.name == "none" else self.model.config.get("out_channels", 3)
        return *get_dimensions(space.image_size), channels

    def get_batch_size(self, image_size: Size) -> int:
        """Images in one call. On a CPU, few fit the cache."""
        return max(1, (32 if self.device.type == "cuda" else 1) * 256**2 // math.prod(get_dimensions(image_size)))

    def map_batches(self, function: Callable[[Tensor], Tensor], x: Tensor, image_size: Size) -> Tensor:
        batch_size = self.get_batch_size(image_size)
        padding = -len(x) % batch_size if self.is_compiled else 0  # a short last batch would compile again
        padded = torch.cat([x, x[:1].expand(padding, -1, -1, -1)]).contiguous(memory_format=torch.channels_last)
        with autocast(self.device, self.precision):
            return torch.cat([function(batch).float() for batch in padded.split(batch_size)])[: len(x)]

    @torch.no_grad()
    def encode(self, images: Tensor, space: DataSpec) -> Tensor:
        """uint8 (B, C, H, W) -> the scaled posterior's mean and standard deviation, (B, 2, c, h, w)."""
        channels = self.model.config.in_channels
        if channels == 1 and not (images == images[:, :1]).all():
            raise UserError(f"VAE {self.name} takes one channel, and the images are in colour")
        x = normalize_images(distributed.copy_to_device(images, self.device) if images.is_cpu else images)

        def encode_batch(batch: Tensor) -> Tensor:
            posterior = self.model.encode(batch).latent_dist
            return torch.stack([posterior.mean.float(), posterior.std.float()], dim=1)

        moments = self.map_batches(encode_batch, x[:, :channels].expand(-1, channels, -1, -1), space.image_size)
        moments[:, 0] -= broadcast_channels(space.vae_shift, x)
        return moments * broadcast_channels(space.vae_scale, x)

    @torch.no_grad()
    def decode(self, x: Tensor, space: DataSpec) -> Tensor:
        """The network's space -> unclipped images (B, C, H, W) in [-1, 1], or float arrays in the data's units."""
        if space.is_array:
            x = torch.from_numpy(space.destandardize(x.cpu().numpy()))
        elif self.name != "none":
            x = self.decode_latents(x, space)
        if not x.isfinite().all():
            raise UserError("the samples are not finite: the weights have diverged, or they need --precision tf32")
        return x

    def decode_latents(self, x: Tensor, space: DataSpec) -> Tensor:
        latents = x / broadcast_channels(space.vae_scale, x) + broadcast_channels(space.vae_shift, x)
        model = self.model  # loading it may change self.precision
        return self.map_batches(lambda batch: model.decode(batch).sample, latents, space.image_size)
