"""Accelerate configs and launchers' variables, as settings."""

import json
import os
from pathlib import Path

import pytest

from configs import assert_repeats, load, refusal, warmup, zero
from trimtab.settings.launcher import RankInfo, launched

pytestmark = pytest.mark.usefixtures("environment")


@pytest.fixture
def accelerate(monkeypatch, environment):
    """Exports what Accelerate's own launcher would for a config, and starts nothing."""
    from accelerate.commands import launch
    from accelerate.utils import launch as variables

    monkeypatch.setattr(variables, "is_port_in_use", lambda _port: False)
    monkeypatch.setattr(launch, "default_config_file", "absent.yaml")
    for name, prepare in {
        "deepspeed_launcher": lambda args: variables.prepare_deepspeed_cmd_env(args)[1],
        "multi_gpu_launcher": variables.prepare_multi_gpu_env,
        "simple_launcher": lambda args: variables.prepare_simple_launcher_cmd_env(args)[1],
    }.items():
        monkeypatch.setattr(launch, name, lambda args, p=prepare: environment.update(p(args)))

    def export(path=None, kind="DEEPSPEED", **fields):
        if kind and path is None:
            content = {"distributed_type": kind, "num_processes": 2, "num_machines": 1} | fields
            (path := Path("accelerate.yaml")).write_text(json.dumps(content))
        words = ["--config_file", str(path)] if path else []
        launch.launch_command(launch.launch_command_parser().parse_args([*words, "-m", "trimtab"]))

    return export


def test_an_accelerate_config(accelerate, capsys):
    fields = {"zero_stage": 3, "offload_param_device": "cpu", "offload_optimizer_device": "none"}
    fields |= {"gradient_accumulation_steps": 4, "gradient_clipping": 0.5, "zero3_init_flag": True}
    accelerate(mixed_precision="fp16", deepspeed_config=fields)
    config = load()
    assert (config.zero_stage, config.offload_param, config.offload_optimizer) == (3, "cpu", "none")
    assert (config.gradient_accumulation_steps, config.max_grad_norm) == (4, 0.5)
    assert (config.fp16, config.recipe.loss_scaling.by_deepspeed) == (True, True)
    assert "unnecessary here, in Accelerate's config: zero3_init_flag\n" in capsys.readouterr().err
    assert "--zero_stage is 2, but Accelerate's zero_stage is 3" in refusal("--zero_stage 2")
    assert "is 3, but ds.json: zero_optimization.stage is 1" in refusal("", zero(stage=1))
    assert "--bf16 is true, but Accelerate's mixed_precision is fp16" in refusal("--bf16")
    assert_repeats(config)


def test_a_json_named_by_accelerate(accelerate):
    content = zero(stage=2) | warmup(warmup_num_steps=4) | {"train_batch_size": 8}
    Path("named.json").write_text(json.dumps(content))
    accelerate(deepspeed_config={"deepspeed_config_file": "named.json"})
    os.environ.update(RANK="1", LOCAL_RANK="1", WORLD_SIZE="2")
    config = load("--bf16")
    assert (config.deepspeed, config.per_device_train_batch_size) == (content, 4)
    assert load("", content).deepspeed == content
    assert "deepspeed_config_file is named.json, which differs" in refusal("", zero(stage=2))
    assert_repeats(config)


@pytest.mark.parametrize("kind", [None, "MULTI_GPU", "DEEPSPEED"])
def test_what_accelerate_exports_unasked_is_not_given(accelerate, capsys, kind):
    accelerate(kind=kind)
    assert os.environ["ACCELERATE_MIXED_PRECISION"] == "no"
    capsys.readouterr()
    config = load("--fp16 --zero_stage 3 --gradient_accumulation_steps 2 --device cuda")
    assert config.recipe.loss_scaling.by_deepspeed == (kind == "DEEPSPEED")
    assert not capsys.readouterr().err
    assert load("--device cuda").bf16
    assert "mixed_precision no counts as left out" in capsys.readouterr().err


def test_accelerate_asks_for_fp32(accelerate):
    accelerate(mixed_precision="no", deepspeed_config={"gradient_accumulation_steps": "auto"})
    assert load("--device cuda --gradient_accumulation_steps 2").bf16 is False
    assert "Accelerate's mixed_precision is no" in refusal("--bf16")


def test_a_field_that_accelerate_drops_is_reported(accelerate, capsys):
    accelerate(deepspeed_config={"offload_param_device": "nvme", "offload_param_nvme_path": "/a"})
    assert "give --nvme_path" in refusal()
    assert "does not pass on its config's offload_param_nvme_path" in capsys.readouterr().err
    os.environ["ACCELERATE_DEEPSPEED_OFFLOAD_PARAM_NVME_PATH"] = "/a"
    assert load().nvme_path == "/a"


@pytest.mark.parametrize(
    ("kind", "expected"), [("FSDP", "--zero_stage 3"), ("MEGATRON_LM", "MULTI")]
)
def test_other_kinds_of_parallelism_are_refused(accelerate, kind, expected):
    accelerate(kind=kind)
    assert expected in refusal()


@pytest.mark.parametrize(("name", "stage"), [("deepspeed_zero3", 3), ("multi_gpu", 0)])
def test_public_accelerate_configs(accelerate, public_data, capsys, name, stage):
    accelerate(public_data / "accelerate" / f"trl-{name}.yaml")
    config = load()
    assert (config.zero_stage, config.bf16) == (stage, True)
    assert "does not pass on" not in capsys.readouterr().err


def export(environment, line):
    environment.update(word.split("=") for word in line.split())


@pytest.mark.parametrize(
    ("line", "info"),
    [
        ("", None),
        ("LOCAL_RANK=-1", None),
        ("RANK=1 WORLD_SIZE=2 LOCAL_RANK=1", RankInfo(1, 2, 1, 2)),
        ("RANK=4 WORLD_SIZE=6 LOCAL_RANK=1 LOCAL_WORLD_SIZE=3", RankInfo(4, 6, 1, 3)),
        ("RANK=4 WORLD_SIZE=6 LOCAL_RANK=0 LOCAL_SIZE=2", RankInfo(4, 6, 0, 2)),
    ],
)
def test_launchers(environment, line, info):
    export(environment, line)
    assert launched() == info
    config = load()
    assert (config.ranks, config.nproc_per_node) == (
        (info.ranks, info.local_ranks) if info else (1, 1)
    )


@pytest.mark.parametrize(
    ("line", "flags", "expected"),
    [
        ("RANK=0", "", "sets RANK but not WORLD_SIZE"),
        ("RANK=a WORLD_SIZE=2 LOCAL_RANK=0", "", "RANK is 'a'"),
        ("RANK=2 WORLD_SIZE=2 LOCAL_RANK=0", "", "contradict"),
        ("RANK=0 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_SIZE=2 LOCAL_WORLD_SIZE=4", "", "contradict"),
        ("RANK=0 WORLD_SIZE=3 LOCAL_RANK=0 LOCAL_SIZE=2", "", "equal size"),
        ("RANK=1 WORLD_SIZE=4 LOCAL_RANK=0 LOCAL_SIZE=2", "", "equal size"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0", "--nproc_per_node 4", "4, but the launcher started 2"),
        ("RANK=0 WORLD_SIZE=2 LOCAL_RANK=0", "--nnodes 2", "--nnodes is 2, but the launcher"),
        ("ACCELERATE_MIXED_PRECISION=fp8", "", "expected one of no, bf16, fp16"),
        ("ACCELERATE_USE_CPU=True", "--device cuda", "use_cpu is true"),
        ("PARALLELISM_CONFIG_TP_SIZE=2", "--tensor_parallel_size 1", "tp_size is 2"),
        ("PARALLELISM_CONFIG_CP_SIZE=2", "--context_parallel_size 1", "cp_size is 2"),
    ],
)
def test_bad_environments(environment, line, flags, expected):
    export(environment, line)
    assert expected in refusal(flags)
