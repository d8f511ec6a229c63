"""trimtab report"""

from pathlib import Path

from trimtab.errors import InputError
from trimtab.host.terminal import say
from trimtab.report.page import run_page, write_page
from trimtab.report.run import read_run


def run(words: list[str]) -> None:
    if len(words) != 1 or not words[0] or words[0].startswith("--"):
        raise InputError("report takes a run's folder and nothing else: trimtab report OUTPUT_DIR")
    folder = Path(words[0])
    write_page(folder / "report.html", run_page(read_run(folder)))
    say(f"Wrote {folder / 'report.html'}")
