"""A run that version 0.1.0 checkpointed resumes on the rows that it read. It gave those below."""

import datetime

import datasets
import pytest

from reading import lines, read, write_files
from trimtab.errors import InputError

pytestmark = pytest.mark.real_children


def named(*names):
    return [{"text": name} for name in names]


CARD = "---\nconfigs:\n- config_name: a\n  data_files: a.jsonl\n---\n"
CASES = {
    "splits": (["training.csv", "testing.csv"], "", named("testing.csv", "training.csv")),
    "case and order": (
        ["Train/b.csv", "a-train.csv", "a/train.csv", "test.csv", "x.csv"],
        "",
        named("Train/b.csv", "a/train.csv", "a-train.csv"),
    ),
    "copies": (["a.csv", "a.jsonl", "config.json"], "", named("a.csv", "a.jsonl", "config.json")),
    "joined rows": (
        {"a.tsv": 'prompt\tcompletion\na\t"He said\nb\t5"\n'},
        "a.tsv",
        [{"prompt": "a", "completion": "He said\nb\t5"}],
    ),
    "lost quotes": (
        {"a.tsv": 'prompt\tcompletion\n"a"\t5"\n'.encode("utf-16")},
        "a.tsv",
        [{"prompt": "a", "completion": '5"'}],
    ),
    "a mark in a cell": ({"a.csv": 'text\n"a\n\ufeffb"\n'}, "a.csv", named("a\nb")),
    "JSON as text": ({"a.txt": "[]\n" + lines({"text": "a"})}, "a.txt", named("a")),
    "one object": ({"a.json": lines({"text": ["a"]})}, "a.json", named(["a"])),
    "through Arrow": (
        {"README.md": CARD, "a.jsonl": lines({"n": 1, "day": "2024-03-01"}, {"n": 2.5})},
        "",
        [{"n": 1.0, "day": datetime.datetime(2024, 3, 1)}, {"n": 2.5}],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_files_that_are_now_read_differently(children, tmp_path, monkeypatch, case):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    files, name, recorded = CASES[case]
    path = write_files(tmp_path / "rows", files) / name
    assert read(path, first_reading=True) == recorded
    try:
        assert read(path) != recorded
    except InputError as error:
        assert "a quote" in str(error)


def test_the_shards_of_an_earlier_save(tmp_path):
    datasets.Dataset.from_list(named(*"ab")).save_to_disk(tmp_path, num_shards=2)
    datasets.Dataset.from_list(named("x")).save_to_disk(tmp_path)
    assert read(tmp_path, first_reading=True) == named(*"xab")
