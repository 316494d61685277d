"""The matplotlib setup that all plots share, and the display names of runs."""

import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from support.cli import UserError, escape_control_characters, import_optional
from support.filesystem import open_atomic

CREATOR = "a figure by bimixflow"  # stored uncompressed in the metadata of every figure
FORMATS = (".png", ".pdf", ".svg", ".eps")


def check_output_path(path: str | Path) -> None:
    """Validate --out and create its directory. Only a file that contains CREATOR may be overwritten."""
    path = Path(path)
    if path.suffix.lower() not in FORMATS:
        raise UserError(f"--out must end in {' or '.join(FORMATS)}, got {path}")
    if path.exists() and path.stat().st_size and CREATOR.encode() not in path.read_bytes():
        raise UserError(f"{path} exists and was not written by bimixflow: delete it, or choose another --out")
    path.parent.mkdir(parents=True, exist_ok=True)


@contextmanager
def open_figure(path: str | Path, panel_count: int = 1, row_count: int = 1, height: float = 3.4) -> Iterator[Any]:
    """Yield the axes in row-major order and save on exit. Enter it before computing, so that errors surface early."""
    matplotlib = import_optional("matplotlib", "plots")
    check_output_path(path)
    with matplotlib.rc_context({"text.parse_math": False}):  # a $ in a run name must not start mathtext
        figure_class = import_optional("matplotlib.figure", "plots").Figure
        figure = figure_class(figsize=(4.6 * panel_count, height * row_count), layout="constrained")
        axes = figure.subplots(row_count, panel_count, squeeze=False).ravel()
        yield axes
        for axis in axes:
            axis.spines[["top", "right"]].set_visible(False)
            if axis.get_legend_handles_labels()[0]:
                axis.legend(frameon=False, fontsize="small")
        for text in figure.findobj(matplotlib.text.Text):  # control characters are invalid in SVG
            text.set_text("\n".join(map(escape_control_characters, text.get_text().split("\n"))))
        with open_atomic(Path(path)) as file:
            figure.savefig(file, format=Path(path).suffix[1:].lower(), dpi=100, metadata={"Creator": CREATOR})
    print(f"wrote {escape_control_characters(str(path))}", flush=True)


def name_runs(runs: Iterable[str | Path]) -> dict[str, Path]:
    """Map a printable name to each distinct path. The name is the path without the prefix common to all runs."""
    paths = {Path(os.path.abspath(run)): Path(run) for run in runs}
    prefix = os.path.commonpath([absolute_path.parent for absolute_path in paths])
    names = [escape_control_characters(str(absolute_path.relative_to(prefix))) for absolute_path in paths]
    names = [f"./{name}" if name.startswith("_") else name for name in names]  # legends omit labels that start with _
    return dict(zip(names, paths.values(), strict=True))
