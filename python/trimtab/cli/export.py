"""trimtab export"""

import contextlib
from pathlib import Path

from trimtab import hub
from trimtab.cli.source_model import SourceModel
from trimtab.data.saved_tokenizer import add_tokenizer
from trimtab.engine import DEFAULT_THREADS, engine
from trimtab.errors import InputError
from trimtab.host.terminal import say
from trimtab.hub.provenance import OF_ROWS
from trimtab.settings import for_engine
from trimtab.settings.config import SFTConfig


def run(config: SFTConfig, options: set[str]) -> None:
    folder = Path(config.output_dir)
    engine.OutputFolder(folder).check_for_result()
    source = config.adapter_name_or_path or config.model_name_or_path
    assert source is not None
    if "merge" in options and config.adapter_name_or_path is None:
        raise InputError(f"{source} is a whole model, so there is no adapter to --merge")
    if "merge" not in options and "load_in_4bit" in config.given:
        raise InputError("load_in_4bit says which base to --merge into; add that, or leave it out")
    if "merge" in options:
        _merge(config, folder)
    else:
        _copy(config, Path(source), folder)
    adapter = config.adapter_name_or_path is not None and "merge" not in options
    say(f"Saved the {'adapter' if adapter else 'model'} in {folder}.")


def _copy(config: SFTConfig, path: Path, folder: Path) -> None:
    adapter = config.adapter_name_or_path is not None
    entries = (*hub.WEIGHT_ENTRIES, *hub.PICKLED_ENTRIES)
    if any((path / name).is_file() for name in entries) and not hub.is_checkpoint(path):
        advice = "add --merge to fold it into its base" if adapter else "name a checkpoint-N folder"
        raise InputError(
            f"{path} already is {'a PEFT' if adapter else 'a Transformers'} folder; {advice}"
        )
    base = {"base_model_name_or_path": config.model_name_or_path, "revision": config.model_revision}
    names_base = {"model_name_or_path", "model_revision"} & config.given
    engine.export_saved_run(path, folder, for_engine.saving(config), base if names_base else {})


def _merge(config: SFTConfig, folder: Path) -> None:
    model = SourceModel(config, frozen=True, tokenizer=True, merging=True)
    save, recorded = for_engine.saving(config), model.provenance.settings
    save.of_rows = {name: recorded[name] for name in OF_ROWS if name in recorded}
    with contextlib.ExitStack() as opened:
        add_tokenizer(save, config, model.tokenizer_folder, None, opened, model.folder)
        engine.export_merge(model.pretrained, folder, save, DEFAULT_THREADS, for_engine.console)
