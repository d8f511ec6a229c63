"""Each family's function from a source to its layout, by the text model's `model_type`."""

from collections.abc import Callable

from trimtab.gguf_export.families import deepseek, gemma, gpt, lfm2, llama, qwen
from trimtab.gguf_export.layout import Layout
from trimtab.gguf_export.source import Source

FAMILIES: dict[str, Callable[[Source], Layout]] = {
    "llama": llama.llama,
    "mistral": llama.llama,
    "mixtral": llama.llama,
    "ministral3": llama.ministral3,
    "smollm3": llama.smollm3,
    "granite": llama.granite,
    "granitemoe": llama.granite,
    "olmo2": llama.olmo,
    "olmo3": llama.olmo,
    "phi3": llama.phi3,
    "qwen2": qwen.qwen2,
    "qwen3": qwen.qwen3,
    "qwen3_vl_text": qwen.qwen3,
    "qwen3_moe": qwen.qwen3_moe,
    "qwen3_5_text": qwen.qwen3_5,
    "qwen3_5_moe_text": qwen.qwen3_5,
    "gemma2": gemma.gemma2,
    "gemma3_text": gemma.gemma3,
    "gemma4_text": gemma.gemma4,
    "lfm2": lfm2.lfm2,
    "gpt2": gpt.gpt2,
    "gpt_neox": gpt.gpt_neox,
    "gpt_oss": gpt.gpt_oss,
    "deepseek_v3": deepseek.deepseek,
    "glm4_moe_lite": deepseek.deepseek,
}
