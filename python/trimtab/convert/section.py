"""An object of the source file. It knows which keys were read, so that none goes unmentioned."""

from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trimtab.convert.job import Job, Kind, Note
from trimtab.errors import InputError, intended
from trimtab.safe_text import HIDDEN, names_a_secret
from trimtab.settings import values
from trimtab.settings.config import SETTINGS
from trimtab.settings.given import parsed, shown

Verdict = tuple[Kind, str]
Judge = Callable[[str, Any], Verdict | None]
"""What leaving a key out means, or None for a key that it does not know."""

_EMPTY: tuple[Any, ...] = (None, "", [], {})


def matches(key: str, patterns: str) -> bool:
    """Shell patterns, between spaces."""
    return any(fnmatchcase(key, pattern) for pattern in patterns.split())


def as_written(value: Any) -> Any:
    """The reader keeps whole numbers as text. Whatever JSON could not hold becomes text too."""
    if isinstance(value, dict):
        return {str(key): as_written(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_written(item) for item in value]
    if isinstance(value, str):
        is_whole = value.isascii() and value.isdigit() and len(value) < 19
        return int(value) if is_whole and str(int(value)) == value else value
    return value if isinstance(value, int | float | None) else str(value)


def one_or_more(value: Any) -> list[str]:
    """A list, or a text with commas."""
    items = value if isinstance(value, list) else values.text(value).split(",")
    return [values.text(values.text(item).strip()) for item in items]


def word(value: Any) -> str:
    return values.identifier(value).strip().lower()


def mapping(value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ValueError("expected an object, with one `name: value` a line")
    return value


class Section:
    def __init__(self, content: Mapping[Any, Any], job: Job, file: Path, prefix: str = "") -> None:
        self.job, self.file = job, file
        self._content = {str(key): value for key, value in content.items()}
        self._prefix = prefix
        self._asked: set[str] = set()
        self._read: set[str] = set()

    def __contains__(self, key: str) -> bool:
        self._asked.add(key)
        return self._content.get(key) not in _EMPTY

    def peek(self, key: str) -> Any:
        return self._content[key] if key in self else None

    def take(self, key: str, parse: values.Parser, default: Any = None) -> Any:
        if key not in self:
            return default
        self._read.add(key)
        return parsed(parse, self._content[key], self._statement(key))

    def is_blank(self, key: str) -> bool:
        """Where an empty text means more than a key left out."""
        if is_blank := self._content.get(key) == "":
            self._read.add(key)
        return is_blank

    def is_on(self, key: str) -> bool:
        return bool(self.take(key, values.boolean))

    def copy(self, *same: str, **renamed: str) -> None:
        """Keys that mean what a setting does: by its name, or as key=setting."""
        for key, name in ({key: key for key in same} | renamed).items():
            self.job.set(**{name: self.take(key, SETTINGS[name].metadata["parse"])})

    def section(self, key: str) -> "Section":
        return self.within(key, self.take(key, mapping, {}))

    def sections(self, key: str) -> list["Section"]:
        def parse(value: Any) -> list[dict[Any, Any]]:
            if not (isinstance(value, list) and all(isinstance(item, dict) for item in value)):
                raise ValueError("expected a list of objects, each beginning as `- path: ...`")
            return value

        return [
            self.within(f"{key}[{i}]", item) for i, item in enumerate(self.take(key, parse, []))
        ]

    def within(self, name: str, content: Mapping[Any, Any]) -> "Section":
        return Section(content, self.job, self.file, f"{self._prefix}{name}.")

    def note(self, kind: Kind, key: str, remark: str = "") -> None:
        self._read.add(key)
        note = Note(kind, self._prefix + key, as_written(self._content.get(key)), remark)
        if note not in self.job.notes:
            self.job.notes.append(note)

    def dismiss(self, patterns: str) -> None:
        """Keys that the rest of the file leaves nothing to do."""
        for key in self._content:
            if matches(key, patterns):
                self.note(Kind.IDLE, key)

    def error(self, key: str, problem: str) -> InputError:
        return InputError(f"{self._statement(key)}: {problem}")

    def finish(self, judge: Judge = lambda key, value: None) -> None:
        """Notes every key that was not read. One that is unknown may change the result."""
        for key, value in self._content.items():
            if key in self._read:
                continue
            if value in _EMPTY:
                self.note(Kind.IDLE, key)
            elif verdict := judge(key, value):
                self.note(verdict[0], key, verdict[1])
            else:
                meant = intended(key, self._asked - {key})
                self.note(Kind.LOST, key, f"did you mean {meant}?" if meant else "")

    def _statement(self, key: str) -> str:
        value = HIDDEN if names_a_secret(key) else shown(self._content.get(key))
        return f"{self.file}: {self._prefix}{key} is {value if key in self else 'missing'}"
