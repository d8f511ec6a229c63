"""Settings from flags and DeepSpeed JSON, for tests that have the fixture `environment`."""

import json
import os
from dataclasses import replace
from pathlib import Path

import pytest

from trimtab.errors import InputError
from trimtab.settings.config import SETTINGS, SFTConfig
from trimtab.settings.flags import parse_flags
from trimtab.settings.rules import unused_settings
from trimtab.settings.sources import load_config


def load(line="", content=None):
    if content is not None:
        Path("ds.json").write_text(json.dumps(content))
        line += " --deepspeed ds.json"
    return load_config(parse_flags(["--model_name_or_path", "m", *line.split()]))


def refusal(line="", content=None):
    with pytest.raises(InputError) as caught:
        load(line, content)
    assert "\n" not in str(caught.value)
    return str(caught.value)


def zero(**content):
    return {"zero_optimization": content}


def adam(kind="AdamW", **params):
    return {"optimizer": {"type": kind, "params": params}}


def warmup(kind="WarmupLR", **params):
    return {"scheduler": {"type": kind, "params": params}}


def assert_repeats(config):
    """The saved settings give the same job from another folder, with no launcher."""
    saved = {name: getattr(config, name) for name in SETTINGS}
    saved |= dict.fromkeys(unused_settings(config))
    folder = Path("elsewhere")
    folder.mkdir()
    os.chdir(folder)
    os.environ.clear()
    Path("saved.json").write_text(json.dumps(saved))
    again = load_config([("config", ["saved.json"])])
    assert SFTConfig(**json.loads(json.dumps(saved))).rows_per_step == config.rows_per_step
    unused = {name: getattr(config, name) for name in unused_settings(config)}
    assert replace(again, given=config.given, **unused) == config
    os.chdir("..")
    (folder / "saved.json").unlink()
    folder.rmdir()
