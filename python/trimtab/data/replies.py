"""Finds the assistant's characters in a chat template that has no generation markers.

A reply is what the template adds to the prompt for it: its content and its end, not its header.
"""

import re
from collections.abc import Callable

from trimtab.data.drafts import common_prefix
from trimtab.data.rows import Row, RowError
from trimtab.data.tokenizer import Span

Render = Callable[[list[Row], bool], str]  # turns, and whether a reply is to follow

MOST_TURNS = 1000  # each reply renders the conversation again
_OPEN_TAG = re.compile(r"[<\[][^>\]\s]*\Z")
_MARK = "\U0010fffdreply\U0010fffd"


def find_replies(
    render: Render, turns: list[Row], text: str, restores: bool
) -> tuple[str, dict[int, Span]]:
    """The text to train on, and in it the replies, by the indices of their turns.

    That is `text`, except that with `restores` a reply keeps a start, such as its reasoning, which
    the template removes once another turn follows: the model has to write it each time.
    """
    if len(turns) > MOST_TURNS:
        raise RowError(
            f"{len(turns):,} messages are over the limit of {MOST_TURNS:,} for finding the replies "
            "in this chat template; split the conversation"
        )
    result, done = "", 0
    spans: dict[int, Span] = {}
    for index, turn in enumerate(turns):
        if turn["role"] != "assistant":
            continue
        prompt = render(turns[:index], True) if index else None
        as_last = text if index == len(turns) - 1 else render(turns[: index + 1], False)
        reply = _after(prompt, as_last)
        if reply is not None and text.startswith(as_last):
            start, end = len(as_last) - len(reply), len(as_last)
        else:
            start, end = _locate(render, turns, index, prompt, text)
        start = max(start, done)
        result += text[done:start]
        if reply is None or not restores or not reply.endswith(text[start:end]):
            reply = text[start:end]
        else:  # what the prompt writes for the model, such as an empty reasoning, stays too
            result += _after(text[:start], prompt or "") or ""
        result += reply
        done = end
        spans[index] = (len(result) - len(reply), len(result))
    return result + text[done:], spans


def _after(prompt: str | None, text: str) -> str | None:
    return text[len(prompt) :] if prompt is not None and text.startswith(prompt) else None


def _locate(render: Render, turns: list[Row], index: int, prompt: str | None, text: str) -> Span:
    """For a template that writes a turn differently once others follow: renders a mark instead."""
    marked = [*turns[:index], {"role": "assistant", "content": _MARK}]
    opening, _, closing = render(marked, False).partition(_MARK)
    before, found, after = render(marked + turns[index + 1 :], False).partition(_MARK)
    if not after.startswith(closing):  # the conversation's own end is in it
        closing = _OPEN_TAG.sub("", closing[: common_prefix(closing, after)])
    rest = after[len(closing) :]
    before = before.removesuffix(_after(prompt, opening) or "")
    start, end = common_prefix(before, text), len(text) - len(rest)
    changed = before[start:]
    moves_others = any(
        t["content"].strip() in changed for t in turns[:index] if t["content"].strip()
    )
    if not found or not text.endswith(rest) or start > end or moves_others:
        raise RowError(
            f"message {index + 1} cannot be told from the others in the chat template's text; give "
            "a chat_template_path with {% generation %} markers around the assistant's part"
        )
    return start, end
