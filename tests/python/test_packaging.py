"""The package as users install it, used from outside the checkout."""

import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from support import column, flags

pytestmark = pytest.mark.long

ROOT = Path(__file__).parents[2]


def run(*command, **options):
    return subprocess.run(
        [str(word) for word in command], capture_output=True, text=True, check=False, **options
    )


@pytest.mark.parametrize(
    "source",
    [
        pytest.param(["--no-build-isolation", "-Cbuild-dir=build", ROOT], id="the build tree"),
        pytest.param(
            ["-Ccmake.define.TRIMTAB_CUDA=OFF", f"git+{ROOT.as_uri()}"],
            id="the git URL, without the cuda kernels",
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_wheel(job, tmp_path, source):
    built = run(sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", tmp_path, *source)
    assert built.returncode == 0, built.stderr
    (wheel,) = tmp_path.glob("trimtab-*.whl")

    # The new environment borrows this one's torch. A path in a .pth file does not bring along the
    # hook of an editable install, so trimtab itself can only come from the wheel.
    venv.create(tmp_path / "env", with_pip=True)
    programs = tmp_path / "env" / "bin"
    installed = run(programs / "pip", "install", "--no-deps", wheel)
    assert installed.returncode == 0, installed.stderr
    (packages,) = (tmp_path / "env").glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    trained = run(programs / "trimtab", "train", *flags(job), cwd=tmp_path)
    assert trained.returncode == 0, trained.stderr
    assert len(column(job["output_dir"], "loss")) == 3

    (packages / "trimtab" / "torch_version.txt").write_text("2.11.0")
    refused = run(programs / "python", "-m", "trimtab", "plan", *flags(job), cwd=tmp_path)
    assert refused.returncode == 1
    assert refused.stderr.startswith("error: trimtab was built for torch 2.11.0")
