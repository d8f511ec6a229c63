"""All that OpenAI's and LlamaFactory's formats define is trained as it says, or refused."""

import datetime
import json
from functools import partial

import pytest

from sample_rows import (
    ALPACA,
    ANSWER,
    CALL,
    CHAT,
    QUESTION,
    TOKENIZER,
    TOOL_CHAT,
    TOOLS,
    TRL_TEMPLATES,
    dataset_rows,
    supervised_text,
    template,
    text_of,
)
from support import write_rows
from trimtab.errors import InputError

AGAIN = {"role": "user", "content": "again"}
WRONG = {"role": "assistant", "content": "WRONG"}
HISTORY = {
    "instruction": "Doubled?",
    "output": "8",
    "system": "Digits.",
    "history": [["2+2?", "4"]],
}


@pytest.fixture
def tokens(models):
    return lambda row, **settings: dataset_rows(models["llama"], [row], **settings)[0]


def rendered(name, turns, **variables):
    source = (TRL_TEMPLATES / f"{name}.jinja").read_text()
    return TOKENIZER.apply_chat_template(turns, chat_template=source, tokenize=False, **variables)


def calling(*calls, **fields):
    return [*QUESTION, {"role": "assistant", "content": None, "tool_calls": list(calls)} | fields]


def call_with(arguments, **fields):
    return {"type": "function", "function": {"name": "look", "arguments": arguments}} | fields


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "llama3_1"])
def test_every_spelling_of_a_call_is_rendered_as_an_object(tokens, name):
    encoded = '{"at":"sky"}'
    function = {"name": "look", "arguments": encoded}
    spellings = [
        calling(call_with(encoded, id="call_1")),
        calling(call_with(json.dumps(encoded))),
        calling(function),
        calling(tool_calls=json.dumps([CALL])),
        calling(function_call=function, refusal=None, annotations=[]),
        [*QUESTION, {"from": "function_call", "value": json.dumps(function)}],
        [*QUESTION, {"role": "function_call", "content": json.dumps([function])}],
    ]
    for turns in spellings:
        assert text_of(tokens({"messages": turns}, **template(name))) == rendered(
            name, TOOL_CHAT[:2]
        )


@pytest.mark.parametrize("written", ["'(' + c.function.arguments", "'(' ~ c.function.arguments"])
def test_a_template_that_takes_arguments_as_text_gets_json(tokens, tmp_path, written):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}{{ c.function.name }}"
        "{{ " + written + " }}){% endfor %}</s>{% endfor %}"
    )
    row = tokens({"messages": calling(CALL)}, chat_template_path=str(tmp_path / "t.jinja"))
    assert text_of(row).endswith('look({"at": "sky"})</s>')


def test_the_rest_of_the_openai_format(tokens):
    first, second = call_with({"at": "sky"}, id="a"), call_with({"at": "sea"}, id="b")
    parts = [{"type": "text", "text": "is the sky "}, {"type": "input_text", "text": "blue?"}]
    row = {
        "messages": [
            {"role": "developer", "content": "be brief"},
            {"role": "user", "content": parts},
            {"role": "assistant", "tool_calls": [first, second]},
            {"role": "tool", "tool_call_id": "b", "content": "green"},
            {"role": "function", "tool_call_id": "a", "name": "look", "content": 7},
            {"role": "assistant", "content": None, "refusal": "I may not", "tool_calls": []},
        ],
        "functions": [{"name": "look"}],
        "parallel_tool_calls": True,
    }
    turns = [
        CHAT[0],
        *calling(first, second),
        {"role": "tool", "content": "7"},
        {"role": "tool", "content": "green"},
        {"role": "assistant", "content": "I may not"},
    ]
    expected = rendered("qwen2_5", turns, tools=json.loads(TOOLS))
    assert text_of(tokens(row, **template("qwen2_5"))) == expected


def answered(**fields):
    return {"messages": [*QUESTION, ANSWER[0] | fields]}


PICTURE = [{"type": "image_url", "image_url": {"url": "a.png"}}, {"type": "text", "text": "it is"}]
PLAIN = {"prompt": "the sky", "completion": " is"}


@pytest.mark.parametrize(
    ("name", "row", "field", "without"),
    [
        ("smollm2", {"messages": calling(CALL) + ANSWER}, "tool_calls", answered()),
        ("smollm2", answered() | {"tools": TOOLS}, "tools", answered()),
        ("smollm2", ALPACA | {"tools": TOOLS}, "tools", ALPACA),
        ("qwen2_5", answered(reasoning_content="the sky"), "reasoning_content", answered()),
        ("qwen2_5", answered(thinking="it is"), "thinking", answered()),
        ("qwen2_5", answered(name="assistant"), "name", answered()),
        ("qwen2_5", answered(train=False), "train", answered()),
        ("qwen2_5", answered(weight=0.5), "weight", answered()),
        ("qwen2_5", answered(audio={"id": "a"}), "audio", answered()),
        ("qwen2_5", answered(content=PICTURE), "image_url", answered()),
        ("qwen2_5", answered() | {"images": ["a.png"]}, "images", answered()),
        ("qwen2_5", answered() | {"kto_tag": False}, "kto_tag", answered()),
        ("qwen2_5", {"messages": QUESTION, "chosen": ANSWER[0]}, "chosen", {"messages": QUESTION}),
        ("qwen2_5", answered() | {"chat_template_kwargs": {"mood": "x"}}, "mood", answered()),
        ("deepseek_r1_distill", answered(content="<think>a</think>it is"), "think", answered()),
        ("phi3", {"messages": [*QUESTION, TOOL_CHAT[2], *ANSWER]}, "tool", answered()),
        (
            "llama3_1",
            {"messages": calling(CALL, content="blue")},
            "content_with_tool_calls",
            {"messages": calling(CALL)},
        ),
        ("qwen2_5", PLAIN | {"system": "be brief"}, "system", PLAIN),
        ("qwen2_5", PLAIN | {"system_prompt": "be brief"}, "system_prompt", PLAIN),
        ("qwen2_5", PLAIN | {"context": "at night"}, "context", PLAIN),
        ("qwen2_5", PLAIN | {"reasoning_content": "hm"}, "reasoning_content", PLAIN),
        ("qwen2_5", ALPACA | {"reasoning_content": "hm"}, "reasoning_content", ALPACA),
        ("qwen3", ALPACA | {"Complex_CoT": "hm, well"}, "complex_cot", ALPACA),
        ("qwen3", answered() | {"reasoning": "hm, well"}, "reasoning", answered()),
        ("qwen3", {"messages": CHAT, "system_prompt": "x"}, "system_prompt", {"messages": CHAT}),
        ("qwen3", {"messages": QUESTION, "response": "sky"}, "response", {"messages": QUESTION}),
        ("qwen2_5", {"text": "a", "completion": "b"}, "completion", {"text": "a"}),
        ("qwen2_5", PLAIN | {"label": False}, "label", PLAIN),
        ("qwen2_5", PLAIN | {"weight": 2}, "weight", PLAIN),
        ("qwen2_5", {"text": "a", "history": [["b", "c"]]}, "history", {"text": "a"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_rendered_is_refused_until_it_is_dropped(models, name, row, field, without):
    """The first row lacks it, and its words are often elsewhere in the text."""
    rows_of = partial(dataset_rows, models["llama"], [without, row], **template(name))
    with pytest.raises(InputError, match=f"row 2: .*--drop_fields {field}$"):
        rows_of()
    expected, actual = rows_of(drop_fields=[field])
    assert actual == expected


def test_metadata_of_messages_is_listed_and_not_refused(trimtab, job, tokens, tmp_path):
    noted = answered(id="m1", created_at=5, metadata={"by": "x"}, model="m", toxic=False)
    assert tokens(noted) == tokens(answered())
    cached = [{"type": "text", "text": "it is", "cache_control": {"type": "ephemeral"}}]
    assert tokens(answered(content=cached)) == tokens(answered())
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", [answered(), answered(id="a")])
    assert "columns not used: id of messages" in " ".join(trimtab.ok("data", **job).out.split())
    (tmp_path / "t.jinja").write_text("{% for m in messages %}{{m.id}}{{m.content}}</s>{%endfor%}")
    assert "m1it is" in text_of(tokens(noted, chat_template_path=str(tmp_path / "t.jinja")))


def test_columns_that_lose_nothing_are_not_refused(tokens):
    for columns in (
        {"reasoning": "off"},
        {"response": "it is"},
        {"chat_template_kwargs": {"custom_instructions": "", "python_tools": []}},
    ):
        assert tokens(answered() | columns) == tokens(answered())
    told = {"messages": [{"role": "system", "content": f"use {TOOLS}"}, *QUESTION, *ANSWER]}
    assert tokens(told | {"tools": TOOLS}, **template("smollm2")) == tokens(
        told, **template("smollm2")
    )
    told["messages"][0]["content"] = "look"
    with pytest.raises(InputError, match="drop_fields tools"):
        tokens(told | {"tools": TOOLS}, **template("smollm2"))


@pytest.mark.parametrize("name", ["system_prompt", "system_message"])
def test_other_names_of_the_system_column(tokens, name):
    for row, settings in ((ALPACA, {}), (ALPACA, {"prompt_format": "alpaca"}), (answered(), {})):
        text = text_of(tokens(row | {name: "be brief"}, **settings))
        assert text.count("be brief") == 1
        assert text == text_of(tokens(row | {"system": "be brief", name: "be brief"}, **settings))


def test_a_column_of_reasoning_is_that_of_the_last_reply(tokens):
    thinking = answered(reasoning_content="hm")
    settings = template("qwen3") | {"dataset_columns": {"reasoning": "reasoning_content"}}
    for row in (
        answered(),
        thinking,
        answered(content="<think>hm</think>it is"),
        {"prompt": QUESTION, "completion": ANSWER},
        {"instruction": QUESTION[0]["content"], "output": "it is"},
    ):
        row = tokens(row | {"reasoning": "hm"}, **settings)
        assert text_of(row).strip() == rendered("qwen3", thinking["messages"]).strip()
        assert "hm\n</think>" in supervised_text(row)
    with pytest.raises(InputError, match="no reasoning of its own"):
        tokens(thinking | {"reasoning": "well"}, **settings)


def test_a_null_argument_stays_unless_it_may_be_padding(tokens):
    turns = calling(call_with({"at": None, "by": {"eye": None}}, id=None))
    row = tokens({"messages": turns}, **template("qwen2_5"))
    assert '{"at": null, "by": {"eye": null}}' in text_of(row)
    padded = [turns[0] | {"tool_calls": None}, turns[1]]
    assert '{"by": {}}' in text_of(tokens({"messages": padded}, **template("qwen2_5")))


def test_what_drop_fields_left_out_is_counted(trimtab, job, tmp_path):
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", [answered(), answered(name="a")])
    shown = " ".join(trimtab.ok("data", **job, drop_fields=["Name", "nmae"]).out.split())
    assert "1 with name left out by drop_fields; 0 with nmae left out" in shown


@pytest.mark.parametrize("inline", [False, True])
def test_reasoning_that_a_template_removes_from_earlier_replies_stays(tokens, inline):
    def reply(thought, content):
        if inline:
            return {"role": "assistant", "content": f"<think>{thought}</think>{content}"}
        return {"role": "assistant", "content": content, "reasoning_content": thought}

    turns = [*QUESTION, reply("hm", "it is"), AGAIN, reply("well", "yes")]
    expected = rendered("qwen3_training", turns)
    assert "hm" in expected
    assert text_of(tokens({"messages": turns}, **template("qwen3"))) == expected
    row = tokens({"prompt": turns[:3], "completion": turns[3:]}, **template("qwen3"))
    assert text_of(row) == expected
    assert supervised_text(row) == "<think>\nwell\n</think>\n\nyes<|im_end|>\n"


@pytest.mark.parametrize("name", ["smollm2", "qwen2_5_training", "qwen3", "llama3_1", "mistral"])
@pytest.mark.parametrize("assistant_only", [False, True])
def test_a_reply_with_no_weight_is_never_supervised(tokens, name, assistant_only):
    settings = template(name) | {"assistant_only_loss": assistant_only}
    end = {"llama3_1": "<|eot_id|>", "mistral": "</s>"}.get(name, "<|im_end|>\n")
    whole = tokens({"messages": [*QUESTION, WRONG, AGAIN, *ANSWER]}, **settings)
    for mark in ({"weight": 0}, {"loss": False}, {"Weight": "0.00E+00"}):
        turns = [*QUESTION, WRONG | mark, AGAIN, ANSWER[0] | {"weight": 1}]
        shared = [{"from" if k == "role" else k: v for k, v in turn.items()} for turn in turns]
        for row in (
            {"messages": turns},
            {"conversations": shared},
            {"prompt": turns[:1], "completion": turns[1:]},
        ):
            row = tokens(row, **settings)
            assert row["input_ids"] == whole["input_ids"]
            assert "WRONG" not in supervised_text(row)
            assert supervised_text(row).endswith(f"it is{end}")
            assert ("again" in supervised_text(row)) != assistant_only
            assert supervised_text(row).count(end) <= supervised_text(whole).count(end) - 1


def test_other_things_with_no_weight(models, tokens):
    row = tokens({"messages": [QUESTION[0] | {"weight": 0}, *ANSWER, AGAIN, *ANSWER]})
    assert supervised_text(row) == text_of(row).replace(QUESTION[0]["content"], "")
    call = calling(CALL, weight=0) + TOOL_CHAT[2:]
    assert "look" not in supervised_text(tokens({"messages": call}, **template("qwen2_5")))
    for row in (ALPACA, PLAIN, answered(), {"text": "a"}, {"input_ids": [4, 5]}):
        rows = [row | {"weight": 0}, row, row | {"loss": False}, row | {"weight": 1}]
        assert dataset_rows(models["llama"], rows) == [tokens(row)] * 2


def test_markers_that_leave_out_the_end_of_a_reply(tokens, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{% for m in messages %}{% if m.role == 'assistant' %}{% generation %}{{ m.content }}"
        "{% endgeneration %}{% else %}{{ m.content }}{% endif %}</s>{% endfor %}"
    )
    settings = {"chat_template_path": str(tmp_path / "t.jinja"), "assistant_only_loss": True}
    assert supervised_text(tokens({"messages": CHAT}, **settings)) == "it is</s>déjà vu</s>"


@pytest.mark.parametrize("name", ["smollm2", "qwen3", "llama3_1"])
def test_system_and_history_are_the_first_turns(models, tokens, name):
    roles = ("system", "user", "assistant", "user", "assistant")
    texts = ("Digits.", "2+2?", "4", "Doubled?", "8")
    turns = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
    columns = {"system": "Digits.", "history": '[["2+2?", 4]]'}
    _, later = dataset_rows(models["llama"], [ALPACA, HISTORY], **template(name))
    for row in (
        later,
        tokens({"conversations": turns[3:]} | columns, **template(name)),
        tokens({"messages": [turns[0], *turns[3:]]} | columns, **template(name)),
        tokens({"prompt": turns[3:4], "completion": turns[4:]} | columns, **template(name)),
    ):
        assert text_of(row) == rendered(name, turns)


def test_the_responses_of_a_history_are_learned_as_in_llamafactory(tokens):
    assert supervised_text(tokens(HISTORY)) == "4</s>\n8</s>"
    assert supervised_text(tokens(HISTORY, completion_only_loss=True)) == "8</s>"


def test_system_history_and_tools_in_each_prompt_format(tokens, tmp_path):
    row = tokens(HISTORY, prompt_format="alpaca")
    assert text_of(row).startswith("<s>Digits.\n\nBelow is an instruction")
    assert text_of(row).endswith(
        "### Instruction:\n2+2?\n\n### Response:\n4</s>\n\n"
        "### Instruction:\nDoubled?\n\n### Response:\n8</s>"
    )
    assert supervised_text(row) == "4</s>8</s>"
    row = tokens(HISTORY, prompt_format="dolly")
    assert supervised_text(row) == "4\n\n### End</s>8\n\n### End</s>"
    assert "<tools>" in text_of(tokens(HISTORY | {"tools": TOOLS}, **template("qwen2_5")))
    with pytest.raises(InputError, match="drop_fields tools"):
        tokens(HISTORY | {"tools": TOOLS}, prompt_format="alpaca")

    file = tmp_path / "t.jinja"
    file.write_text(
        "{{ system }}{% for q, a in history %}{{ q }}{{ a }}{% endfor %}{{instruction}}"
    )
    assert text_of(tokens(HISTORY, prompt_format=str(file))) == "<s>Digits.2+2?4Doubled?8</s>"
    with pytest.raises(InputError, match='does not place "input"'):
        tokens(ALPACA, prompt_format=str(file))
    file.write_text("{{ system }}{{ instruction }}")
    with pytest.raises(InputError, match='does not place "history"'):
        tokens(HISTORY, prompt_format=str(file))


@pytest.mark.parametrize(("number", "text"), [(4, "4"), (0, "0"), (4.0, "4"), (-2.5, "-2.5")])
def test_a_number_is_its_text(tokens, number, text):
    for row in (
        lambda value: {"prompt": value, "completion": value},
        lambda value: {"text": value},
        lambda value: {"instruction": value, "input": value, "output": value, "system": value},
        lambda value: answered(content=value),
    ):
        assert tokens(row(number)) == tokens(row(text))


def test_padding_is_removed(tokens):
    expected = {"input_ids": [5, 2, 6], "labels": [-100, 2, 6]}
    for before, after in ((0, 2), (2, 0), (1, 1)):
        padded = {
            "input_ids": [2] * before + [5, 2, 6] + [2] * after,
            "attention_mask": [0] * before + [1, 1, 1] + [0] * after,
        }
        assert tokens(padded) == {"input_ids": [5, 2, 6], "labels": [5, 2, 6]}
        assert tokens(padded | {"labels": [2] * before + [-100, 2, 6] + [2] * after}) == expected
        assert (
            tokens(padded | {"completion_mask": [1] * before + [0, 1, 1] + [1] * after}) == expected
        )


IDS = {"input_ids": [4, 5, 6]}


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([IDS | {"attention_mask": [1, 0, 1]}], "a 0 between tokens"),
        ([IDS | {"attention_mask": [1, 1, 2]}], "already packed"),
        ([IDS, IDS | {"completion_mask": [0, 0, 1]}], "but the first has none"),
        ([{"messages": calling(call_with("{at: sky"))}], "must be a JSON object"),
        ([{"messages": calling(call_with({"on": datetime.date.min}))}], "a date is no text"),
        ([HISTORY | {"history": ["2+2?", "4"]}], r"must hold \[instruction, response\] pairs"),
        ([{"messages": calling({"name": "", "arguments": {}})}], "must spell a call"),
        ([PLAIN | {"completion": True}], "must be a string or a number"),
    ],
)
def test_rows_that_have_no_clear_meaning(models, rows, expected):
    with pytest.raises(InputError, match=expected):
        dataset_rows(models["llama"], rows, **template("qwen2_5"))
