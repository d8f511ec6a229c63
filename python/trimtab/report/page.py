"""Fills the templates, which escape every value, and writes the page."""

import contextlib
import json
import os
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from statistics import median
from typing import Any

import jinja2
from markupsafe import Markup

from trimtab.errors import InputError
from trimtab.host.terminal import seconds_text, size_text
from trimtab.report import bars, charts
from trimtab.report.axes import number_text
from trimtab.report.records import PlanRecord
from trimtab.report.run import Run
from trimtab.safe_text import plain
from trimtab.settings.config import SETTINGS

# A row's text in pieces, each with whether it is supervised.
Row = Sequence[tuple[str, bool]]


def _both(name: str) -> dict[str, str]:
    return {"train": name, "eval": f"eval_{name}"}


_CURVES = {
    "Loss": ("loss, nats a supervised token", _both("loss")),
    "Accuracy": ("pairs whose chosen answer is ahead", _both("rewards/accuracies")),
    "Accuracy of the scores": ("pairs whose chosen answer is ahead", _both("accuracy")),
    "Margin": ("reward of the chosen, less the rejected", _both("rewards/margins")),
    "Margin of the scores": ("score of the chosen, less the rejected", _both("margin")),
    "Rewards": (
        "beta times the log-ratio",
        {"chosen": "rewards/chosen", "rejected": "rewards/rejected"},
    ),
    "KL divergence": ("from the reference, nats an answer", _both("kl")),
    "Token accuracy": ("supervised tokens that are predicted", _both("mean_token_accuracy")),
    "Throughput": ("tokens a second, all ranks", {"train": "tokens_per_second"}),
    "Gradient norm": ("norm before clipping", {"train": "grad_norm"}),
    "Learning rate": ("learning rate", {"train": "learning_rate"}),
    "Load of the experts": (
        "tokens, as a multiple of an even load",
        {"busiest": "expert_load_busiest", "idlest": "expert_load_idlest"},
    ),
    "Balancing loss": ("before its coefficient", {"train": "aux_loss"}),
}


def plan_page(plan: PlanRecord, settings: dict[str, Any], rows: Sequence[Row] = ()) -> str:
    return _render(plan, settings, run=None, ranks=bars.ranks(plan, {}), rows=rows)


def run_page(run: Run) -> str:
    metrics, curves = run.metrics, {}
    for heading, (title, names) in _CURVES.items():
        if heading == "Loss" and run.settings.get("objective", "sft") != "sft":
            title = "loss of a row"
        series = {label: metrics.series[name] for label, name in names.items()}
        if chart := charts.curves(title, series, metrics.last_step, from_zero=heading != "Loss"):
            curves[heading] = chart
    finite = {name: metrics.finite(name) for name in metrics.series}
    speeds = finite["tokens_per_second"].values()
    return _render(
        run.plan,
        run.settings,
        run=run,
        ranks=bars.ranks(run.plan, run.measured),
        fullest=max(run.measured.values(), key=lambda rank: rank.measured_bytes, default=None),
        curves=curves,
        finite=finite,
        speed=median(speeds) if speeds else None,
    )


def write_page(path: Path, page: str) -> None:
    """A browser that reloads it never finds half a page."""
    partial = path.with_name(f".page-{os.getpid()}.html")
    try:
        partial.write_text(page, encoding="utf-8")
        partial.replace(path)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()


def _render(plan: PlanRecord, settings: dict[str, Any], **parts: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("trimtab.report"),
        autoescape=True,
        finalize=_printable,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "size": lambda size: "< 0.1 MiB" if 0 < size < 2**20 / 10 else size_text(size),
        "number": number_text,
        "seconds": seconds_text,
        "count": "{:,}".format,
        "setting": _setting_text,
        "style": lambda name: "".join(filter(str.isalpha, name.partition(" ")[0])),
    }
    settings = settings | {
        name: value for name, value in plan.settings.items() if name in SETTINGS or not settings
    }
    usual = {
        name
        for name, value in settings.items()
        if name in SETTINGS and value in (None, SETTINGS[name].default) and name not in plan.chosen
    }
    return environment.get_template("page.html").render(
        plan=plan,
        settings=settings,
        usual=usual,
        varied=_varied([candidate.settings for candidate in plan.candidates]),
        step=charts.step_memory(plan) if plan.timeline else None,
        phases=bars.phases(plan),
        version=metadata.version("trimtab"),
        **parts,
    )


def _varied(candidates: list[dict[str, Any]]) -> list[str]:
    names = {name: None for settings in candidates for name in settings}
    return [name for name in names if len({repr(each.get(name)) for each in candidates}) > 1]


def _printable(value: Any) -> Any:
    """HTML's own escaping leaves control characters and bidi overrides as they are."""
    return plain(value) if isinstance(value, str) and not isinstance(value, Markup) else value


def _setting_text(value: Any, name: str = "") -> str:
    if type(value) is int and 0 <= value < 2**63 and name.endswith(("_memory", "_shard_size")):
        return size_text(value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
