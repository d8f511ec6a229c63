"""The tokenizer's side of additional_special_tokens."""

import json
import shutil

import pytest
from transformers import AutoTokenizer

from support import make_tokenizer, write_rows
from trimtab.data.added_tokens import AddedTokens, added_tokens
from trimtab.settings.config import SFTConfig

TOKENS = ["### End", "### Instruction:", "### Response:", "### Response:\n"]
ROW = {"instruction": "Name it.", "response": "green"}
SIZE = len(make_tokenizer())


@pytest.fixture
def job(job, tmp_path):
    rows = write_rows(tmp_path / "rows.jsonl", [ROW])
    return job | {"dataset_name": rows, "prompt_format": "dolly", "max_steps": 1}


def test_their_ids_are_known_without_data(children, models, tmp_path):
    config = SFTConfig(additional_special_tokens=["a, b", "</s>", "\n\n "])
    for _ in range(2):
        assert added_tokens(config, models["llama"]) == AddedTokens([SIZE, 1, SIZE + 1], SIZE + 2)
    assert children == ["add_tokens"]
    shutil.copy(models["llama"] / "config.json", tmp_path)
    assert added_tokens(config, tmp_path) is None


def test_each_is_one_token_of_the_rows(children, trimtab, job):
    (row,) = trimtab.rows(**job, additional_special_tokens=TOKENS)
    end, instruction, _, response = range(SIZE, SIZE + 4)
    assert [token for token in row["input_ids"] if token >= SIZE] == [instruction, response, end]
    assert [label for label in row["labels"] if label >= SIZE] == [end]


def test_ids_may_reach_the_larger_of_the_two_vocabularies(children, trimtab, job, tmp_path):
    job |= {"additional_special_tokens": [f"<{i}>" for i in range(400 - SIZE)]}
    job["prompt_format"] = None
    write_rows(job["dataset_name"], [{"input_ids": [1, 399]}])
    assert trimtab.rows(**job)[0]["labels"] == [1, 399]
    write_rows(job["dataset_name"], [{"input_ids": [1, 400]}])
    trimtab.refuses("data", job, "token id 400 is outside", "0 to 399")


def test_outputs_and_checkpoints_have_them(trimtab, job, tmp_path):
    """The model has spare rows for them. The children are real."""
    tokens = {"additional_special_tokens": TOKENS, "eos_token": "### End"}
    (row,) = trimtab.rows(**job | tokens)
    out = trimtab.train(job | tokens, use_peft=True, save_steps=1)
    trimtab.ok("export", out / "checkpoint-1", output_dir=tmp_path / "adapter")
    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    for folder in (out, out / "checkpoint-1", tmp_path / "adapter", tmp_path / "merged"):
        tokenizer = AutoTokenizer.from_pretrained(folder)
        assert tokenizer.convert_tokens_to_ids(TOKENS) == list(range(SIZE, SIZE + 4))
        assert set(TOKENS) <= set(tokenizer.all_special_tokens)
        assert tokenizer(tokenizer.decode(row["input_ids"][1:])).input_ids == row["input_ids"]
        assert (tokenizer.eos_token_id, bool(tokenizer.chat_template)) == (SIZE, True)

    data = {"dataset_name": job["dataset_name"], "prompt_format": "dolly"}
    result = json.loads(trimtab.ok("eval", out, "--json", **data).out)
    assert result["supervised_tokens"] == sum(label != -100 for label in row["labels"])
