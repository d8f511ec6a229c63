"""The two steps of an export. Each runs in a child process, as they import Transformers."""

from pathlib import Path

from trimtab.data.tokenizer import Tokenizer
from trimtab.errors import InputError, writing
from trimtab.gguf_export import modelfile, stops, writer
from trimtab.gguf_export.destination import MODEL, MODELFILE
from trimtab.gguf_export.families import FAMILIES
from trimtab.gguf_export.layout import Layout
from trimtab.gguf_export.source import Source
from trimtab.gguf_export.vocabulary import Vocabulary
from trimtab.settings.config import SFTConfig


def _layout(source: Source) -> Layout:
    if (family := source["model_type"]) not in FAMILIES:
        raise InputError(
            f"{source.name} is of the type {family}, which cannot be exported as GGUF; the types "
            f"that can are {', '.join(FAMILIES)}"
        )
    return FAMILIES[family](source)


def _vocabulary(name: str, folder: str) -> Vocabulary:
    return Vocabulary(Tokenizer(Path(folder), SFTConfig(model_name_or_path=name)), name)


def check(name: str, folder: str, tokenizer_folder: str) -> None:
    """Refuses what it can without the weights, before they take long to merge."""
    _layout(Source(name, Path(folder), None))
    _vocabulary(name, tokenizer_folder)


def write(name: str, folder: str, weight_files: list[str], quantization: str, to: str) -> list[str]:
    """Returns notes for the user."""
    source = Source(name, Path(folder), weight_files)
    model, vocabulary = _layout(source), _vocabulary(name, folder)
    stop_ids = stops.find(source, Path(folder), vocabulary)
    keys = vocabulary.keys(model.words, model.architecture) | stops.keys(stop_ids, vocabulary, name)
    text, notes = modelfile.text(model, vocabulary, stop_ids)
    writer.write(Path(to, MODEL), model, keys, quantization)
    with writing(Path(to, MODELFILE)):
        Path(to, MODELFILE).write_text(text, encoding="utf-8")
    return [*model.notes, *vocabulary.notes, *notes]
