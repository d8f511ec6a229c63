"""LlamaFactory's datasets, as its dataset_info.json describes them, and its templates."""

from pathlib import Path
from typing import Any

from trimtab.convert import templates
from trimtab.convert.datasets import MESSAGE_KEYS, ROLES, Dataset, add_datasets
from trimtab.convert.job import Kind
from trimtab.convert.section import Section, Verdict, one_or_more, word
from trimtab.errors import suggestion
from trimtab.settings import values
from trimtab.settings.config_file import read_json

_INFO = "dataset_info.json"
_QWEN = "You are Qwen, created by Alibaba Cloud. You are a helpful assistant."
_SMOLLM = "You are a helpful AI assistant named SmolLM, trained by Hugging Face."
# Each with the end token that it gives the tokenizer.
_TEMPLATES = {
    "alpaca": (templates.ALPACA, None),
    "chatml": (templates.CHATML, "<|im_end|>"),
    "default": (templates.HUMAN, None),
    "llama3": (templates.LLAMA3, "<|eot_id|>"),
    "qwen": (templates.CHATML._replace(system=_QWEN), "<|im_end|>"),
    "qwen3_nothink": (templates.CHATML, "<|im_end|>"),
    "smollm": (templates.CHATML, None),
    "smollm2": (templates.CHATML._replace(system=_SMOLLM), None),
}
_ALPACA = {"prompt": "instruction", "query": "input", "response": "output"}
_OTHERS = ("history", "system", "tools", "chosen", "rejected", "kto_tag")
_TAGS = {f"{name}_tag": known for name, known in (MESSAGE_KEYS | ROLES).items() if name != "tool"}
_TAGS |= {"observation_tag": ROLES["tool"], "function_tag": ("function_call",)}


def add_data(source: Section, is_text: bool) -> None:
    job = source.job
    on_prompt = job.objective == "sft" and source.is_on("train_on_prompt")
    training, evaluation = _found(source)
    for dataset in (*training, *evaluation):
        _add_columns(dataset, is_text, on_prompt)
        dataset.section.finish(_judge)
    if on_prompt and not training:
        job.set(completion_only_loss=False)
    add_datasets(job, training, evaluation)
    source.copy("max_samples")
    if size := source.take("val_size", values.count_or_fraction(zero=True)):
        if "eval_dataset" in source:
            raise source.error("val_size", "eval_dataset is given too; keep one")
        job.set(test_size=size)
    if is_text:
        source.dismiss("template default_system")
    else:
        _add_template(source, any("tools" in dataset.columns.values() for dataset in training))


def _found(source: Section) -> tuple[list[Dataset], list[Dataset]]:
    """The datasets to train on, and those to evaluate on."""
    names = {key: source.take(key, one_or_more, []) for key in ("dataset", "eval_dataset")}
    folder = source.take("dataset_dir", values.location, "data")
    places = [
        place for place in (Path(folder), source.file.parent / folder) if (place / _INFO).exists()
    ]
    if folder == "ONLINE":
        info: dict[str, Any] = {
            name: {"hf_hub_url": name} for own in names.values() for name in own
        }
    elif places and names["dataset"]:
        info = read_json(places[0] / _INFO)
    else:
        remark = (
            f"{Path(folder) / _INFO} was not found; convert where that is, or give dataset_name, "
            "and assistant_only_loss for conversations"
        )
        source.note(Kind.LOST, "dataset", remark if names["dataset"] else "give dataset_name")
        if names["eval_dataset"]:
            source.note(Kind.LOST, "eval_dataset", "give eval_dataset_name")
        return [], []
    place = places[0] if places else Path()
    catalog = Section(info, source.job, place / _INFO)

    def located(key: str, name: str) -> Dataset:
        if name not in catalog:
            advice = suggestion(name, info, "add it there")
            raise source.error(key, f"{catalog.file} has no {name[:80]}; {advice}")
        return _located(catalog.section(name), place)

    training, evaluation = ([located(key, name) for name in own] for key, own in names.items())
    return training, evaluation


def _located(entry: Section, folder: Path) -> Dataset:
    others = ("ms_hub_url", "om_hub_url", "script_url", "cloud_file_name")
    key = next((key for key in ("hf_hub_url", *others) if key in entry), "file_name")
    if key not in entry:
        raise entry.error(key, "give it, or hf_hub_url")
    name = entry.take(key, values.location)
    dataset = Dataset(entry, key, str(folder / name) if key == "file_name" else name)
    if key in others:
        dataset.note("only files and the Hugging Face hub are read; save its rows in a file")
    dataset.name = entry.take("subset", values.identifier)
    dataset.data_dir = entry.take("folder", values.identifier)
    dataset.split = entry.take("split", values.identifier, "train")
    return dataset


def _add_columns(dataset: Dataset, is_text: bool, on_prompt: bool) -> None:
    entry, is_sft = dataset.section, dataset.section.job.objective == "sft"
    form = entry.take("formatting", values.choice("alpaca", "sharegpt", "openai"), "alpaca")
    has_columns, columns = "columns" in entry, entry.section("columns")
    if is_text:
        dataset.columns[columns.take("prompt", word, "instruction")] = "text"
    elif form == "alpaca":
        for key, ours in _ALPACA.items():
            if name := columns.take(key, word, None if has_columns else ours):
                dataset.columns[name] = ours
        dataset.reading["prompt_format"] = "chat"
        dataset.reading["completion_only_loss"] = False if on_prompt else None
        if "input" in dataset.columns.values():
            remark = "an input follows its instruction after an empty line, not on the next one"
            entry.note(Kind.INEXACT, dataset.key, remark)
    else:
        name = columns.take("messages", word, "conversations")
        dataset.columns[name] = name if name == "conversations" else "messages"
        dataset.reading["assistant_only_loss"] = not on_prompt if is_sft else None
    for key in () if is_text else _OTHERS:
        if name := columns.take(key, word):
            dataset.columns[name] = key
    columns.finish(_judge)
    tags = entry.section("tags")
    for key, known in _TAGS.items():
        if tags.take(key, word, known[0]) not in known:
            tags.note(Kind.LOST, key, f"rename it to {known[0]} in the rows")
    tags.finish()


def _judge(key: str, value: Any) -> Verdict | None:
    if key in ("ranking", "ms_hub_url", "om_hub_url", "file_name", "file_sha1"):
        return Kind.IDLE, ""
    if key in ("images", "videos", "audios"):
        return Kind.LOST, "only text is trained, and rows that have these are refused"
    return (Kind.LOST, "each row is read once; see max_samples") if key == "num_samples" else None


def _add_template(source: Section, has_tools: bool) -> None:
    name = source.take("template", word)
    if name in _TEMPLATES and not has_tools:
        layout, end_token = _TEMPLATES[name]
        system = source.take("default_system", values.identifier, layout.system)
        if source.is_blank("default_system"):
            system = None
        source.job.set(chat_template=layout._replace(system=system).jinja(), eos_token=end_token)
    elif name:
        remark = "the tokenizer's own is used; for another, give chat_template_path"
        source.note(Kind.LOST, "template", remark)
