"""Tables that fit the terminal. Rich's own take seconds for ten thousand rows."""

import json
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rich.cells import cell_len, set_cell_size

from tune_durable.cli import output

_GAP = "  "
_CUT = "..."


@dataclass
class Column:
    title: str
    values: Sequence[Any]
    #: Longer cells are cut.
    widest: int = 20


def width() -> int:
    return shutil.get_terminal_size().columns


def text_of(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    return "-" if value is None else str(value)


def show(columns: Sequence[Column], indent: str = "") -> list[str]:
    """Prints as many columns as fit, from the left. Returns the titles of the others."""
    room = width() - len(indent) + len(_GAP)
    shown: list[list[str]] = []
    for column in columns:
        cells, size = _laid_out(column)
        if (room := room - size - len(_GAP)) < 0 and shown:
            break
        shown.append(cells)
    title, *rows = (indent + _GAP.join(row).rstrip() for row in zip(*shown, strict=True))
    output.show(output.line(title, "bold"))
    output.show_lines(rows)
    return [column.title for column in columns[len(shown) :]]


def _laid_out(column: Column) -> tuple[list[str], int]:
    cells = [output.escape(text_of(value)) for value in (column.title, *column.values)]
    are_narrow = all(map(str.isascii, cells))
    size = min(max(map(len if are_narrow else cell_len, cells)), column.widest)
    is_numeric = all(each is None or type(each) in (int, float) for each in column.values)
    if size < column.widest and are_narrow:
        return [cell.rjust(size) if is_numeric else cell.ljust(size) for cell in cells], size
    return [_fitted(cell, size, is_numeric) for cell in cells], size


def _fitted(cell: str, size: int, to_the_right: bool) -> str:
    if (spare := size - cell_len(cell)) >= 0:
        return " " * spare + cell if to_the_right else cell + " " * spare
    # Names and paths tend to differ at their ends, so the middle goes.
    half = (size - len(_CUT)) // 2
    end = set_cell_size(cell[::-1], size - len(_CUT) - half)[::-1]
    return set_cell_size(cell, half) + _CUT + end
