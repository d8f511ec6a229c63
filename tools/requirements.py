"""Prints the requirements of the build. With --oldest: all requirements, at their minimums."""

import re
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]

project = tomllib.loads((ROOT / "pyproject.toml").read_text())
requirements = project["build-system"]["requires"]
(cmake,) = re.findall(r"minimum_required\(VERSION ([\d.]+)", (ROOT / "CMakeLists.txt").read_text())
requirements += [f"cmake>={cmake}", "ninja"]
if sys.argv[1:] == ["--oldest"]:
    requirements += project["project"]["dependencies"]
    requirements = [requirement.replace(">=", "==") for requirement in requirements]
print(*requirements, sep="\n")
