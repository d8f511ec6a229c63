"""What became of the rows of one split."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field


@dataclass
class Summary:
    form: str = ""
    unused_columns: list[str] = field(default_factory=list)
    rows: int = 0
    tokens: int = 0
    supervised: int = 0
    truncated: int = 0
    dropped: dict[str, int] = field(default_factory=Counter)  # by reason
    notes: dict[str, int] = field(default_factory=Counter)  # other things that were counted


def summary_lines(label: str, summary: Summary, files: Sequence[str] = ()) -> list[str]:
    parts = [f"{summary.rows:,} rows, {summary.tokens:,} tokens, {summary.supervised:,} supervised"]
    if summary.truncated:
        parts.append(f"{summary.truncated:,} truncated")
    parts += [f"{count:,} dropped, {why}" for why, count in summary.dropped.items()]
    parts += [f"{count:,} {what}" for what, count in summary.notes.items()]
    lines = [f"{label:<7}{'; '.join(parts)}"]
    if summary.form:
        unused = ", ".join(summary.unused_columns)
        lines.append(f"       {summary.form}" + (unused and f"; columns not used: {unused}"))
    lines += [f"       {'    ' if index else 'from'} {line}" for index, line in enumerate(files)]
    return lines
