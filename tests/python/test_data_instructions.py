"""Alpaca and Dolly rows in each prompt_format."""

import pytest

from sample_rows import ALPACA, DOLLY, supervised_text
from support import make_tokenizer, write_rows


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
