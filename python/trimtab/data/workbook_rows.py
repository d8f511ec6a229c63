"""Reads the table in a workbook of Excel or LibreOffice.

calamine holds a whole sheet, empty cells too, and aborts when memory runs out. So it runs in a
process of its own, under a limit, and writes the sheets as lines of JSON.
"""

import contextlib
import itertools
import json
import os
import resource
import signal
import subprocess
import sys
import zipfile
from collections import Counter
from collections.abc import Collection, Iterator
from typing import IO, Any, NamedTuple

from trimtab.data import table_rows
from trimtab.data.content import Content
from trimtab.data.rows import LONGEST_ROW, TOO_LONG, Placed
from trimtab.errors import InputError, reason_of
from trimtab.host import child

LARGEST = 256 * 2**20  # bytes, unpacked
MOST_MEMORY = 768 * 2**20
_TOO_LARGE = (
    f"is larger than a workbook's limit of {LARGEST >> 20} MiB unpacked, and {MOST_MEMORY >> 20} "
    "MiB of memory for its cells; delete the empty rows and columns, or save it as CSV"
)


class _Sheet(NamedTuple):
    name: str
    visible: bool
    first: list[list[str]]  # of its rows that are not blank

    def header(self, known: Collection[str]) -> tuple[int, int]:
        """How many known names it has, and its index. One name below a full row is a cell."""
        counts = [len({cell.strip().lower() for cell in row} & set(known)) for row in self.first]
        index = counts.index(max(counts))
        filled = [sum(map(bool, row)) for row in self.first[: index + 1]]
        if counts[index] == 1 and max(filled[:-1], default=0) >= max(2, filled[-1]):
            return 0, 0
        return counts[index], index


def read(content: Content, known: Collection[str], notes: Counter[str]) -> Iterator[Placed]:
    with content.seekable() as file:
        _check_size(file, content)
        sheets = [_Sheet(*sheet) for sheet in _ask(file, content)]
        if not sheets:
            return
        sheet = _choose(sheets, known, content)
        for other in sheets:
            if other is not sheet:
                notes[f'sheet skipped, "{other.name}", as the rows are in "{sheet.name}"'] += 1

        titles = sheet.header(known)[1]
        names = [cell.strip().lower() for cell in sheet.first[titles]]

        def records() -> Iterator[tuple[str, list[str]]]:
            for number, cells, not_text in _ask(file, content, json.dumps(sheet.name)):
                if any(names[column] in known for column in not_text):
                    notes["with a number or date, read without its cell's format"] += 1
                yield f"{content}, sheet {sheet.name}, row {number}", cells

        below = itertools.islice(records(), titles, None)
        yield from table_rows.rows_under(names, titles, below, notes)


def _check_size(file: IO[bytes], content: Content) -> None:
    size = os.fstat(file.fileno()).st_size
    if size == 0:
        raise InputError(f"{content} is empty")
    with contextlib.suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(file) as archive:
        size = sum(member.file_size for member in archive.infolist())
    if size > LARGEST:
        raise InputError(f"{content} {_TOO_LARGE}")


def _choose(sheets: list[_Sheet], known: Collection[str], content: Content) -> _Sheet:
    shown = [sheet for sheet in sheets if sheet.visible] or sheets
    most = max(sheet.header(known)[0] for sheet in shown)
    tables = [sheet for sheet in shown if sheet.header(known)[0] >= min(most, 2)]
    if most and len(tables) > 1:
        raise InputError(
            f'{content} has rows in the sheets "{tables[0].name}" and "{tables[1].name}"; hide '
            "all sheets but one, or save each in a file of its own"
        )
    return tables[0]


def _ask(file: IO[bytes], content: Content, *sheet: str) -> Iterator[Any]:
    """A sheet's rows, or else the start of each sheet."""
    command = [sys.executable, "-P", "-m", __name__, str(os.getpid()), str(file.fileno()), *sheet]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, pass_fds=[file.fileno()]
    ) as process:
        assert process.stdout is not None
        for reply in map(json.loads, process.stdout):
            if isinstance(reply, str):
                raise InputError(f"{content}{reply}")
            yield reply
    if process.returncode == -signal.SIGABRT:
        raise InputError(f"{content} {_TOO_LARGE}")
    if process.returncode != 0:
        raise InputError(f"{content} cannot be read as a workbook; save it again, or as CSV")


def _text(value: Any) -> str:
    """As a spreadsheet shows a cell that has no format. Dates are written as in ISO 8601."""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() and abs(value) < 1e16 else f"{value:.15g}"
    return str(value)


def _rows(sheet: Any) -> Iterator[tuple[int, list[str], list[int]]]:
    for number, values in enumerate(sheet.iter_rows() if sheet.height else (), 1):
        if values.count("") < len(values):
            cells = list(map(_text, values))
            if sum(map(len, cells)) > LONGEST_ROW:
                raise InputError(f", sheet {sheet.name}, row {number}: {TOO_LONG}; remove it")
            if any(cell.strip() for cell in cells):
                yield number, cells, [i for i, v in enumerate(values) if not isinstance(v, str)]


def _replies(descriptor: int, names: list[str]) -> Iterator[Any]:
    import python_calamine as calamine

    try:
        with open(f"/proc/self/fd/{descriptor}", "rb") as file:  # noqa: PTH123
            book = calamine.load_workbook(file)
        if names:
            yield from _rows(book.get_sheet_by_name(json.loads(names[0])))
            return
        for sheet in book.sheets_metadata:
            if sheet.typ == calamine.SheetTypeEnum.WorkSheet:
                rows = _rows(book.get_sheet_by_name(sheet.name))
                if first := [row[1] for row in itertools.islice(rows, table_rows.HEADER_LINES)]:
                    yield sheet.name, sheet.visible == calamine.SheetVisibleEnum.Visible, first
                del rows
    except InputError as error:
        yield str(error)
    except MemoryError:
        os.abort()
    except calamine.CalamineError as error:
        if "limit exceeded" in str(error):
            yield f" {_TOO_LARGE}"
        yield f" cannot be read as a workbook ({reason_of(error)}); save it again, or as CSV"


if __name__ == "__main__":
    child.end_with_parent(int(sys.argv[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_MEMORY, MOST_MEMORY))
    for line in _replies(int(sys.argv[2]), sys.argv[3:]):
        print(json.dumps(line))
