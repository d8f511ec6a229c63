"""The promise on several ranks, and what stages and offloads do to the plan."""

import subprocess

import pytest
from transformers import AutoConfig

from processes import start_ranks
from support import (
    MEASURED,
    check_promise,
    column,
    flags,
    make_model,
    random_rows,
    read_json,
    write_rows,
)

pytestmark = pytest.mark.long

GIB = 2**30


@pytest.mark.parametrize(
    "options",
    [
        {"zero_stage": 0, "offload_param": "cpu"},
        {"zero_stage": 1},
        {"zero_stage": 2, "use_peft": True, "gradient_checkpointing": True},
        {"zero_stage": 2, "offload_optimizer": "cpu", "offload_param": "cpu", "bf16": True},
        {"zero_stage": 3, "vocabulary_slices": 4},
        {
            "zero_stage": 3,
            "offload_optimizer": "nvme",
            "offload_param": "nvme",
            "activation_offloading": True,
        },
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
@pytest.mark.halved
def test_ranks_peak_alike_and_within_the_plan(tmp_path, options):
    """A step has a row of 1,000 tokens and one of 10, so the ranks' work differs a hundredfold."""
    shape = {"hidden_size": 128, "intermediate_size": 1024, "num_hidden_layers": 4}
    shape |= {"num_attention_heads": 4, "num_key_value_heads": 2, "vocab_size": 152064}
    AutoConfig.for_model("qwen2", **shape).save_pretrained(tmp_path / "model")
    ids = max((row["input_ids"] for row in random_rows(20, 1000, 152064)), key=len)
    rows = write_rows(tmp_path / "rows.jsonl", [{"input_ids": ids}, {"input_ids": ids[:10]}])
    settings = options | {
        "model_name_or_path": tmp_path / "model",
        "random_weights": True,
        "dataset_name": rows,
        "eval_dataset_name": rows,
        "output_dir": tmp_path / "out",
        "nvme_path": tmp_path if "nvme" in options.values() else None,
        "per_device_train_batch_size": 1,
        "max_steps": 2,
        "eval_steps": 1,
        "save_steps": 1,
    }
    ranks = start_ranks([[*MEASURED, "train", *flags(settings)]] * 2, stdout=subprocess.PIPE)
    peaks = [int(rank.communicate()[0]) for rank in ranks]
    assert [rank.returncode for rank in ranks] == [0, 0]
    for peak, planned in zip(
        peaks, read_json(tmp_path / "out" / "plan.json")["ranks"], strict=True
    ):
        check_promise(peak, planned)
    assert max(peaks) <= 1.02 * min(peaks)
    reported = [
        rank["measured_bytes"] for rank in read_json(tmp_path / "out" / "memory.json")["ranks"]
    ]
    assert reported == pytest.approx(peaks, abs=8 * 2**20)


def test_no_peak_follows_from_the_routing(tmp_path):
    """The forced router sends every token to the first rank's experts."""
    shape = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2, "head_dim": 32}
    model = make_model("gpt_oss", **shape, num_local_experts=16, num_experts_per_tok=4)
    rows = write_rows(tmp_path / "rows.jsonl", random_rows(8, 1000))
    peaks, loads = [], []
    for bias in (0, 50):
        for layer in model.model.layers:
            layer.mlp.router.bias.data[:4] = bias
        model.save_pretrained(tmp_path / "model")
        out = tmp_path / f"out-{bias}"
        settings = {"model_name_or_path": tmp_path / "model", "dataset_name": rows, "max_steps": 1}
        settings |= {"expert_parallel_size": 2, "per_device_train_batch_size": 4, "output_dir": out}
        ranks = start_ranks([[*MEASURED, "train", *flags(settings)]] * 2, stdout=subprocess.PIPE)
        for index, rank in enumerate(ranks):
            peaks.append(int(rank.communicate()[0]))
            check_promise(peaks[-1], read_json(out / "plan.json")["ranks"][index])
        loads += column(out, "expert_load_idlest")
    assert loads[0] > loads[1] == 0
    assert max(peaks) <= 1.02 * min(peaks)


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_each_offload_lowers_the_device_peak_of_a_real_model(trimtab, public_data, stage, lora):
    settings = {"model_name_or_path": public_data / "models" / "Qwen2.5-14B", "device": "cuda"}
    settings |= {"nproc_per_node": 4, "zero_stage": stage, "use_peft": lora}
    settings |= {"gradient_checkpointing": True, "micro_batch_tokens": 2048}
    settings |= {"offload_optimizer": "none", "offload_param": "none", "tensor_parallel_size": 1}
    settings |= {"activation_offloading": False}
    peaks = []
    for offload in (
        {},
        {"offload_optimizer": "cpu"},
        {"offload_param": "cpu"},
        {"activation_offloading": True},
    ):
        settings |= offload
        peaks.append(trimtab.plan(**settings)["ranks"][0]["device_bytes"])
    assert peaks == sorted(set(peaks), reverse=True)


def test_shared_weights_count_once_against_a_node(trimtab, public_data):
    settings = {"model_name_or_path": public_data / "models" / "Qwen2.5-7B", "device": "cuda"}
    settings |= {"use_peft": True, "nproc_per_node": 8, "zero_stage": 2, "offload_param": "cpu"}
    rank = trimtab.plan(**settings, host_memory="24GiB")["ranks"][7]
    assert 14 * GIB < rank["shared_host_bytes"] < 15 * GIB
    assert rank["host_bytes"] - rank["shared_host_bytes"] == 4 * 2**20  # its own staging for files
    trimtab.refuses(
        "plan",
        settings | {"host_memory": "14GiB"},
        "a node needs",
        "--offload_param none",
        status=3,
    )
