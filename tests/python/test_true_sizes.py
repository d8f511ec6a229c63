"""Published configs, planned at their true size."""

import pytest

from reference import count_parameters

pytestmark = pytest.mark.long

GIB = 2**30
ON_A_GPU = {"device": "cuda", "use_peft": True, "bf16": True, "max_length": 2048}
ON_A_GPU |= {"per_device_train_batch_size": 1}
ON_A_GPU |= {"offload_param": "none", "offload_optimizer": "none", "activation_offloading": False}


@pytest.mark.parametrize(
    "name", ["Qwen3.5-9B", "Qwen3.5-27B", "Qwen3-VL-2B-Instruct", "gemma-3-1b", "gemma-3-27b"]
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
