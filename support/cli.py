"""Argument parsing and error reporting. A user's mistake gives one line and a non-zero exit status."""

import argparse
import difflib
import errno
import importlib.util
import math
import os
import shlex
import signal
import sys
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import ExitStack
from functools import wraps
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EFBIG, errno.EIO, errno.ESTALE)

exit_stack = ExitStack()  # locks, threads and signal handlers that are released when main() ends
user_paths: set[Path] = set()  # an OSError on one of these is the user's to fix


class UserError(Exception):
    """An error that the user can fix. The message names the cause and the remedy."""


def format_truncated_list(names: Collection[str], limit: int = 4) -> str:
    """Join the first `limit` names, each truncated to 120 characters, and count the rest."""
    text = ", ".join(name if len(name) <= 120 else f"{name[:117]}..." for name in islice(names, limit))
    return text + (f" and {len(names) - limit:,} more" if len(names) > limit else "")


def escape_control_characters(text: str) -> str:
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def format_flag(key: str) -> str:
    return "--" + key.replace("_", "-")


def suggest_name(name: str, candidates: Collection[str]) -> str:
    by_lowercase = {candidate.lower(): candidate for candidate in candidates}
    matches = difflib.get_close_matches(name.lower(), by_lowercase, n=1, cutoff=0)
    return f"the nearest valid name is {by_lowercase[matches[0]]}"


class Parser(argparse.ArgumentParser):
    """An ArgumentParser that shows defaults in --help and raises UserError."""

    def __init__(self, description: str | None, add_help: bool = True) -> None:
        super().__init__(
            add_help=add_help,
            usage=argparse.SUPPRESS,
            description=description,
            formatter_class=argparse.RawDescriptionHelpFormatter,
            allow_abbrev=False,
            conflict_handler="resolve",  # a later definition of a flag replaces the earlier one
        )
        self.group = self.add_argument_group("flags")

    def add_section(self, title: str, description: str | None = None) -> None:
        self.group = self.add_argument_group(title, description)

    def flag(self, name: str, help: str, **options: Any) -> None:
        """Add an argument to the last section."""
        if options.get("default") is not None:
            help += " (default: %(default)s)"
        self.group.add_argument(name, help=help, **options)

    def get_defaults(self) -> dict[str, Any]:
        return vars(self.parse_args([]))

    def parse_explicit(self, argv: list[str] | None) -> dict[str, Any]:
        """Return only the values that are on the command line or were fixed by set_defaults()."""
        self.parse_args(argv)  # handles --help while the defaults are in place
        defaults = {action: action.default for action in self._actions}
        for action in defaults:
            action.default = argparse.SUPPRESS
        values = vars(self.parse_args(argv))
        for action, default in defaults.items():
            action.default = default
        return values

    def parse_keywords(self, keywords: Mapping[str, Any]) -> argparse.Namespace:
        """Validate Python keyword arguments as the flags of the same names. None selects the default."""
        known_keys = self.get_defaults().keys()
        argv = []
        for key, value in keywords.items():
            if key not in known_keys:
                longer_keys = [known for known in known_keys if key in known]
                raise UserError(f"unknown option {key}: {suggest_name(key, longer_keys or known_keys)}")
            value = value.tolist() if hasattr(value, "tolist") else value
            if isinstance(value, bool):
                argv.append(format_flag(key if value else f"no_{key}"))
            elif isinstance(value, list | tuple):
                argv += [format_flag(key), *map(str, value)]
            elif value is not None:
                argv.append(f"{format_flag(key)}={value}")
        return self.parse_args(argv)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        if action.choices is not None and value not in action.choices:
            suggestion = suggest_name(str(value), list(map(str, action.choices)))
            raise argparse.ArgumentError(action, f"invalid choice {value}: {suggestion}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message} (see --help)")


def make_number_parser(number_type: type, low: float, high: float = math.inf) -> Callable[[str], Any]:
    """Return an argparse type for a finite int or float in [low, high]."""

    def parse_number(text: str) -> Any:
        value = number_type(text)
        if not (low <= value <= high and value < math.inf):
            bounds = f"at least {low}" if high == math.inf else f"in [{low}, {high}]"
            raise argparse.ArgumentTypeError(f"must be {bounds}, got {text}")
        return value

    parse_number.__name__ = number_type.__name__  # argparse prints it
    return parse_number


parse_positive_int = make_number_parser(int, 1)
parse_non_negative_int = make_number_parser(int, 0)
parse_non_negative_float = make_number_parser(float, 0)
parse_fraction = make_number_parser(float, 0, 1)
parse_time_shift = make_number_parser(float, 0.01, 100)


def parse_path(text: str) -> str:
    """The argparse type of every path flag. It returns a string, since some also take names such as cifar10."""
    text = os.path.expanduser(text)
    user_paths.add(Path(os.path.abspath(text)))
    return text


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or name the extra that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        remedy = f'in the repository, run pip install ".[{extra}]"'
        if __name__.startswith("bimixflow."):  # only this interpreter's pip knows the installed package
            remedy = f'run {shlex.quote(sys.executable)} -m pip install "bimixflow[{extra}]"'
        raise UserError(f"{module} is required: {remedy} ({error})") from error


def import_file(name: str) -> ModuleType:
    spec = importlib.util.spec_from_file_location(Path(name).stem, name)
    if not (spec and spec.loader and Path(name).is_file()):
        raise UserError(f"{name} is not a Python file")
    module = importlib.util.module_from_spec(spec)
    sys.modules.setdefault(spec.name, module)
    sys.path.append(str(Path(name).resolve().parent))  # for the modules beside it, as when it runs as a script
    spec.loader.exec_module(module)
    return module


def describe_user_error(error: BaseException) -> str | None:
    """Return the message for an error that the user can fix, or None for a fault in the code."""
    if isinstance(error, OSError) and isinstance(error.filename, str | Path):
        path = Path(os.path.abspath(error.filename))
        if any(path.is_relative_to(user_path) or user_path.is_relative_to(path) for user_path in user_paths):
            return str(error)
    if isinstance(error, UserError) or (isinstance(error, OSError) and error.errno in DISK_ERRNOS):
        return str(error)
    is_allocation_failure = any(text in str(error) for text in ("out of memory", "allocate memory"))
    if isinstance(error, MemoryError) or (isinstance(error, RuntimeError) and is_allocation_failure):
        return (
            "out of memory. To train, raise --grad-accum or add --grad-checkpointing or --fsdp; "
            "to sample or score, lower --per-proc-batch-size"
        )
    return None


def handle_cli_errors(main: Callable[[list[str] | None], None]) -> Callable[..., None]:
    """Wrap a script's main(argv). A user's error exits with one line; any other keeps its traceback."""

    @wraps(main)
    def run_main(argv: list[str] | None = None) -> None:
        try:
            with exit_stack:
                return main(argv)
        except KeyboardInterrupt:
            raise SystemExit(128 + signal.SIGINT) from None
        except Exception as error:
            if (message := describe_user_error(error)) is None:
                raise
        if os.environ.get("LOCAL_RANK", "") not in ("", "0"):
            time.sleep(3)  # if rank 0 has the same error, torchrun terminates this rank first, so it is printed once
        sys.exit(f"error: {escape_control_characters(message)}")

    return run_main
