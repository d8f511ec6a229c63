"""Finds the assistant's characters in a chat template that has no generation markers.

A reply is what the template adds to the prompt for it: its content and its end, not its header.
"""

import itertools
import re
from collections.abc import Callable
from typing import NamedTuple

from trimtab.data.drafts import common_prefix
from trimtab.data.omissions import MARKUP
from trimtab.data.rows import Row, RowError
from trimtab.data.tokenizer import Span

Render = Callable[[list[Row], bool], str]  # turns, and whether a reply is to follow
Parts = dict[int, list[Span]]  # of each reply, by the index of its turn

MOST_TURNS = 1000  # each reply renders the conversation again
_OPEN_TAG = re.compile(r"[<\[][^>\]\s]*\Z")
_MARK = "\U0010fffdreply\U0010fffd"
_ANCHOR = "73059182640517"  # digits, which no quoting or change of case alters


class _Reply(NamedTuple):
    start: int  # in the conversation's text
    end: int
    written: str  # in place of these characters
    spans: list[Span]  # in `written`


def find_replies(render: Render, turns: list[Row], text: str, restores: bool) -> tuple[str, Parts]:
    """The text to train on, and in it the replies.

    That is `text`, except that with `restores` a reply keeps a start, such as its reasoning, which
    the template removes once another turn follows: the model has to write it each time.
    """
    if len(turns) > MOST_TURNS:
        raise RowError(
            f"{len(turns):,} messages are over the limit of {MOST_TURNS:,} for finding the replies "
            "in this chat template; split the conversation"
        )
    result, done = "", 0
    spans: Parts = {}
    for index, turn in enumerate(turns):
        if turn["role"] != "assistant":
            continue
        prompt = render(turns[:index], True) if index else None
        as_last = text if index == len(turns) - 1 else render(turns[: index + 1], False)
        if prompt is not None and as_last.startswith(prompt) and text.startswith(as_last):
            own = as_last[len(prompt) :]
            reply = _Reply(len(prompt), len(as_last), own, [(0, len(own))])
        else:
            reply = _locate(render, turns, index, as_last, text, restores)
        first, shift = len(result), len(result) + reply.start - done
        result += text[done : reply.start] + reply.written[max(done - reply.start, 0) :]
        spans[index] = [(max(shift + start, first), shift + end) for start, end in reply.spans]
        done = reply.end
    return result + text[done:], spans


def _locate(
    render: Render, turns: list[Row], index: int, as_last: str, text: str, restores: bool
) -> _Reply:
    """For a template that writes a turn differently once others follow: renders a mark instead.

    The turns before it may differ too, so the texts are compared from an anchor in the last one.
    """
    asked = _anchored(turns[:index])
    marked = [*asked, {"role": "assistant", "content": _MARK}]
    opening, _, last_closing = render(marked, False).partition(_MARK)
    later = turns[index + 1 :]
    answers = list(itertools.takewhile(lambda turn: turn["role"] == "tool", later))
    try:
        followed = render(marked + later, False)
    except RowError:  # the template takes no results without their call
        followed = render(marked + later[len(answers) :], False)
    before, found, after = followed.partition(_MARK)
    closing = _shared(last_closing, after)  # without the conversation's own end
    rest = after[len(closing) :]
    (context, header), (last_context, last_header) = _at_anchor(before), _at_anchor(opening)
    start, end = len(context), len(text) - len(rest)
    if not (found and text.startswith(context) and text.endswith(rest)) or start > end:
        raise _not_found(index)

    written, results, tail = text[start:end], "", ""
    if answers and "tool_calls" in turns[index]:  # a template may write them inside the reply
        bare = [*turns[:index], turns[index] | {"content": ""}]
        called, answered = render(bare, False), render(bare + answers, False)
        if (added := answered.removeprefix(called)) and 0 <= (at := text.find(added, start)) < end:
            as_last, end = called, max(end, at + len(added))
            written, results, tail = text[start:end].partition(added)
    whole = as_last[len(last_context) :].removesuffix(last_closing[len(closing) :])
    body = written[len(_shared(header, written)) :]
    if _has_any(body, answers) and not _has_any(whole, answers):
        raise _not_found(index)
    if restores and as_last.startswith(last_context) and whole.endswith(body):
        written, header = whole, last_header

    # What the prompt writes for the model, such as an empty reasoning, is not the reply's.
    prompt = _at_anchor(render(asked, True))[1] if asked else header
    given = prompt if written.startswith(prompt) else _shared(header, written)
    spans = [(len(given), len(written))]
    if tail:
        spans.append((len(written + results), len(written + results + tail)))
    return _Reply(start, end, written + results + tail, spans)


def _anchored(turns: list[Row]) -> list[Row]:
    """With the anchor after their last words, and inside any markup that a template looks for."""
    for index in reversed(range(len(turns))):
        parts = MARKUP.split(turns[index]["content"])
        for number in range(len(parts) - 1, -1, -2):
            if words := parts[number].rstrip():
                parts[number] = words + _ANCHOR + parts[number][len(words) :]
                anchored = turns[index] | {"content": "".join(parts)}
                return [*turns[:index], anchored, *turns[index + 1 :]]
    return turns


def _at_anchor(text: str) -> tuple[str, str]:
    before, _, after = text.rpartition(_ANCHOR)
    return before.replace(_ANCHOR, ""), after


def _shared(part: str, text: str) -> str:
    """As much of `part` as the text starts with, but not half of a tag."""
    return part if text.startswith(part) else _OPEN_TAG.sub("", part[: common_prefix(part, text)])


def _has_any(text: str, turns: list[Row]) -> bool:
    return any(words in text for turn in turns if (words := turn["content"].strip()))


def _not_found(index: int) -> RowError:
    return RowError(
        f"message {index + 1} cannot be told from the others in the chat template's text; give "
        "a chat_template_path with {% generation %} markers around the assistant's part"
    )
