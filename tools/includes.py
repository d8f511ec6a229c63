"""Holds the C++ includes to the order of folders in docs/architecture.md: includes.py [ROOT]"""

import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path

TABLE = "docs/architecture.md"
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)')
SLOW_HEADERS = ("ATen/", "torch/")
MAY_BE_SLOW = ("src/kernels/", "src/runtime/communicator.cpp")


def folder_rows(root: Path) -> dict[str, int]:
    """Each folder's line in the table. Folders that share a line may not use each other."""
    section = (root / TABLE).read_text().partition("## Folders")[2].partition("\n## ")[0]
    return {
        folder: row
        for row, cell in enumerate(re.findall(r"^\|([^|]*)\|", section, re.MULTILINE))
        for folder in re.findall(r"`((?:src|include)/\w+)`", cell)
    }


def folder_of(name: str) -> str:
    return "/".join(name.split("/")[:2])


def problems(root: Path) -> Iterator[str]:
    rows = folder_rows(root)
    paths = [path for top in ("include", "src") for path in (root / top).rglob("*")]
    names = sorted(str(path.relative_to(root)) for path in paths if path.is_file())
    for folder in sorted(rows.keys() ^ set(map(folder_of, names))):
        yield f"{folder}: {'is empty, but in' if folder in rows else 'is not in'} {TABLE}"
    for name in names:
        own = folder_of(name)
        for number, line in enumerate((root / name).read_text().splitlines(), 1):
            if not (match := INCLUDE.match(line)):
                continue
            header = match[1]
            if header.startswith(SLOW_HEADERS) and not name.startswith(MAY_BE_SLOW):
                yield f"{name}:{number}: only {' and '.join(MAY_BE_SLOW)} may include {header}"
            places = (Path(name).parent, Path("include"), Path("src"))
            found = (os.path.normpath(place / header) for place in places)
            used = next((folder_of(path) for path in found if path in names), own)
            if used != own and {own, used} <= rows.keys() and rows[used] >= rows[own]:
                yield f"{name}:{number}: includes {header}, but {used} is not above {own}"


def main() -> int:
    found = list(problems(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1]))
    print("\n".join(found) or f"The includes follow the order in {TABLE}")
    return bool(found)


if __name__ == "__main__":
    sys.exit(main())
