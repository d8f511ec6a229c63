"""Tests that need a GPU, and neither a network, TRL nor `datasets`. tools/gpu.sh runs them.

With `--device cpu` they rehearse themselves, which shows only that the tests are sound.
"""

import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1] / "python"))

from support import Trimtab, random_rows, write_rows
from trimtab.host import gpu


def pytest_addoption(parser):
    parser.addoption("--device", default="cuda", choices=["cuda", "cpu"])


@pytest.fixture(scope="session")
def device(request):
    if request.config.getoption("device") == "cuda":
        gpu.require(bf16=False)
    return request.config.getoption("device")


@pytest.fixture
def trimtab(capfd):
    return Trimtab(capfd)


@pytest.fixture(scope="session")
def rows():
    return random_rows(40)


@pytest.fixture
def job(device, rows, tmp_path, monkeypatch):
    monkeypatch.setenv("TRIMTAB_CACHE", str(tmp_path / "cache"))
    return {
        "device": device,
        "dataset_name": write_rows(tmp_path / "rows.jsonl", rows),
        "output_dir": tmp_path / "out",
    }
