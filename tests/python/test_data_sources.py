"""Files as people save them, folders, the hub and rows in memory all give the same rows."""

import csv
import io
import json
import time
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pytest

from support import VOCABULARY, write_rows
from trimtab.data.dataset import Dataset
from trimtab.data.memory_rows import SpooledRows
from trimtab.data.row_file import read_rows
from trimtab.data.rows import DEEPEST_ROW, LONGEST_ROW
from trimtab.errors import InputError
from trimtab.settings.config import SFTConfig

pytestmark = pytest.mark.real_children

ROWS = [
    {"instruction": "Name it, or; not", "input": "", "output": 'déjà "vu"'},
    {"instruction": "two\nlines\t|", "input": "the sea", "output": "007"},
    {"instruction": "[1]", "input": "", "output": "NaN"},
]
CHATS = [
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "it's"}]},
    {"messages": [{"role": "user", "content": "b", "weight": 1}]},
]


@pytest.fixture
def read(models):
    """Each split's tokens."""

    def splits_of(name=None, given=None, **settings):
        config = SFTConfig(dataset_name=name and str(name), **settings)
        with Dataset(config, models["llama"], VOCABULARY, **given or {}) as dataset:
            splits_of.summary = "\n".join(dataset.describe())
            files = {split: Path(dataset.path(split)).read_bytes() for split in dataset.splits}
        return {split: list(read_rows(io.BytesIO(data))) for split, data in files.items()}

    return splits_of


@pytest.fixture
def clean(read, tmp_path):
    return lambda rows: read(write_rows(tmp_path / "clean.jsonl", rows))["train"]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


SAVED = {
    "array.jsonl": json.dumps(ROWS),
    "indented.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n"),
    "lines.json": "\n\n".join(map(json.dumps, ROWS)),
    "objects.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
    "joined.json": json.dumps(ROWS[:1]) + "\n\ufeff" + json.dumps(ROWS[1:]),
    "nulls.json": json.dumps(ROWS).replace('""', "null", 1).replace(': ""', ": NaN"),
    "commas.csv": table(),
    "semicolons.CSV": "sep=;\n" + table(delimiter=";").replace("instruction", " Instruction"),
    "tabs.csv": table(delimiter="\t", quoting=csv.QUOTE_ALL),
    "titled.tsv": "Output\t\t\nMade: 1 May, 2024\n\n" + table(delimiter="\t") + "\t\t\n\n",
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "indexed.csv": pd.DataFrame(ROWS).to_csv(),
    "spaced.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them(children, read, clean, tmp_path, name):
    expected = clean(ROWS)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        (tmp_path / name).write_bytes(SAVED[name].encode(encoding))
        assert read(tmp_path / name)["train"] == expected
    assert ("above the header" in read.summary) == (name in ("titled.tsv", "semicolons.CSV"))


def test_what_looks_unintended_is_counted(children, read):
    read(given={"train_rows": [ROWS[0] | {"output": ""}, ROWS[0] | {"instruction": ""}]})
    assert "1 with an empty output; 1 with an empty instruction" in read.summary
    read(given={"train_rows": [{"messages": [{"role": "usr", "content": "a"}]}]})
    assert "1 with a role other than" in read.summary


def test_a_table_of_one_column_has_no_delimiter(children, read, clean, tmp_path):
    (tmp_path / "rows.csv").write_text('text\na, b; c\n"d,\ne"\n')
    assert read(tmp_path / "rows.csv")["train"] == clean([{"text": "a, b; c"}, {"text": "d,\ne"}])


@pytest.mark.parametrize("rows", [ROWS, CHATS, [{"input_ids": [4, 5], "labels": [-100, 5]}]])
def test_what_pandas_and_datasets_write(children, read, clean, tmp_path, rows):
    pd.DataFrame(rows).to_csv(tmp_path / "rows.csv")
    pd.DataFrame(rows).to_parquet(tmp_path / "rows.parquet")
    mixed = datasets.Dataset.from_list(rows, on_mixed_types="use_json")
    mixed.to_parquet(tmp_path / "mixed.parquet")
    mixed.save_to_disk(tmp_path / "saved")
    for name in ("rows.csv", "rows.parquet", "mixed.parquet", "saved"):
        assert read(tmp_path / name)["train"] == clean(rows)


def test_an_array_larger_than_the_window(children, read, clean, tmp_path):
    rows = [{"input_ids": [i % 300, 5], "note": "é" * (i % 97), "x": None} for i in range(4000)]
    rows[7]["note"] *= 50_000
    (tmp_path / "rows.json").write_text(json.dumps(rows, indent=1))
    assert read(tmp_path / "rows.json")["train"] == clean(rows)


DEEP = b'{"text": "a", "b": ' + b"[" * DEEPEST_ROW + b"]" * DEEPEST_ROW + b"}"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.json", b'[\n{"text": "a"},\n{"text":\n a}]', r"line 4 \(row 2\): not valid JSON"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"}', "line 2: the file ends before"),
        ("a.json", b'[{"text": "a"}, "b"]', r"line 1 \(row 2\): expected one JSON object"),
        ("a.json", b'[{"text": "caf\xe9"}]', "not UTF-8"),
        ("a.json", b'[{"text": "a", "Text": "b"}]', "given twice"),
        ("a.json", b"[" + DEEP + b"]", "the limit is 64 levels"),
        ("a.json", b"[" * 10**6, "the limit is 64 levels"),
        ("a.jsonl", DEEP, "line 1: nested too deeply"),
        ("a.jsonl", '{"text": "a"}'.encode("utf-16-le"), "line 1: not UTF-8"),
        ("a.csv", b"prompt,completion\na,b\nc, d,e\n", "line 3: the header has 2 cells, but"),
        ("a.csv", b'prompt,completion\n"a\nb",c\nd\n', "line 4: the header has 2 cells, but"),
        ("a.csv", b'prompt,completion\na,"b\nc,d\n', "line 2: a quote is not closed"),
        ("a.csv", b"prompt,completion\na,caf\xff\n", "line 2: not UTF-8"),
        ("a.csv", b"text,Text\na,b\n", "given twice"),
        ("a.csv", b"question;kind\na;text\nb;c\n", r"line 2: .*\(question, kind\) fit no form"),
        ("a.csv", b"text\n", "has no rows"),
        ("a.parquet", b"PAR1 cut short", "cannot be read"),
        ("a.jsonl.gz", b"\x1f\x8b", "cannot be unpacked"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_what_is_ambiguous_or_damaged_is_refused(children, read, tmp_path, name, content, expected):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match=f"{name}.*{expected}"):
        read(tmp_path / name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "a.parquet"])
def test_a_row_over_the_limit_is_refused_quickly(children, read, tmp_path, name):
    frame = pd.DataFrame({"text": [("a" * 999 + "\n") * (LONGEST_ROW // 999)]})
    path = tmp_path / name
    if name == "a.csv":
        frame.to_csv(path)
    elif name == "a.parquet":
        frame.to_parquet(path)
    else:
        frame.to_json(path, orient="records", lines=name == "a.jsonl")
    started = time.process_time()
    with pytest.raises(InputError, match=f"(line|row) [12].*the limit of {LONGEST_ROW:,}"):
        read(path)
    assert time.process_time() - started < 5


def test_the_splits_of_a_folder(children, read, clean, tmp_path):
    folder = tmp_path / "data"
    (folder / "en" / "train").mkdir(parents=True)
    (folder / "en" / "train" / "2.csv").write_text(table(ROWS[1:2]))
    write_rows(folder / "en" / "train" / "1.jsonl", ROWS[:1])
    write_rows(folder / "en" / "test-00000.jsonl", ROWS[2:])
    write_rows(folder / "en" / "Latest_dev.jsonl", ROWS)
    first, last, every = clean(ROWS[:2]), clean(ROWS[2:]), clean(ROWS)
    assert read(folder, dataset_config="en") == {"train": first}
    assert read(folder / "en", eval_strategy="epoch") == {"train": first, "eval": last}
    assert read(folder / "en", dataset_train_split="test", dataset_test_split="dev") == {
        "train": last,
        "eval": every,
    }
    assert read(folder / "en", {"evaluating": True}) == {"train": last}
    assert read(folder / "en" / "train") == {"train": first}
    with pytest.raises(InputError, match=r"dataset_test_split is test, but .* are: none"):
        read(folder / "en" / "train", eval_strategy="epoch")
    with pytest.raises(InputError, match="are: test, train, validation"):
        read(folder / "en", dataset_train_split="all")
    with pytest.raises(InputError, match="has no folder of that name"):
        read(folder, dataset_config="fr")


def test_rows_in_memory(children, read, clean):
    given = {"train_rows": datasets.Dataset.from_list(ROWS), "eval_rows": iter(CHATS)}
    assert read(given=given) == {"train": clean(ROWS), "eval": clean(CHATS)}
    assert read(given={"eval_rows": CHATS, "evaluating": True}) == {"train": clean(CHATS)}
    arrays = [{"input_ids": np.array([4, 5]), "when": object()}]
    assert read(given={"train_rows": arrays})["train"] == clean([{"input_ids": [4, 5]}])
    assert len(read(given={"train_rows": ROWS}, test_size=1)["eval"]) == 1


def test_spooled_rows_reach_a_real_child(read):
    with SpooledRows.of([{"input_ids": [7, 6, 5]}], "mine") as rows:
        for limit in (2, 3):
            (row,) = read(given={"train_rows": rows}, max_length=limit)["train"]
            assert row.ids == [7, 6, 5][:limit]


@pytest.mark.parametrize(
    ("given", "settings", "expected"),
    [
        ({"train_rows": [*ROWS, {"text": "a"}]}, {}, '^train_dataset, row 4: "output" is missing'),
        ({"train_rows": ROWS, "eval_rows": ["a"]}, {}, "^eval_dataset, row 1: expected a dict"),
        ({"train_rows": {"train": ROWS}}, {}, "one split"),
        ({"train_rows": ROWS}, {"eval_strategy": "epoch"}, "give eval_dataset or test_size"),
        ({"train_rows": []}, {}, "train_dataset has no rows"),
        ({"train_rows": ROWS, "eval_rows": ROWS}, {"test_size": 1}, "keep one"),
        ({"train_rows": ROWS}, {"dataset_train_split": "all"}, "keep one"),
    ],
)
def test_bad_rows_in_memory(children, read, given, settings, expected):
    with pytest.raises(InputError, match=expected):
        read(given=given, **settings)
