"""DoRA on FP4, from a script."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from support import make_model
from trimtab import SFTConfig, SFTTrainer


@pytest.mark.parametrize("loaded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_dora_on_fp4_reaches_the_scripts_model(tmp_path, loaded):
    """Rows hold whole blocks, since with AVX-512 bitsandbytes dequantises others wrongly."""
    sizes = {"hidden_size": 128, "intermediate_size": 192, "num_attention_heads": 4}
    make_model("llama", head_dim=32, **sizes).save_pretrained(base := tmp_path / "model")
    method, lora = BitsAndBytesConfig(load_in_4bit=True), LoraConfig(r=2, use_dora=True)
    given = {"model": base, "peft_config": lora, "quantization_config": method}
    if loaded:
        model = AutoModelForCausalLM.from_pretrained(
            base, device_map="cpu", quantization_config=method
        )
        given = {"model": get_peft_model(model, lora), "peft_config": lora}
    ids = torch.arange(3, 40)[None]
    rows = [{"input_ids": ids[0].tolist()}]
    args = SFTConfig(tmp_path / "out", max_steps=2, learning_rate=1e-2)
    trainer = SFTTrainer(args=args, train_dataset=rows, **given)
    first = trainer.train().training_loss
    loss = trainer.model.train()(ids, labels=ids).loss.item()
    assert trainer.evaluate(rows)["eval_loss"] == pytest.approx(loss, rel=1e-5)
    assert loss < first
