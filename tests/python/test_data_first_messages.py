"""A run whose checkpoint is of format 1 or 2 gets the tokens that it started with."""

import pytest

from sample_rows import ALPACA, ANSWER, CHAT, QUESTION, TOOLS
from support import VOCABULARY
from trimtab.data.dataset import Dataset
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

FILES = {
    # All that a template is given, in its order.
    "all.jinja": "{{ tools|tojson }}{{ mood }}{% for m in messages %}{{ m|tojson }}{% endfor %}",
    "short.jinja": (
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    ),
    "format.txt": "{instruction} {history} {n}",
}
ENCODED = {"id": "a", "function": {"name": "look", "arguments": '{"at":1.0}'}}
PADDED = {"name": "look", "arguments": {"at": None, "n": 2.0}}
SPELLINGS = [
    {"role": "Developer", "content": [{"type": "image", "text": "a"}], "name": "b"},
    {"role": "model", "tool_calls": [ENCODED, PADDED], "weight": 0.5},
    {"role": "function", "content": "c", "tool_calls": []},
    {"value": "d", "from": "bing", "refusal": "e"},
    {"from": "function_call", "value": '{"name": "look", "arguments": "{}"}', "weight": 0},
]
WEIGHTED = [*QUESTION, {"role": "assistant", "content": "no", "weight": 0, "name": "a"}, *CHAT[3:]]
EXTRAS = {"system": "a", "history": [["b", "c"]], "tools": TOOLS, "weight": 0, "images": ["d"]}
VARIABLES = {"mood": 1.0, "unused": 1, "add_generation_prompt": True, "tools": [{"a": None}]}
CASES = {
    "spellings": ([{"messages": SPELLINGS} | EXTRAS], {"chat_template_path": "all.jinja"}),
    "variables": (
        [{"messages": CHAT, "chat_template_kwargs": VARIABLES, "functions": [{"name": "a"}]}],
        {"chat_template_path": "all.jinja"},
    ),
    "weights": ([{"messages": WEIGHTED}], {}),
    "weights of replies": ([{"messages": WEIGHTED}], {"assistant_only_loss": True}),
    "markers": (
        [{"messages": WEIGHTED}],
        {"chat_template_path": "short.jinja", "assistant_only_loss": True},
    ),
    "completion": ([{"prompt": WEIGHTED[:3], "completion": ANSWER} | EXTRAS], {}),
    "strings": ([{"prompt": "x", "completion": "y", "label": False} | EXTRAS], {}),
    "text": ([{"text": "x"} | EXTRAS], {}),
    "instruction": ([ALPACA, ALPACA | EXTRAS], {}),
    "alpaca": ([ALPACA | EXTRAS], {"prompt_format": "alpaca"}),
    "dolly": ([ALPACA | EXTRAS], {"prompt_format": "dolly"}),
    "format file": ([ALPACA | EXTRAS | {"n": 2.0}], {"prompt_format": "format.txt"}),
    "ids": (
        [
            {"input_ids": [4, 5], "attention_mask": [1, 2]},
            {"input_ids": [6, 7], "completion_mask": [0, 0], "loss": False},
        ],
        {},
    ),
}
# The starts of the row files' SHA-256, from the last version that wrote format 2.
DIGESTS = {
    "spellings": "4dc4eb0246acae4c",
    "variables": "75930fc077b4d88c",
    "weights": "8bea1c8b46605b69",
    "weights of replies": "523acb5d9ab7c53b",
    "markers": "1ebc41720a57eeae",
    "completion": "78f8380c13b43d09",
    "strings": "bf0abf96efe7fc6e",
    "text": "48f7cf9a6e4b8fa4",
    "instruction": "2eaf0480fabb7124",
    "alpaca": "b3ee829501ee8d63",
    "dolly": "500f1e9c23be3531",
    "format file": "82abe64bb2f223bd",
    "ids": "86e3d6312fb58d18",
}


def digest(folder, rows, **settings):
    with Dataset(SFTConfig(**settings), folder, VOCABULARY, train_rows=rows) as dataset:
        return dataset.facts("train")["the train data"].rpartition(" ")[2]


@pytest.mark.parametrize("case", CASES)
def test_the_first_reading_gives_the_recorded_tokens(models, tmp_path, monkeypatch, case):
    monkeypatch.chdir(tmp_path)
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    rows, settings = CASES[case]
    assert digest(models["llama"], rows, first_reading=True, **settings) == DIGESTS[case]
    try:
        today = digest(models["llama"], rows, **settings)
    except InputError:
        today = None
    assert today != DIGESTS[case]


def test_not_even_the_first_reading_runs_a_template_of_a_row(models):
    row = {"messages": CHAT, "chat_template_kwargs": {"chat_template": "RAN {{ 6*7 }}"}}
    with pytest.raises(InputError, match="no code of a row is run"):
        digest(models["llama"], [row], first_reading=True)
