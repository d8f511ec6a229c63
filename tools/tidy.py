"""Runs clang-tidy in parallel, on all C++ files or those named: tidy.py BUILD_FOLDER [FILE...]"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
GCC_ONLY = ("-fno-fat-lto-objects", "-mtls-dialect=gnu2", "-Wno-maybe-uninitialized")


def commands(build: Path) -> list[dict[str, str]]:
    """One command for each file: the kernels are built once per instruction set, and read once.

    The CUDA kernels are read as the tests compile them for the host.
    """
    by_file: dict[str, dict[str, str]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        path = Path(entry["file"]).resolve()
        if "TRIMTAB_PLATFORM=gpu" in entry["command"]:
            continue
        if path.is_relative_to(ROOT / "src") or path.is_relative_to(ROOT / "tests"):
            for flag in GCC_ONLY:
                entry["command"] = entry["command"].replace(flag, "")
            by_file.setdefault(entry["file"], entry)
    return list(by_file.values())


def main() -> int:
    entries = commands(Path(sys.argv[1]))
    if named := {Path(name).resolve() for name in sys.argv[2:]}:
        entries = [entry for entry in entries if Path(entry["file"]).resolve() in named]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "compile_commands.json").write_text(json.dumps(entries))
        # clang-tidy ships no omp.h. GCC's will do, without the one attribute that clang lacks.
        header = subprocess.check_output(["g++", "-print-file-name=include/omp.h"], text=True)
        Path(folder, "omp.h").write_text(
            f'#define __malloc__(...) __malloc__\n#include "{header.strip()}"\n#undef __malloc__\n'
        )

        def check(entry: dict[str, str]) -> bool:
            command = ["clang-tidy", "--quiet", "-p", folder, f"--extra-arg=-isystem{folder}"]
            # libstdc++ 12 uses one of its own deprecated functions in std::stable_sort.
            command.append("--extra-arg=-Wno-deprecated-declarations")
            result = subprocess.run(
                [*command, entry["file"]], capture_output=True, text=True, check=False
            )
            if result.returncode != 0:
                print(result.stdout or result.stderr, flush=True)
            return result.returncode == 0

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            clean = sum(pool.map(check, entries))
    print(f"clang-tidy: {clean} of {len(entries)} files are clean")
    return 0 if entries and clean == len(entries) else 1


if __name__ == "__main__":
    sys.exit(main())
