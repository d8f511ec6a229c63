"""`trimtab convert`: what it prints is read back as YAML, as settings, and by a run."""

import json
from pathlib import Path

import pytest
import yaml
from transformers import AutoTokenizer

from support import make_model, make_tokenizer, metrics, read_json, write_rows
from trimtab.convert import Kind
from trimtab.settings.sources import load_config

pytestmark = pytest.mark.usefixtures("environment")

TOKENS = ["<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
SECRET = "hf_" + "aB3" * 12
ALPACA = [{"instruction": f"Add {i}.", "input": "to 1", "output": f"{i + 1}"} for i in range(12)]
INFO = {
    "sums": {"file_name": "sums.jsonl"},
    "asked": {"file_name": "asked.jsonl", "columns": {"prompt": "question", "response": "answer"}},
    "talks": {
        "file_name": "talks.jsonl",
        "formatting": "sharegpt",
        "columns": {"messages": "talk"},
    },
    "pairs": {
        "file_name": "pairs.jsonl",
        "ranking": True,
        "columns": {"prompt": "question", "chosen": "good", "rejected": "bad"},
    },
    "votes": {
        "file_name": "votes.jsonl",
        "columns": {"prompt": "prompt", "response": "completion", "kto_tag": "label"},
    },
    "far": {"hf_hub_url": "org/far", "subset": "en", "split": "dev", "num_samples": 5},
    "odd": {"file_name": "o.json", "formatting": "sharegpt", "tags": {"role_tag": "speaker"}},
}


class Converted:
    def __init__(self, outcome):
        self.text, self.notice = outcome.out, outcome.err
        self.settings = yaml.safe_load(self.text)

    def listed(self, kind):
        """The comments under a heading, which are YAML themselves."""
        block = self.text.partition(f"# {kind.value}:\n")[2].partition("\n\n")[0]
        lines = "\n".join(line.removeprefix("#   ") for line in block.splitlines())
        return yaml.safe_load(f"[{lines}]") if kind is Kind.IDLE else yaml.safe_load(lines) or {}

    def has(self, **expected):
        assert {name: self.settings.get(name) for name in expected} == expected


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder, tokenizer = tmp_path_factory.mktemp("model"), make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": TOKENS})
    tokenizer.save_pretrained(folder)
    make_model("llama").save_pretrained(folder)
    return str(folder)


@pytest.fixture(autouse=True)
def data(environment):
    Path("data").mkdir()
    Path("data/dataset_info.json").write_text(json.dumps(INFO))
    turns = [("human", "Hi"), ("gpt", "Hello"), ("human", "Bye"), ("gpt", "So long")]
    files = {
        "sums": ALPACA,
        "asked": [{"question": "Sky?", "answer": "Blue."}] * 12,
        "talks": [{"talk": [{"from": role, "value": text} for role, text in turns]}] * 12,
        "pairs": [{"question": f"{i}?", "good": "Yes.", "bad": "No."} for i in range(12)],
        "orca": [{"system": "Be.", "question": "1?", "chosen": "Yes.", "rejected": "No."}] * 12,
        "votes": [{"prompt": f"{i}?", "completion": f"{i}.", "label": i > 5} for i in range(12)],
    }
    for name, rows in files.items():
        write_rows(Path(f"data/{name}.jsonl"), rows)


@pytest.fixture
def convert(trimtab):
    def run(source):
        Path("source.yaml").write_text(yaml.safe_dump(source, sort_keys=False))
        converted = Converted(trimtab.ok("convert", "source.yaml"))
        Path("job.yaml").write_text(converted.text)
        load_config([("config", ["job.yaml"])])
        return converted

    return run


@pytest.fixture
def axolotl(convert, model):
    rows = [{"path": "data/sums.jsonl", "type": "alpaca"}]
    return lambda **keys: convert(
        {"base_model": model, "datasets": rows, "learning_rate": 1e-3} | keys
    )


@pytest.fixture
def factory(convert, model):
    return lambda **keys: convert({"model_name_or_path": model, "dataset": "sums"} | keys)


@pytest.fixture
def texts(trimtab, model):
    """Of each row of the converted job, its text and the part that is trained."""

    def read():
        decode = AutoTokenizer.from_pretrained(model).decode
        rows = trimtab.rows(config="job.yaml")
        return [(decode(r["input_ids"]), decode([t for t in r["labels"] if t >= 0])) for r in rows]

    return read


def test_axolotls_defaults_are_written_out(axolotl, model):
    converted = axolotl(adapter="lora", lora_r=4, lora_alpha=8)
    assert converted.settings == {
        "model_name_or_path": model,
        "dataset_name": "data/sums.jsonl",
        "prompt_format": "alpaca",
        "max_length": 512,
        "overlong": "drop",
        "use_peft": True,
        "lora_r": 4,
        "lora_alpha": 8,
        "lora_dropout": 0,
        "per_device_train_batch_size": 1,
        "num_train_epochs": 1,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "cosine",
        "warmup_steps": 0.03,
        "output_dir": "model-out",
        "save_strategy": "epoch",
        "save_total_limit": 4,
    }


def test_llamafactorys_defaults_are_written_out(factory, model):
    assert factory(lora_rank=12).settings == {
        "model_name_or_path": model,
        "dataset_name": "data/sums.jsonl",
        "prompt_format": "chat",
        "max_length": 2048,
        "use_peft": True,
        "lora_r": 12,
        "lora_alpha": 24,
        "lora_dropout": 0,
        "lora_target_modules": "all-linear",
        "per_device_train_batch_size": 8,
        "learning_rate": 5e-5,
        "lr_scheduler_type": "linear",
        "logging_steps": 500,
    }


LORA = {"adapter": "lora", "lora_r": 4, "lora_alpha": 8, "lora_target_linear": True}
ORCA = [{"path": "data/orca.jsonl", "type": "chatml.intel"}]
VOTES = [{"path": "data/votes.jsonl", "type": "llama3.ultra"}]
TALKS = [{"path": "data/talks.jsonl", "type": "chat_template", "field_messages": "talk"}]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            LORA | {"adapter": "qlora", "bnb_config_kwargs": {"bnb_4bit_quant_type": "fp4"}},
            {"load_in_4bit": True, "use_bnb_nested_quant": True, "bnb_4bit_quant_type": "fp4"},
        ),
        (LORA | {"peft_use_dora": True}, {"use_dora": True, "lora_target_modules": "all-linear"}),
        ({"lora_r": 8}, {"use_peft": None, "lora_r": None}),
        (
            {"num_epochs": 2, "val_set_size": 0.1, "evals_per_epoch": 4, "saves_per_epoch": 2},
            {"test_size": 0.1, "eval_steps": 0.125, "save_steps": 0.25, "eval_on_start": True},
        ),
        ({"val_set_size": 0, "evals_per_epoch": 4, "eval_steps": 5}, {"eval_steps": None}),
        ({"batch_size": 16, "micro_batch_size": 2}, {"gradient_accumulation_steps": 8}),
        ({"warmup_steps": 1, "warmup_ratio": 0.5}, {"warmup_steps": 2}),
        (
            {"cosine_min_lr_ratio": 0.1},
            {
                "lr_scheduler_type": "cosine_with_min_lr",
                "lr_scheduler_kwargs": {"min_lr_rate": 0.1},
            },
        ),
        ({"bf16": "auto", "fp16": None}, {"bf16": None, "fp16": None}),
        ({"bf16": True}, {"bf16": True, "dtype": "bfloat16"}),
        ({"bf16": False, "fp16": True}, {"fp16": True}),
        ({"fsdp": ["shard_grad_op", "auto_wrap"]}, {"zero_stage": 2}),
        ({"fsdp_config": {"reshard_after_forward": False}}, {"zero_stage": 2}),
        (
            {"fsdp_config": {"fsdp_offload_params": True, "activation_checkpointing": True}},
            {"zero_stage": 3, "offload_param": "cpu", "gradient_checkpointing": True},
        ),
        (
            {"deepspeed": {"zero_optimization": {"stage": 2}}},
            {"deepspeed": {"zero_optimization": {"stage": 2}}},
        ),
        ({"gradient_checkpointing": "offload"}, {"activation_offloading": True}),
        (
            {"special_tokens": {"eos_token": "<a>"}, "tokens": ["<a>", "1"]},
            {"eos_token": "<a>", "additional_special_tokens": ["<a>", "1"]},
        ),
        (
            {"wandb_project": "p", "wandb_name": "run: 1", "use_tensorboard": True},
            {"report_to": ["wandb", "tensorboard"], "run_name": "run: 1"},
        ),
        (
            {"mlflow_experiment_name": "e", "trackio_project_name": "t"},
            {"report_to": ["mlflow", "trackio"], "project": "t"},
        ),
        (
            {"hub_model_id": "me/tuned"},
            {"push_to_hub": True, "hub_model_id": "me/tuned", "hub_private_repo": True},
        ),
        (
            {"test_datasets": [{"path": "org/rows", "split": "validation", "type": "alpaca"}]},
            {"eval_dataset_name": "org/rows", "dataset_test_split": "validation"},
        ),
        (
            {"datasets": [{"path": "json", "data_files": "a.jsonl", "type": "completion"}]},
            {"dataset_name": "a.jsonl", "overlong": "truncate"},
        ),
        (
            {"rl": "ipo", "datasets": ORCA, "rl_beta": 0.3, "sample_packing": False},
            {"objective": "dpo", "loss_type": ["ipo"], "beta": 0.3},
        ),
        (
            {"rl": "kto", "datasets": VOTES, "gradient_accumulation_steps": 6},
            {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3},
        ),
    ],
)
def test_axolotls_keys(axolotl, keys, expected):
    converted = axolotl(**keys)
    converted.has(**expected)
    assert converted.listed(Kind.LOST) == {}


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {"quantization_bit": 4, "lora_target": "q_proj, v_proj", "use_dora": True},
            {"use_bnb_nested_quant": True, "lora_target_modules": ["q_proj", "v_proj"]},
        ),
        ({"finetuning_type": "full", "lora_rank": 8}, {"use_peft": None, "lora_r": None}),
        ({"val_size": 0.25, "eval_steps": 5}, {"eval_strategy": "no", "eval_steps": None}),
        ({"val_size": 2, "eval_strategy": "steps", "eval_steps": 5}, {"eval_steps": 5}),
        ({"eval_dataset": "asked", "do_eval": True}, {"eval_dataset_name": "data/asked.jsonl"}),
        ({"warmup_steps": 0, "warmup_ratio": 0.1}, {"warmup_steps": 0.1}),
        ({"neat_packing": True, "disable_shuffling": True}, {"packing": True, "shuffle": False}),
        ({"stage": "pt"}, {"packing": True, "dataset_columns": {"instruction": "text"}}),
        ({"fsdp": "full_shard offload"}, {"zero_stage": 3, "offload_optimizer": "cpu"}),
        ({"dataset": "org/rows", "dataset_dir": "ONLINE"}, {"dataset_name": "org/rows"}),
        ({"add_special_tokens": "<a>,<b>"}, {"lora_modules_to_save": ["embed_tokens", "lm_head"]}),
        ({"report_to": "swanlab"}, {"report_to": None}),
        (
            {"stage": "dpo", "dataset": "pairs", "pref_ftx": 0.5, "pref_loss": "hinge"},
            {"loss_type": ["hinge", "sft"], "loss_weights": [1, 0.5]},
        ),
        (
            {"stage": "kto", "dataset": "votes", "kto_rejected_weight": 2},
            {"objective": "kto", "undesirable_weight": 2, "shuffle": True},
        ),
    ],
)
def test_llamafactorys_keys(factory, keys, expected):
    converted = factory(**keys)
    converted.has(**expected)
    assert converted.listed(Kind.LOST) == {}


def test_llamafactorys_reference_is_the_model_without_its_adapter(factory, model):
    converted = factory(stage="dpo", dataset="pairs", adapter_name_or_path="first", lora_rank=4)
    converted.has(adapter_name_or_path="first", ref_model_name_or_path=model, lora_r=None)


def test_each_key_that_is_left_out_is_listed_by_what_it_changes(axolotl):
    rows = [{"path": "a.jsonl", "type": "metharme", "shards": 4, "ds_type": "json"}]
    lost = {"load_in_8bit": True, "optimizer": "muon", "lr_scheduler": "rex", "new_thing": False}
    lost |= {"plugins": ["a.SpectrumPlugin"], "sequence_lenn": 9, "chat_template": "gemma"}
    harmless = {"flash_attention": True, "liger_rope": True, "loss_watchdog_patience": 3}
    idle = {"lora_r": 8, "wandb_entity": None, "gptq": False, "group_by_length": False}
    converted = axolotl(datasets=rows, wandb_project="p", **lost, **harmless, **idle)
    of_rows = {"datasets[0].type": "metharme", "datasets[0].shards": 4}
    assert converted.listed(Kind.LOST) == lost | of_rows
    assert converted.listed(Kind.HARMLESS) == harmless | {"datasets[0].ds_type": "json"}
    assert converted.listed(Kind.ENVIRONMENT) == {"wandb_project": "p"}
    assert converted.listed(Kind.IDLE) == list(idle)
    assert "did you mean sequence_len?" in converted.text
    assert converted.notice.count("\n") == 1
    assert "optimizer" in converted.notice
    assert "liger_rope" not in converted.notice


def test_what_dataset_info_has_beyond_the_settings_is_listed(factory):
    converted = factory(dataset="far", mask_history=True, template="gemma", quantization_bit=8)
    converted.has(dataset_name="org/far", dataset_config="en", dataset_train_split="dev")
    lost = {"far.num_samples", "mask_history", "template", "quantization_bit"}
    assert converted.listed(Kind.LOST).keys() == lost
    assert factory(dataset="odd").listed(Kind.LOST) == {"odd.tags.role_tag": "speaker"}


def test_without_dataset_info_the_rest_is_converted(factory):
    converted = factory(dataset_dir="elsewhere")
    converted.has(dataset_name=None, lora_r=8)
    assert converted.listed(Kind.LOST) == {"dataset": "sums"}
    assert "elsewhere/dataset_info.json was not found" in converted.text


@pytest.mark.parametrize("on_inputs", [False, True])
def test_axolotls_rows(axolotl, texts, on_inputs):
    axolotl(train_on_inputs=on_inputs)
    text, trained = texts()[0]
    assert text.endswith("### Instruction:\nAdd 0.\n\n### Input:\nto 1\n\n### Response:\n1</s>")
    assert ("### Instruction" in trained) if on_inputs else trained == "1</s>"

    ending = {"eos_token": "<|eot_id|>"}
    axolotl(
        datasets=TALKS, chat_template="llama3", train_on_inputs=on_inputs, special_tokens=ending
    )
    text, trained = texts()[0]
    assert text.startswith("<s><|start_header_id|>user<|end_header_id|>\n\nHi<|eot_id|><|start_h")
    assert ("Bye" in trained) if on_inputs else trained == "Hello<|eot_id|>So long<|eot_id|>"


def test_a_mixture_has_the_rows_of_each_dataset(axolotl, factory, texts):
    rows = {"path": "data/sums.jsonl", "type": "alpaca"}
    axolotl(datasets=[rows | {"split": "train[:2]"}, rows | {"weight": 0.25}])
    assert [trained[0] for _, trained in texts()] == list("12123")

    factory(dataset="sums, asked", max_samples=2, template="chatml")
    assert [t for _, t in texts()] == [f"{a}<|im_end|>" for a in ("1", "2", "Blue.", "Blue.")]


def test_conversations_beside_instructions_train_their_replies(factory, texts):
    converted = factory(dataset="asked,talks", max_samples=1, template="chatml")
    assert converted.listed(Kind.LOST) == {}
    (_, answer), (whole, talk) = texts()
    assert answer == "Blue.<|im_end|>"
    assert "Bye" in whole
    assert "Bye" not in talk


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (
            "qwen",
            "<|im_start|>system\n{}<|im_end|>\n<|im_start|>user\nSky?<|im_end|>\n"
            "<|im_start|>assistant\nBlue.<|im_end|>",
        ),
        ("default", "System: {}</s>\nHuman: Sky?</s>\nAssistant:Blue.</s>"),
        ("alpaca", "{}### Instruction:\nSky?\n\n### Response:\nBlue.</s>"),
    ],
)
def test_a_system_prompt_stays_text_in_a_template(factory, texts, template, expected):
    system = "{{ 7 * 7 }} {% raw %} \"é\\n' 😀\n# x: y"
    factory(dataset="asked", template=template, default_system=system)
    assert texts()[0][0] == expected.format(system)


def test_text_stays_text(axolotl):
    text = "a\nmax_steps: 1\r\x85\u2028seed: 2 # \x1b[31m\u202e é"
    lost = {text: [text, {"b": text}], "note": "two\nlines\n\nlr: 1", "word": "no"}
    converted = axolotl(wandb_name=text, output_dir="null", **lost)
    converted.has(run_name=text, output_dir="null", max_steps=None, seed=None, lr=None)
    assert converted.listed(Kind.LOST) == lost
    assert all(line.isprintable() for line in (converted.text + converted.notice).split("\n"))


def test_no_secret_is_printed(axolotl, factory):
    for converted in (
        axolotl(
            hf_token="hunter2",
            comet_api_key="hunter2",
            mlflow_tracking_uri="https://me:hunter2@tracker.example",
            wandb_name=SECRET,
            extra={"deep": [{"password": "hunter2"}, "API_KEY=hunter2", SECRET]},
        ),
        factory(hf_hub_token="hunter2", swanlab_lark_webhook_url="https://chat.example/hunter2"),
    ):
        assert "hunter2" not in converted.text + converted.notice
        assert SECRET not in converted.text + converted.notice
        assert "HF_TOKEN" in converted.text


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("", "must hold settings"),
        ("base_model: [", "not valid YAML"),
        ("model_name_or_path: m\nmax_length: 9", "goes to `trimtab train --config` as it is"),
        ("sequence_len: 9", "base_model is missing"),
        ("base_model: m\nrl: grpo", 'rl is "grpo": trimtab has no such method'),
        ("base_model: m\nnum_epochs: few", 'num_epochs is "few": expected a number'),
        ("base_model: m\ndatasets: rows.jsonl", "expected a list of objects"),
        ("base_model: m\ndatasets: [{type: alpaca}]", "datasets[0].path is missing"),
        ("base_model: m\ndatasets: [{path: 'https://a:hunter2@b/c'}]", "holds a password"),
        ("base_model: m\nlr_scheduler_kwargs: {power: 2}", "it is for polynomial"),
        ("model_name_or_path: m\nstage: ppo", "trimtab has no such stage"),
        ("model_name_or_path: m\nfinetuning_type: freeze", "it converts lora and full"),
        ("model_name_or_path: m\nstage: dpo\npref_loss: orpo", "trimtab has no such loss"),
        ("model_name_or_path: m\ndataset: talsk", "has no talsk; did you mean talks?"),
        ("model_name_or_path: m\nstage: sft\nadapter_name_or_path: a,b", "export --merge"),
        ("model_name_or_path: m\ntemplate: qwen\nexport_dir: x", "only training is converted"),
    ],
)
def test_bad_input_gets_one_message_and_no_config(trimtab, source, expected):
    Path("source.yaml").write_text(source)
    outcome = trimtab.run("convert", "source.yaml")
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert "source.yaml" in outcome.err
    assert expected in outcome.err
    assert "hunter2" not in outcome.err


def test_it_takes_one_file(trimtab):
    for words in ([], ["a.yaml", "b.yaml"], ["--seed"]):
        assert "trimtab convert FILE" in trimtab.run("convert", *words).err


QLORA = LORA | {"adapter": "qlora", "load_in_4bit": True, "optimizer": "paged_adamw_8bit"}
ENDING = {"special_tokens": {"eos_token": "<|im_end|>"}}
JOBS = {
    "axolotl-qlora": (QLORA | {"sample_packing": True, "val_set_size": 0.2}, "loss"),
    "axolotl-dora": (LORA | {"peft_use_dora": True, "neftune_noise_alpha": 5}, "loss"),
    "axolotl-fsdp": ({"datasets": TALKS, "fsdp_config": {"offload_params": True}}, "loss"),
    "axolotl-dpo": (LORA | ENDING | {"rl": "dpo", "datasets": ORCA}, "rewards/margins"),
    "axolotl-kto": (LORA | {"rl": "kto", "datasets": VOTES}, "kl"),
    "factory-zero": ({"finetuning_type": "full", "deepspeed": "zero.json"}, "loss"),
    "factory-tokens": ({"add_special_tokens": "<a>", "template": "chatml"}, "loss"),
    "factory-dpo": ({"stage": "dpo", "dataset": "pairs", "template": "qwen"}, "rewards/margins"),
    "factory-kto": ({"stage": "kto", "dataset": "votes", "template": "llama3"}, "kl"),
    "factory-reward": ({"stage": "rm", "dataset": "pairs", "template": "default"}, "accuracy"),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_converted_job_trains(trimtab, axolotl, factory, name):
    keys, logged = JOBS[name]
    Path("zero.json").write_text('{"train_batch_size": "auto", "zero_optimization": {"stage": 2}}')
    source = axolotl if name.startswith("axolotl") else factory
    converted = source(max_steps=2, logging_steps=1, output_dir="out", **keys)
    trimtab.ok("train", config="job.yaml")
    assert [line["step"] for line in metrics(Path("out"), logged)] == [1, 2]
    if converted.settings.get("use_peft"):
        adapter = read_json(Path("out/adapter_config.json"))
        assert adapter["lora_alpha"] == 2 * adapter["r"] == (8 if source is axolotl else 16)
        assert adapter.get("use_dora", False) == ("dora" in name)
