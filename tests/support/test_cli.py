"""Path flags, and which errors are reported in one line."""

import errno
import os
from pathlib import Path

import pytest
import torch
from helpers import build_argv, build_tiny_run_argv, run_expecting_error, train, write_image_directory

import biflow
import mixflow
import sample
from support.cli import Parser, parse_path


@pytest.mark.parametrize("script", [biflow, mixflow, sample])
def test_every_free_text_flag_is_parsed_as_path(script):
    actions = script.add_flags(Parser(None))._actions
    untyped = {action.dest for action in actions if not (action.type or action.choices or action.nargs == 0)}
    assert untyped <= {"model"}
    assert sum(action.type is parse_path for action in actions) >= 6


def test_tilde_is_expanded_after_equals_sign(monkeypatch):
    monkeypatch.setenv("HOME", str(Path("home").absolute()))
    write_image_directory("home/images", ["0.png"])
    flags = "--data-path=~/images --results-dir=~/parent --cache-dir=~/cache --max-steps 1"
    biflow.main(build_tiny_run_argv("unused", "unused", flags))
    mixflow.main(build_argv("--init-from=~/parent --results-dir=~/child --max-steps 1"))
    assert os.listdir() == ["home"] and sorted(os.listdir("home")) == ["cache", "child", "images", "parent"]


def test_tilde_with_unknown_user_is_literal(data):
    assert train(biflow, data, "~no-such-user", "--max-steps 1")["step"] == 1
    assert Path("./~no-such-user/log.jsonl").exists()


def test_control_characters_in_names_are_escaped(capsys):
    write_image_directory("in", ["\x1b[2Jcat/0.png", "two\nlines/1.png"])
    train(biflow, "in", "run\x1b[0m", "--max-steps 1")
    output = capsys.readouterr().out
    assert "\x1b" not in output and r"\x1b[2Jcat, two\nlines" in output and r"run\x1b[0m" in output
    assert r"missing\x1b\n" in run_expecting_error(biflow.main, build_tiny_run_argv("missing\x1b\n", "out"))


@pytest.mark.parametrize("flag", ["--results-dir", "--cache-dir"])
def test_error_on_users_path_gets_one_line(data, flag):
    Path("file").touch()
    assert "file/directory" in run_expecting_error(
        biflow.main, build_tiny_run_argv(data, "out", flag, "file/directory")
    )


@pytest.mark.parametrize(
    "error", [FileNotFoundError(errno.ENOENT, "No such file", "weights.bin"), OSError(errno.EBADF, "Bad descriptor")]
)
def test_os_error_from_code_keeps_traceback(data, monkeypatch, error):
    def raise_error(*args, **options):
        raise error

    monkeypatch.setattr(biflow, "biflow_loss", raise_error)
    with pytest.raises(OSError) as raised:
        biflow.main(build_tiny_run_argv(data, "out"))
    assert raised.value is error


def test_out_of_memory_error_names_flags(data, monkeypatch):
    monkeypatch.setattr(biflow, "biflow_loss", lambda *args, **options: torch.empty(2**60, dtype=torch.uint8))
    assert "--grad-accum" in run_expecting_error(biflow.main, build_tiny_run_argv(data, "out"))
