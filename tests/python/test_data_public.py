"""Public datasets, with a real tokenizer, against TRL."""

import json

import pytest
from transformers import AutoTokenizer

from sample_rows import assert_equal, by_trl
from support import make_model


@pytest.fixture(scope="module")
def real_tokenizer(real_model, tmp_path_factory):
    """A small model with SmolLM2's tokenizer."""
    folder = tmp_path_factory.mktemp("real")
    tokenizer = AutoTokenizer.from_pretrained(real_model)
    tokenizer.save_pretrained(folder)
    make_model("llama", vocab_size=len(tokenizer), hidden_size=12).save_pretrained(folder)
    return folder


def _with_usual_roles(row):
    """TRL would write ShareGPT's own names of the roles into the template."""
    roles = {"human": "user", "gpt": "assistant"}
    return {
        "conversations": [turn | {"from": roles[turn["from"]]} for turn in row["conversations"]]
    }


def _as_messages(row):
    """TRL refuses assistant_only_loss for ShareGPT rows."""
    turns = _with_usual_roles(row)["conversations"]
    return {"messages": [{"role": turn["from"], "content": turn["value"]} for turn in turns]}


def _as_completion(row):
    request = "\n\n".join(filter(None, [row["instruction"], row["input"]]))
    return {
        "prompt": [{"role": "user", "content": request}],
        "completion": [{"role": "assistant", "content": row["output"]}],
    }


@pytest.mark.parametrize(
    ("name", "convert", "ours", "both"),
    [
        ("messages-oumi.jsonl", dict, {}, {}),
        ("messages-oumi.jsonl", dict, {}, {"assistant_only_loss": True}),
        ("sharegpt-dummy.json", _with_usual_roles, {}, {}),
        ("sharegpt-dummy.json", _as_messages, {}, {"assistant_only_loss": True}),
        ("dolly-2k.jsonl", dict, {}, {"dataset_text_field": "response", "max_length": 128}),
        (
            "dolly-2k.jsonl",
            lambda row: {"prompt": row["instruction"], "completion": row["response"]},
            {"dataset_columns": ["instruction=prompt", "response=completion"]},
            {"max_length": 64},
        ),
        ("alpaca-identity.json", _as_completion, {}, {}),
    ],
)
def test_public_datasets_give_the_tokens_of_trl(
    trimtab, public_data, real_tokenizer, tmp_path, name, convert, ours, both
):
    path = public_data / "datasets" / name
    lines = path.read_text().removesuffix("\n").split("\n")
    rows = json.loads(path.read_text()) if path.suffix == ".json" else map(json.loads, lines)
    expected = by_trl(real_tokenizer, list(map(convert, rows)), tmp_path, **both).to_dict()
    if convert is _as_completion:  # TRL has no Alpaca form; ours stops before the last newline
        expected = {key: [row[:-1] for row in expected[key]] for key in ("input_ids", "labels")}
    actual = trimtab.rows(model_name_or_path=real_tokenizer, dataset_name=path, **ours | both)
    assert_equal(actual, expected)
