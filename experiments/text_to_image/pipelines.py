"""What differs between SD 3.5 and Qwen-Image: their latents, their text embeddings and their transformers' inputs."""

import hashlib
import math
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.cli import UserError, import_optional
from support.data.labels import parse_json_object
from support.data.vae import VAE, normalize_images
from support.model_spec import DataSpec, Size, get_dimensions, get_size
from support.precision import autocast

TextInputs = dict[str, Tensor]  # a transformer's keyword arguments for a batch of captions


def read_json(path: Path) -> dict[str, Any]:
    return parse_json_object(path.read_bytes(), str(path))


def hash_directories(directories: Iterable[Path]) -> str:
    """Hash 256 blocks of each file, wherever it is stored. Variants, such as .fp16.safetensors, are never loaded."""
    digest = hashlib.sha256()
    for path in sorted(path for directory in directories for path in directory.glob("[!.]*")):
        if path.is_file() and len(path.suffixes) == 1:
            with open(path, "rb") as file:
                for offset in range(0, path.stat().st_size, max(4096, path.stat().st_size // 256)):
                    file.seek(offset)
                    digest.update(file.read(4096))
    return digest.hexdigest()[:16]


class SD3:
    """A caption's cache row is its token embeddings, and a last vector that starts with the pooled embedding."""

    pipeline_class = "StableDiffusion3Pipeline"
    vae_class = VAE
    guidance_argument = "guidance_scale"
    empty_caption = ""
    unused_layers: tuple[str, ...] = ()  # of the last block: they get no gradient, and DDP would wait for it

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.transformer_config = read_json(directory / "transformer/config.json")
        components = [directory / name for name in read_json(directory / "model_index.json")]
        self.fingerprint = hash_directories(components)
        self.text_fingerprint = hash_directories(path for path in components if path.name.startswith(("text", "token")))

    def load_pipeline(self, device: torch.device, transformer_directory: Path | None = None, **components: Any) -> Any:
        """Load the stock pipeline, without the components that are given as None."""
        diffusers = import_optional("diffusers", "hosts")
        options = {"dtype": torch.bfloat16 if device.type == "cuda" else torch.float32, "use_safetensors": True}
        if transformer_directory:
            components["transformer"] = diffusers.AutoModel.from_pretrained(str(transformer_directory), **options)
        return diffusers.DiffusionPipeline.from_pretrained(self.directory, **options, **components).to(device)

    def embed_caption(self, pipeline: Any, caption: str, max_tokens: int) -> Tensor:
        options = {"do_classifier_free_guidance": False, "max_sequence_length": max_tokens}
        tokens, _, pooled, _ = pipeline.encode_prompt(caption, None, None, **options)
        return torch.cat([tokens[0], F.pad(pooled, (0, tokens.shape[-1] - pooled.shape[-1]))])

    def unpack_rows(self, rows: Tensor) -> TextInputs:
        pooled = rows[:, -1, : self.transformer_config["pooled_projection_dim"]]
        return {"encoder_hidden_states": rows[:, :-1], "pooled_projections": pooled}

    def compute_time_shift(self, space: DataSpec) -> float:
        """Return the scheduler's time shift for latents of this size."""
        scheduler_class = import_optional("diffusers", "hosts").FlowMatchEulerDiscreteScheduler
        config = scheduler_class.from_pretrained(self.directory / "scheduler").config
        slope = (config.max_shift - config.base_shift) / (config.max_image_seq_len - config.base_image_seq_len)
        log_shift = config.base_shift + slope * (math.prod(space.shape[1:]) / 4 - config.base_image_seq_len)
        return math.exp(log_shift) if config.use_dynamic_shifting else config.shift

    def predict_velocity(self, net: nn.Module, x: Tensor, t: Tensor, text: TextInputs) -> Tensor:
        """Both models count time from data to noise, so they receive 1 - t and their output is negated."""
        return -net(hidden_states=x, timestep=1000 * (1 - t), **text, return_dict=False)[0]


class QwenVAE(VAE):
    """A video autoencoder, applied to one frame. Each channel has its own mean and standard deviation."""

    @cached_property
    def model(self) -> Any:
        model_class = import_optional("diffusers", "hosts").AutoencoderKLQwenImage
        return model_class.from_pretrained(self.name, use_safetensors=True).to(self.device)

    def describe(self, image_size: Size) -> DataSpec:
        factor = 2 ** len(self.model.config.temperal_downsample)
        input_size = get_size([side // factor for side in get_dimensions(image_size)])
        return DataSpec(image_size, input_size, self.model.config.z_dim, self.name)

    @torch.no_grad()
    def encode(self, images: Tensor, space: DataSpec) -> Tensor:
        x = normalize_images(images).expand(-1, 3, -1, -1)
        with autocast(self.device, self.precision):
            posterior = self.model.encode(x[:, :, None]).latent_dist
        mean, std = (x.new_tensor(self.model.config[key]).view(-1, 1, 1) for key in ("latents_mean", "latents_std"))
        return torch.stack([posterior.mean[:, :, 0] - mean, posterior.std[:, :, 0].float()], dim=1) / std


class QwenImage(SD3):
    """A caption's cache row is its zero-padded token embeddings, and a last vector that holds the token count."""

    pipeline_class = "QwenImagePipeline"
    vae_class = QwenVAE
    guidance_argument = "true_cfg_scale"
    empty_caption = " "
    unused_layers = ("attn.to_add_out", "txt_mlp")

    def embed_caption(self, pipeline: Any, caption: str, max_tokens: int) -> Tensor:
        tokens = pipeline.encode_prompt(caption or self.empty_caption, max_sequence_length=max_tokens)[0][0].float()
        return torch.cat([F.pad(tokens, (0, 0, 0, max_tokens - len(tokens))), torch.full_like(tokens[:1], len(tokens))])

    def unpack_rows(self, rows: Tensor) -> TextInputs:
        """Pass a mask only if a caption is padded: with one, the transformer synchronizes with the device."""
        mask = torch.arange(int(rows[:, -1, 0].max())) < rows[:, -1, :1]
        text = {"encoder_hidden_states": rows[:, : mask.shape[1]]}
        return text if mask.all() else text | {"encoder_hidden_states_mask": mask}

    def predict_velocity(self, net: nn.Module, x: Tensor, t: Tensor, text: TextInputs) -> Tensor:
        patches = F.pixel_unshuffle(x, 2)
        shapes = [[(1, *patches.shape[2:])]] * len(x)
        output = net(hidden_states=patches.flatten(2).mT, timestep=1 - t, img_shapes=shapes, **text, return_dict=False)
        return -F.pixel_shuffle(output[0].mT.reshape_as(patches), 2)


def open_base_model(name: str) -> SD3:
    """`name` is a diffusers directory, or a Hub name, which is downloaded."""
    directory = Path(name)
    if not directory.is_dir():
        pipeline_class = import_optional("diffusers", "hosts").DiffusionPipeline
        try:
            directory = Path(pipeline_class.download(name, use_safetensors=True))
        except (OSError, ValueError) as error:
            raise UserError(
                f"--pipeline {name} is not a directory and cannot be downloaded. If the model is gated, as SD 3.5 is, "
                f"accept its licence at https://huggingface.co/{name} and run hf auth login ({str(error)[:100]})"
            ) from error
    class_name = read_json(directory / "model_index.json").get("_class_name")
    model_types = {model_type.pipeline_class: model_type for model_type in (SD3, QwenImage)}
    if class_name not in model_types:
        raise UserError(f"--pipeline {name} is a {class_name}, expected {' or '.join(model_types)}")
    return model_types[class_name](directory.resolve())
