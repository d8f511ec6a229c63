"""What all trainers do, and SFTTrainer, with TRL's arguments."""

import copy
import math
import os
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any, ClassVar, NamedTuple

from trimtab import hub, trackers
from trimtab.api import (
    arguments,
    driver,
    loaded_model,
    peft_settings,
    ranks,
    refusals,
    trained_model,
)
from trimtab.api.callbacks import Callbacks, TrainerState
from trimtab.api.config import Config, SFTConfig
from trimtab.api.first_model import FirstModel
from trimtab.api.parking import parked
from trimtab.api.plain import plain
from trimtab.api.publishing import Publisher
from trimtab.api.request import Request
from trimtab.api.rows import Formatter, by_set, prompt_rows, spool
from trimtab.data.memory_rows import Rows, SpooledRows
from trimtab.errors import InputError, TrimtabError, reason_of
from trimtab.host import scratch, terminal
from trimtab.host.files import read_json_object, write_json
from trimtab.settings import config as resolved
from trimtab.settings import subject
from trimtab.settings.entries import is_known
from trimtab.settings.rules import evaluates, may_have_evaluation_rows
from trimtab.settings.sources import Entry, by_name, config_of
from trimtab.settings.traits import Trait
from trimtab.trackers.listeners import Listener
from trimtab.trackers.tracker import Tracker

_NO_EVALUATION_ROWS = "give eval_dataset, test_size or eval_dataset_name"
_HELD_OUT = ("eval_dataset_name", "dataset_test_split", "test_size")
_OF_GENERATION = (*resolved.settings_with(Trait.GENERATION), "seed")


class TrainOutput(NamedTuple):
    global_step: int
    training_loss: float
    metrics: dict[str, float]


class Trainer:
    """Under a launcher, every rank's script makes the same calls. See docs/python.md."""

    config_class: ClassVar[type[Config]] = SFTConfig
    ref_model: Any = None
    is_fsdp_enabled = is_deepspeed_enabled = False  # the script holds no shards

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: None = None,
        train_dataset: Rows | None = None,
        eval_dataset: Rows | None = None,
        processing_class: Any = None,
        *,
        callbacks: Iterable[Any] | None = None,
        peft_config: Any = None,
        quantization_config: Any = None,
        formatting_func: Formatter | None = None,
        tokenizer: Any = None,
        **others: Any,
    ) -> None:
        """`model` is a hub name, a folder, or a loaded Transformers or PEFT model.

        `args` may also be TRL's config, or Transformers'. As in earlier TRL, `others` are settings.
        """
        self._beside = {k: v for k, v in others.items() if is_known(k) and v is not None}
        refused = {name: value for name, value in others.items() if not is_known(name)}
        refusals.refuse_arguments(self, data_collator=data_collator, **refused)
        refusals.refuse_overrides(self)
        self.args = self.config_class() if args is None else args
        self._args = arguments.as_config(self.args, self.config_class, self._beside)
        if tokenizer is not None and processing_class not in (None, tokenizer):
            raise InputError("tokenizer and processing_class both name the tokenizer; keep one")
        self._tokenizer = tokenizer if processing_class is None else processing_class
        self.train_dataset, self.eval_dataset = train_dataset, eval_dataset
        self._formatter = formatting_func
        self._rank_info = ranks.own()
        self.accelerator = ranks.Accelerator(self._args)
        self._publisher = Publisher()
        self._scratch = scratch.Folder()
        self._folder = self._scratch.path
        self._loaded = None if isinstance(model, str | os.PathLike) else model
        self._first = FirstModel(self._loaded)
        self._model: Any = None  # what `model` gives after `train`, unless it is yet to be loaded
        self._wrapper: Any = None  # the PEFT model that `train` has put around the first one
        self._origin: dict[str, str | None] = {}
        self._output: Path | None = None  # once it holds the trained model
        self._trained_with: dict[str, Any] = {}  # that run's settings
        self._trackers: list[Tracker] | None = None
        self._is_running = False
        self._noticed: list[Entry] | None = None

        terminal.mute(self._rank_info.rank > 0)
        self.state = TrainerState(
            is_local_process_zero=self._rank_info.local_rank == 0,
            is_world_process_zero=self._rank_info.rank == 0,
        )
        self._callbacks = Callbacks(self.state, self._tokenizer)
        for callback in callbacks or ():
            self.add_callback(callback)
        held = getattr(model, "peft_config", {})
        if list(held.values()) == [peft_config]:  # the script has applied it already
            peft_config = None
        self._own = (
            [] if peft_config is None else peft_settings.of_lora(peft_config, self._args.objective)
        )
        if quantization_config is not None:
            self._own += peft_settings.of_quantisation(quantization_config)
        for own in arguments.shadowing_fields(self.args, self.config_class):
            if getattr(args, own, None):
                terminal.notice(
                    f"{own} is for the script to apply, as {type(args).__name__} adds it"
                )
        terminal.mute(False)
        self._datasets = {"train": train_dataset, "eval": eval_dataset}
        self._spooled_with = self._row_settings()
        self._rows = self._spool(self._datasets)
        self._own += self._model_entries(model, peft_config is not None)
        self._own += self._reference_entries()
        self._tokenizer_folder = self._write_tokenizer()
        if self._tokenizer is None and (name := self._origin.get("model_name_or_path")):
            # As in TRL, it has by default the tokenizer of the place that it came from.
            revision = self._origin.get("model_revision")
            loaded_model.copy_tokenizer(name, revision, self._folder / "model")
        self._resolve()
        self._callbacks.call("on_init_end")

    def plan(self) -> dict[str, Any]:
        """Prints the plan, and returns what `trimtab plan --json` prints, fitting or not."""
        self._resolve()
        return self._run(self._request("plan", self._entries(), self._rows))

    def train(
        self, resume_from_checkpoint: str | os.PathLike[str] | bool | None = None
    ) -> TrainOutput:
        """Trains, and saves the model in output_dir."""
        refusals.refuse_overrides(self)
        config, entries = self._resolve(), self._entries()
        if "train" not in self._rows and config.dataset_name is None:
            raise InputError("there are no rows to train on; give train_dataset or dataset_name")
        if len(sets := by_set(self.eval_dataset)) > 1 and evaluates(config):
            raise InputError(
                f"eval_dataset has the sets {', '.join(map(str, sets))}, but a run evaluates on "
                "one; give one, or a list to pool them, and call evaluate for each"
            )
        if evaluates(config) and not may_have_evaluation_rows(config):
            raise InputError(f"evaluation is on, but has no rows; {_NO_EVALUATION_ROWS}")
        if resume_from_checkpoint is not None:
            name = "resume_from_checkpoint"
            entries = [entry for entry in entries if entry.name != name]
            entries.append(Entry(name, plain(resume_from_checkpoint, name), origin=name))
        if self._output and not (resume_from_checkpoint or config.resume_from_checkpoint):
            self._notice(
                f"train starts again from the given model; to go on from {self._output}, give that "
                "to a new trainer, or resume from a checkpoint"
            )
        if pushes := config.push_to_hub and self.is_world_process_zero():
            self._publisher.prepare(self._args)
        callbacks, reporting, started = self._callbacks, self._reporting(config), time.monotonic()
        self._run(self._request("train", entries, self._rows), [*reporting, callbacks])

        self._take_result(config)
        loss = fmean(callbacks.losses) if callbacks.losses else math.nan
        metrics = {"train_runtime": time.monotonic() - started, "train_loss": loss}
        callbacks.after_epoch()
        callbacks.on_log(metrics)
        callbacks.call("on_train_end")
        if pushes:
            self._publisher.send(self._result(), self._args, "End of training", None)
        return TrainOutput(self.state.global_step, loss, metrics | {"epoch": self.state.epoch})

    def evaluate(
        self, eval_dataset: Any = None, *, metric_key_prefix: str = "eval"
    ) -> dict[str, float]:
        """The loss and metrics of the model that `train` has saved, or else of the given one."""
        sets = by_set(self.eval_dataset if eval_dataset is None else eval_dataset)
        if sets:
            results = (
                self.evaluate(own, metric_key_prefix=f"{metric_key_prefix}_{name}")
                for name, own in sets.items()
            )
            return {name: value for result in results for name, value in result.items()}
        if isinstance(eval_dataset, str):
            eval_dataset = by_set(self.eval_dataset).get(eval_dataset, eval_dataset)
        config, rows = self._resolve(), self._rows
        superseded: Sequence[str] = ()
        if eval_dataset is not None:
            rows = self._spool({"eval": eval_dataset})
            superseded = _HELD_OUT
        elif not may_have_evaluation_rows(config):
            raise InputError(f"there are no rows to evaluate on; {_NO_EVALUATION_ROWS}")
        entries, replaced = self._of_result(superseded)
        reporting = self._reporting(config)
        start = (config.model_name_or_path, config.model_revision, config.adapter_name_or_path)
        found = self._run(
            replace(self._request("evaluate", entries, rows, replaced), reference=start)
        )

        metrics = {
            metric_key_prefix + name.removeprefix("eval"): value
            for name, value in found.items()
            if name.startswith("eval_")
        }
        for tracker in reporting:
            tracker.on_evaluate(metrics | {"step": self.state.global_step})
        self._callbacks.report_evaluation(metrics)
        return metrics | {"epoch": self.state.epoch}

    def generate(self, prompts: Any, **settings: Any) -> Any:
        """The replies of the model that `train` has saved, or else of the given one.

        A prompt is a text, messages, token ids or a row. A list of them gives a list. `settings`
        are such as max_new_tokens and temperature.
        """
        self._resolve()
        rows, is_one = prompt_rows(prompts)
        if others := sorted(settings.keys() - _OF_GENERATION):
            raise InputError(f"generate takes {', '.join(_OF_GENERATION)}, but not {others[0]}")
        of_rows = resolved.settings_with(Trait.CHOOSES_ROWS)
        entries, replaced = self._of_result([*of_rows, "max_length", *settings])
        entries += [Entry(name, value, origin=name) for name, value in settings.items()]
        spooled = {"eval": SpooledRows.of(rows, "prompts")}
        replies = self._run(self._request("generate", entries, spooled, replaced))["replies"]
        return replies[0] if is_one else replies

    def _of_result(self, superseded: Collection[str]) -> tuple[list[Entry], list[str]]:
        """The settings for the trained model, if there is one, and those of them that name it."""
        saved = subject.as_settings(str(self._output) if self._output else None, [])
        replaced = [name for name, _ in saved.flags]
        gone = {*superseded, *saved.superseded, *replaced}
        entries = [entry for entry in self._entries() if entry.name not in gone]
        return entries + [Entry(name, words[0]) for name, words in saved.flags], replaced

    def save_model(self, output_dir: str | os.PathLike[str] | None = None) -> None:
        """Copies what `train` has saved, with the tokenizer. In output_dir it is there already."""
        result, folder = self._result(), Path(output_dir or self.args.output_dir)
        if self.is_world_process_zero() and folder.resolve() != result.resolve():
            from trimtab.engine import engine  # only here, as it loads torch

            engine.copy_result(result, folder)

    @property
    def model(self) -> Any:
        """The Transformers or PEFT model. One that was given by name is loaded when first used."""
        if self._is_running and self._loaded is None:
            raise InputError("during a run the weights are in the engine; see eval_samples")
        if self._output is None:
            return self._loaded if self._is_running else self._first.show(self._resolve())
        if self._model is None:
            self._model = self._load_result()
        return self._model

    @property
    def processing_class(self) -> Any:
        """After `train`, the tokenizer that was saved, with any added tokens."""
        if self._output is not None and hub.tokenizer_files(self._output):
            return trained_model.load_tokenizer(self._output)
        if self._tokenizer is None:  # from now on, the run takes it as the script leaves it
            self._tokenizer = trained_model.first_tokenizer(self._resolve())
            self._tokenizer_folder = self._write_tokenizer()
        return self._tokenizer

    @property
    def tokenizer(self) -> Any:
        return self.processing_class

    @property
    def hub_model_id(self) -> str | None:
        return self._publisher.repository or self._args.hub_model_id

    def create_model_card(self, model_name: str | None = None, **described: Any) -> None:
        """Writes README.md beside the result. It takes dataset_name and tags too."""
        folder = self._result()
        if self.is_world_process_zero():
            self._publisher.write_card(folder, self._args, model_name=model_name, **described)

    def push_to_hub(
        self,
        commit_message: str | None = None,
        blocking: bool = True,
        token: str | None = None,
        *,
        private: bool | None = None,
        **described: Any,
    ) -> str | None:
        """Uploads the result and its card, and returns the commit's address. It always waits."""
        folder, message = self._result(), commit_message or "End of training"
        self._resolve()
        if not self.is_world_process_zero():
            return None
        self._publisher.prepare(self._args, token, private)
        return self._publisher.send(folder, self._args, message, token, **described)

    def end(self) -> None:
        """In Transformers this ends the group of ranks. Here each call has ended its own."""

    def _result(self) -> Path:
        if self._output is None:
            raise InputError(
                "nothing is trained yet, so there is nothing to save; call train first"
            )
        return self._output

    def log_metrics(self, split: str, metrics: dict[str, float]) -> None:
        if self.is_world_process_zero():
            terminal.say(f"{split}  " + "  ".join(f"{key} {metrics[key]}" for key in metrics))

    def save_metrics(self, split: str, metrics: dict[str, float]) -> None:
        self._record(f"{split}_results.json", metrics)

    def save_state(self) -> None:
        self._record("trainer_state.json", vars(self.state))

    def _record(self, name: str, content: dict[str, Any]) -> None:
        if self.is_world_process_zero():
            Path(self.args.output_dir).mkdir(parents=True, exist_ok=True)
            write_json(Path(self.args.output_dir, name), content)

    def add_callback(self, callback: Any) -> None:
        self._callbacks.add(callback)

    def is_world_process_zero(self) -> bool:
        return self._rank_info.rank == 0

    def is_local_process_zero(self) -> bool:
        return self._rank_info.local_rank == 0

    def _notice(self, text: str) -> None:
        if self.is_world_process_zero():
            terminal.notice(text)

    def _run(self, request: Request, listeners: Sequence[Listener] = ()) -> dict[str, Any]:
        """Until `train` has changed the loaded model, the ranks get it as it is now."""
        if self._output is None:
            self._first.withdraw()
            if self._loaded is not None:
                loaded_model.check(self._loaded, self._resolve().use_peft)
                loaded_model.write(self._loaded, self._folder)
            self._write_tokenizer()
        reference = self.ref_model if "ref_model_name_or_path" in self._origin else None
        if reference is not None and self._output is None:
            loaded_model.write(reference, self._folder / "reference")
        self._is_running = True
        try:
            with parked([self._first.base, self._model, reference]):
                return driver.run(request, listeners)
        finally:
            self._is_running = False

    def _take_result(self, config: resolved.SFTConfig) -> None:
        self._output, self._model = Path(config.output_dir).absolute(), None
        self._trained_with = vars(config)
        if (record := self._output / "training_config.json").is_file():
            self._trained_with = vars(config) | read_json_object(record)
        if (base := self._first.base) is None:
            return
        if self._wrapper is not None:  # the adapter's settings may have changed since
            self._wrapper.unload()
        model = self._with_trained_weights(base)
        self._wrapper = None if model is base else model
        is_quantised = hasattr(loaded_model.base_of(model).config, "quantization_config")
        if is_quantised or not self._trained_with["load_in_4bit"]:
            self._model = model

    def _load_result(self) -> Any:
        output, settings = self._output, self._trained_with
        assert output is not None
        if not (output / hub.ADAPTER_CONFIG).is_file():
            return trained_model.load(str(output))
        whole = trained_model.whole_modules(output)
        if self._loaded is None:
            base = subject.base_of(str(output))
            model = trained_model.load_base(str(base[0]), base[1], settings, whole)
        else:  # which the run has quantised, and which the script keeps as it was
            model = trained_model.load_base(str(self._folder / "model"), None, settings, whole)
            model.name_or_path = model.config.name_or_path = self._loaded.name_or_path
        return self._with_trained_weights(model)

    def _with_trained_weights(self, model: Any) -> Any:
        assert self._output is not None
        added = bool(self._trained_with["additional_special_tokens"])
        return trained_model.with_trained_weights(model, self._output, added)

    def _row_settings(self) -> tuple[Any, ...]:
        """Those that decide what is spooled."""
        return self._args.max_samples, self._formatter and self._args.dataset_text_field

    def _spool(self, datasets: dict[str, Rows | None]) -> dict[str, SpooledRows]:
        args, formatter = self._args, self._formatter
        if formatter and args.objective != "sft":
            raise InputError(f"formatting_func makes text rows, which {args.objective} cannot use")
        if formatter and (args.dataset_name or args.datasets or args.eval_dataset_name):
            raise InputError(
                "formatting_func is for train_dataset and eval_dataset; for rows that are named, "
                "give prompt_format a template file"
            )
        if formatter and args.completion_only_loss and not args.response_template:
            raise InputError(
                "formatting_func makes text rows, in which completion_only_loss finds no "
                "completion; give response_template, or rows with prompt and completion"
            )
        if sets := by_set(datasets.get("eval")):  # of several, `evaluate` takes each in turn
            datasets = datasets | {"eval": next(iter(sets.values())) if len(sets) == 1 else None}
        return {
            split: spool(rows, f"{split}_dataset", args, formatter)
            for split, rows in datasets.items()
            if rows is not None
        }

    def _model_entries(self, model: Any, has_peft_config: bool) -> list[Entry]:
        if self._loaded is None:
            name = plain(model, "model")
            return [] if model is None else [Entry("model_name_or_path", name, origin="model")]
        args = self._args
        loaded_model.check(
            model, has_peft_config or args.use_peft or bool(args.adapter_name_or_path)
        )
        if args.objective == "reward" and not hasattr(loaded_model.base_of(model), "score"):
            raise InputError(
                "the model has no score head; give it by name, or load it with "
                "AutoModelForSequenceClassification and num_labels=1"
            )
        if loaded_model.has_adapter(model) and (has_peft_config or args.adapter_name_or_path):
            other = "peft_config" if has_peft_config else "adapter_name_or_path"
            raise InputError(f"the model has an adapter, and {other} gives another; keep one")
        if loaded_model.has_adapter(model) and args.additional_special_tokens:
            raise InputError(
                "the model's adapter has no rows for additional_special_tokens; give the model "
                "without it, and its LoraConfig as peft_config"
            )
        for name in args.given & {"model_name_or_path", "model_revision", "random_weights"}:
            raise InputError(f"{name} is given, but the model is loaded already; keep one")
        written = loaded_model.describe(model, self._folder)
        self._origin = dict.fromkeys(written) | {"model_name_or_path": loaded_model.name_of(model)}
        if commit := loaded_model.commit_of(model):
            self._origin["model_revision"] = commit
        return [Entry(name, folder, origin="model") for name, folder in written.items()]

    def _reference_entries(self) -> list[Entry]:
        model, name = self.ref_model, "ref_model_name_or_path"
        if model is None:
            return []
        if isinstance(model, str | os.PathLike):
            return [Entry(name, os.fspath(model), origin="ref_model")]
        if not hasattr(model, "save_pretrained") or loaded_model.has_adapter(model):
            raise InputError(
                f"ref_model is a {type(model).__name__}; give a hub name, the folder of a model or "
                "an adapter, or a loaded Transformers model"
            )
        self._origin[name] = loaded_model.name_of(model)
        written = loaded_model.describe(model, self._folder / "reference")
        return [Entry(name, written["model_name_or_path"], origin="ref_model")]

    def _write_tokenizer(self) -> str | None:
        if self._tokenizer is None:
            return None
        if not hasattr(getattr(self._tokenizer, "tokenizer", self._tokenizer), "get_vocab"):
            raise InputError(
                f"processing_class is a {type(self._tokenizer).__name__}; give a Transformers "
                "tokenizer or processor"
            )
        folder = self._folder / ("model" if self._loaded is not None else "tokenizer")
        for earlier in hub.tokenizer_files(folder):
            earlier.unlink()
        try:
            self._tokenizer.save_pretrained(folder)
        except Exception as error:  # the tokenizers library raises no narrower kind
            raise TrimtabError(
                f"the tokenizer cannot be copied to {folder}: {reason_of(error)}"
            ) from error
        return str(folder)

    def _entries(self) -> list[Entry]:
        return list(by_name([*self._args.entries(), *self._own]).values())

    def _resolve(self) -> resolved.SFTConfig:
        """Anew for each call, as the script may have changed `args`, or assigned a dataset."""
        self._args = arguments.as_config(self.args, self.config_class, self._beside)
        datasets = {"train": self.train_dataset, "eval": self.eval_dataset}
        changed = {
            split: rows
            for split, rows in datasets.items()
            if rows is not self._datasets[split] or self._row_settings() != self._spooled_with
        }
        for split, rows in changed.items():
            if isinstance(rows, Iterator) and rows is self._datasets[split]:
                raise InputError(
                    f"{split}_dataset is an iterator, which was read with the settings of then; "
                    "give max_samples and dataset_text_field before the trainer is made"
                )
        kept = {split: rows for split, rows in self._rows.items() if split not in changed}
        self._rows = kept | self._spool(changed)
        self._datasets, self._spooled_with = datasets, self._row_settings()
        entries = self._entries()
        terminal.mute(self._rank_info.rank > 0 or entries == self._noticed)
        try:
            config = config_of(entries, self._rows)
        finally:
            terminal.mute(False)
        self._noticed = entries
        trackers.chosen(config)
        shadowed = arguments.shadowing_fields(self.args, self.config_class)
        self._callbacks.args = seen = copy.copy(self.args)
        used = vars(config) | self._origin
        vars(seen).update(
            {name: used[name] for name in used.keys() - shadowed},
            eval_strategy=config.eval_strategy or "no",
            process_index=self._rank_info.rank,
            local_process_index=self._rank_info.local_rank,
            world_size=config.ranks,
        )
        return config

    def _reporting(self, config: resolved.SFTConfig) -> list[Tracker]:
        """The clients run in the script and stay open, so that it can log to the same run."""
        if self._trackers is None:
            self._trackers = trackers.create(
                trackers.chosen(config) if self._rank_info.rank == 0 else []
            )
            used = vars(config) | self._origin
            for tracker in self._trackers:
                tracker.settings = {name: used[name] for name in resolved.SETTINGS}
        return self._trackers

    def _request(
        self,
        action: str,
        entries: list[Entry],
        rows: dict[str, SpooledRows],
        replaced: Collection[str] = (),
    ) -> Request:
        """`replaced` are the settings that name the trained model, which has its own tokenizer."""
        gone = {*replaced, "model_revision"} if "model_name_or_path" in replaced else replaced
        return Request(
            action,
            [(entry.key, entry.value, entry.origin) for entry in entries],
            {split: f"/proc/{os.getpid()}/fd/{own.file.fileno()}" for split, own in rows.items()},
            None if replaced else self._tokenizer_folder,
            {name: origin for name, origin in self._origin.items() if name not in gone},
            self._rank_info.local_rank,
            self._rank_info.rank == 0,
            bool(self._callbacks.all),
        )


class SFTTrainer(Trainer):
    """Supervised tuning."""
