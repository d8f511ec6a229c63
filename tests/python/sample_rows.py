"""A row of each form, and the tokens that TRL makes of rows."""

import json
from pathlib import Path

import trl
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from support import VOCABULARY, make_tokenizer
from trimtab.data.dataset import Dataset as Tokenised
from trimtab.data.row_file import read_rows
from trimtab.settings.config import SFTConfig as Settings

TOKENIZER = make_tokenizer()
QUESTION = [{"role": "user", "content": "is the sky blue?"}]
ANSWER = [{"role": "assistant", "content": "it is"}]
DOLLY = {"instruction": "Name it.", "context": "the sea", "response": "green", "category": "x"}
ALPACA = {"instruction": "Name it.", "input": "the sea", "output": "green"}
CHAT = [
    {"role": "system", "content": "be brief"},
    *QUESTION,
    *ANSWER,
    {"role": "user", "content": "it is"},  # the words of a reply, in another's turn
    {"role": "assistant", "content": "déjà vu"},
]
CALL = {"type": "function", "function": {"name": "look", "arguments": {"at": "sky"}}}
TOOL_CHAT = [
    *QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "content": "blue"},
    *ANSWER,
]
TOOLS = json.dumps([{"type": "function", "function": {"name": "look"}}])
TRL_TEMPLATES = Path(trl.__file__).with_name("chat_templates")


def by_trl(model, rows, tmp_path, **settings):
    config = SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, **settings)
    rows = Dataset.from_list(rows, on_mixed_types="use_json")
    return SFTTrainer(str(model), config, train_dataset=rows).train_dataset


def assert_equal(actual, expected):
    assert [row["input_ids"] for row in actual] == list(expected["input_ids"])
    assert [row["labels"] for row in actual] == list(expected["labels"])


def supervised_text(row):
    return TOKENIZER.decode([label for label in row["labels"] if label != -100])


def text_of(row):
    return TOKENIZER.decode(row["input_ids"])


def template(name):
    return {"chat_template_path": str(TRL_TEMPLATES / f"{name}.jinja")}


def dataset_rows(folder, rows=None, **settings):
    """As the fixture `prepare`, without the command line, and also for rows in memory."""
    config = Settings(**{"max_length": None} | settings)
    with (
        Tokenised(config, folder, VOCABULARY, train_rows=rows, previewing=True) as dataset,
        Path(dataset.path("train")).open("rb") as file,
    ):
        return [{"input_ids": row.ids, "labels": row.labels} for row in read_rows(file)]
