"""Finds what a chat template leaves out of a conversation.

That a text is in the result proves little, since another message may have the same words. So the
template also writes a copy of the conversation, in which each text is a tag of its own.
"""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from trimtab.data.drafts import Chat
from trimtab.data.fields import is_metadata, way_out
from trimtab.data.messages import CONTENT_WITH_CALLS, REASONING, THINK
from trimtab.data.rows import Row, RowError, excerpt

Write = Callable[[Chat], str]

# At these a template may split a content, and keep only a part.
MARKUP = re.compile(r"(</?(?:think|thinking|tool_response)>|\[/?THINK\]|<\|\w+\|?>|<\w+\|>)")
_TAG = re.compile(r"zqx(\d+)xqz", re.IGNORECASE)
_WORD = re.compile(r"\w+")
_LINKS = ("role", "tool_call_id")  # a result's place after its call says the same
_OF_CALL = ("name", "arguments")
_MOST_KNOWN = 4096


class Piece(NamedTuple):
    turn: int | None  # None for the tools
    field: str
    text: str


class Omissions:
    def __init__(self) -> None:
        self._written: dict[int, set[int] | None] = {}  # the tags, by the hash of a tagged copy
        self.unused: set[str] = set()  # the metadata of messages that was not written

    def first(self, chat: Chat, text: str, write: Write, manner: object) -> Piece | None:
        """The first piece that is not in `text`, which `write` made in the given `manner`."""
        tagged = _Tagged(chat)
        if (key := hash(repr((manner, tagged.chat)))) not in self._written:
            if len(self._written) == _MOST_KNOWN:
                self._written.clear()
            try:
                self._written[key] = set(map(int, _TAG.findall(write(tagged.chat))))
            except RowError:  # the template looks into the texts
                self._written[key] = None
        written, position = self._written[key], 0
        for piece, number in tagged.pieces.items():
            if piece.text and (written is None or number in written):
                position = text.find(piece.text, position)
                if position >= 0 or _is_rewritten(piece.text, text):
                    position = max(position, 0)
                    continue
            if piece.turn is None and _system_has_tools(chat):
                continue
            if is_metadata(piece.field):
                self.unused.add(piece.field)
            elif not _steers(piece, chat, text, write):
                return piece
        return None


def refusal(piece: Piece, chat: Chat) -> RowError:
    field = piece.field
    what = excerpt(field)
    if piece.turn is not None:
        turn = chat.turns[piece.turn]
        role = excerpt(turn["role"])
        if field == "reasoning":
            field = next(name for name in REASONING if piece.text in str(turn.get(name, "")))
        what = f"{excerpt(field)} in a message of the role {role}"
        if field == "content" and piece.text in turn["content"].rpartition("</think>")[0]:
            field, what = THINK, f"the <think> part of a message of the role {role}"
        elif field == "content" and "tool_calls" in turn:
            field, what = CONTENT_WITH_CALLS, "the content of a message with tool calls"
        elif field == "content":
            field, what = turn["role"], f"messages of the role {role}"
    example = f", such as {excerpt(piece.text)}" if piece.text else ""
    return RowError(
        f"the chat template leaves out {what}{example}; give a chat_template_path that writes it, "
        f"or {way_out(field)}"
    )


class _Tagged:
    def __init__(self, chat: Chat) -> None:
        self.pieces: dict[Piece, int] = {}
        self._called: set[str] = set()
        turns = [self._turn(index, turn) for index, turn in enumerate(chat.turns)]
        tools = self._schema(chat.variables.get("tools"))
        self.chat = Chat(turns, chat.variables | {"tools": tools})

    def _tag(self, turn: int | None, field: str, text: str) -> str:
        if not (text := text.strip()):
            return ""
        return f"zqx{self.pieces.setdefault(Piece(turn, field, text), len(self.pieces))}xqz"

    def _turn(self, index: int, turn: Row) -> Row:
        tagged = dict(turn)
        for field, value in turn.items():
            if field == "content":
                parts = MARKUP.split(value)
                parts[::2] = [self._tag(index, field, part) for part in parts[::2]]
                tagged[field] = "".join(parts)
            elif field == "tool_calls":
                tagged[field] = [self._call(index, call) for call in value]
            elif field == "name" and turn["role"] == "tool" and str(value) in self._called:
                continue
            elif field not in _LINKS:
                before = len(self.pieces)
                # Transformers gives a template the reasoning under each of its names.
                name = "reasoning" if field in REASONING and isinstance(value, str) else field
                tagged[field] = self._strings(index, name, value)
                if len(self.pieces) == before and not isinstance(value, str):
                    self.pieces[Piece(index, field, "")] = before
        return tagged

    def _call(self, index: int, call: Row) -> Row:
        self._called.add(call["function"]["name"])
        tagged = dict(call)
        for field, value in call.items():
            if field == "function":
                tagged[field] = {
                    key: self._strings(index, "tool_calls" if key in _OF_CALL else key, item)
                    for key, item in value.items()
                }
            elif field not in ("id", "type", "index"):
                tagged[field] = self._strings(index, field, value)
        return tagged

    def _strings(self, index: int, field: str, value: Any) -> Any:
        if isinstance(value, dict):
            return {key: self._strings(index, field, item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._strings(index, field, item) for item in value]
        return self._tag(index, field, value) if isinstance(value, str) else value

    def _schema(self, value: Any, key: str = "") -> Any:
        """Some templates write a schema in a notation of their own, without JSON's keywords."""
        if isinstance(value, dict):
            return {name: self._schema(item, name) for name, item in value.items()}
        if isinstance(value, list):
            return [self._schema(item, key) for item in value]
        is_prose = isinstance(value, str) and key in ("name", "description", "enum")
        return self._tag(None, "tools", value) if is_prose else value


def _is_rewritten(piece: str, text: str) -> bool:
    """A template may move a text, quote it as JSON, or change its spaces or its case."""
    quoted = (json.dumps(piece, ensure_ascii=escaped)[1:-1] for escaped in (False, True))
    if piece in text or any(spelling in text for spelling in quoted):
        return True
    folded = text.casefold()
    words = set(_WORD.findall(piece.casefold())) - set(_WORD.findall(folded))
    return all(word in folded for word in words)


def _system_has_tools(chat: Chat) -> bool:
    """Some datasets write the schemas into the system prompt, and keep a column of them too."""
    system = " ".join(turn["content"] for turn in chat.turns if turn["role"] == "system")
    words = set(_WORD.findall(system))
    functions = [tool.get("function", tool) for tool in chat.variables["tools"]]
    spellings = (json.dumps(functions), json.dumps(functions, ensure_ascii=False), repr(functions))
    return any(words.issuperset(_WORD.findall(spelling)) for spelling in spellings)


def _steers(piece: Piece, chat: Chat, text: str, write: Write) -> bool:
    """Whether a field is a switch of the template, which acts on it without writing it."""
    if piece.turn is None or piece.field in ("content", "tool_calls", "reasoning"):
        return False
    turns = list(chat.turns)
    turns[piece.turn] = {k: v for k, v in turns[piece.turn].items() if k != piece.field}
    try:
        return write(chat._replace(turns=turns)) != text
    except RowError:
        return True
