"""DeepSpeed JSON files, as settings."""

import json
import re
from pathlib import Path

import pytest

from configs import adam, assert_repeats, load, refusal, warmup, zero
from trimtab.settings.deepspeed import keys
from trimtab.settings.recipe import LossScaling, Recipe, WarmupSchedule

pytestmark = pytest.mark.usefixtures("environment")


@pytest.mark.parametrize(
    ("content", "line", "batch", "accumulation"),
    [
        ({"train_batch_size": 24}, "", 12, 1),
        ({"train_batch_size": 24, "train_micro_batch_size_per_gpu": 3}, "", 3, 4),
        ({"train_batch_size": 24, "gradient_accumulation_steps": 2}, "", 6, 2),
        ({"train_batch_size": 24}, "--per_device_train_batch_size 2", 2, 6),
        ({"train_micro_batch_size_per_gpu": 3}, "--gradient_accumulation_steps 5", 3, 5),
        ({"train_batch_size": "auto", "train_micro_batch_size_per_gpu": "auto"}, "", 8, 1),
    ],
)
def test_the_batch_identity(content, line, batch, accumulation):
    config = load(f"--nproc_per_node 2 {line}", content)
    assert config.per_device_train_batch_size == batch
    assert config.gradient_accumulation_steps == accumulation
    assert config.rows_per_step == batch * accumulation * 2
    assert_repeats(config)


@pytest.mark.parametrize(
    ("content", "line", "expected"),
    [
        (None, "", {"zero_stage": 0, "ranks": 1, "deepspeed": None, "recipe": Recipe()}),
        (None, "--nnodes 2 --nproc_per_node 3", {"zero_stage": 1, "rows_per_step": 48}),
        (None, "--fp16 --device cuda --dtype bf16", {"fp16": True, "bf16": False}),
        (None, "--activation_offloading", {"activation_offloading": True}),
        ({"sequence_parallel_size": 2}, "--nproc_per_node 4", {"rows_per_step": 16}),
        (None, '--deepspeed {"gradient_clipping":3}', {"max_grad_norm": 3}),
        (zero(stage=0), "--nnodes 2", {"zero_stage": 0}),
        (zero(stage="auto"), "--zero_stage 3", {"zero_stage": 3}),
        (zero(stage=" Auto "), "--zero_stage 2", {"zero_stage": 2}),
        ({"zero_optimization": True}, "", {"zero_stage": 1}),
        (zero(cpu_offload=True), "", {"offload_optimizer": "cpu", "offload_param": "none"}),
        (zero(stage=2, cpu_offload_param=True), "", {"offload_param": "cpu"}),
        ({"bfloat16": {"enabled": True}}, "", {"bf16": True}),
        ({"bf16": {"enabled": False}}, "--device cuda", {"bf16": False}),
        ({"bf16": {"enabled": "auto"}}, "--device cuda", {"bf16": True}),
        ({"fp16": {"enabled": True}}, "--device cuda", {"fp16": True, "bf16": False}),
        ({"gradient_clipping": 0}, "", {"max_grad_norm": 0}),
        (adam(lr=1e-4, betas=[0.8, 0.95]), "--learning_rate 0.0001", {"adam_beta2": 0.95}),
        (adam(lr="auto"), "", {"learning_rate": 2e-5}),
        (adam(), "", {"learning_rate": 1e-3}),
        (adam(), "--learning_rate 0.5", {"learning_rate": 0.5}),
        (adam(torch_adam=True), "", {"weight_decay": 0.01}),
        (
            {"activation_checkpointing": {"cpu_checkpointing": True}},
            "--gradient_checkpointing 2",
            {"activation_offloading": True, "gradient_checkpointing": 2},
        ),
        (
            zero(zero_quantized_weights=False, offload_param=None)
            | {"amp": {"enabled": "auto", "opt_level": "auto"}, "wandb": {"enabled": False}},
            "",
            {"offload_param": "none"},
        ),
    ],
    ids=str,
)
def test_resolved_settings(content, line, expected):
    config = load(line, content)
    assert {name: getattr(config, name) for name in expected} == expected
    assert_repeats(config)


@pytest.mark.parametrize(
    ("content", "decay_all", "decoupled"),
    [
        ({}, False, True),
        (adam(" adam"), True, True),
        (adam("Adam", adam_w_mode=False), True, False),
        (adam("AdamW", adam_w_mode=False), True, True),
    ],
)
def test_how_weights_decay(content, decay_all, decoupled):
    recipe = load("", content).recipe
    assert (recipe.decay_all, recipe.decoupled_decay) == (decay_all, decoupled)


@pytest.mark.parametrize(
    ("content", "line", "expected"),
    [
        (warmup(warmup_num_steps="auto"), "", (2e-5, 0, 0, 0, 0, True)),
        (warmup(), "--lr_scheduler_type constant", (2e-5, 0, 0, 1000, 0, True)),
        (warmup(warmup_min_lr=0.1, warmup_max_lr=0.5), "--warmup_steps 7", (0.5, 0.1, 0, 7, 0, 1)),
        (
            warmup("WarmupDecayLR", warmup_num_steps="auto", total_num_steps="auto"),
            "--warmup_ratio 0.1",
            (1e-3, 0, 0, 0.1, 0, True),
        ),
        (
            adam(lr=0.5)
            | warmup(
                "WarmupCosineLR", warmup_min_ratio=0.5, total_num_steps=9, warmup_type="linear"
            ),
            "--warmup_steps 3",
            (0.5, 0.25, 1e-4, 3, 9, False),
        ),
    ],
    ids=str,
)
def test_schedules(capsys, content, line, expected):
    config, kind = load(line, content), content["scheduler"]["type"]
    assert config.recipe.schedule == WarmupSchedule(kind, *expected)
    notices = capsys.readouterr().err
    assert notices.count(f"lr_scheduler_type has no effect, as the DeepSpeed JSON's {kind}") == 1
    assert "warmup_steps has no effect" not in notices
    assert_repeats(config)


def test_unnecessary_keys_share_one_line(capsys):
    content = zero(stage=2, reduce_bucket_size=5e8, offload_param={"pin_memory": True})
    content |= {"steps_per_print": "auto", "fp16": {"hysteresis": 3}, "wall_clock_breakdown": True}
    assert load("", content).recipe.time_breakdown
    assert capsys.readouterr().err == (
        "note: unnecessary here, in ds.json: reduce_bucket_size, offload_param.pin_memory, "
        "steps_per_print, fp16.hysteresis\n"
    )


def test_one_folder_for_nvme(capsys, tmp_path):
    offload = {"device": "nvme", "nvme_path": "fast/"}
    config = load("", zero(offload_param=offload, offload_optimizer=offload))
    assert config.nvme_path == str(tmp_path / "fast")
    assert load("--nvme_path fast", zero(offload_param=offload)).offload_param == "nvme"
    assert_repeats(config)
    assert not capsys.readouterr().err
    load("--nvme_path fast --offload_param cpu")  # auto-fit may use it for the optimizer
    assert not capsys.readouterr().err
    load("--nvme_path fast --offload_param cpu --offload_optimizer none --activation_offloading")
    assert "nvme_path has no effect" in capsys.readouterr().err


def test_the_json_beside_or_inside_a_config_file(tmp_path):
    content = zero(stage=2) | adam(lr=1e-4)
    (folder := tmp_path / "job").mkdir()
    (folder / "z.json").write_text(json.dumps(content), encoding="utf-8-sig")
    (folder / "beside.yaml").write_text("deepspeed: z.json\n")
    (folder / "inside.yaml").write_text(
        "deepspeed:\n  zero_optimization: {stage: 2}\n"
        "  optimizer: {type: AdamW, params: {lr: 1e-4}}\n"
    )
    for name in ("beside", "inside"):
        config = load(f"--config job/{name}.yaml")
        assert (config.deepspeed, config.zero_stage, config.learning_rate) == (content, 2, 1e-4)
    for text in ("{steps_per_print: 2024-01-01}", "[1]", "true"):
        (folder / "bad.yaml").write_text(f"deepspeed: {text}\n")
        assert refusal("--config job/bad.yaml").startswith("job/bad.yaml: deepspeed")


@pytest.mark.parametrize(
    ("content", "line", "expected"),
    [
        (zero(stage=2), "--zero_stage 3", "--zero_stage is 3, but ds.json: *stage is 2"),
        (adam(lr=0.1), "--learning_rate 0.2", "is 0.2, but ds.json: optimizer.params.lr is 0.1"),
        (adam(betas=[0.9, 0.95]), "--adam_beta2 0.9", "is 0.9, but *[0.9, 0.95]*adam_beta2"),
        (adam(lr=0.1) | warmup(warmup_max_lr=0.2), "", "lr is 0.1, but *warmup_max_lr is 0.2"),
        (warmup(warmup_num_steps=5), "--warmup_ratio 0.1", "--warmup_ratio is 0.1, but *is 5"),
        ({"bf16": {"enabled": True}}, "--fp16", "bf16.enabled is true, but --fp16 is true"),
        ({"bf16": {"enabled": False}}, "--bf16", "--bf16 is true, but *enabled is false"),
        (zero(cpu_offload=True), "--offload_optimizer none", '"none", but *cpu_offload is true'),
        ({"train_batch_size": 8}, "--nnodes 3", "is 8, but *multiple of 3, as there are 3 ranks"),
        (
            {"train_batch_size": 8, "gradient_accumulation_steps": 2},
            "--per_device_train_batch_size 2",
            "is 8, but it must be 4, as --per_device_train_batch_size is 2 and *steps is 2",
        ),
        (
            zero(offload_param={"nvme_path": "a"}, offload_optimizer={"nvme_path": "b"}),
            "",
            '"a", but *"b"; one folder',
        ),
        (None, "--offload_param nvme", "give --nvme_path"),
        (None, "--activation_offloading --gradient_checkpointing 0", "true, but *is 0"),
        (None, "--nnodes 60000 --nproc_per_node 8", "the most is"),
        (None, "--deepspeed absent.json", "cannot read absent.json"),
        (None, "--deepspeed {stage:2}", "--deepspeed is *double quotes"),
        (zero(stag=2), "", "ds.json: zero_optimization.stag is not a key; did you mean stage?"),
        ({"stage": 2}, "", "it belongs in zero_optimization"),
        ({"fp16.enabled": True}, "", "is not a key"),
        (zero(stage=4), "", "ds.json: zero_optimization.stage is 4: *from 0 to 3"),
        (zero(stage=True), "", "expected a whole number"),
        (zero(overlap_comm=[]), "", "overlap_comm is []: expected true or false"),
        (zero(offload_param="cpu"), "", 'offload_param is "cpu": expected an object'),
        (adam(betas=0.9), "", "expected two numbers"),
        (adam(lr=float("nan")), "", "lr is NaN: expected a number"),
        (warmup(warmup_num_steps=0.1), "", "expected a whole number"),
        (adam("Lamb"), "", '"Lamb": trimtab implements Adam, AdamW'),
        (warmup("OneCycle"), "", '"OneCycle": trimtab implements WarmupLR'),
        ({"optimizer": {"params": {"lr": 1}}}, "", "optimizer needs a type"),
        (warmup(total_num_steps=5), "", "WarmupLR has no such parameter"),
        (adam(amsgrad=True), "", "without AMSGrad"),
        (zero(zero_quantized_weights=True), "", "changes the arithmetic"),
        (zero(zenflow={}), "", "every weight is updated"),
        ({"amp": {"enabled": True}}, "", "enable bf16 or fp16"),
        ({"tensor_parallel": {"autotp_size": 2}}, "--tensor_parallel_size 1", "autotp_size is 2"),
        ({"pipeline": {"stages": 2}}, "", "sequence_parallel only"),
    ],
    ids=str,
)
def test_refusals(content, line, expected):
    assert re.search(".*".join(map(re.escape, expected.split("*"))), refusal(line, content))


@pytest.mark.parametrize(
    "content",
    [
        {"train_batch_size": 6, "fp16": {"enabled": True}},
        {"train_batch_size": 6, "gradient_accumulation_steps": 3, "bfloat16": {"enabled": True}},
        {"train_batch_size": 6, "train_micro_batch_size_per_gpu": 3, "gradient_clipping": 0.5}
        | {"fp16": {"enabled": True, "loss_scale": 128}}
        | zero(stage=2, cpu_offload=True),
        {"train_micro_batch_size_per_gpu": 3}
        | {"fp16": {"initial_scale_power": 32, "hysteresis": 4, "consecutive_hysteresis": True}}
        | zero(stage=3, cpu_offload_param=True),
    ],
)
def test_agrees_with_deepspeed(content):
    from deepspeed.runtime.config import DeepSpeedConfig

    ours, theirs = load("", content), DeepSpeedConfig(content)
    assert ours.per_device_train_batch_size == theirs.train_micro_batch_size_per_gpu
    assert ours.gradient_accumulation_steps == theirs.gradient_accumulation_steps
    assert ours.max_grad_norm == theirs.gradient_clipping
    assert ours.zero_stage == theirs.zero_config.stage
    for name in ("offload_optimizer", "offload_param"):
        assert getattr(ours, name) == getattr(getattr(theirs.zero_config, name), "device", "none")
    half = theirs.float16_config
    assert (ours.bf16, ours.fp16) == (theirs.bfloat16_config.enabled, half.enabled)
    assert ours.recipe.loss_scaling == LossScaling(
        half.loss_scale or half.initial_dynamic_scale(),
        half.loss_scale == 0,
        half.loss_scale_window,
        half.hysteresis,
        half.consecutive_hysteresis,
        half.min_loss_scale,
        by_deepspeed=True,
    )


def test_every_default_that_deepspeed_writes_out_is_accepted():
    from deepspeed.runtime.config import DeepSpeedConfig

    offload = {"device": "cpu"}
    theirs = DeepSpeedConfig(
        {"train_batch_size": 1} | zero(stage=3, offload_param=offload, offload_optimizer=offload)
    )
    for by_alias in (False, True):
        sections = {
            "zero_optimization": theirs.zero_config,
            "fp16": theirs.float16_config,
            "bf16": theirs.bfloat16_config,
        }
        content = {
            name: section.model_dump(mode="json", by_alias=by_alias, warnings=False)
            for name, section in sections.items()
        }
        content["zero_optimization"]["offload_optimizer"].pop("pipeline", None)  # derived
        content["activation_checkpointing"] = vars(theirs.activation_checkpointing_config)
        assert load("", content).zero_stage == 3


def test_public_configs(public_data):
    paths = sorted((public_data / "deepspeed").glob("*.json"))
    assert len(paths) > 10
    for path in paths:
        config, content = load(f"--nproc_per_node 4 --deepspeed {path}"), path.read_text()
        assert config.deepspeed == json.loads(content)
        assert config.zero_stage == config.deepspeed["zero_optimization"]["stage"]
        assert (config.offload_optimizer == "cpu") == ("cpu" in content.replace("_cpu_", ""))
        assert_repeats(config)


def test_the_page_names_every_key():
    page = (Path(__file__).parents[2] / "docs" / "deepspeed.md").read_text()
    words = set(re.findall(r"\w+", " ".join(re.findall("`(.*?)`", page))))
    assert {key.split(".")[-1].removeprefix("stage3_") for key in keys.LEAVES} - words == set()
