"""Chat templates that the other tools know by name, as Jinja."""

import json
from typing import NamedTuple

_END = "\0"  # stands for the tokenizer's end token


class Layout(NamedTuple):
    """The text before and after the content of each role."""

    turns: dict[str, tuple[str, str]]
    system: str | None = None  # where a conversation has none
    begins: bool = False  # with the begin token
    trims: bool = False

    def jinja(self) -> str:
        content = "message.content" + " | trim" * self.trims
        lines = ["{{- bos_token }}"] * self.begins
        if self.system:
            before, after = self.turns["system"]
            default = " ~ ".join([*_terms(before), _literal(self.system), *_terms(after)])
            lines += ["{%- if messages[0].role != 'system' %}", f"  {{{{- {default} }}}}"]
            lines += ["{%- endif %}"]
        lines += ["{%- for message in messages %}"]
        for i, (role, (before, after)) in enumerate(self.turns.items()):
            lines += [f"  {{%- {'elif' if i else 'if'} message.role == '{role}' %}}"]
            terms = " ~ ".join([*_terms(before), content, *_terms(after)])
            lines += [f"    {{{{- {terms} }}}}"]
        lines += [
            "  {%- else %}",
            "    {{- raise_exception('chat_template has no role ' ~ message.role) }}",
            "  {%- endif %}",
            "{%- endfor %}",
            "{%- if add_generation_prompt %}",
            f"  {{{{- {_literal(self.turns['assistant'][0])} }}}}",
            "{%- endif %}",
        ]
        return "\n".join(lines)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _terms(text: str) -> list[str]:
    before, end, after = text.partition(_END)
    terms = (before and _literal(before), end and "eos_token", after and _literal(after))
    return [term for term in terms if term]


def _by_role(before: str, after: str) -> dict[str, tuple[str, str]]:
    return {role: (before.format(role), after) for role in ("system", "user", "assistant", "tool")}


CHATML = Layout(_by_role("<|im_start|>{}\n", "<|im_end|>\n"))
LLAMA3 = Layout(_by_role("<|start_header_id|>{}<|end_header_id|>\n\n", "<|eot_id|>"), begins=True)
HUMAN = Layout(
    {
        "system": ("System: ", f"{_END}\n"),
        "user": ("Human: ", f"{_END}\n"),
        "assistant": ("Assistant:", f"{_END}\n"),
    }
)
ALPACA = Layout(
    {
        "system": ("", ""),
        "user": ("### Instruction:\n", "\n\n"),
        "assistant": ("### Response:\n", f"{_END}\n\n"),
    },
    system="Below is an instruction that describes a task. Write a response that appropriately "
    "completes the request.\n\n",
)
