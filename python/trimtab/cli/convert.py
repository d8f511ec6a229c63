"""trimtab convert"""

from pathlib import Path

from trimtab.convert import Kind, as_yaml, read_job
from trimtab.errors import InputError
from trimtab.host.terminal import notice
from trimtab.settings import values
from trimtab.settings.given import parsed

_MOST_NAMED = 8


def run(words: list[str]) -> None:
    if len(words) != 1 or not words[0] or words[0].startswith("--"):
        raise InputError("convert takes one YAML file and nothing else: trimtab convert FILE")
    job = read_job(Path(parsed(values.location, words[0], "the file to convert")))
    print(as_yaml(job), end="")
    parts = [f"converted from {job.tool}"]
    for kind, label in ((Kind.LOST, "no counterpart for"), (Kind.INEXACT, "a difference in")):
        if keys := [key[:80] for key in job.keys(kind)]:
            more = f" and {len(keys) - _MOST_NAMED} more" * (len(keys) > _MOST_NAMED)
            parts.append(f"{label} {', '.join(keys[:_MOST_NAMED])}{more}")
    if job.notes:
        parts.append("the comments list all that is left out")
    notice("; ".join(parts))
