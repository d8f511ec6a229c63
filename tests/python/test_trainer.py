"""SFTTrainer and SFTConfig."""

import copy
import dataclasses
import json
import shutil
import subprocess
import sys

import psutil
import pytest
import torch
from datasets import Dataset
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    EarlyStoppingCallback,
    IntervalStrategy,
    TrainerCallback,
)

import trimtab
from support import column, edit_json, make_model, make_tokenizer, read_json, weights_of
from trimtab import InputError, SFTConfig, SFTTrainer, TrimtabError

# Model-written.
FACTS = [
    {"question": f"is the {thing} {colour}?", "answer": f"it is {'not ' * (i % 3)}{colour}"}
    for i, (thing, colour) in enumerate(
        (thing, colour)
        for thing in ("sky", "sea", "old boat")
        for colour in ("blue", "green", "red")
    )
]


class Recorder(TrainerCallback):
    def __init__(self):
        self.heard = []

    def __getattribute__(self, name):
        events = ("train_begin", "epoch_begin", "step_begin", "step_end", "evaluate", "save")
        if name.removeprefix("on_") not in (*events, "epoch_end", "train_end"):
            return super().__getattribute__(name)
        return lambda args, state, control, **_: self.heard.append((name, state.global_step))


def plain_script(library, model, tokenizer, output):
    """As a user of TRL writes it. The rows are in file order, since the two shuffle differently."""
    recorder = Recorder()
    trainer = library.SFTTrainer(
        model,
        args=library.SFTConfig(
            output,
            use_cpu=True,
            bf16=False,
            train_sampling_strategy="sequential",
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            num_train_epochs=2,
            learning_rate=3e-3,
            lr_scheduler_type="cosine",
            warmup_steps=1,
            max_length=None,
            logging_steps=1,
            eval_strategy="steps",
            eval_steps=3,
            save_steps=3,
            report_to="none",
            dataloader_pin_memory=False,
        ),
        train_dataset=Dataset.from_list(FACTS[:7]),
        eval_dataset=Dataset.from_list(FACTS[7:]),
        processing_class=tokenizer,
        formatting_func=lambda row: f"Q: {row['question']} <mark> {row['answer']}",
        callbacks=[recorder],
    )
    result = trainer.train()
    history = trainer.state.log_history
    numbers = [line[key] for key in ("loss", "eval_loss") for line in history if key in line]
    numbers += [result.training_loss, result.global_step]
    if not isinstance(model, str):  # a whole model is evaluated in the test under torchrun
        numbers.append(trainer.evaluate()["eval_loss"])
    trainer.save_model(f"{output}-copy")
    trainer.log_metrics("train", result.metrics)
    trainer.save_metrics("train", result.metrics)
    trainer.save_state()
    assert read_json(f"{output}/train_results.json")["train_loss"] == result.training_loss
    assert read_json(f"{output}/trainer_state.json")["global_step"] == 4
    assert "<mark>" in trainer.processing_class.get_vocab()
    return numbers, recorder.heard, trainer.model


@pytest.mark.long
@pytest.mark.parametrize("lora", [False, True], ids=["by name", "a loaded PEFT model"])
def test_a_trl_script_moves_over_by_its_import(models, tmp_path, lora):
    import trl

    tokenizer = make_tokenizer()
    tokenizer.add_tokens(["<mark>"])  # which the model's own lacks
    model = str(models["llama"])
    if lora:
        loaded = AutoModelForCausalLM.from_pretrained(model)
        with torch.no_grad():
            loaded.model.norm.weight *= 2  # so the folder cannot stand in for it
        model = get_peft_model(loaded, LoraConfig(r=4, task_type="CAUSAL_LM"))
    expected, their_events, theirs = plain_script(
        trl, copy.deepcopy(model), tokenizer, str(tmp_path / "trl")
    )
    numbers, events, ours = plain_script(trimtab, model, tokenizer, str(tmp_path / "out"))

    assert len(numbers) == 8 + lora
    print(
        "largest relative gap:", max(abs(a / b - 1) for a, b in zip(numbers, expected, strict=True))
    )
    assert numbers == pytest.approx(expected, rel=1e-5)
    assert events == their_events
    assert (ours is model) == lora
    ids = torch.arange(3, 40)[None]
    torch.testing.assert_close(
        ours.eval()(ids).logits, theirs.eval()(ids).logits, atol=1e-3, rtol=0
    )
    assert weights_of(tmp_path / "out-copy") == weights_of(tmp_path / "out")
    assert "<mark>" in AutoTokenizer.from_pretrained(tmp_path / "out-copy").get_vocab()
    if lora:
        saved = read_json(tmp_path / "out-copy" / "adapter_config.json")
        assert saved["base_model_name_or_path"] == str(models["llama"])


@pytest.mark.long
def test_lora_options_and_added_tokens_reach_the_scripts_model(tmp_path):
    tokenizer = make_tokenizer()
    make_model("qwen2", vocab_size=len(tokenizer)).save_pretrained(tmp_path / "model")
    ids = [5, len(tokenizer), 6, len(tokenizer), 7]
    trainer = SFTTrainer(
        tmp_path / "model",
        SFTConfig(tmp_path / "out", additional_special_tokens=["<new>"], learning_rate=1e-2),
        train_dataset=[{"input_ids": ids}],
        eval_dataset=[{"input_ids": ids}],
        processing_class=tokenizer,
        peft_config=LoraConfig(r=2, bias="all", modules_to_save=["norm"]),
    )
    first = trainer.train().training_loss
    loss = trainer.model.eval()(torch.tensor([ids]), labels=torch.tensor([ids])).loss.item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < first


def test_a_loaded_model_and_the_one_that_it_came_from(trimtab, job, rows, tmp_path):
    """The folder's config is spelled as Transformers 4 did, and the loaded one's is not."""
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    edit_json(base / "config.json", torch_dtype="float32", rope_scaling=None)
    model, out = AutoModelForCausalLM.from_pretrained(base), job["output_dir"]
    trainer = SFTTrainer(model, SFTConfig(out, max_steps=1), peft_config=LoraConfig())
    trainer.train_dataset = rows
    trainer.train()
    trimtab.ok("export", out / "checkpoint-1", "--merge", output_dir=tmp_path / "merged")

    model = AutoModelForCausalLM.from_pretrained(base)
    model.resize_token_embeddings(400, mean_resizing=False)
    trainer = SFTTrainer(model, SFTConfig(tmp_path / "grown"), None, rows, peft_config=LoraConfig())
    with pytest.raises(InputError, match=r"resized from 331 to 400 words.*additional_special"):
        trainer.train()


def test_qlora_by_config_and_by_a_model_loaded_in_4_bits(tmp_path):
    """Rows hold whole blocks, since with AVX-512 bitsandbytes dequantises others wrongly."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    make_model("llama", head_dim=32, **sizes).save_pretrained(tmp_path / "model")
    method = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    loaded = AutoModelForCausalLM.from_pretrained(
        tmp_path / "model", device_map="cpu", quantization_config=method
    )
    ids = torch.arange(3, 40)[None]
    expected = loaded.train()(ids, labels=ids).loss.item()
    for name, model in {"named": tmp_path / "model", "loaded": loaded}.items():
        trainer = SFTTrainer(
            model,
            SFTConfig(tmp_path / name, max_steps=1),
            train_dataset=[{"input_ids": ids[0].tolist()}],
            peft_config=LoraConfig(r=2),
            quantization_config=method if name == "named" else None,
        )
        assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)


def test_early_stopping_on_two_ranks_ends_with_the_best(models, tmp_path):
    """Learning to follow 5 with 6 makes the held-out row ever less likely."""

    class Asker(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 1

    model = AutoModelForCausalLM.from_pretrained(models["qwen2"])
    trainer = SFTTrainer(
        model,
        SFTConfig(
            tmp_path,
            nproc_per_node=2,
            max_steps=50,
            learning_rate=1e-2,
            eval_strategy=IntervalStrategy.STEPS,
            eval_steps=4,
            save_strategy="no",
            load_best_model_at_end=True,
            metric_for_best_model="loss",
        ),
        train_dataset=[{"input_ids": [5, 6] * 4}] * 16,
        eval_dataset=[{"input_ids": [5, 7]}],
        peft_config=LoraConfig(r=4, use_rslora=True, target_modules=["lm_head", "up_proj"]),
        callbacks=[EarlyStoppingCallback(2), Asker],
    )
    assert trainer.train().global_step == 12
    best, *worse = column(tmp_path, "eval_loss")
    assert len(worse) == 2
    assert best < min(worse)
    assert {path.name for path in tmp_path.glob("checkpoint-*")} == {"checkpoint-1", "checkpoint-4"}
    assert trainer.state.best_model_checkpoint == str(tmp_path / "checkpoint-4")
    assert len(read_json(tmp_path / "plan.json")["ranks"]) == 2
    assert isinstance(trainer.model, PeftModel)
    assert trainer.model.peft_config["default"].use_rslora
    ids = torch.tensor([[5, 7]])
    assert model(ids, labels=ids).loss.item() == pytest.approx(best, rel=1e-5)


def test_a_callbacks_error_is_raised_after_a_checkpoint(models, rows, tmp_path):
    class Faulty(TrainerCallback):
        broken = True

        def on_step_end(self, args, state, control, **_):
            control.should_evaluate = state.global_step == 1
            if state.global_step == 2 and self.broken:
                raise KeyError("of the script")

    faulty = Faulty()
    args = SFTConfig(tmp_path, max_steps=3, logging_steps=1, eval_steps=3)
    trainer = SFTTrainer(models["llama"], args, None, rows[:8], rows[8:10], callbacks=[faulty])
    with pytest.raises(KeyError, match=r"(?s)of the script.*step 2 is saved"):
        trainer.train()
    faulty.broken = False
    assert trainer.train(resume_from_checkpoint=True).global_step == 3
    history = trainer.state.log_history
    assert [line["step"] for line in history if "loss" in line] == [1, 2, 3]
    assert [line["step"] for line in history if "eval_loss" in line] == [1, 3]


def test_a_killed_rank_is_an_error_in_the_script(models, rows, tmp_path):
    others = set(psutil.Process().children())

    class Killer(TrainerCallback):
        def on_step_end(self, *_, **__):
            (rank,) = set(psutil.Process().children()) - others
            rank.kill()

    trainer = SFTTrainer(models["llama"], SFTConfig(tmp_path), None, rows, callbacks=[Killer()])
    with pytest.raises(TrimtabError, match=r"ended by signal 9 .*lack of memory"):
        trainer.train()


def test_the_plan_of_a_job_that_does_not_fit(models, rows, tmp_path):
    args = SFTConfig(tmp_path / "out", host_memory="100MiB", max_length=None)
    trainer = SFTTrainer(models["llama"], args, train_dataset=rows)
    plan = trainer.plan()
    assert (plan["fits"], plan["settings"]["micro_batch_tokens"]) == (False, 150)


UNDER_TORCHRUN = """
import json, os, sys
from trimtab import SFTConfig, SFTTrainer

class StopsOnOneRank:
    def on_step_end(self, args, state, control, **_):
        control.should_training_stop = state.global_step == 2 and not state.is_world_process_zero

model, rows, output = sys.argv[1:]
rows = [json.loads(line) for line in open(rows)]
args = SFTConfig(
    output, per_device_train_batch_size=2, max_steps=3, logging_steps=1, learning_rate=1e-3,
    save_steps=1, run_name=os.environ["RANK"],
)
trainer = SFTTrainer(model, args, train_dataset=rows, callbacks=[StopsOnOneRank()])
result = [trainer.train().global_step, trainer.evaluate(rows)["eval_loss"], "torch" in sys.modules]
json.dump(result, open(f"{output}-{os.environ['RANK']}.json", "w"))
"""


@pytest.mark.long
def test_a_script_under_torchrun(trimtab, job, tmp_path):
    (tmp_path / "script.py").write_text(UNDER_TORCHRUN)
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command += [tmp_path / "script.py", job["model_name_or_path"], job["dataset_name"]]
    subprocess.run([*command, tmp_path / "two"], check=True, timeout=300)

    alone = trimtab.train(job, save_steps=2)
    assert column(tmp_path / "two", "loss") == pytest.approx(column(alone, "loss")[:2], rel=1e-5)
    found = trimtab.ok("eval", alone / "checkpoint-2", "--json", dataset_name=job["dataset_name"])
    expected = [2, pytest.approx(json.loads(found.out)["eval_loss"], rel=1e-5), False]
    assert [read_json(tmp_path / f"two-{rank}.json") for rank in (0, 1)] == [expected] * 2


def test_settings_as_scripts_give_them():
    args = SFTConfig(
        "out",
        max_seq_length=64,
        device_memory="1GiB",
        model_init_kwargs={"torch_dtype": torch.bfloat16},
        lora_r=16,
    )
    assert (args.max_length, args.device_memory, args.dtype) == (64, 2**30, "bfloat16")
    args.max_length = 32
    changed = dataclasses.replace(args, seed=1)
    assert (changed.max_length, changed.seed) == (32, 1)
    assert changed.given == {"output_dir", "max_length", "device_memory", "dtype", "lora_r", "seed"}
    assert dataclasses.replace(args, device="cpu").given == args.given | {"device"}
    with pytest.raises(InputError, match="SFTConfig's learning_rat is not a setting; did you mean"):
        args.learning_rat = 1
    with pytest.raises(InputError, match="SFTConfig's optim is"):
        SFTConfig(optim="lion_8bit")
    with pytest.raises(InputError, match="cannot hold num_labels"):
        SFTConfig(model_init_kwargs={"num_labels": 2})


def partly_frozen():
    model = make_model("llama")
    model.model.norm.requires_grad_(False)
    return model


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"data_collator": list}, "data_collator.*response_template"),
        ({"compute_metrics": dict}, "compute_metrics.*eval_loss"),
        ({"num_of_sequences": 8}, "give it to SFTConfig"),
        ({"max_seq_length": 8, "args": SFTConfig(max_length=9)}, "the same setting"),
        ({"args": {}}, "trimtab.SFTConfig"),
        ({"peft_config": LoraConfig(init_lora_weights=False)}, "init_lora_weights"),
        ({"peft_config": LoraConfig(exclude_modules=["q_proj"])}, "lora_target_modules"),
        ({"peft_config": LoraConfig(task_type="SEQ_CLS")}, "task_type"),
        ({"peft_config": IA3Config()}, "give PEFT's LoraConfig"),
        ({"peft_config": LoraConfig(r=4), "args": SFTConfig(lora_r=8)}, "r is 4, but .* is 8"),
        ({"train_dataset": iter(FACTS)}, "set max_samples"),
        ({"train_dataset": None}, "give train_dataset"),
        ({"eval_dataset": {"text": ["a"]}}, "eval_dataset is a dict"),
        ({"eval_dataset": {"a": FACTS, "b": FACTS}, "eval_steps": 1}, "has the sets a, b"),
        ({"formatting_func": lambda row: [""]}, "row 1: formatting_func gave a list"),
        ({"args": SFTConfig(eval_steps=1)}, "give eval_dataset"),
        ({"model": partly_frozen}, "model.norm.weight is frozen"),
        ({"callbacks": [print]}, "give a TrainerCallback"),
    ],
)
def test_refusals(models, arguments, expected):
    arguments = {"model": models["llama"], "train_dataset": FACTS} | arguments
    if callable(arguments["model"]):
        arguments["model"] = arguments["model"]()
    with pytest.raises(InputError, match=expected):
        SFTTrainer(**arguments).train()


@pytest.mark.parametrize("method", ["compute_loss", "training_step"])
def test_an_override_is_refused(models, method):
    subclass = type("Mine", (SFTTrainer,), {method: lambda *_: 0})
    with pytest.raises(InputError, match=f"Mine.{method} would never be called.*completion_only"):
        subclass(models["llama"], train_dataset=FACTS)
