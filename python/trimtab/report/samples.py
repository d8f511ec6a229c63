"""samples.jsonl: what the model replied to some rows at each evaluation."""

import json
from dataclasses import dataclass
from pathlib import Path

from trimtab.host.files import read_text
from trimtab.report.shapes import ShapeError, shaped


@dataclass(frozen=True)
class Reply:
    step: int
    row: int
    output_ids: list[int]
    stop: str
    prompt: str | None = None
    text: str | None = None
    expected: str | None = None


def read_samples(path: Path) -> list[list[Reply]]:
    """The replies to each row, by step. A last line that is not whole is left out."""
    rows: dict[int, dict[int, Reply]] = {}
    for number, line in enumerate(read_text(path, limit=2**32).split("\n")[:-1], 1):
        try:
            reply = shaped(Reply, json.loads(line))
        except ShapeError as error:
            raise ShapeError(f"line {number}: {error}") from None
        except (ValueError, RecursionError):
            raise ShapeError(f"line {number} is not valid JSON") from None
        rows.setdefault(reply.row, {})[reply.step] = reply
    return [[steps[step] for step in sorted(steps)] for _, steps in sorted(rows.items())]
