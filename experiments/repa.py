"""MixFlow on REPA (Yu et al., 2025), keeping its loss that aligns the eighth block's tokens with DINOv2's.

    torchrun --nproc_per_node=8 -m experiments.repa --init-from last.pt

sample.py reads the result. Without the alignment loss, mixflow.py --init-from last.pt is sufficient.
"""

from argparse import Namespace
from functools import partial
from itertools import count
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn

import mixflow
from experiments.common import commands, hub, loop
from models import MODELS, DiT
from support.cli import UserError, handle_cli_errors, parse_non_negative_float, parse_path
from support.data.cache import ImageCache
from support.data.loader import open_data
from support.feature_extractors import DINOv2
from support.run import Run

ALIGNED_DEPTH = 8
PROJECTOR_SIZE = 2048


class AlignedDiT(DiT):
    def __init__(self, feature_size: int, *dit_arguments: Any) -> None:
        super().__init__(*dit_arguments)
        linear = partial(nn.Linear, out_features=PROJECTOR_SIZE)
        layers = linear(self.pos_embed.shape[-1]), nn.SiLU(), linear(PROJECTOR_SIZE), nn.SiLU()
        self.projectors = nn.ModuleDict({"0": nn.Sequential(*layers, nn.Linear(PROJECTOR_SIZE, feature_size))})

    def forward(self, x: Tensor, t: Tensor, y: Tensor | None = None, b: Tensor | None = None) -> Any:
        """Return the velocity and, in training mode, the projected tokens too."""
        tokens: list[Tensor] = []
        with self.blocks[ALIGNED_DEPTH - 1].register_forward_hook(lambda _, __, output: tokens.append(output)):
            velocity = super().forward(x, t, y, b)
        return (velocity, self.projectors["0"](tokens[0])) if self.training else velocity


def compute_repa_loss(net: nn.Module, features: Tensor, coefficient: float, *mixflow_arguments: Any) -> Tensor:
    """MixFlow's loss, minus the mean cosine between the projected tokens and the clean image's `features`."""
    outputs: list[Tensor] = []

    def predict_velocity(x: Tensor, t: Tensor, y: Tensor) -> Tensor:
        outputs.extend(net(x, t, y))
        return outputs[0]

    loss = mixflow.mixflow_loss(predict_velocity, *mixflow_arguments)
    return loss - coefficient * F.cosine_similarity(outputs[1].float(), features.float(), dim=-1).mean()


@handle_cli_errors
def main(argv: list[str] | None) -> None:
    parser = commands.build_train_parser(mixflow.add_flags, __doc__, "repa", grad_clip=1.0)
    parser.flag("--encoder", "a DINOv2 model's Hub name or directory", type=parse_path, default="facebook/dinov2-base")
    parser.flag("--proj-coeff", "weight of the alignment loss", type=parse_non_negative_float, default=0.5)
    config = commands.resolve_config(parser, argv, mixflow.RECIPES)
    args = config.args
    entry: Any = MODELS[args.model]
    if getattr(entry, "func", None) is not DiT or entry.keywords or entry.args[1] < ALIGNED_DEPTH:
        raise UserError(f"REPA needs a non-rotary transformer of at least {ALIGNED_DEPTH} blocks, got {args.model}")
    data = open_data(args, config.device, config.resumed, config.parent)
    space, patch_size = data.space, entry.args[3]
    has_square_images = isinstance(data.dataset.samples, ImageCache) and isinstance(space.input_size, int)
    if space.condition_shape or not has_square_images:
        raise UserError("REPA needs square images, with classes or without a condition")
    encoder = DINOv2(args.encoder, 14 * space.shape[1] // patch_size, antialias=True).to(config.device)
    encoder_metadata = hub.compare_by_content(config, "encoder", encoder)
    run = Run(config, data)
    run.metadata |= encoder_metadata | {"max_gamma": mixflow.get_max_gamma(config)}
    dit_arguments = *entry.args, space.input_size, space.in_channels, data.num_classes, False
    networks = loop.build_networks(run, lambda _: AlignedDiT(encoder.feature_sizes[""], *dit_arguments))

    # The encoder needs the pixels too. A loader with the same flags yields the same images, with the same flips.
    images = open_data(Namespace(**vars(args) | {"vae": "none", "val_path": None}), config.device, config.resumed)
    images.prepare()
    pixel_batches = (pixels for step in count(run.counter.step + 1) for _, pixels, _ in images.batches(step))

    def compute_loss(batch: loop.Batch) -> Tensor:
        pixels = F.interpolate(127.5 * (next(pixel_batches) + 1), encoder.size, mode="bicubic")
        inputs = batch.x0, batch.x1, batch.t, batch.m, batch.y, args.path_type, args.target_at
        return compute_repa_loss(networks.net, encoder.extract_tokens(pixels)[:, 1:], args.proj_coeff, *inputs)

    def write_preview() -> None:
        run.preview(mixflow.build_sampler(networks.ema, run.metadata))

    validate = partial(mixflow.compute_validation_loss, networks.ema, args.path_type)
    measure_lag = partial(mixflow.measure_lag, networks.ema, run)
    loop.train(run, networks, compute_loss, validate, write_preview, update_metadata=measure_lag)


if __name__ == "__main__":
    main()
