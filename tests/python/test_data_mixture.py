"""The settings `datasets` and `chat_template`."""

import json

import pytest
import yaml
from datasets import Dataset
from transformers import AutoTokenizer

from mock_hub import serving_model
from preferences import labelled, pairs
from sample_rows import ANSWER, QUESTION, TOKENIZER, text_of
from support import column, read_json, weights_of, write_rows

TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"


def texts(word, count):
    return [{"text": f"{word} {number}", "other": "x"} for number in range(count)]


@pytest.fixture
def sets(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setenv("USE_TORCH", "1")  # to be restored, as what runs in a child sets it
    monkeypatch.chdir(tmp_path)
    for folder in ("sky", "sea/deep"):
        (tmp_path / folder).mkdir(parents=True)
    write_rows(tmp_path / "sky/train.jsonl", texts("sky", 23))
    write_rows(tmp_path / "sky/test.jsonl", texts("held", 5))
    write_rows(tmp_path / "sea/train.jsonl", texts("sea", 6))
    Dataset.from_list(texts("deep", 9)).to_parquet(tmp_path / "sea/deep/train.parquet")
    for number in (2, 1):
        write_rows(tmp_path / f"shard-{number}.jsonl", texts(f"shard{number}", 7))
    return tmp_path


def by_trl(parts, **settings):
    from trl import DatasetMixtureConfig, get_dataset

    found = get_dataset(DatasetMixtureConfig([dict(part) for part in parts], **settings))
    return {split: [f"<s>{text}</s>" for text in rows["text"]] for split, rows in found.items()}


def ours(trimtab, model, parts, **settings):
    with open("job.yaml", "w") as file:  # noqa: PTH123
        yaml.safe_dump({"datasets": parts} | settings, file)
    found = {}
    for row in trimtab.rows(model_name_or_path=model, config="job.yaml"):
        found.setdefault(row["split"], []).append(text_of(row))
    return found


PARTS = [
    {"path": "sky", "split": "train[10%:-3]+test", "columns": ["text"]},
    {"path": "json", "data_files": "shard-*.jsonl", "columns": ["text"]},
    {"path": "sea", "data_dir": "deep", "columns": ["text"]},
    {"path": "sky", "data_files": {"own": "test.jsonl"}, "split": "own", "columns": ["text"]},
]


@pytest.mark.parametrize("fractions", [None, (0.5, 0.3, 0.15, 0.05), (9, 0, 2, 1)])
def test_a_mixture_gives_trls_rows(trimtab, models, sets, fractions):
    parts = [part | {"fraction": fractions and fractions[i]} for i, part in enumerate(PARTS)]
    assert ours(trimtab, models["llama"], parts) == by_trl(parts)


def test_as_many_rows_are_held_out_as_in_trl(trimtab, models, sets):
    """TRL draws them with no seed."""
    found = ours(trimtab, models["llama"], PARTS[:3], test_split_size=0.15)
    expected = by_trl(PARTS[:3], test_split_size=0.15)
    assert len(found["eval"]) == len(expected["test"]) > 0
    assert sorted(found["train"] + found["eval"]) == sorted(expected["train"] + expected["test"])


def test_each_dataset_has_its_own_form_and_limit(trimtab, models, sets):
    write_rows(sets / "chats.jsonl", [{"messages": QUESTION + ANSWER}] * 3)
    job = {"model_name_or_path": models["llama"], "datasets": ["chats.jsonl", "sky"]}
    chat = TOKENIZER.apply_chat_template(QUESTION + ANSWER, tokenize=False)
    expected = [chat, chat, "<s>sky 0</s>", "<s>sky 1</s>"]
    assert list(map(text_of, trimtab.rows(**job, max_samples=2))) == expected
    assert "a mixture of 3 + 23 rows" in trimtab.ok("data", **job).out


def test_the_cache_follows_each_file_and_fraction(trimtab, models, sets, children):
    parts = [{"path": f"shard-{number}.jsonl", "fraction": 1} for number in (1, 2)]
    first = ours(trimtab, models["qwen2"], parts)
    assert ours(trimtab, models["qwen2"], parts) == first
    assert children.count("prepare") == 1
    parts[0]["fraction"] = 7
    assert len(ours(trimtab, models["qwen2"], parts)["train"]) == 8
    write_rows(sets / "shard-2.jsonl", texts("new", 7))
    assert "new" in ours(trimtab, models["qwen2"], parts)["train"][-1]


def test_a_hub_dataset_in_a_mixture(trimtab, models, sets, monkeypatch):
    files = {f"{name}/train.jsonl": json.dumps({"text": name}).encode() for name in ("a", "b")}
    with serving_model(monkeypatch, sets / "hub", "some/rows", files, kind="datasets"):
        parts = [{"path": "some/rows", "data_dir": "b"}, {"path": "sky", "split": "test[:1]"}]
        assert ours(trimtab, models["llama"], parts) == {"train": ["<s>b</s>", "<s>held 0</s>"]}


@pytest.mark.parametrize(
    "objective",
    ["sft", "kto", *(pytest.param(name, marks=pytest.mark.slow) for name in ("dpo", "reward"))],
)
def test_a_mixture_trains_as_its_rows_in_one_file(trimtab, job, sets, objective, monkeypatch):
    make = {"sft": lambda count: texts("the sea", count), "kto": labelled}.get(objective, pairs)
    rows = make(24)
    job |= {"objective": objective, "save_steps": 2, "test_size": 4}
    whole = trimtab.train(job, dataset_name=write_rows(sets / "whole.jsonl", rows))
    write_rows(sets / "a.jsonl", rows[:9]), write_rows(sets / "b.jsonl", rows[9:])
    job |= {"dataset_name": None, "datasets": ["a.jsonl", "b.jsonl"], "output_dir": sets / "mixed"}
    planned, mixed = trimtab.plan(**job), trimtab.train(job)
    assert weights_of(mixed) == weights_of(whole)
    used = read_json(mixed / "plan.json")["settings"]["micro_batch_tokens"]
    assert planned["settings"]["micro_batch_tokens"] == used

    monkeypatch.chdir(sets / "sky")
    found = json.loads(trimtab.ok("eval", mixed, "--json").out)
    assert found["eval_loss"] == pytest.approx(column(mixed, "eval_loss")[-1], rel=1e-5)
    assert json.loads(trimtab.ok("eval", mixed, "--json", datasets="../b.jsonl").out)["rows"] > 8
    again = {"config": mixed / "training_config.json", "output_dir": sets / "resumed"}
    resumed = trimtab.train(again, resume_from_checkpoint=mixed / "checkpoint-2")
    assert weights_of(resumed) == weights_of(whole)


@pytest.mark.parametrize(
    ("parts", "settings", "expected"),
    [
        ([{"path": "sky", "fraction": 1}, "sea"], {}, "give one to all or to none"),
        ([{"path": "sky", "fration": 1}], {}, "dataset 1 cannot have fration; did you mean"),
        ([{"path": "sky", "type": "alpaca"}], {}, "trimtab convert"),
        (["sky", {"split": "train"}], {}, "dataset 2 has no path"),
        ([{"path": "sky", "split": "dev"}], {}, "splits of"),
        ([{"path": "sky", "split": "train[5:5]"}], {}, "takes none of its 23 rows"),
        ([{"path": "sky", "split": "train[:200%]"}], {}, "cannot be sliced so"),
        ([{"path": "sky", "columns": ["text", "txt"]}], {}, "columns names txt"),
        ([{"path": "shard-1.jsonl", "name": "a"}], {}, "name is for a folder"),
        ([{"path": "json", "data_files": "none-*.json"}], {}, "is no local file"),
        (["sky"], {"dataset_config": "a"}, "each of datasets has its own"),
        (["sky"], {"eval_steps": 1}, "evaluation is on, but has no rows"),
        (["sky"], {"chat_template": "chatml"}, "expected Jinja text"),
        (["sky"], {"chat_template": TEMPLATE, "chat_template_path": "t.jinja"}, "keep one"),
    ],
)
def test_refusals(trimtab, job, sets, parts, settings, expected):
    job |= {"dataset_name": None, "datasets": json.dumps(parts)}
    trimtab.refuses("train", job | settings, expected)


def test_an_inline_template_is_used_and_saved(trimtab, job, tmp_path):
    rows = write_rows(tmp_path / "chats.jsonl", [{"messages": QUESTION + ANSWER}] * 4)
    job |= {"dataset_name": rows, "max_steps": 1}
    for template in (TEMPLATE.replace(":", "="), TEMPLATE):
        ids = TOKENIZER.apply_chat_template(QUESTION + ANSWER, chat_template=template)["input_ids"]
        assert trimtab.rows(**job, chat_template=template)[0]["input_ids"] == ids
    out = trimtab.train(job, chat_template=TEMPLATE)
    assert AutoTokenizer.from_pretrained(out).chat_template == TEMPLATE


def test_a_setting_for_one_form_holds_for_the_datasets_of_that_form(trimtab, models, tmp_path):
    turns = [{"role": "user", "content": "the sky"}, {"role": "assistant", "content": "is blue"}]
    chats = write_rows(tmp_path / "chats.jsonl", [{"messages": turns}])
    tasks = write_rows(tmp_path / "tasks.jsonl", [{"instruction": "the sea", "output": "green"}])
    model = {"model_name_or_path": models["llama"]}
    own = [{"assistant_only_loss": True}, {"prompt_format": "alpaca"}]
    alone = [
        trimtab.rows(**model, dataset_name=p, **one)
        for p, one in zip((chats, tasks), own, strict=True)
    ]
    assert trimtab.rows(**model, datasets=[chats, tasks], **own[0], **own[1]) == alone[0] + alone[1]
    for path, other in zip((tasks, chats), own, strict=True):
        trimtab.refuses("data", model | other | {"datasets": [path, path]}, "datasets has none")
