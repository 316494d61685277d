"""The flags that every trainer has, the recipes that supply their defaults, and the one rule that resolves them."""

import json
import os
import symtable
import uuid
from argparse import BooleanOptionalAction, Namespace
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import torch

from models import MODELS
from support import VERSION, checkpoint, cli, distributed
from support.checkpoint_store import CheckpointStore
from support.cli import Parser, UserError, format_flag, make_number_parser, parse_path
from support.data import arrays
from support.data.datasets import compute_fingerprint
from support.data.images import configure_pillow
from support.data.sources import NAMED_DATASETS
from support.data.vae import resolve_vae_name
from support.filesystem import compute_digest
from support.model_spec import Checkpoint, DataSpec, ModelSpec, get_size
from support.precision import PRECISIONS, configure_tf32, resolve_precision

Recipes = Mapping[str, Any]  # for each flag: a value, a tuple with one for each of COLUMNS, or a function of the flags

# fmt: off
COLUMNS =                ("DiT/SiT",       "UNet",    "UNet-S",  "digits",  "MLP")
RECIPES: dict[str, Any] = {
    "model":             ("DiT-XL/2",      "UNet",    "UNet-S",  "UNet-S",  "MLP"),
    "data_path":         ("data/imagenet", "cifar10", "cifar10", "digits",  "digits"),
    "image_size":        (256,             32,        32,        8,         8),
    "vae":               ("ema",           "none",    "none",    "none",    "none"),
    "flip":              (True,            True,      True,      False,     False),
    "global_batch_size": (256,             128,       64,        64,        256),
    "lr":                (1e-4,            2e-4,      1e-3,      2e-3,      1e-3),
    "warmup_steps":      (0,               5000,      100,       50,        100),
    "grad_clip":         (0.0,             1.0,       1.0,       1.0,       1.0),
    "max_steps":         (800_000,         250_000,   10_000,    600,       4000),
    "log_every":         (100,             100,       100,       50,        500),
    "ckpt_every":        (25_000,          10_000,    1000,      300,       2000),
    "sample_every":      (10_000,          5000,      500,       300,       2000),
    "eval_every":        (10_000,          5000,      500,       100,       500),
    "labels":            lambda args: args.data_path != "cifar10",
}
# fmt: on

# What --init-from passes on: the network's, the data's and the optimizer's flags, but never the loss's.
INHERITED_KEYS = (
    "model path_type data_path image_size vae cache_dir global_batch_size lr lr_schedule warmup_steps grad_clip "
    "weight_decay beta2 ema_decay label_dropout time_shift"
).split()
DATASET_KEYS = ["flip", "labels", "val_path"]  # inherited only if the data has the same content
# What may change when a run resumes. The first keys do not affect what is learned; a change of the others is logged.
RESUME_MUTABLE_KEYS = (
    "results_dir data_path cache_dir max_steps epochs num_workers log_every ckpt_every sample_every val_path "
    "eval_every keep_last loggers compile grad_accum grad_checkpointing fsdp version init_from"
).split()
RESUME_LOGGED_KEYS = ["lr", "grad_clip"]
METADATA_KEYS = (
    "version run_id optimizer inherited stream_seed parent_step parent_checksum trained_null_condition data_id "
    "data_sample data_labels data_vae"
).split()


def format_recipes(recipes: Recipes) -> str:
    rows = {"": COLUMNS} | {format_flag(key): row for key, row in recipes.items() if isinstance(row, tuple)}
    lines = [f"  {name:<21}" + "".join(f"{value!s:<15}" for value in row).rstrip() for name, row in rows.items()]
    title = "recipes (a flag that is not given is the resumed run's, else --init-from's, else this):"
    return "\n".join([title, *lines])


def add_training_flags(parser: Parser, method_file: str, recipes: Recipes) -> Parser:
    """The stem of `method_file` names the method, its checkpoints and its default results directory."""
    method = Path(method_file).stem
    symbols = symtable.symtable(Path(method_file).read_text("utf-8"), method_file, "exec").get_identifiers()
    parser.set_defaults(method=method, has_custom_drift="compute_drift" in symbols)
    parser.epilog = format_recipes(recipes)
    flag = parser.flag
    positive, non_negative = cli.parse_positive_int, cli.parse_non_negative_int
    switch = BooleanOptionalAction

    parser.add_section("model and data")
    models = "DiT- or SiT- with T, S, B, L or XL, then /1, /2, /4, /8 or /16, optionally -rotary; UNet; UNet-S; MLP"
    flag("--model", models, choices=MODELS, metavar="NAME")
    flag("--init-from", "initial weights: a checkpoint, a run, hf://OWNER/REPO or SiT-XL-2-256x256.pt", type=parse_path)
    flag("--data-path", "images, a float .npy or .npz array, cifar10 or digits (docs/data.md)", type=parse_path)
    flag("--val-path", "validation data for val_loss, in any form that --data-path takes", type=parse_path)
    flag("--image-size", "resize and centre-crop to SIDE, or to H W", type=make_number_parser(int, 1, 4096), nargs="+")
    flag("--vae", "ema, mse, a Hub name, a diffusers directory, or none; float arrays default to none", type=parse_path)
    flag("--flip", "flip half of the images horizontally", action=switch)
    flag("--labels", "use the data's classes or conditions (default: yes, except on cifar10)", action=switch)
    flag("--cache-dir", "where the preprocessed data is stored", type=parse_path, default="cache")

    parser.add_section("optimization")
    flag("--global-batch-size", "samples a step, over all ranks", type=positive)
    flag("--lr", "AdamW's learning rate", type=cli.parse_non_negative_float)
    flag("--warmup-steps", "steps of linear learning-rate warm-up", type=non_negative)
    flag("--lr-schedule", "after the warm-up", choices=("constant", "linear", "cosine"), default="constant")
    flag("--weight-decay", "AdamW's", type=cli.parse_non_negative_float, default=0.0)
    flag("--beta2", "AdamW's", type=make_number_parser(float, 0, 0.999999), default=0.999)
    flag("--grad-clip", "maximum gradient norm; 0 disables clipping", type=cli.parse_non_negative_float)
    flag("--ema-decay", "the EMA's decay after its warm-up", type=cli.parse_fraction, default=0.9999)
    flag("--label-dropout", "the fraction of null conditions, for guidance", type=cli.parse_fraction, default=0.1)
    flag("--time-shift", "SD3's shift of training times", type=cli.parse_time_shift, default=1.0)
    flag("--max-steps", "the last step; at most 500000 by default for L/4", type=positive)
    flag("--epochs", "stop after this many passes over the data", type=positive)
    flag("--global-seed", "seeds the weights, the data order and the noise", type=non_negative, default=0)

    parser.add_section("output")
    flag("--results-dir", "the run's directory; an existing run resumes", type=parse_path, default=f"results/{method}")
    flag("--log-every", "steps between records in log.jsonl", type=positive)
    flag("--ckpt-every", "steps between checkpoints; 0 saves only the last", type=non_negative)
    flag("--sample-every", "steps between previews; 0 disables them", type=non_negative)
    flag("--eval-every", "steps between measurements of val_loss; 0 disables them", type=non_negative)
    flag("--keep-last", "delete all but this many checkpoints; 0 deletes none", type=non_negative, default=0)
    flag("--loggers", "also log to these", nargs="*", choices=("tensorboard", "wandb"), default=[])

    parser.add_section("speed and memory")
    flag("--precision", "auto is bf16 where it is native; the papers use tf32", choices=PRECISIONS, default="auto")
    flag("--compile", "use torch.compile (default: from 5000 steps, if there is a compiler)", action=switch)
    flag("--num-workers", "threads that read data on each rank", type=non_negative, default=4)
    flag("--grad-accum", "micro-batches a step on each rank", type=positive, default=1)
    flag("--grad-checkpointing", "recompute activations in the backward pass", action=switch, default=False)
    flag("--fsdp", "shard the weights, the EMA and the optimizer over the ranks", action=switch, default=False)
    return parser


def get_method_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return what tells a run from its baselines: the method's own flags, the learning rate and the batch size."""
    common_keys = {*add_training_flags(Parser(None), __file__, {}).get_defaults(), *METADATA_KEYS}
    common_keys |= {item.name for item in fields(DataSpec) + fields(ModelSpec)}
    return {key: value for key, value in config.items() if key not in common_keys - {"lr", "global_batch_size"}}


def has_trained_null_condition(config: Mapping[str, Any]) -> bool:
    """Return whether classifier-free guidance is possible. The key is optional in format 1."""
    parent_may_have = config.get("init_from") and config.get("inherited", {}).get("label_dropout") != 0
    return config.get("trained_null_condition", config.get("label_dropout") != 0 or bool(parent_may_have))


@dataclass(frozen=True)
class RunConfig:
    args: Namespace  # every flag, resolved, and the METADATA_KEYS that do not depend on the data
    explicit_keys: frozenset[str]  # the flags that the command line gave
    device: torch.device
    precision: str
    store: CheckpointStore
    resumed: Checkpoint | None
    parent: Checkpoint | None  # from --init-from, unless the run resumes

    @property
    def earlier(self) -> Checkpoint | None:
        """The checkpoint that the weights start from."""
        return self.resumed or self.parent


def resolve_config(
    parser: Parser,
    argv: list[str] | None,
    recipes: Recipes,
    store_type: type[CheckpointStore] = CheckpointStore,
    method_keys: Collection[str] = (),
) -> RunConfig:
    """Join the ranks and resolve each flag: the command line, then the resumed run or the parent, then the recipe.

    `method_keys` are common flags that this method treats as its own, so that another method does not pass them on.
    """
    explicit = normalize_flags(parser.parse_explicit(argv))
    defaults = vars(parser.parse_args(argv))
    device = distributed.init_distributed()
    configure_pillow()
    if defaults["results_dir"].encode(errors="replace").decode() != defaults["results_dir"]:
        raise UserError(f"--results-dir {defaults['results_dir']} is not valid UTF-8, which torch.load requires")
    store = store_type(Path(defaults["results_dir"]))

    resumed = parent = None
    earlier: dict[str, Any] = {}
    if paths := distributed.run_on_rank_zero(store.list_checkpoints):
        resumed = store.read(paths[-1])
        earlier = get_resumed_config(resumed, explicit, store)
    elif explicit.get("init_from"):
        parent = store.read(explicit["init_from"], explicit.get("model"))
        earlier = get_inherited_config(parent, explicit, store)
        if parent.config.get("method") != explicit["method"]:
            earlier = {key: value for key, value in earlier.items() if key not in method_keys}
    earlier = {key: value for key, value in earlier.items() if key in defaults}

    values = defaults | select_recipe(recipes, earlier | explicit) | earlier | explicit
    args = Namespace(**values)
    vars(args).update({key: value(args) for key, value in values.items() if callable(value)})
    check_flags(args, explicit)
    vars(args).update(get_metadata(args, resumed, parent, earlier))
    configure_tf32(args.precision)
    precision = resolve_precision(args.precision, device, training=True)
    return RunConfig(args, frozenset(explicit), device, precision, store, resumed, parent)


def normalize_flags(explicit: dict[str, Any]) -> dict[str, Any]:
    if "epochs" in explicit or "max_steps" in explicit:  # they are one setting, so either replaces both
        explicit = {"epochs": None, "max_steps": None} | explicit
    if size := explicit.get("image_size"):
        if len(size) > 2:
            raise UserError(f"--image-size takes SIDE or H W, got {size}")
        explicit["image_size"] = get_size([size[0], size[-1]])
    return explicit


def select_recipe(recipes: Recipes, known: Mapping[str, Any]) -> dict[str, Any]:
    """Return the column of `recipes` for the model and the data. `known` has the flags that are already resolved."""
    model, data_path = known.get("model"), known.get("data_path")
    header = arrays.find_float_header(data_path or "", "arr_0")  # None unless the data is a float array
    if data_path == "digits":
        column = "digits"
    elif model in COLUMNS:
        column = model
    elif header and not model and known.get("vae", "none") == "none":
        column = "UNet-S" if len(header.shape) == 4 else "MLP"
    else:
        column = "UNet" if data_path == "cifar10" else "DiT/SiT"
    recipe = {key: row[COLUMNS.index(column)] if isinstance(row, tuple) else row for key, row in recipes.items()}
    if "-L/4" in (model or ""):
        recipe["max_steps"] = min(recipe["max_steps"], 500_000)
    if header:
        recipe |= {"vae": "none", "image_size": None}
    condition_header = known.get("labels", True) and arrays.find_float_header(data_path or "", "arr_1")
    if header or condition_header:
        recipe["flip"] = False  # float arrays, and images with a continuous condition, are never flipped
    if not header and condition_header and len(condition_header.shape) > 2:  # nor resized against a spatial one
        recipe["image_size"] = get_size(arrays.read_header(Path(str(data_path))).shape[1:3])
    return recipe


def compute_parent_checksum(parent: Checkpoint) -> int:
    """Identify the weights that a child starts from: the EMA, or the model of a run that keeps no EMA."""
    return checkpoint.compute_checksum(parent.ema or parent.model or {})


def get_resumed_config(resumed: Checkpoint, explicit: Mapping[str, Any], store: CheckpointStore) -> dict[str, Any]:
    config = dict(resumed.config)
    if config["method"] != explicit["method"]:
        raise UserError(
            f"{store.directory} holds a run of the method {config['method']}, not {explicit['method']}: choose a new "
            "--results-dir (--init-from carries the weights over)"
        )
    if not resumed.opt:
        raise UserError(f"the checkpoint in {store.directory} has no optimizer state: use it as --init-from instead")
    name = explicit.get("init_from")
    can_compare_content = name and "parent_checksum" in config and os.path.exists(name)
    if name and not can_compare_content and Path(name) != Path(config["init_from"] or ""):  # it may have been deleted
        raise UserError(
            f"{store.directory} holds a run that started from {config['init_from'] or 'scratch'}, not --init-from "
            f"{name}: choose a new --results-dir, or omit --init-from to resume"
        )
    if name and can_compare_content:
        parent = store.read(name, config["model"])
        if compute_parent_checksum(parent) != config["parent_checksum"]:
            raise UserError(
                f"{store.directory} started from other weights (step {config['parent_step']}) than --init-from {name} "
                f"holds now (step {parent.step}): choose a new --results-dir, or omit --init-from to resume"
            )
    if not config.get("val_path"):  # check_flags() set it to 0, which would disable a new --val-path
        config.pop("eval_every", None)
    return config


def get_inherited_config(parent: Checkpoint, explicit: Mapping[str, Any], store: CheckpointStore) -> dict[str, Any]:
    if store.directory.resolve() == Path(explicit["init_from"].removesuffix(checkpoint.EMA_FILE)).resolve():
        raise UserError("--init-from is this run's own directory: choose a new --results-dir")
    config = parent.config | parent.spec.to_config()
    data_path = explicit.get("data_path")
    if parent.config and not data_path and "data_path" not in config:
        raise UserError(f"{explicit['init_from']} does not record the path of its data: pass --data-path")
    keys = [*INHERITED_KEYS, *parent.spec.options]
    fingerprint = compute_fingerprint(data_path) if data_path and parent.config else {}
    if all(config.get(key, value) == value for key, value in fingerprint.items()):  # the same data as the parent's
        keys += DATASET_KEYS
    if arrays.find_float_header(data_path or "", "arr_0"):
        keys.remove("image_size")
    return {key: config[key] for key in keys if key in config}


def check_flags(args: Namespace, explicit: Mapping[str, Any]) -> None:
    """Validate the resolved flags, and normalize `eval_every` and `vae` in place."""
    if explicit.get("eval_every") and not args.val_path:
        raise UserError("--eval-every needs validation data: pass --val-path")
    if not args.val_path:
        args.eval_every = 0
    if args.global_batch_size % (distributed.world_size * args.grad_accum):
        raise UserError(
            f"--global-batch-size {args.global_batch_size} is not divisible by {distributed.world_size} ranks times "
            f"--grad-accum {args.grad_accum}"
        )
    for logger in args.loggers:
        cli.import_optional(logger, "loggers")
    for path in filter(None, (args.data_path, args.val_path, args.cache_dir)):
        parse_path(path)  # an inherited path is the user's too
    args.vae = resolve_vae_name(args.vae)


def get_metadata(
    args: Namespace, resumed: Checkpoint | None, parent: Checkpoint | None, inherited: dict[str, Any]
) -> dict[str, Any]:
    """Return what a checkpoint records about the run's origin. A resumed run retains its own."""
    metadata = {"version": VERSION, "stream_seed": args.global_seed}
    if resumed:
        keys = "run_id inherited stream_seed parent_step parent_checksum trained_null_condition init_from".split()
        return metadata | {key: resumed.config[key] for key in keys if key in resumed.config}
    metadata |= {"run_id": uuid.uuid4().hex, "inherited": inherited, "trained_null_condition": args.label_dropout > 0}
    if parent:
        metadata["parent_step"] = parent.step
        metadata["parent_checksum"] = compute_parent_checksum(parent)
        metadata["trained_null_condition"] |= has_trained_null_condition(parent.config)
    if parent and parent.config:  # other batches and noise than the parent's, but the same for all its children
        parent_seed = parent.config.get("stream_seed", parent.config["global_seed"])
        metadata["stream_seed"] = int(compute_digest(args.global_seed, parent_seed)[:12], 16)
    return metadata


def serialize_flags(args: Namespace) -> dict[str, Any]:
    """Return plain values for a checkpoint, with data paths that hold in any working directory."""
    config = json.loads(json.dumps(vars(args), default=str))
    for key in "data_path", "val_path":
        if config[key] and config[key] not in NAMED_DATASETS:
            config[key] = str(Path(config[key]).resolve())
    return config


def check_resume_config(directory: Path, saved: Mapping[str, Any], current: Mapping[str, Any]) -> list[str]:
    """Return the changes to log, and reject those that would make it another run. A new flag is accepted."""

    def describe_change(key: str) -> str:
        if key == "data_vae":
            return "--vae has other weights than before"
        if key.startswith("data_"):
            return "--data-path has other data than before"
        name = "the optimizer" if key == "optimizer" else format_flag(key)
        return f"{name} was {saved[key]} and is now {current[key]}" if key in saved else f"{name} {current[key]} is new"

    ignored_keys = {*RESUME_MUTABLE_KEYS, "has_custom_drift"}
    if os.path.isabs(saved["vae"]) and os.path.isabs(current["vae"]):  # data_vae compares local VAEs by content
        ignored_keys.add("vae")
    changed_keys = [key for key in current if key in saved and key not in ignored_keys and saved[key] != current[key]]
    if reasons := dict.fromkeys(describe_change(key) for key in changed_keys if key not in RESUME_LOGGED_KEYS):
        raise UserError(
            f"{directory} holds a run with other settings: {'; '.join(reasons)}. Resume with the old ones, or choose a "
            "new --results-dir (--init-from carries the weights over)"
        )
    new_keys = [key for key in current if key not in {*saved, *ignored_keys, *METADATA_KEYS}]
    changes = [describe_change(key) for key in changed_keys + new_keys]
    if current["lr_schedule"] in ("linear", "cosine") and saved["max_steps"] != current["max_steps"]:
        changes.append(f"{describe_change('max_steps')}, which moves the {current['lr_schedule']} schedule")
    return changes
