"""A folder, or a dataset of the hub, gives the rows that `datasets` gives, and never test rows."""

import gzip
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import datasets
import pytest

import mock_hub
from reading import lines, read, rows_of, sources, texts, write_files
from trimtab.errors import InputError

pytestmark = pytest.mark.real_children


@pytest.fixture
def folder(children, tmp_path, monkeypatch):
    """Nothing that is local may look for the network."""
    asked = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *words, **_: asked.append(words) or [])
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", False)
    yield tmp_path / "rows"
    assert not asked


def card(configs):
    return f"---\nconfigs: {configs}\n---\n"


@pytest.mark.parametrize(
    "files",
    [
        ["training.jsonl", "testing.jsonl"],
        ["my-train.jsonl", "train_2.jsonl", "evaluation.jsonl", "dev.jsonl", "other.jsonl"],
        ["training/a.jsonl", "train/b.jsonl", "testing/a.jsonl", "train_old.jsonl"],
        ["data/train-00000-of-00001.jsonl", "data/extra-00000-of-00001.jsonl", "train.jsonl"],
        ["b.jsonl", "a/c.jsonl", "a-z.jsonl", "latest.jsonl", "config.json", ".old/d.jsonl"],
        {"train.jsonl": None, "train.csv": None, "train.py": "", "test.jsonl": None},
        {"train.jsonl.gz": gzip.compress(lines({"text": "a"}).encode()), "test.jsonl": None},
        {"train.txt": "a\nb\n", "test.txt": "c\n"},
        {"README.md": card("[{config_name: a, data_files: ./x/*}]"), "x/test.csv": None},
        {
            "README.md": "\n" + card("[{config_name: a}, {config_name: default, data_dir: x}]"),
            **dict.fromkeys(["x/train.csv", "x/test.csv", "train.csv"]),
        },
        {"README.md": card("[{config_name: a, sample_by: paragraph}]"), "a.txt": "a\nb\n\nc"},
    ],
    ids=lambda files: "+".join(files)[:40],
)
def test_a_folder_gives_the_rows_that_datasets_gives(folder, files):
    for split, rows in datasets.load_dataset(str(write_files(folder, files))).items():
        assert read(folder, dataset_train_split=str(split)) == rows.to_list()


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("Train.csv", "TEST.csv"),
        ("trainset.jsonl", "testData.jsonl"),
        ("myTrain.jsonl", "myTest.jsonl"),
        ("trainingset.jsonl", "testingdataset.jsonl"),
        ("train(1).csv", "holdout.csv"),
        ("train/a.csv", "test.csv"),
        ("training_data/train.csv", "training_data/test.csv"),
        ("train_test_split/train/a.csv", "train_test_split/test/a.csv"),
    ],
)
def test_test_rows_that_datasets_would_train_or_lose(folder, train, test):
    found = sources(write_files(folder / "[a]", [train, test]), eval_strategy="epoch")
    assert texts(rows_of(found.training())) == [train]
    assert texts(rows_of(found.evaluation())) == [test]


def test_rows_beside_a_test_file_are_named_instead_of_the_test_split(folder):
    with pytest.raises(InputError, match=r"are: test; give the file, such as .*data\.jsonl"):
        read(write_files(folder, ["data.jsonl", "test.jsonl"]))


@pytest.mark.parametrize("files", [["train_test.csv"], ["training/a.csv", "training/test.csv"]])
def test_a_file_of_two_splits_is_refused(folder, files):
    with pytest.raises(InputError, match=r"test\.csv has the names of two splits"):
        read(write_files(folder, files))


@pytest.mark.parametrize("stem", ["part", "my-rows"])
def test_shards_of_no_split_are_read_as_one(folder, stem):
    files = [f"data/{stem}-0000{index}-of-00002.jsonl" for index in range(2)]
    assert texts(read(write_files(folder, files))) == files


def test_a_split_with_a_name_of_ones_own(folder):
    write_files(folder, ["train.csv", "train_held.csv", "sft.csv", "val.csv", "dev.csv"])
    found = sources(folder, dataset_test_split="held")
    assert texts(rows_of(found.training())) == ["train.csv"]
    assert texts(rows_of(found.evaluation())) == ["train_held.csv"]
    assert texts(read(folder, dataset_train_split="sft")) == ["sft.csv"]
    assert texts(read(folder, dataset_train_split="val")) == ["val.csv"]


def test_every_file_is_listed_or_noted(folder, capfd):
    shards = [f"train-{index}.jsonl" for index in range(5)]
    others = ["notes.txt", "other.csv", "train-0.csv", "train.xml"]
    write_files(folder, [*shards, *others, "train_b.csv", "test.csv", "README.md"])
    assert sources(folder).training().describe() == [
        f"{folder}/train-0.jsonl to {folder}/train-4.jsonl (5 files)",
        f"{folder}/train_b.csv",
        "not its other splits: test",
    ]
    assert f"not read, of the files in {folder}: {', '.join(others)}\n" in capfd.readouterr().err


def test_links_to_folders_are_followed_once(folder, tmp_path):
    write_files(folder, ["test.csv"])
    (folder / "train").symlink_to(write_files(tmp_path / "elsewhere", ["a.csv"]))
    (folder / "train" / "loop").symlink_to(folder)
    assert texts(read(folder)) == ["a.csv"]


def test_only_the_last_save_to_disk_counts(folder):
    old, new = (datasets.Dataset.from_dict({"text": list(text)}) for text in ("abcdef", "xy"))
    old.save_to_disk(folder / "train", num_shards=3)
    new.save_to_disk(folder / "train", num_shards=2)
    assert read(folder / "train") == read(folder) == new.to_list()

    datasets.DatasetDict(train=old, test=old, train_extra=old).save_to_disk(folder / "all")
    datasets.DatasetDict(train=new, train_long=old).save_to_disk(folder / "all")
    assert read(folder / "all") == read(folder, dataset_config="all") == new.to_list()
    with pytest.raises(InputError, match="are: train, train_long;"):
        read(folder / "all", dataset_train_split="test")
    (folder / "train" / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(InputError, match="lacks its shard data-00001-of-00002"):
        read(folder / "train")


def test_a_card_cannot_name_what_is_not_in_its_folder(folder):
    write_files(folder, {"README.md": card("[{config_name: a, data_files: ../b.csv}]")})
    with pytest.raises(InputError, match=r"names \.\./b\.csv, which is not a file of"):
        read(folder)


def test_a_card_of_endless_aliases_is_refused(folder):
    levels = ", ".join(f"&a{i + 1} [*a{i}, *a{i}]" for i in range(20))
    write_files(folder, {"README.md": card(f"[&a0 [a], {levels}]")})
    with pytest.raises(InputError, match="with aliases written out, they pass"):
        read(folder)


# What Arrow would change: the order of keys, a null, a whole number beside a fraction, a date.
CALLS = [
    {"messages": [{"arguments": {"b": 1, "a": None, "day": "2024-03-01"}}]},
    {"messages": [{"arguments": {"a": "x", "b": 2.5, "day": "2024-03-02"}}]},
]
REPOSITORY = {
    "README.md": card(
        "[{config_name: en, data_files: [{split: train, path: a.jsonl}, "
        "{split: held, path: b.jsonl}]}, {config_name: fr, data_files: b.jsonl}]"
    ).encode(),
    "a.jsonl": lines(*CALLS).encode(),
    "b.jsonl": lines(CALLS[1]).encode(),
}


@pytest.fixture
def hub_at(tmp_path, monkeypatch):
    def point(address):
        # As the proxy too, so that what the client asks of other hosts comes here instead.
        for name in ("HF_ENDPOINT", "http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"):
            monkeypatch.setenv(name, address)
        for name in ("no_proxy", "NO_PROXY", "HF_HUB_OFFLINE", "HF_HUB_CACHE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "hub"))

    return point


def test_a_dataset_of_the_hub(hub_at, tmp_path, monkeypatch, capfd):
    files = dict(REPOSITORY)
    with mock_hub.serving("owner/rows", files) as address:
        hub_at(address)
        found = sources("owner/rows", dataset_config="en", dataset_test_split="held")
        assert lines(*rows_of(found.training())) == lines(*CALLS)
        assert rows_of(found.evaluation()) == CALLS[1:]
        with pytest.raises(InputError, match=r"owner/rows .*\['en', 'fr'\].*dataset_config"):
            read("owner/rows")
        with pytest.raises(InputError, match="hub has no such dataset"):
            read("owner/other")

        marker = tmp_path / "ran"
        files.clear()
        files["rows.py"] = f"open({str(marker)!r}, 'w')".encode()
        with pytest.raises(InputError, match="scripts are no longer supported"):
            read("owner/rows")
        assert not marker.exists()

        monkeypatch.setenv("HF_HUB_OFFLINE", "1")
        assert read("owner/rows", dataset_config="en") == CALLS
        assert "as it was last downloaded" in capfd.readouterr().err
        with pytest.raises(InputError, match="run once without HF_HUB_OFFLINE"):
            read("owner/other")


def test_a_gated_dataset_says_so(hub_at):
    class Gate(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(403)
            self.send_header("X-Error-Code", "GatedRepo")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Gate) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        hub_at(f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(InputError, match="is a gated dataset"):
            read("owner/rows")
        server.shutdown()
