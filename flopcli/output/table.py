"""A table of text, drawn for the terminal, Markdown or LaTeX. What users wrote stays plain text in each."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple
from unicodedata import east_asian_width

WIDTH = 100
NARROWEST = 10
MARKDOWN_SPECIAL = re.compile(r"[\\`*\[\]<>|~$&]|(?<![^\W_])_|_(?![^\W_])")
LATEX = {character: f"\\{character}" for character in "&%$#_{}"} | {
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "[": "{[}", "*": "{*}", "≥": r"$\geq$", "µ": r"$\mu$"},
}


class Column(NamedTuple):
    title: str
    cells: Sequence[str]
    numeric: bool = False
    shrinks: bool = False  # may be cut to fit the terminal
    one_unit: bool = True  # figures in one unit line up on the decimal point


class Table(NamedTuple):
    columns: list[Column]
    caption: str = ""


def printable(text: str) -> str:
    """Control characters are spelled out, so that a name cannot move the cursor or break a row."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def to_terminal(table: Table) -> str:
    columns = [column._replace(cells=[printable(cell) for cell in column.cells]) for column in table.columns]
    columns = [
        column._replace(cells=_aligned_on_point(column.cells)) if column.numeric and column.one_unit else column
        for column in columns
    ]
    widths = [max(len(column.title) + 2, *map(_width, column.cells), 0) for column in columns]
    flexible = [index for index, column in enumerate(columns) if column.shrinks]
    for _ in range(sum(widths) + 2 * (len(columns) - 1) - WIDTH if flexible else 0):
        widest = max(flexible, key=widths.__getitem__)
        widths[widest] = max(widths[widest] - 1, min(widths[widest], NARROWEST))
    fitted = [column._replace(cells=_fitted(column.cells, width)) for column, width in zip(columns, widths)]
    lines = [line.rstrip() for line in _draw(fitted, "simple").splitlines()]
    return "\n".join([*(_fitted([printable(table.caption)], WIDTH) if table.caption else []), *lines])


def to_markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return MARKDOWN_SPECIAL.sub(r"\\\g<0>", printable(text))

    drawn = _draw([c._replace(cells=[escape(cell) for cell in c.cells]) for c in table.columns], "pipe")
    return f"**{escape(table.caption)}**\n\n{drawn}" if table.caption else drawn


def to_latex(table: Table) -> str:
    def escape(text: str) -> str:
        return "".join(LATEX.get(character, character) for character in printable(text))

    columns = [c._replace(title=escape(c.title), cells=[escape(cell) for cell in c.cells]) for c in table.columns]
    drawn = _draw(columns, "latex_raw")
    return f"% {printable(table.caption)}\n{drawn}" if table.caption else drawn


def _draw(columns: list[Column], style: str) -> str:
    from tabulate import tabulate

    rows = list(zip(*(column.cells for column in columns)))
    alignment = ["right" if column.numeric else "left" for column in columns] if rows else None
    titles = [column.title for column in columns]
    return tabulate(rows, titles, style, colalign=alignment, disable_numparse=True, preserve_whitespace=True)


def _width(text: str) -> int:
    return len(text) if text.isascii() else sum(2 if east_asian_width(c) in "WF" else 1 for c in text)


def _aligned_on_point(cells: Sequence[str]) -> list[str]:
    places = [len(cell) - cell.index(".") if "." in cell else 0 for cell in cells]
    most = max(places, default=0)
    return [cell + " " * (most - own) for cell, own in zip(cells, places)]


def _fitted(cells: Sequence[str], width: int) -> list[str]:
    """Cuts the start of long cells, since paths differ at the end. If two would then read alike, wraps instead."""

    def tail(text: str) -> str:
        kept = text[-(width - 1) :]
        while _width(kept) >= width:
            kept = kept[1:]
        return f"…{kept}"

    cut = [cell if _width(cell) <= width else tail(cell) for cell in cells]
    if len(set(cut)) == len(set(cells)):
        return cut
    step = width if all(_width(cell) == len(cell) for cell in cells) else width // 2
    return ["\n".join(cell[start : start + step] for start in range(0, len(cell), step)) for cell in cells]
