"""What scripts that were written for TRL ask of the configs and the trainers."""

import dataclasses
import pickle
import subprocess
import sys
from dataclasses import dataclass, field

import pytest
import torch
import trl
import yaml
from datasets import Dataset
from peft import LoraConfig, PeftModel
from transformers import (
    AutoModelForCausalLM,
    BitsAndBytesConfig,
    HfArgumentParser,
    TrainingArguments,
)

import trimtab
from preferences import pairs
from support import column, make_model, make_tokenizer, read_json, weights_of, write_rows
from trimtab import DPOConfig, DPOTrainer, InputError, SFTConfig, SFTTrainer
from trimtab.api.arguments import as_config
from trimtab.settings.entries import is_known

KINDS = ["SFTConfig", "DPOConfig", "KTOConfig", "RewardConfig"]
TEXTS = [{"text": f"the sky is {'blue and ' * count}green"} for count in range(8)]


def chosen(args):
    return {entry.key: entry.value for entry in args.entries() if entry.key != "objective"}


@pytest.mark.parametrize("name", KINDS)
def test_a_config_has_trls_fields_and_defaults(name):
    ours, theirs = getattr(trimtab, name), getattr(trl, name)
    # These are left to the machine, or are filled in later.
    others = {"bf16", "activation_offloading", "gradient_checkpointing", "activation_checkpointing"}
    others |= {"output_dir", "optim", "use_cache", "report_to", "include_for_metrics", "loss_type"}
    others |= {"metric_for_best_model", "greater_is_better", "pad_to_multiple_of"}
    config, expected = ours(), theirs(use_cpu=True)
    for own in dataclasses.fields(theirs):
        assert own.name in ours.__dataclass_fields__
        assert is_known(own.name)
        assert getattr(config, own.name) == own.default or own.name in others, own.name
    assert config.report_to == expected.report_to
    assert config.loss_type == getattr(expected, "loss_type", None)
    assert chosen(as_config(expected, ours, {})) == {
        **{"use_cpu": True, "bf16": True, "eval_strategy": "no", "report_to": []}
    }


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("parser", [HfArgumentParser, trl.TrlParser])
def test_parsers_take_a_config_beside_trls_dataclasses(name, parser):
    kinds = (trl.ScriptArguments, getattr(trimtab, name), trimtab.ModelConfig)
    parser = parser((*kinds, trl.DatasetMixtureConfig))
    assert chosen(parser.parse_args_into_dataclasses([])[1]) == {}
    line = "--lora_r 4 --bf16 --zero_stage 0 --learning_rate 0.5 --report_to wandb --eval_steps 3"
    more = ["--lr_scheduler_kwargs", '{"power": 2}', "--trimtab_settings", '{"max_samples": 5}']
    more += ["--torch_dtype", "bfloat16"]
    _, args, model, _ = parser.parse_args_into_dataclasses([*line.split(), *more])
    assert (model.lora_r, model.dtype, model.trust_remote_code) == (4, "bfloat16", False)
    assert chosen(args) == {
        **{"bf16": True, "zero_stage": 0, "learning_rate": 0.5, "report_to": ["wandb"]},
        **{"eval_steps": 3, "eval_strategy": "no", "lr_scheduler_kwargs": {"power": 2}},
        "max_samples": 5,
    }
    assert "The peak learning rate" in parser.format_help()


@dataclass
class Recipe(DPOConfig):
    chat_template: str | None = field(default=None, metadata={"help": "The script applies it."})
    max_samples: int = 3
    beta: float = 0.3

    def __post_init__(self):
        self.seed += 1
        super().__post_init__()
        self.note = "the script's own"


def test_a_subclass_adds_fields_of_its_own(tmp_path):
    (tmp_path / "job.yaml").write_text("chat_template: mine\nwarmup_ratio: 0.1\nmax_length: null\n")
    (args,) = trl.TrlParser(Recipe).parse_args_and_config(["--config", str(tmp_path / "job.yaml")])
    assert chosen(args) == {"beta": 0.3, "seed": 43, "warmup_ratio": 0.1, "max_length": None}
    args.lora_r = 4
    for again in (args, dataclasses.replace(args), pickle.loads(pickle.dumps(args))):
        assert (again.chat_template, again.max_samples, again.lora_r) == ("mine", 3, 4)
        assert (again.warmup_steps, again.learning_rate, again.note) == (0.1, 1e-6, args.note)
    assert as_config(args, DPOConfig, {}).max_samples is None
    with pytest.raises(InputError, match="Recipe's learning_rate is -1"):
        Recipe(learning_rate=-1)


def test_what_cannot_change_the_result_is_accepted():
    method = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    args = SFTConfig(
        auto_find_batch_size=True,
        optim="paged_adamw_32bit",
        overwrite_output_dir=True,
        model_init_kwargs={"device_map": "auto", "quantization_config": method},
    )
    assert (args.load_in_4bit, args.use_bnb_nested_quant) == (True, True)
    assert args.bnb_4bit_quant_type == "fp4"
    for refused in ({"optim_args": "a=1"}, {"accelerator_config": {"split_batches": True}}):
        with pytest.raises(InputError, match="cannot be"):
            SFTConfig(**refused)
    with pytest.raises(InputError, match=r"trimtab\.DPOConfig"):
        as_config(trl.SFTConfig(use_cpu=True), DPOConfig, {})


def test_importing_needs_neither_torch_nor_trl():
    script = (
        "import sys; sys.modules['trl'] = None\n"
        "from trimtab import SFTConfig, SFTTrainer, cli\n"
        "SFTConfig().get_process_log_level()\n"
        "assert not {'torch', 'transformers', 'huggingface_hub'} & sys.modules.keys()\n"
        "from trimtab import TrlParser"
    )
    found = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert found.stderr.endswith("trimtab takes TrlParser from TRL; run `pip install trl`\n")
    assert all(getattr(trimtab, name) is getattr(trl, name) for name in trimtab._OF_TRL)


def recipe_script(library, words):
    """With a parser, a mixture and the attributes that such scripts touch."""
    kinds = (library.SFTConfig, library.ModelConfig, library.DatasetMixtureConfig)
    args, model, mixture = library.TrlParser(kinds).parse_args_and_config(words)
    args.model_init_kwargs = {"revision": model.model_revision, "dtype": model.dtype}
    with args.main_process_first(desc="rows"):
        rows = library.get_dataset(mixture)
    trainer = library.SFTTrainer(
        model.model_name_or_path,
        args,
        train_dataset=rows["train"],
        eval_dataset={"first": rows["train"].take(2), "all": rows["train"]},
        peft_config=library.get_peft_config(model),
        quantization_config=library.get_quantization_config(model),
    )
    early = trainer.model
    numbers = [sum(p.numel() for p in early.parameters()), trainer.processing_class.eos_token_id]
    numbers.append(trainer.train(resume_from_checkpoint=args.resume_from_checkpoint).training_loss)
    found = trainer.evaluate()
    trainer.accelerator.wait_for_everyone()
    assert trainer.accelerator.is_main_process
    assert trainer.accelerator.unwrap_model(trainer.model) is early
    trainer.create_model_card(dataset_name="some/rows", tags=["mine"])
    trainer.end()
    return [*numbers, found["eval_first_loss"], found["eval_all_loss"]], early


@pytest.mark.long
def test_a_recipe_moves_over_by_its_import(models, tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    files = [str(write_rows(tmp_path / f"{i}.jsonl", TEXTS[i::2])) for i in range(2)]
    recipe = {
        **{"model_name_or_path": str(models["llama"]), "use_cpu": True, "bf16": False},
        **{"train_sampling_strategy": "sequential", "per_device_train_batch_size": 4},
        **{"max_steps": 2, "learning_rate": "1e-3", "save_strategy": "no", "report_to": "none"},
        "datasets": [{"path": "json", "data_files": file} for file in files],
    }
    (tmp_path / "job.yaml").write_text(yaml.safe_dump(recipe))
    words = ["--config", str(tmp_path / "job.yaml"), "--output_dir"]
    expected, _ = recipe_script(trl, [*words, str(tmp_path / "trl")])
    numbers, model = recipe_script(trimtab, [*words, str(tmp_path / "out")])
    assert numbers == pytest.approx(expected, rel=1e-5)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), atol=0, rtol=0)
    assert "some/rows" in (tmp_path / "out" / "README.md").read_text()


def test_a_notebook_for_earlier_trl(trimtab, models, tmp_path):
    """It has Transformers' arguments, gives the trainer settings, and looks at the adapter."""
    words = [{"words": row["text"]} for row in TEXTS]
    model = AutoModelForCausalLM.from_pretrained(models["llama"])
    args = TrainingArguments(str(tmp_path / "out"), max_steps=5, use_cpu=True)
    trainer = SFTTrainer(
        model=model,
        args=args,
        train_dataset=[Dataset.from_list(words[:3]), words[3:]],
        tokenizer=make_tokenizer(),
        dataset_text_field="words",
        max_seq_length=9,
        peft_config=LoraConfig(r=2, lora_alpha=4),
    )
    early = trainer.model
    assert early.get_nb_trainable_parameters()[0] == 3 * 2 * (72 + 120 + 72 + 40)
    args.max_steps = 2
    trainer.train()
    same = trimtab.train(
        {"model_name_or_path": models["llama"], "output_dir": tmp_path / "same", "max_steps": 2},
        dataset_name=write_rows(tmp_path / "rows.jsonl", TEXTS),
        **{"use_peft": True, "lora_r": 2, "lora_alpha": 4, "lora_dropout": 0},
        **{"max_length": 9, "learning_rate": 5e-5},
    )
    assert weights_of(tmp_path / "out") == weights_of(same)
    expected = PeftModel.from_pretrained(
        AutoModelForCausalLM.from_pretrained(models["llama"]), same
    )
    ids = torch.arange(3, 20)[None]
    assert early.eval()(ids).logits.equal(expected(ids).logits)


@pytest.mark.parametrize("change", [torch.nn.init.ones_, lambda p: p.requires_grad_(False)])
def test_a_change_to_the_early_model_is_not_lost_silently(models, change):
    trainer = SFTTrainer(models["llama"], train_dataset=TEXTS)
    change(trainer.model.model.norm.weight)
    with pytest.raises(InputError, match=r"model\.norm\.weight was changed"):
        trainer.train()


@pytest.mark.slow
def test_trls_own_config_and_a_chat_format(tmp_path):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = None
    model = make_model("llama", vocab_size=len(tokenizer))
    model, tokenizer = trimtab.setup_chat_format(model, tokenizer)
    rows = pairs(4, chats=True)
    text = tokenizer.apply_chat_template(rows[0]["prompt"], None, None, None, True, tokenize=False)
    words = rows[0]["prompt"][0]["content"]
    assert text == f"<|im_start|>user\n{words}<|im_end|>\n<|im_start|>assistant\n"
    args = trl.DPOConfig(str(tmp_path), use_cpu=True, beta=0.3, max_steps=1, logging_steps=1)
    DPOTrainer(model, args=args, train_dataset=rows, processing_class=tokenizer).train()
    used = read_json(tmp_path / "training_config.json")
    assert (used["beta"], used["bf16"], used["learning_rate"]) == (0.3, True, 1e-6)
    assert column(tmp_path, "loss") == pytest.approx([torch.tensor(2.0).log().item()], rel=1e-5)


WAITING = """
import os, pathlib, sys, time
from trimtab import SFTConfig

args, path = SFTConfig(), pathlib.Path(sys.argv[1])
with args.main_process_first():
    time.sleep(1 - args.process_index)
    with path.open("a") as file:
        file.write(f"{args.process_index}/{args.world_size} ")
"""


@pytest.mark.slow
def test_the_main_process_goes_first_under_torchrun(tmp_path):
    (tmp_path / "script.py").write_text(WAITING)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    subprocess.run([*command, tmp_path / "script.py", tmp_path / "order"], check=True, timeout=300)
    assert (tmp_path / "order").read_text() == "0/2 1/2 "
