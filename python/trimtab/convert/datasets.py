"""The datasets of either tool, as settings."""

from dataclasses import dataclass, field
from typing import Any

from trimtab.convert.job import Job, Kind
from trimtab.convert.section import Section
from trimtab.data.formats import holds_rows

# The names that rows may use without any setting.
MESSAGE_KEYS = {"role": ("role", "from"), "content": ("content", "value")}
ROLES = {
    "system": ("system",),
    "user": ("user", "human"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model"),
    "tool": ("tool", "observation", "function", "function_response"),
}
_BUILDERS = ("json", "csv", "parquet", "arrow", "text")


@dataclass
class Dataset:
    section: Section
    key: str  # of the section, to which notes about the whole dataset go
    path: str
    name: str | None = None
    data_dir: str | None = None
    data_files: list[str] | None = None
    split: str = "train"
    columns: dict[str, str] = field(default_factory=dict)  # theirs, and what trimtab calls each
    reading: dict[str, Any] = field(default_factory=dict)  # the settings that its rows need

    def note(self, remark: str) -> None:
        self.section.note(Kind.LOST, self.key, remark)

    @property
    def location(self) -> str | None:
        """What dataset_name would be, unless it takes a mixture to choose these rows."""
        if self.data_dir or "[" in self.split or "+" in self.split:
            return None
        if not self.data_files:
            return self.path
        file, *others = self.data_files
        return file if self.path in _BUILDERS and not (others or set(file) & set("*?[")) else None

    @property
    def entry(self) -> dict[str, Any]:
        """As an item of `datasets`."""
        names = ("path", "name", "data_dir", "data_files")
        entry = {name: value for name in names if (value := getattr(self, name))}
        return entry | ({} if self.split == "train" else {"split": self.split})


def add_datasets(job: Job, training: list[Dataset], evaluation: list[Dataset]) -> None:
    if len(training) == 1 and (only := training[0]).location:
        job.set(dataset_name=only.location, dataset_config=only.name)
        job.set(dataset_train_split=None if only.split == "train" else only.split)
    elif training:
        job.set(datasets=[dataset.entry for dataset in training])
    _add_reading(job, [*training, *_add_evaluation(job, evaluation)])


def _add_evaluation(job: Job, datasets: list[Dataset]) -> list[Dataset]:
    for other in datasets[1:]:
        other.note("only the first dataset is evaluated")
    if not datasets:
        return []
    first = datasets[0]
    is_same = first.location == job.settings.get("dataset_name")
    if not first.location or first.name != (
        job.settings.get("dataset_config") if is_same else None
    ):
        first.note("not evaluated; save these rows in one file, and give it as eval_dataset_name")
        return []
    job.set(eval_dataset_name=first.location)
    if first.split != "test" and not (first.split == "train" and holds_rows(first.location)):
        job.set(dataset_test_split=first.split)
    return [first]


def _add_reading(job: Job, datasets: list[Dataset]) -> None:
    """One set of settings reads all datasets, and the first to need one decides it."""
    columns: dict[str, str] = {}
    reading: dict[str, Any] = {}
    for dataset in datasets:
        for old, new in dataset.columns.items():
            if columns.setdefault(old, new) != new:
                dataset.note(
                    f"its column {old} is the {new}, but an earlier dataset's is the "
                    f"{columns[old]}; rename one"
                )
        for name, value in dataset.reading.items():
            if reading.setdefault(name, value) != value:
                dataset.note(f"it needs another {name} than an earlier dataset, whose is used")
    job.set(dataset_columns={old: new for old, new in columns.items() if old != new} or None)
    job.unset(*reading)
    job.set(**reading)
