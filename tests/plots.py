"""Helpers that inspect the figures and tables that a command outputs."""

import re

import numpy as np
from matplotlib.figure import Figure
from PIL import Image


def has_content(path):
    """Return whether the image at `path` is not blank."""
    return np.asarray(Image.open(path)).std() > 10


def capture_figures(monkeypatch):
    """Return a list to which each figure is appended when it is saved."""
    figures = []
    original_savefig = Figure.savefig

    def savefig(figure, *args, **kwargs):
        figures.append(figure)
        original_savefig(figure, *args, **kwargs)

    monkeypatch.setattr(Figure, "savefig", savefig)
    return figures


def get_lines(axis):
    """Return {label: {x: y}} for the lines in the legend."""
    handles, labels = axis.get_legend_handles_labels()
    return {label: dict(line.get_xydata().tolist()) for line, label in zip(handles, labels, strict=True)}


def get_error_bars(axis):
    """Return {label: {x: y}} for the results of errorbar()."""
    return {bars.get_label(): dict(zip(*bars[0].get_data(), strict=True)) for bars in axis.containers}


def parse_tables(text):
    """Return each Markdown table in `text` as a list of {heading: cell}."""
    tables = []
    for block in re.findall(r"(?m)(?:^\|.*\n)+", text):
        headings, _, *rows = ([cell.strip() for cell in line.split("|")[1:-1]] for line in block.splitlines())
        tables.append([dict(zip(headings, row, strict=True)) for row in rows])
    return tables
