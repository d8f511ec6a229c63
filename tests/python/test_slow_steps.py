"""The warning of a slow step. The times are made up, so nothing here depends on the machine."""

import pytest
import torch.distributed as dist

from trimtab.launch.group import Group
from trimtab.launch.slow_steps import SlowSteps
from trimtab.settings.launcher import RankInfo

USUAL = (100, 1.0, [0.1, 0.1, 0.1])  # tokens, seconds, and each rank's waiting


def warnings_of(steps, capsys):
    store, ranks = dist.HashStore(), []
    for rank in range(3):
        group = Group.__new__(Group)  # with no connection but the store
        group.info, group._store = RankInfo(rank, 3, rank, 3), store
        ranks.append(SlowSteps(group))
    for step, (tokens, seconds, waiting) in enumerate(steps, 1):
        for rank in (2, 1, 0):
            ranks[rank].note(step, tokens, seconds, waiting[rank])
    return capsys.readouterr().err.splitlines()


@pytest.mark.parametrize(
    ("waiting", "cause"),
    [
        ([8, 8, 0.1], "rank 2 on "),
        ([0.1, 8, 8], "rank 0 on "),
        ([8, 8.1, 8], "no rank was slower"),
        ([0.1, 0.3, 0.1], "all ranks were slow alike"),
    ],
)
def test_the_cause_is_named(capsys, waiting, cause):
    (warning,) = warnings_of([USUAL] * 5 + [(100, 9, waiting)] * 2, capsys)
    assert warning.startswith(f"warning: step 6 took 9.0 s, not about 1.00 s: {cause}")


@pytest.mark.parametrize(
    "steps",
    [
        [USUAL, (100, 9, [8, 8, 0])],
        [USUAL] * 5 + [(900, 9, [8, 8, 0])],
        [USUAL] * 5 + [(100, 2.5, [1.5, 1.5, 0])],
        [(100, 0.01, [0, 0, 0])] * 5 + [(100, 0.5, [0.4, 0.4, 0])],
    ],
    ids=["too early to tell", "more tokens", "a little slower", "too short to matter"],
)
def test_no_false_alarm(capsys, steps):
    assert warnings_of(steps, capsys) == []


def test_a_run_gives_its_times(trimtab, job, monkeypatch):
    monkeypatch.setattr(SlowSteps, "_usual", lambda *_: -1.0)
    assert "warning: step 1 took" in trimtab.ok("train", **job).err
