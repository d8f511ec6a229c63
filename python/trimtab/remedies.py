"""The smallest changes that make a job fit. Each is found, and checked, by planning it."""

import math
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import islice

from trimtab import choices
from trimtab.choices import Settings
from trimtab.engine import engine
from trimtab.errors import InputError
from trimtab.fitting import search
from trimtab.model import SourceModel
from trimtab.plan import COMMUNICATOR_BYTES, FREE_DISK, FREE_MEMORY, Lengths, Plan
from trimtab.plan_terms import Remedy
from trimtab.settings.config import SFTConfig
from trimtab.settings.rules import gpus_have_bf16

_MIB = 2**20
_SHORTEST_POWER = 6  # of two, in tokens
_GPUS_OF_A_NODE = 8
_BUDGETS = {"device_memory", "host_memory"}
_KEEP_THE_RESULT = {*choices.CHOOSABLE, *_BUDGETS, "nvme_path", "total_train_batch_size"}
_KEEP_THE_RESULT |= {"nproc_per_node", "nnodes"}


def find(config: SFTConfig, model: SourceModel, closest: Plan) -> list[Remedy]:
    return _Search(config, model, closest).run()


class _Search:
    def __init__(self, config: SFTConfig, model: SourceModel, closest: Plan) -> None:
        self._config = config
        self._model = model
        self._closest = closest
        self._fixed = tuple(name for name in choices.CHOOSABLE if name not in closest.chosen)

    def run(self) -> list[Remedy]:
        found = [
            *self._fitting(self._layouts({})),
            *islice(self._fitting(self._more_ranks()), 1),
            *islice(self._fitting(self._methods()), 1),
            *self._longest_rows(),
        ]
        if not found:  # then two kinds of change together
            pairs = (changes for method in self._methods() for changes in self._layouts(method))
            found += islice(self._fitting(pairs), 1)
        found += self._fitting(self._larger_budgets())
        return sorted(dict.fromkeys(found), key=lambda remedy: remedy.changes_result)

    def _plan(
        self, changes: Settings, freed: tuple[str, ...] = (), fastest: bool = False
    ) -> Plan | None:
        """With these flags added, and those settings left out, if the job then fits."""
        config = replace(self._config, **changes, given=self._config.given | changes.keys())
        config = choices.without(config, freed)
        lengths, site = self._closest.lengths, self._closest.site
        if longest := changes.get("max_length"):
            lengths = Lengths(longest, min(longest, lengths.mean), lengths.supervised_share)
        if self._config.ranks == 1 < config.ranks:  # so no communicator has been measured
            site = replace(site, communicator_bytes=COMMUNICATOR_BYTES)
        limits = site.limits | {name: changes[name] for name in _BUDGETS & changes.keys()}
        if "nvme_path" in changes and FREE_MEMORY in limits:  # the plan is for this machine
            limits[FREE_DISK] = shutil.disk_usage(changes["nvme_path"]).free
        try:
            model = self._model
            if changes.keys() & {"use_peft", "load_in_4bit"}:
                model = model.with_method(config)
            plan = search(
                config, model, lengths, replace(site, limits=limits), any_will_do=not fastest
            )
        except InputError:  # such as a method that the model cannot take
            return None
        return plan if plan and plan.fits else None

    def _fitting(self, trials: Iterable[Settings]) -> Iterator[Remedy]:
        for changes in trials:
            if self._plan(changes):
                flags = (f"--{name} {_word(name, value)}" for name, value in changes.items())
                yield Remedy(" ".join(flags), not changes.keys() <= _KEEP_THE_RESULT)

    def _layouts(self, method: Settings) -> Iterator[Settings]:
        """Lets auto-fit have one given setting, or else all of them, or else a disk too."""
        singles: list[tuple[str, ...]] = [(name,) for name in self._fixed]
        disks: list[Settings] = [] if self._config.nvme_path else [{"nvme_path": "."}]
        for disk in [{}, *disks]:
            extra = method | disk
            if not (self._fixed or extra) or not self._plan(extra, self._fixed):
                continue
            enough = [freed for freed in singles if self._plan(extra, freed)]
            if disk and self._plan(extra):
                enough = [()]
            for freed in enough or [self._fixed]:
                if plan := self._plan(extra, freed, fastest=True):
                    yield self._differences(plan, freed) | extra
            return

    def _differences(self, plan: Plan, freed: tuple[str, ...]) -> Settings:
        config = self._config
        changes = {
            name: value
            for name, value in plan.chosen_settings().items()
            if (name in freed and value != getattr(config, name)) or value == "nvme"
        }
        tensor = plan.config.tensor_parallel_size
        if changes and tensor != config.tensor_parallel_size:
            changes["tensor_parallel_size"] = tensor  # a stage that is given might rule it out
            changes["total_train_batch_size"] = config.rows_per_step
        return changes

    def _more_ranks(self) -> Iterator[Settings]:
        config = self._config
        if config.device != "cuda":
            return
        for factor in (2, 4, 8):
            ranks = factor * config.ranks
            local = config.nproc_per_node
            if config.nnodes == 1 and _GPUS_OF_A_NODE % local == 0:
                local = min(ranks, _GPUS_OF_A_NODE)
            mesh = {"nproc_per_node": local, "nnodes": ranks // local}
            changes = {
                name: count for name, count in mesh.items() if count != getattr(config, name)
            }
            yield changes | {"total_train_batch_size": config.rows_per_step}

    def _methods(self) -> Iterator[Settings]:
        """Each saves more than the one before."""
        config = self._config
        if not (config.bf16 or config.fp16):
            yield {"bf16" if config.device == "cpu" or gpus_have_bf16(config) else "fp16": True}
        lora = {} if config.use_peft or self._model.settings.frozen else {"use_peft": True}
        if lora:
            yield lora
        if self._model.description.quantisation == engine.Quantisation.none:
            yield lora | {"load_in_4bit": True}

    def _longest_rows(self) -> list[Remedy]:
        """The longest power of two that fits."""
        found: list[Remedy] = []
        fitting, too_long = _SHORTEST_POWER - 1, math.ceil(math.log2(self._closest.lengths.longest))
        while too_long - fitting > 1:
            power = (fitting + too_long) // 2 if found else _SHORTEST_POWER
            if shorter := list(self._fitting([{"max_length": 2**power}])):
                found, fitting = shorter, power
            else:
                too_long = power
        return found

    def _larger_budgets(self) -> Iterator[Settings]:
        """With a little to spare, since the runtime's share differs between two starts."""
        short = [budget for budget in self._closest.budgets if budget.needed > budget.limit]
        given = {name: getattr(self._config, name) for name in _BUDGETS}
        if all(budget.limit == given.get(budget.name) for budget in short):
            yield {budget.name: (budget.needed // (32 * _MIB) + 2) * 32 * _MIB for budget in short}


def _word(name: str, value: object) -> str:
    return (
        f"{value // _MIB}MiB" if name in _BUDGETS and isinstance(value, int) else str(value).lower()
    )
