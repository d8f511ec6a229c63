"""trimtab generate, as each rank runs it."""

import contextlib
import json
import sys
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from trimtab.cli import replies
from trimtab.cli.handover import Handover
from trimtab.cli.source_model import SourceModel
from trimtab.data import prompts
from trimtab.data.sources import Source, Sources
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.host import child, terminal
from trimtab.host.terminal import notice, say
from trimtab.hub.provenance import Provenance
from trimtab.launch import agreement, site
from trimtab.launch.team import Team
from trimtab.settings import for_engine
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.subject import NOT_FOR_GENERATION

Reply = dict[str, Any]  # as --json prints it

_CHAT_TOKENS = 4096


class Generator:
    """The tokenizer stays in a child, so the plan holds here as it does in training."""

    def __init__(self, config: SFTConfig, team: Team, handover: Handover) -> None:
        agreement.same_settings(team, config)
        given = [name for name in NOT_FOR_GENERATION if name in config.given]
        if unused := [name for name in given if getattr(config, name) != SETTINGS[name].default]:
            notice(f"not used by generate: {', '.join(unused)}")
        config = replace(config, objective="sft", test_size=None)
        self._model = SourceModel(
            config, True, True, handover.tokenizer_folder, handover.origin, generating=True
        )
        if handover.tokenizer_folder is None:
            config = replace(config, **Provenance.of(self._model.tokenizer_folder).of_rows(config))
        self._config, self._team, self._rows = config, team, handover.eval_rows
        self._setup = replies.setup_of(config, self._model.tokenizer_folder)
        self._child = child.Lasting([self._rows.file.fileno()] if self._rows else [])
        self._run = engine.Run(None, team.for_engine(), for_engine.console)
        self._replied = 0
        self.rate = ""  # of the last replies

    def close(self) -> None:
        self._child.close()

    def _ask(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._child.call(function, self._setup, *arguments)

    def prompt_of(self, turns: list[dict[str, str]]) -> list[int]:
        return list(self._team.from_leader(lambda: self._ask(prompts.of_turns, turns)))

    def prompts_of_rows(self) -> list[list[int]]:
        def read() -> Any:
            rows = self._rows
            source = Source.of_memory(rows) if rows else Sources(self._config).evaluation_alone()
            return self._ask(prompts.of_source, source)

        found, unused = self._team.from_leader(read)
        if unused:
            notice(f"columns that are not part of the prompts: {', '.join(unused)[:200]}")
        return list(found)

    def load(self, lengths: list[int]) -> None:
        config = self._config
        if "max_length" in config.given and config.max_length and max(lengths) > config.max_length:
            with self._team.unanimous():
                raise InputError(
                    f"prompt {lengths.index(max(lengths)) + 1} has {max(lengths):,} tokens, but "
                    f"max_length is {config.max_length:,}; raise it, or leave it out"
                )
        inputs = for_engine.inputs(config, site.request_of(config, self._team))
        inputs.model, inputs.job.cache = self._model.pretrained, replies.cache_for(config, lengths)
        inputs.save.stop_ids = self._team.from_leader(lambda: self._ask(prompts.end_ids))
        self._run.prepare(inputs)
        self._run.load()

    def text_of(self, ids: list[int]) -> str | None:
        text: str | None = self._ask(prompts.texts, [ids])[0]
        return text

    def replies(
        self, asked: list[list[int]], show: Callable[[int, Reply], None], streams: bool = False
    ) -> None:
        """Shows them in order on rank 0: each when it has ended, or if it `streams` as it grows."""
        waiting: dict[int, Reply] = {}
        shown = tokens = 0

        def on_token(row: int, token: int, stop: engine.Stop) -> None:
            nonlocal shown, tokens
            tokens += 1
            reply = waiting.setdefault(row, {"output_ids": []})
            reply["output_ids"].append(token)
            reply["stop"] = None if stop == engine.Stop.not_yet else stop.name
            while row <= shown and (next_one := waiting.get(shown)):
                if self._team.leads and (streams or next_one["stop"]):
                    text = self.text_of(replies.said(next_one))
                    show(shown, next_one | ({} if text is None else {"text": text}))
                if not next_one["stop"]:
                    break
                del waiting[shown]
                shown += 1

        start = time.monotonic()
        with self._team.unanimous():
            self._run.generate(replies.generation_of(self._config, asked, self._replied), on_token)
        self._replied += len(asked)
        self.rate = f"{tokens:,} tokens, {tokens / (time.monotonic() - start):,.1f} a second"


class _Printer:
    """Writes each reply as far as its text is settled."""

    def __init__(self, heading: Callable[[int], str] | None = None) -> None:
        self._heading = heading
        self._written: int | None = None  # characters of the current reply
        self.last = ""

    def __call__(self, row: int, reply: Reply) -> None:
        if self._written is None and self._heading:
            say(self._heading(row))
        self.last = reply.get("text", " ".join(map(str, reply["output_ids"])))
        # A token may hold only a part of a character.
        settled = self.last if reply["stop"] else self.last.rstrip("\ufffd")
        terminal.write(settled[self._written :] + "\n" * bool(reply["stop"]))
        self._written = None if reply["stop"] else max(len(settled), self._written or 0)
        if reply["stop"] == "length":
            notice(f"the reply is cut off after {len(reply['output_ids']):,} tokens")


def run(config: SFTConfig, options: set[str], team: Team) -> None:
    has_rows = bool(config.dataset_name or config.eval_dataset_name)
    chats = config.prompt is None and not has_rows
    with team.unanimous():
        if config.prompt is not None and has_rows:
            raise InputError("prompt and dataset_name both say what to reply to; keep one")
        if chats and ("json" in options or team.info.ranks > 1 or not sys.stdin.isatty()):
            raise InputError(
                "there is nothing to reply to; give --prompt TEXT or --dataset_name FILE. A chat "
                "needs a terminal and one rank, and has no --json"
            )
    with contextlib.closing(Generator(config, team, Handover())) as generator:
        if chats:
            _chat(generator, config)
            return
        turns = [{"role": "user", "content": config.prompt or ""}]
        asked = generator.prompts_of_rows() if has_rows else [generator.prompt_of(turns)]
        generator.load(list(map(len, asked)))
        if "json" in options:
            generator.replies(asked, lambda _, reply: print(json.dumps(reply), flush=True))
        else:

            def heading(row: int) -> str:
                return f"--- prompt {row + 1}\n{generator.text_of(asked[row]) or ''}\n--- reply"

            generator.replies(asked, _Printer(heading if has_rows else None), streams=True)
        notice(generator.rate)


def texts(config: SFTConfig, team: Team, handover: Handover) -> list[str | list[int]]:
    """For a trainer. Without a tokenizer, a reply is its ids."""
    found: list[Any] = []
    with contextlib.closing(Generator(config, team, handover)) as generator:
        asked = generator.prompts_of_rows()
        generator.load(list(map(len, asked)))
        generator.replies(asked, lambda _, one: found.append(one.get("text", one["output_ids"])))
    return team.from_leader(lambda: found)


def _chat(generator: Generator, config: SFTConfig) -> None:
    import readline  # noqa: F401, which lets `input` edit a line

    most = (config.max_length if "max_length" in config.given else None) or _CHAT_TOKENS
    generator.prompt_of([{"role": "user", "content": "?"}])  # a fault shows before the load
    generator.load([most])
    say("Type a message. /clear starts anew, and Ctrl-D ends.")
    turns: list[dict[str, str]] = []
    while True:
        try:
            message = input("> ")
        except EOFError:
            say()
            return
        if message.strip() in ("", "/clear"):
            turns = [] if message.strip() else turns
            continue
        asking = [*turns, {"role": "user", "content": message}]
        try:
            while len(ids := generator.prompt_of(asking)) > most and len(asking) > 1:
                asking = asking[2:]
                notice(f"the oldest turn is dropped, to keep within max_length {most:,}")
            generator.replies([ids], printer := _Printer(), streams=True)
        except InputError as error:
            notice(str(error))
            continue
        turns = [*asking, {"role": "assistant", "content": printer.last}]
