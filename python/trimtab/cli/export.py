"""trimtab export"""

from collections.abc import Callable
from pathlib import Path

from trimtab import hub, identity
from trimtab.adapter_base import require_its_base
from trimtab.checkpoint import Checkpoint
from trimtab.disk_space import require_bytes
from trimtab.engine import DEFAULT_THREADS, engine
from trimtab.errors import InputError
from trimtab.host.files import read_json_object, write_json
from trimtab.host.terminal import notice, say
from trimtab.hub.provenance import OF_A_BASE, Provenance
from trimtab.launch.team import Team
from trimtab.model import SourceModel
from trimtab.run_folder import RunFolder
from trimtab.saving import Saver, bytes_of, copy_into, model_format, with_dtype
from trimtab.settings.config import SFTConfig

Writer = Callable[[Path], None]


def run(config: SFTConfig, options: set[str]) -> None:
    folder = RunFolder(Path(config.output_dir))
    folder.check(training=False)
    source = config.adapter_name_or_path or config.model_name_or_path
    assert source is not None
    if "merge" in options and config.adapter_name_or_path is None:
        raise InputError(f"{source} is a whole model, so there is no adapter to --merge")
    if "merge" not in options and "load_in_4bit" in config.given:
        raise InputError("load_in_4bit says which base to --merge into; add that, or leave it out")
    write, size = _merger(config) if "merge" in options else _copier(config, Path(source))
    require_bytes(folder, size, "the export")
    folder.claim()
    try:
        with folder.final_model() as destination:
            write(destination)
    finally:
        folder.release()
    adapter = config.adapter_name_or_path is not None and "merge" not in options
    say(f"Saved the {'adapter' if adapter else 'model'} in {folder.path}.")


def _copier(config: SFTConfig, path: Path) -> tuple[Writer, int]:
    """Needs nothing but the checkpoint."""
    adapter = config.adapter_name_or_path is not None
    entries = (*hub.WEIGHT_ENTRIES, *hub.PICKLED_ENTRIES)
    if any((path / name).is_file() for name in entries) and not hub.is_checkpoint(path):
        advice = "add --merge to fold it into its base" if adapter else "name a checkpoint-N folder"
        raise InputError(
            f"{path} already is {'a PEFT' if adapter else 'a Transformers'} folder; {advice}"
        )
    checkpoint = Checkpoint(path)
    checkpoint.state.verify_documents()
    settings = checkpoint.job["settings"]
    dtype = engine.DType[config.save_dtype or settings["save_dtype"] or "float32"]
    base_dtype = None if config.save_dtype else checkpoint.job.get("base_dtype")

    def write(folder: Path) -> None:
        for name in set(checkpoint.documents) - {hub.ADAPTER_WEIGHTS}:
            with (path / name).open("rb") as file:
                copy_into(folder / name, file)
        if adapter and {"model_name_or_path", "model_revision"} & config.given:
            base = {
                "base_model_name_or_path": config.model_name_or_path,
                "revision": config.model_revision,
            }
            write_json(
                folder / hub.ADAPTER_CONFIG, read_json_object(path / hub.ADAPTER_CONFIG) | base
            )
        if adapter and checkpoint.is_of_first_release:  # which wrote no such file
            base_settings = {name: settings[name] for name in OF_A_BASE if settings.get(name)}
            origin = Provenance(checkpoint.state.progress.step, base_settings)
            write_json(folder / hub.ORIGIN, vars(origin))
        if not adapter:
            write_json(
                folder / "config.json", with_dtype(read_json_object(path / "config.json"), dtype)
            )
        stored_as = model_format(
            adapter, dtype, config.max_shard_size, settings["seed"], base_dtype
        )
        engine.export_checkpoint(checkpoint.state, str(folder), stored_as)

    return write, checkpoint.parameters * bytes_of(dtype)


def _merger(config: SFTConfig) -> tuple[Writer, int]:
    model = SourceModel(config, frozen=True, tokenizer=True)
    weights = model.weights()
    require_its_base(model, identity.of_model(model, Team()))
    saver = Saver(config, model, None)

    def write(folder: Path) -> None:
        own_head = engine.export_merged(
            model.settings, weights, model.frozen_dtype, str(folder), saver.format, DEFAULT_THREADS
        )
        if own_head and model.stored_tied and not model.settings.untie_head:
            notice(
                "the adapter trains the head or the embedding by itself, so the merged model no "
                "longer ties them"
            )
            saver.documents["config.json"]["tie_word_embeddings"] = False
        saver.write_documents(folder)

    return write, saver.bytes_for(model.description.parameters)
