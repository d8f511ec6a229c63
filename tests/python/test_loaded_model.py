"""A model in the script's memory: its way to the ranks and back, and what it leaves behind."""

import copy
import signal
import subprocess
import sys
import tempfile

import pytest
import torch
from accelerate import cpu_offload
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from peft import LoraConfig, PeftModel, get_peft_model, prepare_model_for_kbit_training
from safetensors.torch import load_file
from torch.multiprocessing.reductions import StorageWeakRef
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

import reference
from support import CHAT_TEMPLATE, column, edit_json, make_model, make_tokenizer
from trimtab import InputError, SFTConfig, SFTTrainer, TrimtabError
from trimtab.api import driver, loaded_model, parking, trained_model
from trimtab.host import scratch

pytestmark = pytest.mark.filterwarnings("ignore")

STEPS = reference.SETTINGS | {"max_steps": 3, "warmup_steps": 0, "save_strategy": "no"}
IDS = torch.arange(3, 40)[None]


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    make_model("qwen2", num_hidden_layers=1, **sizes).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def nf4(**options):
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)


def in_4bit(folder, dtype=torch.float32, **options):
    method = nf4(**options)
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, quantization_config=method)


def loss_of(model, rows):
    """In training mode, since for evaluation bitsandbytes may turn to bf16 on a CPU."""
    total = sum(reference.row_loss(model.train(), row, 1).item() for row in rows)
    return total / reference.supervised(rows)


@pytest.mark.long
@pytest.mark.parametrize(
    ("options", "lora"),
    [
        (None, {}),
        (
            {"bnb_4bit_use_double_quant": True, "bnb_4bit_quant_storage": torch.bfloat16},
            {"target_modules": "all-linear", "modules_to_save": ["lm_head", "norm"]},
        ),
    ],
    ids=["plain", "prepared, nested, in bf16 words, with whole modules"],
)
def test_the_usual_qlora_script(trimtab, base, rows, tmp_path, options, lora):
    def wrapped():
        model = in_4bit(base)
        if options:
            model = prepare_model_for_kbit_training(in_4bit(base, torch.bfloat16, **options))
        torch.manual_seed(0)
        return get_peft_model(model, LoraConfig(r=4, task_type="CAUSAL_LM", **lora))

    theirs, ours = wrapped(), wrapped()
    for weight in filter(lambda weight: hasattr(weight, "quant_state"), theirs.parameters()):
        weight.quant_state.dtype = torch.float32  # else it rounds what it dequantises to bf16
    expected = reference.train(theirs, rows, STEPS)
    trainer = SFTTrainer(ours, SFTConfig(tmp_path, **STEPS), train_dataset=rows)
    trainer.train()
    assert trainer.model is ours
    expected.check(tmp_path, ours)
    assert loss_of(ours, rows[:4]) == pytest.approx(loss_of(theirs, rows[:4]), rel=1e-4)
    assert ours.generate(IDS, max_new_tokens=2, do_sample=False).shape[1] > IDS.shape[1]
    trimtab.ok("export", tmp_path, "--merge", output_dir=tmp_path / "merged")


@pytest.mark.parametrize("given", ["by name", "loaded in full"])
def test_the_result_of_qlora_is_on_a_quantised_base(base, rows, tmp_path, given):
    trainer = SFTTrainer(
        base if given == "by name" else reference.load(base),
        SFTConfig(tmp_path, **STEPS),
        train_dataset=rows,
        peft_config=LoraConfig(r=4, modules_to_save=["down_proj"] * (given == "by name") or None),
        quantization_config=nf4(),
    )
    trainer.train()
    loss = loss_of(trainer.model, rows[:4])
    assert trainer.evaluate(rows[:4])["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss_of(reference.load(base, tmp_path), rows[:4]) != pytest.approx(loss, rel=1e-4)
    assert trainer.model.name_or_path == str(base)


def test_a_4_bit_model_that_has_generated_is_copied_whole(base, tmp_path):
    model = in_4bit(base)
    loaded_model.write(model, tmp_path / "before")
    model.eval().generate(IDS, max_new_tokens=1)  # with AVX-512 BF16, this repacks its weights
    loaded_model.write(model, tmp_path / "after")
    before, after = (
        load_file(tmp_path / f"{x}/model/model.safetensors") for x in ("before", "after")
    )
    torch.testing.assert_close(after, before, rtol=2**-8, atol=0)


def kept(model, start, end):
    """The share of the way from `start` to `end` that the model's weights have gone."""
    names = [name for name in end if name in start and not end[name].equal(start[name])]
    assert names
    went, way = (
        torch.cat([(state[name].float() - start[name]).flatten() for name in names])
        for state in (model, end)
    )
    return (went @ way / (way @ way)).item()


@pytest.mark.parametrize("what", ["model", "whole module", "tokens", "factors"])
def test_small_updates_reach_a_model_in_bf16(base, tmp_path, what):
    """To the nearest bf16, they would all but vanish."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    options = {
        "whole module": {"modules_to_save": ["lm_head"]},
        "tokens": {"trainable_token_indices": list(range(331))},
        "factors": {"r": 64, "init_lora_weights": False, "target_modules": "all-linear"},
    }
    if what != "model":
        lora = LoraConfig(**options[what])
        model = get_peft_model(model, lora, autocast_adapter_dtype=what != "factors")
    trained = copy.deepcopy(model).float()
    start = copy.deepcopy(trained.state_dict())
    for name, parameter in trained.named_parameters():
        if parameter.requires_grad and (what == "factors" or "lora_" not in name):
            parameter.data += 3e-5 * torch.randn_like(parameter).sign()
    trained.save_pretrained(tmp_path)

    def as_used(state):
        return {name: tensor.bfloat16() for name, tensor in state.items()}

    end = trained.state_dict()
    assert kept(as_used(end), start, end) < 0.5
    model = trained_model.with_trained_weights(model, tmp_path, added_tokens=False)
    assert kept(as_used(model.state_dict()), start, end) == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize("lora", [False, True])
def test_the_result_stops_where_its_files_say(base, tmp_path, lora):
    model = reference.load(base)
    first = model.generate(IDS, max_new_tokens=1)[0, -1].item()
    model.save_pretrained(tmp_path)
    if lora:
        (tmp_path / "config.json").unlink()
        get_peft_model(reference.load(base), LoraConfig(lora_dropout=0.5)).save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", eos_token_id=[first, 1], pad_token_id=7)
    model = trained_model.with_trained_weights(model, tmp_path, added_tokens=False)
    assert model.generate(IDS, max_new_tokens=9)[0, IDS.shape[1] :].tolist() == [first]
    assert model.generation_config.pad_token_id == 7
    assert not lora or model.config.eos_token_id == [first, 1]
    assert not any(module.training for module in model.modules())


def test_a_script_gets_the_stop_token_of_its_chats(base, tmp_path):
    """The template ends a turn with another token than the tokenizer's EOS."""
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    tokenizer.chat_template = CHAT_TEMPLATE.replace("</s>", "<end>")
    turns = [{"role": "user", "content": "the sky"}, {"role": "assistant", "content": "is blue"}]
    chats = [{"messages": turns}]
    args = SFTConfig(tmp_path, max_steps=40, learning_rate=1e-2, eval_steps=40)
    trainer = SFTTrainer(reference.load(base), args, None, chats, chats, tokenizer)
    trainer.train()
    prompt = tokenizer.apply_chat_template(
        turns[:1], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )["input_ids"]
    reply = trainer.model.generate(prompt, max_new_tokens=20)[0, prompt.shape[1] :]
    assert tokenizer.decode(reply) == "is blue<end>"
    assert [trainer.evaluate()["eval_loss"]] == pytest.approx(
        column(tmp_path, "eval_loss"), rel=1e-4
    )


def test_changes_after_the_trainer_is_made_count(base, rows, tmp_path, capfd):
    model, tokenizer = reference.load(base), make_tokenizer()
    args = SFTConfig(tmp_path / "first", max_steps=1, max_samples=1, use_peft=True, lora_dropout=0)
    trainer = SFTTrainer(model, args, None, rows, processing_class=tokenizer)
    model.model.norm.weight.data *= 2
    tokenizer.pad_token = "</s>"
    args.max_samples = 4
    expected = loss_of(model, rows[:4])
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert trainer.processing_class.pad_token == "</s>"

    args.output_dir, args.lora_alpha, args.learning_rate = tmp_path / "second", 64, 1e-2
    assert trainer.train().training_loss == pytest.approx(expected, rel=1e-5)
    assert "train starts again from the given model" in capfd.readouterr().err
    again = reference.load(base)
    again.model.norm.weight.data *= 2
    again = PeftModel.from_pretrained(again, tmp_path / "second")
    assert loss_of(trainer.model, rows[:4]) == pytest.approx(loss_of(again, rows[:4]), rel=1e-6)

    trainer.save_model(tmp_path / "copy")
    records = {"plan.json", "metrics.jsonl", "memory.json", "training_config.json", "checkpoint-1"}
    saved, copied = ({p.name for p in (tmp_path / name).iterdir()} for name in ("second", "copy"))
    assert copied == saved - records


def test_models_whose_training_would_be_lost_or_other_than_asked(base, rows):
    merged, frozen = (get_peft_model(reference.load(base), LoraConfig()) for _ in range(2))
    merged.merge_adapter()
    frozen.model.model.layers[0].self_attn.q_proj.lora_A.requires_grad_(False)
    offloaded = cpu_offload(reference.load(base), "cpu")
    for model, words in [(merged, "unmerge"), (frozen, "lora_A.*frozen"), (offloaded, "by name")]:
        with pytest.raises(InputError, match=words):
            SFTTrainer(model, train_dataset=rows)


class Card:
    """Stands in for a GPU: it knows which memory is its own, and whether that is still held."""

    def __init__(self):
        self._held = {}

    def copy(self, tensor, device):
        moved = tensor.clone()
        if device != "cpu":
            self.take(moved)
        return moved

    def take(self, tensor):
        self._held[tensor.data_ptr()] = StorageWeakRef(tensor.untyped_storage())

    def of(self, tensor):
        held = self._held.get(tensor.data_ptr())
        return "card" if held and not held.expired() else None

    def in_use(self):
        return sum(not held.expired() for held in self._held.values())


def test_the_card_is_free_while_ranks_run_and_the_model_returns(base, rows, monkeypatch):
    model = get_peft_model(in_4bit(base, bnb_4bit_use_double_quant=True), LoraConfig()).train()
    model(IDS, labels=IDS).loss.backward()
    head = model.get_output_embeddings()
    add_hook_to_module(head, AlignDevicesHook("cpu"))
    head._hf_hook.tied_params_map = {0: {"cpu": head.weight.data}}
    expected = model(IDS).logits.detach()

    def tensors():
        for weight in (*model.parameters(), *model.buffers()):
            yield from [weight] if weight.grad is None else [weight, weight.grad]
            if state := getattr(weight, "quant_state", None):
                yield from (state.absmax, state.code, state.offset)
                yield from (state.state2.absmax, state.state2.code)

    card = Card()
    for tensor in tensors():
        tensor.data = card.copy(tensor.data, "card")
    head._hf_hook.tied_params_map[0]["cpu"] = head.weight.data
    monkeypatch.setattr(parking, "_card_of", card.of)
    monkeypatch.setattr(parking, "_copy", card.copy)
    used, seen = card.in_use(), []

    def fail(*_):
        seen.append(card.in_use())
        raise TrimtabError("of a rank")

    monkeypatch.setattr(driver, "run", fail)
    trainer = SFTTrainer(model, train_dataset=rows, eval_dataset=rows)
    for call in (trainer.plan, trainer.train, trainer.evaluate):
        with pytest.raises(TrimtabError, match="of a rank"):
            call()
        assert card.in_use() == used > 50
    assert seen == [0, 0, 0]
    assert all(map(card.of, tensors()))
    assert model(IDS).logits.equal(expected)


HOLDER = """
import os, sys
from trimtab.host import scratch

with scratch.Folder() as folder:
    (folder / "model").mkdir()
    (folder / "model" / "model.safetensors").touch()
    if os.fork() == 0:
        sys.exit()  # which must not take its parent's folder along
    os.wait()
    print(folder, flush=True)
    input()
"""


def test_a_killed_scripts_files_go_with_the_next(models, rows, monkeypatch, tmp_path):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)
    own = tmp_path / "trimtab-results"
    own.mkdir()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, "-c", HOLDER]
    with subprocess.Popen(command, **pipes) as live, subprocess.Popen(command, **pipes) as dead:
        alive, left = (tmp_path / script.stdout.readline().strip() for script in (live, dead))
        dead.send_signal(signal.SIGKILL)
        dead.wait()
        for name, other in (("os.geteuid", -1), ("trimtab.host.scratch._this_machine", ["other"])):
            with monkeypatch.context() as patch:
                patch.setattr(name, lambda other=other: other)
                scratch.sweep()
            assert (left / "model").exists()

        trainer = SFTTrainer(reference.load(models["llama"]), train_dataset=rows)
        assert set(tmp_path.glob("trimtab-*")) == {own, alive, trainer._folder}
        assert (alive / "model" / "model.safetensors").exists()
        del trainer
        live.communicate("\n")
    assert list(tmp_path.glob("trimtab-*")) == [own]
