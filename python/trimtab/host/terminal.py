"""What is written for people. Users' text is never read as markup or as terminal commands."""

import os
import sys

from rich.console import Console

from trimtab.safe_text import for_display
from trimtab.safe_text import plain as plain


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit on the spot; a run first has to save."""
        self.quiet = True
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise BrokenPipeError("standard output was closed")


out = _Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


def mute(muted: bool) -> None:
    """Silences all but errors, for the ranks that do not speak."""
    out.quiet = muted


def say(text: str = "") -> None:
    out.print(for_display(text))


def write(text: str) -> None:
    """A part of a line."""
    out.print(plain(text), end="")


def warn(label: str, text: str) -> None:
    """To standard error, which keeps standard output clean for --json."""
    print(f"{label}: {for_display(text)}", file=sys.stderr)


def notice(text: str) -> None:
    if not out.quiet:
        warn("note", text)


def size_text(size: float) -> str:
    if abs(size) >= 2**30:
        return f"{size / 2**30:,.2f} GiB"
    return f"{size / 2**20:,.1f} MiB"


def seconds_text(seconds: float) -> str:
    return f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s"
