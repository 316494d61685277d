"""MixFlow on RAE (Zheng et al., 2025): the DiT-DH network, in the latent space of a DINOv2 autoencoder.

    torchrun --nproc_per_node=8 -m experiments.rae train --init-from DiTDH-XL-256
    torchrun --nproc_per_node=8 -m experiments.rae sample --ckpt results/rae --guide-ckpt DiTDH-S-256 \\
        --cfg-scale 1.5 --out samples.npz
    python -m experiments.rae slow-flow DiTDH-XL-256 results/rae

DiTDH-XL-256, DiTDH-S-256, DiTDH-XL-512 and DiTDH-S-512 download from the Hub; any stage2_model.pt works too.
"""

import math
from argparse import Namespace
from dataclasses import asdict, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor

import mixflow
import sample
from experiments import slow_flow
from experiments.common import commands, hub, loop
from experiments.rae.autoencoder import add_autoencoder_flag, load_autoencoder
from experiments.rae.network import build_network
from support import checkpoint, distributed, pretrained
from support.checkpoint_store import CheckpointStore
from support.cli import Parser, UserError
from support.data.loader import open_data
from support.model_spec import Checkpoint, DataSpec, ModelSpec
from support.run import Run
from support.solvers import Sampler, integrate_runge_kutta, shift_time

HUB_PREFIX = "hf://nyu-visionx/RAE-collections/DiTs/Dinov2/wReg_base"
HUB_DIRECTORIES = {
    "DiTDH-XL-256": "ImageNet256/DiTDH-XL",
    "DiTDH-S-256": "ImageNet256/DiTDH-S_ep14",
    "DiTDH-XL-512": "ImageNet512/DiTDH-XL_ep400",
    "DiTDH-S-512": "ImageNet512/DiTDH-S_ep20",
}
DECAY_STEPS = 250_000  # 200 epochs of ImageNet, over which the learning rate falls to a tenth


def convert_rae_checkpoint(contents: Any, path: Path, model_name: str | None) -> Checkpoint:
    weights = pretrained.extract_weights(contents)
    if not {"t_embedder.W", "enc_feat_rope.freqs_cos"} <= weights.keys():
        raise UserError(f"{path} does not hold a DiT-DH network")
    grid_size = math.isqrt(weights["pos_embed"].shape[1])
    space = DataSpec(16 * grid_size, grid_size, weights["s_embedder.proj.weight"].shape[1])
    return Checkpoint(0, ModelSpec("DiT-DH", space, len(weights[pretrained.LABEL_KEY]) - 1, None, host="rae"), weights)


class RAEStore(CheckpointStore):
    @staticmethod
    def read(name: str | Path, model_name: str | None = None) -> Checkpoint:
        """Also read RAE's own files, and download the released ones by name."""
        if name in HUB_DIRECTORIES and not Path(name).exists():
            name = f"{HUB_PREFIX}/{HUB_DIRECTORIES[str(name)]}/stage2_model.pt"
        saved = checkpoint.read_checkpoint(checkpoint.resolve_checkpoint_path(name), convert=convert_rae_checkpoint)
        if saved.spec.host != "rae":
            raise UserError(f"{name} does not hold a DiT-DH network")
        return saved


def restore_model(saved: Checkpoint) -> Any:
    return checkpoint.restore_model(saved, partial(build_network, saved.ema))


def get_time_shift(space: DataSpec) -> float:
    """A latent with more values needs more noise to hide them: 6.9 at 256 px, and 13.9 at 512 px."""
    return math.sqrt(math.prod(space.shape) / 4096)


def get_learning_rate(step: int, last_step: int, args: Namespace) -> float:
    if args.lr_schedule != "tenth":
        return mixflow.get_learning_rate(step, last_step, args)
    return args.lr * min(1, step / max(1, args.warmup_steps)) * max(0.1, 1 - 0.9 * step / DECAY_STEPS)


def train(argv: list[str]) -> None:
    fixed = commands.LINEAR_PATH | {"model": "DiT-DH", "vae": "none", "image_size": None}
    schedule_help = f"after the warm-up; tenth falls to a tenth of --lr at step {DECAY_STEPS}"
    overrides: dict[str, commands.Flags] = commands.TIME_FLAG_HELP | {
        "lr_schedule": {"choices": ("tenth", "constant", "linear", "cosine"), "help": schedule_help},
        "init_from": {"help": "the model to post-train: DiTDH-XL-256, a stage2_model.pt or a run's directory"},
    }
    recipe: dict[str, Any] = {"gamma": 0.4, "t_law": commands.get_default_t_law, "time_shift": None}
    recipe |= {"global_batch_size": 1024, "lr": 2e-4, "lr_schedule": "tenth", "max_steps": DECAY_STEPS}
    recipe |= {"grad_clip": 1.0, "beta2": 0.95, "ema_decay": 0.9995}
    parser = commands.build_train_parser(mixflow.add_flags, __doc__, "rae", fixed, overrides, **recipe)
    config = commands.resolve_config(add_autoencoder_flag(parser), argv, mixflow.RECIPES, RAEStore)
    args, earlier = config.args, config.earlier
    if not earlier:
        raise UserError("a new run needs --init-from: DiTDH-XL-256, a stage2_model.pt or a run's directory")
    autoencoder = load_autoencoder(args, earlier, config.device)
    args.autoencoder, args.time_shift = autoencoder.name, args.time_shift or get_time_shift(earlier.spec.space)
    autoencoder_metadata = hub.compare_by_content(config, "autoencoder", autoencoder.model)

    # ImageNet's latents would fill a terabyte, so the pixels are cached, and encoded in the loop as RAE does.
    args.image_size = autoencoder.model.decoder_image_size
    data = open_data(args, config.device, config.resumed, config.parent)
    if data.space.is_array or data.space.condition_shape:
        raise UserError("RAE needs images, with classes or without a condition")
    space = replace(earlier.spec.space, image_size=args.image_size)
    run = Run(config, data, host="rae", **asdict(space))
    run.metadata |= autoencoder_metadata
    networks = loop.build_networks(run, partial(build_network, earlier.ema))

    def compute_loss(batch: loop.Batch) -> Tensor:
        x1 = autoencoder.encode_pixels(batch.x1)
        return mixflow.mixflow_loss(networks.net, batch.x0, x1, batch.t, batch.m, batch.y)

    def compute_validation_loss(_: Tensor, pixels: Tensor, t: Tensor, y: Tensor) -> Tensor:
        seeds = (2**24 * t).long().tolist()  # each validation image has its own t, which is the same in every run
        x0 = sample.make_noise_source(0, seeds, space.shape, run.device)()
        return mixflow.compute_validation_loss(networks.ema, "Linear", x0, autoencoder.encode_pixels(pixels), t, y)

    write_preview = partial(run.preview, Sampler(networks.ema), autoencoder, args.time_shift)
    loop.train(run, networks, compute_loss, compute_validation_loss, write_preview, get_learning_rate=get_learning_rate)


def build_sampler(net: Any, _: Any, sampling_method: str, num_sampling_steps: int, time_shift: float) -> Sampler:
    """RAE's Euler sampler, whose "50 steps" are 49 that stop just before the data. Other solvers are sample.py's."""
    if sampling_method != "euler":
        return Sampler(net)
    grid = shift_time(np.linspace(0, 0.999, max(2, num_sampling_steps)), time_shift).tolist()
    return Sampler(net, solve=lambda field, x, _: integrate_runge_kutta(field, x, grid, "euler"))


def generate_samples(argv: list[str]) -> None:
    fixed = commands.SINGLE_FLOW | {"vae": None, "model": None, "truncate_pixels": True}
    overrides: dict[str, commands.Flags] = {
        "time_shift": {"default": None, "help": "of the steps (default: RAE's, which follows the latent's size)"},
        "label_order": {"help": "(default: in-turn for a grid or --classes, else balanced, as in RAE)"},
    }
    defaults = {"sampling_method": "euler", "num_sampling_steps": 50, "precision": "tf32", "out": "sample.png"}
    args = add_autoencoder_flag(commands.build_sample_parser(__doc__, fixed, overrides, **defaults)).parse_args(argv)
    device = distributed.init_distributed()
    read_checkpoint = cache(RAEStore.read)
    autoencoder = load_autoencoder(args, read_checkpoint(args.ckpt), device)
    args.autoencoder = autoencoder.name
    args.time_shift = args.time_shift or get_time_shift(read_checkpoint(args.ckpt).spec.space)
    if not (args.label_order or args.classes or args.out.lower().endswith(".png")):
        args.label_order = "balanced"
    method = Namespace(build_sampler=build_sampler)
    sample.generate(args, method, lambda name, _: restore_model(read_checkpoint(name)), autoencoder)


def plot_slow_flow(argv: list[str]) -> None:
    args = add_autoencoder_flag(slow_flow.add_flags(Parser(__doc__))).parse_args(argv)

    def load_subject(path: Path) -> slow_flow.Subject:
        saved = RAEStore.read(str(path))
        autoencoder = load_autoencoder(args, saved, distributed.get_local_device())
        return slow_flow.Subject(restore_model(saved), autoencoder.encode_pixels, get_time_shift(saved.spec.space))

    slow_flow.plot_slow_flow(args, load_subject)


main = commands.make_main(__doc__, train=train, sample=generate_samples, slow_flow=plot_slow_flow)
