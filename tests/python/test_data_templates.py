"""A row runs no code, and a template runs within limits."""

import shutil
import subprocess

import pytest

from sample_rows import ALPACA, CHAT, dataset_rows
from support import MEASURED, flags, write_rows
from trimtab.data import template_limits
from trimtab.errors import InputError

pytestmark = pytest.mark.real_children

LOOP = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = "{% set n = namespace(a='ab') %}{% for i in range(99) %}{% set n.a = n.a ~ n.a %}"
TWINS = (
    "{% set n = namespace(a=[], b=[]) %}{% for i in range(60) %}{% set n.a = [n.a, n.a] %}"
    "{% set n.b = [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}"
)
CONTENTS = "{% for m in messages %}{{ m.content }}</s>{% endfor %}"


@pytest.mark.parametrize(
    "name", ["chat_template", "add_generation_prompt", "continue_final_message", "max_length"]
)
def test_a_row_sets_only_variables(models, children, name):
    row = {"messages": CHAT, "chat_template_kwargs": {name: "RAN {{ 6*7 }}"}}
    with pytest.raises(InputError, match=f'"{name}", but a row may only set variables'):
        dataset_rows(models["llama"], [row])


@pytest.mark.parametrize("way", ["chat_template_path", "the model's own", "prompt_format"])
@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (LOOP, "seconds of processor time"),
        ("{{ (9 ** 99) ** (9 ** 7) > 0 }}", "seconds of processor time"),
        ("{{ 'a' * 10 ** 10 }}", "limit of 384 MiB"),
        ("{{ 'a' * 2 * 10 ** 6 }}", "writes more than the limit"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "recursion"),
    ],
    ids=["loop", "power", "memory", "output", "recursion"],
)
def test_a_template_past_a_limit(models, children, monkeypatch, tmp_path, way, source, expected):
    monkeypatch.setattr(template_limits, "SECONDS", 0.3 if "seconds" in expected else 2)
    folder = shutil.copytree(models["llama"], tmp_path / "model")
    path = folder / "chat_template.jinja" if way == "the model's own" else tmp_path / "t.jinja"
    path.write_text(
        source + ("{{ instruction }}{{ input }}" if way == "prompt_format" else CONTENTS)
    )
    with pytest.raises(InputError, match=expected):
        dataset_rows(folder, [ALPACA], **({} if way == "the model's own" else {way: str(path)}))


def test_a_template_that_is_slow_on_every_row(models, children, monkeypatch, tmp_path):
    monkeypatch.setattr(template_limits, "SECONDS", 1)
    (tmp_path / "t.jinja").write_text(LOOP.replace("99999", "100", 1) + CONTENTS)
    with pytest.raises(InputError, match="seconds of processor time"):
        dataset_rows(models["llama"], [ALPACA] * 1000, chat_template_path=str(tmp_path / "t.jinja"))


def test_a_template_file_past_its_limit(models, children, tmp_path):
    (tmp_path / "t.jinja").write_text(" " * 2**20 + CONTENTS)
    for setting in ("chat_template_path", "prompt_format"):
        with pytest.raises(InputError, match="larger than the limit of 1,048,576 bytes"):
            dataset_rows(models["llama"], [ALPACA], **{setting: str(tmp_path / "t.jinja")})


@pytest.mark.parametrize(
    ("source", "expected"),
    [(TWINS, "limit of 2 seconds"), (DOUBLING + "{% endfor %}", "limit of 384 MiB")],
    ids=["one call into C", "memory"],
)
def test_the_command_ends_with_one_message_within_a_gibibyte(job, tmp_path, source, expected):
    (tmp_path / "t.jinja").write_text(source + CONTENTS)
    job["dataset_name"] = write_rows(tmp_path / "rows.jsonl", [{"messages": CHAT}])
    command = [*MEASURED, "data", *flags(job | {"chat_template_path": tmp_path / "t.jinja"})]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    (message,) = [line for line in result.stderr.splitlines() if not line.startswith("note: ")]
    assert result.returncode == 2
    assert "t.jinja" in message
    assert expected in message
    assert int(result.stdout) < 2**30
