"""Flags, config files and the command line."""

import json
import shutil
from pathlib import Path

import pytest

from support import column, make_model, make_tokenizer, metrics, read_json, write_rows
from trimtab.errors import InputError
from trimtab.settings import reference
from trimtab.settings.flags import parse_flags
from trimtab.settings.sources import load_config


def parse(line):
    return load_config(parse_flags(["--model_name_or_path", "m", *line.split()]))


def test_spellings_of_flags():
    config = parse(
        "--use-peft --shuffle false --bf16=True --max_seq_length 64 --warmup_ratio 0.1 "
        "--lora_target_modules q_proj,k_proj v_proj --device_memory 1.5GiB --host_memory 2GB "
        "--evaluation_strategy epoch --max_steps -1"
    )
    assert (config.use_peft, config.shuffle, config.bf16) == (True, False, True)
    assert (config.max_length, config.warmup_steps, config.eval_strategy) == (64, 0.1, "epoch")
    assert config.lora_target_modules == ["q_proj", "k_proj", "v_proj"]
    assert (config.device_memory, config.host_memory) == (3 * 2**29, 2 * 10**9)


def test_defaults_are_those_of_trl():
    from trl import ModelConfig, SFTConfig

    ours, theirs = parse(""), SFTConfig.__dataclass_fields__ | ModelConfig.__dataclass_fields__
    own = {
        "model_name_or_path",
        "output_dir",
        "bf16",
        "gradient_checkpointing",
        "optim",
        "eval_strategy",
        "use_cache",
        "loss_type",  # a list here
    }
    shared = (set(vars(ours)) & set(theirs)) - own
    assert len(shared) > 25
    assert {name: getattr(ours, name) for name in shared} == {
        name: theirs[name].default for name in shared
    }


def test_a_config_file_as_trl_users_write_it(tmp_path, capsys):
    (tmp_path / "rows.jsonl").touch()
    (tmp_path / "job.yaml").write_text(
        "dataset_name: rows.jsonl\nlearning_rate: 2e-4\nseed: 1\nmax_length: 0100\n"
        "save_strategy: no\nreport_to: []\n"
        "attn_implementation: sdpa\nuse_liger_kernel: true\ndeepspeed: null\nzero_stage: 0\n",
        encoding="utf-16",
    )
    config = parse(f"--config {tmp_path / 'job.yaml'} --seed 2")
    assert config.dataset_name == str(tmp_path / "rows.jsonl")
    assert (config.learning_rate, config.seed, config.save_strategy) == (2e-4, 2, "no")
    assert config.max_length == 100
    (notice,) = capsys.readouterr().err.splitlines()
    assert "attn_implementation, use_liger_kernel" in notice


def test_a_runs_recorded_settings_lie_below_the_file_and_the_flags(tmp_path):
    (tmp_path / "job.yaml").write_text("seed: 2\nmax_seq_length: 20\n")
    flags = parse_flags(["--config", str(tmp_path / "job.yaml"), "--seed", "3"])
    recorded = {"model_name_or_path": "m", "seed": 1, "max_length": 10, "packing": True}
    config = load_config(flags, ["packing"], recorded | {"load_in_4bit": True})
    assert (config.seed, config.max_length, config.packing) == (3, 20, False)
    assert config.load_in_4bit
    with pytest.raises(InputError, match="the run's overlong is"):
        load_config(flags, (), recorded | {"overlong": "wrap"})


def test_nulls_and_zeros_as_trl_reads_them(trimtab, job, tmp_path):
    (tmp_path / "job.yaml").write_text("warmup_ratio: 0.03\nwarmup_steps: 0\nmax_length: null\n")
    assert parse(f"--config {tmp_path / 'job.yaml'} --dataset_name d").warmup_steps == 0.03
    long = write_rows(tmp_path / "long.jsonl", [{"input_ids": [1] * 3000}])
    (row,) = trimtab.rows(**job | {"config": tmp_path / "job.yaml", "dataset_name": long})
    assert len(row["input_ids"]) == 3000


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("--lr_scheduler_type constant --warmup_steps 5", "warmup_steps"),
        ("--use_peft false --lora_r 4", "lora_r"),
        ("--max_steps 5 --num_train_epochs 1", "num_train_epochs"),
        ("--save_strategy epoch --save_steps 5", "save_steps"),
    ],
)
def test_a_setting_without_effect_gets_a_notice(capsys, line, name):
    parse(line)
    assert f"{name} has no effect" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"learning_rat": 1}, "did you mean learning_rate?"),
        ({"lr_scheduler_type": "cosin"}, "did you mean cosine?"),
        ({"learning_rate": "nan"}, "expected a number"),
        ({"learning_rate": []}, "--learning_rate needs a value"),
        ({"seed": [1, 2]}, "takes one value"),
        ({"per_device_train_batch_size": 0}, "expected a whole number from 1"),
        ({"device_memory": 24}, "with its unit"),
        ({"optim": "lion_8bit"}, "expected one of adamw_torch"),
        ({"max_length": 8, "max_seq_length": 9}, "the same setting"),
        ({"resume_from_checkpoint": "absent"}, "there is no checkpoint"),
        ({"load_best_model_at_end": True}, "needs evaluation"),
        ({"device": "cuda"}, "set device to cpu"),
        ({"lora_r": 4}, "add --use_peft"),
        ({"use_peft": True, "lora_target_modules": ["q_proj", "k_prj"]}, "did you mean k_proj?"),
        ({"use_peft": True, "lora_target_modules": "embed_tokens"}, "linear layers"),
        ({"use_peft": True, "lora_target_modules": "(q"}, "not a valid pattern"),
        ({"eval_steps": 2}, "give test_size or eval_dataset_name"),
        ({"test_size": 40}, "gives only 40"),
        ({"context_parallel_size": 2}, "it has to divide the number of ranks"),
        ({"activation_offloading": "nvme"}, "give --nvme_path one"),
        ({"activation_offloading": "disk"}, "expected true, false or nvme"),
        ({"gradient_checkpointing": 4}, "has 3 layers"),
        ({"prompt_format": "chat"}, "prompt_format is for"),
        ({"prompt_format": "alpacca"}, "did you mean alpaca?"),
        ({"prompt_format": "absent.txt"}, "absent.txt: No such file"),
        ({"prompt_format": "dolly", "response_template": "A:"}, "which is for text rows"),
        ({"response_template": "A:", "completion_only_loss": False}, "keep one"),
        ({"response_template": "A:"}, "response_template is for text rows"),
        ({"additional_special_tokens": ["a", "a"]}, "given twice"),
        ({"dataset_config": "en"}, "dataset_config is for a folder or a hub dataset"),
        ({"dataset_train_split": "all"}, "dataset_train_split is for a folder"),
        ({"dataset_columns": "a=text"}, "no such column"),
        ({"dataset_name": None}, "--dataset_name"),
        ({"model_name_or_path": None}, "--model_name_or_path"),
        ({"model_revision": "v2"}, "is a folder"),
    ],
    ids=str,
)
def test_bad_settings(trimtab, job, changes, expected):
    trimtab.refuses("train", job | changes, expected)
    assert not job["output_dir"].exists()


@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.yaml", "seed: 1\nlora_rank: 8\n", "lora_rank is not a setting; did you mean lora_r?"),
        ("a.yaml", "seed: 1\nseed: 2\n", "'seed' is given twice"),
        ("a.yaml", "seed: 1\n  x: [\n", "line 2"),
        ("a.yaml", "seed: !!python/name:os.getcwd\n", "not valid YAML"),
        ("a.yaml", "seed:\xa01\nbf16: true\n", "no-break spaces"),
        ("a.yaml", "- seed\n", "must hold settings"),
        ("a.json", '{\n"seed": 1,\n}', "comma"),
        ("a.json", '{\n// why\n"seed": 1}', "line 2: not valid JSON: JSON has no comments"),
        ("a.json", "{\u201cseed\u201d: 1}", "double quotes at '\\u201c"),
        ("a.json", '{"seed": 1', "cut short"),
        ("a.json", "\n", "is empty"),
    ],
)
def test_bad_config_files(trimtab, tmp_path, name, text, expected):
    (tmp_path / name).write_text(text)
    trimtab.refuses("plan", {"config": tmp_path / name, "model_name_or_path": "m"}, name, expected)


def test_commands(trimtab, models, tmp_path):
    assert "did you mean train?" in trimtab.run("trian").err
    assert "--lora_dropout" in trimtab.ok("train", "--help").out
    shutil.copy(models["qwen2"] / "config.json", tmp_path)
    plan = trimtab.ok(
        "--local_rank=0", "plan", "--json", model_name_or_path=tmp_path, device="cuda"
    )
    assert json.loads(plan.out)["settings"]["device"] == "cuda"
    assert (
        "train.update:\n  adamw" in trimtab.ok("plan", "--program", model_name_or_path=tmp_path).out
    )


def test_the_reference_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "settings.md"
    assert page.read_text() == reference.markdown() + "\n", "run `make docs`"


def test_trls_other_words_for_settings(trimtab, job):
    config = parse("--train_sampling_strategy sequential --use_cpu --report_to wandb,tensorboard")
    assert (config.shuffle, config.report_to) == (False, ["tensorboard", "wandb"])
    assert "device" in config.given
    trimtab.refuses("train", job | {"use_cpu": True, "device": "cuda"}, "--use_cpu", "keep one")
    trimtab.refuses("train", job | {"report_to": "neptune"}, "trackio, wandb")


@pytest.mark.parametrize(("every", "logged"), [(3, [1, 3]), (1, [1, 2, 3])])
def test_trls_settings_of_what_is_saved(trimtab, job, every, logged):
    out = trimtab.train(job, use_cache=False, logging_first_step=True, logging_steps=every)
    assert [line["step"] for line in metrics(out)] == logged
    assert read_json(job["model_name_or_path"] / "config.json")["use_cache"] is True
    assert read_json(out / "config.json")["use_cache"] is False


def test_dtype_float16_rounds_frozen_weights(trimtab, job, tmp_path):
    job |= {"use_peft": True, "max_steps": 1}
    rounded = trimtab.train(job, dtype="float16")
    rounded_model = make_model("llama")
    for parameter in rounded_model.parameters():
        if parameter.dim() == 2:  # norms stay in fp32
            parameter.data = parameter.data.half().float()
    rounded_model.save_pretrained(tmp_path / "half")
    same = trimtab.train(job, model_name_or_path=tmp_path / "half", output_dir=tmp_path / "same")
    plain = trimtab.train(job, output_dir=tmp_path / "plain")
    (loss,), (expected,), (other,) = (column(out, "loss") for out in (rounded, same, plain))
    assert abs(loss - expected) < abs(loss - other) / 10


def test_a_chat_template_borrowed_from_a_tokenizer(trimtab, models, tmp_path, children):
    from trl import clone_chat_template

    source = make_tokenizer()
    source.add_special_tokens({"eos_token": "<end>"})
    source.chat_template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
    source.save_pretrained(tmp_path / "source", save_jinja_files=False)
    _, theirs, _ = clone_chat_template(make_model("llama"), make_tokenizer(), tmp_path / "source")
    turns = [{"role": "user", "content": "the sky"}, {"role": "assistant", "content": "is blue"}]
    (row,) = trimtab.rows(
        model_name_or_path=models["llama"],
        dataset_name=write_rows(tmp_path / "rows.jsonl", [{"messages": turns}]),
        chat_template_path=tmp_path / "source",
    )
    assert row["input_ids"] == theirs.apply_chat_template(turns)["input_ids"]
    assert row["input_ids"][-1] == theirs.eos_token_id
