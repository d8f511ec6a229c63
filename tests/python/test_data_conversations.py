"""Rows of messages to tokens and labels."""

import json

import pytest

from sample_rows import (
    ALPACA,
    ANSWER,
    CALL,
    CHAT,
    QUESTION,
    TOOL_CHAT,
    TOOLS,
    TRL_TEMPLATES,
    assert_equal,
    by_trl,
    supervised_text,
)
from support import write_rows


@pytest.mark.parametrize(
    ("template", "row"),
    [
        *[
            (name, {"messages": CHAT})
            for name in ("qwen2_5", "qwen2_5_training", "qwen3", "llama3", "mistral", "phi3")
        ],
        ("qwen2_5", {"messages": TOOL_CHAT, "tools": TOOLS}),
        ("qwen3", {"messages": TOOL_CHAT, "tools": TOOLS}),
        (
            "qwen3",
            {
                "messages": [
                    m | {"reasoning_content": "hm"} if m["role"] == "assistant" else m for m in CHAT
                ]
            },
        ),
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
        "{{ messages[0].content if loop.revindex < 3 }}{{ m.content }}]"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
    )
    settings = {"assistant_only_loss": True, "chat_template_path": tmp_path / "t.jinja"}
    (row,) = prepare([{"messages": CHAT}], **settings)
    assert supervised_text(row) == "it is</s>déjà vu</s>"
    row = {"prompt": CHAT[:2], "completion": CHAT[2:]}
    (row,) = prepare([row], chat_template_path=tmp_path / "t.jinja")
    assert supervised_text(row) == "it is</s>[be briefit is]déjà vu</s>"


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


@pytest.mark.parametrize(
    "row", [{"input_ids": [4, 5]}, {"text": "a"}, {"prompt": "a", "completion": "b"}, ALPACA]
)
def test_assistant_only_loss_is_refused_where_there_are_no_turns(trimtab, job, tmp_path, row):
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", [row])
    trimtab.refuses("data", job | {"assistant_only_loss": True}, "assistant_only_loss needs")
