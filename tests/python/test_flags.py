"""How a command line becomes flags."""

import subprocess
import sys

import pytest

from trimtab.cli.commands import COMMANDS
from trimtab.settings.flags import parse_flags


@pytest.mark.parametrize(
    ("words", "flags"),
    [
        (["--a=b=c", "d", "--e-f"], [("a", ["b=c", "d"]), ("e-f", [])]),
        (["--a", "-1", "-1e-3", "->", "-", ""], [("a", ["-1", "-1e-3", "->", "-", ""])]),
        (["--a=--b c", "--b="], [("a", ["--b c"]), ("b", [""])]),
        (["--a", "1", "--b=c d", "--a", "2"], [("a", ["1"]), ("b", ["c d"]), ("a", ["2"])]),
        (["--seed", "--see", "--seed 1"], [("seed", []), ("see", []), ("seed 1", [])]),
    ],
)
def test_flags_keep_their_words_and_order(words, flags):
    assert parse_flags(words) == flags


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("plan seed", "unexpected 'seed'"),
        ("plan api_key=hunter2", "unexpected 'api_key=***'"),
        ("plan --seed 1 -- hunter2", "unexpected '--'"),
        ("plan --json hunter2", "--json: can only be true or false"),
        ("plan --json --program", "print different things"),
        ("plan --json false --program", "no model is named"),
        ("plan --prog", "--prog is not a setting"),
        ("plan --local hunter2 --api_key=hunter2", "--api_key is not a setting"),
        ("--local-rank -1 plan --seed --local_rank=0 x", '--seed is "x"'),
        ("export --local_rank 0 folder", "export needs a checkpoint and a folder"),
        ("ray --max-failures", "expected one argument"),
    ],
)
def test_a_line_that_is_refused(trimtab, line, expected):
    outcome = trimtab.run(*line.split())
    assert outcome.status == 2
    assert expected in outcome.err
    assert "hunter2" not in outcome.err


def test_help_needs_no_torch():
    script = (
        "import sys; from trimtab.cli import main\n"
        f"assert not any(main([name, '-h']) for name in {['help', *COMMANDS]})\n"
        "assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert all(printed.count(command.summary) == 2 for command in COMMANDS.values())
