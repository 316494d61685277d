from pathlib import Path
from xml.etree import ElementTree

import pytest
from matplotlib.figure import Figure
from plots import get_lines

from experiments.common.figure import FORMATS, name_runs, open_figure
from support.cli import UserError
from support.data.sources import open_image_source


@pytest.mark.parametrize("suffix", FORMATS)
def test_only_generated_figures_are_overwritten(suffix):
    path, contents = Path(f"new/generated{suffix}"), []
    for height in 1, 2:
        with open_figure(path) as (axis,):
            axis.set(xticks=[], yticks=[0, height])
        contents.append(path.read_bytes())
    assert contents[0] != contents[1]

    user_path = Path(f"user{suffix}")
    Figure().savefig(user_path)
    expected = user_path.read_bytes()
    with pytest.raises(UserError, match="not written by bimixflow"), open_figure(user_path):
        pytest.fail("the body must not run")
    assert user_path.read_bytes() == expected


def test_unknown_format_is_rejected_on_entry():
    with pytest.raises(UserError, match="must end in"), open_figure("figure.npz"):
        pytest.fail("the body must not run")


def test_run_names_are_distinct():
    assert list(name_runs(["results/a", "results/b/", "./results/a"])) == ["a", "b"]
    assert list(name_runs(["x/a/run", Path("x/b/run").absolute()])) == ["a/run", "b/run"]
    assert list(name_runs(["."])) == [Path.cwd().name]


def test_any_name_is_literal_text_in_a_valid_svg():
    with open_figure("figure.svg") as (axis,):
        for name in name_runs(["_old", r"$\lr$", "a\x1b[0m\nb"]):
            axis.plot([0, 1], label=name)
        axis.set_title("class \x07\nsecond line")
    assert list(get_lines(axis)) == ["./_old", r"$\lr$", r"a\x1b[0m\nb"]
    assert axis.get_title() == "class \\x07\nsecond line"
    assert ElementTree.parse("figure.svg").getroot().tag.endswith("svg")


def test_generated_figure_is_not_training_data():
    Figure().savefig("user.png")
    with open_figure("curve.png"):
        pass
    assert open_image_source(".").file_names == ["user.png"]
