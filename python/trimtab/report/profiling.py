"""What --profile leaves: a table of the ops, and a trace in Chrome's format."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rich.table import Table

from trimtab.engine import engine
from trimtab.errors import writing
from trimtab.host.terminal import notice, out, say
from trimtab.launch.team import Team

TOTALS = "profile.json"
TRACE = "profile-trace.json"

# Of one rank, which holds 48 bytes for each, and of all, which a viewer has to load.
_MOST_SPANS = 2**16
_MOST_SPANS_IN_ALL = 2**21
_TRACKS = ("", "compute", "communication", "copy")
_FIELDS = ("op", "shape", "stream", "count", "seconds", "flops", "bytes")


def start(run: engine.Run, team: Team) -> engine.Profile:
    return run.start_profile(min(_MOST_SPANS, _MOST_SPANS_IN_ALL // team.info.ranks))


def write(profile: engine.Profile, team: Team, folder: Path) -> None:
    """Each rank streams its part into the folder, and rank 0 joins them: none holds them all."""
    rank = team.info.rank
    summary = {"rank": rank, "steps": profile.steps, "seconds": profile.seconds}
    delay = profile.origin - min(team.gather(profile.origin))
    files = {
        TOTALS: ("ranks", iter([summary | {"ops": _totals(profile)}])),
        TRACE: ("traceEvents", _events(profile, rank, delay)),
    }
    for name, (_, items) in files.items():
        path = folder / f"{name}.{rank}"
        with writing(path), path.open("w", encoding="utf-8") as part:
            for index, item in enumerate(items):
                part.write((",\n" if rank or index else "") + json.dumps(item))
    if any(team.gather(profile.trace_is_cut)):
        notice(f"{TRACE} is full, and ends early; {TOTALS} still counts every op")
    if team.leads:
        for name, (key, _) in files.items():
            _join(folder / name, key, team.info.ranks)


def show(profile: engine.Profile, team: Team, folder: Path) -> None:
    table = Table(box=None, pad_edge=False)
    table.add_column("op", overflow="fold")
    for title in ("count", "seconds", "share", "GFLOP/s", "GB/s"):
        table.add_column(title, justify="right", no_wrap=True)
    totals = _totals(profile)
    for total in totals:
        stream = "" if total["stream"] == "compute" else f"({total['stream']} stream)"
        table.add_row(
            " ".join(filter(None, (total["op"], total["shape"], stream))),
            f"{total['count']:,}",
            f"{total['seconds']:.3f}",
            f"{total['seconds'] / profile.seconds:.1%}",
            *(f"{rate / 1e9:,.1f}" if rate else "" for rate in _rates(total).values()),
        )
    say(
        f"Profile of {profile.steps} step{'s' * (profile.steps != 1)}"
        f"{' on rank 0' if team.info.ranks > 1 else ''}: {profile.seconds:.3f} s, "
        f"{sum(total['flops'] for total in totals) / profile.seconds / 1e9:,.1f} GFLOP/s"
    )
    out.print(table)
    say(f"Wrote {folder / TOTALS}, and {folder / TRACE} for Perfetto.")


def _rates(total: dict[str, Any]) -> dict[str, float]:
    seconds = total["seconds"]
    return {f"{name}_per_second": seconds and total[name] / seconds for name in ("flops", "bytes")}


def _totals(profile: engine.Profile) -> list[dict[str, Any]]:
    totals = [{name: getattr(total, name) for name in _FIELDS} for total in profile.totals()]
    return sorted((total | _rates(total) for total in totals), key=lambda total: -total["seconds"])


def _events(profile: engine.Profile, rank: int, delay: float) -> Iterator[dict[str, Any]]:
    yield {"ph": "M", "name": "process_name", "pid": rank + 1, "args": {"name": f"rank {rank}"}}
    # Viewers take process 0 for the kernel's, and a thread's number for unique among all processes.
    places = {
        stream: {"pid": rank + 1, "tid": 10**6 + len(_TRACKS) * rank + index}
        for index, stream in enumerate(_TRACKS)
    }
    for stream, place in places.items():
        yield {"ph": "M", "name": "thread_name", "args": {"name": stream or "segments"}} | place
    for index in range(profile.spans):
        span = profile.span(index)
        what = span.what
        details = {"step": span.step, "shape": what.shape, "writes": span.buffer}
        details |= {"flops": what.flops, "bytes": what.bytes}
        yield places[what.stream] | {
            "ph": "X",
            "name": what.op,
            "ts": round((delay + span.start) * 1e6, 3),
            "dur": round(what.seconds * 1e6, 3),
            "args": {name: value for name, value in details.items() if value},
        }


def _join(path: Path, key: str, ranks: int) -> None:
    with writing(path), path.open("w", encoding="utf-8") as whole:
        whole.write(f'{{"{key}": [\n')
        for rank in range(ranks):
            source = Path(f"{path}.{rank}")
            with source.open(encoding="utf-8") as part:
                shutil.copyfileobj(part, whole)
            source.unlink()
        whole.write("\n]}\n")
