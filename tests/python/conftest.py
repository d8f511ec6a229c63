import collections
import functools
import itertools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

from downloads import download
from families import save_model
from processes import Workers
from support import Trimtab, make_model, make_tokenizer, random_rows, settle_rates, write_rows
from trimtab.host import child

pytest.register_assert_rewrite("configs", "sample_rows")

# These tests are of the CPU, also on a machine with a GPU; tests/gpu has the others.
os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_addoption(parser):
    parser.addoption(
        "--all-layouts",
        action="store_true",
        help="test every combination of ranks, stage and offload",
    )
    parser.addoption("--kills", type=int, default=6, help="the SIGKILLs of the fault run")
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")


@pytest.hookimpl(tryfirst=True)  # before -k and -m select
def pytest_collection_modifyitems(items):
    """The parity of a case's bits keeps both values of each option that has two."""
    cases = collections.defaultdict(itertools.count)
    for item in items:
        number = next(cases[item.path, item.originalname])
        if item.get_closest_marker("halved") and number.bit_count() % 2:
            item.add_marker(pytest.mark.slow)


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("slow"):
        pytest.skip("a slow variant of another test; --slow runs it")


@pytest.fixture(scope="session", autouse=True)
def _temporary_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRIMTAB_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TRIMTAB_CACHE_SIZE", raising=False)
        yield


@pytest.fixture(autouse=True)
def _settled_rates(_temporary_cache):
    settle_rates()


@pytest.fixture
def children(monkeypatch):
    """Runs in this process what would run in a child, and lists the functions' names."""
    names = []

    def call(function, *arguments, descriptors=()):
        names.append(function.__name__)
        return json.loads(json.dumps(function(*json.loads(json.dumps(arguments)))))

    monkeypatch.setattr(child, "call", call)
    return names


@pytest.fixture(autouse=True)
def _no_children(request, monkeypatch):
    """Each would spend seconds on importing Transformers."""
    if not request.node.get_closest_marker("real_children"):
        request.getfixturevalue("children")
        monkeypatch.setattr(child.Lasting, "call", lambda _, *words: child.call(*words))


@pytest.fixture(autouse=True)
def _one_thread(request, monkeypatch):
    """On tiny models, further threads would only spin."""
    threads = torch.get_num_threads()
    if not request.node.get_closest_marker("threaded"):
        monkeypatch.setenv("OMP_NUM_THREADS", "1")
        monkeypatch.setattr("trimtab.launch.site.DEFAULT_THREADS", 1)
        torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def environment(monkeypatch, tmp_path):
    """No launcher, in an empty folder. Whatever a test exports is undone."""
    launchers = re.compile("ACCELERATE_|PARALLELISM_|LOCAL_|RANK$|WORLD_SIZE$")
    clean = {name: value for name, value in os.environ.items() if not launchers.match(name)}
    monkeypatch.setattr(os, "environ", clean)
    monkeypatch.chdir(tmp_path)
    return clean


@pytest.fixture
def small_disk(tmp_path):
    """Gives a folder on a file system of its own, each time with that many bytes free."""
    folder = tmp_path / "disk"
    folder.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder]).returncode:
        pytest.skip("this user cannot mount a small file system")

    def with_free(size):
        (folder / "filler").unlink(missing_ok=True)
        (folder / "filler").write_bytes(bytes(shutil.disk_usage(folder).free - size))
        return folder

    yield with_free
    subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="module")
def workers():
    workers = Workers()
    yield workers
    workers.close()


@pytest.fixture
def trimtab(capfd):
    return Trimtab(capfd)


@pytest.fixture(scope="session")
def models(tmp_path_factory):
    """A small Llama and a small Qwen2, each with a tokenizer."""
    folders = {}
    for family in ("llama", "qwen2"):
        folders[family] = tmp_path_factory.mktemp(family)
        make_model(family).save_pretrained(folders[family])
        make_tokenizer().save_pretrained(folders[family])
    return folders


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """The small model of that name in families.py. Tests leave it as it is."""
    return functools.cache(lambda name: save_model(name, tmp_path_factory.mktemp("model")))


@pytest.fixture(scope="session")
def rows():
    return random_rows(40)


@pytest.fixture(scope="session")
def rows_file(tmp_path_factory, rows):
    return write_rows(tmp_path_factory.mktemp("data") / "rows.jsonl", rows)


@pytest.fixture
def job(models, rows_file, tmp_path):
    """The settings of a short run."""
    return {
        "model_name_or_path": models["llama"],
        "dataset_name": rows_file,
        "output_dir": tmp_path / "out",
        "per_device_train_batch_size": 4,
        "max_steps": 3,
        "logging_steps": 1,
        "learning_rate": 1e-3,
    }


@pytest.fixture
def prepare(trimtab, models, tmp_path):
    """The tokens and labels that `trimtab data` makes of rows."""

    def rows_of(rows, **settings):
        path = write_rows(tmp_path / "rows.jsonl", rows)
        return trimtab.rows(
            **{"model_name_or_path": models["llama"], "dataset_name": path} | settings
        )

    return rows_of


@pytest.fixture(scope="session")
def public_data():
    """Model configs and Dolly rows, which are others' work and so are not in this repository."""
    default = Path(__file__).parents[3] / "shared" / "data"
    folder = Path(os.environ.get("TRIMTAB_TEST_DATA", default))
    if not folder.is_dir():
        pytest.skip("the public test data is absent; TRIMTAB_TEST_DATA names its folder")
    return folder


@pytest.fixture(scope="session")
def real_model():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    folder = download(name, "*.json", "*.txt", "model.safetensors")
    assert json.loads(Path(folder, "config.json").read_text())["model_type"] == "llama"
    return name
