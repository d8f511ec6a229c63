"""`trimtab export` and `trimtab eval`, against Transformers and PEFT."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from reference import load, make_adapter, mean_loss
from support import MEASURED, column, read_json, weights_of, write_rows

IDS = torch.arange(3, 40)[None]


def test_a_checkpoint_exports_to_what_the_run_saved(workers, trimtab, job, tmp_path):
    job |= {"zero_stage": 3, "max_shard_size": "200KB", "eos_token": "<s>"}
    out = workers.train(job, 2)
    exported = tmp_path / "exported"
    trimtab.ok("export", out / "checkpoint-3", output_dir=exported, max_shard_size="150KB")
    for folder, limit in ((out, 200_000), (exported, 150_000)):
        index = read_json(folder / "model.safetensors.index.json")
        shards = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
        assert index["weight_map"] == {name: file for file, held in shards.items() for name in held}
        sizes = [sum(tensor.nbytes for tensor in held.values()) for held in shards.values()]
        assert max(sizes) <= limit
        assert index["metadata"]["total_size"] == sum(sizes)
    torch.testing.assert_close(load(exported).state_dict(), load(out).state_dict(), rtol=0, atol=0)
    for name in (
        "config.json",
        "generation_config.json",
        "tokenizer.json",
        "tokenizer_config.json",
        "chat_template.jinja",
    ):
        assert (exported / name).read_bytes() == (out / name).read_bytes()

    trimtab.ok("export", out / "checkpoint-3", output_dir=tmp_path / "narrow", save_dtype="bf16")
    narrow = AutoModelForCausalLM.from_pretrained(tmp_path / "narrow", dtype="auto")
    assert narrow.dtype == torch.bfloat16
    # Each weight is one of its two neighbours; test_saved_result.py holds which.
    torch.testing.assert_close(
        narrow.float().state_dict(), load(out).state_dict(), rtol=2**-7, atol=0
    )


def test_an_adapter_exports_without_its_base(trimtab, job, tmp_path):
    base = shutil.copytree(job["model_name_or_path"], tmp_path / "base")
    out = trimtab.train(job, use_peft=True, model_name_or_path=base)
    base.rename(tmp_path / "moved")
    trimtab.ok("export", out / "checkpoint-3", output_dir=tmp_path / "adapter")
    torch.testing.assert_close(
        *(load_file(f / "adapter_model.safetensors") for f in (tmp_path / "adapter", out)),
        rtol=0,
        atol=0,
    )
    assert not list((tmp_path / "adapter").glob("state-*"))
    trimtab.ok(
        "export",
        out / "checkpoint-3",
        "--merge",
        output_dir=tmp_path / "merged",
        model_name_or_path=tmp_path / "moved",
    )
    torch.testing.assert_close(
        load(tmp_path / "merged")(IDS).logits, load(tmp_path / "moved", out).eval()(IDS).logits
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("source", ["checkpoint-3", "."])
@pytest.mark.parametrize(
    ("family", "targets"),
    [("llama", "all-linear"), ("llama", ["lm_head", "k_proj"]), ("qwen2", ["lm_head", "k_proj"])],
    ids=str,
)
def test_a_merged_model_gives_the_adapters_logits(
    trimtab, job, models, tmp_path, family, targets, source
):
    base = models[family]
    start = make_adapter(
        base,
        tmp_path / "start",
        target_modules=targets,
        use_rslora=True,
        rank_pattern={"k_proj": 2},
    )
    (tmp_path / "template.jinja").write_text("{{ messages[0].content }}!")
    out = trimtab.train(
        job,
        model_name_or_path=base,
        adapter_name_or_path=start,
        chat_template_path=tmp_path / "template.jinja",
        eos_token="<s>",
    )
    trimtab.ok("export", out / source, "--merge", output_dir=tmp_path / "merged")

    merged = load(tmp_path / "merged")
    torch.testing.assert_close(
        merged(IDS).logits, load(base, out)(IDS).logits, rtol=1e-4, atol=1e-5
    )
    assert not merged(IDS).logits.allclose(load(base)(IDS).logits, atol=0.01)
    assert merged.config.tie_word_embeddings == (targets == "all-linear")
    assert merged.get_input_embeddings().weight.equal(load(base).get_input_embeddings().weight)
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "merged")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "a!"
    assert (
        torch.tensor(merged.generation_config.eos_token_id).flatten()[0]
        == tokenizer.eos_token_id
        == 0
    )


def test_what_export_refuses(trimtab, job, tmp_path, monkeypatch):
    full = trimtab.train(job)
    lora = trimtab.train(job, use_peft=True, output_dir=tmp_path / "lora")
    to = ["--output_dir", tmp_path / "to"]
    for words, expected in (
        ([full / "checkpoint-3"], "needs a checkpoint and a folder"),
        ([tmp_path / "absent", *to], "there is no checkpoint"),
        ([full, *to], "already is a Transformers folder"),
        ([full / "checkpoint-3", "--merge", *to], "no adapter to --merge"),
        ([full / "checkpoint-3", "--seed", 1, *to], "no use for --seed"),
        ([full / "checkpoint-3", "--output_dir", lora], "holds another run"),
        (
            [lora / "checkpoint-3", "--merge", "--model_name_or_path", full, *to],
            "its own base model",
        ),
    ):
        outcome = trimtab.run("export", *words)
        assert outcome.status == 2
        assert expected in outcome.err
    assert not (tmp_path / "to").exists()


def test_an_export_needs_room(trimtab, job, small_disk):
    checkpoint, to = trimtab.train(job) / "checkpoint-3", small_disk(500_000) / "to"
    assert trimtab.run("export", checkpoint, output_dir=to).status == 3
    assert not to.exists()


@pytest.mark.long
def test_exporting_over_2_gib_takes_little_memory(trimtab, job, tmp_path):
    shape = {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 1,
        "vocab_size": 250_000,
    }
    config = AutoConfig.for_model(
        "llama", tie_word_embeddings=True, num_attention_heads=16, **shape
    )
    config.save_pretrained(tmp_path / "model")
    with torch.device("meta"):
        shapes = {
            name: p.shape for name, p in AutoModelForCausalLM.from_config(config).named_parameters()
        }
    save_file(
        {name: torch.full(size, 0.01, dtype=torch.bfloat16) for name, size in shapes.items()},
        tmp_path / "model" / "model.safetensors",
    )
    job |= {
        "model_name_or_path": tmp_path / "model",
        "use_peft": True,
        "max_steps": 1,
        "max_length": 4,
    }
    out = trimtab.train(job, lora_target_modules="down_proj")

    words = [
        "export",
        out / "checkpoint-1",
        "--merge",
        "--output_dir",
        tmp_path / "merged",
        "--save_dtype",
        "fp32",
    ]
    peak = int(
        subprocess.run([*MEASURED, *map(str, words)], capture_output=True, check=True).stdout
    )
    size = sum(path.stat().st_size for path in (tmp_path / "merged").glob("*.safetensors"))
    print(f"exported {size / 2**30:.2f} GiB in a peak of {peak / 2**20:.0f} MiB")
    shutil.rmtree(tmp_path)
    assert size > 2 * 2**30
    assert peak < 512 * 2**20


@pytest.mark.long
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_eval(trimtab, job, rows, tmp_path, lora):
    def evaluated(*words, **settings):
        return json.loads(trimtab.ok("eval", *words, "--json", **settings).out)

    held = write_rows(tmp_path / "held.jsonl", rows[:7])
    base = job["model_name_or_path"]
    out = trimtab.train(
        job, use_peft=lora, learning_rate=0.02, test_size=5, eval_steps=2, save_steps=2
    )
    assert evaluated(base, dataset_name=held)["eval_loss"] == pytest.approx(
        mean_loss(load(base), rows[:7]), rel=1e-6
    )
    expected = mean_loss(load(base, out) if lora else load(out), rows[:7])
    for result in (
        evaluated(out, dataset_name=held),
        evaluated(model_name_or_path=out / "checkpoint-3", eval_dataset_name=held),
    ):
        assert result["eval_loss"] == pytest.approx(expected, rel=1e-6)
        assert result["rows"] == 7
    again = evaluated(out / "checkpoint-2", config=out / "training_config.json")
    assert again["eval_loss"] == pytest.approx(column(out, "eval_loss")[0], rel=1e-6)

    command = [
        sys.executable,
        "-m",
        "trimtab",
        "eval",
        out,
        "--dataset_name",
        held,
        "--nproc_per_node=2",
        "--zero_stage=3",
    ]
    printed = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert float(printed[printed.index("eval_loss") + 1]) == pytest.approx(expected, rel=1e-6)


def test_eval_takes_its_subject_and_rows_over_those_of_a_config(trimtab, job, rows, tmp_path):
    out = trimtab.train(job, random_weights=True, test_size=3, learning_rate=0.02)
    held = write_rows(tmp_path / "held.jsonl", rows[:7])
    outcome = trimtab.ok(
        "eval", out, "--json", config=out / "training_config.json", dataset_name=held
    )
    assert json.loads(outcome.out)["eval_loss"] == pytest.approx(mean_loss(load(out), rows[:7]))
    assert outcome.err == ""


def test_a_checkpoint_serves_as_a_model_to_start_from(trimtab, job, tmp_path):
    out = trimtab.train(job)
    outs = [
        trimtab.train(job, model_name_or_path=model, output_dir=tmp_path / str(i))
        for i, model in enumerate((out, out / "checkpoint-3"))
    ]
    assert weights_of(outs[0]) == weights_of(outs[1])
