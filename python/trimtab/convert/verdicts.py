"""What it means to leave out a key that no setting stands for."""

from dataclasses import dataclass
from typing import Any

from trimtab.convert.job import Kind
from trimtab.convert.section import Verdict, matches
from trimtab.settings.foreign import FIXED, SPEED_ONLY, has_fixed_value

# Of Transformers' arguments, which both tools pass on.
_HARMLESS = """
    auto_find_batch_size bf16_full_eval cache_dir dataloader_* ddp_* eval_delay
    fp16_full_eval full_determinism hub_* include_* local_rank low_cpu_mem_usage
    overwrite_output_dir save_on_each_node save_only_model save_safetensors trackio_*
"""
_CHANGES_ROWS = ("dataloader_drop_last",)


def _is_off(value: Any) -> bool:
    return str(value).lower() in ("false", "no", "none", "0", "0.0")


@dataclass(frozen=True)
class Verdicts:
    """Keys are given as shell patterns, between spaces."""

    objective: str
    harmless: str
    switches: str  # which do nothing while they are off
    unused: str  # in this job
    variables: dict[str, str]
    remarks: dict[str, str]

    def __call__(self, key: str, value: Any) -> Verdict | None:
        reason = next((why for keys, why in self.remarks.items() if matches(key, keys)), "")
        if key in self.variables:
            return Kind.ENVIRONMENT, self.variables[key]
        if matches(key, self.unused) or (_is_off(value) and matches(key, self.switches)):
            return Kind.IDLE, ""
        if key in FIXED:
            if has_fixed_value(key, value, self.objective):
                return Kind.IDLE, ""
            reason = reason or FIXED[key][1]
        is_harmless = key in SPEED_ONLY or matches(key, self.harmless + _HARMLESS)
        if is_harmless and key not in _CHANGES_ROWS:
            return Kind.HARMLESS, reason
        return (Kind.LOST, reason) if reason else None
