"""Ten steps against Transformers, PEFT and torch's AdamW."""

import functools
import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

import reference
from masks import KnownMasks
from reference import SETTINGS, load, make_adapter
from support import LLAMA3_ROPE, column, make_model, read_json, write_rows

both_families = pytest.mark.parametrize("family", ["llama", "qwen2"])
both_methods = pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
both_kernel_sets = pytest.mark.parametrize("kernels", ["auto", "aten"])


@pytest.fixture(scope="module")
def expected(models, rows, tmp_path_factory):
    """The starting adapter, if any, and the reference's run."""

    @functools.cache
    def compute(family, lora):
        adapter = make_adapter(models[family], tmp_path_factory.mktemp("adapter")) if lora else None
        return adapter, reference.train(load(models[family], adapter), rows)

    return compute


@pytest.fixture
def check(trimtab, job, rows):
    """Trains a model both ways, and compares."""

    def compare(model, adapter=None, **changes):
        settings = job | SETTINGS | {"model_name_or_path": model, "save_dtype": "float32"} | changes
        out = trimtab.train(settings, adapter_name_or_path=adapter)
        run = reference.train(load(model, adapter), rows, settings)
        run.check(out, load(model, out) if adapter else load(out))
        return out

    return compare


@both_families
@both_methods
@both_kernel_sets
@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.halved
@pytest.mark.threaded
def test_fp32(trimtab, job, models, expected, family, lora, kernels, checkpointing):
    adapter, run = expected(family, lora)
    out = trimtab.train(
        job | SETTINGS,
        model_name_or_path=models[family],
        adapter_name_or_path=adapter,
        kernels=kernels,
        gradient_checkpointing=checkpointing,
    )
    assert max(run.norms) > SETTINGS["max_grad_norm"], "clipping has to take part"
    run.check(out, load(models[family], out) if lora else load(out))


@both_families
@both_methods
@both_kernel_sets
@pytest.mark.threaded
def test_bf16(trimtab, job, models, expected, family, lora, kernels):
    adapter, run = expected(family, lora)
    out = trimtab.train(
        job | SETTINGS,
        model_name_or_path=models[family],
        adapter_name_or_path=adapter,
        kernels=kernels,
        bf16=True,
    )
    losses = column(out, "loss")
    print(f"bf16 loss {reference.worst(losses, run.losses):.1e}")
    assert losses == pytest.approx(run.losses, rel=0.02)
    assert losses != pytest.approx(run.losses, rel=1e-6), "it has to be bf16 at all"
    # The loss of random rows hardly moves, so check too that the weights went the same way.
    moved = reference.trainable(load(models[family], out) if lora else load(out)) - run.start
    assert torch.cosine_similarity(moved, run.end - run.start, dim=0) > 0.98


@pytest.mark.parametrize(
    "changes",
    [
        {"lr_scheduler_type": "linear", "max_grad_norm": 0, "per_device_train_batch_size": 7},
        {"lr_scheduler_type": "constant", "adam_beta1": 0.5, "adam_beta2": 0.9},
        {"lr_scheduler_type": "constant_with_warmup", "adam_epsilon": 1e-3, "max_grad_norm": 100},
    ],
    ids=["short last batch", "betas", "epsilon"],
)
def test_optimizer_settings(check, models, changes):
    check(models["qwen2"], **changes)


def test_llama_with_biases_and_an_untied_head(check, tmp_path):
    options = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": False}
    make_model("llama", num_key_value_heads=6, **options).save_pretrained(tmp_path / "model")
    check(tmp_path / "model")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@both_methods
def test_sharded_narrow_files_with_a_version_4_config(check, tmp_path, dtype, lora):
    model = tmp_path / "model"
    make_model("llama").to(dtype).save_pretrained(model, max_shard_size="100KB")
    assert len(list(model.glob("*.safetensors"))) > 2
    config = read_json(model / "config.json")
    del config["rope_parameters"]
    config |= {"rope_scaling": LLAMA3_ROPE, "rope_theta": 700.0, "torch_dtype": config.pop("dtype")}
    (model / "config.json").write_text(json.dumps(config))
    check(model, make_adapter(model, tmp_path / "adapter") if lora else None)


@pytest.mark.parametrize("stored", ["head only", "both, equal", "both, different"])
def test_tied_head_however_it_is_stored(check, tmp_path, stored):
    model = tmp_path / "model"
    make_model("llama").save_pretrained(model)
    tensors = load_file(model / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"] * (
        2 if "different" in stored else 1
    )
    if stored == "head only":
        del tensors["model.embed_tokens.weight"]
    save_file(tensors, model / "model.safetensors", {"format": "pt"})
    out = check(model)
    assert read_json(out / "config.json")["tie_word_embeddings"] == ("different" not in stored)


@pytest.mark.filterwarnings("ignore::UserWarning")
@both_families
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["lm_head", "down_proj"]},
        {"target_modules": r".*\.[12]\.self_attn\.(k|o)_proj", "use_rslora": True},
        {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"0\.self_attn\.q_proj": 3}},
        {
            "target_modules": ["v_proj", "up_proj"],
            "layers_to_transform": [1],
            "exclude_modules": ["up_proj"],
        },
    ],
    ids=["head", "pattern and rslora", "ranks by module", "one layer"],
)
def test_adapter_options(check, models, tmp_path, family, options):
    check(models[family], make_adapter(models[family], tmp_path / "adapter", **options))


def test_a_new_adapter_starts_as_peft_does(trimtab, job, models, rows, tmp_path):
    lora = {"use_peft": True, "lora_r": 32, "lora_alpha": 8, "lora_dropout": 0}
    start = trimtab.train(job | lora, learning_rate=0, output_dir=tmp_path / "start")
    tensors = load_file(start / "adapter_model.safetensors")
    assert {name.split(".")[-3] for name in tensors} == {"q_proj", "v_proj"}
    assert not any(tensor.any() for name, tensor in tensors.items() if "lora_B" in name)
    a = torch.stack([tensor for name, tensor in tensors.items() if "lora_A" in name]) * math.sqrt(
        72
    )
    assert 0.99 < a.abs().max() <= 1
    assert a.std().item() == pytest.approx(1 / math.sqrt(3), rel=0.02)
    assert abs(torch.corrcoef(a.flatten(1)).triu(1)).max() < 0.1

    out = trimtab.train(job | lora | SETTINGS)
    reference.train(load(models["llama"], start), rows).check(out, load(models["llama"], out))


@pytest.mark.filterwarnings("ignore::UserWarning")
@both_kernel_sets
def test_dropout_against_autograd(trimtab, job, models, rows, tmp_path, kernels, monkeypatch):
    base = models["qwen2"]
    adapter = make_adapter(
        base, tmp_path / "adapter", target_modules=".*_proj|lm_head", lora_dropout=0.25
    )
    model = load(base, adapter)
    run = reference.train(model, rows, before_row=KnownMasks(model, 7, monkeypatch).start_row)
    out = trimtab.train(
        job | SETTINGS,
        model_name_or_path=base,
        adapter_name_or_path=adapter,
        kernels=kernels,
        seed=7,
        gradient_checkpointing=2,
    )
    run.check(out, load(base, out))


@both_methods
def test_evaluation_counts_every_token_once_without_dropout(
    trimtab, job, models, rows, tmp_path, lora
):
    held = write_rows(tmp_path / "held.jsonl", rows[:11])
    options = {"use_peft": True, "lora_dropout": 0.5} if lora else {}
    out = trimtab.train(
        job | options, eval_dataset_name=held, eval_on_start=True, learning_rate=0.02
    )
    trained = load(models["llama"], out) if lora else load(out)
    losses = [reference.mean_loss(model, rows[:11]) for model in (load(models["llama"]), trained)]
    assert column(out, "eval_loss") == pytest.approx(losses, rel=1e-5)
    assert column(out, "eval_perplexity") == pytest.approx([math.exp(x) for x in losses], rel=1e-4)
