"""Axolotl's datasets, their types, and its chat templates."""

from typing import Any

from trimtab.convert import templates
from trimtab.convert.datasets import MESSAGE_KEYS, ROLES, Dataset, add_datasets
from trimtab.convert.job import Kind
from trimtab.convert.section import Section, Verdict, mapping, one_or_more, word
from trimtab.settings import values

_LAYOUTS = {"chatml": templates.CHATML, "llama3": templates.LLAMA3}
_CONVERSATIONS = {"chat_template": "messages", "sharegpt": "conversations"}
# The types chatml.NAME and llama3.NAME, each with the columns that it reads.
_QUESTION, _INPUT, _PROMPT = ({name: "instruction"} for name in ("question", "input", "prompt"))
_ANY = _QUESTION | _INPUT | _PROMPT | {"chosen_response": "chosen", "rejected_response": "rejected"}
_PAIRS = {"intel": _QUESTION, "icr": _INPUT, "prompt_pairs": _PROMPT, "argilla_chat": {}}
_PREFERENCES: dict[str, dict[str, dict[str, str]]] = {
    "dpo": _PAIRS | {"ultra": {}, "default": _ANY},
    "kto": _PAIRS | {"ultra": _PROMPT, "argilla": {}, "argilla_chat": {"completion": "messages"}},
}
_REMARKS = {
    "revision": "the dataset's main branch is read",
    "shards": "all rows are read; see max_samples",
    "train_on_eos": "the end token of each reply is trained",
    "train_on_eot": "the end token of each reply is trained",
    "message_field_training": "name that field of the messages weight",
    "trust_remote_code": "no dataset's code is run",
}
_AS_ANYWAY = {"train_on_eos": "turn", "train_on_eot": "turn", "message_field_training": "weight"}
_AS_ANYWAY |= dict.fromkeys(("field_thinking", "template_thinking_key"), "reasoning_content")


def add_data(source: Section) -> None:
    job = source.job
    on_inputs = job.objective == "sft" and source.is_on("train_on_inputs")
    job.set(**_template(source))

    def read(key: str) -> list[Dataset]:
        return [_dataset(entry, on_inputs) for entry in source.sections(key)]

    if "pretraining_dataset" in source:
        training = _corpus(source)
    elif not (training := read("datasets")):
        source.note(Kind.LOST, "datasets", "no data is named; give dataset_name")
    add_datasets(job, training, read("test_datasets"))
    if size := source.take("val_set_size", values.count_or_fraction(zero=True)):
        if "test_datasets" in source:
            raise source.error("val_set_size", "test_datasets is given too; keep one")
        job.set(test_size=size)


def _template(source: Section) -> dict[str, str | None]:
    """As settings. A dataset that names none has that of the file."""
    found = dict.fromkeys(("chat_template", "chat_template_path"))
    if "chat_template" not in source and "chat_template_jinja" not in source:
        return {name: source.job.settings.get(name) for name in found}
    name = source.take("chat_template", word, "jinja")
    if name == "jinja":
        if (jinja := source.take("chat_template_jinja", values.identifier)) is None:
            raise source.error("chat_template_jinja", "chat_template jinja needs it")
        found["chat_template" if "{" in jinja else "chat_template_path"] = jinja
    elif name in _LAYOUTS:
        found["chat_template"] = _LAYOUTS[name]._replace(trims=name == "llama3").jinja()
    elif name.startswith("tokenizer_default_"):
        source.note(Kind.INEXACT, "chat_template", "the tokenizer's own, with no fallback")
    elif name != "tokenizer_default":
        remark = "the tokenizer's own is used; for another, give chat_template_path"
        source.note(Kind.LOST, "chat_template", remark)
    return found


def _located(entry: Section) -> Dataset:
    if "path" not in entry:
        raise entry.error("path", "name a file, a folder or a hub dataset")
    dataset = Dataset(entry, "path", entry.take("path", values.location))
    dataset.name = entry.take("name", values.identifier)
    dataset.split = entry.take("split", values.identifier, "train")
    dataset.data_files = entry.take("data_files", _files)
    if "://" in dataset.path:
        dataset.note("download it, and give that file instead")
    return dataset


def _files(value: Any) -> list[str]:
    return [values.location(name) for name in (value if isinstance(value, list) else [value])]


def _corpus(source: Section) -> list[Dataset]:
    key = "pretraining_dataset"
    if isinstance(source.peek(key), list):
        entries = source.sections(key)
    else:
        entries = [source.within(key, {"path": source.take(key, values.location)})]
    source.note(Kind.INEXACT, key, "it is read whole, not streamed, and a long text is cut")
    source.job.set(overlong="truncate")
    datasets = [_located(entry) for entry in entries]
    for dataset in datasets:
        dataset.columns[dataset.section.take("text_column", word, "text")] = "text"
        dataset.section.finish(_judge)
    return datasets


def _dataset(entry: Section, on_inputs: bool) -> Dataset:
    dataset = _located(entry)
    share = 1 if set(dataset.split) & set("[+") else entry.take("weight", values.share, 1)
    if share < 1:
        dataset.split += f"[:{max(round(100 * share), 1)}%]"
        entry.note(Kind.INEXACT, "weight", "the first rows are kept, not random ones")
    if isinstance(entry.peek("type"), dict):
        _add_own_type(dataset, entry.section("type"), on_inputs)
    elif kind := entry.take("type", word):
        is_sft = entry.job.objective == "sft"
        if not (_add_sft(dataset, kind, on_inputs) if is_sft else _add_preference(dataset, kind)):
            entry.note(Kind.LOST, "type", "rows are read by their columns; see `trimtab data`")
            if on_inputs:
                dataset.reading["completion_only_loss"] = False
    elif entry.job.objective == "sft":
        entry.note(Kind.INEXACT, "type", "Axolotl expects token ids; other rows are read too")
    entry.finish(_judge)
    return dataset


def _judge(key: str, value: Any) -> Verdict | None:
    if value is False or _AS_ANYWAY.get(key) == value or (key, value) == ("type", "pretrain"):
        return Kind.IDLE, ""
    if key in ("ds_type", "preprocess_shards"):
        return Kind.HARMLESS, ""
    return (Kind.LOST, _REMARKS[key]) if key in _REMARKS else None


def _add_sft(dataset: Dataset, kind: str, on_inputs: bool) -> bool:
    entry = dataset.section
    if kind in ("alpaca", "alpaca_instruct", "gpteacher", "oasst"):
        dataset.reading["prompt_format"] = "alpaca"
        dataset.reading["completion_only_loss"] = False if on_inputs else None
    elif kind in _CONVERSATIONS:
        _add_messages(dataset, _CONVERSATIONS[kind])
        trained = set(entry.take("roles_to_train", one_or_more, ["assistant"]))
        if not (on_inputs or trained <= set(ROLES["assistant"])):
            entry.note(Kind.LOST, "roles_to_train", "only the assistant's turns are trained")
        dataset.reading["assistant_only_loss"] = not on_inputs
        if entry.is_on("drop_system_message"):
            dataset.reading["drop_fields"] = ["system"]
    elif kind == "completion":
        dataset.columns[entry.take("field", word, "text")] = "text"
        entry.job.set(overlong="truncate")
        entry.note(Kind.INEXACT, "type", "a long text is cut, not split into several rows")
    else:
        return False
    return True


def _add_messages(dataset: Dataset, default: str) -> None:
    entry = dataset.section
    dataset.reading |= _template(entry)
    column = entry.take("field_messages", word, default)
    dataset.columns[column] = column if column in _CONVERSATIONS.values() else "messages"
    dataset.columns[entry.take("field_tools", word, "tools")] = "tools"
    fields = entry.section("message_property_mappings")
    for name, known in MESSAGE_KEYS.items():
        for section, key in ((fields, name), (entry, f"message_field_{name}")):
            if section.take(key, word, name) not in known:
                section.note(Kind.LOST, key, f"name that field {' or '.join(known)} in the rows")
    fields.finish(lambda key, value: (Kind.IDLE, "") if key == value else None)
    roles = entry.within("roles", entry.take("roles", mapping, {}))
    for role, names in ROLES.items():
        if not {name.lower() for name in roles.take(role, one_or_more, [])} <= set(names):
            roles.note(Kind.LOST, role, f"name that role {role} in the rows")
    roles.finish()


def _add_preference(dataset: Dataset, kind: str) -> bool:
    entry, objective = dataset.section, dataset.section.job.objective
    family, _, name = kind.partition(".")
    known = _PREFERENCES.get(objective, {})
    if kind == "bradley_terry.chat_template":
        dataset.columns |= _INPUT
        dataset.reading |= _template(entry) | {"prompt_format": "chat"}
    elif family == "chat_template" and name in ("", "default", "argilla_chat"):
        _add_messages(dataset, "messages")
        _add_fields(dataset, entry, chosen="chosen", rejected="rejected")
    elif family in _LAYOUTS and (name or "default") in known:
        dataset.columns |= known[name or "default"]
        dataset.reading |= {"chat_template": _LAYOUTS[family].jinja(), "chat_template_path": None}
    else:
        return family == "passthrough"
    return True


def _add_fields(dataset: Dataset, section: Section, **columns: str) -> None:
    for name, ours in columns.items():
        dataset.columns[section.take(f"field_{name}", word, name)] = ours


def _add_own_type(dataset: Dataset, own: Section, on_inputs: bool) -> None:
    objective = own.job.objective
    if objective == "sft":
        names = ["instruction", "input", "output", "system"]
        dataset.reading["completion_only_loss"] = False if on_inputs else None
        remark = "write the prompt in a file, with {instruction}, and give it as prompt_format"
        own.note(Kind.LOST, "format", remark)
    else:
        names = [
            "prompt",
            *(["completion", "label"] if objective == "kto" else ["chosen", "rejected"]),
        ]
    _add_fields(dataset, own, **{name: name for name in names})

    def judge(key: str, value: Any) -> Verdict | None:
        is_plain = value == f"{{{key.removesuffix('_format')}}}" or key == "field_system"
        return (Kind.IDLE, "") if is_plain else None

    own.finish(judge)
