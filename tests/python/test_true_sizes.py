"""Published configs, planned at their true size."""

import pytest

from reference import count_parameters

pytestmark = pytest.mark.long

GIB = 2**30
ON_A_GPU = {"device": "cuda", "use_peft": True, "bf16": True, "max_length": 2048}
ON_A_GPU |= {"per_device_train_batch_size": 1}
ON_A_GPU |= {"offload_param": "none", "offload_optimizer": "none", "activation_offloading": False}


@pytest.mark.parametrize(
    "name",
    [
        *("Qwen3.5-9B", "Qwen3.5-27B", "Qwen3-VL-2B-Instruct", "gemma-3-1b", "gemma-3-27b"),
        *("Qwen3-30B-A3B-FP8", "Qwen3.5-35B-A3B", "gemma-4-26B-A4B", "gpt-oss-20b"),
    ],
)
def test_the_parameters_are_those_of_transformers(trimtab, public_data, name):
    folder = public_data / "models" / name
    plan = trimtab.plan(model_name_or_path=folder, **ON_A_GPU, device_memory="80GiB")
    counted = plan["job"]["parameters"] - plan["job"]["trainable_parameters"]
    assert counted == count_parameters(folder)


@pytest.mark.parametrize(
    ("name", "quantised", "gib"),
    [("Qwen3.5-9B", False, 20), ("Qwen3.5-27B", True, 22), ("gemma-3-27b", True, 20)],
)
def test_lora_fits_without_offload(trimtab, public_data, name, quantised, gib):
    settings = ON_A_GPU | {"load_in_4bit": quantised, "device_memory": f"{gib}GiB"}
    (rank,) = trimtab.plan(model_name_or_path=public_data / "models" / name, **settings)["ranks"]
    assert rank["device_bytes"] + rank["runtime_bytes"] <= gib * GIB


@pytest.mark.parametrize("objective", ["dpo", "kto", "reward"])
def test_preferences_fit_a_small_gpu(trimtab, public_data, objective):
    settings = ON_A_GPU | {"load_in_4bit": True, "per_device_train_batch_size": 2}
    settings |= {"objective": objective, "device_memory": "10GiB"}
    plan = trimtab.plan(model_name_or_path=public_data / "models" / "Llama-3.1-8B", **settings)
    assert plan["job"]["longest_row"] == (2048 if objective == "kto" else 4096)
    assert plan["ranks"][0]["device_bytes"] + plan["ranks"][0]["runtime_bytes"] <= 10 * GIB


@pytest.mark.parametrize("name", ["Llama-3.2-1B", "Qwen3.5-9B"])
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
def test_dpo_plans_the_memory_of_sft(trimtab, public_data, name, lora):
    settings = ON_A_GPU | {"use_peft": lora, "micro_batch_tokens": 4096}
    settings |= {"model_name_or_path": public_data / "models" / name, "device_memory": "200GiB"}
    sft, dpo = (
        trimtab.plan(**settings, gradient_checkpointing=True, objective=objective)["ranks"][0]
        for objective in ("sft", "dpo")
    )
    print(sft["device_bytes"] / GIB, dpo["device_bytes"] / GIB)
    assert dpo["device_bytes"] <= 1.1 * sft["device_bytes"]


NESTED = {"load_in_4bit": True, "use_bnb_nested_quant": True}


@pytest.mark.parametrize(
    ("name", "changes", "gib"),
    [
        ("Qwen3-30B-A3B", NESTED, 18),
        ("Qwen3-30B-A3B", NESTED | {"offload_param": "cpu"}, 4),
        ("gpt-oss-20b", {}, 15.5),
        ("gpt-oss-120b", {"offload_param": "cpu"}, 8),
        ("Qwen3-235B-A22B", {"nproc_per_node": 8}, 70),
        ("Mixtral-8x7B-v0.1", NESTED, 26),
    ],
)
def test_lora_on_attention_fits_beside_experts(trimtab, public_data, name, changes, gib):
    settings = ON_A_GPU | {"lora_target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
    settings |= changes | {"device_memory": f"{gib}GiB", "host_memory": "1024GiB"}
    rank = trimtab.plan(model_name_or_path=public_data / "models" / name, **settings)["ranks"][0]
    assert rank["device_bytes"] + rank["runtime_bytes"] <= gib * GIB


def test_deepseek_is_fully_tuned_on_256_gpus(trimtab, public_data):
    folder = public_data / "models" / "DeepSeek-V3"
    settings = {"device": "cuda", "nnodes": 32, "nproc_per_node": 8, "device_memory": "80GiB"}
    plan = trimtab.plan(model_name_or_path=folder, max_length=2048, **settings)
    assert plan["job"]["trainable_parameters"] == count_parameters(folder)
