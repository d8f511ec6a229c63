"""Rows to tokens and labels."""

import json
import shutil
from pathlib import Path

import pytest
import trl
from datasets import Dataset
from transformers import AutoTokenizer
from trl import SFTConfig, SFTTrainer

from support import CHAT_TEMPLATE, column, make_model, make_tokenizer, random_rows, write_rows

pytestmark = pytest.mark.usefixtures("children")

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
FORMS = {
    "text": [
        {"text": "the sky is blue"},
        {"text": "déjà vu</s>"},
        {"text": "sea " * 50},
        {"text": "blue " * 9000},
    ],
    "completion": [
        {"prompt": "the sky", "completion": " is blue"},
        {"prompt": "the sk", "completion": "y merges across the boundary"},
        {"prompt": "a long reply", "completion": " is blue" * 9000},
        {"prompt": "truncated before its response " * 9, "completion": "lost"},
    ],
    "conversational completion": [{"prompt": QUESTION, "completion": ANSWER}],
    "messages": [{"messages": QUESTION + ANSWER}],
    "masked ids": [{"input_ids": [5, 6, 7, 8], "completion_mask": [0, 0, 1, 1]}],
    "ids": random_rows(6),
}


@pytest.fixture
def prepare(trimtab, models, tmp_path):
    def rows_of(rows, **settings):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        return trimtab.rows(
            **{"model_name_or_path": models["llama"], "dataset_name": path} | settings
        )

    return rows_of


def by_trl(model, rows, tmp_path, **settings):
    config = SFTConfig(str(tmp_path / "trl"), use_cpu=True, bf16=False, **settings)
    rows = Dataset.from_list(rows, on_mixed_types="use_json")
    return SFTTrainer(str(model), config, train_dataset=rows).train_dataset


def assert_equal(actual, expected):
    assert [row["input_ids"] for row in actual] == list(expected["input_ids"])
    assert [row["labels"] for row in actual] == list(expected["labels"])


def supervised_text(row):
    return make_tokenizer().decode([label for label in row["labels"] if label != -100])


@pytest.mark.parametrize(
    ("form", "settings"),
    [(form, {}) for form in FORMS if form != "masked ids"]
    + [
        ("completion", {"completion_only_loss": False}),
        ("masked ids", {"completion_only_loss": True}),
    ],
)
def test_tokens_and_labels_are_those_of_trl(prepare, models, tmp_path, form, settings):
    expected = by_trl(models["llama"], FORMS[form], tmp_path, max_length=48, **settings)
    actual = prepare(FORMS[form], max_length=48, **settings)
    assert_equal(actual, expected)


def test_packing_makes_as_many_bins_as_trl(trimtab, job, rows, tmp_path):
    bins = by_trl(job["model_name_or_path"], rows, tmp_path, max_length=160, packing=True)
    out = trimtab.train(
        job,
        packing=True,
        max_length=160,
        per_device_train_batch_size=1,
        max_steps=None,
        num_train_epochs=1,
    )
    assert sorted(column(out, "tokens")) == sorted(len(ids) for ids in bins["input_ids"])


def test_dolly_rows_take_the_chat_template(prepare):
    (row,) = prepare([DOLLY])
    text = "<s>[user]\nName it.\n\nthe sea</s>\n[assistant]\ngreen</s>"
    assert make_tokenizer().decode(row["input_ids"]) == text
    assert supervised_text(row) == "green</s>"
    (row,) = prepare([DOLLY], completion_only_loss=False)
    assert row["labels"] == row["input_ids"]


def test_the_dolly_format(prepare):
    with_context, without = prepare([DOLLY, DOLLY | {"context": None}], prompt_format="dolly")
    text = make_tokenizer().decode(with_context["input_ids"])
    assert text.startswith("<s>Below is an instruction")
    assert text.endswith(
        "### Instruction:\nName it.\n\nInput:\nthe sea\n\n### Response:\ngreen\n\n### End</s>"
    )
    assert "Input:" not in make_tokenizer().decode(without["input_ids"])
    assert supervised_text(with_context) == supervised_text(without) == "green\n\n### End</s>"


def test_a_token_that_straddles_the_response_is_supervised(prepare, tmp_path):
    template = tmp_path / "template.jinja"
    template.write_text("{{ messages[0].content }} {{ messages[1].content if messages[1] }}")
    (row,) = prepare([DOLLY], chat_template_path=template)
    assert supervised_text(row) == " green"


def test_renamed_columns_and_another_end_token(prepare):
    (row,) = prepare(
        [{"Q": "the sky", "a": " is"}],
        dataset_columns=["q=prompt", "a=completion"],
        eos_token="<pad>",
    )
    assert supervised_text(row) == " is<pad>"
    (row,) = prepare([DOLLY], dataset_text_field="context")
    assert supervised_text(row) == "<s>the sea</s>"


def test_ids_need_no_tokenizer(prepare, models, tmp_path):
    shutil.copy(models["llama"] / "config.json", tmp_path)
    (row,) = prepare([{"input_ids": [4, 5]}], model_name_or_path=tmp_path)
    assert row["input_ids"] == row["labels"] == [4, 5]


@pytest.mark.parametrize(("size", "held"), [(7, 7), (0.25, 8)])
def test_the_split_follows_the_seed_and_loses_no_row(prepare, size, held):
    rows = [{"input_ids": [i, i]} for i in range(50)]

    def split(seed):
        kept = prepare(rows, test_size=size, max_samples=30, seed=seed)
        assert sorted(row["input_ids"][0] for row in kept) == list(range(30))
        return [row["input_ids"][0] for row in kept if row["split"] == "eval"]

    assert len(split(1)) == held
    assert split(1) == split(1) != split(2)


def test_what_is_cut_or_dropped_is_counted(trimtab, job, tmp_path):
    rows = [
        {"input_ids": [1, 2, 3], "labels": [1, 2, 3]},
        {"input_ids": [1] * 9, "labels": [1] * 9},
        {"input_ids": [1] * 9, "labels": [-100] * 8 + [1]},
        {"input_ids": [1], "labels": [1]},
    ]
    job |= {"dataset_name": write_rows(tmp_path / "rows.jsonl", rows), "max_length": 5}
    assert (
        "2 rows, 8 tokens, 6 supervised; 1 truncated; 1 dropped, with no supervised token within "
        "max_length 5; 1 dropped, with no supervised token\n"
    ) in trimtab.ok("data", **job).out
    assert "2 dropped, longer than max_length 5" in trimtab.ok("data", **job, overlong="drop").out


def test_rows_are_shown_as_text_with_the_supervised_part_marked(trimtab, job, tmp_path):
    path = write_rows(
        tmp_path / "rows.jsonl", [{"prompt": "[red]a\x1b[2J", "completion": " :smile:", "id": 1}]
    )
    shown = trimtab.ok("data", **job | {"dataset_name": path}).out
    assert "<s>[red]a\\x1b[2J« :smile:</s>»" in shown
    assert "columns not used: id" in shown


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_files_as_windows_saves_them(trimtab, prepare, job, tmp_path, encoding):
    rows = [{"input_ids": [4, 5], "note": "é\u2028"}, {"input_ids": [6, 7], "labels": None}]
    lines = [json.dumps(row, ensure_ascii=False).replace("input_ids", "Input_IDs ") for row in rows]
    path = tmp_path / "saved.jsonl"
    path.write_bytes("\r\n\r\n".join(lines).encode(encoding))
    assert trimtab.rows(**job | {"dataset_name": path}) == prepare(rows)


@pytest.mark.parametrize(
    ("template", "row"),
    [
        *[
            (name, {"messages": CHAT})
            for name in ("qwen2_5", "qwen2_5_training", "qwen3", "llama3", "mistral", "phi3")
        ],
        ("qwen2_5", {"messages": TOOL_CHAT, "tools": TOOLS}),
        ("qwen3", {"messages": TOOL_CHAT, "tools": TOOLS}),
        ("qwen3", {"messages": [m | {"reasoning_content": "hm"} for m in CHAT]}),
        ("qwen3", {"messages": CHAT, "chat_template_kwargs": {"enable_thinking": False}}),
        ("llama3_1", {"messages": CHAT, "chat_template_kwargs": {"date_string": "1 May"}}),
        ("qwen2_5", {"prompt": CHAT[:4], "completion": CHAT[4:] + QUESTION + ANSWER}),
        ("qwen2_5_training", {"prompt": CHAT[:4], "completion": CHAT[4:] + QUESTION + ANSWER}),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_assistant_only_loss_is_that_of_trl(prepare, models, tmp_path, template, row):
    """TRL swaps a template that it knows for one with markers; only *_training have them."""
    path = str(TRL_TEMPLATES / f"{template}.jinja")
    settings = {"assistant_only_loss": True, "chat_template_path": path}
    assert_equal(prepare([row], **settings), by_trl(models["llama"], [row], tmp_path, **settings))


def test_assistant_only_loss_in_a_template_that_trl_does_not_know(trimtab, prepare, job, tmp_path):
    rows = [{"messages": CHAT}, {"messages": ANSWER + QUESTION}, {"messages": QUESTION}]
    long, opened = prepare(rows, assistant_only_loss=True)
    assert long["input_ids"] == prepare(rows)[0]["input_ids"]
    assert supervised_text(long) == "it is</s>\ndéjà vu</s>\n"
    assert supervised_text(opened) == "it is</s>\n"
    job |= {"dataset_name": tmp_path / "rows.jsonl", "assistant_only_loss": True}
    assert "1 dropped, with no assistant turn" in trimtab.ok("data", **job).out


def test_a_template_that_moves_the_system_turn_supervises_no_request(prepare, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages[1:] %}{% if m.role == 'user' %}["
        "{{ messages[0].content if loop.last }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    settings = {"assistant_only_loss": True, "chat_template_path": tmp_path / "t.jinja"}
    (row,) = prepare([{"messages": CHAT}], **settings)
    assert supervised_text(row) == "it is</s>déjà vu</s>"


def test_spellings_of_a_conversation(prepare):
    names = {"system": "System", "user": "Human", "assistant": "GPT"}
    spellings = [
        {"Conversations": [{"From": names[m["role"]], "value": m["content"]} for m in CHAT]},
        {"messages": [m | {"role": m["role"].upper(), "tool_calls": None} for m in CHAT]},
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]},
        {"messages": json.dumps(CHAT), "tools": None},
    ]
    expected = prepare([{"messages": CHAT}], assistant_only_loss=True)
    for row in spellings:
        assert prepare([row], assistant_only_loss=True) == expected


def test_sharegpt_tool_calls(prepare):
    turns = [
        {"from": "human", "value": QUESTION[0]["content"]},
        {"from": "function_call", "value": json.dumps(CALL["function"])},
        {"from": "observation", "value": "blue"},
        {"from": "gpt", "value": "it is"},
    ]
    settings = {"chat_template_path": TRL_TEMPLATES / "qwen2_5.jinja"}
    expected = prepare([{"messages": TOOL_CHAT, "tools": TOOLS}], **settings)
    assert prepare([{"conversations": turns, "tools": TOOLS}], **settings) == expected


def test_a_role_that_the_template_leaves_out_is_refused(trimtab, job, tmp_path):
    rows = [{"messages": [{"role": "customer", "content": "a sky?"}, *ANSWER]}]
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", rows)
    job["chat_template_path"] = TRL_TEMPLATES / "qwen2_5.jinja"
    trimtab.refuses("data", job, "line 1", 'leaves out messages of the role "customer"')


def test_alpaca_rows(prepare):
    assert prepare([ALPACA]) == prepare([DOLLY])
    assert prepare([ALPACA], prompt_format="dolly") == prepare([DOLLY], prompt_format="dolly")
    without, full = prepare([ALPACA | {"input": None}, ALPACA], prompt_format="alpaca")
    request = "Write a response that appropriately completes the request.\n\n### Instruction:\n"
    assert make_tokenizer().decode(full["input_ids"]) == (
        "<s>Below is an instruction that describes a task, paired with an input that provides "
        f"further context. {request}Name it.\n\n### Input:\nthe sea\n\n### Response:\ngreen</s>"
    )
    assert make_tokenizer().decode(without["input_ids"]) == (
        f"<s>Below is an instruction that describes a task. {request}Name it.\n\n"
        "### Response:\ngreen</s>"
    )
    assert supervised_text(full) == supervised_text(without) == "green</s>"
    assert prepare([ALPACA | {"text": "the sky"}]) == prepare([{"text": "the sky"}])


@pytest.mark.parametrize(
    ("name", "template", "text", "supervised"),
    [
        ("t.txt", "{{{Instruction}}} {input}: {output}!\r\n", "{Name it.} the sea: ", " green!"),
        ("t.txt", "{instruction} {context}\n", "Name it. the sea\n", "green"),
        ("t.jinja", "{% if input %}{{ input }}{% endif %}={{ response }}\n", "the sea=", "green"),
    ],
)
def test_a_prompt_format_file(prepare, tmp_path, name, template, text, supervised):
    (tmp_path / name).write_text(template)
    (tmp_path / "job.yaml").write_text(f"prompt_format: {name}")
    (row,) = prepare([ALPACA], config=tmp_path / "job.yaml")
    assert make_tokenizer().decode(row["input_ids"]) == f"<s>{text}{supervised.strip()}</s>"
    assert supervised_text(row) == f"{supervised}</s>"


@pytest.mark.parametrize(
    ("name", "template", "expected"),
    [
        ("t.txt", "{instruction", "not a valid prompt_format"),
        ("t.txt", "{question} {output}", 'places "question", which is missing'),
        ("t.txt", "Say: {output}", "places no column of the prompt"),
        ("t.jinja", "{{ instruction }}{{ output | upper }}", "with no filter"),
    ],
)
def test_a_bad_prompt_format_file(trimtab, job, tmp_path, name, template, expected):
    (tmp_path / name).write_text(template)
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", [ALPACA])
    trimtab.refuses("data", job | {"prompt_format": tmp_path / name}, name, expected)


def test_a_response_marker_that_is_tokenised_differently_in_context(prepare):
    (row,) = prepare([{"text": "the sky is blue"}], response_template="is ")
    alone = make_tokenizer()("is ", add_special_tokens=False).input_ids
    ids = row["input_ids"]
    assert all(ids[i : i + len(alone)] != alone for i in range(len(ids)))
    assert supervised_text(row) == " blue</s>"


def test_a_marker_that_is_missing_repeated_or_cut_off(trimtab, prepare, job, tmp_path):
    texts = ["the sky", "A: is A: blue", "sky " * 30 + "A: lost"]
    (row,) = prepare([{"text": text} for text in texts], response_template="A:", max_length=20)
    assert supervised_text(row) == " blue</s>"
    job |= {"dataset_name": tmp_path / "rows.jsonl", "max_length": 20}
    shown = trimtab.ok("data", **job, response_template="A:").out
    assert "1 dropped, without response_template" in shown
    assert "1 dropped, with no supervised token within max_length 20" in shown
    assert "1 with response_template more than once" in shown
    trimtab.refuses("data", job | {"response_template": "A:\\n"}, "3 without", "a backslash")
    trimtab.refuses("data", job | {"response_template": "sky A:"}, "raise max_length")


def test_the_end_token_is_learned_when_it_is_also_the_pad_token(trimtab, prepare, job, tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.pad_token = "</s>"
    tokenizer.save_pretrained(tmp_path / "model")
    make_model("llama", pad_token_id=tokenizer.eos_token_id).save_pretrained(tmp_path / "model")
    job |= {"model_name_or_path": tmp_path / "model", "dataset_name": tmp_path / "rows.jsonl"}
    for row in ({"text": "the sky"}, ALPACA, {"prompt": "the sky", "completion": ""}):
        (tokens,) = prepare([row], model_name_or_path=tmp_path / "model")
        assert tokens["labels"][-1] == tokenizer.pad_token_id
    losses = column(trimtab.train(job), "loss")  # of that one token
    assert losses[-1] < losses[0]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": CHAT},
        ALPACA,
        {"text": "<s>the sky"},
        {"prompt": "<s>the", "completion": " sky"},
        {"prompt": QUESTION, "completion": ANSWER},
    ],
    ids="-".join,
)
def test_the_begin_token_is_not_doubled(prepare, row):
    assert CHAT_TEMPLATE.startswith("<s>")
    (tokens,) = prepare([row])
    begin = make_tokenizer().bos_token_id
    assert tokens["input_ids"][0] == begin
    assert begin not in tokens["input_ids"][1:]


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


@pytest.mark.parametrize(
    "row", [{"input_ids": [4, 5]}, {"text": "a"}, {"prompt": "a", "completion": "b"}, ALPACA]
)
def test_assistant_only_loss_is_refused_where_there_are_no_turns(trimtab, job, tmp_path, row):
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", [row])
    trimtab.refuses("data", job | {"assistant_only_loss": True}, "assistant_only_loss needs")
