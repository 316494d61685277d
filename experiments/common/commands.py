"""The core scripts' command lines, adapted for an experiment with its own loss or sampler."""

import sys
from argparse import Namespace
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

import sample
from support import checkpoint, config
from support.checkpoint_store import CheckpointStore
from support.cli import Parser, UserError, handle_cli_errors
from support.model_spec import ModelSpec

Flags = Mapping[str, Any]  # values by argparse's names, as in {"max_steps": 100}

LINEAR_PATH = {"path_type": "Linear", "target_at": "m"}
SINGLE_FLOW = {"catch_up": None, "flow": None, "tau": 0.5}  # fixes BiFlow's and MixFlow's sampling flags
FIXED_GRID = {"time_shift": 1.0, "atol": 1e-6, "rtol": 1e-3}  # fixes the solver's flags, except for its step count
TIME_FLAG_HELP: dict[str, Flags] = {
    "t_law": {"help": "the distribution of t (default: beta; at --gamma 0, the host's logit-normal)"},
    "time_shift": {"help": "above 1, training times move towards the noise (default: the host's, for this size)"},
}


def get_default_t_law(args: Namespace) -> str:
    """The control samples t as RAE, SD 3.5 and Qwen-Image do."""
    return "beta" if args.gamma else "logit-normal"


class VariantParser(Parser):
    """Omits the `fixed` flags of a script, replaces its `defaults`, and applies `overrides` to add_argument."""

    def __init__(self, doc: str | None, fixed: Flags, defaults: Flags, overrides: Mapping[str, Flags]) -> None:
        super().__init__(doc)
        self.fixed = fixed
        self.defaults = defaults
        self.overrides = overrides
        self.set_defaults(**fixed)

    def flag(self, name: str, help: str, **options: Any) -> None:
        key = name.removeprefix("--").replace("-", "_")
        if key in self.defaults:
            help = help.split(" (default:")[0]
            options["default"] = None if callable(self.defaults[key]) else self.defaults[key]
        if key not in self.fixed:
            super().flag(name, **{"help": help, **options, **self.overrides.get(key, {})})


def build_train_parser(
    add_flags: Callable[[Parser], object],
    doc: str | None,
    method: str,
    fixed: Flags | None = None,
    overrides: Mapping[str, Flags] | None = None,
    **defaults: Any,
) -> VariantParser:
    """Return a trainer's flags for another `method`. Each of its `defaults` is a value or a function of the flags."""
    parser = VariantParser(doc, fixed or {}, defaults | {"results_dir": f"results/{method}"}, overrides or {})
    add_flags(parser)
    parser.set_defaults(method=method)
    parser.add_section(method.replace("_", " "))
    return parser


def resolve_config(
    parser: VariantParser,
    argv: list[str] | None,
    recipes: config.Recipes,
    store_type: type[CheckpointStore] = CheckpointStore,
) -> config.RunConfig:
    """The parser's `defaults` replace rows of `recipes`. Only a parent of the same method overrides them."""
    parser.epilog = config.format_recipes({**recipes, **parser.defaults, **parser.fixed})
    return config.resolve_config(parser, argv, {**recipes, **parser.defaults}, store_type, parser.defaults)


def build_sample_parser(
    doc: str | None, fixed: Flags, overrides: Mapping[str, Flags] | None = None, **defaults: Any
) -> Parser:
    parser = sample.add_flags(VariantParser(doc, {"method": None, **fixed}, defaults, overrides or {}))
    parser.add_section("this sampler")
    return parser


def make_main(doc: str | None, **commands: Callable[[list[str]], None]) -> Callable[..., None]:
    """Return a main() that runs the command that its first argument names."""
    commands = {name.replace("_", "-"): command for name, command in commands.items()}

    def dispatch_command(argv: list[str] | None) -> None:
        name, *arguments = (sys.argv[1:] if argv is None else argv) or [""]
        if name in ("-h", "--help"):
            print(doc)
        elif name in commands:
            commands[name](arguments)
        else:
            raise UserError(f"the first argument must be {' or '.join(commands)}, got {name!r} (see --help)")

    return handle_cli_errors(dispatch_command)


def sample_host(args: Namespace, host: str, build: Callable[[ModelSpec], nn.Module], build_sampler: Any) -> None:
    """Run sample.py's command on a network that only `host` can build."""

    def load_model(name: str, _: str | None) -> nn.Module:
        saved = checkpoint.read_checkpoint(checkpoint.resolve_checkpoint_path(name))
        if saved.spec.host != host:
            raise UserError(f"{name} was not trained by python -m experiments.{host}")
        return checkpoint.restore_model(saved, build)

    sample.generate(args, Namespace(build_sampler=build_sampler), load_model)
