"""Tensor groups give the numbers of one rank, and their checkpoints open on any mesh.

The models have 331 words and 150 inner channels, which neither 2 nor 4 ranks divide, and most
micro-batches have an odd number of tokens.
"""

import pytest
from safetensors.torch import load_file

import reference
from layouts import against_one_rank, parametrize_layouts, spread
from reference import SETTINGS, load
from support import (
    column,
    make_model,
    weights_of,
    write_rows,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

OPTIONS = {
    "mesh": ["1x2", "1x4", "2x2"],  # data by tensor
    "stage": [0, 1, 2, 3],
    "offload": ["none", "cpu", "nvme"],
    "tokens": ["whole", "shared"],
    "activations": ["kept", "recomputed", "offloaded"],
    "method": ["full", "lora"],
    "family": ["llama", "qwen2"],
}


def pytest_generate_tests(metafunc):
    parametrize_layouts(metafunc, OPTIONS)


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A tied Llama with every bias and two key-value heads, and an untied Qwen2 with one."""
    changes = {
        "llama": {"attention_bias": True, "mlp_bias": True},
        "qwen2": {"num_key_value_heads": 1},
    }
    folders = {family: tmp_path_factory.mktemp(family) for family in changes}
    for family, folder in folders.items():
        make_model(family, num_attention_heads=4, **changes[family]).save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def one_rank(models, rows, rows_file, tmp_path_factory):
    return against_one_rank(models, rows, rows_file, tmp_path_factory, max_steps=4)


def train_on(workers, mesh, settings, tmp_path, stage, offload="none", native=False, **changes):
    data, tensor = map(int, mesh.split("x"))
    settings = spread(settings, tmp_path, data, stage, offload, offload, **changes)
    return workers.train(settings | {"tensor_parallel_size": tensor}, data * tensor, native=native)


def test_layout(workers, one_rank, tmp_path, layout):
    mesh, stage, offload, tokens, activations, method, family = layout
    settings, check = one_rank(family, method)
    turn = stage + OPTIONS["activations"].index(activations)
    changes = {
        "sequence_parallel": tokens == "shared",
        "vocabulary_slices": [1, 3][turn % 2],
        "kernels": "aten" if turn % 3 == 0 else "auto",
        "gradient_checkpointing": activations != "kept",
        "activation_offloading": activations == "offloaded",
    }
    check(train_on(workers, mesh, settings, tmp_path, stage, offload, **changes))


@pytest.mark.long
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("sequence_parallel", [False, True])
@pytest.mark.parametrize(("mesh", "stage"), [("2x2", 3), ("1x4", 0)])
@pytest.mark.halved
def test_the_collectives_that_nccl_gets(
    workers, one_rank, tmp_path, mesh, stage, sequence_parallel, method
):
    settings, check = one_rank("llama", method)
    settings = settings | {"sequence_parallel": sequence_parallel}
    check(train_on(workers, mesh, settings, tmp_path, stage, native=True))


@pytest.mark.parametrize("stage", [0, 3])
def test_fewer_tokens_than_ranks_and_an_idle_group(workers, job, models, tmp_path, stage):
    trained = [{"input_ids": [5, 330, 7], "labels": [5, 330, 7]}]
    job |= SETTINGS | {"dataset_name": write_rows(tmp_path / "rows.jsonl", trained), "max_steps": 4}
    job |= {"sequence_parallel": True, "micro_batch_tokens": None}
    out = train_on(workers, "2x2" if stage else "1x4", job, tmp_path, stage)
    reference.train(load(models["llama"]), trained, job).check(out, load(out))


def test_bf16_stays_near_one_rank(workers, trimtab, job, tmp_path):
    job |= {"bf16": True, "max_steps": 6}
    out = train_on(workers, "2x2", job, tmp_path, 3, sequence_parallel=True)
    assert column(out, "loss") == pytest.approx(column(trimtab.train(job), "loss"), rel=2e-3)


@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_checkpoints_move_between_tensor_sizes(workers, trimtab, job, tmp_path, lora):
    job |= {"max_steps": 8, "save_steps": 2, "use_peft": lora, "sequence_parallel": True}
    job |= {"lora_target_modules": ".*_proj|lm_head", "lora_dropout": 0.2} if lora else {}

    def saved(folder):
        return load(job["model_name_or_path"], folder) if lora else load(folder)

    def resumed(mesh, stage, source, step, **changes):
        settings = job | {"resume_from_checkpoint": source / f"checkpoint-{step}"} | changes
        return train_on(workers, mesh, settings, tmp_path / f"{mesh}-{step}", stage)

    whole = train_on(workers, "2x2", job, tmp_path, 3, vocabulary_slices=2)
    assert weights_of(resumed("2x2", 3, whole, 4)) == weights_of(whole)
    trimtab.ok("export", whole / "checkpoint-8", output_dir=tmp_path / "exported")
    (name,) = weights_of(whole)
    exported, final = load_file(tmp_path / "exported" / name), load_file(whole / name)
    assert exported.keys() == final.keys()
    assert all(exported[key].equal(final[key]) for key in final)

    four = resumed("1x4", 0, whole, 2)
    alone = trimtab.train(job, resume_from_checkpoint=four / "checkpoint-4")
    again = resumed("2x2", 1, alone, 6)
    trimtab.ok("export", whole / "checkpoint-6", output_dir=tmp_path / "start")
    reference.Run(
        *(column(whole, key)[6:] for key in ("loss", "grad_norm", "learning_rate")),
        *(reference.trainable(saved(folder)) for folder in (tmp_path / "start", whole)),
    ).check(again, saved(again))


def test_strips_of_several_chunks_and_new_weights(workers, trimtab, job, tmp_path):
    """down_proj has 1.5 million elements, cut at an odd column."""
    shape = {"num_attention_heads": 4, "num_hidden_layers": 1, "intermediate_size": 21001}
    make_model("llama", **shape).config.save_pretrained(tmp_path / "model")
    job |= {"model_name_or_path": tmp_path / "model", "random_weights": True}
    job |= {"learning_rate": 0, "max_steps": 1}
    alone = trimtab.train(job)
    together = train_on(workers, "2x2", job, tmp_path, 3)
    trimtab.ok("export", together / "checkpoint-1", output_dir=tmp_path / "exported")
    job |= {"resume_from_checkpoint": together / "checkpoint-1", "max_steps": 2}
    expected = load_file(alone / "model.safetensors")
    for out in (together, tmp_path / "exported", train_on(workers, "1x4", job, tmp_path, 0)):
        actual = load_file(out / "model.safetensors")
        assert all(actual[name].equal(expected[name]) for name in expected)


def test_the_plan_reports_what_a_rank_sends(trimtab, models):
    settings = {"model_name_or_path": models["llama"], "max_length": 100, "device": "cpu"}
    settings |= {"per_device_train_batch_size": 3, "gradient_checkpointing": False, "nnodes": 2}

    def sent(**changes):
        return trimtab.plan(**settings | changes)["ranks"][0]["sent_bytes"]

    # Between two ranks a sum sends as many bytes as it holds.
    weights = sum(p.numel() for p in load(models["llama"]).parameters())
    assert sent(zero_stage=0) == {"data": pytest.approx(4 * weights, rel=0.01), "tensor": 0}
    both = sent(zero_stage=0, nproc_per_node=2, tensor_parallel_size=2)
    assert both["data"] == pytest.approx(2 * weights, rel=0.02)
    # Four sums in each of three layers, one for the embedding and one for the head.
    assert both["tensor"] == pytest.approx(14 * 300 * 72 * 4, rel=0.01)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"tensor_parallel_size": 2}, "has 1 rank; here it can be 1, or start a multiple of 2"),
        ({"tensor_parallel_size": 4, "nproc_per_node": 2, "nnodes": 2}, "can be 1 or 2, or start"),
        ({"tensor_parallel_size": 3, "nproc_per_node": 6}, "1 or 2; with another nproc_per_node"),
        ({"tensor_parallel_size": 8, "nproc_per_node": 8}, "4 heads and 2 key-value heads"),
    ],
)
def test_a_mesh_that_does_not_divide(trimtab, models, settings, words):
    trimtab.refuses("plan", settings | {"model_name_or_path": models["llama"]}, words)


def test_the_rank_with_fewer_words_takes_larger_chunks_of_logits(trimtab, job, tmp_path):
    """Its 1,024 words leave room for 131 tokens, where the other's 1,025 leave room for 128."""
    make_model("qwen2", vocab_size=2049).save_pretrained(tmp_path / "model")
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": list(range(3, 135))}])
    job |= {"model_name_or_path": tmp_path / "model", "dataset_name": rows, "max_steps": 2}
    job |= {"use_peft": True, "lora_target_modules": "lm_head", "micro_batch_tokens": 512}
    alone = trimtab.train(job, output_dir=tmp_path / "alone")
    divided = trimtab.train(job, nproc_per_node=2, tensor_parallel_size=2)
    assert column(divided, "loss") == pytest.approx(column(alone, "loss"), rel=1e-5)
