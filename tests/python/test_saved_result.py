"""What is saved is what was trained: its numbers, its stop tokens, and the base it belongs to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import xxhash
from peft import PeftModel
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from reference import load, mean_loss
from support import column, edit_json, make_model, make_tokenizer, read_json, weights_of, write_rows
from trimtab import SFTConfig, SFTTrainer, hub

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

CHATS = [
    {
        "messages": [
            {"role": "user", "content": f"is it {n}?"},
            {"role": "assistant", "content": "no"},
        ]
    }
    for n in range(12)
]
# A reply ends with a token that is not the tokenizer's end token.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}<pad>\n{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def evaluated(trimtab, folder, **settings):
    return json.loads(trimtab.ok("eval", folder, "--json", **settings).out)["eval_loss"]


def narrow_model(folder, dtype=torch.bfloat16):
    make_model("qwen2").to(dtype).save_pretrained(folder)
    return folder


def kept_share(start, exact, saved):
    """Of the way from `start` to `exact`."""
    moved, kept = (
        torch.cat([(end[name].double() - start[name].double()).flatten() for name in exact])
        for end in (exact, saved)
    )
    return (kept @ moved / (moved @ moved)).item()


def tensors(folder):
    (path,) = folder.glob("*.safetensors")
    return load_file(path)


@pytest.mark.parametrize(
    ("dtype", "rate"), [(torch.bfloat16, 2e-5), (torch.float16, 2e-6)], ids=str
)
@pytest.mark.parametrize("merged", [False, True], ids=["full", "merged"])
def test_rounding_keeps_small_updates(trimtab, job, tmp_path, dtype, rate, merged):
    base = narrow_model(tmp_path / "base", dtype)
    method = {"use_peft": True, "lora_target_modules": "all-linear"} if merged else {}
    out = trimtab.train(job | method, model_name_or_path=base, learning_rate=rate)
    words = [out, "--merge"] if merged else [out / "checkpoint-3"]
    trimtab.ok("export", *words, output_dir=tmp_path / "exact", save_dtype="float32")
    trimtab.ok("export", *words, output_dir=tmp_path / "saved")
    start, exact, saved = map(tensors, (base, tmp_path / "exact", tmp_path / "saved"))

    nearest = {name: tensor.to(dtype) for name, tensor in exact.items()}
    assert kept_share(start, exact, nearest) < 0.6
    assert kept_share(start, exact, saved) == pytest.approx(1, abs=0.03)
    for name, tensor in saved.items():
        towards = torch.where(exact[name] > nearest[name], torch.inf, -torch.inf).to(dtype)
        other = torch.where(exact[name] == nearest[name], nearest[name], towards)
        assert ((tensor == nearest[name]) | (tensor == nearest[name].nextafter(other))).all()
    if not merged:
        torch.testing.assert_close(tensors(out), saved, rtol=0, atol=0)


@pytest.mark.parametrize(
    "layout", [{"zero_stage": 3}, {"tensor_parallel_size": 2}], ids=["sharded", "tensor"]
)
def test_every_mesh_saves_the_same_bytes(workers, trimtab, job, tmp_path, layout):
    job |= {"model_name_or_path": narrow_model(tmp_path / "base"), "learning_rate": 2e-5}
    one = trimtab.train(job)
    again = {"resume_from_checkpoint": one / "checkpoint-3", "output_dir": tmp_path / "two"}
    assert weights_of(workers.train(job | again | layout, 2)) == weights_of(one)


def test_what_peft_casts_to_a_narrow_base_keeps_its_update(trimtab, job, tmp_path):
    base = narrow_model(tmp_path / "base")
    job |= {"model_name_or_path": base, "use_peft": True, "lora_modules_to_save": "lm_head"}
    out = trimtab.train(job, learning_rate=2e-5)
    trimtab.ok("export", out / "checkpoint-3", output_dir=tmp_path / "exact", save_dtype="float32")
    trimtab.ok("export", out / "checkpoint-3", output_dir=tmp_path / "again")
    loaded = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), out)
    head = loaded.base_model.model.lm_head.modules_to_save.default.weight
    assert head.dtype == torch.bfloat16
    exact = tensors(tmp_path / "exact")["base_model.model.lm_head.weight"]
    share = kept_share(*({"": t} for t in (tensors(base)["lm_head.weight"], exact, head)))
    assert share == pytest.approx(1, abs=0.05)
    torch.testing.assert_close(tensors(tmp_path / "again"), tensors(out), rtol=0, atol=0)
    assert {t.dtype for name, t in tensors(out).items() if "lora_" in name} == {torch.float32}


@pytest.mark.long
@pytest.mark.parametrize("method", ["full", "merged", "adapter", "no generation config"])
def test_a_tuned_model_stops_at_the_end_of_a_reply(trimtab, job, tmp_path, method):
    base = tmp_path / "base"
    make_model("qwen2", eos_token_id=1, pad_token_id=None).save_pretrained(base)
    make_tokenizer().save_pretrained(base)
    if method == "no generation config":
        (base / "generation_config.json").unlink()
    (tmp_path / "template.jinja").write_text(TEMPLATE)
    lora = {
        "use_peft": True,
        "lora_target_modules": "all-linear",
        "lora_modules_to_save": "lm_head",
    }
    out = run = trimtab.train(
        job | (lora if method in ("merged", "adapter") else {}),
        model_name_or_path=base,
        dataset_name=write_rows(tmp_path / "chats.jsonl", CHATS),
        chat_template_path=tmp_path / "template.jinja",
        pad_token="<s>",
        test_size=2,
        max_steps=30,
        learning_rate=5e-3,
    )
    if method == "merged":
        trimtab.ok("export", out, "--merge", output_dir=(out := tmp_path / "merged"))
    model = load(base, out) if method == "adapter" else load(out)
    tokenizer = AutoTokenizer.from_pretrained(out)
    prompt = tokenizer.apply_chat_template(
        CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    # PEFT takes the base's generation config, so an adapter's user has to name one of these.
    ways = [{"eos_token_id": tokenizer.eos_token_id}]
    ways += [{"generation_config": GenerationConfig.from_pretrained(out)}]
    for way in ways + [{}] * (method != "adapter"):
        reply = model.generate(**prompt, max_new_tokens=20, **way)[0, prompt.input_ids.shape[1] :]
        assert tokenizer.decode(reply) == "no<pad>"
    assert tokenizer.pad_token == "<s>"
    generation = read_json(out / "generation_config.json")
    assert (generation["eos_token_id"], generation["pad_token_id"]) == ([2, 1], 0)
    assert evaluated(trimtab, run) == pytest.approx(column(run, "eval_loss")[-1], rel=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"assistant_only_loss": True},
        {"max_length": 12, "seed": 3, "max_samples": 9},
        {"use_peft": True, "load_in_4bit": True, "use_bnb_nested_quant": True},
        {"use_peft": True, "dtype": "bfloat16", "bf16": False},
    ],
    ids=["labels", "rows", "qlora", "dtype"],
)
def test_a_run_is_evaluated_as_it_was_trained(trimtab, job, tmp_path, settings):
    chats = write_rows(tmp_path / "chats.jsonl", CHATS)
    out = trimtab.train(job | settings, dataset_name=chats, test_size=3, learning_rate=0.02)
    reported = pytest.approx(column(out, "eval_loss")[-1], rel=1e-6)
    assert evaluated(trimtab, out) == reported
    assert evaluated(trimtab, out / "checkpoint-3") == reported
    by_flag = trimtab.ok("eval", "--json", model_name_or_path=out)
    assert json.loads(by_flag.out)["eval_loss"] == reported
    assert evaluated(trimtab, out, config=out / "training_config.json") == reported
    otherwise = {"assistant_only_loss": False, "max_length": 99, "load_in_4bit": False}
    assert evaluated(trimtab, out, **otherwise, dtype="float32") != reported


def test_an_adapter_takes_its_quantisation_along(trimtab, job, rows, tmp_path):
    held = write_rows(tmp_path / "held.jsonl", rows[:5])
    out = trimtab.train(job, use_peft=True, load_in_4bit=True, eval_dataset_name=held)
    reported = pytest.approx(column(out, "eval_loss")[-1], rel=1e-5)
    adapter = tmp_path / "adapter"
    trimtab.ok("export", out / "checkpoint-3", output_dir=adapter)
    assert evaluated(trimtab, adapter, dataset_name=held) == reported

    trimtab.ok("export", adapter, "--merge", output_dir=tmp_path / "merged")
    assert mean_loss(load(tmp_path / "merged"), rows[:5]) == reported
    trimtab.ok("export", adapter, "--merge", output_dir=tmp_path / "plain", load_in_4bit=False)
    assert mean_loss(load(tmp_path / "plain"), rows[:5]) == pytest.approx(
        mean_loss(load(job["model_name_or_path"], adapter), rows[:5]), rel=1e-5
    )

    more = {"output_dir": tmp_path / "more", "eval_dataset_name": held, "eval_on_start": True}
    more = trimtab.train(job | more, adapter_name_or_path=adapter)
    assert column(more, "eval_loss")[0] == reported
    assert read_json(more / "training_config.json")["load_in_4bit"]


def test_one_changed_weight_makes_another_base(trimtab, job, tmp_path):
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    job |= {"model_name_or_path": base, "use_peft": True}
    out = trimtab.train(job)
    weights = load_file(base / "model.safetensors")
    weights["model.embed_tokens.weight"][100, 7] += 1e-6
    save_file(weights, base / "model.safetensors")

    named = "the checksum of model.embed_tokens.weight is"
    trimtab.refuses("train", job | {"resume_from_checkpoint": True, "max_steps": 4}, named)
    to = {"output_dir": tmp_path / "to"}
    trimtab.refuses("train", job | to | {"adapter_name_or_path": out}, named)
    for source in (out, out / "checkpoint-3"):
        for outcome in (
            trimtab.run("export", source, "--merge", **to),
            trimtab.run("eval", source),
        ):
            assert outcome.status == 2
            assert named in outcome.err
    (out / hub.ORIGIN).unlink()
    trimtab.ok("export", out, "--merge", **to)


def test_a_base_that_is_saved_again_is_the_same_base(trimtab, job, tmp_path):
    base = narrow_model(tmp_path / "base")
    out = trimtab.train(job, model_name_or_path=base, use_peft=True)
    load(base).save_pretrained(tmp_path / "wide", max_shard_size="100KB")
    same = {"model_name_or_path": tmp_path / "wide"}
    assert evaluated(trimtab, out, **same) == pytest.approx(evaluated(trimtab, out))
    edit_json(tmp_path / "wide" / "config.json", rms_norm_eps=0.5)
    assert "rms_norm_eps is 0.5" in trimtab.run("eval", out, **same).err


def test_a_hub_base_is_pinned_to_its_commit(trimtab, job, tmp_path, monkeypatch, children):
    first, second = "a" * 40, "b" * 40
    shutil.copytree(job["model_name_or_path"], tmp_path / first)
    make_model("llama", initializer_range=0.1).save_pretrained(tmp_path / second)
    main = [first]
    monkeypatch.setattr(
        "trimtab.hub.client.download",
        lambda _name, revision, _files: {"folder": str(tmp_path / (revision or main[-1]))},
    )
    job |= {"model_name_or_path": "some/model", "use_peft": True}
    out = trimtab.train(job)
    main.append(second)
    again = job | {"resume_from_checkpoint": True, "max_steps": 4, "model_revision": "main"}
    assert f"model_revision gives way to {first}" in trimtab.ok("train", **again).err
    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    assert read_json(out / "adapter_config.json")["revision"] == first
    assert read_json(out / "training_config.json")["model_revision"] == first
    other = {"model_name_or_path": tmp_path / second, "output_dir": tmp_path / "other"}
    trimtab.train(other, config=out / "training_config.json")


def test_a_base_is_the_same_as_transformers_loads_it(trimtab, job, rows, tmp_path):
    """Qwen2.5's configs name a window that they do not use, and Transformers saves it as null."""
    base = tmp_path / "base"
    make_model("qwen2").save_pretrained(base)
    make_tokenizer().save_pretrained(base)
    edit_json(base / "config.json", sliding_window=32768)
    out = trimtab.train(job, model_name_or_path=base, use_peft=True)
    load(base).save_pretrained(tmp_path / "again")
    assert read_json(tmp_path / "again" / "config.json")["sliding_window"] is None
    loss = evaluated(trimtab, out)
    assert evaluated(trimtab, out, model_name_or_path=tmp_path / "again") == pytest.approx(loss)

    narrow = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    trainer = SFTTrainer(narrow, SFTConfig(adapter_name_or_path=out), eval_dataset=rows)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss, rel=1e-3)


def test_a_stored_adapter_is_held_to_the_checkpoint_beside_it(trimtab, tmp_path):
    fixtures, out = Path(__file__).parents[1] / "fixtures", tmp_path / "out"
    trimtab.ok("export", fixtures / "checkpoint-v2/lora/checkpoint-2", output_dir=out)
    (out / hub.ORIGIN).unlink()
    shutil.copytree(fixtures / "checkpoint-v2/lora/checkpoint-2", out / "checkpoint-2")
    base = shutil.copytree(fixtures / "checkpoint-v1/model", tmp_path / "base")
    trimtab.ok("export", out, "--merge", model_name_or_path=base, output_dir=tmp_path / "right")

    save_file({name: 2 * t for name, t in tensors(base).items()}, base / "model.safetensors")
    to = {"model_name_or_path": base, "output_dir": tmp_path / "wrong"}
    outcome = trimtab.run("export", out, "--merge", **to)
    assert outcome.status == 2
    assert "copy it away from its checkpoints" in outcome.err
    shutil.rmtree(out / "checkpoint-2")
    trimtab.ok("export", out, "--merge", **to)


def test_a_stored_qlora_checkpoint_exports_its_quantisation(trimtab, job, tmp_path):
    out = trimtab.train(job, use_peft=True, load_in_4bit=True)
    path = out / "checkpoint-3" / "manifest.json"
    manifest = read_json(path)
    del manifest["checksum"], manifest["run"]["first_reading"]  # as the first release wrote it
    rest = json.dumps(manifest)[1:]
    path.write_text(f'{{"checksum": "{xxhash.xxh64_hexdigest(rest.encode())}",\n{rest}')
    trimtab.ok("export", out / "checkpoint-3", output_dir=tmp_path / "adapter")
    assert read_json(tmp_path / "adapter" / hub.ORIGIN)["bases"] == []
    loss = evaluated(trimtab, tmp_path / "adapter", dataset_name=job["dataset_name"])
    assert loss == evaluated(trimtab, out)


def test_a_runs_settings_give_way_to_the_users(trimtab, job, tmp_path, children, environment):
    texts = [{"body": f"the sky is {n} A: blue"} for n in range(8)]
    rows = {"dataset_name": write_rows(tmp_path / "t.jsonl", texts), "dataset_text_field": "body"}
    out = trimtab.train(job | rows, response_template=" A:", test_size=3)
    plain = shutil.copytree(out, tmp_path / "plain")
    (plain / "training_config.json").write_text('{"max_length": 2, "bf16": "of another trainer"}')
    trained = rows | {"test_size": 3, "response_template": " A:"}

    def file(name, text):
        (tmp_path / name).write_text(text)
        return tmp_path / name

    for given, meant in [
        ({"completion_only_loss": False}, {"response_template": None}),
        ({"response_template": " is"}, {"response_template": " is"}),
        ({"dataset_text_field": "body"}, {}),
        ({"deepspeed": file("ds.json", '{"bf16": {"enabled": true}}')}, {"bf16": True}),
        ({"config": file("layout.yaml", "zero_stage: 3")}, {}),
        ({"config": file("rows.yaml", "dataset_name: t.jsonl")}, {"test_size": None}),
    ]:
        expected = evaluated(trimtab, plain, **trained | meant)
        assert evaluated(trimtab, out, **given) == pytest.approx(expected, rel=1e-6), given
    edit_json(out / "training_config.json", bf16=True)
    trimtab.ok("eval", out, config=file("half.yaml", "fp16: true"))
    environment["ACCELERATE_MIXED_PRECISION"] = "fp16"
    assert "the run's dataset_text_field" in trimtab.ok("eval", out, dataset_name="t.jsonl").err


def test_an_edited_record_is_named(trimtab, job, tmp_path):
    out = trimtab.train(job, use_peft=True)
    (out / "special_tokens_map.json").write_text("{,}")  # of which a merge needs nothing
    trimtab.ok("export", out, "--merge", output_dir=tmp_path / "merged")
    for name, value in [("load_in_4bit", "true"), ("eos_token", 5), ("template_date", "May")]:
        edit_json(out / hub.ORIGIN, settings={name: value})
        trimtab.refuses("eval", {"model_name_or_path": out}, f"{out / hub.ORIGIN}: {name} is not")
