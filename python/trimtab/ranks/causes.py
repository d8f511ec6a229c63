"""Why a job ended, as ranks tell it to each other and to whatever started them."""

import contextlib
import json
import socket

from trimtab.errors import Failure

_tokens: list[socket.socket] = []


class Loss(Failure):
    """A rank or a node went away. The job itself is sound, so starting it again may help."""


def encode(failure: Failure) -> str:
    return json.dumps([*failure, isinstance(failure, Loss)])


def decode(text: str | bytes) -> Failure:
    message, status, is_loss = json.loads(text)
    return (Loss if is_loss else Failure)(message, status)


def first_to_tell(subject: str) -> bool:
    """Picks one process of a node where there is no store to ask, for as long as that one lives."""
    _tokens.append(socket.socket(socket.AF_UNIX))
    with contextlib.suppress(OSError):
        _tokens[-1].bind(f"\0trimtab {subject}".encode()[:100])  # a name that only one can hold
        return True
    return False
