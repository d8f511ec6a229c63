"""What tells one thing from another, by names that people can read."""

import json
from typing import Any

Facts = dict[str, Any]


def difference(ours: Facts, theirs: Facts) -> tuple[str, str, str] | None:
    """The first fact that differs, with the two values as text."""
    for name in ours | theirs:
        if ours.get(name) != theirs.get(name):
            return name, json.dumps(ours.get(name)), json.dumps(theirs.get(name))
    return None
