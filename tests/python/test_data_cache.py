"""Tokenised rows are made once, and are never stale."""

import json
import os
import re
import resource
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from processes import wait_until
from support import VOCABULARY, edit_json, write_rows
from trimtab.data import cache
from trimtab.data.dataset import Dataset
from trimtab.settings.config import SFTConfig

pytestmark = pytest.mark.real_children

# Builds an entry, or waits to be killed while doing so.
BUILDER = """
import pathlib, sys, time
from trimtab.data import cache
def build(files):
    files["a"].write(b"whole" if sys.argv[2] == "1" else b"half")
    files["a"].flush()
    with open(sys.argv[1], "a") as log:
        log.write("built ")
    time.sleep(int(sys.argv[2]))
entry = cache.fetch(lambda: "key", ["a"], build)
print(pathlib.Path(cache.path_of(entry.files["a"])).read_text())
"""
# Makes a Dataset with the child's work done in place, and prints what that started and imported.
LOADER = """
import json, pathlib, sys
from trimtab.host import child
from trimtab.data.dataset import Dataset
from trimtab.settings.config import SFTConfig
started = []
child.call = lambda function, *words, descriptors: started.append("child") or function(*words)
Dataset(SFTConfig(**json.loads(sys.argv[1])), pathlib.Path(sys.argv[2]), 331)
print(*started, *{"transformers", "tokenizers", "datasets", "pyarrow"} & set(sys.modules))
"""


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache" / "tokens"


@pytest.fixture
def config(tmp_path):
    rows = [{"instruction": "the sky", "output": f"is blue {i}"} for i in range(9)]
    return SFTConfig(dataset_name=str(write_rows(tmp_path / "rows.jsonl", rows)))


def content(config, folder):
    with Dataset(config, folder, VOCABULARY) as dataset:
        return Path(dataset.path("train")).read_bytes()


def loaded(folder, **settings):
    command = [sys.executable, "-c", LOADER, json.dumps(settings), folder]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()


def add(key, size):
    entry = cache.fetch(lambda: key, ["a"], lambda files: files["a"].write(key.encode() * size))
    entry.close()


def test_a_hit_starts_no_child_and_imports_no_tokenizer(children, config, models):
    settings = {"dataset_name": config.dataset_name, "additional_special_tokens": ["<a>"]}
    content(SFTConfig(**settings), models["llama"])
    assert children == ["add_tokens", "prepare"]
    assert loaded(models["llama"], **settings, seed=1, learning_rate=1) == []


def test_token_ids_import_no_tokenizer(models, rows_file):
    assert loaded(models["llama"], dataset_name=str(rows_file)) == ["child"]


def test_whatever_decides_the_tokens_is_in_the_key(children, config, models, tmp_path):
    folder = shutil.copytree(models["llama"], tmp_path / "model")
    seen = []

    def check(**changes):
        seen.append(content(replace(config, **changes), folder))
        assert len(set(seen)) == len(seen) == children.count("prepare"), changes

    check()
    check(max_length=27)
    check(max_samples=2)
    check(test_size=3)
    check(test_size=3, seed=1)
    check(completion_only_loss=False)
    check(eos_token="<pad>")
    check(additional_special_tokens=["blue"])
    for ending in "!?":
        (tmp_path / "format.txt").write_text("{instruction}" + ending)
        check(prompt_format=str(tmp_path / "format.txt"))
        (tmp_path / "chat.jinja").write_text(
            "{{ messages | join('" + ending + "', 'content') }}</s>"
        )
        check(chat_template_path=str(tmp_path / "chat.jinja"))
    edit_json(folder / "tokenizer_config.json", eos_token="<s>")
    check(prompt_format="alpaca")
    edit_json(folder / "tokenizer_config.json", eos_token="</s>")
    check(prompt_format="alpaca")

    path = Path(config.dataset_name)
    before = path.stat()
    path.write_text(path.read_text().replace("sky", "sea"))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    check(prompt_format="alpaca")


def test_a_large_file_is_known_by_its_status(tmp_path):
    path = tmp_path / "large"
    path.touch()
    os.truncate(path, cache.LARGEST_HASHED + 1)
    before = cache.fingerprint(path)
    assert cache.fingerprint(path) == before
    os.utime(path, (1, 1))
    assert cache.fingerprint(path) != before


def test_a_large_file_on_a_mount_without_times_is_known_by_its_pieces(tmp_path, monkeypatch):
    path = tmp_path / "large"
    path.touch()
    os.truncate(path, cache.LARGEST_HASHED + 1)
    before, status = cache.fingerprint(path), path.stat()
    with path.open("r+b") as file:
        file.seek(-1, os.SEEK_END)
        file.write(b"a")
    monkeypatch.setattr(os, "fstat", lambda _: status)
    assert cache.fingerprint(path) != before


def test_an_entry_is_private_in_a_folder_that_is_not(root):
    root.mkdir(mode=0o777, parents=True)
    add("a", 1)
    (path,) = root.glob("*/a")
    assert path.parent.stat().st_mode & 0o077 == 0


def test_a_failed_write_names_its_file(root, tmp_path, monkeypatch, capfd):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))

    def build(files):
        with Path(cache.path_of(files["a"])).open("wb") as file:
            file.write(bytes(2**21))

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(OSError, match=f"too large.*temporary file of tokens in {tmp_path}"):
            cache.fetch(lambda: "key", ["a"], build)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert re.search(f"{root}/[0-9a-f]{{64}} cannot be written", capfd.readouterr().err)


@pytest.mark.parametrize("name", ["train", "record.json"])
def test_a_damaged_entry_is_built_again(children, config, models, root, name):
    expected = content(config, models["llama"])
    (path,) = root.glob(f"*/{name}")
    path.write_bytes(bytes(path.stat().st_size))
    assert content(config, models["llama"]) == content(config, models["llama"]) == expected
    assert children == ["prepare"] * 2


def test_one_builds_while_others_wait_even_after_a_kill(tmp_path):
    log = tmp_path / "log"

    def start(seconds):
        command = [sys.executable, "-c", BUILDER, log, seconds]
        return subprocess.Popen(command, stdout=subprocess.PIPE, text=True)

    with start("100") as killed:
        wait_until(log.exists)
        others = [start("1") for _ in range(3)]
        killed.kill()
    assert [process.communicate(timeout=60)[0] for process in others] == ["whole\n"] * 3
    assert log.read_text() == "built " * 2


def test_the_entries_used_longest_ago_go_first(root, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE_SIZE", "25kB")
    for age, key in enumerate("ab"):
        add(key, 10_000)
        (path,) = (path for path in root.glob("*/a") if path.read_text()[0] == key)
        os.utime(path.parent, (age, age))
    add("a", 0)  # a hit
    (root / ("0" * 64)).mkdir()  # as a kill leaves it
    (root / "mine").mkdir()
    add("c", 10_000)
    assert sorted(path.read_text()[0] for path in root.glob("*/a")) == ["a", "c"]
    assert not (root / ("0" * 64)).exists()
    add("d", 30_000)
    assert [path.stat().st_size for path in root.glob("*/a")] == [30_000]
    assert (root / "mine").exists()


def test_rows_outlive_the_cache_and_do_without_it(
    children, config, models, root, monkeypatch, capfd
):
    with Dataset(config, models["llama"], VOCABULARY) as dataset:
        shutil.rmtree(root)
        expected = Path(dataset.path("train")).read_bytes()
    root.touch()  # which even root cannot write into
    assert content(config, models["llama"]) == expected
    assert "cannot be written" in capfd.readouterr().err
    monkeypatch.setenv("TRIMTAB_CACHE", "off")
    assert content(config, models["llama"]) == expected
    assert "note" not in capfd.readouterr().err


def test_a_bad_size_is_refused(trimtab, job, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE_SIZE", "much")
    trimtab.refuses("data", job, "TRIMTAB_CACHE_SIZE is much")
