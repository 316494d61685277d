"""Feature extractors for evaluation. Each maps uint8 (B, 3, H, W) to float32 feature vectors.

The keys of the result are the suffixes of ADM's `mu` and `sigma` arrays: "" for FID, and "_s" for sFID.
"""

import hashlib
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from support.cli import UserError, import_optional
from support.filesystem import compute_digest, download_file

INCEPTION_FILE = "weights-inception-2015-12-05-6726825d.pth"
INCEPTION_URL = f"https://github.com/toshas/torch-fidelity/releases/download/v0.2.0/{INCEPTION_FILE}"
INCEPTION_SHA256 = "6726825d0af5f729cebd5821db510b11b1cfad8faad88a03f1befd49fb9129b2"
DINOV2 = "facebook/dinov2-large"


class Inception(nn.Module):
    """The 2015 Inception graph, with the layers that ADM's evaluator reads."""

    def __init__(self, weights: str | None) -> None:
        super().__init__()
        from torch_fidelity import FeatureExtractorInceptionV3

        path = Path(weights) if weights else download_file(INCEPTION_URL, INCEPTION_FILE, INCEPTION_SHA256)
        self.fingerprint = hashlib.sha256(path.read_bytes()).hexdigest()
        self.is_standard = self.fingerprint == INCEPTION_SHA256
        self.name = path.name
        self.feature_sizes = {"": 2048, "_s": 2023}
        try:
            torch.load(path, "cpu", weights_only=True)  # validate first: torch-fidelity unpickles arbitrary objects
            self.net = FeatureExtractorInceptionV3("inception-v3-compat", ["2048"], str(path))
        except Exception as error:  # the unpickler raises many exception types
            raise UserError(f"{path} is not a state dict of the FID Inception network") from error
        self.net.to(memory_format=torch.channels_last)
        self.net.Mixed_6d.branch1x1.register_forward_hook(lambda _, __, output: setattr(self, "spatial", output))

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        (pooled,) = self.net(images)
        spatial: Any = self.spatial
        # ADM's stored statistics are in (row, column, channel) order. Any other order gives a wrong sFID silently.
        return {"": pooled, "_s": spatial[:, :7].permute(0, 2, 3, 1).flatten(1)}


class DINOv2(nn.Module):
    """The class token after the final norm, of the uncropped image resized to `size` (Stein et al., 2023)."""

    def __init__(self, weights: str | None, size: int = 224, antialias: bool = False) -> None:
        super().__init__()
        transformers = import_optional("transformers", "dinov2")
        transformers.logging.disable_progress_bar()
        self.name = weights or DINOV2
        self.size = size
        try:
            self.net, report = transformers.Dinov2Model.from_pretrained(
                self.name, use_safetensors=True, use_kernels=False, dtype=torch.float32, output_loading_info=True
            )
        except (OSError, ValueError, RuntimeError) as error:
            raise UserError(f"cannot load the DINOv2 model {self.name}: {error}") from error
        if report["missing_keys"] or report["unexpected_keys"]:
            raise UserError(f"{self.name} is not a DINOv2 model without registers: its state dict keys differ")
        self.requires_grad_(False)
        self.mean = nn.Buffer(torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.std = nn.Buffer(torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))
        self.is_standard = self.name == DINOV2
        self.feature_sizes = {"": self.net.config.hidden_size}
        self.fingerprint = compute_digest(self.name, size, [p.flatten()[:4].tolist() for p in self.net.parameters()])

        # Resample the position embedding as Meta's code does, or with `antialias` as REPA's does. The resampling in
        # transformers changes the features by 2%.
        embedding = self.net.embeddings.position_embeddings
        stored_grid_size = round((embedding.shape[1] - 1) ** 0.5)
        grid_size = size // self.net.config.patch_size
        scale_factor = (grid_size + 0.1) / stored_grid_size
        options: Any = {"size": grid_size, "antialias": True} if antialias else {"scale_factor": scale_factor}
        grid = F.interpolate(embedding[:, 1:].mT.unflatten(2, (stored_grid_size, -1)), mode="bicubic", **options)
        embedding.data = torch.cat([embedding[:, :1], grid.flatten(2).mT], dim=1)

    def extract_tokens(self, x: Tensor) -> Tensor:
        """Map (B, 3, size, size) in [0, 255] to the class token followed by the patch tokens."""
        return self.net((x / 255 - self.mean) / self.std).last_hidden_state

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"": self.extract_tokens(F.interpolate(images.float(), self.size, mode="bicubic", antialias=True))[:, 0]}
