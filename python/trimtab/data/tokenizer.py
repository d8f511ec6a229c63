"""A model's tokenizer and chat template, through Transformers."""

import inspect
import re
from datetime import datetime
from functools import cached_property, lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

from trimtab import hub
from trimtab.data import cache
from trimtab.data.rows import Row
from trimtab.data.template_limits import TemplateLimits, failing_on_a_row
from trimtab.errors import InputError, reason_of
from trimtab.hub import auto_tokenizer
from trimtab.settings.chat_template import given_template, template_name
from trimtab.settings.config import SFTConfig

Span = tuple[int, int]  # of characters, without its end

_MARGIN_TOKENS = 512
_CLOCK = "strftime_now"  # Transformers' function for templates


class Encoded(NamedTuple):
    ids: list[int]
    offsets: list[Span]  # (0, 0) for a token that the tokenizer put around the text


class Tokenizer:
    """Loads when first used, so that rows of token ids need no tokenizer files."""

    def __init__(self, folder: Path, config: SFTConfig) -> None:
        self._folder = folder
        self._config = config
        self._limits = TemplateLimits(template_name(config))

    @property
    def exists(self) -> bool:
        return auto_tokenizer.exists(self._folder)

    def fingerprint(self) -> list[Any]:
        """All that decides its tokens, found without loading it. config.json picks its class."""
        paths = hub.tokenizer_files(self._folder) + list(self._folder.glob("config.json"))
        return [
            {str(path.relative_to(self._folder)): cache.fingerprint(path) for path in paths},
            given_template(self._config),
            self._config.eos_token,
            self._config.additional_special_tokens,
        ]

    @property
    def writes_date(self) -> bool:
        """Whether its chat template may ask for the time, found without loading it."""
        if (template := given_template(self._config)) is not None:
            return _CLOCK in template
        paths = hub.tokenizer_files(self._folder)
        holders = (".jinja", "_config.json", hub.PROCESSOR_TEMPLATE)
        texts = (path.read_bytes() for path in paths if path.name.endswith(holders))
        return any(_CLOCK.encode() in text for text in texts)

    @cached_property
    def backend(self) -> Any:
        backend = auto_tokenizer.load(self._folder, self._config.model_name_or_path)
        if tokens := self._config.additional_special_tokens:
            backend.add_special_tokens({"additional_special_tokens": tokens}, False)  # keeps others
        for name in ("eos_token", "pad_token"):
            if token := getattr(self._config, name):
                if token not in backend.get_vocab():
                    raise InputError(
                        f"{name} is {token!r}, which is not a token of the vocabulary; "
                        "additional_special_tokens adds one"
                    )
                setattr(backend, name, token)
        if (template := given_template(self._config)) is not None:
            backend.chat_template = template
        if day := self._config.template_date:
            _stop_clock(datetime.fromisoformat(day))
        return backend

    @property
    def has_chat_template(self) -> bool:
        return bool(self.backend.chat_template)

    @cached_property
    def end_token(self) -> str:
        if self.backend.eos_token is None:
            raise InputError("the tokenizer has no end token; name one with eos_token")
        return str(self.backend.eos_token)

    def ended(self, text: str) -> str:
        return text if text.endswith(self.end_token) else text + self.end_token

    def encode(self, texts: list[str], from_template: bool) -> list[Encoded]:
        """A chat template writes any begin token itself."""
        # Tokenizing takes over 100 bytes a character, so of a long text only a start is read: one
        # that reaches far enough past max_length for the cut not to change the tokens kept.
        limit = self._config.max_length
        if limit and self._config.objective == "kto":  # an answer also follows another's prompt
            limit *= 2
        enough = max(map(len, texts), default=0) if limit is None else limit + _MARGIN_TOKENS
        characters = 8 * enough
        done: dict[int, Encoded] = {}
        while waiting := [i for i in range(len(texts)) if i not in done]:
            batch = self.backend(
                [texts[i][:characters] for i in waiting],
                add_special_tokens=not from_template,
                return_offsets_mapping=True,
                return_attention_mask=False,
            )
            for i, ids, offsets in zip(waiting, batch.input_ids, batch.offset_mapping, strict=True):
                if characters >= len(texts[i]) or len(ids) > enough:
                    done[i] = self._begun_once(ids, offsets)
            characters *= 2
        return [done[i] for i in range(len(texts))]

    def _begun_once(self, ids: list[int], offsets: list[Span]) -> Encoded:
        """A text that starts with the begin token does not get another."""
        repeats = len(ids) > 1 and ids[0] == ids[1] and offsets[0] == (0, 0)
        if repeats and ids[0] == self.backend.bos_token_id:
            return Encoded(ids[1:], offsets[1:])
        return Encoded(ids, offsets)

    def chat_template(self, variables: Row) -> str:
        if not self.has_chat_template:
            raise InputError("the tokenizer has no chat template; give one as chat_template_path")
        try:
            chosen = (variables.get("chat_template"), variables.get("tools"))
            return str(self.backend.get_chat_template(*chosen))
        except ValueError as error:
            raise InputError(f"{reason_of(error)}; give one as chat_template_path") from None

    def template_words(self, variables: Row) -> frozenset[str]:
        return _words(self.chat_template(variables))

    def is_option(self, name: str) -> bool:
        """Whether apply_chat_template would act on a name, and not hand it to the template."""
        return name in self._options

    @cached_property
    def _options(self) -> set[str]:
        named = inspect.signature(self.backend.apply_chat_template).parameters
        return {*named, "messages", "conversations"} - {"tools", "documents"}

    def render(self, turns: list[Row], for_reply: bool, variables: Row) -> str:
        template = self.chat_template(variables)
        options = {"chat_template": template, "add_generation_prompt": for_reply}
        with self._limits.running(len(turns)), failing_on_a_row("the chat template"):
            text = self.backend.apply_chat_template(turns, tokenize=False, **variables | options)
        self._limits.check_length(len(text), (turns, variables))
        return str(text)

    def generation_spans(self, turns: list[Row], variables: Row) -> list[Span]:
        """What the template's {% generation %} markers enclose in the text of `render`."""
        from transformers.utils.chat_template_utils import render_jinja_template

        options = {"chat_template": self.chat_template(variables), "add_generation_prompt": False}
        with self._limits.running(len(turns)), failing_on_a_row("the chat template"):
            _, (spans,) = render_jinja_template(
                [turns],
                return_assistant_tokens_mask=True,
                **self.backend.special_tokens_map | variables | options,
            )
        return list(spans)


def _stop_clock(moment: datetime) -> None:
    """For the rest of this process. Transformers hands a template no function of its caller's."""
    from transformers.utils import chat_template_utils

    chat_template_utils.datetime = SimpleNamespace(now=lambda: moment)


@lru_cache(maxsize=8)
def _words(template: str) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", template))
