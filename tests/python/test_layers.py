"""The checks of `make lint` that folders depend one way, on copies with a mistake planted."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def check(command, folder, file, line):
    """Returns what the command says once `line` is added to `file`."""
    options = {"cwd": folder, "capture_output": True, "text": True}
    before = subprocess.run(command, check=False, **options)
    assert before.returncode == 0, before.stdout + before.stderr
    (folder / file).parent.mkdir(exist_ok=True)
    with (folder / file).open("a") as planted:
        print(line, file=planted)
    after = subprocess.run(command, check=False, **options)
    assert after.returncode == 1
    return " ".join(after.stdout.split())


@pytest.mark.parametrize(
    ("file", "line", "expected"),
    [
        ("src/ops/op.h", '#include "train/loop.h"', "src/train is not above src/ops"),
        ("src/ops/op.h", '#include "../train/loop.h"', "src/train is not above src/ops"),
        ("include/trimtab/error.h", "#include <core/file.h>", "src/core is not above include"),
        ("src/api/trainer.cpp", '#include "bindings/bindings.h"', "is not above src/api"),
        ("src/model/model.h", "#include <ATen/ATen.h>", "may include ATen/ATen.h"),
        ("src/extras/new.h", "#pragma once", "src/extras: is not in docs/architecture.md"),
    ],
)
def test_an_include_against_the_order(tmp_path, file, line, expected):
    for folder in ("docs", "include", "src"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    assert expected in check(
        [sys.executable, ROOT / "tools/includes.py", "."], tmp_path, file, line
    )


@pytest.mark.parametrize(
    ("file", "line", "expected"),
    [
        ("errors.py", "import copied.cli", "copied.errors is not allowed to import copied.cli"),
        ("data/rows.py", "import copied.data.chat", "No cycles are allowed in copied.data"),
        ("extra.py", "", "not listed as layers: - copied.extra"),
    ],
)
def test_an_import_against_the_order(tmp_path, file, line, expected):
    # Under another name, or the installed package would be found in the copy's place.
    package = ROOT / "python/trimtab"
    copies = {
        path: tmp_path / "copied" / path.relative_to(package) for path in package.rglob("*.py")
    }
    for path, copy in (copies | {ROOT / "pyproject.toml": tmp_path / "pyproject.toml"}).items():
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_text(path.read_text().replace("trimtab", "copied"))
    command = [sys.executable, "-c", "import importlinter.cli as c; c.lint_imports_command()"]
    assert expected in check(command, tmp_path, f"copied/{file}", line)
