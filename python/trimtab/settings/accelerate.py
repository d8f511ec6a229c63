"""An Accelerate config, from the variables in which `accelerate launch` passes it on."""

import os

from trimtab.host.terminal import notice
from trimtab.settings import values
from trimtab.settings.foreign import PARALLELISM
from trimtab.settings.given import Given, parsed
from trimtab.settings.problems import Problems

_DEEPSPEED = "ACCELERATE_DEEPSPEED_"
_PRECISION = "ACCELERATE_MIXED_PRECISION"

# Accelerate's field: (its variable, the setting). These are exported only if the user gave them.
_HONOURED = {
    "zero_stage": (_DEEPSPEED + "ZERO_STAGE", "zero_stage"),
    "offload_optimizer_device": (_DEEPSPEED + "OFFLOAD_OPTIMIZER_DEVICE", "offload_optimizer"),
    "offload_param_device": (_DEEPSPEED + "OFFLOAD_PARAM_DEVICE", "offload_param"),
    "offload_optimizer_nvme_path": (_DEEPSPEED + "OFFLOAD_OPTIMIZER_NVME_PATH", "nvme_path"),
    "offload_param_nvme_path": (_DEEPSPEED + "OFFLOAD_PARAM_NVME_PATH", "nvme_path"),
    "gradient_accumulation_steps": (
        "ACCELERATE_GRADIENT_ACCUMULATION_STEPS",
        "gradient_accumulation_steps",
    ),
    "gradient_clipping": ("ACCELERATE_GRADIENT_CLIPPING", "max_grad_norm"),
}
_UNNECESSARY = {
    "zero3_init_flag": _DEEPSPEED + "ZERO3_INIT",
    "zero3_save_16bit_model": _DEEPSPEED + "ZERO3_SAVE_16BIT_MODEL",
    "deepspeed_moe_layer_cls_names": _DEEPSPEED + "MOE_LAYER_CLS_NAMES",
    "dynamo_config": "ACCELERATE_DYNAMO_BACKEND",
    "enable_cpu_affinity": "ACCELERATE_CPU_AFFINITY",
    "debug": "ACCELERATE_DEBUG_MODE",
    "parallelism_config": "ACCELERATE_USE_PARALLELISM_CONFIG",
}
_FOR_THE_LAUNCHER = (
    "deepspeed_multinode_launcher",
    "deepspeed_hostfile",
    "deepspeed_exclusion_filter",
    "deepspeed_inclusion_filter",
)


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip()


def _is_on(name: str) -> bool:
    return _variable(name).lower() not in ("", "no", "none", "false", "0")


def uses_deepspeed() -> bool:
    return _is_on("ACCELERATE_USE_DEEPSPEED")


def deepspeed_file() -> str | None:
    name = _DEEPSPEED + "CONFIG_FILE"
    if not _is_on(name):
        return None
    return str(parsed(values.location, _variable(name), "Accelerate's deepspeed_config_file"))


def _written_fields() -> list[str]:
    """With DeepSpeed, Accelerate lists the fields that its config file holds."""
    return [name for name in _variable("ACCELERATE_CONFIG_DS_FIELDS").split(",") if name]


def may_mean_fp32() -> bool:
    """Accelerate exports "no" both for a config that says so and for one that says nothing."""
    return _variable(_PRECISION).lower() == "no"


def add_settings(given: Given) -> None:
    _refuse_other_parallelism(given.problems)
    for field, (variable, name) in _HONOURED.items():
        word = _variable(variable)
        left_out = ("", "auto") if field.endswith("_device") else ("", "auto", "none")
        if word.lower() not in left_out:
            given.parse_and_add(name, word, f"Accelerate's {field} is {word}")
    if _is_on("ACCELERATE_USE_CPU"):
        given.add("device", "cpu", "Accelerate's use_cpu is true")
    with given.problems.noting("bf16", "fp16"):
        _add_precision(given)
    # Exported as 1 also where the config leaves it out.
    for kind, axis in (("tp", "tensor"), ("cp", "context"), ("sp", "context")):
        size = _variable(f"PARALLELISM_CONFIG_{kind.upper()}_SIZE")
        if size.lower() not in ("", "none", "1"):
            statement = f"Accelerate's parallelism_config_{kind}_size is {size}"
            given.parse_and_add(f"{axis}_parallel_size", size, statement)

    if unnecessary := [field for field, variable in _UNNECESSARY.items() if _is_on(variable)]:
        notice(f"unnecessary here, in Accelerate's config: {', '.join(unnecessary)}")
    arrived = {field for field, (variable, _) in _HONOURED.items() if _variable(variable)}
    arrived |= {*_UNNECESSARY, *_FOR_THE_LAUNCHER, "mixed_precision", "deepspeed_config_file"}
    if lost := [field for field in _written_fields() if field not in arrived]:
        notice(
            f"Accelerate does not pass on its config's {', '.join(lost)}; use trimtab's flags "
            "or a DeepSpeed JSON instead"
        )


def _add_precision(given: Given) -> None:
    if not (word := _variable(_PRECISION)):
        return
    statement = f"Accelerate's mixed_precision is {word}"
    precision = parsed(values.choice("no", "bf16", "fp16"), word, statement)
    if precision != "no":
        given.add(precision, True, statement)
    elif "mixed_precision" in _written_fields():
        given.add("bf16", False, statement)
        given.add("fp16", False, statement)


def _refuse_other_parallelism(problems: Problems) -> None:
    instead = "use distributed_type MULTI_GPU or DEEPSPEED"
    if _is_on("ACCELERATE_USE_FSDP"):
        problems.add(
            f"Accelerate's config asks for FSDP, but trimtab shards by ZeRO; {instead}, with "
            "--zero_stage 3 for FULL_SHARD or 2 for SHARD_GRAD_OP, and --offload_param cpu "
            "--offload_optimizer cpu for fsdp_offload_params"
        )
    if _is_on("ACCELERATE_USE_MEGATRON_LM"):
        problems.add(f"Accelerate's config asks for Megatron-LM, but {PARALLELISM}; {instead}")
