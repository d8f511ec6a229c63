"""trimtab export"""

import contextlib
from dataclasses import replace
from pathlib import Path

from trimtab import hub
from trimtab.cli.source_model import SourceModel
from trimtab.data.saved_tokenizer import add_tokenizer
from trimtab.engine import DEFAULT_THREADS, engine
from trimtab.errors import InputError
from trimtab.gguf_export import destination
from trimtab.host import child
from trimtab.host.files import read_json_object
from trimtab.host.terminal import notice, say, size_text
from trimtab.hub.provenance import OF_ROWS, PROMPT_FORM
from trimtab.settings import for_engine
from trimtab.settings.config import SFTConfig

# So that each weight is rounded once: by the engine, as in safetensors, or else from fp32.
_GGUF_FROM = {"bf16": "bfloat16", "f16": "float16"}


def run(config: SFTConfig, options: set[str]) -> None:
    folder = Path(config.output_dir)
    engine.OutputFolder(folder).check_for_result()
    source = config.adapter_name_or_path or config.model_name_or_path
    assert source is not None
    if "merge" in options and config.adapter_name_or_path is None:
        raise InputError(f"{source} is a whole model, so there is no adapter to --merge")
    if config.format == "gguf":
        _gguf(config, source, folder)
        return
    if config.quantization is not None:
        raise InputError("quantization is for a GGUF file; add --format gguf, or leave it out")
    if "merge" not in options and "load_in_4bit" in config.given:
        raise InputError("load_in_4bit says which base to --merge into; add that, or leave it out")
    if "merge" in options:
        _merge(config, _to_merge(config), folder)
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


def _to_merge(config: SFTConfig) -> SourceModel:
    return SourceModel(config, frozen=True, tokenizer=True, merging=True)


def _merge(config: SFTConfig, model: SourceModel, folder: Path) -> None:
    save, recorded = for_engine.saving(config), model.provenance.settings
    save.of_rows = {name: recorded[name] for name in (*OF_ROWS, PROMPT_FORM) if name in recorded}
    with contextlib.ExitStack() as opened:
        add_tokenizer(save, config, model.tokenizer_folder, None, opened, model.folder)
        engine.export_merge(model.pretrained, folder, save, DEFAULT_THREADS, for_engine.console)


def _gguf(config: SFTConfig, source: str, folder: Path) -> None:
    from trimtab.gguf_export import convert

    for name in {"save_dtype", "max_shard_size"} & config.given:
        raise InputError(f"a GGUF file has no use for {name}; it is one file, of --quantization")
    quantization = config.quantization or "bf16"
    config = replace(config, save_dtype=_GGUF_FROM.get(quantization, "float32"))
    model, adapter = _to_merge(config), config.adapter_name_or_path is not None
    keys = read_json_object(model.folder / "config.json")
    task = hub.read_adapter_config(Path(source)).get("task_type") if adapter else None
    if task == "SEQ_CLS" or "SequenceClassification" in str(keys.get("architectures")):
        raise InputError(
            f"{source} is a reward model, which cannot be exported as GGUF; use it as safetensors"
        )
    merges = adapter or keys.get("quantization_config")  # which dequantises
    with destination.staged(folder) as partial:
        if merges or hub.is_checkpoint(model.folder):
            child.call(convert.check, source, str(model.folder), str(model.tokenizer_folder))
            if merges:
                _merge(config, model, partial / "whole")
            else:
                _copy(config, model.folder, partial / "whole")
            whole = hub.open_model(str(partial / "whole"), None, tokenizer=True)
        else:
            whole = hub.open_model(source, None, tokenizer=True)
        files = whole.weight_files(fetch=True)
        notes = child.call(
            convert.write, source, str(whole.folder), files, quantization, str(partial)
        )
    for note in notes:
        notice(note)
    path = folder / destination.MODEL
    size = size_text(path.stat().st_size)
    say(f"Saved {path} ({quantization}, {size}), and a Modelfile beside it.")
