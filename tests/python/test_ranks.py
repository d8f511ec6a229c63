"""Several ranks, every stage and every offload give the numbers of one rank.

`--all-layouts` runs every combination; without it, a subset in which every two options meet.
"""

import pytest
from safetensors.torch import load_file

import reference
from layouts import against_one_rank, parametrize_layouts, spread
from reference import SETTINGS, load
from support import column, make_model, read_json, write_rows

OPTIONS = {
    "ranks": [2, 3],
    "stage": [0, 1, 2, 3],
    "optimizer": ["none", "cpu", "nvme"],
    "param": ["none", "cpu", "nvme"],
    "activations": ["kept", "recomputed", "offloaded"],
    "method": ["full", "lora"],
}


def pytest_generate_tests(metafunc):
    parametrize_layouts(metafunc, OPTIONS)


@pytest.fixture(scope="module")
def one_rank(models, rows, rows_file, tmp_path_factory):
    return against_one_rank(models, rows, rows_file, tmp_path_factory)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_layout(workers, one_rank, tmp_path, layout):
    ranks, stage, optimizer, param, activations, method = layout
    # What the combinations leave open takes turns: tied or biased, whole or sliced, either set.
    turn = sum(
        (i + 1) * values.index(value)
        for i, (values, value) in enumerate(zip(OPTIONS.values(), layout, strict=True))
    )
    settings, check = one_rank(["llama", "qwen2"][turn % 2], method)
    changes = {
        "vocabulary_slices": [1, 3][turn // 2 % 2],
        "kernels": "aten" if turn % 3 == 0 else "auto",
        "gradient_checkpointing": activations != "kept",
        "activation_offloading": activations == "offloaded",
    }
    check(
        workers.train(spread(settings, tmp_path, ranks, stage, optimizer, param, **changes), ranks)
    )


@pytest.mark.parametrize("stage", [0, 1, 3])
def test_the_collectives_that_nccl_gets(workers, one_rank, tmp_path, stage):
    settings, check = one_rank("qwen2", "full")
    check(workers.train(spread(settings, tmp_path, 3, stage), 3, native=True))


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_idle_ranks_and_steps_without_a_supervised_token(
    workers, job, models, rows, tmp_path, stage
):
    """The last step has one row for three ranks, and so has the evaluation."""
    barely = {"input_ids": list(range(3, 90)), "labels": [-100] * 86 + [5]}
    trained = [rows[2], barely, barely, rows[4]]
    job |= SETTINGS | {
        "dataset_name": write_rows(tmp_path / "rows.jsonl", trained),
        "eval_dataset_name": write_rows(tmp_path / "held.jsonl", rows[5:6]),
        "per_device_train_batch_size": 3,
        "gradient_accumulation_steps": 1,
    }
    out = workers.train(spread(job, tmp_path, 3, stage), 3)
    reference.train(load(models["llama"]), trained, job).check(out, load(out))
    assert column(out, "eval_loss") == pytest.approx([reference.mean_loss(load(out), rows[5:6])])


@pytest.mark.long
@pytest.mark.parametrize(
    ("ranks", "local", "stages"), [(2, 2, [0, 1, 2, 3]), (2, 1, [1]), (4, 2, [0, 2])], ids=str
)
@pytest.mark.parametrize("bf16", [False, True], ids=["fp32", "bf16"])
@pytest.mark.halved
def test_offload_changes_no_bit_on_any_nodes(workers, job, tmp_path, ranks, local, stages, bf16):
    job |= {"bf16": bf16, "save_dtype": "float32", "vocabulary_slices": 2, "max_grad_norm": 0}
    for stage in stages:
        outs = [
            workers.train(spread(job, tmp_path, ranks, stage, *offloads), ranks, local)
            for offloads in (("none", "none"), ("none", "cpu"), ("nvme", "nvme"))
        ]
        assert len({(out / "model.safetensors").read_bytes() for out in outs}) == 1
        (shared,) = {
            rank["shared_host_bytes"] for rank in read_json(outs[1] / "plan.json")["ranks"]
        }
        assert (shared > 0) == (stage < 3 and local > 1)


@pytest.mark.parametrize(("stage", "offload"), [(1, "cpu"), (3, "nvme")])
def test_state_that_takes_several_pieces_to_move(workers, job, rows, tmp_path, stage, offload):
    model = tmp_path / "model"
    make_model("llama", vocab_size=40001).save_pretrained(model)
    job |= SETTINGS | {"model_name_or_path": model, "max_steps": 4}
    out = workers.train(spread(job, tmp_path, 2, stage, offload, offload), 2)
    reference.train(load(model), rows, job).check(out, load(out))


def test_new_weights_do_not_depend_on_the_ranks(workers, trimtab, job, tmp_path):
    job |= {"random_weights": True, "learning_rate": 0, "max_steps": 1}
    alone = load_file(trimtab.train(job) / "model.safetensors")
    out = workers.train(spread(job, tmp_path, 2, 3, vocabulary_slices=5), 2)
    together = load_file(out / "model.safetensors")
    assert alone.keys() == together.keys()
    assert all(alone[name].equal(together[name]) for name in alone)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", ["full", "lora"])
@pytest.mark.parametrize("stage", [0, 2])
def test_offload_on_one_rank(trimtab, one_rank, tmp_path, stage, method):
    settings, check = one_rank("qwen2", method)
    check(trimtab.train(spread(settings, tmp_path, 1, stage, "cpu", "nvme", vocabulary_slices=4)))
