"""Whether the quotes in a table enclose its cells, or belong to their text.

Spreadsheets and libraries quote a cell and double the quotes in it. People, and programs that join
cells with tabs, do neither, and then two stray quotes would make one cell of all rows between them.
"""

import csv
import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from trimtab.data.rows import RowError
from trimtab.data.text_file import TextFile

SAMPLE = 4 * 2**20  # characters at a file's start that show how it was written
_PROSE = re.compile(r"[,;|] |\d,\d{3}\b")  # where a delimiter is hardly one


class Quoting(NamedTuple):
    delimiter: str
    width: int  # the header's cells
    style: str = "enclosing"  # or "literal", or "unknown"

    def reader(self, lines: Iterable[str], spaced: bool = False) -> Any:
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            skipinitialspace=spaced,
            strict=True,
            quoting=csv.QUOTE_NONE if self.style == "literal" else csv.QUOTE_MINIMAL,
        )

    def judged(self, source: TextFile, header_line: int) -> "Quoting":
        sample = source.start(SAMPLE)
        lines = sample.split("\n")[header_line : -1 if len(sample) == SAMPLE else None]
        if not lines or '"' in lines[0]:
            return self
        written = stray = False
        for taken, cells in self._records(lines, len(sample) < SAMPLE):
            inner = "".join(cells or []).count('"')
            doubled = cells is not None and any(
                _enclosed(c) in "".join(taken) for c in cells if '"' in c
            )
            stray |= cells is None or (inner > 0 and not doubled)
            written |= doubled or (len(taken) > 1 and not self._are_rows(taken))
        fits = all(line.count("\t") == self.width - 1 for line in lines if line.strip())
        if self.delimiter == "\t" and stray and fits:
            return self._replace(style="literal")
        if written and not stray:
            return self
        # Some exports quote every text but the header.
        if all(self._all_quoted(line) for line in lines[1:] if line.strip()) and not stray:
            return self
        return self._replace(style="unknown")

    def check(self, taken: list[str], cells: list[str]) -> None:
        """Refuses a record, of the lines `taken`, that reads as well with its quotes as text."""
        if self.style != "unknown" or '"' not in "".join(taken[:1]):
            return
        if len(taken) > 1 and self._are_rows(taken):
            raise RowError(
                f"a quote opens a cell that spans {len(taken)} lines, though each of "
                'these lines is a whole row; if the quote is text, write the cell as """He said", '
                'or else put every cell of the file, and of its header, in "quotes"'
            )
        if self.delimiter == "\t":
            for cell in cells:
                if (
                    cell
                    and not re.search('[\t\n",;]', cell)
                    and f'"{cell}"' in taken[0].strip("\n").split("\t")
                ):
                    raise RowError(
                        f'the quotes around "{cell[:20]}" may be text or not; remove them, or '
                        'to keep them write the cell as """text"""'
                    )

    def _records(
        self, lines: list[str], whole: bool
    ) -> Iterator[tuple[list[str], list[str] | None]]:
        """Each record's lines and cells. The cells are None where a quote is not closed."""
        reader, start = self.reader(f"{line}\n" for line in lines), 0
        while start < len(lines):
            try:
                cells = next(reader)
            except csv.Error:
                if whole or reader.line_num < len(lines):
                    yield [], None
                return
            yield [f"{line}\n" for line in lines[start : reader.line_num]], cells
            start = reader.line_num

    def _are_rows(self, lines: list[str]) -> bool:
        rows = [line.split(self.delimiter) for line in lines if line.strip()]
        if self.delimiter != "\t" and all(map(_PROSE.search, filter(str.strip, lines[1:]))):
            return False
        return all(len(cells) == self.width and cells[0].strip() for cells in rows)

    def _all_quoted(self, line: str) -> bool:
        cells = line.split(self.delimiter)
        return all(re.fullmatch(r'".*"|[\d.\s-]*', cell) for cell in cells)


def _enclosed(cell: str) -> str:
    return '"' + cell.replace('"', '""') + '"'
