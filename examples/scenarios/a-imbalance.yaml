# LoRA at ZeRO stage 2, with evaluation. Both GPUs need the same memory, whatever rows they get.
model_name_or_path: Qwen/Qwen2.5-7B
output_dir: out/a-imbalance

dataset_name: databricks/databricks-dolly-15k
prompt_format: dolly
additional_special_tokens: ["### End", "### Instruction:", "### Response:", "### Response:\n"]
max_length: 2048
overlong: drop
test_size: 1000

use_peft: true
lora_target_modules: [q_proj, k_proj, v_proj]
lora_r: 64
lora_alpha: 16
lora_dropout: 0.05

per_device_train_batch_size: 4
logging_steps: 16
eval_steps: 100
save_steps: 1500

device: cuda
device_memory: 20GiB
nproc_per_node: 2
bf16: true
zero_stage: 2
gradient_checkpointing: true
