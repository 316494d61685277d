"""The `train` command: it loads the transformer from the pipeline's directory, trains it, and exports it."""

import json
import math
import shutil
from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

import mixflow
from experiments.common import commands, loop
from experiments.common.hub import WEIGHTS_FILE, build_empty_model, map_weights
from experiments.text_to_image.checkpoints import ShardedStore, load_shards, load_trained_weights
from experiments.text_to_image.data import open_captioned_data
from experiments.text_to_image.pipelines import SD3, open_base_model
from support import checkpoint, distributed, parallelize
from support.cli import UserError, import_optional, make_number_parser, parse_non_negative_int, parse_path
from support.config import RunConfig, resolve_config
from support.model_spec import get_dimensions
from support.precision import HALF_DTYPES
from support.run import Run

LORA_TARGETS = "to_q to_k to_v to_out.0 add_q_proj add_k_proj add_v_proj to_add_out".split()
MICRO_BATCH_PIXELS = 2**21


def get_default_grad_accum(args: Namespace) -> int:
    batch_size = max(1, args.global_batch_size // distributed.world_size)
    limit = max(1, MICRO_BATCH_PIXELS // math.prod(get_dimensions(args.image_size)))
    return batch_size // max(size for size in range(1, limit + 1) if batch_size % size == 0)


def resolve_flags(doc: str | None, argv: list[str]) -> RunConfig:
    fixed = commands.LINEAR_PATH | {"model": "pipeline", "vae": "none", "labels": False, "ema_decay": 0.0}
    fixed |= {"sample_every": 0, "compile": False, "grad_checkpointing": True}
    overrides: dict[str, commands.Flags] = commands.TIME_FLAG_HELP | {
        "data_path": {"help": "a directory of images, with a .txt file beside each or a metadata file"},
        "val_path": {"help": "a directory of other captioned images, for val_loss"},
        "init_from": {"help": "start from the weights that another run of this script trained"},
        "label_dropout": {"help": "the fraction of empty captions, for guidance"},
        "lr": {"help": "AdamW's learning rate (default: 1e-4 for LoRA, 1e-5 for all weights)"},
        "grad_accum": {"help": "micro-batches a step on each rank (default: two megapixels in each)"},
    }
    defaults: dict[str, Any] = {"gamma": 0.8, "t_law": commands.get_default_t_law, "time_shift": None}
    defaults |= {"image_size": 1024, "flip": False, "global_batch_size": 64, "grad_accum": get_default_grad_accum}
    defaults |= {"lr": lambda args: 1e-4 if args.lora_rank else 1e-5, "warmup_steps": 0, "grad_clip": 1.0}
    defaults |= {"max_steps": 10_000, "log_every": 100, "ckpt_every": 2500, "eval_every": 10_000}
    parser = commands.build_train_parser(mixflow.add_flags, doc, "text_to_image", fixed, overrides, **defaults)
    parser.flag("--pipeline", "a Hub name or a diffusers directory", type=parse_path)
    parser.flag("--lora-rank", "0 trains all weights", type=parse_non_negative_int, default=32)
    parser.flag("--text-tokens", "longer captions are truncated", type=make_number_parser(int, 1, 512), default=256)
    parser.epilog = None  # mixflow.py's table of recipes does not apply
    config = resolve_config(parser, argv, defaults, ShardedStore)
    if not (config.args.pipeline and config.args.data_path):
        raise UserError("a new run requires --pipeline and --data-path (see --help)")
    if not Path(config.args.data_path).is_dir():  # before the pipeline is downloaded
        raise UserError(f"--data-path {config.args.data_path} is not a directory")
    if any(side % 16 for side in get_dimensions(config.args.image_size)):
        raise UserError(f"--image-size must be a multiple of 16, got {config.args.image_size}")
    return config


def make_lora_config(rank: int) -> Any:
    options = {"r": rank, "lora_alpha": rank, "init_lora_weights": "gaussian", "target_modules": LORA_TARGETS}
    return import_optional("peft", "hosts").LoraConfig(**options)


def materialize_module(module: nn.Module, device: torch.device, frozen_dtype: torch.dtype) -> None:
    """Copy memory-mapped weights to the device: trained ones in float32, and the others in the compute dtype."""
    for p in module.parameters():
        if not hasattr(p, "device_mesh"):  # a sharded block is already on the device
            p.data = p.data.to(device, torch.float32 if p.requires_grad else frozen_dtype, copy=True)
    for buffer in module.buffers():
        buffer.data = buffer.data.to(device, copy=True)


def load_networks(base_model: SD3, config: RunConfig) -> loop.Networks:
    """Under --fsdp, the transformer is read from disk and sharded one block at a time."""
    model = build_empty_model(base_model.directory / "transformer")
    checkpoint.load_state_dict(model, map_weights(base_model.directory / "transformer"), assign=True)
    if config.args.lora_rank:
        distributed.seed_torch(config.args.global_seed)
        model.add_adapter(make_lora_config(config.args.lora_rank))
    for name in base_model.unused_layers:
        model.transformer_blocks[-1].get_submodule(name).requires_grad_(False)
    parallelize.enable_recomputation(model)
    frozen_dtype = HALF_DTYPES.get(config.precision, torch.float32)
    materialize = partial(materialize_module, device=config.device, frozen_dtype=frozen_dtype)
    if config.args.fsdp and distributed.world_size > 1:
        parallelize.shard_model(model, config.device, config.precision, materialize)
    else:
        materialize(model)
    if config.parent:
        load_trained_weights(model, config.parent.model)
    uses_ddp = distributed.world_size > 1 and not config.args.fsdp
    return loop.Networks(model, parallelize.wrap_ddp(model) if uses_ddp else model, ema=None)


def export_weights(base_model: SD3, step_directory: Path, output_directory: Path) -> None:
    """Convert a checkpoint to what the stock pipeline loads. `output_directory` appears complete or not at all."""
    saved = load_shards(step_directory)
    trained_weights = saved.model or {}
    staging_directory = output_directory.with_name(".export.partial")
    shutil.rmtree(staging_directory, ignore_errors=True)
    staging_directory.mkdir()

    def read_weight(key: str, dtype: torch.dtype) -> Tensor:
        if not (value := trained_weights[key].to(dtype)).isfinite().all():
            raise UserError(f"{key} in {step_directory} is not finite in {dtype}: train again with a lower --lr")
        return value

    if rank := saved.config["lora_rank"]:
        layers = {key.replace(".default", ""): read_weight(key, torch.float32) for key in trained_weights}
        targets = sorted({key.split(".lora_")[0] for key in layers})  # without the unused layers
        metadata = make_lora_config(rank).to_dict() | {"target_modules": targets}
        save_lora = getattr(import_optional("diffusers", "hosts"), base_model.pipeline_class).save_lora_weights
        save_lora(staging_directory, transformer_lora_layers=layers, transformer_lora_adapter_metadata=metadata)
    else:  # the base model's files, with one of them in memory at a time
        for path in (base_model.directory / "transformer").glob(f"{Path(WEIGHTS_FILE).stem}*"):
            if path.suffixes == [".safetensors"]:
                weights = load_file(path)
                weights |= {key: read_weight(key, weights[key].dtype) for key in trained_weights if key in weights}
                save_file(weights, staging_directory / path.name, {"format": "pt"})
            elif path.name == f"{WEIGHTS_FILE}.index.json":
                shutil.copyfile(path, staging_directory / path.name)
        public_config = {key: value for key, value in base_model.transformer_config.items() if key != "_name_or_path"}
        (staging_directory / "config.json").write_text(json.dumps(public_config, indent=2))
    staging_directory.rename(output_directory)


def train_model(doc: str | None, argv: list[str]) -> None:
    config = resolve_flags(doc, argv)
    args, store = config.args, config.store
    for module in "transformers", "accelerate", "peft":
        import_optional(module, "hosts")
    base_model = distributed.run_on_rank_zero(lambda: open_base_model(args.pipeline))
    if earlier := config.earlier and config.earlier.config:  # its pipeline_id is optional in format 1
        if earlier.get("pipeline_id", earlier["pipeline"]) not in (base_model.fingerprint, args.pipeline):
            raise UserError(f"--pipeline {args.pipeline} differs from the checkpoint's, {earlier['pipeline']}")
        if earlier["lora_rank"] != args.lora_rank:
            raise UserError(f"--lora-rank must be the checkpoint's, {earlier['lora_rank']}, got {args.lora_rank}")
    args.pipeline = str(base_model.directory) if Path(args.pipeline).is_dir() else args.pipeline
    if config.resumed:
        config.resumed.config["pipeline"] = args.pipeline  # the directory may have moved

    data = open_captioned_data(base_model, config)
    if not args.time_shift or (config.parent and "time_shift" not in config.explicit_keys):
        args.time_shift = base_model.compute_time_shift(data.space)  # a parent may have had another image size
    run = Run(config, data, host="text_to_image", vae="none")
    run.metadata["pipeline_id"] = base_model.fingerprint
    data.prepare()  # before the transformer occupies the device
    networks = load_networks(base_model, config)

    def compute_loss(batch: loop.Batch) -> Tensor:
        velocity = partial(base_model.predict_velocity, networks.net)
        return mixflow.mixflow_loss(velocity, batch.x0, batch.x1, batch.t, batch.m, batch.labels)

    velocity = partial(base_model.predict_velocity, networks.model)
    loop.train(run, networks, compute_loss, partial(mixflow.compute_validation_loss, velocity, "Linear"))
    step_directory = distributed.run_on_rank_zero(store.list_checkpoints)[-1]
    directory = store.directory / f"export-{step_directory.name}"
    if not distributed.run_on_rank_zero(directory.exists):
        distributed.run_on_rank_zero(lambda: export_weights(base_model, step_directory, directory))
    distributed.print_on_rank_zero(f"exported {directory}")
