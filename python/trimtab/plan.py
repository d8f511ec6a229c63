"""A job's plan, and how it stands against the budgets."""

from dataclasses import dataclass, field
from typing import Any, Self

from trimtab import choices
from trimtab.data.dataset import Dataset
from trimtab.engine import engine
from trimtab.hardware import Hardware
from trimtab.plan_outline import outline
from trimtab.plan_terms import Budget, Remedy
from trimtab.settings.config import SFTConfig

DEVICE_MEMORY = "device_memory"
FREE_MEMORY = "free memory"
FREE_DISK = "free space of nvme_path"
TIME_PARTS = ("compute", "traffic", "copies", "host")
# A GPU keeps 8 bytes of page table for each pinned page of 4 KiB.
_PINNED_PER_TABLE_BYTE = 512
# What is assumed of a GPU's memory for the rings of a communicator that is not yet measured.
COMMUNICATOR_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Lengths:
    """The longest row decides a job's memory, and the mean one its time."""

    longest: int
    mean: float
    supervised_share: float = 1

    @classmethod
    def of(cls, dataset: Dataset, only: str | None = None) -> Self:
        """For training, which evaluates too, or for `only` one split."""
        summary = dataset.splits[only or "train"]
        longest = summary.longest if only else dataset.longest
        return cls(longest, summary.tokens / summary.rows, summary.supervised / summary.tokens)


@dataclass(frozen=True)
class Site:
    """Where a job is to run."""

    hardware: Hardware
    threads: int
    process_bytes: int  # what a rank holds of its node's memory outside the arenas
    card_bytes: int | None  # the same of its GPU's memory
    limits: dict[str, int]  # of one device, or else of a node
    communicator_bytes: int = 0  # for each, where card_bytes leaves them out


@dataclass(frozen=True)
class Plan:
    """It is the same for every rank."""

    config: SFTConfig  # with the chosen layout
    chosen: list[str]
    fit: engine.Fit
    lengths: Lengths
    workload: engine.Workload
    site: Site
    remedies: list[Remedy] = field(default_factory=list)

    @property
    def job(self) -> engine.Job:
        return self.fit.job

    @property
    def choice(self) -> engine.Candidate:
        return self.fit.candidates[0]

    def _bytes(self, *arenas: engine.Arena) -> int:
        return sum(map(self.job.arena_bytes, arenas))

    @property
    def host_bytes(self) -> int:
        return self._bytes(engine.Arena.host, engine.Arena.shared_host)

    @property
    def disk_bytes(self) -> int:
        return self._bytes(engine.Arena.disk, engine.Arena.shared_disk)

    @property
    def page_table_bytes(self) -> int:
        return self.host_bytes // _PINNED_PER_TABLE_BYTE

    @property
    def runtime_bytes(self) -> int:
        return self.runtime_bytes_of(self.choice)

    def runtime_bytes_of(self, candidate: engine.Candidate) -> int:
        if self.site.card_bytes is None:
            return self.site.process_bytes
        communicators = candidate.needs.communicators * self.site.communicator_bytes
        return self.site.card_bytes + communicators + self.page_table_bytes

    @property
    def peak_bytes(self) -> int:
        """What the promise is about: the process's peak on a CPU, the device's on a GPU."""
        host = self.host_bytes if self.config.device == "cpu" else 0
        return self.job.device_bytes + host + self.runtime_bytes

    @property
    def node_bytes(self) -> int:
        return self.node_bytes_of(self.choice)

    def node_bytes_of(self, candidate: engine.Candidate) -> int:
        return candidate.needs.node + self.config.nproc_per_node * self.site.process_bytes

    @property
    def node_disk_bytes(self) -> int:
        return self.choice.needs.disk

    @property
    def budgets(self) -> list[Budget]:
        needs = {
            DEVICE_MEMORY: self.job.device_bytes + self.runtime_bytes,
            FREE_DISK: self.node_disk_bytes,
        }
        budgets = (
            Budget(name, limit, needs.get(name, self.node_bytes))
            for name, limit in self.site.limits.items()
        )
        return [budget for budget in budgets if budget.needed]

    @property
    def fits(self) -> bool:
        return all(budget.needed <= budget.limit for budget in self.budgets)

    @property
    def tokens_per_second(self) -> float:
        """An estimate."""
        return self.workload.rows * self.workload.row_tokens / self.choice.estimate.seconds

    def chosen_settings(self) -> dict[str, Any]:
        settings = choices.settings_of(self.choice, self.job.model.layers)
        return settings | {"vocabulary_slices": self.job.vocabulary_slices}

    def to_json(self) -> dict[str, Any]:
        job, estimate = self.job, self.choice.estimate
        names = ["device", "bf16", "fp16", "kernels", "nnodes", "nproc_per_node"]
        settings = {name: getattr(self.config, name) for name in names} | self.chosen_settings()
        settings |= {"recomputed_layers": job.recomputed_layers, "threads": self.site.threads}
        each = {
            "device_bytes": job.device_bytes,
            "host_bytes": self.host_bytes,
            "shared_host_bytes": self._bytes(engine.Arena.shared_host),
            "disk_bytes": self.disk_bytes,
            "shared_disk_bytes": self._bytes(engine.Arena.shared_disk),
            "runtime_bytes": self.runtime_bytes,
            "sent_bytes": {"data": job.traffic.data, "tensor": job.traffic.tensor},
            "phases": {phase.name: job.phase_bytes(phase) for phase in engine.Phase},
            "purposes": {phase.name: job.purposes(phase) for phase in engine.Phase},
        }
        return {
            "fits": self.fits,
            "settings": settings,
            "chosen": self.chosen,
            "estimate": {
                "step_seconds": estimate.seconds,
                "tokens_per_second": self.tokens_per_second,
                "hardware": self.site.hardware.name,
                "seconds": {part: getattr(estimate, part) for part in TIME_PARTS},
            },
            "candidates": self._candidates(),
            "remedies": [vars(remedy) for remedy in self.remedies],
            "ranks": [{"rank": rank} | each for rank in range(self.config.ranks)],
            "node": {"host_bytes": self.node_bytes, "disk_bytes": self.node_disk_bytes},
            "budgets": [dict(vars(budget)) for budget in self.budgets],
        } | outline(self.config, job, self.lengths.longest)

    def _candidates(self) -> list[dict[str, Any]]:
        candidates: list[dict[str, Any]] = [
            {
                "settings": choices.settings_of(candidate, self.job.model.layers),
                "step_seconds": candidate.estimate.seconds,
                "device_bytes": candidate.needs.device,
                "node_bytes": self.node_bytes_of(candidate),
                "fits": candidate.fits,
                "chosen": index == 0,
            }
            for index, candidate in enumerate(self.fit.candidates)
        ]
        return sorted(candidates, key=lambda candidate: candidate["step_seconds"])
