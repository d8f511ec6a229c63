"""SIGKILL at random moments never costs more than the steps since the last checkpoint.

`--kills N` sets how many there are.
"""

import contextlib
import os
import random
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from preferences import pairs
from processes import start_training, train_command, wait_until
from support import column, weights_of, write_rows
from trimtab.engine import engine

pytestmark = pytest.mark.long


def run_until_killed(settings, rng):
    """Returns when the kill came, or None if the run got to its end."""
    out = settings["output_dir"]
    before = set(out.glob("checkpoint-*"))
    with start_training(settings) as parent:
        starting = rng.random() < 0.2
        if not starting:
            wait_until(lambda: set(out.glob("checkpoint-*")) - before or parent.poll() is not None)
        time.sleep(rng.uniform(0, 4 if starting else 0.3))
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):
            ranks = Path(f"/proc/{parent.pid}/task/{parent.pid}/children").read_text().split()
            saving = any(out.glob(".partial-*"))
            one = bool(ranks) and rng.random() < 0.5
            if one:
                os.kill(int(rng.choice(ranks)), signal.SIGKILL)
            else:
                os.killpg(parent.pid, signal.SIGKILL)
        errors = parent.communicate(timeout=60)[1]
    assert "trying the checkpoint before" not in errors
    if parent.returncode == 0:
        return None
    assert parent.returncode == -signal.SIGKILL or "was ended by signal 9" in errors, errors
    return (
        "one rank" if one else "all",
        "saving" if saving else "starting" if starting else "stepping",
    )


@pytest.mark.parametrize("objective", ["sft", pytest.param("dpo", marks=pytest.mark.slow)])
def test_kills(request, workers, job, tmp_path, objective):
    if objective == "dpo":
        job |= {"objective": "dpo", "dataset_name": write_rows(tmp_path / "pairs.jsonl", pairs(40))}
    job |= {
        "max_steps": 30,
        "save_steps": 1,
        "save_total_limit": 1,
        "zero_stage": 3,
        "max_shard_size": "300KB",
    }
    whole = workers.train(job, 2)
    workers.close()
    job |= {"nproc_per_node": 2, "resume_from_checkpoint": True}
    rng = random.Random(0)
    kills = Counter()
    runs = 0
    while kills.total() < request.config.getoption("kills"):
        runs += 1
        out = job["output_dir"] = tmp_path / str(runs)
        while kills.total() < request.config.getoption("kills"):
            if (moment := run_until_killed(job, rng)) is None:
                break
            kills[moment] += 1
            for path in out.glob("checkpoint-*"):
                engine.SavedRun(path).verify_documents()
        else:
            subprocess.run(train_command(job), check=True, capture_output=True)
        assert weights_of(out) == weights_of(whole)
        assert column(out, "loss") == column(whole, "loss")
        assert not list(out.glob(".partial-*"))
    print(f"{kills.total()} kills in {runs} runs: {dict(kills)}")
