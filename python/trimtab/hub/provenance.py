"""How a saved model, adapter or checkpoint was trained, as far as its folder says."""

from dataclasses import astuple, dataclass, field
from datetime import date
from pathlib import Path
from typing import Any, Self

from trimtab import hub
from trimtab.errors import InputError
from trimtab.host.files import read_json_object

RUN_SETTINGS = "training_config.json"
# The settings that the saved tokenizer needs to write the rows as training did.
OF_ROWS = ("eos_token", "template_date", "batch_rows")
PROMPT_FORM = "prompt_form"  # how its rows asked for a reply: chat, text, alpaca or dolly
_KINDS = {
    "load_in_4bit": bool,
    "use_bnb_nested_quant": bool,
    "bnb_4bit_quant_type": str,
    "dtype": str,
    PROMPT_FORM: str,
    "eos_token": str,
    "template_date": str,
    "batch_rows": int,
}


@dataclass(frozen=True)
class Reference:
    """What dpo or kto holds a model against."""

    model: str | None = None  # None for the base of the adapter that is judged
    revision: str | None = None
    adapter: str | None = None
    grows: bool = False  # to the vocabulary of a model with added tokens


@dataclass(frozen=True)
class Provenance:
    """The content of trimtab.json, which travels with a result where its run's records do not."""

    step: int | None = None  # at which the run saved it
    # Those that its other files do not show, and without which it gives other numbers.
    settings: dict[str, Any] = field(default_factory=dict)
    bases: list[dict[str, Any]] = field(default_factory=list)  # an adapter belongs to any of them

    @classmethod
    def of(cls, folder: Path) -> Self:
        """Empty for a folder that has none."""
        path = folder / hub.ORIGIN
        found = read_json_object(path) if path.is_file() else {}
        own = cls(found.get("step"), found.get("settings", {}), found.get("bases", []))
        if wrong := own._wrong_field():
            raise InputError(
                f"{path}: {wrong} is not as trimtab writes it; copy the file again, or remove it"
            )
        return own

    def of_rows(self, config: object) -> dict[str, Any]:
        """Those of OF_ROWS that it has, and that the config leaves open."""
        unset = (name for name in OF_ROWS if getattr(config, name) is None)
        return {name: self.settings[name] for name in unset if name in self.settings}

    @property
    def reference(self) -> Reference | None:
        found = self.settings.get("reference")
        return Reference(**found) if found else None

    def _wrong_field(self) -> str | None:
        if not isinstance(self.step, int | None):
            return "step"
        if not (isinstance(self.bases, list) and all(isinstance(b, dict) for b in self.bases)):
            return "bases"
        if not isinstance(self.settings, dict):
            return "settings"
        for name, kind in _KINDS.items():
            if name in self.settings and not isinstance(self.settings[name], kind):
                return name
        try:
            names = astuple(self.reference or Reference())[:-1]
        except TypeError:
            return "reference"
        if not all(isinstance(name, str | None) for name in names):
            return "reference"
        try:
            date.fromisoformat(self.settings.get("template_date", str(date.min)))
        except ValueError:
            return "template_date"
        return None


def run_settings(folder: Path) -> dict[str, Any]:
    """Those of the run whose output folder or checkpoint this is, if it is either."""
    if hub.is_checkpoint(folder):
        try:
            return dict(read_json_object(folder / hub.MANIFEST)["run"]["settings"])
        except (InputError, KeyError, TypeError, ValueError):
            return {}  # the damage is named when its weights are opened
    found = read_json_object(folder / RUN_SETTINGS) if (folder / RUN_SETTINGS).is_file() else {}
    return found if "micro_batch_tokens" in found else {}  # other trainers use that name too
