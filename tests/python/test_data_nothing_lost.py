"""Every text of a generated chat is in its tokens, unless the row is refused or a field dropped."""

import json
import random
import re
from collections import Counter

import datasets
import pytest

from sample_rows import dataset_rows, supervised_text, template, text_of
from support import write_rows
from trimtab.errors import InputError

CARD = "---\nconfigs:\n- config_name: default\n  data_files: a.jsonl\n---\n"
FORMS = ("messages", "conversations", "completion", "alpaca")
SPEAKERS = {"user": "human", "assistant": "gpt", "tool": "observation", "developer": "system"}
# What each template has no place for. Nothing else may be refused.
LACKS = {
    "smollm2": {"name", "note", "reasoning_content", "tool_calls", "tools", "image_url"},
    "qwen2_5": {"name", "note", "reasoning_content", "image_url"},
    "qwen3": {"name", "note", "image_url"},
    "llama3_1": {"name", "note", "reasoning_content", "content_with_tool_calls", "image_url"},
}


class Writer:
    """Gives each text a word of its own, and notes the names by which drop_fields removes it."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.fields = {}
        self.unlearned = []

    def sometimes(self, share=0.3):
        return self.random.random() < share

    def word(self, *fields):
        word = f"w{len(self.fields)}w"
        self.fields[word] = set(fields)
        return word

    def text(self, *fields):
        return self.word(*fields) + self.random.choice(["", ' "so"', "\nthe sky", " déjà", " "])

    def content(self):
        if not self.sometimes():
            return [{"type": "text", "text": self.text()}]
        picture = {"type": "image_url", "image_url": {"url": self.word("image_url")}}
        return [{"type": "text", "text": self.text()}, *[picture] * self.sometimes(), {"text": "."}]

    def reply(self, calls, in_parts):
        before = set(self.fields)
        turn = {"role": "assistant", "content": None if calls else self.text()}
        if calls:
            arguments = {"n": self.random.choice([1, 2.5])}
            arguments[self.random.choice("abc")] = self.text("tool_calls")
            arguments = arguments if in_parts else json.dumps(arguments)
            function = {"name": self.word("tool_calls"), "arguments": arguments}
            turn["tool_calls"] = [{"type": "function", "function": function}]
            if self.sometimes():
                turn["content"] = self.text("content_with_tool_calls")
        if self.sometimes():
            turn["reasoning_content"] = self.text("reasoning_content")
        if self.sometimes():
            turn |= self.random.choice([{"weight": 0}, {"loss": False}])
            self.unlearned += self.fields.keys() - before
        return turn

    def turns(self, in_parts):
        turns = []
        for _ in range(self.random.randint(1, 3)):
            turns.append({"role": "user", "content": self.content() if in_parts else self.text()})
            for field in ("name", "note"):
                if self.sometimes(0.1):
                    turns[-1][field] = self.word(field)
            if self.sometimes():
                turns += [self.reply(True, in_parts), {"role": "tool", "content": self.text()}]
            turns.append(self.reply(False, in_parts))
        turns += [{"role": "user", "content": self.text()}]
        turns += [{"role": "assistant", "content": self.text()}]
        for turn in turns if in_parts else ():  # an Arrow column has one type
            if isinstance(turn["content"], str):
                turn["content"] = [{"type": "text", "text": turn["content"]}]
        return turns

    def row(self, form, in_parts):
        row = {"system": self.text() if self.sometimes() else None, "history": None, "tools": None}
        if self.sometimes():
            row["history"] = [[self.text(), self.text()]]
        if self.sometimes():
            schema = {self.random.choice("ab"): {"description": self.text("tools")}}
            row["tools"] = [{"name": self.word("tools"), "parameters": {"properties": schema}}]
        if form == "alpaca":
            return row | {"instruction": self.text(), "input": self.text(), "output": self.text()}
        turns = self.turns(in_parts)
        if form == "completion":
            return row | {"prompt": turns[:1], "completion": turns[1:]}
        if form == "conversations":
            for turn in turns:
                role = turn.pop("role")
                turn |= {"from": SPEAKERS.get(role, role), "value": turn.pop("content")}
        return row | {form: turns}


def ways_in(rows, folder):
    """The arguments of dataset_rows for each."""
    folder.mkdir()
    table = datasets.Dataset.from_list(rows)
    table.save_to_disk(folder / "saved")
    table.to_parquet(folder / "rows.parquet")
    (folder / "split").mkdir()
    write_rows(folder / "split" / "train.jsonl", rows)
    table.to_json(folder / "padded.jsonl")
    (folder / "hub").mkdir()  # a card has it loaded as a dataset of the hub is
    (folder / "hub" / "README.md").write_text(CARD)
    write_rows(folder / "hub" / "a.jsonl", rows)
    names = ("split/train.jsonl", "split", "saved", "rows.parquet", "padded.jsonl", "hub")
    return [{"rows": rows}, {"rows": table}, *({"dataset_name": str(folder / n)} for n in names)]


@pytest.mark.parametrize("name", LACKS)
@pytest.mark.parametrize("form", FORMS)
def test_no_text_is_lost_by_any_way_in(models, tmp_path, name, form):
    seed = FORMS.index(form) + list(LACKS).index(name)
    writer = Writer(f"{name} {form}")
    rows = [writer.row(form, in_parts=seed % 2) for _ in range(12)]
    settings = template(name) | {"assistant_only_loss": form != "alpaca" and seed % 4 < 2}
    dropped = []
    while True:
        try:
            expected = dataset_rows(models["llama"], rows, drop_fields=dropped, **settings)
            break
        except InputError as error:
            (field,) = re.findall(r"--drop_fields (\w+)$", str(error))
        assert field in LACKS[name] - set(dropped)
        dropped.append(field)

    written = Counter(re.findall(r"w\d+w", "".join(map(text_of, expected))))
    kept = [word for word, fields in writer.fields.items() if not fields.intersection(dropped)]
    assert written == Counter(kept)
    supervised = "".join(map(supervised_text, expected))
    assert [word for word in writer.unlearned if word in supervised] == []
    for way in ways_in(rows, tmp_path / "ways"):
        assert dataset_rows(models["llama"], **way, drop_fields=dropped, **settings) == expected
        if dropped:
            with pytest.raises(InputError, match=f"--drop_fields {dropped[-1]}$"):
                dataset_rows(models["llama"], **way, drop_fields=dropped[:-1], **settings)


def test_a_text_that_looks_like_a_date_stays_as_it_is(models, tmp_path):
    call = {"function": {"name": "look", "arguments": {"on": "2024-05-01"}}}
    rows = [{"messages": [{"role": "assistant", "tool_calls": [call]}], "system": "2024-05-02"}]
    for way in ways_in(rows, tmp_path / "ways"):
        (row,) = dataset_rows(models["llama"], **way, **template("qwen2_5"))
        assert "2024-05-02<|im_end|>" in text_of(row)
        assert '{"on": "2024-05-01"}' in text_of(row)


def test_json_text_keeps_what_arrow_cannot(models, tmp_path):
    """An Arrow struct has one order of keys for all rows, and no null or 2.0 of a row's own."""
    given = ['{"a": 2.0, "b": null}', '{"b": "x", "a": 1}']
    calls = [{"function": {"name": "look", "arguments": arguments}} for arguments in given]
    rows = [{"messages": [{"role": "assistant", "tool_calls": [call]}]} for call in calls]
    for way in ways_in(rows, tmp_path / "ways"):
        found = dataset_rows(models["llama"], **way, **template("qwen2_5"))
        for arguments, row in zip(given, found, strict=True):
            assert f'"arguments": {arguments}' in text_of(row)
