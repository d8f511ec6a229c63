"""Ollama's Modelfile. Its template is in Go's language, so it is made from what Jinja's renders."""

from typing import NamedTuple

from trimtab.gguf_export import chat
from trimtab.gguf_export.destination import MODEL
from trimtab.gguf_export.layout import Layout
from trimtab.gguf_export.vocabulary import Vocabulary


class Frame(NamedTuple):
    """The texts between the messages of a chat."""

    start: str  # without a system message
    before_system: str
    after_system: str
    before_reply: str
    after_reply: str
    end: str


def _between(text: str | None, messages: tuple[str, ...]) -> list[str]:
    """Empty unless the text has all messages, in order."""
    parts, rest = [], text or ""
    for message in messages:
        before, found, rest = rest.partition(message)
        if not found:
            return []
        parts.append(before)
    return [*parts, rest]


def _frame(vocabulary: Vocabulary) -> Frame | None:
    def parts(turns: int, system: bool = False) -> list[str]:
        messages = (chat.SYSTEM,) * system + chat.TURNS[:turns]
        return _between(chat.render(vocabulary.tokenizer, turns, system), messages)

    if not (plain := parts(3)):
        return None
    start, *turn, end = plain
    if parts(1) != [start, end] or parts(5) != [start, *turn, *turn, end]:
        return None
    opening = [start, "\n\n"]  # of a template that refuses a system message
    if first := parts(1, system=True):
        opening = first[:2]
        if first[2] != end or parts(3, system=True) != [*opening, *turn, end]:
            return None
    bos = vocabulary.tokenizer.backend.bos_token if vocabulary.adds_bos else ""  # Ollama adds it
    start, before = (vocabulary.spacing.lead + t.removeprefix(bos) for t in (start, opening[0]))
    return Frame(start, before, opening[1], turn[0], turn[1], end)


def _literal(text: str) -> str:
    """A Go string, in which nothing ends the action or the Modelfile's quotes."""
    escaped = (
        r"\n" if c == "\n" else c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}"
        for c in text
    )
    return f'{{{{ "{"".join(escaped)}" }}}}' if text else ""


def _template(frame: Frame) -> str:
    start, before_system, after_system, before_reply, after_reply, end = map(_literal, frame)
    lines = [
        f"{{{{ if .System }}}}{before_system}{{{{ .System }}}}{after_system}",
        f"{{{{- else }}}}{start}{{{{ end }}}}",
        '{{- $last := "none" }}',
        '{{- range .Messages }}{{ if or (eq .Role "user") (eq .Role "assistant") }}',
        f'{{{{- if eq .Role "assistant" }}}}{before_reply}',
        f'{{{{- else if ne $last "none" }}}}{after_reply}{{{{ end }}}}',
        "{{- .Content }}{{ $last = .Role }}{{ end }}{{ end }}",
        f'{{{{- if ne $last "assistant" }}}}{end}{{{{ end }}}}',
    ]
    return "\n".join(lines)


def text(model: Layout, vocabulary: Vocabulary, stops: list[int]) -> tuple[str, list[str]]:
    """The file, and notes for the user."""
    lines, notes = [f"FROM ./{MODEL}"], []
    if not vocabulary.tokenizer.has_chat_template:
        lines.append('TEMPLATE """{{ .Prompt }}"""')
    elif frame := _frame(vocabulary):
        lines.append(f'TEMPLATE """{_template(frame)}"""')
    else:
        notes.append(
            "the chat template does not write all turns alike, so the Modelfile has no TEMPLATE; "
            "add one for Ollama. llama.cpp needs none"
        )
    # A Modelfile has no escapes. Ollama stops at the others too, by their ids.
    words = (vocabulary.texts[token] for token in stops)
    lines += [f'PARAMETER stop "{w}"' for w in words if w.isprintable() and '"' not in w]
    if "rope_factors_short.weight" in model.tensors:
        lines.append(f"PARAMETER num_ctx {model.keys['rope.scaling.original_context_length']}")
    return "\n".join(lines) + "\n", notes
