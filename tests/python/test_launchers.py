"""Each real launcher starts the same job, and what an Accelerate config says is honoured."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import reference
from processes import free_port
from reference import SETTINGS, load
from support import column, flags, read_json

pytestmark = pytest.mark.long

BIN = Path(sys.executable).parent


def launch(command, settings, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    result = subprocess.run(
        [str(BIN / command[0]), *map(str, command[1:]), "train", *flags(settings)],
        env=inherited | {"PATH": f"{BIN}:{os.environ['PATH']}"} | environment,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("Saved the") == 1
    return settings["output_dir"]


@pytest.mark.parametrize("launcher", ["trimtab", "torchrun", "deepspeed"])
def test_launcher(job, models, rows, launcher):
    command = {
        "trimtab": ["trimtab"],
        "torchrun": ["torchrun", "--standalone", "--nproc_per_node", 2, "-m", "trimtab"],
        "deepspeed": [
            "deepspeed",
            "--num_gpus=2",
            f"--master_port={free_port()}",
            "--module",
            "trimtab",
        ],
    }[launcher]
    own = {"nproc_per_node": 2 if launcher == "trimtab" else None, "per_device_train_batch_size": 1}
    out = launch(command, job | SETTINGS | own)
    reference.train(load(models["llama"]), rows).check(out, load(out))
    plan = read_json(out / "plan.json")
    assert [rank["rank"] for rank in read_json(out / "memory.json")["ranks"]] == [0, 1]
    assert plan["settings"]["threads"] <= max(1, len(os.sched_getaffinity(0)) // 2)


@pytest.mark.parametrize(
    ("given", "threads"),
    [({}, 3), ({"OMP_NUM_THREADS": "2"}, 2), ({"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"}, 1)],
)
@pytest.mark.halved
def test_torchruns_one_thread_gives_way_but_the_users_does_not(job, tmp_path, given, threads):
    """The ranks are shown a machine of six cores."""
    (tmp_path / "sitecustomize.py").write_text(
        "import os\n"
        "if 'RANK' in os.environ:\n"
        "    import torch\n"
        "    os.sched_getaffinity = lambda _: set(range(6))\n"
        "    torch.get_num_threads = lambda: int(os.environ.get('OMP_NUM_THREADS', 6))\n"
        "    from trimtab.host import threads\n"
        "    threads.within_cpu_quota = lambda count: count\n"
    )
    command = ["torchrun", "--standalone", "--nproc_per_node", 2, "-m", "trimtab"]
    out = launch(command, job, PYTHONPATH=str(tmp_path), **given)
    assert read_json(out / "plan.json")["settings"]["threads"] == threads


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("multi_gpu", [], {"deepspeed": None}),
        ("deepspeed_zero2", [], {"zero_stage": 2, "offload_param": "none"}),
        (
            "deepspeed_zero3",
            [
                "--offload_param_device",
                "cpu",
                "--offload_optimizer_device",
                "cpu",
                "--gradient_accumulation_steps",
                2,
            ],
            {
                "zero_stage": 3,
                "offload_param": "cpu",
                "offload_optimizer": "cpu",
                "gradient_accumulation_steps": 2,
            },
        ),
    ],
)
@pytest.mark.halved
def test_accelerate(trimtab, job, public_data, tmp_path, name, options, expected):
    config = public_data / "accelerate" / f"trl-{name}.yaml"
    command = ["accelerate", "launch", "--config_file", config, "--num_processes", 2, *options]
    out = launch([*command, "--main_process_port", free_port(), "-m", "trimtab"], job)
    used = read_json(out / "training_config.json")
    assert used == used | expected | {"bf16": True, "nproc_per_node": 2}
    accumulation = 2 * used["gradient_accumulation_steps"]
    alone = trimtab.train(
        job, bf16=True, gradient_accumulation_steps=accumulation, output_dir=tmp_path / "alone"
    )
    assert column(out, "tokens") == column(alone, "tokens")
    assert column(out, "loss") == pytest.approx(column(alone, "loss"), rel=1e-3)
