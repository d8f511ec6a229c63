"""Takes a job from its settings to a loaded session, new or resumed. Every rank does this."""

import contextlib
import functools
import os
import re
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any

from trimtab import adapter_base, choices, hub, identity, offload, resumed_rows
from trimtab.checkpoint import Checkpoint, find_best
from trimtab.disk_space import require_room
from trimtab.engine import engine
from trimtab.engine_settings import run_settings
from trimtab.errors import DamagedCheckpointError, InputError
from trimtab.facts import Facts
from trimtab.handover import Handover
from trimtab.host.terminal import notice, say
from trimtab.launch import agreement, visibility
from trimtab.launch.team import Team
from trimtab.model import SourceModel
from trimtab.plan import Lengths, Plan
from trimtab.plan_report import print_plan, require_fit
from trimtab.planning import plan_for_launch
from trimtab.run_folder import RunFolder
from trimtab.saving import Saver
from trimtab.settings.config import BATCH_SETTINGS, SETTINGS, SFTConfig
from trimtab.settings.rules import evaluates, unused_settings
from trimtab.settings.sources import INPUT_PATHS


@dataclass(frozen=True)
class Prepared:
    plan: Plan
    model: SourceModel
    saver: Saver
    session: engine.Session
    sampler: engine.Sampler
    eval_rows: engine.RowFile | None
    job: dict[str, Any]  # what a checkpoint records of it
    steps_left: int

    @property
    def steps_per_epoch(self) -> int:
        one_epoch = run_settings(self.plan.config)
        one_epoch.epochs, one_epoch.max_steps = 1, -1
        return engine.Remainder(self.sampler, one_epoch, 0).steps


class Preparation:
    def __init__(
        self, config: SFTConfig, team: Team, folder: RunFolder, handover: Handover
    ) -> None:
        """Finds the checkpoints and reads the data."""
        self._config = config
        self._team = team
        self._folder = folder
        self._origin = handover.origin
        self._facts: Facts = {}
        self.wrote_records = False
        agreement.same_settings(team, config)
        self._candidates = [Path(name) for name in team.from_leader(self._find_checkpoints)]
        visibility.require_shared_output(team, folder)
        if isinstance(config.resume_from_checkpoint, str):
            visibility.require_shared_checkpoint(team, self._candidates[0])
        offload.disk_folder(config)  # refused now, not after tokenising
        earlier = self._first_readable()
        self._model = handover.model(self._pinned(earlier))
        if origin := self._origin.get("model_name_or_path"):
            self._model.require_fits_origin(origin)
        vocabulary = self._model.description.vocabulary
        config = replace(config, template_date=team.from_leader(date.today().isoformat))
        read = functools.partial(handover.dataset, model=self._model)
        self._config, dataset = (
            resumed_rows.read(config, earlier, read) if earlier else (config, read(config))
        )
        with dataset:
            self._data = identity.of_rows(dataset, "train")
            self._eval_data = identity.of_rows(dataset, "eval")
            agreement.same_rows(team, self._data | self._eval_data)
            self._rows = engine.RowFile(dataset.path("train"), vocabulary)
            self._eval_rows = (
                engine.RowFile(dataset.path("eval"), vocabulary) if evaluates(config) else None
            )
        self._dataset = dataset
        # With the step, these decide which rows come next.
        self._data |= {
            "seed": config.seed,
            "shuffle": config.shuffle,
            "packing": config.bin_tokens or False,
        }
        for line in dataset.describe():
            say(line)

    def _first_readable(self) -> Checkpoint | None:
        for path in self._candidates:
            with contextlib.suppress(InputError):  # which `load` reports
                return Checkpoint(path)
        return None

    def _pinned(self, checkpoint: Checkpoint | None) -> SFTConfig:
        """A resumed run takes its hub model at the commit that it was started on."""
        config, before = self._config, checkpoint.job["settings"] if checkpoint else {}
        name, commit = config.model_name_or_path, before.get("model_revision")
        named_commit = _is_commit(config.model_revision)
        if before.get("model_name_or_path") == name and _is_commit(commit) and not named_commit:
            if config.model_revision is not None:
                notice(f"model_revision gives way to {commit}, the commit that the run started on")
            return replace(config, model_revision=commit)
        return config

    def _find_checkpoints(self) -> list[str]:
        """Those to try, in order."""
        wanted = self._config.resume_from_checkpoint
        if self._folder.path.resolve() == Path(str(self._config.model_name_or_path)).resolve():
            raise InputError(
                f"output_dir {self._folder.path} holds another run or model, the one to train; "
                "choose another"
            )
        if wanted and self._folder.path.is_dir() and os.access(self._folder.path, os.W_OK):
            self._folder.claim()  # before looking: the run that is resumed may still be saving
        paths = [Path(wanted)] if isinstance(wanted, str) else []
        if wanted is True:
            paths = list(reversed(self._folder.checkpoints().values()))
        self._folder.check(paths[0] if paths else bool(wanted))
        if isinstance(wanted, str) and not paths[0].is_dir():
            Checkpoint(paths[0].absolute())  # refused now, not after tokenising
        if wanted and not paths:
            notice(f"{self._folder.path} has no checkpoint yet, so the run starts from step 1")
        return [str(path.absolute()) for path in paths]

    def load(self) -> Prepared:
        """Claims the folder, records the plan in it, and then loads."""
        for path in self._candidates:
            try:
                with self._team.sharing_damage():
                    checkpoint = Checkpoint(path)
                    if self._team.leads:
                        checkpoint.state.verify_documents()
                return self._load(checkpoint)
            except DamagedCheckpointError as damage:
                if path == self._candidates[-1]:
                    damage.args = (
                        f"{damage}; resume from another checkpoint, or a copy of this one",
                    )
                    raise
                notice(f"{damage}; trying the checkpoint before it")
        return self._load(None)

    def _load(self, checkpoint: Checkpoint | None) -> Prepared:
        team, model, config = self._team, self._model, self._config
        with team.unanimous():
            if checkpoint:
                checkpoint.require_same(
                    "data", self._data, "resume with the same data, tokenizer and settings for them"
                )
                checkpoint.require_same(
                    "adapter", identity.of_adapter(model), "resume with the same LoRA settings"
                )
                config = checkpoint.continuing(config)
        step = checkpoint.state.progress.step if checkpoint else 0
        # All that grows with the data exists before the plan measures the runtime.
        settings = run_settings(config)
        sampler = engine.Sampler(self._rows, settings)
        remainder = engine.Remainder(sampler, settings, step)
        plan = self._plan(config, checkpoint)
        print_plan(plan)
        with team.unanimous():
            require_fit(plan)
        say()

        facts = self._identity()
        saver = self._saver(config, facts)
        job: dict[str, Any] = {
            "model": facts,
            "adapter": identity.of_adapter(model),
            "data": self._data,
            "eval_data": self._eval_data,
            "first_reading": config.first_reading,
            "template_date": self._dataset.template_date,
            "rows_per_step": config.rows_per_step,
            "base_dtype": saver.base_dtype,
            "settings": _resolved_settings(plan, model, saver) | self._origin,
            "earlier_folders": _earlier_folders(checkpoint),
        }
        agreement.same_model(team, job["model"] | job["adapter"])
        if "model_name_or_path" in self._origin:
            job["model"] = identity.without_config(job["model"])
        with team.unanimous():
            if checkpoint:
                checkpoint.require_same_model(model, job["model"], "resume with the same model")
                _require_continuation(checkpoint, job, remainder.steps)
            else:
                adapter_base.require_its_base(model, facts, self._origin)
        if team.leads:
            require_room(plan, self._folder, saver, remainder.checkpoints, step)
            self._record(job["settings"], plan)
        team.gather(None)  # no rank loads before the plan is on record

        resumed = checkpoint.state if checkpoint else None
        session = offload.load_session(
            plan.config, plan.job, team, model.weights(), settings, resumed
        )
        progress = session.progress
        best_step = progress.best_step
        if best_step and not self._keeps_best(progress, job, remainder.steps):
            progress.best_step = 0
        if team.leads:
            self._folder.rewind(
                step,
                evaluated=step > 0 and not progress.evaluation_pending,
                forgets_best=best_step not in (progress.best_step, step),
            )
        if checkpoint:
            say(f"Resumed from {checkpoint.path}, after step {step}")
        return Prepared(plan, model, saver, session, sampler, self._eval_rows, job, remainder.steps)

    def _keeps_best(self, progress: engine.Progress, job: dict[str, Any], steps_left: int) -> bool:
        """Whether the best checkpoint so far can still become the final model."""
        if not self._config.load_best_model_at_end:
            return False
        if self._team.from_leader(lambda: find_best(progress, job, self._folder.path)):
            return True
        lost = f"checkpoint-{progress.best_step}, the best, is gone or damaged"
        if steps_left == 0:
            with self._team.unanimous():
                raise InputError(f"{lost}; bring it back, or set load_best_model_at_end to false")
        notice(f"{lost}; the best of the later ones will count")
        return False

    def _identity(self) -> Facts:
        """Found once, though a damaged checkpoint may give way to another."""
        self._facts = self._facts or identity.of_model(self._model, self._team)
        return self._facts

    def _saver(self, config: SFTConfig, base: Facts) -> Saver:
        saver = Saver(config, self._model, self._dataset)
        if not saver.adapter:
            return saver
        saver.provenance.bases.append(base)
        if "model_name_or_path" in self._origin:
            name, revision = self._origin["model_name_or_path"], self._origin.get("model_revision")
            origin = {"base_model_name_or_path": name, "revision": revision}
            saver.documents[hub.ADAPTER_CONFIG] |= origin
            if self._team.leads and (source := adapter_base.origin_of(self._model, self._origin)):
                saver.provenance.bases.append(identity.of_model(source, Team()))
        return saver

    def _plan(self, config: SFTConfig, checkpoint: Checkpoint | None) -> Plan:
        lengths = Lengths.of(self._dataset)
        earlier = checkpoint.choices(config, lengths.longest) if checkpoint else {}
        has_disk = config.nvme_path is not None and offload.is_usable(config.nvme_path)
        # Nodes may have other budgets and disks than rank 0, whose settings the checkpoint holds.
        earlier = self._team.gather(earlier)[0]
        if earlier and (all(self._team.gather(has_disk)) or "nvme" not in earlier.values()):
            as_before = choices.with_given(config, earlier)
            plan = plan_for_launch(as_before, self._model, lengths, self._team, advising=False)
            if plan.fits:
                return plan
            del plan
            notice("what the checkpoint's plan chose does not fit here, so it is chosen again")
        return plan_for_launch(config, self._model, lengths, self._team)

    def _record(self, settings: dict[str, Any], plan: Plan) -> None:
        self._folder.claim()
        resumed = self._candidates[0] if self._candidates else self._config.resume_from_checkpoint
        self._folder.check(resumed if isinstance(resumed, Path) else bool(resumed))  # again, locked
        self.wrote_records = True
        self._folder.begin({"training_config.json": settings, "plan.json": plan.to_json()})


def _is_commit(revision: Any) -> bool:
    return re.fullmatch("[0-9a-f]{40}", str(revision)) is not None


def _earlier_folders(checkpoint: Checkpoint | None) -> list[str]:
    """Where the run has been before, and so where its best checkpoint may lie."""
    if checkpoint is None:
        return []
    folders = [str(checkpoint.path.parent), *checkpoint.job.get("earlier_folders", [])]
    return list(dict.fromkeys(folders))


def _require_continuation(checkpoint: Checkpoint, job: dict[str, Any], steps_left: int) -> None:
    step = checkpoint.state.progress.step
    if steps_left < 0:
        raise InputError(
            f"{checkpoint.path} is of step {step}, but this run ends at {step + steps_left}; raise "
            "max_steps or num_train_epochs"
        )
    if job["settings"]["load_best_model_at_end"] and checkpoint.state.progress.best_step:
        checkpoint.require_same(
            "eval_data", job["eval_data"], "the best model has to be chosen on the same rows"
        )
    checkpoint.note_changes(job["settings"])


def _resolved_settings(plan: Plan, model: SourceModel, saver: Saver) -> dict[str, Any]:
    """Every setting as it was used, so that the file repeats the run from any folder."""
    settings = {name: getattr(plan.config, name) for name in SETTINGS} | plan.chosen_settings()
    for name in INPUT_PATHS:
        if isinstance(settings[name], str) and Path(settings[name]).exists():
            settings[name] = str(Path(settings[name]).absolute())
    settings["output_dir"] = str(Path(plan.config.output_dir).absolute())
    # Named again, the same checkpoint would take the run back there.
    settings["resume_from_checkpoint"] = bool(plan.config.resume_from_checkpoint) or None
    settings |= dict.fromkeys(unused_settings(plan.config).keys() - BATCH_SETTINGS)
    settings |= model.lora.settings() if model.lora else {}
    if model.settings.quantisation != engine.Quantisation.none:  # perhaps as its adapter records
        settings |= model.base_settings
    settings["model_revision"] = model.repository.commit
    # Given, it would also hold for what an adapter saves in its base's dtype.
    return settings | {"save_dtype": None if saver.base_dtype else saver.dtype.name}
