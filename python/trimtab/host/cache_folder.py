"""Where trimtab keeps what it can make again."""

import os
from pathlib import Path


def folder_for(kind: str) -> Path | None:
    """None if nothing is to be kept."""
    given = os.environ.get("TRIMTAB_CACHE")
    if given == "off":
        return None
    caches = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    try:
        return Path(given or f"{caches}/trimtab").expanduser() / kind
    except RuntimeError:  # a container's user may have no home
        return None
