"""The Python commands in a page's `sh` blocks, as bash expands them."""

import argparse
import importlib
import re
import subprocess
from typing import NamedTuple
from unittest.mock import patch

import pytest
from helpers import ROOT

from support.cli import Parser

SHELL_BLOCK = re.compile(r"^```sh\n(.*?)^```", re.MULTILINE | re.DOTALL)
# With an empty PATH nothing is executed: Python commands are printed, and an unknown program is an error.
SHELL_STUBS = r"""
set -eu
PATH= SLURM_CPUS_PER_TASK=1 SLURM_NNODES=1 SLURM_JOB_ID=1 SLURM_JOB_NODELIST=node
python() { [[ $1 != - ]] || set -- - "$(command -p cat)"; printf '%s\t' "$@"; printf '\0'; }
torchrun() { while [[ $1 != -m && $1 != *.py ]]; do shift; done; python "$@"; }
srun() { shift; "$@"; }
for program in make source curl scontrol head; do eval "$program() { :; }"; done
for program in cksum cut; do eval "$program() { command -p $program \"\$@\"; }"; done
"""


class Command(NamedTuple):
    module: str  # "-" for a program on standard input, whose source is argv[0]
    argv: list[str]

    def get_value(self, flag):
        return self.argv[self.argv.index(flag) + 1] if flag in self.argv else None

    def run(self, *extra_flags):
        """A later flag replaces an earlier one, so `extra_flags` can reduce the sizes."""
        print("$", self.module, *self.argv, *extra_flags)  # shown on a failure
        if self.module == "-":
            exec(self.argv[0], {})
        else:
            importlib.import_module(self.module).main([*self.argv, *extra_flags])

    def check_syntax(self):
        """Run the script until its own parser has accepted the flags."""
        if self.module == "-":
            compile(self.argv[0], "stdin", "exec")
            return

        def parse_and_exit(parser, argv):
            assert argv in (self.argv, self.argv[1:])  # without a subcommand's name
            argparse.ArgumentParser.parse_args(parser, argv)
            raise SystemExit(0)

        with patch.object(Parser, "parse_args", parse_and_exit), pytest.raises(SystemExit) as exit_info:
            self.run()
        assert exit_info.value.code == 0


def list_commands(page):
    script = SHELL_STUBS + "".join(SHELL_BLOCK.findall((ROOT / page).read_text()))
    output = subprocess.run(["bash", "-c", script], stdout=subprocess.PIPE, text=True, check=True).stdout
    word_lists = [line.removeprefix("-m\t").split("\t")[:-1] for line in output.split("\0")[:-1]]
    return [Command(script_name.removesuffix(".py"), argv) for script_name, *argv in word_lists]
