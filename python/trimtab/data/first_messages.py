"""Conversations as they were read for the checkpoints of formats 1 and 2.

Such a checkpoint holds only a checksum of its tokens, so to resume it they are made again, with all
that this reading ignores or gets wrong.
"""

from typing import Any

from trimtab.data.drafts import Chat
from trimtab.data.fields import DropFields
from trimtab.data.messages import Reading
from trimtab.data.rows import Row, RowError, column, tidied, unpacked
from trimtab.data.tokenizer import Tokenizer

_KEYS = {"from": "role", "value": "content"}
_ROLES = {"human": "user", "gpt": "assistant"}
_SPEAKERS = _ROLES | {"observation": "tool", "function_response": "tool"}
_SPEAKERS |= dict.fromkeys(("chatgpt", "bing", "bard", "bot", "model"), "assistant")


class FirstReading(Reading):
    checks = False

    def __init__(self, tokenizer: Tokenizer) -> None:
        super().__init__(DropFields(None))
        self._tokenizer = tokenizer

    def turns(self, row: Row, name: str) -> list[Row]:
        try:
            return list(map(_turn, column(row, name, list, "a list of messages")))
        except (AttributeError, KeyError, TypeError):
            raise RowError(f'"{name}" is not as it was when the run began') from None

    def chat(self, row: Row, prompt: list[Row], rest: list[Row]) -> Chat:
        others = unpacked(row.get("chat_template_kwargs") or {})
        variables = {"tools": unpacked(row.get("tools") or []) or None}
        variables |= {name: value for name, value in others.items() if value is not None}
        if "chat_template" in variables:
            named = self._tokenizer.backend.chat_template
            if not isinstance(named, dict) or str(variables["chat_template"]) not in named:
                raise RowError(
                    "chat_template_kwargs holds a template, and no code of a row is run any more; "
                    "start a new run from the checkpoint's weights, with chat_template_path"
                )
        return Chat([*prompt, *rest], variables, len(prompt))


def _turn(given: Any) -> Row:
    fields = tidied((str(key), value) for key, value in given.items())
    turn = {_KEYS.get(key, key): value for key, value in fields.items()}
    role, content = turn["role"].strip().lower(), turn.get("content", "")
    if not isinstance(content, str):
        content = "".join(part["text"] for part in content)
    if "from" in fields and role == "function_call":
        calls = found if isinstance(found := unpacked(content), list) else [found]
        tool_calls = [{"type": "function", "function": call} for call in calls]
        return {"role": "assistant", "content": "", "tool_calls": tool_calls}
    roles = _SPEAKERS if "from" in fields else _ROLES
    return turn | {"role": roles.get(role, role), "content": content}
