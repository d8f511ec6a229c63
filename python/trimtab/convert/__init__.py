"""Turns the config of another fine-tuning tool into trimtab's."""

from pathlib import Path

from trimtab.convert import axolotl, llamafactory
from trimtab.convert.job import Job, Kind
from trimtab.convert.section import Section
from trimtab.convert.text import as_yaml
from trimtab.errors import InputError
from trimtab.settings.config_file import read_settings

__all__ = ["Job", "Kind", "as_yaml", "read_job"]


def read_job(path: Path) -> Job:
    content = read_settings(path)
    tool = max((axolotl, llamafactory), key=lambda tool: len(content.keys() & tool.OWN_KEYS))
    if not content.keys() & tool.OWN_KEYS:
        raise InputError(
            f"{path} has neither Axolotl's base_model nor LlamaFactory's stage or dataset; a "
            "config of TRL's or trimtab's goes to `trimtab train --config` as it is"
        )
    job = Job(tool.TOOL)
    tool.convert(Section(content, job, path))
    return job
