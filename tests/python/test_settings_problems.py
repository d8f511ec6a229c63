"""All bad settings in one message, hints that are right, and the limits of a config file."""

import json
import os
import resource
import subprocess
import sys
from pathlib import Path

import pytest

from configs import adam, load, refusal, zero
from trimtab import InputError, SFTConfig
from trimtab.api import peft_settings
from trimtab.api.callbacks import Callbacks, TrainerState
from trimtab.errors import intended
from trimtab.settings import foreign
from trimtab.settings.config import SETTINGS
from trimtab.settings.presets import GPUS

pytestmark = pytest.mark.usefixtures("environment")


def assert_lists(message, *expected):
    heading, *lines = message.removeprefix("error: ").splitlines()
    assert heading == f"{len(expected)} problems in the settings:", message
    for words in expected:
        assert sum(words in line for line in lines) == 1, words


def test_one_launch_reports_the_problems_of_every_source(trimtab, environment):
    Path("job.yaml").write_text(
        "sample_packing: true\nlearning_rate: fast\nignore_data_skip: true\nbf16: true\n"
        "lora_r: 8\nmodel_init_kwargs: {num_labels: 2, rope_theta: 1}\ndeepspeed: ds.json\n"
    )
    content = zero(stage=2, overlap_com=True, zero_quantized_weights=True) | adam("Lamb")
    Path("ds.json").write_text(json.dumps(content))
    environment |= {"ACCELERATE_GRADIENT_CLIPPING": "much", "ACCELERATE_USE_FSDP": "true"}
    words = "--config job.yaml --fp16 --seed --zero_stage 3 --max_steps 0 --optim sgd"
    outcome = trimtab.run("train", *words.split())
    assert outcome.status == 2
    assert_lists(
        outcome.err,
        "job.yaml: sample_packing is not a setting; did you mean packing?",
        'job.yaml: learning_rate is "fast"',
        "ignore_data_skip cannot be true",
        "cannot hold num_labels",
        "cannot hold rope_theta",
        "--seed needs a value",
        '--optim is "sgd"',
        "gradient_clipping is much",
        "asks for FSDP",
        "overlap_com is not a key; did you mean overlap_comm?",
        "zero_quantized_weights is true",
        '"Lamb"',
        "--zero_stage is 3, but ds.json",
        "keep one precision",
        "max_steps is 0",
        "add --use_peft",
        "no model is named",
        "no data is named",
    )


@pytest.mark.parametrize(
    ("line", "content", "expected"),
    [
        ("--use_peft maybe --lora_r 4", None, "expected true or false"),
        ("--use_pefft --lora_r 4", None, "did you mean use_peft?"),
        ("--load_best_model_at_end --eval_steps x", None, "--eval_steps is"),
        ("--offload_param nvme --nvme_path", None, "needs a value"),
        ("--offload_param nvme --deepspeed absent.json", None, "cannot read"),
        ("--lora_r 4 --config absent.yaml", None, "cannot read"),
        ("", zero(offload_param={"device": "nvme", "nvme_pth": "a"}), "did you mean nvme_path?"),
        ("", {"optimizer": {"typ": "AdamW"}}, "did you mean type?"),
        ("--nnodes 3 --tensor_parallel_size x", {"train_batch_size": 8}, "whole number"),
    ],
    ids=str,
)
def test_what_follows_from_a_problem_is_not_another(line, content, expected):
    assert expected in refusal(line, content)  # which holds it to one line


def test_a_script_hears_all_at_once():
    from peft import LoraConfig

    with pytest.raises(InputError) as caught:
        SFTConfig(cutoff_len=8, seed=-1, optim=print, bf16=True, fp16=True)
    assert_lists(str(caught.value), "mean max_length?", "seed is -1", "optim is a", "one precision")

    lora = LoraConfig(
        r=0, lora_bias=True, target_modules=["q_proj"], layers_to_transform=0, task_type="SEQ_CLS"
    )
    with pytest.raises(InputError) as caught:
        peft_settings.of_lora(lora, "sft")
    assert_lists(
        str(caught.value), "r is 0", "lora_bias", "layers_to_transform cannot be 0", "task_type"
    )


def test_what_would_change_the_result_gets_no_mere_notice():
    class Clipper:
        def on_pre_optimizer_step(self, *arguments, **details): ...

    with pytest.raises(InputError, match="Clipper's on_pre_optimizer_step would never be called"):
        Callbacks(TrainerState(), None).add(Clipper)
    assert "the column labels" in refusal("--label_names targets")
    assert load("--label_names labels") == load()


@pytest.mark.parametrize(
    ("key", "meant"),
    {
        **{"sample_packing": "packing", "sample_packng": "packing", "sequence_len": "max_length"},
        **{"micro_batch_size": "per_device_train_batch_size", "lora_target": "lora_target_modules"},
        **{"max_lenght": "max_length", "LearningRate": "learning_rate", "eval_step": "eval_steps"},
        **{"gradient_acumulaton_steps": "gradient_accumulation_steps", "use_cpus": "use_cpu"},
        **dict.fromkeys(["min_length", "bos_token", "adam_beta3", "load_in_2bit", "fp32", "fp8"]),
        **dict.fromkeys(["dataset_dir", "max_tokens", "train_on_inputs", "saves_per_epoch"]),
        **dict.fromkeys(["lora_target_linear", "pad_to_sequence_len", "template", "stage"]),
    }.items(),
)
def test_hints(key, meant):
    advice = f"did you mean {meant}?" if meant else "`trimtab train --help` lists them"
    assert refusal(f"--{key} 1") == f"--{key} is not a setting; {advice}"


def test_every_name_of_trls_is_known():
    from trl import DatasetMixtureConfig, ModelConfig, ScriptArguments
    from trl import SFTConfig as Theirs

    ours = {*SETTINGS, *foreign.ALIASES, *foreign.TRANSLATED, *foreign.FIXED, *foreign.SPEED_ONLY}
    names = {*vars(ModelConfig()), *vars(ScriptArguments()), *Theirs.__dataclass_fields__} - ours
    assert names | (vars(DatasetMixtureConfig()).keys() - ours) == {"model_init_kwargs"}
    assert set(foreign.COUNTERPARTS.values()) <= ours
    assert ours.isdisjoint(foreign.COUNTERPARTS)


def test_other_names_are_no_typos():
    layers = ["q_proj", "k_proj", "v_proj", "o_proj", "up_proj"]
    assert [intended(name, layers) for name in ("c_proj", "qkv_proj", "out_proj")] == [None] * 3
    assert [intended(name, GPUS) for name in ("b200", "rtx-4080", "a100", "h20")] == [None] * 4
    assert intended("RTX4090", GPUS) == "rtx-4090"
    assert refusal("", {"enabled": True}).endswith("docs/deepspeed.md lists them")
    assert refusal("", zero(pin_memory=True)).count("in zero_optimization.offload_") == 2


def multiplied(first, step):
    lines = (f"a{n + 1}: &a{n + 1} {step.replace('@', f'*a{n}')}" for n in range(40))
    return "\n".join([f"a0: &a0 {first}", *lines])


BEYOND_LIMITS = {
    "aliases.yaml": (multiplied("[x, x]", "[@, @, @]"), "limit of 50,000 values"),
    "merges.yaml": (multiplied("{x: 1}", "{<<: [@, @, @]}"), "limit of 50,000 values"),
    "long.yaml": (f"a: &a {'x' * 20_000}\nrun_name: [{'*a, ' * 99}]", "1,048,576 characters"),
    "itself.yaml": ("deepspeed: &a {aio: *a}", "a value that holds it"),
    "deep.yaml": ("seed: " + "[" * 100_000, "limit of 32"),
    "chain.yaml": (multiplied("[x]", "[@]"), "limit of 32"),
    "deep.json": ('{"seed": ' + "[" * 40 + "]" * 40 + "}", "limit of 32"),
    "inline.yaml": ("deepspeed: '" + '{"a":' * 5000 + "'", "limit of 32"),
    "number.yaml": ("seed: " + "9" * 50_000, "expected a whole number"),
    "sixty.yaml": ("seed: " + "1:" * 500 + "1.5", "line 1: the value is no float"),
    "tag.yaml": ("bf16: !!bool maybe", "line 1: the value is no bool"),
    "path.yaml": ("dataset_name: " + "x" * 300, "no file can have such a name"),
    "keys.json": (json.dumps({f"key{n}": 1 for n in range(5000)}), "the first 100 problems"),
}


@pytest.mark.parametrize("name", BEYOND_LIMITS)
def test_files_beyond_the_limits(name):
    text, expected = BEYOND_LIMITS[name]
    Path(name).write_text(text)
    with pytest.raises(InputError, match=expected) as caught:
        load(f"--config {name}")
    assert len(str(caught.value)) < 10_000


def test_anchors_and_merge_keys_within_the_limits():
    Path("job.yaml").write_text(
        "<<: {seed: 1, max_steps: 5}\nseed: 2\nsave_steps: &often 7\nlogging_steps: *often\n"
        f"run_name: 2025-01-31\nhost_memory: {'9' * 400}GB\n"
    )
    config = load("--config job.yaml")
    assert (config.seed, config.max_steps, config.logging_steps) == (2, 5, 7)
    assert (config.run_name, config.host_memory) == ("2025-01-31", 2**62)


@pytest.mark.parametrize("flag", ["--config", "--deepspeed"])
def test_a_huge_file_and_an_endless_one(flag):
    """In a process that cannot take 256 MiB, where reading either would fail."""
    Path("huge.json").touch()
    os.truncate("huge.json", 300 * 10**6)
    for name, expected in [("huge.json", "limit of 4,194,304 bytes"), ("/dev/zero", "a device")]:
        result = subprocess.run(
            [sys.executable, "-m", "trimtab", "plan", "--model_name_or_path=m", flag, name],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2**28, 2**28)),
            capture_output=True,
            text=True,
            check=False,
        )
        assert result.returncode == 2, result.stderr
        assert expected in result.stderr
